//! One function, as the sample fit sees it.

use hotfold_base::{Addr, Span};
use hotfold_formats::OUTSIDE;
use hotfold_isa::{Flow, Insn, Reference, Role};
use hotfold_layout::{Estimate, LikelyEdge, SampledBlock};
use hotfold_program::{BlockId, Body, Exit, FunctionId, Program, XrefKind};
use hotfold_records::{CallKind, EdgeKind, Shape, Tallied, Tally};

use super::idioms::{Evidence, Idiom};
use super::likelihood::Guesser;

/// Time, in units of a plain instruction. Entering a block by a jump or a call often means waiting for its code, and
/// the samples of that wait fall on the block.
const INSTRUCTION_COST: f32 = 1.0;
const GLOBAL_ACCESS_COST: f32 = 5.0;
const INDIRECT_CALL_COST: f32 = 3.0;
const ENTRY_COST: f32 = 6.0;
const TAKEN_COST: f32 = 2.0;
const TABLE_COST: f32 = 4.0;

/// How often control comes to an interpreter's case, or to a landing pad or the like, for each call of the function.
const LABEL_LIKELIHOOD: f32 = 0.05;
const SIDE_ENTRY_LIKELIHOOD: f32 = 1e-4;
/// The score of a conditional jump out of the function: nearly always to a part that the compiler split off as cold.
const BRANCH_OUT_SCORE: f32 = -4.0;

/// How many samples it is worth that a call chain went through a block.
const FRAME_SAMPLES: f32 = 0.5;

/// The cost of the code that a branch decides about, for telling how many samples bear on it.
const DECIDED_COST: f32 = 8.0;
/// The most that a fit can be said to know of one branch, and the least variance that its prior is taken to have.
const MAX_CERTAINTY: f32 = 0.6;
const MIN_VARIANCE: f32 = 0.05;
/// The most that evidence from similar branches can change a branch's log-odds.
const MAX_REVISION: f32 = 3.0;

pub(super) struct Graph {
    pub id: FunctionId,
    shape: Shape,
    pub blocks: Vec<SampledBlock>,
    /// The function's samples, over the sum of the damped ones in `blocks`.
    pub damping: f64,
    pub edges: Vec<LikelyEdge>,
    pub calls: Vec<DirectCall>,
    /// The index of each two-way branch's taken edge. Its fall-through is the one before.
    branches: Vec<(usize, Idiom)>,
    /// What call chains went through, as in [`Tally::calls`].
    frames: Vec<((u32, Addr), u64)>,
}

/// A call or a jump to the start of a function.
pub(super) struct DirectCall {
    pub block: usize,
    pub callee: FunctionId,
    /// For a conditional jump, the edge that is taken in its place.
    pub branch: Option<usize>,
}

impl DirectCall {
    pub fn count(&self, flow: &Estimate) -> f64 {
        (flow.blocks[self.block] - self.branch.map_or(0.0, |edge| flow.edges[edge])).max(0.0)
    }
}

impl Graph {
    pub fn new(program: &Program, id: FunctionId) -> Self {
        let body = program.body(id);
        Self::of(program, &body, program.shape(&body))
    }

    pub fn sampled(program: &Program, Tallied { shape, tally }: Tallied) -> Option<Self> {
        let mut graph = Self::of(program, &program.body(program.function_starting_at(shape.addr)?), shape);
        graph.blocks.iter_mut().zip(&tally.blocks).for_each(|(block, &samples)| block.samples = damped(samples));
        let damped_total: f64 = graph.blocks.iter().map(|block| f64::from(block.samples)).sum();
        graph.damping = (tally.blocks.iter().map(|&samples| samples as f64).sum::<f64>() / damped_total).max(1.0);
        graph.frames = tally.calls.into_iter().collect();
        for block in graph.frames.iter().filter_map(|&((offset, _), _)| graph.shape.block_at(offset)) {
            graph.blocks[block].samples = graph.blocks[block].samples.max(FRAME_SAMPLES);
        }
        Some(graph)
    }

    fn of(program: &Program, body: &Body, shape: Shape) -> Self {
        let guesser = Guesser::new(body, &shape);
        let (mut blocks, mut edges, mut branches) = (Vec::new(), Vec::new(), Vec::new());
        for block in body.block_ids() {
            let own = &shape.edges[shape.edges_from(block.0)];
            let branches_out = matches!(body.blocks[block].exit, Exit::Branch(_)) && body.taken(block).is_none();
            let exit = if branches_out || own.is_empty() { BRANCH_OUT_SCORE.exp() } else { 0.0 };
            let weights: Vec<_> = own.iter().map(|edge| guesser.score(edge).exp()).collect();
            let total = exit + weights.iter().sum::<f32>();
            edges.extend(own.iter().zip(weights).map(|(edge, weight)| LikelyEdge {
                from: edge.from,
                to: edge.to,
                likelihood: weight / total,
                cost: edge_cost(edge.kind),
            }));
            if let (Some(next), Some(taken)) = (body.next(block), body.taken(block)) {
                branches.push((edges.len() - 1, Idiom::of(program, body, block, next, taken)));
            }
            let is_entry = shape.blocks[block.index()].is_entry;
            blocks.push(SampledBlock {
                samples: 0.0,
                cost: body.insns_of(block).iter().map(cost).sum::<f32>() + if is_entry { ENTRY_COST } else { 0.0 },
                entry_likelihood: if is_entry { entry_likelihood(body, block) } else { 0.0 },
                exit_likelihood: exit / total,
            });
        }
        let calls = shape.calls.iter().filter_map(|site| {
            let branch = shape.edges_from(site.block).next().filter(|_| site.kind == CallKind::Branch);
            Some(DirectCall { block: site.block as usize, callee: program.function_starting_at(site.callee?)?, branch })
        });
        Self { id: body.id, calls: calls.collect(), shape, blocks, damping: 1.0, edges, branches, frames: Vec::new() }
    }

