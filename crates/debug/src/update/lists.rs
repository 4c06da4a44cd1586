//! The range lists and location lists that a unit gains.

use gimli::constants::*;
use hotfold_base::{Addr, Span, Writer};
use rustc_hash::FxHashMap;

use super::context::Context;
use super::encode::{NewEntry, append_expression};
use super::locations::Location;
use crate::dwarf::{Contribution, Field, Label, Link, Target, Tree, Unit, attributes, location_section, views_origin};
use crate::error::Result;
use crate::sections::Kind;
use crate::splice::{Blob, Splice, Splices};
use crate::split::SplitUnit;

/// Where a list ends in DWARF 4.
pub(super) const OLD_END: [u8; 16] = [0; 16];

pub(super) struct Lists<'a> {
    unit: Unit<'a>,
    is_split: bool,
    /// For a split unit of DWARF 4: how many addresses it has in the program, and the index of each that it gains.
    old_addresses: usize,
    addresses: FxHashMap<Addr, usize>,
    ranges: Vec<u8>,
    /// The offset of each range list in `ranges`, which then holds the old ones too, if they go by index. In a split
    /// unit they must, since readers disagree on what an offset in a package counts from.
    range_index: Option<Vec<usize>>,
    locations: Blob,
    /// The offset of each list in `locations`.
    location_starts: Vec<usize>,
    /// None if the unit has no location list, and so no place for more.
    old: Option<OldLocations>,
    /// The offset of the function that is being copied, until one has added a location list.
    first_user: usize,
}

/// Where new location lists can go. readelf wants those of a unit to lie together, the one that is used first to come
/// first, and a table with an index to end with a list that is in the index.
struct OldLocations {
    /// The offset of the first entry that has a list.
    first_user: usize,
    front: usize,
    back: usize,
    /// The length field of the table, in DWARF 5.
    length: Option<Field>,
}

impl<'a> Lists<'a> {
    pub fn new(context: Context<'a>, unit: Unit<'a>, tree: &Tree, split: Option<&SplitUnit>) -> Result<Self> {
        let is_split = split.is_some();
        let (mut ranges, mut range_index) = (Vec::new(), (is_split && unit.header.version() >= 5).then(Vec::new));
        if let Some(index) = range_index.as_mut().filter(|_| !context.sections[Kind::RngLists].is_empty()) {
            let mut table = Contribution::at(&context.sections[Kind::RngLists], 0)?;
            let (_version_and_sizes, count) = (table.reader.u32()?, table.reader.u32()? as usize);
            let offsets = (0..count).map(|_| Ok(table.offset()?.1.saturating_sub(count * 4)));
            *index = offsets.collect::<Result<_>>()?;
            ranges = table.reader.rest().to_vec();
        }
        let old = OldLocations::find(context, unit, tree)?;
        Ok(Self {
            unit,
            is_split,
            old_addresses: split.map_or(0, |split| split.addresses.len() / 8),
            addresses: FxHashMap::default(),
            ranges,
            range_index,
            locations: Blob::default(),
            location_starts: Vec::new(),
            old,
            first_user: 0,
        })
    }

    /// What precedes the range lists in DWARF 5.
    fn range_header(&self) -> Vec<u8> {
        const SIZE_AFTER_LENGTH: usize = 8;
        let (mut header, index) = (Vec::new(), self.range_index.as_deref().unwrap_or_default());
        let length = SIZE_AFTER_LENGTH + index.len() * 4 + self.ranges.len();
        match self.unit.header.format() {
            _ if self.unit.header.version() < 5 => return header,
            gimli::Format::Dwarf32 => header.u32(length as u32),
            gimli::Format::Dwarf64 => header.extend([0xff; 4].into_iter().chain((length as u64).to_le_bytes())),
        }
        header.extend([5, 0, 8, 0]);
        header.u32(index.len() as u32);
        index.iter().for_each(|offset| header.u32((index.len() * 4 + offset) as u32));
        header
    }

    /// Functions must be copied in the order of their entries.
    pub fn start_function(&mut self, entry: usize) {
        if self.locations.bytes.is_empty() {
            self.first_user = entry;
        }
    }

    fn label(&self) -> Label {
        Label::Unit(self.unit.header.offset().0)
    }

    fn range_section(&self) -> Kind {
        if self.unit.header.version() >= 5 { Kind::RngLists } else { Kind::Ranges }
    }

    /// Says that `entry` covers `spans`, which must not be empty.
    pub fn cover(&mut self, entry: &mut NewEntry, spans: &[Span]) {
        match spans {
            [only] => entry.bounds(only.start, only.end),
            _ => self.add_ranges(entry, spans),
        }
    }

