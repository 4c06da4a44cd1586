//! kCFI: what the kernel rewrites around a retpoline site and before a function must be there in a copy too, and every
//! preamble that a pointer can lead to must get the hash that its callers get.

use std::collections::HashSet;

use hotfold_base::{Addr, Span};
use hotfold_records::RunKind;

use super::{Kernel, relative};
use crate::{Error, Rule, require};

/// How far before a retpoline site the kernel looks for a check, and before a sealed function for a preamble.
const CHECK_SIZE: i64 = 14;
const PREAMBLE_SIZE: u64 = 16;

/// Returns the spans that may have changed.
pub(super) fn check(kernel: &Kernel) -> Result<Vec<Span>, Error> {
    let (input, output) = (kernel.files.input, kernel.files.output);
    let table = kernel.old_names.span("__cfi_sites", "__cfi_sites_end");
    if table.is_empty() {
        return Ok(Vec::new());
    }
    let named = |image: &hotfold_elf::Image, table: Span| {
        let entries = image.read(table).unwrap_or_default().chunks(4).zip(0..);
        entries.map(|(entry, index)| relative(entry, table.start + 4 * index)).collect::<Vec<_>>()
    };
    for site in named(output, kernel.old_names.span("__retpoline_sites", "__retpoline_sites_end")) {
        let with_check = Span::new(site.offset(-CHECK_SIZE), site + 1);
        let is_whole =
            kernel.run_holding(site).is_none_or(|run| run.kind == RunKind::Copy && run.span.covers(with_check));
        require(is_whole, site, Rule::Entry)?;
    }

    let is_sealed = |function| kernel.files.kernel.is_some_and(|sites| sites.is_sealed(function));
    let sealed = kernel.prefixes.keys().filter(|&&function| is_sealed(function));
    let optional: HashSet<Addr> = sealed.map(|&function| kernel.prefix(function).start).collect();
    let (old, mut changed) = (HashSet::<Addr>::from_iter(named(input, table)), vec![table]);
    let mut needed: HashSet<_> = old.difference(&optional).copied().collect();
    let mut sealed_copies = HashSet::new();
    for fragment in kernel.fragments {
        let prefix = kernel.prefix(fragment.function);
        if is_sealed(fragment.function) {
            require(prefix.len() >= PREAMBLE_SIZE, fragment.function, Rule::Retired)?;
        }
        if old.contains(&prefix.start) && !is_sealed(fragment.function) {
            needed.insert(kernel.with_prefix(fragment).start);
        } else if old.contains(&prefix.start) {
            let hash = Span::sized(prefix.start + 1, 4);
            require(output.integer(hash.start, 4) == Some(0), hash.start, Rule::Retired)?;
            changed.push(hash);
            sealed_copies.insert(kernel.with_prefix(fragment).start);
        }
    }
    // A hash that is listed twice would be scrambled twice, and the kernel gives up on one that is zero.
    let mut seen = HashSet::new();
    for preamble in named(output, table) {
        let is_intact = optional.contains(&preamble) && output.integer(preamble + 1, 4) != Some(0);
        let is_known =
            needed.remove(&preamble) || old.contains(&preamble) && is_intact || sealed_copies.contains(&preamble);
        require(is_known && seen.insert(preamble), table.start, Rule::Entry)?;
    }
    require(needed.is_empty(), table.start, Rule::Entry).map(|()| changed)
}
