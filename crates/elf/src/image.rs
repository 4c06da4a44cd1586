use std::borrow::Cow;

use hotfold_base::{Addr, Machine, Malformed, Reader, Span};
use object::{LittleEndian as Le, Pod, pod};

use crate::headers::string_at;
use crate::{Dynamic, Error, Section, Segment, abi, limits};

/// No loader maps anything this high, and sums of addresses below it cannot overflow.
const ADDRESS_LIMIT: u64 = 1 << 48;
/// The same holds for these addresses, where only a kernel is linked.
const KERNEL_SPACE: Span = Span { start: Addr(0xffff << 48), end: Addr(u64::MAX << 24) };

/// A checked view of a linked program or shared library.
///
/// Once `parse` returns, every loadable segment and every section with contents lies inside `bytes`, and the
/// loadable segments ascend without overlap.
#[derive(Debug)]
pub struct Image<'a> {
    pub bytes: &'a [u8],
    pub machine: Machine,
    pub position_independent: bool,
    pub entry: Addr,
    pub segments: Vec<Segment>,
    pub sections: Vec<Section<'a>>,
    pub dynamic: Dynamic,
    pub(crate) segment_table_offset: u64,
    pub(crate) section_names_index: usize,
    loads: Vec<Segment>,
}

/// An entry of a note section or segment.
#[derive(Clone, Copy, Debug)]
pub struct Note<'a> {
    pub owner: &'a [u8],
    pub kind: u32,
    pub contents: &'a [u8],
    /// Where `contents` starts, counted from the first note.
    pub offset: u64,
}

impl<'a> Note<'a> {
    /// The notes in `bytes`, up to the first that is malformed.
    pub fn all(bytes: &'a [u8], align: u64) -> impl Iterator<Item = Self> {
        let align = if align == 8 { 8 } else { 4 };
        let mut reader = Reader::new(bytes);
        std::iter::from_fn(move || {
            let (owner_size, size, kind) = (reader.u32().ok()?, reader.u32().ok()?, reader.u32().ok()?);
            let mut padded = |size: u32| {
                let (offset, field) = (reader.position() as u64, reader.take(size.into()).ok()?);
                let padding = reader.position().next_multiple_of(align) - reader.position();
                reader.take(padding.min(reader.rest().len()) as u64).ok()?;
                Some((offset, field))
            };
            let ((_, owner), (offset, contents)) = (padded(owner_size)?, padded(size)?);
            Some(Self { owner: string_at(owner, 0), kind, contents, offset })
        })
    }
}

