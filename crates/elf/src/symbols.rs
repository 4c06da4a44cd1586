use hotfold_base::{Addr, Span, Writer};
use object::{LittleEndian as Le, pod};

use crate::headers::string_at;
use crate::{Image, abi};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Symbol<'a> {
    pub name: &'a [u8],
    pub addr: Addr,
    pub size: u64,
    pub kind: abi::SymbolType,
    pub binding: abi::SymbolBind,
    pub other: u8,
    /// The index of its section, or one of the reserved numbers.
    pub section: u16,
}

impl<'a> Symbol<'a> {
    pub const SIZE: u64 = 24;

    fn read(raw: &abi::Sym64<Le>, names: &'a [u8]) -> Self {
        Self {
            name: string_at(names, raw.st_name.get(Le)),
            addr: Addr(raw.st_value.get(Le)),
            size: raw.st_size.get(Le),
            kind: raw.st_info.st_type(),
            binding: raw.st_info.st_bind(),
            other: raw.st_other.0,
            section: raw.st_shndx.get(Le).0,
        }
    }

    pub(crate) fn all(table: &'a [u8], names: &'a [u8]) -> impl Iterator<Item = Self> {
        pod::slice_from_all_bytes(table).unwrap_or_default().iter().map(move |raw| Self::read(raw, names))
    }

    pub fn write(&self, name_offset: u32, out: &mut Vec<u8>) {
        out.u32(name_offset);
        out.extend([abi::SymbolInfo::new(self.binding, self.kind).0, self.other]);
        out.u16(self.section);
        out.u64(self.addr.0);
        out.u64(self.size);
    }

    pub fn span(&self) -> Span {
        Span::sized(self.addr, self.size)
    }

    /// Whether `addr` is an address in this file.
    pub fn is_located(&self) -> bool {
        (1..abi::SHN_LORESERVE).contains(&self.section) && self.kind != abi::STT_TLS
    }

    pub fn is_function(&self) -> bool {
        self.is_located() && (self.kind == abi::STT_FUNC || self.kind == abi::STT_GNU_IFUNC)
    }

    pub fn is_local(&self) -> bool {
        self.binding == abi::STB_LOCAL
    }
}

impl<'a> Image<'a> {
    /// The entries of `.symtab`, the null one included. A stripped file has none.
    pub fn symbols(&self) -> Vec<Symbol<'a>> {
        self.symbol_table(abi::SHT_SYMTAB)
    }

    /// The entries of `.dynsym`, the null one included, as relocations number them.
    pub fn dynamic_symbols(&self) -> Vec<Symbol<'a>> {
        self.symbol_table(abi::SHT_DYNSYM)
    }

    pub fn dynamic_symbol_name(&self, index: u32) -> Option<&'a [u8]> {
        let offset = self.integer(self.dynamic.address(abi::DT_SYMTAB)? + u64::from(index) * Symbol::SIZE, 4)?;
        Some(string_at(self.bytes_from(self.dynamic.address(abi::DT_STRTAB)?), offset as u32))
    }

    fn symbol_table(&self, kind: abi::SectionType) -> Vec<Symbol<'a>> {
        let Some(table) = self.sections.iter().find(|section| section.kind == kind) else { return Vec::new() };
        let names = self.sections.get(table.link as usize).map_or(&[][..], |names| self.contents(names));
        Symbol::all(self.contents(table), names).collect()
    }
}
