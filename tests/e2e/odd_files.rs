//! Files that no linker would write, or that carry more than their bytes.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};

use object::{Object, ObjectSection};

use crate::kit::{Elf, HOTFOLD, Program, Trial, compile, inspect, number, read, scratch, skip, test_file, write};

pub fn tests() -> Vec<Trial> {
    tests![
        no_section_headers,
        payloads_that_may_move,
        payloads_that_may_not,
        a_payload_survives_debug_information_and_a_second_rewrite,
        a_section_that_is_found_by_its_offset,
        stored_hashes,
        privileges_that_cannot_be_given,
        functions_split_into_sections,
        a_bss_that_puts_copies_out_of_reach,
        set_uid_bits,
        file_capabilities,
        a_link_as_the_output,
        a_device_as_the_output,
        a_file_that_patchelf_edited,
        a_file_of_debug_information,
        text_relocations,
        a_program_for_gprof,
    ]
}

fn scramble(program: &Program, output: &Program) -> crate::kit::Cmd {
    hotfold!["optimize", program.file, "--scramble", "1", "--trap-old", "-o", output.file]
}

/// Expects a refusal with these words that names `--force`, and with that option an output and a warning.
#[track_caller]
fn assert_needs_force(program: &Program, words: &str) {
    let output = program.sibling("out");
    let refusal = scramble(program, &output).fails_with(words);
    assert!(refusal.stderr.contains("--force") && !output.file.exists(), "{refusal}");
    let forced = scramble(program, &output).arg("--force").succeeds();
    assert!(forced.stderr.contains(words) && output.file.exists(), "{forced}");
}

/// A copy of `program` with other contents.
fn edited(program: &Program, edit: impl FnOnce(&mut Vec<u8>)) -> Program {
    let (copy, mut bytes) = (program.sibling("edited"), read(&program.file));
    edit(&mut bytes);
    fs::copy(&program.file, &copy.file).unwrap();
    write(&copy.file, bytes);
    copy
}

fn followed_by(program: &Program, parts: &[&[u8]]) -> Program {
    edited(program, |bytes| bytes.extend(parts.concat()))
}

fn no_section_headers() {
    let program = compile("small.c", "");
    cmd!["llvm-objcopy", "--strip-sections", program.file].succeeds();
    scramble(&program, &program.sibling("out")).fails_with("section headers");
}

fn payloads_that_may_move() {
    let program = compile("self_extracting.c", "");
    let size = read(&program.file).len() as u64;
    let appimage = edited(&program, |bytes| bytes[8..11].copy_from_slice(b"AI\x02"));
    let bundles = [
        followed_by(&program, &[b"a payload, and its footer"]),
        followed_by(&program, &[b"\x01\x02 and its length", &17u64.to_le_bytes()]),
        followed_by(&program, &[b"\x1f\x8b\x08 as gzip starts"]),
        followed_by(&appimage, &[b"\x01 a file system"]),
        followed_by(&program, &[b"\x01 modules", b"MEI\x0c\x0b\x0a\x0b\x0e", &[b'p'; 80]]),
        followed_by(&program, &[b"\x01 scripts\n---- Bun! ----\n", &(size + 33).to_le_bytes()]),
    ];
    for bundle in bundles {
        let output = bundle.sibling("out");
        assert!(!scramble(&bundle, &output).succeeds().stderr.contains("warning"));
        output.assert_runs_like(&bundle, &[]);
    }
}

