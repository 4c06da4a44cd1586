//! The profile's counts, on the nodes of a draft.

use hotfold_base::Addr;
use hotfold_layout::Edge;
use hotfold_program::{BlockId, Body, Exit};
use hotfold_records::{EdgeKind, Tallied};
use rustc_hash::FxHashMap;

use crate::draft::{BlockNodes, Draft, End, Node, Step};

/// A block that runs on fewer than one in this many calls is not inlined.
const RAREST_INLINED: u64 = 32;

/// The counts of the edges by which `block` falls through and jumps, if it has them within its function.
pub(super) fn falls_and_jumps(Tallied { shape, tally }: &Tallied, block: BlockId) -> [Option<u64>; 2] {
    let edges = shape.edges_from(block.0);
    let along = |kind| edges.clone().find(|&edge| shape.edges[edge].kind == kind).map(|edge| tally.edges[edge]);
    [EdgeKind::FallThrough, EdgeKind::Taken].map(along)
}

/// Puts counts on the node that ends `block`, and on its links.
fn weigh_node(node: &mut Node, body: &Body, block: BlockId, counts: &Tallied) {
    let count = counts.tally.blocks[block.index()];
    let [falls, jumps] = falls_and_jumps(counts, block);
    node.count = count;
    match &mut node.end {
        End::Goto { link, .. } if body.blocks[block].exit != Exit::Stop => {
            link.count = falls.or(jumps).unwrap_or(count)
        }
        End::Branch { taken, next, .. } => {
            next.count = falls.unwrap_or(count.saturating_sub(jumps.unwrap_or(0)));
            taken.count = jumps.unwrap_or(count.saturating_sub(next.count));
        }
        _ => {}
    }
}

pub(super) fn weigh(draft: &mut Draft, nodes: &[Option<BlockNodes>], counts: &Tallied) {
    let body = draft.body;
    for (block, BlockNodes { first, last }) in body.block_ids().filter_map(|block| Some((block, nodes[block.index()]?)))
    {
        weigh_node(&mut draft.nodes[last], body, block, counts);
        if first != last {
            let count = draft.nodes[last].count;
            draft.nodes[first].count = count;
            draft.nodes[first].end.links_mut().for_each(|link| link.count = count);
        }
    }
}

pub(super) fn worth_inlining<'b>(body: &'b Body, block: BlockId, counts: &Tallied) -> Option<Node<'b>> {
    let mut node = Node::copy(body, block, 0);
    weigh_node(&mut node, body, block, counts);
    (node.count > counts.tally.blocks[0] / RAREST_INLINED).then_some(node)
}

/// The edges of switches, which have no link. Each starts at the node that its jump has ended up in.
pub(super) fn table_edges(
    draft: &Draft,
    nodes: &[Option<BlockNodes>],
    Tallied { shape, tally }: &Tallied,
) -> Vec<Edge> {
    let jumps = draft.nodes.iter().zip(0..).filter(|(node, _)| matches!(node.end, End::Leaves));
    let blocks = jumps.filter_map(|(node, from)| Some((draft.body.block_at(node.at)?, from)));
    let edges = blocks.flat_map(|(block, from)| shape.edges_from(block.0).map(move |edge| (edge, from)));
    let edges = edges.filter(|&(edge, _)| shape.edges[edge].kind == EdgeKind::Table).filter_map(|(edge, from)| {
        let to = nodes[shape.edges[edge].to as usize]?.first.0;
        Some(Edge { from, to, count: tally.edges[edge], can_fall_through: false })
    });
    edges.collect()
}

/// The blocks that are inlined in a draft, with their counts there.
pub(super) fn inlined(draft: &Draft) -> Vec<(Addr, u64)> {
    let is_a_block = |node: &Node| !matches!(node.steps[..], [Step::Call(_) | Step::Compare { .. }]);
    let blocks = draft.nodes.iter().filter(|node| node.inlined_at.is_some() && is_a_block(node));
    blocks.map(|node| (node.at, node.count)).collect()
}

/// Takes what runs inlined elsewhere off a function's own copy.
pub(super) fn deduct(draft: &mut Draft, inlined: &FxHashMap<Addr, u64>) {
    let body = draft.body;
    for node in draft.nodes.iter_mut().filter(|node| node.inlined_at.is_none() && !inlined.is_empty()) {
        let Some(block) = body.block_at(node.at) else { continue };
        if let Some(&elsewhere) = inlined.get(&body.blocks[block].span.start) {
            node.scale_to(node.count.saturating_sub(elsewhere));
        }
    }
}
