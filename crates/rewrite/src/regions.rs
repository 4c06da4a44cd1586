//! Turns blocks of a function into a region, with the facts about that function which passes need.
//!
//! Direct jumps and branches become edges, so that passes may put the blocks in any order:
//!
//! ```text
//! before                     after, without a copy of the block at 2
//! 0:  test edi, edi          block 0:  test edi, edi
//!     je   2f                          branch: taken to the old code at 2, else to block 1
//! 1:  ret                    block 1:  ret
//! 2:  call abort
//! ```
//!
//! An edge to a block that has no copy leads back to the old code, so any set of blocks makes a correct region.

use std::cell::LazyCell;

use hotfold_base::{Addr, Span};
use hotfold_elf::unwind::{Cfa, Row, Rule};
use hotfold_ir::{Block, BlockId, Condition, Destination, Edge, Instruction, Lookup, Origin, Region, SLOT, Terminator};
use hotfold_isa::{Encoded, Insn, Role, Synthetic};
use hotfold_program::{Body, Exit, Program, XrefKind};
use rustc_hash::FxHashSet;

use crate::emit::OldFrame;

/// The blocks that hold the start and the end of the copy of one of the original's. They differ if that opens with
/// markers: a redirect lies after those, and so needs an entry there.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Parts {
    pub first: BlockId,
    pub last: BlockId,
}

/// A plain copy of the chosen blocks in address order, without counts, and the parts of each block of `body`.
pub(crate) fn of_blocks(program: &Program, body: &Body, is_copied: &[bool]) -> (Region, Vec<Option<Parts>>) {
    let (mut region, mut parts) = (empty(body), vec![None; body.blocks.len()]);
    // Whether a jump through a pointer is bound for such a case is not proved, so nothing may change flags before one.
    let has_case_with_flags = LazyCell::new(|| program.has_case_with_flags(body));
    region.blocks.reserve_exact(is_copied.iter().filter(|&&is_copied| is_copied).count());
    for id in body.block_ids().filter(|id| is_copied[id.index()]) {
        let (first, markers) = (BlockId::new(region.blocks.len()), &body.insns_of(id)[..body.markers(id)]);
        if let Some(last) = markers.last() {
            let onward = Terminator::Jump(Edge::to_block(BlockId(first.0 + 1), 0));
            let block = Block::new(Origin::at(markers[0].addr), copies(program, body, markers), onward);
            // A tracer patches the no-ops at the old entry, so every call must still pass through those.
            let is_entry = markers.iter().all(|marker| marker.role != Role::Nop);
            region.add(Block { is_entry, end: Origin::at(last.end()), ..block });
        }
        let last = region.add(rest_of(program, body, id, markers.len()));
        if region.blocks[last].terminator == Terminator::Leave
            && body.blocks[id].exit == Exit::Indirect
            && *has_case_with_flags
        {
            region.blocks[last].instructions.last_mut().into_iter().for_each(|jump| jump.is_fixed = true);
        }
        parts[id.index()] = Some(Parts { first, last });
    }
    for edge in region.blocks.iter_mut().flat_map(|block| block.terminator.edges_mut()) {
        if let Destination::Code(addr) = edge.to
            && let Some(copy) = body.block_starting_at(addr).and_then(|id| parts[id.index()])
        {
            edge.to = Destination::Block(copy.first);
        }
    }
    (region, parts)
}

pub(crate) fn empty(body: &Body) -> Region {
    Region { function: body.span, ..Region::default() }
}

/// A copy of block `id` without its first `skipped` instructions. Every edge is a [`Destination::Code`].
pub(crate) fn rest_of(program: &Program, body: &Body, id: hotfold_program::BlockId, skipped: usize) -> Block {
    let (insns, last, span) = (body.insns_of(id), body.last_insn(id), body.blocks[id].span);
    let to = |addr| Edge::to_code(addr, 0);
    let (kept, end, terminator) = match body.blocks[id].exit {
        // The no-ops aligned the next block in its old place.
        Exit::Fall => {
            let kept = insns.iter().rposition(|insn| insn.role != Role::Nop).map_or(0, |last| last + 1);
            (kept, span.end, Terminator::Jump(to(span.end)))
        }
        Exit::Stop => (insns.len(), span.end, Terminator::Jump(to(span.end))),
        Exit::Jump(target) => (insns.len() - 1, last.addr, Terminator::Jump(to(target))),
        Exit::Branch(target) => {
            let condition = Condition::Of(Encoded::new(*last, body.bytes_of(last)));
            (insns.len() - 1, last.addr, Terminator::Branch { condition, taken: to(target), next: to(span.end) })
        }
        Exit::Indirect if !body.is_tail_call(id) => (insns.len(), span.end, Terminator::Switch(Vec::new())),
        Exit::Indirect | Exit::Return => (insns.len(), span.end, Terminator::Leave),
    };
    let origin = Origin::at(insns.get(skipped).map_or(span.end, |first| first.addr));
    let block = Block::new(origin, copies(program, body, &insns[skipped..kept.max(skipped)]), terminator);
    Block { is_entry: skipped < insns.len(), end: Origin::at(end), ..block }
}

