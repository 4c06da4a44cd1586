//! Finds counters between an exclusive load and its exclusive store, which could make that fail for ever.

use hotfold_base::Addr;
use hotfold_isa::{Flow, Role};
use hotfold_records::{Claim, ClaimKind};

use crate::{Error, Files, Rule, require};

/// The architecture promises progress only if the two lie within 128 bytes.
const SEARCH_LIMIT: usize = 32;

pub(crate) fn check(files: &Files, claims: &[Claim]) -> Result<(), Error> {
    let mut counters = claims.iter().filter(|claim| claim.kind == ClaimKind::Counter);
    counters.try_for_each(|counter| require(!is_held(files, counter.of), counter.span.start, Rule::Reservation))
}

/// Whether the original can go from `start` to an exclusive store without an exclusive load.
fn is_held(files: &Files, start: Addr) -> bool {
    let mut pending = vec![start];
    for _ in 0..SEARCH_LIMIT {
        let Some(insn) = pending.pop().and_then(|addr| files.old_insn(addr)) else { break };
        match insn.role {
            Role::Commits => return true,
            Role::Reserves => continue,
            _ => {}
        }
        pending.extend(matches!(insn.flow, Flow::Jump | Flow::Branch).then_some(insn.target));
        pending.extend(matches!(insn.flow, Flow::Next | Flow::Branch).then_some(insn.end()));
    }
    false
}
