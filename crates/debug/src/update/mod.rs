//! Makes DWARF describe the copies, by adding to the units that have moved code.
//!
//! What a unit says of the old code stays true, since that code stays. Each fragment gets a sequence in the line table
//! and a copy of its function's entries, with their ranges and locations translated.
//!
//! Invariants:
//!
//! - An update only collects splices, in the offsets of the input. Units are therefore independent, and run in parallel.
//! - Every splice can be undone, which is how an output is optimized again.
//! - A unit gets new entries only if it has moved or inlined code, or calls a function that has moved.
//!
//! Cost: the root entry of every unit is read, and the tree of each that has call sites. The line table is read only of
//! units with moved or inlined code.

mod address_tables;
mod call_sites;
mod callees;
mod context;
mod copies;
mod duplicates;
mod encode;
mod files;
mod foreign_types;
mod frames;
mod functions;
mod grown;
mod home;
mod inlined;
mod line_table;
mod lists;
mod locations;
mod names;
mod old_rows;
mod old_scopes;
mod pointer_targets;
mod source;
mod states;
mod unit;

use std::path::Path;

use rayon::prelude::*;
use rustc_hash::FxHashMap;

use self::callees::Callees;
use self::context::{Context, location_tables, moved_exports};
use self::grown::Grown;
use self::source::{Source, find_callees};
use crate::error::{Result, of_units};
use crate::moves::Moves;
use crate::sections::{Kind, Sections};
use crate::splice::{Splice, Splices};
use crate::split::{NewSplitUnit, SplitUnits};
use crate::{dwarf, lost_units};

/// The changes to `sections`, and the new `split` units by the offset of their skeleton. Their files go into `directory`.
pub(crate) fn splices(
    sections: &Sections,
    split: &SplitUnits,
    directory: &Path,
    moves: &Moves,
    warnings: &mut Vec<String>,
) -> Result<(Splices, FxHashMap<usize, NewSplitUnit>)> {
    let (mut splices, mut grown) = (Splices::default(), Vec::new());
    for (own, unit) in updates(sections, split, directory, moves)? {
        splices.extend(own);
        grown.push(unit);
    }
    for (unit, error) in split.missing.iter().filter(|missing| Grown::of(&grown, missing.0).is_some()) {
        warnings
            .push(format!("the copies of {} get lines, but no entries: {error}", lost_units::name(sections, *unit)));
    }
    if !sections[Kind::Names].is_empty() {
        splices[Kind::Names].push(names::rebuilt(sections, &grown).unwrap_or_else(|error| {
            warnings.insert(0, format!(".debug_names is left out: {error}"));
            Splice::replace(0..sections[Kind::Names].len(), Vec::new())
        }));
    }
    if !sections[Kind::Frame].is_empty() {
        let added = frames::extend(&sections[Kind::Frame], moves);
        splices[Kind::Frame]
            .extend(added.map_err(|error| warnings.insert(0, format!(".debug_frame lacks the copies: {error}"))));
    }
    address_tables::extend_aranges(sections, &grown, &mut splices)?;
    address_tables::extend_gdb_index(sections, &grown, &mut splices)?;
    Ok((splices, grown.into_iter().filter_map(|grown| Some((grown.unit, grown.split?.new))).collect()))
}

fn updates(sections: &Sections, split: &SplitUnits, directory: &Path, moves: &Moves) -> Result<Vec<(Splices, Grown)>> {
    let (dwarf, inlined) = (sections.dwarf(), moves.inlined());
    let (location_tables, exports) = (&location_tables(sections)?, &moved_exports(moves));
    let (callees, is_indexed) = (&Callees::new(Vec::new()), !sections[Kind::Names].is_empty());
    let context = Context { sections, moves, callees, exports, location_tables, is_indexed, directory };
    let headers = dwarf::headers(&dwarf)?.into_par_iter();
    let sources = headers.map(|header| (header.offset().0, Source::read(&dwarf, header, split, context, &inlined)));
    let sources: Vec<_> = of_units(sources.collect())?.into_iter().flatten().collect();
    let context = Context { callees: &find_callees(sections, &sources, moves, &inlined)?, ..context };
    of_units(sources.par_iter().map(|source| (source.offset(), source.update(context))).collect())
}
