//! An output while it is put together: where each byte goes, and the program headers that load it.

use hotfold_base::{Addr, Malformed, Span, Writer};
use rayon::prelude::*;
use xxhash_rust::xxh3::{Xxh3, xxh3_128_with_seed};

use super::extension::{NEW_BUILD_ID_SIZE, Role};
use super::headroom::{Headroom, MOVABLE_TABLES};
use super::{Additions, Extension};
use crate::headers::FILE_HEADER_SIZE;
use crate::unwind::INDEX_SECTION;
use crate::{Image, Segment, abi};

pub(super) struct Output<'a> {
    pub image: &'a Image<'a>,
    pub extension: &'a Extension,
    pub additions: &'a Additions<'a>,
    pub bytes: Vec<u8>,
    /// The loadable segments of the output: the input's, then the new ones.
    loads: Vec<Segment>,
    /// What changes its address, and the address it gets.
    moves: Vec<(Span, Addr)>,
}

impl<'a> Output<'a> {
    pub fn new(image: &'a Image<'a>, extension: &'a Extension, additions: &'a Additions<'a>) -> Self {
        let shift = extension.headroom.file_shift();
        let mut loads: Vec<_> = image.loads().iter().flat_map(|load| extension.holes.pieces(load)).collect();
        loads[1..].iter_mut().for_each(|load| load.offset = load.offset.wrapping_add(shift));
        let first = &mut loads[0];
        (first.addr, first.physical) = (first.addr.offset(-(shift as i64)), first.physical.offset(-(shift as i64)));
        (first.file_size, first.memory_size) = (first.file_size + shift, first.memory_size + shift);

        let mut file_end = extension.file_offset(first_free_offset(image));
        if let Some(last) = loads.last_mut().filter(|_| extension.is_interpreter) {
            if last.file_size == 0 {
                let align = last.align.max(extension.page);
                last.offset = file_end.next_multiple_of(align) + last.addr.0 % align;
            }
            last.file_size = last.memory_size;
            file_end = file_end.max(last.offset + last.file_size);
        }
        let code = Span::sized(extension.code, additions.code.len() as u64);
        let data = if extension.is_interpreter { extension.writable() } else { extension.data };
        for (span, file_size, access) in [
            (extension.writable(), data.len(), abi::PF_W.0),
            (code, code.len(), abi::PF_X.0),
            (additions.read_only.span, additions.read_only.span.len(), 0),
        ] {
            if !span.is_empty() {
                let (offset, flags) =
                    (file_end.next_multiple_of(extension.page), abi::ProgramFlags(abi::PF_R.0 | access));
                loads.push(Segment { flags, file_size, ..segment(abi::PT_LOAD, span, offset, extension.page) });
                file_end = offset + file_size;
            }
        }

        let mut moves = Vec::new();
        if let Headroom::Slide { slid, distance, .. } = &extension.headroom {
            moves
                .extend(slid.iter().map(|&index| image.sections[index].span()).map(|old| (old, old.start + *distance)));
        }
        for table in &additions.read_only.tables {
            if let Role::Moved(index) = table.role {
                moves.push((image.sections[index].span(), table.addr));
            }
        }
        // With room for the unloaded sections, or appending those would copy the whole file. Untouched pages cost nothing.
        let room = (image.bytes.len() - loaded_end(image) as usize) * 3 / 2 + image.bytes.len() / 16;
        let mut bytes = vec![0; file_end as usize + room];
        bytes.truncate(file_end as usize);
        Self { image, extension, additions, bytes, loads, moves }
    }

    /// Where the byte that the input has at `addr` is in the output.
    pub fn moved(&self, addr: Addr) -> Addr {
        self.moves.iter().find(|(old, _)| old.contains(addr)).map_or(addr, |(old, new)| *new + (addr - old.start))
    }

    /// The file offset that belongs to an address of the output.
    pub fn offset(&self, addr: Addr) -> u64 {
        let load = &self.loads[self.loads.partition_point(|load| load.addr <= addr).saturating_sub(1)];
        load.offset.wrapping_add(addr - load.addr)
    }

    fn put(&mut self, addr: Addr, bytes: &[u8]) -> Result<(), Malformed> {
        let (offset, span) = (self.offset(addr) as usize, Span::sized(addr, bytes.len() as u64));
        if !self.loads.iter().any(|load| load.file_span().covers(span)) {
            return Err(Malformed("its sections and segments disagree"));
        }
        copy(bytes, &mut self.bytes[offset..]);
        Ok(())
    }

    pub fn put_changes(&mut self) -> Result<(), Malformed> {
        let Self { image, extension, additions, .. } = *self;
        for table in &additions.read_only.tables {
            if let Role::Moved(index) = table.role
                && !extension.holes.hold(&image.sections[index])
            {
                self.put(image.sections[index].addr, &vec![0; image.sections[index].size as usize])?;
            }
        }
        if let Headroom::Slide { slid, vacated, .. } = &extension.headroom {
            self.put(vacated.start, &vec![0; vacated.len() as usize])?;
            for section in slid.iter().map(|&index| &image.sections[index]) {
                self.put(self.moved(section.addr), image.contents(section))?;
            }
        }
        if !additions.code.is_empty() {
            self.put(extension.code, &additions.code)?;
        }
        additions.read_only.tables.iter().try_for_each(|table| self.put(table.addr, &table.bytes))?;
        additions.patches.iter().try_for_each(|(addr, bytes)| self.put(self.moved(*addr), bytes))
    }

