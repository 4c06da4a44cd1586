//! Adds a sequence for each copy to a line table, and takes the rows out of the jumps in the old code.

use std::ops::Range;

use hotfold_base::{Addr, Span};
use rustc_hash::FxHashSet;

use super::Context;
use super::copies::Copy;
use super::files::Files;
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
    for (span, rows) in &table.sequences {
        let jumps = span.select(&context.moves.jumps, |jump| jump.start).iter();
        let jumps = jumps.map(|&span| Jump::new(span, copies, table));
        clear_jumps(table, rows.clone(), jumps, &mut changes);
    }
    splices[Kind::Line].extend(changes.into_iter().map(|splice| splice.within(table.length)));
}

fn describe<'a>(copy: &Copy<'a>, files: &mut Files<'_, 'a>, writer: &mut LineWriter) {
    let (own, mut rows) = (files.table, Vec::new());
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
                    rows_of(own, piece)
                        .map(|row| if is_repeated && row.addr == piece.new.start { row.quiet() } else { row }),
                );
            }
            Some((call, inlined)) => {
                // The call is gone, but its line may have no other place to stop.
                let calls = if piece.new.start == inlined.entry && started.insert(call.start) {
                    own.rows_over(call).1
                } else {
                    &[]
                };
                rows.extend(calls.iter().map(|row| row.at(piece.new.start)));
                let adopted =
                    |row: Row| Row { file: files.adopt(inlined.callee, row.file), ends_prologue: false, ..row };
                rows.extend(rows_of(&inlined.callee.lines, piece).map(adopted));
            }
        }
    }
    // Else gdb would look for a prologue, and move breakpoints to its end. But it would take the mark for that of the
    // function just before, if that has none.
    if own.marks_prologues && copy.entry(copy.function) != Some(copy.span.start) {
        rows.iter_mut().take(1).for_each(|row| row.ends_prologue = true);
    }
    for row in rows.into_iter().chain([Row { ends_sequence: true, ..Row::default().at(copy.span.end) }]) {
        let says_nothing_new = writer.last.map_or(row.ends_sequence, |last| row == last.quiet().at(row.addr));
        if !says_nothing_new {
            writer.add(row);
        }
    }
}

/// Code that no row covers ends the sequence.
fn rows_of(table: &LineTable, piece: Piece) -> impl Iterator<Item = Row> {
    let (before, within) = table.rows_over(piece.old);
    let (before, within) = if piece.is_copy { (before, within) } else { (within.last().copied().or(before), &[][..]) };
    let uncovered = (before.is_none() && within.is_empty()).then_some(Row { ends_sequence: true, ..Row::default() });
    let opening = before.map(Row::quiet).or(uncovered).map(|row| row.at(piece.new.start));
    opening.into_iter().chain(within.iter().map(move |row| row.at(piece.translate(Span::sized(row.addr, 1)).start)))
}

/// A jump from old code to new.
struct Jump {
    span: Span,
    /// The start of the function, if this is its entry jump. Markers such as `endbr64` may lie between.
    function: Option<Addr>,
    /// Whether the byte after it belongs to the block that it replaces, and so never runs.
    ends_in_dead_code: bool,
}

impl Jump {
    fn new(span: Span, copies: &[Copy], table: &LineTable) -> Self {
        const MOST_MARKER_BYTES: u64 = 32;
        let before = &copies[..copies.partition_point(|copy| copy.function <= span.start)];
        let own = before.iter().rev().take_while(|copy| Some(copy.function) == before.last().map(|last| last.function));
        let function = before.last().map(|copy| copy.function);
        let function =
            function.filter(|&start| span.start - start <= MOST_MARKER_BYTES && table.row_at(start).is_some());
        let mut pieces = own.flat_map(|copy| copy.translation.pieces_over(Span::sized(span.end, 1)));
        Self { span, function, ends_in_dead_code: pieces.any(|piece| piece.old.start < span.end) }
    }

    /// What takes the place of `rows`, which are those in the jump. `before` is in force up to them.
    ///
    /// A breakpoint inside the jump would change where it leads, and one on it would stop a second time in the copy.
    /// Where they can, the rows move to dead code: without them, a breakpoint for their line would go to its next row,
    /// where the original would not stop.
    fn rows(&self, before: Option<Row>, rows: &[Row]) -> Vec<Row> {
        let opening = rows.iter().rfind(|row| row.addr == self.span.start).map(|row| row.quiet());
        // Two rows for one address tell gdb that there is no prologue to run through when it steps in.
        let mut new: Vec<_> =
            opening.into_iter().chain(opening.filter(|_| self.function == Some(self.span.start))).collect();
        let last = rows.last().copied().or(before).map(|row| row.quiet().at(self.span.end));
        if self.ends_in_dead_code {
            new.extend(rows.iter().map(|row| row.at(self.span.end)));
            new.extend(last.filter(|_| self.function.is_some()).map(|row| Row { ends_prologue: true, ..row }));
        } else {
            new.extend(last.filter(|_| !rows.is_empty()));
        }
        new
    }
}

/// `sequence` gives the indices of a sequence's rows.
fn clear_jumps(
    table: &LineTable,
    sequence: Range<usize>,
    jumps: impl Iterator<Item = Jump>,
    splices: &mut Vec<Splice>,
) {
    let (rows, end) = (&table.rows[..sequence.end - 1], table.rows[sequence.end - 1].addr);
    let first_from = |addr| sequence.start + rows[sequence.start..].partition_point(|row| row.addr < addr);
    let before = |index: usize| (index > sequence.start).then(|| rows[index - 1]);
    let mut changes = Vec::<(Range<usize>, Vec<Row>)>::new();
    for jump in jumps {
        let old = first_from(jump.span.start)..first_from(jump.span.end);
        if let Some(start) = jump.function.filter(|&start| start < jump.span.start) {
            let after = first_from(start + 1);
            let second =
                before(after).filter(|row| row.addr == start && changes.last().is_none_or(|last| last.0.end <= after));
            changes.extend(second.map(|row| (after..after, vec![row.quiet()])));
        }
        let mut new = jump.rows(before(old.start), &rows[old.clone()]);
        new.retain(|row| row.addr < end);
        changes.extend((!old.is_empty() || !new.is_empty()).then_some((old, new)));
    }

    // Opcodes count from the row before, so the row after a change is written again too.
    let mut changes = changes.into_iter().peekable();
    while let Some((mut old, mut new)) = changes.next() {
        while let Some((more_old, more_new)) = changes.next_if(|next| next.0.start == old.end) {
            old.end = more_old.end;
            new.extend(more_new);
        }
        let mut writer = LineWriter::after(table.header, before(old.start));
        new.into_iter().chain([table.rows[old.end]]).for_each(|row| writer.add(row));
        let start = old.start.checked_sub(1).map_or(table.program.start, |previous| table.ends[previous]);
        splices.push(Splice::replace(start..table.ends[old.end], writer.bytes));
    }
}
