//! An added access between an exclusive load and its exclusive store could make that store fail for ever.

use hotfold_base::{Addr, Span};
use hotfold_isa::{Flow, Role};

use crate::{Error, Files, Rule, require};

/// The architecture promises progress only if the two lie within 128 bytes.
const SEARCH_LIMIT: usize = 32;

pub(crate) struct Reservations<'a> {
    pub files: Files<'a>,
    /// Sorted.
    pub exclusive_stores: &'a [Addr],
}

impl Reservations<'_> {
    /// The code at `at` adds an access while the original is at one of `places`. `function` may be unknown, and empty.
    pub fn check(&self, at: Addr, function: Span, mut places: impl Iterator<Item = Addr>) -> Result<(), Error> {
        let stores = if function.is_empty() {
            self.exclusive_stores
        } else {
            function.select(self.exclusive_stores, |&store| store)
        };
        require(stores.is_empty() || places.next().is_none_or(|first| !self.is_held(first)), at, Rule::Reservation)
    }

    /// Whether the original can go from `start` to an exclusive store without an exclusive load.
    fn is_held(&self, start: Addr) -> bool {
        let mut pending = vec![start];
        for _ in 0..SEARCH_LIMIT {
            let Some(insn) = pending.pop().and_then(|addr| self.files.old_insn(addr)) else { break };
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
}