impl<'a> Image<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Error> {
        let header = file_header(bytes)?;
        let segment_table_offset = header.e_phoff.get(Le);
        let raw = table(bytes, segment_table_offset, header.e_phnum.get(Le).into(), "the program headers")?;
        let segments: Vec<_> = raw.iter().map(Segment::read).collect();
        let loads = loadable(&segments, bytes)?;
        let (mut sections, section_names_index) = sections(header, bytes)?;
        // A kernel's data is marked as executable for the code that kexec copies out of it, and is data all the same.
        if KERNEL_SPACE.contains(loads[0].addr) {
            let data = sections.iter_mut().filter(|section| section.has(abi::SHF_WRITE));
            data.for_each(|section| section.flags.0 &= !abi::SHF_EXECINSTR.0);
        }
        limits::check(bytes, &segments, &sections)?;
        let is_emptied = |section: &Section| section.has(abi::SHF_EXECINSTR) && section.kind == abi::SHT_NOBITS;
        if sections.iter().any(is_emptied) && !sections.iter().any(Section::is_code) {
            return Err(Error::Unsupported("it holds only debug information; give the program itself".into()));
        }
        let mut image = Self {
            bytes,
            machine: machine(header.e_machine.get(Le))?,
            position_independent: header.e_type.get(Le) == abi::ET_DYN,
            entry: Addr(header.e_entry.get(Le)),
            segments,
            sections,
            dynamic: Dynamic::default(),
            segment_table_offset,
            section_names_index,
            loads,
        };
        if let Some(segment) = image.segment(abi::PT_DYNAMIC) {
            let bytes = image.read(segment.file_span()).ok_or(Malformed("its dynamic section is not loaded"))?;
            image.dynamic = Dynamic::parse(bytes);
        }
        Ok(image)
    }

    /// The loadable segments, in ascending order. There is at least one.
    pub fn loads(&self) -> &[Segment] {
        &self.loads
    }

    /// From the first loaded address to the end of the last segment's zero-filled part.
    pub fn span(&self) -> Span {
        Span::new(self.loads[0].addr, self.loads[self.loads.len() - 1].span().end)
    }

    pub fn segment(&self, kind: abi::ProgramType) -> Option<&Segment> {
        self.segments.iter().find(|segment| segment.kind == kind)
    }

    pub fn load_at(&self, addr: Addr) -> Option<&Segment> {
        self.loads.iter().find(|load| load.span().contains(addr))
    }

    pub fn section(&self, name: &str) -> Option<&Section<'a>> {
        self.sections.iter().find(|section| section.name == name.as_bytes())
    }

    /// The section that gives `addr` its bytes.
    pub fn section_at(&self, addr: Addr) -> Option<&Section<'a>> {
        self.sections.iter().find(|section| section.is_loaded() && section.has_bytes() && section.span().contains(addr))
    }

    pub fn contents(&self, section: &Section) -> &'a [u8] {
        if section.has_bytes() { &self.bytes[section.offset as usize..][..section.size as usize] } else { &[] }
    }

    pub fn file_offset(&self, addr: Addr) -> Option<u64> {
        let load = self.loads.iter().find(|load| load.file_span().contains(addr))?;
        Some(load.offset + (addr - load.addr))
    }

    /// The file's bytes from `addr` to the end of its segment; none if `addr` is not loaded from the file.
    pub fn bytes_from(&self, addr: Addr) -> &'a [u8] {
        let load = self.loads.iter().find(|load| load.file_span().contains(addr));
        load.map_or(&[], |load| {
            &self.bytes[(load.offset + (addr - load.addr)) as usize..(load.offset + load.file_size) as usize]
        })
    }

    pub fn read(&self, span: Span) -> Option<&'a [u8]> {
        self.bytes_from(span.start).get(..usize::try_from(span.len()).ok()?)
    }

    /// The unsigned integer of `size` bytes, at most 8, that the file holds at `addr`.
    pub fn integer(&self, addr: Addr, size: u8) -> Option<u64> {
        let bytes = self.bytes_from(addr).get(..size.into())?;
        Some(bytes.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte)))
    }

    /// The bytes after everything that the headers describe: a payload, or a signature.
    pub fn trailer(&self) -> &'a [u8] {
        let table = file_header(self.bytes).map_or(0, |header| header.e_shoff.get(Le));
        let table = (table, self.sections.len() as u64 * Section::HEADER_SIZE);
        let sections =
            self.sections.iter().filter(|section| section.has_bytes()).map(|section| (section.offset, section.size));
        let parts = self.loads.iter().map(|load| (load.offset, load.file_size)).chain(sections).chain([table]);
        let end = parts.filter(|&(_, size)| size > 0).map(|(offset, size)| offset + size).max();
        &self.bytes[end.unwrap_or(0) as usize..]
    }

    /// Whether no instruction of the program can change the byte at `addr`, once it is relocated.
    pub fn is_constant(&self, addr: Addr) -> bool {
        self.load_at(addr).is_some_and(|load| !load.is_writable())
            || self.segment(abi::PT_GNU_RELRO).is_some_and(|relro| relro.span().contains(addr))
    }

    /// Whether this is an operating system's kernel. The template of its per-CPU data is not among its loads.
    pub fn is_kernel(&self) -> bool {
        KERNEL_SPACE.contains(self.loads[0].addr)
    }

    /// Whether other programs may load this file as a library. Some, like the C library, can be run as well.
    pub fn is_library(&self) -> bool {
        self.position_independent && self.dynamic.value(abi::DT_FLAGS_1).unwrap_or(0) & abi::DF_1_PIE.0 == 0
    }

    /// Whether the kernel may start this file as a program.
    pub fn is_program(&self) -> bool {
        self.entry != Addr(0) && (!self.is_library() || self.segment(abi::PT_INTERP).is_some())
    }

    /// Where the GNU build id is loaded.
    pub fn build_id_span(&self) -> Option<Span> {
        self.segments.iter().filter(|segment| segment.kind == abi::PT_NOTE).find_map(|segment| {
            let mut notes = Note::all(self.read(segment.file_span())?, segment.align);
            let note = notes.find(|note| note.owner == b"GNU" && note.kind == abi::NT_GNU_BUILD_ID.0)?;
            Some(Span::sized(segment.addr + note.offset, note.contents.len() as u64)).filter(|span| !span.is_empty())
        })
    }

    pub fn build_id(&self) -> Option<&'a [u8]> {
        self.read(self.build_id_span()?)
    }

    /// The build id; for a file without one, a hash of its code, which `strip` leaves alone too.
    pub fn identity(&self) -> Cow<'a, [u8]> {
        self.build_id().map(Cow::Borrowed).unwrap_or_else(|| {
            let mut hash = xxhash_rust::xxh3::Xxh3::new();
            self.code().into_iter().filter_map(|span| self.read(span)).for_each(|bytes| hash.update(bytes));
            Cow::Owned(hash.digest128().to_be_bytes().to_vec())
        })
    }

    /// The addresses that hold instructions, ascending and disjoint. Each span can be [read](Self::read).
    pub fn code(&self) -> Vec<Span> {
        let executable = self.loads.iter().filter(|load| load.is_executable()).map(Segment::file_span);
        if self.sections.is_empty() {
            return executable.collect();
        }
        let mut spans: Vec<_> = self.sections.iter().filter(|section| section.is_code()).map(Section::span).collect();
        spans.retain(|&span| !span.is_empty() && executable.clone().any(|load| load.covers(span)));
        spans.sort_unstable();
        spans.dedup_by(|later, earlier| earlier.overlaps(*later));
        spans
    }
}

