//! The file around the code: its headers by their meaning, and every other loaded byte as it was.

use hotfold_base::{Addr, Span};
use hotfold_elf::write::COUNTERS_SECTION;
use hotfold_elf::{Image, Section, Segment, abi};
use hotfold_records::{AddressMap, Edit, Witness};

use crate::files::FILE_HEADER_SIZE;
use crate::{Error, Files, Require, Rule, exports, require};

/// The bytes of the ELF header that say what the file is: all but the entry point and the places of the tables.
const FIXED_HEADER_FIELDS: [std::ops::Range<usize>; 2] = [0..24, 48..56];
const SEGMENT_TABLE_FIELD: std::ops::Range<usize> = 32..40;
const SEGMENT_COUNT_FIELD: std::ops::Range<usize> = 56..58;

/// The dynamic tags that hold the address of a table which only the loader reads.
const TABLE_TAGS: [abi::DynamicTag; 10] = [
    abi::DT_GNU_HASH,
    abi::DT_HASH,
    abi::DT_JMPREL,
    abi::DT_RELA,
    abi::DT_RELR,
    abi::DT_STRTAB,
    abi::DT_SYMTAB,
    abi::DT_VERDEF,
    abi::DT_VERNEED,
    abi::DT_VERSYM,
];

/// The types of the sections that grow by the symbols of the copies.
const SYMBOL_TABLES: [abi::SectionType; 4] = [abi::SHT_DYNSYM, abi::SHT_GNU_HASH, abi::SHT_GNU_VERSYM, abi::SHT_HASH];

/// The sections that the output may leave out. Its own, which take their place, are checked entry by entry.
const UNWIND_TABLES: [&[u8]; 2] = [b".eh_frame", b".eh_frame_hdr"];

/// Where things are in the output. A kernel's has none of them.
#[derive(Default)]
pub(crate) struct OutputSections {
    pub code: Span,
    pub counters: Span,
    /// What the input loads and the output does not. Only the old unwind tables lie there.
    pub holes: Vec<Span>,
    /// The sections of the input that have another address, and that address.
    moves: Vec<(Span, Addr)>,
    /// Those of them that have grown, by their old address.
    grown: Vec<Addr>,
}

impl OutputSections {
    pub fn check(files: &Files, witness: &Witness, map: &AddressMap) -> Result<Self, Error> {
        let Files { input, output, .. } = *files;
        let (holes, added) = check_loads(input, output)?;
        let code = added.iter().find(|load| load.is_executable()).map(Segment::span).unwrap_or_default();
        let counters = output.section(COUNTERS_SECTION).map(Section::span).unwrap_or_default();
        let writable =
            counters.is_empty() || added.iter().any(|load| load.is_writable() && load.span().covers(counters));
        require(writable, counters.start, Rule::Header)?;

        let has_grown = |(old, new): &(&Section, &Section)| SYMBOL_TABLES.contains(&old.kind) && old.size != new.size;
        let grown = input.sections.iter().zip(&output.sections).filter(|(old, _)| old.is_loaded()).filter(has_grown);
        let grown = grown.map(|(old, _)| old.addr).collect();
        let layout = Self { code, counters, moves: moves(input, output, &holes)?, holes, grown };
        if !layout.grown.is_empty() {
            exports::check(input, output, code, &map.fragments)?;
        }
        layout.check_segments(input, output)?;
        layout.check_dynamic(input, output)?;
        layout.check_old_bytes(input, output, &map.edits)?;
        let mut covered = code.start;
        for span in witness.fragments.iter().map(|fragment| fragment.span) {
            require(code.covers(span) && !span.is_empty(), span.start, Rule::Misplaced)?;
            files.require_traps(Span::new(std::mem::replace(&mut covered, span.end), span.start))?;
        }
        files.require_traps(Span::new(covered, code.end))?;
        let bytes = output.read(code).unwrap_or_default();
        require(files.isa.is_safe_at(bytes, code.start), code.start, Rule::Erratum)?;
        files
            .isa
            .hazards(bytes)
            .into_iter()
            .try_for_each(|offset| require(false, code.start + offset.into(), Rule::Erratum))?;
        Ok(layout)
    }

