//! Gives each block a version for each state in which it is worth entering, and joins the versions up.
//!
//! Blocks are visited in reverse postorder, so all that comes in is known but for the ways round loops. Those must
//! bring the state that the loop's header has. If too few do, the items in the way are barred from that header, and
//! the region is done again. The *plain* version of a block, in which nothing is deferred, keeps its id and its entry.

use hotfold_base::Random;
use hotfold_ir::{
    Block, BlockId, Condition, DeferredId, Destination, Edge, Instruction, Mobility, Op, Origin, Region, Terminator,
};
use hotfold_isa::Deferred;
use rustc_hash::FxHashMap;

use super::graph::Graph;
use super::prospects::Prospects;
use super::sinker::{Ending, Item, Items, Output, Sinker, items_of, restricted};
use super::step::{Step, is_foreign};
use crate::context::Context;
use crate::tuning::TUNING;

/// Besides the plain one.
const MOST_VERSIONS: usize = 3;
/// The verifier takes a row of versions without a join in one piece.
const LONGEST_ROW: u8 = 32;
const MOST_ROUNDS: usize = 4;
/// A block that runs less often than the price of this many bytes begins nothing.
const LEAST_BYTES: f64 = 2.0;

pub(crate) fn sink(region: &mut Region, context: &Context) {
    let price = context.goal.repeat_price(TUNING.sink_price);
    if region.blocks.iter().all(|block| (block.count as f64) < price * LEAST_BYTES) {
        return;
    }
    let (graph, mut barred) = (Graph::new(context.isa(), region), vec![0; region.blocks.len()]);
    for round in 1.. {
        let mut builder = Builder::new(context, Prospects { graph: &graph, barred: &barred, price });
        graph.order.iter().for_each(|&id| builder.visit(id));
        let obstacles = builder.obstacles();
        if obstacles.is_empty() || round == MOST_ROUNDS || builder.random.is_some() {
            *region = builder.finish();
            return;
        }
        for (header, items) in obstacles {
            barred[header.index()] |= if round + 1 == MOST_ROUNDS { Items::MAX } else { items };
        }
    }
}

/// The states that origins name.
#[derive(Default)]
struct States {
    list: Vec<Deferred>,
    ids: FxHashMap<Deferred, DeferredId>,
}

impl States {
    fn with(&mut self, mut origin: Origin, state: &Deferred) -> Origin {
        origin.frame.deferred = (!state.is_empty()).then(|| {
            self.ids.get(state).copied().unwrap_or_else(|| {
                self.ids.insert(state.clone(), DeferredId::new(self.list.len()));
                self.list.push(state.clone());
                DeferredId::new(self.list.len() - 1)
            })
        });
        origin
    }
}

/// Collects the new code, and begins to defer only the `chosen` items.
struct Writer<'w> {
    states: &'w mut States,
    chosen: Items,
    instructions: Vec<Instruction>,
}

impl Output for Writer<'_> {
    fn sinks(&mut self, item: Item) -> bool {
        self.chosen & item.bit() != 0
    }

    fn omit(&mut self, _: Item, _: u32) {}

    fn keep(&mut self, instruction: &Instruction, changed: Option<Op>, state: &Deferred) {
        let (op, origin) =
            (changed.unwrap_or_else(|| instruction.op.clone()), self.states.with(instruction.origin, state));
        self.instructions.push(Instruction { op, origin, mobility: Mobility::Stays, ..*instruction });
    }

    fn add(&mut self, _: Item, op: Op, origin: Origin, state: &Deferred) {
        self.instructions.push(Instruction::new(op, self.states.with(origin, state)));
    }
}

/// Tries something out.
impl Output for () {
    fn sinks(&mut self, _: Item) -> bool {
        false
    }
    fn omit(&mut self, _: Item, _: u32) {}
    fn keep(&mut self, _: &Instruction, _: Option<Op>, _: &Deferred) {}
    fn add(&mut self, _: Item, _: Op, _: Origin, _: &Deferred) {}
}

/// An edge of a new block, by its index there.
type Side = (BlockId, usize);

/// The edges that come to a block in one state.
struct Arrivals {
    state: Deferred,
    sides: Vec<Side>,
    flow: u64,
    /// How many versions without a join lie behind.
    row: u8,
}

struct Version {
    id: BlockId,
    state: Deferred,
    /// How often it is entered, at first other than round a loop.
    flow: u64,
    row: u8,
    /// Its items that a way round the loop lacks.
    missed: Items,
}

