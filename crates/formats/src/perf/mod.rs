//! perf.data, in file and in pipe mode.
//!
//! ```text
//! bytes -> records (`container`, `zstd`, `parts`) -> events (`event`) -> in time order (`order`)
//!       -> located in files (`replay`) -> tallies of the events that measure time (`weighing`)
//! ```
//!
//! The file is read once, from front to back, so it may be compressed or arrive through a pipe. Memory grows with
//! the amount of code that was sampled, and not with the length of the recording.

pub mod abi;
mod attr;
mod container;
mod event;
mod header;
mod order;
mod parts;
mod processes;
mod replay;
mod weighing;
mod write;
mod zstd;

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;

use hotfold_base::{Malformed, Reader};

pub use crate::fitness::Fitness;
pub use attr::{Attr, Class, Stack};
pub use event::{Branch, Event, Mapping, Sample};
pub use parts::is_recording_directory;
pub use write::Writer;

use crate::{DropReason, ReadError, Recording};
use container::{Item, Records, Summary};
use order::TimeOrder;
use replay::Replay;

/// Lost samples are worth a warning from this share on.
const NOTABLE_LOSS: f64 = 0.05;

pub fn read(source: impl BufRead) -> Result<Recording, ReadError> {
    let (mut records, mut reading) = (Records::open(source)?, Reading::default());
    if records.has_parts() {
        let advice = "it is only the header of a recording by `perf record --threads`; give the directory";
        return Err(ReadError::Unusable(advice.into()));
    }
    while let Some(item) = records.next_item()? {
        reading.take(item, records.is_written_backward());
    }
    reading.finish(records.finish()?)
}

/// Reads a directory of which [`is_recording_directory`] holds.
pub fn read_directory(directory: &Path) -> Result<Recording, ReadError> {
    let open = |path: &Path| File::open(path).map(BufReader::new);
    let source = || open(&directory.join(parts::HEADER_FILE));
    let header = Records::open(source()?)?;
    if !header.has_parts() {
        return read(source()?);
    }
    let (mut files, mut reading) = (vec![header], Reading::default());
    for path in parts::list(directory)? {
        files.push(files[0].part(open(&path)?));
    }
    let is_backward = files[0].is_written_backward();
    parts::merge(&mut files, |item| reading.take(item, is_backward))?;
    let mut whole = Summary::default();
    for file in files {
        let Summary { build_ids, cut_short, has_trace } = file.finish()?;
        whole.build_ids.extend(build_ids);
        whole.cut_short |= cut_short;
        whole.has_trace |= has_trace;
    }
    reading.finish(whole)
}

#[derive(Default)]
struct Reading {
    order: TimeOrder,
    replay: Replay,
    samples: u64,
    lost: u64,
}

impl Reading {
    /// A recording that is written backward has no order to rely on, and is held whole. It is as large as perf's buffers.
    fn take(&mut self, item: Item, is_backward: bool) {
        let ends_round = matches!(item, Item::EndOfRound);
        match item {
            Item::Event { event: Event::Lost(count), .. } => self.lost = self.lost.saturating_add(count),
            Item::Event { event, time, size } => {
                self.samples += u64::from(matches!(event, Event::Sample(_)));
                self.order.push(time, size, event);
            }
            Item::EndOfRound => {}
        }
        if !is_backward && (ends_round || self.order.is_round_overdue()) {
            self.order.end_round(|time, event| self.replay.apply(time, event));
        }
    }

    fn finish(self, summary: Summary) -> Result<Recording, ReadError> {
        let Self { order, mut replay, samples, lost } = self;
        order.finish(|time, event| replay.apply(time, event));
        if samples == 0 && summary.has_trace {
            let advice = "it holds a hardware trace; turn that into branch stacks with `perf inject --itrace=i1000il`";
            return Err(ReadError::Unusable(advice.into()));
        }
        let mut warnings = Vec::new();
        if summary.cut_short {
            warnings.push(format!("the recording was cut short; using the {samples} whole samples in it"));
        }
        if lost as f64 > NOTABLE_LOSS * samples as f64 {
            warnings
                .push(format!("the recorder kept {samples} samples and lost {lost}; a lower rate would lose fewer"));
        }
        let mut recording = replay.finish(&summary.build_ids, warnings);
        recording.dropped.add(DropReason::Lost, lost);
        Ok(recording)
    }
}

/// Calls `visit` on each event, in the order of the file.
pub fn for_each_event(source: impl BufRead, mut visit: impl FnMut(Event)) -> Result<(), ReadError> {
    let mut records = Records::open(source)?;
    while let Some(item) = records.next_item()? {
        if let Item::Event { event, .. } = item {
            visit(event);
        }
    }
    Ok(())
}

/// Calls `visit` on each event in whole records that the kernel made for one attribute.
pub fn for_each_kernel_event(records: &[u8], attr: Attr, mut visit: impl FnMut(Event)) -> Result<(), Malformed> {
    let mut attrs = attr::Attrs::default();
    attrs.add(attr, &[]);
    let mut reader = Reader::new(records);
    while !reader.is_empty() {
        let header = header::Header::parse(reader.array()?)?;
        if let Some((_, event)) = event::decode(header, reader.take(header.body_size as u64)?, &attrs)? {
            visit(event);
        }
    }
    Ok(())
}