    /// Where the output has the byte that the input has at `addr`.
    pub fn moved(&self, addr: Addr) -> Addr {
        self.moves.iter().find(|(old, _)| old.contains(addr)).map_or(addr, |&(old, new)| new + (addr - old.start))
    }

    /// The program headers that load nothing. Those that may be replaced are checked with their contents.
    fn check_segments(&self, input: &Image, output: &Image) -> Result<(), Error> {
        let replaced = [abi::PT_LOAD, abi::PT_PHDR, abi::PT_DYNAMIC, abi::PT_GNU_EH_FRAME, abi::PT_GNU_SFRAME];
        let mut kept = output.segments.iter().filter(|new| !replaced.contains(&new.kind));
        for old in input.segments.iter().filter(|old| !replaced.contains(&old.kind)) {
            let addr = if old.memory_size == 0 { old.addr } else { self.moved(old.addr) };
            let same = |new: &Segment| *new == Segment { addr, offset: new.offset, physical: new.physical, ..*old };
            let is_loaded = !self.holes.iter().any(|hole| hole.overlaps(old.span()));
            require(kept.next().is_some_and(same) && is_loaded, old.addr, Rule::Header)?;
        }
        kept.try_for_each(|added| require(added.kind == abi::PT_NOTE, added.addr, Rule::Header))?;

        for new in output.segments.iter().filter(|new| new.file_size > 0 && new.memory_size > 0) {
            let was_unloaded = |old: &Segment| input.file_offset(old.addr) != Some(old.offset);
            let loaded = output.file_offset(new.addr) == Some(new.offset);
            require(loaded || input.segment(new.kind).is_some_and(was_unloaded), new.addr, Rule::Header)?;
        }
        let headers = headers(output);
        let table = input.segment(abi::PT_PHDR).map(|_| Span::new(headers.start + FILE_HEADER_SIZE, headers.end));
        let same = FIXED_HEADER_FIELDS.into_iter().all(|field| input.bytes[field.clone()] == output.bytes[field])
            && output.bytes[SEGMENT_TABLE_FIELD] == FILE_HEADER_SIZE.to_le_bytes()
            && output.segment(abi::PT_PHDR).map(Segment::span) == table;
        require(same, headers.start, Rule::Header)
    }

    /// `DT_INIT` is checked as a way into the code.
    fn check_dynamic(&self, input: &Image, output: &Image) -> Result<(), Error> {
        let [old, new] =
            [input, output].map(|image| image.dynamic.entries.iter().filter(|entry| entry.0 != abi::DT_INIT));
        let moved =
            old.map(|&(tag, value)| (tag, if TABLE_TAGS.contains(&tag) { self.moved(Addr(value)).0 } else { value }));
        let at = output.segment(abi::PT_DYNAMIC).map(|segment| segment.addr).unwrap_or_default();
        require(moved.eq(new.copied()), at, Rule::Dynamic)
    }

    fn check_old_bytes(&self, input: &Image, output: &Image, edits: &[Edit]) -> Result<(), Error> {
        let mut changed: Vec<_> = edits.iter().map(Edit::span).chain(input.build_id_span()).collect();
        let dynamic = output.segment(abi::PT_DYNAMIC).map(|segment| segment.addr);
        changed.extend(input.segment(abi::PT_DYNAMIC).map(Segment::file_span).filter(|old| Some(old.start) == dynamic));
        changed.extend(check_old_header(input, output)?);
        changed.extend(&self.holes);
        changed.sort();
        for &(old, new) in self.moves.iter().filter(|(old, _)| !self.grown.contains(&old.start)) {
            compare(input, output, old, new, &changed)?;
        }
        let rearranged = self.check_first_bytes(input, output)?;
        for &(vacated, _) in self.moves.iter().filter(|(old, _)| old.start >= rearranged) {
            require_zeros(output, vacated)?;
            changed.push(vacated);
        }
        changed.sort();
        input.loads().iter().try_for_each(|load| {
            let span = Span::new(load.addr.max(rearranged), load.file_span().end);
            compare(input, output, span, span.start, &changed)
        })
    }

