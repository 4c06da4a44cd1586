//! Gives counts to the functions that hot code calls in the new build, and that the old profile lacks.

use std::collections::BTreeMap;

use hotfold_base::Addr;
use hotfold_program::Program;
use rayon::prelude::*;
use rustc_hash::FxHashSet;

use super::branch_statistics::BranchStatistics;
use super::counts;
use super::graph::Graph;
use super::shapes::shape_of;
use crate::{FunctionProfile, Kind};

/// Guesses compound, so they are followed only this many calls deep.
const MAX_DEPTH: usize = 4;

/// Appends the functions that have no counts of this kind, though `functions` call them.
pub(super) fn add(program: &Program, kind: Kind, statistics: &BranchStatistics, functions: &mut Vec<FunctionProfile>) {
    let counted = functions.iter().filter(|function| function.tallies.contains_key(&kind));
    let mut known: FxHashSet<_> = counted.map(|function| function.shape.addr).collect();
    let mut callers = 0..functions.len();
    for _ in 0..MAX_DEPTH {
        let mut received = BTreeMap::<Addr, u64>::new();
        let calls = functions[callers.clone()]
            .iter()
            .filter_map(|caller| caller.tallies.get(&kind))
            .flat_map(|tally| &tally.calls);
        for (&(_, callee), &count) in calls.filter(|((_, callee), _)| !known.contains(callee)) {
            let sum = received.entry(callee).or_default();
            *sum = sum.saturating_add(count);
        }
        known.extend(received.keys());
        functions.par_extend(received.into_par_iter().filter_map(|(addr, calls)| {
            let shape = shape_of(program, program.function_starting_at(addr)?);
            let mut tally = counts::guess(&Graph::new(&shape, Some), calls, statistics);
            tally.derive_direct_calls(&shape);
            Some(FunctionProfile::new(shape, kind, tally))
        }));
        callers = callers.end..functions.len();
    }
}
