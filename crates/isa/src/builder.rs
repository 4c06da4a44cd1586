//! Builds the [`Effects`] of one instruction.
//!
//! Writes are held back to the end. Every read therefore gives the state before the instruction, and no location is
//! written twice.

use hotfold_base::Addr;
use smallvec::SmallVec;

use crate::effects::{Arithmetic, Binary, Control, Effects, Landing, Location, Op, Transfer, Value};
use crate::{Extend, Flag, FlagUse, Flags, Reg, RegSet};

pub(crate) struct Builder<'a> {
    out: &'a mut Effects,
    writes: SmallVec<[(Location, Value); 32]>,
}

/// An uninterpreted function with all its arguments, from which results are drawn in turn.
pub(crate) struct Results {
    applied: Value,
    drawn: u64,
}

impl Results {
    pub fn of(applied: Value) -> Self {
        Self { applied, drawn: 0 }
    }
}

impl<'a> Builder<'a> {
    pub fn new(out: &'a mut Effects) -> Self {
        out.ops.clear();
        (out.control, out.len) = (Control::Next, 0);
        Self { out, writes: SmallVec::new() }
    }

    pub fn finish(&mut self, len: u8, control: Control) {
        self.out.ops.extend(self.writes.iter().map(|&(location, value)| Op::Write(location, value)));
        (self.out.control, self.out.len) = (control, len);
    }

    #[inline]
    pub fn op(&mut self, op: Op) -> Value {
        self.out.ops.push(op);
        Value(self.out.ops.len() as u16 - 1)
    }

    pub fn constant(&mut self, number: u64) -> Value {
        self.op(Op::Constant(number))
    }

    pub fn reg(&mut self, reg: Reg) -> Value {
        self.op(Op::Read(Location::Reg(reg)))
    }

    pub fn flag(&mut self, flag: Flag) -> Value {
        self.op(Op::Read(Location::Flag(flag)))
    }

    pub fn rest(&mut self) -> Value {
        self.op(Op::Read(Location::Rest))
    }

    /// The value of a location with the writes so far, which a second partial write must merge with.
    pub fn latest(&mut self, location: Location) -> Value {
        let written = self.writes.iter().find(|write| write.0 == location).map(|write| write.1);
        written.unwrap_or_else(|| self.op(Op::Read(location)))
    }

    pub fn write(&mut self, location: Location, value: Value) {
        match self.writes.iter_mut().find(|write| write.0 == location) {
            Some(write) => write.1 = value,
            None => self.writes.push((location, value)),
        }
    }

    pub fn set_reg(&mut self, reg: Reg, value: Value) {
        self.write(Location::Reg(reg), value);
    }

    pub fn set_flag(&mut self, flag: Flag, value: Value) {
        self.write(Location::Flag(flag), value);
    }

    /// Sets each of `flags` as the arithmetic does.
    pub fn set_flags(&mut self, flags: Flags, of: Arithmetic, size: u8, left: Value, right: Value) {
        for flag in flags.iter() {
            let value = self.op(Op::Flag { flag, of, size, left, right });
            self.set_flag(flag, value);
        }
    }

    pub fn binary(&mut self, binary: Binary, left: Value, right: Value) -> Value {
        self.op(Op::Binary(binary, left, right))
    }

    /// `binary` of a value and a constant. Leaves out an operation that does nothing.
    pub fn with(&mut self, binary: Binary, left: Value, right: u64) -> Value {
        if let Op::Constant(left) = self.out[left] {
            return self.constant(binary.apply(left, right));
        }
        if right == 0 && !matches!(binary, Binary::Multiply | Binary::And | Binary::Equal) {
            return left;
        }
        let right = self.constant(right);
        self.binary(binary, left, right)
    }

    pub fn offset(&mut self, value: Value, by: i64) -> Value {
        self.with(Binary::Add, value, by as u64)
    }

    pub fn add(&mut self, left: Value, right: Value) -> Value {
        if self.out[right] == Op::Constant(0) { left } else { self.binary(Binary::Add, left, right) }
    }

    /// Subtracts a constant by adding its negation, so that all ways to move a pointer look alike.
    pub fn subtract(&mut self, left: Value, right: Value) -> Value {
        match self.out[right] {
            Op::Constant(number) => self.with(Binary::Add, left, number.wrapping_neg()),
            _ => self.binary(Binary::Subtract, left, right),
        }
    }

