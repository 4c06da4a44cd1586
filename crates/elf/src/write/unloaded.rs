//! Changes the sections of a finished file that are not loaded, and moves debug information between files.

use std::borrow::Cow;

use hotfold_base::{Malformed, Writer};

use super::assemble::field;
use super::{Strings, Trailer};
use crate::headers::FILE_HEADER_SIZE;
use crate::image::section_headers;
use crate::{Error, Image, Section, Segment, Symbol, abi};

/// A section with its contents, which need no particular place in a file.
#[derive(Clone, Debug)]
pub struct Unloaded<'a> {
    pub header: Section<'a>,
    pub bytes: Cow<'a, [u8]>,
}

impl<'a> Unloaded<'a> {
    pub fn new(name: &'a str, bytes: Vec<u8>) -> Self {
        let header = Section { name: name.as_bytes(), kind: abi::SHT_PROGBITS, align: 1, ..Section::default() };
        Self { header, bytes: bytes.into() }
    }

    /// Every section of an ELF file of any type, such as a debug file, whose segments describe another file.
    pub fn all(file: &'a [u8]) -> Result<Vec<Self>, Error> {
        let contents = |header: &Section| match header.has_bytes() {
            true => &file[header.offset as usize..][..header.size as usize],
            false => &[],
        };
        Ok(section_headers(file)?.into_iter().map(|header| Self { bytes: contents(&header).into(), header }).collect())
    }

    fn is_symbols(&self) -> bool {
        self.header.kind == abi::SHT_SYMTAB || self.header.name == SYMBOL_NAMES.as_bytes()
    }
}

const SYMBOL_NAMES: &str = ".strtab";
const SECTION_NAMES: &[u8] = b".shstrtab";

/// Whether a file keeps its `.symtab`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Symbols {
    Keep,
    /// Only for an output, in which no section that others refer to comes after it.
    Strip,
}

/// `file` with the sections `added`, each in the place of any that has its name.
pub fn add_unloaded(mut file: Vec<u8>, added: Vec<Unloaded>, symbols: Symbols) -> Result<Vec<u8>, Error> {
    let image = Image::parse(&file)?;
    let segments = image.segments.iter().filter(|segment| segment.file_size > 0);
    let ends = segments.map(|segment| segment.offset.saturating_add(segment.file_size));
    let loaded = image.sections.iter().filter(|section| section.is_loaded() && section.has_bytes());
    let headers = image.segment_table_offset + image.segments.len() as u64 * Segment::HEADER_SIZE;
    let end = ends.chain(loaded.map(|section| section.offset + section.size)).fold(headers, u64::max);

    let names: Vec<_> = image.sections.iter().map(|section| section.name.to_vec()).collect();
    let kept = image.sections.iter().zip(&names).map(|(section, name)| {
        let bytes = if section.is_loaded() { Vec::new() } else { image.contents(section).to_vec() };
        Unloaded { header: Section { name, ..detached(*section) }, bytes: bytes.into() }
    });
    let mut sections: Vec<_> = kept.collect();
    sections.retain(|section| symbols == Symbols::Keep || !section.is_symbols());
    merge(&mut sections, added);
    let trailer = Trailer::of(&image);
    file.truncate(end as usize);
    append(file, sections, &trailer, |section| !section.is_loaded())
}

fn merge<'a>(sections: &mut Vec<Unloaded<'a>>, added: Vec<Unloaded<'a>>) {
    for new in added {
        match sections.iter_mut().find(|old| old.header.name == new.header.name && !old.header.is_loaded()) {
            Some(old) => *old = new,
            None => sections.push(new),
        }
    }
}

/// The same header without its name, which borrows from the file.
fn detached(header: Section) -> Section<'static> {
    let Section { name: _, kind, flags, addr, offset, size, link, info, align, entry_size } = header;
    Section { name: &[], kind, flags, addr, offset, size, link, info, align, entry_size }
}

/// The debug file of `program`: its symbols, notes and `added`, and the headers alone of what it loads.
pub fn debug_file(program: &Image, added: Vec<Unloaded>) -> Result<Vec<u8>, Error> {
    let mut file = program.bytes[..FILE_HEADER_SIZE as usize].to_vec();
    file[field::SEGMENT_TABLE..][..8].copy_from_slice(&FILE_HEADER_SIZE.to_le_bytes());
    program.segments.iter().for_each(|segment| Segment { file_size: 0, ..*segment }.write(&mut file));
    let mut sections = Unloaded::all(program.bytes)?;
    for section in sections.iter_mut().filter(|section| section.header.is_loaded()) {
        if section.header.kind != abi::SHT_NOTE {
            (section.header.kind, section.bytes) = (abi::SHT_NOBITS, Cow::default());
        }
    }
    merge(&mut sections, added);
    append(file, sections, &Trailer::default(), |_| true)
}

