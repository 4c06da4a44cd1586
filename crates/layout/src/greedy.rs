//! Greedy merging, shared by both orders: keep joining the two chains whose union gains most.
//!
//! Scoring every neighbour again after each merge is quadratic around a hub, such as a switch or a function that
//! everything calls. So a chain with many neighbours is rescored lazily: a proposal stays queued at its old gain,
//! and is checked when it reaches the front.

use std::collections::hash_map::Entry;
use std::mem;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::queue::Queue;

/// A merge that gains no more than this is not made.
const MIN_GAIN: f64 = 1e-8;
/// A chain with more neighbours than this is rescored lazily.
const MAX_EAGER_NEIGHBOURS: u32 = 24;
/// An outdated proposal keeps its turn if it still gains this share, which bounds how often it can be queued again.
const KEPT_GAIN: f64 = 0.9;

/// What is being maximized. Chains are named by index, and so are the arcs between them.
pub(crate) trait Objective {
    /// One way to arrange two chains.
    type Merge: Copy;

    /// The best way to join chains `a` and `b`, between which `arcs` run, and its gain.
    fn best_merge(&mut self, a: u32, b: u32, arcs: &[u32]) -> Option<(f64, Self::Merge)>;

    /// Joins the chains, and names the result `kept`.
    fn merge(&mut self, merge: Self::Merge, kept: u32, arcs: &[u32]);
}

/// Merges chains while that gains. `arcs` yields an arc's index and the chains at its two ends.
pub(crate) fn merge_chains(objective: &mut impl Objective, chains: usize, arcs: impl Iterator<Item = (u32, [u32; 2])>) {
    let mut graph = Graph::new(objective, chains, arcs);
    for link in 0..graph.links.len() as u32 {
        graph.propose(link);
    }
    while let Some((gain, (link, serial))) = graph.queue.pop() {
        if graph.links[link as usize].serial == serial && graph.keeps_turn(link, gain) {
            graph.contract(link);
        }
    }
}

/// All arcs between two chains. A link without arcs is dead.
struct Link<M> {
    ends: [u32; 2],
    arcs: SmallVec<[u32; 4]>,
    best: Option<M>,
    /// The number of merges made when `best` was computed.
    scored_at: u32,
    /// Tells this link's newest entry in the queue from the superseded ones.
    serial: u32,
}

#[derive(Clone, Default)]
struct Neighbours {
    /// May hold dead links, which `live` does not count.
    links: SmallVec<[u32; 4]>,
    live: u32,
    /// The number of merges made when the chain last grew.
    changed_at: u32,
}

struct Graph<'a, O: Objective> {
    objective: &'a mut O,
    links: Vec<Link<O::Merge>>,
    link_between: FxHashMap<[u32; 2], u32>,
    chains: Vec<Neighbours>,
    /// Links with their serials, by gain.
    queue: Queue<(u32, u32)>,
    merges: u32,
}

fn unordered([a, b]: [u32; 2]) -> [u32; 2] {
    [a.min(b), a.max(b)]
}

impl<'a, O: Objective> Graph<'a, O> {
    fn new(objective: &'a mut O, chains: usize, arcs: impl Iterator<Item = (u32, [u32; 2])>) -> Self {
        let mut arcs: Vec<_> = arcs.filter(|(_, [a, b])| a != b).map(|(arc, ends)| (unordered(ends), arc)).collect();
        arcs.sort_unstable();
        let mut chains = vec![Neighbours::default(); chains];
        let mut links = Vec::with_capacity(arcs.len());
        for parallel in arcs.chunk_by(|a, b| a.0 == b.0) {
            let ends = parallel[0].0;
            for end in ends {
                chains[end as usize].links.push(links.len() as u32);
                chains[end as usize].live += 1;
            }
            let arcs = parallel.iter().map(|&(_, arc)| arc).collect();
            links.push(Link { ends, arcs, best: None, scored_at: 0, serial: 0 });
        }
        let link_between = links.iter().map(|link| link.ends).zip(0..).collect();
        Self { objective, links, link_between, chains, queue: Queue::new(), merges: 0 }
    }

