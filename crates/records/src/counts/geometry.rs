//! Where the parts of a counts file lie.

/// A multiple of every page size.
const LANE_ALIGN: u64 = 0x1_0000;
/// The hot counters come in rows of this size. A row of each shard follows the same row of the shard before.
pub const ROW_SIZE: u64 = 4096;
pub const COUNTER_SIZE: u64 = 8;
/// A slot holds a call site and a target, as 32-bit offsets from the description's base, and then a count.
pub const SLOT_SIZE: u64 = 16;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Geometry {
    pub version: u32,
    pub description_size: u64,
    pub counters: u64,
    pub slots: u64,
    /// How many of the counters have further words among the hot ones, and how many each.
    pub hot: u64,
    pub shards: u64,
}

impl Geometry {
    /// Two files with equal headers have equal descriptions: the header ends with a hash of it.
    pub fn header_size(&self) -> u64 {
        if self.version == 1 { 56 } else { 72 }
    }

    fn description_end(&self) -> u64 {
        (self.header_size() + self.description_size).next_multiple_of(LANE_ALIGN)
    }

    /// The offset of the words that cancel counts, one for each counter. Version 1 has none, and uses a free lane.
    pub fn baseline(&self) -> Option<u64> {
        (self.version > 1).then(|| self.description_end())
    }

    pub fn first_lane(&self) -> u64 {
        let past = |baseline: u64| (baseline + self.counters * COUNTER_SIZE).next_multiple_of(LANE_ALIGN);
        self.baseline().map_or(self.description_end(), past)
    }

    /// The offset of the table of indirect calls in a lane.
    pub fn slots_offset(&self) -> u64 {
        (self.counters * COUNTER_SIZE).next_multiple_of(SLOT_SIZE)
    }

    /// The offset in a lane of a shard of the hot counter at this position.
    pub fn hot_offset(&self, position: u64, shard: u64) -> u64 {
        let (row, column) = (position * COUNTER_SIZE / ROW_SIZE, position * COUNTER_SIZE % ROW_SIZE);
        let first = (self.slots_offset() + self.slots * SLOT_SIZE).next_multiple_of(ROW_SIZE);
        first + (row * self.shards + shard) * ROW_SIZE + column
    }

    pub fn lane_size(&self) -> u64 {
        self.hot_offset(self.hot.next_multiple_of(ROW_SIZE / COUNTER_SIZE), 0).max(1).next_multiple_of(LANE_ALIGN)
    }
}
