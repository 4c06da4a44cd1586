//! The edits that lead control from the old code of a function to its copies.
//!
//! These are the only changes to old bytes, and so the only places where a mistake can break a program.
//!
//! ```text
//! before                      after
//! f:  push rbx                f:  jmp f.copy         a redirect
//!     mov  rbx, rdi               (the rest of the overwritten bytes)
//!     ...                         ...
//!     jmp  [table + rax * 8]      jmp [table + rax * 8]
//! table: .quad 1f             table: .quad 1f.copy   an edited entry
//! ```
//!
//! A redirect covers no address at which control may arrive, but for its first. It follows the markers of its block, and
//! lies within that block and the dead filler after it. A block without such room keeps running, and the search moves on to
//! its successors. Each block is visited once.

use hotfold_base::{Addr, Span};
use hotfold_program::{BlockId, Body, Exit, Program, Xref, XrefKind};
use hotfold_records::EditKind;

use crate::reach::Reach;

/// An edit whose new bytes are not known yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PlannedEdit {
    pub span: Span,
    pub kind: EditKind,
    /// The old code whose copy it leads to.
    pub target: Addr,
}

/// What becomes of an old block.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct OldBlock {
    /// Control can still arrive at its old start.
    pub is_reached: bool,
    /// Where a jump to its copy goes.
    pub redirect: Option<Span>,
    /// Its old instructions can still run.
    pub still_runs: bool,
}

pub(crate) struct Redirects<'b> {
    body: &'b Body<'b>,
    program: &'b Program<'b>,
    is_copied: &'b [bool],
    reach: Reach,
    pub blocks: Vec<OldBlock>,
}

impl<'b> Redirects<'b> {
    /// Which of the `wanted` blocks can be copied. A call whose callee tells call sites apart must run in one place only,
    /// so its block stays behind if the original could still run.
    pub fn copyable(
        program: &Program,
        body: &Body,
        wanted: impl Iterator<Item = bool>,
        reach: Reach,
        trust_stops: bool,
    ) -> Vec<bool> {
        let mut is_copied: Vec<_> =
            body.blocks.iter().zip(wanted).map(|(block, wanted)| wanted && block.is_certain).collect();
        let has_unique_call =
            |&id: &BlockId| is_copied[id.index()] && body.insns_of(id).iter().any(|it| program.is_told_apart(it));
        let unique: Vec<_> = body.block_ids().filter(has_unique_call).collect();
        if !unique.is_empty() {
            let old = Redirects::plan(program, body, &is_copied, reach, trust_stops).blocks;
            // Leaving one behind can let the old code run on into the next, so they stay or go together.
            let runs_twice = unique.iter().any(|id| old[id.index()].still_runs);
            unique.iter().for_each(|id| is_copied[id.index()] = !runs_twice);
        }
        is_copied
    }

    /// Follows the old code from everywhere that control can enter it, and puts a jump at the first copied block that has
    /// room for one on each path. Without those, one rare branch would strand a long loop in the old code.
    ///
    /// `trust_stops` says whether to ignore the paths after calls that are presumed not to return. They stay intact
    /// either way.
    pub fn plan(program: &'b Program, body: &'b Body, is_copied: &'b [bool], reach: Reach, trust_stops: bool) -> Self {
        let mut plan = Self { body, program, is_copied, reach, blocks: vec![OldBlock::default(); body.blocks.len()] };
        let mut reached: Vec<_> = body.block_ids().filter(|&block| plan.is_root(block, trust_stops)).collect();
        let mut running: Vec<_> = body.block_ids().filter(|&block| plan.is_entered_midway(block)).collect();
        loop {
            if let Some(block) = running.pop() {
                if !std::mem::replace(&mut plan.blocks[block.index()].still_runs, true) {
                    reached.extend(body.successors(block));
                }
            } else if let Some(block) = reached.pop() {
                if !std::mem::replace(&mut plan.blocks[block.index()].is_reached, true) {
                    let jump = plan.room_for_a_jump(block);
                    plan.blocks[block.index()].redirect = jump;
                    running.extend(jump.is_none().then_some(block));
                }
            } else {
                return plan;
            }
        }
    }

    fn is_opaque(&self) -> bool {
        self.program.functions[self.body.id].opaque
    }

