use std::hint::select_unpredictable;
use std::ops::Range;
use std::sync::LazyLock;

use hotfold_base::Addr;
use iced_x86::{Code, Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind, Register};
use xxhash_rust::xxh3::xxh3_64;

use super::flags::{self, flag_use};
use crate::{FlagUse, Flow, Insn, Reference, Role};

/// No program is linked below this, so a smaller constant is not an address.
const LOWEST_ADDRESS: u64 = 0x1_0000;
/// Where Linux is linked. A 32-bit operand gets there by its sign.
const KERNEL_ADDRESSES: Range<u64> = 0xffff_ffff_8000_0000..0xffff_ffff_c000_0000;

/// What most instructions have in common with all others of their encoding. A look-up is faster than asking each.
static FACTS: LazyLock<Vec<Facts>> = LazyLock::new(|| Code::values().map(Facts::of_encoding).collect());

#[derive(Clone, Copy)]
struct Facts {
    /// By name, since the numbers of the mnemonics change between releases of the decoder.
    opcode: u16,
    role: Role,
    /// None if the flow or the use of the flags depends on the operands.
    fixed: Option<(Flow, FlagUse)>,
    immediate: Immediate,
}

impl Facts {
    fn of_encoding(code: Code) -> Self {
        let mut raw = Instruction::default();
        raw.set_code(code);
        let fixed_flow = match code {
            _ if raw.is_jcc_short_or_near() => Some(Flow::Branch),
            Code::Call_rel32_64 | Code::Retnq => Some(flow(&raw)),
            _ if raw.flow_control() != FlowControl::Next || flags::depends_on_operands(&raw) => None,
            _ => Some(Flow::Next).filter(|&next| next == flow(&raw)),
        };
        Self {
            opcode: xxh3_64(format!("{:?}", raw.mnemonic()).as_bytes()) as u16,
            role: role(&raw),
            fixed: fixed_flow.map(|flow| (flow, flag_use(&raw))),
            immediate: Immediate::of_encoding(code),
        }
    }
}

/// Lends `work` a decoder. That is too large to be returned for the sake of one instruction.
#[inline(always)]
pub(super) fn with_decoder<T>(bytes: &[u8], addr: Addr, work: impl FnOnce(&mut Decoder) -> T) -> T {
    let mut decoder = Decoder::try_with_ip(64, bytes, addr.0, DecoderOptions::NONE);
    work(decoder.as_mut().expect("the decoder knows 64-bit code"))
}

/// The instruction that `bytes` start with, as the decoder gives it.
#[inline]
pub(super) fn raw(bytes: &[u8], addr: Addr) -> Instruction {
    with_decoder(bytes, addr, |decoder| decoder.decode())
}

pub(super) fn first(bytes: &[u8], addr: Addr) -> Option<Insn> {
    with_decoder(bytes, addr, |decoder| {
        decoder.can_decode().then(|| next(decoder, &mut Instruction::default(), &FACTS))
    })
}

pub(super) fn all(bytes: &[u8], addr: Addr, out: &mut Vec<Insn>) {
    let (mut raw, table) = (Instruction::default(), &FACTS[..]);
    with_decoder(bytes, addr, |decoder| {
        while decoder.can_decode() {
            out.push(next(decoder, &mut raw, table));
        }
    });
}

/// The first instruction, unless others of its encoding may differ in their flow or their use of the flags.
pub(super) fn typical(bytes: &[u8]) -> Option<(Insn, Immediate)> {
    let mut raw = Instruction::default();
    let insn = with_decoder(bytes, Addr(0), |decoder| next(decoder, &mut raw, &FACTS));
    let facts = FACTS[raw.code() as usize];
    let is_typical = if insn.flow == Flow::Next { facts.fixed.is_some() } else { insn.flow != Flow::Invalid };
    is_typical.then_some((insn, facts.immediate))
}

