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
mod old_scopes;
mod unit;

use hotfold_base::Span;
use rayon::prelude::*;

use self::callees::Callees;
use self::unit::Source;
use crate::dwarf::{self, Contribution};
use crate::error::Result;
use crate::moves::Moves;
use crate::sections::{Kind, Sections};
use crate::splice::Splices;

/// What all units share.
#[derive(Clone, Copy)]
struct Context<'a> {
    sections: &'a Sections<'a>,
    moves: &'a Moves<'a>,
    callees: &'a Callees<'a>,
    location_tables: &'a [Contribution<'a>],
}

/// The new code of a unit.
struct Grown {
    unit: usize,
    code: Vec<Span>,
}

pub(crate) fn splices(sections: &Sections, moves: &Moves) -> Result<Splices> {
    let (dwarf, inlined) = (sections.dwarf(), moves.inlined());
    let sources = dwarf::headers(&dwarf)?.into_par_iter().map(|header| Source::read(&dwarf, header, moves, &inlined));
    let sources: Vec<_> = sources.filter_map(Result::transpose).collect::<Result<_>>()?;
    let callees = &Callees::find(sections, &sources, moves, &inlined)?;
    let location_tables = &Contribution::all(&sections[Kind::LocLists])?;
    let context = Context { sections, moves, callees, location_tables };
    let updates: Vec<_> = sources.par_iter().map(|source| source.update(context)).collect::<Result<_>>()?;

    let (mut splices, mut grown) = (Splices::default(), Vec::new());
    for (own, code) in updates {
        splices.extend(own);
        grown.push(code);
    }
    address_tables::extend_aranges(sections, &grown, &mut splices)?;
    address_tables::extend_gdb_index(sections, &grown, &mut splices)?;
    Ok(splices)
}
