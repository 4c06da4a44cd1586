//! The way back from an output to the original inside it.
//!
//! An output keeps the old code and data at their addresses, and its address map holds the bytes that edits replaced. Its unwind
//! tables start with the original's. A small [`Record`] holds the rest of what the writer overwrites. From those comes a file
//! that is loaded as the original was, and from which every command gives the same bytes. It lacks only what no output carries, such
//! as static relocations.
//!
//! Nothing here relies on file offsets, section indices or unloaded sections of the output: strip tools change them all.
//! What an installer has changed in the output's data or in its tables for the loader, the original gets too.

mod loader_tables;
mod record;
mod sections;
mod symbols;

use hotfold_base::{Addr, Malformed, Span};
use hotfold_elf::unwind::{INDEX_SECTION, TABLE_SECTION, original_index, original_table};
use hotfold_elf::write::before_growth;
use hotfold_elf::{Image, Section, Segment, abi};
use hotfold_records::{AddressMap, StoredMap};

pub use record::Record;
use sections::Sections;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("hotfold wrote it, but its record of the original cannot be read: {0}")]
    Record(#[from] hotfold_records::Error),
    #[error("it was changed after hotfold wrote it, in a way that hotfold cannot follow; give the original")]
    Changed,
}

impl From<Malformed> for Error {
    fn from(cause: Malformed) -> Self {
        Self::Record(cause.into())
    }
}

/// The original of `output`; none if hotfold did not write it.
pub fn original(output: &Image) -> Result<Option<Vec<u8>>, Error> {
    let contents = |name| output.section(name).map(|section| output.contents(section));
    let Some(map) = contents(AddressMap::SECTION).map(StoredMap::parse).transpose()? else { return Ok(None) };
    let map = map.view();
    let mut record = Record::parse(contents(Record::SECTION).ok_or(Error::Changed)?)?;
    // An installer may also say anew whether the stack is executable.
    for stack in record.segments.iter_mut().filter(|segment| segment.kind == abi::PT_GNU_STACK) {
        stack.flags = output.segment(abi::PT_GNU_STACK).map_or(stack.flags, |now| now.flags);
    }

    let mut sections = Sections::pair(&record, output);
    let mut file = loaded_bytes(&record, &map, &sections, output).ok_or(Error::Changed)?;
    let (loaded, symbols) = (file.len(), symbols::original(&record, &map, &sections, output));
    sections.append(&symbols, &mut file);
    let image = Image::parse(&file).map_err(|_| Error::Changed)?;
    let is_unpatched = sections.is_unpatched(&image);
    if is_unpatched && record::checksum(&image) == record.checksum {
        return Ok(Some(file));
    }
    if record.code_checksum != Some(record::code_checksum(&image)) {
        return Err(Error::Changed);
    }
    if !is_unpatched {
        let front = file[..loaded].to_vec();
        file = loader_tables::carry_over(record, &mut sections, &image, output, front).ok_or(Error::Changed)?;
        sections.append(&symbols, &mut file);
    }
    Ok(Some(file))
}

/// The front of the original file, up to the end of its last segment.
fn loaded_bytes(record: &Record, map: &AddressMap, sections: &Sections, output: &Image) -> Option<Vec<u8>> {
    let loads = record.segments.iter().filter(|segment| segment.kind == abi::PT_LOAD && segment.file_size > 0);
    let mut file = Front { loads: loads.copied().collect(), bytes: Vec::new() };
    let size = file.loads.iter().map(|load| load.offset.saturating_add(load.file_size)).max()?;
    // Strip tools close the gaps between segments, so the original may be the larger file; but only by that much.
    const WIDEST_GAPS: u64 = 64 << 20;
    file.bytes = vec![0; (size <= output.bytes.len() as u64 + WIDEST_GAPS).then_some(size)? as usize];

    for old in file.loads.iter().map(Segment::file_span).collect::<Vec<_>>() {
        for now in output.loads().iter().map(Segment::file_span).filter(|now| now.overlaps(old)) {
            let shared = Span::new(old.start.max(now.start), old.end.min(now.end));
            file.put(shared.start, output.read(shared)?)?;
        }
    }
    let moved: Vec<_> = sections.moved().collect();
    let headers = Span::sized(output.span().start, record::headers_size(output));
    for span in moved.iter().map(|(_, now)| now.span()).chain([headers]) {
        // What lies outside the old segments needs no clearing.
        _ = file.put(span.start, &vec![0; span.len() as usize]);
    }
    let is_named = |section: &Section, name: &str| section.name == name.as_bytes();
    for &(old, now) in moved.iter().filter(|(old, _)| !is_named(old, INDEX_SECTION)) {
        let bytes = match is_named(old, TABLE_SECTION) {
            true => original_table(output.machine, output.contents(now), now.addr, old.addr, old.size as usize),
            false => before_growth(old.kind, output.contents(now), old.size as usize),
        };
        file.put(old.addr, &bytes.unwrap_or_default())?;
    }
    if let Some((index, _)) = moved.iter().find(|(old, _)| is_named(old, INDEX_SECTION)) {
        let table = record.sections.iter().find(|old| is_named(old, TABLE_SECTION))?;
        let bytes = original_index(output.machine, file.get_mut(table.span())?, table.addr, index.span())?;
        file.put(index.addr, &bytes)?;
    }
    let edits = map.edits.iter().map(|edit| (edit.at, edit.original));
    edits.chain(record.overwritten.iter().copied()).try_for_each(|(at, bytes)| file.put(at, bytes))?;
    record.write_headers(&mut file.bytes)?;
    Some(file.bytes)
}

struct Front {
    loads: Vec<Segment>,
    bytes: Vec<u8>,
}

impl Front {
    fn get_mut(&mut self, span: Span) -> Option<&mut [u8]> {
        let load = self.loads.iter().find(|load| load.file_span().covers(span))?;
        self.bytes.get_mut((load.offset + (span.start - load.addr)) as usize..)?.get_mut(..span.len() as usize)
    }

    fn put(&mut self, addr: Addr, bytes: &[u8]) -> Option<()> {
        self.get_mut(Span::sized(addr, bytes.len() as u64))?
            .get_mut(..bytes.len())
            .map(|old| old.copy_from_slice(bytes))
    }
}
