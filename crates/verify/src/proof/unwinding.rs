//! At each instruction, an unwinder must find the caller and the handler that it finds in the original.

use gimli::RegisterRule;
use hotfold_base::{Addr, Span};
use hotfold_isa::effects::{Location, Op};
use hotfold_isa::{Conventions, Flow, Isa, RegSet, Role};

use super::Prover;
use super::footprint::Spills;
use super::original::Observed;
use super::path::Path;
use super::step::Step;
use crate::rows::{Cfa, Row, Saved};
use crate::symbolic::{State, Term};
use crate::{Error, Rule, require};

impl Prover<'_> {
    /// For an instruction that runs in just the state that its original has.
    pub(super) fn check_same_row(&mut self, old: Addr, new: Addr) -> Result<(), Error> {
        let Some(unwind) = &mut self.unwind else { return Ok(()) };
        if unwind.equal[0].contains(old) && unwind.equal[1].contains(new) {
            return Ok(());
        }
        if !unwind.old.span.contains(old) {
            let row = unwind.new.at(new).0.clone();
            return require(self.old_row(old).is_none_or(|old| *old == row), new, Rule::UnwindRow(old));
        }
        let ((old_row, old_span), (new_row, new_span)) = (unwind.old.at(old), unwind.new.at(new));
        require(old_row == new_row, new, Rule::UnwindRow(old))?;
        unwind.equal = [old_span, new_span];
        Ok(())
    }

    /// The row at `addr` must describe the frame of one of the states that the original goes through between two accesses.
    pub(super) fn check_row(&mut self, path: &Path, addr: Addr) -> Result<(), Error> {
        let Some(unwind) = &self.unwind else { return Ok(()) };
        let (row, made) = (unwind.new.at(addr).0.clone(), path.footprint.matched.len());
        let mut index = self.original.first_beside(made);
        while self.original.reaches(&mut self.terms, index, made) {
            if self.describes(&row, path, index) {
                return Ok(());
            }
            index += 1;
        }
        Err(Error::Broken {
            at: addr,
            rule: Rule::UnwindRow(self.original.steps[0].state.pc.as_address().unwrap_or_default()),
        })
    }

    /// Whether `row`, at the end of `path`, describes the frames that the original has at the step with this index.
    fn describes(&mut self, row: &Row, path: &Path, index: usize) -> bool {
        let (old, isa) = (&self.original.steps[index].state, self.context.files.isa);
        let (conventions, addr) = (isa.conventions(), self.original.resolve(&self.terms, old.pc));
        let (top, call) = (old.reg(conventions.stack_pointer), old.call);
        let is_at_its_end = addr == Some(self.function.end);
        // Where the original has no rows, no unwinder gets far.
        let is_undescribed = index == 0
            && call.is_none()
            && addr.is_some_and(|addr| self.context.unwinding.old.covering(addr).is_none());
        let agrees = |this: &Self, expected: &Row, top| {
            this.is_same_frame(expected, &this.original.steps[index], top, row, path)
        };

        let Some(call) = call else {
            let own = addr.and_then(|addr| self.old_row(addr).cloned());
            let last = is_at_its_end.then(|| self.old_row(self.function.end.offset(-1)).cloned()).flatten();
            return own.iter().chain(&last).any(|expected| agrees(self, expected, top))
                || is_undescribed && !is_at_its_end;
        };
        let Some(outer) = self.old_row(call.insn.start).cloned() else { return false };
        let callers_top = call.slot.map_or(top, |slot| slot.plus(conventions.entry_frame_size));
        let is_frameless = call.slot.is_none_or(|slot| slot == top);
        is_frameless && agrees(self, &outer, callers_top)
            || addr
                .and_then(|addr| nested(&outer, self.old_row(addr)?, callers_top.above(top)?, conventions))
                .is_some_and(|both| agrees(self, &both, top))
    }

    /// `top` stands in for the original's stack pointer.
    fn is_same_frame(&self, expected: &Row, step: &Step, top: Term, row: &Row, path: &Path) -> bool {
        let (isa, old, new) = (self.context.files.isa, &step.state, &path.state);
        let stack_pointer = isa.conventions().stack_pointer;
        let address = |row: &Row, state: &State, top: Term| {
            let Cfa::Register { register, offset } = row.cfa else { return None };
            let reg = isa.register_of_dwarf(register)?;
            Some(if reg == stack_pointer { top } else { state.reg(reg) }.plus(offset))
        };
        match address(expected, old, top).zip(address(row, new, new.reg(stack_pointer))) {
            Some((cfa, found)) => {
                let (old, new) = ((expected, old, &step.saves), (row, new, &path.footprint.saves));
                cfa == found && expected.args_size == row.args_size && recover_alike(isa, cfa, old, new)
            }
            // An expression may read the stack pointer. If that has moved, unwinders must be told to stop.
            None if top == new.reg(stack_pointer) => expected == row && step.saves.are_made(&path.footprint.saves),
            None => matches!(expected.cfa, Cfa::Expression(_)) && row.is_outermost,
        }
    }

    fn old_row(&mut self, addr: Addr) -> Option<&Row> {
        let own = &self.unwind.as_ref()?.old;
        Some(if own.span.contains(addr) { own } else { self.original.rows.covering(addr)? }.at(addr).0)
    }

    /// Requires that an exception in the instruction `new` is handled as one in `old`.
    pub(super) fn check_handler(&mut self, old: Span, new: Span) -> Result<(), Error> {
        if let Some(handlers) = self.unwind.as_mut().and_then(|unwind| unwind.handlers.as_mut())
            && let Some((found, expected)) = handlers.instruction(old, new)?
        {
            self.context.files.require_marker(new.start, found, expected)?;
            self.edges.push((new.start, found, expected));
        }
        Ok(())
    }

    /// The same for an access, which may fault. A landing pad expects any callee's frame to be gone, and its own to be
    /// ready.
    pub(super) fn check_fault(&mut self, old: Observed, new: Span, is_ready: bool) -> Result<(), Error> {
        let (handlers, site) =
            (self.unwind.as_ref().and_then(|it| it.handlers.as_ref()), old.call.map_or(old.insn, |it| it.insn));
        let has_frame = old.call.and_then(|call| call.slot).is_some_and(|slot| slot != old.stack_pointer);
        let may_land = handlers.is_some_and(|handlers| handlers.has_landing_pad(site));
        require(!may_land || is_ready && !has_frame, new.start, Rule::Handler(site.start))?;
        // After a tail call, the frame and its handlers are gone.
        if old.call.is_some() || self.function.contains(site.start) { self.check_handler(site, new) } else { Ok(()) }
    }

    /// The same for the instruction in hand, if it may trap without an access, as floating-point arithmetic does.
    pub(super) fn check_trap(&mut self, path: &Path, new: Span) -> Result<(), Error> {
        let handlers = self.unwind.as_ref().and_then(|unwind| unwind.handlers.as_ref());
        let may_trap = !self.effects.uses_memory() && self.effects.ops.contains(&Op::Read(Location::Rest));
        if !may_trap || handlers.is_none_or(|handlers| !handlers.copy_has_landing_pad(new)) {
            return Ok(());
        }
        let (conventions, made) = (self.context.files.isa.conventions(), path.footprint.matched.len());
        let is_ready =
            |step: &Step| step.saves.are_made(&path.footprint.saves) && step.has_the_frame_of(&path.state, conventions);
        require(self.original.any_beside(&mut self.terms, made, is_ready), new.start, Rule::Frame)
    }

    /// Makes the return address of the call `new` stand for that of `old`. An unwinder looks up the byte before it.
    pub(super) fn pair_calls(&mut self, old: Span, new: Span) -> Result<(), Error> {
        self.check_same_row(old.end.offset(-1), new.end.offset(-1))?;
        self.check_handler(old, new)?;
        let files = self.context.files;
        // `longjmp` comes back to the marker after a call. One that opens a block or a function is there for another jump.
        let ends_its_block = || {
            let next = self.origin_at(new.start, self.next_cut_point(new.end));
            self.next_cut_point(new.end) == new.end
                || next.is_ok_and(|next| next.addr == old.end)
                || files.new_insn(new.end).is_some_and(|next| next.flow == Flow::Jump)
        };
        if files.old_insn(old.end).is_some_and(|next| next.role == Role::Marker)
            && self.function.contains(old.end)
            && !ends_its_block()
        {
            files.require_marker(new.start, new.end, old.end)?;
        }
        self.calls.push((old.start, new.start));
        self.return_to(new, old.end)
    }
}

