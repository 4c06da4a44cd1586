//! Looks ahead along the likely paths, to see which items are worth deferring.
//!
//! An item gains for each instruction that it saves, and loses for each that it adds, by how often that runs and by the
//! price of its bytes. Copies of blocks and the jumps of stubs are a cost that all items share. On each edge, the look
//! ahead takes the better of going on and catching up.

use hotfold_ir::{BlockId, Destination, Instruction, Op, Origin};
use hotfold_isa::Deferred;

use super::graph::Graph;
use super::sinker::{Ending, Item, Items, Output, Sinker, items_of, restricted};
use super::step::is_foreign;

/// How many instructions one look ahead runs through.
const BUDGET: usize = 192;
/// A path is followed while it has this part of the runs.
const LEAST_SHARE: f64 = 1.0 / 64.0;
/// The jump of a stub, with something for its unwind rows.
const STUB_SIZE: f64 = 8.0;

#[derive(Clone, Copy)]
struct Gains {
    items: [f64; Item::COUNT],
    shared: f64,
}

impl Gains {
    const NONE: Self = Self { items: [0.0; Item::COUNT], shared: 0.0 };

    fn total(&self) -> f64 {
        self.items.iter().sum::<f64>() + self.shared
    }

    fn add(&mut self, other: &Self, factor: f64) {
        self.items.iter_mut().zip(other.items).for_each(|(gain, more)| *gain += more * factor);
        self.shared += other.shared * factor;
    }
}

/// Keeps the accounts of the items that are being decided on, and defers all others.
struct Tally {
    gains: Gains,
    flow: f64,
    price: f64,
    owned: Items,
    /// Whether the items that begin now are among them.
    adopts: bool,
    has_added: bool,
}

impl Tally {
    fn credit(&mut self, item: Item, size: u32, sign: f64) {
        if self.owned & item.bit() != 0 {
            self.gains.items[usize::from(item.0)] += sign * (self.flow + self.price * f64::from(size));
        }
    }
}

impl Output for Tally {
    fn sinks(&mut self, item: Item) -> bool {
        self.owned = if self.adopts { self.owned | item.bit() } else { self.owned & !item.bit() };
        true
    }

    fn omit(&mut self, item: Item, size: u32) {
        self.credit(item, size, 1.0);
    }

    fn keep(&mut self, _: &Instruction, _: Option<Op>, _: &Deferred) {}

    fn add(&mut self, item: Item, op: Op, origin: Origin, _: &Deferred) {
        self.has_added |= self.owned & item.bit() != 0;
        self.credit(item, Instruction::new(op, origin).size(), -1.0);
    }
}

pub(super) struct Prospects<'p> {
    pub graph: &'p Graph<'p>,
    /// For each block, the items that must not be deferred at its start.
    pub barred: &'p [Items],
    /// In instructions that run, for each byte.
    pub price: f64,
}

/// One look ahead.
struct Search<'p> {
    prospects: &'p Prospects<'p>,
    root: BlockId,
    /// Whether it decides on the items that begin in the root, or else on those that come in.
    adopts: bool,
    least_flow: f64,
    budget: usize,
}

