//! Finds out whether two functions of the original differ in nothing but their address, and so may be folded.

use std::collections::HashSet;
use std::sync::RwLock;

use hotfold_base::Addr;
use hotfold_elf::unwind::{Fde, Frames};
use hotfold_isa::{Flow, Role};

use crate::Files;
use crate::identity::reads_return_address;

/// Through how many levels of calls the proof may go.
const DEEPEST: usize = 8;

pub(crate) struct Identical<'a> {
    files: Files<'a>,
    frames: &'a Frames<'a>,
    /// The starts of two functions, and the levels that the proof was allowed.
    proven: RwLock<HashSet<(Addr, Addr, usize)>>,
}

impl<'a> Identical<'a> {
    pub fn new(files: Files<'a>, frames: &'a Frames<'a>) -> Self {
        Self { files, frames, proven: RwLock::default() }
    }

    /// Whether the original does the same from both addresses on. A kernel's tables tell any two apart.
    pub fn are_alike(&self, one: Addr, other: Addr) -> bool {
        self.alike(one, other, if self.files.kernel.is_some() { 0 } else { DEEPEST })
    }

    fn alike(&self, one: Addr, other: Addr, levels: usize) -> bool {
        let are_identical = |(left, right): (&Fde, &Fde)| {
            let key = (left.span.start, right.span.start, levels);
            let is_known = || self.proven.read().is_ok_and(|proven| proven.contains(&key));
            let prove = || self.compare(left, right, levels - 1).is_some();
            let remember = || self.proven.write().map(|mut proven| proven.insert(key)).is_ok();
            one - left.span.start == other - right.span.start && (is_known() || prove() && remember())
        };
        one == other
            || levels > 0 && self.frames.covering(one).zip(self.frames.covering(other)).is_some_and(are_identical)
    }

    /// Whether direct jumps alone lead from `entry` to a return.
    fn plainly_returns(&self, entry: Addr) -> bool {
        const MOST_INSTRUCTIONS: usize = 256;
        let (mut pending, mut seen) = (vec![entry], HashSet::new());
        while let Some(addr) = pending.pop().filter(|_| seen.len() < MOST_INSTRUCTIONS) {
            match self.files.old_insn(addr).filter(|insn| !insn.is_call() && seen.insert(addr)) {
                Some(insn) if insn.flow == Flow::Return => return true,
                Some(insn) => {
                    pending.extend(insn.destination().into_iter().chain(insn.continues().then(|| insn.end())))
                }
                None => {}
            }
        }
        false
    }

    fn compare(&self, one: &Fde, other: &Fde, levels: usize) -> Option<()> {
        let unwinds_alike = self.frames.cies[one.cie].means_the_same_as(&self.frames.cies[other.cie])
            && one.instructions == other.instructions
            && one.lsda().or(other.lsda()).is_none();
        (unwinds_alike && one.span.len() == other.span.len()).then_some(())?;

        let mut insns = Vec::new();
        self.files.isa.decode_each(self.files.input.read(one.span)?, one.span.start, &mut insns);
        // What follows the two may differ.
        let last = insns.iter().rfind(|insn| insn.role != Role::Nop)?;
        (!last.continues() || last.flow == Flow::Call && !self.plainly_returns(last.target)).then_some(())?;
        let mut scratch = Default::default();
        insns.iter().try_for_each(|insn| {
            let place = other.span.start + (insn.addr - one.span.start);
            let found = self.files.target_of_like(insn, self.files.input, place, &mut scratch)?;
            let holds = match insn.destination() {
                Some(target) if one.span.contains(target) => found == other.span.start + (target - one.span.start),
                Some(target) if insn.is_call() && reads_return_address(&self.files, target) => false,
                Some(target) => self.alike(target, found, levels),
                None => found == insn.target,
            };
            holds.then_some(())
        })
    }
}
