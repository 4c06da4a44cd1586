//! The instructions that hotfold adds, named by what they do. Each backend builds those that its machine has.

use hotfold_base::Addr;

use crate::{Insn, Reg, RegSet, Target};

const LONGEST_INSTRUCTION: usize = 15;

/// A decoded instruction together with its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Encoded {
    pub insn: Insn,
    bytes: [u8; LONGEST_INSTRUCTION],
}

impl Encoded {
    /// `bytes` start with those of `insn`.
    #[inline]
    pub fn new(insn: Insn, bytes: &[u8]) -> Self {
        let mut own = [0; LONGEST_INSTRUCTION];
        own[..insn.len.into()].copy_from_slice(&bytes[..insn.len.into()]);
        Self { insn, bytes: own }
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.insn.len.into()]
    }
}

/// One or a few machine instructions. They change no register, flag or byte of the stack's red zone but those named here.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Synthetic {
    Nop,
    /// Pushes a word of any value, where a call would have pushed its return address. Only where calls do.
    ReserveSlot,
    /// Takes that word off the stack again.
    ReleaseSlot,
    /// A direct call to the code that stands for this address.
    Call(Addr),
    /// The same for a callee whose frame is on the stack already. The return address goes into the reserved word,
    /// which lies `slot` bytes above the stack pointer.
    CallIntoFrame {
        target: Addr,
        slot: u32,
    },
    /// Does what an import stub that jumps through `slot` does, after a call or else a jump to that stub.
    ThroughSlot {
        slot: Addr,
        is_call: bool,
    },
    /// A call to where this indirect jump would go.
    CallInstead(Box<Encoded>),
    /// Compares the target of an indirect call or jump, for [`Isa::branch_if_equal`](crate::Isa::branch_if_equal).
    /// Changes the flags and the veneer registers.
    Compare(Box<Comparison>),
    /// Acts on the 64-bit word of [`Target::Counter`] with this index.
    Count {
        index: u32,
        style: CounterStyle,
    },
    /// Follows a call to `fork`, and adds to the top byte of [`Target::Salt`]: 3 in the parent and 2 in the child, so
    /// that each process counts in another shard. Changes the flags, and the veneer registers.
    ChangeShard,
    /// Passes `site` and the target of an indirect call or jump to [`Target::Recorder`], and leaves the flags of that
    /// routine's last comparison.
    RecordTarget {
        transfer: Box<Encoded>,
        site: u32,
    },
    /// Reads the entry that this load from a switch table is about to read, but from the copy's own table. Changes the
    /// veneer registers.
    LookUp(Box<Encoded>),
    /// Jumps to what the last [`LookUp`](Self::LookUp) found.
    JumpToLookedUp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Comparison {
    pub transfer: Encoded,
    pub expected: Target,
    /// Whether a fixed address is also the one at run time.
    pub is_loaded_as_linked: bool,
    /// Whether a call follows, so that the place of its return address may serve as scratch space.
    pub precedes_call: bool,
    /// A register that it may overwrite. It then changes nothing else but the flags.
    pub spare: Option<Reg>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CounterStyle {
    pub action: CounterAction,
    /// Otherwise it may change the flags. An increment that is not sharded always keeps the carry.
    pub keep_flags: bool,
    pub atomic: bool,
    /// Acts on one of [`SHARDS`](Self::SHARDS) words. The index of that is the top byte of a 32-bit hash: the stack
    /// pointer times [`SHARD_FACTOR`](Self::SHARD_FACTOR), plus [`Target::Salt`].
    pub sharded: bool,
    /// The registers that it may change. It saves any others that it needs on the stack.
    pub free: RegSet,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CounterAction {
    #[default]
    Increment,
    /// Doubles the word, and compares the result with zero for [`Isa::branch_if_equal`](crate::Isa::branch_if_equal).
    Tick,
    /// Sets the bit that takes [`PAUSE`](CounterStyle::PAUSE) ticks to leave the word.
    Pause,
}

impl CounterStyle {
    pub const SHARDS: u64 = 256;
    /// The distance between the shards of a counter.
    pub const SHARD_STRIDE: u64 = 4096;
    /// A shard serves 131 KiB of stack. This factor spreads stacks that lie 1, 2 or 8 MiB apart evenly.
    pub const SHARD_FACTOR: u8 = 125;
    /// A prime, so that no short cycle of events keeps in step with it.
    pub const PAUSE: u32 = 61;
    pub(crate) const PAUSE_BIT: u8 = 1 << (u64::BITS - Self::PAUSE);

    /// `N` registers to work in, and how many of those, from the first on, are free. The others come from `spare`.
    pub(crate) fn registers<const N: usize>(self, spare: [u8; N]) -> ([u8; N], usize) {
        let spare = spare.into_iter().filter(|&reg| !self.free.contains(Reg(reg)));
        let mut all = self.free.iter().map(|reg| reg.0).chain(spare);
        (std::array::from_fn(|_| all.next().unwrap_or_default()), self.free.iter().count().min(N))
    }
}
