//! What the update of a unit leaves for the indexes that cover all units.

use gimli::DwTag;
use hotfold_base::Span;

use super::home::Home;
use crate::dwarf::Target;
use crate::splice::SplicedOffsets;
use crate::split::NewSplitUnit;

/// The new code of a unit.
pub(super) struct Grown {
    pub unit: usize,
    pub code: Vec<Span>,
    pub split: Option<GrownSplit>,
    /// Those of the split unit, if there is one.
    pub instances: Vec<Instance>,
}

pub(super) struct GrownSplit {
    pub new: NewSplitUnit,
    /// The offset of the unit in its own section.
    pub start: usize,
    pub layout: SplicedOffsets,
}

/// A new entry.
pub(super) struct Instance {
    /// The unit and the offset of the entry that it copies.
    pub of: (Home, usize),
    pub tag: DwTag,
    pub target: Target,
}

impl Grown {
    /// The one of the ascending `all` for the unit at this offset.
    pub fn of(all: &[Self], unit: usize) -> Option<&Self> {
        all.binary_search_by_key(&unit, |grown| grown.unit).ok().map(|index| &all[index])
    }
}