fn file_header(bytes: &[u8]) -> Result<&abi::FileHeader64<Le>, Error> {
    if !bytes.starts_with(&abi::ELFMAG) {
        return Err(Error::NotElf);
    }
    let header = &table::<abi::FileHeader64<Le>>(bytes, 0, 1, "the ELF header")?[0];
    if header.e_ident.class != abi::ELFCLASS64 {
        return Err(Error::OtherMachine("a 32-bit one".into()));
    }
    if header.e_ident.data != abi::ELFDATA2LSB {
        return Err(Error::OtherMachine("a big-endian one".into()));
    }
    machine(header.e_machine.get(Le))?;
    match header.e_type.get(Le) {
        abi::ET_EXEC | abi::ET_DYN if u64::from(header.e_phentsize.get(Le)) == Segment::HEADER_SIZE => Ok(header),
        abi::ET_EXEC | abi::ET_DYN => Err(Malformed("its program headers have the wrong size").into()),
        abi::ET_REL => Err(Error::Unsupported("an object file or kernel module; give a linked program".into())),
        _ => Err(Error::Unsupported("an ELF file that is neither a program nor a shared library".into())),
    }
}

fn machine(number: abi::Machine) -> Result<Machine, Error> {
    match number {
        abi::EM_X86_64 => Ok(Machine::X86_64),
        abi::EM_AARCH64 => Ok(Machine::Aarch64),
        abi::EM_RISCV => Err(Error::OtherMachine("RISC-V".into())),
        abi::EM_PPC64 => Err(Error::OtherMachine("PowerPC".into())),
        other => Err(Error::OtherMachine(format!("ELF machine {}", other.0))),
    }
}

fn table<'a, T: Pod>(bytes: &'a [u8], offset: u64, count: u64, what: &'static str) -> Result<&'a [T], Error> {
    let table = bytes.get(offset as usize..).and_then(|rest| pod::slice_from_bytes(rest, count as usize).ok());
    Ok(table.ok_or(Error::Truncated(what))?.0)
}

