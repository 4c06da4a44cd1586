use std::fmt;
use std::ops::{Add, AddAssign, Sub};

/// A link-time virtual address in a finished ELF file. While new code is assembled and placed, that file is the input, and
/// the new code has an [`Offset`](crate::Offset) or an [`OutputAddr`](crate::OutputAddr) instead.
///
/// Arithmetic wraps, as the processor's does: addresses come from untrusted files and must not panic.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Addr(pub u64);

impl Addr {
    #[inline]
    pub fn offset(self, distance: i64) -> Self {
        Self(self.0.wrapping_add_signed(distance))
    }

    /// The signed distance that leads from `origin` to here.
    #[inline]
    pub fn relative_to(self, origin: Self) -> i64 {
        self.0.wrapping_sub(origin.0) as i64
    }

    /// Rounds up to a multiple of `alignment`. Zero means no alignment, as in ELF.
    #[inline]
    pub fn align_up(self, alignment: u64) -> Self {
        Self(self.0.checked_next_multiple_of(alignment.max(1)).unwrap_or(u64::MAX))
    }
}

impl Add<u64> for Addr {
    type Output = Self;
    #[inline]
    fn add(self, bytes: u64) -> Self {
        Self(self.0.wrapping_add(bytes))
    }
}

impl AddAssign<u64> for Addr {
    #[inline]
    fn add_assign(&mut self, bytes: u64) {
        *self = *self + bytes;
    }
}

impl Sub for Addr {
    type Output = u64;
    #[inline]
    fn sub(self, lower: Self) -> u64 {
        self.0.wrapping_sub(lower.0)
    }
}

impl fmt::Display for Addr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

impl fmt::Debug for Addr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