struct Builder<'b> {
    context: &'b Context<'b>,
    graph: &'b Graph<'b>,
    prospects: Prospects<'b>,
    random: Option<Random>,
    new: Region,
    states: States,
    /// By block of the old region.
    arrivals: Vec<FxHashMap<Deferred, Arrivals>>,
    versions: Vec<Vec<Version>>,
    /// The compensation code that leads from a state to a place.
    stubs: FxHashMap<(Origin, Destination), BlockId>,
}

impl<'b> Builder<'b> {
    fn new(context: &'b Context<'b>, prospects: Prospects<'b>) -> Self {
        let (graph, region, states, stubs) =
            (prospects.graph, prospects.graph.region, States::default(), FxHashMap::default());
        let (arrivals, versions) = region.blocks.iter().map(|_| Default::default()).unzip();
        let random = context.random(region.function.start + 2);
        Self { context, graph, prospects, random, new: region.clone(), states, arrivals, versions, stubs }
    }

    fn visit(&mut self, id: BlockId) {
        let mut groups: Vec<_> = std::mem::take(&mut self.arrivals[id.index()]).into_values().collect();
        groups.sort_by_key(|group| (std::cmp::Reverse(group.flow), group.sides[0]));
        groups.into_iter().for_each(|group| self.admit(id, group));

        // The versions take their counts off the plain one, first those that know their way.
        let (graph, mut rest, mut blocks) = (self.graph, self.graph.region.blocks[id].count, Vec::new());
        for index in 0..self.versions[id.index()].len() {
            let Version { id: new, ref state, flow, row, .. } = self.versions[id.index()][index];
            let visits = u128::from(flow) * u128::from(graph.region.blocks[id].count)
                / u128::from(graph.first_visits(id).max(1));
            let count = visits.min(rest.into()) as u64;
            rest -= count;
            blocks.push((new, self.translate(id, state.clone(), count), row));
        }
        blocks.sort_by_key(|(_, (.., ending), _)| !matches!(ending, Some(Ending::Decided(_))));
        blocks.push((id, self.translate(id, Deferred::default(), rest), 0));

        let mut left = Block {
            instructions: Vec::new(),
            terminator: graph.region.blocks[id].terminator.clone(),
            ..graph.region.blocks[id]
        };
        for (new, (mut block, state, ending), row) in blocks {
            block.terminator = take_share(&mut left, block.count, ending.unwrap_or(Ending::Unchanged));
            block.is_entry &= new == id;
            self.new.blocks[new] = block;
            self.depart(id, new, &state, row);
        }
    }

    /// Leads a group of edges to the version of block `id` that suits them.
    fn admit(&mut self, id: BlockId, Arrivals { state, sides, flow, row }: Arrivals) {
        let kept = match &mut self.random {
            _ if !self.graph.may_change(id) || row > LONGEST_ROW => 0,
            Some(random) => at_random(random),
            None => self.prospects.worth_keeping(id, &state, flow),
        };
        let (wanted, origin) = (restricted(&state, kept), self.graph.region.blocks[id].origin);
        let reduced = self.reduced(&state, origin, &wanted);
        let known = &mut self.versions[id.index()];
        if !reduced.is_empty() && known.len() < MOST_VERSIONS && known.iter().all(|it| it.state != reduced) {
            let new = self.new.add(Block::new(origin, Vec::new(), Terminator::Leave));
            let row = if sides.len() == 1 { row } else { 0 };
            known.push(Version { id: new, state: reduced.clone(), flow: 0, row, missed: 0 });
        }
        match self.versions[id.index()].iter().position(|it| it.state == reduced) {
            Some(index) => {
                sides.into_iter().for_each(|side| self.join(side, &state, id, Some((index, wanted.clone()))))
            }
            None => sides.into_iter().for_each(|side| self.join_any(side, &state, id)),
        }
    }

    fn reduced(&self, state: &Deferred, origin: Origin, wanted: &Deferred) -> Deferred {
        let mut sinker = Sinker::new(self.graph.isa, state.clone(), origin, ());
        sinker.reduce_to(wanted);
        sinker.state
    }

    /// Leads an edge to any version of block `id` that it can get to by catching up, if only to the plain one.
    fn join_any(&mut self, side: Side, state: &Deferred, id: BlockId) {
        let (origin, versions) = (self.graph.region.blocks[id].origin, &self.versions[id.index()]);
        let found = versions.iter().position(|it| self.reduced(state, origin, &it.state) == it.state);
        self.join(side, state, id, found.map(|index| (index, versions[index].state.clone())));
    }

