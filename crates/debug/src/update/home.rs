//! The identity of a unit.

/// The offset of a unit in the program, and whether the unit itself is meant or the split unit that it is the skeleton of.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Home {
    pub offset: usize,
    pub is_split: bool,
}
