//! The entries that describe the copies of a function.
//!
//! ```text
//! subprogram f             the copy that calls enter; what referred to f refers to this
//!     parameters, scopes, call sites
//!     subprogram f         the old body, with its entries as they were
//!         subprogram f     each other fragment
//! ```
//!
//! One entry with ranges over all bodies would be smaller, but gdb cannot set breakpoints in it: it gives a line one
//! location in each scope, and moves a location below the function's entry up to that entry. The nesting keeps the old
//! body from being found by name, which would stop a call twice: at the entry jump, and again in the copy. If the old
//! entry is no jump, the old body must be found, and so it follows the copy instead.

use gimli::constants::*;
use hotfold_base::{Addr, Span};

use super::copies::{Copy, Inlined};
use super::encode::NewEntry;
use super::unit::{END, Parent, Update};
use crate::dwarf::{Attribute, Bytes, Unit, code_ranges};
use crate::error::Result;
use crate::moves::{Spans, Translation};
use crate::sections::Kind;
use crate::splice::{Blob, Label, Splice};

/// The attributes that say where an entry's code is.
pub(super) const PLACES: [DwAt; 4] = [DW_AT_low_pc, DW_AT_high_pc, DW_AT_ranges, DW_AT_entry_pc];
/// The attributes that a copy does without: they count rows or bytes of the old code, or only speed up reading.
const DISPENSABLE: [DwAt; 4] = [DW_AT_sibling, DW_AT_GNU_locviews, DW_AT_GNU_entry_view, DW_AT_start_scope];
/// A copy refers to these where they are.
const SHARED: [DwTag; 5] =
    [DW_TAG_subprogram, DW_TAG_class_type, DW_TAG_structure_type, DW_TAG_union_type, DW_TAG_namespace];

/// The entries for one fragment, as they are written.
pub(super) struct Scope<'s, 'a> {
    copy: &'s Copy<'a>,
    /// The inlined calls that no scope has taken yet.
    calls: Vec<(Addr, &'s Inlined<'a>)>,
    out: &'s mut Blob,
}

