use std::collections::{BTreeMap, BTreeSet};

use hotfold_base::Addr;
use hotfold_opt::Controls;
use hotfold_program::Program;
use hotfold_records::Stats;

use crate::fragment::Fragment;
use crate::redirect::PlannedEdit;
use crate::runtime::Runtime;

/// Everything that an output adds or changes, without addresses.
pub struct Plan {
    pub(crate) kind: Kind,
    /// In their final order.
    pub(crate) fragments: Vec<Fragment>,
    /// Sorted.
    pub(crate) edits: Vec<PlannedEdit>,
    /// Stored in the output. The caller may add to them.
    pub stats: Stats,
}

/// What only one kind of output has.
pub(crate) enum Kind {
    /// With the encoded counts that it was made for.
    Optimized {
        block_counts: Vec<u8>,
    },
    Instrumented(Box<Runtime>),
    Scrambled,
}

impl Plan {
    /// `own_stats` follow those that every output has.
    pub(crate) fn new(
        program: &Program,
        controls: &Controls,
        kind: Kind,
        fragments: Vec<Fragment>,
        mut edits: Vec<PlannedEdit>,
        own_stats: Stats,
    ) -> Self {
        edits.sort_by_key(|edit| edit.span);
        edits.dedup();
        let folded: BTreeSet<_> = fragments.iter().flat_map(|fragment| &fragment.folded).collect();
        let mut leaders: Vec<_> = fragments.iter().map(|fragment| fragment.function).collect();
        leaders.sort_unstable();
        leaders.dedup();
        let mut pinned = BTreeMap::<_, (u64, u64)>::new();
        for (pin, function) in program.functions.iter().filter_map(|function| Some((function.pin?, function))) {
            let (count, bytes) = pinned.entry(pin.name()).or_default();
            (*count, *bytes) = (*count + 1, *bytes + function.span.len());
        }

        let mut stats = Stats::new();
        let mode = match kind {
            Kind::Optimized { .. } => "optimized",
            Kind::Instrumented(_) => "instrumented",
            Kind::Scrambled => "scrambled",
        };
        stats.add("mode", mode);
        stats.add("functions.found", program.functions.len());
        stats.add("functions.moved", leaders.len() + folded.len());
        stats.add("functions.shared", folded.len());
        stats.add("functions.unproved", controls.plain.len());
        for (reason, (count, bytes)) in pinned {
            stats.add(format!("functions.pinned.{reason}"), count);
            stats.add(format!("bytes.pinned.{reason}"), bytes);
        }
        stats.add("bytes.code", program.code_size());
        stats.add("bytes.new", fragments.iter().map(|fragment| fragment.code.bytes.len()).sum::<usize>());
        stats.0.extend(own_stats.0);
        Self { kind, fragments, edits, stats }
    }

    /// The start of each function that is folded into an identical one, and the start of that one. Sorted.
    pub fn folded(&self) -> Vec<(Addr, Addr)> {
        let pairs = self
            .fragments
            .iter()
            .flat_map(|fragment| fragment.folded.iter().map(|&folded| (folded, fragment.function)));
        BTreeSet::from_iter(pairs).into_iter().collect()
    }

    /// Encoded. Empty if it was not made for a profile.
    pub fn block_counts(&self) -> &[u8] {
        if let Kind::Optimized { block_counts } = &self.kind { block_counts } else { &[] }
    }
}
