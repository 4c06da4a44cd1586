//! A unit that has moved code, and the steps of its update.

use std::path::Path;

use hotfold_base::{Addr, Span};
use rayon::prelude::*;

use super::callees::{Callee, Callees};
use super::context::{Context, location_tables};
use super::copies::{Breaks, Copy};
use super::files::Files;
use super::grown::Grown;
use super::home::Home;
use super::line_table;
use super::unit::Update;
use crate::dwarf::{self, Bytes, Dwarf, Header, LineTable, Tree, Unit, attributes, code_ranges};
use crate::error::Result;
use crate::moves::{Moves, Spans, merged};
use crate::sections::{Changed, Kind, Sections};
use crate::splice::{self, SplicedOffsets, Splices};
use crate::split::SplitUnit;

pub(super) struct Source<'a> {
    dwarf: &'a Dwarf<'a>,
    parsed: gimli::Unit<Bytes<'a>>,
    /// Ascending.
    pub code: Spans,
    split: Option<Split<'a>>,
}

struct Split<'a> {
    sections: &'a Sections<'a>,
    new_file: Option<&'a Path>,
    location_tables: Vec<(dwarf::Field, usize)>,
    dwarf: Dwarf<'a>,
    parsed: gimli::Unit<Bytes<'a>>,
}

impl<'a> Source<'a> {
    pub fn read(
        dwarf: &'a Dwarf<'a>,
        header: Header<'a>,
        split: &'a [SplitUnit<'a>],
        moves: &Moves,
        inlined: &[Addr],
    ) -> Result<Option<Self>> {
        let parsed = dwarf.unit(header)?;
        let (unit, root) = (parsed.unit_ref(dwarf), header.offset().0 + header.root_offset().0);
        let mut code = code_ranges(unit, &attributes(unit, root)?)?;
        code.retain(|span| moves.is_code(span.start));
        let has_moved = |&span: &Span| !moves.fragments_of(span).is_empty() || !span.select(inlined, |&a| a).is_empty();
        if !code.iter().any(has_moved) {
            return Ok(None);
        }
        let split =
            split.binary_search_by_key(&header.offset().0, |split| split.skeleton).ok().map(|index| &split[index]);
        let split = split.map(|split| Split::read(split, dwarf, &parsed)).transpose()?;
        Ok(Some(Self { dwarf, parsed, code: merged(code), split }))
    }

    pub fn unit(&self) -> Unit<'_> {
        self.parsed.unit_ref(self.dwarf)
    }

    /// The unit that holds the entries, which is the split unit if there is one, with its sections and identity.
    pub fn entries(&'a self, sections: &'a Sections<'a>) -> (Unit<'a>, &'a Sections<'a>, Home) {
        let home = Home { offset: self.parsed.header.offset().0, is_split: self.split.is_some() };
        match &self.split {
            Some(split) => (split.parsed.unit_ref(&split.dwarf), split.sections, home),
            None => (self.unit(), sections, home),
        }
    }

    pub fn update(&'a self, context: Context<'a>) -> Result<(Splices, Grown)> {
        let (unit, (inner, sections, home)) = (self.unit(), self.entries(context.sections));
        let (tree, split_tree) = (Tree::read(unit)?, home.is_split.then(|| Tree::read(inner)).transpose()?);
        let entries = split_tree.as_ref().unwrap_or(&tree);
        let lines = LineTable::read(context.sections, unit, |addr| context.moves.is_code(addr))?;
        let breaks = match &lines {
            Some(lines) if lines.marks_prologues => Breaks::AtMark,
            _ if entries.has_location_lists() => Breaks::AtStart,
            _ => Breaks::ByGuess,
        };
        let with_code = functions(context, inner, entries)?;
        let copies = self.copies(context, &with_code, breaks)?;
        let mut code: Vec<_> = copies.iter().map(|copy| copy.span).collect();
        code.sort_unstable();

        let mut update = Update::new(context, unit, &tree, Home { is_split: false, ..home })?;
        update.files = lines.as_ref().map(|lines| Files::new(unit, lines));
        update.extend_root(&code, self.split.as_ref().and_then(|split| split.new_file))?;
        let mut split = Changed::default();
        if let Some((split_tree, own)) = split_tree.as_ref().zip(self.split.as_ref()) {
            // A skeleton may repeat the functions, for symbolizers that lack the split unit.
            describe(&mut update, &functions(context, unit, &tree)?, &copies)?;
            let context = Context { sections, location_tables: &own.location_tables, ..context };
            let mut split_update = Update::new(context, inner, split_tree, home)?;
            split_update.files = update.files.take();
            describe(&mut split_update, &with_code, &copies)?;
            update.files = split_update.files.take();
            let mut splices = split_update.finish()?;
            let layout = SplicedOffsets::new(sections, &mut splices)?;
            split = splice::apply(sections, &own.dwarf, splices, &layout)?;
        } else {
            describe(&mut update, &with_code, &copies)?;
        }
        if let Some(files) = &mut update.files {
            line_table::update(context, files, &copies, &mut update.splices);
        }
        let instances = std::mem::take(&mut update.instances);
        Ok((update.finish()?, Grown { unit: home.offset, code, split, instances }))
    }

    fn copies(&self, context: Context<'a>, functions: &[(usize, Spans)], breaks: Breaks) -> Result<Vec<Copy<'a>>> {
        let mut owners: Vec<_> =
            functions.iter().flat_map(|(_, all)| all.iter().map(move |&span| (span, all))).collect();
        owners.sort_unstable();
        let copies = self.code.iter().flat_map(|&span| context.moves.fragments_of(span)).map(|fragment| {
            let own =
                Span::find(&owners, fragment.function, |owner| owner.0).map_or(&self.code, |index| owners[index].1);
            let mappings = context.moves.mappings(fragment, |addr| own.iter().any(|span| span.contains(addr)))?;
            let copy = Copy::new(fragment.span, fragment.function, mappings, context.callees);
            Ok(copy.entered_by(context.moves.entry_jump(fragment.function), breaks))
        });
        copies.collect()
    }
}

