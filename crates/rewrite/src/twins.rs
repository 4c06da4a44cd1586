//! Lets identical functions share one copy. That copy is made from one of them, their *model*.

use hotfold_base::{Addr, Span};
use hotfold_program::{FunctionId, Program};
use rustc_hash::FxHashMap;

use crate::emit::Piece;

#[derive(Default)]
pub(crate) struct Twins {
    /// Each function that has no copy of its own, with the start of its model. Sorted.
    sharers: Vec<(Span, Addr)>,
    by_model: FxHashMap<FunctionId, Vec<FunctionId>>,
}

impl Twins {
    /// The first of each set is its model.
    pub fn new(program: &Program, sets: Vec<Vec<FunctionId>>) -> Self {
        let (mut twins, span) = (Self::default(), |id: FunctionId| program.functions[id].span);
        for set in sets {
            twins.sharers.extend(set[1..].iter().map(|&sharer| (span(sharer), span(set[0]).start)));
            twins.by_model.insert(set[0], set[1..].to_vec());
        }
        twins.sharers.sort_unstable();
        twins
    }

    /// The address whose copy also serves for `addr`. That is mostly `addr` itself.
    pub fn in_model(&self, addr: Addr) -> Addr {
        let sharer = Span::find(&self.sharers, addr, |sharer| sharer.0).map(|index| self.sharers[index]);
        sharer.map_or(addr, |(span, model)| model + (addr - span.start))
    }

    pub fn sharers_of(&self, model: FunctionId) -> &[FunctionId] {
        self.by_model.get(&model).map_or(&[], Vec::as_slice)
    }

    pub fn is_sharer(&self, function: Addr) -> bool {
        self.in_model(function) != function
    }

    /// Leads control that is bound for the sharers of `model` into `piece`, which is a copy of that.
    pub fn share(&self, program: &Program, model: FunctionId, piece: &mut Piece) {
        piece.sharers = self.sharers_of(model).iter().map(|&sharer| program.functions[sharer].span.start).collect();
        let own = if piece.sharers.is_empty() { Vec::new() } else { piece.entries.clone() };
        for &sharer in &piece.sharers {
            piece.entries.extend(own.iter().map(|&(addr, offset)| (sharer + (addr - piece.function), offset)));
        }
    }
}
