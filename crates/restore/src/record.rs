//! What an output must remember of its input, beside the address map. About two kilobytes, for a program of any size.

use hotfold_base::{Addr, Malformed, Reader, Span, Writer};
use hotfold_elf::unwind::Frames;
use hotfold_elf::{Image, Section, Segment, Symbol, abi};
use hotfold_records::read_preamble;
use xxhash_rust::xxh3::Xxh3;

const MAGIC: &[u8; 8] = b"HFORIGIN";
const VERSION: u32 = 2;
const FILE_HEADER_SIZE: usize = 64;
/// Where the ELF header says where the program headers are, where the section headers are, and how many and which.
const SEGMENT_TABLE_FIELD: std::ops::Range<usize> = 32..40;
const SEGMENT_COUNT_FIELD: std::ops::Range<usize> = 56..58;
pub(crate) const SECTION_TABLE_FIELD: std::ops::Range<usize> = 40..48;
pub(crate) const SECTION_COUNT_FIELDS: std::ops::Range<usize> = 60..64;

/// It holds nothing that differs between an original and its restored self, so that both give the same output.
#[derive(Debug, PartialEq, Eq)]
pub struct Record<'a> {
    pub(crate) checksum: u64,
    /// Of the code alone, which installers leave as it is. Version 1 lacks it.
    pub(crate) code_checksum: Option<u64>,
    /// Without its account of the section headers.
    file_header: [u8; FILE_HEADER_SIZE],
    pub(crate) segments: Vec<Segment>,
    /// Up to the last that is loaded. A link that leads beyond them stands for the symbol table.
    pub(crate) sections: Vec<Section<'a>>,
    /// The build id and the dynamic section.
    pub(crate) overwritten: Vec<(Addr, &'a [u8])>,
    pub(crate) has_symbols: bool,
    /// Sorted.
    pub(crate) outlines: Vec<Outline>,
}

/// A symbol in the code that no unwind entry repeats. With these, a stripped output still gives the same functions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Outline {
    pub span: Span,
    pub is_function: bool,
}

impl<'a> Record<'a> {
    pub const SECTION: &'static str = ".hotfold.original";

    pub fn of(image: &Image<'a>, frames: &Frames) -> Self {
        let mut file_header = [0; FILE_HEADER_SIZE];
        file_header.copy_from_slice(&image.bytes[..FILE_HEADER_SIZE]);
        file_header[SECTION_TABLE_FIELD].fill(0);
        file_header[SECTION_COUNT_FIELDS].fill(0);
        let count = image.sections.iter().rposition(Section::is_loaded).map_or(0, |last| last + 1);
        let sections = image.sections[..count].iter().map(|&section| match section.is_loaded() {
            true => Section { link: section.link.min(count as u32), ..section },
            false => Section { offset: 0, size: 0, ..section },
        });
        let overwritten =
            image.build_id_span().into_iter().chain(image.segment(abi::PT_DYNAMIC).map(Segment::file_span));
        let symbols = image.symbols();
        Self {
            checksum: checksum(image),
            code_checksum: Some(code_checksum(image)),
            file_header,
            segments: image.segments.clone(),
            sections: sections.collect(),
            overwritten: overwritten.filter_map(|span| Some((span.start, image.read(span)?))).collect(),
            has_symbols: !symbols.is_empty(),
            outlines: outlines(image, &symbols, frames),
        }
    }

    /// Gives the original these program headers, at this offset of its file.
    pub(crate) fn move_segment_table(&mut self, segments: Vec<Segment>, offset: u64) {
        self.file_header[SEGMENT_TABLE_FIELD].copy_from_slice(&offset.to_le_bytes());
        self.file_header[SEGMENT_COUNT_FIELD].copy_from_slice(&(segments.len() as u16).to_le_bytes());
        self.segments = segments;
    }

    pub(crate) fn write_headers(&self, file: &mut [u8]) -> Option<()> {
        let mut table = Vec::new();
        self.segments.iter().for_each(|segment| segment.write(&mut table));
        let offset = Reader::new(&self.file_header[SEGMENT_TABLE_FIELD]).u64().ok()?;
        file.get_mut(offset as usize..)?.get_mut(..table.len())?.copy_from_slice(&table);
        file.get_mut(..FILE_HEADER_SIZE)?.copy_from_slice(&self.file_header);
        Some(())
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut out = MAGIC.to_vec();
        out.u32(VERSION);
        out.u64(self.checksum);
        out.extend(self.file_header);
        out.list(
            &self.segments,
            |out, &Segment { kind, flags, offset, addr, physical, file_size, memory_size, align }| {
                let fields = [kind.0.into(), flags.0.into(), offset, addr.0, physical.0, file_size, memory_size, align];
                fields.into_iter().for_each(|field| out.uleb(field));
            },
        );
        out.list(
            &self.sections,
            |out, &Section { name, kind, flags, addr, offset, size, link, info, align, entry_size }| {
                out.blob(name);
                let fields =
                    [kind.0.into(), flags.0, addr.0, offset, size, link.into(), info.into(), align, entry_size];
                fields.into_iter().for_each(|field| out.uleb(field));
            },
        );
        out.list(&self.overwritten, |out, (at, bytes)| {
            out.uleb(at.0);
            out.blob(bytes);
        });
        out.push(self.has_symbols.into());
        let mut start = Addr(0);
        out.list(&self.outlines, |out, outline| {
            out.uleb(outline.span.start - std::mem::replace(&mut start, outline.span.start));
            out.uleb(outline.span.len() << 1 | u64::from(outline.is_function));
        });
        out.u64(self.code_checksum.unwrap_or_default());
        out
    }

