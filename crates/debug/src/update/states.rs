//! Where the machine's state in a fragment differs from the one that the original's locations speak of.
//!
//! Moves, saves and changes of the stack pointer may be deferred. And inlined code has no frame of its own, so no
//! unwinder restores what the callee has done to the stack pointer and to the registers that it saves:
//!
//! ```text
//!                    the caller's `rbx`     the caller's `rsp`, which is the callee's frame address
//! (call f)           rbx                    rsp
//!     push slot      rbx                    cfa - 32
//! f:  push rbx       rbx                    cfa - 32
//!     mov rbx, rdi   [cfa - 32 - 16]        cfa - 32
//! ```

use hotfold_base::{Addr, Span};
use hotfold_elf::unwind::{Cfa, Frames, Row, Rows, Rule};
use hotfold_isa::{Deferred, Isa, Source};
use smallvec::SmallVec;

use crate::moves::{Mapping, Moves};
use crate::spans::{common, overlapping};

/// Registers go by their DWARF numbers.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct State {
    /// The registers that hold another value than in the original, each with what the original has in it.
    pub stale_registers: Vec<(u16, Content)>,
    /// None unless an inlined callee has a frame here in the original.
    pub frame: Option<InlinedFrame>,
}

/// A value, in terms of the new code's registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Content {
    /// That of the register, plus this.
    Register(u16, i64),
    LowHalf(u16),
    Constant(i64),
    /// This far from the canonical frame address.
    Address(i64),
    /// What is stored this far from it.
    Stored(i64),
    Unknown,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct InlinedFrame {
    /// From the stack pointer at the call to the canonical frame address, if that is known.
    pub caller_size: Option<i64>,
    /// The registers that the callee has saved in the original, each with the caller's value.
    pub saves: SmallVec<[(u16, Content); 2]>,
}

impl State {
    /// What the original has in `register`.
    pub fn content(&self, register: u16) -> Content {
        let stale = self.stale_registers.iter().find(|stale| stale.0 == register);
        stale.map_or(Content::Register(register, 0), |stale| stale.1)
    }

    /// What an unwinder would find for `register` in the frame of the fragment's own function.
    pub fn own_content(&self, register: u16, stack_pointer: u16) -> Content {
        let Some(frame) = &self.frame else { return self.content(register) };
        match (frame.caller_size, frame.saves.iter().find(|save| save.0 == register)) {
            (None, _) => Content::Unknown,
            (Some(size), _) if register == stack_pointer => Content::Address(-size),
            (Some(_), save) => save.map_or(self.content(register), |save| save.1),
        }
    }
}

fn stale_registers(isa: &dyn Isa, deferred: &Deferred) -> Vec<(u16, Content)> {
    let stack_pointer = isa.conventions().dwarf_stack_pointer;
    let on_stack = |offset: i32| Content::Register(stack_pointer, i64::from(offset) - i64::from(deferred.stack));
    let moves = deferred.moves.iter().map(|&(to, source)| {
        let content = match source {
            Source::Register(from) => Content::Register(isa.dwarf_number(from), 0),
            Source::LowHalf(from) => Content::LowHalf(isa.dwarf_number(from)),
            Source::Constant(number) => Content::Constant(number),
            Source::Stack(offset) => on_stack(offset),
        };
        (isa.dwarf_number(to), content)
    });
    moves.chain((deferred.stack != 0).then(|| (stack_pointer, on_stack(0)))).collect()
}

/// Ascending and disjoint. Code that is not listed has the default state.
#[derive(Default)]
pub(super) struct States(Vec<(Span, State)>);

static UNCHANGED: State = State { stale_registers: Vec::new(), frame: None };

impl States {
    /// `mappings` are those of the fragment at `span`.
    pub fn new(moves: &Moves, span: Span, mappings: &[Mapping]) -> Self {
        let stretches = overlapping(&moves.changes.lag.stretches, span, |stretch| stretch.0);
        let (mut states, mut caller, mut callee, nothing) = (Self::default(), None, None, Deferred::default());
        for mapping in mappings {
            // No run has two states.
            let deferred =
                overlapping(stretches, mapping.new, |stretch| stretch.0).first().map_or(&nothing, |it| &it.1);
            let state = |frame| State { stale_registers: stale_registers(moves.isa, deferred), frame };
            let Some((call, at)) = mapping.frame else {
                states.add(mapping.new, state(None));
                continue;
            };
            let old = moves.frames.as_ref().map(|frames| &frames.0);
            let caller = old.and_then(|old| cached(&mut caller, old, call));
            let caller_size = caller.and_then(|rows| size(moves.isa, rows.at(call)));
            let Some((caller_size, rows)) = caller_size.zip(old.and_then(|old| cached(&mut callee, old, at))) else {
                states.add(mapping.new, state(Some(InlinedFrame::default())));
                continue;
            };
            let deepest = rows.iter().filter_map(|row| size(moves.isa, row)).max().unwrap_or(0);
            let is_bytewise = mapping.inlined_at.is_some() && mapping.old.len() == mapping.new.len();
            let later =
                rows.after(at).iter().map(|row| row.0 - at).take_while(|&cut| is_bytewise && cut < mapping.new.len());
            // Once a side exit has made its call, the callee has a frame of its own. Unwinders look at the last byte.
            let end = mapping.new.len() - u64::from(mapping.inlined_at.is_none() && mapping.new.len() > 1);
            let cuts: Vec<_> = [0].into_iter().chain(later).chain([end]).collect();
            for cut in cuts.windows(2) {
                let frame = InlinedFrame::new(moves.isa, caller_size, rows.at(at + cut[0]), deepest, deferred);
                states.add(Span::new(mapping.new.start + cut[0], mapping.new.start + cut[1]), state(Some(frame)));
            }
        }
        states
    }

