//! Sorts instructions by what they mean for deferred work.

use std::ops::Range;

use hotfold_base::Addr;
use hotfold_ir::{Block, Condition, Destination, Instruction, Mobility, Op, Region, SLOT, Terminator};
use hotfold_isa::effects::{self, Binary, Effects, Location};
use hotfold_isa::{Comparison, Encoded, Flow, Isa, Reg, RegSet, Role, Source, StackAccess, Synthetic};

use crate::stack::{StackUse, stack_pointer_use};

/// Below a larger frame, the slot of a return address may be what touches the guard page.
const HALF_A_PAGE: u32 = 0x800;

#[derive(Clone, Debug)]
pub(super) enum Kind {
    /// It reads and writes registers, and any memory but the stack.
    Plain,
    /// The same, and it may be deferred.
    Assign(Reg, Source),
    /// It computes a register from others, and may be deferred if those are constants.
    Compute,
    /// It only moves the stack pointer, and may be deferred.
    Adjust,
    /// A store that may be deferred.
    Save(StackAccess),
    /// Any other load or store of whole registers on the stack.
    Access(StackAccess),
    /// It uses these bytes of the stack in another way.
    OnStack(Range<i32>),
    /// It needs the whole frame, as when it lets an address there escape.
    Escape,
    /// It tests the target of an indirect call or jump.
    Compare(Comparison),
    /// It leaves the function, after which popped slots mean nothing.
    Leave,
    /// It needs just the original's state.
    Barrier,
    /// A trap, a system call or a request to an emulator, which shows even the dead registers and flags.
    System,
}

#[derive(Clone, Debug)]
pub(super) struct Step {
    pub kind: Kind,
    pub reads: RegSet,
    /// Those of which more than the low half is read.
    pub wide_reads: RegSet,
    pub writes: RegSet,
    /// What it adds to the stack pointer.
    pub moves_stack: i32,
    /// Whether its function has nothing on the stack yet.
    pub is_frameless: bool,
}

impl Step {
    fn of(kind: Kind) -> Self {
        Self { kind, reads: RegSet(0), wide_reads: RegSet(0), writes: RegSet(0), moves_stack: 0, is_frameless: false }
    }

    pub fn may_sink(&self) -> bool {
        matches!(self.kind, Kind::Assign(..) | Kind::Adjust | Kind::Save(_))
    }
}

/// One step for each instruction of `block`, and one for its terminator.
pub(super) fn steps(isa: &dyn Isa, region: &Region, block: &Block) -> Vec<Step> {
    let mut effects = Effects::default();
    let mut steps: Vec<_> = block.instructions.iter().map(|it| of_instruction(isa, region, it, &mut effects)).collect();
    if let (Terminator::Leave, Some(last)) = (&block.terminator, steps.last_mut()) {
        last.kind = Kind::Leave;
    }
    // No unwind row is known for a stub on the way to another function.
    let leaves =
        block.terminator.edges().any(|edge| matches!(edge.to, Destination::Code(to) if is_foreign(region, to)));
    steps.push(match &block.terminator {
        _ if leaves => Step::of(Kind::Leave),
        Terminator::Branch { condition: Condition::Of(branch), .. } => match lifted(isa, branch, &mut effects) {
            step @ Step { kind: Kind::Plain, writes: RegSet(0), .. } => step,
            _ => Step::of(Kind::Barrier),
        },
        _ => Step::of(Kind::Plain),
    });
    steps
}

/// Whether `addr` lies in neither the region's function nor a part that was split off it.
pub(super) fn is_foreign(region: &Region, addr: Addr) -> bool {
    !region.function.contains(addr) && region.frame_size_at(addr).is_none()
}

