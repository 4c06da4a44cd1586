//! Reads added code as a list of [`Op`]s, and compares that with what it should be.

use hotfold_base::Addr;
use smallvec::SmallVec;

use super::decode::instruction;
use super::word::{LINK, SP, Word, ZR, is};
use crate::check::{Branch, Bypass, Check, Far, Guard, Loaded, Lookups, Stub};
use crate::{Extend, Flow, Insn, Reference, Reg, RegSet};

pub(crate) struct Checker;

/// What one or two instructions of added code do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Op {
    Push([u8; 2]),
    Pop([u8; 2]),
    /// `adrp` and `add`.
    Address(u8, Addr),
    /// `movz`, with any `movk`.
    Number(u8),
    Move {
        to: u8,
        from: u8,
    },
    AddOne(u8),
    /// From `[base]`.
    Load {
        to: u8,
        base: u8,
        kind: Loads,
    },
    Store {
        from: u8,
        base: u8,
    },
    LoadExclusive {
        to: u8,
        base: u8,
    },
    StoreExclusive {
        from: u8,
        base: u8,
        status: u8,
    },
    /// `cbnz` to the instruction that lies this many before.
    RepeatUnlessZero(u8, i64),
    Call(u8),
    Jump(u8),
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Loads {
    Unsigned(u8),
    SignedWord,
    Vector(u8),
    Nothing,
}

impl Check for Checker {
    fn first(&self, code: Loaded) -> Option<Insn> {
        (!code.bytes.is_empty()).then(|| instruction(code.bytes, code.addr))
    }

    fn copy(&self, old: &Insn, old_bytes: &[u8], new: Loaded) -> Option<Addr> {
        let word = Word::read(old_bytes);
        let field = match () {
            () if old.flow == Flow::Call => 0x03ff_ffff,
            () if is!(word, "...1 0000") => 0x60ff_ffe0,
            () if is!(word, "..01 1.00") => 0x00ff_ffe0,
            () => return (old_bytes == new.bytes).then_some(old.target),
        };
        ((word.0 ^ Word::read(new.bytes).0) & !field == 0).then(|| instruction(new.bytes, new.addr).target)
    }

    fn rewritten(&self, old: &Insn, old_bytes: &[u8], new: Loaded) -> Option<Stub> {
        let (word, listing) = (Word::read(old_bytes), Listing::read(new)?);
        let target = match listing.body[..] {
            [Op::Address(to, target)] if is!(word, "0..1 0000") && to == word.rd() && listing.saved == 0 => target,
            [Op::Address(register, target), Op::Load { to, base, kind }] if is!(word, "..01 1.00") => {
                let sets_general = to != ZR && matches!(kind, Loads::Unsigned(_) | Loads::SignedWord);
                let keeps_the_rest =
                    if sets_general { listing.saved == 0 && base == to } else { listing.saves(&[base]) };
                (keeps_the_rest && (register, to, kind) == (base, word.rd(), literal_kind(word)?)).then_some(target)?
            }
            _ => return None,
        };
        (old.reference != Reference::None).then(|| listing.into_stub(target))
    }

    fn far(&self, code: Loaded) -> Option<Far> {
        let (through, target) = address(code)?;
        let jump = Word::read(&code.bytes[8..]);
        // br or ret
        let is_jump = is!(jump, "1101 0110 0.01 1111 0000 00.. ...0 0000") && jump.rn() == through;
        is_jump.then_some(Far { end: code.addr + 12, target, through: Reg(through), is_return: jump.bit(22) })
    }

