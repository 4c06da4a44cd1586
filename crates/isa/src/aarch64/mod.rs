//! AArch64. Every instruction is one word, and few depend on their address.
//!
//! No register is ever presumed free, not even x16 and x17: a linker may use those only between functions.

mod assemble;
mod counters;
mod decode;
mod emit;
mod erratum;
mod flags;
mod lift;
mod loose_hash;
mod operands;
mod reach;
mod routine;
mod synthetic;
#[cfg(test)]
mod tests;
mod word;

use hotfold_base::{Addr, Machine};

use self::word::{Word, is};
use crate::backend::encoded;
use crate::code::Bytes;
use crate::effects::Effects;
use crate::routine::Routine;
use crate::{
    Code, Comparison, Conventions, Effect, Encoded, Field, Flow, Form, Insn, Isa, OutOfReach, Reference, Reg, RegSet,
    Role, ShortReach, Source, StackAccess, Synthetic, Target, memo, summary,
};

pub(crate) struct Aarch64;

static CONVENTIONS: Conventions = Conventions {
    instruction_align: 4,
    // udf 0
    trap: &[0; 4],
    jumps: &emit::JUMPS,
    dwarf_stack_pointer: 31,
    stack_pointer: Reg(31),
    register_names: &[
        "x0", "x1", "x2", "x3", "x4", "x5", "x6", "x7", "x8", "x9", "x10", "x11", "x12", "x13", "x14", "x15", "x16",
        "x17", "x18", "x19", "x20", "x21", "x22", "x23", "x24", "x25", "x26", "x27", "x28", "x29", "x30", "sp",
    ],
    has_jump_markers: true,
    switches_count_from_labels: true,
    frame_pointer: Reg(29),
    red_zone: 0,
    first_arguments: RegSet(0b11),
    link_register: Some(Reg(30)),
    split_stack_sizes: None,
    carry_is_borrow: false,
    entry_frame_size: 0,
    // x0 to x18, and x30.
    scratch: RegSet(0x4007_ffff),
    // x16 and x17.
    veneer_registers: RegSet(0x3_0000),
    // x30 and sp.
    linkage: RegSet(0xc000_0000),
};

