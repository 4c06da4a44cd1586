use hotfold_base::Addr;
use iced_x86::{Code, Instruction, Mnemonic, OpKind, Register};
use smallvec::{SmallVec, smallvec};

use super::decode::{decoder, instructions};
use super::frequent::ENCODINGS;
use crate::check::{Branch, Bypass, Check, Far, FramedCall, Guard, Loaded, Lookups, Stub};
use crate::{Flow, Insn, Reference, Role};

/// The System V ABI lets a function keep data this far below the stack pointer.
const RED_ZONE: i64 = 128;

pub(crate) struct Checker;

impl Check for Checker {
    fn first(&self, code: Loaded) -> Option<Insn> {
        ENCODINGS.first(code.bytes, code.addr).or_else(|| instructions(code.bytes, code.addr).next())
    }

    fn copy(&self, old: &Insn, old_bytes: &[u8], new: Loaded) -> Option<Addr> {
        if old.flow != Flow::Call && !matches!(old.reference, Reference::Access | Reference::Address) {
            return (old_bytes == new.bytes).then_some(old.target);
        }
        let (before, rest) = new.bytes.split_at_checked(old.field.into())?;
        let (distance, after) = rest.split_first_chunk()?;
        let equal = old_bytes.starts_with(before) && old_bytes.get(before.len() + 4..) == Some(after);
        equal.then(|| (new.addr + u64::from(old.len)).offset(i32::from_le_bytes(*distance).into()))
    }

    fn rewritten(&self, _old: &Insn, _old_bytes: &[u8], _new: Loaded) -> Option<Stub> {
        None
    }

    fn far(&self, _code: Loaded) -> Option<Far> {
        None
    }

    fn lookups(&self, _old: Loaded, _new: Loaded) -> Option<Lookups> {
        None
    }

    fn erratum(&self, _code: Loaded) -> Option<Addr> {
        None
    }

    fn branch(&self, old: Loaded, new: Loaded) -> Option<Branch> {
        let (mut old, length) = (decoder(old.bytes, old.addr).decode(), new.bytes.len());
        let new = Some(decoder(new.bytes, new.addr).decode()).filter(|new| new.len() == length)?;
        let target = Addr(new.near_branch_target());
        if new.code().as_near_branch() == old.code().as_near_branch() {
            return Some(Branch { target, inverted: false });
        }
        let has_opposite = old.is_jcc_short_or_near();
        old.negate_condition_code();
        let opposite = has_opposite && new.code().as_near_branch() == old.code().as_near_branch();
        opposite.then_some(Branch { target, inverted: true })
    }

    fn bypass(&self, old: Loaded, new: Loaded) -> Option<Bypass> {
        let old_jump = instructions(old.bytes, old.addr).find(|insn| insn.role != Role::Marker)?;
        let old = decoder(&old.bytes[(old_jump.addr - old.addr) as usize..], old_jump.addr).decode();
        let new = Some(decoder(new.bytes, new.addr).decode()).filter(|raw| raw.len() == new.bytes.len())?;
        let is_call = new.code() == Code::Call_rm64;
        let is_same = (is_call || new.code() == Code::Jmp_rm64) && operand(&old) == operand(&new);
        (old_jump.flow == Flow::IndirectJump && is_same).then_some(Bypass { old_jump, is_call })
    }

    fn guard(&self, old: Loaded, new: Loaded) -> Option<Guard> {
        let old = decoder(old.bytes, old.addr).decode();
        let all: SmallVec<[Instruction; 5]> = decoder(new.bytes, new.addr).into_iter().collect();
        let (compare, expected, branch) = match &all[..] {
            [compare, branch] if compare.code() == Code::Cmp_rm64_imm32 => (compare, compare.immediate(1), branch),
            [save, form, compare, restore, branch] => {
                let spare = form.op0_register();
                let is_unused =
                    ![old.op0_register(), old.memory_base(), old.memory_index(), Register::RSP].contains(&spare);
                let is_saved =
                    save.code() == Code::Mov_rm64_r64 && save.op1_register() == spare && below_the_stack(save);
                let is_restored =
                    restore.code() == Code::Mov_r64_rm64 && restore.op0_register() == spare && below_the_stack(restore);
                let compares = compare.code() == Code::Cmp_rm64_r64 && compare.op1_register() == spare;
                let holds = is_unused && is_saved && is_restored && compares && !below_the_stack(&old);
                (compare, relative(form, Code::Lea_r64_m).filter(|_| holds)?.0, branch)
            }
            _ => return None,
        };
        let taken_if_equal = branch.mnemonic() == Mnemonic::Je;
        let is_a_guard = operand(compare) == operand(&old) && (taken_if_equal || branch.mnemonic() == Mnemonic::Jne);
        let target = Addr(branch.near_branch_target());
        let (expected, is_relative) = (Addr(expected), all.len() > 2);
        is_a_guard.then_some(Guard { expected, is_relative, changes_link: false, target, taken_if_equal })
    }

    /// Each has 32 bits of distance after its opcode, but for those that reach only a signed byte from their end.
    fn may_lead_far(&self, code: Loaded, near: u64, wanted: &dyn Fn(Addr) -> bool) -> bool {
        let leads_there = |field: usize| {
            let distance =
                code.bytes.get(field..).and_then(<[u8]>::first_chunk).map(|&bytes| i32::from_le_bytes(bytes));
            distance.is_some_and(|distance| wanted((code.addr + field as u64 + 4).offset(distance.into())))
        };
        let is_far_form = |at: usize| matches!(code.bytes[at..], [0x0f, 0x80..=0x8f, ..]);
        near < 128
            || memchr::memchr3_iter(0xe8, 0xe9, 0xf8, code.bytes).any(|at| leads_there(at + 1))
            || memchr::memchr_iter(0x0f, code.bytes).any(|at| is_far_form(at) && leads_there(at + 2))
    }