    fn lookups(&self, old: Loaded, new: Loaded) -> Option<Lookups> {
        let [first, second, old_sum] = words(old.bytes.get(..12)?)?;
        let [_, _, load, sum] = words(new.bytes)?;
        let (adr_offset, adr, old_load) = if is!(first, "0..1 0000") { (0, first, second) } else { (4, second, first) };
        let (holder, table) = address(new)?;
        let (index, old_pair) = (old_load.rm(), [adr.rd(), old_load.rd()]);

        let size = 1 << old_load.bits(30, 2);
        let loaded = Extend { size, signed: old_load.bit(23) };
        let (entry, shift) = match () {
            () if is!(old_sum, "1000 1011 000") => (loaded, old_sum.bits(10, 6)),
            () if is!(old_sum, "1000 1011 001") && 1 << old_sum.bits(13, 2) == size => {
                (Extend { size, signed: old_sum.bit(15) }, old_sum.bits(10, 3))
            }
            () => return None,
        };
        let is_old = is!(adr, "0..1 0000")
            && is!(old_load, "..11 1000 011. .... .1.. 10" | "1011 1000 101. .... .1.. 10")
            && (old_load.bit(12) || size == 1)
            && [old_sum.rn(), old_sum.rm()] == old_pair
            && (adr_offset == 4 || adr.rd() != index);
        let is_new = is!(load, "1011 1000 101. .... .1.1 10")
            && (load.rn(), load.rm(), load.bits(13, 3)) == (holder, index, old_load.bits(13, 3))
            && is!(sum, "1000 1011 000. .... 0000 00")
            && (sum.rd(), sum.rn(), sum.rm()) == (old_sum.rd(), holder, load.rd())
            && ![index, load.rd()].contains(&holder)
            && [holder, load.rd()].iter().all(|register| old_pair.contains(register));
        let base = instruction(&old.bytes[adr_offset..], old.addr + adr_offset as u64).target;
        let (result, writes) = (Reg(sum.rd()), RegSet(1 << holder | 1 << load.rd() | 1 << sum.rd()));
        (is_old && is_new).then_some(Lookups {
            end: old.addr + 12,
            base,
            entry,
            shift: shift as u8,
            table,
            result,
            writes,
        })
    }

    /// Erratum 843419 of the Cortex-A53.
    fn erratum(&self, code: Loaded) -> Option<Addr> {
        let word = |offset: usize| Word::read(code.bytes.get(offset..).unwrap_or_default());
        let at_page_ends =
            (0..code.bytes.len()).step_by(4).filter(|&offset| (code.addr + offset as u64).0 & 0xfff >= 0xff8);
        let mut loads = at_page_ends.filter(|&at| is!(word(at), "1..1 0000") && is!(word(at + 4), ".... 1.0"));
        let strikes = |&at: &usize| {
            let is_victim = |word_at| is!(word(word_at), "..11 1.01") && word(word_at).rn() == word(at).rd();
            is_victim(at + 8) || is_victim(at + 12) && instruction(&code.bytes[at + 8..], Addr(0)).flow == Flow::Next
        };
        loads.find(strikes).map(|offset| code.addr + offset as u64)
    }

    fn branch(&self, old: Loaded, new: Loaded) -> Option<Branch> {
        let copy =
            Some(instruction(new.bytes, new.addr)).filter(|copy| copy.flow == Flow::Branch && new.bytes.len() == 4)?;
        let word = Word::read(old.bytes);
        // The distance; and the bit that tells a condition from its opposite.
        let (field, opposite) = match () {
            () if is!(word, "0101 0100") => (0x00ff_ffe0, Some(0x0000_0001)),
            () if is!(word, ".011 010") => (0x00ff_ffe0, Some(0x0100_0000)),
            () if is!(word, ".011 011") => (0x0007_ffe0, Some(0x0100_0000)),
            () => (0x0000_3fe0, None),
        };
        let difference = (word.0 ^ Word::read(new.bytes).0) & !field;
        (difference == 0 || Some(difference) == opposite)
            .then_some(Branch { target: copy.target, inverted: difference != 0 })
    }

    fn bypass(&self, old: Loaded, new: Loaded) -> Option<Bypass> {
        let skipped = if is!(Word::read(old.bytes), "1101 0101 0000 0011 0010 0100 ..01 1111") { 4 } else { 0 }; // bti
        let old = Loaded { addr: old.addr + skipped as u64, bytes: &old.bytes[skipped..] };
        let listing = Listing::read(new).filter(|listing| listing.saved == 0)?;
        let (jump_offset, last) = match listing.body[..] {
            [last] => (0, last),
            [Op::Address(16, slot), Op::Load { to: 17, base: 16, kind: Loads::Unsigned(8) }, last] => {
                (stub_slot(old) == Some(slot)).then_some((12, last))?
            }
            _ => return None,
        };
        let jump = old.bytes.get(jump_offset..)?;
        // A jump through any other register may need another landing pad than a call does.
        let Op::Jump(through @ (16 | 17)) = op(Word::read(jump)) else { return None };
        let (old_jump, is_call) = (instruction(jump, old.addr + jump_offset as u64), last == Op::Call(through));
        (is_call || last == Op::Jump(through)).then_some(Bypass { old_jump, is_call })
    }

