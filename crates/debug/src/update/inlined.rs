//! The entries for a call that hotfold has inlined.
//!
//! The callee may belong to another unit, whose attributes mean nothing here. So each entry refers to its original for
//! its name and type, and adds only what depends on the code.

use gimli::constants::*;
use hotfold_base::{Addr, Span};

use super::callees::Callee;
use super::copies::{Copy, Inlined};
use super::duplicates::instances;
use super::encode::NewEntry;
use super::functions::entry_first;
use super::locations::{self, Location};
use super::unit::Update;
use crate::dwarf::{Declaration, Label, Target, Value, attributes, code_ranges};
use crate::error::Result;
use crate::spans::{Spans, difference, intersection, merged};
use crate::splice::Blob;

/// A callee at one call.
struct Call<'s, 'a> {
    copy: &'s Copy<'a>,
    inlined: &'s Inlined<'a>,
    locations: locations::Inlined<'s, 'a>,
}

impl<'a> Update<'_, 'a> {
    /// Describes `code`, which is inlined at the call at `addr`. That passes these `arguments`.
    pub fn inlined_call(
        &mut self,
        addr: Addr,
        (copy, inlined, arguments): (&Copy<'a>, &Inlined<'a>, &[(u16, &'a [u8])]),
        code: Spans,
        out: &mut Blob,
    ) -> Result<()> {
        let callee = inlined.callee;
        let frame_base = attributes(callee.unit, callee.tree.0[0].start)?.into_iter().find_map(|it| match it.value() {
            Value::Exprloc(base) if it.name() == DW_AT_frame_base => Some(base.0.slice()),
            _ => None,
        });
        let (frame_base, is_at_home) = (frame_base.unwrap_or_default(), callee.home == self.home);
        let locations = locations::Inlined { caller: self.own(), unit: callee.unit, is_at_home, frame_base, arguments };
        let call = Call { copy, inlined, locations };
        self.source = callee.home;
        for (code, entered) in instances(code, inlined.entries.iter().copied()) {
            let mut entry = NewEntry::new(&self.unit.header, DW_TAG_inlined_subroutine, true);
            self.identify(&mut entry, callee, 0)?;
            self.lists.cover(&mut entry, &entry_first(code.clone(), entered));
            if let Some(row) = self.files.as_ref().and_then(|files| files.table.row_at(addr)) {
                entry.number(DW_AT_call_file, row.file.into());
                entry.number(DW_AT_call_line, row.line.into());
                entry.number(DW_AT_call_column, row.column.into());
                if row.discriminator != 0 {
                    entry.number(DW_AT_GNU_discriminator, row.discriminator.into());
                }
            }
            self.inlined_parent(0, entry, &call, &code, out)?;
        }
        self.source = self.home;
        Ok(())
    }

    /// Writes `entry` for the callee's entry at `index`, and the children of that. Returns the part of `code` that they
    /// cover.
    fn inlined_parent(
        &mut self,
        index: usize,
        entry: NewEntry,
        call: &Call<'_, 'a>,
        code: &[Span],
        out: &mut Blob,
    ) -> Result<Spans> {
        let (callee, mut taken) = (call.inlined.callee, Spans::new());
        let parent = self.open(entry, callee.tree.0[index].start, out);
        for child in callee.tree.children(index) {
            match callee.tree.0[child].tag() {
                DW_TAG_formal_parameter | DW_TAG_variable => self.inlined_variable(child, call, code, out)?,
                DW_TAG_lexical_block | DW_TAG_inlined_subroutine => {
                    taken.extend(self.inlined_scope(child, call, code, out)?)
                }
                _ => {}
            }
        }
        if callee.tree.0[index].has_ranges() {
            self.add_duplicated_stops(call.copy, &difference(code, &merged(taken)), out);
            taken = code.into();
        }
        self.close(parent, out);
        Ok(taken)
    }

    /// Returns the part of `outer` that the scope covers.
    fn inlined_scope(&mut self, index: usize, call: &Call<'_, 'a>, outer: &[Span], out: &mut Blob) -> Result<Spans> {
        let (Inlined { callee, translation, .. }, mut taken) = (call.inlined, Spans::new());
        let old = callee.tree.0[index];
        let (attributes, is_call) = (attributes(callee.unit, old.start)?, old.tag() == DW_TAG_inlined_subroutine);
        let ranges = code_ranges(callee.unit, &attributes)?;
        let code = if old.has_ranges() { intersection(&translation.spans(&ranges), outer) } else { outer.into() };
        let start = ranges.first().map(|first| first.start);
        let entries = start.filter(|_| is_call).into_iter().flat_map(|start| translation.copies(start));
        for (code, entered) in instances(code, entries.map(|entry| entry.start)) {
            let mut entry = NewEntry::new(&self.unit.header, old.tag(), true);
            if let Some(start) = start {
                self.lists.cover(&mut entry, &entry_first(code.clone(), entered.or(translation.entry(start))));
            }
            if is_call {
                self.identify(&mut entry, callee, index)?;
            }
            for (name, value) in attributes.iter().filter_map(|old| Some((old.name(), old.parsed.udata_value()?))) {
                match (name, &mut self.files) {
                    (DW_AT_call_file, Some(files)) => entry.number(name, files.adopt(callee, value as u32).into()),
                    (DW_AT_call_line | DW_AT_call_column | DW_AT_GNU_discriminator, _) => entry.number(name, value),
                    _ => {}
                }
            }
            taken.extend(self.inlined_parent(index, entry, call, &code, out)?);
        }
        Ok(taken)
    }

    fn inlined_variable(&mut self, index: usize, call: &Call<'_, 'a>, code: &[Span], out: &mut Blob) -> Result<()> {
        let Inlined { callee, translation, .. } = call.inlined;
        let old = callee.tree.0[index];
        let mut entry = NewEntry::new(&self.unit.header, old.tag(), false);
        if self.reaches(callee) {
            self.identify(&mut entry, callee, index)?;
        } else {
            let Some(named) = self.foreign_variable(callee, old.start, out)? else { return Ok(()) };
            entry = named;
        }
        for attribute in &attributes(callee.unit, old.start)? {
            match (attribute.name(), attribute.value()) {
                (DW_AT_location, _) => {
                    let adapt = |old: &[u8], state: &_| call.locations.adapt(old, state);
                    let location = Location::of(callee.unit, attribute, (translation, &call.copy.states, code), adapt)?;
                    if !location.map_or(Ok(false), |it| self.lists.add_location(&mut entry, DW_AT_location, &it))? {
                        // Without this, it would inherit its original's.
                        entry.expression(DW_AT_location, &[], &self.unit.header)?;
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
