//! A copy's lookup in a switch table of its own.

use hotfold_base::Addr;
use hotfold_isa::check::{Loaded, Lookups};
use hotfold_isa::{Flow, Operation, RegSet};
use hotfold_records::OwnTable;

use crate::{Error, Files, Positions, Require, Rule, registers, require};

/// Checks the lookup `new` against the one at `of`, and returns where that one ends.
pub(crate) fn check(positions: &Positions, of: Addr, new: Loaded) -> Result<Addr, Error> {
    let (files, at) = (&positions.files, new.addr);
    let lookups = files.check.lookups(files.old_code(of), new).or_break(at, Rule::Instruction)?;
    let header = lookups.table.offset(-(OwnTable::HEADER_SIZE as i64));
    let table = OwnTable::parse(files.output.bytes_from(header), header).ok().or_break(at, Rule::Lookup)?;
    require(files.output.is_constant(header) && files.input.is_constant(table.original), at, Rule::Lookup)?;

    let changed = changed_at_the_jump(files, at, &lookups)?;
    let mut cases = Vec::new();
    for (&found, index) in table.targets.iter().zip(0..) {
        let entry = files.input.integer(table.original + index * u64::from(lookups.entry.size), lookups.entry.size);
        let expected = lookups.base + (lookups.entry.apply(entry.or_break(at, Rule::Lookup)?) << lookups.shift);
        cases.push((found, expected));
    }
    cases.sort_unstable();
    cases.dedup();
    for (found, expected) in cases {
        positions.require_indirect_successor(at, found, expected)?;
        registers::require_dead(files, at, changed, expected)?;
    }
    Ok(lookups.end)
}

/// Requires that the result goes straight to a jump. Returns the registers that then differ from the original's.
fn changed_at_the_jump(files: &Files, at: Addr, lookups: &Lookups) -> Result<RegSet, Error> {
    let (mut addr, mut changed) = (lookups.end, lookups.writes);
    loop {
        let insn = files.old_insn(addr).or_break(at, Rule::Lookup)?;
        let effect = files.old_effect(&insn);
        if effect.operation == Operation::JumpTo(lookups.result) {
            return Ok(changed);
        }
        require(insn.flow == Flow::Next && !effect.writes.contains(lookups.result), at, Rule::Lookup)?;
        require(!effect.reads.overlaps(changed), at, Rule::LiveRegister(addr))?;
        (addr, changed) = (insn.end(), changed.without(effect.writes));
    }
}
