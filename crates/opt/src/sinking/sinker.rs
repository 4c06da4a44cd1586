//! Runs through a block, deferring what it may, and catching up on what the other instructions need.
//!
//! The source of a deferred move is a register of the new code, which may itself be the destination of another move.
//! Such chains never form a cycle, so a move can always be made once those that depend on its destination are.

use hotfold_ir::{Block, Condition, Instruction, Mobility, Op, Origin, Terminator};
use hotfold_isa::{Comparison, Deferred, Encoded, Isa, Reg, RegSet, Source, StackAccess, Synthetic, rename_reads};

use super::folding;
use super::step::{Kind, Step};

const WORD: i32 = StackAccess::WORD;
/// How far the stack pointer may be from its place. Protection against stack clashes counts saves as probes, so what
/// goes without must be well under a page.
const FARTHEST: i32 = 0x400;
const SPILL_SIZE: u32 = 5;

/// A part of a state that is deferred or not as one: the move to the register with this number, or the frame.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Item(pub u8);

impl Item {
    /// The saves and the stack pointer.
    pub const FRAME: Self = Self(32);
    /// The same of an inlined callee, within a frame that is deferred already. It is not decided on.
    pub const INNER_FRAME: Self = Self(33);
    pub const COUNT: usize = 34;

    pub fn bit(self) -> Items {
        1 << self.0
    }
}

/// A set of [`Item`]s.
pub(super) type Items = u64;

pub(super) fn items_of(state: &Deferred) -> Items {
    let has_frame = state.stack != 0 || !state.saves.is_empty();
    Items::from(state.moved().0) | if has_frame { Item::FRAME.bit() } else { 0 }
}

/// `state` without the items that are not `kept`.
pub(super) fn restricted(state: &Deferred, kept: Items) -> Deferred {
    let moves = state.moves.iter().copied().filter(|entry| Item(entry.0.0).bit() & kept != 0).collect();
    if kept & Item::FRAME.bit() == 0 {
        Deferred { moves, ..Deferred::default() }
    } else {
        Deferred { moves, ..state.clone() }
    }
}

/// Receives the new code. Each instruction comes with the state before it.
pub(super) trait Output {
    /// Whether to begin deferring `item`.
    fn sinks(&mut self, item: Item) -> bool;
    /// An instruction of this size does not run, thanks to `item`.
    fn omit(&mut self, item: Item, size: u32);
    /// An instruction runs, as `changed` if it has other operands.
    fn keep(&mut self, instruction: &Instruction, changed: Option<Op>, state: &Deferred);
    /// An instruction is added for the sake of `item`.
    fn add(&mut self, item: Item, op: Op, origin: Origin, state: &Deferred);
}

/// What becomes of a block's branch.
#[derive(Clone, Copy)]
pub(super) enum Ending {
    Unchanged,
    Renamed(Encoded),
    /// It always takes the edge with this index.
    Decided(usize),
}

pub(super) struct Sinker<'s, O> {
    pub isa: &'s dyn Isa,
    pub state: Deferred,
    /// Where the original is.
    pub origin: Origin,
    pub out: O,
    /// Whether the frame has been deferred in this block, and no address in it has escaped since.
    is_private: bool,
}

impl<'s, O: Output> Sinker<'s, O> {
    pub fn new(isa: &'s dyn Isa, state: Deferred, origin: Origin, out: O) -> Self {
        Self { isa, state, origin, out, is_private: false }
    }

    pub fn run(&mut self, block: &Block, steps: &[Step]) -> Ending {
        let last = &steps[block.instructions.len()];
        let foldable = match (&block.terminator, &last.kind) {
            (Terminator::Branch { condition: Condition::Of(branch), .. }, Kind::Plain) => Some(branch),
            _ => None,
        };
        for (instruction, step) in block.instructions.iter().zip(steps) {
            self.origin = instruction.origin;
            if instruction.mobility == Mobility::FeedsBranch
                && let Some(ending) = foldable.and_then(|branch| self.fold(instruction.original(), branch, step.reads))
            {
                self.origin = block.end;
                return ending;
            }
            self.step(instruction, step);
        }
        self.origin = block.end;
        match (foldable, &last.kind) {
            (Some(branch), _) => self
                .fold(None, branch, last.reads)
                .unwrap_or_else(|| self.operands(Some(branch), last).map_or(Ending::Unchanged, Ending::Renamed)),
            (None, Kind::Plain) => Ending::Unchanged,
            (None, kind) => {
                self.flush(matches!(kind, Kind::Leave));
                Ending::Unchanged
            }
        }
    }

