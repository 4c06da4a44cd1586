//! The Ext-TSP score, and the search for the best way to merge two chains.
//!
//! One chain, the host, may be cut in two; the other, the guest, stays whole. Only jumps between the three pieces
//! change their length, so only those are scored.

use std::mem;

use crate::Edge;
use crate::chains::Chains;
use crate::greedy::Objective;

/// What one execution of an edge scores. Falling through is worth more where it removes the jump altogether.
const CONDITIONAL_FALL_THROUGH_WEIGHT: f64 = 1.0;
const UNCONDITIONAL_FALL_THROUGH_WEIGHT: f64 = 1.05;
const JUMP_WEIGHT: f64 = 0.1;
/// A jump's score falls linearly, to nothing at these distances in bytes.
const FORWARD_REACH: f64 = 1024.0;
const BACKWARD_REACH: f64 = 640.0;

/// Chains stop growing at this many blocks, which keeps the work linear in the size of a function.
const MAX_CHAIN_BLOCKS: usize = 512;
/// A host up to this long is also cut where the guest has no edge.
const MAX_FREELY_CUT_BLOCKS: usize = 32;
/// Chains whose densities differ by more than this factor stay apart.
const MAX_DENSITY_RATIO: f64 = 100.0;

/// An edge that ran, with what it can score.
pub(super) struct Jump {
    pub from: u32,
    pub to: u32,
    /// The score when `to` follows `from`.
    adjacent: f64,
    /// The score of a jump over no distance.
    near: f64,
}

impl Jump {
    pub fn new(edge: &Edge, conditional: bool) -> Self {
        let weight = match (edge.can_fall_through, conditional) {
            (false, _) => JUMP_WEIGHT,
            (true, true) => CONDITIONAL_FALL_THROUGH_WEIGHT,
            (true, false) => UNCONDITIONAL_FALL_THROUGH_WEIGHT,
        };
        let count = edge.count as f64;
        Self { from: edge.from, to: edge.to, adjacent: count * weight, near: count * JUMP_WEIGHT }
    }

    /// `distance` runs from the end of the source to the start of the target.
    pub fn score(&self, distance: i64) -> f64 {
        if distance == 0 {
            return self.adjacent;
        }
        let slope = if distance > 0 { 1.0 / FORWARD_REACH } else { -1.0 / BACKWARD_REACH };
        self.near * (1.0 - distance as f64 * slope).max(0.0)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Piece {
    /// The host, up to the cut.
    Front,
    /// The host, from the cut on.
    Back,
    Guest,
}
use Piece::{Back, Front, Guest};

/// The block that stays first.
pub(super) const ENTRY: u32 = 0;

const WHOLE_ORDERS: &[[Piece; 3]] = &[[Front, Back, Guest]];
const CUT_ORDERS: &[[Piece; 3]] = &[[Front, Guest, Back], [Guest, Back, Front], [Back, Front, Guest]];

#[derive(Clone, Copy)]
pub(super) struct Merge {
    host: u32,
    guest: u32,
    /// The number of blocks in the host's front.
    cut: u32,
    order: [Piece; 3],
}

/// A jump from one piece to another.
struct Crossing<'a> {
    jump: &'a Jump,
    from: Piece,
    to: Piece,
    /// Its length if both chains began at the same address.
    distance: i64,
}

pub(super) struct ExtTsp<'a> {
    chains: &'a mut Chains,
    jumps: &'a [Jump],
    forced: &'a [Option<u32>],
    /// For each chain, the jumps within it that a cut may separate.
    inner: Vec<Vec<u32>>,
    /// For each block, whether it falls through to the next one in its chain.
    falls_through: Vec<bool>,
    // Buffers, kept between searches.
    cuts: Vec<u32>,
    crossings: Vec<Crossing<'a>>,
}

impl<'a> ExtTsp<'a> {
    pub fn new(chains: &'a mut Chains, jumps: &'a [Jump], forced: &'a [Option<u32>]) -> Self {
        let (inner, falls_through) = (vec![Vec::new(); forced.len()], vec![false; forced.len()]);
        Self { chains, jumps, forced, inner, falls_through, cuts: Vec::new(), crossings: Vec::new() }
    }

    pub fn chains_of(&self, jump: &Jump) -> [u32; 2] {
        [jump.from, jump.to].map(|node| self.chains.place(node).chain)
    }