    fn arrivals(&self, span: Span) -> impl Iterator<Item = &'b Xref> {
        self.body.xrefs_in(span).iter().filter(|xref| self.program.may_arrive(xref))
    }

    fn is_root(&self, block: BlockId, trust_stops: bool) -> bool {
        let Some(before) = block.index().checked_sub(1).map(|index| &self.body.blocks[index]) else { return true };
        let start = self.body.blocks[block].span.start;
        // The filler before a block runs on into it.
        let mut arrivals = self.arrivals(Span::new(before.span.end, start + 1));
        !self.is_copied[block.index()]
            || self.is_opaque()
            || before.exit == Exit::Stop && !trust_stops
            || arrivals.any(|xref| !xref.kind.is_editable())
    }

    fn is_entered_midway(&self, block: BlockId) -> bool {
        let span = self.body.blocks[block].span;
        self.is_opaque() || self.arrivals(Span::new(span.start + 1, span.end)).next().is_some()
    }

    /// The end of the bytes that only `block` leads to: its own, and any filler after it that nothing runs.
    fn territory_end(&self, block: BlockId) -> Addr {
        let own = &self.body.blocks[block];
        let function_end = self.body.span.end + self.program.functions[self.body.id].spare_bytes.into();
        let end = self.body.blocks.get(block.index() + 1).map_or(function_end, |next| next.span.start);
        let is_dead = own.falls_to().is_none() && own.exit != Exit::Stop;
        if is_dead && self.arrivals(Span::new(own.span.end, end)).next().is_none() { end } else { own.span.end }
    }

    fn room_for_a_jump(&self, block: BlockId) -> Option<Span> {
        let first =
            self.body.insns_of(block).get(self.body.markers(block)).filter(|_| self.is_copied[block.index()])?;
        let jump = Span::sized(first.addr, self.reach.redirect_size(self.program, first.addr)?);
        // Whatever an opaque jump does, it lands on the start of an instruction.
        let limit = if self.is_opaque() { first.end() } else { self.territory_end(block) };
        let covers_an_arrival = self.arrivals(Span::new(jump.start + 1, jump.end)).next().is_some();
        (jump.end <= limit && !covers_an_arrival).then_some(jump)
    }

    pub fn edits(&self) -> Vec<PlannedEdit> {
        let jumps = self.blocks.iter().filter_map(|old| old.redirect);
        let jumps = jumps.map(|span| PlannedEdit { span, kind: EditKind::Redirect, target: span.start });
        let slots = self.body.xrefs.iter().filter_map(|&Xref { target, source, kind }| {
            let (span, kind) = match kind {
                XrefKind::Case { base, editable: true } => (Span::sized(source, 4), EditKind::TableEntry { base }),
                // The start of a function keeps its address, which may be compared or tagged.
                XrefKind::Label { stored_at: Some(at) } if target != self.body.span.start => {
                    (Span::sized(at, 8), EditKind::Label)
                }
                _ => return None,
            };
            self.is_copied[self.body.block_starting_at(target)?.index()].then_some(PlannedEdit { span, kind, target })
        });
        jumps.chain(slots).collect()
    }

    /// Points the function's slots in virtual tables at its copy, which saves each call the jump at the old entry. The copy
    /// must be the function's own, so that pointers to different functions stay different.
    pub fn virtual_slots(&self) -> Vec<PlannedEdit> {
        let entry = self.body.xrefs_in(Span::sized(self.body.span.start, 1)).iter().filter(|_| self.is_copied[0]);
        let slots = entry.filter_map(|&Xref { target, kind, .. }| match kind {
            XrefKind::Virtual { stored_at } => {
                Some(PlannedEdit { span: Span::sized(stored_at, 8), kind: EditKind::Label, target })
            }
            _ => None,
        });
        slots.collect()
    }

    /// Traps over the old bytes that can no longer run.
    pub fn traps(&self) -> Vec<PlannedEdit> {
        let mut traps: Vec<PlannedEdit> = Vec::new();
        for (block, old) in self.body.block_ids().zip(&self.blocks).filter(|(_, old)| !old.still_runs) {
            let start = old.redirect.map_or(self.body.blocks[block].span.start, |jump| jump.end);
            let span = Span::new(start, self.territory_end(block));
            match traps.last_mut() {
                Some(last) if last.span.end == start => last.span.end = span.end,
                _ => traps.extend((!span.is_empty()).then_some(PlannedEdit {
                    span,
                    kind: EditKind::Trap,
                    target: start,
                })),
            }
        }
        traps
    }
}