    fn stack_step(&self, new: Loaded) -> Option<i64> {
        let step = Some(decoder(new.bytes, new.addr).decode()).filter(|raw| raw.len() == new.bytes.len())?;
        if step.code() == Code::Push_r64 { Some(8) } else { adds(&step, Register::RSP).map(|raised| -raised) }
    }

    /// A pop forms its address once it has raised the stack pointer again.
    fn framed_call(&self, new: Loaded) -> Option<FramedCall> {
        let all: SmallVec<[Instruction; 4]> = decoder(new.bytes, new.addr).into_iter().collect();
        let [skip, store, jump, call] = &all[..] else { return None };
        let expected = [Code::Jmp_rel8_64, Code::Pop_rm64, Code::Jmp_rel32_64, Code::Call_rel32_64];
        let holds = [skip, store, jump, call].map(Instruction::code) == expected
            && (skip.near_branch_target(), call.near_branch_target()) == (call.ip(), store.ip())
            && is_on_the_stack(store);
        let (target, stack_depths) = (Addr(jump.near_branch_target()), smallvec![after(skip, 8), after(store, 0)]);
        let stub = Stub { target, changes_flags: false, stack_depths };
        holds.then(|| FramedCall { slot: store.memory_displacement64(), stub })
    }

    fn counter(&self, new: Loaded) -> Option<Stub> {
        let all: SmallVec<[Instruction; 7]> = decoder(new.bytes, new.addr).into_iter().collect();
        let [lower, save, body @ .., restore, raise] = &all[..] else {
            let [only] = &all[..] else { return None };
            return Some(Stub { target: increment(only)?, changes_flags: true, ..Stub::default() });
        };
        let target = match (save.code(), body, restore.code()) {
            (Code::Pushfq, [only], Code::Popfq) => increment(only)?,
            (Code::Push_r64, [load, add, store], Code::Pop_r64) if save.op0_register() == restore.op0_register() => {
                increment_through(save.op0_register(), load, add, store)?
            }
            _ => return None,
        };
        let skipped = adds(raise, Register::RSP).filter(|&skipped| skipped >= RED_ZONE)?;
        let depth = u32::try_from(skipped).ok().filter(|_| adds(lower, Register::RSP) == Some(-skipped))?;
        let stack_depths =
            smallvec![after(lower, depth), after(save, depth + 8), after(restore, depth), after(raise, 0)];
        Some(Stub { target, changes_flags: false, stack_depths })
    }

    /// The probe may overwrite the red zone, as the call is about to. The recorder pops its two arguments.
    fn probe(&self, old: Loaded, new: Loaded) -> Option<Stub> {
        let old = decoder(old.bytes, old.addr).decode();
        let all: SmallVec<[Instruction; 3]> = decoder(new.bytes, new.addr).into_iter().collect();
        let [target, site, call] = &all[..] else { return None };
        let expected = [Code::Push_rm64, Code::Pushq_imm32, Code::Call_rel32_64];
        ([target, site, call].map(Instruction::code) == expected && operand(target) == operand(&old)).then(|| Stub {
            target: Addr(call.near_branch_target()),
            changes_flags: true,
            stack_depths: smallvec![after(target, 8), after(site, 16), after(call, 0)],
        })
    }
}

fn after(raw: &Instruction, depth: u32) -> (Addr, u32) {
    (Addr(raw.next_ip()), depth)
}

/// Everything that tells one first operand from another.
fn operand(raw: &Instruction) -> impl PartialEq {
    // The prefix of the data segment means nothing, but for `notrack` on a jump.
    let segment = Some(raw.segment_prefix()).filter(|&segment| segment != Register::DS).unwrap_or(Register::None);
    let registers = [raw.op0_register(), segment, raw.memory_base(), raw.memory_index()];
    (raw.op0_kind(), registers, raw.memory_index_scale(), raw.memory_displacement64())
}

/// The address of the memory operand of a `code` instruction, if it is relative to the program counter.
fn relative(raw: &Instruction, code: Code) -> Option<Addr> {
    let plain = raw.code() == code && raw.memory_base() == Register::RIP && !raw.has_segment_prefix();
    plain.then(|| Addr(raw.memory_displacement64()))
}

/// Whether the memory operand lies at a fixed distance from the stack pointer.
fn is_on_the_stack(raw: &Instruction) -> bool {
    (raw.memory_base(), raw.memory_index(), raw.segment_prefix()) == (Register::RSP, Register::None, Register::None)
}

/// Whether it is the word just below the stack pointer.
fn below_the_stack(raw: &Instruction) -> bool {
    is_on_the_stack(raw) && raw.memory_displacement64() as i64 == -8
}

fn increment(raw: &Instruction) -> Option<Addr> {
    relative(raw, Code::Inc_rm64)
}

/// What a `lea` adds to `register`.
fn adds(raw: &Instruction, register: Register) -> Option<i64> {
    let in_place = raw.op0_register() == register && raw.memory_base() == register;
    let plain =
        raw.code() == Code::Lea_r64_m && raw.op1_kind() == OpKind::Memory && raw.memory_index() == Register::None;
    (plain && in_place).then(|| raw.memory_displacement64() as i64)
}

fn increment_through(spilled: Register, load: &Instruction, add: &Instruction, store: &Instruction) -> Option<Addr> {
    let counter = relative(load, Code::Mov_r64_rm64)?;
    let uses_spilled = spilled != Register::RSP && load.op0_register() == spilled && store.op1_register() == spilled;
    let adds_one = adds(add, spilled) == Some(1) && relative(store, Code::Mov_rm64_r64) == Some(counter);
    (uses_spilled && adds_one).then_some(counter)
}
