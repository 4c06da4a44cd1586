//! The entries of a unit as a tree, and their attributes.

use std::ops::Range;

use gimli::constants::*;
use gimli::{Abbreviation, AttributeSpecification, UnitOffset};
use hotfold_base::{Addr, Malformed, Span};
use smallvec::SmallVec;

use super::{Bytes, Unit, Value};
use crate::error::Result;

/// Offsets count from the start of the section.
#[derive(Clone, Copy)]
pub(crate) struct Entry<'a> {
    pub shape: &'a Abbreviation,
    pub start: usize,
    /// The end of its attributes.
    pub end: usize,
    /// The end of its children.
    pub after: usize,
    /// How many entries lie below it.
    descendants: usize,
}

impl Entry<'_> {
    pub fn tag(&self) -> DwTag {
        self.shape.tag()
    }

    pub fn has(&self, name: DwAt) -> bool {
        self.shape.attributes().iter().any(|spec| spec.name() == name)
    }

    /// Whether it says which code it covers.
    pub fn has_ranges(&self) -> bool {
        self.has(DW_AT_ranges) || self.has(DW_AT_high_pc)
    }
}

/// In the order of the file, so the root comes first.
pub(crate) struct Tree<'a>(pub Vec<Entry<'a>>);

/// Deeper than any compiler nests, and shallow enough for recursion.
const MOST_DEPTH: usize = 1000;

impl<'a> Tree<'a> {
    pub fn read(unit: Unit<'a>) -> Result<Self> {
        let (base, mut raw) = (unit.header.offset().0, unit.unit.entries_raw(None)?);
        let (mut entries, mut open) = (Vec::<Entry>::new(), Vec::<usize>::new());
        while entries.is_empty() || !open.is_empty() {
            let start = base + raw.next_offset().0;
            match raw.read_abbreviation()? {
                Some(shape) if open.len() < MOST_DEPTH => {
                    raw.skip_attributes(shape.attributes())?;
                    let end = base + raw.next_offset().0;
                    open.extend(shape.has_children().then_some(entries.len()));
                    entries.push(Entry { shape, start, end, after: end, descendants: 0 });
                }
                Some(_) => return Err(Malformed("its entries nest too deeply").into()),
                None => {
                    let parent = open.pop().ok_or(Malformed("a unit has no entry"))?;
                    entries[parent].descendants = entries.len() - parent - 1;
                    entries[parent].after = base + raw.next_offset().0;
                }
            }
        }
        Ok(Self(entries))
    }

    pub fn descendants(&self, parent: usize) -> Range<usize> {
        parent + 1..parent + 1 + self.0[parent].descendants
    }

    pub fn children(&self, parent: usize) -> impl Iterator<Item = usize> {
        let all = self.descendants(parent);
        let within = move |index| Some(index).filter(|index| all.contains(index));
        std::iter::successors(within(parent + 1), move |&child| within(self.descendants(child).end))
    }

    /// The index of the entry at this offset of the section.
    pub fn index_of(&self, offset: usize) -> Option<usize> {
        self.0.binary_search_by_key(&offset, |entry| entry.start).ok()
    }

    /// The entries from the root to the one at `index`.
    pub fn path_to(&self, index: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(0), move |&parent| self.children(parent).take_while(|&child| child <= index).last())
    }

    pub fn has_location_lists(&self) -> bool {
        let forms = [DW_FORM_sec_offset, DW_FORM_loclistx, DW_FORM_data4];
        let mut specs = self.0.iter().flat_map(|entry| entry.shape.attributes());
        specs.any(|spec| spec.name() == DW_AT_location && forms.contains(&spec.form()))
    }

    /// The functions that have code.
    pub fn functions(&self) -> impl Iterator<Item = usize> {
        (0..self.0.len()).filter(|&index| self.0[index].tag() == DW_TAG_subprogram && self.0[index].has_ranges())
    }
}

const GNU_EXPRESSIONS: [DwAt; 4] = [
    DW_AT_GNU_call_site_value,
    DW_AT_GNU_call_site_data_value,
    DW_AT_GNU_call_site_target,
    DW_AT_GNU_call_site_target_clobbered,
];

#[derive(Clone)]
pub(crate) struct Attribute<'a> {
    pub spec: AttributeSpecification,
    pub parsed: gimli::Attribute<Bytes<'a>>,
    /// Where its bytes are in the section.
    pub range: Range<usize>,
}

impl<'a> Attribute<'a> {
    pub fn name(&self) -> DwAt {
        self.spec.name()
    }

