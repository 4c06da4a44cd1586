use hotfold_base::{Addr, id};
use hotfold_isa::effects::Effects;
use hotfold_isa::{Deferred, Encoded, Insn, Isa, Synthetic};

/// The size of the word that is reserved on the stack for the return address of an inlined callee with a frame.
pub const SLOT: u32 = 8;

id!(pub DeferredId indexes Deferred);

/// How the machine's state differs from the original's. The default is not at all, but for values that are dead.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FrameState {
    /// The call that the original has made and this code has not, so that no return address is stored.
    pub inlined_at: Option<Addr>,
    /// How many bytes that callee has on the stack. Unless that is zero, they include an empty [`SLOT`].
    pub depth: u32,
    /// What else the original has done and this code has not. See [`Region::deferred`](crate::Region::deferred).
    pub deferred: Option<DeferredId>,
}

/// A state of the original, just before its instruction at `addr`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Origin {
    pub addr: Addr,
    pub frame: FrameState,
}

impl Origin {
    pub fn at(addr: Addr) -> Self {
        Self { addr, frame: FrameState::default() }
    }

    /// The address in the region's own function: that of the call, for inlined code.
    pub fn outermost(self) -> Addr {
        self.frame.inlined_at.unwrap_or(self.addr)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Instruction {
    pub op: Op,
    pub origin: Origin,
    /// It must stay as it is, right before the next: a call whose return address is used for more than returning.
    pub is_fixed: bool,
    /// It must not be duplicated: a call whose callee tells call sites apart.
    pub is_unique: bool,
    pub mobility: Mobility,
}

/// What the rest of the program lets a pass do with an instruction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mobility {
    #[default]
    Stays,
    /// It may run later, or not at all if its result is never used. It is a save that the unwind rows name, or else it
    /// only sets a register that no unwinder needs, and flags that nothing reads.
    Sinks,
    /// Only the branch right after it reads its flags.
    FeedsBranch,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Op {
    /// An instruction of the original, other than a direct jump or branch.
    Copy(Encoded),
    /// One that does the same with other operands, because work is deferred.
    Rewritten(Encoded),
    /// One that catches up on deferred work.
    Compensation(Encoded),
    Synthetic(Synthetic),
}

impl Instruction {
    pub fn new(op: Op, origin: Origin) -> Self {
        Self { op, origin, is_fixed: false, is_unique: false, mobility: Mobility::Stays }
    }

    pub fn copy(encoded: Encoded) -> Self {
        Self::new(Op::Copy(encoded), Origin::at(encoded.insn.addr))
    }

    pub fn synthetic(synthetic: Synthetic, origin: Origin) -> Self {
        Self::new(Op::Synthetic(synthetic), origin)
    }

    /// The instruction of the original that this is a copy of.
    pub fn original(&self) -> Option<&Encoded> {
        if let Op::Copy(encoded) = &self.op { Some(encoded) } else { None }
    }

    pub fn insn(&self) -> Option<&Insn> {
        self.original().map(|encoded| &encoded.insn)
    }

    /// Lifts a copied instruction into `effects`. False for any other.
    pub fn lift(&self, isa: &dyn Isa, effects: &mut Effects) -> bool {
        self.original().is_some_and(|encoded| isa.lift(encoded.bytes(), encoded.insn.addr, effects))
    }

    /// The function that it calls directly.
    pub fn callee(&self) -> Option<Addr> {
        match self.op {
            Op::Copy(Encoded { insn, .. }) => insn.destination(),
            Op::Synthetic(Synthetic::Call(target) | Synthetic::CallIntoFrame { target, .. }) => Some(target),
            _ => None,
        }
    }

    /// About how many bytes it takes. The thresholds of the passes are fitted to these figures.
    pub fn size(&self) -> u32 {
        match self.op {
            Op::Copy(encoded) | Op::Rewritten(encoded) | Op::Compensation(encoded) => encoded.insn.len.into(),
            Op::Synthetic(Synthetic::Compare(_)) => 18,
            Op::Synthetic(Synthetic::CallIntoFrame { .. }) => 16,
            Op::Synthetic(Synthetic::ReserveSlot | Synthetic::ReleaseSlot) => 3,
            Op::Synthetic(_) => 5,
        }
    }
}