fn loadable(segments: &[Segment], bytes: &[u8]) -> Result<Vec<Segment>, Error> {
    let mut loads: Vec<_> = segments.iter().filter(|segment| segment.kind == abi::PT_LOAD).copied().collect();
    let is_kernel = loads.first().is_some_and(|first| KERNEL_SPACE.contains(first.addr));
    for load in &loads {
        if load.file_size > 0 {
            table::<u8>(bytes, load.offset, load.file_size, "a segment")?;
        }
        let is_mappable = load.span().end.0 <= ADDRESS_LIMIT || is_kernel && KERNEL_SPACE.covers(load.span());
        if load.file_size > load.memory_size || !is_mappable {
            return Err(Malformed("a segment has an impossible address or size").into());
        }
    }
    // Per-CPU data is linked at zero, so that its addresses are offsets.
    loads.retain(|load| !is_kernel || KERNEL_SPACE.contains(load.addr));
    // A kernel protects its own pages. Its code for booting lies among its data.
    loads.iter_mut().filter(|_| is_kernel).for_each(|load| load.flags.0 |= abi::PF_X.0);
    if loads.is_empty() {
        return Err(Malformed("it has no loadable segment").into());
    }
    if !loads.is_sorted_by(|lower, higher| lower.span().end <= higher.addr) {
        return Err(Malformed("its segments overlap or are out of order").into());
    }
    Ok(loads)
}

/// The sections of an ELF file of any type.
pub(crate) fn section_headers(bytes: &[u8]) -> Result<Vec<Section<'_>>, Error> {
    if !bytes.starts_with(&abi::ELFMAG) {
        return Err(Error::NotElf);
    }
    Ok(sections(&table(bytes, 0, 1, "the ELF header")?[0], bytes)?.0)
}

/// The sections, and the index of the one that holds their names.
fn sections<'a>(header: &abi::FileHeader64<Le>, bytes: &'a [u8]) -> Result<(Vec<Section<'a>>, usize), Error> {
    let offset = header.e_shoff.get(Le);
    let count = if offset == 0 { 0 } else { header.e_shnum.get(Le).into() };
    if count == 0 {
        return Ok((Vec::new(), 0));
    }
    let raw = table::<abi::SectionHeader64<Le>>(bytes, offset, count, "the section headers")?;
    let contents = |section: Section| match section.has_bytes() {
        true => table::<u8>(bytes, section.offset, section.size, "a section"),
        false => Ok(&[][..]),
    };
    let names_index = usize::from(header.e_shstrndx.get(Le).0);
    let names = contents(Section::read(raw.get(names_index).ok_or(Malformed("its section names are missing"))?, &[]))?;
    let sections: Vec<_> = raw.iter().map(|raw| Section::read(raw, string_at(names, raw.sh_name.get(Le)))).collect();
    for section in &sections {
        contents(*section)?;
    }
    Ok((sections, names_index))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sample::{self, TEXT};

    #[test]
    fn a_program_is_read_by_its_addresses() {
        let file = sample::program(&[("first", b"\x90\xc3"), ("second", b"\xc3")]);
        let image = Image::parse(&file).unwrap();
        assert_eq!(image.code(), [Span::sized(TEXT, 3)]);
        assert_eq!(image.integer(TEXT, 2), Some(0xc390));
        assert_eq!(image.read(Span::sized(TEXT, 4)), None);
        let second = image.symbols().into_iter().find(|symbol| symbol.name == b"second").unwrap();
        assert_eq!(second.span(), Span::sized(TEXT + 2, 1));
    }

    #[test]
    fn a_file_that_is_cut_short_anywhere_is_refused() {
        let file = sample::program(&[("main", b"\xc3")]);
        assert!((0..file.len()).all(|length| Image::parse(&file[..length]).is_err()));
    }

    #[test]
    fn without_a_build_id_the_code_identifies_a_program() {
        let identity = |name, code| Image::parse(&sample::program(&[(name, code)])).unwrap().identity().to_vec();
        assert_eq!(identity("one", b"\xc3"), identity("other", b"\xc3"));
        assert_ne!(identity("one", b"\xc3"), identity("one", b"\xcc"));
    }
}
