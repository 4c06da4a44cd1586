//! The verifier accepts an output, and then rejects it with each kind of damage, for the right reason.

use hotfold_base::{Addr, Reader, Span};
use hotfold_elf::unwind::{Fde, Frames};
use hotfold_elf::{Image, abi};
use hotfold_isa::{Code, Flow, Insn, Isa, Reference, Target};
use hotfold_records::{AddressMap, EditKind, OwnTable, Run, RunKind};
use hotfold_verify::{Error, Rule, verify};

use crate::kit::{Elf, Program, Trial, compile, read, trial, write};

pub fn tests() -> Vec<Trial> {
    let mut trials = tests![
        the_command_names_the_fault,
        changed_flags_are_found,
        a_branch_into_a_redirect_is_found,
        an_inlined_frame_is_checked
    ];
    for machine in ["x86_64", "aarch64"] {
        trials.push(trial(format!("verifier::damage_is_found::{machine}"), move || damage_is_found(machine)));
        trials.push(trial(format!("verifier::only_identical_functions_are_folded::{machine}"), move || {
            folding_is_checked(machine)
        }));
    }
    trials
}

fn damage_is_found(machine: &str) {
    let program = compile("every_claim.cc", machine);
    let (instrumented, optimized) = (program.rewrite("instrument", &[]), program.tuned(&[]));
    for output in [&instrumented, &optimized] {
        let pair = Pair::read(&program, output);
        let report = verify(&pair.input(), &pair.output()).unwrap();
        assert!(report.fragments >= 4 && report.instructions > 50 && report.edits >= 4, "{report:?}");
        for damage in [control_flow, references, tables, unwind_data, handlers, stray_bytes, headers, address_map] {
            damage(&pair);
        }
    }
    let pair = Pair::read(&program, &instrumented);
    // A counter may change to another counter, and a probe may give its site any number.
    pair.assert_flips_break(pair.run("choose", RunKind::Counter).span, 16, |rule| rule == Rule::Access);
    pair.assert_flips_break(pair.run("choose", RunKind::TargetProbe).span, 40, |rule| rule == Rule::Subroutine);
}

fn is_successor(rule: Rule) -> bool {
    matches!(rule, Rule::Successor { .. })
}

fn control_flow(pair: &Pair) {
    let redirect = pair.edit(|kind| kind == EditKind::Redirect).unwrap();
    let call = pair.copied("guarded", |insn| insn.flow == Flow::Call);
    for span in [pair.run("choose", RunKind::Branch).span, call, redirect] {
        // A target may move to a jump or to padding that leads to the same place.
        pair.assert_flips_break(span, 2, is_successor);
    }
    let jump = pair.run("choose", RunKind::Jump).span;
    assert_eq!(pair.verdict(jump.start, &pair.jump(jump, jump.start)), Some(Rule::NoProgress));
    assert_eq!(pair.verdict(redirect.start, &pair.jump(redirect, redirect.start)), Some(Rule::NoProgress));
}

fn references(pair: &Pair) {
    let is_relative = |insn: &Insn| matches!(insn.reference, Reference::Access | Reference::Page);
    pair.assert_every_flip_breaks(pair.copied("add", is_relative), |rule| {
        matches!(rule, Rule::Access | Rule::LiveRegister)
    });
    let is_plain = |insn: &Insn| insn.flow == Flow::Next && insn.reference == Reference::None;
    pair.assert_every_flip_breaks(pair.copied("add", is_plain), |rule| {
        matches!(rule, Rule::Access | Rule::LiveRegister)
    });
}

fn tables(pair: &Pair) {
    let own =
        pair.output().section(OwnTable::SECTION).map(|section| Span::sized(section.addr + OwnTable::HEADER_SIZE, 4));
    let entry = own.or(pair.edit(|kind| matches!(kind, EditKind::TableEntry { .. }))).unwrap();
    let neighbour = pair.output().read(Span::sized(entry.end, 4)).unwrap();
    assert!(pair.verdict(entry.start, neighbour).is_some_and(is_successor));
    if own.is_some() {
        pair.assert_every_flip_breaks(pair.run("choose", RunKind::Lookup).span, |rule| rule == Rule::Target);
    }
}

fn unwind_data(pair: &Pair) {
    let program = |fde: &Fde| Span::sized(pair.address_of(fde.instructions), 3);
    let new = pair.fde(pair.fragment("guarded").start);
    pair.assert_every_flip_breaks(program(&new), |rule| matches!(rule, Rule::UnwindRow(_)));
    pair.assert_every_flip_breaks(program(&pair.fde(pair.function("guarded"))), |rule| rule == Rule::UnwindEntry);
    let index = pair.output().segment(abi::PT_GNU_EH_FRAME).unwrap().addr;
    pair.assert_every_flip_breaks(Span::sized(index, 20), |rule| rule == Rule::UnwindIndex);
}

