//! The update of debug information, and the way back, on a mutated debug file of an intact program.
#![no_main]

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use hotfold_debug::{Changes, Output, Paths, original_sections, update};
use hotfold_elf::Image;
use hotfold_elf::write::Unloaded;
use hotfold_records::{AddressMap, StoredMap};

/// The path of each original, its contents, and those of its output.
static PROGRAMS: LazyLock<Vec<(PathBuf, Vec<u8>, Vec<u8>)>> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus/debugged");
    let read = |path: PathBuf| {
        let (original, output) = (std::fs::read(&path).ok()?, std::fs::read(path.with_extension("out")).ok()?);
        Some((path, original, output))
    };
    (0..).map_while(|number| read(folder.join(number.to_string()))).collect()
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    assert!(!PROGRAMS.is_empty(), "run fuzz/seed first");
    let Ok(mut sections) = Unloaded::all(bytes) else { return };
    sections.retain(|section| section.header.is_debug() && section.header.has_bytes());
    // The padding of the ELF header chooses the program.
    let (path, original, output) = &PROGRAMS[usize::from(bytes[15]) % PROGRAMS.len()];
    let (original, output) = (Image::parse(original).unwrap(), Image::parse(output).unwrap());
    let map = StoredMap::parse(output.contents(output.section(AddressMap::SECTION).unwrap())).unwrap();
    let paths = Paths { input: path, split_units: Path::new("/split") };
    let output = Output { image: &output, map: &map.view(), changes: &Changes::default() };
    if let Ok(updated) = update(sections, &original, paths, output, &mut drop) {
        drop(original_sections(updated.sections));
    }
});
