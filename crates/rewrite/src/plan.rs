use std::collections::{BTreeMap, BTreeSet};

use hotfold_base::{Addr, Span};
use hotfold_program::Program;
use hotfold_records::Stats;

use crate::emit::Piece;
use crate::instrument::Runtime;
use crate::redirect::PlannedEdit;

/// Everything that an output adds or changes, without addresses.
pub struct Plan {
    /// In their final order.
    pub(crate) pieces: Vec<Piece>,
    pub(crate) edits: Vec<PlannedEdit>,
    pub(crate) runtime: Option<Runtime>,
    /// The redirects that the profile passes through.
    pub(crate) hot_ramps: Vec<Span>,
    /// Encoded. Empty if it was not made for a profile.
    pub(crate) block_counts: Vec<u8>,
    /// Stored in the output. The caller may add to them.
    pub stats: Stats,
}

impl Plan {
    /// The start of each function that uses the copy of an identical one, and the start of that one. Sorted.
    pub fn sharers(&self) -> Vec<(Addr, Addr)> {
        let pairs = self.pieces.iter().flat_map(|piece| piece.sharers.iter().map(|&sharer| (sharer, piece.function)));
        BTreeSet::from_iter(pairs).into_iter().collect()
    }

    /// `mode` says what kind of output this is.
    pub(crate) fn new(program: &Program, mode: &str, pieces: Vec<Piece>, mut edits: Vec<PlannedEdit>) -> Self {
        edits.sort_by_key(|edit| edit.span);
        edits.dedup();
        let mut moved: Vec<_> = pieces.iter().flat_map(|piece| piece.sharers.iter().chain([&piece.function])).collect();
        moved.sort_unstable();
        moved.dedup();
        let mut pinned = BTreeMap::<_, (u64, u64)>::new();
        for (pin, function) in program.functions.iter().filter_map(|function| Some((function.pin?, function))) {
            let (count, bytes) = pinned.entry(pin.name()).or_default();
            (*count, *bytes) = (*count + 1, *bytes + function.span.len());
        }

        let mut stats = Stats::new();
        stats.add("mode", mode);
        stats.add(Stats::DEBUGGED[0], program.debugged.start.0);
        stats.add(Stats::DEBUGGED[1], program.debugged.end.0);
        stats.add("functions.found", program.functions.len());
        stats.add("functions.moved", moved.len());
        stats.add("functions.shared", pieces.iter().flat_map(|piece| &piece.sharers).collect::<BTreeSet<_>>().len());
        for (reason, (count, bytes)) in pinned {
            stats.add(format!("functions.pinned.{reason}"), count);
            stats.add(format!("bytes.pinned.{reason}"), bytes);
        }
        stats.add("bytes.code", program.code_size());
        stats.add("bytes.new", pieces.iter().map(|piece| piece.code.bytes.len()).sum::<usize>());
        Self { pieces, edits, runtime: None, hot_ramps: Vec::new(), block_counts: Vec::new(), stats }
    }
}