    /// The first bytes of the file hold the headers, what has moved out of their way, and zeros. Returns their end.
    fn check_first_bytes(&self, input: &Image, output: &Image) -> Result<Addr, Error> {
        let mut filled: Vec<_> = self.moves.iter().map(|&(old, new)| Span::sized(new, old.len())).collect();
        filled.retain(|&span| input.span().covers(span));
        filled.push(headers(output));
        filled.sort();
        let filled_end = filled.iter().map(|span| span.end).max().unwrap_or_default();
        let in_the_way = self.moves.iter().map(|(old, _)| old).filter(|old| old.start < filled_end);
        let ends = filled.iter().chain(in_the_way).map(|span| span.end);
        let first = Span::new(output.span().start, ends.max().unwrap_or_default());

        let stays = |section: &&Section| section.is_loaded() && self.moved(section.addr) == section.addr;
        for section in input.sections.iter().filter(stays).filter(|section| section.has_bytes() && section.size > 0) {
            require(!first.overlaps(section.span()), section.addr, Rule::Header)?;
        }
        gaps(first, &filled).try_for_each(|gap| require_zeros(output, gap))?;
        Ok(first.end)
    }
}

fn require_zeros(output: &Image, span: Span) -> Result<(), Error> {
    let bytes = output.read(span).or_break(span.start, Rule::Header)?;
    bytes.iter().zip(0..).try_for_each(|(&byte, offset)| require(byte == 0, span.start + offset, Rule::Changed))
}

/// An ELF header that stays behind a lower first segment must lead to the new program headers. Returns its span.
fn check_old_header(input: &Image, output: &Image) -> Result<Option<Span>, Error> {
    let (old, new) = (Span::sized(input.span().start, FILE_HEADER_SIZE), headers(output).start);
    if old.start == new {
        return Ok(None);
    }
    let mut expected = input.bytes[..FILE_HEADER_SIZE as usize].to_vec();
    expected[SEGMENT_TABLE_FIELD].copy_from_slice(&(new + FILE_HEADER_SIZE - old.start).to_le_bytes());
    expected[SEGMENT_COUNT_FIELD].copy_from_slice(&output.bytes[SEGMENT_COUNT_FIELD]);
    require(output.read(old) == Some(&expected), old.start, Rule::Header).map(|()| Some(old))
}

/// The ELF header and the program headers.
fn headers(image: &Image) -> Span {
    Span::sized(image.span().start, FILE_HEADER_SIZE + image.segments.len() as u64 * Segment::HEADER_SIZE)
}

/// Requires that the input's loadable segments come first, of which the first may start lower, and a read-only one may
/// have holes. Returns the holes, and the other segments.
fn check_loads<'a>(input: &Image, output: &'a Image) -> Result<(Vec<Span>, &'a [Segment]), Error> {
    let (mut holes, mut added) = (Vec::new(), output.loads());
    for (index, old) in input.loads().iter().enumerate() {
        let count = added.iter().take_while(|new| new.addr < old.span().end || new.span() == old.span()).count();
        let pieces = added.split_off(..count).unwrap_or_default();
        for (position, new) in pieces.iter().enumerate() {
            let starts_alike =
                if index + position == 0 { new.addr <= old.addr && new.offset == 0 } else { new.addr >= old.addr };
            let moves_by_pages = (new.offset.wrapping_sub(old.offset))
                .wrapping_sub(new.addr - old.addr)
                .is_multiple_of(old.align.max(1));
            let is_as_usable =
                new.flags == old.flags || new.flags.0 == old.flags.0 & !abi::PF_X.0 && cannot_run(input, new.span());
            let is_alike = is_as_usable && new.align == old.align && new.span().end <= old.span().end;
            require(starts_alike && is_alike && (moves_by_pages || old.file_size == 0), old.addr, Rule::Header)?;
        }
        let spans: Vec<_> = pieces.iter().map(Segment::span).collect();
        let new = match pieces {
            [new] if new.span().covers(old.span()) => new,
            _ => {
                let has_no_zeros = pieces.iter().chain([old]).all(|load| load.file_size == load.memory_size);
                require(!old.is_writable() && has_no_zeros && (index > 0 || count > 0), old.addr, Rule::Header)?;
                holes.extend(gaps(old.span(), &spans));
                continue;
            }
        };
        if new.file_span().end != old.file_span().end {
            // The file of a program interpreter holds its zeros.
            require(new.file_size == new.memory_size, old.addr, Rule::Header)?;
            require_zeros(output, Span::new(old.file_span().end, old.span().end))?;
        }
    }
    for (index, load) in added.iter().enumerate() {
        let is_only_code = || !load.is_writable() && !added[..index].iter().any(Segment::is_executable);
        let mappable = load.align.is_power_of_two() && load.offset % load.align == load.addr.0 % load.align;
        require(mappable && (!load.is_executable() || is_only_code()), load.addr, Rule::Header)?;
    }
    Ok((holes, added))
}

