//! One `.eh_frame` for the old code and the new, and its sorted index.
//!
//! ```text
//! the input's entries, in their order | the standard CIE | the new FDEs | terminator
//! ```
//!
//! Debuggers and profilers read a single section of that name, so the new entries cannot have a table of their own. The old
//! ones change only in their relative pointers. Moving them back therefore gives the input's table again, and an output
//! need not hold that too.

use hotfold_base::{Addr, Machine, Malformed, Span, Writer};

use super::frames::{ENTRY_HEADER_SIZE, leading_entries};
use super::pointer::{Encoding, OUT_OF_REACH};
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
    let mut section = Section::moved(old, origin)?;
    let standard = section.bytes.len();
    section.bytes.extend(old.cies[Frames::STANDARD_CIE].bytes);
    let mut index = Vec::with_capacity(old.fdes.len() + new.len());
    index.extend(old.fdes.iter().map(|fde| (fde.span.start, origin + old.offset_of(fde.addr) as u64)));
    for fde in new {
        let offset = section.append(fde, &old.cies[fde.cie])?;
        section.link(
            offset,
            if fde.cie == Frames::STANDARD_CIE { standard } else { old.offset_of(old.cies[fde.cie].addr) },
        );
        index.push((fde.span.start, origin + offset as u64));
    }
    section.bytes.u32(0);
    section.bytes.pad_to(8);

    index.sort_by_key(|entry| entry.0);
    let eh_frame_hdr = write_index(&index, origin, origin + section.bytes.len() as u64)?;
    Ok(Tables { eh_frame: section.bytes, eh_frame_hdr })
}

/// The input's `.eh_frame`, which had `size` bytes at `to`, out of the output's `table` at `from`.
pub fn original_table(machine: Machine, table: &[u8], from: Addr, to: Addr, size: usize) -> Option<Vec<u8>> {
    let frames = Frames::read(machine, from, leading_entries(table.get(..size)?)).ok()?;
    let mut bytes = Section::moved(&frames, to).ok()?.bytes;
    bytes.resize(size, 0);
    Some(bytes)
}

/// The `.eh_frame_hdr` at `span` that a linker makes for the `table` at `addr`.
pub fn original_index(machine: Machine, table: &[u8], addr: Addr, span: Span) -> Option<Vec<u8>> {
    Frames::read(machine, addr, table).ok()?.index(span)
}

impl Frames<'_> {
    /// Whether [`original_table`] will give `section`, which these entries were read from.
    pub fn can_restore_table(&self, section: &[u8]) -> bool {
        // The standard CIE must not fit, or it would be taken for one of the input's.
        let is_terminator = |rest: &[u8]| rest.len() <= 8 && rest.iter().all(|&byte| byte == 0);
        self.terminators.is_empty() && section.get(self.table.len()..).is_some_and(is_terminator)
    }

    /// Whether [`original_index`] will give `section`, which is loaded at `addr`.
    pub fn can_restore_index(&self, section: &[u8], addr: Addr) -> bool {
        self.index(Span::sized(addr, section.len() as u64)).is_some_and(|index| index == section)
    }

    fn index(&self, span: Span) -> Option<Vec<u8>> {
        // lld lists empty entries too, and of those for one address, as it leaves for folded functions, only the first.
        let empty = self.dead.iter().filter(|fde| fde.span.start != Addr(0));
        let mut entries: Vec<_> = self.fdes.iter().chain(empty).map(|fde| (fde.span.start, fde.addr)).collect();
        entries.sort();
        entries.dedup_by_key(|entry| entry.0);
        let mut bytes = write_index(&entries, self.addr, span.start).ok()?;
        // A linker reserves room for the entries that it then drops.
        (bytes.len() as u64..=bytes.len() as u64 * 2).contains(&span.len()).then_some(())?;
        bytes.resize(span.len() as usize, 0);
        Some(bytes)
    }

    /// Where the byte at `addr` lies in a copy of the table without its terminators.
    fn offset_of(&self, addr: Addr) -> usize {
        (addr - self.addr) as usize - TERMINATOR_SIZE * self.terminators.partition_point(|&at| at < addr)
    }
}

