//! The rules of the claims that shorten calls.

use hotfold_base::Addr;
use hotfold_isa::check::Loaded;
use hotfold_isa::{Flow, Insn};

use super::{Checker, FallsTo, span};
use crate::positions::Position;
use crate::{Error, Require, Rule, require};

impl Checker<'_> {
    /// In inlined code the return address is not stored, so nothing there may depend on where it is.
    pub(super) fn require_inlinable(&self, at: Addr, old: &Insn) -> Result<(), Error> {
        let uses_linkage = || {
            let effect = self.files.old_effect(old);
            effect.reads.with(effect.writes).overlaps(self.files.isa.conventions().linkage)
        };
        require(
            self.inlined_at.is_none() || !old.is_call() && old.flow != Flow::Return && !uses_linkage(),
            at,
            Rule::Inlined,
        )
    }

    /// The call that was put off. Control comes back after the original call, and is no longer inlined then.
    pub(super) fn call(&mut self, of: Addr, new: Loaded) -> Result<FallsTo, Error> {
        match self.files.check.first(new).filter(|call| call.flow == Flow::Call && call.span() == span(new)) {
            Some(call) => self.reaches(new.addr, call.target, Position::at(of))?,
            None => self.require_bypass(of, new, true)?,
        }
        self.rows_of(span(new), of, &[])?;
        self.come_back(new)
    }

    /// The call that the code in hand is inlined at.
    pub(super) fn original_call(&self, at: Addr) -> Result<Insn, Error> {
        self.inlined_at.and_then(|call| self.files.old_insn(call)).filter(Insn::is_call).or_break(at, Rule::Inlined)
    }

    /// Checks the return from the call that ends `new`.
    pub(super) fn come_back(&mut self, new: Loaded) -> Result<FallsTo, Error> {
        let original = self.original_call(new.addr)?;
        // What follows a function's last call is the next function's.
        if self.rows.is_inside(original.end()) {
            self.positions.require_marker(new.addr, span(new).end, original.end())?;
        }
        self.handler(original.span(), span(new))?;
        self.flags.pass(&original)?;
        (self.inlined_at, self.depth) = (None, 0);
        Ok(Some(original.end()))
    }

    /// Requires that the original gets from `of` straight to an indirect jump, and that `new` calls or jumps to where
    /// that one would go.
    pub(super) fn require_bypass(&self, of: Addr, new: Loaded, is_call: bool) -> Result<(), Error> {
        let bypass = self.files.check.bypass(self.files.old_code(self.positions.settle(of)), new);
        let bypass = bypass.filter(|bypass| bypass.is_call == is_call).or_break(new.addr, Rule::Instruction)?;
        self.require_inlinable(new.addr, &bypass.old_jump)
    }

    pub(super) fn guard(&mut self, of: Addr, new: Loaded) -> Result<FallsTo, Error> {
        let old = self.files.old_insn(of).filter(|old| matches!(old.flow, Flow::IndirectCall | Flow::IndirectJump));
        let old = old.or_break(new.addr, Rule::Guard)?;
        let guard = self.files.check.guard(self.files.old_code(of), new);
        let guard = guard.filter(|guard| guard.is_relative || !self.files.input.position_independent);
        let guard = guard.filter(|guard| !guard.changes_link || old.is_call() || self.inlined_at.is_some());
        let guard = guard.or_break(new.addr, Rule::Guard)?;
        self.require_inlinable(new.addr, &old)?;
        self.rows_of(span(new), of, &[])?;
        self.flags.changed_by(new.addr);
        // The pointers to a function may have been changed to its copy.
        let expected = self.positions.original_of(guard.expected).or_break(new.addr, Rule::Guard)?;
        self.flags.branch_to(&self.files, expected)?;

        let hit =
            Position { addr: expected, inlined_at: if old.is_call() { Some(of) } else { self.inlined_at }, depth: 0 };
        let (taken, not_taken) = if guard.taken_if_equal { (hit, self.here(of)) } else { (self.here(of), hit) };
        self.reaches(new.addr, guard.target, taken)?;
        self.inlined_at = not_taken.inlined_at;
        Ok(Some(not_taken.addr))
    }
}
