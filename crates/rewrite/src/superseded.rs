//! Which of the input's unwind tables an output can do without. It has their entries in its own, from which they are restored.

use hotfold_base::{Addr, Span};
use hotfold_elf::unwind::{INDEX_SECTION, TABLE_SECTION};
use hotfold_elf::{Section, abi};
use hotfold_program::{Program, Xref};

/// The indices of their sections.
pub(crate) fn sections(program: &Program) -> Vec<usize> {
    let Program { image, frames, .. } = program;
    let find = |name: &str| image.sections.iter().position(|section| section.name == name.as_bytes());
    // Without a header for the index, an unwinder can only have been told of the table.
    let (Some(table), Some(index), Some(_)) =
        (find(TABLE_SECTION), find(INDEX_SECTION), image.segment(abi::PT_GNU_EH_FRAME))
    else {
        return Vec::new();
    };
    let [old_table, old_index] = [table, index].map(|index| &image.sections[index]);
    if is_used(program, old_table)
        || is_used(program, old_index)
        || !frames.can_restore_table(image.contents(old_table))
    {
        return Vec::new();
    }
    let has_plain_index = frames.can_restore_index(image.contents(old_index), old_index.addr);
    [table].into_iter().chain(has_plain_index.then_some(index)).collect()
}

/// Whether the program may read `section` by its address: as start-up code does that registers the frames, or as part of
/// all that lies between `__executable_start` and `etext`.
fn is_used(program: &Program, section: &Section) -> bool {
    // Many numbers look like an address in a large table, but a reader must start at an entry.
    let inside = program.xrefs_in(section.span());
    let starts_there = |addr: Addr| inside.binary_search_by_key(&addr, |xref: &Xref| xref.target).is_ok();
    let is_named = inside.iter().any(|xref| !xref.kind.is_guess())
        || !inside.is_empty() && program.frames.entries().chain([section.addr]).any(starts_there);
    let is_before_code = program.code.last().is_some_and(|code| section.addr < code.end);
    // A library's entry point, and a call of a weak function that is absent, also lead to the header.
    let to_header = program.xrefs_in(Span::sized(program.image.span().start, 1));
    is_named || is_before_code && to_header.iter().any(|xref| !xref.kind.is_arrival())
}
