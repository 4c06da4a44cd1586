//! Where the flags are live, so that a counter can use the fastest instruction everywhere else.
//!
//! The ABI says that flags die at a call or a return, but assembly passes them both ways. So calls count as keeping
//! them, and the few functions that take or return them are found by looking.

use std::collections::VecDeque;

use hotfold_base::{Addr, Span};
use hotfold_isa::{FlagUse, Flow, Insn};
use rayon::prelude::*;
use rustc_hash::FxHashSet;

use crate::{BlockId, Body, Exit, FunctionId, MentionKind, Program};

pub struct FlagLiveness<'p> {
    program: &'p Program<'p>,
    /// The functions that read the flags with which they are entered.
    takers: FxHashSet<Addr>,
    /// The functions whose flags a caller reads.
    returners: FxHashSet<FunctionId>,
    /// Whether a taker can be called through a pointer.
    pointers_take: bool,
    /// Whether a caller reads the flags of a function that it calls through a pointer.
    pointers_return: bool,
}

impl<'p> FlagLiveness<'p> {
    pub fn new(program: &'p Program<'p>) -> Self {
        let starts = program.functions.par_iter().map(|function| function.span.start);
        let takers: FxHashSet<_> = starts.filter(|&start| is_read_from(program, start)).collect();
        let is_taken = |&taker: &Addr| {
            let is_value = |kind| {
                matches!(
                    kind,
                    MentionKind::Address
                        | MentionKind::Virtual { .. }
                        | MentionKind::Pointer
                        | MentionKind::Word
                        | MentionKind::Constant
                )
            };
            program.mentions_in(Span::sized(taker, 1)).iter().any(|mention| is_value(mention.kind))
        };
        let pointers_take = takers.iter().any(is_taken);
        let mut liveness =
            Self { program, takers, returners: FxHashSet::default(), pointers_take, pointers_return: false };
        let readers = program.function_ids().filter(|&id| program.functions[id].traits.reads_flags_after_call);
        let mut pending: Vec<_> = readers.collect();
        while let Some(id) = pending.pop() {
            for callee in liveness.callees_whose_flags_are_read(&program.body(id)) {
                liveness.pointers_return |= callee.is_none();
                let callee = callee.and_then(|callee| program.function_at(callee));
                pending.extend(callee.filter(|&callee| liveness.returners.insert(callee)));
            }
        }
        liveness
    }

    /// `None` stands for an indirect call.
    fn callees_whose_flags_are_read(&self, body: &Body) -> Vec<Option<Addr>> {
        let (live_in, mut callees) = (self.live_in(body), Vec::new());
        for id in body.block_ids() {
            let mut is_live = self.leaves_live(body, id) || body.successors(id).any(|next| live_in[next.index()]);
            for insn in body.insns_of(id).iter().rev() {
                callees.extend((insn.is_call() && is_live).then(|| insn.destination()));
                is_live = self.decides(insn).unwrap_or(is_live);
            }
            let tail_call = body.blocks[id].jumps_to().filter(|&target| !body.span.contains(target));
            callees.extend(tail_call.filter(|_| self.returners.contains(&body.id)).map(Some));
        }
        callees
    }

    /// Whether the flags may be live at an indirect call.
    pub fn may_pass_through_pointers(&self) -> bool {
        self.pointers_take || self.pointers_return
    }

    /// For each block, whether the flags are live at its start.
    pub fn live_in(&self, body: &Body) -> Vec<bool> {
        let decided: Vec<_> =
            body.block_ids().map(|id| body.insns_of(id).iter().find_map(|insn| self.decides(insn))).collect();
        let starts_live = |id: BlockId| decided[id.index()].unwrap_or_else(|| self.leaves_live(body, id));
        let mut pending: Vec<_> = body.block_ids().filter(|&id| starts_live(id)).collect();
        let mut live = vec![false; body.blocks.len()];
        if pending.is_empty() {
            return live;
        }
        let undecided = || body.block_ids().filter(|id| decided[id.index()].is_none());
        let mut edges: Vec<_> = undecided().flat_map(|from| body.successors(from).map(move |to| (to, from))).collect();
        edges.sort_unstable();
        let mut computed: Vec<_> = undecided().filter(|&id| body.blocks[id].exit == Exit::Indirect).collect();
        let is_opaque = self.program.functions[body.id].opaque;
        while let Some(id) = pending.pop() {
            if !std::mem::replace(&mut live[id.index()], true) {
                let incoming = &edges[edges.partition_point(|edge| edge.0 < id)..];
                pending.extend(incoming.iter().take_while(|edge| edge.0 == id).map(|edge| edge.1));
                if is_opaque || body.blocks[id].is_arrival || !body.blocks[id].is_certain {
                    pending.append(&mut computed);
                }
            }
        }
        live
    }

    /// Whether the flags are live before `insn`, if it settles that by itself.
    fn decides(&self, insn: &Insn) -> Option<bool> {
        match (insn.flags, insn.flow) {
            (FlagUse::Reads, _) => Some(true),
            (FlagUse::Overwrites, _) => Some(false),
            (_, Flow::Call) if !self.takers.is_empty() && self.takers.contains(&insn.target) => Some(true),
            (_, Flow::IndirectCall | Flow::IndirectJump) if self.pointers_take => Some(true),
            _ => None,
        }
    }

    /// Whether the flags are live on a way out of the function from the end of `id`.
    fn leaves_live(&self, body: &Body, id: BlockId) -> bool {
        let block = &body.blocks[id];
        let mut outside =
            block.jumps_to().into_iter().chain(block.falls_to()).filter(|&to| !body.span.contains(to)).peekable();
        let may_return = matches!(block.exit, Exit::Return | Exit::Indirect) || outside.peek().is_some();
        may_return && (self.pointers_return || self.returners.contains(&body.id))
            || outside.any(|to| is_read_from(self.program, to))
    }
}

/// Whether some path from `start`, through calls too, reads the flags before it sets them or returns.
///
/// Assembly that is passed flags uses them soon. Compiled code for AArch64 can go a long way without touching them, so
/// the search is breadth-first, and ends.
fn is_read_from(program: &Program, start: Addr) -> bool {
    const WINDOW: u64 = 48;
    const LONGEST_INSN: u64 = 15;
    const MOST_WINDOWS: usize = 256;
    let (mut pending, mut seen) = (VecDeque::from([start]), Vec::new());
    while let Some(addr) = pending.pop_front().filter(|_| seen.len() < MOST_WINDOWS) {
        let Some(id) = program.function_at(addr).filter(|_| !seen.contains(&addr)) else { continue };
        seen.push(addr);
        let end = program.functions[id].span.end.min(addr + WINDOW + LONGEST_INSN);
        for insn in program.decode(Span::new(addr, end)) {
            match insn.flags {
                FlagUse::Reads => return true,
                FlagUse::Overwrites => break,
                FlagUse::Ignores => pending.extend(insn.destination()),
            }
            if !insn.continues() || insn.is_call() && program.dead_ends.contains(&insn.target) {
                break;
            }
            if insn.end() >= end.min(addr + WINDOW) {
                pending.push_back(insn.end());
                break;
            }
        }
    }
    false
}