pub(crate) fn copies(program: &Program, body: &Body, insns: &[Insn]) -> Vec<Instruction> {
    let copy = |insn: &Insn| {
        let mut copy = Instruction::copy(Encoded::new(*insn, body.bytes_of(insn)));
        if insn.is_call() {
            // `longjmp` comes back by an indirect jump, so the marker after `setjmp` must stay right after the call.
            let next = Span::sized(insn.end(), 1).select(&body.insns, |next| next.addr);
            copy.is_unique = program.is_told_apart(insn);
            copy.is_fixed = copy.is_unique && insn.destination().is_some()
                || next.iter().any(|next| next.role == Role::Marker)
                || program.reads_link_after(insn);
        }
        copy
    };
    insns.iter().map(copy).collect()
}

/// Names the switches whose copies may read a table of their own, for which the veneer registers must be dead.
pub(crate) fn describe_lookups(program: &Program, body: &Body, region: &mut Region) {
    let lookups = program.lookups_in(body.span);
    let live = if lookups.is_empty() { Vec::new() } else { program.liveness().in_body(program, body) };
    let is_free =
        |addr| body.insns.binary_search_by_key(&addr, |insn| insn.addr).is_ok_and(|at| live[at].registers.is_empty());
    let free = lookups.iter().filter(|lookup| is_free(lookup.load));
    region.lookups = free.map(|lookup| Lookup { load: lookup.load, jump: lookup.jump }).collect();
}

/// Gives the sizes of the frames. Without those, no frame is inlined in the region or from it, and no code sinks.
pub(crate) fn describe_frames(program: &Program, frame: &OldFrame, region: &mut Region) {
    if program.edits_interrupted_code() {
        return;
    }
    let starts = || [frame.span.start].into_iter().chain(frame.rows.after(frame.span.start).iter().map(|row| row.0));
    let spans = starts().zip(starts().skip(1).chain([frame.span.end])).map(|(start, end)| Span::new(start, end));
    region.frame_sizes =
        spans.zip(frame.rows.iter()).filter_map(|(span, row)| Some((span, plain_size(program, row)?))).collect();

    // A jump that keeps the frame leads to another part of the same function, with rows of its own.
    let with_frame = region.blocks.iter().filter(|block| region.frame_size_at(block.end.addr) != Some(SLOT));
    let exits = with_frame.flat_map(|block| block.terminator.edges()).filter_map(|edge| match edge.to {
        Destination::Code(addr) if !frame.span.contains(addr) => {
            Some((Span::sized(addr, 1), foreign_size(program, addr)?))
        }
        _ => None,
    });
    let exits: Vec<_> = exits.collect();
    region.frame_sizes.extend(exits);
    region.frame_sizes.sort_unstable();
    region.frame_sizes.dedup();
    region.catching =
        frame.call_sites(frame.span).filter(|site| site.landing_pad.is_some()).map(|site| site.span).collect();
}

fn foreign_size(program: &Program, addr: Addr) -> Option<u32> {
    plain_size(program, program.frames.rows(program.frames.covering(addr)?).ok()?.at(addr))
}

/// The size of the frame, if it is counted from the stack pointer and all that it saves lies at fixed places in it.
fn plain_size(program: &Program, row: &Row) -> Option<u32> {
    let Cfa::Register { register, offset } = row.cfa else { return None };
    let is_plain = row.rules.iter().all(|rule| matches!(rule.1, Rule::SavedAt(_) | Rule::Same));
    offset.try_into().ok().filter(|_| is_plain && register == program.isa.conventions().dwarf_stack_pointer)
}

/// Keeps what a program can see of the pointers that will lead into `region`: labels stay distinct, and a function's
/// address stays aligned. The passes must have run.
pub(crate) fn protect_pointers(program: &Program, body: &Body, region: &mut Region) {
    let has_labels = body.xrefs.iter().any(|xref| matches!(xref.kind, XrefKind::Label { stored_at: Some(_) }));
    for block in region.blocks.iter_mut().filter(|block| block.is_entry) {
        let addr = block.origin.addr;
        if addr == body.span.start && program.is_only_virtual(addr) {
            block.align = block.align.max(program.alignment_of(addr) as u8);
        }
        let may_take_no_bytes =
            has_labels && block.instructions.is_empty() && matches!(block.terminator, Terminator::Jump(_));
        if may_take_no_bytes && body.xrefs_in(Span::sized(addr, 1)).iter().any(|xref| xref.kind.is_value()) {
            block.instructions.push(Instruction::synthetic(Synthetic::Nop, block.origin));
        }
    }
}

/// Takes the blocks whose entries the passes have dropped off those that are copied. False if there are none.
pub(crate) fn forget_dropped(body: &Body, region: &Region, is_copied: &mut [bool]) -> bool {
    let entries: FxHashSet<_> = region.blocks.iter().filter(|it| it.is_entry).map(|it| it.origin.addr).collect();
    let lacks_entry = |id| body.insns_of(id).get(body.markers(id)).is_some_and(|first| !entries.contains(&first.addr));
    let dropped: Vec<_> = body.block_ids().filter(|&id| is_copied[id.index()] && lacks_entry(id)).collect();
    dropped.iter().for_each(|id| is_copied[id.index()] = false);
    !dropped.is_empty()
}
