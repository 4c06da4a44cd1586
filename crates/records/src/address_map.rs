//! The address map: what each new or changed byte of an output stands for in the original.
//!
//! Debug information, profiles and backtraces are translated through it. Its section and its magic number keep the word
//! that the first release stored.

use hotfold_base::{Addr, Malformed, Reader, Span, Writer};
use rustc_hash::FxHashMap;

use crate::{Error, Fragment, read_preamble};

const MAGIC: &[u8; 8] = b"HFCLAIMS";
const VERSION: u32 = 2;

/// A change to the old bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Edit<'a> {
    pub at: Addr,
    pub kind: EditKind,
    /// What the input holds there, and so the length of the edit.
    pub original: &'a [u8],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EditKind {
    /// A jump to code that stands for `at`: an entry jump or an on-ramp.
    Redirect,
    /// A 32-bit entry of a switch table, counted from `base`, that now leads to code which stands for its old target.
    TableEntry { base: Addr },
    /// A 64-bit code address, in data or in a relocation, that now leads to code which stands for its old value.
    Label,
    /// Traps, over code that nothing should reach any more.
    Trap,
    /// A direct jump, branch or call that now leads to code which stands for its old target.
    Retarget,
}

impl Edit<'_> {
    pub fn span(&self) -> Span {
        Span::sized(self.at, self.original.len() as u64)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AddressMap<'a> {
    /// The build id of the input, or the hash that stands in for one.
    pub original_id: &'a [u8],
    /// Ascending and disjoint, as are the edits.
    pub fragments: Vec<Fragment<'a>>,
    pub edits: Vec<Edit<'a>>,
}

impl<'a> AddressMap<'a> {
    pub const SECTION: &'static str = ".hotfold.claims";

    pub fn encode(&self) -> Vec<u8> {
        let mut out = MAGIC.to_vec();
        out.u32(VERSION);
        out.blob(self.original_id);
        let mut end = Addr(0);
        out.list(&self.fragments, |out, fragment| {
            out.uleb(fragment.span.start - std::mem::replace(&mut end, fragment.span.end));
            out.uleb(fragment.span.len());
            out.uleb(fragment.function.0);
            out.blob(fragment.encoded_runs);
        });
        // Prologues repeat, and so do the slots of virtual tables.
        let (mut end, mut known) = (Addr(0), FxHashMap::default());
        out.list(&self.edits, |out, edit| {
            out.uleb(edit.at - std::mem::replace(&mut end, edit.span().end));
            let kind = match edit.kind {
                EditKind::Redirect => 0,
                EditKind::Label => 1,
                EditKind::Trap => 2,
                EditKind::TableEntry { .. } => 3,
                EditKind::Retarget => 4,
            };
            let repeated = known.get(edit.original).copied();
            out.uleb(repeated.unwrap_or(0) << 3 | kind);
            if repeated.is_none() {
                known.insert(edit.original, known.len() as u64 + 1);
                out.blob(edit.original);
            }
            if let EditKind::TableEntry { base } = edit.kind {
                out.sleb(base.relative_to(edit.at));
            }
        });
        out
    }

    pub fn parse(bytes: &'a [u8]) -> Result<Self, Error> {
        let mut reader = Reader::new(bytes);
        if read_preamble(&mut reader, MAGIC, VERSION)? < VERSION {
            return Err(Malformed("the address map has a version that no release wrote").into());
        }
        let original_id = reader.blob()?;
        let mut end = Addr(0);
        let fragments = reader.list(|reader| {
            let span = Span::sized(Span::sized(end, reader.uleb()?).end, reader.uleb()?);
            end = span.end;
            Ok(Fragment { span, function: Addr(reader.uleb()?), encoded_runs: reader.blob()? })
        })?;
        let (mut end, mut known) = (Addr(0), Vec::new());
        let edits = reader.list(|reader| {
            let (at, packed) = (Span::sized(end, reader.uleb()?).end, reader.uleb()?);
            let original = match ((packed >> 3) as usize).checked_sub(1) {
                Some(index) => *known.get(index).ok_or(Malformed("an edit repeats one that is not there"))?,
                None => reader.blob().inspect(|&bytes| known.push(bytes))?,
            };
            end = Span::sized(at, original.len() as u64).end;
            let kind = match packed & 7 {
                0 => EditKind::Redirect,
                1 => EditKind::Label,
                2 => EditKind::Trap,
                3 => EditKind::TableEntry { base: at.offset(reader.sleb()?) },
                4 => EditKind::Retarget,
                _ => return Err(Malformed("an edit has no known kind")),
            };
            Ok(Edit { at, kind, original })
        })?;
        Ok(Self { original_id, fragments, edits })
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
        let edits =
            kinds.into_iter().zip(1..).map(|(kind, index)| Edit { at: Addr(index * 16), kind, original: b"abcd" });
        let fragments = vec![Fragment { span: Span::new(start, end), function, encoded_runs }];
        let record = AddressMap { original_id: b"id", fragments, edits: edits.collect() };

        assert_eq!(AddressMap::parse(&record.encode()), Ok(record.clone()));
        assert_eq!(record.fragments[0].runs(), Ok(runs));
    }

    #[test]
    fn a_later_version_is_named() {
        let mut bytes = AddressMap::default().encode();
        bytes[8] += 1;
        assert_eq!(AddressMap::parse(&bytes), Err(Error::TooNew { found: VERSION + 1, known: VERSION }));
    }
}
