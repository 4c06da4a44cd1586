//! Proves that new code does what the original does, by running both on symbolic values.
//!
//! The witness names *cut points*, where the machine has the state that the original has at some address. From each,
//! every path of the new code is followed to the next ones. The original must make the same accesses to memory on the
//! way, and arrive in the same state but for what is dead. By induction the two then agree for ever.
//!
//! ```text
//! new code                       original         what the proof sees
//! A:  cmp  [rdi], f              call [rdi]       the original's next load, and a branch on "it equals f"
//!     jne  B                                      if not: still at the call, and the flags are dead     => B
//! C:  mov  eax, [rsi]            f: mov eax, [rsi]    if so: at `f`, with a call made that the new code lacks  => C
//!     jmp  D                        ret           the same load, then back after the call              => D
//! ```
//!
//! No rule here knows what made the code. A new pass needs a new one only if it claims a new kind of state.

mod arrival;
mod context;
mod footprint;
mod lockstep;
mod memory;
mod original;
mod path;
mod saves;
mod segment;
mod step;
mod subroutine;
mod switch;
mod unwind_data;
mod unwinding;

use hotfold_base::{Addr, Span};
use hotfold_isa::Locations;
use hotfold_isa::effects::Effects;
use hotfold_records::{CutPoint, Purpose, WitnessedFragment};
use rustc_hash::FxHashMap;

pub(crate) use self::context::Context;
use self::original::Original;
pub(crate) use self::subroutine::Subroutine;
use self::unwind_data::UnwindData;
use crate::cut_points::Origin;
use crate::identity::reads_return_address;
use crate::liveness::Liveness;
use crate::symbolic::Terms;
use crate::{Error, Require, Rule, require};

#[derive(Default)]
pub(crate) struct Proved {
    pub instructions: usize,
    /// The ways from one place to another on which the original does nothing. They must form no cycle.
    pub stutters: Vec<(Addr, Addr)>,
}

/// Proves one stretch of new bytes: a fragment, or an edit.
pub(crate) struct Prover<'a> {
    context: &'a Context<'a>,
    span: Span,
    /// The original function, as far as its unwind entry goes.
    function: Span,
    cut_points: Vec<CutPoint>,
    unwind: Option<UnwindData<'a>>,

    /// Where the segment in hand starts.
    start: Addr,
    steps_left: u64,
    terms: Terms,
    original: Original<'a>,
    effects: Effects,
    scratch: [Effects; 2],

    /// What each return address stands for, and those that are yet to be proved.
    return_addresses: FxHashMap<Addr, Addr>,
    returns: Vec<(Addr, Addr)>,
    /// Each call of the original, with a call that stands for it.
    calls: Vec<(Addr, Addr)>,
    /// From an instruction, control goes to a place, where the original goes to another in the same state.
    edges: Vec<(Addr, Addr, Addr)>,
    stutters: Vec<(Addr, Addr)>,
    instructions: usize,
}

impl<'a> Prover<'a> {
    pub fn new(context: &'a Context<'a>) -> Self {
        let (span, function, cut_points, unwind, start, steps_left, effects, scratch) = Default::default();
        let (return_addresses, returns, calls, edges, stutters, instructions) = Default::default();
        let (terms, original) = (Terms::default(), Original::new(context));
        Self {
            context,
            span,
            function,
            cut_points,
            unwind,
            start,
            steps_left,
            terms,
            original,
            effects,
            scratch,
            return_addresses,
            returns,
            calls,
            edges,
            stutters,
            instructions,
        }
    }

    pub fn fragment(mut self, fragment: &WitnessedFragment) -> Result<Proved, Error> {
        let (files, span) = (self.context.files, fragment.span);
        (self.span, self.cut_points) = (span, fragment.cut_points().map_err(hotfold_records::Error::from)?);
        if fragment.purpose == Purpose::Copy
            && let Some(entries) = self.context.unwinding.entries(fragment)?
        {
            (self.function, self.unwind) =
                (entries.old.span, Some(UnwindData::read(&files, entries, &mut self.original.rows)?));
        }
        for index in 0..self.cut_points.len() {
            let point = self.cut_points[index].clone();
            // Only a veneer, like a linker's, may lack the unwind entry of the code that it stands for.
            let is_described = || self.context.unwinding.old.covering(point.inlined_at.unwrap_or(point.addr)).is_some();
            let is_first_of_a_copy = index == 0 && fragment.purpose == Purpose::Copy;
            require(self.unwind.is_some() || !is_first_of_a_copy || !is_described(), span.start, Rule::UnwindEntry)?;
            self.prove(span.start + point.offset.into(), point.into())?;
        }
        self.check_call_sites()?;
        Ok(self.proved())
    }

