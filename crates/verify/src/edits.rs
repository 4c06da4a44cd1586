//! The changes to old bytes. Code is proved like any other, and a pointer must lead to code that stands for its old target.

use hotfold_base::{Addr, Span};
use hotfold_isa::{Flow, Role};
use hotfold_records::{Edit, EditKind};
use rustc_hash::FxHashMap;

use crate::proof::{Context, Prover};
use crate::{Error, Files, OutputSections, Require, Rule, require};

/// Checks `edit`. Its failure comes with the old address of the code that it is about.
pub(crate) fn check(
    context: &Context,
    prover: &mut Prover,
    layout: &OutputSections,
    edit: &Edit,
) -> Result<(), (Addr, Error)> {
    let (files, at) = (context.files, edit.at);
    require(files.input.read(edit.span()) == Some(edit.original), at, Rule::Edit).map_err(|error| (at, error))?;
    if let EditKind::TableEntry { .. } | EditKind::Label = edit.kind {
        let (old, new) = targets(&files, layout, edit).or_break(at, Rule::Edit).map_err(|error| (at, error))?;
        return prover
            .edge(at, new, old)
            .and_then(|()| files.require_marker(at, new, old))
            .map_err(|error| (old, error));
    }
    code(&files, prover, edit).map_err(|error| (at, error))
}

fn code(files: &Files, prover: &mut Prover, edit: &Edit) -> Result<(), Error> {
    require(files.input.load_at(edit.at).is_some_and(|load| load.is_executable()), edit.at, Rule::Edit)?;
    if edit.kind == EditKind::Trap {
        return files.require_traps(edit.span());
    }
    let old = files.old_insn(edit.at).or_break(edit.at, Rule::Edit)?;
    require(old.role != Role::Marker, edit.at, Rule::Guarded)?;
    // Nothing checks what leads into the middle of an edit of this kind, so it must have no middle.
    require(edit.kind != EditKind::Retarget || old.span() == edit.span(), edit.at, Rule::Edit)?;
    // What a kernel would patch there is retired, and its jump stands for the address alone.
    match files.kernel.and_then(|_| files.new_insn(edit.at)) {
        Some(jump) if jump.flow == Flow::Jump && edit.span().covers(jump.span()) => {
            prover.edge(edit.at, jump.target, edit.at)
        }
        _ => prover.edit(edit.span()),
    }
}

/// Where a pointer or a table's entry led, and where it leads now.
fn targets(files: &Files, layout: &OutputSections, edit: &Edit) -> Option<(Addr, Addr)> {
    let target = |value: u64| match (edit.kind, edit.original.len()) {
        (EditKind::TableEntry { base }, 4) => Some(base.offset((value as i32).into())),
        (EditKind::Label, 8) => Some(Addr(value)),
        _ => None,
    };
    let size = edit.original.len().min(8) as u8;
    target(files.input.integer(edit.at, size)?).zip(target(files.output.integer(layout.moved(edit.at), size)?))
}

/// By each value that a pointer to a function has been changed to, the one that it had. `functions` start where functions do.
///
/// Programs compare such pointers, and keep tags in their low bits.
pub(crate) fn moved_pointers(
    files: &Files,
    layout: &OutputSections,
    edits: &[Edit],
    functions: &[Span],
) -> Result<FxHashMap<Addr, Addr>, Error> {
    let pointers =
        edits.iter().filter(|edit| edit.kind == EditKind::Label).filter_map(|edit| targets(files, layout, edit));
    let mut moved = FxHashMap::default();
    for (old, new) in
        pointers.filter(|&(old, _)| functions.binary_search_by_key(&old, |function| function.start).is_ok())
    {
        let most = files.input.section_at(old).map_or(0, |section| section.align.max(1).ilog2());
        let is_aligned = new.0.trailing_zeros() >= old.0.trailing_zeros().min(most);
        require(is_aligned && *moved.entry(new).or_insert(old) == old, old, Rule::Pointer)?;
    }
    Ok(moved)
}
