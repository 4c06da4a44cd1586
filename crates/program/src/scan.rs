//! One linear pass over a range of code, for what it refers to and what it is like.

use hotfold_base::{Addr, Span};
use hotfold_elf::unwind::Lsda;
use hotfold_isa::{Flow, Insn, Reference};

use crate::function::Traits;
use crate::{Function, Pin, Program, Xref, XrefKind, address_dependent, liveness, return_addresses};

/// Scans `function`, which need not be among the program's yet, and returns what it refers to.
pub(crate) fn function(program: &Program, function: &mut Function) -> Vec<Xref> {
    let insns = program.decode(function.span);
    program.starts.mark(insns.iter().map(|insn| insn.addr));
    let notable = notable(&insns);
    let mut xrefs = xrefs(program, function.span, &notable);
    if notable.iter().any(|insn| insn.flow == Flow::Invalid) {
        function.pin(Pin::Undecodable);
        function.opaque = true;
        doubt(program, &insns, &mut xrefs);
    } else {
        function.traits = traits(function.span, &insns, &notable);
    }
    function.traits.has_marked_join = liveness::mark_straight_lines(program, &insns);
    let is_own_import = |target| program.import_at(target).is_some_and(|import| import.may_be_own);
    function.traits.jumps_to_own_import =
        xrefs.iter().any(|xref| xref.kind == XrefKind::Jump && is_own_import(xref.target));
    function.traits.reads_return_address = return_addresses::reads_return_address(program, function, &insns);
    // The symbol before a function that is checked by kCFI names a hash, in the form of an instruction.
    if function.fde.is_none() && insns.iter().all(|insn| insn.flow == Flow::Next) {
        function.pin(Pin::DataInCode);
    }
    for insn in &notable {
        match insn.destination().filter(|&target| function.span.contains(target)) {
            Some(target) if !program.starts.contains(target) => function.pin(Pin::OverlappingInstructions),
            Some(target) if insn.flow == Flow::Call && target != function.span.start => {
                function.pin(Pin::CallsItsOwnMiddle)
            }
            _ => {}
        }
    }
    if address_dependent::calls_for_more_stack(program, &insns) {
        function.pin(Pin::ReturnAddress);
    }
    if let Err(pin) = unwind_data(program, function, &mut xrefs) {
        function.pin(pin);
    }
    xrefs
}

/// The instructions that name an address or change the flow. Picking them takes no branch, and saves many later.
fn notable(insns: &[Insn]) -> Vec<Insn> {
    let (mut notable, mut count) = (insns.to_vec(), 0);
    for insn in insns {
        notable[count] = *insn;
        count += usize::from((insn.flow != Flow::Next) | (insn.reference != Reference::None) | (insn.immediate != 0));
    }
    notable.truncate(count);
    notable
}

/// What the bytes between functions would refer to, if they are code.
pub(crate) fn gap(program: &Program, gap: Span, insns: &[Insn]) -> Vec<Xref> {
    let mut xrefs = xrefs(program, gap, insns);
    doubt(program, insns, &mut xrefs);
    xrefs
}

/// Data that is decoded as code yields jumps to anywhere, and loads from anywhere. A load would pin what it names, so
/// it is not believed if it lies among bytes that are no instructions and names code that is far away.
fn doubt(program: &Program, insns: &[Insn], xrefs: &mut [Xref]) {
    const NEIGHBOURS: usize = 16;
    const NEAR: u64 = 4096;
    let is_noise = |xref: &Xref| {
        let at = insns.partition_point(|insn| insn.addr < xref.source);
        let around = &insns[at.saturating_sub(NEIGHBOURS)..insns.len().min(at + NEIGHBOURS)];
        matches!(xref.kind, XrefKind::Access | XrefKind::Address)
            && xref.target.relative_to(xref.source).unsigned_abs() > NEAR
            && program.is_code(xref.target)
            && around.iter().any(|insn| insn.flow == Flow::Invalid)
    };
    for xref in xrefs.iter_mut().filter(|xref| xref.kind.is_arrival() || is_noise(xref)) {
        xref.kind = XrefKind::Suspect;
    }
}

fn xrefs(program: &Program, span: Span, insns: &[Insn]) -> Vec<Xref> {
    let (mut xrefs, image) = (Vec::new(), program.image.span());
    let constants_are_addresses = !program.image.position_independent;
    for insn in insns {
        let mut add = |target, kind| xrefs.push(Xref { target, source: insn.addr, kind });
        match insn.destination().filter(|&target| !span.contains(target)) {
            Some(target) if insn.flow != Flow::Call => add(target, XrefKind::Jump),
            Some(target) if !program.declared_starts.contains(&target) => add(target, XrefKind::Call),
            _ => {}
        }
        match insn.reference {
            Reference::Access => add(insn.target, XrefKind::Access),
            Reference::Address => add(insn.target, XrefKind::Address),
            Reference::Displacement if constants_are_addresses => add(insn.target, XrefKind::Constant),
            _ => {}
        }
        if constants_are_addresses && insn.immediate != 0 {
            add(Addr(insn.immediate), XrefKind::Constant);
        }
    }
    xrefs.retain(|xref| image.contains(xref.target));
    xrefs
}

fn traits(span: Span, insns: &[Insn], notable: &[Insn]) -> Traits {
    let last = insns.iter().rfind(|insn| insn.role != hotfold_isa::Role::Nop);
    let leaves = |insn: &Insn| match insn.flow {
        Flow::Return | Flow::IndirectJump => true,
        Flow::Jump | Flow::Branch => !span.contains(insn.target),
        _ => false,
    };
    Traits {
        never_returns: !notable.iter().any(leaves) && last.is_some_and(|last| last.is_call() || !last.continues()),
        has_indirect_jump: notable.iter().any(|insn| insn.flow == Flow::IndirectJump),
        runs_off_its_end: last.is_none_or(Insn::continues),
        ..Traits::default()
    }
}

fn unwind_data(program: &Program, function: &Function, xrefs: &mut Vec<Xref>) -> Result<(), Pin> {
    let Some(fde) = program.fde(function) else { return Ok(()) };
    if program.frames.cies[fde.cie].is_signal {
        return Err(Pin::SignalFrame);
    }
    if let Some(lsda) = Lsda::parse(program.image, fde).map_err(|_| Pin::ExceptionTable)? {
        let pads = lsda.call_sites.iter().filter_map(|site| site.landing_pad);
        xrefs.extend(pads.map(|target| Xref { target, source: function.span.start, kind: XrefKind::LandingPad }));
    }
    if program.frames.is_movable(fde) { Ok(()) } else { Err(Pin::UnwindData) }
}
