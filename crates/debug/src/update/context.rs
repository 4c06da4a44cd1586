//! What the updates of all units read.

use std::path::Path;

use hotfold_base::Addr;
use rustc_hash::FxHashMap;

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
    /// The exported functions that have moved, by name.
    pub exports: &'a FxHashMap<&'a [u8], Addr>,
    pub location_tables: &'a [(Field, usize)],
    /// Whether there is an index that must list the new entries.
    pub is_indexed: bool,
    /// Where the new files of split units go.
    pub directory: &'a Path,
}

/// The length field and the end of each table of location lists.
pub(super) fn location_tables(sections: &Sections) -> Result<Vec<(Field, usize)>> {
    Ok(Contribution::all(&sections[Kind::LocLists])?.iter().map(|table| (table.length, table.end)).collect())
}

pub(super) fn moved_exports<'a>(moves: &Moves<'a>) -> FxHashMap<&'a [u8], Addr> {
    let functions = moves.original.dynamic_symbols().into_iter().filter(|symbol| symbol.is_function());
    functions.filter(|symbol| moves.has_moved(symbol.addr)).map(|symbol| (symbol.name, symbol.addr)).collect()
}