    pub fn write_dynamic(&mut self) -> Result<(), Malformed> {
        let Some(old) = self.image.segment(abi::PT_DYNAMIC) else { return Ok(()) };
        let mut entries = self.image.dynamic.entries.clone();
        for (_, value) in entries.iter_mut().filter(|entry| MOVABLE_TABLES.contains(&entry.0)) {
            *value = self.moved(Addr(*value)).0;
        }
        if let Some(init) = self.additions.init {
            match entries.iter_mut().find(|entry| entry.0 == abi::DT_INIT) {
                Some(entry) => entry.1 = init.0,
                None => entries.extend([(abi::DT_INIT, init.0), (abi::DT_NULL, 0)]),
            }
        }
        let mut bytes = Vec::new();
        for (tag, value) in entries {
            bytes.u64(tag.0 as u64);
            bytes.u64(value);
        }
        self.put(self.extension.dynamic.map_or(old.addr, |new| new.start), &bytes)
    }

    /// Derives the new id from the old one and from everything that was added, so that it never names another file.
    pub fn write_build_id(&mut self) -> Result<(), Malformed> {
        let mut hash = Xxh3::new();
        hash.update(&self.image.identity());
        hash.update(&self.additions.code);
        let added = self.additions.read_only.tables.iter().filter(|table| matches!(table.role, Role::New(_)));
        added.for_each(|table| hash.update(&table.bytes));
        let digest = hash.digest128().to_le_bytes();

        let old = self.image.build_id_span().map(|old| Span::sized(self.moved(old.start), old.len()));
        let new = self.additions.read_only.find(Role::BuildId).map(|note| note.span().end);
        let span = old.or(new.map(|end| Span::new(end.offset(-(NEW_BUILD_ID_SIZE as i64)), end))).unwrap_or_default();
        let id = (0..).flat_map(|seed| xxh3_128_with_seed(&digest, seed).to_le_bytes());
        self.put(span.start, &id.take(span.len() as usize).collect::<Vec<_>>())
    }

    pub fn segments(&self) -> Vec<Segment> {
        let place = |kind, span: Span, align| segment(kind, span, self.offset(span.start), align);
        let table = |role| self.additions.read_only.find(role).map(|table| table.span());
        let index =
            table(self.additions.read_only.role_of(INDEX_SECTION)).map(|span| place(abi::PT_GNU_EH_FRAME, span, 4));

        let sframe = table(Role::New(".sframe"));

        let (mut segments, mut loads) = (Vec::new(), self.loads.iter());
        for old in &self.image.segments {
            let at = |span: Span| Segment { flags: old.flags, ..place(old.kind, span, old.align) };
            match old.kind {
                abi::PT_LOAD => {
                    let is_last = Some(old) == self.image.loads().last();
                    segments.extend(loads.by_ref().take(if is_last {
                        usize::MAX
                    } else {
                        self.extension.holes.pieces(old).len()
                    }));
                }
                abi::PT_GNU_EH_FRAME if index.is_some() => segments.extend(index),
                abi::PT_GNU_SFRAME if sframe.is_some() => segments.extend(sframe.map(at)),
                abi::PT_DYNAMIC if self.extension.dynamic.is_some() => segments.extend(self.extension.dynamic.map(at)),
                _ if old.memory_size == 0 => segments.push(*old),
                _ if self.moved(old.addr) != old.addr => {
                    segments.push(at(Span::sized(self.moved(old.addr), old.file_size)))
                }
                _ => segments.push(Segment { offset: self.extension.file_offset(old.offset), ..*old }),
            }
        }
        segments.extend(index.filter(|_| self.image.segment(abi::PT_GNU_EH_FRAME).is_none()));
        segments.extend(table(Role::BuildId).map(|span| place(abi::PT_NOTE, span, 4)));

        let table = Span::sized(self.loads[0].addr + FILE_HEADER_SIZE, segments.len() as u64 * Segment::HEADER_SIZE);
        for own in segments.iter_mut().filter(|segment| segment.kind == abi::PT_PHDR) {
            *own = Segment { flags: own.flags, ..place(own.kind, table, own.align) };
        }
        segments
    }
}

/// Copies to the start of `to`. Most of the time goes to faulting fresh pages in, which threads can share.
pub(super) fn copy(from: &[u8], to: &mut [u8]) {
    const CHUNK: usize = 1 << 20;
    match &mut to[..from.len()] {
        to if to.len() <= CHUNK => to.copy_from_slice(from),
        to => to.par_chunks_mut(CHUNK).zip(from.par_chunks(CHUNK)).for_each(|(to, from)| to.copy_from_slice(from)),
    }
}

fn segment(kind: abi::ProgramType, span: Span, offset: u64, align: u64) -> Segment {
    let (addr, size) = (span.start, span.len());
    Segment { kind, flags: abi::PF_R, offset, addr, physical: addr, file_size: size, memory_size: size, align }
}

/// The end of the part of the file that is loaded.
pub(super) fn loaded_end(image: &Image) -> u64 {
    let ends = image.loads().iter().filter(|load| load.file_size > 0).map(|load| load.offset + load.file_size);
    ends.max().unwrap_or(0)
}

/// perf turns every symbol into a file offset, those in `.bss` too, and would name the new code after the variables
/// that seem to share its offsets. So the new segments start beyond those, unless that would waste too much of the file.
fn first_free_offset(image: &Image) -> u64 {
    let (last, end) = (image.loads()[image.loads().len() - 1], loaded_end(image));
    let symbols = [image.symbols(), image.dynamic_symbols()].into_iter().flatten().filter(|symbol| symbol.is_located());
    let named = symbols
        .filter(|symbol| symbol.size > 0 && last.span().contains(symbol.addr))
        .map(|symbol| symbol.span().end - last.addr);
    let beyond_bss = last.offset.saturating_add(named.max().unwrap_or(0));
    if (end..=end + end / 16 + (1 << 20)).contains(&beyond_bss) { beyond_bss } else { end }
}