/// A file for the machine of `program` that holds nothing but `sections`.
pub fn object_file(program: &Image, sections: Vec<Unloaded>) -> Result<Vec<u8>, Error> {
    const KIND_FIELD: usize = 16;
    let mut file = program.bytes[..FILE_HEADER_SIZE as usize].to_vec();
    file[KIND_FIELD..][..2].copy_from_slice(&abi::ET_REL.0.to_le_bytes());
    file[field::ENTRY..field::SECTION_TABLE].fill(0);
    file[field::SEGMENT_COUNT..][..2].fill(0);
    let headers =
        [Section::default(), Section { name: SECTION_NAMES, kind: abi::SHT_STRTAB, align: 1, ..Section::default() }];
    append(
        file,
        headers.map(|header| Unloaded { header, bytes: Cow::default() }).into_iter().chain(sections).collect(),
        &Trailer::default(),
        |_| true,
    )
}

/// The symbol table of the debug file with these `sections`, as `program` would hold it. Empty if there is none.
pub fn symbols_for(program: &Image, sections: &[Unloaded]) -> Vec<Unloaded<'static>> {
    symbol_sections(&symbols_in(program, sections))
}

/// The symbols of the debug file with these `sections`, with the section indices of `program`.
pub fn symbols_in<'s>(program: &Image, sections: &'s [Unloaded]) -> Vec<Symbol<'s>> {
    let table = sections.iter().find(|section| section.header.kind == abi::SHT_SYMTAB);
    let Some((table, names)) = table.and_then(|table| Some((table, sections.get(table.header.link as usize)?))) else {
        return Vec::new();
    };
    let index_of = |Unloaded { header, .. }: &Unloaded| {
        program.sections.iter().position(|own| own.is_loaded() && (own.name, own.addr) == (header.name, header.addr))
    };
    let indices: Vec<_> = sections.iter().map(index_of).collect();
    let renumbered = |symbol: Symbol<'s>| match (1..abi::SHN_LORESERVE).contains(&symbol.section) {
        true => Some(Symbol { section: (*indices.get(usize::from(symbol.section))?)? as u16, ..symbol }),
        false => Some(symbol),
    };
    Symbol::all(&table.bytes, &names.bytes).filter_map(renumbered).collect()
}

/// `.symtab` and `.strtab` for `symbols`, of which the local ones must come first. Empty if there are none.
pub fn symbol_sections(symbols: &[Symbol]) -> Vec<Unloaded<'static>> {
    if symbols.is_empty() {
        return Vec::new();
    }
    let (mut bytes, mut names) = (Vec::new(), Strings::new());
    symbols.iter().for_each(|symbol| symbol.write(names.add(symbol.name), &mut bytes));
    let [mut table, mut names] = [Unloaded::new(".symtab", bytes), Unloaded::new(SYMBOL_NAMES, names.0)];
    let locals = symbols.iter().filter(|symbol| symbol.is_local()).count() as u32;
    table.header = Section { kind: abi::SHT_SYMTAB, info: locals, align: 8, entry_size: Symbol::SIZE, ..table.header };
    names.header.kind = abi::SHT_STRTAB;
    vec![table, names]
}

/// Appends the section headers, after the contents of the sections that are `placed` anew.
pub(super) fn append(
    mut file: Vec<u8>,
    mut sections: Vec<Unloaded>,
    trailer: &Trailer,
    placed: impl Fn(&Section) -> bool,
) -> Result<Vec<u8>, Error> {
    const LARGEST_ALIGN: u64 = 0x1000;
    let index_of = |name| sections.iter().position(|section| section.header.name == name);
    let names_index = index_of(SECTION_NAMES).ok_or(Malformed("its section names are missing"))?;
    let symbol_names = index_of(SYMBOL_NAMES.as_bytes());
    let count = u16::try_from(sections.len()).ok().filter(|&count| count < abi::SHN_LORESERVE);
    let count = count.ok_or(Malformed("it has too many sections"))?;
    let mut names = Strings::new();
    let name_offsets: Vec<_> = sections.iter().map(|section| names.add(section.header.name)).collect();
    sections[names_index].bytes = names.0.into();

    let mut headers = Vec::new();
    file.reserve_exact(sections.iter().map(|section| section.bytes.len() + 2 * Section::HEADER_SIZE as usize).sum());
    for (Unloaded { mut header, bytes }, name_offset) in sections.into_iter().zip(name_offsets) {
        if header.kind != abi::SHT_NULL && placed(&header) {
            file.pad_to(header.align.min(LARGEST_ALIGN) as usize);
            header.offset = file.len() as u64;
            header.size = if header.has_bytes() { bytes.len() as u64 } else { header.size };
            file.extend_from_slice(&bytes);
        }
        if let (abi::SHT_SYMTAB, Some(index)) = (header.kind, symbol_names) {
            header.link = index as u32;
        }
        header.write(name_offset, &mut headers);
    }
    let offset = trailer.end(&mut file, &headers);
    file[field::SECTION_TABLE..][..8].copy_from_slice(&offset.to_le_bytes());
    file[field::SECTION_COUNT..][..2].copy_from_slice(&count.to_le_bytes());
    file[field::SECTION_NAMES..][..2].copy_from_slice(&(names_index as u16).to_le_bytes());
    Ok(file)
}
