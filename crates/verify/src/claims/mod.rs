//! The rule of each kind of claim.

mod calls;
mod frames;

use hotfold_base::{Addr, Directory, Span};
use hotfold_isa::check::{Loaded, Stub};
use hotfold_isa::{Flow, Insn, Role};
use hotfold_records::{Claim, ClaimKind, Fragment};

use crate::flags::Flags;
use crate::handlers::Handlers;
use crate::positions::Position;
use crate::rows::RowCheck;
use crate::{
    Error, Files, Jump, Layout, Positions, Require, Rule, Unwinding, lookups, registers, require, reservations,
    routines,
};

const COUNTER_SIZE: u64 = 8;

/// Checks every claim of `fragment`, and returns how many instructions it compared.
pub(crate) fn check(
    positions: &Positions,
    unwinding: &Unwinding,
    layout: &Layout,
    fragment: &Fragment,
) -> Result<usize, Error> {
    let files = positions.files;
    let claims = fragment.claims().map_err(hotfold_records::Error::from)?;
    let bytes = files.output.read(fragment.span).or_break(fragment.span.start, Rule::Misplaced)?;
    if fragment.function == Addr(0) {
        return claims.iter().try_for_each(|claim| routines::check(positions, claim)).map(|()| 0);
    }
    let entries = unwinding.entries(fragment)?;
    let mut checker = Checker {
        files,
        positions,
        counters: layout.counters,
        span: fragment.span,
        bytes,
        claims: &claims,
        directory: Directory::new(&claims, |claim| claim.span.start),
        rows: RowCheck::new(unwinding, entries, files.isa.conventions().dwarf_stack_pointer)?,
        handlers: entries.map(|entries| Handlers::new(&files, entries)).transpose()?.flatten(),
        flags: Flags::default(),
        last_branch: None,
        inlined_at: None,
        depth: 0,
        has_exclusive_store: false,
        insns: Vec::new(),
        compared: 0,
    };
    for (index, claim) in claims.iter().enumerate() {
        if let Some(expected) = checker.claim(claim)? {
            let next = claims.get(index + 1).or_break(claim.span.start, Rule::RunsOff)?;
            positions.require_claim(claim.span.start, next, checker.here(expected))?;
        }
    }
    if checker.has_exclusive_store {
        reservations::check(&files, &claims)?;
    }
    Ok(checker.compared)
}

/// The position of the original at which control falls out of a claim's end, if it can.
type FallsTo = Option<Addr>;

struct Checker<'a> {
    files: Files<'a>,
    positions: &'a Positions<'a>,
    counters: Span,
    span: Span,
    bytes: &'a [u8],
    claims: &'a [Claim],
    directory: Directory,
    rows: RowCheck<'a>,
    handlers: Option<Handlers<'a>>,
    flags: Flags,
    last_branch: Option<Insn>,
    /// Of the claim in hand, and after it of where it falls to.
    inlined_at: Option<Addr>,
    depth: u32,
    has_exclusive_store: bool,
    /// A buffer for decoding.
    insns: Vec<Insn>,
    compared: usize,
}

impl<'a> Checker<'a> {
    fn claim(&mut self, claim: &Claim) -> Result<FallsTo, Error> {
        let at = claim.span.start;
        require(!claim.span.is_empty(), at, Rule::Misplaced)?;
        (self.inlined_at, self.depth) = (claim.inlined_at, claim.depth);
        self.require_room_for_a_frame(at)?;
        let bytes = &self.bytes[(at - self.span.start) as usize..][..claim.span.len() as usize];
        let new = Loaded { addr: at, bytes };
        match claim.kind {
            ClaimKind::Copy => self.copy(claim.of, new),
            ClaimKind::Call if claim.depth > 0 => self.framed_call(claim.of, new),
            ClaimKind::Slot => self.slot(claim.of, new),
            ClaimKind::Rewritten | ClaimKind::Guard if claim.depth > 0 => {
                Err(Error::Broken { at, rule: Rule::Inlined })
            }
            ClaimKind::Rewritten => self.rewritten(claim.of, new),
            ClaimKind::Call => self.call(claim.of, new),
            ClaimKind::Guard => self.guard(claim.of, new),
            ClaimKind::Lookup | ClaimKind::Counter | ClaimKind::TargetProbe if claim.inlined_at.is_some() => {
                Err(Error::Broken { at, rule: Rule::Inlined })
            }
            ClaimKind::Lookup => self.lookup(claim.of, new),
            ClaimKind::Branch => self.branch(claim.of, new),
            ClaimKind::Jump => self.jump(claim.of, new),
            ClaimKind::Padding | ClaimKind::Landmark => self.padding(claim.of, new),
            ClaimKind::Counter => self.counter(claim.of, new),
            ClaimKind::TargetProbe => self.probe(claim.of, new),
            ClaimKind::Recorder | ClaimKind::Startup => Err(Error::Broken { at, rule: Rule::Unsupported }),
        }
    }

