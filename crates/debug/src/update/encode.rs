//! Encodes new entries, and the abbreviations that they need.

use gimli::constants::*;
use gimli::{Abbreviation, Encoding};
use hotfold_base::{Addr, Reader, Writer};
use rustc_hash::FxHashMap;

use crate::dwarf::{Attribute, Bytes, Header, Target, attribute_links, expression_links};
use crate::error::Result;
use crate::sections::Kind;
use crate::splice::Blob;

/// The forms of a reference that may be too small once a unit has grown.
pub(super) const NARROW_REFERENCES: [DwForm; 3] = [DW_FORM_ref1, DW_FORM_ref2, DW_FORM_ref_udata];

/// An entry under construction.
pub(super) struct NewEntry {
    pub tag: DwTag,
    /// The entry's abbreviation, without the code and the end.
    shape: Vec<u8>,
    values: Blob,
    encoding: Encoding,
    /// The offset of the unit that it goes into.
    unit: usize,
}

impl NewEntry {
    pub fn new(unit: &Header, tag: DwTag, has_children: bool) -> Self {
        let shape = shape_of(tag, has_children);
        Self { tag, shape, values: Blob::default(), encoding: unit.encoding(), unit: unit.offset().0 }
    }

    pub fn childless(mut self) -> Self {
        let start = shape_of(self.tag, false);
        self.shape[..start.len()].copy_from_slice(&start);
        self
    }

    /// Returns the bytes that the value must be appended to.
    fn add(&mut self, name: DwAt, form: DwForm) -> &mut Vec<u8> {
        add_specification(&mut self.shape, name, form, None);
        &mut self.values.bytes
    }

    /// Takes over an attribute of the same unit. `section` holds it.
    pub fn keep(&mut self, attribute: &Attribute, unit: &Header, section: &[u8]) -> Result<()> {
        let (name, form) = (attribute.name(), attribute.spec.form());
        if let (true, gimli::AttributeValue::UnitRef(offset)) = (NARROW_REFERENCES.contains(&form), attribute.value()) {
            self.reference(name, Target::Old(self.unit + offset.0), true);
            return Ok(());
        }
        add_specification(&mut self.shape, name, form, attribute.spec.implicit_const_value());
        let Blob { bytes, links } = &mut self.values;
        attribute_links(attribute, unit, &mut |link| {
            links.push(link.placed(bytes.len() + link.field.at - attribute.range.start));
            Ok(())
        })?;
        bytes.extend_from_slice(&section[attribute.range.clone()]);
        Ok(())
    }

    /// Takes over an attribute of any unit, whose form must not depend on that unit.
    pub fn keep_plain(&mut self, attribute: &Attribute, section: &[u8]) {
        let (name, form) = (attribute.name(), attribute.spec.form());
        add_specification(&mut self.shape, name, form, attribute.spec.implicit_const_value());
        self.values.bytes.extend_from_slice(&section[attribute.range.clone()]);
    }

    pub fn address(&mut self, name: DwAt, addr: Addr) {
        self.add(name, DW_FORM_addr).u64(addr.0);
    }

    pub fn number(&mut self, name: DwAt, value: u64) {
        self.add(name, DW_FORM_udata).uleb(value);
    }

    pub fn word(&mut self, name: DwAt, value: u64) {
        self.add(name, DW_FORM_data8).u64(value);
    }

    pub fn take_attributes(&mut self, other: Self) {
        self.shape.extend(&other.shape[shape_of(other.tag, false).len()..]);
        self.values.append(&other.values);
    }

    pub fn text(&mut self, name: DwAt, text: &[u8]) {
        self.add(name, DW_FORM_string).extend(text.iter().chain(&[0]));
    }

    pub fn range_index(&mut self, index: usize) {
        self.add(DW_AT_ranges, DW_FORM_rnglistx).uleb(index as u64);
    }

    pub fn flag(&mut self, name: DwAt, value: bool) {
        self.add(name, DW_FORM_flag).push(value.into());
    }

    pub fn bounds(&mut self, start: Addr, end: Addr) {
        self.address(DW_AT_low_pc, start);
        match u32::try_from(end - start) {
            Ok(size) if self.encoding.version >= 4 => self.add(DW_AT_high_pc, DW_FORM_data4).u32(size),
            _ => self.address(DW_AT_high_pc, end),
        }
    }

