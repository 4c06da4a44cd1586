//! What each address of the output stands for.
//!
//! The writer adds and drops no-ops and direct jumps freely, so two positions of the original are the same if only
//! such *idle* instructions lie between them and a common third. That alone would let a jump stand for anything by
//! leading to itself. So no cycle of idle steps may exist in the output, unless the original idles for ever there too.
//!
//! Inlining makes a direct call and its return idle too: they only lead into and out of an inlined position. And two
//! positions are the same if they lie alike in functions that are identical.

use hotfold_base::{Addr, Directory, Span};
use hotfold_elf::unwind::Frames;
use hotfold_isa::{Flow, Insn, Role};
use hotfold_records::{Claim, ClaimCursor, ClaimKind, Claims, EditKind, Fragment};
use rayon::prelude::*;

use crate::twins::Twins;
use crate::{Error, Files, Jump, Layout, Require, Rule, registers, require};

/// The most claims that a look-up decodes. Keeping them all decoded would take gigabytes for a large program.
const CLAIMS_PER_CURSOR: usize = 32;

/// A state of the original: at `addr`, and if `inlined_at`, called from there but with no return address stored yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Position {
    pub addr: Addr,
    pub inlined_at: Option<Addr>,
    /// As [`Claim::depth`].
    pub depth: u32,
}

impl Position {
    pub fn at(addr: Addr) -> Self {
        Self { addr, inlined_at: None, depth: 0 }
    }

    pub fn of(claim: &Claim) -> Self {
        Self { addr: claim.of, inlined_at: claim.inlined_at, depth: claim.depth }
    }
}

pub(crate) struct Positions<'a> {
    pub files: Files<'a>,
    /// Where the new code is. Sorted.
    code: Vec<Span>,
    /// The address that each of `cursors` is at, apart from them so that a search stays in the cache.
    starts: Vec<Addr>,
    directory: Directory,
    cursors: Vec<ClaimCursor<'a>>,
    /// The old code at which nothing may arrive: traps, and redirects after their first byte.
    overwritten: Vec<Span>,
    twins: Twins<'a>,
}

impl<'a> Positions<'a> {
    pub fn new(files: Files<'a>, claims: &Claims<'a>, layout: &Layout, frames: &'a Frames<'a>) -> Result<Self, Error> {
        let cursors: Vec<_> = claims.fragments.par_iter().flat_map_iter(cursors).collect();
        let overwritten = claims.edits.iter().filter_map(|edit| match edit.kind {
            EditKind::Redirect => Some(Span::new(edit.at + 1, edit.span().end)),
            EditKind::Trap => Some(edit.span()),
            EditKind::TableEntry { .. } | EditKind::Label | EditKind::Retarget => None,
        });
        let starts: Vec<_> = cursors.iter().map(ClaimCursor::addr).collect();
        require(starts.is_sorted(), layout.code.start, Rule::Misplaced)?;
        let scattered = files.kernel.map(|_| claims.fragments.iter().map(|fragment| fragment.span).collect());
        let code = scattered.unwrap_or_else(|| vec![layout.code]);
        let (directory, twins) = (Directory::new(&starts, |&start| start), Twins::new(files, frames));
        Ok(Self { files, code, starts, directory, cursors, overwritten: overwritten.collect(), twins })
    }

    fn is_new(&self, addr: Addr) -> bool {
        Span::find(&self.code, addr, |&span| span).is_some()
    }

    /// The claim that starts at `addr`.
    pub fn claim_at(&self, addr: Addr) -> Option<Claim> {
        let index = self.directory.last_up_to(&self.starts, addr, |&start| start)?;
        let mut claims = self.cursors[index].clone().map_while(Result::ok);
        claims.find(|claim| claim.span.start >= addr).filter(|claim| claim.span.start == addr)
    }

    /// The old address that a jump to `addr` goes on at.
    pub fn original_of(&self, addr: Addr) -> Option<Addr> {
        if !self.is_new(addr) {
            return Some(addr);
        }
        self.claim_at(addr).filter(|claim| Position::of(claim) == Position::at(claim.of)).map(|claim| claim.of)
    }

    /// Requires that `found`, where control goes from `at` in the output, stands for the original's `expected`.
    pub fn require_successor(&self, at: Addr, found: Addr, expected: Addr) -> Result<(), Error> {
        self.require_position(at, found, Position::at(expected))
    }

    pub fn require_position(&self, at: Addr, found: Addr, expected: Position) -> Result<(), Error> {
        let mismatch = Rule::Successor { found, expected: expected.addr };
        if self.is_new(found) {
            return self.require_claim(at, &self.claim_at(found).or_break(at, mismatch)?, expected);
        }
        require(Span::find(&self.overwritten, found, |&span| span).is_none(), at, Rule::Overwritten(found))?;
        require(self.same(expected, Position::at(found)), at, mismatch)
    }

    /// The same, for control that arrives at the start of `claim`.
    pub fn require_claim(&self, at: Addr, claim: &Claim, expected: Position) -> Result<(), Error> {
        let stands_for = claim.kind != ClaimKind::Recorder && self.same(expected, Position::of(claim));
        require(stands_for, at, Rule::Successor { found: claim.span.start, expected: expected.addr })
    }

    /// The same, for an indirect jump. It must arrive at a marker if the original's does.
    pub fn require_indirect_successor(&self, at: Addr, found: Addr, expected: Addr) -> Result<(), Error> {
        self.require_successor(at, found, expected)?;
        self.require_marker(at, found, expected)
    }

