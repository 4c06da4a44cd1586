//! The update of one unit.

use std::ops::Range;
use std::path::PathBuf;

use gimli::constants::*;
use hotfold_base::{Addr, Span, Writer};
use rustc_hash::{FxHashMap, FxHashSet};

use super::context::Context;
use super::encode::{NARROW_REFERENCES, NewEntry, Shapes};
use super::files::Files;
use super::grown::Instance;
use super::home::Home;
use super::lists::{self, Lists};
use crate::dwarf::{Attribute, Contribution, Field, Label, Target, Tree, Unit, Value, attributes, code_ranges};
use crate::error::Result;
use crate::sections::Kind;
use crate::splice::{Blob, Splice, Splices};
use crate::split::{SplitUnit, id_field};

/// Ends a list of children.
pub(super) const END: u8 = 0;

/// An entry that has been written, and whose list of children is open.
pub(super) struct Parent {
    entry: NewEntry,
    bytes: Range<usize>,
}

/// What a skeleton must know of its new split unit.
pub(super) struct Successor {
    pub id: u64,
    /// None if it goes into a package.
    pub file: Option<PathBuf>,
    /// Its range lists, if they have changed and belong in the program.
    pub ranges: Option<Vec<u8>>,
}

/// The changes to a unit, as they accumulate.
pub(super) struct Update<'t, 'a> {
    pub context: Context<'a>,
    pub unit: Unit<'a>,
    pub tree: &'t Tree<'a>,
    pub home: Home,
    pub shapes: Shapes,
    pub lists: Lists<'a>,
    /// None if the unit has no line table.
    pub files: Option<Files<'t, 'a>>,
    pub splices: Splices,
    /// The new entries, if there is an index that must list them.
    pub instances: Vec<Instance>,
    /// The offset of the function that is being copied.
    pub function: usize,
    /// The unit of the entries that are being copied: this one, or that of an inlined callee.
    pub source: Home,
    /// The offsets of the entries, and of the parts of range lists, that have been replaced.
    pub replaced: FxHashSet<(Kind, usize)>,
    /// What the call site with this index gets as its target.
    pub stand_ins: FxHashMap<usize, Target>,
    /// What is added to the root's children, after all else.
    pub last_child: Option<Splice>,
    header: Contribution<'a>,
}

impl<'t, 'a> Update<'t, 'a> {
    /// `split` is the split unit, if `unit` is one.
    pub fn new(context: Context<'a>, unit: Unit<'a>, tree: &'t Tree<'a>, split: Option<&SplitUnit>) -> Result<Self> {
        let home =
            Home { offset: split.map_or(unit.header.offset().0, |split| split.skeleton), is_split: split.is_some() };
        let abbreviations = context.sections.reader(Kind::Abbrev, unit.header.debug_abbrev_offset().0)?.rest();
        Ok(Self {
            context,
            unit,
            tree,
            shapes: Shapes::new(abbreviations, |code| unit.unit.abbreviations.get(code))?,
            lists: Lists::new(context, unit, tree, split)?,
            files: None,
            home,
            splices: Splices::default(),
            instances: Vec::new(),
            function: 0,
            source: home,
            replaced: FxHashSet::default(),
            stand_ins: FxHashMap::default(),
            last_child: None,
            header: Contribution::at(&context.sections[Kind::Info], unit.header.offset().0)?,
        })
    }

