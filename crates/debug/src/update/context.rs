//! What the updates of all units read.

use super::callees::Callees;
use crate::dwarf::{Contribution, Field};
use crate::error::Result;
use crate::moves::Moves;
use crate::sections::{Kind, Sections};

#[derive(Clone, Copy)]
pub(super) struct Context<'a> {
    pub sections: &'a Sections<'a>,
    pub moves: &'a Moves<'a>,
    pub callees: &'a Callees<'a>,
    pub location_tables: &'a [(Field, usize)],
}

/// The length field and the end of each table of location lists.
pub(super) fn location_tables(sections: &Sections) -> Result<Vec<(Field, usize)>> {
    Ok(Contribution::all(&sections[Kind::LocLists])?.iter().map(|table| (table.length, table.end)).collect())
}
