//! The entries for a call that hotfold has inlined.
//!
//! The callee may belong to another unit, whose attributes mean nothing here. So each entry refers to its original for
//! its name and type, and adds only what depends on the code.

use gimli::constants::*;
use hotfold_base::Addr;

use super::callees::Callee;
use super::copies::Inlined;
use super::encode::NewEntry;
use super::functions::{END, entry_first, locations, scope_code};
use super::unit::Update;
use crate::dwarf::{Attribute, Target, Value, attributes, code_ranges, is_portable};
use crate::error::Result;
use crate::sections::Kind;
use crate::splice::{Blob, Label};

impl<'a> Update<'_, 'a> {
    pub fn inlined_call(&mut self, call: Addr, inlined: &Inlined<'a>, out: &mut Blob) -> Result<()> {
        let Inlined { callee, translation, entry: entered } = inlined;
        let mut entry = NewEntry::new(&self.unit.header, DW_TAG_inlined_subroutine, true);
        let own = Target::New(Label::After(callee.tree.0[0].start), 0);
        self.set_origin(&mut entry, callee, &attributes(callee.unit, callee.tree.0[0].start)?, Some(own));
        self.lists.cover(&mut entry, &entry_first(translation.spans(&callee.code), Some(*entered)));
        if let Some(row) = self.files.as_ref().and_then(|files| files.table.row_at(call)) {
            entry.number(DW_AT_call_file, row.file.into());
            entry.number(DW_AT_call_line, row.line.into());
            entry.number(DW_AT_call_column, row.column.into());
            if row.discriminator != 0 {
                entry.number(DW_AT_GNU_discriminator, row.discriminator.into());
            }
        }
        self.shapes.write(entry, out);
        self.inlined_children(0, inlined, out)
    }

    fn inlined_children(&mut self, parent: usize, inlined: &Inlined<'a>, out: &mut Blob) -> Result<()> {
        for child in inlined.callee.tree.children(parent) {
            match inlined.callee.tree.0[child].tag() {
                DW_TAG_formal_parameter | DW_TAG_variable => self.inlined_variable(child, inlined, out)?,
                DW_TAG_lexical_block | DW_TAG_inlined_subroutine => self.inlined_scope(child, inlined, out)?,
                _ => {}
            }
        }
        out.bytes.push(END);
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
        self.set_origin(&mut entry, callee, &attributes, None);
        for (name, value) in attributes.iter().filter_map(|old| Some((old.name(), old.parsed.udata_value()?))) {
            match (name, &mut self.files) {
                (DW_AT_call_file, Some(files)) => entry.number(name, files.adopt(callee, value as u32).into()),
                (DW_AT_call_line | DW_AT_call_column | DW_AT_GNU_discriminator, _) => entry.number(name, value),
                _ => {}
            }
        }
        self.shapes.write(entry, out);
        self.inlined_children(index, inlined, out)
    }

    fn inlined_variable(&mut self, index: usize, inlined: &Inlined<'a>, out: &mut Blob) -> Result<()> {
        let (callee, old) = (inlined.callee, inlined.callee.tree.0[index]);
        let attributes = attributes(callee.unit, old.start)?;
        let mut entry = NewEntry::new(&self.unit.header, old.tag(), false);
        self.set_origin(&mut entry, callee, &attributes, Some(Target::Old(old.start)));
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
                    entry.keep_plain(attribute, &self.context.sections[Kind::Info]);
                }
                _ => {}
            }
        }
        self.shapes.write(entry, out);
        Ok(())
    }

    /// Gives `entry` the origin that its original has, or else `own`, which is in the callee's unit.
    fn set_origin(&self, entry: &mut NewEntry, callee: &Callee, original: &[Attribute], own: Option<Target>) {
        let is_here = callee.unit.header.offset() == self.unit.header.offset();
        match original.iter().find(|attribute| attribute.name() == DW_AT_abstract_origin) {
            None => own.into_iter().for_each(|own| entry.reference(DW_AT_abstract_origin, own, is_here)),
            Some(origin) => match origin.referent(callee.unit) {
                Some(offset) => {
                    let is_local = is_here && matches!(origin.value(), Value::UnitRef(_));
                    entry.reference(DW_AT_abstract_origin, Target::Old(offset), is_local);
                }
                // It is in the file that dwz shares among programs.
                None => entry.keep_plain(origin, &self.context.sections[Kind::Info]),
            },
        }
    }
}
