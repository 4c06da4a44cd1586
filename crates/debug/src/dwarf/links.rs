//! Finds every offset that points into a section whose contents can shift.
//!
//! Those are `.debug_info`, `.debug_line`, `.debug_loc`, `.debug_loclists`, `.debug_ranges` and `.debug_addr`. The others only ever
//! grow at their end, or nothing points into them.

use gimli::UnitType;
use gimli::constants::*;
use hotfold_base::Reader;

use super::{Attribute, Contribution, Dwarf, Field, Header, Link, Unit, Value, expression_links, headers, offset_in};
use crate::error::Result;
use crate::sections::{Kind, Sections};

/// Hears of a link, and of the section that holds it.
type Report<'r> = &'r mut dyn FnMut(Kind, Link) -> Result<()>;

/// Something that holds offsets, and can be searched on its own.
pub(crate) enum Holder<'a> {
    Unit(Kind, Header<'a>),
    AddressRanges,
    LocationIndexes,
    PublicNames(Kind),
    GdbIndex,
}

impl<'a> Holder<'a> {
    pub fn all(dwarf: &Dwarf<'a>) -> Result<Vec<Self>> {
        let mut all = vec![Self::AddressRanges, Self::LocationIndexes, Self::GdbIndex];
        all.extend([Kind::PubNames, Kind::PubTypes, Kind::GnuPubNames, Kind::GnuPubTypes].map(Self::PublicNames));
        all.extend(headers(dwarf)?.into_iter().map(|header| Self::Unit(Kind::Info, header)));
        all.extend(dwarf.type_units().map_while(|header| header.ok()).map(|header| Self::Unit(Kind::Types, header)));
        Ok(all)
    }

    /// The offset of a unit of `.debug_info`.
    pub fn unit(&self) -> Option<usize> {
        if let Self::Unit(Kind::Info, header) = self { Some(header.offset().0) } else { None }
    }

    pub fn links(&self, sections: &'a Sections, dwarf: &Dwarf<'a>, report: Report) -> Result<()> {
        match *self {
            // Only its root has an offset that can change, and its damage is no reason to give up any other unit.
            Self::Unit(Kind::Types, header) => {
                _ = dwarf.unit(header).map(|unit| unit_links(sections, Kind::Types, unit.unit_ref(dwarf), report));
                Ok(())
            }
            Self::Unit(kind, header) => unit_links(sections, kind, dwarf.unit(header)?.unit_ref(dwarf), report),
            Self::AddressRanges => Contribution::all(&sections[Kind::Aranges])?.into_iter().try_for_each(|mut set| {
                set.reader.u16()?;
                report(Kind::Aranges, Link::absolute(set.offset()?, Kind::Info))
            }),
            Self::LocationIndexes => location_index_links(sections, report),
            Self::PublicNames(kind) => public_name_links(sections, dwarf, kind, report),
            Self::GdbIndex if sections[Kind::GdbIndex].is_empty() => Ok(()),
            Self::GdbIndex => gdb_index_links(sections, report),
        }
    }
}

fn unit_links(sections: &Sections, kind: Kind, unit: Unit, report: Report) -> Result<()> {
    let (base, mut raw) = (unit.header.offset().0, unit.entries_raw(None)?);
    while !raw.is_empty() {
        let Some(shape) = raw.read_abbreviation()? else { continue };
        for &spec in shape.attributes() {
            let (start, parsed) = (base + raw.next_offset().0, raw.read_attribute_inline(spec)?);
            if !may_link(spec.form(), unit.header.version()) {
                continue;
            }
            let attribute = Attribute { spec, parsed, range: start..base + raw.next_offset().0 };
            attribute_links(&attribute, &unit.header, &mut |link| {
                // Nothing is added to a type unit, so what counts from its start stays as it is.
                let is_type_unit = kind == Kind::Types
                    || matches!(unit.header.type_(), UnitType::Type { .. } | UnitType::SplitType { .. });
                if is_type_unit && link.origin.is_some() { Ok(()) } else { report(kind, link) }
            })?;
            indirect_links(sections, unit, &attribute, report)?;
        }
    }
    Ok(())
}

fn may_link(form: DwForm, version: u16) -> bool {
    match form {
        DW_FORM_data4 | DW_FORM_data8 => version < 4,
        DW_FORM_data1 | DW_FORM_data2 | DW_FORM_implicit_const | DW_FORM_flag_present | DW_FORM_addr => false,
        DW_FORM_strp | DW_FORM_string | DW_FORM_strx1 | DW_FORM_strx2 | DW_FORM_udata | DW_FORM_sdata => false,
        _ => true,
    }
}

