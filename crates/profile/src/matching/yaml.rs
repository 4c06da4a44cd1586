//! BOLT's YAML profile of another build, as a profile of that build.
//!
//! It lists only the blocks that ran, and its hashes come from LLVM's internal tables. So its shapes have no hashes,
//! and are matched by their graphs, their callees and the lengths of their blocks.

use std::collections::BTreeMap;

use hotfold_base::Addr;
use hotfold_formats::yaml::{Block, Document, Function};
use hotfold_records::{BlockShape, CallKind, CallSite, Edge, EdgeKind, Shape, Tally};
use rayon::prelude::*;

use crate::{Build, FunctionProfile, Kind};

/// Reads `b017` in hexadecimal.
const ID_SUFFIX: [u8; 2] = [0xb0, 0x17];
/// Stands in for what the profile does not tell.
const USUAL_INSTRUCTION_SIZE: u32 = 4;
/// No block is believed to be longer.
const MAX_BLOCK_SIZE: u64 = 1 << 16;

impl Build {
    /// Returns an id for it too. That is not the `build_id` itself, whose profiles have other addresses and shapes.
    pub fn from_yaml(document: &Document, build_id: Option<Vec<u8>>) -> (Vec<u8>, Self) {
        let hashes = || {
            document
                .functions
                .iter()
                .fold(0, |sum: u64, function| sum.wrapping_add(function.hash ^ function.block_count))
        };
        let id = [build_id.unwrap_or_else(|| hashes().to_be_bytes().into()), ID_SUFFIX.into()].concat();
        let kind = if document.has_samples { Kind::Samples } else { Kind::Branches };
        let functions = document.functions.par_iter().filter_map(|function| {
            let (shape, tally) = convert(function, document.dfs_order)?;
            Some((shape.addr, FunctionProfile::new(shape, kind, tally)))
        });
        let names = document.functions.iter().map(|function| (address(function.id), symbol(&function.name).to_owned()));
        (id, Self { functions: functions.collect(), names: names.filter(|(_, name)| !name.is_empty()).collect() })
    }
}

/// BOLT numbers functions in address order, so these keep neighbours together.
fn address(id: u64) -> Addr {
    Addr(id << 8)
}

fn symbol(name: &str) -> &str {
    let name = name.split(['/', '(']).next().unwrap_or_default();
    if name.starts_with("__BOLT_FDE_FUNC") { "" } else { name.trim_end_matches("@PLT") }
}

fn convert(function: &Function, dfs_order: bool) -> Option<(Shape, Tally)> {
    let mut blocks: BTreeMap<u64, Option<&Block>> = [(0, None)].into();
    blocks.extend(function.blocks.iter().flat_map(|block| &block.successors).map(|edge| (edge.block, None)));
    blocks.extend(function.blocks.iter().map(|block| (block.id, Some(block))));
    let mut blocks: Vec<_> = blocks.into_iter().collect();
    if dfs_order {
        blocks[1..].sort_by_key(|(_, block)| block.map_or(u16::MAX, |block| block.hash as u16));
    }
    let index_of: BTreeMap<u64, u32> = blocks.iter().map(|&(id, _)| id).zip(0..).collect();

    let mut shape = Shape { addr: address(function.id), name: symbol(&function.name).into(), ..Shape::default() };
    let mut tally = Tally { blocks: vec![0; blocks.len()], ..Tally::default() };
    for (&(id, block), index) in blocks.iter().zip(0..) {
        add_block(&mut shape, block, !dfs_order)?;
        let Some(block) = block else { continue };
        add_calls(&mut shape, &mut tally, block, index);
        let own = if id == 0 { block.executions.max(function.executions) } else { block.executions };
        tally.blocks[index as usize] = tally.blocks[index as usize].saturating_add(own.max(block.events));
        // BOLT lists a branch's target before its fall-through.
        for (position, edge) in block.successors.iter().rev().enumerate() {
            let kind = match (block.successors.len(), position) {
                (2, 0) => EdgeKind::FallThrough,
                (1, _) if edge.block.wrapping_sub(id) == 1 => EdgeKind::FallThrough,
                (1 | 2, _) => EdgeKind::Taken,
                _ => EdgeKind::Table,
            };
            let to = index_of[&edge.block];
            shape.edges.push(Edge { from: index, to, kind });
            tally.edges.push(edge.count);
            tally.blocks[to as usize] = tally.blocks[to as usize].saturating_add(edge.count);
        }
    }
    shape.blocks[0].is_entry = true;
    tally.blocks.iter().any(|&count| count > 0).then_some((shape, tally))
}

/// A block that is not listed gets no size and no instructions. None if the function outgrows any real one.
fn add_block(shape: &mut Shape, block: Option<&Block>, is_ordered: bool) -> Option<()> {
    let Some(block) = block else {
        shape.blocks.push(BlockShape { offset: shape.size, ..BlockShape::default() });
        return Some(());
    };
    // The hash holds the low bits of the offset. So far the shape ends just after the last block's last call.
    let gap = (block.hash as u16).wrapping_sub(shape.size as u16);
    let offset =
        shape.size.checked_add(if is_ordered && block.hash != 0 && gap < u16::MAX / 2 { gap.into() } else { 0 })?;
    let size = block.calls.iter().map(|call| call.offset).max().unwrap_or(0).min(MAX_BLOCK_SIZE) as u32 + 1;
    let instructions = (block.instructions.min(MAX_BLOCK_SIZE) as u32)
        .max(size.div_ceil(USUAL_INSTRUCTION_SIZE) * u32::from(block.instructions == 0));
    shape.size = offset.checked_add(size)?;
    shape.blocks.push(BlockShape {
        offset,
        size,
        instructions,
        is_entry: block.executions > 0,
        ..BlockShape::default()
    });
    Some(())
}

fn add_calls(shape: &mut Shape, tally: &mut Tally, block: &Block, index: u32) {
    let mut calls: Vec<_> = block.calls.iter().filter(|call| call.offset <= MAX_BLOCK_SIZE).collect();
    calls.sort_by_key(|call| call.offset);
    for targets in calls.chunk_by(|a, b| a.offset == b.offset) {
        let offset = shape.blocks[index as usize].offset + targets[0].offset as u32;
        let callee = (targets.len() == 1 && targets[0].callee != 0).then(|| address(targets[0].callee));
        shape.calls.push(CallSite { block: index, offset, kind: CallKind::Call, callee });
        for call in targets.iter().filter(|call| call.callee != 0) {
            tally.add_call(offset, address(call.callee), call.count);
        }
    }
}
