//! The dominators of a flow graph with several entries, or else a subset of them where the whole would take long.

/// No walk up the tree is longer, which keeps the time linear.
const LONGEST_WALK: usize = 1 << 10;
/// How often the tree is built before all loops are taken to have further entries.
const MOST_ROUNDS: usize = 4;

/// Nodes are numbered in reverse postorder from 1, and node 0 leads to every entry. `predecessors` gives those of a
/// node, and none for an entry. Returns for each node a dominator, which is nearly always the immediate one.
pub(super) fn find<P: Iterator<Item = u32>>(nodes: usize, predecessors: impl Fn(u32) -> P) -> Vec<u32> {
    let (mut parents, mut is_entry, mut earlier) = (vec![0; nodes], vec![false; nodes], Vec::new());
    for round in 1.. {
        for node in 1..nodes as u32 {
            earlier.clear();
            earlier.extend(predecessors(node).filter(|&from| from < node && !is_entry[node as usize]));
            earlier.sort_unstable();
            let common = earlier.iter().rev().copied().reduce(|left, right| ancestor(&parents, left, right));
            parents[node as usize] = common.unwrap_or(0);
        }
        // That has ignored retreating edges, which is right if each leads to a dominator of its source.
        let subtrees = subtrees(&parents);
        let enters_a_loop = |node: u32, from: u32| {
            round >= MOST_ROUNDS || !subtrees[node as usize].contains(&subtrees[from as usize].start)
        };
        let is_wrong = |&node: &u32| {
            parents[node as usize] != 0 && predecessors(node).any(|from| from >= node && enters_a_loop(node, from))
        };
        let wrong: Vec<_> = (1..nodes as u32).filter(is_wrong).collect();
        if wrong.is_empty() {
            break;
        }
        wrong.into_iter().for_each(|node| is_entry[node as usize] = true);
    }
    parents
}

fn ancestor(parents: &[u32], mut left: u32, mut right: u32) -> u32 {
    for _ in 0..LONGEST_WALK {
        if left == right {
            return left;
        }
        (left, right) = (left.min(right), parents[left.max(right) as usize]);
    }
    0
}

/// For each node, the places that it and its descendants have in a preorder of the tree.
fn subtrees(parents: &[u32]) -> Vec<std::ops::Range<u32>> {
    let mut sizes = vec![1; parents.len()];
    (1..parents.len()).rev().for_each(|node| sizes[parents[node] as usize] += sizes[node]);
    let mut ranges = vec![0..1; parents.len()];
    for node in 1..parents.len() {
        let parent = &mut ranges[parents[node] as usize];
        let start = parent.end;
        parent.end += sizes[node];
        ranges[node] = start..start + 1;
    }
    ranges
}
