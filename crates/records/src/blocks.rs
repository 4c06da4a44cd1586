//! The counts that an output was laid out for, so that it can still tell them when the profile is gone.

use hotfold_base::{Addr, Malformed, Reader, Span, Writer};

use crate::{Error, Fragment, RunKind, Tallied, columns, read_preamble};

const MAGIC: &[u8; 8] = b"HFBLOCKS";
const VERSION: u32 = 2;
/// Most counts repeat one of the last few. Each entry says which in its low bits, or that a number follows.
const RECENT: usize = 3;
const CHOICE_BITS: u32 = 2;

/// Ascending addresses of the original: where each block that ran starts, with its count; and where a stretch of such
/// blocks ends, with zero.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct BlockCounts(Vec<(Addr, u64)>);

/// The copy of a block, with the jump and the padding that the layout put after it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CopiedBlock {
    pub span: Span,
    /// The start of the original block.
    pub of: Addr,
    pub inlined_at: Option<Addr>,
    /// Of the original block, and so of all its copies together.
    pub count: u64,
}

impl BlockCounts {
    pub const SECTION: &str = ".hotfold.blocks";

    /// `functions` are sorted by address.
    pub fn of(functions: &[Tallied]) -> Self {
        let mut entries: Vec<(Addr, u64)> = Vec::new();
        for Tallied { shape, tally } in functions {
            for (block, &count) in shape.blocks.iter().zip(&tally.blocks).filter(|(_, count)| **count > 0) {
                let start = shape.addr + block.offset.into();
                entries.pop_if(|last| last.0 == start);
                entries.extend([(start, count), (start + block.size.into(), 0)]);
            }
        }
        Self(entries)
    }

    /// The start and the count of the block that holds `addr`, if that ran.
    pub fn block_at(&self, addr: Addr) -> Option<(Addr, u64)> {
        self.0[..self.0.partition_point(|entry| entry.0 <= addr)].last().copied().filter(|entry| entry.1 > 0)
    }

    pub fn has_any_in(&self, span: Span) -> bool {
        span.select(&self.0, |entry| entry.0).iter().any(|entry| entry.1 > 0)
    }

    /// The blocks of a fragment, in address order. They cover it exactly.
    pub fn copies(&self, fragment: &Fragment) -> Result<Vec<CopiedBlock>, Malformed> {
        let mut blocks: Vec<CopiedBlock> = Vec::new();
        let mut follows_a_branch = false;
        for run in fragment.runs()? {
            let ran = self.block_at(run.of);
            let (of, count) = ran.unwrap_or((run.of, 0));
            let belongs = |last: &CopiedBlock| match run.kind {
                RunKind::Padding | RunKind::Jump => true,
                _ if follows_a_branch || last.inlined_at != run.inlined_at => false,
                RunKind::Branch if ran.is_none() => last.count == 0,
                _ => last.of == of,
            };
            match blocks.last_mut().filter(|last| belongs(last)) {
                Some(last) => last.span.end = run.span.end,
                None => blocks.push(CopiedBlock { span: run.span, of, inlined_at: run.inlined_at, count }),
            }
            follows_a_branch = matches!(run.kind, RunKind::Branch | RunKind::Jump);
        }
        Ok(blocks)
    }

    pub fn encode(&self) -> Vec<u8> {
        let (mut steps, mut counts, mut addr, mut recent) = (Vec::new(), Vec::new(), Addr(0), [0; RECENT]);
        steps.list(&self.0, |steps, &(start, count)| {
            let choice = recent.iter().position(|&known| known == count).unwrap_or(RECENT);
            steps.uleb((start - std::mem::replace(&mut addr, start)) << CHOICE_BITS | choice as u64);
            if choice == RECENT {
                counts.uleb(remember(&mut recent, count));
            }
        });
        let mut out = MAGIC.to_vec();
        out.u32(VERSION);
        columns::write(&mut out, &[steps, counts]);
        out
    }

    pub fn parse(bytes: &[u8]) -> Result<Self, Error> {
        let mut reader = Reader::new(bytes);
        if read_preamble(&mut reader, MAGIC, VERSION)? < VERSION {
            return Ok(Self::read(&mut reader, None)?);
        }
        let columns = columns::read(&mut reader, 2)?;
        Ok(Self::read(&mut Reader::new(&columns[0]), Some(Reader::new(&columns[1])))?)
    }

    /// Version 1 has the counts among the steps.
    fn read<'a>(steps: &mut Reader<'a>, mut counts: Option<Reader<'a>>) -> Result<Self, Malformed> {
        let (mut addr, mut recent) = (Addr(0), [0; RECENT]);
        Ok(Self(steps.list(|steps| {
            let packed = steps.uleb()?;
            addr += packed >> CHOICE_BITS;
            match recent.get(packed as usize % (1 << CHOICE_BITS)) {
                Some(&count) => Ok((addr, count)),
                None => counts.as_mut().unwrap_or(steps).uleb().map(|count| (addr, remember(&mut recent, count))),
            }
        })?))
    }
}

/// The first of the recent counts stays zero.
fn remember(recent: &mut [u64; RECENT], count: u64) -> u64 {
    *recent = [0, count, recent[1]];
    count
}

#[cfg(test)]
mod tests {
    use hotfold_base::Random;

    use super::*;

    #[test]
    fn counts_round_trip() {
        let (mut random, mut addr) = (Random::new(3), Addr(0x1000));
        let entries = (0..500).map(|_| {
            addr += 1 + random.below(200) as u64;
            (addr, [0, 7, 900, random.bits()][random.below(4)])
        });
        let counts = BlockCounts(entries.collect());
        assert_eq!(BlockCounts::parse(&counts.encode()), Ok(counts));
    }

    #[test]
    fn the_first_release_is_read() {
        let counts = BlockCounts::parse(b"HFBLOCKS\x01\0\0\0\x03\x43\x07\x09\x10");
        assert_eq!(counts, Ok(BlockCounts(vec![(Addr(0x10), 7), (Addr(0x12), 7), (Addr(0x16), 0)])));
    }
}
