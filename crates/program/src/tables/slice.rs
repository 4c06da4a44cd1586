//! Follows the target of an indirect jump backwards, to the table that it came from.
//!
//! The search is optimistic: a path on which a register holds something unknown is passed over, since such paths
//! mostly run through calls that never return. It finds tables that *may* be used, never proves that none other is.
//!
//! ```text
//! lea    rdx, [table]              the base
//! movsxd rax, [rdx + rdi * 4]      the entry: four bytes, signed
//! add    rax, rdx
//! jmp    rax                       the search starts here, and yields a `Dispatch`
//! ```

use hotfold_base::Addr;
use hotfold_isa::{Extend, FlagUse, Memory, Operation, Place, Reg};
use smallvec::SmallVec;

use super::graph::{Calls, Graph};
use crate::{BlockId, Format};

/// How many copies of a value are followed.
const DEPTH: u8 = 4;

/// One way in which a jump uses a table.
pub(super) struct Dispatch {
    pub jump: Addr,
    pub format: Format,
    /// The number of entries that a range check allows.
    pub bound: Option<usize>,
    /// The instructions that form the table's address.
    pub sources: Vec<usize>,
    /// The instructions from the load to the jump.
    pub steps: Vec<usize>,
}

#[derive(Default)]
pub(super) struct Jump {
    pub dispatches: Vec<Dispatch>,
    /// Its target can be an address that was taken somewhere else.
    pub is_pointer: bool,
    /// Its target can be computed in a way that is not understood.
    pub is_opaque: bool,
}

pub(super) fn jump(graph: &Graph, block: BlockId) -> Jump {
    let index = graph.insns(block.0).end - 1;
    let mut slicer = Slicer { graph, addr: graph.body.insns[index].addr, jump: Jump::default() };
    match graph.effect(index).operation {
        Operation::JumpTo(reg) => slicer.target(reg, vec![index]),
        Operation::JumpThrough(memory) => slicer.pointer(memory, index),
        _ => slicer.jump.is_pointer = true,
    }
    slicer.jump.is_opaque |= !graph.can_visit(1);
    slicer.jump
}

/// A constant that a register may hold, and the instruction that formed it.
#[derive(Clone, Copy)]
struct Constant {
    value: Addr,
    source: usize,
}

/// A load of a table's entry, with the instructions that carry it on.
struct Entry {
    load: usize,
    from: Memory,
    extend: Extend,
    moves: Vec<usize>,
}

struct Slicer<'a> {
    graph: &'a Graph<'a>,
    addr: Addr,
    jump: Jump,
}

