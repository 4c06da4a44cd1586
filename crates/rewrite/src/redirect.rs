//! The edits that lead control from the old code of a function to its copies.
//!
//! These are the only changes to old bytes, and so the only places where a mistake can break a program.

use hotfold_base::{Addr, Span};
use hotfold_program::{BlockId, Body, Exit, Mention, MentionKind, Program};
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
pub(crate) struct Fate {
    /// Control can still arrive at its old start.
    pub is_reached: bool,
    /// Where a jump to its copy goes.
    pub ramp: Option<Span>,
    /// Its old instructions can still run.
    pub still_runs: bool,
}

pub(crate) struct Redirects<'b> {
    body: &'b Body<'b>,
    program: &'b Program<'b>,
    is_copied: &'b [bool],
    reach: Reach,
    pub fates: Vec<Fate>,
}

impl<'b> Redirects<'b> {
    /// Follows the old code from everywhere that control can enter it, and puts a jump at the first copied block that has
    /// room for one on each path. Without those, one rare branch would strand a long loop in the old code.
    ///
    /// `trust_stops` says whether to ignore the paths after calls that are presumed not to return. They stay intact
    /// either way.
    pub fn plan(program: &'b Program, body: &'b Body, is_copied: &'b [bool], reach: Reach, trust_stops: bool) -> Self {
        let mut plan = Self { body, program, is_copied, reach, fates: vec![Fate::default(); body.blocks.len()] };
        let mut reached: Vec<_> = body.block_ids().filter(|&block| plan.is_root(block, trust_stops)).collect();
        let mut running: Vec<_> = body.block_ids().filter(|&block| plan.is_entered_midway(block)).collect();
        loop {
            if let Some(block) = running.pop() {
                if !std::mem::replace(&mut plan.fates[block.index()].still_runs, true) {
                    reached.extend(body.successors(block));
                }
            } else if let Some(block) = reached.pop() {
                if !std::mem::replace(&mut plan.fates[block.index()].is_reached, true) {
                    let ramp = plan.room_for_a_ramp(block);
                    plan.fates[block.index()].ramp = ramp;
                    running.extend(ramp.is_none().then_some(block));
                }
            } else {
                return plan;
            }
        }
    }

    fn is_opaque(&self) -> bool {
        self.program.functions[self.body.id].opaque
    }

    fn arrivals(&self, span: Span) -> impl Iterator<Item = &'b Mention> {
        self.body.mentions_in(span).iter().filter(|mention| self.program.may_arrive(mention))
    }

    fn is_root(&self, block: BlockId, trust_stops: bool) -> bool {
        let Some(before) = block.index().checked_sub(1).map(|index| &self.body.blocks[index]) else { return true };
        let start = self.body.blocks[block].span.start;
        // The filler before a block runs on into it.
        let mut arrivals = self.arrivals(Span::new(before.span.end, start + 1));
        !self.is_copied[block.index()]
            || self.is_opaque()
            || before.exit == Exit::Stop && !trust_stops
            || arrivals.any(|mention| !mention.kind.is_editable())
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

    fn room_for_a_ramp(&self, block: BlockId) -> Option<Span> {
        let first =
            self.body.insns_of(block).get(self.body.markers(block)).filter(|_| self.is_copied[block.index()])?;
        let ramp = Span::sized(first.addr, self.reach.redirect_size(self.program, first.addr)?);
        // Whatever an opaque jump does, it lands on the start of an instruction.
        let limit = if self.is_opaque() { first.end() } else { self.territory_end(block) };
        let covers_an_arrival = self.arrivals(Span::new(ramp.start + 1, ramp.end)).next().is_some();
        (ramp.end <= limit && !covers_an_arrival).then_some(ramp)
    }

    pub fn edits(&self) -> Vec<PlannedEdit> {
        let ramps = self.fates.iter().filter_map(|fate| fate.ramp);
        let ramps = ramps.map(|span| PlannedEdit { span, kind: EditKind::Redirect, target: span.start });
        let slots = self.body.mentions.iter().filter_map(|&Mention { target, source, kind }| {
            let (span, kind) = match kind {
                MentionKind::Case { base, editable: true } => (Span::sized(source, 4), EditKind::TableEntry { base }),
                MentionKind::Label { stored_at: Some(at) } => (Span::sized(at, 8), EditKind::Label),
                _ => return None,
            };
            self.is_copied[self.body.block_starting_at(target)?.index()].then_some(PlannedEdit { span, kind, target })
        });
        ramps.chain(slots).collect()
    }

    /// Also points the function's slots in virtual tables at its copy, which saves each call the jump at the old entry.
    pub fn edits_and_slots(&self) -> Vec<PlannedEdit> {
        let entry = self.body.mentions_in(Span::sized(self.body.span.start, 1)).iter().filter(|_| self.is_copied[0]);
        let slots = entry.filter_map(|&Mention { target, kind, .. }| match kind {
            MentionKind::Virtual { stored_at } => {
                Some(PlannedEdit { span: Span::sized(stored_at, 8), kind: EditKind::Label, target })
            }
            _ => None,
        });
        self.edits().into_iter().chain(slots).collect()
    }

    /// Traps over the old bytes that can no longer run.
    pub fn traps(&self) -> Vec<PlannedEdit> {
        let mut traps: Vec<PlannedEdit> = Vec::new();
        for (block, fate) in self.body.block_ids().zip(&self.fates).filter(|(_, fate)| !fate.still_runs) {
            let start = fate.ramp.map_or(self.body.blocks[block].span.start, |ramp| ramp.end);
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