    /// `version` is an index, with what `state` must be reduced to in order to get there.
    fn join(&mut self, side: Side, state: &Deferred, id: BlockId, version: Option<(usize, Deferred)>) {
        let (origin, flow) = (self.graph.region.blocks[id].origin, self.edge(side).count);
        let (to, wanted) = version.map_or((id, Deferred::default()), |(index, wanted)| {
            let version = &mut self.versions[id.index()][index];
            version.flow = version.flow.saturating_add(flow);
            (version.id, wanted)
        });
        self.compensate(side, state, &wanted, origin, Destination::Block(to));
    }

    /// Makes an edge catch up from `state` to `wanted`, and go on `to` code that has this `origin`.
    fn compensate(&mut self, side: Side, state: &Deferred, wanted: &Deferred, origin: Origin, to: Destination) {
        let (from, flow) = (&self.new.blocks[side.0], self.edge(side).count);
        let is_inline = matches!(from.terminator, Terminator::Jump(_));
        let (origin, out) = (
            if is_inline { from.end } else { origin },
            Writer { states: &mut self.states, chosen: 0, instructions: Vec::new() },
        );
        let mut sinker = Sinker::new(self.graph.isa, state.clone(), origin, out);
        sinker.reduce_to(wanted);
        let Sinker { state: reduced, out: Writer { instructions, .. }, .. } = sinker;
        let (start, end) = (self.states.with(origin, state), self.states.with(origin, &reduced));

        let mut next = to;
        if is_inline {
            let from = &mut self.new.blocks[side.0];
            from.instructions.extend(instructions);
            from.end = end;
        } else if !instructions.is_empty() {
            let stub = || Block { end, ..Block::new(start, instructions, Terminator::Jump(Edge { to, count: 0 })) };
            let id = *self.stubs.entry((start, to)).or_insert_with(|| self.new.add(stub()));
            let stub = &mut self.new.blocks[id];
            stub.count = stub.count.saturating_add(flow);
            stub.terminator = Terminator::Jump(Edge { to, count: stub.count });
            next = Destination::Block(id);
        }
        self.new.blocks[side.0].terminator.edges_mut().skip(side.1).take(1).for_each(|edge| edge.to = next);
    }

    fn edge(&self, (id, index): Side) -> Edge {
        self.new.blocks[id].terminator.edges().nth(index).expect("a side names an edge")
    }

    /// Block `id` as it runs `count` times from `state`, but for its terminator. With the state after it, and what
    /// becomes of its branch if it is changed at all.
    fn translate(&mut self, id: BlockId, state: Deferred, count: u64) -> (Block, Deferred, Option<Ending>) {
        let (graph, old) = (self.graph, &self.graph.region.blocks[id]);
        let may_begin = count as f64 >= self.prospects.price * LEAST_BYTES
            && graph.may_change(id)
            && self.context.allows(old.origin.outermost())
            && graph.steps(id).iter().any(Step::may_sink);
        let chosen = match &mut self.random {
            _ if !may_begin => 0,
            Some(random) => at_random(random),
            None => self.prospects.worth_beginning(id, &state, count),
        };
        if state.is_empty() && chosen == 0 {
            return (Block { count, ..old.clone() }, state, None);
        }
        let origin = self.states.with(old.origin, &state);
        let out = Writer { states: &mut self.states, chosen, instructions: Vec::with_capacity(old.instructions.len()) };
        let mut sinker = Sinker::new(graph.isa, state, origin, out);
        let ending = sinker.run(old, graph.steps(id));
        let Sinker { state, out: Writer { instructions, .. }, .. } = sinker;
        let end = self.states.with(old.end, &state);
        (Block { origin, count, instructions, terminator: Terminator::Leave, end, ..*old }, state, Some(ending))
    }

    /// Takes care of the edges of `new`, which is a version of block `id` that ends in `state`.
    fn depart(&mut self, id: BlockId, new: BlockId, state: &Deferred, row: u8) {
        for (index, edge) in self.new.blocks[new].terminator.edges().enumerate().filter(|_| !state.is_empty()) {
            match edge.to {
                Destination::Code(addr) if is_foreign(self.graph.region, addr) => {}
                Destination::Code(addr) => {
                    self.compensate((new, index), state, &Deferred::default(), Origin::at(addr), edge.to);
                }
                Destination::Block(to) if self.graph.precedes(id, to) => {
                    let fresh = || Arrivals { state: state.clone(), sides: Vec::new(), flow: 0, row: row + 1 };
                    let group = self.arrivals[to.index()].entry(state.clone()).or_insert_with(fresh);
                    group.sides.push((new, index));
                    group.flow = group.flow.saturating_add(edge.count);
                }
                Destination::Block(header) => {
                    for version in self.versions[header.index()].iter_mut().filter(|_| edge.count > 0) {
                        version.missed |= lacking(state, &version.state);
                    }
                    self.join_any((new, index), state, header);
                }
            }
        }
    }

