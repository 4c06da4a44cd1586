//! The section headers of an output, and the sections that are not loaded.

use std::borrow::Cow;

use hotfold_base::{Malformed, Span, Writer};

use super::extension::{ReadOnly, Role};
use super::headroom::Headroom;
use super::output::Output;
use super::{Extension, Trailer, symbols};
use crate::{Error, Image, Section, Symbol, abi};

pub const CODE_SECTION: &str = ".hotfold.text";
pub const COUNTERS_SECTION: &str = ".hotfold.counters";
/// Prefixed to the name of a section that a new one replaces.
pub const REPLACED_PREFIX: &str = ".hotfold.old";
const CODE_ALIGN: u64 = 64;
const LARGEST_FILE_ALIGN: u64 = 0x1000;

/// What the ELF header says about the section headers.
pub(super) struct SectionTable {
    pub offset: u64,
    pub count: u16,
    pub names_index: u16,
}

pub(super) struct Entry<'a> {
    name: Cow<'a, [u8]>,
    header: Section<'a>,
    /// The index that it had in the input.
    origin: Option<usize>,
    /// The contents, if they are not loaded and so not in the file yet.
    unloaded: Option<Cow<'a, [u8]>>,
}

impl<'a> Entry<'a> {
    fn new(name: &'static str, header: Section<'a>, unloaded: Option<Vec<u8>>) -> Self {
        Self { name: name.as_bytes().into(), header, origin: None, unloaded: unloaded.map(Cow::Owned) }
    }
}

/// The sections of the output. Finding them needs none of its bytes.
///
/// New loaded sections follow the input's, whose indices `.dynsym` holds and which therefore must not change.
pub(super) fn entries<'a>(output: &Output<'a>) -> Vec<Entry<'a>> {
    let image = output.image;
    let loaded_count = loaded_count(image);
    let mut entries: Vec<_> = (0..loaded_count).map(|index| kept(output, index)).collect();
    entries.extend(added(output));
    let unloaded = (loaded_count..image.sections.len()).filter(|&index| !is_dropped(image, index));
    entries.extend(unloaded.map(|index| kept(output, index)));

    let mut new_index = vec![0; image.sections.len()];
    for (entry, index) in entries.iter().zip(0..) {
        entry.origin.into_iter().for_each(|origin| new_index[origin] = index);
    }
    let renumbered = |index: u32| new_index.get(index as usize).copied().unwrap_or(0);
    for header in entries.iter_mut().map(|entry| &mut entry.header) {
        header.link = renumbered(header.link);
        if header.kind == abi::SHT_RELA || header.has(abi::SHF_INFO_LINK) {
            header.info = renumbered(header.info);
        }
    }

    if let Some(table) = symbols::table(output, &new_index, code_index(image, output.extension)) {
        let (link, entry_size) = (entries.len() as u32 + 1, Symbol::SIZE);
        let header =
            Section { kind: abi::SHT_SYMTAB, link, info: table.locals, align: 8, entry_size, ..Section::default() };
        entries.push(Entry::new(".symtab", header, Some(table.symbols)));
        entries.push(Entry::new(".strtab", string_table(), Some(table.names)));
        let symtab = link - 1;
        for entry in &mut entries {
            let old_link = entry.origin.and_then(|index| image.sections.get(image.sections[index].link as usize));
            if old_link.is_some_and(|linked| linked.kind == abi::SHT_SYMTAB) {
                entry.header.link = symtab;
            }
        }
    }
    entries
}

/// The number of sections up to the last that is loaded.
fn loaded_count(image: &Image) -> usize {
    image.sections.iter().rposition(Section::is_loaded).map_or(1, |last| last + 1)
}

/// The index that the section of the new code gets.
pub(super) fn code_index(image: &Image, extension: &Extension) -> u16 {
    (loaded_count(image) + before_the_code(image, extension).len()) as u16
}

/// Whether a section is written afresh, or would describe code that has changed.
fn is_dropped(image: &Image, index: usize) -> bool {
    let section = &image.sections[index];
    let names_symbols = |table: &Section| table.kind == abi::SHT_SYMTAB && table.link as usize == index;
    let relocations = [abi::SHT_RELA, abi::SHT_REL, abi::SHT_CREL, abi::SHT_GROUP];
    index == image.section_names_index
        || [abi::SHT_SYMTAB, abi::SHT_SYMTAB_SHNDX].contains(&section.kind)
        || image.sections.iter().any(names_symbols)
        || relocations.contains(&section.kind)
        || section.is_debug()
}

