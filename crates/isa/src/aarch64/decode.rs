//! Tells apart what depends on its address or steers control. Everything else is copied unseen, so instructions of
//! later extensions need no support here.

use hotfold_base::Addr;
use xxhash_rust::xxh3::xxh3_64;

use super::flags::flag_use;
use super::word::{PAGE, Word, ZR, is};
use crate::{Flow, Insn, Reference, Role};

/// The bits of an `add`, a load or a store that hold the low part of an address.
const PAGE_OFFSET_BITS: u32 = 0xfff << 10;

pub(super) fn decode(bytes: &[u8], addr: Addr, out: &mut Vec<Insn>) {
    let mut pages = Pages::default();
    out.extend(bytes.chunks(4).zip(0..).map(|(bytes, index)| {
        let mut insn = instruction(bytes, addr + index * 4);
        pages.step(Word::read(bytes), &mut insn);
        insn
    }));
}

/// Decodes the start of `bytes`, without regard to what comes before.
#[inline]
pub(super) fn instruction(bytes: &[u8], addr: Addr) -> Insn {
    let (word, whole) = (Word::read(bytes), bytes.len() >= 4 && addr.0.is_multiple_of(4));
    let flow = if whole { flow(word) } else { Flow::Invalid };
    let (reference, target) = match flow {
        Flow::Jump | Flow::Branch | Flow::Call => (Reference::None, addr.offset(distance(word))),
        Flow::Next => reference(word, addr),
        _ => (Reference::None, Addr(0)),
    };
    let (len, role) = (bytes.len().min(4) as u8, if flow == Flow::Next { role(word) } else { Role::Plain });
    Insn { addr, target, immediate: 0, len, flow, reference, role, flags: flag_use(word), field: 0 }
}

fn flow(word: Word) -> Flow {
    match word.bits(25, 4) {
        0b0000 if word.0 >> 16 == 0 => Flow::Trap, // udf
        0b0000 if word.bit(31) => Flow::Next,      // SME
        0b0000 | 0b0001 | 0b0011 => Flow::Invalid,
        0b1010 | 0b1011 => control_flow(word),
        // `adr xzr`, which has no longer form; and PAuth_LR, which signs return addresses with the program counter.
        _ if is!(word, "0..1 0000") && word.rd() == ZR => Flow::Invalid,
        _ if is!(word, "1111 0011 10" | "1101 1010 1100 0001 10") => Flow::Invalid,
        // A literal load of no size.
        _ if is!(word, "1101 1100") => Flow::Invalid,
        _ => Flow::Next,
    }
}

fn control_flow(word: Word) -> Flow {
    match () {
        () if is!(word, "0001 01") => Flow::Jump,
        () if is!(word, "1001 01") => Flow::Call,
        // b.al and b.nv
        () if is!(word, "0101 0100 .... .... .... .... .... 111.") => Flow::Jump,
        () if is!(word, "0101 0100" | ".011 01") || is_compare_and_branch(word) => Flow::Branch,
        // pacm, of PAuth_LR
        () if word.0 == 0xd503_24ff => Flow::Invalid,
        () if is!(word, "1101 0101 0") => Flow::Next,
        // svc, hvc and smc; then brk and hlt.
        () if is!(word, "1101 0100 000") => Flow::Next,
        () if is!(word, "1101 0100 001" | "1101 0100 010") => Flow::Trap,
        () if is!(word, "1101 011. 0001 1111 0000") => Flow::IndirectJump,
        () if is!(word, "1101 011. 0011 1111 0000") => Flow::IndirectCall,
        // ret and eret, with or without authentication.
        () if is!(word, "1101 0110 0101 1111 0000 .... ...0 0000" | "1101 0110 0101 1111 0000 1.11 1111 1111") => {
            Flow::Return
        }
        () if is!(word, "1101 0110 1001 1111 0000") => Flow::Return,
        () => Flow::Invalid,
    }
}

/// The `cb<condition>` family of Armv9.6.
fn is_compare_and_branch(word: Word) -> bool {
    is!(word, ".111 0100 .... .... 00" | "0111 0100 .... .... 1" | ".111 0101 .... .... .0") && word.bits(22, 2) != 0b10
}

