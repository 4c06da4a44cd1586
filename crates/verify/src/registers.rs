//! Finds registers that added code changes and the program then reads.
//!
//! It follows direct control flow for a limited distance, and assumes the best of calls, returns and indirect jumps.

use hotfold_base::Addr;
use hotfold_isa::check::Far;
use hotfold_isa::{Flow, RegSet};

use crate::{Error, Files, Rule, require};

/// How many instructions a search looks at, on all paths together.
const SEARCH_LIMIT: usize = 64;

/// Requires that the original, from `start` on, reads none of the registers that the code at `at` has `changed`.
pub(crate) fn require_dead(files: &Files, at: Addr, changed: RegSet, start: Addr) -> Result<(), Error> {
    let mut pending = vec![(start, changed)];
    for _ in 0..SEARCH_LIMIT {
        let Some((addr, changed)) = pending.pop() else { break };
        let Some(insn) = files.old_insn(addr) else { continue };
        let effect = files.old_effect(&insn);
        require(insn.flow == Flow::Trap || !effect.reads.overlaps(changed), at, Rule::LiveRegister(addr))?;
        let left = changed.without(effect.writes);
        if !left.is_empty() {
            pending.extend(matches!(insn.flow, Flow::Jump | Flow::Branch).then_some((insn.target, left)));
            pending.extend(matches!(insn.flow, Flow::Next | Flow::Branch).then_some((insn.end(), left)));
        }
    }
    Ok(())
}

/// Checks what the far jump at `at` does besides going to code that stands for `to`.
pub(crate) fn check_far(files: &Files, at: Addr, far: &Far, to: Addr) -> Result<(), Error> {
    require(!if far.is_return { files.guards.returns } else { files.guards.targets }, at, Rule::Guarded)?;
    require_dead(files, at, RegSet::of(far.through), to)
}
