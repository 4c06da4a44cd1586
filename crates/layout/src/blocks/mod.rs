//! Block order, by the extended travelling salesman heuristic (Ext-TSP).
//!
//! An order scores for each edge that falls through, and a little for each short jump. Blocks start as chains of one,
//! and the pair of chains that gains most is merged until none gains.

mod score;

use std::cmp::Reverse;
use std::ops::Range;

use crate::chains::Chains;
use crate::greedy::merge_chains;
use crate::{Edge, Node};
use score::{ENTRY, ExtTsp, Jump};

/// A huge function is first merged region by region, so that the work stays in the cache.
const REGION_JUMPS: usize = 1 << 14;
const MOST_REGIONS: usize = 32;

/// An edge's part in the Ext-TSP score of a layout, if its target starts `distance` bytes after its source ends.
pub fn edge_score(edge: &Edge, distance: i64) -> f64 {
    score::Jump::new(edge, true).score(distance)
}

/// Returns the indices of `nodes`, in the order in which to lay the blocks out. Node 0 is the entry, and stays first.
///
/// # Panics
/// If an edge names a node that does not exist.
pub fn order_blocks(nodes: &[Node], edges: &[Edge]) -> Vec<u32> {
    if nodes.len() <= 2 {
        return (0..nodes.len() as u32).collect();
    }
    let edges = distinct_edges(edges);
    let counts = raised_counts(nodes, &edges);
    let mut degrees = vec![Degree::default(); nodes.len()];
    for edge in &edges {
        degrees[edge.from as usize].successors += 1;
        degrees[edge.to as usize].predecessors += 1;
    }
    let forced = forced_successors(&edges, &degrees, &counts);
    let mut chains = Chains::new(nodes, &counts);
    glue_forced_pairs(&mut chains, &forced);

    let jump = |edge: &Edge| Jump::new(edge, degrees[edge.from as usize].successors > 1);
    let jumps: Vec<_> = edges.iter().filter(|edge| edge.count > 0).map(jump).collect();
    let mut objective = ExtTsp::new(&mut chains, &jumps, &forced);
    let mut merge = |arcs: Range<usize>| {
        let ends: Vec<_> = arcs.map(|arc| (arc as u32, objective.chains_of(&jumps[arc]))).collect();
        merge_chains(&mut objective, nodes.len(), ends.into_iter());
    };
    let region = REGION_JUMPS.max(jumps.len() / MOST_REGIONS);
    (0..jumps.len() / region).for_each(|index| merge(index * region..(index + 1) * region));
    merge(0..jumps.len());
    concatenate(&chains, edges)
}

#[derive(Clone, Copy, Default)]
struct Degree {
    successors: u32,
    predecessors: u32,
}

/// The edges without self-loops, and with duplicates added up.
fn distinct_edges(edges: &[Edge]) -> Vec<Edge> {
    let key = |edge: &Edge| (edge.from, edge.to, edge.can_fall_through);
    let mut edges: Vec<_> = edges.iter().filter(|edge| edge.from != edge.to).copied().collect();
    edges.sort_unstable_by_key(key);
    edges.dedup_by(|duplicate, first| {
        let same = key(duplicate) == key(first);
        if same {
            first.count = first.count.saturating_add(duplicate.count);
        }
        same
    });
    edges
}

/// Each block's count, raised to its largest edge. The entry is never cold.
fn raised_counts(nodes: &[Node], edges: &[Edge]) -> Vec<f64> {
    let mut counts: Vec<_> = nodes.iter().map(|node| node.count as f64).collect();
    let ends = edges.iter().flat_map(|edge| [(edge.from, edge.count), (edge.to, edge.count)]);
    for (node, count) in ends.chain([(ENTRY, 1)]) {
        counts[node as usize] = counts[node as usize].max(count as f64);
    }
    counts
}

/// For each block, the block that must follow it: its only successor, if nothing else leads there.
fn forced_successors(edges: &[Edge], degrees: &[Degree], counts: &[f64]) -> Vec<Option<u32>> {
    let mut forced = vec![None; degrees.len()];
    for edge in edges.iter().filter(|edge| edge.can_fall_through && edge.to != ENTRY) {
        let (from, to) = (edge.from as usize, edge.to as usize);
        let equally_hot = (counts[from] > 0.0) == (counts[to] > 0.0);
        if degrees[from].successors == 1 && degrees[to].predecessors == 1 && equally_hot {
            forced[from] = Some(edge.to);
        }
    }
    forced
}

fn glue_forced_pairs(chains: &mut Chains, forced: &[Option<u32>]) {
    for head in path_heads(forced) {
        for node in path(forced, head).skip(1) {
            chains.append(head, node);
        }
    }
}

/// The first nodes of the disjoint paths that `next` describes. A ring starts at its lowest node.
fn path_heads(next: &[Option<u32>]) -> Vec<u32> {
    let mut follows = vec![false; next.len()];
    next.iter().flatten().for_each(|&node| follows[node as usize] = true);
    let nodes = 0..next.len() as u32;
    let mut seen = vec![false; next.len()];
    let mut heads = Vec::new();
    for head in nodes.clone().filter(|&node| !follows[node as usize]).chain(nodes) {
        if !seen[head as usize] {
            path(next, head).for_each(|node| seen[node as usize] = true);
            heads.push(head);
        }
    }
    heads
}

fn path(next: &[Option<u32>], head: u32) -> impl Iterator<Item = u32> {
    std::iter::successors(Some(head), move |&node| next[node as usize].filter(|&node| node != head))
}

/// Emits the chains: the entry's, then by density. Merging leaves alone chains that are cold, very long or unequally
/// dense; where one of those ends in a branch to the start of another, they go together, which saves a jump.
fn concatenate(chains: &Chains, mut edges: Vec<Edge>) -> Vec<u32> {
    let mut sorted = chains.by_density();
    sorted.sort_by_key(|chain| chain.nodes[0] != ENTRY);
    let mut rank = vec![0; sorted.iter().map(|chain| chain.nodes.len()).sum()];
    for (index, chain) in (0..).zip(&sorted) {
        chain.nodes.iter().for_each(|&node| rank[node as usize] = index);
    }
    edges.retain(|edge| {
        let [from, to] = [edge.from, edge.to].map(|node| sorted[rank[node as usize] as usize]);
        let tail_to_head = from.nodes.last() == Some(&edge.from) && to.nodes[0] == edge.to;
        edge.can_fall_through && edge.to != ENTRY && tail_to_head && (from.count > 0.0) == (to.count > 0.0)
    });
    edges.sort_by_key(|edge| (Reverse(edge.count), edge.to != edge.from + 1));

    let mut next = vec![None; sorted.len()];
    let mut follows = vec![false; sorted.len()];
    for edge in edges {
        let (from, to) = (rank[edge.from as usize], rank[edge.to as usize]);
        if next[from as usize].is_none() && !follows[to as usize] && from != to {
            next[from as usize] = Some(to);
            follows[to as usize] = true;
        }
    }
    let mut heads = path_heads(&next);
    heads.sort_unstable();
    let ranks = heads.into_iter().flat_map(|head| path(&next, head));
    ranks.flat_map(|rank| &sorted[rank as usize].nodes).copied().collect()
}
