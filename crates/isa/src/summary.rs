//! Sums up an instruction's [`Effects`] as an [`Effect`], by matching the shapes that switch tables are read with.

use std::cell::RefCell;

use hotfold_base::Addr;

use crate::effects::{Arithmetic, Binary, Control, Effects, Location, Op, Transfer, Value};
use crate::{Conventions, Effect, Extend, Flag, Memory, Operation, Place, Reg, RegSet};

thread_local! {
    static LIFTED: RefCell<Effects> = RefCell::default();
}

pub(crate) fn effect(lift: impl FnOnce(&mut Effects) -> bool, conventions: &Conventions) -> Effect {
    LIFTED.with_borrow_mut(|effects| {
        if !lift(effects) {
            let all = RegSet(u32::MAX);
            return Effect { operation: Operation::Other, reads: all, operands: all, writes: RegSet(0) };
        }
        let shape = Shape::of(effects);
        let operation = match effects.control {
            Control::Next => shape.operation(),
            Control::Branch { condition, negated, .. } => {
                shape.range_check(condition, negated, conventions.carry_is_borrow)
            }
            Control::Transfer { kind: Transfer::Jump, target, .. } => shape.jump(target),
            _ => None,
        };
        let Shape { reads, writes, .. } = shape;
        Effect { operation: operation.unwrap_or(Operation::Other), reads, operands: shape.operands(), writes }
    })
}

/// What one pass over the operations shows.
#[derive(Clone, Copy)]
struct Shape<'a> {
    effects: &'a Effects,
    reads: RegSet,
    writes: RegSet,
    /// The last write to a general register.
    result: Option<(Reg, Value)>,
    zero_flag: Option<Value>,
    loads: u8,
    stores: u8,
    /// Whether it uses more than general registers, flags and memory.
    uses_rest: bool,
}

impl<'a> Shape<'a> {
    fn of(effects: &'a Effects) -> Self {
        let (reads, writes, result, zero_flag, loads, stores, uses_rest) = Default::default();
        let mut shape = Self { effects, reads, writes, result, zero_flag, loads, stores, uses_rest };
        for op in &effects.ops {
            match *op {
                Op::Read(Location::Reg(reg)) => shape.reads = shape.reads.with(RegSet::of(reg)),
                Op::Write(Location::Reg(reg), value) => {
                    (shape.writes, shape.result) = (shape.writes.with(RegSet::of(reg)), Some((reg, value)));
                }
                Op::Write(Location::Flag(Flag::Zero), value) => shape.zero_flag = Some(value),
                Op::Read(Location::Rest) => shape.uses_rest = true,
                Op::Load { .. } => shape.loads += 1,
                Op::Store { .. } => shape.stores += 1,
                _ => {}
            }
        }
        shape
    }

    fn operation(&self) -> Option<Operation> {
        match (self.result, self.stores) {
            (None, 0) => self.comparison(),
            (None, 1) => match *self.effects.ops.last()? {
                Op::Store { address, size: 8, value } => {
                    Some(Operation::Store { from: self.register(value)?, to: self.memory(address)? })
                }
                _ => None,
            },
            (Some((to, value)), 0) if self.writes == RegSet::of(to) => {
                self.assignment(to, value).or_else(|| self.is_computed(value).then_some(Operation::Arithmetic))
            }
            (Some((_, value)), 0) if self.loads == 0 => self.is_computed(value).then_some(Operation::Arithmetic),
            _ => None,
        }
    }

    fn assignment(&self, to: Reg, value: Value) -> Option<Operation> {
        let (inner, extend) = self.unextended(value);
        Some(match self.effects[inner] {
            // `xor eax, eax` forms no address.
            Op::Constant(number) if self.zero_flag.is_none() => Operation::Constant { to, value: Addr(number) },
            Op::Address(value) if extend == Extend::NONE => Operation::Constant { to, value },
            Op::Read(Location::Reg(from)) => Operation::Move { to, from, extend },
            Op::Load { address, size } => {
                let extend =
                    if size < extend.size.into() { Extend { size: size as u8, signed: false } } else { extend };
                Operation::Load { to, from: self.memory(address)?, extend }
            }
            Op::Binary(Binary::Add, left, right) if extend == Extend::NONE => match self.effects[right] {
                Op::Constant(by) => Operation::Offset { to, from: self.register(left)?, by: by as i64 },
                _ => {
                    let (right, extend, shift) = self.scaled(right)?;
                    Operation::Add { to, left: self.register(left)?, right, extend, shift }
                }
            },
            _ => return None,
        })
    }