    /// Computes the link's best merge afresh, and returns its gain if it is worth making.
    fn score(&mut self, link: u32) -> Option<f64> {
        let link = &mut self.links[link as usize];
        let best = self.objective.best_merge(link.ends[0], link.ends[1], &link.arcs).filter(|best| best.0 > MIN_GAIN);
        link.best = best.map(|(_, merge)| merge);
        link.scored_at = self.merges;
        link.serial += 1;
        best.map(|(gain, _)| gain)
    }

    fn enqueue(&mut self, link: u32, gain: f64) {
        self.queue.push(gain, (link, self.links[link as usize].serial));
    }

    fn propose(&mut self, link: u32) {
        if let Some(gain) = self.score(link) {
            self.enqueue(link, gain);
        }
    }

    /// Whether the link, queued at `promised`, should be merged now. If it should wait, it is queued again.
    fn keeps_turn(&mut self, link: u32, promised: f64) -> bool {
        let Link { ends, scored_at, .. } = self.links[link as usize];
        if ends.iter().all(|&end| self.chains[end as usize].changed_at <= scored_at) {
            return true;
        }
        let Some(gain) = self.score(link) else { return false };
        let keeps_turn = gain >= promised * KEPT_GAIN;
        if !keeps_turn {
            self.enqueue(link, gain);
        }
        keeps_turn
    }

    /// Makes the link's merge. The chain with more neighbours survives, so that few links change hands.
    fn contract(&mut self, link: u32) {
        let Link { ends: [a, b], best: Some(merge), .. } = self.links[link as usize] else { return };
        let (kept, gone) = if self.chains[a as usize].live >= self.chains[b as usize].live { (a, b) } else { (b, a) };
        self.link_between.remove(&[a, b]);
        let arcs = self.kill(link);
        self.objective.merge(merge, kept, &arcs);
        self.merges += 1;

        let mut changed = mem::take(&mut self.chains[gone as usize].links);
        changed.retain(|link| !self.links[*link as usize].arcs.is_empty());
        let eager = changed.len() <= MAX_EAGER_NEIGHBOURS as usize;
        changed.retain(|link| {
            // A link that took over the arcs of another may gain more than it promised.
            let holder = self.hand_over(*link, gone, kept);
            mem::replace(link, holder) != holder || eager
        });
        let chain = &mut self.chains[kept as usize];
        chain.changed_at = self.merges;
        if chain.live <= MAX_EAGER_NEIGHBOURS {
            chain.links.retain(|link| !self.links[*link as usize].arcs.is_empty());
            changed.clone_from(&chain.links);
        }
        for link in changed {
            self.propose(link);
        }
    }

    fn kill(&mut self, link: u32) -> SmallVec<[u32; 4]> {
        let link = &mut self.links[link as usize];
        for end in link.ends {
            self.chains[end as usize].live -= 1;
        }
        link.serial += 1;
        mem::take(&mut link.arcs)
    }

    /// Moves one end of a link from `gone` to `kept`, and returns the link that now holds its arcs.
    fn hand_over(&mut self, link: u32, gone: u32, kept: u32) -> u32 {
        let old_ends = self.links[link as usize].ends;
        let ends = unordered(old_ends.map(|end| if end == gone { kept } else { end }));
        self.link_between.remove(&old_ends);
        match self.link_between.entry(ends) {
            Entry::Occupied(existing) => {
                let existing = *existing.get();
                let arcs = self.kill(link);
                self.links[existing as usize].arcs.extend(arcs);
                existing
            }
            Entry::Vacant(vacant) => {
                vacant.insert(link);
                self.links[link as usize].ends = ends;
                self.chains[kept as usize].links.push(link);
                self.chains[kept as usize].live += 1;
                link
            }
        }
    }
}
