//! Finding a binary among the files of a recording.

use hotfold_base::Addr;
use hotfold_elf::Image;
use hotfold_formats::{Origin, SampledFile, Tally};

/// The sizes of a page that Linux uses on the supported machines.
const PAGE_SIZES: [u64; 3] = [4 << 10, 16 << 10, 64 << 10];

/// Whether `file` is `image`, which goes by these file names. Without a build id, name and size must do.
pub fn is_file_of(file: &SampledFile, image: &Image, names: &[&str]) -> bool {
    match image.build_id() {
        Some(build_id) if !file.build_id.is_empty() => file.has_build_id(build_id),
        None if !file.build_id.is_empty() => false,
        // Pre-aggregated text says nothing of the file that it is about.
        _ if file.path.is_empty() => true,
        _ => names.contains(&file.name()) && has_size_of(file, image),
    }
}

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
        Origin::File => tally.add_mapped(&file.tally, |Addr(offset)| {
            let mut segments = image.loads().iter().filter(|load| load.is_executable());
            let code = segments.find(|load| offset.wrapping_sub(load.offset) < load.file_size)?;
            Some(code.addr + (offset - code.offset))
        }),
        Origin::Symbol(name) => {
            // A kernel without symbols starts with the one that perf refers to.
            let symbol = image.symbols().into_iter().find(|symbol| symbol.name == name.as_bytes());
            let origin = symbol.map_or(image.span().start, |symbol| symbol.addr);
            tally.add_mapped(&file.tally, |Addr(distance)| Some(origin + distance));
        }
    }
    tally
}
