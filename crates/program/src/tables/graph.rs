//! A function's flow graph as table recovery walks it, forwards and backwards.

use std::cell::{Cell, OnceCell, RefCell};

use hotfold_base::Span;
use hotfold_isa::{Effect, Insn, Memory, Operation, Reg, RegSet};
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use crate::{BlockId, Body, Program, Xref, XrefKind};

pub(super) type EffectCache = Vec<OnceCell<Effect>>;

pub(super) fn effect_cache(insns: &[Insn]) -> EffectCache {
    vec![OnceCell::new(); insns.len()]
}

type Definitions = FxHashMap<(Reg, usize, Calls), SmallVec<[usize; 2]>>;

/// Its nodes are the blocks and then the tables, so that many jumps into many cases need few edges.
pub(super) struct Graph<'a> {
    pub program: &'a Program<'a>,
    pub body: &'a Body<'a>,
    effects: &'a EffectCache,
    /// Blocks come before tables.
    pub predecessors: Vec<SmallVec<[u32; 4]>>,
    pub successors: Vec<SmallVec<[u32; 4]>>,
    /// The instructions that searches may still visit. It keeps a function with many jumps out of quadratic time.
    budget: Cell<usize>,
    summaries: Vec<OnceCell<(RegSet, bool)>>,
    live_in: OnceCell<Vec<RegSet>>,
    definitions: RefCell<Definitions>,
    stores: OnceCell<FxHashMap<Memory, Vec<(usize, Reg)>>>,
}

/// Whether a call counts as writing the registers that the ABI lets it write.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Calls {
    Clobber,
    Preserve,
}

impl<'a> Graph<'a> {
    pub fn new(program: &'a Program, body: &'a Body, effects: &'a EffectCache) -> Self {
        const VISITS_PER_INSN: usize = 200;
        let nodes = body.blocks.len() + body.switches.tables.len();
        let (mut predecessors, mut successors) = (vec![SmallVec::new(); nodes], vec![SmallVec::new(); nodes]);
        let mut connect = |from: usize, to: usize| {
            successors[from].push(to as u32);
            predecessors[to].push(from as u32);
        };
        for block in body.block_ids() {
            body.successors(block).for_each(|to| connect(block.index(), to.index()));
            body.switches
                .used_by(body.last_insn(block).addr)
                .for_each(|table| connect(block.index(), body.blocks.len() + table));
        }
        for (index, table) in body.switches.tables.iter().enumerate() {
            body.cases(table).into_iter().for_each(|case| connect(body.blocks.len() + index, case.index()));
        }
        Self {
            program,
            body,
            effects,
            predecessors,
            successors,
            budget: Cell::new(body.insns.len() * VISITS_PER_INSN),
            summaries: vec![OnceCell::new(); nodes],
            live_in: OnceCell::new(),
            definitions: RefCell::default(),
            stores: OnceCell::new(),
        }
    }

    pub fn effect(&self, index: usize) -> &Effect {
        let insn = &self.body.insns[index];
        self.effects[index].get_or_init(|| self.program.isa.effect(insn, self.body.bytes_of(insn)))
    }

    /// The instructions that store a whole register to `slot`, each with that register.
    pub fn stores_to(&self, slot: Memory) -> &[(usize, Reg)] {
        let stores = self.stores.get_or_init(|| {
            let mut stores = FxHashMap::<_, Vec<_>>::default();
            for at in 0..self.body.insns.len() {
                if let Operation::Store { from, to } = self.effect(at).operation {
                    stores.entry(to).or_default().push((at, from));
                }
            }
            stores
        });
        stores.get(&slot).map_or(&[], Vec::as_slice)
    }

    /// Spends from the budget, and says whether any is left.
    pub fn can_visit(&self, insns: usize) -> bool {
        self.budget.set(self.budget.get().saturating_sub(insns));
        self.budget.get() > 0
    }

