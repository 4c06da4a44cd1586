//! Reads DWARF with the position of every field, which gimli alone does not give, and encodes its parts again.

mod entries;
mod expression;
mod field;
mod line_writer;
mod lines;
mod links;

pub(crate) use entries::{Attribute, Declaration, Tree, attributes, code_ranges};
pub(crate) use expression::{expression_links, is_portable};
pub(crate) use field::{Contribution, Field, Link, Target};
pub(crate) use line_writer::LineWriter;
pub(crate) use lines::{LineTable, Row, SourceFile};
pub(crate) use links::{Holder, attribute_links, location_section, views_origin};

pub(crate) type Bytes<'a> = gimli::EndianSlice<'a, gimli::LittleEndian>;
pub(crate) type Dwarf<'a> = gimli::Dwarf<Bytes<'a>>;
pub(crate) type Header<'a> = gimli::UnitHeader<Bytes<'a>>;
pub(crate) type Unit<'a> = gimli::UnitRef<'a, Bytes<'a>>;
pub(crate) type Value<'a> = gimli::AttributeValue<Bytes<'a>>;

/// The headers of the units in `.debug_info`.
pub(crate) fn headers<'a>(dwarf: &Dwarf<'a>) -> gimli::Result<Vec<Header<'a>>> {
    dwarf.units().collect()
}

/// Where `part` starts in `whole`, of which it must be a slice.
pub(crate) fn offset_in(whole: &[u8], part: &[u8]) -> usize {
    part.as_ptr().addr() - whole.as_ptr().addr()
}