impl Slicer<'_> {
    /// `steps` lead from the use of `reg` to the jump, the use last.
    fn target(&mut self, reg: Reg, steps: Vec<usize>) {
        let definitions = self.graph.definitions(reg, steps[steps.len() - 1], Calls::Clobber);
        self.jump.is_pointer |= definitions.is_empty();
        for at in definitions {
            let steps = [&steps[..], &[at]].concat();
            match self.graph.effect(at).operation {
                Operation::Move { from, .. } if steps.len() <= DEPTH.into() => self.target(from, steps),
                Operation::Load { from, extend: Extend::NONE, .. } => self.pointer(from, at),
                Operation::Add { left, right, extend, shift, .. } => {
                    let commutes = extend == Extend::NONE && shift == 0;
                    let found = self.offsets(left, right, extend, shift, &steps)
                        || commutes && self.offsets(right, left, extend, 0, &steps);
                    self.jump.is_opaque |= !found;
                }
                Operation::Offset { .. } | Operation::Arithmetic | Operation::Move { .. } => self.jump.is_opaque = true,
                _ => self.jump.is_pointer = true,
            }
        }
    }

    fn pointer(&mut self, memory: Memory, load: usize) {
        self.jump.is_pointer = true;
        self.jump.is_opaque |= self.graph.labels().next().is_some() && self.holds_a_sum(memory);
        let Some(index) = memory.index.filter(|_| memory.scale == 8) else { return };
        let tables = match memory.base {
            Some(base) => self.constants(base, load, DEPTH).iter().map(|constant| constant.value).collect(),
            None => vec![Addr(0)],
        };
        for table in tables {
            let format = Format { addr: table.offset(memory.offset), entry: Extend::NONE, shift: 0, base: None };
            let bound = self.bound(index, load);
            self.jump.dispatches.push(Dispatch {
                jump: self.addr,
                format,
                bound,
                sources: Vec::new(),
                steps: Vec::new(),
            });
        }
    }

    /// Whether a sum with a table's entry is spilled to `slot`. Without optimization, clang passes every target of a
    /// `goto` through the stack.
    fn holds_a_sum(&self, slot: Memory) -> bool {
        let conventions = self.graph.program.isa.conventions();
        let is_on_stack = [conventions.stack_pointer, conventions.frame_pointer].map(Some).contains(&slot.base);
        let is_a_sum = |at: usize| match self.graph.effect(at).operation {
            Operation::Add { left, right, .. } => {
                [left, right].into_iter().any(|reg| !self.entries(reg, at, Extend::NONE, DEPTH).is_empty())
            }
            _ => false,
        };
        let stores = if is_on_stack && slot.index.is_none() { self.graph.stores_to(slot) } else { &[] };
        stores.iter().any(|&(at, from)| self.graph.definitions(from, at, Calls::Clobber).into_iter().any(is_a_sum))
    }

    /// Recognises `base + (entry << shift)`, where the last of `steps` is the sum.
    fn offsets(&mut self, base: Reg, entry: Reg, extend: Extend, shift: u8, steps: &[usize]) -> bool {
        let (sum, known) = (steps[steps.len() - 1], self.jump.dispatches.len());
        let entries = self.entries(entry, sum, extend, DEPTH);
        let bases = if entries.is_empty() { SmallVec::new() } else { self.constants(base, sum, DEPTH) };
        for Entry { load, from, extend: entry, moves } in entries {
            // Without optimization, gcc scales the index by hand and uses the two registers the other way round.
            let swapped = from.index.filter(|_| from.scale == 1).map(|table| (table, from.base));
            for (table, index) in from.base.map(|table| (table, from.index)).into_iter().chain(swapped) {
                let bound = index.filter(|_| from.scale == entry.size).and_then(|index| self.bound(index, load));
                let tables = self.constants(table, load, DEPTH);
                for table in tables.into_iter().take_while(|_| self.graph.can_visit(bases.len() + 1)) {
                    let own: Vec<_> = bases.iter().filter(|base| base.value == table.value).collect();
                    let Some(base) = own.first().copied().or(bases.first().filter(|_| bases.len() == 1)) else {
                        continue;
                    };
                    let format = Format { addr: table.value.offset(from.offset), entry, shift, base: Some(base.value) };
                    let sources = own.iter().map(|base| base.source).chain([table.source]).collect();
                    let steps = [steps, &moves, &[load]].concat();
                    self.jump.dispatches.push(Dispatch { jump: self.addr, format, bound, sources, steps });
                }
            }
        }
        self.jump.dispatches.len() > known
    }

    /// The indexed loads whose result, widened by `outer`, `reg` may hold before the instruction at `at`.
    fn entries(&self, reg: Reg, at: usize, outer: Extend, depth: u8) -> Vec<Entry> {
        // Widening what is already narrower changes nothing.
        let combined = |inner: Extend| if outer.size <= inner.size { outer } else { inner };
        let mut entries = Vec::new();
        for at in self.graph.definitions(reg, at, Calls::Clobber) {
            match self.graph.effect(at).operation {
                Operation::Load { from, extend, .. }
                    if from.index.is_some() && combined(extend).size == extend.size =>
                {
                    entries.push(Entry { load: at, from, extend: combined(extend), moves: Vec::new() });
                }
                Operation::Move { from, extend, .. } if depth > 0 => {
                    for mut entry in self.entries(from, at, combined(extend), depth - 1) {
                        entry.moves.push(at);
                        entries.push(entry);
                    }
                }
                _ => {}
            }
        }
        entries
    }

    fn constants(&self, reg: Reg, at: usize, depth: u8) -> SmallVec<[Constant; 2]> {
        let mut constants = SmallVec::<[Constant; 2]>::new();
        for source in self.graph.definitions(reg, at, Calls::Preserve) {
            match self.graph.effect(source).operation {
                Operation::Constant { value, .. } if self.graph.program.image.span().contains(value) => {
                    constants.push(Constant { value, source });
                }
                _ if depth == 0 => {}
                Operation::Move { from, extend: Extend::NONE, .. } => {
                    constants.extend(self.constants(from, source, depth - 1))
                }
                Operation::Offset { from, by, .. } => {
                    let parts = self.constants(from, source, depth - 1);
                    constants.extend(parts.iter().map(|part| Constant { value: part.value.offset(by), source }));
                }
                Operation::Load { from, extend: Extend::NONE, .. } if from.index.is_none() && depth == DEPTH => {
                    constants.extend(self.spilled(from));
                }
                _ => {}
            }
        }
        constants.sort_unstable_by_key(|constant| (constant.value, constant.source));
        constants.dedup_by_key(|constant| (constant.value, constant.source));
        constants
    }

    /// The constants that the function stores to `slot`, anywhere.
    fn spilled(&self, slot: Memory) -> Vec<Constant> {
        self.graph.stores_to(slot).iter().flat_map(|&(at, from)| self.constants(from, at, DEPTH - 1)).collect()
    }

    /// The number of values that `index` can have at `load`, if the only way there leads through a range check.
    fn bound(&self, index: Reg, load: usize) -> Option<usize> {
        const LOOKBEHIND: usize = 24;
        let (mut place, mut width, mut check, mut at) = (Place::Reg(index), 8, None, load);
        let mut checked: Option<(Place, u8, usize)> = None;
        for _ in 0..LOOKBEHIND {
            let (before, was_taken) = self.only_way_to(at)?;
            let effect = self.graph.effect(before);
            at = before;
            match (effect.operation, check) {
                (Operation::RangeCheck { in_range_if_taken, inclusive }, None) if in_range_if_taken == was_taken => {
                    check = Some(inclusive)
                }
                (Operation::Compare { value, size, with }, Some(inclusive)) if checked.is_none() => {
                    checked = Some((value, size, usize::try_from(with).ok()?.checked_add(inclusive.into())?));
                }
                (_, Some(_)) if checked.is_none() && self.graph.body.insns[at].flags != FlagUse::NONE => {
                    return None;
                }
                _ if checked.is_some_and(|(value, ..)| !self.keeps(at, value)) => return None,
                _ if self.keeps(at, place) => {}
                (Operation::Move { to, from, extend }, _) if place == Place::Reg(to) => {
                    (place, width) = (Place::Reg(from), width.min(extend.size));
                }
                (Operation::Load { to, from, extend }, _) if place == Place::Reg(to) => {
                    (place, width) = (Place::Memory(from), width.min(extend.size));
                }
                _ => return None,
            }
            // A compiler that checks 32 bits of a wider index knows that the rest are clear.
            if let Some((_, _, bound)) = checked.filter(|&(value, size, _)| value == place && size >= width.min(4)) {
                return Some(bound);
            }
        }
        None
    }

    /// The instruction that must run just before the one at `at`, and whether it gets there by a taken jump.
    fn only_way_to(&self, at: usize) -> Option<(usize, bool)> {
        let id = self.graph.block_of(at);
        if at > self.graph.insns(id.0).start {
            return Some((at - 1, false));
        }
        match self.graph.predecessors[id.index()][..] {
            [from] if !self.graph.body.blocks[id].is_arrival => {
                Some((self.graph.insns(from).end - 1, from + 1 != id.0))
            }
            _ => None,
        }
    }

    /// Whether the instruction at `at` is sure to leave the value in `place` alone.
    fn keeps(&self, at: usize, place: Place) -> bool {
        let (effect, insn) = (self.graph.effect(at), &self.graph.body.insns[at]);
        match place {
            Place::Reg(reg) => {
                let is_clobbered = insn.is_call() && self.graph.program.isa.conventions().scratch.contains(reg);
                !effect.writes.contains(reg) && !is_clobbered
            }
            Place::Memory(memory) => {
                use Operation::{Compare, Constant, Load, Move, RangeCheck};
                matches!(
                    effect.operation,
                    Constant { .. } | Move { .. } | Load { .. } | Compare { .. } | RangeCheck { .. }
                ) && [memory.base, memory.index].into_iter().flatten().all(|reg| !effect.writes.contains(reg))
            }
        }
    }
}
