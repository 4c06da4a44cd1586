//! Where each block that ran lies in the output.

use hotfold_base::{Addr, Malformed, Span};
use hotfold_isa::{Flow, Insn, Role};
use hotfold_program::Program;
use hotfold_records::{AddressMap, EdgeKind, Error, Run, RunKind, Shape, StoredMap, Tallied};
use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::Subject;

pub(crate) struct PlacedCode<'a> {
    /// The functions that ran, hottest first.
    pub functions: Vec<Placed<'a>>,
    /// From a function's address to its index.
    pub ranks: FxHashMap<Addr, usize>,
    pub new_code: Span,
    /// The whole address map, in address order.
    runs: Vec<Run>,
    /// The functions that were inlined somewhere. Blocks that only those calls ran have no other copy.
    inlined: FxHashSet<Addr>,
}

pub(crate) struct Placed<'a> {
    pub counts: &'a Tallied,
    /// Executed instructions.
    pub weight: u128,
    /// In address order. Empty if the function has no copy.
    pub block_spans: Vec<BlockSpan>,
    /// The blocks that the copy does without, each with the block that it leads to.
    bypasses: FxHashMap<u32, u32>,
}

/// New code that stands for one old block, with whatever was inlined into it.
#[derive(Clone, Copy)]
pub(crate) struct BlockSpan {
    pub block: u32,
    pub span: Span,
}

/// An edge that was followed.
pub(crate) struct Link {
    pub from: u32,
    pub to: u32,
    pub count: u64,
    /// Whether it takes a jump, as opposed to falling through.
    pub is_taken: bool,
}

impl<'a> PlacedCode<'a> {
    pub fn read(subject: &Subject<'a>) -> Result<Self, Error> {
        let section = subject.output.section(AddressMap::SECTION).ok_or(Malformed("it has no address map"))?;
        let map = StoredMap::parse(subject.output.contents(section))?;
        let fragments = map.view().fragments;
        let runs = fragments.par_iter().map(|fragment| fragment.runs()).collect::<Result<Vec<_>, _>>()?;

        let place = |counts: &'a Tallied| Placed {
            counts,
            weight: counts.tally.weight(&counts.shape),
            block_spans: Vec::new(),
            bypasses: FxHashMap::default(),
        };
        let mut functions: Vec<_> = subject.profile.iter().map(place).filter(|placed| placed.weight > 0).collect();
        functions.sort_by_key(|placed| std::cmp::Reverse(placed.weight));
        let ranks: FxHashMap<_, _> = functions.iter().map(|placed| placed.counts.shape.addr).zip(0..).collect();
        for (fragment, runs) in fragments.iter().zip(&runs) {
            if let Some(&rank) = ranks.get(&fragment.function) {
                let placed: &mut Placed = &mut functions[rank];
                placed.block_spans.extend(block_spans(&placed.counts.shape, runs));
            }
        }
        for (folded, model) in subject.folded {
            if let Some((&folded, &model)) = ranks.get(folded).zip(ranks.get(model)) {
                functions[folded].block_spans = functions[model].block_spans.clone();
            }
        }
        functions.par_iter_mut().for_each(|placed| placed.bypasses = bypasses(subject.program, placed));
        let ends = fragments.first().zip(fragments.last());
        let new_code = ends.map_or_else(Span::default, |(first, last)| Span::new(first.span.start, last.span.end));
        let runs = runs.concat();
        let callee = |run: &Run| run.inlined_at.and_then(|_| subject.program.function_at(run.of));
        let inlined = runs.iter().filter_map(callee).map(|id| subject.program.functions[id].span.start).collect();
        Ok(Self { functions, ranks, new_code, runs, inlined })
    }

    pub fn run_at(&self, addr: Addr) -> Option<&Run> {
        Span::find(&self.runs, addr, |run| run.span).map(|index| &self.runs[index])
    }

    /// The code that runs for each block, by block: its runs, or else the old block unless that has been done away with.
    pub fn spans_after(&self, placed: &Placed) -> Vec<Vec<Span>> {
        let shape = &placed.counts.shape;
        let mut spans = vec![Vec::new(); shape.blocks.len()];
        placed.block_spans.iter().for_each(|part| spans[part.block as usize].push(part.span));
        for (spans, block) in spans.iter_mut().zip(0..).filter(|(spans, _)| spans.is_empty()) {
            let old = old_span(shape, block);
            let is_bypassed = placed.bypasses.contains_key(&block);
            spans.extend((!is_bypassed && !self.inlined.contains(&shape.addr)).then_some(old));
        }
        spans
    }
}

