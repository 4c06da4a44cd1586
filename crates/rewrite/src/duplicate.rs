//! Saves a taken branch by putting a copy of the code that it leads to right after it.
//!
//! That one step duplicates the tail which two paths share, gives each case of an interpreter its own dispatch, and
//! unrolls a short loop. A copy's branches are presumed to go as those of its original do.

use crate::draft::{Destination, Draft, Node, NodeId};

/// The most nodes in a row that are copied for one branch.
const LONGEST: usize = 8;

/// Returns `order` with the new nodes in it. `profit` is given how many taken branches a copy would save, and its size.
pub(crate) fn straighten(draft: &mut Draft, order: &[NodeId], mut profit: impl FnMut(f64, u32) -> f64) -> Vec<NodeId> {
    let mut positions = vec![None; draft.nodes.len()];
    order.iter().enumerate().for_each(|(position, id)| positions[id.index()] = Some(position));
    // The node that each falls into, if it has a link there.
    let mut next: Vec<_> = (1..=order.len()).map(|position| order.get(position).copied()).collect();
    let mut new_order = Vec::with_capacity(order.len());
    for (position, &from) in order.iter().enumerate() {
        new_order.push(from);
        let likeliest = draft.nodes[from].end.links().max_by_key(|link| link.count).and_then(|link| link.to.node());
        let target = likeliest.filter(|&target| Some(target) != next[position]);
        let Some(start) = target.and_then(|target| *positions.get(target.index())?) else { continue };

        let falls =
            |at: usize| next[at] == order.get(at + 1).copied() && share(&draft.nodes[order[at]], next[at]) > 0.0;
        let length = (start..order.len()).take(LONGEST - 1).take_while(|&at| at != position && falls(at)).count() + 1;
        let candidates = (start..start + length).map(|last| {
            let trace = Trace { from, nodes: &order[start..=last] };
            let size = trace.nodes.iter().map(|&node| draft.nodes[node].size()).sum();
            (profit(trace.saving(draft, next[last], next[position]), size), trace)
        });
        if let Some((_, trace)) = candidates.filter(|found| found.0 > 0.0).max_by(|a, b| a.0.total_cmp(&b.0)) {
            let copies = trace.copy(draft);
            next[position] = copies.first().copied();
            new_order.extend(copies);
        }
    }
    new_order
}

/// Nodes that each fall into the next, to be copied after `from`. If they end with `from`, they are a loop.
struct Trace<'a> {
    from: NodeId,
    nodes: &'a [NodeId],
}

impl Trace<'_> {
    /// How often each copy would run. Trips round a loop are shared between the copy and the original.
    fn flows(&self, draft: &Draft) -> Vec<f64> {
        let (mut flows, first) = (vec![1.0], self.nodes[0]);
        for pair in self.nodes.windows(2) {
            flows.push(flows[flows.len() - 1] * share(&draft.nodes[pair[0]], Some(pair[1])));
        }
        let repeats = match self.nodes.last() == Some(&self.from) {
            true => flows[flows.len() - 1] * share(&draft.nodes[self.from], Some(first)),
            false => 0.0,
        };
        let entries = count_along(&draft.nodes[self.from], first) as f64 / (1.0 + repeats);
        flows.into_iter().map(|flow| flow * entries).collect()
    }

    /// `old_next` follows the last node, and `new_next` would follow its copy.
    fn saving(&self, draft: &Draft, old_next: Option<NodeId>, new_next: Option<NodeId>) -> f64 {
        let (flows, from, last) = (self.flows(draft), &draft.nodes[self.from], self.nodes[self.nodes.len() - 1]);
        let (entries, exits) = (flows[0], flows[flows.len() - 1]);
        let from_count = from.count as f64 - if last == self.from { exits } else { 0.0 };
        let last = &draft.nodes[last];
        entries - from_count * share(from, new_next) + exits * (share(last, new_next) - share(last, old_next))
    }

    /// Leads `from` into new copies, which take over their part of the counts.
    fn copy(&self, draft: &mut Draft) -> Vec<NodeId> {
        let mut copies = Vec::new();
        for (&original, flow) in self.nodes.iter().zip(self.flows(draft)) {
            let total = draft.nodes[original].count;
            let mut copy = Node { is_entry: false, align: 1, ..draft.nodes[original].clone() };
            copy.scale_to((flow as u64).min(total));
            draft.nodes[original].scale_to(total - copy.count);
            copies.push(draft.add(copy));
        }
        let sources = [self.from].into_iter().chain(copies.iter().copied());
        for (source, (&original, &copy)) in sources.zip(self.nodes.iter().zip(&copies)) {
            let links = draft.nodes[source].end.links_mut().filter(|link| link.to == Destination::Node(original));
            links.for_each(|link| link.to = Destination::Node(copy));
        }
        copies
    }
}

fn count_along(node: &Node, to: NodeId) -> u64 {
    node.end.links().filter(|link| link.to == Destination::Node(to)).map(|link| link.count).max().unwrap_or(0)
}

/// The part of the node's runs that goes on to `to`.
fn share(node: &Node, to: Option<NodeId>) -> f64 {
    to.map_or(0.0, |to| (count_along(node, to) as f64 / node.count.max(1) as f64).min(1.0))
}
