//! An instruction as 32 bits, and the patterns that tell its class.

/// Register 31, which is the stack pointer or zero depending on the operand.
pub(super) const SP: u8 = 31;
pub(super) const ZR: u8 = 31;
pub(super) const LINK: u8 = 30;

/// The granule of `adrp`, whatever the page size of the kernel.
pub(super) const PAGE: u64 = 0x1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Word(pub u32);

/// The instructions whose bits under a mask have a certain value.
#[derive(Clone, Copy)]
pub(super) struct Pattern {
    mask: u32,
    value: u32,
}

/// Reads the leading bits of an encoding as the architecture manual draws them: `0`, `1`, or `.` for either.
pub(super) const fn pattern(text: &str) -> Pattern {
    let (text, mut index, mut bit) = (text.as_bytes(), 0, 32);
    let mut pattern = Pattern { mask: 0, value: 0 };
    while index < text.len() {
        if text[index] != b' ' {
            bit -= 1;
            pattern.mask |= ((text[index] != b'.') as u32) << bit;
            pattern.value |= ((text[index] == b'1') as u32) << bit;
        }
        index += 1;
    }
    pattern
}

/// Whether a word matches any of the [`pattern`]s, which are read at compile time.
macro_rules! is {
    ($word:expr, $($text:literal)|+) => {
        ($($word.is(const { $crate::aarch64::word::pattern($text) }))||+)
    };
}
pub(super) use is;

impl Word {
    /// The first word of `bytes`; `udf` if they are too few.
    #[inline]
    pub fn read(bytes: &[u8]) -> Self {
        Self(bytes.first_chunk().copied().map_or(0, u32::from_le_bytes))
    }

    pub fn all(bytes: &[u8]) -> impl Iterator<Item = Self> {
        bytes.chunks(4).map(Self::read)
    }

    #[inline]
    pub fn is(self, pattern: Pattern) -> bool {
        self.0 & pattern.mask == pattern.value
    }

    #[inline]
    pub fn bits(self, lowest: u32, count: u32) -> u32 {
        self.0 >> lowest & ((1 << count) - 1)
    }

    #[inline]
    pub fn bit(self, index: u32) -> bool {
        self.bits(index, 1) == 1
    }

    #[inline]
    pub fn signed(self, lowest: u32, count: u32) -> i64 {
        i64::from((self.0 << (32 - lowest - count)) as i32 >> (32 - count))
    }

    /// The destination, or the register that is loaded or stored.
    pub fn rd(self) -> u8 {
        self.bits(0, 5) as u8
    }

    /// The first source, or the base of an address.
    pub fn rn(self) -> u8 {
        self.bits(5, 5) as u8
    }

    /// The second register of a pair, or the third source.
    pub fn ra(self) -> u8 {
        self.bits(10, 5) as u8
    }

    /// The second source, or the index of an address.
    pub fn rm(self) -> u8 {
        self.bits(16, 5) as u8
    }
}