fn payloads_that_may_not() {
    let program = compile("self_extracting.c", "");
    let (image, by_offset) = (read(&program.file), "an offset from the file's start");
    let size = image.len() as u64;
    for offset in [&size.to_le_bytes()[..], &(size as u32).to_be_bytes(), size.to_string().as_bytes()] {
        assert_needs_force(&followed_by(&program, &[b"some text ", offset]), by_offset);
    }
    let (index, length) = ((size + 5).to_le_bytes(), 10u64.to_le_bytes());
    assert_needs_force(&followed_by(&program, &[b"data,index", &index, &length]), by_offset);
    let at = image.windows(14).position(|bytes| bytes == b"/proc/self/exe").unwrap();
    let knows_it = edited(&program, |bytes| bytes[at..at + 8].copy_from_slice(&size.to_le_bytes()));
    assert_needs_force(&followed_by(&knows_it, &[b"some text"]), by_offset);
    assert_needs_force(&followed_by(&program, &[b"\x9c\xe1\x77\x42\xd0\x5b\xaa\x13"]), "an unknown format");
    assert_needs_force(&followed_by(&program, &[b"~Module signature appended~\n"]), "are a signature");
}

fn a_payload_survives_debug_information_and_a_second_rewrite() {
    let program = followed_by(&compile("self_extracting.c", "-g"), &[b"a payload, and its footer"]);
    let once = program.rewrite("optimize", args!["--scramble", "1"]);
    let twice = once.rewrite("optimize", args!["--scramble", "1"]);
    twice.assert_runs_like(&program, &[]);
    assert!(read(&once.file) == read(&twice.file));
    assert_eq!(read(&once.file).len() % 4096, read(&program.file).len() % 4096, "a program may map its payload");
}

fn a_section_that_is_found_by_its_offset() {
    let program = compile("small.c", "");
    let contents = format!("assets={}", write("assets", "a place for an offset").display());
    cmd!["objcopy", "--add-section", contents, program.file].succeeds();
    scramble(&program, &program.sibling("out")).succeeds();
    let (offset, _) = Elf::read(&program.file).parsed().section_by_name("assets").unwrap().file_range().unwrap();
    let knows_it = edited(&program, |bytes| bytes[offset as usize..][..8].copy_from_slice(&offset.to_le_bytes()));
    assert_needs_force(&knows_it, "offset of its section assets");
}