/// How far a direct jump, branch or call leads.
fn distance(word: Word) -> i64 {
    4 * match () {
        () if is!(word, ".001 01") => word.signed(0, 26),
        () if is!(word, ".011 011") => word.signed(5, 14),
        () if is!(word, ".111 010") => word.signed(5, 9),
        () => word.signed(5, 19),
    }
}

fn reference(word: Word, addr: Addr) -> (Reference, Addr) {
    let number = || word.signed(5, 19) << 2 | i64::from(word.bits(29, 2));
    match () {
        () if is!(word, "0..1 0000") => (Reference::Address, addr.offset(number())),
        () if is!(word, "1..1 0000") => (Reference::Page, Addr(addr.0 & !(PAGE - 1)).offset(number() * PAGE as i64)),
        () if is!(word, "..01 1.00") => (Reference::Access, addr.offset(word.signed(5, 19) * 4)),
        () => (Reference::None, Addr(0)),
    }
}

fn role(word: Word) -> Role {
    match word.0 {
        0xd503_201f => Role::Nop,
        // paciasp and pacibsp are landing pads as much as bti is.
        0xd503_233f | 0xd503_237f => Role::Marker,
        _ if is!(word, "1101 0101 0000 0011 0010 0100 ..01 1111") => Role::Marker,
        _ if is!(word, "..00 100. 010" | "1.00 1000 011") && !word.bit(26) => Role::Reserves,
        _ if is!(word, "..00 100. 000" | "1.00 1000 001") && !word.bit(26) => Role::Commits,
        _ => Role::Plain,
    }
}

/// The bits that choose the operation stand in for its name.
pub(super) fn opcode(word: Word) -> u16 {
    let flow = flow(word);
    let mask = match word.bits(25, 4) {
        // A branch may be inverted by any change to the source, so all count as one operation.
        _ if flow == Flow::Branch => 0,
        _ if matches!(flow, Flow::Jump | Flow::Call) => 0xfc00_0000,
        _ if is!(word, "...1 0000") => 0x9f00_0000,
        _ if is!(word, "..01 1.00") => 0xff00_0000,
        0b1000 | 0b1001 => 0x7f80_0000,
        0b0101 | 0b1101 => 0x7f20_0000,
        0b1010 | 0b1011 | 0b0111 | 0b1111 => 0xffe0_fc00,
        _ => 0xfec0_0000,
    };
    ((word.0 & mask).wrapping_mul(0x9e37_79b1) >> 16) as u16
}

pub(super) fn fingerprint(insn: &Insn, bytes: &[u8]) -> u64 {
    let word = Word::read(bytes);
    let kept = match insn.reference {
        _ if insn.destination().is_some() => return opcode(word).into(),
        _ if is!(word, "...1 0000") => word.0 & 0x9f00_001f,
        _ if is!(word, "..01 1.00") => word.0 & 0xff00_001f,
        // Which of these complete an address cannot always be seen, so none of their numbers count.
        _ if is!(word, "1001 0001 00" | "..11 1.01") && word.rn() != super::word::SP => word.0 & !PAGE_OFFSET_BITS,
        _ => word.0,
    };
    xxh3_64(&kept.to_le_bytes())
}

/// The page that `adrp` last put in each register, in address order.
///
/// That is a guess at the flow of control, and it finds nearly every pair. It tells the analysis which addresses are
/// in use. A copy does not depend on it: its `adrp` gives the same page, and the rest is unchanged.
#[derive(Default)]
struct Pages([Option<Addr>; 32]);

impl Pages {
    #[inline]
    fn step(&mut self, word: Word, insn: &mut Insn) {
        if let Some(page) = self.0[usize::from(word.rn())] {
            let offset = u64::from(word.bits(10, 12));
            if is!(word, "1001 0001 00") {
                (insn.reference, insn.target) = (Reference::Address, page + offset);
            } else if is!(word, "..11 1.01") {
                let scale = if word.bit(26) && word.bit(23) { 4 } else { word.bits(30, 2) };
                (insn.reference, insn.target) = (Reference::Access, page + (offset << scale));
            }
        }
        // Arithmetic, and loads of general registers.
        if is!(word, "...1 00" | ".... 101" | "..11 100. .1" | "..11 100. 1" | "..10 100. .1" | "..01 1000") {
            let is_page = insn.reference == Reference::Page && word.rd() != ZR;
            self.0[usize::from(word.rd())] = is_page.then_some(insn.target);
        } else if insn.is_call() {
            self.0[..19].fill(None);
        }
    }
}
