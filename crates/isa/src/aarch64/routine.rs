//! Lowers the portable routines. Their speed hardly matters, so each step has one plain encoding.

use super::assemble::{
    CONDITIONAL_FIELD, add_immediate, copy_register, increment, put, set_address, set_number, three, two, with_field,
    with_saved,
};
use super::emit::jump;
use super::word::{SP, ZR};
use crate::routine::{Condition, Linkage, Operand, Routine, Step, Syscall, Var, Width};
use crate::{Code, Target};

/// Each variable is the register of its own number. These hold a step's operands, and the number of a system call.
const TEMPORARIES: [u8; 3] = [13, 14, 15];
const SYSCALL_NUMBER: u8 = 8;
/// Where the variable that lives in [`SYSCALL_NUMBER`] waits during a system call.
const PARKED: u8 = TEMPORARIES[0];

/// Start-up code saves x0 to x15.
const SAVED_PAIRS: usize = 8;

const BTI_JC: u32 = 0xd503_24df;
const RET: u32 = 0xd65f_03c0;

pub(super) fn lower(routine: &Routine, code: &mut Code) {
    put(BTI_JC, code);
    match routine.linkage {
        Linkage::Startup(next) => {
            let all: [[u8; 2]; SAVED_PAIRS] = std::array::from_fn(|index| [index as u8 * 2, index as u8 * 2 + 1]);
            with_saved(&all, code, |code| routine.lower(code, step));
            match next {
                Some(target) => jump(target, code),
                None => put(RET, code),
            }
        }
        // The caller has saved the three arguments.
        Linkage::Recorder => {
            let [first, second, third] = TEMPORARIES;
            with_saved(&[[first, second], [third, Var::LOCALS[0].0]], code, |code| routine.lower(code, step));
            put(RET, code);
        }
    }
}

fn step(step: Step, code: &mut Code) {
    let mut binary = |opcode: u32, to: u8, Var(left): Var, operand: Operand| {
        let right = in_register(operand, code);
        put(three(opcode, to, left, right), code);
    };
    match step {
        Step::Add(var, operand) => binary(0x8b00_0000, var.0, var, operand),
        Step::Subtract(var, operand) => binary(0xcb00_0000, var.0, var, operand),
        Step::Multiply(var, operand) => binary(0x9b00_7c00, var.0, var, operand),
        Step::And(var, operand) => binary(0x8a00_0000, var.0, var, operand),
        Step::ShiftLeft(var, bits) => binary(0x9ac0_2000, var.0, var, i64::from(bits).into()),
        Step::ShiftRight(var, bits) => binary(0x9ac0_2400, var.0, var, i64::from(bits).into()),
        Step::Compare(var, operand) => binary(0xeb00_0000, ZR, var, operand),
        Step::If(var, condition, operand, label) => {
            binary(0xeb00_0000, ZR, var, operand); // cmp
            with_field(0x5400_0000 | condition_code(condition), CONDITIONAL_FIELD, Target::Local(label.0), code);
        }
        Step::Set(var, operand) => set(var.0, operand, code),
        Step::Load(var, width, base, offset) => put(access(0x3840_0000, var.0, width, base, offset), code),
        Step::Store(operand, width, base, offset) => {
            let source = in_register(operand, code);
            put(access(0x3800_0000, source, width, base, offset), code);
        }
        Step::Increment { base, offset, atomic } => {
            let [address, value, status] = TEMPORARIES;
            add_immediate(address, base.0, offset.into(), code);
            increment(address, value, atomic.then_some(status), code);
        }
        Step::EntryStack(var) => add_immediate(var.0, SP, SAVED_PAIRS as u32 * 16, code),
        Step::Goto(label) => jump(Target::Local(label.0), code),
        Step::Mark(_) => {}
        Step::System(call) => {
            copy_register(PARKED, SYSCALL_NUMBER, code);
            set_number(SYSCALL_NUMBER, number(call), code);
            put(0xd400_0001, code); // svc 0
            copy_register(SYSCALL_NUMBER, PARKED, code);
            copy_register(Var::RESULT.0, 0, code);
        }
    }
}

/// `ldur` or `stur`, whose offsets need no alignment.
fn access(byte_opcode: u32, data: u8, width: Width, base: Var, offset: u8) -> u32 {
    let size = if width == Width::Word { 3 } else { 0 };
    two(byte_opcode | size << 30 | u32::from(offset) << 12, data, base.0)
}

fn in_register(operand: Operand, code: &mut Code) -> u8 {
    if let Operand::Var(var) = operand {
        return var.0;
    }
    set(TEMPORARIES[0], operand, code);
    TEMPORARIES[0]
}

fn set(to: u8, operand: Operand, code: &mut Code) {
    match operand {
        Operand::Var(from) => copy_register(to, from.0, code),
        Operand::Address(target) => set_address(to, target, code),
        Operand::Number(number) => set_number(to, number as u64, code),
    }
}

fn condition_code(condition: Condition) -> u32 {
    match condition {
        Condition::Equal => 0x0,
        Condition::NotEqual => 0x1,
        Condition::NotBelow => 0x2,
        Condition::Below => 0x3,
        Condition::Less => 0xb,
    }
}

fn number(call: Syscall) -> u64 {
    match call {
        Syscall::Fcntl => 25,
        Syscall::Ioctl => 29,
        Syscall::UnlinkAt => 35,
        Syscall::LinkAt => 37,
        Syscall::Fstatfs => 44,
        Syscall::Fallocate => 47,
        Syscall::OpenAt => 56,
        Syscall::Close => 57,
        Syscall::Read => 63,
        Syscall::Write => 64,
        Syscall::Pread => 67,
        Syscall::Pwrite => 68,
        Syscall::ClockGetTime => 113,
        Syscall::GetPgid => 155,
        Syscall::GetPid => 172,
        Syscall::Munmap => 215,
        Syscall::Mmap => 222,
        Syscall::Prlimit => 261,
        Syscall::RenameAt2 => 276,
    }
}
