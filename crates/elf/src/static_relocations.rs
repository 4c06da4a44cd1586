//! The relocations that a linker has applied already, and kept on request. A kernel's boot image is made from them.

use hotfold_base::{Addr, Writer};
use object::{LittleEndian as Le, pod};

use crate::{Image, Section, abi};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StaticRelocation {
    pub at: Addr,
    pub kind: abi::RelocationType,
    /// An index into `.symtab`.
    pub symbol: u32,
    pub addend: i64,
}

/// How a field holds an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Encoding {
    /// In bytes. A short field is extended by its sign.
    pub size: u8,
    /// Whether it counts from the field's own address.
    pub is_relative: bool,
}

impl Encoding {
    pub const ABSOLUTE: Self = Self { size: 8, is_relative: false };
    pub const SHORT: Self = Self { size: 4, is_relative: false };
    pub const RELATIVE: Self = Self { size: 4, is_relative: true };

    /// The address in the field at the start of `bytes`, which is loaded at `at`.
    pub fn read(self, bytes: &[u8], at: Addr) -> Option<Addr> {
        let value = match self.size {
            4 => i32::from_le_bytes(*bytes.first_chunk()?).into(),
            _ => i64::from_le_bytes(*bytes.first_chunk()?),
        };
        Some(self.origin(at).offset(value))
    }

    /// `target` must be within the field's reach, as every address of a kernel is.
    pub fn write(self, bytes: &mut [u8], at: Addr, target: Addr) {
        let size = self.size.into();
        bytes[..size].copy_from_slice(&target.relative_to(self.origin(at)).to_le_bytes()[..size]);
    }

    fn origin(self, at: Addr) -> Addr {
        if self.is_relative { at } else { Addr(0) }
    }
}

impl StaticRelocation {
    /// None unless it is one of x86-64 whose field can hold an address of a kernel.
    pub fn encoding(&self) -> Option<Encoding> {
        match self.kind {
            abi::R_X86_64_64 => Some(Encoding::ABSOLUTE),
            abi::R_X86_64_32S => Some(Encoding::SHORT),
            abi::R_X86_64_PC32 | abi::R_X86_64_PLT32 => Some(Encoding::RELATIVE),
            abi::R_X86_64_PC64 => Some(Encoding { size: 8, is_relative: true }),
            _ => None,
        }
    }

    pub(crate) fn write(&self, out: &mut Vec<u8>) {
        out.u64(self.at.0);
        out.u32(self.kind.0);
        out.u32(self.symbol);
        out.u64(self.addend as u64);
    }
}

impl Image<'_> {
    /// The section that holds the relocations of the one with this index.
    pub(crate) fn relocation_section(&self, index: usize) -> Option<usize> {
        let applies = |table: &Section| table.kind == abi::SHT_RELA && table.info as usize == index;
        self.sections.iter().position(|table| applies(table) && !table.is_loaded())
    }

    /// Those of the section with this index.
    pub fn static_relocations(&self, index: usize) -> Vec<StaticRelocation> {
        let table = self.relocation_section(index).map_or(&[][..], |table| self.contents(&self.sections[table]));
        let read = |raw: &abi::Rela64<Le>| StaticRelocation {
            at: Addr(raw.r_offset.get(Le)),
            kind: raw.r_type(Le, false),
            symbol: raw.r_sym(Le, false),
            addend: raw.r_addend.get(Le),
        };
        pod::slice_from_all_bytes(table).unwrap_or_default().iter().map(read).collect()
    }

    /// Whether the linker's relocations of the code are still there.
    pub fn keeps_static_relocations(&self) -> bool {
        self.sections.iter().position(Section::is_code).is_some_and(|text| self.relocation_section(text).is_some())
    }
}
