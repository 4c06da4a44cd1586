//! What debug information must know of deferred work.

use std::sync::Arc;

use hotfold_base::{Extent, Offset};
use hotfold_ir::{DeferredId, Region};
use hotfold_records::{Lag, Run};

/// The runs of `region` come with what each defers, and `starts` has the offset of each block.
pub(super) fn of(
    region: &Region,
    (runs, deferred): (&[Run<Extent>], &[Option<DeferredId>]),
    starts: impl Iterator<Item = Offset>,
) -> Lag<Offset> {
    let mut lag = Lag::default();
    if region.deferred.is_empty() {
        return lag;
    }
    let shared: Vec<_> = region.deferred.iter().cloned().map(Arc::new).collect();
    for (run, deferred) in runs.iter().zip(deferred).filter_map(|(run, id)| Some((run, &shared[(*id)?.index()]))) {
        let span = run.span;
        match lag.stretches.last_mut() {
            Some(last) if last.0.end == span.start && Arc::ptr_eq(&last.1, deferred) => last.0.end = span.end,
            _ => lag.stretches.push((span, deferred.clone())),
        }
    }
    lag.blocks = starts.zip(&region.blocks).map(|(start, block)| (start, block.origin.addr)).collect();
    lag
}