    /// One call must keep one return address, if its callee looks at that.
    fn check_call_sites(&mut self) -> Result<(), Error> {
        let files = self.context.files;
        self.calls.sort_unstable();
        self.calls.dedup();
        self.calls.chunk_by(|left, right| left.0 == right.0).filter(|copies| copies.len() > 1).try_for_each(|copies| {
            let callee = files.old_insn(copies[0].0).and_then(|call| call.destination());
            require(callee.is_none_or(|callee| !reads_return_address(&files, callee)), copies[1].1, Rule::CallSite)
        })
    }

    /// Proves an edit of the old code against what it has overwritten.
    pub fn edit(&mut self, span: Span) -> Result<(), Error> {
        self.reset(span);
        self.prove(span.start, Origin::at(span.start))
    }

    /// Proves that to go to `found` is as good as to go to the original's `expected`. `at` is what leads there.
    pub fn edge(&mut self, at: Addr, found: Addr, expected: Addr) -> Result<(), Error> {
        self.reset(Span::default());
        self.stutters.push((at, found));
        self.check_edge(at, found, expected)
    }

    fn reset(&mut self, span: Span) {
        self.span = span;
        self.returns.clear();
        self.edges.clear();
    }

    pub fn proved(self) -> Proved {
        Proved { instructions: self.instructions, stutters: self.stutters }
    }

    /// Proves the segment at `start`, and those that its calls return to.
    fn prove(&mut self, start: Addr, origin: Origin) -> Result<(), Error> {
        self.start = start;
        match origin == Origin::at(origin.addr) {
            true => self.lockstep(start, origin.addr)?,
            false => self.segment(start, &origin, false)?,
        }
        while let Some((new, old)) = self.returns.pop() {
            self.start = new;
            self.lockstep(new, old)?;
        }
        self.check_edges_beyond(0)
    }

    /// Proves the pending edges, but for the first `count`.
    fn check_edges_beyond(&mut self, count: usize) -> Result<(), Error> {
        while self.edges.len() > count
            && let Some((at, found, expected)) = self.edges.pop()
        {
            self.check_edge(at, found, expected)?;
        }
        Ok(())
    }

    fn check_edge(&mut self, at: Addr, found: Addr, expected: Addr) -> Result<(), Error> {
        let goal = self.origin_at(at, found)?;
        if goal == Origin::at(expected) {
            return Ok(());
        }
        // The original may have jumps, no-ops or a call to get through. Whatever led here has advanced, or is on record.
        let state = self.original.start(&mut self.terms, &Origin::at(expected), found, true);
        self.arrive(&path::Path::new(state.or_break(at, Rule::Witness)?, at), found)
    }

    /// Takes on the proof of the code after `call`.
    fn return_to(&mut self, call: Span, old: Addr) -> Result<(), Error> {
        if self.next_cut_point(call.end) == call.end {
            self.edges.push((call.start, call.end, old));
            return Ok(());
        }
        let known = self.return_addresses.insert(call.end, old);
        self.returns.extend(known.is_none().then_some((call.end, old)));
        require(known.is_none_or(|known| known == old), call.start, Rule::Witness)
    }

    /// The first at or after `addr`, or else the end.
    fn next_cut_point(&self, addr: Addr) -> Addr {
        let next = self.cut_points.partition_point(|point| self.span.start + point.offset.into() < addr);
        self.cut_points.get(next).map_or(self.span.end, |point| self.span.start + point.offset.into())
    }

    /// What `found` stands for, when control goes there from `at`.
    fn origin_at(&self, at: Addr, found: Addr) -> Result<Origin, Error> {
        let own = self.cut_points.binary_search_by_key(&found, |point| self.span.start + point.offset.into());
        match own {
            Ok(index) => Ok(self.cut_points[index].clone().into()),
            Err(_) => self.context.cut_points.require_origin(at, found),
        }
    }

    fn is_same_place(&self, addr: Addr, goal: Addr) -> bool {
        let is_foreign = !self.function.contains(addr) || !self.function.contains(goal);
        addr == goal || is_foreign && self.context.identical.are_alike(addr, goal) || self.idles_to(goal, addr)
    }

    /// Whether the original has only a few no-ops from `start` to `end`. New code may go back to run those again.
    fn idles_to(&self, start: Addr, end: Addr) -> bool {
        const MOST_BYTES: u64 = 16;
        let past = |&addr: &Addr| {
            let mut effects = Effects::default();
            let is_idle = self.context.files.lift_old(addr, &mut effects) && effects.ops.is_empty();
            is_idle.then(|| addr + effects.len.into()).filter(|&next| next <= end)
        };
        Span::sized(start, MOST_BYTES).contains(end) && std::iter::successors(Some(start), past).any(|addr| addr == end)
    }

    /// `search` gives those of the `differing` locations that the original reads.
    fn require_dead(
        &self,
        at: Addr,
        differing: Locations,
        search: impl Fn(&Liveness) -> Locations,
    ) -> Result<(), Error> {
        let live = self.context.liveness.as_ref().filter(|_| !differing.is_empty()).map_or(differing, search);
        require(live.flags.is_empty(), at, Rule::LiveFlags)?;
        require(live.registers.is_empty(), at, Rule::LiveRegister)
    }
}
