//! A unit that has moved code or calls some, and the steps of its update.

use std::sync::Arc;

use hotfold_base::{Addr, Span};
use rayon::prelude::*;

use super::call_sites::{MovedCall, is_call_site, with_moved_callees};
use super::callees::{Callee, Callees};
use super::context::{Context, location_tables};
use super::copies::{Breaks, Copy};
use super::files::Files;
use super::grown::{Grown, GrownSplit};
use super::home::Home;
use super::line_table;
use super::unit::{Successor, Update};
use crate::dwarf::{self, Bytes, Dwarf, Header, LineTable, Tree, Unit, attributes, code_ranges, root_attributes};
use crate::error::{Result, of_units};
use crate::moves::Moves;
use crate::sections::{Kind, Sections};
use crate::spans::{Spans, merged};
use crate::splice::{self, Splice, SplicedOffsets, Splices};
use crate::split::{SplitUnit, SplitUnits};

pub(super) struct Source<'a> {
    dwarf: &'a Dwarf<'a>,
    parsed: gimli::Unit<Bytes<'a>>,
    /// Ascending.
    code: Spans,
    /// Whether any of that code has a copy, or runs in one.
    has_moved: bool,
    call_sites: Vec<MovedCall>,
    split: Option<Split<'a>>,
}

struct Split<'a> {
    unit: &'a SplitUnit<'a>,
    location_tables: Vec<(dwarf::Field, usize)>,
    dwarf: Dwarf<'a>,
    parsed: gimli::Unit<Bytes<'a>>,
}

impl<'a> Source<'a> {
    /// None if the unit needs no update.
    pub fn read(
        dwarf: &'a Dwarf<'a>,
        header: Header<'a>,
        split: &'a SplitUnits<'a>,
        context: Context,
        inlined: &[Addr],
    ) -> Result<Option<Self>> {
        let (parsed, moves) = (dwarf.unit(header)?, context.moves);
        let unit = parsed.unit_ref(dwarf);
        let mut code = code_ranges(unit, &root_attributes(unit)?)?;
        code.retain(|span| moves.is_code(span.start));
        let has_moved = code.iter().any(|&span| {
            !moves.fragments_of(span).is_empty() || !moves.folded_in(span).is_empty() || holds_any(&[span], inlined)
        });
        let split = split.of(header.offset().0).map(|split| {
            let (dwarf, parsed) = split.open(dwarf, &parsed)?;
            Result::Ok(Split { unit: split, location_tables: location_tables(&split.sections)?, dwarf, parsed })
        });
        let split = split.transpose()?;
        let entries = split.as_ref().map_or(unit, |split| split.parsed.unit_ref(&split.dwarf));
        // Producers number their abbreviations from 1.
        let has_call_sites =
            (1..).map_while(|code| entries.abbreviations.get(code)).any(|shape| is_call_site(shape.tag()));
        let call_sites = match has_call_sites && !code.is_empty() {
            true => with_moved_callees(context, entries, &Tree::read(entries)?)?,
            false => Vec::new(),
        };
        let is_needed = has_moved || !call_sites.is_empty();
        Ok(is_needed.then(|| Self { dwarf, parsed, code: merged(code), has_moved, call_sites, split }))
    }

    pub fn offset(&self) -> usize {
        self.parsed.header.offset().0
    }

