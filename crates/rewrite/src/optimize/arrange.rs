//! The order and the alignment of a function's nodes.

use hotfold_layout::{Edge, order_blocks};

use crate::draft::{Draft, End, NodeId};

/// A guess at the size of the jump or branch that ends a node.
const BRANCH_SIZE: u32 = 2;
const LOOP_ALIGN: u8 = 16;
/// A loop is aligned if it goes round this many times as often as the padding before it runs.
const LOOP_TRIPS: u64 = 8;
/// Padding costs space, so a loop is aligned only if it goes round this often in all.
const LOOP_COUNT: u64 = 10_000;

pub(super) fn arrange(draft: &mut Draft, mut edges: Vec<Edge>) -> Vec<NodeId> {
    let size = |node: &crate::draft::Node| {
        node.copied_size() + if let End::Branch { .. } = node.end { BRANCH_SIZE } else { 0 }
    };
    let nodes: Vec<_> =
        draft.nodes.iter().map(|node| hotfold_layout::Node { size: size(node), count: node.count }).collect();
    for (node, from) in draft.nodes.iter().zip(0..) {
        let links = node.end.links().filter_map(|link| Some((link.to.node()?.0, link.count)));
        edges.extend(links.map(|(to, count)| Edge { from, to, count, can_fall_through: true }));
    }
    let order: Vec<_> = order_blocks(&nodes, &edges).into_iter().map(NodeId).collect();
    align_loops(draft, &order, &edges);
    order
}

fn align_loops(draft: &mut Draft, order: &[NodeId], edges: &[Edge]) {
    let mut positions = vec![0; order.len()];
    order.iter().enumerate().for_each(|(position, id)| positions[id.index()] = position);
    let (mut looped, mut fallen) = (vec![0u64; order.len()], vec![0u64; order.len()]);
    for edge in edges {
        let (from, to) = (positions[edge.from as usize], positions[edge.to as usize]);
        let sums = if to <= from {
            &mut looped
        } else if to == from + 1 {
            &mut fallen
        } else {
            continue;
        };
        sums[to] = sums[to].saturating_add(edge.count);
    }
    for (position, &id) in order.iter().enumerate() {
        if looped[position] >= LOOP_COUNT && looped[position] / LOOP_TRIPS >= fallen[position] {
            draft.nodes[id].align = LOOP_ALIGN;
        }
    }
}
