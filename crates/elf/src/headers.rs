//! Program and section headers, as plain values that can be changed and written again.

use hotfold_base::{Addr, Span, Writer};
use object::LittleEndian as Le;

use crate::abi;

pub(crate) const FILE_HEADER_SIZE: u64 = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Segment {
    pub kind: abi::ProgramType,
    pub flags: abi::ProgramFlags,
    pub offset: u64,
    pub addr: Addr,
    pub physical: Addr,
    pub file_size: u64,
    pub memory_size: u64,
    pub align: u64,
}

impl Segment {
    pub const HEADER_SIZE: u64 = 56;

    pub(crate) fn read(raw: &abi::ProgramHeader64<Le>) -> Self {
        Self {
            kind: raw.p_type.get(Le),
            flags: raw.p_flags.get(Le),
            offset: raw.p_offset.get(Le),
            addr: Addr(raw.p_vaddr.get(Le)),
            physical: Addr(raw.p_paddr.get(Le)),
            file_size: raw.p_filesz.get(Le),
            memory_size: raw.p_memsz.get(Le),
            align: raw.p_align.get(Le),
        }
    }

    pub fn write(&self, out: &mut Vec<u8>) {
        out.u32(self.kind.0);
        out.u32(self.flags.0);
        for field in [self.offset, self.addr.0, self.physical.0, self.file_size, self.memory_size, self.align] {
            out.u64(field);
        }
    }

    pub fn span(&self) -> Span {
        Span::sized(self.addr, self.memory_size)
    }

    /// The addresses whose bytes come from the file.
    pub fn file_span(&self) -> Span {
        Span::sized(self.addr, self.file_size)
    }

    pub fn is_executable(&self) -> bool {
        self.flags.0 & abi::PF_X.0 != 0
    }

    pub fn is_writable(&self) -> bool {
        self.flags.0 & abi::PF_W.0 != 0
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Section<'a> {
    pub name: &'a [u8],
    pub kind: abi::SectionType,
    pub flags: abi::SectionFlags,
    pub addr: Addr,
    pub offset: u64,
    pub size: u64,
    pub link: u32,
    pub info: u32,
    pub align: u64,
    pub entry_size: u64,
}

impl<'a> Section<'a> {
    pub const HEADER_SIZE: u64 = 64;

    pub(crate) fn read(raw: &abi::SectionHeader64<Le>, name: &'a [u8]) -> Self {
        Self {
            name,
            kind: raw.sh_type.get(Le),
            flags: raw.sh_flags.get(Le),
            addr: Addr(raw.sh_addr.get(Le)),
            offset: raw.sh_offset.get(Le),
            size: raw.sh_size.get(Le),
            link: raw.sh_link.get(Le),
            info: raw.sh_info.get(Le),
            align: raw.sh_addralign.get(Le),
            entry_size: raw.sh_entsize.get(Le),
        }
    }

    pub fn write(&self, name_offset: u32, out: &mut Vec<u8>) {
        out.u32(name_offset);
        out.u32(self.kind.0);
        for field in [self.flags.0, self.addr.0, self.offset, self.size] {
            out.u64(field);
        }
        out.u32(self.link);
        out.u32(self.info);
        out.u64(self.align);
        out.u64(self.entry_size);
    }

    pub fn span(&self) -> Span {
        Span::sized(self.addr, self.size)
    }

    pub fn has(&self, flag: abi::SectionFlags) -> bool {
        self.flags.0 & flag.0 != 0
    }

    pub fn is_loaded(&self) -> bool {
        self.has(abi::SHF_ALLOC)
    }

    pub fn has_bytes(&self) -> bool {
        self.kind != abi::SHT_NOBITS && self.kind != abi::SHT_NULL
    }

    pub fn is_code(&self) -> bool {
        self.is_loaded() && self.has_bytes() && self.has(abi::SHF_EXECINSTR)
    }

    /// Whether this holds debug information, or names a file that does.
    pub fn is_debug(&self) -> bool {
        let prefixes: [&[u8]; 5] = [b".debug", b".zdebug_", b".gnu_debug", b".gdb_index", b".stab"];
        !self.is_loaded() && prefixes.iter().any(|prefix| self.name.starts_with(prefix))
    }
}

/// The string at `offset` of a string table; empty where there is none.
pub(crate) fn string_at(table: &[u8], offset: u32) -> &[u8] {
    let text = table.get(offset as usize..).and_then(|rest| std::ffi::CStr::from_bytes_until_nul(rest).ok());
    text.map_or(&[], std::ffi::CStr::to_bytes)
}