/// Whether `span` holds only what unwinders and loaders read.
fn cannot_run(input: &Image, span: Span) -> bool {
    let mut inside = input.sections.iter().filter(|section| section.is_loaded() && section.span().overlaps(span));
    inside.all(|it| it.kind == abi::SHT_NOTE || it.name == b".gcc_except_table" || it.name == b".sframe")
}

/// Loaded sections keep their indices. Only those that nothing but a header or a dynamic tag points to may move.
fn moves(input: &Image, output: &Image, holes: &[Span]) -> Result<Vec<(Span, Addr)>, Error> {
    let mut moves = Vec::new();
    for (index, old) in input.sections.iter().enumerate() {
        let is_left_out = old.is_loaded() && holes.iter().any(|hole| hole.overlaps(old.span()));
        require(!is_left_out || UNWIND_TABLES.contains(&old.name), old.addr, Rule::Header)?;
        if !old.is_loaded() || old.kind == abi::SHT_DYNAMIC || is_left_out {
            continue;
        }
        let may_grow = |new: &Section| SYMBOL_TABLES.contains(&old.kind) && new.addr >= input.span().end;
        let is_alike = |new: &&Section| new.flags == old.flags && (new.size == old.size || may_grow(new));
        let new = output.sections.get(index).filter(is_alike);
        let new = new.or_break(old.addr, Rule::Header)?;
        if new.addr != old.addr {
            let is_table = TABLE_TAGS.iter().any(|&tag| input.dynamic.address(tag) == Some(old.addr));
            require(is_table || old.kind == abi::SHT_NOTE || old.name == b".interp", old.addr, Rule::Header)?;
            moves.push((old.span(), new.addr));
        }
    }
    Ok(moves)
}

/// Requires that the output has the input's bytes of `old` at `new`, apart from those in the sorted spans `changed`.
fn compare(input: &Image, output: &Image, old: Span, new: Addr, changed: &[Span]) -> Result<(), Error> {
    for gap in gaps(old, changed) {
        let at = new + (gap.start - old.start);
        let (old, new) = input.read(gap).zip(output.read(Span::sized(at, gap.len()))).or_break(at, Rule::Header)?;
        if old != new {
            let offset = old.iter().zip(new).take_while(|(old, new)| old == new).count();
            return Err(Error::Broken { at: at + offset as u64, rule: Rule::Changed });
        }
    }
    Ok(())
}

/// The parts of `span` that lie in none of the sorted spans `holes`.
pub(crate) fn gaps(span: Span, holes: &[Span]) -> impl Iterator<Item = Span> {
    let holes = holes.iter().copied().filter(move |hole| hole.overlaps(span)).chain([Span::sized(span.end, 0)]);
    let gaps = holes.scan(span.start, |covered, hole| {
        let gap = Span::new(*covered, hole.start);
        *covered = hole.end.max(*covered);
        Some(gap)
    });
    gaps.filter(|gap| !gap.is_empty())
}
