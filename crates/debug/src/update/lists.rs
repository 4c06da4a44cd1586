//! The range lists and location lists that a unit gains.

use gimli::constants::*;
use hotfold_base::{Addr, Span, Writer};

use super::context::Context;
use super::encode::NewEntry;
use crate::dwarf::{
    Bytes, Contribution, Field, Target, Tree, Unit, attributes, expression_links, location_section, views_origin,
};
use crate::error::Result;
use crate::sections::Kind;
use crate::splice::{Blob, Label, Splice, Splices};

/// Where a list ends in DWARF 4.
pub(super) const OLD_END: [u8; 16] = [0; 16];

pub(super) struct Lists<'a> {
    unit: Unit<'a>,
    is_split: bool,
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
    pub fn new(context: Context<'a>, unit: Unit<'a>, tree: &Tree, is_split: bool) -> Result<Self> {
        let (mut ranges, mut range_index) = (Vec::new(), is_split.then(Vec::new));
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
    pub fn add_locations(&mut self, entry: &mut NewEntry, name: DwAt, list: &[(Span, Bytes)]) -> Result<bool> {
        if list.is_empty() || self.old.is_none() {
            return Ok(false);
        }
        let (unit, start) = (self.unit, Target::New(self.label(), self.locations.bytes.len()));
        entry.list(name, location_section(&unit.header), start);
        self.location_starts.push(self.locations.bytes.len());
        let Blob { bytes, links } = &mut self.locations;
        // gdb 13 ignores a base address in a split unit.
        let base = (!self.is_split).then(|| open(unit, list.iter().map(|it| it.0), DW_LLE_base_address.0, bytes));
        for &(span, expression) in list {
            if let Some(base) = base {
                bounds(unit, span, base, bytes);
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
            expression_links(expression, &unit.header, &mut |link| {
                links.push(link.placed(bytes.len() + link.field.at));
                Ok(())
            })?;
            bytes.extend_from_slice(&expression);
        }
        close(unit, bytes);
        Ok(true)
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
                let front = views.map_or(list, |views| views.min(list));
                let all = found.get_or_insert(Self { first_user: entry.start, front, back: list, length: None });
                all.back = all.back.max(list);
                if unit.header.version() >= 5 {
                    let tables = context.location_tables;
                    let table = tables.get(tables.partition_point(|table| table.1 <= list));
                    let back = |end| if attribute.spec.form() == DW_FORM_loclistx { front } else { end };
                    return Ok(table.map(|&(length, end)| Self { back: back(end), length: Some(length), ..*all }));
                }
            }
        }
        found.map(|all| Ok(Self { back: end_of_old_list(context, all.back)?, ..all })).transpose()
    }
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