    fn copy(&mut self, of: Addr, new: Loaded) -> Result<FallsTo, Error> {
        let original = Span::sized(of, new.bytes.len() as u64);
        let old_bytes = self.files.input.read(original).or_break(new.addr, Rule::Instruction)?;
        let mut insns = std::mem::take(&mut self.insns);
        insns.clear();
        self.files.isa.decode(old_bytes, of, &mut insns);
        self.files.revise(&mut insns);
        for old in &insns {
            let offset = old.addr - of;
            let range = offset as usize..offset as usize + usize::from(old.len);
            let copy = Loaded { addr: new.addr + offset, bytes: &new.bytes[range.clone()] };
            let movable = !matches!(old.flow, Flow::Jump | Flow::Branch | Flow::Invalid)
                && (self.inlined_at.is_none() || old.flow == Flow::Next);
            let found = self.files.check.copy(old, &old_bytes[range], copy).filter(|_| movable);
            if self.inlined_at.is_some() {
                self.rows_of(span(copy), old.addr, &[])?;
            }
            self.same_effect(old, span(copy), found.or_break(copy.addr, Rule::Instruction)?)?;
        }
        if self.inlined_at.is_none() {
            self.rows.copy(original, new.addr)?;
        }
        // Nothing gets to the trap after a return, and so nothing beyond it.
        let is_unreached =
            matches!(&insns[..], [.., before, last] if falls_to(before).is_none() && last.flow == Flow::Trap);
        let falls_to = insns.last().and_then(falls_to).filter(|_| !is_unreached);
        self.insns = insns;
        Ok(falls_to)
    }

    fn rewritten(&mut self, of: Addr, new: Loaded) -> Result<FallsTo, Error> {
        let old = self.files.old_insn(of).or_break(new.addr, Rule::Instruction)?;
        let stub = self
            .files
            .check
            .rewritten(&old, self.files.old_code(of).bytes, new)
            .or_break(new.addr, Rule::Instruction)?;
        self.added(of, new, &stub)?;
        self.same_effect(&old, span(new), stub.target)?;
        Ok(falls_to(&old))
    }

    fn lookup(&mut self, of: Addr, new: Loaded) -> Result<FallsTo, Error> {
        let end = lookups::check(self.positions, of, new)?;
        self.rows_of(span(new), of, &[])?;
        Ok(Some(end))
    }

    /// Checks what surrounds the operation of `old`, which the code at `new` performs on `target`.
    fn same_effect(&mut self, old: &Insn, new: Span, target: Addr) -> Result<(), Error> {
        self.compared += 1;
        self.has_exclusive_store |= old.role == Role::Commits;
        if old.flow == Flow::Call {
            self.successor(new.start, target, old.target)?;
        } else {
            require(target == old.target, new.start, Rule::Reference { found: target, expected: old.target })?;
        }
        self.step_inlined(new.start, old)?;
        self.handler(self.inlined_at.map_or(old.span(), |call| Span::sized(call, 1)), new)?;
        self.flags.pass(old)
    }

    /// Requires that an exception at `new` is handled as one at `old`.
    fn handler(&mut self, old: Span, new: Span) -> Result<(), Error> {
        if let Some(handlers) = &mut self.handlers
            && let Some((found, expected)) = handlers.instruction(old, new)?
        {
            self.reaches(new.start, found, Position::at(expected))?;
            self.positions.require_marker(new.start, found, expected)?;
        }
        Ok(())
    }

    /// Inlined code has the row of its call, and on top of that any frame of its own.
    fn rows_of(&mut self, new: Span, of: Addr, stack_depths: &[(Addr, u32)]) -> Result<(), Error> {
        match self.inlined_at {
            Some(call) if self.depth > 0 => self.rows.framed(new, call, self.here(of), stack_depths),
            call => self.rows.stub(new, call.unwrap_or(of), stack_depths),
        }
    }

    fn here(&self, addr: Addr) -> Position {
        Position { addr, inlined_at: self.inlined_at, depth: self.depth }
    }

    fn branch(&mut self, of: Addr, new: Loaded) -> Result<FallsTo, Error> {
        let old = self.files.old_insn(of).filter(|old| old.flow == Flow::Branch);
        let old = old.or_break(new.addr, Rule::Instruction)?;
        let toggle = self.files.kernel.and_then(|sites| sites.toggle(&self.files, of, new));
        let branch = toggle.unwrap_or_else(|| self.files.check.branch(self.files.old_code(of), new));
        let branch = branch.or_break(new.addr, Rule::Instruction)?;
        let (taken, not_taken) = if branch.inverted { (old.end(), old.target) } else { (old.target, old.end()) };
        self.require_inlinable(new.addr, &old)?;
        (self.compared, self.last_branch) = (self.compared + 1, Some(old));
        self.successor(new.addr, branch.target, taken)?;
        self.rows_of(span(new), of, &[])?;
        self.flags.pass(&old)?;
        self.flags.branch_to(&self.files, taken)?;
        Ok(Some(not_taken))
    }

