//! Places in new code, which must not be mistaken for addresses of the input.
//!
//! A fragment is assembled before it has an address, so a place in it is first an [`Offset`]. Placement turns that into
//! an [`OutputAddr`].

use std::ops::{Add, Sub};

use crate::Addr;

/// A distance in bytes from the start of a fragment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Offset(pub u32);

impl Add<u64> for Offset {
    type Output = Self;
    #[inline]
    fn add(self, bytes: u64) -> Self {
        Self(self.0.wrapping_add(bytes as u32))
    }
}

impl Sub for Offset {
    type Output = u64;
    #[inline]
    fn sub(self, lower: Self) -> u64 {
        self.0.wrapping_sub(lower.0).into()
    }
}

/// The bytes of a fragment from `start` up to, and not including, `end`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Extent {
    pub start: Offset,
    pub end: Offset,
}

impl Extent {
    #[inline]
    pub fn new(start: Offset, end: Offset) -> Self {
        Self { start, end }
    }

    #[inline]
    pub fn len(self) -> u64 {
        self.end.0.saturating_sub(self.start.0).into()
    }

    #[inline]
    pub fn is_empty(self) -> bool {
        self.end <= self.start
    }

    #[inline]
    pub fn contains(self, offset: Offset) -> bool {
        self.start <= offset && offset < self.end
    }
}

/// Where something is loaded in the output. It cannot be used to look anything up in the input.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct OutputAddr(pub Addr);

impl OutputAddr {
    /// Of the input's byte at `old`, and not of any copy of it. Old code and data keep their addresses.
    #[inline]
    pub fn unmoved(old: Addr) -> Self {
        Self(old)
    }

    /// The signed distance that leads from `origin` to here.
    #[inline]
    pub fn relative_to(self, origin: Self) -> i64 {
        self.0.relative_to(origin.0)
    }
}

/// From the start of a fragment to a place in it.
impl Add<Offset> for OutputAddr {
    type Output = Self;
    #[inline]
    fn add(self, offset: Offset) -> Self {
        Self(self.0 + offset.0.into())
    }
}
