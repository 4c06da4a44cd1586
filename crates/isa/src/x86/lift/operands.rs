//! Reads and writes operands. A value that is read is widened with zeros.

use hotfold_base::Addr;
use iced_x86::{OpKind, Register};

use super::Lifter;
use crate::effects::{Binary, Location, Op, Value};
use crate::{Extend, Reg};

pub(super) const RSP: Reg = Reg(4);

// The names of the functions that are no instruction.
const FS_BASE: u64 = 1;
const GS_BASE: u64 = 2;
const LOCKED: u64 = 3;

#[derive(Clone, Copy)]
pub(super) enum Operand {
    Register(Register),
    Memory { address: Value, size: u8 },
    Immediate(u64),
}

pub(super) fn general(register: Register) -> Reg {
    Reg(register.full_register().number() as u8)
}

/// How many bits of the whole register lie below this part.
fn position(register: Register) -> u64 {
    if matches!(register, Register::AH | Register::CH | Register::DH | Register::BH) { 8 } else { 0 }
}

impl Lifter<'_> {
    /// The size of a register or memory operand.
    pub(super) fn size(&self, index: u32) -> u8 {
        match self.raw.op_kind(index) {
            OpKind::Register => self.raw.op_register(index).size() as u8,
            _ => self.raw.memory_size().size() as u8,
        }
    }

    /// A constant is cut to `size`.
    pub(super) fn operand(&mut self, index: u32, size: u8) -> Operand {
        match self.raw.op_kind(index) {
            OpKind::Register => Operand::Register(self.raw.op_register(index)),
            OpKind::Memory => Operand::Memory { address: self.address(), size: self.size(index) },
            _ => Operand::Immediate(Extend { size, signed: false }.apply(self.raw.immediate(index))),
        }
    }

    pub(super) fn source(&mut self, index: u32, size: u8) -> Value {
        let operand = self.operand(index, size);
        self.get(operand)
    }

    pub(super) fn get(&mut self, operand: Operand) -> Value {
        match operand {
            Operand::Register(register) => self.register(register),
            Operand::Memory { address, size } => self.b.load(address, size.into()),
            Operand::Immediate(number) => self.b.constant(number),
        }
    }

    pub(super) fn set(&mut self, operand: Operand, value: Value) {
        match operand {
            Operand::Register(register) => self.set_register(register, value),
            Operand::Memory { address, size } => {
                let value = self.b.low(size, value);
                let value = if self.raw.has_lock_prefix() { self.b.function(LOCKED, &[value]) } else { value };
                self.b.store(address, size.into(), value);
            }
            Operand::Immediate(_) => unreachable!("no instruction writes a constant"),
        }
    }

    pub(super) fn set_destination(&mut self, value: Value) {
        let destination = self.operand(0, 8);
        self.set(destination, value);
    }

    pub(super) fn register(&mut self, register: Register) -> Value {
        let whole = self.b.reg(general(register));
        let shifted = self.b.with(Binary::ShiftRight, whole, position(register));
        self.b.low(register.size() as u8, shifted)
    }

    pub(super) fn set_register(&mut self, register: Register, value: Value) {
        let (reg, size) = (general(register), register.size() as u8);
        let mut value = self.b.low(size, value);
        if size < 4 {
            let (old, mask) = (self.b.latest(Location::Reg(reg)), ((1 << (size * 8)) - 1) << position(register));
            let kept = self.b.with(Binary::And, old, !mask);
            let placed = self.b.with(Binary::ShiftLeft, value, position(register));
            value = self.b.binary(Binary::Or, kept, placed);
        }
        self.b.set_reg(reg, value);
    }

    pub(super) fn address(&mut self) -> Value {
        self.address_with(0)
    }

    /// The address of the memory operand once the stack pointer has risen by `popped`.
    pub(super) fn address_with(&mut self, popped: i64) -> Value {
        let offset = self.effective_address(popped);
        let name = match self.raw.segment_prefix() {
            Register::FS => FS_BASE,
            Register::GS => GS_BASE,
            _ => return offset,
        };
        let rest = self.b.rest();
        let base = self.b.function(name, &[rest]);
        self.b.binary(Binary::Add, base, offset)
    }

    /// Leaves out the segment, and an index that is a vector.
    pub(super) fn effective_address(&mut self, popped: i64) -> Value {
        let (base, index) = (self.raw.memory_base(), self.raw.memory_index());
        let displacement = self.raw.memory_displacement64();
        if base == Register::RIP {
            return self.b.op(Op::Address(Addr(displacement)));
        }
        let mut sum = base.is_gpr().then(|| self.b.reg(general(base)));
        if index.is_gpr() {
            let value = self.register(index);
            let scaled = self.b.with(Binary::ShiftLeft, value, self.raw.memory_index_scale().trailing_zeros().into());
            sum = Some(sum.map_or(scaled, |base| self.b.binary(Binary::Add, base, scaled)));
        }
        let Some(sum) = sum else { return self.b.constant(displacement) };
        let popped = if base.full_register() == Register::RSP { popped } else { 0 };
        let sum = self.b.offset(sum, popped.wrapping_add(displacement as i64));
        if base.is_gpr32() || index.is_gpr32() { self.b.low(4, sum) } else { sum }
    }

    pub(super) fn push(&mut self, value: Value, size: u8) {
        let top = self.b.reg(RSP);
        let top = self.b.offset(top, -i64::from(size));
        self.b.store(top, size.into(), value);
        self.b.set_reg(RSP, top);
    }

    /// Loads from the address in `top`, and leaves the stack pointer `step` above that.
    pub(super) fn pop(&mut self, top: Reg, size: u8, step: i64) -> Value {
        let top = self.b.reg(top);
        let (value, raised) = (self.b.load(top, size.into()), self.b.offset(top, step));
        self.b.set_reg(RSP, raised);
        value
    }
}
