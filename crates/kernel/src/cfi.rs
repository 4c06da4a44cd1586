//! kCFI, and FineIBT, which the kernel may turn it into when it boots.
//!
//! ```text
//! __cfi_f:  mov $hash, %eax; nop ...          the preamble, which is the function's prefix
//! f:        endbr64
//!
//!           mov $-hash, %r10d                 a check, which the kernel finds from its trap or from the call after it
//!           add -15(%r11), %r10d
//!           je  1f
//!           ud2
//! 1:        call __x86_indirect_thunk_r11
//! ```
//!
//! A check is copied as one block of bytes, with its call. A preamble is copied too, and the old one stays for the
//! pointers. If the kernel rewrites preambles, both must be in its list: the kernel calls some functions through an
//! address from kallsyms, and FineIBT must not leave the copy's `endbr64` open. The list cannot grow. But the entries of
//! sealed functions achieve nothing, since the seal then wipes the preamble out, and so the copies take those.

use hotfold_base::{Addr, Span};
use hotfold_elf::Encoding;
use hotfold_program::Body;

use crate::layout::{Moved, MovedCode};
use crate::loaded::Loaded;
use crate::tables::{Entry, Kind};
use crate::{Error, Kernel};

const PREAMBLE_SIZE: u64 = 16;
/// The operand of a preamble's first instruction.
const HASH_OFFSET: u64 = 1;
const HASH_SIZE: u64 = 4;

/// Whether the kernel will find in a copy of `body` the checks that it finds there, and no others. It looks before each
/// retpoline site for a check, and before each seal for a preamble. Where there is none, other code could look like one.
pub(crate) fn can_move(kernel: &Kernel, body: &Body) -> bool {
    let checks = kernel.entries_in(Kind::Checks, body.span);
    let stays_with_call = |check: &Entry| {
        body.block_at(check.site.start).is_some_and(|block| body.blocks[block].span.contains(check.site.end))
    };
    let is_checked = |call: &Entry| checks.binary_search_by_key(&call.site.start, |check| check.site.end).is_ok();
    let are_all_checked = || kernel.entries_in(Kind::Retpolines, body.span).iter().all(is_checked);
    let keeps_lead =
        || !kernel.is_sealed(body.span.start) || kernel.symbols.prefix(body.span.start).len() >= PREAMBLE_SIZE;
    checks.iter().all(stays_with_call) && (kernel.table(Kind::Preambles).is_none() || are_all_checked() && keeps_lead())
}

/// The changes to the list of preambles.
#[derive(Default)]
pub(crate) struct Preambles {
    /// Each entry that is given to a copy, and the preamble of that. Of two with the same entry, the later holds.
    taken: Vec<(Addr, Addr)>,
    /// The old preambles of sealed functions. Their seals have gone with the copies, and will not wipe these out.
    wiped: Vec<Addr>,
}

impl Preambles {
    pub fn assign(kernel: &Kernel, layout: &MovedCode) -> Result<Self, Error> {
        let Some(table) = kernel.table(Kind::Preambles) else { return Ok(Self::default()) };
        let sealed =
            kernel.entries_in(Kind::Seals, kernel.text).iter().map(|seal| kernel.symbols.prefix(seal.site.start));
        let mut spare = sealed.flat_map(|prefix| table.entries_in(prefix));
        let (mut preambles, mut unsealed) = (Self::default(), Vec::new());
        for Moved { old, fragment, .. } in &layout.moved {
            let prefix = kernel.symbols.prefix(old.start);
            let [own, ..] = table.entries_in(prefix) else { continue };
            let copy = fragment.span.start.offset(-(prefix.len() as i64));
            if kernel.is_sealed(old.start) {
                preambles.wiped.push(prefix.start);
                preambles.taken.push((own.at, copy));
            } else {
                unsealed.push((spare.next().ok_or(Error::NoRoom)?.at, copy));
            }
        }
        preambles.taken.extend(unsealed);
        Ok(preambles)
    }

    pub fn write(&self, out: &mut Loaded) {
        self.taken.iter().for_each(|&(entry, preamble)| out.put_address(entry, Encoding::RELATIVE, preamble));
        self.wiped.iter().for_each(|&preamble| out.at(Span::sized(preamble + HASH_OFFSET, HASH_SIZE)).fill(0));
    }
}
