//! Lowers the portable routines. Their speed hardly matters, so each step has one plain encoding.

use super::emit::{jump, with_rel32};
use crate::routine::{Condition, Linkage, Operand, Routine, Step, Syscall, Var, Width};
use crate::{Code, Target};

/// rdi, rsi, rdx, r10, r8, r9; rax; rbx, rbp and r12 to r15.
const VARS: [u8; 13] = [7, 6, 2, 10, 8, 9, 0, 3, 5, 12, 13, 14, 15];
const RAX: u8 = 0;
/// rcx, which holds a step's constant operand.
const TEMPORARY: u8 = 1;
const RSP: u8 = 4;
/// Overwritten by `syscall`.
const R11: u8 = 11;

fn register(var: Var) -> u8 {
    VARS[usize::from(var.0)]
}

pub(super) fn lower(routine: &Routine, code: &mut Code) {
    let saved = match routine.linkage {
        Linkage::Startup(_) => {
            code.put(&[0xf3, 0x0f, 0x1e, 0xfa]); // endbr64
            [&VARS[..], &[TEMPORARY, R11]].concat()
        }
        Linkage::Recorder => [&VARS[..3], &[TEMPORARY]].concat(),
    };
    for (&saved, depth) in saved.iter().zip(1..) {
        stack_operation(0x50, saved, depth * 8, code);
    }
    if routine.linkage == Linkage::Recorder {
        let above_return_address = saved.len() as u8 * 8 + 8;
        with_memory(&[0x8b], register(Var::ARGS[0]), RSP, above_return_address, code);
        with_memory(&[0x8b], register(Var::ARGS[1]), RSP, above_return_address + 8, code);
    }
    routine.lower(code, step);
    for (depth, &saved) in saved.iter().enumerate().rev() {
        stack_operation(0x58, saved, depth as u32 * 8, code);
    }
    match routine.linkage {
        Linkage::Startup(Some(target)) => jump(1, target, code),
        Linkage::Startup(None) => code.put(&[0xc3]),
        Linkage::Recorder => code.put(&[0xc2, 16, 0]), // ret 16
    }
}

fn stack_operation(opcode: u8, register: u8, depth_after: u32, code: &mut Code) {
    code.put(if register >= 8 { &[0x41] } else { &[] });
    code.put(&[opcode | register & 7]);
    code.set_stack_depth(depth_after);
}

fn step(step: Step, code: &mut Code) {
    let mut binary = |opcode: &[u8], var: Var, operand: Operand| {
        let source = in_register(operand, code);
        with_register(opcode, register(var), source, code);
    };
    match step {
        Step::Add(var, operand) => binary(&[0x03], var, operand),
        Step::Subtract(var, operand) => binary(&[0x2b], var, operand),
        Step::Multiply(var, operand) => binary(&[0x0f, 0xaf], var, operand),
        Step::And(var, operand) => binary(&[0x23], var, operand),
        Step::Compare(var, operand) => binary(&[0x3b], var, operand),
        Step::If(var, condition, operand, label) => {
            binary(&[0x3b], var, operand);
            with_rel32(&[0x0f, branch_opcode(condition)], Target::Local(label.0), code);
        }
        Step::Set(var, operand) => set(register(var), operand, code),
        Step::ShiftLeft(var, bits) => shift(4, var, bits, code),
        Step::ShiftRight(var, bits) => shift(5, var, bits, code),
        Step::Load(var, width, base, offset) => {
            let opcode: &[u8] = if width == Width::Byte { &[0x0f, 0xb6] } else { &[0x8b] };
            with_memory(opcode, register(var), register(base), offset, code);
        }
        Step::Store(operand, width, base, offset) => {
            let source = in_register(operand, code);
            with_memory(if width == Width::Byte { &[0x88] } else { &[0x89] }, source, register(base), offset, code);
        }
        Step::Increment { base, offset, atomic } => {
            code.put(if atomic { &[0xf0] } else { &[] });
            with_memory(&[0xff], 0, register(base), offset, code);
        }
        Step::EntryStack(var) => with_memory(&[0x8d], register(var), RSP, (VARS.len() as u8 + 2) * 8, code),
        Step::Goto(label) => jump(1, Target::Local(label.0), code),
        Step::Mark(_) => {}
        Step::System(call) => {
            set(RAX, Operand::Number(number(call)), code);
            code.put(&[0x0f, 0x05]);
        }
    }
}

fn in_register(operand: Operand, code: &mut Code) -> u8 {
    if let Operand::Var(var) = operand {
        return register(var);
    }
    set(TEMPORARY, operand, code);
    TEMPORARY
}

fn set(to: u8, operand: Operand, code: &mut Code) {
    match operand {
        Operand::Var(from) => with_register(&[0x8b], to, register(from), code),
        Operand::Address(target) => with_rel32(&[rex(to, 0), 0x8d, (to & 7) << 3 | 0x05], target, code),
        Operand::Number(number) => match i32::try_from(number) {
            Ok(number) => {
                with_register(&[0xc7], 0, to, code);
                code.put(&number.to_le_bytes());
            }
            Err(_) => {
                code.put(&[rex(0, to), 0xb8 | to & 7]);
                code.put(&number.to_le_bytes());
            }
        },
    }
}

fn shift(operation: u8, var: Var, bits: u8, code: &mut Code) {
    with_register(&[0xc1], operation, register(var), code);
    code.put(&[bits]);
}

/// The prefix of a 64-bit operation on these two fields of the ModR/M byte.
fn rex(reg: u8, rm: u8) -> u8 {
    0x48 | reg >> 3 << 2 | rm >> 3
}

fn with_register(opcode: &[u8], reg: u8, rm: u8, code: &mut Code) {
    code.put(&[rex(reg, rm)]);
    code.put(opcode);
    code.put(&[0xc0 | (reg & 7) << 3 | rm & 7]);
}

fn with_memory(opcode: &[u8], reg: u8, base: u8, offset: u8, code: &mut Code) {
    code.put(&[rex(reg, base)]);
    code.put(opcode);
    // Always with a SIB byte and a 32-bit displacement, a form that every base register has.
    code.put(&[0x84 | (reg & 7) << 3, 0x20 | base & 7, offset, 0, 0, 0]);
}

fn branch_opcode(condition: Condition) -> u8 {
    match condition {
        Condition::Below => 0x82,
        Condition::NotBelow => 0x83,
        Condition::Equal => 0x84,
        Condition::NotEqual => 0x85,
        Condition::Less => 0x8c,
    }
}

fn number(call: Syscall) -> i64 {
    match call {
        Syscall::Read => 0,
        Syscall::Write => 1,
        Syscall::Close => 3,
        Syscall::Mmap => 9,
        Syscall::Munmap => 11,
        Syscall::Ioctl => 16,
        Syscall::Pread => 17,
        Syscall::Pwrite => 18,
        Syscall::GetPid => 39,
        Syscall::Fcntl => 72,
        Syscall::GetPgid => 121,
        Syscall::Fstatfs => 138,
        Syscall::ClockGetTime => 228,
        Syscall::OpenAt => 257,
        Syscall::UnlinkAt => 263,
        Syscall::LinkAt => 265,
        Syscall::Fallocate => 285,
        Syscall::Prlimit => 302,
        Syscall::RenameAt2 => 316,
    }
}
