//! .fdata, to and from addresses.

use std::collections::BTreeMap;

use hotfold_base::Addr;
use hotfold_formats::OUTSIDE;
use hotfold_formats::fdata::{Fdata, Site};
use hotfold_records::counts::CountsFile;
use hotfold_records::{Edge, EdgeKind, Shape, Tallied};
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::names::spell;
use super::{Names, Resolved};
use crate::{Kind, Profile};

impl Names<'_> {
    pub fn resolve_fdata(&self, fdata: &Fdata) -> Resolved {
        let starts: Vec<_> = fdata.names.iter().map(|name| self.address(name)).collect();
        let addr = |site: Site| site.and_then(|(name, offset)| self.within(starts[name as usize]?, offset));
        let mut resolved = Resolved::default();
        let mut located = |site: Site, count| {
            let found = addr(site);
            resolved.lost = resolved.lost.saturating_add(if site.is_some() && found.is_none() { count } else { 0 });
            found.unwrap_or(OUTSIDE)
        };
        fdata.branches.iter().for_each(|((from, to), count)| {
            resolved.tally.branches.add((located(from, count), addr(to).unwrap_or(OUTSIDE)), count)
        });
        fdata.samples.iter().for_each(|(site, count)| match located(site, count) {
            OUTSIDE => {}
            at => resolved.tally.samples.add(at, count),
        });
        resolved
    }

    /// The functions must have the shapes that the program gives.
    pub fn to_fdata(&self, functions: &[Tallied], kind: Kind) -> Fdata {
        to_fdata(functions, kind, |addr| self.start_of(addr), |start| self.name(start))
    }
}

/// Needs no binary: a counts file names every function itself.
pub fn counts_to_fdata(bytes: &[u8]) -> Result<Fdata, hotfold_records::Error> {
    let description = CountsFile::parse(bytes)?.description;
    let described = description.functions.iter().filter_map(|function| function.name().ok());
    let symbols: BTreeMap<_, _> = described.chain(description.other_names).collect();
    let suffixes: FxHashMap<_, _> = description.name_suffixes.into_iter().collect();
    let ran = Profile::from_counts(bytes)?.builds.into_values().flat_map(|build| build.functions.into_values());
    let tallied = ran.filter_map(|ran| Some(Tallied { tally: ran.tallies.into_values().next()?, shape: ran.shape }));
    let start_of = |addr| symbols.range(..=addr).next_back().filter(|_| addr != OUTSIDE).map(|(&start, _)| start);
    let name = |start| spell(start, symbols[&start], suffixes.get(&start).copied().unwrap_or_default());
    Ok(to_fdata(&tallied.collect::<Vec<_>>(), Kind::Counts, start_of, name))
}

fn to_fdata(
    functions: &[Tallied],
    kind: Kind,
    start_of: impl Fn(Addr) -> Option<Addr>,
    name: impl Fn(Addr) -> String,
) -> Fdata {
    let mut fdata = Fdata::default();
    let mut indices = FxHashMap::default();
    let mut site = |addr| {
        let start = start_of(addr)?;
        let index = *indices.entry(start).or_insert_with(|| {
            fdata.names.push(name(start));
            fdata.names.len() as u32 - 1
        });
        Some((index, addr - start))
    };
    if kind == Kind::Samples {
        for Tallied { shape, tally } in functions {
            for (block, &count) in shape.blocks.iter().zip(&tally.blocks) {
                fdata.samples.add(site(shape.addr + block.offset.into()), count);
            }
        }
    } else {
        let called = calls_received(functions);
        let branches: Vec<_> = functions.par_iter().flat_map_iter(|function| branches(function, &called)).collect();
        for (from, to, count) in branches.into_iter().filter(|branch| branch.2 > 0) {
            fdata.branches.add((site(from), site(to)), count);
        }
    }
    fdata
}

/// Each edge, call and entry from elsewhere, from the instruction that BOLT expects it to leave.
fn branches(Tallied { shape, tally }: &Tallied, called: &FxHashMap<Addr, u64>) -> Vec<(Addr, Addr, u64)> {
    let mut is_target: Vec<_> = shape.blocks.iter().map(|block| block.is_entry).collect();
    shape.edges.iter().for_each(|edge| is_target[edge.to as usize] |= edge.kind != EdgeKind::FallThrough);
    let mut arrivals = tally.blocks.clone();
    let mut branches = Vec::new();
    for (edge, &count) in shape.edges.iter().zip(&tally.edges) {
        let (source, target) = (&shape.blocks[edge.from as usize], &shape.blocks[edge.to as usize]);
        let last_offset = source.offset + source.size - u32::from(source.last_size);
        let (from, to) = (shape.addr + last_offset.into(), shape.addr + target.offset.into());
        arrivals[edge.to as usize] = arrivals[edge.to as usize].saturating_sub(count);
        if is_target[edge.to as usize] || follows_a_branch(shape, edge) {
            branches.push((from, to, count));
        }
    }
    for (block, count) in shape.blocks.iter().zip(arrivals).filter(|(block, _)| block.is_entry) {
        let entry = shape.addr + block.offset.into();
        branches.push((OUTSIDE, entry, count.saturating_sub(called.get(&entry).copied().unwrap_or(0))));
    }
    branches.extend(tally.calls.iter().map(|(&(offset, callee), &count)| (shape.addr + offset.into(), callee, count)));
    branches
}

/// BOLT starts a block after a branch, unless the branch and a jump after it end one together.
fn follows_a_branch(shape: &Shape, &Edge { from, to, .. }: &Edge) -> bool {
    let jumps_within = |block| shape.edges_from(block).any(|edge| shape.edges[edge].kind == EdgeKind::Taken);
    let next = &shape.blocks[to as usize];
    let is_pair = jumps_within(from) && next.instructions == 1 && next.condition == 0 && jumps_within(to);
    shape.blocks[from as usize].condition != 0 && !is_pair
}

fn calls_received(functions: &[Tallied]) -> FxHashMap<Addr, u64> {
    let mut received = FxHashMap::<Addr, u64>::default();
    for (&(_, callee), &count) in functions.iter().flat_map(|function| &function.tally.calls) {
        let sum = received.entry(callee).or_default();
        *sum = sum.saturating_add(count);
    }
    received
}
