//! Gives each copy of a USDT probe a note of its own.

use hotfold_base::{Addr, Span};
use hotfold_elf::write::Unloaded;
use hotfold_elf::{Image, Probe};
use hotfold_records::{AddressMap, RunKind};
use rayon::prelude::*;

use crate::addresses::original_address;
use crate::error::Result;

/// The notes for the output that has this `map`; none if `input` has no probes.
///
/// `earlier` is the address map of `input`, if that is an output too.
pub fn probe_notes<'a>(
    input: &Image<'a>,
    earlier: Option<&AddressMap>,
    map: &AddressMap,
) -> Result<Option<Unloaded<'a>>> {
    let Some(&header) = input.section(Probe::SECTION).filter(|section| !section.is_loaded()) else { return Ok(None) };
    let mut probes = input.probes();
    if let Some(earlier) = earlier {
        for probe in &mut probes {
            *probe = probe.at(original_address(earlier, probe.addr)?.addr);
        }
    }
    probes.dedup();
    let mut sites: Vec<_> = probes.iter().map(|probe| probe.addr).collect();
    sites.sort_unstable();
    sites.dedup();
    let copies = copies(&sites, map);

    let mut notes = Vec::new();
    for probe in probes {
        // A breakpoint on a no-op that has become part of a jump would change where that leads.
        let is_intact = Span::find(&map.edits, probe.addr, |edit| edit.span()).is_none();
        let copies = Span::sized(probe.addr, 1).select(&copies, |copy| copy.0).iter().map(|copy| copy.1);
        is_intact.then_some(probe.addr).into_iter().chain(copies).for_each(|addr| probe.at(addr).write(&mut notes));
    }
    Ok(Some(Unloaded { header, bytes: notes.into() }))
}

/// Each of the sorted `sites` with each of its copies, ascending.
fn copies(sites: &[Addr], map: &AddressMap) -> Vec<(Addr, Addr)> {
    let all = map.fragments.par_iter().flat_map_iter(|fragment| fragment.cursor().map_while(|run| run.ok()));
    let copies = all.filter(|run| run.kind == RunKind::Copy).flat_map_iter(|run| {
        let copied = Span::sized(run.of, run.span.len()).select(sites, |&site| site);
        copied.iter().map(move |&site| (site, run.span.start + (site - run.of)))
    });
    let mut copies: Vec<_> = copies.collect();
    copies.sort_unstable();
    copies
}