impl Isa for Aarch64 {
    fn conventions(&self) -> &'static Conventions {
        &CONVENTIONS
    }

    fn decode(&self, bytes: &[u8], addr: Addr, out: &mut Vec<Insn>) {
        decode::decode(bytes, addr, out);
    }

    fn lift(&self, bytes: &[u8], addr: Addr, out: &mut Effects) -> bool {
        lift::lift(bytes, addr, out)
    }

    fn effect(&self, insn: &Insn, bytes: &[u8]) -> Effect {
        let compute = || summary::effect(|out| self.lift(bytes, insn.addr, out), &CONVENTIONS);
        let word = Word::read(bytes);
        // The effect of `adr`, `adrp` and a literal load holds an address.
        if is!(word, "...1 0000" | "..01 1.00") || bytes.len() < 4 || !insn.addr.0.is_multiple_of(4) {
            return compute();
        }
        // All direct jumps have one effect, and so have all direct calls.
        let key = if is!(word, ".001 01") { word.0 & 0xfc00_0000 } else { word.0 };
        memo::effect(Machine::Aarch64, &key.to_le_bytes(), compute)
    }

    fn decode_each(&self, bytes: &[u8], addr: Addr, out: &mut Vec<Insn>) {
        out.extend(bytes.chunks(4).zip(0..).map(|(word, index)| decode::instruction(word, addr + index * 4)));
    }

    fn decode_one(&self, bytes: &[u8], addr: Addr) -> Option<Insn> {
        bytes.chunks(4).next().map(|word| decode::instruction(word, addr))
    }

    fn opcode(&self, bytes: &[u8]) -> u16 {
        decode::opcode(word::Word::read(bytes))
    }

    fn fingerprint(&self, insn: &Insn, bytes: &[u8]) -> u64 {
        decode::fingerprint(insn, bytes)
    }

    fn loose_hash(&self, insn: &Insn, bytes: &[u8]) -> Option<u64> {
        loose_hash::loose_hash(insn, bytes)
    }

    fn register_of_dwarf(&self, number: u16) -> Option<Reg> {
        (number < 32).then_some(Reg(number as u8))
    }

    fn may_address(&self, _code: &[u8], _base: Reg, _offset: i64) -> bool {
        true
    }

    /// The 32 bits of a return are proof enough of code.
    fn is_common(&self, _bytes: &[u8]) -> bool {
        true
    }

    /// `adrp`, `ldr` and `add`, perhaps a check of the pointer's signature, and `br`. A marker may come first.
    fn import_slot(&self, insns: &[Insn], _bytes: &[u8]) -> Option<Addr> {
        let skipped = insns.iter().take_while(|insn| insn.role == Role::Marker).count();
        let [page, load, rest @ ..] = &insns[skipped..] else { return None };
        let jump = rest.iter().take(3).find(|insn| insn.flow != Flow::Next)?;
        let shape = (page.reference, load.reference, jump.flow);
        (shape == (Reference::Page, Reference::Access, Flow::IndirectJump)).then_some(load.target)
    }

    fn short_reach(&self) -> Option<&'static dyn ShortReach> {
        Some(&Self)
    }

    fn is_safe_at(&self, code: &[u8], addr: Addr) -> bool {
        erratum::is_safe_at(code, addr)
    }

    fn hazards(&self, code: &[u8]) -> Vec<u32> {
        erratum::hazards(code)
    }

    fn copy(&self, insn: &Insn, bytes: &[u8], code: &mut Code) {
        emit::copy(insn, bytes, code);
    }

    fn jump(&self, _form: usize, target: Target, code: &mut Code) {
        emit::jump(target, code);
    }

    fn build(&self, synthetic: &Synthetic, code: &mut Code) -> bool {
        synthetic::build(synthetic, code)
    }

    fn assign(&self, to: Reg, source: Source) -> Option<Encoded> {
        encoded(self, &operands::assign(to, source)?.to_le_bytes())
    }

    fn access_stack(&self, access: StackAccess) -> Option<Encoded> {
        encoded(self, &operands::access_stack(access)?.to_le_bytes())
    }

    fn rename_fields(&self, bytes: &[u8], choice: u8, rename: &dyn Fn(Reg) -> Reg) -> Option<Bytes> {
        operands::rename_fields(word::Word::read(bytes), choice, rename)
            .map(|word| Bytes::from_slice(&word.to_le_bytes()))
    }

    fn is_plain_return(&self, bytes: &[u8]) -> bool {
        const RET: u32 = 0xd65f_03c0;
        bytes == RET.to_le_bytes()
    }

    fn is_plain_stub(&self, code: &[u8]) -> bool {
        synthetic::is_plain_stub(code)
    }

    fn worth_of_spare(&self, _: &Comparison) -> Option<u32> {
        Some(0)
    }

    fn branch_if_equal(&self) -> &'static [u8] {
        const { &0x5400_0000_u32.to_le_bytes() }
    }

    fn branch_forms(&self, bytes: &[u8]) -> &'static [Form] {
        emit::branch_forms(bytes)
    }

    fn can_invert(&self, bytes: &[u8]) -> bool {
        emit::inverting_bit(word::Word::read(bytes)).is_some()
    }

    fn branch(&self, bytes: &[u8], _form: usize, inverted: bool, target: Target, code: &mut Code) {
        emit::branch(bytes, inverted, target, code);
    }

    fn pad(&self, size: u32, code: &mut Code) {
        emit::pad(size, code);
    }

    fn patch(&self, field: Field, bytes: &mut [u8], at: Addr, target: Addr) -> Result<(), OutOfReach> {
        assemble::patch(field, bytes, at, target)
    }

    fn routine(&self, routine: &Routine, code: &mut Code) {
        routine::lower(routine, code);
    }
}
