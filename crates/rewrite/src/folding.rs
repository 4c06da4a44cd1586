//! Identical code folding: functions that differ only in their address use the copy of one of them, the *leader*.
//!
//! Each keeps its old entry, with a jump to that copy, so pointers to them stay distinct.

use hotfold_base::{Addr, Span};
use hotfold_opt::Controls;
use hotfold_program::{FunctionId, Program};
use rustc_hash::FxHashMap;

use crate::fragment::Fragment;

pub(crate) const NAME: &str = "fold-functions";

#[derive(Default)]
pub(crate) struct Folding {
    /// Each function that has no copy of its own, with the start of its leader. Sorted.
    folded: Vec<(Span, Addr)>,
    by_leader: FxHashMap<FunctionId, Vec<FunctionId>>,
}

impl Folding {
    /// Folds the identical ones among `functions`, which are sorted. Of each set, the one with the least `rank` leads.
    pub fn new<R: Ord>(
        program: &Program,
        controls: &Controls,
        functions: impl Iterator<Item = FunctionId>,
        rank: impl Fn(FunctionId) -> R,
    ) -> Self {
        let (mut folding, span) = (Self::default(), |id: FunctionId| program.functions[id].span);
        let may_fold = |&id: &FunctionId| {
            let start = span(id).start;
            controls.is_enabled(NAME) && controls.allows(start) && !controls.plain.contains(&start)
        };
        for mut set in program.identical_functions(functions.filter(may_fold)) {
            set.sort_by_cached_key(|&id| rank(id));
            folding.folded.extend(set[1..].iter().map(|&folded| (span(folded), span(set[0]).start)));
            folding.by_leader.insert(set[0], set[1..].to_vec());
        }
        folding.folded.sort_unstable();
        folding
    }

    /// The address whose copy also serves for `addr`. That is mostly `addr` itself.
    pub fn in_leader(&self, addr: Addr) -> Addr {
        let folded = Span::find(&self.folded, addr, |folded| folded.0).map(|index| self.folded[index]);
        folded.map_or(addr, |(span, leader)| leader + (addr - span.start))
    }

    pub fn folded_into(&self, leader: FunctionId) -> &[FunctionId] {
        self.by_leader.get(&leader).map_or(&[], Vec::as_slice)
    }

    pub fn is_folded(&self, function: Addr) -> bool {
        self.in_leader(function) != function
    }

    /// Leads control that is bound for the functions folded into `leader` to `fragment`, which is a copy of that.
    pub fn add_entries(&self, program: &Program, leader: FunctionId, fragment: &mut Fragment) {
        fragment.folded = self.folded_into(leader).iter().map(|&folded| program.functions[folded].span.start).collect();
        let own = if fragment.folded.is_empty() { Vec::new() } else { fragment.entries.clone() };
        for &folded in &fragment.folded {
            fragment.entries.extend(own.iter().map(|&(addr, offset)| (folded + (addr - fragment.function), offset)));
        }
    }
}
