//! Keeps call sites matched with their callees.
//!
//! gdb finds the value of an argument at a function's entry, and the frames of tail calls, through the call site. It
//! trusts a site only if its callee starts where the function of the frame does, and a function that has moved has
//! several bodies. So such a site gets a stand-in as its target, which gdb prefers to the origin and others ignore:
//!
//! ```text
//! call_site            origin: f, GNU_call_site_target: ---+
//! dwarf_procedure                                          |    no ranges, so its children's need lie in no scope
//!     dwarf_procedure  <-----------------------------------+    ranges: the first byte of each body of f
//! ```
//!
//! A call through a pointer has an expression for its target instead, which [`pointer_targets`](super::pointer_targets) extends.

use gimli::constants::*;
use hotfold_base::{Addr, Span};
use rustc_hash::FxHashMap;

use super::context::Context;
use super::encode::NewEntry;
use super::locations::sole_register;
use super::pointer_targets::{TARGET, through_entry_jump};
use super::unit::{END, Update};
use crate::dwarf::{Attribute, Declaration, Label, Target, Tree, Unit, Value, attributes};
use crate::error::Result;
use crate::splice::{Blob, Splice};

/// The names that DWARF 5 and GNU's extension give the callee.
const CALLEE: [DwAt; 2] = [DW_AT_call_origin, DW_AT_abstract_origin];

pub(super) fn is_call_site(tag: DwTag) -> bool {
    tag == DW_TAG_call_site || tag == DW_TAG_GNU_call_site
}

pub(super) fn is_tail_call(tree: &Tree, index: usize) -> bool {
    tree.0[index].has(DW_AT_call_tail_call) || tree.0[index].has(DW_AT_GNU_tail_call)
}

fn address<'a>(unit: Unit<'a>, attributes: &[Attribute<'a>], names: &[DwAt]) -> Result<Option<Addr>> {
    let found = attributes.iter().find(|attribute| names.contains(&attribute.name()));
    Ok(found.map(|attribute| attribute.address(unit)).transpose()?.flatten())
}

pub(super) fn return_address<'a>(unit: Unit<'a>, attributes: &[Attribute<'a>]) -> Result<Option<Addr>> {
    address(unit, attributes, &[DW_AT_call_return_pc, DW_AT_low_pc])
}

/// The index of a call site that has something to tell about a callee that may have moved, and that callee if it is known.
pub(super) type MovedCall = (usize, Option<Addr>);

pub(super) fn with_moved_callees<'a>(context: Context, unit: Unit<'a>, tree: &Tree) -> Result<Vec<MovedCall>> {
    let (moves, mut found) = (context.moves, Vec::new());
    for (index, entry) in tree.0.iter().enumerate().filter(|(_, entry)| is_call_site(entry.tag())) {
        if !entry.shape.has_children() && !is_tail_call(tree, index) {
            continue;
        }
        if TARGET.iter().any(|&name| entry.has(name)) {
            found.push((index, None));
            continue;
        }
        let attributes = attributes(unit, entry.start)?;
        let Some(origin) = attributes.iter().find(|attribute| CALLEE.contains(&attribute.name())) else { continue };
        let (start, end) = (address(unit, &attributes, &[DW_AT_call_pc])?, return_address(unit, &attributes)?);
        let ending = end.into_iter().flat_map(|end| moves.targets_before(end));
        let mut targets = start.and_then(|start| moves.target_at(start)).into_iter().chain(ending);
        // A library calls its own exports through stubs.
        let exported = || {
            let referent = origin.referent(unit).filter(|_| !context.exports.is_empty())?;
            let Declaration { name, linkage_name, .. } = Declaration::of(&[unit], referent).ok()?;
            let target = end.and_then(|end| moves.targets_before(end).next());
            let is_local = target.and_then(|it| moves.original.section_at(it)).is_some_and(|it| it.name == b".text");
            context.exports.get(linkage_name.or(name)?).copied().filter(|_| !is_local)
        };
        found.extend(
            targets.find(|&target| moves.has_moved(target)).or_else(exported).map(|callee| (index, Some(callee))),
        );
    }
    Ok(found)
}

impl<'a> Update<'_, 'a> {
    /// Leads each of the `sites` to a stand-in for its callee. Their copies must be made afterwards.
    pub fn redirect_call_sites(&mut self, sites: &[MovedCall]) -> Result<()> {
        sites.iter().filter(|site| site.1.is_none()).try_for_each(|site| self.extend_target(site.0))?;
        let mut direct = sites.iter().filter_map(|&(index, callee)| Some((index, callee?))).peekable();
        if direct.peek().is_none() {
            return Ok(());
        }
        let (root, mut out, mut known) = (self.tree.0[0], Blob::default(), FxHashMap::default());
        self.shapes.write(&NewEntry::new(&self.unit.header, DW_TAG_dwarf_procedure, true), &mut out);
        for (index, callee) in direct {
            let offset = *known.entry(callee).or_insert(out.bytes.len());
            if offset == out.bytes.len() {
                let mut stand_in = NewEntry::new(&self.unit.header, DW_TAG_dwarf_procedure, false);
                let starts = self.context.moves.bodies(callee).into_iter().map(|start| Span::sized(start, 1));
                self.lists.add_ranges(&mut stand_in, &starts.collect::<Vec<_>>());
                self.shapes.write(&stand_in, &mut out);
            }
            let stand_in = Target::New(Label::After(root.start), offset);
            let mut site = self.like(index, self.tree.0[index].shape.has_children(), &[])?;
            site.reference(DW_AT_GNU_call_site_target, stand_in, true);
            self.replace(index, site);
            self.stand_ins.insert(index, stand_in);
        }
        out.bytes.push(END);
        self.last_child = Some(Splice::insert(root.after - 1, out).labelled(Label::After(root.start)));
        Ok(())
    }

    fn extend_target(&mut self, index: usize) -> Result<()> {
        let target = self.attributes(index)?.into_iter().find(|attribute| TARGET.contains(&attribute.name()));
        if let Some((name, Value::Exprloc(old))) = target.map(|target| (target.name(), target.value())) {
            let mut site = self.like(index, self.tree.0[index].shape.has_children(), &[name])?;
            let new = through_entry_jump(self.context.moves, &old.0, self.unit.encoding());
            site.expression(name, &new, &self.unit.header)?;
            self.replace(index, site);
        }
        Ok(())
    }

    /// The call sites of the function at `index`, without those of the functions in it.
    pub fn call_sites(&self, index: usize) -> Vec<usize> {
        let (mut all, mut sites) = (self.tree.descendants(index), Vec::new());
        while let Some(index) = all.next() {
            match self.tree.0[index].tag() {
                DW_TAG_subprogram => all.start = self.tree.descendants(index).end,
                tag => sites.extend(is_call_site(tag).then_some(index)),
            }
        }
        sites
    }

    /// The registers that the call site at `index` passes, each with an expression for its value.
    pub fn arguments(&self, index: usize) -> Result<Vec<(u16, &'a [u8])>> {
        let mut arguments = Vec::new();
        for parameter in self.tree.children(index) {
            let attributes = self.attributes(parameter)?;
            let expression = |names: &[DwAt]| match attributes.iter().find(|it| names.contains(&it.name()))?.value() {
                Value::Exprloc(expression) => Some(expression.0.slice()),
                _ => None,
            };
            let register = expression(&[DW_AT_location]).and_then(|place| sole_register(place, self.unit.encoding()));
            arguments.extend(register.zip(expression(&[DW_AT_call_value, DW_AT_GNU_call_site_value])));
        }
        Ok(arguments)
    }
}