    /// Whether `value` is a new number, and not one that was loaded, chosen, or had from elsewhere.
    fn is_computed(&self, value: Value) -> bool {
        match self.effects[self.unextended(value).0] {
            Op::Binary(..) => self.merged().is_none(),
            Op::Apply(..) => !self.uses_rest && self.loads == 0,
            _ => false,
        }
    }

    fn comparison(&self) -> Option<Operation> {
        let Op::Flag { of: Arithmetic::Subtract, size, left, right, .. } = self.effects[self.zero_flag?] else {
            return None;
        };
        let value = match self.effects[self.unextended(left).0] {
            Op::Read(Location::Reg(reg)) => Place::Reg(reg),
            Op::Load { address, .. } => Place::Memory(self.memory(address)?),
            _ => return None,
        };
        Some(Operation::Compare { value, size, with: self.constant(right)? })
    }

    fn range_check(&self, condition: Value, negated: bool, carry_is_borrow: bool) -> Option<Operation> {
        let is_flag = |value, flag| self.effects[value] == Op::Read(Location::Flag(flag));
        let (inclusive, holds_in_range) = match self.effects[condition] {
            Op::Read(Location::Flag(Flag::Carry)) => (false, carry_is_borrow),
            Op::Binary(Binary::Or, below, zero) if is_flag(zero, Flag::Zero) => match self.effects[below] {
                Op::Binary(Binary::Xor, carry, _) if is_flag(carry, Flag::Carry) => (true, true),
                _ => (true, is_flag(below, Flag::Carry).then_some(true)?),
            },
            _ => return None,
        };
        Some(Operation::RangeCheck { in_range_if_taken: holds_in_range != negated, inclusive })
    }

    fn jump(&self, target: Value) -> Option<Operation> {
        match self.effects[target] {
            Op::Load { address, .. } => self.memory(address).map(Operation::JumpThrough),
            _ => self.register(target).map(Operation::JumpTo),
        }
    }

    /// The read of a register whose low bits are then replaced, as `sete al` has.
    fn merged(&self) -> Option<Value> {
        let (to, value) = self.result?;
        let Op::Binary(Binary::Or, kept, _) = self.effects[value] else { return None };
        let Op::Binary(Binary::And, old, mask) = self.effects[kept] else { return None };
        (self.register(old)? == to && self.constant(mask)? as u16 != u16::MAX).then_some(old)
    }

    fn operands(&self) -> RegSet {
        let Some(merged) = self.merged() else { return self.reads };
        let others = (0..self.effects.ops.len() as u16).map(Value).filter(|&value| value != merged);
        others.filter_map(|value| self.register(value)).fold(RegSet(0), |set, reg| set.with(RegSet::of(reg)))
    }

    fn register(&self, value: Value) -> Option<Reg> {
        if let Op::Read(Location::Reg(reg)) = self.effects[value] { Some(reg) } else { None }
    }

    fn constant(&self, value: Value) -> Option<u64> {
        if let Op::Constant(number) = self.effects[value] { Some(number) } else { None }
    }

    /// The value under any extensions, and the narrowest of those. Widening to 32 bits counts as widening to 64.
    fn unextended(&self, value: Value) -> (Value, Extend) {
        let Op::Extend(outer, inner) = self.effects[value] else { return (value, Extend::NONE) };
        let (value, inner) = self.unextended(inner);
        (value, if outer.size <= inner.size { outer } else { inner })
    }

    /// `extend(register) << shift`
    fn scaled(&self, value: Value) -> Option<(Reg, Extend, u8)> {
        let (value, shift) = match self.effects[value] {
            Op::Binary(Binary::ShiftLeft, value, count) => (value, self.constant(count)? as u8),
            _ => (value, 0),
        };
        let (value, extend) = self.unextended(value);
        Some((self.register(value)?, extend, shift))
    }

    /// An index counts as a whole register, even if only its low half is used.
    fn memory(&self, address: Value) -> Option<Memory> {
        self.effects.sum(address).or_else(|| {
            let Op::Binary(Binary::Add, base, index) = self.effects[address] else { return None };
            let (base, (index, _, shift)) = (self.register(base)?, self.scaled(index)?);
            Some(Memory { base: Some(base), index: Some(index), scale: 1 << shift, offset: 0 })
        })
    }
}
