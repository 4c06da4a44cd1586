//! Chooses the edges of a function that get counters.
//!
//! The classic choice, all edges off a spanning tree, derives the others as differences. But flow is not conserved over
//! a throw, a `longjmp`, a kill, a `fork`, a snapshot or a lost increment, and the error then lands on code that never
//! ran. So counts are derived backwards from the exits, and only an edge from a *dominator* of its target goes without a
//! counter. That edge gets what the target's other edges leave unexplained.
//!
//! ```text
//! a:  je   c          b -> c has a counter, and so has the exit at d.
//! b:  ...             c is what leaves it, and a -> c is c less b -> c.
//! c:  jne  e          If that difference is wrong, it still names only a and c, which ran if d did.
//! d:  ret
//! ```
//!
//! Invariants:
//!
//! - A block gets a count only if it ran: a counter on one of its own edges says so, or it dominates such a block. The
//!   few instructions between an exclusive load and its store are the exception.
//! - A call that never returns can only lower counts, and only those on the way to that call.
//!
//! The choice needs no profile, and takes about half as many increments as a counter on each side of each branch.

use hotfold_records::counts::{Counter, Scheme, Step};
use hotfold_records::{EdgeKind, Shape};

use super::dominators;

/// What the choice needs to know of a block besides its edges.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Traits {
    /// No counter sees the edges out of a block that has no copy.
    pub is_copied: bool,
    /// Control may come here other than along a direct edge between copies.
    pub is_arrival: bool,
    pub has_call: bool,
    /// One side of its branch leaves the function.
    pub may_leave: bool,
    /// All its edges get counters, so that its count holds even if the function never ends.
    pub is_exact: bool,
    /// It starts between an exclusive load and its store, where no counter can be. One edge gets all its count.
    pub is_reserved: bool,
}

pub(super) fn choose(shape: &Shape, traits: &[Traits]) -> Scheme {
    let graph = Graph::new(shape, traits);
    let (mut is_derived, mut passes_on) = (vec![false; shape.edges.len()], vec![false; traits.len()]);
    let (mut sums, mut rests) = (Vec::new(), Vec::new());
    for &block in graph.order.iter().rev().filter(|&&block| !graph.is_entry[block as usize]) {
        let (own, entering) = (traits[block as usize], graph.entering(block));
        let needs_a_counter = match (graph.leaving(block).next(), graph.leaving(block).nth(1)) {
            (None, _) => true,
            (Some(only), None) => !own.has_call && !own.may_leave && !is_derived[only],
            _ => false,
        };
        let is_derivable = |&&edge: &&u32| !own.is_exact && graph.may_derive(edge as usize);
        let any_forward = || entering.iter().find(|&&edge| own.is_reserved && !graph.retreats(edge as usize));
        // A counter on the one edge from a dominator runs less often than a counter on the block.
        if needs_a_counter
            && !own.is_reserved
            && entering.len() > 1
            && entering.iter().all(|&edge| !graph.retreats(edge as usize))
        {
            passes_on[block as usize] = true;
            graph.leaving(block).for_each(|only| is_derived[only] = true);
            sums.push(Step::PassOn(block));
        } else if let Some(&edge) = entering.iter().find(is_derivable).or_else(any_forward) {
            is_derived[edge as usize] = true;
            rests.push(Step::Rest(edge));
        }
    }

    let mut counters = Vec::new();
    for (block, own) in (0..).zip(traits).filter(|(_, own)| own.is_copied) {
        counters.extend(graph.leaving(block).filter(|&edge| !is_derived[edge]).map(|edge| Counter::Edge(edge as u32)));
        let exits = own.may_leave || graph.leaving(block).next().is_none();
        counters.extend((exits && !passes_on[block as usize]).then_some(Counter::Exit(block)));
    }
    Scheme { counters, steps: sums.into_iter().rev().chain(rests).collect() }
}

/// The direct edges out of the copied blocks.
struct Graph<'g> {
    shape: &'g Shape,
    traits: &'g [Traits],
    /// The edges by their targets, and where those of each block start.
    by_target: Vec<u32>,
    starts: Vec<u32>,
    is_entry: Vec<bool>,
    /// The copied blocks in reverse postorder, and the place of each block there, from 1.
    order: Vec<u32>,
    places: Vec<u32>,
    /// By place, the place of a dominator.
    dominators: Vec<u32>,
}

