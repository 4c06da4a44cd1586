//! The entries for a call that hotfold has inlined.
//!
//! The callee may belong to another unit, whose attributes mean nothing here. So each entry refers to its original for
//! its name and type, and adds only what depends on the code.

use gimli::constants::*;
use hotfold_base::Addr;

use super::callees::Callee;
use super::copies::Inlined;
use super::encode::NewEntry;
use super::functions::{entry_first, locations, scope_code};
use super::unit::Update;
use crate::dwarf::{Declaration, Target, Value, attributes, code_ranges, is_portable};
use crate::error::Result;
use crate::splice::{Blob, Label};

impl<'a> Update<'_, 'a> {
    pub fn inlined_call(&mut self, call: Addr, inlined: &Inlined<'a>, out: &mut Blob) -> Result<()> {
        let Inlined { callee, translation, entry: entered, .. } = inlined;
        let mut entry = NewEntry::new(&self.unit.header, DW_TAG_inlined_subroutine, true);
        self.identify(&mut entry, callee, 0)?;
        self.lists.cover(&mut entry, &entry_first(translation.spans(&callee.code), Some(*entered)));
        if let Some(row) = self.files.as_ref().and_then(|files| files.table.row_at(call)) {
            entry.number(DW_AT_call_file, row.file.into());
            entry.number(DW_AT_call_line, row.line.into());
            entry.number(DW_AT_call_column, row.column.into());
            if row.discriminator != 0 {
                entry.number(DW_AT_GNU_discriminator, row.discriminator.into());
            }
        }
        self.inlined_parent(0, entry, inlined, out)
    }

    /// Writes `entry` for the callee's entry at `index`, and the children of that.
    fn inlined_parent(&mut self, index: usize, entry: NewEntry, inlined: &Inlined<'a>, out: &mut Blob) -> Result<()> {
        let parent = self.open(entry, inlined.callee.tree.0[index].start, out);
        for child in inlined.callee.tree.children(index) {
            match inlined.callee.tree.0[child].tag() {
                DW_TAG_formal_parameter | DW_TAG_variable if self.reaches(inlined.callee) => {
                    self.inlined_variable(child, inlined, out)?
                }
                DW_TAG_lexical_block | DW_TAG_inlined_subroutine => self.inlined_scope(child, inlined, out)?,
                _ => {}
            }
        }
        self.close(parent, out);
        Ok(())
    }

    fn inlined_scope(&mut self, index: usize, inlined: &Inlined<'a>, out: &mut Blob) -> Result<()> {
        let (callee, old) = (inlined.callee, inlined.callee.tree.0[index]);
        let attributes = attributes(callee.unit, old.start)?;
        let mut entry = NewEntry::new(&self.unit.header, old.tag(), true);
        if old.has_ranges() {
            let Some(code) = scope_code(&code_ranges(callee.unit, &attributes)?, &inlined.translation) else {
                return Ok(());
            };
            self.lists.cover(&mut entry, &code);
        }
        if old.tag() == DW_TAG_inlined_subroutine {
            self.identify(&mut entry, callee, index)?;
        }
        for (name, value) in attributes.iter().filter_map(|old| Some((old.name(), old.parsed.udata_value()?))) {
            match (name, &mut self.files) {
                (DW_AT_call_file, Some(files)) => entry.number(name, files.adopt(callee, value as u32).into()),
                (DW_AT_call_line | DW_AT_call_column | DW_AT_GNU_discriminator, _) => entry.number(name, value),
                _ => {}
            }
        }
        self.inlined_parent(index, entry, inlined, out)
    }

    fn inlined_variable(&mut self, index: usize, inlined: &Inlined<'a>, out: &mut Blob) -> Result<()> {
        let (callee, old) = (inlined.callee, inlined.callee.tree.0[index]);
        let attributes = attributes(callee.unit, old.start)?;
        let mut entry = NewEntry::new(&self.unit.header, old.tag(), false);
        self.identify(&mut entry, callee, index)?;
        let stack_pointer = self.context.moves.isa.conventions().dwarf_stack_pointer;
        let holds = |expression| is_portable(expression, callee.unit.encoding(), stack_pointer);
        for attribute in &attributes {
            match (attribute.name(), attribute.value()) {
                (DW_AT_location, Value::Exprloc(expression)) if holds(expression.0) => {
                    entry.expression(DW_AT_location, &expression.0);
                }
                (DW_AT_location, _) => {
                    let mut list = locations(callee.unit, attribute, &inlined.translation)?.unwrap_or_default();
                    list.retain(|entry| holds(entry.1));
                    if !self.lists.add_locations(&mut entry, DW_AT_location, &list)? {
                        // Without this, it would inherit its original's.
                        entry.expression(DW_AT_location, &[]);
                    }
                }
                (DW_AT_const_value, value) if !matches!(value, Value::DebugStrOffsetsIndex(_)) => {
                    entry.keep_plain(attribute, callee.info);
                }
                _ => {}
            }
        }
        self.write(&entry, old.start, out);
        Ok(())
    }

    /// gdb looks for the inlined instances of a function only in the units that have an entry for it.
    pub fn announce(&mut self, mut callees: Vec<&Callee>, out: &mut Blob) -> Result<()> {
        callees.retain(|callee| callee.home != self.home);
        callees.sort_by_key(|callee| callee.code[0]);
        callees.dedup_by_key(|callee| callee.code[0]);
        for callee in callees {
            let mut entry = NewEntry::new(&self.unit.header, DW_TAG_subprogram, false);
            self.identify(&mut entry, callee, 0)?;
            entry.number(DW_AT_inline, DW_INL_inlined.0.into());
            self.shapes.write(&entry, out);
        }
        Ok(())
    }

    /// No reference can lead into a split unit, or out of one.
    fn reaches(&self, callee: &Callee) -> bool {
        callee.home == self.home || !callee.home.is_split && !self.home.is_split
    }

    /// Gives `entry` the same abstract origin as the callee's entry at `index`.
    fn identify(&self, entry: &mut NewEntry, callee: &Callee, index: usize) -> Result<()> {
        let (start, is_here) = (callee.tree.0[index].start, callee.home == self.home);
        if !self.reaches(callee) {
            let Declaration { name, linkage_name, .. } = Declaration::of(&[callee.unit], start)?;
            name.into_iter().for_each(|name| entry.text(DW_AT_name, name));
            linkage_name.into_iter().for_each(|name| entry.text(DW_AT_linkage_name, name));
            return Ok(());
        }
        let own = if index == 0 { Target::New(Label::After(start), 0) } else { Target::Old(start) };
        match attributes(callee.unit, start)?.iter().find(|attribute| attribute.name() == DW_AT_abstract_origin) {
            None => entry.reference(DW_AT_abstract_origin, own, is_here),
            Some(origin) => match origin.referent(callee.unit) {
                Some(offset) => {
                    let is_local = is_here && matches!(origin.value(), Value::UnitRef(_));
                    entry.reference(DW_AT_abstract_origin, Target::Old(offset), is_local);
                }
                // It is in the file that dwz shares among programs.
                None => entry.keep_plain(origin, callee.info),
            },
        }
        Ok(())
    }
}
