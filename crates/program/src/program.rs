use hotfold_base::{Addr, Directory, Span};
use hotfold_elf::unwind::{Fde, Frames};
use hotfold_elf::{Error, Image, Relocation, RelocationKind, Symbol};
use hotfold_isa::{Insn, Isa, Role};
use rayon::prelude::*;
use rustc_hash::FxHashSet;

use crate::address_dependent::{self, Runtime};
use crate::code_bits::CodeBits;
use crate::groups::Groups;
use crate::{Function, FunctionId, Import, Pin, Xref, XrefKind, discover, imports, labels, pins, scan, tables, xref};

/// Changes consecutive decoded instructions to what they mean once the program has patched them.
pub type Revise = Box<dyn Fn(&mut [Insn]) + Send + Sync>;

pub struct Program<'a> {
    pub image: &'a Image<'a>,
    pub isa: &'static dyn Isa,
    pub frames: Frames<'a>,
    pub relocations: Vec<Relocation>,
    /// Sorted and disjoint.
    pub functions: Vec<Function<'a>>,
    pub imports: Vec<Import<'a>>,
    /// The ranges that can hold functions.
    pub code: Vec<Span>,
    /// How many of their bytes are filler between functions.
    pub padding: u64,
    /// Holds all of the code that has debug information. It is the whole file until the caller knows better.
    pub debugged: Span,
    /// Sorted by target.
    pub(crate) xrefs: Vec<Xref>,
    /// For those two lists, whose addresses change only in `add_xrefs` and `insert_functions`.
    function_directory: Directory,
    xref_directory: Directory,
    /// Where an instruction of a known function starts.
    pub(crate) starts: CodeBits,
    /// Where a straight line of code reads a flag or a veneer register that it has not set.
    pub(crate) needs_a_value: CodeBits,
    pub(crate) veneer_registers: hotfold_isa::RegSet,
    /// The addresses of the USDT probes, ascending.
    probes: Vec<Addr>,
    revise: Option<Revise>,
    pub(crate) declared_starts: FxHashSet<Addr>,
    /// The functions and imports that are presumed not to return.
    pub(crate) no_return: FxHashSet<Addr>,
    /// The entries of each table that a jump is known to use, and that jump. Sorted.
    pub(crate) table_spans: Vec<(Span, Addr)>,
    /// Sorted.
    pub(crate) lookups: Vec<crate::Lookup>,
    pub(crate) return_address_readers: crate::return_addresses::ReturnAddressReaders,
    pub(crate) liveness: std::sync::OnceLock<crate::Liveness>,
}

impl<'a> Program<'a> {
    pub fn analyze(image: &'a Image<'a>) -> Result<Self, Error> {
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

        tables::recover_all(&mut program);
        let groups = Groups::find(&program);
        labels::classify(&mut program, &groups);
        pins::apply(&mut program);
        let located: Vec<_> = symbols.iter().chain(&dynamic_symbols).filter(|symbol| symbol.is_located()).collect();
        address_dependent::pin(&mut program, &runtimes, &located);
        crate::vtables::classify(&mut program, &dynamic_symbols);
        program.return_address_readers = crate::return_addresses::ReturnAddressReaders::find(&program);
        program.liveness();
        Ok(program)
    }