    fn fold(&mut self, test: Option<&Encoded>, branch: &Encoded, reads: RegSet) -> Option<Ending> {
        let constant = reads.iter().find(|&reg| matches!(self.state.source_of(reg), Some(Source::Constant(_))))?;
        let is_taken = folding::decide(self.isa, &self.state, test, branch)?;
        test.into_iter().chain([branch]).for_each(|it| self.out.omit(Item(constant.0), it.insn.len.into()));
        Some(Ending::Decided(is_taken.into()))
    }

    fn step(&mut self, instruction: &Instruction, step: &Step) {
        let (size, frame) = (instruction.size(), self.frame_item());
        self.is_private |= self.has_frame();
        match step.kind {
            Kind::Assign(to, source) if self.defer_move(to, source, size) => return,
            Kind::Assign(_, Source::Stack(_)) | Kind::Escape => self.flush_frame(false),
            Kind::Assign(..) | Kind::Compute if self.fold_result(instruction, step) => return,
            Kind::Assign(..) | Kind::Compute | Kind::Plain => {}
            Kind::Adjust if self.may_move_stack(step) => {
                self.out.omit(frame, size);
                self.defer_step(step.moves_stack);
                return self.drop_released(instruction);
            }
            Kind::Adjust if step.moves_stack < 0 => self.flush_frame(false),
            Kind::Adjust => self.sync_stack(),
            Kind::Save(access) if self.defer_save(access, step) => return self.out.omit(frame, size),
            Kind::Save(access) | Kind::Access(access) if self.access(access, size) => return,
            Kind::Save(access) | Kind::Access(access) => {
                self.expose(access.offset..access.offset + WORD * access.words().count() as i32);
            }
            Kind::OnStack(ref accessed) => self.expose(accessed.clone()),
            Kind::Compare(comparison) => return self.compare(instruction, comparison, step),
            Kind::Leave => self.flush(true),
            Kind::Barrier | Kind::System => self.flush(false),
        }
        let renamed = self.operands(instruction.original(), step);
        self.out.keep(instruction, renamed.map(Op::Rewritten), &self.state);
        self.state.moves.retain(|entry| !step.writes.contains(entry.0));
        self.shift(step.moves_stack);
        self.drop_released(instruction);
    }

    /// Gives a register the constant that `instruction` would compute. False unless all that it reads are constants.
    fn fold_result(&mut self, instruction: &Instruction, step: &Step) -> bool {
        let is_constant = |reg| matches!(self.state.source_of(reg), Some(Source::Constant(_)));
        let Some(first) = step.reads.iter().next().filter(|_| step.reads.iter().all(is_constant)) else { return false };
        let result = instruction.original().and_then(|encoded| folding::compute(self.isa, &self.state, encoded));
        let Some((to, source)) = result.map(|(to, number)| (to, Source::Constant(number))) else { return false };
        let Some(assignment) = self.isa.assign(to, source) else { return false };
        if self.state.source_of(to).is_some() && self.assign(to, source) {
            self.out.omit(Item(first.0), instruction.size());
        } else if !self.defer_move(to, source, instruction.size()) {
            self.clear(to);
            self.out.keep(instruction, Some(Op::Rewritten(assignment)), &self.state);
            self.state.moves.retain(|entry| entry.0 != to);
        }
        true
    }

    /// A register whose new value is deferred is free meanwhile, so the comparison need not spill one.
    fn compare(&mut self, instruction: &Instruction, mut comparison: Comparison, step: &Step) {
        let transfer = self.operands(Some(&comparison.transfer), step).unwrap_or(comparison.transfer);
        let holders = self.state.saves.iter().map(|save| save.1);
        let needed: RegSet = self.state.moves.iter().filter_map(|entry| entry.1.register()).chain(holders).collect();
        let spare = self.state.moved().without(needed).iter().next();
        match (self.isa.worth_of_spare(&comparison), spare) {
            (None, _) => comparison.transfer = transfer,
            (Some(worth), Some(reg)) => {
                (0..worth).for_each(|_| self.out.omit(Item(reg.0), SPILL_SIZE));
                (comparison.transfer, comparison.spare) = (transfer, spare);
            }
            (Some(_), None) => self.flush(false),
        }
        self.out.keep(instruction, Some(Op::Synthetic(Synthetic::Compare(comparison.into()))), &self.state);
    }

