//! What an instruction does, whichever registers and stack slots the compiler chose for it.

use iced_x86::{Mnemonic, OpKind, Register};
use xxhash_rust::xxh3::xxh3_64;

use super::{decode, emit};
use crate::{Flow, Insn, Reference};

pub(super) fn loose_hash(insn: &Insn, bytes: &[u8]) -> Option<u64> {
    match insn.flow {
        Flow::Branch => return emit::condition(bytes).map(|code| u64::from(code) + 2),
        Flow::Call | Flow::Return => return Some(decode::opcode(bytes).into()),
        _ => {}
    }
    let raw = decode::raw(bytes, insn.addr);
    let is_slot = raw.memory_base() == Register::RSP
        || raw.memory_base() == Register::RBP && (raw.memory_displacement64() as i64) < 0;
    let is_fixed = insn.reference != Reference::None || insn.immediate != 0;
    let is_data = raw.op_kinds().any(|kind| kind == OpKind::Memory) && !is_slot;
    let constant = (0..raw.op_count()).find_map(|operand| raw.try_immediate(operand).ok());
    match raw.mnemonic() {
        Mnemonic::Push | Mnemonic::Pop => return None,
        Mnemonic::Mov | Mnemonic::Lea if !is_data && constant.is_none() => return None,
        _ if raw.op0_register() == Register::RSP => return None,
        _ => {}
    }
    let field = if is_data && !is_fixed { raw.memory_displacement64() } else { 0 };
    let form =
        u64::from(decode::opcode_of(&raw)) << 2 | u64::from(is_data) << 1 | u64::from(raw.op0_kind() == OpKind::Memory);
    let constant = constant.filter(|_| insn.immediate == 0).unwrap_or(0);
    Some(xxh3_64([form, field, constant].map(u64::to_le_bytes).as_flattened()))
}