    pub fn unit(&self) -> Unit<'_> {
        self.parsed.unit_ref(self.dwarf)
    }

    /// The unit that holds the entries, which is the split unit if there is one, with its sections and identity.
    pub fn entries(&'a self, sections: &'a Sections<'a>) -> (Unit<'a>, &'a Sections<'a>, Home) {
        let home = Home { offset: self.offset(), is_split: self.split.is_some() };
        match &self.split {
            Some(split) => (split.parsed.unit_ref(&split.dwarf), &split.unit.sections, home),
            None => (self.unit(), sections, home),
        }
    }

    pub fn update(&'a self, context: Context<'a>) -> Result<(Splices, Grown)> {
        let (unit, (inner, _, home)) = (self.unit(), self.entries(context.sections));
        let (tree, split_tree) = (Tree::read(unit)?, home.is_split.then(|| Tree::read(inner)).transpose()?);
        let entries = split_tree.as_ref().unwrap_or(&tree);
        let lines = self.has_moved.then(|| LineTable::read(context.sections, unit, |addr| context.moves.is_code(addr)));
        let lines = lines.transpose()?.flatten();
        let breaks = match &lines {
            Some(lines) if lines.marks_prologues => Breaks::AtMark,
            _ if entries.has_location_lists() => Breaks::AtStart,
            _ => Breaks::ByGuess,
        };
        let with_code = if self.has_moved { functions(context, inner, entries)? } else { Vec::new() };
        let mut copies = self.copies(context, &with_code, breaks)?;
        let mut code: Vec<_> = copies.iter().map(|copy| copy.span).collect();
        code.sort_unstable();

        let mut update = Update::new(context, unit, &tree, None)?;
        update.files = lines.as_ref().map(|lines| Files::new(unit, lines));
        if let Some(files) = &mut update.files {
            copies.iter_mut().for_each(|copy| line_table::describe(context.moves, copy, files));
        }
        let mut grown = Grown { unit: home.offset, code, split: None, instances: Vec::new() };
        if let Some((split_tree, split)) = split_tree.as_ref().zip(self.split.as_ref()) {
            let (sections, location_tables) = (&split.unit.sections, &split.location_tables[..]);
            let mut own =
                Update::new(Context { sections, location_tables, ..context }, inner, split_tree, Some(split.unit))?;
            own.files = update.files.take();
            own.redirect_call_sites(&self.call_sites)?;
            describe(&mut own, &with_code, &copies)?;
            (update.files, grown.instances) = (own.files.take(), std::mem::take(&mut own.instances));
            let addresses = Some(own.lists.new_addresses()).filter(|added| !added.is_empty());
            update.splices[Kind::Addr].extend(addresses.map(|added| Splice::insert(split.unit.addresses.end, added)));

            let mut splices = own.finish()?;
            let layout = SplicedOffsets::new(sections, &mut splices)?;
            let mut new = split.unit.with_changes(inner, splice::apply(sections, &split.dwarf, splices, &layout)?)?;
            let (file, ranges) = (split.unit.new_file(context.directory), new.changed[Kind::Ranges].take());
            update.extend_root(&grown.code, Some(Successor { id: new.id, file, ranges }))?;
            grown.split = Some(GrownSplit { new, start: inner.header.offset().0, layout });
            // A skeleton may repeat the functions, for symbolizers that lack the split unit.
            describe(&mut update, &functions(context, unit, &tree)?, &copies)?;
        } else {
            update.extend_root(&grown.code, None)?;
            update.redirect_call_sites(&self.call_sites)?;
            describe(&mut update, &with_code, &copies)?;
            grown.instances = std::mem::take(&mut update.instances);
        }
        if let Some(lines) = &lines {
            line_table::update(context, lines, &self.code, &copies, &mut update.splices)?;
        }
        Ok((update.finish()?, grown))
    }

    fn copies(&self, context: Context<'a>, functions: &[(usize, Spans)], breaks: Breaks) -> Result<Vec<Copy<'a>>> {
        let mut owners: Vec<_> =
            functions.iter().flat_map(|(_, all)| all.iter().map(move |&span| (span, all))).collect();
        owners.sort_unstable();
        let copies = self.code.iter().flat_map(|&span| context.moves.fragments_of(span)).map(|fragment| {
            let own =
                Span::find(&owners, fragment.function, |owner| owner.0).map_or(&self.code, |index| owners[index].1);
            let mappings = context.moves.mappings(fragment, |addr| own.iter().any(|span| span.contains(addr)))?;
            let copy = Copy::new(context.moves, fragment, mappings, context.callees);
            Ok(copy.entered_by(context.moves.entry_jump(fragment.function), breaks))
        });
        copies.collect()
    }
}

fn holds_any(code: &[Span], addresses: &[Addr]) -> bool {
    code.iter().any(|span| !span.select(addresses, |&addr| addr).is_empty())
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
    let callees_of = |source: &'a Source<'a>| {
        let (skeleton, (unit, own_sections, home), mut callees) = (source.unit(), source.entries(sections), Vec::new());
        let Some(lines) = LineTable::read(sections, skeleton, |addr| moves.is_code(addr))? else {
            return Ok(callees);
        };
        let tree = Arc::new(Tree::read(unit)?);
        for index in tree.functions() {
            let mut code = code_ranges(unit, &attributes(unit, tree.0[index].start)?)?;
            code.retain(|span| moves.is_code(span.start));
            if holds_any(&code, inlined) {
                let own = Tree(tree.0[index..tree.descendants(index).end].to_vec());
                let (info, whole_tree) = (&own_sections[Kind::Info], home.is_split.then(|| tree.clone()));
                callees.push(Callee {
                    unit,
                    home,
                    info,
                    skeleton,
                    tree: own,
                    whole_tree,
                    lines: lines.excerpt(&code),
                    code,
                });
            }
        }
        Ok(callees)
    };
    let found = sources.par_iter().filter(|source| holds_any(&source.code, inlined));
    let found = of_units(found.map(|source| (source.offset(), callees_of(source))).collect())?;
    Ok(Callees::new(found.into_iter().flatten().collect()))
}
