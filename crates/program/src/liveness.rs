//! Where each flag, and each register that added code may borrow, is live. Added code changes only what is dead.
//!
//! The ABI lets flags and scratch registers die at a call or a return, but assembly passes them both ways:
//!
//! ```text
//! pass:  stc                take:  setc al        The carry is live at the entry of `take`. Its address is taken,
//!        call rdi                  ret            so the carry is live before every indirect call and jump.
//! ```
//!
//! So liveness is solved over the whole file, without calling contexts, and the ABI is believed only of other files.
//! A *unit* is a function, or code between functions. Units exchange four facts, which only ever grow: what is live
//! at each entry of a unit, after its returns, wherever a pointer may lead, and after any call through a pointer.
//!
//! Compiled code nearly always sets a flag just before it reads it, so few units have anything to tell the others.
//! The scan marks the instructions at which a straight line of code needs a value, and only a unit that can be entered
//! at such a mark is solved at first. Others follow when a fact that they use grows.

use std::cell::LazyCell;
use std::collections::BTreeSet;

use hotfold_base::{Addr, Span};
use hotfold_isa::{Flow, Insn, Locations};
use rayon::prelude::*;

use crate::{Body, Liveness, Program, Xref, XrefKind, discover};

/// What solving one unit shows.
#[derive(Default)]
struct Facts {
    entries: Vec<(Addr, Locations)>,
    /// Code that the unit calls or jumps to, with what must be live after that code returns.
    returns: Vec<(Addr, Locations)>,
    pointers: Locations,
    pointer_returns: Locations,
}

impl Liveness {
    pub(crate) fn solve(program: &Program) -> Self {
        let is_run_into = |gap: Span| {
            let before = program.function_at(gap.start.offset(-1));
            before.is_some_and(|id| program.functions[id].traits.runs_off_its_end) && !program.is_filler(gap)
        };
        let gaps =
            discover::gaps(program).into_iter().filter(|&gap| !program.xrefs_in(gap).is_empty() || is_run_into(gap));
        let mut units: Vec<_> = program.functions.iter().map(|function| function.span).chain(gaps).collect();
        units.sort();
        let mut liveness = Self { returns: vec![Locations::NONE; units.len()], units, ..Self::default() };
        let calls = LazyCell::new(|| direct_calls(program));
        let all = 0..liveness.units.len();
        let mut pending: BTreeSet<_> =
            all.clone().into_par_iter().filter(|&unit| is_seed(program, liveness.units[unit])).collect();

        while !pending.is_empty() {
            let solved: Vec<_> = pending.par_iter().map(|&unit| liveness.facts(program, unit)).collect();
            let shared = (liveness.pointers, liveness.pointer_returns);
            pending.clear();
            for facts in solved {
                for (entry, live) in facts.entries {
                    if liveness.entries.entry(entry).or_default().grow(live) {
                        let xrefs = program.xrefs_in(Span::sized(entry, 1)).iter();
                        let jumps = xrefs.map(|it| program.table_owner(it.source).unwrap_or(it.source));
                        let calls = if program.declared_starts.contains(&entry) { &calls[..] } else { &[] };
                        let callers = Span::sized(entry, 1).select(calls, |call| call.0).iter().map(|call| call.1);
                        let users = jumps.chain(callers).chain([entry.offset(-1)]);
                        pending.extend(users.filter_map(|user| liveness.unit_at(user)));
                    }
                }
                for (callee, live) in facts.returns {
                    let unit = liveness.unit_at(callee);
                    pending.extend(unit.filter(|&unit| liveness.returns[unit].grow(live)));
                }
                liveness.pointers.grow(facts.pointers);
                liveness.pointer_returns.grow(facts.pointer_returns);
            }
            if shared != (liveness.pointers, liveness.pointer_returns) {
                pending.extend(all.clone());
            }
        }
        liveness
    }

    /// What may be live before an indirect call, or before an indirect jump that leaves its function.
    pub fn through_pointers(&self) -> Locations {
        self.pointers | self.pointer_returns
    }

    /// Whether anything may be live at the start of the function at `addr`.
    pub fn needs_a_value_at(&self, program: &Program, addr: Addr) -> bool {
        !self.on_entry(program, addr).is_empty()
    }

    /// What is live before each instruction of `body`.
    pub fn in_body(&self, program: &Program, body: &Body) -> Vec<Locations> {
        self.before_each(program, body.span, &body.insns)
    }

    /// What is live after the return at `addr`.
    pub(crate) fn after_return(&self, program: &Program, addr: Addr) -> Locations {
        self.unit_at(addr).map_or(Locations::ALL, |unit| self.after_returns(program, self.units[unit]))
    }

    fn unit_at(&self, addr: Addr) -> Option<usize> {
        Span::find(&self.units, addr, |&unit| unit)
    }

    /// What is live where control arrives at `addr` from another unit.
    fn on_entry(&self, program: &Program, addr: Addr) -> Locations {
        match program.import_at(addr) {
            Some(import) if import.may_be_own => self.pointers - program.veneer_registers.into(),
            Some(_) => Locations::NONE,
            None => self.entries.get(&addr).copied().unwrap_or_default(),
        }
    }