    pub fn extend(&mut self, extend: Extend, value: Value) -> Value {
        match self.out[value] {
            _ if extend.size >= 8 => value,
            Op::Constant(number) => self.constant(extend.apply(number)),
            Op::Extend(inner, _) if !inner.signed && !extend.signed && inner.size <= extend.size => value,
            Op::Load { size, .. } if !extend.signed && size <= extend.size.into() => value,
            _ => self.op(Op::Extend(extend, value)),
        }
    }

    /// The low `size` bytes, widened with zeros.
    pub fn low(&mut self, size: u8, value: Value) -> Value {
        self.extend(Extend { size, signed: false }, value)
    }

    pub fn signed(&mut self, size: u8, value: Value) -> Value {
        self.extend(Extend { size, signed: true }, value)
    }

    pub fn bit(&mut self, value: Value, index: u32) -> Value {
        let shifted = self.with(Binary::ShiftRight, value, index.into());
        self.with(Binary::And, shifted, 1)
    }

    /// `chosen` if the condition holds, and else `other`.
    pub fn select(&mut self, (condition, negated): (Value, bool), chosen: Value, other: Value) -> Value {
        self.op(if negated { Op::Select(condition, other, chosen) } else { Op::Select(condition, chosen, other) })
    }

    /// The condition for a signed "less than" after a subtraction.
    pub fn less(&mut self) -> Value {
        let (sign, overflow) = (self.flag(Flag::Sign), self.flag(Flag::Overflow));
        self.binary(Binary::Xor, sign, overflow)
    }

    pub fn or_equal(&mut self, condition: Value) -> Value {
        let zero = self.flag(Flag::Zero);
        self.binary(Binary::Or, condition, zero)
    }

    pub fn load(&mut self, address: Value, size: u16) -> Value {
        self.op(Op::Load { address, size })
    }

    pub fn store(&mut self, address: Value, size: u16, value: Value) {
        self.op(Op::Store { address, size, value });
    }

    /// A direct jump or call.
    pub fn direct(&mut self, kind: Transfer, target: Addr) -> Control {
        Control::Transfer { kind, target: self.op(Op::Address(target)), landing: Landing::Unchecked }
    }

    pub fn function(&mut self, name: u64, arguments: &[Value]) -> Value {
        let function = self.op(Op::Function(name));
        arguments.iter().fold(function, |function, &argument| self.apply(function, argument))
    }

    pub fn apply(&mut self, function: Value, argument: Value) -> Value {
        self.op(Op::Apply(function, argument))
    }

    /// Applies `function` to the value of each of `registers` and `flags`.
    pub fn apply_to_all(&mut self, function: Value, registers: RegSet, flags: Flags) -> Value {
        let locations = registers.iter().map(Location::Reg).chain(flags.iter().map(Location::Flag));
        locations.fold(function, |function, location| self.apply_to(function, location))
    }

    pub fn apply_to(&mut self, function: Value, location: Location) -> Value {
        let argument = self.op(Op::Read(location));
        self.apply(function, argument)
    }

    /// Carries out `function`, which also reads and writes the rest.
    pub fn perform(&mut self, function: Value) -> Results {
        let applied = self.apply_to(function, Location::Rest);
        let mut results = Results::of(self.op(Op::Perform(applied)));
        self.overwrite(&mut results, Location::Rest);
        results
    }

    /// The next result. One that may be an `old` value takes that as an argument, which the other results do not.
    pub fn draw(&mut self, results: &mut Results, old: Option<Value>) -> Value {
        let function = old.map_or(results.applied, |old| self.apply(results.applied, old));
        let number = self.constant(results.drawn);
        results.drawn += 1;
        self.apply(function, number)
    }

    pub fn overwrite(&mut self, results: &mut Results, location: Location) {
        let value = self.draw(results, None);
        self.write(location, value);
    }

    pub fn maybe_write(&mut self, results: &mut Results, location: Location) {
        let old = self.op(Op::Read(location));
        let value = self.draw(results, Some(old));
        self.write(location, value);
    }

    /// Gives a result to each of the flags that may have `changed`.
    pub fn draw_flags(&mut self, results: &mut Results, changed: Flags, usage: FlagUse) {
        for flag in changed.iter() {
            if usage.overwrites.contains(flag) {
                self.overwrite(results, Location::Flag(flag));
            } else {
                self.maybe_write(results, Location::Flag(flag));
            }
        }
    }
}
