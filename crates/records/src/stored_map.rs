//! How an address map is stored. Version 2 has its fields one after another, and version 3 has the same in [`columns`].

use std::borrow::Cow;
use std::ops::Range;

use hotfold_base::{Addr, Malformed, Reader, Span, Writer};
use rustc_hash::FxHashMap;

use crate::runs::RunField;
use crate::{AddressMap, Edit, EditKind, Error, Fragment, columns, read_preamble};

const MAGIC: &[u8; 8] = b"HFCLAIMS";
const VERSION: u32 = 3;
const FIRST_RELEASED: u32 = 2;

/// The order is part of the format.
mod column {
    pub const FRAGMENTS: usize = 0;
    pub const EDIT_GAPS: usize = 1;
    pub const EDIT_KINDS: usize = 2;
    pub const OLD_BYTES: usize = 3;
    /// And one more for each further [`RunField`](super::RunField).
    pub const RUNS: usize = 4;
    pub const COUNT: usize = RUNS + super::RunField::COUNT;
}

impl AddressMap<'_> {
    pub fn encode(&self) -> Vec<u8> {
        let mut columns = vec![Vec::new(); column::COUNT];
        let [fragments, gaps, kinds, old_bytes, runs @ ..] = &mut columns[..] else { unreachable!() };
        fragments.blob(self.original_id);
        let mut end = Addr(0);
        fragments.list(&self.fragments, |out, fragment| {
            out.uleb(fragment.span.start - std::mem::replace(&mut end, fragment.span.end));
            out.uleb(fragment.span.len());
            out.uleb(fragment.function.0);
            out.uleb(fragment.encoded_runs.len() as u64);
            let mut fields = RunField::sequence();
            fragment.encoded_runs.iter().for_each(|&byte| runs[fields.step(byte) as usize].push(byte));
        });
        // Prologues repeat, and so do the slots of virtual tables and the targets of calls.
        let (mut end, mut known) = (Addr(0), FxHashMap::default());
        gaps.list(&self.edits, |gaps, edit| {
            gaps.uleb(edit.at - std::mem::replace(&mut end, edit.span().end));
            let kind = match edit.kind {
                EditKind::Redirect => 0,
                EditKind::Label => 1,
                EditKind::Trap => 2,
                EditKind::TableEntry { .. } => 3,
                EditKind::Retarget => 4,
            };
            let mut original = Cow::Borrowed(edit.original);
            if edit.kind == EditKind::Retarget {
                add_to_displacement(original.to_mut(), edit.at, 1);
            }
            let repeated = known.get(&original).copied();
            kinds.uleb(repeated.unwrap_or(0) << 3 | kind);
            if repeated.is_none() {
                old_bytes.blob(&original);
                known.insert(original, known.len() as u64 + 1);
            }
            if let EditKind::TableEntry { base } = edit.kind {
                old_bytes.sleb(base.relative_to(edit.at));
            }
        });
        let mut out = MAGIC.to_vec();
        out.u32(VERSION);
        columns::write(&mut out, &columns);
        out
    }
}

/// Adds `sign` times its address to the displacement of a jump or call, which makes all that have one target equal. That
/// is the last 32 bits on x86-64, and the low 26 in words on AArch64. Any other bytes come back too, with the other sign.
fn add_to_displacement(instruction: &mut [u8], at: Addr, sign: i32) {
    let (mask, place) = if instruction.len() == 4 { ((1 << 26) - 1, at.0 / 4) } else { (u32::MAX, at.0) };
    if let Some(field) = instruction.last_chunk_mut() {
        let word = u32::from_le_bytes(*field);
        let sum = word.wrapping_add_signed((place as i32).wrapping_mul(sign));
        *field = (word & !mask | sum & mask).to_le_bytes();
    }
}

/// An address map that has been read from its section, and owns its bytes.
#[derive(Clone, Debug, Default)]
pub struct StoredMap {
    /// The ranges below lie in here.
    bytes: Vec<u8>,
    original_id: Range<usize>,
    fragments: Vec<(Span, Addr, Range<usize>)>,
    edits: Vec<(Addr, EditKind, Range<usize>)>,
}

/// A reader for each column, or one for all.
struct Fields<'a>(Vec<Reader<'a>>);

impl<'a> Fields<'a> {
    fn has_columns(&self) -> bool {
        self.0.len() > 1
    }

    fn of(&mut self, column: usize) -> &mut Reader<'a> {
        let index = if self.has_columns() { column } else { 0 };
        &mut self.0[index]
    }
}

impl StoredMap {
    pub fn parse(bytes: &[u8]) -> Result<Self, Error> {
        let (mut reader, mut map, columns) = (Reader::new(bytes), Self::default(), &mut Vec::new());
        let mut fields = match read_preamble(&mut reader, MAGIC, VERSION)? {
            ..FIRST_RELEASED => return Err(Malformed("the address map has a version that no release wrote").into()),
            FIRST_RELEASED => Fields(vec![reader]),
            _ => {
                *columns = columns::read(&mut reader, column::COUNT)?;
                Fields(columns.iter().map(|column| Reader::new(column)).collect())
            }
        };
        map.original_id = map.keep(fields.of(column::FRAGMENTS).blob()?);
        map.read_fragments(&mut fields)?;
        map.read_edits(&mut fields)?;
        Ok(map)
    }

    pub fn original_id(&self) -> &[u8] {
        &self.bytes[self.original_id.clone()]
    }