    /// The `edges` of a node. Many of them cost as much as an instruction.
    pub fn follow<'e>(&self, edges: &'e [SmallVec<[u32; 4]>], node: u32) -> &'e [u32] {
        const EDGES_PER_VISIT: usize = 16;
        self.can_visit(edges[node as usize].len() / EDGES_PER_VISIT);
        &edges[node as usize]
    }

    /// The registers whose values do not outlast the instruction at `index`, if callees keep to the ABI.
    pub fn clobbered_by(&self, index: usize) -> RegSet {
        let is_call = self.body.insns[index].is_call();
        if is_call { self.program.isa.conventions().scratch } else { self.effect(index).writes }
    }

    /// The registers that an instruction of this function may use after the start of `node`, before they are clobbered.
    pub fn live_in(&self, node: u32) -> RegSet {
        self.live_in.get_or_init(|| self.solve_liveness())[node as usize]
    }

    /// A node comes up again only when it gains a register, so the time is linear.
    fn solve_liveness(&self) -> Vec<RegSet> {
        let nodes = 0..self.successors.len() as u32;
        let step = |(used, clobbered): (RegSet, RegSet), at| {
            (used.with(self.effect(at).operands.without(clobbered)), clobbered.with(self.clobbered_by(at)))
        };
        let (mut live, clobbered): (Vec<_>, Vec<_>) =
            nodes.clone().map(|node| self.insns(node).fold(Default::default(), step)).unzip();
        let mut pending = Vec::from_iter(nodes);
        while let Some(node) = pending.pop() {
            for &from in &self.predecessors[node as usize] {
                let grown = live[from as usize].with(live[node as usize].without(clobbered[from as usize]));
                if std::mem::replace(&mut live[from as usize], grown) != grown {
                    pending.push(from);
                }
            }
        }
        live
    }

    /// The indices of a node's instructions; none for a table.
    pub fn insns(&self, node: u32) -> std::ops::Range<usize> {
        self.body.blocks.get(node as usize).map_or(0..0, |block| block.insns.start as usize..block.insns.end as usize)
    }

    /// The xrefs that hold the address of one of the function's instructions, other than its first.
    pub fn labels(&self) -> impl Iterator<Item = &Xref> {
        use XrefKind::{Address, Constant, Pointer, Word};
        let inner = self.body.xrefs_in(Span::new(self.body.span.start + 1, self.body.span.end)).iter();
        inner.filter(|xref| {
            matches!(xref.kind, Address | Constant | Pointer | Word) && self.program.starts.contains(xref.target)
        })
    }

    pub fn block_of(&self, index: usize) -> BlockId {
        BlockId::new(self.body.blocks.partition_point(|block| block.insns.start as usize <= index) - 1)
    }

    /// The instructions whose write to `reg` can be the last one before the instruction at `index`.
    pub fn definitions(&self, reg: Reg, index: usize, calls: Calls) -> SmallVec<[usize; 2]> {
        let mut known = self.definitions.borrow_mut();
        let found = known.entry((reg, index, calls)).or_insert_with(|| self.search(reg, index, calls));
        // A remembered answer is paid for too: callers follow each of its definitions, and theirs in turn.
        if self.can_visit(found.len() + 1) { found.clone() } else { SmallVec::new() }
    }

    fn search(&self, reg: Reg, index: usize, calls: Calls) -> SmallVec<[usize; 2]> {
        let is_clobbered = calls == Calls::Clobber && self.program.isa.conventions().scratch.contains(reg);
        let defines =
            |&at: &usize| self.effect(at).writes.contains(reg) || is_clobbered && self.body.insns[at].is_call();
        // Each of an interpreter's jumps searches all of it for a hoisted base, so a block is passed over at a glance.
        let suspects = |node: u32| {
            let (writes, has_call) = self.summary(node);
            if writes.contains(reg) || is_clobbered && has_call { self.insns(node) } else { 0..0 }
        };
        let first = self.block_of(index).0;
        let (mut found, mut seen) = (SmallVec::new(), FxHashSet::default());
        let mut pending = vec![(first, self.insns(first).start..index)];
        while let Some((node, insns)) = pending.pop().filter(|(_, insns)| self.can_visit(insns.len() + 1)) {
            match insns.rev().find(defines) {
                Some(at) => found.push(at),
                None => {
                    let unseen = self.follow(&self.predecessors, node).iter().filter(|&&from| seen.insert(from));
                    pending.extend(unseen.map(|&from| (from, suspects(from))));
                }
            }
        }
        found
    }

    /// The registers that a node writes, and whether it has a call.
    fn summary(&self, node: u32) -> (RegSet, bool) {
        *self.summaries[node as usize].get_or_init(|| {
            let writes = self.insns(node).fold(RegSet::default(), |writes, at| writes.with(self.effect(at).writes));
            (writes, self.body.insns[self.insns(node)].iter().any(Insn::is_call))
        })
    }
}