    pub fn add_ranges(&mut self, entry: &mut NewEntry, spans: &[Span]) {
        if let Some(index) = &mut self.range_index {
            entry.range_index(index.len());
            index.push(self.ranges.len());
        } else {
            let offset = self.range_header().len() + self.ranges.len();
            entry.list(DW_AT_ranges, self.range_section(), Target::New(self.label(), offset));
        }
        let base = open(self.unit, spans.iter().copied(), DW_RLE_base_address.0, &mut self.ranges);
        spans.iter().for_each(|&span| bounds(self.unit, span, base, &mut self.ranges));
        close(self.unit, &mut self.ranges);
    }

    /// Returns whether it has added the attribute. Each expression must hold in this unit.
    ///
    /// A unit that has no list gets none: gdb would take gcc's unit for an optimized one, and stop before its prologues.
    pub fn add_location(&mut self, entry: &mut NewEntry, name: DwAt, location: &Location) -> Result<bool> {
        let list = match location {
            Location::Single(expression) => {
                return entry.expression(name, expression, &self.unit.header).map(|()| true);
            }
            Location::List(list) if list.is_empty() || self.old.is_none() => return Ok(false),
            Location::List(list) => list,
        };
        let (unit, start) = (self.unit, Target::New(self.label(), self.locations.bytes.len()));
        entry.list(name, location_section(&unit.header), start);
        self.location_starts.push(self.locations.bytes.len());
        // gdb 13 ignores a base address in a split unit.
        let spans = list.iter().map(|entry| entry.0);
        let base = (!self.is_split).then(|| open(unit, spans, DW_LLE_base_address.0, &mut self.locations.bytes));
        for (span, expression) in list {
            let bytes = &mut self.locations.bytes;
            if let Some(base) = base {
                bounds(unit, *span, base, bytes);
            } else if unit.header.version() < 5 {
                let next = self.old_addresses + self.addresses.len();
                // GNU's entry has the number of the standard's, and a length of fixed size.
                bytes.push(DW_LLE_startx_length.0);
                bytes.uleb(*self.addresses.entry(span.start).or_insert(next) as u64);
                bytes.u32(span.len() as u32);
            } else {
                bytes.push(DW_LLE_start_length.0);
                bytes.u64(span.start.0);
                bytes.uleb(span.len());
            }
            if unit.header.version() >= 5 {
                bytes.uleb(expression.len() as u64)
            } else {
                bytes.u16(expression.len() as u16)
            }
            append_expression(expression, &unit.header, &mut self.locations)?;
        }
        if self.is_split {
            self.locations.bytes.push(DW_LLE_end_of_list.0)
        } else {
            close(unit, &mut self.locations.bytes)
        }
        Ok(true)
    }

    /// What a split unit of DWARF 4 adds to its part of `.debug_addr`.
    pub fn new_addresses(&self) -> Vec<u8> {
        let mut addresses: Vec<_> = self.addresses.iter().collect();
        addresses.sort_unstable_by_key(|address| address.1);
        addresses.into_iter().flat_map(|address| address.0.0.to_le_bytes()).collect()
    }

    /// The references in the new location lists.
    pub fn links(&mut self) -> &mut [Link] {
        &mut self.locations.links
    }

    pub fn finish(self, context: Context, splices: &mut Splices) -> Result<()> {
        let (label, section) = (self.label(), self.range_section());
        if !self.ranges.is_empty() {
            let end = context.sections[section].len();
            let old = if self.range_index.is_some() { 0..end } else { end..end };
            splices[section].push(Splice::replace(old, [self.range_header(), self.ranges].concat()).labelled(label));
        }
        if let Some(old) = self.old.filter(|_| !self.locations.bytes.is_empty()) {
            let (at, length) = (if self.first_user <= old.first_user { old.front } else { old.back }, old.length);
            if let Some(length) = length {
                extend_index(context, length, label, &self.location_starts, splices)?;
            }
            let splice = Splice { length, ..Splice::insert(at, self.locations).labelled(label) };
            splices[location_section(&self.unit.header)].push(splice);
        }
        Ok(())
    }
}

/// Adds the new lists to the index of their table, if that has one: readelf expects as many lists as the index counts.
fn extend_index(context: Context, length: Field, label: Label, starts: &[usize], splices: &mut Splices) -> Result<()> {
    let mut header = context.sections.reader(Kind::LocLists, length.range().end + 4)?;
    let (field, count) = Field::take(&mut header, 4)?;
    if count > 0 {
        let (base, mut offsets) = (header.position(), Blob::default());
        starts
            .iter()
            .for_each(|&start| offsets.link(length.size, Kind::LocLists, Target::New(label, start), Some(base)));
        let new_count = ((count + starts.len()) as u32).to_le_bytes().to_vec();
        let added = Splice::insert(base + count * usize::from(length.size), offsets).within(length);
        splices[Kind::LocLists].extend([Splice::replace(field.range(), new_count), added]);
    }
    Ok(())
}

