//! Where each block that ran lies in the output.

use hotfold_base::{Addr, Malformed, Span};
use hotfold_isa::{Flow, Insn, Role};
use hotfold_program::Program;
use hotfold_records::{Claim, ClaimKind, Claims, EdgeKind, Error, Shape, Tallied};
use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::Subject;

pub(crate) struct Layout<'a> {
    /// Those that ran, hottest first.
    pub functions: Vec<Placed<'a>>,
    /// From a function's address to its index.
    pub ranks: FxHashMap<Addr, usize>,
    pub new_code: Span,
    /// All of them, in address order.
    claims: Vec<Claim>,
    /// The functions that were inlined somewhere. Blocks that only those calls ran have no other copy.
    inlined: FxHashSet<Addr>,
}

pub(crate) struct Placed<'a> {
    pub counts: &'a Tallied,
    /// Executed instructions.
    pub weight: u128,
    /// In address order. Empty if the function has no copy.
    pub runs: Vec<Run>,
    /// The blocks that the copy does without, each with the block that it leads to.
    bypasses: FxHashMap<u32, u32>,
}

/// New code that stands for one old block, with whatever was inlined into it.
#[derive(Clone, Copy)]
pub(crate) struct Run {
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

impl<'a> Layout<'a> {
    pub fn read(subject: &Subject<'a>) -> Result<Self, Error> {
        let section = subject.output.section(Claims::SECTION).ok_or(Malformed("it has no claims"))?;
        let fragments = Claims::parse(subject.output.contents(section))?.fragments;
        let claims = fragments.par_iter().map(|fragment| fragment.claims()).collect::<Result<Vec<_>, _>>()?;

        let place = |counts: &'a Tallied| Placed {
            counts,
            weight: counts.tally.weight(&counts.shape),
            runs: Vec::new(),
            bypasses: FxHashMap::default(),
        };
        let mut functions: Vec<_> = subject.profile.iter().map(place).filter(|placed| placed.weight > 0).collect();
        functions.sort_by_key(|placed| std::cmp::Reverse(placed.weight));
        let ranks: FxHashMap<_, _> = functions.iter().map(|placed| placed.counts.shape.addr).zip(0..).collect();
        for (fragment, claims) in fragments.iter().zip(&claims) {
            if let Some(&rank) = ranks.get(&fragment.function) {
                let placed: &mut Placed = &mut functions[rank];
                placed.runs.extend(runs(&placed.counts.shape, claims));
            }
        }
        for (sharer, model) in subject.sharers {
            if let Some((&sharer, &model)) = ranks.get(sharer).zip(ranks.get(model)) {
                functions[sharer].runs = functions[model].runs.clone();
            }
        }
        functions.par_iter_mut().for_each(|placed| placed.bypasses = bypasses(subject.program, placed));
        let ends = fragments.first().zip(fragments.last());
        let new_code = ends.map_or_else(Span::default, |(first, last)| Span::new(first.span.start, last.span.end));
        let claims = claims.concat();
        let callee = |claim: &Claim| claim.inlined_at.and_then(|_| subject.program.function_at(claim.of));
        let inlined = claims.iter().filter_map(callee).map(|id| subject.program.functions[id].span.start).collect();
        Ok(Self { functions, ranks, new_code, claims, inlined })
    }

    pub fn claim_at(&self, addr: Addr) -> Option<&Claim> {
        Span::find(&self.claims, addr, |claim| claim.span).map(|index| &self.claims[index])
    }

    /// The code that runs for each block, by block: its runs, or else the old block unless that has been done away with.
    pub fn spans_after(&self, placed: &Placed) -> Vec<Vec<Span>> {
        let shape = &placed.counts.shape;
        let mut spans = vec![Vec::new(); shape.blocks.len()];
        placed.runs.iter().for_each(|run| spans[run.block as usize].push(run.span));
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

fn runs(shape: &Shape, claims: &[Claim]) -> Vec<Run> {
    let mut runs = Vec::<Run>::new();
    for claim in claims.iter().filter(|claim| claim.kind != ClaimKind::Padding || claim.inlined_at.is_some()) {
        let mut rest = claim.span;
        while !rest.is_empty() {
            let old = claim.inlined_at.unwrap_or(claim.original(rest.start));
            let own = u32::try_from(old.relative_to(shape.addr)).ok().and_then(|offset| shape.block_at(offset));
            let last = runs.last_mut().filter(|last| last.span.end == rest.start);
            // A jump claims to be its target, but belongs to the block that it ends.
            let own = own.map(|block| block as u32).filter(|_| claim.kind != ClaimKind::Jump || last.is_none());
            let Some(block) = own.or(last.as_ref().map(|last| last.block)) else { break };
            let is_divisible = claim.kind == ClaimKind::Copy && claim.inlined_at.is_none() && own.is_some();
            let end =
                if is_divisible { rest.end.min(rest.start + (old_span(shape, block).end - old)) } else { rest.end };
            match last {
                Some(last) if last.block == block => last.span.end = end,
                _ => runs.push(Run { block, span: Span::new(rest.start, end) }),
            }
            rest.start = end;
        }
    }
    runs
}

impl Placed<'_> {
    fn copied_blocks(&self) -> FxHashSet<u32> {
        self.runs.iter().map(|run| run.block).collect()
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
        if self.runs.is_empty() {
            return self.links_before().collect();
        }
        let shape = &self.counts.shape;
        let copied = self.copied_blocks();
        let adjacent: FxHashSet<_> = self.runs.windows(2).map(|pair| (pair[0].block, pair[1].block)).collect();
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