fn handlers(pair: &Pair) {
    let table = pair.fde(pair.fragment("guarded").start).lsda().unwrap();
    let mut reader = Reader::new(pair.output().bytes_from(table));
    let _header = (reader.array::<2>(), reader.uleb(), reader.u8(), reader.uleb());
    let mut field = || (table + reader.position() as u64, reader.uleb().unwrap());
    let mut sites = std::iter::repeat_with(|| [field(), field(), field(), field()]);
    let [_, _, pad, action] = sites.find(|[.., action]| action.1 != 0).unwrap();
    pair.assert_every_flip_breaks(Span::sized(pad.0, 1), is_successor);
    assert!(matches!(pair.verdict(action.0, &[0]), Some(Rule::Handler(_))));
}

fn stray_bytes(pair: &Pair) {
    for name in [".rodata", ".data", ".plt", ".dynstr", ".interp"] {
        let end = pair.output().section(name).unwrap().span().end;
        pair.assert_every_flip_breaks(Span::sized(end.offset(-1), 1), |rule| rule == Rule::Changed);
    }
    let fragments = pair.map().fragments;
    let gap = fragments.windows(2).find(|pair| pair[0].span.end < pair[1].span.start);
    if let Some([before, _]) = gap {
        pair.assert_every_flip_breaks(Span::sized(before.span.end, 1), |rule| rule == Rule::Unmapped);
    }
}

fn headers(pair: &Pair) {
    let output = pair.output();
    let (entry_field, first_segment) = (output.span().start + 24, output.span().start + 64);
    assert!(pair.verdict(entry_field, &pair.function("add").0.to_le_bytes()).is_some_and(is_successor));
    let stack = output.segments.iter().position(|segment| segment.kind == abi::PT_GNU_STACK).unwrap();
    let flags = Span::sized(first_segment + stack as u64 * 56 + 4, 1);
    pair.assert_every_flip_breaks(flags, |rule| rule == Rule::Header);
    let first_value = Span::sized(output.segment(abi::PT_DYNAMIC).unwrap().addr + 8, 2);
    pair.assert_every_flip_breaks(first_value, |rule| rule == Rule::Dynamic);
}

/// The address map is held to the bytes as much as the bytes to the map.
fn address_map(pair: &Pair) {
    let fragments = pair.map().fragments;
    let fragment = fragments.iter().find(|fragment| fragment.function == pair.function("add")).unwrap();
    pair.assert_every_flip_breaks(Span::sized(pair.address_of(fragment.encoded_runs), 3), |rule| {
        rule == Rule::Instruction
    });
}

fn the_command_names_the_fault() {
    let program = compile("every_claim.cc", "");
    let optimized = program.tuned(&[]);
    hotfold!["verify", program.file, optimized.file].succeeds();
    hotfold!["verify", optimized.file, program.file].fails_with("no address map");
    hotfold!["verify", compile("every_claim.cc", "-O1").file, optimized.file].fails_with("another file");

    let mut pair = Pair::read(&program, &optimized);
    let addr = pair.output().section(".rodata").unwrap().addr;
    put(&mut pair.new, addr, b"?");
    hotfold!["verify", program.file, write("damaged", pair.new)].fails_with(&format!("{addr}: a loaded byte differs"));
}

/// The analysis is not known to miss these two, so the original is changed after the fact, in every place.
fn changed_flags_are_found() {
    const SET_IF_EQUAL: [u8; 3] = [0x0f, 0x94, 0xc0];
    let program = compile("every_claim.cc", "");
    let mut pair = Pair::read(&program, &program.rewrite("instrument", &[]));
    let runs = pair.runs_of("choose");
    let is_exposed = |both: &&[Run]| {
        let is_bare_increment = both[0].kind == RunKind::Counter && both[0].span.len() == 7;
        is_bare_increment
            && both[1].kind == RunKind::Copy
            && pair.insns(&both[1])[0].len >= 3
            && pair.is_unedited(both[1].of)
    };
    let copy = runs.windows(2).find(is_exposed).unwrap()[1];
    let mut reader = SET_IF_EQUAL.to_vec();
    reader.resize(pair.insns(&copy)[0].len.into(), 0x90);
    pair.put_in_original(copy.of, &reader);
    assert_eq!(pair.verdict(copy.span.start, &reader), Some(Rule::LiveFlags));
}

