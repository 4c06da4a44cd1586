//! The rows of an output. The table keeps its length: rows for the copies come from those of the retired originals, and
//! from those that only say that the padding between two functions has no state.

use hotfold_base::{Addr, Span};
use hotfold_isa::Insn;
use hotfold_program::Program;
use hotfold_records::RunKind;

use super::{Orc, Row, State};
use crate::layout::{Moved, MovedCode};
use crate::{Error, Kernel, retire};

const NO_STATE: State = [0; 6];
const WIDEST_PADDING: u64 = 64;

impl Orc {
    /// A row that gives `from` the state of the original's `like`.
    fn row(&self, from: Addr, like: Addr) -> Row {
        let before = &self.rows[..self.rows.partition_point(|row| row.from <= like)];
        Row { from, state: before.last().map_or(NO_STATE, |row| row.state) }
    }

    /// The rows of the output.
    pub fn rebuild(&self, kernel: &Kernel, program: &Program, layout: &MovedCode) -> Result<Vec<Row>, Error> {
        let mut rows = self.rows.clone();
        rows.retain(|row| layout.function_at(row.from).is_none());
        for function in &layout.moved {
            let jumps = retire::jumps(kernel, program, function.old).into_iter().map(|jump| jump.span.start);
            let still_run = jumps.chain([function.old.start, function.old.end]);
            rows.extend(still_run.map(|addr| self.row(addr, addr)));
            self.describe_copy(kernel, function, &mut rows);
        }
        rows.extend(layout.ends().into_iter().map(|end| self.row(end, end)));
        rows.sort_by_key(|row| row.from);

        let followers = rows.iter().skip(1).map(|next| Some(next.from)).chain([None]);
        let holding = rows.iter().zip(followers).filter(|&(row, next)| {
            next.is_none_or(|next| {
                next != row.from && !(row.state == NO_STATE && is_padding(kernel, program, row.from, next))
            })
        });
        let mut rows: Vec<_> = holding.map(|(row, _)| *row).collect();
        rows.dedup_by_key(|row| row.state);
        let last = rows.last().copied().filter(|_| rows.len() <= self.rows.len()).ok_or(Error::NoRoom)?;
        rows.resize(self.rows.len(), last);
        Ok(rows)
    }

    fn describe_copy(&self, kernel: &Kernel, function: &Moved, rows: &mut Vec<Row>) {
        let prefix = kernel.symbols.prefix(function.old.start);
        rows.push(self.row(function.fragment.span.start.offset(-(prefix.len() as i64)), prefix.start));
        for run in &function.runs {
            rows.push(self.row(run.span.start, run.of));
            if run.kind == RunKind::Copy {
                let changes = Span::new(run.of + 1, run.of + run.span.len()).select(&self.rows, |row| row.from);
                rows.extend(changes.iter().map(|row| Row { from: run.span.start + (row.from - run.of), ..*row }));
            }
        }
    }
}

/// Whether only the filler after a function lies from `start` to `end`. Nothing runs there, so any state will do.
fn is_padding(kernel: &Kernel, program: &Program, start: Addr, end: Addr) -> bool {
    let span = Span::new(start, end);
    span.len() < WIDEST_PADDING
        && program.function_at(start.offset(-1)).is_some_and(|id| program.functions[id].span.end == start)
        && !kernel.symbols.any_in(span)
        && retire::unrevised(program, span).iter().all(Insn::is_filler)
}
