//! The condition flags, each by itself.

use std::fmt;
use std::ops::{BitAnd, BitOr, BitOrAssign, Sub};

/// AArch64 has the first four, under the names C, Z, N and V.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Flag {
    Carry,
    Zero,
    Sign,
    Overflow,
    Parity,
    Adjust,
}

impl Flag {
    pub const ALL: [Self; 6] = [Self::Carry, Self::Zero, Self::Sign, Self::Overflow, Self::Parity, Self::Adjust];
}

/// A set of flags.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Flags(u8);

impl Flags {
    pub const NONE: Self = Self(0);
    pub const ALL: Self = Self::of(&Flag::ALL);

    pub const fn of(flags: &[Flag]) -> Self {
        match flags {
            [] => Self::NONE,
            [first, rest @ ..] => Self(1 << *first as u8 | Self::of(rest).0),
        }
    }

    #[inline]
    pub fn is_empty(self) -> bool {
        self == Self::NONE
    }

    #[inline]
    pub fn contains(self, flag: Flag) -> bool {
        self.0 >> flag as u8 & 1 == 1
    }

    pub fn iter(self) -> impl Iterator<Item = Flag> {
        Flag::ALL.into_iter().filter(move |&flag| self.contains(flag))
    }
}

impl FromIterator<Flag> for Flags {
    fn from_iter<I: IntoIterator<Item = Flag>>(flags: I) -> Self {
        flags.into_iter().fold(Self::NONE, |set, flag| set | Self::of(&[flag]))
    }
}

impl BitOr for Flags {
    type Output = Self;
    #[inline]
    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitOrAssign for Flags {
    #[inline]
    fn bitor_assign(&mut self, other: Self) {
        self.0 |= other.0;
    }
}

impl BitAnd for Flags {
    type Output = Self;
    #[inline]
    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl Sub for Flags {
    type Output = Self;
    #[inline]
    fn sub(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}

impl fmt::Debug for Flags {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.iter()).finish()
    }
}

/// What an instruction does with the flags, as far as their liveness goes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FlagUse {
    pub reads: Flags,
    /// The flags that always get a new value. A flag that is undefined afterwards is not among them: some processors
    /// leave it as it was.
    pub overwrites: Flags,
}

impl FlagUse {
    pub const NONE: Self = Self { reads: Flags::NONE, overwrites: Flags::NONE };
}
