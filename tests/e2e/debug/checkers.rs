//! The kinds of error and warning that `llvm-dwarfdump --verify` and `readelf --debug-dump` report.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use object::{Object, ObjectSection};

use crate::kit::{Elf, scratch, write};

pub type Faults = BTreeSet<String>;

/// Of a program, and of the debug files that belong to it.
pub fn faults(program: &Path) -> Faults {
    let files = [program.to_owned(), program.with_added_extension("debug"), program.with_added_extension("dwp")];
    let folders = [program.with_file_name(""), program.with_added_extension("split"), scratch("")];
    let listed = folders.iter().flat_map(|folder| folder.read_dir().into_iter().flatten());
    let split_units = listed.map(|entry| entry.unwrap().path()).filter(|path| path.extension() == Some("dwo".as_ref()));
    files.into_iter().filter(|file| file.exists()).chain(split_units).flat_map(|file| faults_of_file(&file)).collect()
}

fn faults_of_file(file: &Path) -> Faults {
    let llvm = cmd!["llvm-dwarfdump-22", "--verify", without_lexical_blocks(file)].run().text();
    assert!(llvm.contains("\nNo errors.") || llvm.contains("\nErrors detected."), "{llvm}");
    let llvm = llvm.lines().filter(|line| line.starts_with("error") || line.starts_with("warning"));
    // readelf gets to split units from their program, and cannot read them alone.
    let is_split = file.extension().is_some_and(|kind| kind == "dwo" || kind == "dwp");
    // In DWARF 4 their range lists are in the program.
    let llvm =
        llvm.filter(|line| !is_split || !line.contains("invalid range list offset") && !line.contains("Aggregated"));
    let readelf = || cmd!["sh", "-c", "readelf --debug-dump \"$0\" > /dev/null", file].run().stderr;
    let gnu = if is_split { String::new() } else { readelf() };
    let is_word = |word: &&str| !word.contains(|letter: char| letter.is_ascii_digit() || letter == '/');
    llvm.chain(gnu.lines()).map(|line| line.split(' ').filter(is_word).collect::<Vec<_>>().join(" ")).collect()
}

/// A copy in which each lexical block has the tag of an inlined call, whose ranges LLVM checks in the same way.
///
/// Its verifier loops forever at a call site in a lexical block, which gcc often writes. It gets through this copy.
fn without_lexical_blocks(file: &Path) -> PathBuf {
    const LEXICAL_BLOCK: u8 = 0x0b;
    const INLINED_SUBROUTINE: u8 = 0x1d;
    cmd!["llvm-objcopy-22", "--decompress-debug-sections", file, "unpacked"].succeeds();
    let elf = Elf::read(&scratch("unpacked"));
    let mut bytes = elf.bytes.clone();
    for section in elf.parsed().sections().filter(|section| section.name().unwrap().starts_with(".debug_abbrev")) {
        let (start, size) = section.file_range().unwrap();
        let tags = tags(&mut bytes[start as usize..][..size as usize]).into_iter();
        tags.filter(|tag| **tag == LEXICAL_BLOCK).for_each(|tag| *tag = INLINED_SUBROUTINE);
    }
    write("unpacked", bytes)
}

/// The first byte of the tag of each abbreviation.
fn tags(tables: &mut [u8]) -> Vec<&mut u8> {
    const IMPLICIT_CONST: u8 = 0x21;
    let mut numbers = tables.split_inclusive_mut(|&byte| byte < 0x80).map(|number| &mut number[0]);
    let mut tags = Vec::new();
    while numbers.any(|code| *code != 0) {
        tags.extend(numbers.next());
        let _has_children = numbers.next();
        while let Some((_name, &mut form @ 1..)) = numbers.next().zip(numbers.next()) {
            if form == IMPLICIT_CONST {
                numbers.next();
            }
        }
    }
    tags
}
