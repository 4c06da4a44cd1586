use std::ops::Range;

use crate::{Code, Target};

/// What an instruction does with the stack, if it lets no address of the stack escape into a register.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StackUse {
    /// By how many bytes it lowers the stack pointer.
    pub grows: i32,
    /// What it reads or writes, counted from the stack pointer before it. A push only grows the stack.
    pub accessed: Range<i64>,
}

/// How a callee that has a frame is inlined, on a machine whose calls push the return address.
///
/// The callee gets the very stack that it would have had, with an empty *slot* where its return address would be.
pub trait Framing: Sync {
    /// For an instruction that uses the stack pointer. None if it may reach a part of the stack that it does not name.
    fn stack_use(&self, bytes: &[u8]) -> Option<StackUse>;

    /// Appends code that pushes a slot, and changes nothing else.
    fn reserve_slot(&self, code: &mut Code);

    /// Appends code that takes the slot off the stack, and changes nothing else.
    fn release_slot(&self, code: &mut Code);

    /// Appends a call that leaves its return address in the slot, which lies this far above the stack pointer. It
    /// overwrites the word below the stack pointer.
    fn call_into_frame(&self, slot: u32, target: Target, code: &mut Code);
}