    /// Makes way for what an instruction writes, and gives it what it reads. Returns it if it must read other registers.
    fn operands(&mut self, encoded: Option<&Encoded>, step: &Step) -> Option<Encoded> {
        step.writes.iter().for_each(|reg| self.clear(reg));
        loop {
            let stand_in = |reg| match self.state.source_of(reg)? {
                Source::Register(from) => Some(from),
                Source::LowHalf(from) if !step.wide_reads.contains(reg) => Some(from),
                _ => None,
            };
            let moved = step.reads.within(self.state.moved());
            let (first, needed) = (moved.iter().next()?, moved.iter().find(|&reg| stand_in(reg).is_none()));
            let renamed = encoded.filter(|_| needed.is_none());
            match renamed.and_then(|encoded| rename_reads(self.isa, encoded, &|reg| stand_in(reg).unwrap_or(reg))) {
                None => self.make_move(needed.or(moved.within(step.writes).iter().next()).unwrap_or(first)),
                renamed => return renamed,
            }
        }
    }

    /// False if the move must be made now.
    fn defer_move(&mut self, to: Reg, source: Source, size: u32) -> bool {
        let resolved = match (source, source.register().and_then(|from| self.state.source_of(from))) {
            (Source::Stack(_), _) if !self.has_frame() => return false,
            (_, None) => source,
            (_, Some(Source::Stack(_))) => return false,
            (Source::LowHalf(_), Some(Source::Register(from))) => Source::LowHalf(from),
            (Source::LowHalf(_), Some(Source::Constant(number))) => Source::Constant(number & i64::from(u32::MAX)),
            (_, Some(known)) => known,
        };
        if resolved == Source::Register(to) || self.state.source_of(to) == Some(resolved) {
            let is_done = self.assign(to, resolved);
            is_done.then(|| self.out.omit(Item(source.register().unwrap_or(to).0), size));
            return is_done;
        }
        let may_defer = self.state.source_of(to) != Some(Source::Constant(0))
            && !self.depends_on(resolved, to)
            && (resolved == source || self.isa.assign(to, resolved).is_some());
        let is_deferred = may_defer && self.out.sinks(Item(to.0)) && self.assign(to, resolved);
        is_deferred.then(|| self.out.omit(Item(to.0), size));
        is_deferred
    }

    /// Notes that the original's `to` is now `source`. False if that would form a cycle or lose a zeroing.
    fn assign(&mut self, to: Reg, source: Source) -> bool {
        let (is_home, before) = (source == Source::Register(to), self.state.source_of(to));
        if !is_home && self.depends_on(source, to) || before == Some(Source::Constant(0)) && before != Some(source) {
            return false;
        }
        self.state.moves.retain(|entry| entry.0 != to);
        let index = self.state.moves.partition_point(|entry| entry.0 < to);
        self.state.moves.insert_many(index, (!is_home).then_some((to, source)));
        true
    }

    fn depends_on(&self, source: Source, reg: Reg) -> bool {
        std::iter::successors(source.register(), |&from| self.state.source_of(from)?.register()).any(|from| from == reg)
    }

    fn has_frame(&self) -> bool {
        self.state.stack > 0 || !self.state.saves.is_empty()
    }

    /// The item to which the stack instructions at the origin belong.
    fn frame_item(&self) -> Item {
        let depth = self.origin.frame.depth as i32;
        let has_outer = self.state.stack > depth || self.state.saves.last().is_some_and(|save| save.0 >= depth);
        if self.origin.frame.inlined_at.is_some() && has_outer { Item::INNER_FRAME } else { Item::FRAME }
    }

    /// A frame is deferred from its start or not at all, since an address in it may have escaped otherwise.
    fn may_move_stack(&mut self, step: &Step) -> bool {
        let (by, is_lagging) = (step.moves_stack, self.state.stack < 0);
        let stack = self.state.stack - by;
        stack.abs() <= FARTHEST
            && (self.has_frame()
                || self.is_private && by <= 0
                || is_lagging && stack <= 0
                || by < 0 && step.is_frameless && self.out.sinks(Item::FRAME))
    }