fn a_branch_into_a_redirect_is_found() {
    let program = compile("every_claim.cc", "");
    let mut pair = Pair::read(&program, &program.tuned(&[]));
    let (site, target) = (Span::sized(pair.input().section(".plt").unwrap().addr, 5), pair.function("add") + 1);
    let jump = pair.jump(site, target);
    pair.put_in_original(site.start, &jump);
    assert_eq!(pair.verdict(site.start, &jump), Some(Rule::IntoRedirect("a branch of the old code")));
}

fn an_inlined_frame_is_checked() {
    let program = compile("shortcuts.c", "");
    let mut pair = Pair::read(&program, &program.tuned(&[]));
    let runs = pair.runs_of("caller");
    let slots: Vec<_> = runs.iter().filter(|run| run.kind == RunKind::Slot).collect();
    let call = pair.run("caller", RunKind::Call);
    assert!(slots.len() == 2 && call.depth == 16, "{runs:#?}");
    // Any register may be pushed.
    pair.assert_flips_break(slots[0].span, 3, |rule| rule == Rule::Access);
    // A scale or an extension for an index that is not there changes nothing.
    pair.assert_flips_break(slots[1].span, 2, |rule| rule == Rule::Access);
    pair.assert_flips_break(call.span, 2, |rule| rule == Rule::Access);
    let rows = pair.fde(call.span.start).instructions;
    let rows = Span::sized(pair.address_of(rows), rows.iter().rposition(|&byte| byte != 0).unwrap() as u64);
    pair.assert_flips_break(rows, 2, |rule| matches!(rule, Rule::UnwindRow(_)));

    // The callee's `lea` becomes a load from its frame, in every place.
    let copies = runs.iter().filter(|run| run.kind == RunKind::Copy && run.depth > 0);
    let mut insns = copies.flat_map(|run| pair.insns(run).into_iter().map(|insn| (run.original(insn.addr), insn)));
    let (old, new) = insns.find(|(old, insn)| insn.len == 4 && pair.is_unedited(*old)).unwrap();
    let own = pair.runs_of("framed").into_iter().find(|it| Span::sized(it.of, it.span.len()).contains(old)).unwrap();
    for (offset, verdict) in [(0, None), (8, Some(Rule::Access)), (16, None), (0xfc, Some(Rule::Access))] {
        let load = [0x8b, 0x44, 0x24, offset];
        pair.put_in_original(old, &load);
        put(&mut pair.new, own.span.start + (old - own.of), &load);
        assert_eq!(pair.verdict(new.addr, &load), verdict, "at {offset}");
    }
}

fn folding_is_checked(machine: &str) {
    let program = compile("shortcuts.c", machine);
    let optimized = program.tuned(&[]);
    let mut pair = Pair::read(&program, &optimized);
    assert!(pair.runs_of("seldom").is_empty());
    let names = Elf::read(&optimized.file).symbols("seldom");
    assert!(names.iter().any(|name| name.start == pair.fragment("often").start.0), "{names:x?}");

    // The path that never ran calls a function that did.
    let retargeted = pair.edit(|kind| kind == EditKind::Retarget).unwrap();
    pair.assert_flips_break(retargeted, 2, is_successor);

    let folded = pair.old.symbol("seldom");
    for addr in (folded.start..folded.end).map(Addr) {
        let byte = pair.input().bytes_from(addr)[0];
        let is_edited = pair.map().edits.iter().any(|edit| edit.span().contains(addr));
        if !is_edited {
            pair.put_in_original(addr, &[byte ^ 0x10]);
            assert!(pair.verdict(addr, &[byte ^ 0x10]).is_some_and(is_successor), "at {addr}");
            pair.put_in_original(addr, &[byte]);
        }
    }
}

fn put(file: &mut [u8], addr: Addr, bytes: &[u8]) {
    let offset = Image::parse(file).unwrap().file_offset(addr).unwrap() as usize;
    file[offset..][..bytes.len()].copy_from_slice(bytes);
}

/// An original and an output of it.
struct Pair {
    old: Elf,
    new: Vec<u8>,
}

impl Pair {
    fn read(original: &Program, output: &Program) -> Self {
        Self { old: Elf::read(&original.file), new: read(&output.file) }
    }

