//! Writes a file whose segments keep their sizes and places, as a kernel's must.

use hotfold_base::Malformed;
use xxhash_rust::xxh3::{Xxh3, xxh3_128_with_seed};

use super::unloaded::append;
use super::{Strings, Trailer, Unloaded};
use crate::{Error, Image, Section, StaticRelocation, Symbol, abi};

/// What takes the place of an image's contents. Sections and symbols go by the image's own indices.
pub struct Replacement<'a> {
    /// The front of the file, as long as [`Image::loaded_bytes`].
    pub loaded: Vec<u8>,
    /// The image's, and then any new ones.
    pub symbols: Vec<Symbol<'a>>,
    /// Those of each section.
    pub relocations: Vec<Vec<StaticRelocation>>,
    pub added: Vec<Unloaded<'a>>,
}

impl<'a> Image<'a> {
    /// The front of the file, up to the end of its last segment.
    pub fn loaded_bytes(&self) -> &'a [u8] {
        let loads = self.segments.iter().filter(|segment| segment.kind == abi::PT_LOAD && segment.file_size > 0);
        &self.bytes[..loads.map(|load| load.offset + load.file_size).max().unwrap_or(0) as usize]
    }
}

/// The file gets a new build id, and loses its debug sections, which no longer describe it.
pub fn write_in_place(image: &Image, replacement: Replacement) -> Result<Vec<u8>, Error> {
    let Replacement { mut loaded, symbols, relocations, added } = replacement;
    renew_build_id(image, &mut loaded);
    let is_kept = |section: &Section| {
        let is_of_debug = || image.sections.get(section.info as usize).is_some_and(Section::is_debug);
        !(section.is_debug() || section.kind == abi::SHT_RELA && is_of_debug())
    };
    let kept: Vec<_> = (0..image.sections.len()).filter(|&index| is_kept(&image.sections[index])).collect();
    let renumbered = |index: u32| kept.binary_search(&(index as usize)).ok().map(|index| index as u32);
    let table = SymbolTable::new(&symbols, renumbered);

    let mut sections = Unloaded::all(image.bytes)?;
    for (index, relocations) in relocations.iter().enumerate() {
        if let Some(holder) = image.relocation_section(index).filter(|_| image.sections[index].is_loaded()) {
            sections[holder].bytes = table.encode(relocations)?.into();
        }
    }
    let symtab = sections.iter().position(|section| section.header.kind == abi::SHT_SYMTAB);
    let symtab = symtab.ok_or(Malformed("it has no symbol table"))?;
    let strtab = sections[symtab].header.link as usize;
    sections.get_mut(strtab).ok_or(Malformed("its symbols have no names"))?.bytes = table.names.0.into();
    (sections[symtab].bytes, sections[symtab].header.info) = (table.bytes.into(), table.locals);

    sections.retain(|section| is_kept(&section.header));
    for header in sections.iter_mut().map(|section| &mut section.header) {
        header.link = renumbered(header.link).unwrap_or(0);
        if header.kind == abi::SHT_RELA {
            header.info = renumbered(header.info).unwrap_or(0);
        }
    }
    sections.extend(added);
    append(loaded, sections, &Trailer::default(), |section| !section.is_loaded())
}

fn renew_build_id(image: &Image, loaded: &mut [u8]) {
    let Some((offset, span)) = image.build_id_span().and_then(|span| Some((image.file_offset(span.start)?, span)))
    else {
        return;
    };
    let mut hash = Xxh3::new();
    hash.update(loaded);
    let digest = hash.digest128().to_le_bytes();
    let id = (0..).flat_map(|seed| xxh3_128_with_seed(&digest, seed).to_le_bytes());
    loaded[offset as usize..][..span.len() as usize].iter_mut().zip(id).for_each(|(byte, new)| *byte = new);
}

struct SymbolTable {
    bytes: Vec<u8>,
    names: Strings,
    locals: u32,
    /// Where each symbol has gone. Locals must come first.
    indices: Vec<u32>,
}

impl SymbolTable {
    fn new(symbols: &[Symbol], renumbered: impl Fn(u32) -> Option<u32>) -> Self {
        let mut table = Self { bytes: Vec::new(), names: Strings::new(), locals: 0, indices: vec![0; symbols.len()] };
        let (locals, globals): (Vec<_>, Vec<_>) = (0..symbols.len()).partition(|&index| symbols[index].is_local());
        for index in locals.into_iter().chain(globals) {
            let mut symbol = symbols[index];
            if symbol.section < abi::SHN_LORESERVE {
                let Some(section) = renumbered(symbol.section.into()) else { continue };
                symbol.section = section as u16;
            }
            table.indices[index] = (table.bytes.len() as u64 / Symbol::SIZE) as u32;
            table.locals += u32::from(symbol.is_local());
            symbol.write(table.names.add(symbol.name), &mut table.bytes);
        }
        table
    }

    fn encode(&self, relocations: &[StaticRelocation]) -> Result<Vec<u8>, Malformed> {
        let mut bytes = Vec::with_capacity(size_of_val(relocations));
        for relocation in relocations {
            let symbol = self.indices.get(relocation.symbol as usize).ok_or(Malformed("a relocation has no symbol"))?;
            StaticRelocation { symbol: *symbol, ..*relocation }.write(&mut bytes);
        }
        Ok(bytes)
    }
}
