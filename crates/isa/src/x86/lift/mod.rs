//! Lifts x86-64. `integer` and `control` model the usual instructions exactly, and `opaque` takes all others.

mod control;
mod integer;
mod opaque;
mod operands;

use hotfold_base::Addr;
use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic};

use super::decode::{self, flow};
use crate::Flow;
use crate::builder::Builder;
use crate::effects::{Control, Effects};

struct Lifter<'a> {
    raw: &'a Instruction,
    b: Builder<'a>,
}

pub(super) fn lift(bytes: &[u8], addr: Addr, out: &mut Effects) -> bool {
    let raw = decode::raw(bytes, addr);
    let mut lifter = Lifter { raw: &raw, b: Builder::new(out) };
    let control = match flow(&raw) {
        Flow::Invalid => return false,
        _ if differs_on_amd(&raw, &bytes[..raw.len()]) => return false,
        Flow::Next => {
            if !does_nothing(&raw) && !lifter.integer() {
                lifter.opaque();
            }
            Control::Next
        }
        Flow::Trap => {
            lifter.opaque();
            Control::Trap
        }
        Flow::Branch => lifter.branch(),
        Flow::Jump | Flow::IndirectJump => lifter.jump(),
        Flow::Call | Flow::IndirectCall => lifter.call(),
        Flow::Return => lifter.ret(),
    };
    lifter.b.finish(raw.len() as u8, control);
    true
}

/// Whether the instruction has a prefix that Intel's processors ignore and AMD's do not.
fn differs_on_amd(raw: &Instruction, bytes: &[u8]) -> bool {
    match raw.mnemonic() {
        // REX.B makes it an exchange with r8.
        Mnemonic::Pause => matches!(bytes, [.., rex @ 0x40..=0x4f, _] if rex & 1 == 1),
        // A repeat prefix chooses the condition.
        Mnemonic::Loope | Mnemonic::Loopne if raw.has_repe_prefix() || raw.has_repne_prefix() => true,
        _ if raw.flow_control() == FlowControl::Next => false,
        // An operand-size prefix cuts the target to 16 bits.
        _ => bytes.contains(&0x66) && Decoder::new(64, bytes, DecoderOptions::AMD).decode().code() != raw.code(),
    }
}

fn does_nothing(raw: &Instruction) -> bool {
    use Mnemonic::{Endbr32, Endbr64, Nop, Prefetch, Prefetchnta, Prefetcht0, Prefetcht1, Prefetcht2, Prefetchw};
    matches!(
        raw.mnemonic(),
        Nop | Endbr32 | Endbr64 | Prefetch | Prefetchnta | Prefetcht0 | Prefetcht1 | Prefetcht2 | Prefetchw
    )
}
