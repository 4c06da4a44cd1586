//! Replaces a jump to a short tail with a copy of that tail.

use crate::draft::{Destination, Draft, End, Link, Node, NodeId};

/// Returns `order` with the new nodes in it. `is_worthwhile` is given how often the jump is taken, and the tail's size.
pub(crate) fn duplicate_tails(
    draft: &mut Draft,
    order: Vec<NodeId>,
    mut is_worthwhile: impl FnMut(u64, u32) -> bool,
) -> Vec<NodeId> {
    /// The most nodes in a row that are copied for one jump.
    const LONGEST: usize = 4;
    let mut positions = vec![None; draft.nodes.len()];
    order.iter().enumerate().for_each(|(position, id)| positions[id.index()] = Some(position));
    let mut new_order = Vec::with_capacity(order.len());
    for (position, &id) in order.iter().enumerate() {
        new_order.push(id);
        let End::Goto { link: Link { to: Destination::Node(first), count }, .. } = draft.nodes[id].end else {
            continue;
        };
        let Some(start) = positions.get(first.index()).copied().flatten().filter(|&start| start != position + 1) else {
            continue;
        };

        // The tail runs up to a node that needs no jump after it here: one that leaves, or that leads to what comes next.
        let leads_to = |node: NodeId, next: Option<&NodeId>| {
            draft.nodes[node].end.links().any(|link| link.to.node().as_ref() == next && next.is_some())
        };
        let ends_well =
            |node: NodeId| matches!(draft.nodes[node].end, End::Leaves) || leads_to(node, order.get(position + 1));
        let run = || {
            (start..order.len())
                .take(LONGEST)
                .take_while(|&at| at != position && (at == start || leads_to(order[at - 1], order.get(at))))
        };
        let Some(last) = run().find(|&at| ends_well(order[at])) else { continue };
        let tail = &order[start..=last];
        if is_worthwhile(count, tail.iter().map(|&node| draft.nodes[node].size()).sum()) {
            let mut from = id;
            for &original in tail {
                from = divert(draft, from, original);
                new_order.push(from);
            }
        }
    }
    new_order
}

/// Leads `from` to a new copy of `original`, which takes over that part of its counts.
fn divert(draft: &mut Draft, from: NodeId, original: NodeId) -> NodeId {
    let (copy, mut count) = (NodeId::new(draft.nodes.len()), 0u64);
    for link in draft.nodes[from].end.links_mut().filter(|link| link.to == Destination::Node(original)) {
        (link.to, count) = (Destination::Node(copy), count.saturating_add(link.count));
    }
    let (mut node, total) =
        (Node { is_entry: false, align: 1, ..draft.nodes[original].clone() }, draft.nodes[original].count);
    node.scale_to(count.min(total));
    draft.nodes[original].scale_to(total - node.count);
    draft.add(node)
}