impl<'g> Graph<'g> {
    fn new(shape: &'g Shape, traits: &'g [Traits]) -> Self {
        let is_entry = traits.iter().map(|own| own.is_arrival).collect();
        let (by_target, starts, order, places, dominators) = Default::default();
        let mut graph = Self { shape, traits, by_target, starts, is_entry, order, places, dominators };
        let blocks = 0..traits.len() as u32;
        let mut by_target: Vec<_> = blocks.clone().flat_map(|block| graph.leaving(block)).map(|it| it as u32).collect();
        by_target.sort_by_key(|&edge| shape.edges[edge as usize].to);
        let start = |block| by_target.partition_point(|&edge| shape.edges[edge as usize].to < block) as u32;
        (graph.starts, graph.by_target) = ((0..=blocks.end).map(start).collect(), by_target);
        graph.search();
        graph.dominators = dominators::find(graph.order.len() + 1, |place| {
            let block = graph.order[place as usize - 1];
            let edges = if graph.is_entry[block as usize] { &[] } else { graph.entering(block) };
            edges.iter().map(|&edge| graph.places[shape.edges[edge as usize].from as usize])
        });
        graph
    }

    /// Orders the blocks. Any that no arrival leads to counts as an entry.
    fn search(&mut self) {
        let mut is_seen: Vec<_> = self.traits.iter().map(|own| !own.is_copied).collect();
        let (blocks, mut pending) = (0..self.traits.len(), Vec::new());
        for root in blocks.clone().filter(|&block| self.traits[block].is_arrival).chain(blocks) {
            if !std::mem::replace(&mut is_seen[root], true) {
                self.is_entry[root] = true;
                pending.push(root as u32);
            }
            while let Some(&block) = pending.last() {
                let mut targets = self.leaving(block).map(|edge| self.shape.edges[edge].to);
                match targets.find(|&to| !is_seen[to as usize] && !self.is_entry[to as usize]) {
                    Some(to) => {
                        is_seen[to as usize] = true;
                        pending.push(to);
                    }
                    None => self.order.extend(pending.pop()),
                }
            }
        }
        self.order.reverse();
        self.places = vec![0; self.traits.len()];
        self.order.iter().zip(1..).for_each(|(&block, place)| self.places[block as usize] = place);
    }

    fn leaving(&self, block: u32) -> impl Iterator<Item = usize> + use<'g> {
        let (shape, is_copied) = (self.shape, self.traits[block as usize].is_copied);
        shape.edges_from(block).take_while(move |&edge| is_copied && shape.edges[edge].kind != EdgeKind::Table)
    }

    fn entering(&self, block: u32) -> &[u32] {
        &self.by_target[self.starts[block as usize] as usize..self.starts[block as usize + 1] as usize]
    }

    fn retreats(&self, edge: usize) -> bool {
        let edge = self.shape.edges[edge];
        self.places[edge.to as usize] <= self.places[edge.from as usize]
    }

    fn may_derive(&self, edge: usize) -> bool {
        let (from, to) = (self.shape.edges[edge].from, self.shape.edges[edge].to);
        let source = self.traits[from as usize];
        // Next to its calls, a counter on the way out of such a loop costs nothing. Without it, they would lose a trip
        // whenever the process ends before the function does.
        let ends_a_calling_loop = source.has_call && self.leaving(from).any(|other| self.retreats(other));
        self.dominators[self.places[to as usize] as usize] == self.places[from as usize]
            && !source.is_exact
            && !ends_a_calling_loop
    }
}

#[cfg(test)]
mod tests {
    use hotfold_base::Random;
    use hotfold_records::{BlockShape, Edge, Tally};

    use super::*;

    /// Any graph, reducible or not. Some edges are never taken.
    struct Sample {
        shape: Shape,
        traits: Vec<Traits>,
        is_dead: Vec<bool>,
        random: Random,
    }

