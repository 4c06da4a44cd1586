//! The order of the analyses, and the only place where their results enter a [`Program`].
//!
//! Each analysis reads the program as far as it is known, and returns a table of what it found. The order matters: tables
//! of jumps need the functions, labels need the tables, and pins need both. A function keeps the first reason that pins
//! it, except that code which depends on its address has the more telling one.

use hotfold_base::Span;
use hotfold_elf::{Error, Image};
use rayon::prelude::*;

use crate::address_dependent::{self, Runtime};
use crate::groups::Groups;
use crate::labels::{self, Verdict};
use crate::solutions::ReturnAddressReaders;
use crate::tables::{self, Recovered, Tables};
use crate::{Constraints, Function, Options, Pin, Program, XrefKind, discover, imports, pins, scan, vtables, xref};

impl<'a> Program<'a> {
    /// With the default options.
    pub fn analyze(image: &'a Image<'a>) -> Result<Self, Error> {
        Self::analyze_with(image, &Options::default())
    }

    pub fn analyze_with(image: &'a Image<'a>, options: &Options) -> Result<Self, Error> {
        let ((symbols, dynamic_symbols), program) =
            rayon::join(|| (image.symbols(), image.dynamic_symbols()), || Self::empty(image));
        let named: Vec<_> = symbols.iter().chain(&dynamic_symbols).filter(|symbol| symbol.is_function()).collect();
        let mut program = program?;
        program.imports = imports::find(image, program.isa, &program.relocations, &dynamic_symbols);
        let xrefs = || xref::outside_code(image, &program.relocations, &symbols, &dynamic_symbols);
        let (xrefs, declared) = rayon::join(xrefs, || discover::declared(&program, &named));
        program.xrefs = xrefs;
        program.note_declared_starts(&declared);
        program.add_functions(declared);
        let runtimes = Runtime::find(image, &dynamic_symbols);
        let owner_of_gaps = runtimes.iter().find_map(|runtime| runtime.undescribed());
        if owner_of_gaps.is_none() {
            program.add_functions(discover::undeclared(&program));
        }
        discover::name(&mut program.functions, &named);
        program.scan_gaps(owner_of_gaps);
        program.find_no_return();

        program.add_tables(tables::recover_all(&program));
        let groups = Groups::find(&program);
        program.add_verdicts(labels::classify(&program, &groups));
        let has_labels = labels::holders(&program, &groups);
        program.functions.iter_mut().zip(has_labels).for_each(|(function, has)| function.has_labels = has);
        program.set_pins(pins::find(&program));
        let located: Vec<_> = symbols.iter().chain(&dynamic_symbols).filter(|symbol| symbol.is_located()).collect();
        for (span, pin) in address_dependent::find(&program, &runtimes, &located).into_iter().rev() {
            program.overlapping(span).iter_mut().for_each(|function| function.pin = Some(pin));
        }
        program.reclassify(vtables::classify(&program, &dynamic_symbols));
        program.return_address_readers = ReturnAddressReaders::find(&program);
        program.liveness();
        Ok(program.skipping(options))
    }

    /// For a program that describes its own code, so that nothing is guessed. `pins` has the last word on each
    /// function's pin, but for the user's.
    pub fn constrained<E: From<Error>>(
        image: &'a Image<'a>,
        constraints: Constraints<'a>,
        options: &Options,
        pins: impl FnOnce(&Self) -> Result<Vec<Option<Pin>>, E>,
    ) -> Result<Self, E> {
        let Constraints { functions, xrefs, revise, moves_whole, constants_are_addresses } = constraints;
        let (mut program, functions) = (Self::empty(image)?, Vec::from_iter(&functions));
        (program.xrefs, program.revise, program.moves_whole) = (xrefs, Some(revise), moves_whole);
        let declared = discover::declared(&program, &functions);
        program.declared_starts = declared.iter().map(|function| function.span.start).collect();
        program.add_functions(declared);
        discover::name(&mut program.functions, &functions);
        program.scan_gaps(None);
        program.find_no_return();
        if constants_are_addresses {
            let constants = program.xrefs.iter_mut().filter(|xref| xref.kind == XrefKind::Constant);
            constants.for_each(|xref| xref.kind = XrefKind::Address);
        }
        program.set_pins(pins::find(&program));
        program.set_pins(pins(&program)?);
        Ok(program.skipping(options))
    }