    /// The headers of the loops that leave their versions too often, each with the items that are to blame.
    fn obstacles(&self) -> Vec<(BlockId, Items)> {
        let all = self.graph.order.iter().flat_map(|&id| self.versions[id.index()].iter().map(move |it| (id, it)));
        let is_short = |version: &Version| (version.flow as f64) < self.new.blocks[version.id].count as f64 * 0.9;
        let is_header = |id| self.graph.first_visits(id) < self.graph.region.blocks[id].count;
        let blamed = |version: &Version| if version.missed == 0 { Items::MAX } else { version.missed };
        all.filter(|&(id, version)| is_header(id) && is_short(version)).map(|(id, it)| (id, blamed(it))).collect()
    }

    /// Drops the plain versions that their others have left without runs. The old code stands in for an entry.
    fn finish(mut self) -> Region {
        let (graph, blocks) = (self.graph, &mut self.new.blocks);
        // Scrambled code may have no original left, and the original of a unique call must not run as well.
        let keeps_all = self.random.is_some() || blocks.iter().flat_map(|it| &it.instructions).any(|it| it.is_unique);
        let is_spare = |id: BlockId| {
            let (block, versions) = (&blocks[id], self.versions.get(id.index()));
            let is_plain = versions.is_some_and(|it| !it.is_empty()) && block.is_entry;
            let is_first = id.0 == 0 || block.origin.addr == graph.region.function.start;
            is_plain
                && !keeps_all
                && !is_first
                && !graph.is_entered(id)
                && block.count <= graph.region.blocks[id].count / 1024
        };
        let mut is_spare: Vec<_> = (0..blocks.len()).map(BlockId::new).map(is_spare).collect();
        let cases = blocks.iter().flat_map(|block| block.terminator.cases()).filter_map(|case| case.block());
        cases.for_each(|id| is_spare[id.index()] = false);

        let mut pending: Vec<_> = graph
            .region
            .block_ids()
            .filter(|&id| (id.0 == 0 || blocks[id].is_entry) && !is_spare[id.index()])
            .collect();
        let mut is_kept = vec![false; blocks.len()];
        while let Some(id) = pending.pop() {
            if !std::mem::replace(&mut is_kept[id.index()], true) {
                let edges = blocks[id].terminator.edges().chain(blocks[id].terminator.cases().iter().copied());
                pending
                    .extend(edges.filter_map(|edge| edge.block().filter(|to| edge.count > 0 || !is_spare[to.index()])));
            }
        }
        let addrs: Vec<_> = blocks.iter().map(|block| block.origin.addr).collect();
        for edge in blocks.iter_mut().flat_map(|block| block.terminator.edges_mut()) {
            edge.to = edge
                .block()
                .filter(|to| !is_kept[to.index()])
                .map_or(edge.to, |to| Destination::Code(addrs[to.index()]));
        }
        self.new.reorder(&self.new.block_ids().filter(|id| is_kept[id.index()]).collect::<Vec<_>>());
        Region { deferred: self.states.list, ..self.new }
    }
}

fn at_random(random: &mut Random) -> Items {
    if random.one_in(4) { random.bits() } else { Items::MAX }
}

/// The items of `wanted` that `state` does not have in the same way.
fn lacking(state: &Deferred, wanted: &Deferred) -> Items {
    let moves = wanted.moves.iter().filter(|entry| !state.moves.contains(entry)).map(|entry| Item(entry.0.0).bit());
    let has_frame = state.stack == wanted.stack && wanted.saves.iter().all(|save| state.saves.contains(save));
    moves.fold(if has_frame { 0 } else { Item::FRAME.bit() }, |items, bit| items | bit) & items_of(wanted)
}

/// The terminator of a version that runs `count` times, whose counts are taken off the block that is `left`.
fn take_share(left: &mut Block, count: u64, ending: Ending) -> Terminator {
    let mut share = left.clone();
    share.scale_to(count);
    match (ending, &mut share.terminator) {
        (Ending::Renamed(branch), Terminator::Branch { condition, .. }) => *condition = Condition::Of(branch),
        (Ending::Decided(side), terminator) => {
            terminator
                .edges_mut()
                .enumerate()
                .for_each(|(index, edge)| edge.count = if index == side { count } else { 0 });
        }
        _ => {}
    }
    left.count = left.count.saturating_sub(count);
    let edges = left.terminator.edges_mut().zip(share.terminator.edges());
    edges.for_each(|(edge, taken)| edge.count = edge.count.saturating_sub(taken.count));
    match ending {
        Ending::Decided(side) => share.terminator.edges().nth(side).map_or(share.terminator, Terminator::Jump),
        _ => share.terminator,
    }
}
