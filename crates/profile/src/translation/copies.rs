//! Translation through the address map of an output.
//!
//! A sample needs only a look-up. A branch record is replayed on the original, because the two programs take different
//! branches on the same path:
//!
//! ```text
//! original                 copy                     recorded      translated
//! a:  je c                 a': jne b'               a' runs on    a -> c is taken
//! b:  ...                  c': ...                  to c'
//! c:  ...                  b': ...
//! ```
//!
//! Cost: a fragment's map is decoded when a record first falls in it. A replay crosses at most [`MAX_SKIPPED`] instructions
//! that the copy left out.

use std::cell::OnceCell;
use std::collections::VecDeque;

use hotfold_base::{Addr, Span};
use hotfold_formats::{OUTSIDE, Tally};
use hotfold_isa::effects::Effects;
use hotfold_isa::{Flow, Insn, Role, Source};
use hotfold_program::Program;
use hotfold_records::{AddressMap, EditKind, Run, RunKind};

/// The most instructions in a row that a copy is taken to have left out: jumps, no-ops, inlined calls and returns, saves,
/// moves, and tests that a constant decides.
const MAX_SKIPPED: usize = 48;
const LONGEST_INSTRUCTION: u64 = 16;

/// `tally` was recorded on an output with this `map`, whose original is `program`.
pub fn from_copies(tally: &Tally, map: &AddressMap, program: &Program) -> Tally {
    let table = Table { map, program, decoded: vec![OnceCell::new(); map.fragments.len()] };
    let mut result = Tally::default();
    result.samples.add_mapped(&tally.samples, |addr| table.original(addr));
    result.frames.add_mapped(&tally.frames, |(site, running)| {
        let function = table.fragment_at(running).map(|index| map.fragments[index].function);
        Some((table.original(site)?, function.unwrap_or(running)))
    });
    for ((from, to), count) in tally.branches.sorted() {
        table.branch(from, to).into_iter().for_each(|step| step.add_to(&mut result, count));
    }
    for ((first, last), count) in tally.runs.sorted() {
        table.run(first, last).into_iter().for_each(|step| step.add_to(&mut result, count));
    }
    result
}

/// What the original would have recorded.
#[derive(Clone, Copy)]
enum Step {
    Branch(Addr, Addr),
    Run(Addr, Addr),
}

impl Step {
    fn add_to(self, tally: &mut Tally, count: u64) {
        match self {
            Self::Branch(from, to) => tally.branches.add((from, to), count),
            Self::Run(first, last) => tally.runs.add((first, last), count),
        }
    }
}

struct Table<'a> {
    map: &'a AddressMap<'a>,
    program: &'a Program<'a>,
    /// The runs of each fragment, once it has a record. None if they are damaged.
    decoded: Vec<OnceCell<Vec<Run>>>,
}

