//! `perf_event_attr`: what an event counts, and which fields its records have.

use hotfold_base::{Malformed, Reader, Writer};
use rustc_hash::FxHashMap;

use super::abi::{branch, event, flag, sample};
use crate::fitness::Fitness;

/// The fields of `perf_event_attr` that hotfold reads or sets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Attr {
    pub kind: u32,
    pub config: u64,
    /// Events per sample, or samples per second if the flags say so.
    pub period: u64,
    pub sample_type: u64,
    pub read_format: u64,
    pub flags: u64,
    pub branch_sample_type: u64,
}

/// What the samples of an event mean. Events that differ only in their rate, privilege level or core are of one class.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Class {
    pub fitness: Fitness,
    /// The type and configuration, which give a period its unit.
    pub counter: (u32, u32),
    pub stack: Stack,
    /// Whether the sampled address is where the code stood when the branch stack was frozen.
    pub ip_ends_stack: bool,
}

/// What a sample's branch stack lists.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stack {
    Absent,
    /// Every taken branch, so that straight-line code ran from each to the next.
    AllBranches,
    /// The calls that have not returned.
    Callers,
    /// Some kinds of branches, which says too little about the code between them.
    Filtered,
}

impl Attr {
    /// The size that Linux 4.1 gave it, which every later kernel accepts.
    pub const SIZE: usize = 112;

    /// Returns the attribute, and what follows it in `bytes`.
    pub(super) fn parse(bytes: &[u8]) -> Result<(Self, &[u8]), Malformed> {
        let mut reader = Reader::new(bytes);
        let (kind, size) = (reader.u32()?, reader.u32()?.max(64));
        let mut fields = Reader::new(reader.take(u64::from(size) - 8)?);
        // Fields that an old kernel did not have read as zero.
        let [config, period, sample_type, read_format, flags, _, _, _, branch_sample_type] =
            std::array::from_fn(|_| fields.u64().unwrap_or(0));
        Ok((Self { kind, config, period, sample_type, read_format, flags, branch_sample_type }, reader.rest()))
    }

    /// As the kernel and perf.data lay it out on a little-endian machine.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        bytes.u32(self.kind);
        bytes.u32(Self::SIZE as u32);
        let Self { config, period, sample_type, read_format, flags, branch_sample_type, .. } = *self;
        for field in [config, period, sample_type, read_format, flags, 0, 0, 0, branch_sample_type] {
            bytes.u64(field);
        }
        bytes.resize(Self::SIZE, 0);
        bytes
    }

    /// How many of the given sample fields its records have.
    pub(super) fn fields(&self, mask: u64) -> u64 {
        (self.sample_type & mask).count_ones().into()
    }

    pub(super) fn class(&self) -> Class {
        // A precise event reports an earlier instruction. BRS, which needs a raw event, stops well before the interrupt.
        let ip_ends_stack = self.flags & flag::PRECISE == 0 && self.kind != event::RAW;
        let stack = self.stack();
        let ip_ends_stack = ip_ends_stack && stack == Stack::AllBranches;
        Class { fitness: self.fitness(), counter: (self.kind, self.config as u32), stack, ip_ends_stack }
    }

    /// The period of a sample that does not state its own.
    pub(super) fn fixed_period(&self) -> u64 {
        if self.flags & flag::FREQUENCY == 0 { self.period } else { 1 }
    }

    fn fitness(&self) -> Fitness {
        // On a processor with two kinds of cores, the high half of the configuration names the kind.
        match (self.kind, self.config & 0xffff_ffff) {
            (event::HARDWARE, event::CYCLES | event::REFERENCE_CYCLES) => Fitness::Good,
            (event::SOFTWARE, event::CPU_CLOCK | event::TASK_CLOCK) => Fitness::Good,
            (event::HARDWARE, event::INSTRUCTIONS | event::BRANCHES) => Fitness::Fair,
            (event::HARDWARE | event::SOFTWARE | event::TRACEPOINT | event::CACHE | event::BREAKPOINT, _) => {
                Fitness::Poor
            }
            _ => Fitness::Unknown,
        }
    }

    fn stack(&self) -> Stack {
        match self.branch_sample_type {
            _ if self.fields(sample::BRANCH_STACK) == 0 => Stack::Absent,
            filter if filter & branch::CALL_STACK != 0 => Stack::Callers,
            filter if filter & branch::ONE_KIND != 0 && filter & branch::ANY == 0 => Stack::Filtered,
            _ => Stack::AllBranches,
        }
    }
}

/// The events of a recording. perf sees to it that a record's id can be found without knowing its event.
#[derive(Clone, Default)]
pub(super) struct Attrs {
    list: Vec<Attr>,
    /// The union of all events' flags.
    flags: u64,
    by_id: FxHashMap<u64, usize>,
}

impl Attrs {
    pub fn add(&mut self, attr: Attr, ids: &[u8]) {
        self.by_id.extend(ids.as_chunks().0.iter().map(|&id| (u64::from_le_bytes(id), self.list.len())));
        self.flags |= attr.flags;
        self.list.push(attr);
    }

    pub fn any_writes_backward(&self) -> bool {
        self.flags & flag::WRITE_BACKWARD != 0
    }

    pub fn of_sample(&self, body: &[u8]) -> Result<&Attr, Malformed> {
        let first = self.list.first().ok_or(Malformed("a sample comes before any event is described"))?;
        let position = match first.fields(sample::IDENTIFIER) {
            0 => first.fields(sample::IP | sample::TID | sample::TIME | sample::ADDR),
            _ => 0,
        };
        Ok(self.with_id(first, body.as_chunks().0.get(position as usize)))
    }

    /// The time of a record other than a sample, from the fields at its end. Zero if it has none.
    pub fn time_of(&self, body: &[u8]) -> u64 {
        let Some(first) = self.list.first() else { return 0 };
        let from_end = |position: u64| body.as_rchunks().1.iter().nth_back(position as usize);
        let position = match first.fields(sample::IDENTIFIER) {
            0 => first.fields(sample::STREAM_ID | sample::CPU),
            _ => 0,
        };
        let attr = self.with_id(first, from_end(position));
        let time = from_end(attr.fields(sample::ID | sample::STREAM_ID | sample::CPU | sample::IDENTIFIER));
        let is_timed = attr.flags & flag::SAMPLE_ID_ALL != 0 && attr.fields(sample::TIME) > 0;
        time.filter(|_| is_timed).map_or(0, |&time| u64::from_le_bytes(time))
    }

    fn with_id<'a>(&'a self, first: &'a Attr, id: Option<&[u8; 8]>) -> &'a Attr {
        let id = id.filter(|_| self.list.len() > 1 && first.fields(sample::ID | sample::IDENTIFIER) > 0);
        id.and_then(|&id| self.by_id.get(&u64::from_le_bytes(id))).map_or(first, |&index| &self.list[index])
    }
}
