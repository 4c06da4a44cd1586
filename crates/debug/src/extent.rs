//! How much of a program its debug information is about.

use hotfold_base::Span;
use hotfold_elf::Image;
use hotfold_elf::write::Unloaded;

use crate::dwarf;
use crate::error::Result;
use crate::sections::{Kind, Sections};

/// Entries of more bytes than this are presumed to be about all of the code, which spares reading them.
const FEW_ENTRIES: usize = 1 << 16;

/// A range that holds all of the code which the debug sections describe.
pub fn described_code(stored: &[Unloaded], image: &Image) -> Span {
    let entries = stored.iter().find(|section| Kind::of(section.header.name) == Some(Kind::Info));
    match entries.map(|section| section.bytes.len()) {
        None => Span::default(),
        Some(..FEW_ENTRIES) => hull_of_units(stored, image).unwrap_or(image.span()),
        Some(_) => image.span(),
    }
}

fn hull_of_units(stored: &[Unloaded], image: &Image) -> Result<Span> {
    let (sections, code, mut spans) = (Sections::load(stored)?, image.code(), Vec::new());
    let dwarf = sections.dwarf();
    for header in dwarf::headers(&dwarf)? {
        let root = header.offset().0 + header.root_offset().0;
        let unit = dwarf.unit(header)?;
        let unit = unit.unit_ref(&dwarf);
        spans.extend(dwarf::code_ranges(unit, &dwarf::attributes(unit, root)?)?);
    }
    // The ranges of code that the linker dropped start at or near zero.
    spans.retain(|span| Span::find(&code, span.start, |&region| region).is_some());
    Ok(spans.into_iter().reduce(|a, b| Span::new(a.start.min(b.start), a.end.max(b.end))).unwrap_or_default())
}
