use hotfold_base::{Addr, Span};
use hotfold_elf::unwind::{Fde, Frames};
use hotfold_elf::{Error, Image, Relocation, RelocationKind};
use hotfold_isa::{Insn, Isa};
use rayon::prelude::*;
use rustc_hash::FxHashSet;

use crate::groups::Groups;
use crate::starts::InsnStarts;
use crate::{
    Function, FunctionId, Import, Mention, MentionKind, discover, imports, labels, mention, pins, scan, tables,
};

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
    /// Sorted by target.
    pub(crate) mentions: Vec<Mention>,
    pub(crate) starts: InsnStarts,
    pub(crate) declared_starts: FxHashSet<Addr>,
    /// The functions and imports that are presumed not to return.
    pub(crate) dead_ends: FxHashSet<Addr>,
    /// The entries of each table that a jump is known to use, and that jump. Sorted.
    pub(crate) table_spans: Vec<(Span, Addr)>,
    /// Sorted.
    pub(crate) lookups: Vec<crate::Lookup>,
    /// Found only if a far jump needs to know.
    pub(crate) dead_after_calls: std::sync::OnceLock<hotfold_isa::RegSet>,
}

impl<'a> Program<'a> {
    pub fn analyze(image: &'a Image<'a>) -> Result<Self, Error> {
        let (symbols, dynamic_symbols) = (image.symbols(), image.dynamic_symbols());
        let named: Vec<_> = symbols.iter().chain(&dynamic_symbols).filter(|symbol| symbol.is_function()).collect();
        let mut program = Self::empty(image)?;
        program.imports = imports::find(image, program.isa, &program.relocations, &dynamic_symbols);
        program.mentions = mention::outside_code(image, &program.relocations, &symbols, &dynamic_symbols);

        let declared = discover::declared(&program, &named);
        program.declared_starts.extend(declared.iter().map(|function| function.span.start));
        program.declared_starts.extend(program.imports.iter().map(|import| import.stub));
        program.add_functions(declared);
        program.add_functions(discover::undeclared(&program));
        discover::name(&mut program.functions, &named);
        program.scan_gaps();
        program.find_dead_ends();

        tables::recover_all(&mut program);
        let groups = Groups::find(&program);
        labels::classify(&mut program, &groups);
        pins::apply(&mut program);
        Ok(program)
    }

    fn empty(image: &'a Image<'a>) -> Result<Self, Error> {
        let isa = hotfold_isa::for_machine(image.machine).ok_or(Error::OtherMachine(image.machine.to_string()))?;
        let (frames, relocations) = rayon::join(|| Frames::parse(image), || image.relocations());
        let code = discover::function_space(image);
        Ok(Self {
            image,
            isa,
            frames: frames?,
            relocations: relocations?,
            functions: Vec::new(),
            imports: Vec::new(),
            mentions: Vec::new(),
            starts: InsnStarts::new(&code),
            code,
            declared_starts: FxHashSet::default(),
            dead_ends: FxHashSet::default(),
            table_spans: Vec::new(),
            lookups: Vec::new(),
            dead_after_calls: Default::default(),
        })
    }

    fn add_functions(&mut self, mut functions: Vec<Function<'a>>) {
        let mentions = functions.par_iter_mut().flat_map_iter(|function| scan::function(self, function)).collect();
        self.add_mentions(mentions);
        self.functions.extend(functions);
        self.functions.sort_by_key(|function| function.span.start);
    }

    pub(crate) fn add_mentions(&mut self, mentions: Vec<Mention>) {
        self.mentions.extend(mentions);
        // The stable sort merges sorted runs, so adding a few costs one pass.
        self.mentions.par_sort();
        self.mentions.dedup();
    }

    fn scan_gaps(&mut self) {
        let (gaps, mentions): (Vec<_>, Vec<_>) = discover::gaps(self)
            .into_par_iter()
            .map(|gap| {
                let insns = self.decode(gap);
                ((gap, insns.iter().all(Insn::is_filler)), scan::gap(self, gap, &insns))
            })
            .unzip();
        self.add_mentions(mentions.concat());
        for (gap, is_filler) in gaps {
            let is_unused = is_filler && self.mentions_in(gap).iter().all(|mention| mention.kind.is_guess());
            if let Some(before) = self.function_at(gap.start.offset(-1)).filter(|_| is_unused) {
                let before = &mut self.functions[before];
                before.spare_bytes = if before.traits.runs_off_its_end { 0 } else { gap.len() as u32 };
            }
        }
    }

    fn find_dead_ends(&mut self) {
        let functions = self.functions.iter().filter(|function| function.traits.never_returns);
        let imports = self.imports.iter().filter(|import| import.never_returns());
        self.dead_ends =
            functions.map(|function| function.span.start).chain(imports.map(|import| import.stub)).collect();
    }

    pub fn function_ids(&self) -> impl IndexedParallelIterator<Item = FunctionId> + use<> {
        (0..self.functions.len()).into_par_iter().map(FunctionId::new)
    }

    pub fn function_at(&self, addr: Addr) -> Option<FunctionId> {
        Span::find(&self.functions, addr, |function| function.span).map(FunctionId::new)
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

    /// The mentions of the addresses in `span`, in order.
    pub fn mentions_in(&self, span: Span) -> &[Mention] {
        span.select(&self.mentions, |mention| mention.target)
    }

    /// Whether control might arrive at the target of `mention` because of it.
    pub fn may_arrive(&self, mention: &Mention) -> bool {
        mention.kind != MentionKind::Access && (!mention.kind.is_guess() || self.starts.contains(mention.target))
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
        insns
    }

    pub fn code_size(&self) -> u64 {
        self.code.iter().map(|region| region.len()).sum()
    }

    pub(crate) fn is_code(&self, addr: Addr) -> bool {
        Span::find(&self.code, addr, |&region| region).is_some()
    }

    /// A jump that uses the table entry at `addr`.
    pub(crate) fn table_owner(&self, addr: Addr) -> Option<Addr> {
        Span::find(&self.table_spans, addr, |table| table.0).map(|index| self.table_spans[index].1)
    }
}