    fn defer_save(&mut self, access: StackAccess, step: &Step) -> bool {
        let holder = |reg| match self.state.source_of(reg) {
            None => Some(reg),
            Some(Source::Register(from)) => Some(from),
            Some(_) => None,
        };
        let saves: Option<Vec<_>> = access.words().map(|(slot, reg)| Some((slot, holder(reg)?))).collect();
        let is_new = |slot: i32| self.state.saves.iter().all(|save| (save.0 - slot).abs() >= WORD);
        let is_sound = |saves: &Vec<(i32, Reg)>| saves.iter().all(|save| is_new(save.0) && save.0 % WORD == 0);
        let may_begin = self.is_private || step.is_frameless;
        let Some(saves) = saves.filter(is_sound).filter(|_| may_begin && self.may_move_stack(step)) else {
            return false;
        };
        self.state.saves.extend(saves);
        self.state.saves.sort_unstable();
        self.defer_step(access.step);
        true
    }

    /// Restores what was never saved, and makes the rest of `access` without moving the stack pointer. False if it must
    /// run as it is.
    fn access(&mut self, access: StackAccess, size: u32) -> bool {
        let (frame, holder) =
            (self.frame_item(), |state: &Deferred, slot| state.saved_in(slot).filter(|_| !access.is_store));
        let is_plain = |state: &Deferred, (slot, reg): (i32, Reg)| match holder(state, slot) {
            Some(from) => from == reg || access.second.is_none(),
            None => state.saves.iter().all(|save| (save.0 - slot).abs() >= WORD),
        };
        for (slot, reg) in access.words() {
            match holder(&self.state, slot) {
                None if access.is_store => self.make_move(reg),
                None => self.clear(reg),
                Some(_) if self.state.source_of(reg) == Some(Source::Constant(0)) => self.make_move(reg),
                Some(_) => {}
            }
        }
        let mut real = access.words().filter(|word| holder(&self.state, word.0).is_none());
        let rest = real.next().map(|(slot, first)| {
            let second = real.next().map(|word| word.1);
            StackAccess { offset: slot - self.state.stack, first, second, step: 0, ..access }
        });
        let is_as_it_was = self.state.stack == 0 && rest.is_some_and(|rest| rest.words().eq(access.words()));
        let is_free = |(_, reg)| !access.is_store || self.state.source_of(reg).is_none();
        let may_lag = (self.state.stack - access.step).abs() <= FARTHEST && (self.has_frame() || access.step >= 0);
        if is_as_it_was || !may_lag || !access.words().all(|word| is_plain(&self.state, word) && is_free(word)) {
            return false;
        }
        let encoded = rest.map(|rest| self.isa.access_stack(rest).filter(|_| self.is_protected(rest.offset)));
        let cycles = |(slot, reg)| {
            holder(&self.state, slot).is_some_and(|from| from != reg && self.depends_on(Source::Register(from), reg))
        };
        if encoded == Some(None) || access.words().any(cycles) {
            return false;
        }

        self.out.omit(frame, size);
        encoded.flatten().into_iter().for_each(|it| self.out.add(frame, Op::Rewritten(it), self.origin, &self.state));
        for (slot, reg) in access.words().filter(|_| !access.is_store) {
            self.assign(reg, Source::Register(holder(&self.state, slot).unwrap_or(reg)));
        }
        self.defer_step(access.step);
        true
    }

    /// Whether a signal leaves alone what lies at this offset from the new stack pointer.
    fn is_protected(&self, offset: i32) -> bool {
        offset >= -(self.isa.conventions().red_zone as i32)
    }

    /// The original adds `by` to its stack pointer, and the new code does not.
    fn defer_step(&mut self, by: i32) {
        self.state.stack -= by;
        self.shift(by);
    }

    /// Counts places from a stack pointer that is higher by `by`.
    fn shift(&mut self, by: i32) {
        let lowest = -(self.isa.conventions().red_zone as i32);
        self.state.saves.retain(|save| {
            save.0 -= by;
            save.0 >= lowest
        });
        for (_, source) in &mut self.state.moves {
            if let Source::Stack(offset) = source {
                *offset -= by;
            }
        }
    }

    /// Unwind rows may name a popped slot until their function returns. For an inlined one, that is here.
    fn drop_released(&mut self, instruction: &Instruction) {
        if instruction.op == Op::Synthetic(Synthetic::ReleaseSlot) {
            self.state.saves.retain(|save| save.0 >= 0);
        }
    }

    /// Catches up on everything. Popped slots stay deferred if the function `is_left`.
    pub fn flush(&mut self, is_left: bool) {
        self.flush_frame(is_left);
        while let Some(&(to, _)) = self.state.moves.first() {
            self.make_move(to);
        }
    }

