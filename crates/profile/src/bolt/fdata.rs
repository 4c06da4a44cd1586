//! .fdata, to and from addresses.

use hotfold_base::Addr;
use hotfold_formats::OUTSIDE;
use hotfold_formats::fdata::{Fdata, Site};
use hotfold_records::{EdgeKind, Tallied};
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::blocks::block_starts;
use super::{Names, Resolved};
use crate::Kind;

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
        let mut fdata = Fdata::default();
        let mut indices = FxHashMap::default();
        let mut site = |addr| {
            let start = self.start_of(addr)?;
            let index = *indices.entry(start).or_insert_with(|| {
                fdata.names.push(self.name(start));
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
            let branches: Vec<_> =
                functions.par_iter().flat_map_iter(|function| self.branches(function, &called)).collect();
            for (from, to, count) in branches.into_iter().filter(|branch| branch.2 > 0) {
                fdata.branches.add((site(from), site(to)), count);
            }
        }
        fdata
    }

    /// Each edge, call and entry from elsewhere, from the instruction that BOLT expects it to leave.
    fn branches(&self, Tallied { shape, tally }: &Tallied, called: &FxHashMap<Addr, u64>) -> Vec<(Addr, Addr, u64)> {
        let Some(body) = self.program.function_starting_at(shape.addr).map(|id| self.program.body(id)) else {
            return Vec::new();
        };
        let starts = block_starts(&body, shape);
        let mut arrivals = tally.blocks.clone();
        let mut branches = Vec::new();
        for (edge, &count) in shape.edges.iter().zip(&tally.edges) {
            let (from, to) =
                (body.last_insn(hotfold_program::BlockId(edge.from)).addr, body.blocks[edge.to as usize].span.start);
            arrivals[edge.to as usize] = arrivals[edge.to as usize].saturating_sub(count);
            if edge.kind != EdgeKind::FallThrough || starts.binary_search(&to).is_ok() {
                branches.push((from, to, count));
            }
        }
        for (block, count) in shape.blocks.iter().zip(arrivals).filter(|(block, _)| block.is_entry) {
            let entry = shape.addr + block.offset.into();
            branches.push((OUTSIDE, entry, count.saturating_sub(called.get(&entry).copied().unwrap_or(0))));
        }
        branches
            .extend(tally.calls.iter().map(|(&(offset, callee), &count)| (shape.addr + offset.into(), callee, count)));
        branches
    }
}

fn calls_received(functions: &[Tallied]) -> FxHashMap<Addr, u64> {
    let mut received = FxHashMap::<Addr, u64>::default();
    for (&(_, callee), &count) in functions.iter().flat_map(|function| &function.tally.calls) {
        let sum = received.entry(callee).or_default();
        *sum = sum.saturating_add(count);
    }
    received
}
