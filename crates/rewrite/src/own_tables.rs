//! The switch tables that copies read in place of the original's.

use hotfold_base::{Addr, OutputAddr, Span};
use hotfold_elf::write::ReadOnly;
use hotfold_isa::Target;
use hotfold_program::Program;
use hotfold_records::OwnTable;
use rustc_hash::FxHashMap;

use crate::error::Error;
use crate::fragment::Fragment;
use crate::placement::Placement;

/// Adds the tables that `fragments` use. Returns the address of each one's entries, by the address of its lookup.
pub(crate) fn add(
    program: &Program,
    fragments: &[Fragment],
    placement: &Placement,
    read_only: &mut ReadOnly,
) -> Result<FxHashMap<Addr, OutputAddr>, Error> {
    let (mut section, mut addresses) = (Vec::new(), FxHashMap::default());
    if program.isa.short_reach().is_none() {
        return Ok(addresses);
    }
    for fixup in fragments.iter().flat_map(|fragment| &fragment.code.fixups) {
        if let Target::OwnTable(at) = fixup.target
            && let [lookup] = program.lookups_in(Span::sized(at, 1))
            && !addresses.contains_key(&at)
        {
            let targets = lookup.targets.iter().map(|&old| placement.destination(old).0).collect();
            let (table, addr) =
                (OwnTable { original: lookup.table, targets }, read_only.next_addr() + section.len() as u64);
            section.extend(table.encode(addr).ok_or(Error::OutOfReach { from: addr, to: at })?);
            addresses.insert(at, OutputAddr(addr + OwnTable::HEADER_SIZE));
        }
    }
    read_only.add(OwnTable::SECTION, section);
    Ok(addresses)
}
