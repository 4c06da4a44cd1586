//! Sets of general registers and flags, as liveness needs them.

use std::ops::{BitAnd, BitOr, Sub};

use crate::{Flags, RegSet};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Locations {
    pub registers: RegSet,
    pub flags: Flags,
}

impl Locations {
    pub const NONE: Self = Self { registers: RegSet(0), flags: Flags::NONE };
    pub const ALL: Self = Self { registers: RegSet(u32::MAX), flags: Flags::ALL };

    #[inline]
    pub fn is_empty(self) -> bool {
        self == Self::NONE
    }

    /// Adds `more`, and says whether that was news.
    #[inline]
    pub fn grow(&mut self, more: Self) -> bool {
        std::mem::replace(self, *self | more) != *self
    }
}

impl From<RegSet> for Locations {
    #[inline]
    fn from(registers: RegSet) -> Self {
        Self { registers, ..Self::NONE }
    }
}

impl From<Flags> for Locations {
    #[inline]
    fn from(flags: Flags) -> Self {
        Self { flags, ..Self::NONE }
    }
}

impl BitOr for Locations {
    type Output = Self;
    #[inline]
    fn bitor(self, other: Self) -> Self {
        Self { registers: self.registers.with(other.registers), flags: self.flags | other.flags }
    }
}

impl BitAnd for Locations {
    type Output = Self;
    #[inline]
    fn bitand(self, other: Self) -> Self {
        Self { registers: self.registers.within(other.registers), flags: self.flags & other.flags }
    }
}

impl Sub for Locations {
    type Output = Self;
    #[inline]
    fn sub(self, other: Self) -> Self {
        Self { registers: self.registers.without(other.registers), flags: self.flags - other.flags }
    }
}
