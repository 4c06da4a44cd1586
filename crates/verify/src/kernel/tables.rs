//! The tables that name instructions: each entry must name the same one as before, wherever that runs now.

use hotfold_base::Span;
use hotfold_isa::{Flow, Role};
use hotfold_records::RunKind;

use super::Kernel;
use super::entries::{Entry, Table, Use};
use crate::proof::Prover;
use crate::{Error, Rule, require};

/// Returns the spans of the tables.
pub(super) fn check(kernel: &Kernel) -> Result<Vec<Span>, Error> {
    let tables = Table::all(kernel.files.input, &kernel.old_names)?;
    for table in &tables {
        let [mut old, mut new] = [kernel.files.input, kernel.files.output].map(|image| table.entries(image));
        require(old.len() == new.len(), table.span.start, Rule::Entry)?;
        if matches!(table.usage, Use::Recovers | Use::Traces) {
            require(new.is_sorted_by_key(|entry| entry.site.start), table.span.start, Rule::Unsorted)?;
            old.sort_by_key(|entry| entry.site.start);
            new.sort_by_key(|entry| {
                kernel.run_holding(entry.site.start).map_or(entry.site.start, |run| run.original(entry.site.start))
            });
        } else if let Some((_, new)) = old.iter().zip(&new).find(|(old, new)| old.at != new.at) {
            return Err(Error::Broken { at: new.at, rule: Rule::Entry });
        }
        old.iter().zip(&new).try_for_each(|(old, new)| check_entry(kernel, table.usage, old, new))?;
    }
    Ok(tables.iter().map(|table| table.span).collect())
}

fn check_entry(kernel: &Kernel, usage: Use, old: &Entry, new: &Entry) -> Result<(), Error> {
    let (from, to) = (old.site.start, new.site.start);
    let offset_in_copy = kernel.fragment_holding(to).map(|copy| (from - copy.function, to - copy.span.start));
    let names_it = match kernel.run_holding(to) {
        None if usage == Use::Names => from == to && kernel.fragments.iter().all(|copy| copy.function != from),
        None => from == to && kernel.overwriter(from).is_none(),
        Some(_) if usage == Use::Names => offset_in_copy == Some((0, 0)),
        Some(run) if usage == Use::Toggles => (run.kind, run.of, run.span.start) == (RunKind::Branch, from, to),
        Some(run) => run.kind == RunKind::Copy && run.span.covers(new.site) && run.original(to) == from,
    };
    const MARKER_SIZE: u64 = 4;
    let still_opens = usage != Use::Traces || offset_in_copy.is_none_or(|(old, new)| old > MARKER_SIZE || old == new);
    require(names_it && still_opens && old.rest == new.rest, new.at, Rule::Entry)?;

    let Some((expected, found)) = old.target.zip(new.target) else { return Ok(()) };
    // One handler of faults takes the distance to the next instruction for the length of the faulting one.
    let insn = kernel.files.isa.decode_one(kernel.files.input.bytes_from(from), from);
    if usage == Use::Recovers && insn.is_some_and(|insn| insn.flow == Flow::Next && insn.end() == expected) {
        return require(found - to == expected - from, new.at, Rule::Entry);
    }
    let agrees = |insn: hotfold_isa::Insn| insn.role == Role::Nop || insn.flow == Flow::Jump && insn.target == found;
    require(usage != Use::Toggles || kernel.files.new_insn(to).is_some_and(agrees), new.at, Rule::Entry)?;
    Prover::new(kernel.context).edge(new.at, found, expected)
}
