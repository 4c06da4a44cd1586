//! The unwinder's table: every byte that can run must have the state of what it stands for.

use hotfold_base::{Addr, Span};
use hotfold_elf::Image;

use super::{Kernel, relative};
use crate::{Error, Rule, each, require};

type State = [u8; 6];

struct Rows(Vec<(Addr, State)>);

impl Rows {
    fn read(image: &Image, [addresses, states]: [Span; 2]) -> Self {
        let [distances, states] = [addresses, states].map(|span| image.read(span).unwrap_or_default());
        let starts =
            distances.chunks(4).zip(0..).map(|(distance, index)| relative(distance, addresses.start + 4 * index));
        Self(starts.zip(states.as_chunks().0.iter().copied()).collect())
    }

    fn at(&self, addr: Addr) -> State {
        self.0[..self.0.partition_point(|row| row.0 <= addr)].last().map(|row| row.1).unwrap_or_default()
    }

    fn starts(&self) -> impl Iterator<Item = Addr> {
        self.0.iter().map(|row| row.0)
    }
}

/// Returns the spans of its two arrays.
pub(super) fn check(kernel: &Kernel) -> Result<[Span; 2], Error> {
    let spans = ["orc_unwind_ip", "orc_unwind"]
        .map(|name| kernel.old_names.span(&format!("__start_{name}"), &format!("__stop_{name}")));
    let [old, new] = [kernel.files.input, kernel.files.output].map(|image| Rows::read(image, spans));
    require(new.starts().is_sorted(), spans[0].start, Rule::Unsorted)?;

    // Between two of these, neither the state of the output changes nor the one that it should have.
    let mut changes: Vec<_> = old.starts().chain(new.starts()).collect();
    changes.extend(kernel.functions.iter().map(|function| function.start));
    changes.extend(kernel.overwritten.iter().flat_map(|(span, _)| [span.start, span.end]));
    changes.extend(kernel.fragments.iter().map(|fragment| kernel.with_prefix(fragment).start));
    changes.extend(kernel.runs.iter().map(|run| run.span.start));
    for (original, copy) in kernel.copied() {
        changes.extend(original.select(&old.0, |row| row.0).iter().map(|row| copy + (row.0 - original.start)));
    }
    changes.sort();
    changes.dedup();
    each(&changes, |&addr| {
        let Some(original) = stands_for(kernel, addr) else { return Ok(()) };
        let is_padding = || original == addr && old.at(addr) == State::default() && is_filler(kernel, addr);
        require(new.at(addr) == old.at(original) || is_padding(), addr, Rule::UnwindRow(original))
    })?;
    Ok(spans)
}

/// None if nothing runs at `addr`, or starts to.
fn stands_for(kernel: &Kernel, addr: Addr) -> Option<Addr> {
    let next = kernel.fragments.get(kernel.fragments.partition_point(|fragment| fragment.span.end <= addr));
    match next.filter(|fragment| kernel.with_prefix(fragment).contains(addr)) {
        Some(copy) if addr < copy.span.start => Some(copy.function.offset(addr.relative_to(copy.span.start))),
        Some(_) => kernel.run_holding(addr).map(|run| run.original(addr)),
        None => (kernel.overwriter(addr).is_none() || kernel.is_redirect(addr)).then_some(addr),
    }
}

fn is_filler(kernel: &Kernel, addr: Addr) -> bool {
    kernel.function_holding(addr).is_none() && kernel.files.new_insn(addr).is_some_and(|insn| insn.is_filler())
}
