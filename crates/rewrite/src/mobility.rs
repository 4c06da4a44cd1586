//! Marks the instructions of a region that may be deferred, from the unwind rows and the liveness of flags.
//!
//! A store is a *save* if some row says that its register lies in its slot. Only the function's restores and unwinders
//! are taken to read such a slot, unless the function forms an address on the stack before it has a frame.

use hotfold_base::Addr;
use hotfold_elf::unwind::{Cfa, Row, Rule};
use hotfold_ir::{Block, Condition, Mobility, Region, Terminator};
use hotfold_isa::effects::Effects;
use hotfold_isa::{Flow, Insn, Isa, Reg, RegSet, Source};
use hotfold_opt::{Goal, leaks_the_stack};
use hotfold_program::{Body, Program};

use crate::emit::OldFrame;

/// Does nothing unless the frames of `region` are described, and some block runs often enough for the `goal`.
pub(crate) fn describe(program: &Program, goal: Goal, body: &Body, frame: &OldFrame, region: &mut Region) {
    if region.frame_sizes.is_empty() || !region.blocks.iter().any(|block| goal.may_sink(block.count)) {
        return;
    }
    let (isa, mut effects) = (program.isa, Effects::default());
    let may_land_anywhere = frame.call_sites(frame.span).next().is_some() && program.may_cancel_anywhere();
    if may_land_anywhere
        || !frame.rows.iter().all(|row| is_simple(isa, row))
        || exposes_its_stack(isa, body, region, &mut effects)
    {
        return;
    }
    region.has_simple_rows = true;
    let mut slots: Vec<_> = frame.rows.iter().flat_map(|row| saves(isa, row)).collect();
    slots.sort_unstable();
    slots.dedup();
    let live = program.liveness().in_body(program, body);
    let has_dead_flags =
        |addr| body.insns.binary_search_by_key(&addr, |insn| insn.addr).is_ok_and(|index| live[index].flags.is_empty());
    let mut marker = Marker { isa, frame, slots, has_dead_flags: &has_dead_flags, effects };
    region.blocks.iter_mut().for_each(|block| marker.mark(block));
}

fn is_simple(isa: &dyn Isa, row: &Row) -> bool {
    let bases = [isa.conventions().stack_pointer, isa.conventions().frame_pointer].map(Some);
    matches!(row.cfa, Cfa::Register { register, .. } if bases.contains(&isa.register_of_dwarf(register)))
        && row.rules.iter().all(|rule| matches!(rule.1, Rule::SavedAt(_) | Rule::Same))
}

/// Each general register that `row` finds on the stack, with its offset from the canonical frame address.
fn saves(isa: &dyn Isa, row: &Row) -> impl Iterator<Item = (Reg, i64)> {
    row.rules.iter().filter_map(|&(number, rule)| match rule {
        Rule::SavedAt(offset) => Some((isa.register_of_dwarf(number)?, offset)),
        _ => None,
    })
}

/// Whether the function copies its stack pointer while it has no frame. It may then reach its saves through the copy.
fn exposes_its_stack(isa: &dyn Isa, body: &Body, region: &Region, effects: &mut Effects) -> bool {
    let conventions = isa.conventions();
    let frameless = region.frame_sizes.iter().filter(|frame| i64::from(frame.1) == conventions.entry_frame_size);
    frameless.flat_map(|frame| frame.0.select(&body.insns, |insn| insn.addr)).any(|insn| {
        isa.lift(body.bytes_of(insn), insn.addr, effects)
            && insn.flow == Flow::Next
            && leaks_the_stack(effects, conventions.stack_pointer)
    })
}

struct Marker<'m> {
    isa: &'m dyn Isa,
    frame: &'m OldFrame<'m>,
    /// The saves of all rows. Sorted.
    slots: Vec<(Reg, i64)>,
    has_dead_flags: &'m dyn Fn(Addr) -> bool,
    effects: Effects,
}

impl Marker<'_> {
    fn mark(&mut self, block: &mut Block) {
        let (isa, stack_pointer) = (self.isa, self.isa.conventions().stack_pointer);
        let branch = match block.terminator {
            Terminator::Branch { condition: Condition::Of(branch), .. } => Some(branch.insn),
            _ => None,
        };
        // How far the canonical frame address lies above the stack pointer. Rows with a frame pointer do not say.
        let mut depth = None;
        for instruction in &mut block.instructions {
            let Some(&insn) = instruction.insn() else { continue };
            if let Cfa::Register { register, offset } = self.frame.rows.at(insn.addr).cfa
                && register == isa.conventions().dwarf_stack_pointer
            {
                depth = Some(offset);
            }
            let is_lifted = instruction.lift(isa, &mut self.effects);
            let feeds = |branch: Insn| {
                insn.end() == branch.addr && [branch.target, branch.end()].into_iter().all(self.has_dead_flags)
            };
            instruction.mobility = match () {
                () if !is_lifted => Mobility::Stays,
                () if self.is_save(depth) || self.sets_what_no_unwinder_needs(&insn) => Mobility::Sinks,
                () if self.effects.writes().registers.is_empty() && branch.is_some_and(feeds) => Mobility::FeedsBranch,
                () => Mobility::Stays,
            };
            let step = self.effects.stack_step(stack_pointer).filter(|_| is_lifted && !insn.is_call());
            depth = depth.zip(step).and_then(|(depth, step)| depth.checked_sub(step));
        }
    }

    fn is_save(&self, depth: Option<i64>) -> bool {
        let store = self.effects.as_stack_access(self.isa.conventions().stack_pointer).filter(|it| it.is_store);
        store.zip(depth).is_some_and(|(store, depth)| {
            let is_named = |(slot, reg)| self.slots.binary_search(&(reg, i64::from(slot).wrapping_sub(depth))).is_ok();
            store.offset >= store.step && store.words().all(is_named)
        })
    }

    fn sets_what_no_unwinder_needs(&self, insn: &Insn) -> bool {
        let conventions = self.isa.conventions();
        let (to, is_on_stack) = match self.effects.as_assignment(conventions.stack_pointer) {
            Some((to, source)) => (to, matches!(source, Source::Stack(_))),
            None => match self.effects.as_computation().filter(|&to| to != conventions.stack_pointer) {
                Some(to) => (to, false),
                None => return false,
            },
        };
        let row = self.frame.rows.at(insn.end());
        let is_free = to == conventions.stack_pointer
            || conventions.scratch.without(conventions.linkage).contains(to)
            || saves(self.isa, row).map(|save| save.0).collect::<RegSet>().without(conventions.linkage).contains(to);
        let is_base =
            matches!(row.cfa, Cfa::Register { register, .. } if self.isa.register_of_dwarf(register) == Some(to));
        is_free
            && (!is_base || is_on_stack)
            && (self.effects.writes().flags.is_empty() || (self.has_dead_flags)(insn.end()))
    }
}
