//! The counts file, which an instrumented program creates from a template inside itself and then maps.
//!
//! ```text
//! header | description | lane 0 | lane 1 | ...          a lane: counters | table of indirect calls
//! ```
//!
//! Each process counts in a lane of its own, and a reader adds the lanes up. Every count that is not stored is a
//! *sum* of stored ones, never a difference: an increment lost to a race, or a call that never returns, thus cannot
//! give a count to a block that did not run.
//!
//! Counts are zeroed by adding their negatives to a lane, so lanes add up modulo 2^56. The top byte is left out since
//! start-up may write a zero there, to allocate a disk block.

use hotfold_base::{Addr, Malformed, Reader, Writer};

use crate::{EdgeKind, Error, Shape, Tally, read_preamble};

pub const MAGIC: &[u8; 8] = b"HFCOUNTS";
const VERSION: u32 = 1;
/// The section that holds the template.
pub const SECTION: &str = ".hotfold.template";
/// Two files with equal headers have equal descriptions: the header ends with a hash of it.
pub const HEADER_SIZE: u64 = 56;
/// A multiple of every page size.
const LANE_ALIGN: u64 = 0x1_0000;

pub const COUNTER_SIZE: u64 = 8;
const COUNT_MASK: u64 = u64::MAX >> 8;
/// A sum from here on is negative: after zeroing, a race has lost increments that were subtracted already.
const BELOW_ZERO: u64 = COUNT_MASK - (1 << 40);
/// A slot holds the call site and the target, as 32-bit offsets from [`Description::base`], and then a count.
pub const SLOT_SIZE: u64 = 16;

/// What a counter counts, by index into its function's [`Shape`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Counter {
    /// Control reached this block other than by a direct jump or by falling into it.
    Arrival(u32),
    Edge(u32),
}

/// The sizes of the parts of a counts file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Geometry {
    pub description_size: u64,
    pub counters: u64,
    pub slots: u64,
}

impl Geometry {
    pub fn first_lane(&self) -> u64 {
        (HEADER_SIZE + self.description_size).next_multiple_of(LANE_ALIGN)
    }

    /// The offset of the table of indirect calls in a lane.
    pub fn slots_offset(&self) -> u64 {
        (self.counters * COUNTER_SIZE).next_multiple_of(SLOT_SIZE)
    }

    pub fn lane_size(&self) -> u64 {
        (self.slots_offset() + self.slots * SLOT_SIZE).max(1).next_multiple_of(LANE_ALIGN)
    }
}

/// One function's part of the description, left encoded until it is known to have run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Described<'a> {
    /// How many counters it has. They follow those of the function before it.
    pub counters: u32,
    pub encoded: &'a [u8],
}

impl<'a> Described<'a> {
    pub fn encode(shape: &Shape, counters: &[Counter]) -> Vec<u8> {
        let mut out = Vec::new();
        shape.encode(&mut out);
        for counter in counters {
            out.uleb(match *counter {
                Counter::Arrival(block) => u64::from(block) << 1,
                Counter::Edge(edge) => u64::from(edge) << 1 | 1,
            });
        }
        out
    }

    pub fn name(&self) -> Result<(Addr, &'a str), Malformed> {
        Shape::decode_name(&mut Reader::new(self.encoded))
    }

    /// The function, and the tally that these values of its counters stand for, direct calls included.
    pub fn decode(&self, values: &[u64]) -> Result<(Shape, Tally), Malformed> {
        let mut reader = Reader::new(self.encoded);
        let shape = Shape::decode(&mut reader)?;
        let (mut arrivals, mut edges) = (vec![0; shape.blocks.len()], vec![None; shape.edges.len()]);
        for &value in values {
            let (packed, unknown) = (reader.uleb()? as usize, Malformed("a counter stands for nothing"));
            match packed & 1 {
                0 => *arrivals.get_mut(packed >> 1).ok_or(unknown)? = value,
                _ => *edges.get_mut(packed >> 1).ok_or(unknown)? = Some(value),
            }
        }
        let tally = derive(&shape, &arrivals, &edges);
        Ok((shape, tally))
    }
}

