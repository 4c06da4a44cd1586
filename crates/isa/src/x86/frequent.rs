//! A short cut past the decoder, for the encodings that nearly all compiled code consists of.
//!
//! The decoder takes an unpredictable jump for each instruction. Here a table remembers what it says of one sample of
//! each encoding, which leaves the length and the operands to some arithmetic.

use std::hint::select_unpredictable;
use std::ops::RangeInclusive;
use std::sync::LazyLock;

use hotfold_base::Addr;

use super::decode::{self, Immediate, may_be_an_address};
use crate::{FlagUse, Flow, Insn, Reference, Role};

/// As many bytes as are looked at.
type Window = [u8; 24];

/// The opcodes whose meaning depends on nothing but what [`Key`] holds: first the plain ones, then those after `0f`.
const OPCODES: [&[RangeInclusive<u8>]; 2] = [
    &[
        0x00..=0x05,
        0x08..=0x0d,
        0x10..=0x15,
        0x18..=0x1d,
        0x20..=0x25,
        0x28..=0x2d,
        0x30..=0x35,
        0x38..=0x3d,
        0x50..=0x5f,
        0x63..=0x63,
        0x68..=0x6b,
        0x70..=0x8b,
        0x8d..=0x8d,
        0x98..=0x99,
        0xa8..=0xa9,
        0xb0..=0xbf,
        0xc3..=0xc3,
        0xc6..=0xc7,
        0xcc..=0xcc,
        0xe8..=0xe9,
        0xeb..=0xeb,
        0xf6..=0xf7,
        0xfe..=0xff,
    ],
    &[
        0x10..=0x17,
        0x1f..=0x1f,
        0x28..=0x2f,
        0x40..=0x76,
        0x7e..=0x9f,
        0xa3..=0xa3,
        0xaf..=0xaf,
        0xb6..=0xb8,
        0xba..=0xbf,
        0xd1..=0xef,
    ],
];
const LEA: u8 = 0x8d;
const PREFIXES: [u8; 3] = [0x66, 0xf2, 0xf3];

static ENCODINGS: LazyLock<Encodings> = LazyLock::new(Encodings::learn);

pub(super) struct Encodings(Box<[Option<Encoding>; Key::COUNT]>);

#[derive(Clone, Copy)]
#[repr(align(8))]
struct Encoding {
    flow: Flow,
    role: Role,
    flags: FlagUse,
    immediate: Immediate,
    has_operand: bool,
    /// The size of the immediate, or of the distance to jump.
    tail: u8,
}

#[derive(Clone, Copy)]
struct Key {
    /// Zero, or one more than its index in [`PREFIXES`].
    prefix: usize,
    is_wide: bool,
    is_escaped: bool,
    opcode: u8,
    /// The byte after the opcode. It counts for its middle field, and for whether it names a register.
    operand: u8,
}

impl Key {
    const COUNT: usize = 1 << 16;

    /// The opcode and the operand's field stay where they are in memory, which is the quickest.
    #[inline(always)]
    fn index(self) -> usize {
        let kind =
            usize::from(self.is_wide) | usize::from(self.is_escaped) << 1 | usize::from(self.operand >= 0xc0) << 2;
        usize::from(u16::from_le_bytes([self.opcode, self.operand]) & 0x38ff) | kind << 8 | self.prefix << 14
    }

    fn all() -> impl Iterator<Item = Self> {
        let opcodes = [false, true].into_iter().zip(OPCODES).flat_map(|(is_escaped, ranges)| {
            ranges.iter().flat_map(|range| range.clone()).map(move |opcode| (is_escaped, opcode))
        });
        opcodes.flat_map(|(is_escaped, opcode)| {
            let operands = (0..8).flat_map(|field| [field << 3, field << 3 | 0xc0]);
            let prefixes = if is_escaped { PREFIXES.len() } else { 1 };
            let forms = (0..=prefixes).flat_map(|prefix| [(prefix, false), (prefix, true)]);
            forms.flat_map(move |(prefix, is_wide)| {
                operands.clone().map(move |operand| Self { prefix, is_wide, is_escaped, opcode, operand })
            })
        })
    }

