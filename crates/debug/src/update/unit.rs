//! The update of one unit.

use gimli::constants::*;
use hotfold_base::{Addr, Span, Writer};
use rustc_hash::FxHashSet;

use super::copies::Copy;
use super::encode::{NARROW_REFERENCES, NewEntry, Shapes};
use super::files::Files;
use super::lists::{self, Lists};
use super::{Context, Grown, line_table};
use crate::dwarf::{Attribute, Bytes, Contribution, Dwarf, Field, Header, LineTable, Target, Tree, Unit, Value};
use crate::dwarf::{attributes, code_ranges};
use crate::error::Result;
use crate::moves::{Moves, Spans, merged};
use crate::sections::Kind;
use crate::splice::{Blob, Label, Splice, Splices};

/// A unit that has moved code.
pub(super) struct Source<'a> {
    dwarf: &'a Dwarf<'a>,
    parsed: gimli::Unit<Bytes<'a>>,
    /// Ascending.
    pub code: Spans,
}

impl<'a> Source<'a> {
    pub fn read(dwarf: &'a Dwarf<'a>, header: Header<'a>, moves: &Moves, inlined: &[Addr]) -> Result<Option<Self>> {
        let parsed = dwarf.unit(header)?;
        let (unit, root) = (parsed.unit_ref(dwarf), header.offset().0 + header.root_offset().0);
        let mut code = code_ranges(unit, &attributes(unit, root)?)?;
        code.retain(|span| moves.is_code(span.start));
        let has_moved = |&span: &Span| !moves.fragments_of(span).is_empty() || !span.select(inlined, |&a| a).is_empty();
        Ok(code.iter().any(has_moved).then(|| Self { dwarf, parsed, code: merged(code) }))
    }

    pub fn unit(&self) -> Unit<'_> {
        self.parsed.unit_ref(self.dwarf)
    }

    pub fn update(&'a self, context: Context<'a>) -> Result<(Splices, Grown)> {
        let unit = self.unit();
        let tree = &Tree::read(unit)?;
        let functions = functions(context, unit, tree)?;
        let copies = self.copies(context, &functions)?;
        let mut code: Vec<_> = copies.iter().map(|copy| copy.span).collect();
        code.sort_unstable();

        let lines = LineTable::read(context.sections, unit, |addr| context.moves.is_code(addr))?;
        let mut update = Update::new(context, unit, tree, lines.as_ref())?;
        update.extend_root(&code)?;
        let mut by_extent: Vec<_> = copies.iter().collect();
        by_extent.sort_by_key(|copy| copy.translation.extent().end);
        for (index, old) in &functions {
            update.function(*index, old, &copies_of(&by_extent, old))?;
        }
        if let Some(files) = &mut update.files {
            line_table::update(context, files, &copies, &mut update.splices);
        }
        Ok((update.finish()?, Grown { unit: unit.header.offset().0, code }))
    }

    fn copies(&self, context: Context<'a>, functions: &[(usize, Spans)]) -> Result<Vec<Copy<'a>>> {
        let mut owners: Vec<_> =
            functions.iter().flat_map(|(_, all)| all.iter().map(move |&span| (span, all))).collect();
        owners.sort_unstable();
        let copies = self.code.iter().flat_map(|&span| context.moves.fragments_of(span)).map(|fragment| {
            let own =
                Span::find(&owners, fragment.function, |owner| owner.0).map_or(&self.code, |index| owners[index].1);
            let pieces = context.moves.pieces(fragment, |addr| own.iter().any(|span| span.contains(addr)))?;
            Ok(Copy::new(fragment.span, fragment.function, pieces, context.callees))
        });
        copies.collect()
    }
}

/// The index of each function that has code, and that code.
fn functions<'a>(context: Context, unit: Unit<'a>, tree: &Tree) -> Result<Vec<(usize, Spans)>> {
    let with_code = |index: usize| {
        let mut code = code_ranges(unit, &attributes(unit, tree.0[index].start)?)?;
        code.retain(|span| context.moves.is_code(span.start));
        Ok((index, code))
    };
    tree.functions().map(with_code).collect()
}

