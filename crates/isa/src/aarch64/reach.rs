use super::Aarch64;
use super::assemble::{BR, put, set_address, three, two};
use super::word::{Word, ZR, is};
use crate::{Code, Detour, Lookup, Reg, RegSet, ShortReach, Target};

/// The one indirect jump that needs no `bti` at its target. It is mispredicted, so it is the last resort.
const RET: u32 = 0xd65f_0000;

/// `adr base, label; ldrb entry, [table, index]; add result, base, entry, lsl #2`. gcc puts the load first.
struct Sequence {
    base: u8,
    load: Word,
    result: u8,
}

impl Sequence {
    fn read(bytes: &[u8]) -> Option<Self> {
        let mut words = Word::all(bytes);
        let (first, second, add) = (words.next()?, words.next()?, words.next()?);
        let (adr, load) = if is!(first, "0..1 0000") { (first, second) } else { (second, first) };
        let (base, entry, table, index) = (adr.rd(), load.rd(), load.rn(), load.rm());
        let is_scaled = load.bit(12) || load.bits(30, 2) == 0;
        let is_load = is!(load, "..11 1000 011. .... .1.. 10" | "1011 1000 101. .... .1.. 10") && is_scaled;
        let is_sum = is!(add, "1000 1011 00") && (add.rn(), add.rm()) == (base, entry);
        let apart = base != entry && table != index && (adr == second || base != table && base != index);
        let general = ![base, entry, table, index, add.rd()].contains(&ZR);
        (is!(adr, "0..1 0000") && is_load && is_sum && apart && general).then_some(Self {
            base,
            load,
            result: add.rd(),
        })
    }
}

impl ShortReach for Aarch64 {
    fn lookup(&self, bytes: &[u8]) -> Option<Lookup> {
        let Sequence { base, load, result } = Sequence::read(bytes)?;
        let writes = RegSet(1 << base | 1 << load.rd() | 1 << result);
        Some(Lookup { length: 3, table: Reg(load.rn()), result: Reg(result), writes })
    }

    fn look_up_in(&self, bytes: &[u8], table: Target, code: &mut Code) {
        let Some(Sequence { base, load, result }) = Sequence::read(bytes) else { return };
        let (address, entry) = if base == load.rm() { (load.rd(), base) } else { (base, load.rd()) };
        set_address(address, table, code);
        // ldrsw, with the index extended as before, and scaled.
        put(three(0xb8a0_1800 | load.bits(13, 3) << 13, entry, address, load.rm()), code);
        put(three(0x8b00_0000, result, address, entry), code); // add
    }

    fn far_jump(&self, detour: Detour, target: Target, code: &mut Code) {
        set_address(detour.through.0, target, code);
        put(two(if detour.guarded { RET } else { BR }, 0, detour.through.0), code);
    }

    fn far_jump_size(&self) -> u64 {
        12
    }

    /// x0 to x17.
    fn detour_registers(&self) -> RegSet {
        RegSet(0x3_ffff)
    }

    fn veneer_register(&self) -> Reg {
        Reg(16)
    }
}