/// Starts a list, and returns the address that its bounds count from.
fn open(unit: Unit, spans: impl Iterator<Item = Span>, base_opcode: u8, out: &mut Vec<u8>) -> Addr {
    if unit.header.version() < 5 {
        return Addr(unit.low_pc);
    }
    let base = spans.map(|span| span.start).min().unwrap_or_default();
    out.push(base_opcode);
    out.u64(base.0);
    base
}

pub(super) fn bounds(unit: Unit, span: Span, base: Addr, out: &mut Vec<u8>) {
    if unit.header.version() < 5 {
        out.u64(span.start - base);
        out.u64(span.end - base);
    } else {
        // Location lists give this kind of entry the same number.
        out.push(DW_RLE_offset_pair.0);
        out.uleb(span.start - base);
        out.uleb(span.end - base);
    }
}

fn close(unit: Unit, out: &mut Vec<u8>) {
    out.extend(if unit.header.version() < 5 { &OLD_END[..] } else { &[0] });
}

impl OldLocations {
    fn find<'a>(context: Context<'a>, unit: Unit<'a>, tree: &Tree) -> Result<Option<Self>> {
        let may_be_list = |form| [DW_FORM_sec_offset, DW_FORM_loclistx, DW_FORM_data4, DW_FORM_data8].contains(&form);
        let is_place = |name| ![DW_AT_high_pc, DW_AT_ranges, DW_AT_const_value].contains(&name);
        let mut found = None::<Self>;
        for entry in &tree.0 {
            if !entry.shape.attributes().iter().any(|spec| may_be_list(spec.form()) && is_place(spec.name())) {
                continue;
            }
            let attributes = attributes(unit, entry.start)?;
            let views = attributes.iter().find(|attribute| attribute.name() == DW_AT_GNU_locviews);
            let views = views.and_then(|views| views.value().offset_value()?.checked_add(views_origin(&unit.header)));
            for attribute in &attributes {
                let Some(list) = unit.attr_locations_offset(attribute.value())?.map(|list| list.0) else { continue };
                let tables = context.location_tables;
                let table = tables.get(tables.partition_point(|table| table.1 <= list));
                let table = table.filter(|_| unit.header.version() >= 5);
                // BOLT writes the lists anew, and leaves the offsets of their views as they were.
                let first_list = table.map_or(Ok(0), |table| end_of_index(context, table.0))?;
                let front = views.filter(|&views| views >= first_list).map_or(list, |views| views.min(list));
                let all = found.get_or_insert(Self { first_user: entry.start, front, back: list, length: None });
                all.back = all.back.max(list);
                if unit.header.version() >= 5 {
                    let back = |end| if attribute.spec.form() == DW_FORM_loclistx { front } else { end };
                    return Ok(table.map(|&(length, end)| Self { back: back(end), length: Some(length), ..*all }));
                }
            }
        }
        let is_split = unit.dwarf.file_type == gimli::DwarfFileType::Dwo;
        let end = |list| if is_split { Ok(context.sections[Kind::Loc].len()) } else { end_of_old_list(context, list) };
        found.map(|all| Ok(Self { back: end(all.back)?, ..all })).transpose()
    }
}

/// Where the lists start in the table that has this `length` field.
fn end_of_index(context: Context, length: Field) -> Result<usize> {
    let mut header = context.sections.reader(Kind::LocLists, length.range().end + 4)?;
    Ok(header.u32()? as usize * usize::from(length.size) + header.position())
}

fn end_of_old_list(context: Context, list: usize) -> Result<usize> {
    let mut reader = context.sections.reader(Kind::Loc, list)?;
    loop {
        match (reader.u64()?, reader.u64()?) {
            (0, 0) => return Ok(reader.position()),
            (u64::MAX, _) => {}
            _ => _ = reader.u16().and_then(|size| reader.take(size.into()))?,
        }
    }
}

/// The place of an entry of a DWARF 4 range list, the address that it counts from, and its range.
type OldRange = (usize, Addr, Span);

/// The entries of the list at `offset`, the place of its end, and the base address that holds there.
pub(super) fn old_ranges(context: Context, unit: Unit, offset: usize) -> Result<(Vec<OldRange>, usize, Addr)> {
    let (mut reader, mut base, mut all) =
        (context.sections.reader(Kind::Ranges, offset)?, Addr(unit.low_pc), Vec::new());
    loop {
        match (reader.position(), reader.u64()?, reader.u64()?) {
            (at, 0, 0) => return Ok((all, at, base)),
            (_, u64::MAX, addr) => base = Addr(addr),
            (at, start, end) => all.push((at, base, Span::new(base + start, base + end))),
        }
    }
}