    pub(crate) fn parse(bytes: &'a [u8]) -> Result<Self, hotfold_records::Error> {
        let (mut reader, mut start) = (Reader::new(bytes), Addr(0));
        let version = read_preamble(&mut reader, MAGIC, VERSION)?;
        Ok(Self {
            checksum: reader.u64()?,
            file_header: reader.array()?,
            segments: reader.list(read_segment)?,
            sections: reader.list(read_section)?,
            overwritten: reader.list(|reader| Ok((Addr(reader.uleb()?), reader.blob()?)))?,
            has_symbols: reader.u8()? != 0,
            outlines: reader.list(|reader| {
                start += reader.uleb()?;
                let packed = reader.uleb()?;
                Ok(Outline { span: Span::sized(start, packed >> 1), is_function: packed & 1 == 1 })
            })?,
            code_checksum: (version > 1).then(|| reader.u64()).transpose()?,
        })
    }
}

fn read_segment(reader: &mut Reader) -> Result<Segment, Malformed> {
    Ok(Segment {
        kind: abi::ProgramType(reader.uleb32()?),
        flags: abi::ProgramFlags(reader.uleb32()?),
        offset: reader.uleb()?,
        addr: Addr(reader.uleb()?),
        physical: Addr(reader.uleb()?),
        file_size: reader.uleb()?,
        memory_size: reader.uleb()?,
        align: reader.uleb()?,
    })
}

fn read_section<'a>(reader: &mut Reader<'a>) -> Result<Section<'a>, Malformed> {
    Ok(Section {
        name: reader.blob()?,
        kind: abi::SectionType(reader.uleb32()?),
        flags: abi::SectionFlags(reader.uleb()?),
        addr: Addr(reader.uleb()?),
        offset: reader.uleb()?,
        size: reader.uleb()?,
        link: reader.uleb32()?,
        info: reader.uleb32()?,
        align: reader.uleb()?,
        entry_size: reader.uleb()?,
    })
}

/// The size of the ELF header and the program headers.
pub(crate) fn headers_size(image: &Image) -> u64 {
    FILE_HEADER_SIZE as u64 + image.segments.len() as u64 * Segment::HEADER_SIZE
}

/// Of the loaded sections, but for the dynamic symbols: those hold section indices, which a strip tool may renumber.
pub(crate) fn checksum(image: &Image) -> u64 {
    checksum_of(image, |section| section.is_loaded() && section.kind != abi::SHT_DYNSYM)
}

pub(crate) fn code_checksum(image: &Image) -> u64 {
    checksum_of(image, |section| section.is_code())
}

fn checksum_of(image: &Image, counts: impl Fn(&Section) -> bool) -> u64 {
    let mut hash = Xxh3::new();
    image.sections.iter().filter(|section| counts(section)).for_each(|section| hash.update(image.contents(section)));
    hash.digest()
}

fn outlines(image: &Image, symbols: &[Symbol], frames: &Frames) -> Vec<Outline> {
    let mut described: Vec<_> = frames.fdes.iter().map(|fde| fde.span.start).collect();
    described.sort_unstable();
    let is_news = |symbol: &&Symbol| match symbol.is_function() {
        true => described.binary_search(&symbol.addr).is_err(),
        false => symbol.is_located() && symbol.kind == abi::STT_OBJECT && symbol.size > 0,
    };
    let in_code = |symbol: &&Symbol| image.sections.get(usize::from(symbol.section)).is_some_and(Section::is_code);
    let symbols = symbols.iter().filter(in_code).filter(is_news);
    let mut outlines: Vec<_> =
        symbols.map(|symbol| Outline { span: symbol.span(), is_function: symbol.is_function() }).collect();
    outlines
        .sort_unstable_by_key(|outline| (outline.span.start, outline.is_function, std::cmp::Reverse(outline.span.end)));
    outlines.dedup_by_key(|outline| (outline.span.start, outline.is_function));
    outlines
}

#[cfg(test)]
mod tests {
    use hotfold_elf::sample::{self, TEXT};

    use super::*;

    #[test]
    fn a_record_round_trips_and_outlines_the_functions() {
        let file = sample::program(&[("first", b"\x90\xc3"), ("second", b"\xc3")]);
        let image = Image::parse(&file).unwrap();
        let record = Record::of(&image, &Frames::parse(&image).unwrap());
        let spans = Vec::from_iter(record.outlines.iter().map(|outline| outline.span));
        assert_eq!(spans, [Span::sized(TEXT, 2), Span::sized(TEXT + 2, 1)]);
        let bytes = record.encode();
        assert_eq!(Record::parse(&bytes), Ok(record));
        assert!((0..bytes.len()).all(|length| Record::parse(&bytes[..length]).is_err()));
    }

    #[test]
    fn the_checksum_covers_the_code_and_not_the_names() {
        let checksum = |name, code| checksum(&Image::parse(&sample::program(&[(name, code)])).unwrap());
        assert_eq!(checksum("one", b"\xc3"), checksum("other", b"\xc3"));
        assert_ne!(checksum("one", b"\xc3"), checksum("one", b"\xcc"));
    }
}
