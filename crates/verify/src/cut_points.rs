//! What each place that control may arrive at stands for: a cut point for its origin, and old code for itself.

use std::sync::Arc;

use hotfold_base::{Addr, Directory, Span};
use hotfold_isa::{Conventions, Deferred};
use hotfold_records::{CutPoint, Edit, EditKind, Witness};
use rayon::prelude::*;

use crate::{Error, Require, Rule, require};

/// A state of the original: at `addr`, and perhaps with a call and other work that the new code lacks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Origin {
    pub addr: Addr,
    pub inlined_at: Option<Addr>,
    pub depth: u32,
    pub deferred: Option<Arc<Deferred>>,
}

impl Origin {
    pub fn at(addr: Addr) -> Self {
        Self { addr, inlined_at: None, depth: 0, deferred: None }
    }

    /// For inlined code: how far the new stack pointer lies above the original's, and how far the slot of the return
    /// address does. None if the machine has no such frame.
    pub fn frame(&self, conventions: &Conventions) -> Option<(i64, Option<i64>)> {
        match (conventions.entry_frame_size, i64::from(self.depth)) {
            (0, 0) => Some((0, None)),
            (slot, 0) => Some((slot, Some(0))),
            (slot, depth) => (slot > 0 && depth >= slot).then_some((0, Some(depth - slot))),
        }
    }
}

impl From<CutPoint> for Origin {
    fn from(point: CutPoint) -> Self {
        let CutPoint { addr, inlined_at, depth, deferred, .. } = point;
        Self { addr, inlined_at, depth: inlined_at.map_or(0, |_| depth), deferred }
    }
}

pub(crate) struct CutPoints {
    /// Where the new code is. Sorted.
    code: Vec<Span>,
    /// Each with the address of its origin, and its position in `lagging` from one on, or else zero. Sorted.
    points: Vec<(Addr, Addr, u32)>,
    /// The few origins that are more than an address.
    lagging: Vec<Origin>,
    directory: Directory,
    /// The old code at which nothing may arrive: traps, and other edits after their first byte.
    overwritten: Vec<Span>,
}

impl CutPoints {
    pub fn new(witness: &Witness, code: Vec<Span>, edits: &[Edit]) -> Self {
        let (mut points, mut lagging) = (Vec::new(), Vec::new());
        for fragment in &witness.fragments {
            // A fragment whose cut points cannot be read fails its own proof.
            for point in fragment.cut_points().unwrap_or_default() {
                let (addr, origin) = (fragment.span.start + point.offset.into(), Origin::from(point));
                let lags = origin != Origin::at(origin.addr);
                points.push((addr, origin.addr, if lags { lagging.len() as u32 + 1 } else { 0 }));
                lagging.extend(lags.then_some(origin));
            }
        }
        let overwritten = edits.iter().filter_map(|edit| match edit.kind {
            EditKind::Redirect | EditKind::Retarget => Some(Span::new(edit.at + 1, edit.span().end)),
            EditKind::Trap => Some(edit.span()),
            EditKind::TableEntry { .. } | EditKind::Label => None,
        });
        Self {
            code,
            directory: Directory::new(&points, |point| point.0),
            points,
            lagging,
            overwritten: overwritten.collect(),
        }
    }

    /// None for new code that is no cut point.
    pub fn origin_of(&self, addr: Addr) -> Option<Origin> {
        if Span::find(&self.code, addr, |&span| span).is_none() {
            return Some(Origin::at(addr));
        }
        let point = self.points[self.directory.last_up_to(&self.points, addr, |point| point.0)?];
        let lagging = point.2.checked_sub(1).map(|index| &self.lagging[index as usize]);
        (point.0 == addr).then(|| lagging.cloned().unwrap_or(Origin::at(point.1)))
    }

    /// The same, for control that goes from `at` to `found`.
    pub fn require_origin(&self, at: Addr, found: Addr) -> Result<Origin, Error> {
        require(Span::find(&self.overwritten, found, |&span| span).is_none(), at, Rule::Overwritten(found))?;
        self.origin_of(found).or_break(at, Rule::Successor(found))
    }
}

/// A place on a cycle of `edges`, if there is one.
pub(crate) fn find_cycle(mut edges: Vec<(Addr, Addr)>) -> Option<Addr> {
    edges.par_sort_unstable();
    let directory = Directory::new(&edges, |edge| edge.0);
    let from = |addr| directory.last_up_to(&edges, addr, |edge| edge.0).filter(|&last| edges[last].0 == addr);
    // Each place is known by the last of its edges. Those that nothing leads to are taken away, until only cycles remain.
    let mut incoming = vec![0u32; edges.len()];
    edges.iter().filter_map(|edge| from(edge.1)).for_each(|place| incoming[place] += 1);
    let mut free: Vec<_> = (0..edges.len()).filter(|&at| incoming[at] == 0 && from(edges[at].0) == Some(at)).collect();
    while let Some(place) = free.pop() {
        let own = edges[..=place].iter().rev().take_while(|edge| edge.0 == edges[place].0);
        for next in own.filter_map(|edge| from(edge.1)) {
            incoming[next] -= 1;
            free.extend((incoming[next] == 0).then_some(next));
        }
    }
    incoming.iter().position(|&count| count > 0).map(|place| edges[place].0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cycle(edges: &[(u64, u64)]) -> Option<u64> {
        find_cycle(edges.iter().map(|&(from, to)| (Addr(from), Addr(to))).collect()).map(|addr| addr.0)
    }

    #[test]
    fn a_join_is_no_cycle_and_a_way_back_is() {
        assert_eq!(cycle(&[(1, 2), (1, 3), (2, 4), (3, 4), (4, 9), (5, 1)]), None);
        assert_eq!(cycle(&[(1, 2), (2, 3), (2, 9), (3, 2)]), Some(2));
        assert_eq!(cycle(&[(7, 7)]), Some(7));
    }
}