    fn after_returns(&self, program: &Program, unit: Span) -> Locations {
        let is_pointed_at = || program.xrefs_in(unit).iter().any(|xref| xref.kind.is_value());
        let own = self.unit_at(unit.start).map_or(Locations::NONE, |unit| self.returns[unit]);
        if !self.pointer_returns.is_empty() && is_pointed_at() { own | self.pointer_returns } else { own }
    }

    /// Spreads liveness backwards from each instruction to those that can run just before it. A set grows at most once
    /// for each location, so the time is linear.
    fn before_each(&self, program: &Program, unit: Span, insns: &[Insn]) -> Vec<Locations> {
        let index_of = |addr| insns.binary_search_by_key(&addr, |insn: &Insn| insn.addr).ok();
        let function = program.function_at(unit.start).map(|id| &program.functions[id]);
        let returns = self.after_returns(program, unit);
        let cases = function.iter().flat_map(|function| &function.switches.tables).flat_map(|table| &table.targets);
        let foreign_cases = cases.filter(|&&case| !unit.contains(case)).map(|&case| self.on_entry(program, case));
        let computed = foreign_cases.fold(self.pointers | returns, |all, case| all | case);

        let (mut live, mut jumps, mut indirect) = (vec![Locations::NONE; insns.len()], Vec::new(), Vec::new());
        let mut pending = Vec::with_capacity(insns.len());
        for (index, insn) in insns.iter().enumerate() {
            let inner = insn.destination().filter(|&target| unit.contains(target)).and_then(index_of);
            jumps.extend(inner.map(|target| (target, index)));
            indirect.extend((insn.flow == Flow::IndirectJump).then_some(index));
            let mut after = match insn.flow {
                Flow::Jump | Flow::Branch | Flow::Call if inner.is_none() => {
                    match self.on_entry(program, insn.target) {
                        stub if insn.flow != Flow::Call && program.import_at(insn.target).is_some() => stub | returns,
                        entry => entry,
                    }
                }
                Flow::IndirectJump => computed,
                Flow::IndirectCall => self.pointers,
                // A return may be used to jump through a pointer.
                Flow::Return => returns | self.pointers.flags.into(),
                _ => Locations::NONE,
            };
            if insn.end() == unit.end && passes_through(program, insn) {
                after = after | self.on_entry(program, unit.end);
            }
            pending.push((index, after));
        }
        jumps.sort_unstable();

        let mut at_computed_targets = Locations::NONE;
        while let Some((index, after)) = pending.pop() {
            if !live[index].grow(program.live_before(&insns[index], after)) {
                continue;
            }
            let before = index.checked_sub(1).filter(|&before| passes_through(program, &insns[before]));
            let jumps = jumps[jumps.partition_point(|jump| jump.0 < index)..].iter().take_while(|jump| jump.0 == index);
            let may_be_computed = !indirect.is_empty()
                && (function.is_none_or(|function| function.opaque) && before.is_none()
                    || program.xrefs_in(Span::sized(insns[index].addr, 1)).iter().any(|it| it.kind.is_value()));
            let computed = if may_be_computed && at_computed_targets.grow(live[index]) { &indirect[..] } else { &[] };
            let sources = before.into_iter().chain(jumps.map(|jump| jump.1)).chain(computed.iter().copied());
            pending.extend(sources.map(|source| (source, live[index])));
        }
        live
    }

    fn facts(&self, program: &Program, unit: usize) -> Facts {
        let (unit, mut facts) = (self.units[unit], Facts::default());
        let function = program.function_at(unit.start).map(|id| &program.functions[id]);
        let insns = instructions(program, unit);
        let (live, returns) = (self.before_each(program, unit, &insns), self.after_returns(program, unit));
        let targets: BTreeSet<_> = insns.iter().filter_map(Insn::destination).collect();
        for (index, insn) in insns.iter().enumerate() {
            let after = live.get(index + 1).copied().unwrap_or_default();
            let leaves = |target: Addr| insn.flow == Flow::Call || !unit.contains(target);
            let expected = if insn.is_call() { after } else { returns };
            match insn.destination() {
                _ if expected.is_empty() => {}
                Some(target) if !leaves(target) || program.no_return.contains(&target) => {}
                Some(target) => match program.import_at(target) {
                    Some(import) if import.may_be_own => _ = facts.pointer_returns.grow(expected),
                    Some(_) => {}
                    None => facts.returns.push((target, expected)),
                },
                None if matches!(insn.flow, Flow::IndirectCall | Flow::IndirectJump) => {
                    facts.pointer_returns.grow(expected);
                }
                _ if insn.end() == unit.end && insn.flow == Flow::Next => facts.returns.push((unit.end, expected)),
                _ => {}
            }
            if live[index].is_empty() {
                continue;
            }
            let xrefs = program.xrefs_in(Span::sized(insn.addr, 1));
            if index == 0 || !xrefs.is_empty() {
                facts.entries.push((insn.addr, live[index]));
            }
            // A number that equals an inner address by chance is no pointer, unless nothing else explains that code.
            let is_unexplained = index == 0 || !insns[index - 1].continues() && !targets.contains(&insn.addr);
            let is_pointer = |xref: &Xref| {
                let is_a_guess = !program.image.position_independent && xref.kind != XrefKind::Address;
                xref.kind.is_value() && program.table_owner(xref.source).is_none() && (is_unexplained || !is_a_guess)
            };
            if xrefs.iter().any(is_pointer) && (function.is_some() || runs_as_code(&insns[index..])) {
                facts.pointers.grow(live[index]);
            }
        }
        let cases = function.iter().flat_map(|function| &function.switches.tables).flat_map(|table| &table.targets);
        facts
            .returns
            .extend(cases.filter(|&&case| !returns.is_empty() && !unit.contains(case)).map(|&to| (to, returns)));
        facts
    }
}

