//! Takes the jumps home out of the hot path, where conditional branches are too short to get there themselves.
//!
//! Left to itself, such a branch is inverted to skip a jump, and so is taken every time that the hot side runs. Here it
//! keeps falling through, and leads to a jump that waits out of the way.

use hotfold_program::Program;

use crate::draft::{Destination, Draft, End, Link, Node, NodeId};

/// The waiting jumps go in the first gap after this many bytes, which is well within the reach of any usual branch.
const PATIENCE: u32 = 0x4000;

/// The draft and the order with those jumps added; none if the machine or the order needs none.
pub(crate) fn move_aside<'b>(
    program: &Program,
    draft: &Draft<'b>,
    order: &[NodeId],
) -> Option<(Draft<'b>, Vec<NodeId>)> {
    program.isa.short_reach()?;
    let mut is_placed = vec![false; draft.nodes.len()];
    order.iter().for_each(|id| is_placed[id.index()] = true);
    let home = |link: Link| match link.to {
        Destination::Node(id) => (!is_placed[id.index()]).then_some(draft.nodes[id].at),
        Destination::Code(addr) => Some(addr),
    };
    // A jump to another function would need that one's unwind row.
    let exit = |link: Link| home(link).filter(|&addr| draft.body.span.contains(addr));

    let (mut changed, mut new_order) = (None::<Draft>, Vec::with_capacity(order.len()));
    let (mut waiting, mut waited) = (Vec::new(), 0);
    for (position, &id) in order.iter().enumerate() {
        let node = &draft.nodes[id];
        let following = order.get(position + 1).map(|&next| Destination::Node(next));
        let falls = node.end.links().find(|link| Some(link.to) == following);
        new_order.push(id);
        if let (End::Branch { .. }, Some(hot)) = (node.end, falls)
            && let Some((cold, addr)) = node.end.links().find_map(|link| Some((link, exit(link)?)))
            && cold.count < hot.count
        {
            let changed = changed.get_or_insert_with(|| Draft { nodes: draft.nodes.clone(), ..*draft });
            let jump = changed.add(Node::new(addr, None, End::onward(cold.to, addr, cold.count)));
            let links = changed.nodes[id].end.links_mut();
            links.filter(|link| link.to == cold.to).for_each(|link| link.to = Destination::Node(jump));
            waiting.push(jump);
        }
        waited = if waiting.is_empty() { 0 } else { waited + node.size() };
        if falls.is_none() && (waited >= PATIENCE || following.is_none()) {
            new_order.append(&mut waiting);
        }
    }
    Some((changed?, new_order))
}
