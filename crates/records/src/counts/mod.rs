//! The counts file, which an instrumented program creates from a template inside itself and then maps.
//!
//! ```text
//! header | description | baseline | lane 0 | lane 1 | ...      a lane: counters | indirect calls | hot counters
//! ```
//!
//! Each program that is started counts in a lane of its own. The counters that a profile shows to be hot lie together
//! there, and have a word in each of many *shards* if threads or forked processes would fight over them. A reader adds
//! up all the words of a counter, and derives the other counts by each function's [`Scheme`].
//!
//! Counts are zeroed by adding their negatives to the baseline, so the words add up modulo 2^56. The top byte is left out
//! since start-up may write a zero there, to allocate a disk block.

mod first_version;
mod geometry;
mod scheme;

use hotfold_base::{Addr, Malformed, Reader, Writer};

pub use self::geometry::{COUNTER_SIZE, Geometry, ROW_SIZE, SLOT_SIZE};
pub use self::scheme::{Counter, Scheme, Step};
use crate::{Error, Shape, Tally, read_preamble};

pub const MAGIC: &[u8; 8] = b"HFCOUNTS";
const VERSION: u32 = 2;
/// The section that holds the template.
pub const SECTION: &str = ".hotfold.template";
/// In a slot, this stands for every target in another file.
pub const ELSEWHERE: u32 = u32::MAX;

const COUNT_MASK: u64 = u64::MAX >> 8;
/// A sum from here on is negative: after zeroing, a race has lost increments that were subtracted already.
const BELOW_ZERO: u64 = COUNT_MASK - (1 << 40);
const MOST_SHARDS: u64 = 1 << 16;

/// One function's part of the description, left encoded until it is known to have run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Described<'a> {
    /// How many counters it has. They follow those of the function before it.
    pub counters: u32,
    pub encoded: &'a [u8],
}

impl<'a> Described<'a> {
    pub fn encode(shape: &Shape, scheme: &Scheme) -> Vec<u8> {
        let mut out = Vec::new();
        shape.encode(&mut out);
        scheme.encode(&mut out);
        out
    }

    pub fn name(&self) -> Result<(Addr, &'a str), Malformed> {
        Shape::decode_name(&mut Reader::new(self.encoded))
    }

    /// The function, and the tally that these values of its counters stand for in a file of this version.
    pub fn decode(&self, version: u32, values: &[u64]) -> Result<(Shape, Tally), Malformed> {
        let mut reader = Reader::new(self.encoded);
        let shape = Shape::decode(&mut reader)?;
        let tally = match version {
            1 => first_version::decode(&shape, &mut reader, values)?,
            _ => Scheme::decode(&shape, &mut reader, values.len())?.derive(&shape, values),
        };
        Ok((shape, tally))
    }
}

/// What the counters of one build stand for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Description<'a> {
    pub build_id: &'a [u8],
    pub base: Addr,
    /// The names of what calls can reach besides `functions`: import stubs, and code that is not counted.
    pub other_names: Vec<(Addr, &'a str)>,
    pub functions: Vec<Described<'a>>,
    /// What BOLT's profiles add to the names at these addresses, such as `/1` for a local function.
    pub name_suffixes: Vec<(Addr, &'a str)>,
    /// The index of the counter at each position among the hot ones.
    pub hot: Vec<u32>,
}

impl Description<'_> {
    /// The start of a counts file: its header and this description.
    pub fn template(&self, slots: u64, shards: u64) -> (Geometry, Vec<u8>) {
        let (counters, hot) = (self.counters(), self.hot.len() as u64);
        let mut geometry = Geometry { version: VERSION, description_size: 0, counters, slots, hot, shards };
        let mut out = vec![0; geometry.header_size() as usize];
        out.blob(self.build_id);
        out.uleb(self.base.0);
        let named = |out: &mut Vec<u8>, (addr, name): &(Addr, &str)| {
            out.uleb(addr.0);
            out.blob(name.as_bytes());
        };
        out.list(&self.other_names, named);
        out.list(&self.functions, |out, function| {
            out.uleb(function.counters.into());
            out.blob(function.encoded);
        });
        out.list(&self.name_suffixes, named);
        out.list(&self.hot, |out, &index| out.uleb(index.into()));
        let (header_space, description) = out.split_at_mut(geometry.header_size() as usize);
        geometry.description_size = description.len() as u64;

        let mut header = MAGIC.to_vec();
        header.u32(VERSION);
        header.pad_to(8);
        [geometry.description_size, counters, slots, hot, shards].into_iter().for_each(|field| header.u64(field));
        header.extend(xxhash_rust::xxh3::xxh3_128(description).to_le_bytes());
        header_space.copy_from_slice(&header);
        (geometry, out)
    }

    fn counters(&self) -> u64 {
        self.functions.iter().map(|function| u64::from(function.counters)).sum()
    }
}

