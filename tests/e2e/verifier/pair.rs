//! An original and an output, and ways to damage them.

use hotfold_base::{Addr, Span};
use hotfold_elf::Image;
use hotfold_elf::unwind::{Fde, Frames};
use hotfold_isa::{Code, Insn, Isa, Target};
use hotfold_records::{AddressMap, EditKind, Run, RunKind, StoredMap};
use hotfold_verify::{Error, Rule, verify};

use crate::kit::{Elf, Program, read};

pub fn put(file: &mut [u8], addr: Addr, bytes: &[u8]) {
    let offset = Image::parse(file).unwrap().file_offset(addr).unwrap() as usize;
    file[offset..][..bytes.len()].copy_from_slice(bytes);
}

/// An original and an output of it.
pub struct Pair {
    pub old: Elf,
    pub new: Vec<u8>,
    map: StoredMap,
}

impl Pair {
    pub fn read(original: &Program, output: &Program) -> Self {
        let new = read(&output.file);
        let output = Image::parse(&new).unwrap();
        let map = StoredMap::parse(output.contents(output.section(AddressMap::SECTION).unwrap())).unwrap();
        Self { old: Elf::read(&original.file), new, map }
    }

    pub fn input(&self) -> Image<'_> {
        Image::parse(&self.old.bytes).unwrap()
    }

    pub fn output(&self) -> Image<'_> {
        Image::parse(&self.new).unwrap()
    }

    pub fn isa(&self) -> &'static dyn Isa {
        hotfold_isa::for_machine(self.input().machine)
    }

    pub fn map(&self) -> AddressMap<'_> {
        self.map.view()
    }

    pub fn function(&self, name: &str) -> Addr {
        Addr(self.old.symbol(name).start)
    }

    pub fn fragment(&self, name: &str) -> Span {
        self.map().fragments.iter().find(|fragment| fragment.function == self.function(name)).unwrap().span
    }

    pub fn runs_of(&self, name: &str) -> Vec<Run> {
        let fragments = self.map().fragments.into_iter().filter(|fragment| fragment.function == self.function(name));
        fragments.flat_map(|fragment| fragment.runs().unwrap()).collect()
    }

    #[track_caller]
    pub fn run(&self, function: &str, kind: RunKind) -> Run {
        self.runs_of(function).into_iter().find(|run| run.kind == kind).unwrap()
    }

    pub fn insns(&self, run: &Run) -> Vec<Insn> {
        let mut insns = Vec::new();
        self.isa().decode(self.output().read(run.span).unwrap(), run.span.start, &mut insns);
        insns
    }

    /// The first copied instruction of `function` that is `wanted`.
    #[track_caller]
    pub fn copied(&self, function: &str, wanted: impl Fn(&Insn) -> bool) -> Span {
        let copies = self.runs_of(function).into_iter().filter(|run| run.kind == RunKind::Copy);
        copies.flat_map(|run| self.insns(&run)).find(wanted).unwrap().span()
    }

    pub fn edit(&self, wanted: impl Fn(EditKind) -> bool) -> Option<Span> {
        self.map().edits.iter().find(|edit| wanted(edit.kind)).map(|edit| edit.span())
    }

    pub fn is_unedited(&self, addr: Addr) -> bool {
        !self.map().edits.iter().any(|edit| edit.span().overlaps(Span::sized(addr, 16)))
    }

    pub fn fde(&self, addr: Addr) -> Fde<'_> {
        Frames::parse(&self.output()).unwrap().covering(addr).unwrap().clone()
    }

    /// Where `part` of the output's bytes is loaded.
    pub fn address_of(&self, part: &[u8]) -> Addr {
        let (output, offset) = (self.output(), (part.as_ptr().addr() - self.new.as_ptr().addr()) as u64);
        let load = output.loads().iter().rfind(|load| load.offset <= offset).unwrap();
        load.addr + (offset - load.offset)
    }

    /// The longest jump to `target` that fits `place`.
    pub fn jump(&self, place: Span, target: Addr) -> Vec<u8> {
        let (isa, mut code) = (self.isa(), Code::default());
        let form = isa.conventions().jumps.iter().rposition(|form| u64::from(form.size) <= place.len()).unwrap();
        isa.jump(form, Target::Fixed(target), &mut code);
        let (field, offset) = (code.fixups[0].field, code.fixups[0].offset);
        isa.patch(field, &mut code.bytes[offset as usize..], place.start + offset.into(), target).unwrap();
        code.bytes
    }

    pub fn put_in_original(&mut self, addr: Addr, bytes: &[u8]) {
        put(&mut self.old.bytes, addr, bytes);
        put(&mut self.new, addr, bytes);
    }

    /// Changes the instruction at `label` in the original and in each copy, as if the analysis had overlooked it.
    pub fn put_everywhere(&mut self, label: &str, bytes: &[u8]) {
        let addr = self.function(label);
        let runs: Vec<_> = self.map().fragments.iter().flat_map(|fragment| fragment.runs().unwrap()).collect();
        for run in
            runs.iter().filter(|run| run.kind == RunKind::Copy && Span::sized(run.of, run.span.len()).contains(addr))
        {
            put(&mut self.new, run.span.start + (addr - run.of), bytes);
        }
        assert!(!self.map().edits.iter().any(|edit| edit.span().contains(addr)), "{label} is overwritten");
        self.put_in_original(addr, bytes);
    }

    pub fn rule(&self) -> Option<Rule> {
        self.verdict(self.output().entry, &[])
    }

    /// The rule that the output breaks with `bytes` at `addr`. Unreadable tables count as [`Rule::Unsupported`].
    pub fn verdict(&self, addr: Addr, bytes: &[u8]) -> Option<Rule> {
        let mut damaged = self.new.clone();
        put(&mut damaged, addr, bytes);
        self.verdict_on(&damaged)
    }

    /// The same with other contents, of any size, for a section that only hotfold reads.
    pub fn verdict_with_section(&self, name: &str, contents: &[u8]) -> Option<Rule> {
        let index = self.output().sections.iter().position(|section| section.name == name.as_bytes()).unwrap();
        let header = u64::from_le_bytes(*self.new[40..].first_chunk().unwrap()) as usize + index * 64;
        let mut damaged = [&self.new, contents].concat();
        let place = [self.new.len(), contents.len()].map(|field| (field as u64).to_le_bytes());
        damaged[header + 24..][..16].copy_from_slice(place.as_flattened());
        self.verdict_on(&damaged)
    }

    fn verdict_on(&self, output: &[u8]) -> Option<Rule> {
        match verify(&self.input(), &Image::parse(output).unwrap()).err()? {
            Error::Broken { rule, .. } => Some(rule),
            Error::Unproved(all) => Some(all[0].rule),
            _ => Some(Rule::Unsupported),
        }
    }

    /// The verdicts on flipping each bit of `span`.
    pub fn flips(&self, span: Span) -> Vec<Option<Rule>> {
        let bytes = self.output().read(span).unwrap().iter().zip(0..);
        bytes
            .flat_map(|(byte, offset)| (0..8).map(move |bit| self.verdict(span.start + offset, &[byte ^ 1 << bit])))
            .collect()
    }

    /// All flips but a few `harmless` ones must be caught, and at least one by the `expected` rule.
    #[track_caller]
    pub fn assert_flips_break(&self, span: Span, harmless: usize, expected: impl Fn(Rule) -> bool) {
        let verdicts = self.flips(span);
        let mut caught = verdicts.iter().flatten().copied();
        assert!(verdicts.len() - caught.clone().count() <= harmless && caught.any(expected), "{span}: {verdicts:?}");
    }

    #[track_caller]
    pub fn assert_every_flip_breaks(&self, span: Span, expected: impl Fn(Rule) -> bool) {
        self.assert_flips_break(span, 0, expected);
    }
}
