//! How the executed instructions spread over memory.

use hotfold_base::{Addr, Span};
use rayon::prelude::*;
use serde_json::{Value, json};

use crate::layout::{Placed, PlacedCode, old_span};

/// The shares of the executed instructions at which a working set is measured.
pub(crate) const SHARES: [f64; 14] = [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.95, 0.99, 0.999, 1.0];

/// The code that ran, in address order.
pub(crate) struct Footprint(Vec<Patch>);

#[derive(Clone, Copy)]
struct Patch {
    span: Span,
    weight_per_byte: f64,
    rank: usize,
}

/// A cache line, a page or a cell of the map.
struct Unit {
    index: u64,
    weight: f64,
    /// The hottest function with code in it.
    rank: usize,
}

impl Footprint {
    pub fn before(layout: &PlacedCode) -> Self {
        Self::new(layout, |placed| {
            let shape = &placed.counts.shape;
            (0..shape.blocks.len() as u32).map(|block| vec![old_span(shape, block)]).collect()
        })
    }

    pub fn after(layout: &PlacedCode) -> Self {
        Self::new(layout, |placed| layout.spans_after(placed))
    }

    fn new(layout: &PlacedCode, spans_by_block: impl Fn(&Placed) -> Vec<Vec<Span>> + Sync) -> Self {
        let patches = layout.functions.par_iter().enumerate().flat_map_iter(|(rank, placed)| {
            let blocks = placed.counts.shape.blocks.iter().zip(&placed.counts.tally.blocks).zip(spans_by_block(placed));
            blocks.filter(|((_, count), _)| **count > 0).flat_map(move |((block, &count), spans)| {
                let bytes: u64 = spans.iter().map(|span| span.len()).sum();
                let weight_per_byte = count as f64 * f64::from(block.instructions) / bytes as f64;
                spans.into_iter().map(move |span| Patch { span, weight_per_byte, rank })
            })
        });
        let mut patches: Vec<_> = patches.collect();
        patches.par_sort_by_key(|patch| patch.span.start);
        // Identical functions share their code.
        patches.dedup_by(|other, sum| {
            (other.span == sum.span).then(|| sum.weight_per_byte += other.weight_per_byte).is_some()
        });
        Self(patches)
    }

    /// The units of `size` bytes, counted from `origin`, in which any of `patches` lie.
    fn units(patches: &[Patch], origin: Addr, size: u64) -> Vec<Unit> {
        let mut units = Vec::<Unit>::new();
        for &Patch { span, weight_per_byte, rank } in patches {
            let (start, end) = (span.start - origin, span.end - origin);
            for index in start / size..end.div_ceil(size) {
                let weight = weight_per_byte * (end.min((index + 1) * size) - start.max(index * size)) as f64;
                match units.last_mut().filter(|last| last.index == index) {
                    Some(last) => (last.weight, last.rank) = (last.weight + weight, last.rank.min(rank)),
                    None => units.push(Unit { index, weight, rank }),
                }
            }
        }
        units
    }

    /// For each of the [`SHARES`], the fewest units of `size` bytes that hold it.
    pub fn working_set(&self, size: u64) -> Vec<usize> {
        let mut sums: Vec<_> = Self::units(&self.0, Addr(0), size).iter().map(|unit| unit.weight).collect();
        sums.sort_by(|one, other| other.total_cmp(one));
        (1..sums.len()).for_each(|index| sums[index] += sums[index - 1]);
        let (all, total) = (sums.len(), sums.last().copied().unwrap_or_default());
        let needed =
            |share| if share < 1.0 { all.min(sums.partition_point(|&sum| sum < share * total) + 1) } else { all };
        SHARES.map(needed).into()
    }

    /// The cells of `region` in which code ran: each one's index, weight and hottest function.
    pub fn map(&self, region: Span, cell_size: u64) -> Value {
        let units = Self::units(region.select(&self.0, |patch| patch.span.start), region.start, cell_size);
        let cells: Vec<_> = units.iter().map(|unit| (unit.index, unit.weight as f32, unit.rank)).collect();
        json!({ "start": region.start.to_string(), "size": region.len(), "cells": cells })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_counts_in_every_line_that_it_touches() {
        let patch =
            |start, size, weight_per_byte| Patch { span: Span::sized(Addr(start), size), weight_per_byte, rank: 0 };
        // The three lines weigh 40, 128 and 32.
        let footprint = Footprint(vec![patch(0, 32, 1.0), patch(60, 68, 2.0), patch(640, 1, 32.0)]);
        assert_eq!(footprint.working_set(64), [1, 1, 1, 1, 1, 1, 2, 2, 3, 3, 3, 3, 3, 3]);
        assert_eq!(footprint.working_set(4096), [1; 14]);
    }
}