    fn guard(&self, old: Loaded, new: Loaded) -> Option<Guard> {
        let (Op::Call(pointer @ ..LINK) | Op::Jump(pointer @ ..LINK)) = op(Word::read(old.bytes)) else { return None };
        let ([_, _, compare, branch], (holder, expected)) = (words(new.bytes)?, address(new)?);
        let compares = is!(compare, "1110 1011 000. .... 0000 00.. ...1 1111")
            && (compare.rn(), compare.rm(), holder) == (pointer, LINK, LINK);
        // b.eq or b.ne
        (compares && is!(branch, "0101 0100 .... .... .... .... ...0 000.")).then(|| Guard {
            expected,
            is_relative: true,
            changes_link: true,
            target: instruction(&new.bytes[12..], new.addr + 12).target,
            taken_if_equal: !branch.bit(0),
        })
    }

    fn counter(&self, new: Loaded) -> Option<Stub> {
        let listing = Listing::read(new)?;
        let [Op::Address(base, counter), load, Op::AddOne(value), ref store @ ..] = listing.body[..] else {
            return None;
        };
        let increments = match *store {
            [store] => {
                [load, store]
                    == [Op::Load { to: value, base, kind: Loads::Unsigned(8) }, Op::Store { from: value, base }]
                    && listing.saves(&[base, value])
            }
            [store, Op::RepeatUnlessZero(status, 3)] => {
                [load, store]
                    == [Op::LoadExclusive { to: value, base }, Op::StoreExclusive { from: value, base, status }]
                    && listing.saves(&[base, value, status])
            }
            _ => false,
        };
        increments.then(|| listing.into_stub(counter))
    }

    /// The recorder may change x0 to x2.
    fn probe(&self, old: Loaded, new: Loaded) -> Option<Stub> {
        let (call, listing) = (Word::read(old.bytes), Listing::read(new)?);
        let [Op::Move { to: 1, from }, Op::Number(0), Op::Address(LINK, recorder), Op::Call(LINK)] = listing.body[..]
        else {
            return None;
        };
        (op(call) == Op::Call(from) && listing.saves(&[0, 1, 2, LINK])).then(|| listing.into_stub(recorder))
    }
}

fn words<const N: usize>(bytes: &[u8]) -> Option<[Word; N]> {
    (bytes.len() == N * 4).then(|| std::array::from_fn(|index| Word::read(&bytes[index * 4..])))
}

/// The register and the address, if `code` starts with an `adrp` and an `add` that set one to the other.
fn address(code: Loaded) -> Option<(u8, Addr)> {
    let [page, add] = words(code.bytes.get(..8)?)?;
    let is_pair = is!(page, "1..1 0000") && is!(add, "1001 0001 00") && [add.rd(), add.rn()] == [page.rd(); 2];
    (is_pair && page.rd() != ZR)
        .then(|| (page.rd(), instruction(code.bytes, code.addr).target + add.bits(10, 12).into()))
}

/// The slot, if `code` starts by putting its address in x16 and its contents in x17.
fn stub_slot(code: Loaded) -> Option<Addr> {
    let [page, load, add] = words(code.bytes.get(..12)?)?;
    let is_stub = is!(page, "1..1 0000 .... .... .... .... ...1 0000")
        && is!(load, "1111 1001 01.. .... .... ..10 0001 0001")
        && is!(add, "1001 0001 00.. .... .... ..10 0001 0000")
        && add.bits(10, 12) == load.bits(10, 12) * 8;
    is_stub.then(|| instruction(code.bytes, code.addr).target + add.bits(10, 12).into())
}

/// Added code, without the pushes that open it and the matching pops that close it.
struct Listing {
    body: SmallVec<[Op; 6]>,
    /// One bit for each register that is pushed.
    saved: u32,
    stack_depths: SmallVec<[(Addr, u32); 4]>,
}

