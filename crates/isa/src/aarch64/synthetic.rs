//! The encodings of the instructions that hotfold adds.

use super::assemble::{
    BL, BLR, BR, JUMP_FIELD, LDR, NOP, copy_register, put, set_address, set_number, three, two, with_field, with_saved,
};
use super::counters;
use super::word::{LINK, Word, ZR, is};
use crate::{Code, Comparison, Synthetic, Target};

/// An import stub leaves the address of its slot in the first, for the lazy binder, and jumps through the second.
pub(super) const IP0: u8 = 16;
pub(super) const IP1: u8 = 17;

pub(super) fn build(synthetic: &Synthetic, code: &mut Code) -> bool {
    match *synthetic {
        Synthetic::Nop => put(NOP, code),
        Synthetic::ReserveSlot | Synthetic::ReleaseSlot | Synthetic::CallIntoFrame { .. } => return false,
        Synthetic::Call(target) => with_field(BL, JUMP_FIELD, Target::Code(target), code),
        Synthetic::ThroughSlot { slot, is_call } => {
            set_address(IP0, Target::Fixed(slot), code);
            put(two(LDR, IP1, IP0), code);
            put(two(if is_call { BLR } else { BR }, 0, IP1), code);
        }
        // A jump through any other register is bound for a `bti j`, if the file of its target has such markers.
        Synthetic::CallInstead(ref jump) => match plain_pointer(Word::read(jump.bytes())) {
            Some(pointer @ (IP0 | IP1)) => put(two(BLR, 0, pointer), code),
            _ => return false,
        },
        Synthetic::Compare(ref comparison) => return compare(comparison, code),
        Synthetic::Count { index, style } => counters::count(Target::Counter(index), style, code),
        Synthetic::ChangeShard => counters::change_shard([IP0, IP1], code),
        Synthetic::RecordTarget { ref transfer, site } => {
            return record_target(Word::read(transfer.bytes()), site, code);
        }
        Synthetic::LookUp(ref load) => {
            return look_up(Word::read(load.bytes()), Target::OwnTable(load.insn.addr), code);
        }
        Synthetic::JumpToLookedUp => put(two(BR, 0, IP0), code),
    }
    true
}

/// The register that holds the target of an indirect call or jump. A signed pointer is not an address.
fn plain_pointer(word: Word) -> Option<u8> {
    [BR, BLR].iter().any(|&opcode| word.0 == two(opcode, 0, word.rn())).then_some(word.rn())
}

/// Before a call the comparison works in the link register, and else in a veneer register.
fn compare(comparison: &Comparison, code: &mut Code) -> bool {
    let Some(pointer) = plain_pointer(Word::read(comparison.transfer.bytes())).filter(|&pointer| pointer < LINK) else {
        return false;
    };
    let spare = match (comparison.spare, pointer) {
        (Some(spare), _) => spare.0,
        _ if comparison.precedes_call => LINK,
        (_, IP1) => IP0,
        _ => IP1,
    };
    set_address(spare, comparison.expected, code);
    put(three(0xeb00_0000, ZR, pointer, spare), code); // cmp
    true
}

fn record_target(transfer: Word, site: u32, code: &mut Code) -> bool {
    let Some(pointer) = plain_pointer(transfer).filter(|_| transfer.0 & BLR == BLR) else { return false };
    with_saved(&[[0, 1], [2, LINK]], code, |code| {
        copy_register(1, pointer, code);
        set_number(0, site.into(), code);
        // The recorder may be any distance away. It starts with a landing pad.
        set_address(LINK, Target::Recorder, code);
        put(two(BLR, 0, LINK), code);
    });
    true
}

/// The entries of `table` are signed 32-bit distances from its start.
fn look_up(load: Word, table: Target, code: &mut Code) -> bool {
    let is_scaled = load.bit(12) || load.bits(30, 2) == 0;
    if !is!(load, "..11 1000 011. .... .1.. 10" | "1011 1000 101. .... .1.. 10") || !is_scaled {
        return false;
    }
    set_address(IP0, table, code);
    // ldrsw, with the index extended as before, and scaled.
    put(three(0xb8a0_1800 | load.bits(13, 3) << 13, IP1, IP0, load.rm()), code);
    put(three(0x8b00_0000, IP0, IP0, IP1), code); // add
    true
}

/// Whether `code` starts with `adrp x16`, `ldr x17, [x16, #low]`, `add x16, x16, #low` and `br x17`.
pub(super) fn is_plain_stub(code: &[u8]) -> bool {
    let [page, load, add, jump] = [0, 4, 8, 12].map(|offset| Word::read(code.get(offset..).unwrap_or_default()));
    let low = load.bits(10, 12);
    (is!(page, "1..1 0000") && page.rd() == IP0)
        && load.0 == two(LDR | low << 10, IP1, IP0)
        && (is!(add, "1001 0001 00") && (add.rd(), add.rn(), add.bits(10, 12)) == (IP0, IP0, low * 8))
        && jump.0 == two(BR, 0, IP1)
}
