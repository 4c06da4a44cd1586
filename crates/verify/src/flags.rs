//! Finds flags that a counter changes and the program then reads.
//!
//! It follows direct control flow for a limited distance, and assumes the best of calls and indirect jumps.

use hotfold_base::Addr;
use hotfold_isa::{Flow, Insn};

use crate::{Error, Files, Rule, require};

/// How many instructions are searched once control leaves the straight line.
const SEARCH_LIMIT: usize = 32;

/// The state of the flags along the fall-through path of a fragment.
#[derive(Default)]
pub(crate) struct Flags {
    /// The stub whose flags are in force.
    changed_by: Option<Addr>,
}

impl Flags {
    pub fn changed_by(&mut self, stub: Addr) {
        self.changed_by = Some(stub);
    }

    /// Steps over a copy of `insn`.
    pub fn pass(&mut self, insn: &Insn) -> Result<(), Error> {
        let Some(stub) = self.changed_by else { return Ok(()) };
        if !insn.flags.overwrites.is_empty() || !matches!(insn.flow, Flow::Next | Flow::Branch | Flow::Jump) {
            self.changed_by = None;
        }
        require(insn.flags.reads.is_empty(), stub, Rule::LiveFlags(insn.addr))
    }

    /// Follows control that may go to the original's `target` instead.
    pub fn branch_to(&self, files: &Files, target: Addr) -> Result<(), Error> {
        let (mut flags, mut addr) = (Self { changed_by: self.changed_by }, target);
        for _ in 0..SEARCH_LIMIT {
            let Some(insn) = flags.changed_by.and_then(|_| files.old_insn(addr)) else { break };
            flags.pass(&insn)?;
            addr = if insn.flow == Flow::Jump { insn.target } else { insn.end() };
        }
        Ok(())
    }

    pub fn jump_to(&mut self, files: &Files, target: Addr) -> Result<(), Error> {
        std::mem::take(self).branch_to(files, target)
    }
}
