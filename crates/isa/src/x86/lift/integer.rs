//! The moves, arithmetic and stack operations that are modelled exactly.

use iced_x86::{Code, Mnemonic, OpKind, Register};

use super::Lifter;
use super::opaque::name;
use super::operands::{Operand, RSP};
use crate::builder::Results;
use crate::effects::{Arithmetic, Binary, Op, Value};
use crate::x86::flags::{changed, flag_use};
use crate::{Extend, Flag, Flags, Reg};

/// The flags that tell of the result alone.
const OF_RESULT: Flags = Flags::of(&[Flag::Zero, Flag::Sign, Flag::Parity]);
const CARRY: Flags = Flags::of(&[Flag::Carry]);

impl Lifter<'_> {
    /// False, with nothing lifted, for any other instruction.
    pub(super) fn integer(&mut self) -> bool {
        use Mnemonic::*;
        let raw = self.raw;
        if (0..raw.op_count()).any(|index| raw.op_kind(index) == OpKind::Register && !raw.op_register(index).is_gpr()) {
            return false;
        }
        match raw.mnemonic() {
            Mov | Movzx => self.transfer(false),
            Movsx | Movsxd => self.transfer(true),
            Lea => {
                let address = self.effective_address(0);
                self.set_destination(address);
            }
            Cbw => self.widen(Register::AL, Register::AX, 0),
            Cwde => self.widen(Register::AX, Register::EAX, 0),
            Cdqe => self.widen(Register::EAX, Register::RAX, 0),
            Cwd => self.widen(Register::AX, Register::DX, 63),
            Cdq => self.widen(Register::EAX, Register::EDX, 63),
            Cqo => self.widen(Register::RAX, Register::RDX, 63),
            Xchg if raw.op0_kind() == OpKind::Register => {
                let (first, second) = (self.source(0, 8), self.source(1, 8));
                self.set_register(raw.op0_register(), second);
                self.set_register(raw.op1_register(), first);
            }
            Add | Sub | Cmp | And | Test | Or | Xor | Adc | Sbb => self.arithmetic(),
            Inc | Dec | Neg | Not => self.unary(),
            Imul if raw.op_count() > 1 => self.multiply(),
            Shl | Sal | Shr | Sar if raw.op1_kind() != OpKind::Register => return self.shift(),
            Seto | Setno | Setb | Setae | Sete | Setne | Setbe | Seta | Sets | Setns | Setp | Setnp | Setl | Setge
            | Setle | Setg => {
                let (condition, negated) = self.condition();
                let value = self.b.with(Binary::Xor, condition, negated.into());
                self.set_destination(value);
            }
            Cmovo | Cmovno | Cmovb | Cmovae | Cmove | Cmovne | Cmovbe | Cmova | Cmovs | Cmovns | Cmovp | Cmovnp
            | Cmovl | Cmovge | Cmovle | Cmovg => {
                let (condition, old, new) = (self.condition(), self.source(0, 8), self.source(1, 8));
                let value = self.b.select(condition, new, old);
                self.set_destination(value);
            }
            Push => {
                let size = -raw.stack_pointer_increment() as u8;
                let value = self.source(0, size);
                self.push(value, size);
            }
            Pop => self.pop_operand(),
            Pushfq => {
                let flags = self.b.op(Op::SaveFlags);
                self.push(flags, 8);
            }
            Popfq => {
                let flags = self.pop(RSP, 8, 8);
                self.b.op(Op::RestoreFlags(flags));
            }
            Leave if raw.code() == Code::Leaveq => {
                const RBP: Reg = Reg(5);
                let saved = self.pop(RBP, 8, 8);
                self.b.set_reg(RBP, saved);
            }
            _ => return false,
        }
        true
    }

    fn transfer(&mut self, signed: bool) {
        let value = self.source(1, self.size(0));
        let value = if signed { self.b.signed(self.size(1), value) } else { value };
        self.set_destination(value);
    }

    fn widen(&mut self, from: Register, to: Register, shift: u64) {
        let value = self.register(from);
        let value = self.b.signed(from.size() as u8, value);
        let value = self.b.with(Binary::ShiftRightSigned, value, shift);
        self.set_register(to, value);
    }

    fn pop_operand(&mut self) {
        let step = i64::from(self.raw.stack_pointer_increment());
        let value = self.pop(RSP, step as u8, step);
        let destination = match self.raw.op0_kind() {
            OpKind::Memory => Operand::Memory { address: self.address_with(step), size: step as u8 },
            _ => Operand::Register(self.raw.op0_register()),
        };
        self.set(destination, value);
    }

    /// `xor eax, eax`, `sbb eax, eax` and `or eax, -1` only seem to read their destination.
    fn inputs(&mut self, destination: Operand, size: u8) -> (Value, Value) {
        let ones = Extend { size, signed: false }.apply(u64::MAX);
        let both = match (self.raw.mnemonic(), destination, self.operand(1, size)) {
            (Mnemonic::Xor | Mnemonic::Sub | Mnemonic::Sbb, Operand::Register(to), Operand::Register(from))
                if to == from =>
            {
                self.b.constant(0)
            }
            (Mnemonic::Or, Operand::Register(_), Operand::Immediate(number)) if number == ones => self.b.constant(ones),
            (_, _, source) => return (self.get(destination), self.get(source)),
        };
        (both, both)
    }

    fn arithmetic(&mut self) {
        let (mnemonic, size) = (self.raw.mnemonic(), self.size(0));
        let destination = self.operand(0, size);
        let (left, right) = self.inputs(destination, size);
        let result = match mnemonic {
            Mnemonic::Cmp => return self.b.set_flags(Flags::ALL, Arithmetic::Subtract, size, left, right),
            Mnemonic::Test => return self.b.set_flags(Flags::ALL, Arithmetic::And, size, left, right),
            Mnemonic::Add => {
                self.b.set_flags(Flags::ALL, Arithmetic::Add, size, left, right);
                self.b.binary(Binary::Add, left, right)
            }
            Mnemonic::Sub => {
                self.b.set_flags(Flags::ALL, Arithmetic::Subtract, size, left, right);
                self.b.subtract(left, right)
            }
            Mnemonic::And => {
                self.b.set_flags(Flags::ALL, Arithmetic::And, size, left, right);
                self.b.binary(Binary::And, left, right)
            }
            Mnemonic::Or | Mnemonic::Xor => {
                let binary = if mnemonic == Mnemonic::Or { Binary::Or } else { Binary::Xor };
                let result = if left == right { left } else { self.b.binary(binary, left, right) };
                self.b.set_flags(Flags::ALL, Arithmetic::And, size, result, result);
                result
            }
            _ => {
                let binary = if mnemonic == Mnemonic::Adc { Binary::Add } else { Binary::Subtract };
                let (partial, carry) = (self.b.binary(binary, left, right), self.b.flag(Flag::Carry));
                self.uninterpreted_flags(Flags::ALL, &[left, right, carry]);
                self.b.binary(binary, partial, carry)
            }
        };
        self.set(destination, result);
    }

    fn unary(&mut self) {
        let size = self.size(0);
        let destination = self.operand(0, size);
        let value = self.get(destination);
        let result = match self.raw.mnemonic() {
            Mnemonic::Not => self.b.with(Binary::Xor, value, u64::MAX),
            Mnemonic::Neg => {
                let zero = self.b.constant(0);
                self.b.set_flags(Flags::ALL, Arithmetic::Subtract, size, zero, value);
                self.b.binary(Binary::Subtract, zero, value)
            }
            mnemonic => {
                let (of, by) =
                    if mnemonic == Mnemonic::Inc { (Arithmetic::Add, 1) } else { (Arithmetic::Subtract, -1) };
                let one = self.b.constant(1);
                self.b.set_flags(Flags::ALL - CARRY, of, size, value, one);
                self.b.offset(value, by)
            }
        };
        self.set(destination, result);
    }

    fn multiply(&mut self) {
        let (size, last) = (self.size(0), self.raw.op_count() - 1);
        let (left, right) = (self.source(last - 1, size), self.source(last, size));
        self.uninterpreted_flags(Flags::ALL, &[left, right]);
        let product = self.b.binary(Binary::Multiply, left, right);
        self.set_destination(product);
    }

    /// Leaves out a count of zero, which changes no flag, and one that shifts every bit out.
    fn shift(&mut self) -> bool {
        let size = self.size(0);
        let (bits, count) = (u32::from(size) * 8, u32::from(self.raw.immediate8()) % if size == 8 { 64 } else { 32 });
        if count == 0 || count >= bits {
            return false;
        }
        let destination = self.operand(0, size);
        let value = self.get(destination);
        let (binary, shifted, last_out) = match self.raw.mnemonic() {
            Mnemonic::Shr => (Binary::ShiftRight, value, count - 1),
            Mnemonic::Sar => (Binary::ShiftRightSigned, self.b.signed(size, value), count - 1),
            _ => (Binary::ShiftLeft, value, bits - count),
        };
        let (result, carry) = (self.b.with(binary, shifted, count.into()), self.b.bit(value, last_out));
        self.b.set_flag(Flag::Carry, carry);
        self.b.set_flags(OF_RESULT, Arithmetic::And, size, result, result);
        self.uninterpreted_flags(Flags::ALL - OF_RESULT - CARRY, &[value]);
        self.set(destination, result);
        true
    }

    fn uninterpreted_flags(&mut self, flags: Flags, arguments: &[Value]) {
        let mut results = Results::of(self.b.function(name(self.raw), arguments));
        self.b.draw_flags(&mut results, flags & changed(self.raw), flag_use(self.raw));
    }
}
