//! Adds a sequence for each copy to a line table.

use hotfold_base::{Addr, Span};
use rustc_hash::FxHashMap;

use super::context::Context;
use super::copies::{Copy, Origin};
use super::files::Files;
use super::old_rows;
use crate::dwarf::{LineTable, LineWriter, Row};
use crate::error::Result;
use crate::moves::{CallPart, Mapping, Moves};
use crate::sections::Kind;
use crate::splice::{Splice, Splices};

/// `copies` are sorted by their function, and have their rows. `code` is the unit's old code.
pub(super) fn update(
    context: Context,
    table: &LineTable,
    code: &[Span],
    copies: &[Copy],
    splices: &mut Splices,
) -> Result<()> {
    let mut sequences: Vec<_> =
        copies.iter().map(|copy| (copy.span, copy.rows.iter().map(|row| row.0).collect())).collect();
    sequences.sort_by_key(|sequence: &(_, Vec<_>)| sequence.0);
    add_folded(context.moves, table, code, &mut sequences)?;
    let mut writer = LineWriter::after(table.header, None);
    for row in sequences.into_iter().flat_map(|(span, rows)| rows.into_iter().chain([Row::end(span.end)])) {
        let says_nothing_new = writer.last.map_or(row.ends_sequence, |last| row == last.quiet().at(row.addr));
        if !says_nothing_new {
            writer.add(row);
        }
    }
    let mut changes = vec![Splice::insert(table.program.end, writer.bytes)];
    changes.extend(old_rows::clear_jumps(table, context.moves, copies));
    splices[Kind::Line].extend(changes.into_iter().map(|splice| splice.within(table.length)));
    Ok(())
}

/// Gives the lines of each folded function their places in the copy that it runs in, so that a breakpoint finds them.
///
/// Symbolizers still give the lines of the function that was copied: in one sequence the last row of an address counts,
/// and the ranges of no other unit hold the copy. But GNU addr2line asks any line table that it has read, so a sequence
/// in another unit has all the rows of its function, and ends wherever the copy has other code.
fn add_folded(moves: &Moves, table: &LineTable, code: &[Span], sequences: &mut Vec<(Span, Vec<Row>)>) -> Result<()> {
    let own = sequences.len();
    for &(folded, leader) in code.iter().flat_map(|&span| moves.folded_in(span)) {
        for fragment in moves.fragments_of(Span::sized(leader, 1)) {
            let mappings =
                moves.mappings(fragment, |_| true)?.into_iter().filter(|it| it.is_copy && it.inlined_at.is_none());
            let shifted = |span: Span| Span::sized(folded + (span.start - leader), span.len());
            let moved = |it: Mapping| Mapping { old: shifted(it.old), omitted: shifted(it.omitted), ..it };
            let mappings: Vec<_> = mappings.map(moved).collect();
            let rows_in = |run: &[Mapping]| -> Vec<_> {
                run.iter().flat_map(|&mapping| rows_of(table, mapping)).map(|row| row.0).collect()
            };
            let Ok(index) = sequences[..own].binary_search_by_key(&fragment.span, |sequence| sequence.0) else {
                let runs = mappings.chunk_by(|left, right| left.new.end == right.new.start);
                sequences
                    .extend(runs.map(|run| (Span::new(run[0].new.start, run[run.len() - 1].new.end), rows_in(run))));
                continue;
            };
            let (rows, mut stops) = (&mut sequences[index].1, rows_in(&mappings));
            stops.retain(|stop| stop.is_statement);
            stops.retain(|stop| {
                let here = Span::sized(stop.addr, 1).select(rows, |row| row.addr);
                here.iter().any(|row| row.is_statement)
                    && !here.iter().any(|row| (row.file, row.line) == (stop.file, stop.line))
            });
            rows.splice(0..0, stops);
            rows.sort_by_key(|row| row.addr);
        }
    }
    Ok(())
}

