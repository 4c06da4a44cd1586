//! A fragment, as the unit of its function sees it.

use std::collections::BTreeMap;

use hotfold_base::{Addr, Span};

use super::callees::{Callee, Callees};
use crate::moves::{Piece, Translation};

pub(super) struct Copy<'a> {
    pub span: Span,
    /// The start of the old function.
    pub function: Addr,
    /// In the order of the new code.
    pub pieces: Vec<Piece>,
    pub translation: Translation,
    /// By the address of the call. A callee without debug information has none, and its code passes for the call.
    pub inlined: BTreeMap<Addr, Inlined<'a>>,
}

pub(super) struct Inlined<'a> {
    pub callee: &'a Callee<'a>,
    /// Of the callee's addresses.
    pub translation: Translation,
    /// Where control enters it.
    pub entry: Addr,
}

impl<'a> Copy<'a> {
    pub fn new(span: Span, function: Addr, pieces: Vec<Piece>, callees: &'a Callees<'a>) -> Self {
        let mut calls = BTreeMap::<_, Vec<Piece>>::new();
        for (piece, call) in pieces.iter().filter_map(|piece| Some((piece, piece.inlined_at?))) {
            calls.entry(call.start).or_default().push(*piece);
        }
        let inlined = calls.into_iter().filter_map(|(call, pieces)| {
            let callee = callees.at(pieces.iter().find(|piece| piece.is_copy)?.old.start)?;
            let translation = Translation::new(pieces.into_iter().filter(|piece| callee.contains(piece.old.start)));
            let entry = translation.entry(callee.code[0].start).or(translation.entry(translation.extent().start))?;
            Some((call, Inlined { callee, translation, entry }))
        });
        let translation = Translation::new(pieces.iter().map(|piece| piece.in_caller()));
        Self { span, function, inlined: inlined.collect(), translation, pieces }
    }

    /// Where a call of the function that starts at `old` enters this fragment.
    pub fn entry(&self, old: Addr) -> Option<Addr> {
        let opens = self.pieces.first().is_some_and(|first| first.old.start == old && first.inlined_at.is_none())
            || self.function == old && self.pieces.first().is_some_and(|first| starts_call(first, old));
        if opens { Some(self.span.start) } else { self.translation.copies(old).next().map(|span| span.start) }
    }
}

fn starts_call(piece: &Piece, at: Addr) -> bool {
    piece.inlined_at.is_some_and(|call| call.start == at)
}