    pub fn require_marker(&self, at: Addr, found: Addr, expected: Addr) -> Result<(), Error> {
        let marker = self.files.old_insn(expected).filter(|insn| insn.role == Role::Marker);
        let old_bytes = marker.and_then(|marker| self.files.input.read(marker.span())).unwrap_or_default();
        require(self.files.output.bytes_from(found).starts_with(old_bytes), at, Rule::Guarded)
    }

    /// Requires that the output has a jump at `at` to code that stands for `of`.
    pub fn require_jump(&self, at: Addr, jump: &Jump, of: Addr) -> Result<(), Error> {
        self.require_successor(at, jump.target, of)?;
        jump.far.iter().try_for_each(|far| registers::check_far(&self.files, at, far, of))
    }

    /// Requires that the jump from `at` to `target`, which stands for `of`, leads to something that is not idle.
    pub fn require_progress(&self, at: Addr, target: Addr, of: Position) -> Result<(), Error> {
        let progresses = matches!(follow(target, |addr| self.new_step(addr)), End::At(_));
        require(progresses || matches!(follow(of, |addr| self.old_step(addr)), End::Cycle(_)), at, Rule::NoProgress)
    }

    /// Where the original first does something, if it goes on from `addr` by jumps and no-ops.
    pub fn settle(&self, addr: Addr) -> Addr {
        let (End::At(end) | End::Cycle(end)) = follow(addr, |addr| idle_step(self.files.old_insn(addr)?));
        end
    }

    fn same(&self, one: Position, other: Position) -> bool {
        let end = |start| follow(start, |addr| self.old_step(addr));
        one == other || self.old_step(one) == Some(other) || self.alike(end(one), end(other))
    }

    fn alike(&self, one: End<Position>, other: End<Position>) -> bool {
        let ((End::At(one), End::At(other)) | (End::Cycle(one), End::Cycle(other))) = (one, other) else {
            return false;
        };
        let are_called_alike = match (one.inlined_at, other.inlined_at) {
            (Some(one), Some(other)) => self.twins.are_alike(one, other),
            (one, other) => one == other,
        };
        one.depth == other.depth && are_called_alike && self.twins.are_alike(one.addr, other.addr)
    }

    fn is_redirect(&self, addr: Addr) -> bool {
        self.overwritten.binary_search_by_key(&(addr + 1), |span| span.start).is_ok()
    }

    /// Where the original goes from `addr`, if it does nothing else there.
    fn old_step(&self, from: Position) -> Option<Position> {
        let insn = self.files.old_insn(from.addr)?;
        match (insn.flow, from.inlined_at) {
            (Flow::Call, None) => Some(Position { addr: insn.target, inlined_at: Some(from.addr), ..from }),
            (Flow::Return, Some(call))
                if from.depth == 0 && self.files.isa.is_plain_return(self.files.input.read(insn.span())?) =>
            {
                Some(Position::at(self.files.old_insn(call)?.end()))
            }
            _ => Some(Position { addr: idle_step(insn)?, ..from }),
        }
    }

    /// Where the output goes from `addr`, if it does nothing there that the original does.
    fn new_step(&self, addr: Addr) -> Option<Addr> {
        match self.is_new(addr).then(|| self.claim_at(addr)).flatten() {
            Some(Claim { kind: ClaimKind::Counter | ClaimKind::TargetProbe | ClaimKind::Slot, span, .. }) => {
                Some(span.end)
            }
            // A kernel's branch may be a no-op for now.
            Some(Claim { kind: ClaimKind::Branch, .. }) => None,
            // A sequence of the original that looks like a far jump is not idle.
            claim if claim.map_or_else(|| self.is_redirect(addr), |claim| claim.kind == ClaimKind::Jump) => {
                self.files.new_jump(addr).map(|jump| jump.target)
            }
            _ => idle_step(self.files.new_insn(addr)?),
        }
    }
}

fn cursors<'a>(fragment: &Fragment<'a>) -> impl Iterator<Item = ClaimCursor<'a>> {
    let end = fragment.span.end;
    std::iter::successors(Some(fragment.cursor()), move |cursor| {
        let mut next = cursor.clone();
        next.nth(CLAIMS_PER_CURSOR - 1)?.ok()?;
        (next.addr() < end).then_some(next)
    })
}

fn idle_step(insn: Insn) -> Option<Addr> {
    match (insn.flow, insn.role) {
        (Flow::Jump, _) => Some(insn.target),
        (Flow::Next, Role::Nop) => Some(insn.end()),
        _ => None,
    }
}

/// Where a chain of steps ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum End<T> {
    At(T),
    /// Nowhere. This is the lowest address of the cycle.
    Cycle(T),
}

/// Brent's method: a mark moves up to the walker after each power of two of steps, so no memory is needed.
fn follow<T: Copy + Ord>(start: T, step: impl Fn(T) -> Option<T>) -> End<T> {
    let (mut addr, mut mark, mut lowest, mut steps) = (start, start, start, 0u64);
    while let Some(next) = step(addr) {
        if next == mark {
            return End::Cycle(lowest);
        }
        (addr, lowest, steps) = (next, lowest.min(next), steps + 1);
        if steps.is_power_of_two() {
            (mark, lowest) = (addr, addr);
        }
    }
    End::At(addr)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_way_into_a_cycle_ends_alike() {
        for length in 1..20 {
            let step = |addr: Addr| Some(if addr == Addr(30 + length - 1) { Addr(30) } else { addr + 1 });
            assert!((0..30 + length).all(|start| follow(Addr(start), step) == End::Cycle(Addr(30))));
        }
        assert_eq!(follow(Addr(0), |addr| (addr < Addr(9)).then(|| addr + 1)), End::At(Addr(9)));
    }
}
