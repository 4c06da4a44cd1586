//! The functions that cannot be retired: those whose place matters, or into which not every way is known.
//!
//! A retired function is overwritten, so unlike in a program no unknown way in may be left. A function moves only if each
//! jump into it can be led to the copy, each table entry in it names an instruction that is copied as it is, and its old
//! bytes have room for the jumps that stay. The first reason that applies is the one reported.

use hotfold_base::{Addr, Span};
use hotfold_isa::{Flow, Insn};
use hotfold_program::{Body, Function, FunctionId, Pin, Program, Xref, XrefKind};
use rayon::prelude::*;

use crate::sites::LONG_JUMP;
use crate::tables::{Entry, Kind, Table};
use crate::{Error, Kernel, cfi, retire};

/// Before Linux 6.1, BPF patched the start of these through a pointer.
const DISPATCHERS: &[u8] = b"bpf_dispatcher_";
/// These train a branch predictor, which goes by their addresses.
const MITIGATIONS: [&[u8]; 3] = [b"_untrain_ret", b"_safe_ret", b"_return_thunk"];
const ITS_THUNK: &str = "its_return_thunk";
/// The kernel asks for the name of a pointer in these variables, or of one to these functions, and goes by the answer:
/// to match system calls with their events, and to find the types that BPF and fprobes need.
const NAMED_HOLDERS: [&[u8]; 2] = [b"sys_call_table", b"__bpf_"];
const NAMED_FUNCTIONS: &[u8] = b"__probestub_";

/// The pin of each function. `unexplained` are the addresses that unknown tables hold.
pub(crate) fn find(kernel: &Kernel, program: &Program, unexplained: &[Addr]) -> Result<Vec<Option<Pin>>, Error> {
    check_replacements(kernel, program)?;
    // These two reasons say more than any that decoding found.
    let ranges = kernel.symbols.marked_ranges(kernel.text);
    let by_place = |function: &Function| match function.span {
        span if !kernel.text.covers(span) => Some(Pin::InitCode),
        span if ranges.iter().any(|range| range.overlaps(span)) => Some(Pin::MarkedRange),
        _ => function.pin,
    };
    let mut pins: Vec<_> = program.functions.iter().map(by_place).collect();

    let mut named: Vec<_> = unexplained.iter().map(|&addr| (addr, Pin::SideTable)).collect();
    if let Some(kallsyms) = &kernel.kallsyms {
        named.extend(kallsyms.uses(program)?.iter().map(|using| (using.field, Pin::ReadsKallsyms)));
    }
    named.extend(tied_targets(kernel, program).map(|target| (target, Pin::PatchSite)));
    for (id, pin) in named.into_iter().filter_map(|(addr, pin)| Some((program.function_at(addr)?, pin))) {
        pins[id.index()].get_or_insert(pin);
    }
    Ok(program.function_ids().map(|id| pins[id.index()].or_else(|| reason(kernel, program, id))).collect())
}

/// The replacements are decoded in one sweep, which must keep step with each of them.
fn check_replacements(kernel: &Kernel, program: &Program) -> Result<(), Error> {
    let entries = kernel.table(Kind::Alternatives).into_iter().flat_map(|table| &table.entries);
    let starts: Vec<_> =
        entries.filter(|entry| !entry.replacement.is_empty()).map(|entry| entry.replacement.start).collect();
    let all = starts.first().and_then(|&start| program.function_at(start));
    let insns = all.map(|id| program.decode(program.functions[id].span)).unwrap_or_default();
    let keeps_step = starts.iter().all(|start| insns.binary_search_by_key(start, |insn| insn.addr).is_ok());
    if keeps_step { Ok(()) } else { Err(Error::UnknownLayout("replacements of alternatives")) }
}

/// The targets of static keys whose site lies in other code, and could not be led to a copy.
fn tied_targets(kernel: &Kernel, program: &Program) -> impl Iterator<Item = Addr> {
    let entries = kernel.table(Kind::StaticKeys).into_iter().flat_map(|table| &table.entries);
    entries.filter_map(|entry| {
        let (site, target) = (entry.site.start, entry.target?);
        (program.function_at(site) != program.function_at(target) && !can_be_led(program, site)).then_some(target)
    })
}

/// Whether the jump at `source` can be given any other target.
fn can_be_led(program: &Program, source: Addr) -> bool {
    program.function_at(source).is_some_and(|id| !program.functions[id].opaque)
        && program.instruction_at(source).is_some_and(|jump| jump.destination().is_some() && jump.len >= LONG_JUMP)
}