    pub fn view(&self) -> AddressMap<'_> {
        let bytes = |range: &Range<usize>| &self.bytes[range.clone()];
        let fragments = self.fragments.iter().map(|&(span, function, ref runs)| Fragment {
            span,
            function,
            encoded_runs: bytes(runs),
        });
        let edits = self.edits.iter().map(|&(at, kind, ref original)| Edit { at, kind, original: bytes(original) });
        AddressMap { original_id: self.original_id(), fragments: fragments.collect(), edits: edits.collect() }
    }

    fn keep(&mut self, bytes: &[u8]) -> Range<usize> {
        self.bytes.extend_from_slice(bytes);
        self.bytes.len() - bytes.len()..self.bytes.len()
    }

    fn read_fragments(&mut self, fields: &mut Fields) -> Result<(), Malformed> {
        let mut end = Addr(0);
        for _ in 0..fields.of(column::FRAGMENTS).count()? {
            let reader = fields.of(column::FRAGMENTS);
            let span = Span::sized(Span::sized(end, reader.uleb()?).end, reader.uleb()?);
            let (function, start, mut sequence) = (Addr(reader.uleb()?), self.bytes.len(), RunField::sequence());
            for _ in 0..reader.uleb()? {
                let byte = fields.of(column::RUNS + sequence.next_field() as usize).u8()?;
                sequence.step(byte);
                self.bytes.push(byte);
            }
            self.fragments.push((span, function, start..self.bytes.len()));
            end = span.end;
        }
        Ok(())
    }

    fn read_edits(&mut self, fields: &mut Fields) -> Result<(), Malformed> {
        const LONGEST_INSTRUCTION: usize = 15;
        let (mut end, mut known) = (Addr(0), Vec::new());
        for _ in 0..fields.of(column::EDIT_GAPS).count()? {
            let at = Span::sized(end, fields.of(column::EDIT_GAPS).uleb()?).end;
            let packed = fields.of(column::EDIT_KINDS).uleb()?;
            if packed >> 3 == 0 {
                known.push(self.keep(fields.of(column::OLD_BYTES).blob()?));
            }
            let index = ((packed >> 3) as usize).checked_sub(1).unwrap_or(known.len().wrapping_sub(1));
            let mut original = known.get(index).ok_or(Malformed("an edit repeats one that is not there"))?.clone();
            let kind = match packed & 7 {
                0 => EditKind::Redirect,
                1 => EditKind::Label,
                2 => EditKind::Trap,
                3 => EditKind::TableEntry { base: at.offset(fields.of(column::OLD_BYTES).sleb()?) },
                4 if original.len() <= LONGEST_INSTRUCTION => EditKind::Retarget,
                _ => return Err(Malformed("an edit has no known kind")),
            };
            if kind == EditKind::Retarget && fields.has_columns() {
                self.bytes.extend_from_within(original.clone());
                original = self.bytes.len() - original.len()..self.bytes.len();
                add_to_displacement(&mut self.bytes[original.clone()], at, -1);
            }
            end = Span::sized(at, original.len() as u64).end;
            self.edits.push((at, kind, original));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use hotfold_base::{Extent, Offset, Random};

    use super::*;
    use crate::{Run, RunKind};

    #[test]
    fn runs_round_trip() {
        let (mut random, function, start) = (Random::new(7), Addr(0x4000), Addr(0x9_0000));
        let mut end = start;
        let runs = RunKind::ALL.repeat(20).into_iter().map(|kind| {
            let longest = if random.one_in(2) { 7 } else { 300 };
            let span = Span::sized(end, 1 + random.below(longest) as u64);
            end = span.end;
            let inlined_at = random.one_in(4).then(|| function + random.below(500) as u64);
            let depth = inlined_at.map_or(0, |_| random.below(3) as u32 * 104);
            Run { span, kind, of: Addr(random.below(0x8000) as u64), inlined_at, depth }
        });
        let runs: Vec<_> = runs.collect();
        let offset = |addr| Offset(0) + (addr - start);
        let unplaced = runs.iter().map(|&Run { span, kind, of, inlined_at, depth }| Run {
            span: Extent::new(offset(span.start), offset(span.end)),
            kind,
            of,
            inlined_at,
            depth,
        });
        let encoded_runs = &Run::encode_all(&Vec::from_iter(unplaced), function);
        let kinds = [
            EditKind::Redirect,
            EditKind::TableEntry { base: Addr(8) },
            EditKind::Label,
            EditKind::Trap,
            EditKind::Retarget,
        ];
        let edits = kinds.repeat(9).into_iter().zip(1..).map(|(kind, index)| Edit {
            at: Addr(index * 16),
            kind,
            original: &b"abc\xffef"[..[2, 4, 6][index as usize % 3]],
        });
        let fragments = vec![Fragment { span: Span::new(start, end), function, encoded_runs }];
        let record = AddressMap { original_id: b"id", fragments, edits: edits.collect() };

        assert_eq!(StoredMap::parse(&record.encode()).unwrap().view(), record);
        assert_eq!(record.fragments[0].runs(), Ok(runs));
    }

    #[test]
    fn the_first_release_is_read() {
        let stored = b"HFCLAIMS\x02\0\0\0\x02id\x01\x40\x05\x10\x02\xc5\x03\x02\x10\x04\x05\xe8abcd\x01\x0c";
        let fragment = Fragment { span: Span::sized(Addr(0x40), 5), function: Addr(0x10), encoded_runs: b"\xc5\x03" };
        let edits = [0x10, 0x16].map(|at| Edit { at: Addr(at), kind: EditKind::Retarget, original: b"\xe8abcd" });
        let map = AddressMap { original_id: b"id", fragments: vec![fragment], edits: edits.into() };
        assert_eq!(StoredMap::parse(stored).unwrap().view(), map);
    }

    #[test]
    fn a_later_version_is_named() {
        let mut bytes = AddressMap::default().encode();
        bytes[8] += 1;
        assert_eq!(StoredMap::parse(&bytes).err(), Some(Error::TooNew { found: VERSION + 1, known: VERSION }));
    }
}
