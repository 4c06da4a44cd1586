//! One `.eh_frame` for the old code and the new, and its sorted index.

use hotfold_base::{Addr, Malformed, Span, Writer};

use super::frames::ENTRY_HEADER_SIZE;
use super::pointer::{Encoding, OUT_OF_REACH, Pointer};
use super::{Cie, CieId, Frames};

/// The frame description of a range of new code.
pub struct NewFde<'a> {
    pub span: Span,
    pub cie: CieId,
    pub lsda: Option<Addr>,
    /// From a [`RowWriter`](super::RowWriter).
    pub instructions: &'a [u8],
}

pub struct Tables {
    pub eh_frame: Vec<u8>,
    /// To be loaded right after `eh_frame`.
    pub eh_frame_hdr: Vec<u8>,
}

/// Writes the tables for an `.eh_frame` at `origin`, which must be a multiple of 8.
pub fn write_tables(old: &Frames, new: &[NewFde], origin: Addr) -> Result<Tables, Malformed> {
    let mut section = Section { bytes: Vec::new(), origin };
    let cies = old.cies.iter().map(|cie| section.copy(cie.bytes, cie.addr, [cie.personality]));
    let cies = cies.collect::<Result<Vec<_>, _>>()?;

    let mut index = Vec::with_capacity(old.fdes.len() + new.len());
    for fde in &old.fdes {
        let encoding = old.cies[fde.cie].address_encoding;
        let start = Pointer { at: fde.addr + ENTRY_HEADER_SIZE, target: fde.span.start, encoding };
        let offset = section.copy(fde.bytes, fde.addr, [Some(start), fde.lsda])?;
        section.link(offset, cies[fde.cie.index()]);
        index.push((fde.span.start, origin + offset as u64));
    }
    for fde in new {
        let offset = section.append(fde, &old.cies[fde.cie])?;
        section.link(offset, cies[fde.cie.index()]);
        index.push((fde.span.start, origin + offset as u64));
    }
    section.bytes.u32(0);
    section.bytes.pad_to(8);

    index.sort_by_key(|entry| entry.0);
    let eh_frame_hdr = write_index(&index, origin, origin + section.bytes.len() as u64)?;
    Ok(Tables { eh_frame: section.bytes, eh_frame_hdr })
}

struct Section {
    bytes: Vec<u8>,
    origin: Addr,
}

impl Section {
    /// Appends an entry that was loaded at `from`, aims its pointers again, and returns its offset.
    fn copy<const N: usize>(
        &mut self,
        entry: &[u8],
        from: Addr,
        fields: [Option<Pointer>; N],
    ) -> Result<usize, Malformed> {
        let start = self.bytes.len();
        self.bytes.extend(entry);
        for pointer in fields.into_iter().flatten().filter(|pointer| pointer.encoding.is_relative()) {
            let offset = start + (pointer.at - from) as usize;
            pointer.encoding.store(&mut self.bytes[offset..], self.origin + offset as u64, pointer.target)?;
        }
        Ok(start)
    }

    fn append(&mut self, fde: &NewFde, cie: &Cie) -> Result<usize, Malformed> {
        let Self { bytes, origin } = self;
        let start = bytes.len();
        bytes.resize(start + ENTRY_HEADER_SIZE as usize, 0);
        cie.address_encoding.append(bytes, *origin, fde.span.start)?;
        bytes.extend(&fde.span.len().to_le_bytes()[..cie.address_encoding.size()?]);
        match cie.lsda_encoding {
            Some(encoding) => {
                bytes.uleb(encoding.size()? as u64);
                encoding.append(bytes, *origin, fde.lsda.unwrap_or_default())?;
            }
            None if cie.has_augmentation_data() => bytes.uleb(0),
            None => {}
        }
        bytes.extend(fde.instructions);
        bytes.pad_to(4);
        let length = (bytes.len() - start - 4) as u32;
        bytes[start..start + 4].copy_from_slice(&length.to_le_bytes());
        Ok(start)
    }

    /// Points the FDE at one offset to the CIE at another.
    fn link(&mut self, fde: usize, cie: usize) {
        self.bytes[fde + 4..fde + 8].copy_from_slice(&((fde + 4 - cie) as u32).to_le_bytes());
    }
}

fn write_index(entries: &[(Addr, Addr)], eh_frame: Addr, origin: Addr) -> Result<Vec<u8>, Malformed> {
    const VERSION: u8 = 1;
    let mut bytes = vec![VERSION, Encoding::RELATIVE_32.0, Encoding::UNSIGNED_32.0, Encoding::INDEX_RELATIVE_32.0];
    Encoding::RELATIVE_32.append(&mut bytes, origin, eh_frame)?;
    bytes.u32(entries.len() as u32);
    for addr in entries.iter().flat_map(|&(code, fde)| [code, fde]) {
        bytes.u32(i32::try_from(addr.relative_to(origin)).map_err(|_| OUT_OF_REACH)? as u32);
    }
    Ok(bytes)
}
