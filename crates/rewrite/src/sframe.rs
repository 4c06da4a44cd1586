//! SFrame, the small unwind table that profilers read: the old entries, and one for each fragment.
//!
//! A fragment's rows come from its entry in `.eh_frame`, which the proof checks. SFrame says less: the frame counts from
//! the stack or frame pointer, and only the frame pointer and the return address are tracked. A fragment with any other
//! row gets no entry, as the assembler gives such a function none in versions 1 and 2.

use hotfold_base::{Addr, Machine, Reader, Span, Writer};
use hotfold_elf::Image;
use hotfold_elf::unwind::{Cfa, Fde, Frames, NewFde, Row, Rule};

pub(crate) const SECTION: &str = ".sframe";
const MAGIC: u16 = 0xdee2;
const IS_SORTED: u8 = 1;
/// The start of a function counts from its own field, and not from the section.
const IS_SELF_RELATIVE: u8 = 4;
/// In an entry's kind: return addresses are signed with AArch64's key B.
const HAS_KEY_B: u8 = 0x20;

#[derive(Clone, Copy)]
struct Entry<'a> {
    span: Span,
    rows_offset: u32,
    /// The number of rows, the kind, and what version 2 adds. Version 3 has all that with the rows.
    attributes: &'a [u8],
}

struct Table<'a> {
    /// Up to the counts.
    preamble: [u8; 8],
    extension: &'a [u8],
    entries: Vec<Entry<'a>>,
    row_count: u32,
    rows: &'a [u8],
}

/// The section for an output, to be loaded at `addr`. None if the input has none, or one that cannot be read.
pub(crate) fn extended(image: &Image, frames: &Frames, fdes: &[NewFde], addr: Addr) -> Option<Vec<u8>> {
    let section = image.section(SECTION).filter(|section| section.is_loaded())?;
    let table = Table::parse(image.contents(section), section.addr)?;
    let version = table.preamble[2];
    let added: Vec<_> = fdes.iter().filter_map(|fde| Added::of(image.machine, version, frames, fde)).collect();
    let (mut entries, mut rows, mut row_count) = (table.entries, table.rows.to_vec(), table.row_count);
    for new in &added {
        let (in_entry, with_rows) =
            if version < 3 { (&new.attributes[..], &[][..]) } else { (&[][..], &new.attributes[..]) };
        entries.push(Entry { span: new.span, rows_offset: rows.len() as u32, attributes: in_entry });
        rows.extend(with_rows.iter().chain(&new.rows));
        row_count = row_count.wrapping_add(new.row_count);
    }
    entries.sort_by_key(|entry| entry.span);

    let mut out = table.preamble.to_vec();
    out[3] |= IS_SORTED;
    let entries_size = entries.len() as u32 * (start_size(version) + 8 + attributes_size(version)) as u32;
    [entries.len() as u32, row_count, rows.len() as u32, 0, entries_size].into_iter().for_each(|field| out.u32(field));
    out.extend(table.extension);
    for entry in entries {
        let origin = if out[3] & IS_SELF_RELATIVE != 0 { addr + out.len() as u64 } else { addr };
        let start = i64::from(i32::try_from(entry.span.start.relative_to(origin)).ok()?);
        out.extend(&start.to_le_bytes()[..start_size(version) as usize]);
        out.u32(entry.span.len() as u32);
        out.u32(entry.rows_offset);
        out.extend(entry.attributes);
    }
    out.extend(rows);
    Some(out)
}

/// The code that the image's `.sframe` describes, ascending. None if it has none that can be read.
pub fn sframe_code(image: &Image) -> Option<Vec<Span>> {
    let section = image.section(SECTION)?;
    let entries = Table::parse(image.contents(section), section.addr)?.entries;
    let mut spans: Vec<_> = entries.iter().map(|entry| entry.span).collect();
    spans.sort_unstable();
    Some(spans)
}

fn start_size(version: u8) -> u64 {
    if version < 3 { 4 } else { 8 }
}

fn attributes_size(version: u8) -> u64 {
    [5, 8, 0][usize::from(version) - 1]
}

impl<'a> Table<'a> {
    fn parse(bytes: &'a [u8], addr: Addr) -> Option<Self> {
        let mut reader = Reader::new(bytes);
        let preamble @ [low, high, version, flags, _, _, _, extension_size] = reader.array().ok()?;
        if u16::from_le_bytes([low, high]) != MAGIC || !(1..=3).contains(&version) {
            return None;
        }
        let mut field = || reader.u32().ok();
        let (count, row_count, rows_size, entries_offset, rows_offset) =
            (field()?, field()?, field()?, field()?, field()?);
        let extension = reader.take(extension_size.into()).ok()?;
        let rows = reader.rest().get(rows_offset as usize..)?.get(..rows_size as usize)?;
        reader.take(entries_offset.into()).ok()?;
        let entries = (0..count).map(|_| {
            let origin = if flags & IS_SELF_RELATIVE != 0 { addr + reader.position() as u64 } else { addr };
            let start = if version < 3 { (reader.u32().ok()? as i32).into() } else { reader.u64().ok()? as i64 };
            let (span, rows_offset) =
                (Span::sized(origin.offset(start), reader.u32().ok()?.into()), reader.u32().ok()?);
            Some(Entry { span, rows_offset, attributes: reader.take(attributes_size(version)).ok()? })
        });
        Some(Self { preamble, extension, entries: entries.collect::<Option<_>>()?, row_count, rows })
    }
}