    /// How far the fit moved each two-way branch from its prior, and how much it had to go on.
    pub fn evidence<'a>(&'a self, flow: &'a Estimate) -> impl Iterator<Item = Evidence> {
        self.branches.iter().map(|&(taken, idiom)| {
            let (prior, runs) = (self.edges[taken].likelihood, flow.blocks[self.edges[taken].from as usize]);
            let fitted = if runs > 0.0 { (flow.edges[taken] / runs) as f32 } else { prior };
            let certainty = MAX_CERTAINTY * (1.0 - (1.0 + runs as f32 * DECIDED_COST).recip());
            Evidence { idiom, slope: fitted - prior, weight: certainty * (prior * (1.0 - prior)).max(MIN_VARIANCE) }
        })
    }

    /// Takes a change of log-odds for each two-way branch.
    pub fn revise(&mut self, changes: &mut impl Iterator<Item = f32>) {
        for (&(taken, _), change) in self.branches.iter().zip(changes) {
            let odds = self.edges[taken].likelihood / self.edges[taken - 1].likelihood
                * change.clamp(-MAX_REVISION, MAX_REVISION).exp();
            self.edges[taken].likelihood = odds / (1.0 + odds);
            self.edges[taken - 1].likelihood = 1.0 / (1.0 + odds);
        }
    }

    pub fn into_counts(self, flow: &Estimate, count: impl Fn(f64) -> u64) -> Tallied {
        // A block with a sample ran, even if no known path leads there.
        let blocks =
            self.blocks.iter().zip(&flow.blocks).map(|(block, &flow)| count(flow).max(u64::from(block.samples >= 1.0)));
        let mut tally = Tally {
            blocks: blocks.collect(),
            edges: flow.edges.iter().map(|&flow| count(flow)).collect(),
            ..Tally::default()
        };
        tally.derive_direct_calls(&self.shape);
        for targets in self.frames.chunk_by(|a, b| a.0.0 == b.0.0) {
            let site = self
                .shape
                .calls
                .binary_search_by_key(&targets[0].0.0, |site| site.offset)
                .map(|index| self.shape.calls[index]);
            let Some(site) = site.ok().filter(|site| site.callee.is_none()) else { continue };
            let per_frame =
                tally.blocks[site.block as usize] as f64 / targets.iter().map(|target| target.1 as f64).sum::<f64>();
            for &((offset, callee), frames) in targets.iter().filter(|target| target.0.1 != OUTSIDE) {
                tally.add_call(offset, callee, (per_frame * frames as f64) as u64);
            }
        }
        Tallied { shape: self.shape, tally }
    }
}

/// A block with far more samples than its neighbours more often waits for memory than runs more often. Taking them to
/// the power of 5/8 gave better layouts than any cost for loads. Roots come out the same on every host.
fn damped(samples: u64) -> f32 {
    let root = (samples as f32).sqrt();
    root * root.sqrt().sqrt()
}

fn cost(insn: &Insn) -> f32 {
    match insn {
        Insn { role: Role::Nop, .. } => INSTRUCTION_COST / 4.0,
        Insn { flow: Flow::IndirectCall, .. } => INDIRECT_CALL_COST,
        Insn { reference: Reference::Access, .. } => GLOBAL_ACCESS_COST,
        _ => INSTRUCTION_COST,
    }
}

fn edge_cost(kind: EdgeKind) -> f32 {
    match kind {
        EdgeKind::FallThrough => 0.0,
        EdgeKind::Taken => TAKEN_COST,
        EdgeKind::Table => TABLE_COST,
    }
}

fn entry_likelihood(body: &Body, block: BlockId) -> f32 {
    let xrefs = body.xrefs_in(Span::sized(body.blocks[block].span.start, 1));
    match xrefs.iter().any(|xref| matches!(xref.kind, XrefKind::Case { .. } | XrefKind::Label { .. })) {
        _ if block.0 == 0 => 1.0,
        true => LABEL_LIKELIHOOD,
        false => SIDE_ENTRY_LIKELIHOOD,
    }
}
