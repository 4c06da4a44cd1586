//! Files that no linker would write, or that carry more than their bytes.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};

use crate::kit::{Program, Trial, compile, read, scratch, skip, write};

pub fn tests() -> Vec<Trial> {
    tests![
        no_section_headers,
        bytes_after_the_image,
        a_bss_that_puts_copies_out_of_reach,
        set_uid_bits,
        file_capabilities,
        a_link_as_the_output,
        a_device_as_the_output,
        a_file_that_patchelf_edited,
        a_file_of_debug_information,
        text_relocations,
    ]
}

fn scramble(program: &Program, output: &Program) -> crate::kit::Cmd {
    hotfold!["optimize", program.file, "--scramble", "1", "--trap-old", "-o", output.file]
}

/// Expects a working output, and a warning with these words.
#[track_caller]
fn assert_warns(program: &Program, words: &str) -> Program {
    let output = program.sibling("scrambled");
    let outcome = scramble(program, &output).succeeds();
    assert!(outcome.stderr.contains(words), "no word of {words:?} from {outcome}");
    output.assert_runs_like(program, &["judge"]);
    output
}

fn no_section_headers() {
    let program = compile("small.c", "");
    cmd!["llvm-objcopy", "--strip-sections", program.file].succeeds();
    scramble(&program, &program.sibling("out")).fails_with("section headers");
}

fn bytes_after_the_image() {
    let program = compile("self_extracting.c", "");
    write(&program.file, [read(&program.file), b"a payload, and its footer".into()].concat());
    assert_warns(&program, "25 bytes");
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
