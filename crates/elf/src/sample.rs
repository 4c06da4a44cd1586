//! Programs of a few hand-assembled functions, for the unit tests of this crate and of those above it.

use hotfold_base::{Addr, Writer};

use crate::headers::FILE_HEADER_SIZE;
use crate::{Section, Segment, abi};

/// Where the first function starts.
pub const TEXT: Addr = Addr(0x40_1000);
const TEXT_OFFSET: u64 = 0x1000;

/// A static x86-64 program with a symbol for each of the `functions`, which follow one another without a gap.
pub fn program(functions: &[(&str, &[u8])]) -> Vec<u8> {
    const GLOBAL_FUNCTION: u8 = 0x12;
    const SYMBOL_SIZE: u64 = 24;
    let (mut text, mut symbols) = (Vec::new(), vec![0; SYMBOL_SIZE as usize]);
    let mut strings = b"\0.text\0.symtab\0.strtab\0".to_vec();
    for &(name, code) in functions {
        symbols.u32(strings.len() as u32);
        symbols.extend([GLOBAL_FUNCTION, 0, 1, 0]);
        symbols.u64(TEXT.0 + text.len() as u64);
        symbols.u64(code.len() as u64);
        strings.extend(name.bytes().chain([0]));
        text.extend(code);
    }

    let (mut file, mut table) = (vec![0; TEXT_OFFSET as usize], vec![0; Section::HEADER_SIZE as usize]);
    // The name, type, flags, address, link, info and entry size of each.
    let sections = [
        (&text, (1, abi::SHT_PROGBITS, abi::SHF_ALLOC.0 | abi::SHF_EXECINSTR.0, TEXT.0, 0, 0, 0)),
        (&symbols, (7, abi::SHT_SYMTAB, 0, 0, 3, 1, SYMBOL_SIZE)),
        (&strings, (15, abi::SHT_STRTAB, 0, 0, 0, 0, 0)),
    ];
    for (bytes, (name, kind, flags, addr, link, info, entry_size)) in sections {
        [name, kind.0].into_iter().for_each(|field| table.u32(field));
        [flags, addr, file.len() as u64, bytes.len() as u64].into_iter().for_each(|field| table.u64(field));
        [link, info].into_iter().for_each(|field| table.u32(field));
        [8, entry_size].into_iter().for_each(|field| table.u64(field));
        file.extend(bytes);
        file.resize(file.len().next_multiple_of(8), 0);
    }

    // 64 bits, little-endian; then an executable, for x86-64.
    let mut headers = b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0\x02\0\x3e\0\x01\0\0\0".to_vec();
    [TEXT.0, FILE_HEADER_SIZE, file.len() as u64].into_iter().for_each(|field| headers.u64(field));
    headers.u32(0);
    let counts = [FILE_HEADER_SIZE, Segment::HEADER_SIZE, 1, Section::HEADER_SIZE, 4, 3];
    headers.extend(counts.into_iter().flat_map(|field| (field as u16).to_le_bytes()));
    let (addr, size) = (Addr(TEXT.0 - TEXT_OFFSET), TEXT_OFFSET + text.len() as u64);
    let (kind, flags) = (abi::PT_LOAD, abi::ProgramFlags(abi::PF_R.0 | abi::PF_X.0));
    Segment { kind, flags, offset: 0, addr, physical: addr, file_size: size, memory_size: size, align: 0x1000 }
        .write(&mut headers);
    file[..headers.len()].copy_from_slice(&headers);
    [file, table].concat()
}
