//! Reads DWARF with the position of every field, which gimli alone does not give, and encodes its parts again.

mod entries;
mod expression;
mod field;
mod line_writer;
mod lines;
mod links;

pub(crate) use entries::{Attribute, Declaration, Tree, attributes, code_ranges, root_attributes};
pub(crate) use expression::{Edit, edited, expression_links, sole_operation};
pub(crate) use field::{Contribution, Field, Label, Link, Target};
pub(crate) use line_writer::LineWriter;
pub(crate) use lines::{LineTable, Row, SourceFile};
pub(crate) use links::{Holder, attribute_links, location_section, views_origin};

use gimli::Section;

use crate::error::{Error, Result, of_units};

pub(crate) type Bytes<'a> = gimli::EndianSlice<'a, gimli::LittleEndian>;
pub(crate) type Dwarf<'a> = gimli::Dwarf<Bytes<'a>>;
pub(crate) type Header<'a> = gimli::UnitHeader<Bytes<'a>>;
pub(crate) type Unit<'a> = gimli::UnitRef<'a, Bytes<'a>>;
pub(crate) type Value<'a> = gimli::AttributeValue<Bytes<'a>>;

/// The headers of the units in `.debug_info`.
pub(crate) fn headers<'a>(dwarf: &Dwarf<'a>) -> Result<Vec<Header<'a>>> {
    let header = |start| (start, dwarf.unit_header(gimli::DebugInfoOffset(start)).map_err(Error::from));
    of_units(Contribution::all(dwarf.debug_info.reader().slice())?.iter().map(|unit| header(unit.start)).collect())
}

/// Where `part` starts in `whole`, of which it must be a slice.
pub(crate) fn offset_in(whole: &[u8], part: &[u8]) -> usize {
    part.as_ptr().addr() - whole.as_ptr().addr()
}