impl Prospects<'_> {
    /// The items that are worth beginning in block `id`, if that runs `flow` times from this `state`.
    pub fn worth_beginning(&self, id: BlockId, state: &Deferred, flow: u64) -> Items {
        self.choose(
            &self
                .search(id, flow, true)
                .explore(id, self.sinker(self.graph.region.blocks[id].origin, state.clone(), flow as f64, 0)),
        )
    }

    /// The items of `state` that are worth keeping, if `flow` runs come to block `id` in it.
    pub fn worth_keeping(&self, id: BlockId, state: &Deferred, flow: u64) -> Items {
        let sinker = || self.sinker(self.graph.region.blocks[id].origin, state.clone(), flow as f64, items_of(state));
        let (mut gains, mut caught_up) = (self.search(id, flow, false).enter(id, sinker()), sinker());
        caught_up.flush(false);
        gains.add(&caught_up.out.gains, -1.0);
        self.choose(&gains) & !self.barred[id.index()]
    }

    fn search(&self, root: BlockId, flow: u64, adopts: bool) -> Search<'_> {
        Search { prospects: self, root, adopts, least_flow: (flow as f64 * LEAST_SHARE).max(1.0), budget: BUDGET }
    }

    fn sinker(&self, origin: Origin, state: Deferred, flow: f64, owned: Items) -> Sinker<'_, Tally> {
        let out = Tally { gains: Gains::NONE, flow, price: self.price, owned, adopts: false, has_added: false };
        Sinker::new(self.graph.isa, state, origin, out)
    }

    fn choose(&self, gains: &Gains) -> Items {
        let winners = || (0..Item::COUNT as u8).filter(|&item| gains.items[usize::from(item)] > 0.0);
        let gain = winners().map(|item| gains.items[usize::from(item)]).sum::<f64>() + gains.shared;
        let chosen = winners().filter(|_| gain > 0.0).fold(0, |items, item| items | Item(item).bit());
        // A move to a saved register would force its save.
        let saved = Items::from(!self.graph.isa.conventions().scratch.0);
        if chosen & Item::FRAME.bit() == 0 { chosen } else { chosen | saved }
    }
}

impl Search<'_> {
    /// What is gained from block `id` on, with the cost of a version of it.
    fn enter(&mut self, id: BlockId, mut sinker: Sinker<Tally>) -> Gains {
        let Prospects { graph, barred, price } = *self.prospects;
        if items_of(&sinker.state) & barred[id.index()] != 0 {
            sinker.reduce_to(&restricted(&sinker.state, !barred[id.index()]));
        }
        if is_shared(graph, id, sinker.out.flow) && !sinker.state.is_empty() {
            sinker.out.gains.shared -= price * f64::from(graph.region.blocks[id].size());
        }
        self.explore(id, sinker)
    }

    fn explore(&mut self, id: BlockId, mut sinker: Sinker<Tally>) -> Gains {
        let (graph, block) = (self.prospects.graph, &self.prospects.graph.region.blocks[id]);
        self.budget = self.budget.saturating_sub(block.instructions.len() + 1);
        sinker.out.adopts = self.adopts && id == self.root;
        let ending = sinker.run(block, graph.steps(id));
        let Sinker { state, out: Tally { mut gains, flow, owned, .. }, .. } = sinker;
        if items_of(&state) & owned == 0 {
            return gains;
        }
        let mut edges: Vec<_> = match ending {
            Ending::Decided(side) => block.terminator.edges().skip(side).take(1).map(|edge| (edge.to, flow)).collect(),
            _ => {
                block.terminator.edges().map(|it| (it.to, flow * it.count as f64 / block.count.max(1) as f64)).collect()
            }
        };
        edges.sort_by(|left, right| right.1.total_cmp(&left.1));
        let needs_stub = edges.len() > 1;
        for (to, flow) in edges {
            let sinker = || self.prospects.sinker(block.end, state.clone(), flow, owned);
            let mut caught_up = sinker();
            caught_up.flush(matches!(to, Destination::Code(addr) if is_foreign(graph.region, addr)));
            let jumps = !matches!(to, Destination::Block(next) if !is_shared(graph, next, flow) && flow > 0.0);
            if caught_up.out.has_added && needs_stub && jumps {
                caught_up.out.gains.shared -= flow + self.prospects.price * STUB_SIZE;
            }
            let onward = match to {
                // What a loop disturbs is barred from it, so the way round is free.
                Destination::Block(next) if !graph.precedes(id, next) => {
                    (graph.precedes(self.root, next) || next == self.root && !self.adopts).then_some(Gains::NONE)
                }
                Destination::Block(next) if flow >= self.least_flow && self.budget > 0 && graph.may_change(next) => {
                    Some(self.enter(next, sinker()))
                }
                _ => None,
            };
            gains
                .add(&onward.filter(|it| it.total() > caught_up.out.gains.total()).unwrap_or(caught_up.out.gains), 1.0);
        }
        gains
    }
}

/// Whether block `id` has other runs than these.
fn is_shared(graph: &Graph, id: BlockId, flow: f64) -> bool {
    flow < graph.first_visits(id) as f64 * 0.999
}
