//! Reads the tables that name instructions.

use hotfold_base::{Addr, Span};
use hotfold_elf::Image;

use super::read::{Names, relative};
use crate::{Error, Require, Rule};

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
    /// Takes it for the trap that ends a check of kCFI, and decodes or replaces that check.
    Checks,
    Seals,
    /// Takes it for the start of a function.
    Names,
}

/// Its bounds, its use, whether its first field is a whole address, and the sizes that an entry may have.
type Format = (&'static str, &'static str, Use, bool, &'static [usize]);

const FORMATS: [Format; 15] = [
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
    ("__start___kcfi_traps", "__stop___kcfi_traps", Use::Checks, false, &[4]),
    ("__ibt_endbr_seal", "__ibt_endbr_seal_end", Use::Seals, false, &[4]),
    ("__start_kprobe_blacklist", "__stop_kprobe_blacklist", Use::Names, true, &[8]),
    ("__start_error_injection_whitelist", "__stop_error_injection_whitelist", Use::Names, true, &[16]),
];

pub(super) struct Table {
    pub usage: Use,
    pub span: Span,
    is_absolute: bool,
    entry_size: usize,
}

pub(super) struct Entry<'a> {
    pub at: Addr,
    pub site: Span,
    pub target: Option<Addr>,
    /// What follows those two.
    pub rest: &'a [u8],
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
        let code = [input.code(), vec![names.span("__relocate_kernel_start", "__relocate_kernel_end")]].concat();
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
            // The check is `mov`, `add` and `je` before the two bytes of the trap.
            let site = if self.usage == Use::Checks {
                Span::new(start.offset(-12), start + 2)
            } else {
                Span::sized(start, length.into())
            };
            Entry { at, site, target, rest: &rest[target.map_or(0, |_| 4)..] }
        });
        entries.collect()
    }
}
