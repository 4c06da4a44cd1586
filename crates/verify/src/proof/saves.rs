//! Register saves, which new code may make late or never.
//!
//! A store is a *save* if it puts a register in the slot that some unwind row of its function names for that register.
//! Only the function itself, by its stack pointer, and unwinders are taken to use such a slot. So saves and their
//! restores are no part of the accesses that must keep their order. Each side keeps its own, and the two must agree
//! wherever a slot could be seen: at an access that overlaps it, once an address on the stack escapes, and at a cut
//! point that does not name the save as deferred.

use hotfold_base::Addr;
use hotfold_isa::effects::{Binary, Control, Effects, Location, Op, Transfer, Value};
use hotfold_isa::{Deferred, Extend, Isa, Reg, Source};
use smallvec::SmallVec;

use super::footprint::Spills;
use super::step::Step;
use crate::rows::{Cfa, OldRows, Row};
use crate::symbolic::{Node, State, Term, Terms};

/// Whether the original's instruction at `addr`, by storing `value` at `address` in this `state`, saves a register.
pub(super) fn is_save(
    isa: &dyn Isa,
    rows: &mut OldRows,
    state: &State,
    addr: Addr,
    address: Term,
    value: Term,
) -> bool {
    let Some(rows) = rows.covering(addr) else { return false };
    let Some(offset) = cfa(isa, rows.at(addr).0, state).and_then(|cfa| address.above(cfa)) else { return false };
    let mut holders = (0..u32::BITS as u8).map(Reg).filter(|&reg| state.reg(reg) == value);
    holders.any(|reg| rows.saves(isa.dwarf_number(reg), offset))
}

fn cfa(isa: &dyn Isa, row: &Row, state: &State) -> Option<Term> {
    let Cfa::Register { register, offset } = row.cfa else { return None };
    Some(state.reg(isa.register_of_dwarf(register)?).plus(offset))
}

/// Forgets the saves that the original has popped, once its instruction at `last` has left their function. Until then,
/// returns those that its unwind row no longer names.
pub(super) fn release(isa: &dyn Isa, rows: &mut OldRows, last: Addr, state: &State, saves: &mut Spills) -> Spills {
    saves.expose(state, isa.conventions());
    let top = state.reg(isa.conventions().stack_pointer);
    let mut popped = Spills(saves.0.iter().copied().filter(|save| is_below(save.0, top)).collect());
    if popped.0.is_empty() {
        return popped;
    }
    let stays = |_: &Addr| !matches!(state.came_by, Some((Transfer::Call | Transfer::Return, _)));
    let own =
        rows.covering(last).zip(state.pc.as_address().filter(stays)).filter(|(rows, addr)| rows.span.contains(*addr));
    match own.map(|(rows, addr)| rows.at(addr).0) {
        Some(row) => {
            let cfa = cfa(isa, row, state);
            popped.0.retain(|save| row.slots().all(|slot| cfa.map(|cfa| cfa.plus(slot.1)) != Some(save.0)));
        }
        None => saves.drop_below(top),
    }
    popped
}

fn is_below(address: Term, top: Term) -> bool {
    address.above(top).is_some_and(|offset| offset < 0)
}

/// Whether the original has had a save at `address` in these steps, and has no more.
pub(super) fn is_released(steps: &[Step], address: Term) -> bool {
    let mut has_it = steps.iter().rev().map(|step| step.saves.get(address).is_some());
    has_it.next() == Some(false) && has_it.any(|has_it| has_it)
}

/// Whether the saves that new code has `made` or `deferred` are those of the last of the original's `steps`. Those
/// below `unused` do not count.
pub(super) fn agree(steps: &[Step], made: &Spills, deferred: &Spills, unused: Option<Term>) -> bool {
    let Some(Step { saves, unnamed, .. }) = steps.last() else { return false };
    let is_unused = |address| unused.is_some_and(|top| is_below(address, top)) || unnamed.get(address).is_some();
    let is_there = |&(address, value): &(Term, Term)| deferred.get(address).or(made.get(address)) == Some(value);
    deferred.are_made(saves)
        && saves.0.iter().all(|save| is_there(save) || is_unused(save.0))
        && made.0.iter().all(|save| saves.get(save.0).is_some() || is_released(steps, save.0))
}

/// Gives `out` the registers that `state` has once all that is `deferred` is done, and returns the saves.
pub(super) fn catch_up(
    deferred: &Deferred,
    state: &State,
    stack_pointer: Reg,
    terms: &mut Terms,
    out: &mut State,
) -> Option<Spills> {
    let top = state.reg(stack_pointer).plus(-i64::from(deferred.stack));
    for &(to, source) in &deferred.moves {
        let value = match source {
            Source::Register(from) => state.reg(from),
            Source::LowHalf(from) => terms.make(Node::Extend(Extend { size: 4, signed: false }, state.reg(from))),
            Source::Constant(number) => Term::constant(number as u64),
            Source::Stack(offset) => top.plus(offset.into()),
        };
        out.set_reg(to, value);
    }
    out.set_reg(stack_pointer, top);
    let is_sorted = deferred.saves.is_sorted_by(|low, high| low.0.checked_add(8).is_some_and(|end| end <= high.0));
    is_sorted
        .then(|| Spills(deferred.saves.iter().map(|&(slot, reg)| (top.plus(slot.into()), state.reg(reg))).collect()))
}

/// Whether an instruction uses the stack pointer other than to move it by a constant, to name a fixed place, or to set
/// flags.
pub(super) fn exposes_the_stack(effects: &Effects, stack_pointer: Reg) -> bool {
    let mut is_on_stack = SmallVec::<[bool; 32]>::new();
    for &op in &effects.ops {
        let of = |value: Value| is_on_stack[usize::from(value.0)];
        is_on_stack.push(match op {
            Op::Read(location) => location == Location::Reg(stack_pointer),
            Op::Binary(Binary::Add, left, right) if matches!(effects[right], Op::Constant(_)) => of(left),
            Op::Write(Location::Reg(to), _) if to == stack_pointer => false,
            Op::Load { .. } | Op::Flag { .. } => false,
            Op::Store { value, .. } if !of(value) => false,
            _ if op.operands().any(of) => return true,
            _ => false,
        });
    }
    matches!(effects.control, Control::Transfer { target, .. } if is_on_stack[usize::from(target.0)])
}
