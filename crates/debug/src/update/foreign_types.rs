//! The types of an inlined callee's variables, where no reference can lead to them: in another split unit.
//!
//! A type is written again in the scope of its variable. A struct, union or enumeration with a name becomes a
//! declaration, which a debugger completes by that name.

use gimli::constants::*;

use super::callees::Callee;
use super::encode::NewEntry;
use super::unit::{END, Update};
use crate::dwarf::{Attribute, Label, Target, Tree, attributes};
use crate::error::Result;
use crate::splice::Blob;

const AGGREGATES: [DwTag; 4] = [DW_TAG_structure_type, DW_TAG_class_type, DW_TAG_union_type, DW_TAG_enumeration_type];
const PARTS: [DwTag; 4] = [DW_TAG_member, DW_TAG_enumerator, DW_TAG_subrange_type, DW_TAG_formal_parameter];
/// The attributes that mean the same in any unit, if they are numbers.
const NUMBERS: [DwAt; 9] = [
    DW_AT_byte_size,
    DW_AT_encoding,
    DW_AT_data_member_location,
    DW_AT_bit_size,
    DW_AT_bit_offset,
    DW_AT_data_bit_offset,
    DW_AT_const_value,
    DW_AT_upper_bound,
    DW_AT_count,
];
/// How many entries one variable's type may take.
const MOST_ENTRIES: usize = 200;

impl<'a> Update<'_, 'a> {
    /// An entry with the tag, the name and the type of the callee's variable at `offset`, after writing that type to
    /// `out`. None if the type is too large, or lies in a type unit.
    pub fn foreign_variable(&mut self, callee: &Callee<'a>, offset: usize, out: &mut Blob) -> Result<Option<NewEntry>> {
        let Some(tree) = callee.whole_tree.as_deref() else { return Ok(None) };
        let mut own = attributes(callee.unit, offset)?;
        let origin = own.iter().find(|it| it.name() == DW_AT_abstract_origin).and_then(|it| it.referent(callee.unit));
        own = origin.map_or(Ok(own), |origin| attributes(callee.unit, origin))?;
        own.retain(|attribute| attribute.name() != DW_AT_const_value);
        let (Some(index), start) = (tree.index_of(offset), out.bytes.len()) else { return Ok(None) };
        let entry = self.foreign_entry(
            (callee, tree),
            NewEntry::new(&self.unit.header, tree.0[index].tag(), false),
            &own,
            &mut { MOST_ENTRIES },
            out,
        )?;
        if entry.is_none() {
            out.truncate(start);
        }
        Ok(entry)
    }

    /// Gives `entry` what it can have of `attributes`.
    fn foreign_entry(
        &mut self,
        (callee, tree): (&Callee<'a>, &Tree),
        mut entry: NewEntry,
        attributes: &[Attribute<'a>],
        budget: &mut usize,
        out: &mut Blob,
    ) -> Result<Option<NewEntry>> {
        let Some(left) = budget.checked_sub(1) else { return Ok(None) };
        *budget = left;
        for attribute in attributes {
            match attribute.name() {
                DW_AT_name => entry.text(DW_AT_name, &callee.unit.attr_string(attribute.value())?),
                DW_AT_type | DW_AT_signature => {
                    let index = attribute.referent(callee.unit).and_then(|offset| tree.index_of(offset));
                    let copy = index.map(|index| self.foreign_type((callee, tree), index, budget, out)).transpose()?;
                    let Some(copy) = copy.flatten() else { return Ok(None) };
                    entry.reference(DW_AT_type, copy, true);
                }
                name if NUMBERS.contains(&name) => {
                    let value = attribute.parsed.raw_value();
                    if value.udata_value().is_none() && value.sdata_value().is_none() {
                        return Ok(None);
                    }
                    entry.keep_plain(attribute, callee.info);
                }
                _ => {}
            }
        }
        Ok(Some(entry))
    }

    fn foreign_type(
        &mut self,
        source @ (callee, tree): (&Callee<'a>, &Tree),
        index: usize,
        budget: &mut usize,
        out: &mut Blob,
    ) -> Result<Option<Target>> {
        let (tag, mut entries) = (tree.0[index].tag(), Vec::new());
        if AGGREGATES.contains(&tag) && tree.0[index].has(DW_AT_name) {
            let mut names = Vec::new();
            for scope in tree
                .path_to(index)
                .filter(|&at| tree.0[at].tag() == DW_TAG_namespace || AGGREGATES.contains(&tree.0[at].tag()))
            {
                let name = attributes(callee.unit, tree.0[scope].start)?.into_iter().find(|it| it.name() == DW_AT_name);
                let name = name.map(|name| callee.unit.attr_string(name.value())).transpose()?;
                names.push(name.map_or(&b"(anonymous namespace)"[..], |name| name.slice()));
            }
            let mut declaration = NewEntry::new(&self.unit.header, tag, false);
            declaration.text(DW_AT_name, &names.join(&b"::"[..]));
            declaration.flag(DW_AT_declaration, true);
            entries.push(declaration);
        } else {
            let parts: Vec<_> = tree.children(index).filter(|&child| PARTS.contains(&tree.0[child].tag())).collect();
            for at in [index].into_iter().chain(parts.iter().copied()) {
                let entry = NewEntry::new(&self.unit.header, tree.0[at].tag(), at == index && !parts.is_empty());
                let entry =
                    self.foreign_entry(source, entry, &attributes(callee.unit, tree.0[at].start)?, budget, out)?;
                let Some(entry) = entry else { return Ok(None) };
                entries.push(entry);
            }
        }
        let target = Target::New(Label::Entry(self.function), out.bytes.len());
        entries.iter().for_each(|entry| self.shapes.write(entry, out));
        out.bytes.extend((entries.len() > 1).then_some(END));
        Ok(Some(target))
    }
}
