use std::sync::LazyLock;

use hotfold_base::Addr;
use iced_x86::{Code, Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind, Register, RflagsBits};
use xxhash_rust::xxh3::xxh3_64;

use crate::{FlagUse, Flow, Insn, Reference, Role};

/// The flags that `inc` changes. It keeps the carry.
const COUNTER_FLAGS: u32 = RflagsBits::OF | RflagsBits::SF | RflagsBits::ZF | RflagsBits::AF | RflagsBits::PF;

/// No program is linked below this, so a smaller constant is not an address.
const LOWEST_ADDRESS: u64 = 0x1_0000;

/// By name, since the numbers of the mnemonics change between releases of the decoder.
static OPCODES: LazyLock<Vec<u16>> =
    LazyLock::new(|| Mnemonic::values().map(|name| xxh3_64(format!("{name:?}").as_bytes()) as u16).collect());

pub(super) fn decoder(bytes: &[u8], addr: Addr) -> Decoder<'_> {
    Decoder::with_ip(64, bytes, addr.0, DecoderOptions::NONE)
}

pub(super) fn instructions(bytes: &[u8], addr: Addr) -> impl Iterator<Item = Insn> {
    let (mut decoder, mut raw, opcodes) = (decoder(bytes, addr), Instruction::default(), &*OPCODES);
    std::iter::from_fn(move || {
        if !decoder.can_decode() {
            return None;
        }
        decoder.decode_out(&mut raw);
        let flow = flow(&raw);
        // A branch may be inverted by any change to the source, so all count as one operation.
        let mnemonic = if flow == Flow::Branch { Mnemonic::Je } else { raw.mnemonic() };
        let mut insn = Insn {
            addr: Addr(raw.ip()),
            target: Addr(0),
            immediate: immediate(&raw),
            len: raw.len() as u8,
            flow,
            reference: Reference::None,
            role: role(&raw),
            flags: flag_use(&raw),
            field: 0,
            opcode: opcodes[mnemonic as usize],
        };
        if insn.destination().is_some() {
            insn.target = Addr(raw.near_branch_target());
            insn.field = insn.len.saturating_sub(4);
        } else if raw.memory_base() == Register::RIP {
            insn.target = Addr(raw.memory_displacement64());
            insn.field = decoder.get_constant_offsets(&raw).displacement_offset() as u8;
            insn.reference = if raw.mnemonic() == Mnemonic::Lea { Reference::Address } else { Reference::Access };
        } else if raw.memory_displ_size() >= 4 && raw.memory_displacement64() as i64 >= LOWEST_ADDRESS as i64 {
            (insn.target, insn.reference) = (Addr(raw.memory_displacement64()), Reference::Displacement);
        }
        Some(insn)
    })
}

fn flow(raw: &Instruction) -> Flow {
    if raw.memory_base() == Register::EIP {
        return Flow::Invalid;
    }
    match raw.flow_control() {
        FlowControl::Next => match raw.code() {
            Code::Hlt => Flow::Trap,
            _ => Flow::Next,
        },
        FlowControl::UnconditionalBranch if raw.op0_kind() == OpKind::NearBranch64 => Flow::Jump,
        FlowControl::ConditionalBranch if raw.is_jcc_short_or_near() || raw.len() <= 3 => Flow::Branch,
        FlowControl::Call if raw.code() == Code::Call_rel32_64 => Flow::Call,
        // System calls, and calls to a hypervisor.
        FlowControl::Call if raw.op_count() == 0 => Flow::Next,
        FlowControl::IndirectBranch if raw.code() == Code::Jmp_rm64 => Flow::IndirectJump,
        FlowControl::IndirectCall if raw.code() == Code::Call_rm64 => Flow::IndirectCall,
        FlowControl::Return => Flow::Return,
        FlowControl::Interrupt if raw.code() == Code::Int_imm8 => Flow::Next,
        FlowControl::Interrupt | FlowControl::Exception if !raw.is_invalid() => Flow::Trap,
        FlowControl::XbeginXabortXend if raw.mnemonic() != Mnemonic::Xbegin => Flow::Next,
        FlowControl::XbeginXabortXend if raw.code() == Code::Xbegin_rel32 && raw.len() == 6 => Flow::Branch,
        _ => Flow::Invalid,
    }
}

fn role(raw: &Instruction) -> Role {
    match raw.mnemonic() {
        Mnemonic::Nop => Role::Nop,
        Mnemonic::Endbr64 => Role::Marker,
        _ => Role::Plain,
    }
}

fn flag_use(raw: &Instruction) -> FlagUse {
    if raw.rflags_read() & COUNTER_FLAGS != 0 {
        return FlagUse::Reads;
    }
    // With a count of zero, a shift or a repeated comparison leaves the flags alone.
    let counted = || raw.op_register(raw.op_count().saturating_sub(1)) == Register::CL && is_shift(raw);
    let sets_all = raw.rflags_modified() & COUNTER_FLAGS == COUNTER_FLAGS && raw.flow_control() == FlowControl::Next;
    if sets_all && !raw.is_string_instruction() && !counted() { FlagUse::Overwrites } else { FlagUse::Ignores }
}

fn is_shift(raw: &Instruction) -> bool {
    use Mnemonic::{Sal, Sar, Shl, Shld, Shr, Shrd};
    matches!(raw.mnemonic(), Sal | Sar | Shl | Shld | Shr | Shrd)
}

/// Only operations that can sensibly take an address: the others would add nothing but false alarms.
fn immediate(raw: &Instruction) -> u64 {
    let value = match raw.code() {
        Code::Mov_r64_imm64 => raw.immediate64(),
        Code::Mov_r32_imm32
        | Code::Mov_rm64_imm32
        | Code::Pushq_imm32
        | Code::Cmp_rm64_imm32
        | Code::Cmp_RAX_imm32
        | Code::Add_rm64_imm32
        | Code::Add_RAX_imm32
        | Code::Sub_rm64_imm32
        | Code::Sub_RAX_imm32 => raw.immediate32().into(),
        _ => 0,
    };
    if value >= LOWEST_ADDRESS { value } else { 0 }
}

pub(super) fn fingerprint(insn: &Insn, bytes: &[u8]) -> u64 {
    let holds_address =
        insn.destination().is_some() || insn.immediate != 0 || insn.reference == Reference::Displacement;
    match insn.reference {
        _ if holds_address => insn.opcode.into(),
        Reference::None => xxh3_64(bytes),
        _ => xxh3_64(&bytes[..insn.field.into()]),
    }
}
