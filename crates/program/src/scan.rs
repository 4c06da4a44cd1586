//! One linear pass over a range of code, for what it mentions and what it is like.

use hotfold_base::{Addr, Span};
use hotfold_elf::unwind::Lsda;
use hotfold_isa::{Flow, Insn, Reference};

use crate::function::Traits;
use crate::{Function, Mention, MentionKind, Pin, Program, keyed, liveness};

/// Scans `function`, which need not be among the program's yet, and returns what it mentions.
pub(crate) fn function(program: &Program, function: &mut Function) -> Vec<Mention> {
    let insns = program.decode(function.span);
    program.starts.mark(insns.iter().map(|insn| insn.addr));
    let notable = notable(&insns);
    let mut mentions = mentions(program, function.span, &notable);
    if notable.iter().any(|insn| insn.flow == Flow::Invalid) {
        function.pin(Pin::Undecodable);
        function.opaque = true;
        doubt(program, &insns, &mut mentions);
    } else {
        function.traits = traits(function.span, &insns, &notable);
    }
    function.traits.has_marked_join = liveness::mark_straight_lines(program, &insns);
    for insn in &notable {
        match insn.destination().filter(|&target| function.span.contains(target)) {
            Some(target) if !program.starts.contains(target) => function.pin(Pin::OverlappingInstructions),
            Some(target) if insn.flow == Flow::Call && target != function.span.start => {
                function.pin(Pin::CallsItsOwnMiddle)
            }
            _ => {}
        }
    }
    if keyed::calls_for_more_stack(program, &insns) {
        function.pin(Pin::ReturnAddress);
    }
    if let Err(pin) = unwind_data(program, function, &mut mentions) {
        function.pin(pin);
    }
    mentions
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

/// What the bytes between functions would mention, if they are code.
pub(crate) fn gap(program: &Program, gap: Span, insns: &[Insn]) -> Vec<Mention> {
    let mut mentions = mentions(program, gap, insns);
    doubt(program, insns, &mut mentions);
    mentions
}

/// Data that is decoded as code yields jumps to anywhere, and loads from anywhere. A load would pin what it names, so
/// it is not believed if it lies among bytes that are no instructions and names code that is far away.
fn doubt(program: &Program, insns: &[Insn], mentions: &mut [Mention]) {
    const NEIGHBOURS: usize = 16;
    const NEAR: u64 = 4096;
    let is_noise = |mention: &Mention| {
        let at = insns.partition_point(|insn| insn.addr < mention.source);
        let around = &insns[at.saturating_sub(NEIGHBOURS)..insns.len().min(at + NEIGHBOURS)];
        matches!(mention.kind, MentionKind::Access | MentionKind::Address)
            && mention.target.relative_to(mention.source).unsigned_abs() > NEAR
            && program.is_code(mention.target)
            && around.iter().any(|insn| insn.flow == Flow::Invalid)
    };
    for mention in mentions.iter_mut().filter(|mention| mention.kind.is_arrival() || is_noise(mention)) {
        mention.kind = MentionKind::Suspect;
    }
}

fn mentions(program: &Program, span: Span, insns: &[Insn]) -> Vec<Mention> {
    let (mut mentions, image) = (Vec::new(), program.image.span());
    let constants_are_addresses = !program.image.position_independent;
    for insn in insns {
        let mut add = |target, kind| mentions.push(Mention { target, source: insn.addr, kind });
        match insn.destination().filter(|&target| !span.contains(target)) {
            Some(target) if insn.flow != Flow::Call => add(target, MentionKind::Jump),
            Some(target) if !program.declared_starts.contains(&target) => add(target, MentionKind::Call),
            _ => {}
        }
        match insn.reference {
            Reference::Access => add(insn.target, MentionKind::Access),
            Reference::Address => add(insn.target, MentionKind::Address),
            Reference::Displacement if constants_are_addresses => add(insn.target, MentionKind::Constant),
            _ => {}
        }
        if constants_are_addresses && insn.immediate != 0 {
            add(Addr(insn.immediate), MentionKind::Constant);
        }
    }
    mentions.retain(|mention| image.contains(mention.target));
    mentions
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
        has_pointer_jump: false,
        has_marked_join: false,
        runs_off_its_end: last.is_none_or(Insn::continues),
    }
}

fn unwind_data(program: &Program, function: &Function, mentions: &mut Vec<Mention>) -> Result<(), Pin> {
    let Some(fde) = program.fde(function) else { return Ok(()) };
    if program.frames.cies[fde.cie].is_signal {
        return Err(Pin::SignalFrame);
    }
    if let Some(lsda) = Lsda::parse(program.image, fde).map_err(|_| Pin::ExceptionTable)? {
        let pads = lsda.call_sites.iter().filter_map(|site| site.landing_pad);
        mentions.extend(pads.map(|target| Mention {
            target,
            source: function.span.start,
            kind: MentionKind::LandingPad,
        }));
    }
    if program.frames.is_movable(fde) { Ok(()) } else { Err(Pin::UnwindData) }
}