/// An indirect call that was recorded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IndirectCall {
    pub site: Addr,
    /// None if it lies in another file.
    pub target: Option<Addr>,
    /// From version 2 on, only a sample of the calls at a busy site is recorded.
    pub count: u64,
    /// Where the file has that count.
    pub offset: u64,
}

/// The contents of a counts file. Each word is read once, since programs may go on counting.
#[derive(Clone, Debug)]
pub struct CountsFile<'a> {
    pub geometry: Geometry,
    pub description: Description<'a>,
    /// Of each counter.
    pub totals: Vec<u64>,
    /// Those of every lane, so a pair of site and target may come more than once.
    pub indirect_calls: Vec<IndirectCall>,
}

impl<'a> CountsFile<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Error> {
        let (geometry, description) = read_template(bytes)?;
        let mut file =
            Self { geometry, description, totals: vec![0; geometry.counters as usize], indirect_calls: Vec::new() };
        let from = |offset: u64| bytes.get(offset as usize..).unwrap_or_default();
        geometry.baseline().into_iter().for_each(|baseline| add(&mut file.totals, from(baseline)));
        let mut hot = vec![0; geometry.hot as usize];
        // The last lane is incomplete if the disk was full, or if a copy was cut short.
        for (lane, index) in from(geometry.first_lane()).chunks_exact(geometry.lane_size() as usize).zip(0..) {
            add(&mut file.totals, lane);
            for (sums, row) in hot.chunks_mut((ROW_SIZE / COUNTER_SIZE) as usize).zip(0..) {
                let offset = |shard| geometry.hot_offset(row * ROW_SIZE / COUNTER_SIZE, shard) as usize;
                (0..geometry.shards).for_each(|shard| add(sums, &lane[offset(shard)..]));
            }
            file.add_calls(lane, geometry.first_lane() + index * geometry.lane_size());
        }
        for (&index, sum) in file.description.hot.iter().zip(hot) {
            file.totals[index as usize] = file.totals[index as usize].wrapping_add(sum) & COUNT_MASK;
        }
        file.totals.iter_mut().filter(|total| **total >= BELOW_ZERO).for_each(|total| *total = 0);
        Ok(file)
    }

    fn add_calls(&mut self, lane: &[u8], lane_offset: u64) {
        let (base, first) = (self.description.base, self.geometry.slots_offset());
        for (&slot, index) in lane[first as usize..].as_chunks().0.iter().zip(0..self.geometry.slots) {
            let slot = u128::from_le_bytes(slot);
            let (site, target, count) = (slot as u32, (slot >> 32) as u32, (slot >> 64) as u64);
            self.indirect_calls.extend((count > 0).then(|| IndirectCall {
                site: base + site.into(),
                target: (target != ELSEWHERE).then(|| base + target.into()),
                count,
                offset: lane_offset + first + (index + 1) * SLOT_SIZE - COUNTER_SIZE,
            }));
        }
    }
}

fn read_template(bytes: &[u8]) -> Result<(Geometry, Description<'_>), Error> {
    let mut reader = Reader::new(bytes);
    let (version, _padding) = (read_preamble(&mut reader, MAGIC, VERSION)?.max(1), reader.u32()?);
    let (description_size, counters, slots) = (reader.u64()?, reader.u64()?, reader.u64()?);
    let (hot, shards) = if version == 1 { (0, 1) } else { (reader.u64()?, reader.u64()?) };
    let (hash, encoded) = (u128::from_le_bytes(reader.array()?), reader.take(description_size)?);
    if xxhash_rust::xxh3::xxh3_128(encoded) != hash {
        return Err(Malformed("its description does not match its checksum").into());
    }
    let mut reader = Reader::new(encoded);
    let description = Description {
        build_id: reader.blob()?,
        base: Addr(reader.uleb()?),
        other_names: reader.list(named)?,
        functions: reader.list(|reader| Ok(Described { counters: reader.uleb32()?, encoded: reader.blob()? }))?,
        name_suffixes: if reader.is_empty() { Vec::new() } else { reader.list(named)? },
        hot: if version == 1 { Vec::new() } else { reader.list(Reader::uleb32)? },
    };
    let is_consistent = (description.counters(), description.hot.len() as u64) == (counters, hot)
        && description.hot.iter().all(|&index| u64::from(index) < counters)
        && counters <= description_size
        && slots <= u32::MAX.into()
        && (1..=MOST_SHARDS).contains(&shards);
    if !is_consistent {
        return Err(Malformed("its header does not match its description").into());
    }
    Ok((Geometry { version, description_size, counters, slots, hot, shards }, description))
}