    /// A kernel has a symbol for each of its `functions`, and tables that say the rest, so nothing is guessed.
    /// `xrefs` are those that no instruction makes.
    pub fn of_kernel(
        image: &'a Image<'a>,
        functions: &[&Symbol<'a>],
        xrefs: Vec<Xref>,
        revise: Revise,
    ) -> Result<Self, Error> {
        let mut program = Self { xrefs, revise: Some(revise), ..Self::empty(image)? };
        let declared = discover::declared(&program, functions);
        program.declared_starts = declared.iter().map(|function| function.span.start).collect();
        program.add_functions(declared);
        discover::name(&mut program.functions, functions);
        program.scan_gaps(None);
        program.find_no_return();
        // No mere number is as large as a kernel's addresses.
        let constants = program.xrefs.iter_mut().filter(|xref| xref.kind == XrefKind::Constant);
        constants.for_each(|xref| xref.kind = XrefKind::Address);
        pins::apply(&mut program);
        Ok(program)
    }

    fn empty(image: &'a Image<'a>) -> Result<Self, Error> {
        let isa = hotfold_isa::for_machine(image.machine);
        let (frames, relocations) = rayon::join(|| Frames::parse(image), || image.relocations());
        let code = discover::function_space(image);
        let mut probes: Vec<_> = image.probes().iter().map(|probe| probe.addr).collect();
        probes.sort_unstable();
        Ok(Self {
            image,
            isa,
            frames: frames?,
            relocations: relocations?,
            functions: Vec::new(),
            imports: Vec::new(),
            xrefs: Vec::new(),
            function_directory: Directory::default(),
            xref_directory: Directory::default(),
            starts: CodeBits::new(&code),
            needs_a_value: CodeBits::new(&code),
            veneer_registers: isa.conventions().veneer_registers,
            probes,
            revise: None,
            code,
            padding: 0,
            debugged: image.span(),
            declared_starts: FxHashSet::default(),
            no_return: FxHashSet::default(),
            table_spans: Vec::new(),
            lookups: Vec::new(),
            return_address_readers: Default::default(),
            liveness: Default::default(),
        })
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

    fn insert_functions(&mut self, functions: impl IntoIterator<Item = Function<'a>>) {
        self.functions.extend(functions);
        self.functions.sort_by_key(|function| function.span.start);
        self.function_directory = Directory::new(&self.functions, |function| function.span.start);
    }

    pub(crate) fn add_xrefs(&mut self, xrefs: Vec<Xref>) {
        self.xrefs.extend(xrefs);
        // The stable sort merges sorted runs, so adding a few costs one pass.
        self.xrefs.par_sort();
        self.xrefs.dedup();
        self.xref_directory = Directory::new(&self.xrefs, |xref| xref.target);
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

    /// Pins the functions that overlap `span`, and says how many there are.
    pub fn pin(&mut self, span: Span, reason: Pin) -> usize {
        let functions = self.overlapping(span);
        functions.iter_mut().for_each(|function| function.pin(reason));
        functions.len()
    }

    pub(crate) fn overlapping(&mut self, span: Span) -> &mut [Function<'a>] {
        let first = self.functions.partition_point(|function| function.span.end <= span.start);
        let rest = &mut self.functions[first..];
        let count = if span.is_empty() { 0 } else { rest.partition_point(|function| function.span.start < span.end) };
        &mut rest[..count]
    }

    pub fn function_ids(&self) -> impl IndexedParallelIterator<Item = FunctionId> + use<> {
        (0..self.functions.len()).into_par_iter().map(FunctionId::new)
    }

    pub fn function_at(&self, addr: Addr) -> Option<FunctionId> {
        let index = self.function_directory.last_up_to(&self.functions, addr, |function| function.span.start)?;
        self.functions[index].span.contains(addr).then(|| FunctionId::new(index))
    }

    pub fn function_starting_at(&self, addr: Addr) -> Option<FunctionId> {
        self.function_at(addr).filter(|&id| self.functions[id].span.start == addr)
    }

    pub fn import_at(&self, stub: Addr) -> Option<&Import<'a>> {
        Span::sized(stub, 1).select(&self.imports, |import| import.stub).first()
    }

    pub fn fde(&self, function: &Function) -> Option<&Fde<'a>> {
        function.fde.map(|index| &self.frames.fdes[index as usize])
    }

    /// The xrefs of the addresses in `span`, in order.
    pub fn xrefs_in(&self, span: Span) -> &[Xref] {
        self.xref_directory.select(&self.xrefs, span, |xref| xref.target)
    }

    /// Whether control might arrive at the target of `xref` because of it.
    pub fn may_arrive(&self, xref: &Xref) -> bool {
        xref.kind != XrefKind::Access && (!xref.kind.is_guess() || self.starts.contains(xref.target))
    }

    pub fn relocation_at(&self, addr: Addr) -> Option<&Relocation> {
        Span::sized(addr, 1).select(&self.relocations, |relocation| relocation.at).first()
    }

    /// The address in this file that the word at `addr` holds when the program starts, if it holds one.
    pub fn pointer_at(&self, addr: Addr) -> Option<Addr> {
        match self.relocation_at(addr) {
            Some(relocation) => (relocation.kind == RelocationKind::Relative).then_some(Addr(relocation.addend)),
            None if self.image.position_independent => None,
            None => self.image.integer(addr, 8).map(Addr),
        }
    }

    pub fn decode(&self, span: Span) -> Vec<Insn> {
        let mut insns = Vec::with_capacity(span.len() as usize / 4 + 1);
        self.isa.decode(self.image.read(span).unwrap_or_default(), span.start, &mut insns);
        // The no-op of a probe does work, and so is copied. Those that open a function stay where they are anyway.
        for &probe in span.select(&self.probes, |&probe| probe) {
            let rest = insns.iter_mut().skip_while(|insn| matches!(insn.role, Role::Marker | Role::Nop));
            rest.filter(|insn| insn.addr == probe).for_each(|insn| insn.role = Role::Plain);
        }
        self.revise.iter().for_each(|revise| revise(&mut insns));
        insns
    }

    /// Decodes one instruction without regard to those before it.
    pub fn instruction_at(&self, addr: Addr) -> Option<Insn> {
        const LONGEST: usize = 15;
        self.decode(Span::sized(addr, self.image.bytes_from(addr).len().min(LONGEST) as u64)).first().copied()
    }

    /// Whether the copy of the function at `span` may hold an instruction twice. In each scope, gdb stops at only one
    /// copy of a line.
    pub fn may_duplicate(&self, span: Span) -> bool {
        !self.debugged.overlaps(span)
    }

    /// Whether the function at `span` may be folded with another. A debugger or a probe would tell them apart.
    pub(crate) fn may_fold(&self, span: Span) -> bool {
        !self.debugged.overlaps(span) && span.select(&self.probes, |&probe| probe).is_empty()
    }

    pub fn code_size(&self) -> u64 {
        self.code.iter().map(|region| region.len()).sum()
    }

    pub(crate) fn is_code(&self, addr: Addr) -> bool {
        Span::find(&self.code, addr, |&region| region).is_some()
    }

    pub(crate) fn is_filler(&self, span: Span) -> bool {
        discover::decode_gap(self, span).iter().all(Insn::is_filler)
    }

    /// Whether an instruction starts at `addr`, and it is not a function's first.
    pub(crate) fn is_inner_instruction(&self, addr: Addr) -> bool {
        self.starts.contains(addr) && self.function_starting_at(addr).is_none()
    }

    /// A jump that uses the table entry at `addr`.
    pub(crate) fn table_owner(&self, addr: Addr) -> Option<Addr> {
        Span::find(&self.table_spans, addr, |table| table.0).map(|index| self.table_spans[index].1)
    }
}

/// How many bytes at the start of a gap of filler may be overwritten. Those before the next function may be data of
/// that function which only looks like filler, so only what would be padding at any alignment counts.
fn spare_bytes(gap: Span) -> u32 {
    const WORD: u64 = 8;
    let end = gap.start.align_up(WORD);
    if end + WORD <= gap.end { (end - gap.start) as u32 } else { 0 }
}
