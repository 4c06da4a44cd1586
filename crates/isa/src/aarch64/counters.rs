//! The forms of a counter. None needs more than Armv8.0, and only a tick changes the flags.

use super::assemble::{LDR, STR, add_immediate, increment, put, set_address, set_number, three, two, with_saved};
use super::word::{SP, ZR};
use crate::{Code, CounterAction, CounterStyle, Target};

pub(super) fn count(counter: Target, style: CounterStyle, code: &mut Code) {
    let (registers, free) = style.registers([16, 17, 14, 15]);
    let (pairs, needed) = (registers.as_chunks::<2>().0, 2 + usize::from(style.atomic));
    let saved = if free < needed { &pairs[free / 2..needed.div_ceil(2)] } else { &[] };
    let [address, value, status, _] = registers;
    with_saved(saved, code, |code| {
        if style.sharded {
            shard(value, address, code);
        }
        set_address(address, counter, code);
        if style.sharded {
            put(three(0x8b00_0000 | CounterStyle::SHARD_STRIDE.ilog2() << 10, address, address, value), code); // add
        }
        match style.action {
            CounterAction::Increment => return increment(address, value, style.atomic.then_some(status), code),
            CounterAction::Tick => {
                put(two(LDR, value, address), code);
                put(three(0xab00_0000, value, value, value), code); // adds
            }
            CounterAction::Pause => set_number(value, CounterStyle::PAUSE_BIT.into(), code),
        }
        put(two(STR, value, address), code);
    });
}

/// Leaves the number of the shard in `index`.
fn shard(index: u8, spare: u8, code: &mut Code) {
    add_immediate(index, SP, 0, code);
    set_number(spare, CounterStyle::SHARD_FACTOR.into(), code);
    put(three(0x1b00_7c00, index, index, spare), code); // mul, of 32 bits
    set_address(spare, Target::Salt(0), code);
    put(two(0xb940_0000, spare, spare), code); // ldr, of 32 bits
    put(three(0x0b00_0000, index, index, spare), code); // add, of 32 bits
    put(two(0x5300_7c00 | (32 - CounterStyle::SHARDS.ilog2()) << 16, index, index), code); // lsr, of 32 bits
}

pub(super) fn change_shard([address, value]: [u8; 2], code: &mut Code) {
    set_address(address, Target::Salt(3), code);
    put(two(0x3940_0000, value, address), code); // ldrb
    put(two(0x7100_0400, ZR, 0), code); // cmp w0, #1
    put(three(0x1a00_0000, value, value, ZR), code); // adc
    add_immediate(value, value, 2, code);
    put(two(0x3900_0000, value, address), code); // strb
}