impl Listing {
    fn read(code: Loaded) -> Option<Self> {
        let (words, []) = code.bytes.as_chunks::<4>() else { return None };
        let word = |index: usize| Word::read(&words[index]);
        let end_of = |index: usize| code.addr + (index as u64 + 1) * 4;
        let mut listing = Self { body: SmallVec::new(), saved: 0, stack_depths: SmallVec::new() };
        let mut inner = 0..words.len();
        while inner.len() >= 2
            && let Op::Push(pair @ [first, second]) = op(word(inner.start))
        {
            if op(word(inner.end - 1)) != Op::Pop(pair) || first == second {
                return None;
            }
            listing.saved |= 1 << first | 1 << second;
            let depth = inner.start as u32 * 16;
            listing.stack_depths.extend([(end_of(inner.start), depth + 16), (end_of(inner.end - 1), depth)]);
            inner = inner.start + 1..inner.end - 1;
        }
        listing.stack_depths.sort_unstable();
        while let Some(index) = inner.next() {
            let rest = Loaded { addr: code.addr + index as u64 * 4, bytes: &code.bytes[index * 4..inner.end * 4] };
            let pair = address(rest).inspect(|_| inner.start += 1);
            let op = pair.map_or_else(|| op(word(index)), |(register, addr)| Op::Address(register, addr));
            if !matches!(op, Op::Number(_)) || listing.body.last() != Some(&op) {
                listing.body.push(op);
            }
        }
        Some(listing)
    }

    /// Whether `registers` are different general registers, and are all restored.
    fn saves(&self, registers: &[u8]) -> bool {
        let set = registers.iter().fold(0u32, |set, register| set | 1 << register);
        set.count_ones() as usize == registers.len() && set & !self.saved == 0 && !registers.contains(&ZR)
    }

    fn into_stub(self, target: Addr) -> Stub {
        Stub { target, changes_flags: false, stack_depths: self.stack_depths }
    }
}

fn op(word: Word) -> Op {
    let (rd, rn) = (word.rd(), word.rn());
    match () {
        () if is!(word, "1010 1001 1011 1111 0") && rn == SP => Op::Push([rd, word.ra()]),
        () if is!(word, "1010 1000 1100 0001 0") && rn == SP => Op::Pop([rd, word.ra()]),
        () if is!(word, "1001 0001 0000 0000 0000 01") && rd == rn => Op::AddOne(rd),
        () if is!(word, "1111 1001 0000 0000 0000 00") => Op::Store { from: rd, base: rn },
        () if is!(word, "..11 1.01 ..00 0000 0000 00") => {
            load_kind(word).map_or(Op::Other, |kind| Op::Load { to: rd, base: rn, kind })
        }
        () if is!(word, "11.1 0010 1") => Op::Number(rd),
        () if is!(word, "1010 1010 000. .... 0000 0011 111") => Op::Move { to: rd, from: word.rm() },
        () if is!(word, "1100 1000 0101 1111 0111 11") => Op::LoadExclusive { to: rd, base: rn },
        () if is!(word, "1100 1000 000. .... 0111 11") => Op::StoreExclusive { from: rd, base: rn, status: word.rm() },
        () if is!(word, "0011 0101") => Op::RepeatUnlessZero(rd, -word.signed(5, 19)),
        () if is!(word, "1101 0110 0011 1111 0000 00.. ...0 0000") => Op::Call(rn),
        () if is!(word, "1101 0110 0001 1111 0000 00.. ...0 0000") => Op::Jump(rn),
        () => Op::Other,
    }
}

fn load_kind(word: Word) -> Option<Loads> {
    Some(match (word.bit(26), 1 << word.bits(30, 2), word.bits(22, 2)) {
        (false, size, 0b01) => Loads::Unsigned(size),
        (false, 4, 0b10) => Loads::SignedWord,
        (false, 8, 0b10) => Loads::Nothing,
        (true, size, 0b01) => Loads::Vector(size),
        (true, 1, 0b11) => Loads::Vector(16),
        _ => return None,
    })
}

fn literal_kind(word: Word) -> Option<Loads> {
    Some(match (word.bit(26), word.bits(30, 2)) {
        (false, 2) => Loads::SignedWord,
        (false, 3) => Loads::Nothing,
        (false, size) => Loads::Unsigned(4 << size),
        (true, 3) => return None,
        (true, size) => Loads::Vector(4 << size),
    })
}
