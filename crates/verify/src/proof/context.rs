use hotfold_base::{Addr, Span};
use rustc_hash::FxHashMap;

use super::subroutine::Subroutine;
use crate::Files;
use crate::cut_points::CutPoints;
use crate::frames::Unwinding;
use crate::identical::Identical;
use crate::liveness::Liveness;
use crate::reservations::Reservations;

/// What all proofs share.
pub(crate) struct Context<'a> {
    pub files: Files<'a>,
    pub unwinding: &'a Unwinding<'a>,
    pub cut_points: CutPoints,
    pub identical: Identical<'a>,
    /// None if nothing counts as dead.
    pub liveness: Option<Liveness<'a>>,
    pub reservations: Reservations<'a>,
    pub subroutines: Vec<Subroutine>,
    pub counters: Span,
    pub own_tables: Span,
    /// By each value that a pointer has been changed to, the one that it had.
    pub moved_pointers: FxHashMap<Addr, Addr>,
}

impl<'a> Context<'a> {
    /// A context in which new code may add nothing to what the original does.
    pub fn plain(files: Files<'a>, unwinding: &'a Unwinding<'a>, cut_points: CutPoints) -> Self {
        let (identical, reservations) =
            (Identical::new(files, &unwinding.old), Reservations { files, exclusive_stores: &[] });
        let (liveness, subroutines, counters, own_tables, moved_pointers) = Default::default();
        Self {
            files,
            unwinding,
            cut_points,
            identical,
            liveness,
            reservations,
            subroutines,
            counters,
            own_tables,
            moved_pointers,
        }
    }
}