    /// Calls to these are not listed among the xrefs, so a callee whose callers matter is left out.
    fn note_declared_starts(&mut self, declared: &[Function]) {
        let ordinary =
            declared.par_iter().filter(|function| !address_dependent::takes_its_return_address(self, function.span));
        let starts: Vec<_> = ordinary.map(|function| function.span.start).collect();
        self.declared_starts = starts.into_iter().chain(self.imports.iter().map(|import| import.stub)).collect();
    }

    fn add_functions(&mut self, mut functions: Vec<Function<'a>>) {
        let xrefs = functions.par_iter_mut().flat_map_iter(|function| scan::function(self, function)).collect();
        self.add_xrefs(xrefs);
        self.insert_functions(functions);
    }

    /// If a runtime owns the code in the gaps, each becomes one function that is pinned for that reason.
    fn scan_gaps(&mut self, owner: Option<Pin>) {
        let (gaps, xrefs): (Vec<_>, Vec<_>) = discover::gaps(self)
            .into_par_iter()
            .map(|gap| {
                let insns = discover::decode_gap(self, gap);
                let filler: u64 = insns.iter().filter(|insn| insn.is_filler()).map(|insn| u64::from(insn.len)).sum();
                ((gap, filler), scan::gap(self, gap, &insns))
            })
            .unzip();
        let is_padding = |&&(gap, filler): &&(Span, u64)| owner.is_none() || filler == gap.len();
        self.padding = gaps.iter().filter(is_padding).map(|&(_, filler)| filler).sum();
        let gaps: Vec<_> = gaps.into_iter().map(|(gap, filler)| (gap, filler == gap.len())).collect();
        self.add_xrefs(xrefs.concat());
        for &(gap, is_filler) in &gaps {
            let is_unused = is_filler && self.xrefs_in(gap).iter().all(|xref| xref.kind == XrefKind::Suspect);
            if let Some(before) = self.function_at(gap.start.offset(-1)).filter(|_| is_unused) {
                let before = &mut self.functions[before];
                before.spare_bytes = if before.traits.runs_off_its_end { 0 } else { spare_bytes(gap) };
            }
        }
        if owner.is_some() {
            let owned = gaps.into_iter().filter(|&(_, is_filler)| !is_filler);
            self.insert_functions(owned.map(|(span, _)| Function { span, pin: owner, ..Function::default() }));
        }
    }

    fn find_no_return(&mut self) {
        let functions = self.functions.iter().filter(|function| function.traits.never_returns);
        let imports = self.imports.iter().filter(|import| import.never_returns());
        self.no_return =
            functions.map(|function| function.span.start).chain(imports.map(|import| import.stub)).collect();
    }

    fn add_tables(&mut self, Tables { by_function, spans, mut cases }: Tables) {
        for (id, Recovered { switches, has_pointer_jump, opaque, lookups }) in by_function {
            self.lookups.extend(lookups);
            let function = &mut self.functions[id];
            (function.switches, function.traits.has_pointer_jump) = (switches, has_pointer_jump);
            function.opaque |= opaque;
        }
        self.table_spans = spans;
        cases.extend(tables::suspects(self));
        self.add_xrefs(cases);
    }

    fn add_verdicts(&mut self, verdicts: Vec<Verdict>) {
        for (index, Verdict { opaque, pin, labels }) in verdicts.into_iter().enumerate() {
            let function = &mut self.functions[index];
            (function.opaque, function.pin) = (opaque, function.pin.or(pin));
            self.reclassify(labels);
        }
    }

    /// Gives the xrefs with these indices new kinds.
    fn reclassify(&mut self, kinds: Vec<(usize, XrefKind)>) {
        kinds.into_iter().for_each(|(index, kind)| self.xrefs[index].kind = kind);
    }

    fn set_pins(&mut self, pins: Vec<Option<Pin>>) {
        self.functions.iter_mut().zip(pins).for_each(|(function, pin)| function.pin = pin);
    }

