use hotfold_base::Addr;

use crate::{Code, Framing, Insn, Target};

/// Ways to shorten an indirect call or jump that leave every register as it was.
pub trait Shortcuts: Sync {
    /// Whether the import stub whose `bytes` start with `first`, after its markers, does only what
    /// [`through_slot`](Self::through_slot) does.
    fn is_plain_stub(&self, first: &Insn, bytes: &[u8]) -> bool;

    /// Appends a call, or else a jump, to the address that `slot` holds.
    fn through_slot(&self, slot: Addr, is_call: bool, code: &mut Code);

    /// By how many bytes that is longer than a direct call, if they are enough to matter.
    fn slot_growth(&self) -> u32;

    /// Whether a call can do the work of this indirect jump.
    fn can_call_instead(&self, bytes: &[u8]) -> bool;

    /// Appends a call to where the indirect jump `insn` would go.
    fn call_instead(&self, insn: &Insn, bytes: &[u8], code: &mut Code);

    /// Whether the target of this indirect call or jump can be compared. `will_call` says whether a return address is
    /// yet to be stored, as it is for a jump in inlined code.
    fn can_compare(&self, bytes: &[u8], will_call: bool) -> bool;

    /// Appends code that compares the target of the indirect call or jump `insn` with `expected`. It changes the flags,
    /// and may change the place that a call would store its return address in. `is_loaded_as_linked` says whether a
    /// fixed address is also the one at run time.
    fn compare(&self, insn: &Insn, bytes: &[u8], expected: Target, is_loaded_as_linked: bool, code: &mut Code);

    /// A branch that is taken if such a comparison found them equal.
    fn if_equal(&self) -> &'static [u8];

    /// None if a call leaves its return address in a register, which a callee with a frame then stores itself.
    fn framing(&self) -> Option<&'static dyn Framing>;
}
