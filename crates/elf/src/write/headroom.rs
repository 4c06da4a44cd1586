//! Room for more program headers, which must stay right after the ELF header: loaders and strip tools expect them there.

use hotfold_base::{Addr, Span};

use crate::headers::FILE_HEADER_SIZE;
use crate::{Error, Image, Section, Segment, abi};

/// The lowest address that Linux lets a program map, by default.
const LOWEST_MAPPING: u64 = 0x1_0000;

#[derive(Debug)]
pub(super) enum Headroom {
    /// `.interp` and the notes slide up, and the dynamic tables in their way go to the new read-only segment.
    /// The build id thus stays in the first page, where core dumps and the kernel look for it.
    Slide { slid: Vec<usize>, distance: u64, evicted: Vec<usize>, vacated: Span },
    /// The first segment starts this much lower, with the headers in the new part. For a static non-PIE program,
    /// whose code refers to everything that follows the headers.
    Lower(u64),
}

impl Headroom {
    pub fn find(image: &Image, added_headers: usize) -> Result<Self, Error> {
        let table_end = |count: usize| FILE_HEADER_SIZE + count as u64 * Segment::HEADER_SIZE;
        let first = &image.loads()[0];
        let (old_end, new_end) = (table_end(image.segments.len()), table_end(image.segments.len() + added_headers));
        let page = image.loads().iter().map(|load| load.align).max().unwrap_or(0).max(0x1000);
        let can_lower = !image.position_independent && first.addr.0 >= page.saturating_add(LOWEST_MAPPING);
        // BOLT moves the program headers to a segment of its own. They come back to the front.
        let old_end = if image.segment_table_offset == FILE_HEADER_SIZE { old_end } else { FILE_HEADER_SIZE };
        match (first.offset == 0).then(|| slide(image, first.addr + old_end, first.addr + new_end)).flatten() {
            Some(slide) => Ok(slide),
            None if can_lower && first.offset == 0 && new_end <= page => Ok(Self::Lower(page)),
            None => Err(Error::Unsupported(
                "there is no room for more program headers; give the file as the linker wrote it".into(),
            )),
        }
    }

    /// How far the old contents move within the file.
    pub fn file_shift(&self) -> u64 {
        if let Self::Lower(page) = *self { page } else { 0 }
    }
}

fn slide(image: &Image, old_end: Addr, new_end: Addr) -> Option<Headroom> {
    let mut following: Vec<_> = image.sections.iter().enumerate().collect();
    following.retain(|(_, section)| section.is_loaded() && section.has_bytes() && section.span().end > old_end);
    following.sort_by_key(|(_, section)| section.addr);
    let first = following.first()?.1.addr;
    let (slid, rest) = following.split_at(following.iter().take_while(|(_, section)| can_slide(section)).count());

    let align = slid.iter().map(|(_, section)| section.align).max().unwrap_or(1).clamp(1, 64);
    let distance = Span::new(first, new_end).len().next_multiple_of(align);
    let slid = if distance == 0 { &[] } else { slid };
    let end = slid.last().map_or(new_end, |(_, section)| section.span().end + distance);
    let evicted = &rest[..rest.partition_point(|(_, section)| section.addr < end)];

    let vacated = Span::new(old_end, evicted.last().map_or(end, |(_, section)| section.span().end.max(end)));
    let possible =
        image.loads()[0].file_span().covers(vacated) && evicted.iter().all(|entry| can_evict(image, entry.1));
    // Where no section is in the way, as in Go's files, the headers overwrite what they need and no more.
    let vacated = if slid.is_empty() && evicted.is_empty() { Span::sized(old_end, 0) } else { vacated };
    let indices = |sections: &[(usize, &Section)]| sections.iter().map(|section| section.0).collect();
    possible.then(|| Headroom::Slide { slid: indices(slid), distance, evicted: indices(evicted), vacated })
}

fn can_slide(section: &Section) -> bool {
    section.kind == abi::SHT_NOTE || section.name == b".interp"
}

/// The tags of tables that nothing but the dynamic section points to.
pub const MOVABLE_TABLES: [abi::DynamicTag; 10] = [
    abi::DT_HASH,
    abi::DT_GNU_HASH,
    abi::DT_SYMTAB,
    abi::DT_STRTAB,
    abi::DT_VERSYM,
    abi::DT_VERDEF,
    abi::DT_VERNEED,
    abi::DT_RELA,
    abi::DT_JMPREL,
    abi::DT_RELR,
];

fn can_evict(image: &Image, section: &Section) -> bool {
    MOVABLE_TABLES.iter().any(|&tag| image.dynamic.address(tag) == Some(section.addr))
}
