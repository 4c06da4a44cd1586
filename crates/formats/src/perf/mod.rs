//! perf.data, in file and in pipe mode.
//!
//! ```text
//! bytes -> records (`container`, `zstd`) -> events (`event`) -> in time order (`order`) -> tallies (`replay`)
//! ```
//!
//! The file is read once, from front to back, so it may be compressed or arrive through a pipe. Memory grows with
//! the amount of code that was sampled, and not with the length of the recording.

pub mod abi;
mod attr;
mod container;
mod event;
mod order;
mod processes;
mod replay;
mod write;
mod zstd;

use std::io::BufRead;

use hotfold_base::{Malformed, Reader};

pub use attr::{Attr, Fitness, Stack};
pub use event::{Branch, Event, Mapping, Sample};
pub use write::Writer;

use crate::{ReadError, Recording};
use container::Item;
use order::TimeOrder;
use replay::Replay;

/// Lost samples are worth a warning from this share on.
const NOTABLE_LOSS: f64 = 0.05;

pub fn read(source: impl BufRead) -> Result<Recording, ReadError> {
    let (mut replay, mut order) = (Replay::default(), TimeOrder::default());
    let (mut samples, mut lost) = (0, 0u64);
    let summary = container::read(source, &mut |item| match item {
        Item::Event { event: Event::Lost(count), .. } => lost = lost.saturating_add(count),
        Item::Event { event, time, size } => {
            samples += u64::from(matches!(event, Event::Sample(_)));
            order.push(time, size, event, |event| replay.apply(event));
        }
        Item::EndOfRound => order.end_round(|event| replay.apply(event)),
    })?;
    order.finish(|event| replay.apply(event));

    if samples == 0 && summary.has_trace {
        let advice = "it holds a hardware trace; turn that into branch stacks with `perf inject --itrace=i1000il`";
        return Err(ReadError::Unusable(advice.into()));
    }
    let mut warnings = Vec::new();
    if summary.cut_short {
        warnings.push(format!("the recording was cut short; using the {samples} whole samples in it"));
    }
    if lost as f64 > NOTABLE_LOSS * samples as f64 {
        warnings.push(format!("the recorder kept {samples} samples and lost {lost}; a lower rate would lose fewer"));
    }
    Ok(replay.finish(&summary.build_ids, warnings))
}

/// Calls `visit` on each event, in the order of the file.
pub fn for_each_event(source: impl BufRead, mut visit: impl FnMut(Event)) -> Result<(), ReadError> {
    let mut visit = |item| {
        if let Item::Event { event, .. } = item {
            visit(event);
        }
    };
    container::read(source, &mut visit).map(drop)
}

/// Calls `visit` on each event in whole records that the kernel made for one attribute.
pub fn for_each_kernel_event(records: &[u8], attr: Attr, mut visit: impl FnMut(Event)) -> Result<(), Malformed> {
    let mut attrs = attr::Attrs::default();
    attrs.add(attr, &[]);
    let mut reader = Reader::new(records);
    while !reader.is_empty() {
        let header = container::Header::parse(reader.array()?)?;
        if let Some((_, event)) = event::decode(header, reader.take(header.body_size as u64)?, &attrs)? {
            visit(event);
        }
    }
    Ok(())
}