fn of_instruction(isa: &dyn Isa, region: &Region, instruction: &Instruction, effects: &mut Effects) -> Step {
    let encoded = match &instruction.op {
        Op::Copy(encoded) if encoded.insn.flow == Flow::Next => encoded,
        Op::Copy(encoded) if encoded.insn.flow == Flow::Trap => return Step::of(Kind::System),
        Op::Synthetic(Synthetic::ReserveSlot) => {
            let is_a_probe = region.frame_size_at(instruction.origin.outermost()).is_none_or(|size| size > HALF_A_PAGE);
            let kind = if is_a_probe { Kind::Escape } else { Kind::Adjust };
            return Step { is_frameless: true, moves_stack: -(SLOT as i32), ..Step::of(kind) };
        }
        Op::Synthetic(Synthetic::ReleaseSlot) => return Step { moves_stack: SLOT as i32, ..Step::of(Kind::Adjust) },
        Op::Synthetic(Synthetic::Compare(comparison)) => return of_comparison(isa, region, instruction, comparison),
        Op::Synthetic(Synthetic::Nop) => return Step::of(Kind::Plain),
        _ => return Step::of(Kind::Barrier),
    };
    let (mut step, conventions, origin) = (lifted(isa, encoded, effects), isa.conventions(), instruction.origin);
    let (stack_pointer, sinks) = (conventions.stack_pointer, instruction.mobility == Mobility::Sinks);
    step.is_frameless = region.frame_size_at(origin.addr).map(i64::from) == Some(conventions.entry_frame_size);
    step.kind = match (effects.as_assignment(stack_pointer).filter(|_| sinks), effects.as_stack_access(stack_pointer)) {
        _ if matches!(step.kind, Kind::Barrier | Kind::System) => step.kind,
        _ if is_a_request(effects) => Kind::System,
        (_, Some(access)) if sinks && access.is_store => Kind::Save(access),
        _ if may_fault(effects) && region.catches_at(origin.outermost()) => Kind::Barrier,
        // The models of a prefetch and of a probe's no-op do not say which registers they read.
        _ if effects.ops.is_empty() && encoded.insn.role == Role::Plain => Kind::Barrier,
        (_, Some(access)) => Kind::Access(access),
        (Some((to, Source::Stack(_))), _) if to == stack_pointer => Kind::Adjust,
        (Some((to, Source::Stack(_))), _) if to != conventions.frame_pointer => step.kind,
        (Some((to, source)), _) if to != stack_pointer && isa.assign(to, source).is_some() => Kind::Assign(to, source),
        (None, _) if sinks && matches!(step.kind, Kind::Plain) => Kind::Compute,
        _ => step.kind,
    };
    step
}

/// Whether an instruction only gives a register its own value. Valgrind and simulators take that for a request.
fn is_a_request(effects: &Effects) -> bool {
    let Some(&effects::Op::Write(to, value)) = effects.ops.last() else { return false };
    let is_own = |value| effects[value] == effects::Op::Read(to);
    effects.writes() == to.into()
        && (is_own(value)
            || matches!(effects[value], effects::Op::Binary(Binary::Or, left, right) if is_own(left) && is_own(right)))
}

/// Floating-point arithmetic may trap too.
fn may_fault(effects: &Effects) -> bool {
    effects.uses_memory() || effects.ops.contains(&effects::Op::Read(Location::Rest))
}

fn of_comparison(isa: &dyn Isa, region: &Region, instruction: &Instruction, comparison: &Comparison) -> Step {
    let (transfer, mut effects) = (&comparison.transfer, Effects::default());
    isa.lift(transfer.bytes(), transfer.insn.addr, &mut effects);
    let reads = effects.target_reads();
    if reads.overlaps(isa.conventions().linkage) || region.catches_at(instruction.origin.outermost()) {
        return Step::of(Kind::Barrier);
    }
    Step { reads, wide_reads: reads, ..Step::of(Kind::Compare(*comparison)) }
}

/// The step of an instruction that stays where it is.
fn lifted(isa: &dyn Isa, encoded: &Encoded, effects: &mut Effects) -> Step {
    let (is_lifted, stack_pointer) =
        (isa.lift(encoded.bytes(), encoded.insn.addr, effects), isa.conventions().stack_pointer);
    let (reads, writes) = (effects.reads().registers, effects.writes().registers);
    if !is_lifted || effects.ops.iter().any(|op| matches!(op, effects::Op::Perform(_))) {
        let reads_all = reads.contains(stack_pointer) && reads.contains(isa.conventions().frame_pointer);
        return Step::of(if reads_all { Kind::System } else { Kind::Barrier });
    }
    let near = |offset: i64| i16::try_from(offset).ok().map(i32::from);
    let on_stack = |used| match used {
        StackUse::None => Some((Kind::Plain, 0)),
        StackUse::Plain { grows, accessed } => {
            Some((Kind::OnStack(near(accessed.start)?..near(accessed.end)?), -near(grows)?))
        }
        StackUse::Other => (!writes.contains(stack_pointer)).then_some((Kind::Escape, 0)),
    };
    let (kind, moves_stack) = on_stack(stack_pointer_use(effects, stack_pointer)).unwrap_or((Kind::Barrier, 0));
    let writes = writes.without(RegSet::of(stack_pointer));
    Step { kind, reads, wide_reads: effects.wide_reads(), writes, moves_stack, is_frameless: false }
}
