//! What the passes are told about the program as a whole.

use hotfold_base::{Addr, Machine, Span};
use hotfold_elf::abi;
use hotfold_ir::Region;
use hotfold_isa::Role;
use hotfold_opt::{Callees, Facts, Goal, Targets, inlinable_blocks, may_be_inlined};
use hotfold_program::{Body, FunctionId, Import, Program};
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use crate::emit::OldFrame;
use crate::folding::Folding;
use crate::{mobility, regions};

/// `call_targets` are the functions that each indirect call or jump is likely to reach.
pub(crate) fn of(program: &Program, folding: &Folding, mut call_targets: FxHashMap<Addr, Targets>) -> Facts {
    // Every call from one site to a function that tells sites apart must stay one call. And a stale profile may name a
    // function that no pointer leads to, and that takes flags.
    let is_allowed =
        |target| !program.may_read_return_address(target) && !program.liveness().needs_a_value_at(program, target);
    call_targets.values_mut().for_each(|targets| targets.retain(|target| is_allowed(target.0)));
    let targets = call_targets.values().flatten().map(|target| target.0);
    let stubs = program.imports.iter().filter(|import| is_plain_stub(program, import));
    // Linux maps libraries next to each other, and far from the program. AArch64 is not known to mind.
    let is_far_from_libraries = !program.image.is_library() && program.image.dynamic.value(abi::DT_NEEDED).is_some();
    Facts {
        has_distant_imports: is_far_from_libraries && program.image.machine == Machine::X86_64,
        is_loaded_as_linked: !program.image.position_independent,
        has_jump_only_targets: program.isa.conventions().has_jump_markers && program.image.guards().targets,
        flags_cross_pointers: !program.liveness().through_pointers().is_empty(),
        import_slots: stubs.map(|import| (import.stub, import.slot)).collect(),
        moved_pointers: targets
            .filter(|&target| program.is_only_virtual(target) && !folding.is_folded(target))
            .collect(),
        call_targets,
        ..Facts::new(program.image.machine)
    }
}

fn is_plain_stub(program: &Program, import: &Import) -> bool {
    const MARKER_AND_MORE: u64 = 16;
    let insns = program.decode(Span::sized(import.stub, MARKER_AND_MORE));
    let first = insns.iter().find(|insn| insn.role != Role::Marker);
    first.is_some_and(|first| program.isa.is_plain_stub(program.image.bytes_from(first.addr)))
}

/// The inlinable blocks of `functions`, each of which comes with whether its frame may be inlined too, and with what
/// `region_of` needs to give its blocks their counts.
pub(crate) fn callees<T: Send>(
    program: &Program,
    goal: Goal,
    facts: &Facts,
    functions: impl ParallelIterator<Item = (FunctionId, bool, T)>,
    region_of: impl Fn(&Body, T) -> Region + Sync,
) -> Callees {
    let candidates = functions.filter(|&(id, with_frame, _)| is_candidate(program, id, with_frame));
    let blocks = candidates.flat_map_iter(|(id, with_frame, counts)| {
        let body = program.body(id);
        let mut region = region_of(&body, counts);
        if let Some(Ok(Some(frame))) = with_frame.then(|| OldFrame::read(program, id)) {
            regions::describe_frames(program, &frame, &mut region);
            mobility::describe(program, goal, &body, &frame, &mut region);
        }
        inlinable_blocks(&region, facts)
    });
    blocks.collect()
}

/// Sorts out most functions by their first few instructions.
fn is_candidate(program: &Program, id: FunctionId, with_frame: bool) -> bool {
    const GLANCE: u64 = 16;
    let function = &program.functions[id];
    let opening = || program.decode(Span::sized(function.span.start, GLANCE.min(function.span.len())));
    function.pin.is_none()
        && !function.opaque
        && !program.edits_interrupted_code()
        && program.fde(function).is_none_or(|fde| fde.lsda().is_none())
        && !program.may_read_return_address(function.span.start)
        && may_be_inlined(program.isa, &opening(), program.image.bytes_from(function.span.start), with_frame)
}