/// The description of one fragment.
struct Added {
    span: Span,
    attributes: Vec<u8>,
    row_count: u32,
    rows: Vec<u8>,
}

impl Added {
    fn of(machine: Machine, version: u8, frames: &Frames, fde: &NewFde) -> Option<Self> {
        let (span, cie, mut rules) = (fde.span, &frames.cies[fde.cie], Vec::new());
        let add = |at: Span, row: &Row| rules.push((at.start - span.start, rule(machine, cie.return_register, row)));
        frames.for_each_row(&Fde::unplaced(span, fde.cie, fde.instructions), add).ok()?;
        rules.dedup_by(|later, earlier| later.1 == earlier.1);

        let (width, mut rows, row_count) = (width_of(|bits| span.len() >> bits == 0), Vec::new(), rules.len() as u32);
        for (offset, rule) in rules {
            rows.extend(&offset.to_le_bytes()[..1 << width]);
            rows.extend(rule?);
        }
        let mut attributes = Vec::new();
        if version < 3 {
            attributes.u32(row_count)
        } else {
            attributes.u16(row_count.try_into().ok()?)
        }
        attributes.push(width | if cie.augmentation.contains(&b'B') { HAS_KEY_B } else { 0 });
        attributes.resize(if version == 2 { 8 } else { 5 }, 0);
        Some(Self { span, attributes, row_count, rows })
    }
}

/// The code of the smallest of 1, 2 and 4 bytes whose number of bits `suffices`.
fn width_of(suffices: impl Fn(u32) -> bool) -> u8 {
    (0..2).find(|width| suffices(8 << width)).unwrap_or(2)
}

/// A row without its address. None if SFrame cannot say it.
fn rule(machine: Machine, return_register: u16, row: &Row) -> Option<Vec<u8>> {
    let (stack_pointer, frame_pointer) = match machine {
        Machine::X86_64 => (7, 6),
        Machine::Aarch64 => (31, 29),
    };
    let Cfa::Register { register: base, offset } = row.cfa else { return None };
    let place = |register| match row.rule(register) {
        None | Some(Rule::Same) => Some(None),
        Some(Rule::SavedAt(offset)) => Some(Some(offset)),
        Some(_) => None,
    };
    let offsets = match (machine, place(return_register)?, place(frame_pointer)?) {
        _ if base != stack_pointer && base != frame_pointer => return None,
        // The return address has a fixed place, which the header gives.
        (Machine::X86_64, Some(-8), saved) => [Some(offset), saved, None],
        (Machine::X86_64, ..) | (Machine::Aarch64, None, Some(_)) => return None,
        (Machine::Aarch64, link, saved) => [Some(offset), link, saved],
    };
    let offsets: Vec<_> =
        offsets.into_iter().flatten().map(|offset| i32::try_from(offset).ok()).collect::<Option<_>>()?;
    let width = width_of(|bits| offsets.iter().all(|offset| matches!(offset >> (bits - 1), 0 | -1)));
    let form = u8::from(base == stack_pointer) | (offsets.len() as u8) << 1 | width << 5;
    let mut bytes = vec![form | u8::from(row.return_address_signed) << 7];
    offsets.iter().for_each(|offset| bytes.extend(&offset.to_le_bytes()[..1 << width]));
    Some(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rule_takes_the_narrowest_offsets_or_is_refused() {
        let encoded = |register, offset, rules: &[_]| {
            let cfa = Cfa::Register { register, offset };
            rule(Machine::X86_64, 16, &Row { cfa, rules: rules.to_vec(), args_size: 0, return_address_signed: false })
        };
        let (link, saved) = ((16, Rule::SavedAt(-8)), (6, Rule::SavedAt(-16)));
        assert_eq!(encoded(7, 8, &[link]), Some(vec![0x03, 8]));
        assert_eq!(encoded(6, 16, &[saved, link]), Some(vec![0x04, 16, 0xf0]));
        assert_eq!(encoded(7, 128, &[saved, link]), Some(vec![0x25, 128, 0, 0xf0, 0xff]));
        assert_eq!(encoded(10, 8, &[link]), None);
        assert_eq!(encoded(7, 8, &[(6, Rule::InRegister(3)), link]), None);
    }

    #[test]
    fn an_entry_of_version_3_has_a_long_start_and_no_attributes() {
        let mut bytes = vec![0xe2, 0xde, 3, IS_SORTED | IS_SELF_RELATIVE, 3, 0, 0xf8, 0];
        [1, 1, 8, 0, 16].into_iter().for_each(|field| bytes.u32(field));
        bytes.u64(-0x101c_i64 as u64);
        bytes.extend([9, 0, 0, 0, 0, 0, 0, 0].iter().chain(&[1, 0, 0, 0, 0, 0, 3, 8]));
        let table = Table::parse(&bytes, Addr(0x2000)).unwrap();
        assert_eq!((table.entries[0].span, table.rows.len()), (Span::sized(Addr(0x1000), 9), 8));
    }
}