#[inline(always)]
fn next(decoder: &mut Decoder, raw: &mut Instruction, table: &[Facts]) -> Insn {
    decoder.decode_out(raw);
    let facts = table[raw.code() as usize];
    let fixed = facts.fixed.filter(|_| raw.memory_base() != Register::EIP);
    let (flow, flags) = fixed.unwrap_or_else(|| (flow(raw), flag_use(raw)));
    let mut insn = Insn {
        addr: Addr(raw.ip()),
        target: Addr(0),
        immediate: facts.immediate.address_in(if facts.immediate == Immediate::Whole {
            raw.immediate64()
        } else {
            raw.immediate32().into()
        }),
        len: raw.len() as u8,
        flow,
        reference: Reference::None,
        role: facts.role,
        flags,
        field: 0,
    };
    if insn.destination().is_some() {
        insn.target = Addr(raw.near_branch_target());
        insn.field = insn.len.saturating_sub(4);
    } else if raw.memory_base() == Register::RIP {
        insn.target = Addr(raw.memory_displacement64());
        insn.field = decoder.get_constant_offsets(raw).displacement_offset() as u8;
        insn.reference = if raw.mnemonic() == Mnemonic::Lea { Reference::Address } else { Reference::Access };
    } else if raw.memory_displ_size() >= 4 && may_be_an_address(raw.memory_displacement64()) {
        (insn.target, insn.reference) = (Addr(raw.memory_displacement64()), Reference::Displacement);
    }
    insn
}

pub(super) fn may_be_an_address(displacement: u64) -> bool {
    displacement as i64 >= LOWEST_ADDRESS as i64 || KERNEL_ADDRESSES.contains(&displacement)
}

pub(super) fn flow(raw: &Instruction) -> Flow {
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

/// How an operation's constant may be an address.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Immediate {
    /// The operation cannot sensibly take one, and would add nothing but false alarms.
    Never,
    Unsigned,
    Signed,
    Whole,
}

impl Immediate {
    fn of_encoding(code: Code) -> Self {
        use Code::*;
        match code {
            Mov_r64_imm64 => Self::Whole,
            Mov_r32_imm32 => Self::Unsigned,
            Mov_rm64_imm32 | Pushq_imm32 | Cmp_rm64_imm32 | Cmp_RAX_imm32 => Self::Signed,
            Add_rm64_imm32 | Add_RAX_imm32 | Sub_rm64_imm32 | Sub_RAX_imm32 => Self::Signed,
            _ => Self::Never,
        }
    }

    /// Zero if the constant in the low bits of `word` is no address.
    #[inline(always)]
    pub fn address_in(self, word: u64) -> u64 {
        let extended = word as i32 as u64;
        let is_extended = (self == Self::Signed) & KERNEL_ADDRESSES.contains(&extended);
        let narrow = select_unpredictable(is_extended, extended, (word as u32).into());
        let value = select_unpredictable(self == Self::Whole, word, narrow);
        select_unpredictable((self != Self::Never) & (value >= LOWEST_ADDRESS), value, 0)
    }
}

pub(super) fn opcode(bytes: &[u8]) -> u16 {
    opcode_of(&raw(bytes, Addr(0)))
}

pub(super) fn opcode_of(raw: &Instruction) -> u16 {
    // A branch may be inverted by any change to the source, so all count as one operation.
    FACTS[if flow(raw) == Flow::Branch { Code::Je_rel8_64 } else { raw.code() } as usize].opcode
}

pub(super) fn fingerprint(insn: &Insn, bytes: &[u8]) -> u64 {
    let holds_address =
        insn.destination().is_some() || insn.immediate != 0 || insn.reference == Reference::Displacement;
    match insn.reference {
        _ if holds_address => opcode(bytes).into(),
        Reference::None => xxh3_64(bytes),
        _ => xxh3_64(&bytes[..insn.field.into()]),
    }
}

#[cfg(test)]
mod tests {
    use hotfold_base::Random;

    use super::*;

    #[test]
    fn the_short_cut_changes_nothing_wherever_the_bytes_end() {
        let mut random = Random::new(1);
        for size in (0..80).cycle().take(40_000) {
            let bytes: Vec<_> = (0..size).map(|_| random.below(256) as u8).collect();
            let (addr, mut found, mut expected) = (Addr(0x40_0000), Vec::new(), Vec::new());
            crate::x86::frequent::decode_all(&bytes, addr, &mut found);
            all(&bytes, addr, &mut expected);
            assert_eq!(found, expected, "{bytes:02x?}");
        }
    }
}