    fn jump(&mut self, of: Addr, new: Loaded) -> Result<FallsTo, Error> {
        let jump = self.files.new_jump(new.addr).filter(|jump| jump.end == span(new).end);
        if jump.is_none() && self.inlined_at.is_none() {
            self.require_bypass(of, new, false)?;
            return self.rows_of(span(new), of, &[]).map(|()| None);
        }
        let Jump { target, far, .. } = jump.or_break(new.addr, Rule::Instruction)?;
        self.successor(new.addr, target, of)?;
        far.iter().try_for_each(|far| registers::check_far(&self.files, new.addr, far, of))?;
        // Every cycle has a step backwards. One that leaves the fragment may come back by any way.
        if !Span::new(span(new).end, self.span.end).contains(target) {
            self.positions.require_progress(new.addr, target, self.here(of))?;
        }
        // A side of a branch that leads to another function keeps the branch's row.
        let branch = self.last_branch.filter(|branch| branch.target == of && !self.rows.is_own(of) && self.depth == 0);
        self.rows_of(span(new), branch.map_or(of, |branch| branch.addr), &[])?;
        self.flags.jump_to(&self.files, of)?;
        Ok(None)
    }

    fn padding(&mut self, of: Addr, new: Loaded) -> Result<FallsTo, Error> {
        self.insns.clear();
        self.files.isa.decode(new.bytes, new.addr, &mut self.insns);
        let idle = self.insns.iter().all(|insn| insn.role == Role::Nop && insn.flow == Flow::Next);
        require(idle, new.addr, Rule::Instruction)?;
        self.rows_of(span(new), of, &[])?;
        Ok(Some(of))
    }

    fn counter(&mut self, of: Addr, new: Loaded) -> Result<FallsTo, Error> {
        let is_counter =
            |word: Addr| self.counters.covers(Span::sized(word, COUNTER_SIZE)) && word.0.is_multiple_of(COUNTER_SIZE);
        let stub = self.files.check.counter(new).filter(|stub| is_counter(stub.target));
        self.stub(of, new, &stub.or_break(new.addr, Rule::Counter)?)
    }

    fn probe(&mut self, of: Addr, new: Loaded) -> Result<FallsTo, Error> {
        let is_indirect =
            self.files.old_insn(of).is_some_and(|old| matches!(old.flow, Flow::IndirectCall | Flow::IndirectJump));
        let is_recorder = |addr| self.positions.claim_at(addr).is_some_and(|claim| claim.kind == ClaimKind::Recorder);
        let stub = self.files.check.probe(self.files.old_code(of), new).filter(|stub| is_recorder(stub.target));
        self.stub(of, new, &stub.filter(|_| is_indirect).or_break(new.addr, Rule::Probe)?)
    }

    /// Code that stands for `of`, and falls through to more that does.
    fn stub(&mut self, of: Addr, new: Loaded, stub: &Stub) -> Result<FallsTo, Error> {
        self.added(of, new, stub).map(|()| Some(of))
    }

    fn added(&mut self, of: Addr, new: Loaded, stub: &Stub) -> Result<(), Error> {
        if stub.changes_flags {
            self.flags.changed_by(new.addr);
        }
        self.rows_of(span(new), of, &stub.stack_depths)
    }

    fn successor(&self, at: Addr, found: Addr, expected: Addr) -> Result<(), Error> {
        self.reaches(at, found, self.here(expected))
    }

    /// As [`Positions::require_position`], and quicker for the claims that are decoded already.
    fn reaches(&self, at: Addr, found: Addr, expected: Position) -> Result<(), Error> {
        if !self.span.contains(found) {
            return self.positions.require_position(at, found, expected);
        }
        let index = self.directory.last_up_to(self.claims, found, |claim| claim.span.start);
        let index = index.filter(|&index| self.claims[index].span.start == found);
        let index = index.or_break(at, Rule::Successor { found, expected: expected.addr })?;
        self.positions.require_claim(at, &self.claims[index], expected)
    }
}

fn span(code: Loaded) -> Span {
    Span::sized(code.addr, code.bytes.len() as u64)
}

/// A signal handler may resume after a trap.
fn falls_to(insn: &Insn) -> FallsTo {
    (insn.continues() || insn.flow == Flow::Trap).then(|| insn.end())
}
