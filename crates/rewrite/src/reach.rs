//! Jumps and calls between code that lies further apart than they reach: 128 MiB, on AArch64.
//!
//! The copies follow the program's data, so a large array is enough to cause that. A far jump goes through a register,
//! and a linker's choice of x16 is safe only between functions. So:
//!
//! - From old code, a redirect is a far jump if a register is proven dead and there is room. Otherwise there is none.
//! - From new code, a jump or call goes by a *veneer*, a far jump in an island among the pieces. If no register is
//!   proven dead at its target, that block is copied instead, which moves the question on to its successors.
//! - What is left cannot be copied, or has a copy that is itself too far. It gets the veneer that a linker would give it.

use std::collections::BTreeSet;

use hotfold_base::{Addr, Span};
use hotfold_isa::{Code, ShortReach, Target};
use hotfold_program::Program;
use hotfold_records::{Claim, ClaimKind};
use rayon::prelude::*;

use crate::Error;
use crate::draft::{Draft, Node};
use crate::emit::{OldFrame, Piece, assemble};
use crate::placement::Placement;

/// How far a direct jump is sure to reach once the islands and the generated routines have been added.
fn sure_reach(program: &Program) -> u64 {
    program.isa.conventions().jumps.last().map_or(0, |form| form.reach.end().unsigned_abs() / 16 * 15)
}

/// Tells how large a redirect must be, before the copy that it leads to has an address.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Reach {
    /// From here on, the old code reaches all of the new.
    lowest_near: Addr,
}

impl Reach {
    /// Everything that is added up to the end of the new code will take at most `growth` bytes.
    pub fn new(program: &Program, growth: u64) -> Self {
        Self {
            lowest_near: Addr(program.image.span().end.0.saturating_add(growth).saturating_sub(sure_reach(program))),
        }
    }

    /// Whether a direct jump at `at` is sure to reach.
    pub fn is_near(self, program: &Program, at: Addr) -> bool {
        program.isa.short_reach().is_none() || at >= self.lowest_near
    }

    /// None if no jump at `at` is sure to reach.
    pub fn redirect_size(self, program: &Program, at: Addr) -> Option<u64> {
        match program.isa.short_reach().filter(|_| at < self.lowest_near) {
            Some(far) => program.detour_to(at).map(|_| far.far_jump_size()),
            None => program.isa.conventions().jumps.last().map(|form| form.size.into()),
        }
    }
}

/// Adds what `pieces` need, if they are placed from `start` on. The `routines` will follow them.
pub(crate) fn bridge(program: &Program, pieces: &mut Vec<Piece>, routines: &[Piece], start: Addr) -> Result<(), Error> {
    let Some(far) = program.isa.short_reach() else { return Ok(()) };
    let (placement, reach) = (Placement::new(program.isa, pieces, start), sure_reach(program));
    if placement.span.end - program.image.span().start <= reach {
        return Ok(());
    }
    let mut bridge = Bridge { program, far, reach, placement: &placement, copied: BTreeSet::new() };
    let mut rest = std::mem::take(pieces).into_iter();
    let mut runs = placement
        .spans
        .chunk_by(|left, right| (left.start - start) / (reach / 2) == (right.start - start) / (reach / 2))
        .peekable();
    loop {
        let spans = runs.next().unwrap_or_default();
        let (first, is_last) = (pieces.len(), runs.peek().is_none());
        pieces.extend(rest.by_ref().take(spans.len()));
        let run =
            Span::new(spans.first().map_or(start, |span| span.start), spans.last().map_or(start, |span| span.end));
        let targets = pieces[first..].iter().chain(routines.iter().filter(|_| is_last)).flat_map(targets).collect();
        pieces.extend(bridge.island(run, targets)?);
        if is_last {
            return Ok(());
        }
    }
}

/// The old addresses that `piece` jumps to or calls.
fn targets(piece: &Piece) -> impl Iterator<Item = Addr> {
    piece.code.fixups.iter().filter_map(|fixup| if let Target::Code(addr) = fixup.target { Some(addr) } else { None })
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
    /// The pieces to put after `run`, so that it can get to all of `targets`.
    fn island(&mut self, run: Span, mut targets: Vec<Addr>) -> Result<Vec<Piece>, Error> {
        let (mut pieces, mut veneers, mut seen) = (Vec::new(), Veneers::default(), BTreeSet::new());
        while !targets.is_empty() {
            targets.retain(|&old| !self.is_near(run, old) && seen.insert(old));
            let detours: Vec<_> = targets.par_drain(..).map(|old| (old, self.program.detour_to(old))).collect();
            for (old, proven) in detours {
                if proven.is_none()
                    && let Some(copy) = self.copy_block(old)?
                {
                    targets.extend(self::targets(&copy));
                    pieces.push(copy);
                } else if let Some(detour) = proven.or_else(|| self.program.veneer_to(old)) {
                    veneers.add(old, |code| self.far.far_jump(detour, Target::Code(old), code));
                }
            }
        }
        pieces.extend(veneers.finish());
        Ok(pieces)
    }

    fn is_near(&self, run: Span, old: Addr) -> bool {
        let to = self.placement.copy_of(old).unwrap_or(old);
        [run.start, run.end].iter().all(|&from| to.relative_to(from).unsigned_abs() <= self.reach)
    }

    /// A copy of the block at `old`, from there on. None if it has one already, or cannot have one.
    fn copy_block(&mut self, old: Addr) -> Result<Option<Piece>, Error> {
        let program = self.program;
        let movable = program.function_at(old).filter(|&id| program.functions[id].pin.is_none());
        let Some(id) = movable.filter(|_| self.placement.copy_of(old).is_none() && self.copied.insert(old)) else {
            return Ok(None);
        };
        let body = program.body(id);
        let Some(block) = body.block_at(old).filter(|&block| body.blocks[block].is_certain) else { return Ok(None) };
        let skipped = body.insns_of(block).partition_point(|insn| insn.addr < old);
        let mut draft = Draft::new(&body);
        let node = draft.add(Node { is_entry: true, ..Node::copy(&body, block, skipped) });
        Ok(Some(assemble(program, &draft, OldFrame::read(program, id)?.as_ref(), &[node])?))
    }
}

#[derive(Default)]
struct Veneers {
    piece: Piece,
    claims: Vec<Claim>,
}

impl Veneers {
    fn add(&mut self, of: Addr, append: impl FnOnce(&mut Code)) {
        let start = self.piece.code.offset();
        append(&mut self.piece.code);
        self.piece.veneers.push((of, start));
        let span = Span::new(Addr(start.into()), Addr(self.piece.code.offset().into()));
        self.claims.push(Claim::new(span, ClaimKind::Jump, of));
    }

    fn finish(self) -> Option<Piece> {
        (!self.claims.is_empty()).then(|| Piece { claims: Claim::encode_all(&self.claims, Addr(0)), ..self.piece })
    }
}
