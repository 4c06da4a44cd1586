//! The proofs of all that an output adds and changes, in parallel.

use hotfold_base::Addr;
use hotfold_records::{Edit, Purpose, Witness};
use rayon::prelude::*;

use crate::cut_points::find_cycle;
use crate::proof::{Context, Proved, Prover};
use crate::{Error, OutputSections, Rule, Unproved, edits, require, startup};

/// Proves every fragment and every edit, and returns how many instructions that took.
pub(crate) fn prove_all(
    context: &Context,
    witness: &Witness,
    layout: &OutputSections,
    edits: &[Edit],
) -> Result<usize, Error> {
    let fragments = witness.fragments.par_iter().map(|fragment| {
        let proved = match fragment.purpose {
            Purpose::Copy | Purpose::Veneers => Prover::new(context).fragment(fragment),
            Purpose::Startup => startup::check(context, fragment).map(|()| Proved::default()),
            Purpose::Subroutine => require(fragment.encoded_cut_points.is_empty(), fragment.span.start, Rule::Witness)
                .map(|()| Proved::default()),
        };
        proved.map_err(|error| vec![(fragment.function, error)])
    });
    let edits = edits.par_chunks(1 << 8).map(|edits| {
        let mut prover = Prover::new(context);
        let failures: Vec<_> =
            edits.iter().filter_map(|edit| edits::check(context, &mut prover, layout, edit).err()).collect();
        if failures.is_empty() { Ok(prover.proved()) } else { Err(failures) }
    });

    let (mut all, mut unproved) = (Proved::default(), Vec::new());
    for result in fragments.chain(edits).collect::<Vec<_>>() {
        match result {
            Ok(proved) => {
                all.instructions += proved.instructions;
                all.stutters.extend(proved.stutters);
            }
            Err(failures) => failures
                .into_iter()
                .try_for_each(|(original, error)| Unproved::new(original, error).map(|it| unproved.push(it)))?,
        }
    }
    if let Some(at) = find_cycle(all.stutters) {
        let original =
            context.cut_points.origin_of(at).map_or(Addr(0), |origin| origin.inlined_at.unwrap_or(origin.addr));
        unproved.push(Unproved { original, at, rule: Rule::NoProgress });
    }
    if unproved.is_empty() { Ok(all.instructions) } else { Err(Error::Unproved(unproved)) }
}
