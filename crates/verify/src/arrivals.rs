//! Looks for ways by which the original could arrive in the middle of a redirect.

use hotfold_base::{Addr, Directory, Span};
use hotfold_elf::unwind::{Frames, Lsda};
use hotfold_elf::{RelocationKind, Symbol};
use hotfold_isa::Flow;
use hotfold_isa::check::Loaded;
use hotfold_records::{Edit, EditKind};

use crate::{Error, Files, Rule, each, require};

/// As far as a short branch reaches.
const NEAR: u64 = 128;

pub(crate) fn check(files: &Files, frames: &Frames, edits: &[Edit]) -> Result<(), Error> {
    let align = files.isa.conventions().instruction_align;
    let redirects = edits.iter().filter(|edit| edit.kind == EditKind::Redirect);
    let mut middles: Vec<_> = redirects.map(|edit| Span::new(edit.at + align, edit.span().end)).collect();
    middles.retain(|middle| !middle.is_empty());
    if middles.is_empty() {
        return Ok(());
    }
    let directory = Directory::new(&middles, |middle| middle.start);
    let is_a_middle =
        |addr| directory.last_up_to(&middles, addr, |middle| middle.start).is_some_and(|at| middles[at].contains(addr));
    let avoid = |addr, what| require(!is_a_middle(addr), addr, Rule::IntoRedirect(what));

    // Any other symbol is only a name, such as those with which annobin marks where each function ends.
    let mut symbols: Vec<_> = files.input.symbols().into_iter().filter(Symbol::is_function).collect();
    symbols.extend(files.input.dynamic_symbols());
    symbols.retain(Symbol::is_located);
    each(&symbols, |symbol| avoid(symbol.addr, "a symbol"))?;
    each(&files.input.relocations()?, |relocation| match relocation.kind {
        RelocationKind::Relative | RelocationKind::Resolver => avoid(Addr(relocation.addend), "a relocation"),
        _ => Ok(()),
    })?;
    each(&frames.fdes, |fde| {
        let sites = Lsda::parse(files.input, fde).ok().flatten().map(|lsda| lsda.call_sites).unwrap_or_default();
        sites.iter().filter_map(|site| site.landing_pad).try_for_each(|pad| avoid(pad, "a landing pad"))
    })?;

    let functions = symbols.iter().filter(|symbol| symbol.is_function()).map(|symbol| symbol.addr);
    let pieces = pieces(&files.input.code(), functions.chain(frames.fdes.iter().map(|fde| fde.span.start)).collect());
    drop(symbols);
    let edited = Directory::new(edits, |edit| edit.at);
    each(&pieces, |&piece| {
        // Most code is far from any edit, and plainly has no branch into one.
        let last_edit = edited.last_up_to(edits, piece.end + NEAR, |edit| edit.at);
        let is_near_an_edit = last_edit.is_some_and(|at| edits[at].span().end + NEAR >= piece.start);
        let code = Loaded { addr: piece.start, bytes: files.input.read(piece).unwrap_or_default() };
        match is_near_an_edit || files.check.may_lead_far(code, NEAR, &is_a_middle) {
            true => sweep(files, frames, piece, is_a_middle, edits),
            false => Ok(()),
        }
    })
}

/// Cuts `code` at each of `starts`, where an instruction is known to begin.
pub(crate) fn pieces(code: &[Span], mut starts: Vec<Addr>) -> Vec<Span> {
    starts.extend(code.iter().map(|span| span.start));
    starts.sort_unstable();
    starts.dedup();
    let cut = |span: &Span| {
        let starts = span.select(&starts, |&start| start);
        let ends = starts.iter().copied().skip(1).chain([span.end]);
        starts.iter().zip(ends).map(|(&start, end)| Span::new(start, end))
    };
    code.iter().flat_map(cut).collect()
}

/// Checks the direct branches of `piece`, up to the first bytes that are no instruction: what follows may be data.
fn sweep(
    files: &Files,
    frames: &Frames,
    piece: Span,
    is_a_middle: impl Fn(Addr) -> bool,
    edits: &[Edit],
) -> Result<(), Error> {
    let bytes = files.input.read(piece).unwrap_or_default();
    let mut insns = Vec::with_capacity(bytes.len() / 3);
    files.isa.decode(bytes, piece.start, &mut insns);
    // Only where an unwind entry says that it is all code is a sweep sure to find each instruction.
    for edit in piece.select(edits, |edit| edit.at).iter().filter(|edit| edit.kind == EditKind::Retarget) {
        let is_an_instruction = insns.binary_search_by_key(&edit.at, |insn| insn.addr).is_ok();
        require(is_an_instruction || frames.covering(edit.at).is_none(), edit.at, Rule::Edit)?;
    }
    for insn in insns.iter().take_while(|insn| insn.flow != Flow::Invalid) {
        let Some(target) = insn.destination() else { continue };
        if is_a_middle(target) {
            let overwritten = Span::find(edits, insn.addr, Edit::span).is_some();
            // Text after a function decodes as branches too, but those seldom lead to an instruction.
            let is_data = frames.covering(insn.addr).is_none() && !starts_a_covered_insn(files, edits, target);
            require(overwritten || is_data, insn.addr, Rule::IntoRedirect("a branch of the old code"))?;
        }
    }
    Ok(())
}

/// Whether one of the instructions that a redirect overwrote starts at `addr`.
fn starts_a_covered_insn(files: &Files, edits: &[Edit], addr: Addr) -> bool {
    let first = Span::find(edits, addr, Edit::span).map(|index| edits[index].at);
    let starts = std::iter::successors(first, |&at| Some(files.old_insn(at)?.end()));
    starts.take_while(|&at| at <= addr).any(|at| at == addr)
}