/// Reports the offsets in the attribute's own bytes.
pub(crate) fn attribute_links(
    attribute: &Attribute,
    unit: &Header,
    report: &mut dyn FnMut(Link) -> Result<()>,
) -> Result<()> {
    let is_leb = attribute.spec.form() == DW_FORM_ref_udata;
    let field = Field { at: attribute.range.start, size: attribute.range.len() as u8, is_leb };
    let absolute = |offset, section| Link::absolute((field, offset), section);
    report(match (attribute.name(), attribute.value()) {
        (_, Value::UnitRef(offset)) => Link::relative((field, offset.0), Kind::Info, unit.offset().0),
        (_, Value::DebugInfoRef(offset)) => absolute(offset.0, Kind::Info),
        (_, Value::DebugLineRef(offset)) => absolute(offset.0, Kind::Line),
        (_, Value::LocationListsRef(offset)) => absolute(offset.0, location_section(unit)),
        (_, Value::DebugAddrBase(offset)) => absolute(offset.0, Kind::Addr),
        (_, Value::DebugLocListsBase(offset)) => absolute(offset.0, Kind::LocLists),
        (DW_AT_GNU_locviews, Value::SecOffset(offset)) => match views_origin(unit) {
            0 => absolute(offset, location_section(unit)),
            origin => Link::relative((field, offset), Kind::LocLists, origin),
        },
        (_, Value::RangeListsRef(offset)) if unit.version() < 5 => absolute(offset.0, Kind::Ranges),
        (_, Value::RangeListsRef(offset)) => absolute(offset.0, Kind::RngLists),
        (_, Value::DebugRngListsBase(offset)) if unit.version() < 5 => absolute(offset.0, Kind::Ranges),
        (_, Value::Exprloc(expression)) => {
            let start = attribute.range.end - expression.0.len();
            return expression_links(expression.0, unit, &mut |link| report(link.placed(start + link.field.at)));
        }
        _ => return Ok(()),
    })
}

/// What the offset of a list of views counts from. In a split unit, gcc leaves out the header of the table.
pub(crate) fn views_origin(unit: &Header) -> usize {
    if matches!(unit.type_(), UnitType::SplitCompilation(_)) { 12 } else { 0 }
}

pub(crate) fn location_section(unit: &Header) -> Kind {
    if unit.version() < 5 { Kind::Loc } else { Kind::LocLists }
}

/// Reports the offsets in the location list or the macro table that the attribute refers to.
fn indirect_links<'a>(sections: &Sections, unit: Unit<'a>, attribute: &Attribute<'a>, report: Report) -> Result<()> {
    if let Some(offset) = unit.attr_locations_offset(attribute.value())? {
        let (kind, mut list) = (location_section(&unit.header), unit.raw_locations(offset)?);
        while let Some(entry) = list.next()? {
            use gimli::RawLocListEntry::*;
            let data = match entry {
                BaseAddress { .. } | BaseAddressx { .. } => continue,
                AddressOrOffsetPair { data, .. } | OffsetPair { data, .. } | DefaultLocation { data } => data,
                StartxEndx { data, .. } | StartxLength { data, .. } => data,
                StartEnd { data, .. } | StartLength { data, .. } => data,
            };
            let start = offset_in(&sections[kind], &data.0);
            expression_links(data.0, &unit.header, &mut |link| report(kind, link.placed(start + link.field.at)))?;
        }
    } else if let (DW_AT_macros | DW_AT_GNU_macros, Some(offset)) = (attribute.name(), attribute.value().offset_value())
        && unit.dwarf.file_type == gimli::DwarfFileType::Main
    {
        const HAS_LONG_OFFSETS: u8 = 1;
        const HAS_LINE_TABLE: u8 = 2;
        let mut reader = sections.reader(Kind::Macro, offset)?;
        let (_version, flags) = (reader.u16()?, reader.u8()?);
        if flags & HAS_LINE_TABLE != 0 {
            let size = if flags & HAS_LONG_OFFSETS != 0 { 8 } else { 4 };
            report(Kind::Macro, Link::absolute(Field::take(&mut reader, size)?, Kind::Line))?;
        }
    }
    Ok(())
}

fn location_index_links(sections: &Sections, report: Report) -> Result<()> {
    for mut table in Contribution::all(&sections[Kind::LocLists])? {
        let (_version_and_sizes, count) = (table.reader.u32()?, table.reader.u32()?);
        let base = table.reader.position();
        (0..count).try_for_each(|_| report(Kind::LocLists, Link::relative(table.offset()?, Kind::LocLists, base)))?;
    }
    Ok(())
}

fn public_name_links(sections: &Sections, dwarf: &Dwarf, kind: Kind, report: Report) -> Result<()> {
    for mut set in Contribution::all(&sections[kind])? {
        set.reader.u16()?;
        let (unit, size) = (set.offset()?, set.offset()?);
        report(kind, Link::absolute(unit, Kind::Info))?;
        report(kind, Link::relative(size, Kind::Info, unit.1))?;
        // The names of a split unit point into its own file.
        let is_here = dwarf.unit(dwarf.unit_header(gimli::DebugInfoOffset(unit.1))?)?.dwo_id.is_none();
        while let Some(entry) = set.offset().ok().filter(|entry| is_here && entry.1 != 0) {
            report(kind, Link::relative(entry, Kind::Info, unit.1))?;
            set.reader.take(matches!(kind, Kind::GnuPubNames | Kind::GnuPubTypes).into())?;
            set.reader.c_string()?;
        }
    }
    Ok(())
}

fn gdb_index_links(sections: &Sections, report: Report) -> Result<()> {
    let mut header = Reader::new(&sections[Kind::GdbIndex]);
    let (_version, units, type_units, addresses) = (header.u32()?, header.u32()?, header.u32()?, header.u32()?);
    let mut reader = sections.reader(Kind::GdbIndex, units as usize)?;
    while reader.position() < type_units as usize {
        let (start, size) = (Field::take(&mut reader, 8)?, Field::take(&mut reader, 8)?);
        report(Kind::GdbIndex, Link::absolute(start, Kind::Info))?;
        report(Kind::GdbIndex, Link::relative(size, Kind::Info, start.1))?;
    }
    while reader.position() < addresses as usize && sections[Kind::Types].is_empty() {
        report(Kind::GdbIndex, Link::absolute(Field::take(&mut reader, 8)?, Kind::Info))?;
        reader.take(16)?;
    }
    Ok(())
}
