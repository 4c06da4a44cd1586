//! Makes DWARF describe the copies, by adding to the units that have moved code.
//!
//! What a unit says of the old code stays true, since that code stays. Each fragment gets a sequence in the line table
//! and a copy of its function's entries, with their ranges and locations translated.
//!
//! Invariants:
//!
//! - An update only collects splices, in the offsets of the input. Units are therefore independent, and run in parallel.
//! - Every splice can be undone, which is how an output is optimized again.
//! - A unit without moved or inlined code gets no new entries.
//!
//! Cost: the root entry of every unit is read, but the tree and the line table only of units with moved or inlined code.

mod address_tables;
mod callees;
mod context;
mod copies;
mod encode;
mod files;
mod functions;
mod grown;
mod home;
mod inlined;
mod line_table;
mod lists;
mod names;
mod old_rows;
mod old_scopes;
mod source;
mod unit;

use rayon::prelude::*;

use self::context::{Context, location_tables};
use self::grown::Grown;
use self::source::{Source, find_callees};
use crate::dwarf;
use crate::error::Result;
use crate::moves::Moves;
use crate::sections::{Kind, Sections};
use crate::splice::{Splice, Splices};
use crate::split::SplitUnit;

/// The changes to `sections`. Those to the `split` units are made at once.
pub(crate) fn splices(
    sections: &Sections,
    split: &mut [SplitUnit],
    moves: &Moves,
    warn: &mut dyn FnMut(String),
) -> Result<Splices> {
    let (mut splices, mut grown) = (Splices::default(), Vec::new());
    for (own, mut unit) in updates(sections, split, moves)? {
        if let Ok(index) = split.binary_search_by_key(&unit.unit, |split| split.skeleton) {
            splices[Kind::Info].push(split[index].replace(std::mem::take(&mut unit.split)));
        }
        splices.extend(own);
        grown.push(unit);
    }
    if !sections[Kind::Names].is_empty() {
        let instances: Vec<_> = grown.iter_mut().flat_map(|unit| std::mem::take(&mut unit.instances)).collect();
        splices[Kind::Names].push(names::rebuilt(sections, &instances).unwrap_or_else(|error| {
            warn(format!(".debug_names is left out: {error}"));
            Splice::replace(0..sections[Kind::Names].len(), Vec::new())
        }));
    }
    address_tables::extend_aranges(sections, &grown, &mut splices)?;
    address_tables::extend_gdb_index(sections, &grown, &mut splices)?;
    Ok(splices)
}

fn updates(sections: &Sections, split: &[SplitUnit], moves: &Moves) -> Result<Vec<(Splices, Grown)>> {
    let (dwarf, inlined) = (sections.dwarf(), moves.inlined());
    let headers = dwarf::headers(&dwarf)?.into_par_iter();
    let sources = headers.map(|header| Source::read(&dwarf, header, split, moves, &inlined));
    let sources: Vec<_> = sources.filter_map(Result::transpose).collect::<Result<_>>()?;
    let callees = &find_callees(sections, &sources, moves, &inlined)?;
    let location_tables = &location_tables(sections)?;
    let context = Context { sections, moves, callees, location_tables };
    sources.par_iter().map(|source| source.update(context)).collect()
}