fn kept<'a>(output: &Output<'a>, index: usize) -> Entry<'a> {
    let old = &output.image.sections[index];
    let mut entry = Entry { name: old.name.into(), header: *old, origin: Some(index), unloaded: None };
    if !old.is_loaded() {
        entry.unloaded = (index > 0).then(|| output.image.contents(old).into());
        return entry;
    }
    let moved_dynamic = output.extension.dynamic.filter(|_| old.kind == abi::SHT_DYNAMIC);
    let moved = moved_dynamic.or_else(|| Some(output.additions.read_only.find(Role::Moved(index))?.span()));
    let span = moved.unwrap_or(Span::sized(output.moved(old.addr), old.size));
    // strip would cut the zeros off again, if their section did not say that the file holds them.
    let is_filled = output.extension.is_interpreter
        && !old.has_bytes()
        && !old.has(abi::SHF_TLS)
        && output.image.loads().last().is_some_and(|last| last.span().contains(old.addr));
    (entry.header.addr, entry.header.size) = (span.start, span.len());
    entry.header.offset = match span.start == old.addr && !is_filled {
        true => output.extension.file_offset(old.offset),
        false => output.offset(span.start),
    };
    let replaces = |role| matches!(role, Role::New(name) if name.as_bytes() == old.name);
    if is_filled || output.additions.read_only.tables.iter().any(|table| replaces(table.role)) {
        entry.name = [REPLACED_PREFIX.as_bytes(), old.name].concat().into();
        // Tools find unwind data by this type too.
        entry.header.kind = abi::SHT_PROGBITS;
    }
    entry
}

/// The header of a new loaded section, which lacks its offset.
fn loaded(name: &'static str, kind: abi::SectionType, flags: u64, span: Span, align: u64) -> Option<Entry<'static>> {
    let flags = abi::SectionFlags(abi::SHF_ALLOC.0 | flags);
    let header = Section { kind, flags, addr: span.start, size: span.len(), align, ..Section::default() };
    (!span.is_empty()).then(|| Entry::new(name, header, None))
}

fn before_the_code(image: &Image, extension: &Extension) -> Vec<Entry<'static>> {
    let mut entries = Vec::new();
    if let Headroom::Lower(_) = extension.headroom {
        // The program may read the old headers through `__ehdr_start`, and strip keeps only what a section holds.
        let old = image.sections.iter().filter(|section| section.is_loaded() && section.size > 0);
        let end = old.map(|section| section.addr).min().unwrap_or_default().min(image.loads()[0].file_span().end);
        entries.extend(loaded(".hotfold.old.headers", abi::SHT_PROGBITS, 0, Span::new(image.span().start, end), 8));
    }
    if extension.dynamic.is_none() {
        entries.extend(loaded(".hotfold.data", abi::SHT_PROGBITS, abi::SHF_WRITE.0, extension.data, 8));
    }
    let kind = if extension.is_interpreter { abi::SHT_PROGBITS } else { abi::SHT_NOBITS };
    entries.extend(loaded(COUNTERS_SECTION, kind, abi::SHF_WRITE.0, extension.counters, extension.page));
    entries
}

fn added<'a>(output: &Output<'a>) -> Vec<Entry<'a>> {
    let Output { image, extension, additions, .. } = *output;
    let mut entries = before_the_code(image, extension);
    let code = Span::sized(extension.code, additions.code.len() as u64);
    entries.extend(loaded(CODE_SECTION, abi::SHT_PROGBITS, abi::SHF_EXECINSTR.0, code, CODE_ALIGN));
    entries.extend(additions.read_only.tables.iter().filter_map(|table| match table.role {
        Role::Moved(_) => None,
        Role::BuildId => loaded(".note.gnu.build-id", abi::SHT_NOTE, 0, table.span(), 4),
        Role::New(name) => loaded(name, abi::SHT_PROGBITS, 0, table.span(), ReadOnly::ALIGN),
    }));
    entries.iter_mut().for_each(|entry| entry.header.offset = output.offset(entry.header.addr));
    entries
}

fn string_table() -> Section<'static> {
    Section { kind: abi::SHT_STRTAB, align: 1, ..Section::default() }
}

/// Appends the unloaded sections, the section headers and the trailer.
pub(super) fn append(mut entries: Vec<Entry>, trailer: &Trailer, file: &mut Vec<u8>) -> Result<SectionTable, Error> {
    let names_index = entries.len();
    entries.push(Entry::new(".shstrtab", string_table(), None));
    let count = u16::try_from(entries.len()).ok().filter(|&count| count < abi::SHN_LORESERVE);
    let count = count.ok_or(Malformed("it has too many sections"))?;
    let mut names = symbols::Strings::new();
    let name_offsets: Vec<_> = entries.iter().map(|entry| names.add(&entry.name)).collect();
    entries[names_index].unloaded = Some(names.0.into());

    let mut headers = Vec::new();
    for (Entry { mut header, unloaded, .. }, name_offset) in entries.into_iter().zip(name_offsets) {
        if let Some(contents) = unloaded {
            file.pad_to(header.align.min(LARGEST_FILE_ALIGN) as usize);
            header.offset = file.len() as u64;
            header.size = if header.has_bytes() { contents.len() as u64 } else { header.size };
            file.extend_from_slice(&contents);
        }
        header.write(name_offset, &mut headers);
    }
    let offset = trailer.end(file, &headers);
    Ok(SectionTable { offset, count, names_index: names_index as u16 })
}
