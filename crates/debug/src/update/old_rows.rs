//! Takes the rows of a line table out of the jumps that hotfold has put in the old code.

use std::ops::Range;

use hotfold_base::{Addr, Span};

use super::copies::Copy;
use crate::dwarf::{LineTable, LineWriter, Row};
use crate::moves::Moves;
use crate::splice::Splice;

/// `copies` are sorted by their function.
pub(super) fn clear_jumps(table: &LineTable, moves: &Moves, copies: &[Copy]) -> Vec<Splice> {
    let mut splices = Vec::new();
    for (code, rows) in &table.sequences {
        let jumps = code.select(&moves.jumps, |jump| jump.start).iter();
        clear_sequence(
            table,
            rows.clone(),
            jumps.map(|&jump| Jump::new(jump, code.start, moves, copies)),
            &mut splices,
        );
    }
    splices
}

/// A jump from old code to new.
struct Jump {
    /// It includes the markers before an entry jump, unless they need a breakpoint of their own.
    span: Span,
    /// The start of the function, if this is its entry jump.
    function: Option<Addr>,
    /// Whether the byte after it belongs to the block that it replaces, and so never runs.
    ends_in_dead_code: bool,
}

impl Jump {
    /// `floor` is the start of its sequence.
    fn new(jump: Span, floor: Addr, moves: &Moves, copies: &[Copy]) -> Self {
        let before = &copies[..copies.partition_point(|copy| copy.function <= jump.start)];
        let own = before.iter().rev().take_while(|copy| Some(copy.function) == before.last().map(|last| last.function));
        let function = before.last().map(|copy| copy.function);
        let function = function.filter(|&start| start >= floor && moves.entry_jump(start) == Some(jump));
        let start = function.filter(|_| own.clone().any(|copy| copy.sole_entry == Some(jump)));
        let span = Span::new(start.unwrap_or(jump.start), jump.end);
        let mut mappings = own.flat_map(|copy| copy.translation.mappings_over(Span::sized(span.end, 1)));
        Self { span, function, ends_in_dead_code: mappings.any(|mapping| mapping.old.start < span.end) }
    }

    /// What takes the place of `rows`, which are those in the jump. `before` is in force up to them.
    ///
    /// A breakpoint inside the jump would change where it leads, and one on it would stop a second time in the copy.
    /// Where they can, the rows move to dead code: without them, a breakpoint for their line would go to its next row,
    /// where the original would not stop.
    fn rows(&self, before: Option<Row>, rows: &[Row]) -> Vec<Row> {
        let is_entry = self.function == Some(self.span.start);
        let opening = rows.iter().rfind(|row| row.addr == self.span.start).map(|row| row.quiet());
        // Two rows for one address tell gdb that there is no prologue to run through when it steps in.
        let mut new: Vec<_> = opening.into_iter().chain(opening.filter(|_| is_entry)).collect();
        let last = rows.last().copied().or(before).map(|row| row.quiet().at(self.span.end));
        if self.ends_in_dead_code {
            new.extend(rows.iter().map(|row| row.at(self.span.end)));
            new.extend(last.filter(|_| is_entry).map(|row| Row { ends_prologue: true, ..row }));
        } else {
            new.extend(last.filter(|_| !rows.is_empty()));
        }
        new
    }
}

/// `sequence` gives the indices of a sequence's rows.
fn clear_sequence(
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
