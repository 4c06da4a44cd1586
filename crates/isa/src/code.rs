//! Machine code that does not know its addresses yet.

use hotfold_base::Addr;
use smallvec::SmallVec;

/// The encoding of one instruction.
pub type Bytes = SmallVec<[u8; 16]>;

/// What a field will refer to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    /// Exactly this address.
    Fixed(Addr),
    /// The copy of the code at this address; the original, if there is no copy.
    Code(Addr),
    /// This offset into the same fragment.
    Local(u32),
    /// The counter with this index, from its fragment's first counter on.
    Counter(u32),
    /// This byte of the 32-bit word, private to each process, that takes part in choosing a shard.
    Salt(u8),
    /// The routine that tallies indirect calls.
    Recorder,
    /// The table of its own that the copy of the lookup at this address reads.
    OwnTable(Addr),
}

/// A kind of field. Only the backend that made it knows its meaning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Field(pub(crate) u8);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fixup {
    pub offset: u32,
    pub field: Field,
    pub target: Target,
}

/// A field is too narrow for its target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OutOfReach;

#[derive(Clone, Debug, Default)]
pub struct Code {
    pub bytes: Vec<u8>,
    pub fixups: Vec<Fixup>,
    /// From each offset on, added code has moved the stack pointer down by this many bytes.
    pub stack_depths: Vec<(u32, u32)>,
}

impl Code {
    #[inline]
    pub fn offset(&self) -> u32 {
        self.bytes.len() as u32
    }

    #[inline]
    pub fn put(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
    }

    /// Appends a field of `size` bytes.
    #[inline]
    pub(crate) fn put_field(&mut self, size: usize, field: Field, target: Target) {
        self.fixups.push(Fixup { offset: self.offset(), field, target });
        self.bytes.resize(self.bytes.len() + size, 0);
    }

    pub(crate) fn set_stack_depth(&mut self, depth: u32) {
        self.stack_depths.push((self.offset(), depth));
    }
}
