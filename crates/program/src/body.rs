//! The blocks of one function.
//!
//! A linked file does not say where blocks start, nor which bytes of a function are code. One linear sweep gives the
//! instructions. A block starts at each target and arrival, and after each instruction that ends one.
//!
//! ```text
//!       test edi, edi      block 0, Branch
//!       je   1f
//!       jmp  1f            block 1, Jump
//!       nop                filler that nothing falls into: no block
//! 1:    ret                block 2, Return
//! ```
//!
//! Blocks ascend and do not overlap. Only a block that known flow reaches is *certain*; any other may be data. A body takes
//! time in proportion to the function's size, and is made again whenever it is needed.

use std::ops::Range;

use hotfold_base::{Addr, Directory, Span, id};
use hotfold_isa::{Flow, Insn, Role};

use crate::{FunctionId, Program, Switches, Table, Xref, XrefKind};

id!(pub BlockId indexes Block);

pub struct Body<'p> {
    pub id: FunctionId,
    pub span: Span,
    pub bytes: &'p [u8],
    /// Every instruction, the padding between blocks included.
    pub insns: Vec<Insn>,
    /// In address order. The first starts at the function's start.
    pub blocks: Vec<Block>,
    pub switches: &'p Switches,
    /// Of the addresses in `span`.
    pub xrefs: &'p [Xref],
    has_labels: bool,
    directory: Directory,
}

/// Calls do not end a block, unless they are presumed not to return.
#[derive(Clone, Debug)]
pub struct Block {
    pub span: Span,
    pub insns: Range<u32>,
    pub exit: Exit,
    /// Whether control is known to come here other than by a direct jump or a fall-through from this function.
    pub is_arrival: bool,
    /// Whether known flow leads here. Any other block may be data, and is never copied or edited.
    pub is_certain: bool,
    taken: Option<BlockId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    /// Runs on into the next instruction.
    Fall,
    Jump(Addr),
    /// To this address, or on to the next instruction.
    Branch(Addr),
    Indirect,
    Return,
    /// A trap, or a call that is presumed not to return. If control does come back, it goes on.
    Stop,
}

impl Block {
    /// Where control normally goes if it takes no jump.
    pub fn falls_to(&self) -> Option<Addr> {
        matches!(self.exit, Exit::Fall | Exit::Branch(_)).then_some(self.span.end)
    }

    pub fn jumps_to(&self) -> Option<Addr> {
        if let Exit::Jump(target) | Exit::Branch(target) = self.exit { Some(target) } else { None }
    }
}

impl Program<'_> {
    pub fn body(&self, id: FunctionId) -> Body<'_> {
        let function = &self.functions[id];
        Body::new(self, id, self.decode(function.span), &function.switches)
    }
}

impl<'p> Body<'p> {
    pub(crate) fn new(program: &'p Program, id: FunctionId, insns: Vec<Insn>, switches: &'p Switches) -> Self {
        let span = program.functions[id].span;
        let (bytes, xrefs) = (program.image.read(span).unwrap_or_default(), program.xrefs_in(span));
        let has_labels = program.functions[id].has_labels;
        let (blocks, directory) = Default::default();
        let mut body = Self { id, span, bytes, insns, blocks, switches, xrefs, has_labels, directory };
        body.blocks = body.split(program, &body.marks());
        body.directory = Directory::new(&body.blocks, |block| block.span.start);
        for id in body.block_ids() {
            body.blocks[id].taken = body.blocks[id].jumps_to().and_then(|target| body.block_starting_at(target));
        }
        body.mark_certain();
        body
    }

    /// For each byte, why a block must start there.
    fn marks(&self) -> Vec<Mark> {
        let mut marks = vec![Mark::None; self.bytes.len()];
        let mut mark = |addr: Addr, mark: Mark| {
            if let Some(old) = marks.get_mut((addr - self.span.start) as usize) {
                *old = mark.max(*old);
            }
        };
        mark(self.span.start, Mark::Arrival);
        self.insns.iter().filter_map(Insn::destination).for_each(|target| mark(target, Mark::Target));
        self.switches.tables.iter().flat_map(|table| &table.targets).for_each(|&target| mark(target, Mark::Arrival));
        for xref in self.xrefs {
            match xref.kind {
                kind if kind.is_arrival() => mark(xref.target, Mark::Arrival),
                XrefKind::Address | XrefKind::Pointer => mark(xref.target, Mark::Target),
                _ => {}
            }
        }
        marks
    }