/// A row, with the registers and the saves that it is applied to.
type Frame<'f> = (&'f Row, &'f State, &'f Spills);

/// Whether the two give their caller the same registers.
fn recover_alike(isa: &dyn Isa, cfa: Term, old: Frame, new: Frame) -> bool {
    // None where the value is not known, and both must find it in the same way.
    let value = |(row, state, saves): Frame, number| match row.rule(number) {
        None => isa.register_of_dwarf(number).map(|reg| state.reg(reg)),
        Some(&Saved::Other(RegisterRule::Register(holder))) => {
            isa.register_of_dwarf(holder.0).map(|reg| state.reg(reg))
        }
        Some(&Saved::At(offset)) => {
            old.2.get(cfa.plus(offset)).map(|_| saves.get(cfa.plus(offset)).unwrap_or(Term::ARBITRARY))
        }
        Some(_) => None,
    };
    let agrees = |number| match (value(old, number), value(new, number)) {
        (None, None) => old.0.rule(number) == new.0.rule(number),
        (expected, found) => expected == found && found != Some(Term::ARBITRARY),
    };
    let kept = RegSet(u32::MAX).without(isa.conventions().scratch.with(isa.conventions().linkage));
    let changed = kept.iter().filter(|&reg| old.1.reg(reg) != new.1.reg(reg)).map(|reg| isa.dwarf_number(reg));
    let others = new.0.saved.iter().map(|entry| entry.0).chain(changed).filter(|&number| old.0.rule(number).is_none());
    old.0.saved.iter().map(|entry| entry.0).chain(others).all(agrees)
}

/// What unwinding `callee` and then `caller` comes to, if both only have registers at fixed places of the stack. The
/// callee's frame must have this `size`.
fn nested(caller: &Row, callee: &Row, size: i64, conventions: &Conventions) -> Option<Row> {
    let size_of = |row: &Row| match row.cfa {
        Cfa::Register { register, offset } if register == conventions.dwarf_stack_pointer => Some(offset),
        _ => None,
    };
    let outer = size_of(caller).filter(|_| size_of(callee) == Some(size))?;
    let mut saved = caller.saved.to_vec();
    for (register, rule) in callee.saved.iter() {
        let Saved::At(offset) = rule else { return None };
        if let Err(index) = saved.binary_search_by_key(register, |entry| entry.0) {
            saved.insert(index, (*register, Saved::At(offset.wrapping_sub(outer))));
        }
    }
    let cfa = Cfa::Register { register: conventions.dwarf_stack_pointer, offset: outer.checked_add(size)? };
    caller.saved.iter().all(|entry| matches!(entry.1, Saved::At(_))).then(|| Row {
        cfa,
        saved: saved.into(),
        ..*caller
    })
}