pub(crate) fn old_span(shape: &Shape, block: u32) -> Span {
    let block = &shape.blocks[block as usize];
    Span::sized(shape.addr + block.offset.into(), block.size.into())
}

/// A block of nothing but no-ops and a jump needs no copy.
fn bypasses(program: &Program, placed: &Placed) -> FxHashMap<u32, u32> {
    let (Tallied { shape, tally }, copied) = (placed.counts, placed.copied_blocks());
    let lacking = (0..).zip(&tally.blocks).filter(|(block, count)| **count > 0 && !copied.contains(block));
    let bypass = |(block, _)| {
        let [edge] = shape.edges[shape.edges_from(block)] else { return None };
        let is_idle = |insn: &Insn| insn.role == Role::Nop || insn.flow == Flow::Jump;
        program.decode(old_span(shape, block)).iter().all(is_idle).then_some((block, edge.to))
    };
    lacking.filter(|_| !copied.is_empty()).filter_map(bypass).collect()
}

fn block_spans(shape: &Shape, runs: &[Run]) -> Vec<BlockSpan> {
    let mut block_spans = Vec::<BlockSpan>::new();
    for run in runs.iter().filter(|run| run.kind != RunKind::Padding || run.inlined_at.is_some()) {
        let mut rest = run.span;
        while !rest.is_empty() {
            let old = run.inlined_at.unwrap_or(run.original(rest.start));
            let own = u32::try_from(old.relative_to(shape.addr)).ok().and_then(|offset| shape.block_at(offset));
            let last = block_spans.last_mut().filter(|last| last.span.end == rest.start);
            // A jump stands for its target, but belongs to the block that it ends.
            let own = own.map(|block| block as u32).filter(|_| run.kind != RunKind::Jump || last.is_none());
            let Some(block) = own.or(last.as_ref().map(|last| last.block)) else { break };
            let is_divisible = run.kind == RunKind::Copy && run.inlined_at.is_none() && own.is_some();
            let end =
                if is_divisible { rest.end.min(rest.start + (old_span(shape, block).end - old)) } else { rest.end };
            match last {
                Some(last) if last.block == block => last.span.end = end,
                _ => block_spans.push(BlockSpan { block, span: Span::new(rest.start, end) }),
            }
            rest.start = end;
        }
    }
    block_spans
}

impl Placed<'_> {
    fn copied_blocks(&self) -> FxHashSet<u32> {
        self.block_spans.iter().map(|part| part.block).collect()
    }

    pub fn links_before(&self) -> impl Iterator<Item = Link> {
        let edges = self.counts.shape.edges.iter().zip(&self.counts.tally.edges).filter(|(_, count)| **count > 0);
        edges.map(|(edge, &count)| Link {
            from: edge.from,
            to: edge.to,
            count,
            is_taken: edge.kind != EdgeKind::FallThrough,
        })
    }

    pub fn links_after(&self) -> Vec<Link> {
        if self.block_spans.is_empty() {
            return self.links_before().collect();
        }
        let shape = &self.counts.shape;
        let copied = self.copied_blocks();
        let adjacent: FxHashSet<_> = self.block_spans.windows(2).map(|pair| (pair[0].block, pair[1].block)).collect();
        let is_switch = |block| shape.edges[shape.edges_from(block)].iter().any(|edge| edge.kind == EdgeKind::Table);
        let links = self.links_before().filter(|link| copied.contains(&link.from)).map(|link| {
            let mut way = std::iter::successors(Some(link.to), |block| self.bypasses.get(block).copied()).take(16);
            let to = way.find(|block| copied.contains(block)).unwrap_or(link.to);
            Link { to, is_taken: !adjacent.contains(&(link.from, to)) || is_switch(link.from), ..link }
        });
        links.collect()
    }
}

pub(crate) fn taken(links: impl IntoIterator<Item = Link>) -> f64 {
    links.into_iter().filter(|link| link.is_taken).fold(0.0, |sum, link| sum + link.count as f64)
}