    fn input(&self) -> Image<'_> {
        Image::parse(&self.old.bytes).unwrap()
    }

    fn output(&self) -> Image<'_> {
        Image::parse(&self.new).unwrap()
    }

    fn isa(&self) -> &'static dyn Isa {
        hotfold_isa::for_machine(self.input().machine)
    }

    fn map(&self) -> AddressMap<'_> {
        let output = self.output();
        AddressMap::parse(output.contents(output.section(AddressMap::SECTION).unwrap())).unwrap()
    }

    fn function(&self, name: &str) -> Addr {
        Addr(self.old.symbol(name).start)
    }

    fn fragment(&self, name: &str) -> Span {
        self.map().fragments.iter().find(|fragment| fragment.function == self.function(name)).unwrap().span
    }

    fn runs_of(&self, name: &str) -> Vec<Run> {
        let fragments = self.map().fragments.into_iter().filter(|fragment| fragment.function == self.function(name));
        fragments.flat_map(|fragment| fragment.runs().unwrap()).collect()
    }

    #[track_caller]
    fn run(&self, function: &str, kind: RunKind) -> Run {
        self.runs_of(function).into_iter().find(|run| run.kind == kind).unwrap()
    }

    fn insns(&self, run: &Run) -> Vec<Insn> {
        let mut insns = Vec::new();
        self.isa().decode(self.output().read(run.span).unwrap(), run.span.start, &mut insns);
        insns
    }

    /// The first copied instruction of `function` that is `wanted`.
    #[track_caller]
    fn copied(&self, function: &str, wanted: impl Fn(&Insn) -> bool) -> Span {
        let copies = self.runs_of(function).into_iter().filter(|run| run.kind == RunKind::Copy);
        copies.flat_map(|run| self.insns(&run)).find(wanted).unwrap().span()
    }

    fn edit(&self, wanted: impl Fn(EditKind) -> bool) -> Option<Span> {
        self.map().edits.iter().find(|edit| wanted(edit.kind)).map(|edit| edit.span())
    }

    fn is_unedited(&self, addr: Addr) -> bool {
        !self.map().edits.iter().any(|edit| edit.span().overlaps(Span::sized(addr, 16)))
    }

    fn fde(&self, addr: Addr) -> Fde<'_> {
        Frames::parse(&self.output()).unwrap().covering(addr).unwrap().clone()
    }

    /// Where `part` of the output's bytes is loaded.
    fn address_of(&self, part: &[u8]) -> Addr {
        let (output, offset) = (self.output(), (part.as_ptr().addr() - self.new.as_ptr().addr()) as u64);
        let load = output.loads().iter().rfind(|load| load.offset <= offset).unwrap();
        load.addr + (offset - load.offset)
    }

    /// The longest jump to `target` that fits `place`.
    fn jump(&self, place: Span, target: Addr) -> Vec<u8> {
        let (isa, mut code) = (self.isa(), Code::default());
        let form = isa.conventions().jumps.iter().rposition(|form| u64::from(form.size) <= place.len()).unwrap();
        isa.jump(form, Target::Fixed(target), &mut code);
        let (field, offset) = (code.fixups[0].field, code.fixups[0].offset);
        isa.patch(field, &mut code.bytes[offset as usize..], place.start + offset.into(), target).unwrap();
        code.bytes
    }

    fn put_in_original(&mut self, addr: Addr, bytes: &[u8]) {
        put(&mut self.old.bytes, addr, bytes);
        put(&mut self.new, addr, bytes);
    }

    /// The rule that the output breaks with `bytes` at `addr`. Unreadable tables count as [`Rule::Unsupported`].
    fn verdict(&self, addr: Addr, bytes: &[u8]) -> Option<Rule> {
        let mut damaged = self.new.clone();
        put(&mut damaged, addr, bytes);
        match verify(&self.input(), &Image::parse(&damaged).unwrap()).err()? {
            Error::Broken { rule, .. } => Some(rule),
            Error::Unproved(all) => Some(all[0].rule),
            _ => Some(Rule::Unsupported),
        }
    }

    /// The verdicts on flipping each bit of `span`.
    fn flips(&self, span: Span) -> Vec<Option<Rule>> {
        let bytes = self.output().read(span).unwrap().iter().zip(0..);
        bytes
            .flat_map(|(byte, offset)| (0..8).map(move |bit| self.verdict(span.start + offset, &[byte ^ 1 << bit])))
            .collect()
    }

    /// All flips but a few `harmless` ones must be caught, and at least one by the `expected` rule.
    #[track_caller]
    fn assert_flips_break(&self, span: Span, harmless: usize, expected: impl Fn(Rule) -> bool) {
        let verdicts = self.flips(span);
        let mut caught = verdicts.iter().flatten().copied();
        assert!(verdicts.len() - caught.clone().count() <= harmless && caught.any(expected), "{span}: {verdicts:?}");
    }

    #[track_caller]
    fn assert_every_flip_breaks(&self, span: Span, expected: impl Fn(Rule) -> bool) {
        self.assert_flips_break(span, 0, expected);
    }
}
