//! `.debug_frame`: the same instructions as in `.eh_frame`, under other headers.

use std::collections::HashMap;

use hotfold_base::{Addr, Machine, Malformed, Reader, Span, Writer};

use super::frames::ENTRY_HEADER_SIZE;
use super::{Cie, CieId, Fde, Frames};

const LONG_LENGTH: u32 = u32::MAX;
const ADDRESS_SIZE: usize = 8;

impl<'a> Frames<'a> {
    /// The entries of a `.debug_frame` section.
    pub fn parse_debug(machine: Machine, section: &'a [u8]) -> Result<Self, Malformed> {
        let (mut frames, mut reader) = (Self::read(machine, Addr(0), &[])?, Reader::new(section));
        let (mut cies, mut descriptions) = (HashMap::new(), Vec::new());
        while let (offset, Ok(length)) = (reader.position() as u64, reader.u32()) {
            let is_long = length == LONG_LENGTH;
            let length = if is_long { reader.u64()? } else { length.into() };
            let mut entry = Reader::new(reader.take(length)?);
            if entry.is_empty() {
                continue;
            }
            match if is_long { entry.u64()? } else { i64::from(entry.u32()? as i32) as u64 } {
                u64::MAX => {
                    cies.insert(offset, CieId::new(frames.cies.len()));
                    let bytes = &section[reader.position() - entry.rest().len() - ENTRY_HEADER_SIZE as usize..];
                    frames
                        .cies
                        .push(Cie::parse(Addr(offset), &bytes[..ENTRY_HEADER_SIZE as usize + entry.rest().len()])?);
                }
                cie => descriptions.push((cie, Span::sized(Addr(entry.u64()?), entry.u64()?), entry)),
            }
        }
        for (cie, span, mut entry) in descriptions {
            let cie = *cies.get(&cie).ok_or(Malformed("an unwind entry has no CIE"))?;
            if frames.cies[cie].has_augmentation_data() {
                entry.blob()?;
            }
            frames.fdes.push(Fde::unplaced(span, cie, entry.rest()));
        }
        frames.fdes.retain(|fde| !fde.span.is_empty() && fde.span.start != Addr(0));
        frames.fdes.sort_by_key(|fde| fde.span.start);
        Ok(frames)
    }
}

/// Entries to append to a `.debug_frame` section, with the CIEs that they need.
pub struct DebugFrameWriter<'a> {
    /// The size of the section without them.
    start: usize,
    /// The offset of each CIE that has been written, by what it says.
    cies: HashMap<(u64, i64, u16, &'a [u8]), u32>,
    pub bytes: Vec<u8>,
}

impl<'a> DebugFrameWriter<'a> {
    pub fn after(section: &[u8]) -> Self {
        Self { start: section.len(), cies: HashMap::new(), bytes: Vec::new() }
    }

    /// `cie` may come from either section.
    pub fn add(&mut self, cie: &Cie<'a>, span: Span, instructions: &[u8]) {
        let (key, next) =
            ((cie.code_scale, cie.data_scale, cie.return_register, cie.instructions), self.start + self.bytes.len());
        let offset = *self.cies.entry(key).or_insert_with(|| {
            const VERSION_AND_AUGMENTATION: [u8; 2] = [3, 0];
            let mut fields = VERSION_AND_AUGMENTATION.to_vec();
            fields.uleb(cie.code_scale);
            fields.sleb(cie.data_scale);
            fields.uleb(cie.return_register.into());
            entry(u32::MAX, &fields, cie.instructions, &mut self.bytes);
            next as u32
        });
        entry(offset, [span.start.0, span.len()].map(u64::to_le_bytes).as_flattened(), instructions, &mut self.bytes);
    }
}

fn entry(id: u32, fields: &[u8], instructions: &[u8], out: &mut Vec<u8>) {
    let size = (ENTRY_HEADER_SIZE as usize + fields.len() + instructions.len()).next_multiple_of(ADDRESS_SIZE);
    let end = out.len() + size;
    out.u32(size as u32 - 4);
    out.u32(id);
    out.extend(fields.iter().chain(instructions));
    out.resize(end, 0);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn entries_round_trip_and_share_their_cie() {
        let (standard, mut writer) = (Frames::parse_debug(Machine::X86_64, &[]).unwrap(), DebugFrameWriter::after(&[]));
        let spans = [Span::sized(Addr(0x1000), 9), Span::sized(Addr(0x2000), 5)];
        spans.iter().for_each(|&span| writer.add(&standard.cies[Frames::STANDARD_CIE], span, b"\x41\x0e\x10"));
        let frames = Frames::parse_debug(Machine::X86_64, &writer.bytes).unwrap();
        assert_eq!((frames.cies.len(), Vec::from_iter(frames.fdes.iter().map(|fde| fde.span))), (2, spans.to_vec()));
        let rows = frames.rows(&frames.fdes[1]).unwrap();
        assert_eq!(rows.at(Addr(0x2001)).cfa, super::super::Cfa::Register { register: 7, offset: 16 });
    }
}
