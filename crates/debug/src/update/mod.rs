//! Makes DWARF describe the copies, by adding to the units that have moved code.
//!
//! What a unit says of the old code stays true, since that code stays. Each fragment gets a sequence in the line table
//! and a copy of its function's entries, with their ranges and locations translated.

mod address_tables;
mod callees;
mod copies;
mod encode;
mod files;
mod functions;
mod inlined;
mod line_table;
mod lists;
mod names;
mod old_rows;
mod old_scopes;
mod source;
mod unit;

use hotfold_base::Span;
use rayon::prelude::*;

use self::callees::Callees;
use self::source::Source;
use crate::dwarf::{self, Contribution, Field};
use crate::error::Result;
use crate::moves::Moves;
use crate::sections::{Changed, Kind, Sections};
use crate::splice::{Splice, Splices};
use crate::split::SplitUnit;

/// What all units share.
#[derive(Clone, Copy)]
struct Context<'a> {
    sections: &'a Sections<'a>,
    moves: &'a Moves<'a>,
    callees: &'a Callees<'a>,
    location_tables: &'a [(Field, usize)],
}

/// Tells units apart: the offset of one in the program, and whether the split unit that this stands for is meant.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Home {
    offset: usize,
    is_split: bool,
}

/// The new code of a unit.
struct Grown {
    unit: usize,
    code: Vec<Span>,
    /// The new contents of its split unit.
    split: Changed,
    instances: Vec<names::Instance>,
}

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
    let callees = &Callees::find(sections, &sources, moves, &inlined)?;
    let location_tables = &location_tables(sections)?;
    let context = Context { sections, moves, callees, location_tables };
    sources.par_iter().map(|source| source.update(context)).collect()
}

/// The length field and the end of each table of location lists.
fn location_tables(sections: &Sections) -> Result<Vec<(Field, usize)>> {
    Ok(Contribution::all(&sections[Kind::LocLists])?.iter().map(|table| (table.length, table.end)).collect())
}
