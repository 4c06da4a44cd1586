//! How BOLT divides a function into blocks, where that differs from hotfold's division.

use hotfold_base::Addr;
use hotfold_isa::Flow;
use hotfold_program::Body;
use hotfold_records::{EdgeKind, Shape};

/// The starts of BOLT's blocks, in address order, which is also the order of their ids.
pub(super) fn block_starts(body: &Body, shape: &Shape) -> Vec<Addr> {
    let jumped_to = shape.edges.iter().filter(|edge| edge.kind != EdgeKind::FallThrough).map(|edge| edge.to as usize);
    let entries = (0..shape.blocks.len()).filter(|&block| shape.blocks[block].is_entry);
    let mut starts: Vec<_> = jumped_to.chain(entries).map(|block| body.blocks[block].span.start).collect();
    for (insn, next) in body.insns.iter().zip(body.insns.iter().skip(1)) {
        // A call ends no block, even if it never returns. A branch and the jump after it end one together.
        let is_pair = insn.flow == Flow::Branch
            && next.flow == Flow::Jump
            && body.span.contains(insn.target)
            && body.span.contains(next.target);
        if !is_pair && (insn.flow == Flow::Branch || !insn.continues()) {
            starts.push(next.addr);
        }
    }
    starts.sort_unstable();
    starts.dedup();
    starts
}