    /// Before DWARF 4, only its name tells an offset from a number, or an expression from a block. gimli does not know
    /// GNU's names.
    pub fn value(&self) -> Value<'a> {
        match (self.name(), self.parsed.value()) {
            (DW_AT_GNU_locviews | DW_AT_GNU_macros, Value::Data4(offset)) => Value::SecOffset(offset as usize),
            (DW_AT_GNU_locviews | DW_AT_GNU_macros, Value::Data8(offset)) => Value::SecOffset(offset as usize),
            (name, Value::Block(bytes)) if GNU_EXPRESSIONS.contains(&name) => Value::Exprloc(gimli::Expression(bytes)),
            (_, value) => value,
        }
    }

    pub fn address(&self, unit: Unit<'a>) -> Result<Option<Addr>> {
        Ok(unit.attr_address(self.value())?.map(Addr))
    }

    /// The offset in `.debug_info` of the entry that it refers to.
    pub fn referent(&self, unit: Unit) -> Option<usize> {
        match self.value() {
            Value::UnitRef(offset) => unit.header.offset().0.checked_add(offset.0),
            Value::DebugInfoRef(offset) => Some(offset.0),
            _ => None,
        }
    }
}

/// The attributes of the entry at this offset of the section.
pub(crate) fn attributes<'a>(unit: Unit<'a>, entry: usize) -> Result<Vec<Attribute<'a>>> {
    let base = unit.header.offset().0;
    let mut raw = unit.unit.entries_raw(Some(UnitOffset(entry.wrapping_sub(base))))?;
    let specs = raw.read_abbreviation()?.map_or(&[][..], Abbreviation::attributes);
    let read = |&spec| {
        let (start, parsed) = (base + raw.next_offset().0, raw.read_attribute(spec)?);
        Ok(Attribute { spec, parsed, range: start..base + raw.next_offset().0 })
    };
    specs.iter().map(read).collect()
}

pub(crate) fn root_attributes(unit: Unit) -> Result<Vec<Attribute>> {
    attributes(unit, unit.header.offset().0 + unit.header.root_offset().0)
}

/// The ranges of an entry in their own order, without empty ones.
pub(crate) fn code_ranges<'a>(unit: Unit<'a>, attributes: &[Attribute<'a>]) -> Result<SmallVec<[Span; 2]>> {
    let find = |name| attributes.iter().find(|attribute| attribute.name() == name);
    let mut spans = SmallVec::<[Span; 2]>::new();
    if let Some(mut list) = find(DW_AT_ranges).map(|ranges| unit.attr_ranges(ranges.value())).transpose()?.flatten() {
        while let Some(range) = list.next()? {
            spans.push(Span::new(Addr(range.begin), Addr(range.end)));
        }
    } else if let Some((low, high)) = find(DW_AT_low_pc).zip(find(DW_AT_high_pc)) {
        let start = low.address(unit)?.unwrap_or_default();
        let sized = Span::sized(start, high.parsed.udata_value().unwrap_or(0));
        spans.push(high.address(unit)?.map_or(sized, |end| Span::new(start, end)));
    }
    spans.retain(|span| !span.is_empty());
    Ok(spans)
}

/// What the source says of a function.
#[derive(Default)]
pub(crate) struct Declaration<'a> {
    pub name: Option<&'a [u8]>,
    pub linkage_name: Option<&'a [u8]>,
    pub line: Option<u64>,
}

impl<'a> Declaration<'a> {
    /// Follows the entry at `offset` to those that it is an instance of, as far as they are in the ascending `units`.
    pub fn of(units: &[Unit<'a>], offset: usize) -> Result<Self> {
        const MOST_STEPS: usize = 8;
        let (mut found, mut next) = (Self::default(), Some(offset));
        for _ in 0..MOST_STEPS {
            let Some(offset) = next.take() else { break };
            let end = |unit: &Unit| unit.header.offset().0 + unit.header.length_including_self();
            let unit = units.get(units.partition_point(|unit| end(unit) <= offset));
            let Some(&unit) = unit.filter(|unit| unit.header.offset().0 <= offset) else { break };
            for attribute in attributes(unit, offset)? {
                let text = || Some(unit.attr_string(attribute.value()).ok()?.slice());
                match attribute.name() {
                    DW_AT_linkage_name | DW_AT_MIPS_linkage_name => {
                        found.linkage_name = found.linkage_name.or_else(text)
                    }
                    DW_AT_name => found.name = found.name.or_else(text),
                    DW_AT_decl_line => found.line = found.line.or(attribute.parsed.udata_value()),
                    DW_AT_abstract_origin | DW_AT_specification => next = attribute.referent(unit),
                    _ => {}
                }
            }
        }
        Ok(found)
    }
}
