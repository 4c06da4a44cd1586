//! A function's flow graph as a profile remembers it, so that the profile means something without the binary.

use std::collections::BTreeMap;

use hotfold_base::{Addr, Malformed, Reader, Writer};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Shape {
    pub addr: Addr,
    /// Mangled. Empty where the file has no symbol for it.
    pub name: String,
    pub size: u32,
    /// Of its instructions, without the addresses in them.
    pub hash: u64,
    /// In address order, without padding. The first is the entry.
    pub blocks: Vec<BlockShape>,
    /// Sorted by source.
    pub edges: Vec<Edge>,
    /// Sorted by offset.
    pub calls: Vec<CallSite>,
    /// Sorted by block.
    pub anchors: Vec<Anchor>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BlockShape {
    pub offset: u32,
    pub size: u32,
    /// The length of its last instruction.
    pub last_size: u8,
    pub instructions: u32,
    /// Of its instructions, without the addresses in them.
    pub strict_hash: u16,
    /// A bit for each of its operations, by a hash that ignores registers. Like blocks share most of their bits.
    pub features: u32,
    /// Of the branch that ends it; zero if there is none. Opposite conditions differ in the lowest bit alone.
    pub condition: u8,
    /// A hash of the operation before that branch.
    pub test: u8,
    /// Whether control can come here other than along an edge: by a call, an exception or a computed jump.
    pub is_entry: bool,
}

/// A string, an imported symbol or a large constant that a block uses. These outlast names, addresses and compilers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Anchor {
    pub block: u32,
    pub hash: u32,
}

/// An edge between two blocks of one function, by their indices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Edge {
    pub from: u32,
    pub to: u32,
    pub kind: EdgeKind,
}

/// The order of the variants is part of the format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EdgeKind {
    FallThrough,
    Taken,
    Table,
}

/// A way out of the function, other than a return.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CallSite {
    pub block: u32,
    /// From the start of the function.
    pub offset: u32,
    pub kind: CallKind,
    /// `None` if it is indirect. A jump may lead into the middle of another function.
    pub callee: Option<Addr>,
}

/// The order of the variants is part of the format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallKind {
    Call,
    Jump,
    /// A conditional jump: it is taken whenever its block's edge is not.
    Branch,
}

/// How often each part of a [`Shape`] ran.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub blocks: Vec<u64>,
    pub edges: Vec<u64>,
    /// By the offset of the call site and the address that it reached. Calls that leave the file are not listed.
    pub calls: BTreeMap<(u32, Addr), u64>,
}

/// A function with its counts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tallied {
    pub shape: Shape,
    pub tally: Tally,
}

impl Tally {
    pub fn zero(shape: &Shape) -> Self {
        Self { blocks: vec![0; shape.blocks.len()], edges: vec![0; shape.edges.len()], calls: BTreeMap::new() }
    }

    /// Adds a tally of the same shape.
    pub fn add(&mut self, other: &Self) {
        let pairs = self.blocks.iter_mut().zip(&other.blocks).chain(self.edges.iter_mut().zip(&other.edges));
        pairs.for_each(|(sum, &count)| *sum = sum.saturating_add(count));
        other.calls.iter().for_each(|(&(offset, callee), &count)| self.add_call(offset, callee, count));
    }

    /// Makes each count at least that of a tally of the same shape.
    pub fn raise_to(&mut self, other: &Self) {
        let pairs = self.blocks.iter_mut().zip(&other.blocks).chain(self.edges.iter_mut().zip(&other.edges));
        pairs.for_each(|(own, &count)| *own = count.max(*own));
        for (&call, &count) in &other.calls {
            self.calls.entry(call).and_modify(|own| *own = count.max(*own)).or_insert(count);
        }
    }

    pub fn add_call(&mut self, offset: u32, callee: Addr, count: u64) {
        if count > 0 {
            let sum = self.calls.entry((offset, callee)).or_default();
            *sum = sum.saturating_add(count);
        }
    }

    /// Adds the direct calls and jumps that the counts of blocks and edges imply.
    pub fn derive_direct_calls(&mut self, shape: &Shape) {
        for (site, callee) in shape.calls.iter().filter_map(|site| Some((site, site.callee?))) {
            let not_taken = shape.edges_from(site.block).next().filter(|_| site.kind == CallKind::Branch);
            let count = self.blocks[site.block as usize].saturating_sub(not_taken.map_or(0, |edge| self.edges[edge]));
            self.add_call(site.offset, callee, count);
        }
    }

    /// The targets of the call site at `offset`, with their counts.
    pub fn callees(&self, offset: u32) -> impl Iterator<Item = (Addr, u64)> {
        self.calls.range((offset, Addr(0))..=(offset, Addr(u64::MAX))).map(|(&(_, callee), &count)| (callee, count))
    }

    /// The number of instructions executed.
    pub fn weight(&self, shape: &Shape) -> u128 {
        shape
            .blocks
            .iter()
            .zip(&self.blocks)
            .map(|(block, &count)| u128::from(count) * u128::from(block.instructions))
            .sum()
    }
}

