//! The results of the analyses that are solved over the whole file, as a program stores them.

use hotfold_base::{Addr, Span};
use hotfold_isa::Locations;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::FunctionId;

/// See [`liveness`](crate::liveness).
#[derive(Debug, Default)]
pub struct Liveness {
    /// Sorted and disjoint.
    pub(crate) units: Vec<Span>,
    /// At the start of a unit, and at each address that something refers to. Empty sets are left out.
    pub(crate) entries: FxHashMap<Addr, Locations>,
    /// After the returns of each unit.
    pub(crate) returns: Vec<Locations>,
    pub(crate) pointers: Locations,
    pub(crate) pointer_returns: Locations,
}

/// See [`return_addresses`](crate::return_addresses).
#[derive(Debug, Default)]
pub(crate) struct ReturnAddressReaders {
    /// The functions that read it, or that hand it on to such a function by a tail call.
    pub functions: FxHashSet<FunctionId>,
    /// Whether a pointer may lead to a reader.
    pub is_pointed_at: bool,
}