    /// Lists where cutting `host` may pay: where the guest could fall in or out, and where nothing falls through.
    fn find_cuts(&self, host: u32, guest: u32, arcs: &[u32], cuts: &mut Vec<u32>) {
        let (blocks, guests) = (&self.chains.get(host).nodes, &self.chains.get(guest).nodes);
        cuts.clear();
        for jump in arcs.iter().map(|&arc| &self.jumps[arc as usize]).filter(|jump| jump.adjacent > jump.near) {
            if Some(&jump.to) == guests.first() {
                cuts.push(self.chains.place(jump.from).index + 1);
            } else if Some(&jump.from) == guests.last() {
                cuts.push(self.chains.place(jump.to).index);
            }
        }
        if blocks.len() <= MAX_FREELY_CUT_BLOCKS {
            cuts.extend((1..).zip(blocks).filter(|&(_, &block)| !self.falls_through[block as usize]).map(|cut| cut.0));
        }
        let inside = 1..blocks.len() as u32;
        cuts.retain(|cut| inside.contains(cut) && self.forced[blocks[*cut as usize - 1] as usize].is_none());
        cuts.sort_unstable();
        cuts.dedup();
    }

    /// Collects the jumps between the pieces, and returns what those within the host score now.
    fn find_crossings(&mut self, host: u32, cut: u32, arcs: &[u32]) -> f64 {
        let whole = cut as usize == self.chains.get(host).nodes.len();
        let inner = if whole { &[] } else { &self.inner[host as usize][..] };
        let mut present = 0.0;
        self.crossings.clear();
        for jump in arcs.iter().chain(inner).map(|&arc| &self.jumps[arc as usize]) {
            let [source, target] = [jump.from, jump.to].map(|block| self.chains.place(block));
            let [from, to] = [source, target].map(|place| match (place.chain == host, place.index < cut) {
                (false, _) => Guest,
                (true, true) => Front,
                (true, false) => Back,
            });
            if from != to {
                let distance = target.start - source.end;
                present += if source.chain == target.chain { jump.score(distance) } else { 0.0 };
                self.crossings.push(Crossing { jump, from, to, distance });
            }
        }
        present
    }

    /// Tries each order of the pieces that one cut makes, and keeps in `best` any that beats it.
    fn try_cut(&mut self, [host, guest]: [u32; 2], cut: u32, arcs: &[u32], best: &mut Option<(f64, Merge)>) {
        let present = self.find_crossings(host, cut, arcs);
        let (hosts, guests) = (self.chains.get(host), self.chains.get(guest));
        let front_size = self.chains.place(hosts.nodes[cut as usize - 1]).end;
        let sizes = [front_size, hosts.size - front_size, guests.size];
        let leader = [(hosts, Front), (guests, Guest)].into_iter().find(|(chain, _)| chain.nodes[0] == ENTRY);
        for &order in if front_size == hosts.size { WHOLE_ORDERS } else { CUT_ORDERS } {
            if leader.is_some_and(|(_, piece)| piece != order[0]) {
                continue;
            }
            let mut shifts = [0, -front_size, 0];
            shifts[order[1] as usize] += sizes[order[0] as usize];
            shifts[order[2] as usize] += sizes[order[0] as usize] + sizes[order[1] as usize];
            let score = |c: &Crossing| c.jump.score(c.distance + shifts[c.to as usize] - shifts[c.from as usize]);
            let gain = self.crossings.iter().map(score).sum::<f64>() - present;
            if best.is_none_or(|(best, _)| gain > best) {
                *best = Some((gain, Merge { host, guest, cut, order }));
            }
        }
    }
}

impl Objective for ExtTsp<'_> {
    type Merge = Merge;

    fn best_merge(&mut self, a: u32, b: u32, arcs: &[u32]) -> Option<(f64, Merge)> {
        let (first, second) = (self.chains.get(a), self.chains.get(b));
        let ratio = first.density() / second.density();
        if first.nodes.len() + second.nodes.len() >= MAX_CHAIN_BLOCKS || ratio.max(ratio.recip()) > MAX_DENSITY_RATIO {
            return None;
        }
        let mut best = None;
        let mut cuts = mem::take(&mut self.cuts);
        for [host, guest] in [[a, b], [b, a]] {
            self.find_cuts(host, guest, arcs, &mut cuts);
            let uncut = self.chains.get(host).nodes.len() as u32;
            for &cut in [uncut].iter().chain(&cuts) {
                self.try_cut([host, guest], cut, arcs, &mut best);
            }
        }
        self.cuts = cuts;
        best
    }

    fn merge(&mut self, Merge { host, guest, cut, order }: Merge, kept: u32, arcs: &[u32]) {
        let (front, back) = self.chains.get(host).nodes.split_at(cut as usize);
        let pieces = [front, back, &self.chains.get(guest).nodes];
        let blocks = order.map(|piece| pieces[piece as usize]).concat();
        self.chains.rearrange([host, guest], kept, &blocks);

        let absorbed = mem::take(&mut self.inner[if kept == host { guest } else { host } as usize]);
        let inner = &mut self.inner[kept as usize];
        inner.extend(absorbed.iter().chain(arcs));
        blocks.iter().for_each(|&block| self.falls_through[block as usize] = false);
        for jump in inner.iter().map(|&arc| &self.jumps[arc as usize]) {
            let adjacent = self.chains.place(jump.from).end == self.chains.place(jump.to).start;
            self.falls_through[jump.from as usize] |= adjacent;
        }
    }
}