/// Whether a value that is live after `insn` may be the one from before it. A function of this file accounts for that
/// itself, but one in another file may keep more than it must, as the resolver of a TLS descriptor does.
fn passes_through(program: &Program, insn: &Insn) -> bool {
    match insn.flow {
        Flow::Call => program.import_at(insn.target).is_some_and(|stub| !program.no_return.contains(&stub.stub)),
        Flow::Next | Flow::Branch | Flow::IndirectCall | Flow::Trap => true,
        Flow::Jump | Flow::IndirectJump | Flow::Return | Flow::Invalid => false,
    }
}

/// Whether the straight line that starts with `insns` ends as code does. Tables between functions seldom do.
fn runs_as_code(insns: &[Insn]) -> bool {
    let end = insns.iter().find(|insn| !insn.continues());
    end.is_some_and(|end| matches!(end.flow, Flow::Return | Flow::Jump | Flow::IndirectJump))
}

/// Whether some value may be live where control enters `unit`, or comes back to it, before any fact is known.
fn is_seed(program: &Program, unit: Span) -> bool {
    let is_marked = |xref: &Xref| program.needs_a_value.contains(xref.target);
    program.function_at(unit.start).is_none_or(|id| program.functions[id].traits.has_marked_join)
        || program.xrefs_in(unit).iter().any(is_marked)
}

fn instructions(program: &Program, unit: Span) -> Vec<Insn> {
    if program.function_at(unit.start).is_some() { program.decode(unit) } else { discover::decode_gap(program, unit) }
}

/// Each direct call's target and address, sorted. The xrefs leave most of these out.
fn direct_calls(program: &Program) -> Vec<(Addr, Addr)> {
    let insns = program.functions.par_iter().flat_map_iter(|function| program.decode(function.span));
    let mut calls: Vec<_> = insns.filter(|insn| insn.flow == Flow::Call).map(|call| (call.target, call.addr)).collect();
    calls.par_sort_unstable();
    calls
}

/// Marks the instructions at which the straight line that follows needs a value from before. Returns whether a mark
/// lies where control joins: at the start, after a call, or at the target of a jump.
pub(crate) fn mark_straight_lines(program: &Program, insns: &[Insn]) -> bool {
    let (mut live, mut marked, mut is_joined) = (Locations::NONE, Vec::new(), false);
    for insn in insns.iter().rev() {
        is_joined |= insn.is_call() && !live.is_empty();
        live = program
            .live_before(insn, if !live.is_empty() && passes_through(program, insn) { live } else { Locations::NONE });
        marked.extend((!live.is_empty()).then_some(insn.addr));
    }
    program.needs_a_value.mark(marked.into_iter());
    let own =
        insns.first().zip(insns.last()).map_or(Span::default(), |(first, last)| Span::new(first.addr, last.end()));
    let is_marked = |target: Addr| own.contains(target) && program.needs_a_value.contains(target);
    is_joined || !live.is_empty() || insns.iter().filter_map(Insn::destination).any(is_marked)
}

impl Program<'_> {
    /// Whether a flag or a veneer register is live where one of the tables of `body` leads.
    pub fn has_case_with_flags(&self, body: &Body) -> bool {
        let mut cases = self.functions[body.id].switches.tables.iter().flat_map(|table| &table.targets).peekable();
        let live = if cases.peek().is_some() { self.liveness().in_body(self, body) } else { Vec::new() };
        cases.any(|case| body.insns.binary_search_by_key(case, |insn| insn.addr).is_ok_and(|at| !live[at].is_empty()))
    }

    /// Solved when it is first asked for.
    pub fn liveness(&self) -> &Liveness {
        self.liveness.get_or_init(|| Liveness::solve(self))
    }

    /// Of the flags and the veneer registers. A trap shows every register to its handler, which is no use of them.
    #[inline]
    fn live_before(&self, insn: &Insn, after: Locations) -> Locations {
        let tracked = self.veneer_registers;
        let mut live = (after - insn.flags.overwrites.into()) | insn.flags.reads.into();
        if !tracked.is_empty() && insn.flow != Flow::Trap {
            let effect = self.isa.effect(insn, self.image.bytes_from(insn.addr));
            live = (live - effect.writes.into()) | Locations::from(effect.reads.within(tracked));
        }
        live
    }
}
