//! The order and the alignment of a function's nodes.

use hotfold_layout::{Edge, order_blocks};
use hotfold_records::Tallied;

use crate::draft::{Draft, NodeId};
use crate::tuning::TUNING;

/// The scale of a profile.
pub(super) struct Heat {
    instructions: f64,
}

impl Heat {
    pub fn new(profile: &[Tallied]) -> Self {
        Self { instructions: profile.iter().map(|function| function.tally.weight(&function.shape) as f64).sum() }
    }

    /// The count of something that happens this often per executed instruction.
    pub fn per_instruction(&self, share: f64) -> f64 {
        self.instructions * share
    }
}

pub(super) fn arrange(draft: &mut Draft, mut edges: Vec<Edge>, heat: &Heat) -> Vec<NodeId> {
    let nodes: Vec<_> =
        draft.nodes.iter().map(|node| hotfold_layout::Node { size: node.size(), count: node.count }).collect();
    for (node, from) in draft.nodes.iter().zip(0..) {
        let links = node.end.links().filter_map(|link| Some((link.to.node()?.0, link.count)));
        edges.extend(links.map(|(to, count)| Edge { from, to, count, can_fall_through: true }));
    }
    let order: Vec<_> = order_blocks(&nodes, &edges).into_iter().map(NodeId).collect();
    align_loops(draft, &order, &edges, heat);
    let entry = &mut draft.nodes[order[0]];
    if entry.count as f64 >= heat.per_instruction(TUNING.aligned_entries) {
        entry.align = entry.align.max(TUNING.entry_align);
    }
    order
}

fn align_loops(draft: &mut Draft, order: &[NodeId], edges: &[Edge], heat: &Heat) {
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
    let least = heat.per_instruction(TUNING.aligned_trips).max(1.0);
    for (position, &id) in order.iter().enumerate() {
        if looped[position] as f64 >= least && looped[position] / TUNING.trips_per_entry >= fallen[position] {
            draft.nodes[id].align = TUNING.loop_align;
        }
    }
}