    pub fn add(&mut self, span: Span, state: State) {
        match self.0.last_mut() {
            _ if state == UNCHANGED => {}
            Some(last) if last.0.end == span.start && last.1 == state => last.0.end = span.end,
            _ => self.0.push((span, state)),
        }
    }

    /// The parts of `span`, each with its state.
    pub fn over(&self, span: Span) -> SmallVec<[(Span, &State); 1]> {
        let (mut parts, mut start) = (SmallVec::new(), span.start);
        for (own, state) in overlapping(&self.0, span, |state| state.0) {
            parts.extend((start < own.start).then(|| (Span::new(start, own.start), &UNCHANGED)));
            parts.push((common(*own, span), state));
            start = own.end;
        }
        parts.extend((start < span.end).then(|| (Span::new(start, span.end), &UNCHANGED)));
        parts
    }

    /// Whether the fragment's own function has another value in `register` anywhere.
    pub fn changes(&self, register: u16, stack_pointer: u16) -> bool {
        self.0.iter().any(|(_, state)| state.own_content(register, stack_pointer) != Content::Register(register, 0))
    }
}

impl InlinedFrame {
    /// `row` is that of the callee, whose frame is never larger than `deepest`.
    fn new(isa: &dyn Isa, caller_size: i64, row: &Row, deepest: i64, deferred: &Deferred) -> Self {
        let Some(size) = size(isa, row) else { return Self::default() };
        let saves = row.rules.iter().filter_map(|&(register, rule)| {
            let Rule::SavedAt(slot) = rule else { return None };
            // Compilers leave the rule in force after the pop.
            let is_popped = (size + 1..=deepest).contains(&slot.wrapping_neg());
            let holder = slot.wrapping_add(size).try_into().ok().and_then(|slot| deferred.saved_in(slot));
            let stored = Content::Stored(slot.wrapping_sub(caller_size));
            (!is_popped)
                .then(|| (register, holder.map_or(stored, |holder| Content::Register(isa.dwarf_number(holder), 0))))
        });
        Self { caller_size: Some(caller_size), saves: saves.collect() }
    }
}

/// The size of a frame that counts from the stack pointer.
fn size(isa: &dyn Isa, row: &Row) -> Option<i64> {
    let Cfa::Register { register, offset } = row.cfa else { return None };
    i32::try_from(offset).ok().filter(|_| register == isa.conventions().dwarf_stack_pointer).map(i64::from)
}

/// How far from the canonical frame address `register` points in the body of the original function at `addr`. That is
/// the stack pointer of a function without a frame pointer, or else the frame pointer.
pub(super) fn frame_base(moves: &Moves, addr: Addr, register: u16) -> Option<i64> {
    let (frames, conventions) = (&moves.frames.as_ref()?.0, moves.isa.conventions());
    let (mut sizes, mut slot, mut is_plain) = (Vec::new(), None, true);
    let visit = |span: Span, row: &Row| {
        is_plain &= size(moves.isa, row).is_some();
        if let Cfa::Register { register: base, offset } = row.cfa {
            sizes.extend((base == register).then_some((offset, span.len())));
        }
        if let Some(Rule::SavedAt(place)) = row.rule(register) {
            slot = Some(place);
        }
    };
    frames.for_each_row(frames.covering(addr)?, visit).ok()?;
    sizes.sort_unstable();
    // The other sizes are those of the prologue, of the epilogues, and of calls whose arguments are pushed.
    let rank =
        |same: &[(i64, u64)]| (same[0].0 > conventions.entry_frame_size, same.iter().map(|it| it.1).sum::<u64>());
    let usual = sizes.chunk_by(|a, b| a.0 == b.0).max_by_key(|same| rank(same)).map(|same| same[0].0.wrapping_neg());
    if register == conventions.dwarf_stack_pointer { usual.filter(|_| is_plain) } else { usual.or(slot) }
}

/// The rows around `addr`. `last` keeps those that were asked for last.
fn cached<'c, 'a>(last: &'c mut Option<(Span, Rows<'a>)>, frames: &Frames<'a>, addr: Addr) -> Option<&'c Rows<'a>> {
    if last.as_ref().is_none_or(|last| !last.0.contains(addr)) {
        *last = frames.covering(addr).and_then(|fde| Some((fde.span, frames.rows(fde).ok()?)));
    }
    last.as_ref().map(|last| &last.1)
}
