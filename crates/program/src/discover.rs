//! Where the functions are: first by unwind entries and symbols, then by what refers to the code between those.

use hotfold_base::{Addr, Span};
use hotfold_elf::Symbol;
use hotfold_isa::{Flow, Insn, Reference};
use rayon::prelude::*;

use crate::{Function, Pin, Program, Xref, XrefKind};

/// The functions that the file declares, sorted and disjoint. An unwind entry outranks a symbol's size.
pub(crate) fn declared<'a>(program: &Program<'a>, symbols: &[&Symbol<'a>]) -> Vec<Function<'a>> {
    let is_code = |span: Span| {
        let region = Span::find(&program.code, span.start, |&region| region);
        !span.is_empty() && region.is_some_and(|index| program.code[index].covers(span))
    };
    let described = program.frames.fdes.iter().zip(0..).filter(|(fde, _)| is_code(fde.span));
    let described = described.map(|(fde, index)| Function { span: fde.span, fde: Some(index), ..Function::default() });
    let mut functions = disjoint(described.collect());

    let is_free = |span: Span| {
        let next = functions.partition_point(|function| function.span.end <= span.start);
        functions.get(next).is_none_or(|function| !function.span.overlaps(span))
    };
    let mut spans: Vec<_> =
        symbols.par_iter().map(|symbol| symbol.span()).filter(|&span| is_code(span) && is_free(span)).collect();
    // Of nested symbols the outermost is the function, and the others are entries into it.
    spans.sort_by_key(|span| (span.start, std::cmp::Reverse(span.end)));
    spans.dedup_by(|inner, outer| outer.covers(*inner));
    functions.extend(spans.into_iter().map(|span| Function { span, ..Function::default() }));
    disjoint(functions)
}

fn disjoint(mut functions: Vec<Function>) -> Vec<Function> {
    functions.sort_by_key(|function| function.span.start);
    functions.dedup_by(|later, earlier| {
        let overlaps = earlier.span.overlaps(later.span);
        if overlaps {
            earlier.span.end = earlier.span.end.max(later.span.end);
            earlier.pin(Pin::OverlappingFunctions);
        }
        overlaps
    });
    functions
}

/// Gives each function the name of a symbol at its start, a global one if there is any.
pub(crate) fn name<'a>(functions: &mut [Function<'a>], symbols: &[&Symbol<'a>]) {
    let at_start = |&symbol: &&Symbol<'a>| {
        Some((
            functions.binary_search_by_key(&symbol.addr, |function| function.span.start).ok()?,
            symbol.name,
            symbol.is_local(),
        ))
    };
    let mut names: Vec<_> = symbols.par_iter().filter_map(at_start).collect();
    names.sort_by_key(|&(_, _, is_local)| is_local);
    for (index, name, _) in names {
        if functions[index].name.is_empty() {
            functions[index].name = name;
        }
    }
}

/// The code that belongs to no function.
pub(crate) fn gaps(program: &Program) -> Vec<Span> {
    let mut gaps = Vec::new();
    for region in &program.code {
        let mut start = region.start;
        for function in region.select(&program.functions, |function| function.span.start) {
            gaps.push(Span::new(std::mem::replace(&mut start, function.span.end), function.span.start));
        }
        gaps.push(Span::new(start, region.end));
    }
    gaps.retain(|gap| !gap.is_empty());
    gaps
}

/// Decodes a gap. Some linkers pad with zeros, and an odd number of those would put the decoder out of step with the
/// code after them. So each zero that follows the end of some code comes out as a trap of its own.
pub(crate) fn decode_gap(program: &Program, gap: Span) -> Vec<Insn> {
    const WINDOW: u64 = 256;
    const LONGEST_INSN: u64 = 15;
    if program.isa.conventions().instruction_align > 1 {
        return program.decode(gap);
    }
    let (bytes, mut insns) = (program.image.read(gap).unwrap_or_default(), Vec::<Insn>::new());
    if bytes.iter().all(|&byte| [byte] == program.isa.conventions().trap) {
        return (0..bytes.len() as u64).map(|offset| Insn::trap(gap.start + offset)).collect();
    }
    let (mut addr, mut window) = (gap.start, Vec::new().into_iter());
    while let Some(&byte) = bytes.get((addr - gap.start) as usize) {
        if byte == 0 && insns.last().is_none_or(may_end_a_function) {
            insns.push(Insn::trap(addr));
            window = Vec::new().into_iter();
        } else if let Some(insn) = window.next() {
            insns.push(insn);
        } else {
            let mut decoded = program.decode(Span::new(addr, gap.end.min(addr + WINDOW + LONGEST_INSN)));
            decoded.retain(|insn| insn.addr < addr + WINDOW);
            window = decoded.into_iter();
        }
        addr = insns.last().map_or(addr, Insn::end);
    }
    insns
}