    fn split(&self, program: &Program, marks: &[Mark]) -> Vec<Block> {
        let mut blocks: Vec<Block> = Vec::with_capacity(self.insns.len() / 4 + 1);
        let mut is_open = false;
        for (insn, index) in self.insns.iter().zip(0..) {
            let mark = marks[(insn.addr - self.span.start) as usize];
            if is_open
                && mark == Mark::None
                && insn.flow == Flow::Next
                && let Some(block) = blocks.last_mut()
            {
                (block.span.end, block.insns.end) = (insn.end(), index + 1);
                continue;
            }
            if !is_open || mark != Mark::None {
                let is_fallen_into = blocks.last().is_some_and(|last| last.falls_to() == Some(insn.addr));
                if mark == Mark::None && insn.is_filler() && !is_fallen_into && !program.moves_whole {
                    continue;
                }
                let (span, is_arrival) = (insn.span(), mark == Mark::Arrival);
                blocks.push(Block {
                    span,
                    insns: index..index,
                    exit: Exit::Fall,
                    is_arrival,
                    is_certain: false,
                    taken: None,
                });
            }
            let Some(block) = blocks.last_mut() else { continue };
            block.exit = match insn.flow {
                Flow::Call if program.no_return.contains(&insn.target) => Exit::Stop,
                // No compiler lets a function run on into the next.
                Flow::Call | Flow::IndirectCall if insn.end() == self.span.end => Exit::Stop,
                Flow::Next | Flow::Call | Flow::IndirectCall => Exit::Fall,
                Flow::Jump => Exit::Jump(insn.target),
                Flow::Branch => Exit::Branch(insn.target),
                Flow::IndirectJump => Exit::Indirect,
                Flow::Return => Exit::Return,
                Flow::Trap | Flow::Invalid => Exit::Stop,
            };
            (block.span.end, block.insns.end, is_open) = (insn.end(), index + 1, block.exit == Exit::Fall);
        }
        blocks
    }

    fn mark_certain(&mut self) {
        let mut pending: Vec<_> = self.block_ids().filter(|&id| self.blocks[id].is_arrival).collect();
        while let Some(id) = pending.pop() {
            if !std::mem::replace(&mut self.blocks[id].is_certain, true) {
                pending.extend(self.successors(id));
            }
        }
    }

    pub fn block_ids(&self) -> impl DoubleEndedIterator<Item = BlockId> + use<> {
        (0..self.blocks.len()).map(BlockId::new)
    }

    pub fn block_starting_at(&self, addr: Addr) -> Option<BlockId> {
        self.block_at(addr).filter(|&id| self.blocks[id].span.start == addr)
    }

    pub fn block_at(&self, addr: Addr) -> Option<BlockId> {
        let index = self.directory.last_up_to(&self.blocks, addr, |block| block.span.start)?;
        self.blocks[index].span.contains(addr).then(|| BlockId::new(index))
    }

    /// The block of this function that `id` falls into.
    pub fn next(&self, id: BlockId) -> Option<BlockId> {
        self.blocks[id].falls_to().filter(|_| id.index() + 1 < self.blocks.len()).map(|_| BlockId(id.0 + 1))
    }

    /// The block of this function that `id` jumps or branches to.
    pub fn taken(&self, id: BlockId) -> Option<BlockId> {
        self.blocks[id].taken
    }

    /// The blocks of this function that `id` leads to directly.
    pub fn successors(&self, id: BlockId) -> impl Iterator<Item = BlockId> + use<> {
        self.next(id).into_iter().chain(self.taken(id))
    }

    pub fn insns_of(&self, id: BlockId) -> &[Insn] {
        let Range { start, end } = self.blocks[id].insns;
        &self.insns[start as usize..end as usize]
    }

    pub fn last_insn(&self, id: BlockId) -> &Insn {
        &self.insns[self.blocks[id].insns.end as usize - 1]
    }

    pub fn bytes_of(&self, insn: &Insn) -> &'p [u8] {
        &self.bytes[(insn.addr - self.span.start) as usize..][..insn.len.into()]
    }

    /// How many markers open the block. They stay in the old code, ahead of any jump to the copy. No-ops at a
    /// function's entry count too: they are there for a tracer to patch.
    pub fn markers(&self, id: BlockId) -> usize {
        let is_named =
            || self.xrefs_in(Span::sized(self.blocks[id].span.start, 1)).iter().any(|it| it.kind == XrefKind::Export);
        let stays =
            |insn: &&Insn| insn.role == Role::Marker || insn.role == Role::Nop && (id.index() == 0 || is_named());
        self.insns_of(id).iter().take_while(stays).count()
    }

    /// The tables that the jump which ends `id` is known to use.
    pub fn tables_of(&self, id: BlockId) -> impl Iterator<Item = &'p Table> + use<'p> {
        let switches = self.switches;
        switches.used_by(self.last_insn(id).addr).map(move |index| &switches.tables[index])
    }

    /// Whether `id` ends with a jump through a pointer that can only lead to another function.
    pub fn is_tail_call(&self, id: BlockId) -> bool {
        self.blocks[id].exit == Exit::Indirect && !self.has_labels && self.tables_of(id).next().is_none()
    }

    /// The blocks of this function that `table` leads to, each once.
    pub fn cases(&self, table: &Table) -> Vec<BlockId> {
        let mut cases: Vec<_> = table.targets.iter().filter_map(|&target| self.block_starting_at(target)).collect();
        cases.sort_unstable();
        cases.dedup();
        cases
    }

    pub fn xrefs_in(&self, span: Span) -> &'p [Xref] {
        span.select(self.xrefs, |xref| xref.target)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Mark {
    None,
    Target,
    Arrival,
}