    impl Sample {
        fn new(seed: u64) -> Self {
            let (mut random, mut shape, mut traits) = (Random::new(seed), Shape::default(), Vec::new());
            let count = 2 + random.bits() as u32 % 14;
            for from in 0..count {
                let ways = if from + 1 == count { 0 } else { [0, 1, 1, 2, 2, 2, 2][random.bits() as usize % 7] };
                for (kind, way) in [EdgeKind::FallThrough, EdgeKind::Taken].into_iter().zip(0..ways) {
                    shape.edges.push(Edge {
                        from,
                        to: if way == 0 { from + 1 } else { random.bits() as u32 % count },
                        kind,
                    });
                }
                let [is_arrival, has_call, may_leave, is_exact] = [10, 3, 4, 20].map(|odds| random.one_in(odds));
                let (is_arrival, may_leave) = (is_arrival || from == 0, may_leave && ways == 1);
                traits.push(Traits { is_copied: true, is_arrival, has_call, may_leave, is_exact, is_reserved: false });
                shape.blocks.push(BlockShape::default());
            }
            let is_dead = shape.edges.iter().map(|_| random.one_in(4)).collect();
            Self { shape, traits, is_dead, random }
        }

        /// Runs the function, and returns the true tally and the exits. If `aborts`, some calls never return.
        fn run(&mut self, aborts: bool) -> (Tally, Vec<u64>) {
            let (mut tally, mut exits) = (Tally::zero(&self.shape), vec![0; self.traits.len()]);
            for entry in (0..self.traits.len()).filter(|&block| self.traits[block].is_arrival).cycle().take(40) {
                let (mut block, mut steps) = (entry, 0);
                loop {
                    tally.blocks[block] += 1;
                    let (own, edges) = (self.traits[block], self.shape.edges_from(block as u32));
                    if edges.is_empty() {
                        exits[block] += 1;
                        break;
                    }
                    if aborts && own.has_call && self.random.one_in(3) {
                        break;
                    }
                    if own.may_leave && self.random.one_in(3) {
                        exits[block] += 1;
                        break;
                    }
                    let edge = edges.start + self.random.bits() as usize % edges.len();
                    // After many steps it only falls through, and so ends.
                    let edge = if self.is_dead[edge] || steps > 50 { edges.start } else { edge };
                    tally.edges[edge] += 1;
                    (block, steps) = (self.shape.edges[edge].to as usize, steps + 1);
                }
            }
            (tally, exits)
        }

        /// The true tally, and the one derived from counters that `disturb` has changed.
        fn count(mut self, aborts: bool, disturb: impl Fn(u64, &mut Random) -> u64) -> [Tally; 2] {
            let (scheme, (truth, exits)) = (choose(&self.shape, &self.traits), self.run(aborts));
            let value = |counter: &Counter| match *counter {
                Counter::Edge(edge) => truth.edges[edge as usize],
                Counter::Exit(block) => exits[block as usize],
                Counter::Pace(_) => 0,
            };
            let values: Vec<_> = scheme.counters.iter().map(|it| disturb(value(it), &mut self.random)).collect();
            let derived = scheme.derive(&self.shape, &values);
            [truth, derived]
        }
    }

    const SEEDS: u64 = 3000;

    #[test]
    fn counts_are_exact_if_every_call_returns() {
        for seed in 0..SEEDS {
            let [truth, derived] = Sample::new(seed).count(false, |value, _| value);
            assert_eq!(truth, derived, "seed {seed}");
        }
    }

    #[test]
    fn a_call_that_never_returns_only_lowers_counts() {
        for seed in 0..SEEDS {
            let [truth, derived] = Sample::new(seed).count(true, |value, _| value);
            assert!(derived.blocks.iter().zip(&truth.blocks).all(|(derived, truth)| derived <= truth), "seed {seed}");
        }
    }

    #[test]
    fn no_error_in_the_counters_reaches_a_block_that_never_ran() {
        for seed in 0..SEEDS {
            let [truth, derived] = Sample::new(seed).count(true, |value, random| value * (random.bits() % 100));
            assert!(
                derived.blocks.iter().zip(&truth.blocks).all(|(&derived, &truth)| derived == 0 || truth > 0),
                "{seed}"
            );
        }
    }
}