/// A direct edge without a counter is its source's only way on, and carries its whole count. Such edges form no cycle.
///
/// Between an exclusive load and its store there can be no counter, even after a branch. There, the edges without one
/// share evenly what the others leave.
fn derive(shape: &Shape, arrivals: &[u64], counted: &[Option<u64>]) -> Tally {
    let mut tally = Tally { blocks: arrivals.to_vec(), ..Tally::zero(shape) };
    let carry = |tally: &mut Tally, edge: usize, count: u64| {
        let to = shape.edges[edge].to as usize;
        (tally.edges[edge], tally.blocks[to]) = (count, tally.blocks[to].saturating_add(count));
    };
    let mut awaited = vec![0u32; arrivals.len()];
    for (index, edge) in shape.edges.iter().enumerate() {
        match counted[index] {
            Some(count) => carry(&mut tally, index, count),
            None if edge.kind == EdgeKind::Table => {}
            None => awaited[edge.to as usize] += 1,
        }
    }
    let mut complete: Vec<_> = (0..arrivals.len()).filter(|&block| awaited[block] == 0).collect();
    while let Some(block) = complete.pop() {
        let direct = shape.edges_from(block as u32).filter(|&edge| shape.edges[edge].kind != EdgeKind::Table);
        let left = direct.clone().filter_map(|edge| counted[edge]).fold(tally.blocks[block], u64::saturating_sub);
        let onward = direct.filter(|&edge| counted[edge].is_none());
        let ways = onward.clone().count() as u64;
        for (edge, way) in onward.zip(0..) {
            let to = shape.edges[edge].to as usize;
            carry(&mut tally, edge, left / ways + u64::from(way < left % ways));
            awaited[to] -= 1;
            complete.extend((awaited[to] == 0).then_some(to));
        }
    }
    share_arrivals(shape, arrivals, &mut tally);
    tally.derive_direct_calls(shape);
    tally
}

/// Gives the arrivals at each case to the table jumps that lead there, in proportion to how often those ran.
fn share_arrivals(shape: &Shape, arrivals: &[u64], tally: &mut Tally) {
    let table_edges = || shape.edges.iter().enumerate().filter(|(_, edge)| edge.kind == EdgeKind::Table);
    let mut offered = vec![0u128; arrivals.len()];
    table_edges().for_each(|(_, edge)| offered[edge.to as usize] += u128::from(tally.blocks[edge.from as usize]));
    for (index, edge) in table_edges() {
        let (source, to) = (tally.blocks[edge.from as usize], edge.to as usize);
        tally.edges[index] = source.min((u128::from(arrivals[to]) * u128::from(source) / offered[to].max(1)) as u64);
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
}

impl Description<'_> {
    /// The start of a counts file: its header and this description.
    pub fn template(&self, slots: u64) -> (Geometry, Vec<u8>) {
        let mut out = vec![0; HEADER_SIZE as usize];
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
        let (header_space, description) = out.split_at_mut(HEADER_SIZE as usize);
        let counters = self.functions.iter().map(|function| u64::from(function.counters)).sum();
        let geometry = Geometry { description_size: description.len() as u64, counters, slots };

        let mut header = MAGIC.to_vec();
        header.u32(VERSION);
        header.pad_to(8);
        [geometry.description_size, counters, slots].into_iter().for_each(|field| header.u64(field));
        header.extend(xxhash_rust::xxh3::xxh3_128(description).to_le_bytes());
        header_space.copy_from_slice(&header);
        (geometry, out)
    }
}

/// An indirect call that was seen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IndirectCall {
    pub site: Addr,
    pub target: Addr,
    pub count: u64,
}

#[derive(Clone, Debug)]
pub struct CountsFile<'a> {
    pub geometry: Geometry,
    pub description: Description<'a>,
    lanes: &'a [u8],
}