    /// An instruction of this encoding, and where its opcode ends.
    fn sample(self) -> (Window, u8) {
        let prefix = self.prefix.checked_sub(1).map(|index| PREFIXES[index]);
        let head = [prefix, self.is_wide.then_some(0x48), self.is_escaped.then_some(0x0f), Some(self.opcode)];
        let (mut window, mut end) = (Window::default(), 0);
        for byte in head.into_iter().flatten() {
            window[end] = byte;
            end += 1;
        }
        window[end] = self.operand;
        (window, end as u8)
    }
}

impl Encoding {
    fn learn(key: Key) -> Option<Self> {
        const WITH_DISPLACEMENT: u8 = 0x80;
        const TRANSACTIONS: [(u8, u8); 2] = [(0xc6, 0xf8), (0xc7, 0xf8)];
        let (sample, opcode_end) = key.sample();
        let (insn, immediate) = decode::typical(&sample)?;
        let other = Key { operand: key.operand ^ WITH_DISPLACEMENT, ..key }.sample().0;
        let has_operand = decode::typical(&other).is_none_or(|other| other.0.len != insn.len);
        let is_odd = TRANSACTIONS.contains(&(key.opcode, key.operand)) || key.prefix > 0 && insn.flow != Flow::Next;
        let Insn { flow, role, flags, .. } = insn;
        let tail = insn.len - opcode_end - u8::from(has_operand);
        (!is_odd).then_some(Self { flow, role, flags, immediate, has_operand, tail })
    }
}

impl Encodings {
    fn learn() -> Self {
        let mut table = vec![None; Key::COUNT];
        Key::all().for_each(|key| table[key.index()] = Encoding::learn(key));
        Self(table.try_into().ok().expect("it has that size"))
    }

    /// Appends the instructions that start in the first `size` of `bytes`, for as long as they are frequent, end there
    /// too, and have a whole window. Returns how many bytes they take.
    pub fn decode(&self, bytes: &[u8], size: usize, addr: Addr, out: &mut Vec<Insn>) -> usize {
        let mut at = 0;
        while at < size
            && let Some(window) = bytes[at..].first_chunk()
            && let Some(found) = self.find(window).filter(|found| at + usize::from(found.len) <= size)
        {
            out.push(found.insn(window, addr + at as u64));
            at += usize::from(found.len);
        }
        at
    }

    #[inline(always)]
    fn find(&self, bytes: &Window) -> Option<Found> {
        let prefix = PREFIXES.iter().position(|&prefix| prefix == bytes[0]).map_or(0, |index| index + 1);
        let word = word_at(bytes, u8::from(prefix > 0));
        let (has_rex, is_wide) = (word & 0xf0 == 0x40, word & 0xf8 == 0x48);
        let word = select_unpredictable(has_rex, word >> 8, word);
        let is_escaped = word as u8 == 0x0f;
        let [opcode, modrm, sib, ..] = select_unpredictable(is_escaped, word >> 8, word).to_le_bytes();
        let encoding = self.0[Key { prefix, is_wide, is_escaped, opcode, operand: modrm }.index()]?;
        let operand = select_unpredictable(encoding.has_operand, Operand::of(modrm, sib), Operand::NONE);
        let operand_end = u8::from(prefix > 0) + u8::from(has_rex) + u8::from(is_escaped) + 1 + operand.size;
        Some(Found { encoding, operand, operand_end, len: operand_end + encoding.tail, is_lea: word as u8 == LEA })
    }
}

#[derive(Clone, Copy)]
struct Found {
    encoding: Encoding,
    operand: Operand,
    operand_end: u8,
    len: u8,
    is_lea: bool,
}

impl Found {
    #[inline(always)]
    fn insn(self, bytes: &Window, addr: Addr) -> Insn {
        let Self { encoding: encoding @ Encoding { flow, role, flags, .. }, operand, operand_end, len, .. } = self;
        let (mut insn, tail) = (Insn { len, flow, role, flags, ..Insn::trap(addr) }, word_at(bytes, operand_end));
        let is_direct = insn.destination().is_some();
        let distance = select_unpredictable(encoding.tail == 1, (tail as i8).into(), (tail as i32).into());
        insn.target = select_unpredictable(is_direct, insn.end().offset(distance), Addr(0));
        insn.field = select_unpredictable(is_direct, len.saturating_sub(4), 0);
        if operand.has_displacement | (encoding.immediate != Immediate::Never) {
            let displacement = i64::from(word_at(bytes, operand_end.wrapping_sub(4)) as i32);
            insn.immediate = encoding.immediate.address_in(tail);
            if operand.is_relative {
                insn.reference = if self.is_lea { Reference::Address } else { Reference::Access };
                (insn.target, insn.field) = (insn.end().offset(displacement), operand_end - 4);
            } else if operand.has_displacement & may_be_an_address(displacement as u64) {
                (insn.target, insn.reference) = (Addr(displacement as u64), Reference::Displacement);
            }
        }
        insn
    }
}

