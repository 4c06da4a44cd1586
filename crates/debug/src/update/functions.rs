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
use rustc_hash::FxHashMap;

use super::call_sites::{is_call_site, is_tail_call, return_address};
use super::copies::Copy;
use super::duplicates::instances;
use super::encode::NewEntry;
use super::locations::{Location, Own, from_frame_address, sole_register};
use super::pointer_targets::{TARGET, through_entry_jump};
use super::states;
use super::unit::{END, Parent, Update};
use crate::dwarf::{Attribute, Label, Target, Value, code_ranges};
use crate::error::Result;
use crate::sections::Kind;
use crate::spans::{Spans, difference, holds, intersection, merged};
use crate::splice::{Blob, Splice};

/// The attributes that say where an entry's code is.
pub(super) const PLACES: [DwAt; 4] = [DW_AT_low_pc, DW_AT_high_pc, DW_AT_ranges, DW_AT_entry_pc];
/// The attributes that a copy does without: they count rows or bytes of the old code, or only speed up reading.
const DISPENSABLE: [DwAt; 4] = [DW_AT_sibling, DW_AT_GNU_locviews, DW_AT_GNU_entry_view, DW_AT_start_scope];
/// A copy refers to these where they are.
const SHARED: [DwTag; 5] =
    [DW_TAG_subprogram, DW_TAG_class_type, DW_TAG_structure_type, DW_TAG_union_type, DW_TAG_namespace];

/// The entries for one fragment, as they are written.
struct Writing<'s, 'a> {
    copy: &'s Copy<'a>,
    /// The index of each call site of the function, by its return address. Only if a call is inlined.
    sites: FxHashMap<Addr, usize>,
    /// Where the first copy of each entry is in `out`, by the entry's old offset.
    copied: FxHashMap<usize, usize>,
    out: &'s mut Blob,
}

