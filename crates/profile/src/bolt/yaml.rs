//! BOLT's YAML, to and from addresses.
//!
//! Its hashes are made from LLVM's internal tables, so hotfold neither checks nor writes them. But the low bits of a
//! block's hash are its offset, and that is all it takes to find the block in the same binary.

use std::collections::BTreeMap;

use hotfold_base::{Addr, Span, hex};
use hotfold_formats::yaml::{Block, Call, Document, Function, Successor};
use hotfold_formats::{OUTSIDE, Tally as AddressTally};
use hotfold_program::{BlockId, Body};
use hotfold_records::{EdgeKind, Tallied};
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::blocks::block_starts;
use super::{Names, Resolved};
use crate::Kind;

/// The bits of a block's hash that hold its offset.
const OFFSET_MASK: u64 = 0xffff;

impl Names<'_> {
    pub fn resolve_yaml(&self, document: &Document) -> Resolved {
        let addresses = document.functions.iter().filter_map(|f| Some((f.id, self.address(&f.name)?))).collect();
        let tallies: Vec<_> =
            document.functions.par_iter().map(|f| self.resolve_function(document, f, &addresses)).collect();
        let mut resolved = Resolved::default();
        let mut called = FxHashMap::<u64, u64>::default();
        for (function, tally) in document.functions.iter().zip(&tallies) {
            let Some(tally) = tally else {
                resolved.lost = resolved.lost.saturating_add(weight(function));
                continue;
            };
            resolved.tally.add_mapped(tally, Some);
            for call in function.blocks.iter().flat_map(|block| &block.calls) {
                let sum = called.entry(call.callee).or_default();
                *sum = sum.saturating_add(call.count);
            }
        }
        for function in document.functions.iter().filter(|_| !document.has_samples) {
            let from_elsewhere = function.executions.saturating_sub(called.get(&function.id).copied().unwrap_or(0));
            addresses
                .get(&function.id)
                .into_iter()
                .for_each(|&entry| resolved.tally.branches.add((OUTSIDE, entry), from_elsewhere));
        }
        resolved
    }

    /// `None` if the binary has no such function, or has it with other blocks.
    fn resolve_function(
        &self,
        document: &Document,
        function: &Function,
        addresses: &FxHashMap<u64, Addr>,
    ) -> Option<AddressTally> {
        let start = *addresses.get(&function.id)?;
        let mut tally = AddressTally::default();
        if self.program.import_at(start).is_some() {
            return Some(tally);
        }
        let body = self.program.body(self.program.function_starting_at(start)?);
        let starts = self.locate_blocks(&body, function, document.dfs_order)?;
        for block in &function.blocks {
            let start = *starts.get(&block.id)?;
            tally.samples.add(start, block.events);
            if start != body.span.start && !document.has_samples {
                tally.branches.add((OUTSIDE, start), block.executions);
            }
            for call in &block.calls {
                tally
                    .branches
                    .add((start + call.offset, addresses.get(&call.callee).copied().unwrap_or(OUTSIDE)), call.count);
            }
            let own = body.block_at(start);
            for (index, edge) in block.successors.iter().enumerate().filter(|(_, edge)| edge.count > 0) {
                let to =
                    starts.get(&edge.block).copied().or_else(|| successor(&body, own?, index, block.successors.len()));
                own.zip(to)
                    .into_iter()
                    .for_each(|(own, to)| tally.branches.add((body.last_insn(own).addr, to), edge.count));
            }
        }
        Some(tally)
    }

    /// Where the blocks with each id start: by their hashes, and else by counting, if hotfold counts as BOLT did.
    fn locate_blocks(&self, body: &Body, function: &Function, dfs_order: bool) -> Option<BTreeMap<u64, Addr>> {
        let counted = block_starts(body, &self.program.shape(body));
        let counts_alike = !dfs_order && counted.len() as u64 == function.block_count;
        let mut starts: BTreeMap<_, _> = (0..).zip(counted.iter().copied()).filter(|_| counts_alike).collect();
        for block in function.blocks.iter().filter(|block| block.hash != 0 || block.id == 0) {
            // In a function beyond 64 KiB, several offsets end in the same bits.
            let expected = counted.get(block.id as usize).or(counted.last()).copied().filter(|_| !dfs_order);
            let offsets = (block.hash & OFFSET_MASK..body.span.len()).step_by(OFFSET_MASK as usize + 1);
            let is_instruction = |&addr: &Addr| !Span::sized(addr, 1).select(&body.insns, |insn| insn.addr).is_empty();
            let candidates = offsets.map(|offset| body.span.start + offset).filter(is_instruction);
            let distance =
                |addr: &Addr| (counted.binary_search(addr).is_err(), expected.map(|near| addr.0.abs_diff(near.0)));
            starts.insert(block.id, candidates.min_by_key(distance)?);
        }
        Some(starts)
    }

    /// The functions must have the shapes that the program gives.
    pub fn to_yaml(&self, binary_name: &str, functions: &[Tallied], kind: Kind) -> Document {
        Document {
            binary_name: binary_name.into(),
            build_id: self.program.image.build_id().map(hex).unwrap_or_default(),
            has_samples: kind == Kind::Samples,
            dfs_order: false,
            functions: functions.par_iter().filter_map(|function| self.yaml_function(function, kind)).collect(),
        }
    }

    fn yaml_function(&self, Tallied { shape, tally }: &Tallied, kind: Kind) -> Option<Function> {
        let id_of = |addr| self.program.function_starting_at(addr).map_or(0, |id| u64::from(id.0) + 1);
        let body = self.program.body(self.program.function_starting_at(shape.addr)?);
        let starts = block_starts(&body, shape);
        let holder = |addr| starts.partition_point(|&start| start <= addr).saturating_sub(1);
        let ends = starts.iter().skip(1).chain([&body.span.end]);
        let new_block = |(id, (&start, &end))| {
            let instructions = Span::new(start, end).select(&body.insns, |insn| insn.addr).len() as u64;
            Block { id, instructions, hash: (start - shape.addr) & OFFSET_MASK, ..Block::default() }
        };
        let mut blocks: Vec<_> = (0..).zip(starts.iter().zip(ends)).map(new_block).collect();

        let mut arrivals = tally.blocks.clone();
        // BOLT lists a branch's target before its fall-through.
        let (falls, jumps): (Vec<_>, Vec<_>) =
            shape.edges.iter().zip(&tally.edges).partition(|(edge, _)| edge.kind == EdgeKind::FallThrough);
        for (edge, &count) in jumps.into_iter().chain(falls).filter(|_| kind != Kind::Samples) {
            arrivals[edge.to as usize] = arrivals[edge.to as usize].saturating_sub(count);
            if let Ok(to) = starts.binary_search(&body.blocks[edge.to as usize].span.start) {
                blocks[holder(body.last_insn(BlockId(edge.from)).addr)]
                    .successors
                    .push(Successor { block: to as u64, count });
            }
        }
        for (own, &count) in body.blocks.iter().zip(&arrivals) {
            let block = &mut blocks[holder(own.span.start)];
            let sum = if kind == Kind::Samples { &mut block.events } else { &mut block.executions };
            *sum = sum.saturating_add(count);
        }
        for (&(offset, callee), &count) in tally.calls.iter().filter(|_| kind != Kind::Samples) {
            let (site, block) = (shape.addr + offset.into(), holder(shape.addr + offset.into()));
            blocks[block].calls.push(Call { offset: site - starts[block], callee: id_of(callee), count });
        }
        let executions = if kind == Kind::Samples { blocks.first()?.events } else { arrivals[0] };
        blocks.retain(|block| block_weight(block) > 0 || block.executions > 0);
        let (name, id, block_count) = (self.name(shape.addr), id_of(shape.addr), starts.len() as u64);
        Some(Function { name, id, hash: 0, executions, block_count, blocks })
    }
}

/// Where the `index`th of a block's successors starts, for one that the profile does not list itself.
fn successor(body: &Body, block: BlockId, index: usize, successors: usize) -> Option<Addr> {
    let (jump, fall) = (body.taken(block), body.next(block));
    let to = match (index, successors) {
        (0, 1 | 2) => jump.or(fall),
        (1, 2) => fall,
        _ => None,
    };
    to.map(|to| body.blocks[to].span.start)
}

fn block_weight(block: &Block) -> u64 {
    let counts = block.successors.iter().map(|edge| edge.count).chain(block.calls.iter().map(|call| call.count));
    counts.fold(block.events, u64::saturating_add)
}

fn weight(function: &Function) -> u64 {
    function.blocks.iter().map(block_weight).fold(0, u64::saturating_add)
}
