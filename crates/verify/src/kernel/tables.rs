//! The tables that name instructions: each entry must name the same one as before, wherever that runs now.

use hotfold_base::{Addr, Span};
use hotfold_elf::Image;
use hotfold_isa::{Flow, Role};
use hotfold_records::RunKind;

use super::{Kernel, Names, relative};
use crate::proof::Prover;
use crate::{Error, Require, Rule, require};

/// What the kernel does with the instruction that an entry names.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Use {
    /// Finds it, or one byte of it.
    Finds,
    /// Goes on at a second address if it faults.
    Recovers,
    /// Turns it from a no-op into a jump to a second address, and back.
    Toggles,
    /// Checks it, and gives it another target or none.
    Aims,
    /// The same, and it must open its function.
    Traces,
    /// Replaces as many bytes as the entry says.
    Replaces,
    Seals,
    /// Takes it for the start of a function.
    Names,
}

/// Its bounds, its use, whether its first field is a whole address, and the sizes that an entry may have.
type Format = (&'static str, &'static str, Use, bool, &'static [usize]);

const FORMATS: [Format; 14] = [
    ("__start___bug_table", "__stop___bug_table", Use::Finds, false, &[8, 12, 16]),
    ("__smp_locks", "__smp_locks_end", Use::Finds, false, &[4]),
    ("__call_sites", "__call_sites_end", Use::Finds, false, &[4]),
    ("__start___ex_table", "__stop___ex_table", Use::Recovers, false, &[12]),
    ("__start___jump_table", "__stop___jump_table", Use::Toggles, false, &[16]),
    ("__start_static_call_sites", "__stop_static_call_sites", Use::Aims, false, &[8]),
    ("__retpoline_sites", "__retpoline_sites_end", Use::Aims, false, &[4]),
    ("__return_sites", "__return_sites_end", Use::Aims, false, &[4]),
    ("__start_mcount_loc", "__stop_mcount_loc", Use::Traces, true, &[8]),
    ("__alt_instructions", "__alt_instructions_end", Use::Replaces, false, &[14, 13, 12]),
    ("__parainstructions", "__parainstructions_end", Use::Replaces, true, &[16]),
    ("__ibt_endbr_seal", "__ibt_endbr_seal_end", Use::Seals, false, &[4]),
    ("__start_kprobe_blacklist", "__stop_kprobe_blacklist", Use::Names, true, &[8]),
    ("__start_error_injection_whitelist", "__stop_error_injection_whitelist", Use::Names, true, &[16]),
];

pub(super) struct Table {
    pub usage: Use,
    span: Span,
    is_absolute: bool,
    entry_size: usize,
}

pub(super) struct Entry<'a> {
    pub at: Addr,
    pub site: Span,
    pub target: Option<Addr>,
    /// What follows those two.
    rest: &'a [u8],
}

impl Table {
    /// Those of the input. The output has them in the same places.
    pub fn all(input: &Image, names: &Names) -> Result<Vec<Self>, Error> {
        let fixed =
            FORMATS.map(|(start, end, usage, is_absolute, sizes)| (names.span(start, end), usage, is_absolute, sizes));
        let constants = names.all.iter().filter_map(|symbol| {
            let name = str::from_utf8(symbol.name).ok()?.strip_prefix("__start_runtime_")?;
            Some((Span::new(symbol.addr, names.addr(&format!("__stop_runtime_{name}"))?), Use::Finds, false, &[4][..]))
        });
        let code = input.code();
        let is_of_code = |table: &Self| {
            table.span.len().is_multiple_of(table.entry_size as u64)
                && table.entries(input).iter().all(|entry| code.iter().any(|code| code.covers(entry.site)))
        };
        let tables = fixed.into_iter().chain(constants).map(|(span, usage, is_absolute, sizes)| {
            let mut tables = sizes.iter().map(|&entry_size| Self { usage, span, is_absolute, entry_size });
            tables.find(is_of_code).or_break(span.start, Rule::Unsupported)
        });
        tables.collect()
    }

    pub fn entries<'a>(&self, image: &Image<'a>) -> Vec<Entry<'a>> {
        let entries = image.read(self.span).unwrap_or_default().chunks_exact(self.entry_size).zip(0..);
        let entries = entries.filter(|(bytes, _)| bytes.iter().any(|&byte| byte != 0)).map(|(bytes, index)| {
            let at = self.span.start + index * self.entry_size as u64;
            let (start, rest) = match bytes.split_first_chunk().filter(|_| self.is_absolute) {
                Some((&address, rest)) => (Addr(u64::from_le_bytes(address)), rest),
                None => (relative(bytes, at), &bytes[4..]),
            };
            let length = match (self.usage, self.entry_size) {
                (Use::Replaces, 16) => bytes[9],
                (Use::Replaces, 14) => bytes[12],
                (Use::Replaces, _) => bytes[10],
                _ => 1,
            };
            let target = matches!(self.usage, Use::Recovers | Use::Toggles).then(|| relative(rest, at + 4));
            Entry { at, site: Span::sized(start, length.into()), target, rest: &rest[target.map_or(0, |_| 4)..] }
        });
        entries.collect()
    }
}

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