impl Table<'_> {
    fn fragment_at(&self, addr: Addr) -> Option<usize> {
        Span::find(&self.map.fragments, addr, |fragment| fragment.span)
    }

    /// The runs of a fragment, from the one that holds `addr` on. None for old code.
    fn runs_from(&self, addr: Addr) -> &[Run] {
        let Some(index) = self.fragment_at(addr) else { return &[] };
        let runs = self.decoded[index].get_or_init(|| self.map.fragments[index].runs().unwrap_or_default());
        &runs[runs.partition_point(|run| run.span.end <= addr)..]
    }

    /// None in a generated routine.
    fn original(&self, addr: Addr) -> Option<Addr> {
        match self.runs_from(addr).first() {
            Some(run) => Some(run.in_backtraces().original(addr)).filter(|_| run.of != Addr(0)),
            None => Some(addr).filter(|&addr| self.program.image.span().contains(addr)),
        }
    }

    fn insn(&self, addr: Addr) -> Option<Insn> {
        let available = self.program.image.bytes_from(addr).len() as u64;
        self.program.decode(Span::sized(addr, available.min(LONGEST_INSTRUCTION))).first().copied()
    }

    fn branch(&self, from: Addr, to: Addr) -> Vec<Step> {
        let [source, target] = [from, to].map(|addr| match self.runs_from(addr).first() {
            // The original has made this call already, and has come as far as `of`.
            Some(run) if run.kind == RunKind::Call => run.of,
            _ => self.original(addr).unwrap_or(OUTSIDE),
        });
        let run = self.runs_from(from).first();
        let is_redirect = || {
            let edits = &self.map.edits;
            Span::find(edits, from, |edit| edit.span()).is_some_and(|index| edits[index].kind == EditKind::Redirect)
        };
        let is_layout = |run: &Run| match run.kind {
            RunKind::Jump | RunKind::Branch | RunKind::PromotionTest | RunKind::Call => target != OUTSIDE,
            _ => false,
        };
        if run.map_or_else(is_redirect, is_layout) {
            let decides = run.is_some_and(|run| run.kind == RunKind::Branch);
            return self.path(source, target, decides, run.and_then(|run| run.inlined_at));
        }
        // A return arrives after the copy of its call, where the next block of the new order may already begin.
        let call = self.runs_from(to.offset(-1)).first().filter(|before| before.span.end == to);
        let is_return = || source == OUTSIDE || self.insn(source).is_some_and(|insn| insn.flow == Flow::Return);
        match call.filter(|_| is_return()).and_then(|call| Some((call, self.end_of(call)?))) {
            Some((call, after)) if self.fragment_at(to) == self.fragment_at(call.span.start) => {
                [vec![Step::Branch(source, after)], self.path(after, target, false, call.in_backtraces().inlined_at)]
                    .concat()
            }
            _ if (source, target) == (OUTSIDE, OUTSIDE) => Vec::new(),
            _ => self.entering(source, to, target).unwrap_or_else(|| vec![Step::Branch(source, target)]),
        }
    }

    /// A branch to the start of a copy, whose first instruction stands for a `target` beyond its function's start.
    fn entering(&self, source: Addr, to: Addr, target: Addr) -> Option<Vec<Step>> {
        let fragment = Some(&self.map.fragments[self.fragment_at(to)?]).filter(|fragment| fragment.span.start == to)?;
        self.skip(vec![Step::Branch(source, fragment.function)], fragment.function, target, None)
    }

    /// Where the original's instructions end that a run stands for, if it stands for any.
    fn end_of(&self, run: &Run) -> Option<Addr> {
        match run.kind {
            RunKind::Copy => Some(run.original(run.span.end)),
            RunKind::Rewritten | RunKind::Call => self.insn(run.in_backtraces().of).map(|insn| insn.end()),
            _ => None,
        }
    }

    fn run(&self, first: Addr, last: Addr) -> Vec<Step> {
        if self.fragment_at(first) != self.fragment_at(last) {
            return Vec::new();
        }
        let runs = self.runs_from(first);
        if runs.is_empty() {
            return vec![Step::Run(first, last)];
        }
        let runs = &runs[..runs.partition_point(|run| run.span.start <= last)];
        let mut steps = Vec::new();
        for (index, run) in runs.iter().enumerate().filter(|(_, run)| run.of != Addr(0)) {
            let start = run.original(first.max(run.span.start));
            let Some(next) = runs.get(index + 1) else {
                steps.push(Step::Run(start, run.original(last)));
                break;
            };
            // What stands for an inlined call or return is run through, where the original takes a branch.
            let goes_on = run.kind == RunKind::Copy || self.insn(run.of).is_some_and(|insn| insn.flow == Flow::Next);
            let end = self.end_of(run).filter(|_| goes_on).unwrap_or(run.of);
            steps.push(Step::Run(start, end));
            steps.extend(self.path(end, next.of, run.kind == RunKind::Branch, run.inlined_at));
        }
        steps
    }

    /// How the original gets from one instruction to another through those that a copy may leave out. `decides` says
    /// that the first is a conditional branch which the copy did run. `caller` is the call that a return leads back to.
    fn path(&self, from: Addr, to: Addr, decides: bool, caller: Option<Addr>) -> Vec<Step> {
        let Some(branch) = self.insn(from).filter(|insn| decides && insn.flow == Flow::Branch) else {
            return self.skip(Vec::new(), from, to, caller).unwrap_or_default();
        };
        let falls = self.skip(vec![Step::Run(from, branch.end())], branch.end(), to, caller);
        let jumps = self.skip(vec![Step::Branch(from, branch.target)], branch.target, to, caller);
        [falls, jumps].into_iter().flatten().min_by_key(Vec::len).unwrap_or_default()
    }

    /// The shortest way. Only a branch that was folded has two sides to try.
    fn skip(&self, steps: Vec<Step>, from: Addr, to: Addr, caller: Option<Addr>) -> Option<Vec<Step>> {
        let mut pending = VecDeque::from([(steps, from, caller, false)]);
        for _ in 0..MAX_SKIPPED {
            let (mut steps, at, mut caller, may_be_folded) = pending.pop_front()?;
            if at == to {
                return Some(steps);
            }
            let Some(insn) = self.insn(at) else { continue };
            let left_out = (insn.flow == Flow::Next).then(|| self.left_out(&insn)).flatten();
            let next = match insn.flow {
                Flow::Next => left_out.map(|_| insn.end()),
                Flow::Branch if may_be_folded => {
                    pending.push_back(([&steps[..], &[Step::Run(at, insn.end())]].concat(), insn.end(), caller, true));
                    Some(insn.target)
                }
                Flow::Jump => Some(insn.target),
                Flow::Call => {
                    caller = Some(at);
                    Some(insn.target)
                }
                // A promotion test has shown that the pointer leads to the function of `to`.
                Flow::IndirectCall | Flow::IndirectJump => {
                    let callee = self.program.function_at(to).map(|id| self.program.functions[id].span);
                    callee.filter(|callee| callee.start == to || !callee.contains(at)).map(|callee| callee.start)
                }
                Flow::Return => caller.take().and_then(|call| self.insn(call)).map(|call| call.end()),
                _ => None,
            };
            let Some(next) = next else { continue };
            steps.push(if insn.flow == Flow::Next { Step::Run(at, next) } else { Step::Branch(at, next) });
            pending.push_back((steps, next, caller, may_be_folded || left_out == Some(true)));
        }
        None
    }

    /// None unless a copy may leave `insn` out. Otherwise whether it may feed a branch that is left out too.
    fn left_out(&self, insn: &Insn) -> Option<bool> {
        let (isa, mut effects) = (self.program.isa, Effects::default());
        isa.lift(self.program.image.bytes_from(insn.addr), insn.addr, &mut effects).then_some(())?;
        let stack_pointer = isa.conventions().stack_pointer;
        match effects.as_assignment(stack_pointer) {
            Some((_, source)) => Some(matches!(source, Source::Constant(_))),
            None if insn.role != Role::Plain || effects.as_stack_access(stack_pointer).is_some() => Some(false),
            None => (effects.writes().registers.is_empty() && !effects.uses_memory()).then_some(true),
        }
    }
}
