//! Adds a sequence for each copy to a line table.

use hotfold_base::{Addr, Span};
use rustc_hash::FxHashSet;

use super::copies::Copy;
use super::files::Files;
use super::{Context, old_rows};
use crate::dwarf::{LineTable, LineWriter, Row};
use crate::moves::Piece;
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
    let repeated = repeated_stops(own, copy);
    let once = |row: Row| Row { is_statement: row.is_statement && !repeated.contains(&(row.addr, row.line)), ..row };
    // An inlined call may start in several places: a guard, the callee's code, a call that was put off. Only the first
    // gets its rows, or a breakpoint would stop at each.
    let mut started = FxHashSet::default();
    for &piece in &copy.pieces {
        let inlined = piece.inlined_at.and_then(|call| Some((call, copy.inlined.get(&call.start)?)));
        match inlined.filter(|(_, inlined)| inlined.callee.contains(piece.old.start)) {
            None => {
                let piece = piece.in_caller();
                let is_repeated =
                    piece.is_copy && copy.inlined.contains_key(&piece.old.start) && !started.insert(piece.old.start);
                rows.extend(
                    rows_of(own, piece, once)
                        .map(|row| if is_repeated && row.addr == piece.new.start { row.quiet() } else { row }),
                );
            }
            Some((call, inlined)) => {
                // The call is gone, but its line may have no other place to stop.
                let opens = piece.new.start == inlined.entry && started.insert(call.start);
                let calls: Vec<_> = own.rows_over(call).1.iter().filter(|_| opens).map(|&row| once(row)).collect();
                let adopted =
                    |row: Row| Row { file: files.adopt(inlined.callee, row.file), ends_prologue: false, ..row };
                let callee: Vec<_> = rows_of(&inlined.callee.lines, piece, |row| row).map(adopted).collect();
                enter_callee(&calls, &callee, piece.new, &mut rows);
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

/// The old address and the line of each row that must no longer be a place to stop.
///
/// gdb breaks at the first row of a line in each scope. The rows of an inlined call come to lie in the callee's scope,
/// so either they or the other rows of their line would stop it a second time.
fn repeated_stops(table: &LineTable, copy: &Copy) -> FxHashSet<(Addr, u32)> {
    let mut repeated = FxHashSet::default();
    for (&call, scope) in copy.inlined.iter().filter_map(|(call, inlined)| Some((call, inlined.scope.get()?))) {
        for stop in table.rows_over(Span::sized(call, 1)).1.iter().filter(|row| row.is_statement) {
            let rows = scope.iter().flat_map(|&span| table.rows_over(span).1);
            let stops = rows.filter(|row| row.is_statement && (row.file, row.line) == (stop.file, stop.line));
            let others: Vec<_> = stops.map(|row| row.addr).filter(|&addr| addr != call).collect();
            let later = if others.iter().all(|&addr| addr > call) { others } else { vec![call] };
            repeated.extend(later.into_iter().map(|addr| (addr, stop.line)));
        }
    }
    repeated
}

/// Adds the rows of an inlined call and those of its `callee`, which both start `code`.
///
/// Of the places to stop that share an address, gdb keeps those of the last file only. So the first bytes get two
/// sequences, one with the places of each file. Both give a symbolizer the same answer.
fn enter_callee(call: &[Row], callee: &[Row], code: Span, rows: &mut Vec<Row>) {
    let call = call.iter().map(|row| row.at(code.start));
    let (opening, rest) = callee.split_at(callee.partition_point(|row| row.addr == code.start));
    let is_hidden_by = |last: &&Row| !last.ends_sequence && call.clone().any(|row| row.file != last.file);
    match opening.last().filter(is_hidden_by) {
        None => rows.extend(call.chain(callee.iter().copied())),
        Some(last) => {
            let end = Row::end(rest.first().map_or(code.end, |row| row.addr));
            rows.extend([Row::end(code.start)].into_iter().chain(call).chain([last.quiet(), end]));
            rows.extend(opening.iter().chain([&end]).chain(rest));
        }
    }
}

/// Code that no row covers ends the sequence. `adjust` sees the rows at their old addresses.
fn rows_of(table: &LineTable, piece: Piece, adjust: impl Fn(Row) -> Row) -> impl Iterator<Item = Row> {
    let (before, within) = table.rows_over(piece.old);
    let (before, within) = if piece.is_copy { (before, within) } else { (within.last().copied().or(before), &[][..]) };
    let uncovered = (before.is_none() && within.is_empty()).then_some(Row::end(piece.new.start));
    let opening = before.map(Row::quiet).or(uncovered).map(|row| row.at(piece.new.start));
    opening
        .into_iter()
        .chain(within.iter().map(move |&row| adjust(row).at(piece.translate(Span::sized(row.addr, 1)).start)))
}
