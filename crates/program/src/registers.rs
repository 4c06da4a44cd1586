//! Which registers the code at an address may read before it writes them.

use hotfold_base::{Addr, Span};
use hotfold_isa::{Detour, Flow, Insn, Reg, RegSet};
use rustc_hash::FxHashMap;

use crate::Program;

/// How many instructions a search for any dead register looks at.
const PROOF_BUDGET: usize = 256;
const TRUST_BUDGET: usize = 1 << 20;

/// What a search makes of calls, and of paths that it cannot follow.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Blind {
    /// It follows a direct call. What survives up to an indirect branch or a trap may be read, and so may what any caller
    /// could expect back.
    Doubt,
    /// It believes the ABI, and that a register which is not known to be an argument or a result is none.
    Trust,
}

impl Program<'_> {
    /// A way for a far jump to go to `addr`, by a register that the code there is proven to overwrite unread.
    pub fn detour_to(&self, addr: Addr) -> Option<Detour> {
        let candidates = self.isa.short_reach()?.detour_registers();
        let dead = candidates.without(self.may_read([addr], candidates, Blind::Doubt));
        self.detour(Reg(dead.0.checked_ilog2()? as u8))
    }

    /// The way that a linker would take to `addr`, unless the code there is seen to need that register.
    pub fn veneer_to(&self, addr: Addr) -> Option<Detour> {
        let through = self.isa.short_reach()?.veneer_register();
        self.detour(through).filter(|_| self.may_read([addr], RegSet::of(through), Blind::Trust).is_empty())
    }

    /// Whether the code after `call` is seen to read the return address that the call leaves in the link register.
    pub fn reads_link_after(&self, call: &Insn) -> bool {
        let link = self.isa.conventions().link_register.filter(|_| !self.no_return.contains(&call.target));
        link.is_some_and(|link| !self.may_read([call.end()], RegSet::of(link), Blind::Trust).is_empty())
    }

    /// The veneer registers that nothing reads after the return at `addr`.
    fn dead_at_boundaries(&self, addr: Addr) -> RegSet {
        self.veneer_registers.without(self.liveness().after_return(self, addr).registers)
    }

    /// Where both jumps and returns are guarded, a far jump can be neither.
    fn detour(&self, through: Reg) -> Option<Detour> {
        let guards = self.image.guards();
        (!(guards.targets && guards.returns)).then_some(Detour { through, guarded: guards.targets })
    }

    /// Those of `registers` that may be read on some path from `starts`, before anything writes them.
    pub(crate) fn may_read(&self, starts: impl IntoIterator<Item = Addr>, registers: RegSet, blind: Blind) -> RegSet {
        let (conventions, mut read) = (self.isa.conventions(), RegSet::default());
        let mut budget = if blind == Blind::Doubt { PROOF_BUDGET } else { TRUST_BUDGET };
        let mut pending: Vec<_> = starts.into_iter().map(|addr| (addr, registers)).collect();
        let mut searched = FxHashMap::<Addr, RegSet>::default();
        while let Some((addr, open)) = pending.pop() {
            let seen = searched.entry(addr).or_default();
            let open = open.without(read).without(*seen);
            *seen = seen.with(open);
            if open.is_empty() {
                continue;
            }
            // Only machines whose instructions have one length need this search.
            let span = Span::sized(addr, conventions.instruction_align);
            // Where there is no code, as at a weak function that is missing, nothing is read.
            let Some(insn) = self.decode(span).pop() else { continue };
            if budget == 0 {
                read = read.with(open);
                continue;
            }
            budget -= 1;
            if insn.flow == Flow::Trap && blind == Blind::Trust {
                continue;
            }
            let effect = self.isa.effect(&insn, self.image.bytes_from(addr));
            read = read.with(RegSet(open.0 & effect.reads.0));
            let open = open.without(effect.writes);
            match (insn.flow, blind) {
                (Flow::Next, _) => pending.push((insn.end(), open)),
                (Flow::Branch, _) => pending.extend([(insn.target, open), (insn.end(), open)]),
                (Flow::Jump, _) | (Flow::Call, Blind::Doubt) => pending.push((insn.target, open)),
                (Flow::Call | Flow::IndirectCall, Blind::Trust) => {
                    pending.extend(insn.destination().map(|callee| (callee, open)));
                    let returns = !self.no_return.contains(&insn.target);
                    pending.extend(returns.then(|| (insn.end(), open.without(conventions.scratch))));
                }
                (Flow::Return, Blind::Doubt) => read = read.with(open.without(self.dead_at_boundaries(insn.addr))),
                (Flow::Invalid, _) | (_, Blind::Doubt) => read = read.with(open),
                (_, Blind::Trust) => {}
            }
        }
        read
    }
}