impl<'a> Split<'a> {
    fn read(unit: &'a SplitUnit<'a>, program: &Dwarf<'a>, skeleton: &gimli::Unit<Bytes<'a>>) -> Result<Self> {
        let (sections, new_file) = (&unit.sections, unit.new_file.as_deref());
        let mut dwarf = sections.dwarf();
        dwarf.make_dwo(program);
        let mut parsed = dwarf.unit(dwarf.unit_header(gimli::DebugInfoOffset(0))?)?;
        parsed.copy_relocated_attributes(skeleton);
        Ok(Self { sections, new_file, location_tables: location_tables(sections)?, dwarf, parsed })
    }
}

fn describe<'a>(update: &mut Update<'_, 'a>, functions: &[(usize, Spans)], copies: &[Copy<'a>]) -> Result<()> {
    let mut by_extent: Vec<_> = copies.iter().collect();
    by_extent.sort_by_key(|copy| copy.translation.extent().end);
    functions.iter().try_for_each(|(index, old)| update.function(*index, old, &copies_of(&by_extent, old)))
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
            .filter(move |copy| copy.translation.mappings_over(span).next().is_some())
    });
    let mut found: Vec<_> = overlapping.copied().collect();
    found.sort_by_key(|copy| copy.span);
    found.dedup_by_key(|copy| copy.span);
    found
}

/// The functions of `sources` that hold any of the `inlined` addresses.
pub(super) fn find_callees<'a>(
    sections: &'a Sections<'a>,
    sources: &'a [Source<'a>],
    moves: &Moves,
    inlined: &[Addr],
) -> Result<Callees<'a>> {
    let holds_one = |spans: &[Span]| spans.iter().any(|span| !span.select(inlined, |&addr| addr).is_empty());
    let found = sources.par_iter().filter(|source| holds_one(&source.code)).map(|source| {
        let (skeleton, (unit, own_sections, home), mut callees) = (source.unit(), source.entries(sections), Vec::new());
        let Some(lines) = LineTable::read(sections, skeleton, |addr| moves.is_code(addr))? else {
            return Ok(callees);
        };
        let tree = Tree::read(unit)?;
        for index in tree.functions() {
            let mut code = code_ranges(unit, &attributes(unit, tree.0[index].start)?)?;
            code.retain(|span| moves.is_code(span.start));
            if holds_one(&code) {
                let own = Tree(tree.0[index..tree.descendants(index).end].to_vec());
                let info = &own_sections[Kind::Info];
                callees.push(Callee { unit, home, info, skeleton, tree: own, lines: lines.excerpt(&code), code });
            }
        }
        Ok(callees)
    });
    let all: Vec<_> = found.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect();
    Ok(Callees::new(all))
}
