//! What the update of a unit leaves for the indexes that cover all units.

use hotfold_base::Span;

use super::names::Instance;
use crate::sections::Changed;

/// The new code of a unit.
pub(super) struct Grown {
    pub unit: usize,
    pub code: Vec<Span>,
    /// The new contents of the unit's split unit.
    pub split: Changed,
    pub instances: Vec<Instance>,
}