impl<'a> CountsFile<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Error> {
        let mut reader = Reader::new(bytes);
        read_preamble(&mut reader, MAGIC, VERSION)?;
        let _padding = reader.u32()?;
        let geometry = Geometry { description_size: reader.u64()?, counters: reader.u64()?, slots: reader.u64()? };
        let (hash, encoded) = (u128::from_le_bytes(reader.array()?), reader.take(geometry.description_size)?);
        if xxhash_rust::xxh3::xxh3_128(encoded) != hash {
            return Err(Malformed("its description does not match its checksum").into());
        }
        let mut reader = Reader::new(encoded);
        let named = |reader: &mut Reader<'a>| Ok((Addr(reader.uleb()?), reader.text()?));
        let description = Description {
            build_id: reader.blob()?,
            base: Addr(reader.uleb()?),
            other_names: reader.list(named)?,
            functions: reader.list(|reader| Ok(Described { counters: reader.uleb32()?, encoded: reader.blob()? }))?,
            name_suffixes: if reader.is_empty() { Vec::new() } else { reader.list(named)? },
        };
        let counters: u64 = description.functions.iter().map(|function| u64::from(function.counters)).sum();
        if counters != geometry.counters || counters > geometry.description_size || geometry.slots > u32::MAX.into() {
            return Err(Malformed("its header does not match its description").into());
        }
        let lanes = bytes.get(geometry.first_lane() as usize..).unwrap_or_default();
        Ok(Self { geometry, description, lanes })
    }

    /// Whether the last lane is incomplete, as when the disk was full or a copy was cut short.
    pub fn is_cut_short(&self) -> bool {
        !(self.lanes.len() as u64).is_multiple_of(self.geometry.lane_size())
    }

    fn lanes(&self) -> impl Iterator<Item = &'a [u8]> {
        self.lanes.chunks_exact(self.geometry.lane_size() as usize)
    }

    /// Each counter, summed over the lanes.
    pub fn totals(&self) -> Vec<u64> {
        let mut totals = vec![0u64; self.geometry.counters as usize];
        for lane in self.lanes() {
            for (total, &value) in totals.iter_mut().zip(lane.as_chunks().0) {
                *total = total.wrapping_add(u64::from_le_bytes(value)) & COUNT_MASK;
            }
        }
        totals.iter_mut().filter(|total| **total >= BELOW_ZERO).for_each(|total| *total = 0);
        totals
    }

    /// Takes the totals off the counters of `lane`, which then cancels this file's counts.
    pub fn subtract_from(&self, lane: &mut [u8]) {
        for (value, total) in lane.as_chunks_mut().0.iter_mut().zip(self.totals()) {
            *value = (u64::from_le_bytes(*value).wrapping_sub(total) & COUNT_MASK).to_le_bytes();
        }
    }

    /// The file offset and the contents of each slot that has a count.
    fn slots(&self) -> impl Iterator<Item = (u64, u128)> {
        let geometry = self.geometry;
        let in_lane = move |(lane, index): (&'a [u8], u64)| {
            let first = geometry.first_lane() + index * geometry.lane_size() + geometry.slots_offset();
            let slots = lane[geometry.slots_offset() as usize..].as_chunks().0.iter().zip(0..geometry.slots);
            slots.map(move |(&slot, index)| (first + index * SLOT_SIZE, u128::from_le_bytes(slot)))
        };
        self.lanes().zip(0..).flat_map(in_lane).filter(|(_, slot)| slot >> 64 != 0)
    }

    /// The file offset and the value of the count of each indirect call.
    pub fn indirect_counts(&self) -> impl Iterator<Item = (u64, u64)> {
        self.slots().map(|(offset, slot)| (offset + SLOT_SIZE - COUNTER_SIZE, (slot >> 64) as u64))
    }

    /// The indirect calls of every lane. A pair of site and target may come more than once.
    pub fn indirect_calls(&self) -> impl Iterator<Item = IndirectCall> {
        let base = self.description.base;
        self.slots().map(move |(_, slot)| IndirectCall {
            site: base + u64::from(slot as u32),
            target: base + u64::from((slot >> 32) as u32),
            count: (slot >> 64) as u64,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{BlockShape, CallKind, CallSite, Edge};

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

    #[test]
    fn lanes_add_up_and_the_rest_is_derived() {
        let encoded = &Described::encode(&shape(), &[Counter::Arrival(0), Counter::Edge(2)]);
        let description = Description { functions: vec![Described { counters: 2, encoded }], ..Description::default() };
        let (geometry, mut bytes) = description.template(4);
        for lane in [[1, 10], [2, 20]] {
            bytes.pad_to(LANE_ALIGN as usize);
            lane.into_iter().for_each(|value| bytes.u64(value));
        }
        bytes.pad_to(LANE_ALIGN as usize);

        let file = CountsFile::parse(&bytes).unwrap();
        assert_eq!((file.geometry, &file.description), (geometry, &description));
        let tally = Tally { blocks: vec![3, 33, 33], edges: vec![3, 33, 30], calls: [((22, Addr(0x40)), 3)].into() };
        assert_eq!(description.functions[0].decode(&file.totals()), Ok((shape(), tally)));
    }
}