    /// The expression must hold in `unit`, which the entry goes into.
    pub fn expression(&mut self, name: DwAt, expression: &[u8], unit: &Header) -> Result<()> {
        let form = if self.encoding.version >= 4 { DW_FORM_exprloc } else { DW_FORM_block };
        self.add(name, form).uleb(expression.len() as u64);
        append_expression(expression, unit, &mut self.values)
    }

    pub fn reference(&mut self, name: DwAt, entry: Target, is_in_unit: bool) {
        let Encoding { version, address_size, format } = self.encoding;
        let far = (DW_FORM_ref_addr, if version == 2 { address_size } else { format.word_size() });
        let (form, size) = if is_in_unit { (DW_FORM_ref4, 4) } else { far };
        self.add(name, form);
        self.values.link(size, Kind::Info, entry, is_in_unit.then_some(self.unit));
    }

    pub fn list(&mut self, name: DwAt, section: Kind, list: Target) {
        let size = self.encoding.format.word_size();
        let old_form = if size == 4 { DW_FORM_data4 } else { DW_FORM_data8 };
        self.add(name, if self.encoding.version >= 4 { DW_FORM_sec_offset } else { old_form });
        self.values.link(size, section, list, None);
    }
}

pub(super) fn append_expression(expression: &[u8], unit: &Header, Blob { bytes, links }: &mut Blob) -> Result<()> {
    expression_links(Bytes::new(expression, gimli::LittleEndian), unit, &mut |link| {
        links.push(link.placed(bytes.len() + link.field.at));
        Ok(())
    })?;
    bytes.extend_from_slice(expression);
    Ok(())
}

fn shape_of(tag: DwTag, has_children: bool) -> Vec<u8> {
    let mut shape = Vec::with_capacity(32);
    shape.uleb(tag.0.into());
    shape.push(has_children.into());
    shape
}

fn add_specification(shape: &mut Vec<u8>, name: DwAt, form: DwForm, constant: Option<i64>) {
    shape.uleb(name.0.into());
    shape.uleb(form.0.into());
    constant.into_iter().for_each(|constant| shape.sleb(constant));
}

/// A unit's abbreviations. Units may share a table, so one that needs more gets a longer table of its own.
pub(super) struct Shapes {
    codes: FxHashMap<Vec<u8>, u64>,
    last_code: u64,
    /// Without its end.
    table: Vec<u8>,
    old_size: usize,
}

impl Shapes {
    /// `old` starts with the unit's table, which `parsed` gives by code.
    pub fn new<'a>(old: &[u8], parsed: impl Fn(u64) -> Option<&'a Abbreviation>) -> Result<Self> {
        let (mut reader, mut codes, mut last_code, mut old_size) = (Reader::new(old), FxHashMap::default(), 0, 0);
        while let Some(shape) = reader.uleb().ok().and_then(&parsed) {
            let start = reader.position();
            let (_tag, _has_children) = (reader.uleb()?, reader.u8()?);
            for spec in shape.attributes() {
                let numbers = 2 + usize::from(spec.form() == DW_FORM_implicit_const);
                (0..numbers).try_for_each(|_| reader.sleb().map(drop))?;
            }
            codes.insert(old[start..reader.position()].to_vec(), shape.code());
            reader.take(2)?;
            (last_code, old_size) = (shape.code().max(last_code), reader.position());
        }
        Ok(Self { codes, last_code, table: old[..old_size].to_vec(), old_size })
    }

    pub fn write(&mut self, entry: &NewEntry, out: &mut Blob) {
        let code = self.codes.get(&entry.shape).copied().unwrap_or_else(|| {
            self.last_code = self.last_code.wrapping_add(1);
            self.table.uleb(self.last_code);
            self.table.extend(entry.shape.iter().chain(&[0, 0]));
            self.codes.insert(entry.shape.clone(), self.last_code);
            self.last_code
        });
        out.bytes.uleb(code);
        out.append(&entry.values);
    }

    /// The size of the table that the unit had.
    pub fn old_size(&self) -> usize {
        self.old_size + 1
    }

    /// The new table, if the old one will not do.
    pub fn finish(mut self) -> Option<Vec<u8>> {
        self.table.push(0);
        (self.table.len() > self.old_size + 1).then_some(self.table)
    }
}
