//! A static stand-in for timing a layout: how much memory the code that ran is spread over, and how far it jumps.

use hotfold_base::{Addr, OutputAddr, Span};
use hotfold_layout::{Edge, edge_score};
use hotfold_program::Program;
use hotfold_records::{BlockCounts, EdgeKind, Fragment, Stats, Tallied};
use rayon::prelude::*;
use rustc_hash::FxHashMap;

/// What the code that ran is measured in, with the size of each.
const UNITS: [(&str, u64); 3] = [("hot_bytes", 1), ("cache_lines", 64), ("pages", 4096)];

/// What the fragments hold.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Copied {
    BlocksThatRan,
    /// With blocks that never ran too, which do not count.
    WholeFunctions,
}

/// Adds the figures of the old layout and of the new one to `stats`, and returns the encoded counts that they are for.
/// `redirects` are those that the profile passes through.
pub(crate) fn measure(
    program: &Program,
    profile: &[Tallied],
    planned: &[crate::fragment::Fragment],
    copied: Copied,
    redirects: Vec<Span>,
    stats: &mut Stats,
) -> Vec<u8> {
    let counts = BlockCounts::of(profile);
    let mut end = program.image.span().end.align_up(UNITS[2].1);
    let fragments = planned.iter().map(|fragment| {
        let span = Span::sized(OutputAddr(end.align_up(fragment.align.into())), fragment.code.bytes.len() as u64);
        end = span.end.0;
        fragment.mapped(span)
    });
    let mut fragments: Vec<_> = fragments.collect();
    let by_block = copied == Copied::WholeFunctions;
    let mut after: Vec<_> =
        fragments.iter().filter(|_| !by_block).map(|fragment| fragment.span).chain(redirects).collect();

    fragments.sort_by_key(|fragment| fragment.function);
    let leaders = planned.iter().flat_map(|fragment| fragment.folded.iter().map(|&folded| (folded, fragment.function)));
    let leaders = FxHashMap::from_iter(leaders);
    let leader_of = |function: &Tallied| *leaders.get(&function.shape.addr).unwrap_or(&function.shape.addr);
    let (functions, inlined): (Vec<_>, Vec<_>) =
        profile.par_iter().map(|function| Places::new(function, leader_of(function), &fragments, &counts)).unzip();
    let mut inlined = inlined.concat();
    inlined.par_sort_unstable();
    let spans = || {
        let ran = || functions.iter().flat_map(Places::ran);
        after.extend(ran().filter(|[old, new]| by_block || old == new).map(|[_, new]| new));
        after.sort_unstable();
        (Vec::from_iter(ran().map(|[old, _]| old)), counts.encode())
    };
    let ((before, encoded), scores): (_, Vec<_>) =
        rayon::join(spans, || functions.par_iter().map(|function| function.scores(&inlined)).collect());
    let [old_score, new_score, best] = std::array::from_fn(|at| scores.iter().map(|score| score[at]).sum::<f64>());

    for (side, spans, score) in [("before", before, old_score), ("after", after, new_score)] {
        UNITS.into_iter().for_each(|(key, size)| stats.add(format!("{key}.{side}"), touched(&spans, size)));
        stats.add(format!("layout_score.{side}"), format!("{:.6}", score / best.max(1.0)));
    }
    encoded
}

/// The start of an old block, and a copy of it.
type Copy = (Addr, Span);

/// Where each block of a function is, in the old layout and in the new.
struct Places<'a> {
    function: &'a Tallied,
    spans: Vec<[Span; 2]>,
    /// By the start of the old block, which may have several. `spans` has the first.
    copies: Vec<Copy>,
}

impl<'a> Places<'a> {
    /// Also gives what is inlined in the copy, which is that of `leader`. `fragments` are sorted by their function.
    fn new(function: &'a Tallied, leader: Addr, fragments: &[Fragment], counts: &BlockCounts) -> (Self, Vec<Copy>) {
        let shape = &function.shape;
        let own = Span::sized(leader, 1).select(fragments, |fragment| fragment.function);
        let (mut copies, mut inlined) = (Vec::new(), Vec::new());
        for copy in own.iter().flat_map(|fragment| counts.copies(fragment).unwrap_or_default()) {
            match copy.inlined_at {
                None => copies.push((shape.addr + (copy.of - leader), copy.span)),
                Some(_) => inlined.push((copy.of, copy.span)),
            }
        }
        copies.sort_unstable();
        let first_copy =
            |old: Span| Span::sized(old.start, 1).select(&copies, |copy| copy.0).first().map(|copy| copy.1);
        let olds = shape.blocks.iter().map(|block| Span::sized(shape.addr + block.offset.into(), block.size.into()));
        let mut spans: Vec<_> = olds.map(|old| [old, first_copy(old).unwrap_or(old)]).collect();
        // A block that was only a jump or no-ops has no copy, and takes no room before the one that it leads to.
        for edges in shape.edges.chunk_by(|one, other| one.from == other.from).rev() {
            let [edge] = edges else { continue };
            let ([old, new], next) = (spans[edge.from as usize], spans[edge.to as usize]);
            if old == new && next[0] != next[1] {
                spans[edge.from as usize][1] = Span::sized(next[1].start, 0);
            }
        }
        (Self { function, spans, copies }, inlined)
    }

    fn ran(&self) -> impl Iterator<Item = [Span; 2]> {
        self.spans.iter().zip(&self.function.tally.blocks).filter(|(_, count)| **count > 0).map(|(spans, _)| *spans)
    }

    /// From the end of one block to the start of another, between those of their copies that lie closest.
    fn new_distance(&self, from: [Span; 2], to: [Span; 2], inlined: &[Copy]) -> i64 {
        const MOST_COPIES: usize = 8;
        if from[1].end == to[1].start {
            return 0;
        }
        let places = |[old, new]: [Span; 2]| {
            let lists = [&self.copies, inlined].map(|all| Span::sized(old.start, 1).select(all, |copy| copy.0));
            lists.into_iter().flat_map(|copies| copies.iter().take(MOST_COPIES)).map(|copy| copy.1).chain([new])
        };
        let distances = places(from).flat_map(|from| places(to).map(move |to| to.start.relative_to(from.end)));
        distances.min_by_key(|distance| distance.abs()).unwrap_or(0)
    }

    /// The Ext-TSP score in the old layout, in the new, and if every edge could fall through.
    fn scores(&self, inlined: &[Copy]) -> [f64; 3] {
        let (Tallied { shape, tally }, mut scores) = (self.function, [0.0; 3]);
        let inlined = Span::sized(shape.addr, shape.size.into()).select(inlined, |copy| copy.0);
        for (edge, &count) in shape.edges.iter().zip(&tally.edges).filter(|(_, count)| **count > 0) {
            let (from, to) = (self.spans[edge.from as usize], self.spans[edge.to as usize]);
            let edge = Edge { from: edge.from, to: edge.to, count, can_fall_through: edge.kind != EdgeKind::Table };
            let distances = [to[0].start.relative_to(from[0].end), self.new_distance(from, to, inlined), 0];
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
