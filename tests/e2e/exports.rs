//! The dynamic symbols that name the copies are for `dladdr` alone. `named_by_dladdr.c` has the plain cases.

use std::path::Path;

use object::{Object, ObjectSection};

use crate::kit::{Elf, Program, Trial, compile, read, scratch, test_file, write};

pub fn tests() -> Vec<Trial> {
    tests![
        linkers_and_loaders_bind_to_the_exports,
        a_stripped_output_gives_back_its_tables,
        the_verifier_reads_every_table
    ]
}

fn library(flags: &str) -> Program {
    let script = write("versions", "V1 { local: old_*; new_*; };\nV2 { global: late; } V1;\n");
    compile("versioned.c", &format!("shared {flags} -Wl,--version-script={}", script.display()))
}

fn scrambled(program: &Program) -> Program {
    program.rewrite("optimize", args!["--scramble", "3", "--trap-old"])
}

/// Links a program against `linked`, and runs it on `loaded`.
fn use_with(linker: &str, linked: &Program, loaded: &Program) -> String {
    let (source, user) = (test_file("programs/versioned_user.c"), scratch("user"));
    let options = [format!("-fuse-ld={linker}"), format!("-I{}", test_file("fixtures").display())];
    assert_eq!(cmd!["gcc", source, linked.file, "-o", user].args(options).succeeds().text(), "");
    let outcome = cmd![user].env("LD_LIBRARY_PATH", loaded.file.parent().unwrap()).succeeds();
    let imports = cmd!["nm", "--dynamic", "--undefined-only", user].succeeds().stdout;
    outcome.stdout + &imports
}

fn linkers_and_loaders_bind_to_the_exports() {
    for (linker, style) in [("bfd", "gnu"), ("gold", "sysv"), ("lld", "gnu"), ("mold", "both")] {
        let original = library(&format!("{linker} -Wl,--hash-style={style}"));
        let (output, expected) = (scrambled(&original), use_with(linker, &original, &original));
        assert!(expected.contains("scale 2 at") && expected.contains("late 7 at"), "{expected}");
        assert_eq!(use_with(linker, &output, &output), expected, "with {linker}");
    }
}

fn a_stripped_output_gives_back_its_tables() {
    let original = library("stripped -Wl,--hash-style=both");
    let output = scrambled(&original);
    let stripped = output.stripped();
    assert_eq!(use_with("bfd", &stripped, &stripped), use_with("bfd", &original, &original));
    assert!(read(scrambled(&stripped).file) == read(output.file));
}

fn the_verifier_reads_every_table() {
    let original = library("-Wl,--hash-style=both");
    let output = scrambled(&original);
    let end_of = |file: &Path, name| {
        let (offset, size) = Elf::read(file).parsed().section_by_name(name).unwrap().file_range().unwrap();
        (offset + size) as usize
    };
    // From each table's end: the last duplicate's name, binding and address, its version, and its place in the chains.
    let faults = [(".dynsym", 24, 1), (".dynsym", 20, 0x30), (".dynsym", 13, 1), (".gnu.version", 2, 4)];
    for (table, distance, bits) in faults.into_iter().chain([(".gnu.hash", 4, 1), (".gnu.hash", 4, 2), (".hash", 4, 1)])
    {
        let mut bytes = read(&output.file);
        bytes[end_of(&output.file, table) - distance] ^= bits;
        hotfold!["verify", original.file, write("damaged", bytes)].fails_with("a look-up by name");
    }
}