impl<'a> Update<'_, 'a> {
    /// Describes `copies` of the function at `index`, whose code is `old`.
    pub fn function(&mut self, index: usize, old: &[Span], copies: &[&Copy<'a>]) -> Result<()> {
        let entry = self.tree.0[index];
        let needs_origin =
            self.context.callees.with_entry(self.home, entry.start).is_some_and(|callee| callee.lacks_origin());
        if copies.is_empty() && !needs_origin {
            return Ok(());
        }
        self.function = entry.start;
        self.lists.start_function(entry.start);
        let main = copies.iter().position(|copy| copy.entry(old[0].start).is_some());
        let is_nested = main.is_some_and(|main| {
            copies[main].sole_entry.is_some() && copies[main].function == old[0].start
                || self.context.moves.jump_at(old[0].start).is_some()
        });
        let (mut out, mut after) = (Blob::default(), Blob::default());
        if let Some(main) = main {
            let copy = self.copy_function(index, old, copies[main], false, &mut out)?;
            if is_nested { after.bytes.push(END) } else { self.close(copy, &mut out) }
        }

        let omitted = if is_nested { &[DW_AT_sibling, DW_AT_external][..] } else { &[DW_AT_sibling] };
        let has_children = entry.shape.has_children() || copies.len() > usize::from(main.is_some());
        let mut old_body = self.like(index, has_children, omitted)?;
        if is_nested {
            old_body.flag(DW_AT_external, false);
        }
        self.write(&old_body, entry.start, &mut out);
        for (_, copy) in copies.iter().enumerate().filter(|&(position, _)| Some(position) != main) {
            let copy = self.copy_function(index, old, copy, true, &mut out)?;
            self.close(copy, &mut out);
        }
        out.bytes.extend((has_children && !entry.shape.has_children()).then_some(END));
        self.replace_bytes(index, out);
        let callees = copies.iter().flat_map(|copy| copy.inlined.values().flatten().map(|inlined| inlined.callee));
        self.announce(callees.collect(), &mut after)?;
        self.add(Splice::insert(entry.after, after));
        if needs_origin {
            self.add_origin(index)?;
        }
        self.clear_jumps(index, old)
    }

    /// Leaves the list of children open. A hidden entry is local to the one around it.
    fn copy_function(
        &mut self,
        index: usize,
        old: &[Span],
        copy: &Copy<'a>,
        hidden: bool,
        out: &mut Blob,
    ) -> Result<Parent> {
        let mut attributes = self.attributes(index)?;
        attributes.retain(|attribute| !hidden || attribute.name() != DW_AT_external);
        let mut entry = self.translated(index, true, &attributes, &copy.translation)?;
        if hidden {
            entry.flag(DW_AT_external, false);
        }
        self.lists.cover(&mut entry, &entry_first(copy.translation.spans(old), copy.entry(old[0].start)));
        let function = self.open(entry, self.tree.0[index].start, out);
        let calls = copy.inlined.iter().flat_map(|(&call, all)| all.iter().map(move |one| (call, one))).collect();
        self.copy_children(index, old, &mut Scope { copy, calls, out })?;
        Ok(function)
    }

    /// `old` is the code of the entry at `index`, if it has any.
    fn copy_children(&mut self, index: usize, old: &[Span], scope: &mut Scope<'_, 'a>) -> Result<()> {
        for child in self.tree.children(index) {
            self.copy_entry(child, scope)?;
        }
        for (call, inlined) in scope.calls.extract_if(.., |call| old.iter().any(|span| span.contains(call.0))) {
            self.inlined_call(call, inlined, scope.out)?;
        }
        Ok(())
    }

    fn copy_entry(&mut self, index: usize, scope: &mut Scope<'_, 'a>) -> Result<()> {
        let (old, translation) = (self.tree.0[index], &scope.copy.translation);
        if SHARED.contains(&old.tag()) {
            return Ok(());
        }
        let attributes = self.attributes(index)?;
        if old.has_ranges() {
            let code = code_ranges(self.unit, &attributes)?;
            let Some(new) = scope_code(&code, translation) else { return Ok(()) };
            let mut entry = self.translated(index, true, &attributes, translation)?;
            self.lists.cover(&mut entry, &new);
            let entered = attributes.iter().find(|attribute| attribute.name() == DW_AT_entry_pc);
            let entered = entered.map(|entered| entered.address(self.unit)).transpose()?.flatten();
            let entered = entered.and_then(|addr| translation.entry(addr));
            if let Some(addr) = entered.filter(|&addr| new.iter().any(|span| span.contains(addr))) {
                entry.address(DW_AT_entry_pc, addr);
            }
            return self.write_with_children(index, entry, &code, scope);
        }
        for point in self.points(old.tag(), &attributes, translation)? {
            let mut entry = self.translated(index, old.shape.has_children(), &attributes, translation)?;
            point.into_iter().for_each(|(name, addr)| entry.address(name, addr));
            match old.shape.has_children() {
                true => self.write_with_children(index, entry, &[], scope)?,
                false => self.write(&entry, old.start, scope.out),
            }
        }
        Ok(())
    }

    fn write_with_children(
        &mut self,
        index: usize,
        entry: NewEntry,
        old: &[Span],
        scope: &mut Scope<'_, 'a>,
    ) -> Result<()> {
        let parent = self.open(entry, self.tree.0[index].start, scope.out);
        self.copy_children(index, old, scope)?;
        self.close(parent, scope.out);
        Ok(())
    }

    /// The address attribute of each copy of a call site or a label. Any other entry has one copy, without one.
    fn points(
        &self,
        tag: DwTag,
        attributes: &[Attribute<'a>],
        translation: &Translation,
    ) -> Result<Vec<Option<(DwAt, Addr)>>> {
        let find = |name| attributes.iter().find(|attribute| attribute.name() == name);
        let Some(point) = find(DW_AT_call_return_pc).or(find(DW_AT_call_pc)).or(find(DW_AT_low_pc)) else {
            return Ok(vec![None]);
        };
        let (name, old) = (point.name(), point.address(self.unit)?.unwrap_or_default());
        Ok(if name == DW_AT_call_return_pc || tag == DW_TAG_GNU_call_site {
            translation.copies(old.offset(-1)).map(|call| Some((name, call.end))).collect()
        } else if name == DW_AT_call_pc {
            translation.copies(old).map(|call| Some((name, call.start))).collect()
        } else {
            translation.entry(old).into_iter().map(|addr| Some((name, addr))).collect()
        })
    }

    /// An entry with the attributes that hold no code address, and with translated location lists.
    fn translated(
        &mut self,
        index: usize,
        has_children: bool,
        attributes: &[Attribute<'a>],
        translation: &Translation,
    ) -> Result<NewEntry> {
        let mut entry = NewEntry::new(&self.unit.header, self.tree.0[index].tag(), has_children);
        for attribute in attributes {
            let name = attribute.name();
            if [&PLACES[..], &DISPENSABLE, &[DW_AT_call_return_pc, DW_AT_call_pc]].iter().any(|all| all.contains(&name))
            {
                continue;
            }
            match locations(self.unit, attribute, translation)? {
                Some(list) => _ = self.lists.add_locations(&mut entry, name, &list)?,
                None => entry.keep(attribute, &self.unit.header, &self.context.sections[Kind::Info])?,
            }
        }
        Ok(entry)
    }

    /// Adds what the inlined instances of the function at `index` have in common, in the function's own scope.
    fn add_origin(&mut self, index: usize) -> Result<()> {
        let calls =
            [DW_AT_call_all_calls, DW_AT_call_all_tail_calls, DW_AT_GNU_all_call_sites, DW_AT_GNU_all_tail_call_sites];
        let omitted =
            [&PLACES[..], &calls, &[DW_AT_sibling, DW_AT_frame_base, DW_AT_inline, DW_AT_object_pointer]].concat();
        let (mut origin, mut out) = (self.like(index, false, &omitted)?, Blob::default());
        origin.number(DW_AT_inline, DW_INL_inlined.0.into());
        self.shapes.write(&origin, &mut out);
        let old = self.tree.0[index];
        self.add(Splice::insert(old.after, out).labelled(Label::After(old.start)));
        Ok(())
    }
}

/// The new code of a scope, if it has any.
pub(super) fn scope_code(old: &[Span], translation: &Translation) -> Option<Spans> {
    let new = entry_first(translation.spans(old), translation.entry(old.first()?.start));
    (!new.is_empty()).then_some(new)
}

/// Debuggers take the start of the first range for the entry.
pub(super) fn entry_first(mut spans: Spans, entry: Option<Addr>) -> Spans {
    if let Some((index, entry)) = entry.and_then(|entry| Some((Span::find(&spans, entry, |&span| span)?, entry))) {
        let whole = spans.remove(index);
        spans.insert(0, Span::new(entry, whole.end));
        spans.extend((whole.start < entry).then_some(Span::new(whole.start, entry)));
    }
    spans
}

/// The translation of the location list that `attribute` refers to, if it refers to one.
pub(super) fn locations<'a>(
    unit: Unit<'a>,
    attribute: &Attribute<'a>,
    translation: &Translation,
) -> Result<Option<Vec<(Span, Bytes<'a>)>>> {
    let Some(mut old) = unit.attr_locations(attribute.value())? else { return Ok(None) };
    let mut new = Vec::new();
    while let Some(gimli::LocationListEntry { range, data }) = old.next()? {
        let spans = translation.spans(&[Span::new(Addr(range.begin), Addr(range.end))]);
        new.extend(spans.into_iter().map(|span| (span, data.0)));
    }
    Ok(Some(new))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_range_that_holds_the_entry_is_split_there_and_comes_first() {
        let spans =
            |all: &[(u64, u64)]| all.iter().map(|&(start, end)| Span::new(Addr(start), Addr(end))).collect::<Spans>();
        let code = || spans(&[(0, 10), (20, 30)]);
        assert_eq!(entry_first(code(), Some(Addr(24))), spans(&[(24, 30), (0, 10), (20, 24)]));
        assert_eq!(entry_first(code(), Some(Addr(20))), spans(&[(20, 30), (0, 10)]));
        assert_eq!(entry_first(code(), Some(Addr(15))), code());
    }
}