    /// The contents of the section that holds the unit.
    pub fn info(&self) -> &'a [u8] {
        &self.context.sections[Kind::Info]
    }

    pub fn attributes(&self, index: usize) -> Result<Vec<Attribute<'a>>> {
        attributes(self.unit, self.tree.0[index].start)
    }

    /// An entry like the one at `index`, with those of its attributes that are not `omitted`.
    pub fn like(&self, index: usize, has_children: bool, omitted: &[DwAt]) -> Result<NewEntry> {
        let mut entry = NewEntry::new(&self.unit.header, self.tree.0[index].tag(), has_children);
        for attribute in self.attributes(index)?.iter().filter(|attribute| !omitted.contains(&attribute.name())) {
            entry.keep(attribute, &self.unit.header, self.info())?;
        }
        Ok(entry)
    }

    /// Replaces the entry at `index`, but not its children, by `bytes`.
    pub fn replace_bytes(&mut self, index: usize, bytes: Blob) {
        let old = self.tree.0[index];
        self.replaced.insert((Kind::Info, old.start));
        self.add(Splice::replace(old.start..old.end, bytes).labelled(Label::Entry(old.start)));
    }

    pub fn replace(&mut self, index: usize, entry: NewEntry) {
        let mut bytes = Blob::default();
        self.shapes.write(&entry, &mut bytes);
        self.replace_bytes(index, bytes);
    }

    /// Appends an instance of the entry at the offset `of` to `out`, which will replace the function being copied.
    pub fn write(&mut self, entry: &NewEntry, of: usize, out: &mut Blob) {
        if self.context.is_indexed {
            let target = Target::New(Label::Entry(self.function), out.bytes.len());
            // Whatever referred to the function now refers to the first of these.
            let is_listed = out.bytes.is_empty();
            self.instances.extend((!is_listed).then_some(Instance { of: (self.source, of), tag: entry.tag, target }));
        }
        self.shapes.write(entry, out);
    }

    /// Like [`write`](Self::write), for an entry whose children follow.
    pub fn open(&mut self, entry: NewEntry, of: usize, out: &mut Blob) -> Parent {
        let start = out.bytes.len();
        self.write(&entry, of, out);
        Parent { entry, bytes: start..out.bytes.len() }
    }

    /// Ends a list of children. LLVM's verifier objects to an empty one.
    pub fn close(&mut self, Parent { entry, bytes }: Parent, out: &mut Blob) {
        if out.bytes.len() > bytes.end {
            out.bytes.push(END);
        } else {
            out.truncate(bytes.start);
            self.shapes.write(&entry.childless(), out);
        }
    }

    pub fn add(&mut self, splice: Splice) {
        self.splices[Kind::Info].push(splice.within(self.header.length));
    }

    /// Adds `code` to the unit. A skeleton comes to stand for `split`.
    pub fn extend_root(&mut self, code: &[Span], split: Option<Successor>) -> Result<()> {
        let old = self.attributes(0)?;
        let list = old.iter().find(|attribute| attribute.name() == DW_AT_ranges).map(Attribute::value);
        match list {
            _ if code.is_empty() && split.is_none() => {}
            // readelf objects to a DWARF 4 list that nothing refers to, so this one grows in place.
            Some(Value::RangeListsRef(offset)) if self.unit.header.version() < 5 && self.unit.dwo_id.is_none() => {
                let (_, end, base) = lists::old_ranges(self.context, self.unit, offset.0)?;
                let mut added = Vec::new();
                if base != Addr(0) {
                    added.u64(u64::MAX);
                    added.u64(0);
                }
                code.iter().for_each(|&span| lists::bounds(self.unit, span, Addr(0), &mut added));
                self.splices[Kind::Ranges].push(Splice::insert(end, added));
            }
            _ => {
                let mut added = NewEntry::new(&self.unit.header, DW_TAG_null, false);
                let mut omitted = split.map(|split| self.lead_to(split, &mut added)).transpose()?.unwrap_or_default();
                omitted.extend([DW_AT_high_pc, DW_AT_ranges]);
                let mut root = self.like(0, self.tree.0[0].shape.has_children(), &omitted)?;
                root.take_attributes(added);
                self.lists.add_ranges(&mut root, &[&code_ranges(self.unit, &old)?, code].concat());
                self.replace(0, root);
            }
        }
        Ok(())
    }

    /// Gives `root` the attributes by which a skeleton finds `split`, and returns their names.
    fn lead_to(&mut self, split: Successor, root: &mut NewEntry) -> Result<Vec<DwAt>> {
        let (is_standard, mut names) = (self.unit.header.version() >= 5, Vec::new());
        if let Some(path) = split.file {
            names.push(if is_standard { DW_AT_dwo_name } else { DW_AT_GNU_dwo_name });
            root.text(names[0], path.as_os_str().as_encoded_bytes());
        }
        if is_standard {
            self.splices[Kind::Info].push(Splice::replace(id_field(self.unit)?, split.id.to_le_bytes().to_vec()));
            return Ok(names);
        }
        names.push(DW_AT_GNU_dwo_id);
        root.word(DW_AT_GNU_dwo_id, split.id);
        if let Some(ranges) = split.ranges {
            let label = Label::After(self.header.start);
            self.splices[Kind::Ranges]
                .push(Splice::insert(self.context.sections[Kind::Ranges].len(), ranges).labelled(label));
            names.push(DW_AT_GNU_ranges_base);
            root.list(DW_AT_GNU_ranges_base, Kind::Ranges, Target::New(label, 0));
        }
        Ok(names)
    }

    /// dwz gives each reference the smallest form that it fits.
    fn widen_references(&mut self) -> Result<()> {
        for (index, entry) in self.tree.0.iter().enumerate() {
            let is_narrow = entry.shape.attributes().iter().any(|spec| NARROW_REFERENCES.contains(&spec.form()));
            if is_narrow && !self.replaced.contains(&(Kind::Info, entry.start)) {
                self.replace(index, self.like(index, entry.shape.has_children(), &[])?);
            }
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<Splices> {
        self.widen_references()?;
        self.last_child.take().into_iter().for_each(|splice| self.add(splice));
        let Self { context, home, unit, shapes, lists, files, mut splices, header, .. } = self;
        let label = Label::Unit(header.start);
        lists.finish(context, &mut splices)?;
        files.map_or(Ok(()), |files| files.finish(context.sections, &mut splices))?;
        let (old_size, end) = (shapes.old_size(), context.sections[Kind::Abbrev].len());
        if let Some(table) = shapes.finish() {
            // In a package, a unit's table must open its part of the section. Type units can share the longer one.
            let old = if home.is_split && old_size == end { 0..end } else { end..end };
            splices[Kind::Abbrev].push(Splice::replace(old, table).labelled(label));
            let at = header.reader.position() + if unit.header.version() >= 5 { 4 } else { 2 };
            let (field, mut offset) = (Field::fixed(at, header.length.size), Blob::default());
            offset.link(field.size, Kind::Abbrev, Target::New(label, 0), None);
            splices[Kind::Info].push(Splice::replace(field.range(), offset));
        }
        Ok(splices)
    }
}
