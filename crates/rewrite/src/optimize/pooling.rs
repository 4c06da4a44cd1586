//! One set of counts for the functions that share a copy.

use std::borrow::Cow;
use std::cmp::Reverse;

use hotfold_program::{FunctionId, Program};
use hotfold_records::Tallied;

use crate::twins::Twins;

/// A function that gets a copy, with the counts of all that use it.
pub(super) type Model<'p> = (FunctionId, Cow<'p, Tallied>);

/// The twins among the functions that `ran`, and the models. Both lists are sorted.
pub(super) fn pool<'p>(program: &Program, ran: &[(FunctionId, &'p Tallied)]) -> (Twins, Vec<Model<'p>>) {
    let counts_of = |id: FunctionId| ran[ran.partition_point(|function| function.0 < id)].1;
    let mut sets = program.twins(ran.iter().map(|function| function.0));
    // The copy gets its model's name, so that should be the one which runs most.
    for set in &mut sets {
        set.sort_by_cached_key(|&id| Reverse(counts_of(id).tally.weight(&counts_of(id).shape)));
    }
    let twins = Twins::new(program, sets);
    let models = ran.iter().filter(|(_, own)| !twins.is_sharer(own.shape.addr)).map(|&(id, own)| {
        let mut pooled = Cow::Borrowed(own);
        twins.sharers_of(id).iter().for_each(|&sharer| pooled.to_mut().tally.add(&counts_of(sharer).tally));
        (id, pooled)
    });
    let models = models.collect();
    (twins, models)
}
