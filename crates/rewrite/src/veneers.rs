//! Islands of far jumps, by which new code gets to targets that are out of its [reach](crate::reach).
//!
//! ```text
//! before                        after
//! bl  g        (too far)        bl  veneer
//!                               ...
//!                       veneer: adrp x16, g
//!                               add  x16, x16, :lo12:g
//!                               br   x16
//! ```
//!
//! The fragments are cut into stretches of half the reach, each followed by an island with one veneer for each target that
//! either end of the stretch cannot reach. If the whole output is within reach, nothing is added.

use std::collections::BTreeSet;

use hotfold_base::{Addr, Extent, Offset, OutputAddr, OutputSpan, Span};
use hotfold_isa::{Code, ShortReach, Target};
use hotfold_program::Program;
use hotfold_records::{CutPoint, Purpose, Run, RunKind};
use rayon::prelude::*;

use crate::emit::{OldFrame, assemble};
use crate::error::Error;
use crate::fragment::Fragment;
use crate::placement::Placement;
use crate::reach::sure_reach;
use crate::regions;

/// Adds what `fragments` need, if they are placed from `start` on. The `routines` will follow them.
pub(crate) fn bridge(
    program: &Program,
    fragments: &mut Vec<Fragment>,
    routines: &[Fragment],
    start: Addr,
) -> Result<(), Error> {
    let Some(far) = program.isa.short_reach() else { return Ok(()) };
    let start = OutputAddr(start);
    let (placement, reach) = (Placement::new(program.isa, fragments, start), sure_reach(program));
    if Span::new(OutputAddr::unmoved(program.image.span().start), placement.span.end).len() <= reach {
        return Ok(());
    }
    let mut bridge = Bridge { program, far, reach, placement: &placement, copied: BTreeSet::new() };
    let mut rest = std::mem::take(fragments).into_iter();
    let stretch = |span: &OutputSpan| Span::new(start, span.start).len() / (reach / 2);
    let mut runs = placement.spans.chunk_by(|left, right| stretch(left) == stretch(right)).peekable();
    loop {
        let spans = runs.next().unwrap_or_default();
        let (first, is_last) = (fragments.len(), runs.peek().is_none());
        fragments.extend(rest.by_ref().take(spans.len()));
        let run =
            Span::new(spans.first().map_or(start, |span| span.start), spans.last().map_or(start, |span| span.end));
        let targets = fragments[first..].iter().chain(routines.iter().filter(|_| is_last)).flat_map(targets).collect();
        fragments.extend(bridge.island(run, targets)?);
        if is_last {
            return Ok(());
        }
    }
}

/// The old addresses that `fragment` jumps to or calls.
fn targets(fragment: &Fragment) -> impl Iterator<Item = Addr> {
    fragment
        .code
        .fixups
        .iter()
        .filter_map(|fixup| if let Target::Code(addr) = fixup.target { Some(addr) } else { None })
}

struct Bridge<'a> {
    program: &'a Program<'a>,
    far: &'static dyn ShortReach,
    reach: u64,
    /// Without the islands.
    placement: &'a Placement,
    /// The blocks that islands have copied.
    copied: BTreeSet<Addr>,
}

impl Bridge<'_> {
    /// The fragments to put after `run`, so that it can get to all of `targets`.
    fn island(&mut self, run: OutputSpan, mut targets: Vec<Addr>) -> Result<Vec<Fragment>, Error> {
        let (mut fragments, mut veneers, mut seen) = (Vec::new(), Veneers::default(), BTreeSet::new());
        while !targets.is_empty() {
            targets.retain(|&old| !self.is_near(run, old) && seen.insert(old));
            let detours: Vec<_> = targets.par_drain(..).map(|old| (old, self.program.detour_to(old))).collect();
            for (old, proven) in detours {
                if proven.is_none()
                    && let Some(copy) = self.copy_block(old)?
                {
                    targets.extend(self::targets(&copy));
                    fragments.push(copy);
                } else if let Some(detour) = proven.or_else(|| self.program.veneer_to(old)) {
                    veneers.add(old, |code| self.far.far_jump(detour, Target::Code(old), code));
                }
            }
        }
        fragments.extend(veneers.finish());
        Ok(fragments)
    }

    fn is_near(&self, run: OutputSpan, old: Addr) -> bool {
        let to = self.placement.destination(old);
        [run.start, run.end].iter().all(|&from| to.relative_to(from).unsigned_abs() <= self.reach)
    }

    /// A copy of the block at `old`, from there on. None if it has one already, or cannot have one.
    fn copy_block(&mut self, old: Addr) -> Result<Option<Fragment>, Error> {
        let program = self.program;
        let movable = program.function_at(old).filter(|&id| program.functions[id].pin.is_none());
        let Some(id) = movable.filter(|_| self.placement.copy_of(old).is_none() && self.copied.insert(old)) else {
            return Ok(None);
        };
        let body = program.body(id);
        let Some(block) = body.block_at(old).filter(|&block| body.blocks[block].is_certain) else { return Ok(None) };
        let skipped = body.insns_of(block).partition_point(|insn| insn.addr < old);
        let (mut region, copy) = (regions::empty(&body), regions::rest_of(program, &body, block, skipped));
        if copy.instructions.iter().any(|instruction| instruction.is_unique) {
            return Ok(None);
        }
        region.add(copy);
        Ok(Some(assemble(program, &region, OldFrame::read(program, id)?.as_ref())?.fragment))
    }
}

#[derive(Default)]
struct Veneers {
    fragment: Fragment,
    runs: Vec<Run<Extent>>,
}

impl Veneers {
    fn add(&mut self, of: Addr, append: impl FnOnce(&mut Code)) {
        let start = Offset(self.fragment.code.offset());
        append(&mut self.fragment.code);
        self.fragment.entries.push((of, start));
        let span = Extent::new(start, Offset(self.fragment.code.offset()));
        self.runs.push(Run::new(span, RunKind::Jump, of));
    }

    fn finish(self) -> Option<Fragment> {
        let point = |&(addr, Offset(offset)): &(Addr, Offset)| CutPoint::plain(offset, addr);
        let cut_points = CutPoint::encode_all(&Vec::from_iter(self.fragment.entries.iter().map(point)), Addr(0));
        let runs = Run::encode_all(&self.runs, Addr(0));
        (!runs.is_empty()).then_some(Fragment { purpose: Purpose::Veneers, runs, cut_points, ..self.fragment })
    }
}
