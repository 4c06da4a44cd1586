//! From the mappings of a recorded file to a binary's addresses.

use hotfold_base::Addr;
use hotfold_elf::{Image, Segment};
use hotfold_formats::{Origin, SampledFile, Tally};

/// The sizes of a page that Linux uses on the supported machines.
const PAGE_SIZES: [u64; 3] = [4 << 10, 16 << 10, 64 << 10];

/// Whether the code of `image` would be mapped as that of `file` was, as far as the recording tells.
pub fn has_size_of(file: &SampledFile, image: &Image) -> bool {
    let mut segments = image.loads().iter().filter(|load| load.is_executable());
    file.mappings.is_empty()
        || segments.any(|code| {
            PAGE_SIZES.iter().any(|&page| {
                let (start, end) = (code.offset / page * page, (code.offset + code.file_size).next_multiple_of(page));
                file.mappings.contains(&(start, end - start))
            })
        })
}

/// The tally of `file`, at the link-time addresses of `image`.
pub fn linked(file: &SampledFile, image: &Image) -> Tally {
    let mut tally = Tally::default();
    match &file.origin {
        Origin::Linked => tally.add_mapped(&file.tally, Some),
        Origin::File => {
            let code = code_as_mapped(file, image);
            tally.add_mapped(&file.tally, |Addr(offset)| {
                let code = code.iter().find(|load| offset.wrapping_sub(load.offset) < load.file_size)?;
                Some(code.addr + (offset - code.offset))
            });
        }
        Origin::Symbol(name) => {
            // A kernel without symbols starts with the one that perf refers to.
            let symbol = image.symbols().into_iter().find(|symbol| symbol.name == name.as_bytes());
            let origin = symbol.map_or(image.span().start, |symbol| symbol.addr);
            tally.add_mapped(&file.tally, |Addr(distance)| Some(origin + distance));
        }
    }
    tally
}

/// The executable segments, at the offsets that they had in the file that ran. Stripping keeps a file's build id, but
/// may move its segments.
fn code_as_mapped(file: &SampledFile, image: &Image) -> Vec<Segment> {
    let code: Vec<_> = image.loads().iter().copied().filter(Segment::is_executable).collect();
    let as_mapped = |page: u64| {
        let moved = code.iter().zip(&file.mappings).map(|(load, &(start, length))| {
            let fits = (load.offset % page + load.file_size).next_multiple_of(page) == length;
            Some(Segment { offset: start.checked_add(load.offset % page)?, ..*load }).filter(|_| fits)
        });
        moved.collect::<Option<Vec<_>>>().filter(|_| file.mappings.len() == code.len())
    };
    PAGE_SIZES.into_iter().find_map(as_mapped).unwrap_or(code)
}
