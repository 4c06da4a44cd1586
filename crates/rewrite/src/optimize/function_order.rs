//! The order of the pieces.

use hotfold_layout::{Call, Node, order_functions};
use hotfold_program::Program;
use hotfold_records::Tallied;

use crate::emit::Piece;

/// `pieces` are sorted by their function's address.
pub(super) fn order(program: &Program, pieces: Vec<(Piece, &Tallied)>) -> Vec<Piece> {
    let piece_of = |addr| {
        let start = program.functions[program.function_at(addr)?].span.start;
        pieces.binary_search_by_key(&start, |(piece, _)| piece.function).ok()
    };
    let (mut nodes, mut calls) = (Vec::new(), Vec::new());
    for ((piece, Tallied { shape, tally }), caller) in pieces.iter().zip(0..) {
        let size = piece.code.offset();
        nodes.push(Node { size, count: tally.blocks.iter().copied().max().unwrap_or(0) });
        calls.extend(tally.calls.iter().filter_map(|(&(site, callee), &count)| {
            let block = shape.addr + shape.blocks[shape.block_at(site)?].offset.into();
            let offset = piece.entries.iter().find(|entry| entry.0 == block).map_or(size / 2, |entry| entry.1);
            Some(Call { caller, callee: piece_of(callee)? as u32, count, offset })
        }));
    }
    let order = order_functions(&nodes, &calls);
    let mut pieces: Vec<_> = pieces.into_iter().map(|(piece, _)| piece).collect();
    order.into_iter().map(|index| std::mem::take(&mut pieces[index as usize])).collect()
}