    /// Catches up on what `wanted` lacks. That may take more with it.
    pub fn reduce_to(&mut self, wanted: &Deferred) {
        if items_of(wanted) & Item::FRAME.bit() == 0 {
            self.flush_frame(false);
        }
        while let Some(&(to, _)) = self.state.moves.iter().find(|entry| !wanted.moves.contains(entry)) {
            self.make_move(to);
        }
        while let Some(&(slot, _)) = self.state.saves.iter().rfind(|save| !wanted.saves.contains(save)) {
            self.make_save(slot);
        }
        if wanted.stack == 0 {
            self.sync_stack();
        }
    }

    fn flush_frame(&mut self, is_left: bool) {
        self.is_private = false;
        self.sync_stack();
        while let Some(&(slot, _)) = self.state.saves.iter().find(|save| save.0 >= 0 || !is_left) {
            self.make_save(slot);
        }
    }

    /// Makes the stack pointer and these bytes of the stack what they are in the original.
    fn expose(&mut self, bytes: std::ops::Range<i32>) {
        self.sync_stack();
        while let Some(&(slot, _)) = self.state.saves.iter().find(|it| it.0 < bytes.end && bytes.start < it.0 + WORD) {
            self.make_save(slot);
        }
    }

    /// Moves the stack pointer to its place, as far as it can with the saves that lie on the way.
    fn sync_stack(&mut self) {
        while self.state.stack > 0 && (self.try_save(self.state.stack - WORD, true) || self.try_save(0, true)) {}
        if self.state.stack != 0 {
            self.compensate(
                Item::FRAME,
                self.isa.assign(self.isa.conventions().stack_pointer, Source::Stack(-self.state.stack)),
            );
            self.state.stack = 0;
        }
    }

    /// Makes a save in one instruction if there is one, with its neighbour if that is free. If `pushes`, the stack
    /// pointer moves to the slot.
    fn try_save(&mut self, slot: i32, pushes: bool) -> bool {
        let (Some(first), offset) = (self.state.saved_in(slot), slot - self.state.stack) else { return false };
        let step = if pushes { offset } else { 0 };
        let built = [self.state.saved_in(slot + WORD), None].into_iter().find_map(|second| {
            Some((self.isa.access_stack(StackAccess { is_store: true, offset, first, second, step })?, second))
        });
        let Some((encoded, second)) = built.filter(|_| if pushes { slot >= 0 } else { self.is_protected(offset) })
        else {
            return false;
        };
        let item = if slot < self.origin.frame.depth as i32 { self.frame_item() } else { Item::FRAME };
        self.compensate(item, Some(encoded));
        self.state.saves.retain(|save| save.0 != slot && (save.0 != slot + WORD || second.is_none()));
        self.state.stack += step;
        true
    }

    fn make_save(&mut self, slot: i32) {
        let is_next = slot == self.state.stack - WORD;
        if !(is_next && self.try_save(slot, true) || self.try_save(slot, false)) {
            self.sync_stack();
            // A save that cannot be built is dropped, and so fails its proof.
            self.try_save(slot, false);
            self.state.saves.retain(|save| save.0 != slot);
        }
    }

    fn make_move(&mut self, to: Reg) {
        let Some(source) = self.state.source_of(to) else { return };
        if let Source::Stack(_) = source {
            self.flush_frame(false);
        }
        self.vacate(to);
        self.compensate(Item(to.0), self.isa.assign(to, source));
        self.state.moves.retain(|entry| entry.0 != to);
    }

    /// Catches up on all that needs the value in `reg`.
    fn vacate(&mut self, reg: Reg) {
        while let Some(&(slot, _)) = self.state.saves.iter().rfind(|save| save.1 == reg) {
            self.make_save(slot);
        }
        while let Some(&(to, _)) = self.state.moves.iter().find(|entry| entry.1.register() == Some(reg)) {
            self.make_move(to);
        }
    }

    /// Gets `reg` ready to be overwritten.
    fn clear(&mut self, reg: Reg) {
        match self.state.source_of(reg) {
            Some(Source::Constant(0)) => self.make_move(reg),
            _ => self.vacate(reg),
        }
    }

    fn compensate(&mut self, item: Item, encoded: Option<Encoded>) {
        encoded.into_iter().for_each(|it| self.out.add(item, Op::Compensation(it), self.origin, &self.state));
    }
}
