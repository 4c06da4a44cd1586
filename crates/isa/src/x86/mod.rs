//! x86-64. Instructions are copied byte for byte and patched. Only operands are ever encoded again.

mod counters;
mod decode;
mod emit;
mod flags;
mod frequent;
mod lift;
mod loose_hash;
mod operands;
mod routine;
mod synthetic;

use hotfold_base::{Addr, Machine};

use crate::backend::encoded;
use crate::code::Bytes;
use crate::effects::Effects;
use crate::routine::Routine;
use crate::{
    Code, Comparison, Conventions, Effect, Encoded, Field, Flow, Form, Insn, Isa, OutOfReach, Reference, Reg, RegSet,
    Role, ShortReach, Source, StackAccess, Synthetic, Target, memo, summary,
};

pub(crate) struct X86;

static CONVENTIONS: Conventions = Conventions {
    instruction_align: 1,
    trap: &[0xcc],
    jumps: &emit::JUMPS,
    dwarf_stack_pointer: 7,
    stack_pointer: Reg(4),
    register_names: &[
        "rax", "rcx", "rdx", "rbx", "rsp", "rbp", "rsi", "rdi", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15",
    ],
    has_jump_markers: false,
    switches_count_from_labels: false,
    frame_pointer: Reg(5),
    red_zone: synthetic::RED_ZONE,
    // rdi and rsi.
    first_arguments: RegSet(0b1100_0000),
    link_register: None,
    // r10 and r11.
    split_stack_sizes: Some(RegSet(0b1100_0000_0000)),
    carry_is_borrow: true,
    entry_frame_size: 8,
    // rax, rcx, rdx, rsi, rdi and r8 to r11.
    scratch: RegSet(0b1111_1100_0111),
    veneer_registers: RegSet(0),
    linkage: RegSet(1 << 4),
};

