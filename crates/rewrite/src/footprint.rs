//! A static stand-in for timing a layout: how much memory the code that ran is spread over, and how far it jumps.

use hotfold_base::{Addr, Span};
use hotfold_layout::{Edge, edge_score};
use hotfold_program::Program;
use hotfold_records::{BlockCounts, EdgeKind, Fragment, Tallied};
use rayon::prelude::*;

use crate::Plan;

/// What the code that ran is measured in, with the size of each.
const UNITS: [(&str, u64); 3] = [("hot_bytes", 1), ("cache_lines", 64), ("pages", 4096)];

impl Plan {
    /// Stores the counts that it was made for, and the figures of the old layout and the new one under them.
    pub fn record_counts(&mut self, program: &Program, profile: &[Tallied]) {
        let counts = BlockCounts::of(profile);
        let mut end = program.image.span().end.align_up(UNITS[2].1);
        let fragments = self.pieces.iter().map(|piece| {
            let span = Span::sized(end.align_up(piece.align.into()), piece.code.bytes.len() as u64);
            end = span.end;
            Fragment { span, function: piece.function, encoded_claims: &piece.claims }
        });
        let mut fragments: Vec<_> = fragments.collect();
        let ramps = self.hot_ramps.iter().copied();
        // A kernel's copies hold blocks that never ran too, so they count block by block.
        let by_block = program.image.is_kernel();
        let mut after: Vec<_> =
            fragments.iter().filter(|_| !by_block).map(|fragment| fragment.span).chain(ramps).collect();

        fragments.sort_by_key(|fragment| fragment.function);
        let functions: Vec<_> = profile.par_iter().map(|function| Places::new(function, &fragments, &counts)).collect();
        let before: Vec<_> = functions.iter().flat_map(|function| function.ran().map(|[old, _]| old)).collect();
        after.extend(
            functions.iter().flat_map(Places::ran).filter(|[old, new]| by_block || old == new).map(|[_, new]| new),
        );
        after.par_sort_unstable();
        let scores: Vec<_> = functions.par_iter().map(Places::scores).collect();
        let [old_score, new_score, best] = std::array::from_fn(|at| scores.iter().map(|score| score[at]).sum::<f64>());

        for (side, spans, score) in [("before", before, old_score), ("after", after, new_score)] {
            UNITS.into_iter().for_each(|(key, size)| self.stats.add(format!("{key}.{side}"), touched(&spans, size)));
            self.stats.add(format!("layout_score.{side}"), format!("{:.6}", score / best.max(1.0)));
        }
        self.block_counts = counts.encode();
    }
}

/// Where each block of a function is, in the old layout and in the new.
struct Places<'a> {
    function: &'a Tallied,
    spans: Vec<[Span; 2]>,
    /// By the start of the old block, which may have several. `spans` has the first.
    copies: Vec<(Addr, Span)>,
}

impl<'a> Places<'a> {
    /// `fragments` are sorted by their function.
    fn new(function: &'a Tallied, fragments: &[Fragment], counts: &BlockCounts) -> Self {
        let shape = &function.shape;
        let own = Span::sized(shape.addr, 1).select(fragments, |fragment| fragment.function);
        let copies = own.iter().flat_map(|fragment| counts.copies(fragment).unwrap_or_default());
        let mut copies: Vec<_> =
            copies.filter(|copy| copy.inlined_at.is_none()).map(|copy| (copy.of, copy.span)).collect();
        copies.sort_unstable();
        let first_copy =
            |old: Span| Span::sized(old.start, 1).select(&copies, |copy| copy.0).first().map(|copy| copy.1);
        let olds = shape.blocks.iter().map(|block| Span::sized(shape.addr + block.offset.into(), block.size.into()));
        let mut spans: Vec<_> = olds.map(|old| [old, first_copy(old).unwrap_or(old)]).collect();
        // A block that was only a jump or no-ops has no copy, and takes no room before the one that it leads to.
        for edge in shape.edges.iter().rev().filter(|edge| shape.edges_from(edge.from).len() == 1) {
            let ([old, new], next) = (spans[edge.from as usize], spans[edge.to as usize]);
            if old == new && next[0] != next[1] {
                spans[edge.from as usize][1] = Span::sized(next[1].start, 0);
            }
        }
        Self { function, spans, copies }
    }

    fn ran(&self) -> impl Iterator<Item = [Span; 2]> {
        self.spans.iter().zip(&self.function.tally.blocks).filter(|(_, count)| **count > 0).map(|(spans, _)| *spans)
    }

    /// From the end of one block to the start of another, between those of their copies that lie closest.
    fn new_distance(&self, from: [Span; 2], to: [Span; 2]) -> i64 {
        const MOST_COPIES: usize = 8;
        let places = |[old, new]: [Span; 2]| {
            let copies = Span::sized(old.start, 1).select(&self.copies, |copy| copy.0);
            copies.iter().take(MOST_COPIES).skip(1).map(|copy| copy.1).chain([new])
        };
        let distances = places(from).flat_map(|from| places(to).map(move |to| to.start.relative_to(from.end)));
        distances.min_by_key(|distance| distance.abs()).unwrap_or(0)
    }

    /// The Ext-TSP score in the old layout, in the new, and if every edge could fall through.
    fn scores(&self) -> [f64; 3] {
        let (Tallied { shape, tally }, mut scores) = (self.function, [0.0; 3]);
        for (edge, &count) in shape.edges.iter().zip(&tally.edges).filter(|(_, count)| **count > 0) {
            let (from, to) = (self.spans[edge.from as usize], self.spans[edge.to as usize]);
            let edge = Edge { from: edge.from, to: edge.to, count, can_fall_through: edge.kind != EdgeKind::Table };
            let distances = [to[0].start.relative_to(from[0].end), self.new_distance(from, to), 0];
            scores.iter_mut().zip(distances).for_each(|(score, distance)| *score += edge_score(&edge, distance));
        }
        scores
    }
}

/// How many aligned units of this size hold any part of the sorted `spans`.
fn touched(spans: &[Span], size: u64) -> u64 {
    let (mut count, mut next) = (0, 0);
    for span in spans {
        let end = span.end.0.div_ceil(size);
        count += end.saturating_sub((span.start.0 / size).max(next));
        next = next.max(end);
    }
    count
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shared_line_counts_once() {
        let spans = [(0, 10), (60, 70), (64, 66), (256, 257)].map(|(start, end)| Span::new(Addr(start), Addr(end)));
        assert_eq!([1, 64, 4096].map(|size| touched(&spans, size)), [21, 3, 1]);
    }
}