fn stored_hashes() {
    let program = compile("small.c", "");
    let copy = edited(&program, |_| {});
    write(copy.file.with_file_name("small.sha256"), "of a download, which the program does not read");
    scramble(&copy, &copy.sibling("out")).succeeds();
    write(copy.file.with_file_name(".small.hmac"), "0123");
    assert_needs_force(&copy, ".small.hmac");
    hotfold!["instrument", copy.file, "-o", "counting"].fails_with("--force");
    hotfold!["tune", copy.file, "-o", "tuned", "--", "{}"].fails_with("--force");
    hotfold!["tune", copy.file, "--force", "-o", "tuned", "--", "{}"].succeeds();

    let digest = cmd!["sha256sum", program.file].succeeds().stdout;
    let signed = followed_by(&program, &[&digest.as_bytes()[..64], &64u64.to_le_bytes()]);
    assert_needs_force(&signed, "stored in the bytes after");
    for (declaration, place) in [
        (r#"__attribute__((section(".checksum"))) long value = 7;"#, "its section .checksum"),
        (r#"long expected_crc = 7; char path[] = "/proc/self/exe";"#, "its variable expected_crc"),
    ] {
        assert_needs_force(&compile(write("guarded.c", format!("{declaration}\nint main(void) {{}}\n")), ""), place);
    }
}

/// In a user namespace that maps no user, a file can be given neither an owner nor capabilities.
fn privileges_that_cannot_be_given() {
    if !cmd!["unshare", "--user", "true"].run().status.success() {
        skip("user namespaces are not available");
    }
    let program = compile("small.c", "");
    fs::set_permissions(&program.file, Permissions::from_mode(0o4755)).unwrap();
    let unprivileged = || cmd!["unshare", "--user", HOTFOLD, "instrument", program.file, "-o", "out"];
    assert!(unprivileged().fails_with("cannot give the output its set-uid bit").stderr.contains("--force"));
    unprivileged().arg("--force").succeeds();
    assert_eq!(scratch("out").metadata().unwrap().permissions().mode() & 0o7777, 0o755);
}

/// Older versions of clang get the exception tables of such a position-independent program wrong.
fn functions_split_into_sections() {
    let (source, program) = (test_file("fixtures/any/split_into_sections.cc"), Program::existing(scratch("split")));
    let flags = ["-O2", "-fbasic-block-sections=all", &format!("-I{}", test_file("fixtures").display())];
    cmd!["clang++-22", source, "-o", program.file].args(flags).succeeds();
    let (tuned, scrambled) = (program.tuned(&["train"]), program.sibling("scrambled"));
    scramble(&program, &scrambled).succeeds();
    tuned.assert_runs_like(&program, &["judge"]);
    scrambled.assert_runs_like(&program, &["judge"]);
    assert!(number(&inspect(&tuned.file), "coverage") > 0.9);
}

fn a_bss_that_puts_copies_out_of_reach() {
    let source = write("huge.c", "char huge[3ul << 30];\nint main(int n) { return huge[(long)n << 31]; }\n");
    let program = compile(source, "-mcmodel=medium");
    scramble(&program, &program.sibling("out")).fails_with("cannot reach");
}

fn set_uid_bits() {
    let program = compile("small.c", "");
    fs::set_permissions(&program.file, Permissions::from_mode(0o6755)).unwrap();
    let mode = |program: &Program| program.file.metadata().unwrap().permissions().mode() & 0o7777;
    assert_eq!(mode(&program.rewrite("instrument", &[])), 0o6755);
}

fn file_capabilities() {
    let program = compile("small.c", "");
    if !cmd!["setcap", "cap_net_raw=p", program.file].run().status.success() {
        skip("file capabilities cannot be set here");
    }
    let output = program.rewrite("instrument", &[]);
    assert!(cmd!["getcap", output.file].succeeds().stdout.ends_with(" cap_net_raw=p\n"));
}

/// Libraries are mostly named through links, which must go on working.
fn a_link_as_the_output() {
    let program = compile("small.c", "");
    let (target, link) = (write("target", "old"), scratch("link"));
    symlink("target", &link).unwrap();
    hotfold!["instrument", program.file, "-o", link].succeeds();
    assert!(link.is_symlink() && read(target).starts_with(b"\x7fELF"));
}

/// A rename over `/dev/null` would replace it, so the same is tried on a pipe.
fn a_device_as_the_output() {
    cmd!["mkfifo", "pipe"].succeeds();
    hotfold!["instrument", compile("small.c", "").file, "-o", "pipe"].fails_with("regular file");
    hotfold!["instrument", "pipe", "-o", "out"].fails_with("regular file");
    assert!(!scratch("pipe").is_file());
}

fn a_file_that_patchelf_edited() {
    for variant in ["pie", "nopie", "shared"] {
        let program = compile("workload.cc", variant);
        cmd!["patchelf", "--set-rpath", "/opt/a/path/that/needs/a/larger/string/table", program.file].succeeds();
        program.tuned(&[]).assert_runs_like(&program, &["judge"]);
    }
}

fn a_file_of_debug_information() {
    let program = compile("small.c", "-g");
    cmd!["objcopy", "--only-keep-debug", program.file].succeeds();
    scramble(&program, &program.sibling("out")).fails_with("only debug information");
}

/// The loader writes into the old instruction, and would not into a copy.
fn text_relocations() {
    let program = compile("small.c", "shared -fno-pic -mcmodel=large -fno-asynchronous-unwind-tables -Wl,-z,notext");
    let output = program.sibling("scrambled");
    scramble(&program, &output).succeeds();
    output.assert_runs_like(&program, &["judge"]);
}

fn a_program_for_gprof() {
    let program = compile("small.c", "pie stripped -pg");
    hotfold!["instrument", program.file, "-o", "out"].fails_with("linked with -pg");
    for program in [program, compile("small.c", "static -pg")] {
        let scrambled = program.rewrite("optimize", args!["--scramble", "1"]);
        assert_eq!(number(&inspect(&scrambled.file), "functions.moved"), 0.0);
    }
}
