//! Places in new code, which must not be mistaken for addresses of the input.
//!
//! A fragment is assembled before it has an address, so a place in it is first an [`Offset`]. Placement turns that into
//! an [`OutputAddr`].

use std::ops::{Add, Sub};

use crate::{Addr, Place, Span};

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

impl Place for Offset {
    #[inline]
    fn number(self) -> u64 {
        self.0.into()
    }

    #[inline]
    fn from_number(number: u64) -> Self {
        Self(number.try_into().unwrap_or(u32::MAX))
    }
}

/// Some bytes of a fragment.
pub type Extent = Span<Offset>;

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

impl Place for OutputAddr {
    #[inline]
    fn number(self) -> u64 {
        self.0.0
    }

    #[inline]
    fn from_number(number: u64) -> Self {
        Self(Addr(number))
    }
}

pub type OutputSpan = Span<OutputAddr>;

impl OutputSpan {
    /// As the tables of the finished file name it.
    #[inline]
    pub fn in_file(self) -> Span {
        Span::new(self.start.0, self.end.0)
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