/// Gives `copy` its rows.
pub(super) fn describe<'a>(moves: &Moves, copy: &mut Copy<'a>, files: &mut Files<'_, 'a>) {
    let (own, mut rows) = (files.table, Vec::<(Mapping, Vec<_>)>::new());
    let mut returning = FxHashMap::default();
    for &mapping in &copy.mappings {
        let inlined = mapping.inlined_at.and_then(|call| copy.inlined.get(&call.start)).into_iter().flatten();
        let mut new: Vec<_> =
            match inlined.map(|inlined| inlined.callee).find(|callee| callee.contains(mapping.old.start)) {
                None => rows_of(own, mapping.in_caller()).collect(),
                Some(callee) => {
                    let mut adopted =
                        |row: Row| Row { file: files.adopt(callee, row.file), ends_prologue: false, ..row };
                    rows_of(&callee.lines, mapping).map(|(row, origin)| (adopted(row), origin)).collect()
                }
            };
        if let Some(call) = mapping.inlined_at.filter(|_| mapping.call_part == Some(CallPart::First)) {
            let stops = own.rows_over(Span::sized(call.start, 1)).1.iter().filter(|row| row.is_statement);
            let stops: Vec<_> = stops.map(|row| (row.at(mapping.new.start), (call.start, None))).collect();
            // gdb drops a row without code of its own if the next is in another file. The end of a prologue must stay.
            if stops.last().zip(new.first()).is_some_and(|(stop, first)| stop.0.file != first.0.file) {
                let before = rows.last_mut().filter(|_| stops.iter().any(|stop| stop.0.ends_prologue));
                match before.and_then(|(before, rows)| Some((moves.last_without_store(before)?, rows))) {
                    Some((addr, rows)) => stop_early(&stops, addr, rows),
                    None => _ = returning.insert(call.end, stops.clone()),
                }
            }
            new.splice(0..0, stops);
        }
        rows.push((mapping, new));
    }
    let with_calls = |(mapping, mut rows): (Mapping, Vec<(Row, Origin)>)| {
        let calls = returning.get(&mapping.start()).filter(|_| mapping.inlined_at.is_none());
        calls.into_iter().for_each(|calls| stop_at_next_line(calls, &mut rows));
        rows
    };
    let (mut rows, origins): (Vec<_>, Vec<_>) = rows.into_iter().flat_map(with_calls).unzip();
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
    copy.rows = rows.into_iter().zip(origins).collect();
    let mut places = FxHashMap::<Origin, Addr>::default();
    let mut stops = copy.rows.iter().filter(|row| row.0.is_statement);
    copy.has_duplicates = stops.any(|&(row, origin)| *places.entry(origin).or_insert(row.addr) != row.addr);
}

/// Adds the `lost` rows to the `rows` of a prologue, at its last instruction, which keeps its own line.
fn stop_early(lost: &[(Row, Origin)], addr: Addr, rows: &mut Vec<(Row, Origin)>) {
    let own = rows.last().map(|&(row, origin)| (row.quiet().at(addr), origin));
    rows.extend(lost.iter().map(|&(row, origin)| (row.at(addr), origin)).chain(own));
}

/// Moves the breakpoints of the `lost` rows to the next line in `rows`, as a debugger does for a line without code.
fn stop_at_next_line(lost: &[(Row, Origin)], rows: &mut Vec<(Row, Origin)>) {
    if let Some(index) = rows.iter().position(|row| row.0.is_statement) {
        let next = rows[index].0;
        let moved = lost.iter().filter(|row| row.0.file == next.file && row.0.line != next.line);
        rows.splice(
            index..index,
            moved.map(|&(row, origin)| (Row { ends_prologue: false, ..row.at(next.addr) }, origin)),
        );
    }
}

/// Code that no row covers ends the sequence.
fn rows_of(table: &LineTable, mapping: Mapping) -> impl Iterator<Item = (Row, Origin)> {
    let (before, within) = table.rows_over(mapping.old);
    let (before, within) =
        if mapping.is_copy { (before, within) } else { (within.last().copied().or(before), &[][..]) };
    let uncovered = (before.is_none() && within.is_empty()).then_some(Row::end(mapping.new.start));
    let opening = before.map(Row::quiet).or(uncovered).map(|row| row.at(mapping.old.start));
    let origin = move |row: Row| (row.addr, mapping.inlined_at.map(|call| call.start));
    // The lines that begin at omitted instructions begin here.
    let omitted = if mapping.omitted.is_empty() { &[] } else { table.rows_over(mapping.omitted).1 };
    let omitted =
        omitted.iter().filter(|row| row.is_statement).map(move |&row| (row.at(mapping.new.start), origin(row)));
    omitted.chain(opening.into_iter().chain(within.iter().copied()).map(move |row| {
        // A breakpoint must not stop at each part of a call.
        let once = if mapping.resumes(row.addr) { row.quiet() } else { row };
        (once.at(mapping.translate(Span::sized(row.addr, 1)).start), origin(row))
    }))
}
