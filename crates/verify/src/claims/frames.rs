//! The rules for an inlined callee that uses the stack.
//!
//! It has the stack that the original has, but the slot of its return address is empty. So it must not look there, and
//! must let no address of the stack escape by which it could.

use hotfold_base::{Addr, Span};
use hotfold_isa::Insn;
use hotfold_isa::check::Loaded;

use super::{Checker, FallsTo, span};
use crate::positions::Position;
use crate::{Error, Require, Rule, require};

const SLOT: u32 = 8;

impl Checker<'_> {
    /// A landing pad expects the stack and the registers that the callee would have restored.
    pub(super) fn require_room_for_a_frame(&self, at: Addr) -> Result<(), Error> {
        if self.depth == 0 {
            return Ok(());
        }
        let call = self.original_call(at)?.span();
        require(self.depth >= SLOT && self.handlers.iter().all(|it| !it.has_landing_pad(call)), at, Rule::Inlined)
    }

    /// Follows the depth over a copy of `old`, if that is inlined.
    pub(super) fn step_inlined(&mut self, at: Addr, old: &Insn) -> Result<(), Error> {
        let Err(uses_the_stack) = self.require_inlinable(at, old) else { return Ok(()) };
        let framing = self.files.isa.shortcuts().framing().filter(|_| self.depth > 0);
        let used = framing.and_then(|framing| framing.stack_use(self.files.input.read(old.span())?));
        let Some(used) = used else { return Err(uses_the_stack) };
        let (slot, place) = (i64::from(self.depth - SLOT)..self.depth.into(), used.accessed);
        let is_own = place.start >= 0 && (place.end <= slot.start || place.start >= slot.end);
        let depth = self.depth.checked_add_signed(used.grows).filter(|&depth| is_own && depth >= SLOT);
        depth.map(|depth| self.depth = depth).ok_or(uses_the_stack)
    }

    pub(super) fn slot(&mut self, of: Addr, new: Loaded) -> Result<FallsTo, Error> {
        self.original_call(new.addr)?;
        let step = self.files.check.stack_step(new).or_break(new.addr, Rule::Instruction)?;
        self.rows_of(span(new), of, &[])?;
        let depth = if self.depth == 0 { SLOT } else { 0 };
        require(self.depth <= SLOT && i64::from(self.depth) + step == depth.into(), new.addr, Rule::Inlined)?;
        self.depth = depth;
        Ok(Some(of))
    }

    pub(super) fn framed_call(&mut self, of: Addr, new: Loaded) -> Result<FallsTo, Error> {
        let call = self.files.check.framed_call(new).or_break(new.addr, Rule::Instruction)?;
        require(call.slot == u64::from(self.depth - SLOT), new.addr, Rule::Inlined)?;
        self.reaches(new.addr, call.stub.target, Position::at(of))?;
        // An unwinder that comes from the callee looks at the last byte, and has taken the callee's frame off by then.
        let last_byte = Span::sized(span(new).end.offset(-1), 1);
        self.rows_of(Span::new(new.addr, last_byte.start), of, &call.stub.stack_depths)?;
        self.depth = 0;
        self.rows_of(last_byte, of, &[])?;
        self.come_back(new)
    }
}