/// The new code of a scope.
#[derive(Clone, Copy)]
struct Scope<'s> {
    code: &'s [Span],
    /// What the scopes in it may cover: all of the fragment, unless an inlined call around them has several instances.
    bounds: &'s [Span],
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
        let (code, first_links) = (copy.translation.spans(old), (out.links.len(), self.lists.links().len()));
        let mut entry = self.translated(index, true, &attributes, copy, &code)?;
        if hidden {
            entry.flag(DW_AT_external, false);
        }
        self.lists.cover(&mut entry, &entry_first(code.clone(), copy.entry(old[0].start)));
        let function = self.open(entry, self.tree.0[index].start, out);
        let (mut writing, sites) =
            (Writing { copy, sites: FxHashMap::default(), copied: FxHashMap::default(), out }, self.call_sites(index));
        for &site in sites.iter().filter(|_| !copy.inlined.is_empty()) {
            writing.sites.extend(return_address(self.unit, &self.attributes(site)?)?.map(|end| (end, site)));
        }
        self.copy_children(index, old, Scope { code: &code, bounds: &[copy.span] }, &mut writing)?;
        for site in sites.into_iter().filter(|&site| !hidden && is_tail_call(self.tree, site)) {
            self.copy_tail_call(site, &mut writing)?;
        }

        // A pointer without a location, or the bound of an array, names the variable that holds its value.
        let links = writing.out.links[first_links.0..].iter_mut().chain(&mut self.lists.links()[first_links.1..]);
        for link in links.filter(|link| link.section == Kind::Info && link.field.size >= 4) {
            if let Target::Old(old) = link.target
                && let Some(&new) = writing.copied.get(&old)
            {
                link.target = Target::New(Label::Entry(self.function), new);
            }
        }
        Ok(function)
    }

    /// `old` is the code of the entry at `index`, if it has any. Returns the new code that the children cover.
    fn copy_children(
        &mut self,
        index: usize,
        old: &[Span],
        scope: Scope,
        writing: &mut Writing<'_, 'a>,
    ) -> Result<Spans> {
        let mut taken = Spans::new();
        for child in self.tree.children(index) {
            taken.extend(self.copy_entry(child, scope, writing)?);
        }
        if old.is_empty() {
            return Ok(taken);
        }
        let (copy, own) = (writing.copy, difference(scope.code, &merged(taken)));
        let mut inlined_code = Spans::new();
        let calls = merged(old.into()).into_iter().flat_map(|span| copy.inlined.range(span.start..span.end));
        for (&call, inlined) in calls.flat_map(|(call, all)| all.iter().map(move |inlined| (call, inlined))) {
            let code = intersection(&inlined.translation.spans(&inlined.callee.code), &own);
            // After a tail call or a promotion, the arguments may be those of another function.
            let is_direct = self.context.moves.target_at(call) == Some(inlined.callee.code[0].start);
            let site = inlined.translation.mappings_over(inlined.translation.extent()).find_map(|it| it.inlined_at);
            let site = site.and_then(|call| writing.sites.get(&call.end)).filter(|_| is_direct);
            let arguments = site.map(|&site| self.arguments(site)).transpose()?.unwrap_or_default();
            inlined_code.extend(code.iter().copied());
            self.inlined_call(call, (copy, inlined, &arguments), code, writing.out)?;
        }
        self.add_duplicated_stops(copy, &difference(&own, &merged(inlined_code)), writing.out);
        Ok(scope.code.into())
    }

    /// Returns the new code that the copies of the entry at `index` cover.
    fn copy_entry(&mut self, index: usize, scope: Scope, writing: &mut Writing<'_, 'a>) -> Result<Spans> {
        let (old, copy) = (self.tree.0[index], writing.copy);
        if SHARED.contains(&old.tag()) || is_tail_call(self.tree, index) {
            return Ok(Spans::new());
        }
        let attributes = self.attributes(index)?;
        if old.has_ranges() {
            return self.copy_scope(index, &attributes, scope, writing);
        }
        let find = |name| attributes.iter().find(|attribute| attribute.name() == name);
        let Some(point) = find(DW_AT_call_return_pc).or(find(DW_AT_call_pc)).or(find(DW_AT_low_pc)) else {
            let entry = self.translated(index, old.shape.has_children(), &attributes, copy, scope.code)?;
            return self.write_with_children(index, entry, &[], scope, writing);
        };
        // Each copy of a call site or of a label: its code, and the address that names it.
        let (name, addr) = (point.name(), point.address(self.unit)?.unwrap_or_default());
        let points: Vec<_> = match name {
            DW_AT_call_pc => copy.translation.copies(addr).map(|call| (call.start, call.start)).collect(),
            _ if is_call_site(old.tag()) => {
                copy.translation.copies(addr.offset(-1)).map(|call| (call.end.offset(-1), call.end)).collect()
            }
            _ => copy.translation.entry(addr).map(|addr| (addr, addr)).into_iter().collect(),
        };
        for (byte, addr) in points.into_iter().filter(|point| holds(scope.bounds, point.0)) {
            let code = &[Span::sized(byte, 1)];
            let mut entry = self.translated(index, old.shape.has_children(), &attributes, copy, code)?;
            entry.address(name, addr);
            self.write_with_children(index, entry, &[], Scope { code, ..scope }, writing)?;
        }
        Ok(Spans::new())
    }

    fn copy_scope(
        &mut self,
        index: usize,
        attributes: &[Attribute<'a>],
        outer: Scope,
        writing: &mut Writing<'_, 'a>,
    ) -> Result<Spans> {
        let (old, translation) = (code_ranges(self.unit, attributes)?, &writing.copy.translation);
        let Some(start) = old.first().map(|first| first.start) else { return Ok(Spans::new()) };
        let all = intersection(&translation.spans(&old), outer.bounds);
        let is_call = self.tree.0[index].tag() == DW_TAG_inlined_subroutine;
        let entries = translation.copies(start).map(|copy| copy.start).filter(|_| is_call);
        let instances = instances(all.clone(), entries);
        let entered = attributes.iter().find(|attribute| attribute.name() == DW_AT_entry_pc);
        let entered = entered.map(|entered| entered.address(self.unit)).transpose()?.flatten();
        for (code, first) in &instances {
            let mut entry = self.translated(index, true, attributes, writing.copy, code)?;
            self.lists.cover(&mut entry, &entry_first(code.clone(), first.or(translation.entry(start))));
            let copies = entered
                .into_iter()
                .flat_map(|old| translation.copies(old).map(|it| it.start).chain(translation.entry(old)));
            copies.filter(|&addr| holds(code, addr)).take(1).for_each(|addr| entry.address(DW_AT_entry_pc, addr));
            let bounds = if instances.len() > 1 { code } else { outer.bounds };
            self.write_with_children(index, entry, &old, Scope { code, bounds }, writing)?;
        }
        Ok(all)
    }

    /// gdb shows the frame of a tail call only if one chain of sites leads to the callee. So the copy that calls enter
    /// has each site of the function once, at its old address; and gdb ignores the old body's site for that address.
    fn copy_tail_call(&mut self, index: usize, writing: &mut Writing<'_, 'a>) -> Result<()> {
        let (attributes, has_children) = (self.attributes(index)?, self.tree.0[index].shape.has_children());
        let mut entry = self.translated(index, has_children, &attributes, writing.copy, &[])?;
        for address in
            attributes.iter().filter(|it| [DW_AT_call_return_pc, DW_AT_call_pc, DW_AT_low_pc].contains(&it.name()))
        {
            entry.keep(address, &self.unit.header, self.info())?;
        }
        self.write_with_children(index, entry, &[], Scope { code: &[], bounds: &[] }, writing).map(drop)
    }

    fn write_with_children(
        &mut self,
        index: usize,
        entry: NewEntry,
        old: &[Span],
        scope: Scope,
        writing: &mut Writing<'_, 'a>,
    ) -> Result<Spans> {
        let original = self.tree.0[index];
        writing.copied.entry(original.start).or_insert(writing.out.bytes.len());
        if !original.shape.has_children() && !original.has_ranges() {
            self.write(&entry, original.start, writing.out);
            return Ok(Spans::new());
        }
        let parent = self.open(entry, original.start, writing.out);
        let taken = self.copy_children(index, old, scope, writing)?;
        self.close(parent, writing.out);
        Ok(taken)
    }

    /// Adapts the expressions of this unit's functions.
    pub fn own(&self) -> Own {
        Own { encoding: self.unit.encoding(), stack_pointer: self.context.moves.isa.conventions().dwarf_stack_pointer }
    }

    /// The frame base for `copy`, if `old` will not do. clang's is a register, and the canonical frame address is safer.
    fn frame_base(&self, old: &[u8], copy: &Copy) -> Option<Vec<u8>> {
        let register = sole_register(old, self.unit.encoding());
        let register = register.filter(|&register| copy.states.changes(register, self.own().stack_pointer))?;
        states::frame_base(self.context.moves, copy.function, register).map(from_frame_address)
    }

    /// An entry with the attributes that hold no code address, and with locations that hold in `code`.
    fn translated(
        &mut self,
        index: usize,
        has_children: bool,
        attributes: &[Attribute<'a>],
        copy: &Copy,
        code: &[Span],
    ) -> Result<NewEntry> {
        let (tag, own) = (self.tree.0[index].tag(), self.own());
        let mut entry = NewEntry::new(&self.unit.header, tag, has_children);
        let is_argument = tag == DW_TAG_call_site_parameter || tag == DW_TAG_GNU_call_site_parameter;
        let omitted = [&PLACES[..], &DISPENSABLE, &[DW_AT_call_return_pc, DW_AT_call_pc]];
        for attribute in attributes.iter().filter(|it| !omitted.iter().any(|all| all.contains(&it.name()))) {
            let name = attribute.name();
            let location = match (name, attribute.value()) {
                // It only says which argument is meant.
                (DW_AT_location, _) if is_argument => None,
                (DW_AT_frame_base, Value::Exprloc(old)) => self.frame_base(&old.0, copy).map(Location::Single),
                _ => Location::of(self.unit, attribute, (&copy.for_locations, &copy.states, code), |old, state| {
                    own.adapt(old, state)
                })?,
            };
            match (location, attribute.value()) {
                (Some(Location::Single(target)), _) if TARGET.contains(&name) => {
                    let target = through_entry_jump(self.context.moves, &target, self.unit.encoding());
                    entry.expression(name, &target, &self.unit.header)?;
                }
                (Some(Location::Single(new)), Value::Exprloc(old)) if new == old.0.slice() => {
                    entry.keep(attribute, &self.unit.header, self.info())?
                }
                // Only a location may be a list.
                (Some(Location::List(_)), Value::Exprloc(_)) if name != DW_AT_location => {}
                (Some(location), _) => _ = self.lists.add_location(&mut entry, name, &location)?,
                (None, _) => entry.keep(attribute, &self.unit.header, self.info())?,
            }
        }
        if let Some(&stand_in) = self.stand_ins.get(&index) {
            entry.reference(DW_AT_GNU_call_site_target, stand_in, true);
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

/// Debuggers take the start of the first range for the entry.
pub(super) fn entry_first(mut spans: Spans, entry: Option<Addr>) -> Spans {
    if let Some((index, entry)) = entry.and_then(|entry| Some((Span::find(&spans, entry, |&span| span)?, entry))) {
        let whole = spans.remove(index);
        spans.insert(0, Span::new(entry, whole.end));
        spans.extend((whole.start < entry).then_some(Span::new(whole.start, entry)));
    }
    spans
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