#[inline(always)]
fn word_at(bytes: &Window, at: u8) -> u64 {
    bytes[usize::from(at & 15)..].first_chunk().map_or(0, |word| u64::from_le_bytes(*word))
}

/// A register or a place in memory.
#[derive(Clone, Copy)]
#[repr(align(4))]
struct Operand {
    size: u8,
    /// Whether it ends with four bytes of displacement, and whether that is from the next instruction.
    has_displacement: bool,
    is_relative: bool,
}

impl Operand {
    const NONE: Self = Self { size: 0, has_displacement: false, is_relative: false };

    /// From its first two bytes.
    #[inline(always)]
    fn of(modrm: u8, sib: u8) -> Self {
        static ALL: [[Operand; 2]; 256] = {
            let (mut all, mut modrm) = ([[Operand::NONE; 2]; 256], 0);
            while modrm < all.len() {
                all[modrm] = [Operand::new(modrm as u8, false), Operand::new(modrm as u8, true)];
                modrm += 1;
            }
            all
        };
        ALL[usize::from(modrm)][usize::from(sib & 7 == 5)]
    }

    const fn new(modrm: u8, may_lack_a_base: bool) -> Self {
        let (mode, is_relative) = (modrm >> 6, modrm & 0xc7 == 5);
        let has_sib = mode != 3 && modrm & 7 == 4;
        let has_displacement = mode == 2 || is_relative || mode == 0 && has_sib && may_lack_a_base;
        Self { size: 1 + has_sib as u8 + (mode == 1) as u8 + 4 * has_displacement as u8, has_displacement, is_relative }
    }
}

/// As [`decode::all`], and faster for many.
pub(super) fn decode_all(bytes: &[u8], addr: Addr, out: &mut Vec<Insn>) {
    const WINDOW: usize = size_of::<Window>();
    let mut at = 0;
    while at < bytes.len() {
        at += ENCODINGS.decode(&bytes[at..], bytes.len() - at, addr + at as u64, out);
        if let rest @ [_, ..] = &bytes[at..]
            && rest.len() < WINDOW
        {
            let mut padded = [0; 2 * WINDOW];
            padded[..rest.len()].copy_from_slice(rest);
            at += ENCODINGS.decode(&padded, rest.len(), addr + at as u64, out);
        }
        if at < bytes.len()
            && let Some(rare) = decode::first(&bytes[at..], addr + at as u64)
        {
            out.push(rare);
            at += usize::from(rare.len);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_encoding_is_decoded_as_the_decoder_does() {
        const ADDR: Addr = Addr(0x40_0000);
        // Indices with and without a base, and values that are small, addresses, and a kernel's addresses.
        const TAILS: [[u8; 4]; 4] = [[0x24, 1, 0, 0], [0x25, 0x34, 0x12, 1], [0x85; 4], [0xf0, 0x90, 0xff, 0xa5]];
        let prefixes = [None].into_iter().chain(PREFIXES.map(Some));
        let extensions = || [None].into_iter().chain((0x40..0x50).map(Some));
        let heads = prefixes
            .flat_map(|prefix| extensions().flat_map(move |rex| [[prefix, rex, None], [prefix, rex, Some(0x0f)]]));
        let mut known = 0;
        for head in heads.map(|head| Vec::from_iter(head.into_iter().flatten())) {
            for (start, tail) in (0..=u16::MAX).flat_map(|start| TAILS.map(|tail| (start.to_le_bytes(), tail))) {
                let (mut window, mut bytes) = (Window::default(), head.iter().chain(&start).chain(tail.iter().cycle()));
                window.fill_with(|| *bytes.next().unwrap());
                if let Some(insn) = ENCODINGS.find(&window).map(|found| found.insn(&window, ADDR)) {
                    assert_eq!(Some(insn), decode::first(&window, ADDR), "{window:02x?}");
                    known += 1;
                }
            }
        }
        assert!(known > 5_000_000, "{known}");
    }
}