const TERMINATOR_SIZE: usize = 4;

struct Section {
    bytes: Vec<u8>,
    origin: Addr,
}

impl Section {
    /// The entries of `old`, for loading at `origin`. Readers that search the table stop at a terminator, so those go.
    fn moved(old: &Frames, origin: Addr) -> Result<Self, Malformed> {
        // With room for the new entries, which are mostly fewer.
        let (mut section, mut start) = (Self { bytes: Vec::with_capacity(old.table.len() * 2), origin }, 0);
        for end in old.terminators.iter().map(|&at| (at - old.addr) as usize).chain([old.table.len()]) {
            section.bytes.extend(&old.table[start..end]);
            start = end + TERMINATOR_SIZE;
        }
        for pointer in old.cies.iter().filter_map(|cie| cie.personality) {
            section.follow_move(old, pointer.at, pointer.encoding)?;
        }
        for fde in old.fdes.iter().chain(&old.dead) {
            let cie = &old.cies[fde.cie];
            section.link(old.offset_of(fde.addr), old.offset_of(cie.addr));
            section.follow_move(old, fde.addr + ENTRY_HEADER_SIZE, cie.address_encoding)?;
            fde.lsda.map(|pointer| section.follow_move(old, pointer.at, pointer.encoding)).transpose()?;
        }
        Ok(section)
    }

    /// Mends the pointer that `old` has at `at`.
    fn follow_move(&mut self, old: &Frames, at: Addr, encoding: Encoding) -> Result<(), Malformed> {
        let offset = old.offset_of(at);
        encoding.follow_move(&mut self.bytes[offset..], self.origin + offset as u64 - at)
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

#[cfg(test)]
mod tests {
    use super::*;

    const OLD: Addr = Addr(0x8000);
    const NEW: Addr = Addr(0x2_0000);

    fn tables(old: &Frames, starts: &[u64], origin: Addr) -> Tables {
        let fde = |&start: &u64| NewFde {
            span: Span::sized(Addr(start), 16),
            cie: Frames::STANDARD_CIE,
            lsda: None,
            instructions: b"\x41\x0e\x10",
        };
        write_tables(old, &Vec::from_iter(starts.iter().map(fde)), origin).unwrap()
    }

    fn read(table: &[u8], addr: Addr) -> Frames<'_> {
        Frames::read(Machine::X86_64, addr, table).unwrap()
    }

    fn starts(frames: &Frames) -> Vec<u64> {
        frames.fdes.iter().map(|fde| fde.span.start.0).collect()
    }

    #[test]
    fn the_old_tables_come_back_out_of_the_new() {
        let old = tables(&read(&[], Addr(0)), &[0x3000, 0x1000, 0x2000], OLD);
        let (frames, size) = (read(&old.eh_frame, OLD), old.eh_frame.len());
        let index = Span::sized(OLD + size as u64, old.eh_frame_hdr.len() as u64);
        assert!(frames.can_restore_table(&old.eh_frame) && frames.can_restore_index(&old.eh_frame_hdr, index.start));
        assert!(!frames.can_restore_index(&old.eh_frame_hdr, index.start + 4));

        let new = tables(&frames, &[0x1_0000], NEW).eh_frame;
        assert_eq!(starts(&read(&new, NEW)), [0x1000, 0x2000, 0x3000, 0x1_0000]);
        assert_eq!(original_table(Machine::X86_64, &new, NEW, OLD, size).as_ref(), Some(&old.eh_frame));
        assert_eq!(original_index(Machine::X86_64, &old.eh_frame, OLD, index), Some(old.eh_frame_hdr));
    }

    #[test]
    fn a_terminator_between_entries_is_dropped() {
        let mut old = tables(&read(&[], Addr(0)), &[0x1000], OLD).eh_frame;
        old.extend(tables(&read(&[], Addr(0)), &[0x2000], OLD + old.len() as u64).eh_frame);
        let frames = read(&old, OLD);
        assert!(!frames.can_restore_table(&old));
        let new = tables(&frames, &[0x1_0000], NEW).eh_frame;
        assert_eq!(starts(&read(leading_entries(&new), NEW)), [0x1000, 0x2000, 0x1_0000]);
    }
}