impl Shape {
    /// The indices of the edges that leave `block`.
    pub fn edges_from(&self, block: u32) -> std::ops::Range<usize> {
        let start = self.edges.partition_point(|edge| edge.from < block);
        // Only a switch has more than two.
        let is_a_switch = self.edges.get(start + 2).is_some_and(|edge| edge.from == block);
        let end = if is_a_switch { self.edges.len() } else { self.edges.len().min(start + 2) };
        start..start + self.edges[start..end].partition_point(|edge| edge.from == block)
    }

    /// The index of the block that holds the byte at `offset`.
    pub fn block_at(&self, offset: u32) -> Option<usize> {
        let index = self.blocks.partition_point(|block| block.offset <= offset).checked_sub(1)?;
        (offset - self.blocks[index].offset < self.blocks[index].size).then_some(index)
    }

    pub fn encode(&self, out: &mut Vec<u8>) {
        out.uleb(self.addr.0);
        out.blob(self.name.as_bytes());
        out.uleb(self.size.into());
        out.u64(self.hash);
        let mut end = 0;
        out.list(&self.blocks, |out, block| {
            out.uleb((block.offset - std::mem::replace(&mut end, block.offset + block.size)).into());
            out.uleb(block.size.into());
            out.push(block.last_size << 1 | u8::from(block.is_entry));
            out.uleb(block.instructions.into());
            out.u16(block.strict_hash);
            out.u32(block.features);
            out.push(block.condition);
            out.extend((block.condition != 0).then_some(block.test));
        });
        let mut from = 0;
        out.list(&self.edges, |out, edge| {
            out.uleb(u64::from(edge.from - std::mem::replace(&mut from, edge.from)) << 2 | edge.kind as u64);
            out.sleb(i64::from(edge.to) - i64::from(edge.from));
        });
        let mut offset = 0;
        out.list(&self.calls, |out, site| {
            let step = u64::from(site.offset - std::mem::replace(&mut offset, site.offset));
            out.uleb(step << 3 | (site.kind as u64) << 1 | u64::from(site.callee.is_some()));
            site.callee.into_iter().for_each(|callee| out.sleb(callee.relative_to(self.addr)));
        });
        let mut block = 0;
        out.list(&self.anchors, |out, anchor| {
            out.uleb((anchor.block - std::mem::replace(&mut block, anchor.block)).into());
            out.u32(anchor.hash);
        });
    }

    /// Reads only as far as the name.
    pub fn decode_name<'a>(reader: &mut Reader<'a>) -> Result<(Addr, &'a str), Malformed> {
        Ok((Addr(reader.uleb()?), reader.text()?))
    }

    /// Every index in the result is in range.
    pub fn decode(reader: &mut Reader) -> Result<Self, Malformed> {
        const BROKEN: Malformed = Malformed("a function's flow graph is inconsistent");
        let step = |from: u32, by: u64| u32::try_from(u64::from(from).saturating_add(by)).map_err(|_| BROKEN);
        let (addr, name) = Self::decode_name(reader)?;
        let mut shape =
            Self { addr, name: name.into(), size: reader.uleb32()?, hash: reader.u64()?, ..Self::default() };
        let mut end = 0;
        shape.blocks = reader.list(|reader| {
            let (offset, size, packed) = (step(end, reader.uleb()?)?, reader.uleb32()?, reader.u8()?);
            let (last_size, is_entry) = (packed >> 1, packed & 1 == 1);
            end = step(offset, size.into())?;
            let (instructions, strict_hash, features) = (reader.uleb32()?, reader.u16()?, reader.u32()?);
            let condition = reader.u8()?;
            let test = if condition == 0 { 0 } else { reader.u8()? };
            let block =
                BlockShape { offset, size, last_size, instructions, strict_hash, features, condition, test, is_entry };
            if u32::from(last_size) <= size && end <= shape.size { Ok(block) } else { Err(BROKEN) }
        })?;
        let mut from = 0;
        shape.edges = reader.list(|reader| {
            let packed = reader.uleb()?;
            from = step(from, packed >> 2)?;
            let to = from.checked_add_signed(reader.sleb()?.try_into().map_err(|_| BROKEN)?).ok_or(BROKEN)?;
            let kind =
                *[EdgeKind::FallThrough, EdgeKind::Taken, EdgeKind::Table].get(packed as usize & 3).ok_or(BROKEN)?;
            if (from.max(to) as usize) < shape.blocks.len() { Ok(Edge { from, to, kind }) } else { Err(BROKEN) }
        })?;
        let mut offset = 0;
        shape.calls = reader.list(|reader| {
            let packed = reader.uleb()?;
            offset = step(offset, packed >> 3)?;
            let kind =
                *[CallKind::Call, CallKind::Jump, CallKind::Branch].get(packed as usize >> 1 & 3).ok_or(BROKEN)?;
            let callee = if packed & 1 == 1 { Some(addr.offset(reader.sleb()?)) } else { None };
            Ok(CallSite { block: shape.block_at(offset).ok_or(BROKEN)? as u32, offset, kind, callee })
        })?;
        let mut block = 0;
        shape.anchors = reader.list(|reader| {
            block = step(block, reader.uleb()?)?;
            if (block as usize) < shape.blocks.len() { Ok(Anchor { block, hash: reader.u32()? }) } else { Err(BROKEN) }
        })?;
        if shape.blocks.is_empty() { Err(BROKEN) } else { Ok(shape) }
    }
}