fn reason(kernel: &Kernel, program: &Program, id: FunctionId) -> Option<Pin> {
    let (body, name) = (&program.body(id), program.functions[id].name);
    let pointers = || body.xrefs_in(Span::sized(body.span.start, 1)).iter();
    let holders = || pointers().filter_map(|pointer| kernel.symbols.variable_at(pointer.source));
    let sites = |kind| kernel.entries_in(kind, body.span);
    let sites_can_move =
        |table: &Table| table.entries_in(body.span).iter().all(|entry| can_move(body, table.kind, entry));

    if !has_only_known_ways_in(kernel, program, body) {
        Some(Pin::InnerAddress)
    } else if !kernel.tables.iter().all(sites_can_move)
        || !cfi::can_move(kernel, body)
        || has_unknown_trap(body, sites(Kind::Bugs))
        || name.starts_with(DISPATCHERS)
    {
        Some(Pin::PatchSite)
    } else if MITIGATIONS.iter().any(|suffix| name.ends_with(suffix)) || has_placed_branch(kernel, body) {
        Some(Pin::MarkedRange)
    } else if name.starts_with(NAMED_FUNCTIONS)
        || holders().any(|holder| NAMED_HOLDERS.iter().any(|stem| holder.starts_with(stem)))
    {
        Some(Pin::NamedByPointer)
    } else if sites(Kind::Tracing).is_empty() && pointers().any(|pointer| pointer.kind == XrefKind::Address) {
        Some(Pin::AddressTaken)
    } else {
        let jumps = retire::jumps(kernel, program, body.span);
        let ends = jumps.iter().skip(1).map(|next| next.span.start).chain([body.span.end]);
        jumps.iter().zip(ends).any(|(jump, end)| jump.span.end > end).then_some(Pin::TooSmall)
    }
}

/// Whether everything that leads past the function's entry can be led to its copy.
fn has_only_known_ways_in(kernel: &Kernel, program: &Program, body: &Body) -> bool {
    let inner = Span::new(body.span.start + 1, body.span.end);
    let is_own_label = |xref: &Xref| xref.kind == XrefKind::Address && body.span.contains(xref.source);
    let is_known = |xref: &Xref| match xref.kind {
        XrefKind::Jump => can_be_led(program, xref.source),
        XrefKind::LandingPad => true,
        // Mostly the code only tells a tracer where it is. A jump waits at the old address all the same.
        XrefKind::Address => is_own_label(xref) && body.block_starting_at(xref.target).is_some(),
        _ => !program.may_arrive(xref),
    };
    let may_compute_a_jump =
        body.xrefs.iter().any(is_own_label) && body.insns.iter().any(|insn| insn.flow == Flow::IndirectJump);
    !kernel.symbols.any_in(inner) && !may_compute_a_jump && body.xrefs_in(inner).iter().all(is_known)
}

/// Indirect target selection (ITS) misleads a return or an indirect branch in the lower half of a cache line. The kernel
/// leads each listed one to a thunk if it lies there, so those may move. Any other was placed by hand.
fn has_placed_branch(kernel: &Kernel, body: &Body) -> bool {
    let mut branches =
        body.insns.iter().filter(|insn| matches!(insn.flow, Flow::Return | Flow::IndirectJump | Flow::IndirectCall));
    let is_listed = |insn: &Insn| {
        // A replaced region may start a few instructions earlier.
        let before = Span::new(body.span.start, insn.end());
        kernel
            .tables
            .iter()
            .any(|table| table.entries_in(before).last().is_some_and(|entry| entry.site.contains(insn.addr)))
    };
    kernel.symbols.addr(ITS_THUNK).is_some() && !branches.all(is_listed)
}

/// An undefined instruction that is no `BUG` may call a hypervisor, which then reads the bytes after it.
fn has_unknown_trap(body: &Body, bugs: &[Entry]) -> bool {
    let mut traps =
        body.insns.iter().filter(|insn| insn.flow == Flow::Trap && insn.len > 1 && insn.end() < body.span.end);
    traps.any(|trap| bugs.binary_search_by_key(&trap.addr, |bug| bug.site.start).is_err())
}

/// Whether a copy keeps the bytes of the site together and as they are. Only direct jumps and branches are written anew.
fn can_move(body: &Body, kind: Kind, Entry { site, .. }: &Entry) -> bool {
    let Some(insn) = Span::find(&body.insns, site.start, Insn::span).map(|index| &body.insns[index]) else {
        return false;
    };
    let is_copied = !matches!(insn.flow, Flow::Jump | Flow::Branch);
    let is_in_one_block = body.block_at(site.start).is_some_and(|block| body.blocks[block].span.covers(*site));
    match kind {
        Kind::Functions => site.start == body.span.start,
        Kind::StaticKeys => site.start == insn.addr && insn.flow == Flow::Branch,
        Kind::Preambles => false,
        Kind::Bytes => is_copied,
        _ => site.start == insn.addr && is_copied && is_in_one_block,
    }
}
