//! Gives an original what `patchelf` has done to its output: another run path, interpreter, name or list of libraries.
//!
//! All of that lies in `.interp`, `.dynstr` and `.dynamic`. A table that no longer fits its place goes into a new
//! segment, with the program headers, for which the front has no room.

use hotfold_base::{Addr, Span, Writer};
use hotfold_elf::write::{Extension, MOVABLE_TABLES};
use hotfold_elf::{Image, Segment, Symbol, abi};

use crate::record::Record;
use crate::sections::Sections;

/// `front` is the loaded part of `original`, which is the file as hotfold read it. Returns the new loaded part.
pub(crate) fn carry_over(
    mut record: Record,
    sections: &mut Sections,
    original: &Image,
    output: &Image,
    mut front: Vec<u8>,
) -> Option<Vec<u8>> {
    let page = Extension::page_size(original.machine);
    let (mut segments, mut added) = (record.segments.clone(), Vec::new());
    let tables = [abi::PT_INTERP, abi::PT_DYNAMIC].map(|kind| original.segment(kind).map(|segment| segment.addr));
    let is_table = |addr| tables.contains(&Some(addr)) || original.dynamic.address(abi::DT_STRTAB) == Some(addr);
    // A segment that holds nothing else is made anew, since strip breaks one that is left empty.
    let last = *original.loads().last()?;
    let mut within = original.sections.iter().filter(|it| it.is_loaded() && it.span().overlaps(last.span()));
    let replaced = within.all(|section| is_table(section.addr)).then_some(last);
    segments.retain(|segment| Some(*segment) != replaced);
    let addr = replaced.map_or(original.span().end, |load| load.addr).align_up(page);
    let (offset, table_size) =
        ((front.len() as u64).next_multiple_of(page), (segments.len() as u64 + 1) * Segment::HEADER_SIZE);
    renumber_symbols(sections, original, &mut front)?;

    // Returns the table's new address. Without `contents`, it gets those that the output has.
    let mut replace = |old: Addr, kind: Option<abi::ProgramType>, contents: Option<&[u8]>| {
        let (header, now) = sections.nth(original.sections.iter().position(|it| it.size > 0 && it.addr == old)?)?;
        let contents = contents.unwrap_or(now);
        if contents.len() as u64 <= header.size && replaced.is_none_or(|load| !load.span().contains(old)) {
            let place = front.get_mut(header.offset as usize..)?.get_mut(..header.size as usize)?;
            place.fill(0);
            place[..contents.len()].copy_from_slice(contents);
        } else {
            added.pad_to(8);
            (header.addr, header.offset) = (addr + added.len() as u64, offset + added.len() as u64);
            added.extend(contents);
        }
        header.size = contents.len() as u64;
        for segment in segments.iter_mut().filter(|segment| Some(segment.kind) == kind) {
            *segment = placed(*segment, header.span(), header.offset);
        }
        Some(header.addr)
    };
    if let Some(interpreter) = original.segment(abi::PT_INTERP) {
        replace(interpreter.addr, Some(abi::PT_INTERP), None)?;
    }
    let strings = replace(original.dynamic.address(abi::DT_STRTAB)?, None, None)?;
    replace(
        original.segment(abi::PT_DYNAMIC)?.addr,
        Some(abi::PT_DYNAMIC),
        Some(&dynamic_section(original, output, strings)),
    )?;

    if !added.is_empty() {
        added.pad_to(8);
        let table = added.len() as u64;
        added.resize((table + table_size) as usize, 0);
        for own in segments.iter_mut().filter(|segment| segment.kind == abi::PT_PHDR) {
            *own = placed(*own, Span::sized(addr + table, table_size), offset + table);
        }
        let last = segments.iter().rposition(|segment| segment.kind == abi::PT_LOAD)?;
        let load = Segment { flags: abi::ProgramFlags(abi::PF_R.0 | abi::PF_W.0), align: page, ..segments[last] };
        segments.insert(last + 1, placed(load, Span::sized(addr, added.len() as u64), offset));
        front.resize(offset as usize, 0);
        front.extend(added);
        record.move_segment_table(segments, offset + table);
    } else {
        record.segments = segments;
    }
    record.write_headers(&mut front)?;
    Some(front)
}

fn placed(segment: Segment, span: Span, offset: u64) -> Segment {
    Segment {
        offset,
        addr: span.start,
        physical: span.start,
        file_size: span.len(),
        memory_size: span.len(),
        ..segment
    }
}

/// The output's entries, with the original's addresses.
fn dynamic_section(original: &Image, output: &Image, strings: Addr) -> Vec<u8> {
    let entries = output.dynamic.entries.iter().filter_map(|&(tag, value)| match tag {
        abi::DT_STRTAB => Some((tag, strings.0)),
        _ if tag == abi::DT_INIT || MOVABLE_TABLES.contains(&tag) => Some((tag, original.dynamic.value(tag)?)),
        _ => Some((tag, value)),
    });
    entries
        .chain([(abi::DT_NULL, 0)])
        .flat_map(|(tag, value)| [tag.0 as u64, value])
        .flat_map(u64::to_le_bytes)
        .collect()
}

/// patchelf sorts the section headers, and the dynamic symbols hold their indices.
fn renumber_symbols(sections: &Sections, original: &Image, front: &mut [u8]) -> Option<()> {
    const SECTION_FIELD: std::ops::Range<usize> = 6..8;
    let table = original.sections.iter().find(|section| section.kind == abi::SHT_DYNSYM)?;
    let entries = front.get_mut(table.offset as usize..)?.chunks_exact_mut(Symbol::SIZE as usize);
    for (symbol, entry) in original.dynamic_symbols().into_iter().zip(entries) {
        entry[SECTION_FIELD].copy_from_slice(&sections.take_back(symbol)?.section.to_le_bytes());
    }
    Some(())
}
