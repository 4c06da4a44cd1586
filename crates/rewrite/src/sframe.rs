//! SFrame, the small unwind table that profilers read: the old entries, and one for each copy.
//!
//! A copy's rows are those of its originals. A fragment with code that moves the stack pointer on its own, as a counter
//! may, gets no entry.

use hotfold_base::{Addr, Reader, Span, Writer};
use hotfold_elf::Image;
use hotfold_records::{Fragment, Run, RunKind};

pub(crate) const SECTION: &str = ".sframe";
const MAGIC: u16 = 0xdee2;
const IS_SORTED: u8 = 1;
/// The start of a function counts from its own field, and not from the section.
const IS_SELF_RELATIVE: u8 = 4;
/// In an entry's kind: the size of its rows' offsets, and whether the rows repeat.
const ROW_KIND: u8 = 0x1f;
const LONG_ROWS: u8 = 2;

#[derive(Clone, Copy)]
struct Entry<'a> {
    span: Span,
    rows_offset: u32,
    row_count: u32,
    kind: u8,
    /// The fields that version 2 adds.
    rest: &'a [u8],
}

/// Where a rule starts to hold, and its encoding.
type Row<'a> = (Addr, &'a [u8]);

struct Table<'a> {
    /// Up to the counts.
    preamble: [u8; 8],
    extension: &'a [u8],
    /// Ascending.
    entries: Vec<Entry<'a>>,
    rows: &'a [u8],
}

/// The section for an output, to be loaded at `addr`. None if the input has none, or one that cannot be read.
pub(crate) fn extended(image: &Image, fragments: &[Fragment], addr: Addr) -> Option<Vec<u8>> {
    let section = image.section(SECTION).filter(|section| section.is_loaded())?;
    let table = Table::parse(image.contents(section), section.addr)?;
    let (mut entries, mut rows) = (table.entries.clone(), table.rows.to_vec());
    for fragment in fragments {
        let Some((old, new)) = table.entry_at(fragment.function).zip(table.rows_of(fragment)) else { continue };
        let (rows_offset, row_count, kind) = (rows.len() as u32, new.len() as u32, old.kind & !ROW_KIND | LONG_ROWS);
        entries.push(Entry { span: fragment.span, rows_offset, row_count, kind, ..*old });
        for (start, rule) in new {
            rows.u32((start - fragment.span.start) as u32);
            rows.extend(rule);
        }
    }

    let mut out = table.preamble.to_vec();
    out[3] |= IS_SORTED;
    let row_count = entries.iter().map(|entry| entry.row_count).fold(0, u32::wrapping_add);
    let entries_size = entries.iter().map(|entry| 17 + entry.rest.len() as u32).sum();
    [entries.len() as u32, row_count, rows.len() as u32, 0, entries_size].into_iter().for_each(|field| out.u32(field));
    out.extend(table.extension);
    for entry in entries {
        let origin = if out[3] & IS_SELF_RELATIVE != 0 { addr + out.len() as u64 } else { addr };
        let start = i32::try_from(entry.span.start.relative_to(origin)).ok()? as u32;
        [start, entry.span.len() as u32, entry.rows_offset, entry.row_count]
            .into_iter()
            .for_each(|field| out.u32(field));
        out.extend([entry.kind].iter().chain(entry.rest));
    }
    out.extend(rows);
    Some(out)
}

impl<'a> Table<'a> {
    fn parse(bytes: &'a [u8], addr: Addr) -> Option<Self> {
        let mut reader = Reader::new(bytes);
        let preamble @ [low, high, version, flags, _, _, _, extension_size] = reader.array().ok()?;
        if u16::from_le_bytes([low, high]) != MAGIC || !(1..=2).contains(&version) {
            return None;
        }
        let mut field = || reader.u32().ok().map(u64::from);
        let (count, _, rows_size, entries_offset, rows_offset) = (field()?, field()?, field()?, field()?, field()?);
        let extension = reader.take(extension_size.into()).ok()?;
        let rows = reader.rest().get(rows_offset as usize..)?.get(..rows_size as usize)?;
        reader.take(entries_offset).ok()?;
        let entries = (0..count).map(|_| {
            let origin = if flags & IS_SELF_RELATIVE != 0 { addr + reader.position() as u64 } else { addr };
            let mut field = || reader.u32().ok();
            let span = Span::sized(origin.offset((field()? as i32).into()), field()?.into());
            let (rows_offset, row_count, kind) = (field()?, field()?, reader.u8().ok()?);
            Some(Entry {
                span,
                rows_offset,
                row_count,
                kind,
                rest: reader.take(if version == 1 { 0 } else { 3 }).ok()?,
            })
        });
        let mut entries: Vec<_> = entries.collect::<Option<_>>()?;
        entries.sort_by_key(|entry| entry.span);
        Some(Self { preamble, extension, entries, rows })
    }

    fn entry_at(&self, addr: Addr) -> Option<&Entry<'a>> {
        Span::find(&self.entries, addr, |entry| entry.span).map(|index| &self.entries[index])
    }

    /// The rows of the function around `addr`.
    fn rows_around(&self, addr: Addr) -> Option<Vec<Row<'a>>> {
        let entry = self.entry_at(addr).filter(|entry| entry.kind & ROW_KIND <= LONG_ROWS)?;
        let mut reader = Reader::new(self.rows.get(entry.rows_offset as usize..)?);
        let row = |_| {
            let offset = reader.take(1 << (entry.kind & ROW_KIND)).ok()?;
            let offset = offset.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte));
            let form = u64::from(*reader.rest().first()?);
            Some((entry.span.start + offset, reader.take(1 + ((form >> 1 & 0xf) << (form >> 5 & 3))).ok()?))
        };
        (0..entry.row_count).map(row).collect()
    }

    fn rows_of(&self, fragment: &Fragment) -> Option<Vec<Row<'a>>> {
        let (own, span) = (self.rows_around(fragment.function)?, self.entry_at(fragment.function)?.span);
        let mut new = Vec::new();
        for run in fragment.runs().ok()?.into_iter().map(Run::in_backtraces) {
            match (run.kind, run.inlined_at) {
                (RunKind::Counter | RunKind::TargetProbe | RunKind::Rewritten, _) => return None,
                // The caller's rule holds only while the callee has no frame of its own.
                (_, Some(call)) => {
                    let callee = self.rows_around(run.of)?;
                    translated(&callee, &run)?.all(|row| row.1 == callee[0].1).then_some(())?;
                    new.push((run.span.start, rule_at(&own, call)?));
                }
                _ if span.contains(run.of) => new.extend(translated(&own, &run)?),
                // It leaves the function in the state that the instruction before it has.
                (RunKind::Jump, _) => {}
                _ => return None,
            }
        }
        new.dedup_by_key(|row| row.1);
        Some(new)
    }
}

fn rule_at<'a>(rows: &[Row<'a>], addr: Addr) -> Option<&'a [u8]> {
    Some(rows[..rows.partition_point(|row| row.0 <= addr)].last()?.1)
}

fn translated<'a>(rows: &[Row<'a>], run: &Run) -> Option<impl Iterator<Item = Row<'a>>> {
    let later = Span::new(run.of + 1, run.original(run.span.end)).select(rows, |row| row.0).iter();
    let later = later.map(|&(old, rule)| (run.span.start + (old - run.of), rule));
    Some([(run.span.start, rule_at(rows, run.of)?)].into_iter().chain(later))
}
