//! The rule of each kind of edit.

use hotfold_base::{Addr, Span};
use hotfold_isa::Role;
use hotfold_isa::check::Loaded;
use hotfold_records::{Edit, EditKind};

use crate::positions::Position;
use crate::{Error, Layout, Positions, Require, Rule, require};

pub(crate) fn check(positions: &Positions, layout: &Layout, edit: &Edit) -> Result<(), Error> {
    let input = positions.files.input;
    require(input.read(edit.span()) == Some(edit.original), edit.at, Rule::Edit)?;
    let in_code = input.load_at(edit.at).is_some_and(|load| load.is_executable());
    match edit.kind {
        EditKind::Redirect if in_code => redirect(positions, edit),
        EditKind::Retarget if in_code => retarget(positions, edit),
        EditKind::Trap if in_code => positions.files.require_traps(edit.span()),
        EditKind::TableEntry { base } => {
            pointer(positions, layout, edit, 4, |entry| base.offset((entry as i32).into()))
        }
        EditKind::Label => pointer(positions, layout, edit, 8, Addr),
        EditKind::Redirect | EditKind::Retarget | EditKind::Trap => {
            Err(Error::Broken { at: edit.at, rule: Rule::Edit })
        }
    }
}

/// Traps may fill what the jump leaves of the last instruction that it covers.
fn redirect(positions: &Positions, edit: &Edit) -> Result<(), Error> {
    let is_marker = positions.files.old_insn(edit.at).is_some_and(|insn| insn.role == Role::Marker);
    require(!is_marker, edit.at, Rule::Guarded)?;
    let jump = positions.files.new_jump(edit.at).filter(|jump| jump.end <= edit.span().end);
    let jump = jump.or_break(edit.at, Rule::Edit)?;
    positions.files.require_traps(Span::new(jump.end, edit.span().end))?;
    positions.require_jump(edit.at, &jump, edit.at)?;
    positions.require_progress(edit.at, jump.target, Position::at(edit.at))
}

fn retarget(positions: &Positions, edit: &Edit) -> Result<(), Error> {
    let files = positions.files;
    let old = files.old_insn(edit.at).filter(|old| old.span() == edit.span() && old.destination().is_some());
    let (old, bytes) = old.zip(files.output.read(edit.span())).or_break(edit.at, Rule::Edit)?;
    let found = files.target_of_like(&old, Loaded { addr: edit.at, bytes }).or_break(edit.at, Rule::Edit)?;
    positions.require_successor(edit.at, found, old.target)?;
    positions.require_progress(edit.at, found, Position::at(old.target))
}

/// An integer of `size` bytes, which leads to `target` of its value.
fn pointer(
    positions: &Positions,
    layout: &Layout,
    edit: &Edit,
    size: u8,
    target: impl Fn(u64) -> Addr,
) -> Result<(), Error> {
    let files = positions.files;
    let values = files.input.integer(edit.at, size).zip(files.output.integer(layout.moved(edit.at), size));
    let (old, new) = values.filter(|_| edit.original.len() == size.into()).or_break(edit.at, Rule::Edit)?;
    positions.require_indirect_successor(edit.at, target(new), target(old))
}
