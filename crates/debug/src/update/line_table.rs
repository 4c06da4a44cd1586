//! Adds a sequence for each copy to a line table.

use hotfold_base::Span;
use rustc_hash::FxHashSet;

use super::context::Context;
use super::copies::Copy;
use super::files::Files;
use super::old_rows;
use crate::dwarf::{LineTable, LineWriter, Row};
use crate::moves::Mapping;
use crate::sections::Kind;
use crate::splice::{Splice, Splices};

/// `copies` are sorted by their function.
pub(super) fn update<'a>(context: Context, files: &mut Files<'_, 'a>, copies: &[Copy<'a>], splices: &mut Splices) {
    let table = files.table;
    let mut writer = LineWriter::after(table.header, None);
    let mut in_order: Vec<_> = copies.iter().collect();
    in_order.sort_by_key(|copy| copy.span);
    in_order.into_iter().for_each(|copy| describe(copy, files, &mut writer));
    let mut changes = vec![Splice::insert(table.program.end, writer.bytes)];
    changes.extend(old_rows::clear_jumps(table, context.moves, copies));
    splices[Kind::Line].extend(changes.into_iter().map(|splice| splice.within(table.length)));
}

fn describe<'a>(copy: &Copy<'a>, files: &mut Files<'_, 'a>, writer: &mut LineWriter) {
    let (own, mut rows) = (files.table, Vec::new());
    // A call may go on in several places: promotion tests, a side exit. A breakpoint must not stop at each.
    let breakpoint_sites: FxHashSet<_> =
        copy.mappings.iter().filter(|it| it.is_breakpoint_site).map(|it| it.old.start).collect();
    for &mapping in &copy.mappings {
        let inlined = mapping.inlined_at.and_then(|call| copy.inlined.get(&call.start)).into_iter().flatten();
        match inlined.map(|inlined| inlined.callee).find(|callee| callee.contains(mapping.old.start)) {
            None => {
                let mapping = mapping.in_caller();
                let is_repeated = !mapping.is_breakpoint_site && breakpoint_sites.contains(&mapping.old.start);
                let once = |row: Row| if is_repeated && row.addr == mapping.new.start { row.quiet() } else { row };
                rows.extend(rows_of(own, mapping).map(once));
            }
            Some(callee) => {
                let adopted = |row: Row| Row { file: files.adopt(callee, row.file), ends_prologue: false, ..row };
                rows.extend(rows_of(&callee.lines, mapping).map(adopted));
            }
        }
    }
    // Else gdb would look for a prologue, and move breakpoints to its end. But it would take the mark for that of the
    // function just before, if that has none.
    if own.marks_prologues && copy.entry(copy.function) != Some(copy.span.start) {
        rows.iter_mut().filter(|row| !row.ends_sequence).take(1).for_each(|row| row.ends_prologue = true);
    }
    // Where it finds no prologue, gdb breaks at the start, on the markers that the entry jump skips.
    if let Some(jump) = copy.sole_entry.filter(|jump| jump.start > copy.function && !own.marks_prologues) {
        let landing = copy.span.start + (jump.start - copy.function);
        let stops = rows.iter_mut().filter(|row| row.addr >= landing && row.is_statement);
        stops.take(1).for_each(|row| row.ends_prologue = true);
    }
    for row in rows.into_iter().chain([Row::end(copy.span.end)]) {
        let says_nothing_new = writer.last.map_or(row.ends_sequence, |last| row == last.quiet().at(row.addr));
        if !says_nothing_new {
            writer.add(row);
        }
    }
}

/// Code that no row covers ends the sequence.
fn rows_of(table: &LineTable, mapping: Mapping) -> impl Iterator<Item = Row> {
    let (before, within) = table.rows_over(mapping.old);
    let (before, within) =
        if mapping.is_copy { (before, within) } else { (within.last().copied().or(before), &[][..]) };
    let uncovered = (before.is_none() && within.is_empty()).then_some(Row::end(mapping.new.start));
    let opening = before.map(Row::quiet).or(uncovered).map(|row| row.at(mapping.new.start));
    opening.into_iter().chain(within.iter().map(move |&row| row.at(mapping.translate(Span::sized(row.addr, 1)).start)))
}
