//! What an instruction does to the general registers, in just enough detail to follow a switch table's address.

use hotfold_base::Addr;

/// A general register of any width, by its number in the encoding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Reg(pub u8);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct RegSet(pub u32);

impl RegSet {
    pub fn of(reg: Reg) -> Self {
        Self(1 << reg.0)
    }

    pub fn contains(self, reg: Reg) -> bool {
        self.overlaps(Self::of(reg))
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    pub fn with(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub fn within(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    pub fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn iter(self) -> impl Iterator<Item = Reg> {
        let rests = std::iter::successors(Some(self.0), |&bits| Some(bits & bits.wrapping_sub(1)));
        rests.take_while(|&bits| bits != 0).map(|bits| Reg(bits.trailing_zeros() as u8))
    }
}

impl FromIterator<Reg> for RegSet {
    fn from_iter<I: IntoIterator<Item = Reg>>(registers: I) -> Self {
        registers.into_iter().fold(Self(0), |set, reg| set.with(Self::of(reg)))
    }
}

/// `base + index * scale + offset`. A reference relative to the program counter has only an offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Memory {
    pub base: Option<Reg>,
    pub index: Option<Reg>,
    pub scale: u8,
    pub offset: i64,
}

impl Memory {
    /// The sum of two addresses, unless it has too many registers.
    pub(crate) fn plus(self, other: Self) -> Option<Self> {
        let offset = self.offset.wrapping_add(other.offset);
        let scaled = if self.index.is_some() { self } else { other };
        match (self.base, other.base, self.index, other.index) {
            (Some(base), Some(index), None, None) => {
                Some(Self { base: Some(base), index: Some(index), scale: 1, offset })
            }
            (Some(_), Some(_), ..) | (.., Some(_), Some(_)) => None,
            _ => Some(Self { base: self.base.or(other.base), offset, ..scaled }),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    Reg(Reg),
    Memory(Memory),
}

/// How the low `size` bytes of a value are widened to 64 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Extend {
    pub size: u8,
    pub signed: bool,
}

impl Extend {
    pub const NONE: Self = Self { size: 8, signed: false };

    pub fn apply(self, value: u64) -> u64 {
        let unused = 64 - u32::from(self.size) * 8;
        if self.signed { ((value << unused) as i64 >> unused) as u64 } else { value << unused >> unused }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Constant {
        to: Reg,
        value: Addr,
    },
    Move {
        to: Reg,
        from: Reg,
        extend: Extend,
    },
    Load {
        to: Reg,
        from: Memory,
        extend: Extend,
    },
    /// Of all 64 bits.
    Store {
        from: Reg,
        to: Memory,
    },
    /// `to = left + (extend(right) << shift)`
    Add {
        to: Reg,
        left: Reg,
        right: Reg,
        extend: Extend,
        shift: u8,
    },
    /// `to = from + by`
    Offset {
        to: Reg,
        from: Reg,
        by: i64,
    },
    /// Any other way to compute a number.
    Arithmetic,
    /// Of the low `size` bytes of a value with a constant.
    Compare {
        value: Place,
        size: u8,
        with: u64,
    },
    /// A branch on an unsigned comparison, which leaves the value in range on one of its sides.
    RangeCheck {
        in_range_if_taken: bool,
        inclusive: bool,
    },
    JumpTo(Reg),
    JumpThrough(Memory),
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Effect {
    pub operation: Operation,
    /// With those that a write may leave as they were, wholly or in part.
    pub reads: RegSet,
    /// What it reads, other than to keep the rest of a register whose low bits it replaces.
    pub operands: RegSet,
    /// Wholly, in part or on a condition.
    pub writes: RegSet,
}