impl Program<'_> {
    pub(crate) fn is_filler(&self, span: Span) -> bool {
        decode_gap(self, span).iter().all(Insn::is_filler)
    }
}

fn may_end_a_function(insn: &Insn) -> bool {
    insn.is_filler() || insn.is_call() || !insn.continues()
}

/// Functions in the gaps, as a stripped file without unwind entries has them.
///
/// A gap may as well hold data, which an entry jump would corrupt. So an address that is merely taken starts a
/// function only if the code there calls a known one, or reads as code.
pub(crate) fn undeclared<'a>(program: &Program<'a>) -> Vec<Function<'a>> {
    let decoded = gaps(program).into_par_iter().map(|gap| (gap, decode_gap(program, gap)));
    let gaps: Vec<_> = decoded.filter(|(_, insns)| !insns.iter().all(Insn::is_filler)).collect();

    let (mut called, mut taken) = (Vec::new(), Vec::new());
    for (gap, insns) in &gaps {
        for Xref { target, kind, .. } in program.xrefs_in(*gap) {
            match kind {
                XrefKind::Call | XrefKind::Jump | XrefKind::Export => called.push(*target),
                XrefKind::Suspect => {}
                _ => taken.push(*target),
            }
        }
        called.extend(
            insns.iter().filter(|insn| insn.flow == Flow::Call && insn.target != insn.end()).map(|insn| insn.target),
        );
        taken.extend(insns.iter().filter(|insn| insn.reference == Reference::Address).map(|insn| insn.target));
        taken.extend(insns.iter().filter(|insn| insn.immediate != 0).map(|insn| Addr(insn.immediate)));
    }
    called.sort_unstable();
    taken.sort_unstable();

    let is_called = |addr| called.binary_search(&addr).is_ok();
    let is_declared = |addr| program.function_starting_at(addr).is_some() || program.import_at(addr).is_some();
    let calls_known = |insn: &Insn| {
        insn.flow == Flow::Call && (is_declared(insn.target) || is_called(insn.target) && program.is_code(insn.target))
    };
    let mut functions = Vec::new();
    for (_, insns) in &gaps {
        let starts_candidate = |before: &Insn, insn: &Insn| {
            let follows_zeros = before.flow == Flow::Trap && program.image.read(before.span()) == Some(&[0]);
            let is_taken = || may_end_a_function(before) && taken.binary_search(&insn.addr).is_ok();
            is_called(insn.addr) || follows_zeros || is_taken()
        };
        for candidate in insns.chunk_by(|before, insn| !starts_candidate(before, insn)) {
            // What follows the last jump, call or return may be data of the next function.
            let may_be_last = |insn: &Insn| !insn.is_filler() && !matches!(insn.flow, Flow::Next | Flow::Invalid);
            let Some(last) = candidate.iter().rposition(may_be_last) else { continue };
            let (candidate, start) = (&candidate[..=last], candidate[0].addr);
            let is_code = || candidate.iter().any(calls_known) || reads_as_code(program, candidate, insns);
            if is_called(start) || taken.binary_search(&start).is_ok() && is_code() {
                functions.push(Function { span: Span::new(start, candidate[last].end()), ..Function::default() });
            }
        }
    }
    functions
}

/// Whether `candidate`, a part of `gap`, is very unlikely to be data: nearly all of its instructions are common ones, its
/// branches all lead to instructions, and it ends as a function does. Codecs have megabytes of such assembly, called through pointers.
fn reads_as_code(program: &Program, candidate: &[Insn], gap: &[Insn]) -> bool {
    const FEWEST_INSNS: usize = 8;
    const RAREST_ODDITY: usize = 16;
    let is_instruction =
        |addr| gap.binary_search_by_key(&addr, |insn| insn.addr).is_ok() || program.starts.contains(addr);
    let is_sound = |insn: &Insn| insn.flow != Flow::Invalid && insn.destination().is_none_or(is_instruction);
    let is_odd = |insn: &&Insn| !program.isa.is_common(program.image.read(insn.span()).unwrap_or_default());
    candidate.len() >= FEWEST_INSNS
        && matches!(candidate[candidate.len() - 1].flow, Flow::Return | Flow::Jump | Flow::IndirectJump)
        && candidate.iter().all(is_sound)
        && candidate.iter().filter(is_odd).count() <= candidate.len() / RAREST_ODDITY
}
