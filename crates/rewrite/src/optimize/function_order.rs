//! The order of the pieces.

use hotfold_base::Addr;
use hotfold_isa::Flow;
use hotfold_layout::{Call, Node, order_functions};
use hotfold_records::Tallied;
use rustc_hash::FxHashMap;

use crate::draft::{Draft, NodeId};
use crate::emit::Piece;

/// A piece, with what decides its place.
pub(super) struct Weighed {
    piece: Piece,
    /// How often its first node runs.
    entries: u64,
    /// The old address that each call or jump out of it is bound for, its count, and about where it is.
    calls: Vec<(Addr, u64, u32)>,
}

impl Weighed {
    pub fn new(piece: Piece, draft: &Draft, order: &[NodeId], Tallied { shape, tally }: &Tallied) -> Self {
        let (mut calls, mut offset) = (Vec::new(), 0);
        for node in order.iter().map(|&id| &draft.nodes[id]) {
            offset += node.size();
            calls.extend(node.direct_exits().map(|(to, count)| (to, count, offset)));
            for insn in node.copied().filter(|insn| matches!(insn.flow, Flow::IndirectCall | Flow::IndirectJump)) {
                let seen = tally.callees((insn.addr - shape.addr) as u32);
                calls.extend(seen.map(|(to, count)| (to, count.min(node.count), offset)));
            }
        }
        calls.retain(|call| call.1 > 0);
        Self { piece, entries: draft.nodes[order[0]].count, calls }
    }
}

pub(super) fn order(mut pieces: Vec<Weighed>) -> Vec<Piece> {
    let mut piece_of: FxHashMap<_, _> =
        pieces.iter().flat_map(|piece| &piece.calls).map(|call| (call.0, None)).collect();
    for (weighed, index) in pieces.iter().zip(0..) {
        for (addr, _) in &weighed.piece.entries {
            piece_of.get_mut(addr).into_iter().for_each(|piece| *piece = Some(index));
        }
    }
    let nodes: Vec<_> =
        pieces.iter().map(|weighed| Node { size: weighed.piece.code.offset(), count: weighed.entries }).collect();
    let mut calls = Vec::new();
    for (weighed, caller) in pieces.iter().zip(0..) {
        let known = weighed
            .calls
            .iter()
            .filter_map(|&(to, count, offset)| Some(Call { caller, callee: piece_of[&to]?, count, offset }));
        calls.extend(known);
    }
    order_functions(&nodes, &calls).into_iter().map(|index| std::mem::take(&mut pieces[index as usize].piece)).collect()
}