impl Isa for X86 {
    fn conventions(&self) -> &'static Conventions {
        &CONVENTIONS
    }

    fn decode(&self, bytes: &[u8], addr: Addr, out: &mut Vec<Insn>) {
        frequent::decode_all(bytes, addr, out);
    }

    fn lift(&self, bytes: &[u8], addr: Addr, out: &mut Effects) -> bool {
        lift::lift(bytes, addr, out)
    }

    fn decode_each(&self, bytes: &[u8], addr: Addr, out: &mut Vec<Insn>) {
        decode::all(bytes, addr, out);
    }

    fn decode_one(&self, bytes: &[u8], addr: Addr) -> Option<Insn> {
        decode::first(bytes, addr)
    }

    fn effect(&self, insn: &Insn, bytes: &[u8]) -> Effect {
        let compute = || summary::effect(|out| self.lift(bytes, insn.addr, out), &CONVENTIONS);
        let key = match (bytes.get(..insn.len.into()), insn.reference) {
            _ if insn.flow == Flow::Invalid => None,
            // The distance of a call or a branch is no part of its effect.
            (Some([0xe8, ..]), _) => Some(&bytes[..1]),
            (Some([0x0f, 0x80..=0x8f, ..]), _) => Some(&bytes[..2]),
            (_, Reference::Access | Reference::Address) => None,
            (own, _) => own,
        };
        key.map_or_else(compute, |key| memo::effect(Machine::X86_64, key, compute))
    }

    fn opcode(&self, bytes: &[u8]) -> u16 {
        decode::opcode(bytes)
    }

    fn fingerprint(&self, insn: &Insn, bytes: &[u8]) -> u64 {
        decode::fingerprint(insn, bytes)
    }

    fn loose_hash(&self, insn: &Insn, bytes: &[u8]) -> Option<u64> {
        loose_hash::loose_hash(insn, bytes)
    }

    fn import_slot(&self, insns: &[Insn], _bytes: &[u8]) -> Option<Addr> {
        // A stub may start with a marker, and mold's with the number of its relocation.
        let skipped = insns.iter().take_while(|insn| insn.role == Role::Marker).count();
        let jump = insns[skipped..].iter().take(2).find(|insn| insn.flow != Flow::Next)?;
        (jump.flow == Flow::IndirectJump && jump.reference == Reference::Access).then_some(jump.target)
    }

    fn register_of_dwarf(&self, number: u16) -> Option<Reg> {
        [0, 2, 1, 3, 6, 7, 5, 4, 8, 9, 10, 11, 12, 13, 14, 15].get(usize::from(number)).copied().map(Reg)
    }

    /// The byte before a displacement names the base register in its low bits. A pop has no displacement.
    fn may_address(&self, code: &[u8], base: Reg, offset: i64) -> bool {
        match offset {
            0 => code.iter().any(|&byte| byte & 0xf8 == 0x58 || [0x24, 0x8f].contains(&byte)) || base != Reg(4),
            _ => memchr::memchr_iter(offset as u8, code).any(|at| at > 0 && code[at - 1] & 7 == base.0 & 7),
        }
    }

    fn is_common(&self, bytes: &[u8]) -> bool {
        match bytes.get(emit::opcode_index(bytes)).copied().unwrap_or(0) {
            // The escapes to the longer opcodes, and so to every vector instruction.
            0x0f | 0x62 | 0x8f | 0xc4 | 0xc5 => true,
            // `adc` and `sbb`.
            0x10..=0x1f => false,
            // The other arithmetic of the first rows, on more than a byte.
            opcode @ ..0x40 => matches!(opcode & 7, 1 | 3 | 5),
            0x50..=0x5f | 0x63 | 0x69 | 0x6b | 0x70..=0x85 | 0x88..=0x8b | 0x8d | 0x90 | 0xa8 | 0xb8..=0xbf => true,
            opcode => matches!(
                opcode,
                0xc1 | 0xc3 | 0xc6 | 0xc7 | 0xcc | 0xd1 | 0xd3 | 0xe8 | 0xe9 | 0xeb | 0xf6 | 0xf7 | 0xff
            ),
        }
    }

    fn short_reach(&self) -> Option<&'static dyn ShortReach> {
        None
    }

    fn is_safe_at(&self, _code: &[u8], _addr: Addr) -> bool {
        true
    }

    fn hazards(&self, _code: &[u8]) -> Vec<u32> {
        Vec::new()
    }

    fn copy(&self, insn: &Insn, bytes: &[u8], code: &mut Code) {
        emit::copy(insn, bytes, code);
    }

    fn jump(&self, form: usize, target: Target, code: &mut Code) {
        emit::jump(form, target, code);
    }

    fn build(&self, synthetic: &Synthetic, code: &mut Code) -> bool {
        synthetic::build(synthetic, code)
    }

    fn assign(&self, to: Reg, source: Source) -> Option<Encoded> {
        encoded(self, &operands::assign(to, source)?)
    }

    fn access_stack(&self, access: StackAccess) -> Option<Encoded> {
        encoded(self, &operands::access_stack(access)?)
    }

    fn rename_fields(&self, bytes: &[u8], choice: u8, rename: &dyn Fn(Reg) -> Reg) -> Option<Bytes> {
        operands::rename_fields(bytes, choice, rename)
    }

    fn is_plain_return(&self, bytes: &[u8]) -> bool {
        matches!(bytes, [0xc3] | [0xf2 | 0xf3, 0xc3])
    }

    fn is_plain_stub(&self, code: &[u8]) -> bool {
        decode::first(code, Addr(0)).is_some_and(|first| first.flow == Flow::IndirectJump)
    }

    fn worth_of_spare(&self, comparison: &Comparison) -> Option<u32> {
        synthetic::worth_of_spare(comparison)
    }

    fn branch_if_equal(&self) -> &'static [u8] {
        &[0x74, 0]
    }

    fn branch_forms(&self, bytes: &[u8]) -> &'static [Form] {
        emit::branch_forms(bytes)
    }

    fn can_invert(&self, bytes: &[u8]) -> bool {
        emit::condition(bytes).is_some()
    }

    fn branch(&self, bytes: &[u8], form: usize, inverted: bool, target: Target, code: &mut Code) {
        emit::branch(bytes, form, inverted, target, code);
    }

    fn pad(&self, size: u32, code: &mut Code) {
        emit::pad(size, code);
    }

    fn patch(&self, field: Field, bytes: &mut [u8], at: Addr, target: Addr) -> Result<(), OutOfReach> {
        emit::patch(field, bytes, at, target)
    }

    fn routine(&self, routine: &Routine, code: &mut Code) {
        routine::lower(routine, code);
    }
}
