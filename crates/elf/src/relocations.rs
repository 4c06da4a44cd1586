//! The relocations that the loader applies.

use hotfold_base::{Addr, Machine, Malformed, Span};
use object::{LittleEndian as Le, pod};

use crate::{Error, Image, abi};

/// A word that the loader writes, whichever format describes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Relocation {
    pub at: Addr,
    pub kind: RelocationKind,
    pub addend: u64,
    /// Where the file keeps the addend: in the relocation's entry, or at `at` itself.
    pub addend_at: Addr,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RelocationKind {
    /// The addend is an address in this file.
    Relative,
    /// The addend is a function of this file that computes the value.
    Resolver,
    /// The address of the dynamic symbol with this index, plus the addend.
    Symbol(u32),
    /// The same, in a slot of the global offset table, which the program itself never writes.
    Slot(u32),
    Other,
}

impl RelocationKind {
    fn new(machine: Machine, kind: abi::RelocationType, symbol: u32) -> Self {
        use Machine::{Aarch64, X86_64};
        match (machine, kind) {
            (X86_64, abi::R_X86_64_RELATIVE) | (Aarch64, abi::R_AARCH64_RELATIVE) => Self::Relative,
            (X86_64, abi::R_X86_64_IRELATIVE) | (Aarch64, abi::R_AARCH64_IRELATIVE) => Self::Resolver,
            (X86_64, abi::R_X86_64_64) | (Aarch64, abi::R_AARCH64_ABS64) => Self::Symbol(symbol),
            (X86_64, abi::R_X86_64_GLOB_DAT | abi::R_X86_64_JUMP_SLOT)
            | (Aarch64, abi::R_AARCH64_GLOB_DAT | abi::R_AARCH64_JUMP_SLOT) => Self::Slot(symbol),
            _ => Self::Other,
        }
    }
}

const RELA_SIZE: u64 = 24;
const RELA_ADDEND_OFFSET: u64 = 16;

impl Image<'_> {
    /// Every relocation that is applied at load time, sorted by the address that it writes.
    pub fn relocations(&self) -> Result<Vec<Relocation>, Error> {
        let unloaded = Malformed("a relocation table is not loaded");
        let mut relocations = Vec::new();
        for table in self.rela_tables() {
            let raw = pod::slice_from_all_bytes::<abi::Rela64<Le>>(self.read(table).ok_or(unloaded)?);
            let raw = raw.map_err(|()| Malformed("a relocation table has the wrong size"))?;
            relocations.extend(raw.iter().zip(0..).map(|(entry, index)| Relocation {
                at: Addr(entry.r_offset.get(Le)),
                kind: RelocationKind::new(self.machine, entry.r_type(Le, false), entry.r_sym(Le, false)),
                addend: entry.r_addend.get(Le) as u64,
                addend_at: table.start + index * RELA_SIZE + RELA_ADDEND_OFFSET,
            }));
        }
        if let Some(table) = self.dynamic.table(abi::DT_RELR, abi::DT_RELRSZ) {
            // A repeated bitmap could otherwise name each word of the file thousands of times.
            let words = unpack_relr(self.read(table).ok_or(unloaded)?).take(self.bytes.len() / 8);
            relocations.extend(words.filter_map(|at| {
                Some(Relocation { at, kind: RelocationKind::Relative, addend: self.integer(at, 8)?, addend_at: at })
            }));
        }
        if [abi::DT_REL, abi::DT_ANDROID_REL, abi::DT_ANDROID_RELA].iter().any(|&tag| self.dynamic.value(tag).is_some())
        {
            return Err(Error::Unsupported(
                "its relocations are in REL or Android form; link with RELA or RELR".into(),
            ));
        }
        // Some linkers count the PLT's relocations in both tables.
        relocations.sort_by_key(|relocation| relocation.at);
        relocations.dedup();
        Ok(relocations)
    }

    fn rela_tables(&self) -> Vec<Span> {
        if self.dynamic.entries.is_empty() {
            let tables = self.sections.iter().filter(|section| section.kind == abi::SHT_RELA && section.is_loaded());
            return tables.map(|section| section.span()).collect();
        }
        let tags = [(abi::DT_RELA, abi::DT_RELASZ), (abi::DT_JMPREL, abi::DT_PLTRELSZ)];
        tags.into_iter().filter_map(|(start, size)| self.dynamic.table(start, size)).collect()
    }
}

/// An even word names an address; an odd one is a bitmap of the 63 words that follow those already covered.
fn unpack_relr(bytes: &[u8]) -> impl Iterator<Item = Addr> {
    let mut next = Addr(0);
    bytes.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word)).flat_map(move |word| {
        let (start, bitmap, covered) = if word & 1 == 0 { (Addr(word), 1, 1) } else { (next, word >> 1, 63) };
        next = start + covered * 8;
        (0..covered).filter(move |bit| bitmap >> bit & 1 == 1).map(move |bit| start + bit * 8)
    })
}