    /// Comes last, so that a function which must stay anyway says why.
    fn skipping(mut self, options: &Options) -> Self {
        options.skipped.iter().for_each(|&span| self.pin(span, Pin::Skipped));
        self
    }
}

/// How many bytes at the start of a gap of filler may be overwritten. Those before the next function may be data of
/// that function which only looks like filler, so only what would be padding at any alignment counts.
fn spare_bytes(gap: Span) -> u32 {
    const WORD: u64 = 8;
    let end = gap.start.align_up(WORD);
    if end + WORD <= gap.end { (end - gap.start) as u32 } else { 0 }
}

#[cfg(test)]
mod tests {
    use hotfold_elf::sample::{self, TEXT};

    use super::*;
    use crate::{Exit, FunctionId};

    /// `jmp +1; ret; ret`, whose second instruction nothing reaches.
    const SKIPS_ONE: &[u8] = b"\xeb\x01\xc3\xc3";

    fn pins(functions: &[(&str, &[u8])], options: &Options) -> Vec<Option<Pin>> {
        let file = sample::program(functions);
        let image = Image::parse(&file).unwrap();
        Program::analyze_with(&image, options).unwrap().functions.iter().map(|function| function.pin).collect()
    }

    #[test]
    fn a_branch_ends_a_block_and_its_target_starts_one() {
        // test edi, edi; je +2; inc eax; ret
        let file = sample::program(&[("main", b"\x85\xff\x74\x02\xff\xc0\xc3")]);
        let image = Image::parse(&file).unwrap();
        let program = Program::analyze(&image).unwrap();
        let blocks = program.body(FunctionId::new(0)).blocks;
        let blocks = Vec::from_iter(blocks.iter().map(|block| (block.span.start - TEXT, block.exit)));
        assert_eq!(blocks, [(0, Exit::Branch(TEXT + 6)), (4, Exit::Fall), (6, Exit::Return)]);
    }

    #[test]
    fn a_block_that_nothing_reaches_may_be_data() {
        let file = sample::program(&[("main", SKIPS_ONE)]);
        let image = Image::parse(&file).unwrap();
        let program = Program::analyze(&image).unwrap();
        let blocks = program.body(FunctionId::new(0)).blocks;
        assert_eq!(Vec::from_iter(blocks.iter().map(|block| block.is_certain)), [true, false, true]);
    }

    #[test]
    fn code_that_is_read_as_data_is_pinned() {
        // mov eax, [rip + 1]; ret
        let functions = [("reader", &b"\x8b\x05\x01\0\0\0\xc3"[..]), ("read", SKIPS_ONE)];
        assert_eq!(pins(&functions, &Options::default()), [None, Some(Pin::DataInCode)]);
    }

    #[test]
    fn a_skipped_function_keeps_a_reason_that_it_has() {
        // A jump to the second byte of `xor eax, eax`.
        let functions = [("odd", &b"\xeb\x01\x31\xc0\xc3"[..]), ("skipped", SKIPS_ONE), ("free", SKIPS_ONE)];
        let options = Options { skipped: vec![Span::sized(TEXT, 6)] };
        assert_eq!(pins(&functions, &options), [Some(Pin::OverlappingInstructions), Some(Pin::Skipped), None]);
    }

    #[test]
    fn filler_has_a_block_only_if_the_function_moves_whole() {
        // jmp +1; nop; ret
        let file = sample::program(&[("main", b"\xeb\x01\x90\xc3")]);
        let image = Image::parse(&file).unwrap();
        let blocks = |moves_whole| {
            let functions = image.symbols().into_iter().filter(|symbol| symbol.is_function()).collect();
            let constraints = Constraints {
                functions,
                xrefs: Vec::new(),
                revise: Box::new(|_| {}),
                moves_whole,
                constants_are_addresses: false,
            };
            let program = Program::constrained::<Error>(&image, constraints, &Options::default(), |_| Ok(vec![None]));
            program.unwrap().body(FunctionId::new(0)).blocks.len()
        };
        assert_eq!([false, true].map(blocks), [2, 3]);
    }
}
