//! What is known of a whole program, and the look-ups in that. [`analysis`](crate::analysis) fills it in.

use hotfold_base::{Addr, Directory, Span};
use hotfold_elf::unwind::{Fde, Frames};
use hotfold_elf::{Error, Image, Relocation, RelocationKind};
use hotfold_isa::{Insn, Isa, Role};
use rayon::prelude::*;
use rustc_hash::FxHashSet;

use crate::code_bits::CodeBits;
use crate::{Function, FunctionId, Import, Pin, Revise, Xref, XrefKind, imports};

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
    pub(crate) revise: Option<Revise>,
    /// See [`Constraints::moves_whole`](crate::Constraints::moves_whole).
    pub(crate) moves_whole: bool,
    pub(crate) declared_starts: FxHashSet<Addr>,
    /// The functions and imports that are presumed not to return.
    pub(crate) no_return: FxHashSet<Addr>,
    /// The entries of each table that a jump is known to use, and that jump. Sorted.
    pub(crate) table_spans: Vec<(Span, Addr)>,
    /// Sorted.
    pub(crate) lookups: Vec<crate::Lookup>,
    pub(crate) return_address_readers: crate::solutions::ReturnAddressReaders,
    pub(crate) liveness: std::sync::OnceLock<crate::Liveness>,
    pub(crate) edits_interrupted_code: std::sync::OnceLock<bool>,
}

impl<'a> Program<'a> {
    /// Knows the file's tables, and none of its functions yet.
    pub(crate) fn empty(image: &'a Image<'a>) -> Result<Self, Error> {
        let isa = hotfold_isa::for_machine(image.machine);
        let (frames, relocations) = rayon::join(|| Frames::parse(image), || image.relocations());
        let stubs = imports::stub_spans(image);
        let code: Vec<_> = image.code().into_iter().filter(|span| !stubs.contains(span)).collect();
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
            moves_whole: false,
            declared_starts: FxHashSet::default(),
            no_return: FxHashSet::default(),
            table_spans: Vec::new(),
            lookups: Vec::new(),
            return_address_readers: Default::default(),
            liveness: Default::default(),
            edits_interrupted_code: Default::default(),
        })
    }

    pub(crate) fn insert_functions(&mut self, functions: impl IntoIterator<Item = Function<'a>>) {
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

    /// Pins the functions that overlap `span`, unless they have a reason already.
    pub fn pin(&mut self, span: Span, reason: Pin) {
        self.overlapping(span).iter_mut().for_each(|function| function.pin(reason));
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
        let mut insns = Vec::with_capacity(span.len() as usize / 3 + 4);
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
        let mut insns = [self.isa.decode_one(self.image.bytes_from(addr), addr)?];
        self.revise.iter().for_each(|revise| revise(&mut insns));
        Some(insns[0])
    }

    /// Whether the function at `span` may be folded with another. A probe would tell them apart.
    pub(crate) fn may_fold(&self, span: Span) -> bool {
        span.select(&self.probes, |&probe| probe).is_empty()
    }

    pub fn code_size(&self) -> u64 {
        self.code.iter().map(|region| region.len()).sum()
    }

    pub(crate) fn is_code(&self, addr: Addr) -> bool {
        Span::find(&self.code, addr, |&region| region).is_some()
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
