//! Bounds on what headers may claim, far above any real program's, so that work and memory follow the file's size.

use crate::{Error, Section, Segment, abi};

const MOST_SEGMENTS: usize = 1024;
const MOST_LOADED_SECTIONS: usize = 16_384;
/// The largest huge page.
const LARGEST_ALIGNMENT: u64 = 1 << 30;
/// How often the segments, or the sections, may describe each byte of the file on average.
const MOST_OVERLAP: u64 = 4;

pub(crate) fn check(file: &[u8], segments: &[Segment], sections: &[Section]) -> Result<(), Error> {
    let loads = || segments.iter().filter(|segment| segment.kind == abi::PT_LOAD);
    let filled = sections.iter().filter(|section| section.has_bytes());
    // Each part is known to lie inside the file, so the sums cannot overflow.
    let described = loads().map(|load| load.file_size).sum::<u64>().max(filled.map(|section| section.size).sum());
    let excess = if segments.len() > MOST_SEGMENTS {
        format!("more than {MOST_SEGMENTS} program headers")
    } else if sections.iter().filter(|section| section.is_loaded()).count() > MOST_LOADED_SECTIONS {
        format!("more than {MOST_LOADED_SECTIONS} loaded sections")
    } else if loads().any(|load| load.align > LARGEST_ALIGNMENT) {
        "a segment that is aligned to more than 1 GiB".to_owned()
    } else if described > file.len() as u64 * MOST_OVERLAP {
        "segments or sections that hold the same bytes many times over".to_owned()
    } else {
        return Ok(());
    };
    Err(Error::Unsupported(format!("it has {excess}, which is beyond hotfold's limits; it may be damaged")))
}