/// The copies that hold any of `old`. `copies` are sorted by the end of what they stand for.
fn copies_of<'c, 'a>(copies: &[&'c Copy<'a>], old: &[Span]) -> Vec<&'c Copy<'a>> {
    let overlapping = old.iter().flat_map(|&span| {
        let rest = copies[copies.partition_point(|copy| copy.translation.extent().end <= span.start)..].iter();
        rest.take_while(move |copy| copy.function < span.end || copy.translation.extent().start < span.end)
            .filter(move |copy| copy.translation.pieces_over(span).next().is_some())
    });
    let mut found: Vec<_> = overlapping.copied().collect();
    found.sort_by_key(|copy| copy.span);
    found.dedup_by_key(|copy| copy.span);
    found
}

/// The changes to a unit, as they accumulate.
pub(super) struct Update<'t, 'a> {
    pub context: Context<'a>,
    pub unit: Unit<'a>,
    pub tree: &'t Tree<'a>,
    pub shapes: Shapes,
    pub lists: Lists<'a>,
    /// None if the unit has no line table.
    pub files: Option<Files<'t, 'a>>,
    pub splices: Splices,
    /// The offsets of the entries, and of the parts of range lists, that have been replaced.
    pub replaced: FxHashSet<(Kind, usize)>,
    header: Contribution<'a>,
}

impl<'t, 'a> Update<'t, 'a> {
    fn new(context: Context<'a>, unit: Unit<'a>, tree: &'t Tree<'a>, lines: Option<&'t LineTable<'a>>) -> Result<Self> {
        let abbreviations = context.sections.reader(Kind::Abbrev, unit.header.debug_abbrev_offset().0)?.rest();
        Ok(Self {
            context,
            unit,
            tree,
            shapes: Shapes::new(abbreviations, |code| unit.unit.abbreviations.get(code))?,
            lists: Lists::new(context, unit, tree)?,
            files: lines.map(|lines| Files::new(unit, lines)),
            splices: Splices::default(),
            replaced: FxHashSet::default(),
            header: Contribution::at(&context.sections[Kind::Info], unit.header.offset().0)?,
        })
    }

    pub fn attributes(&self, index: usize) -> Result<Vec<Attribute<'a>>> {
        attributes(self.unit, self.tree.0[index].start)
    }

    /// An entry like the one at `index`, with those of its attributes that are not `omitted`.
    pub fn like(&self, index: usize, has_children: bool, omitted: &[DwAt]) -> Result<NewEntry> {
        let mut entry = NewEntry::new(&self.unit.header, self.tree.0[index].tag(), has_children);
        for attribute in self.attributes(index)?.iter().filter(|attribute| !omitted.contains(&attribute.name())) {
            entry.keep(attribute, &self.unit.header, &self.context.sections[Kind::Info])?;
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
        self.shapes.write(entry, &mut bytes);
        self.replace_bytes(index, bytes);
    }

    pub fn add(&mut self, splice: Splice) {
        self.splices[Kind::Info].push(splice.within(self.header.length));
    }

    fn extend_root(&mut self, code: &[Span]) -> Result<()> {
        let old = self.attributes(0)?;
        let list = old.iter().find(|attribute| attribute.name() == DW_AT_ranges).map(Attribute::value);
        match list {
            _ if code.is_empty() => {}
            // readelf objects to a DWARF 4 list that nothing refers to, so this one grows in place.
            Some(Value::RangeListsRef(offset)) if self.unit.header.version() < 5 => {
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
                let mut root = self.like(0, self.tree.0[0].shape.has_children(), &[DW_AT_high_pc, DW_AT_ranges])?;
                self.lists.add_ranges(&mut root, &[&code_ranges(self.unit, &old)?, code].concat());
                self.replace(0, root);
            }
        }
        Ok(())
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

    fn finish(mut self) -> Result<Splices> {
        self.widen_references()?;
        let Self { context, unit, shapes, lists, files, mut splices, header, .. } = self;
        let label = Label::Unit(header.start);
        lists.finish(context, &mut splices)?;
        files.map_or(Ok(()), |files| files.finish(context.sections, &mut splices))?;
        if let Some(table) = shapes.finish() {
            splices[Kind::Abbrev].push(Splice::insert(context.sections[Kind::Abbrev].len(), table).labelled(label));
            let at = header.reader.position() + if unit.header.version() >= 5 { 4 } else { 2 };
            let (field, mut offset) = (Field::fixed(at, header.length.size), Blob::default());
            offset.link(field.size, Kind::Abbrev, Target::New(label, 0), None);
            splices[Kind::Info].push(Splice::replace(field.range(), offset));
        }
        Ok(splices)
    }
}