fn named<'a>(reader: &mut Reader<'a>) -> Result<(Addr, &'a str), Malformed> {
    Ok((Addr(reader.uleb()?), reader.text()?))
}

fn add(sums: &mut [u64], words: &[u8]) {
    for (sum, &word) in sums.iter_mut().zip(words.as_chunks().0) {
        *sum = sum.wrapping_add(u64::from_le_bytes(word)) & COUNT_MASK;
    }
}

/// Takes `totals` off the `words` of a baseline or a lane, which then cancel those counts.
pub fn subtract(totals: &[u64], words: &mut [u8]) {
    for (word, &total) in words.as_chunks_mut().0.iter_mut().zip(totals) {
        *word = (u64::from_le_bytes(*word).wrapping_sub(total) & COUNT_MASK).to_le_bytes();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{BlockShape, CallKind, CallSite, Edge, EdgeKind};

    /// A loop over blocks 1 and 2, where block 2 may leave for another function.
    fn shape() -> Shape {
        let block = |index: u32| BlockShape {
            offset: index * 8,
            size: 8,
            last_size: 2,
            instructions: 3,
            strict_hash: 5,
            features: 6,
            condition: 7,
            test: 8,
            is_entry: index == 0,
        };
        let edges = [(0, 1), (1, 2), (2, 1)].map(|(from, to)| Edge { from, to, kind: EdgeKind::Taken }).to_vec();
        let calls = vec![CallSite { block: 2, offset: 22, kind: CallKind::Branch, callee: Some(Addr(0x40)) }];
        Shape {
            anchors: vec![crate::Anchor { block: 1, hash: 9 }],
            addr: Addr(0x100),
            name: "f".into(),
            size: 24,
            hash: 9,
            blocks: (0..3).map(block).collect(),
            edges,
            calls,
        }
    }

    fn tally() -> Tally {
        Tally { blocks: vec![3, 33, 33], edges: vec![3, 33, 30], calls: [((22, Addr(0x40)), 3)].into() }
    }

    #[test]
    fn lanes_shards_and_the_baseline_add_up_and_the_rest_is_derived() {
        let scheme =
            Scheme { counters: vec![Counter::Exit(2), Counter::Edge(2)], steps: [1, 0].map(Step::Rest).into() };
        let functions = Described::encode(&shape(), &scheme);
        let functions = vec![Described { counters: 2, encoded: &functions }];
        let description = Description { functions, hot: vec![1], ..Description::default() };
        let (geometry, mut bytes) = description.template(4, 3);
        let lanes = [0, 1].map(|lane| geometry.first_lane() + lane * geometry.lane_size());
        bytes.resize((lanes[1] + geometry.lane_size()) as usize, 0);
        let shards = [(lanes[0] + geometry.hot_offset(0, 0), 10), (lanes[1] + geometry.hot_offset(0, 2), 27)];
        for (offset, value) in [(lanes[0], 1), (lanes[1], 2)].into_iter().chain(shards) {
            bytes[offset as usize] = value;
        }
        subtract(&[0, 7], &mut bytes[geometry.baseline().unwrap() as usize..]);

        let file = CountsFile::parse(&bytes).unwrap();
        assert_eq!((file.geometry, &file.description), (geometry, &description));
        assert_eq!(description.functions[0].decode(VERSION, &file.totals), Ok((shape(), tally())));
    }

    #[test]
    fn version_1_is_read() {
        // An arrival at block 0, and edge 2.
        let (mut function, mut description) = (Vec::new(), vec![0, 0, 0, 1, 2]);
        shape().encode(&mut function);
        function.extend([0, 5]);
        description.blob(&function);
        let mut bytes = b"HFCOUNTS\x01\0\0\0\0\0\0\0".to_vec();
        [description.len() as u64, 2, 4].into_iter().for_each(|field| bytes.u64(field));
        bytes.extend(xxhash_rust::xxh3::xxh3_128(&description).to_le_bytes().into_iter().chain(description));
        for lane in [[1, 10], [2, 20]] {
            bytes.pad_to(0x1_0000);
            lane.into_iter().for_each(|value| bytes.u64(value));
        }
        bytes.pad_to(0x1_0000);

        let file = CountsFile::parse(&bytes).unwrap();
        assert_eq!(file.description.functions[0].decode(1, &file.totals), Ok((shape(), tally())));
    }
}
