//! Bad input gets a message that names the cause, a failing status, and no output file.

use std::path::Path;

use crate::kit::{Cmd, Trial, compile, read, scratch, test_file, write};

pub fn tests() -> Vec<Trial> {
    tests![
        a_file_that_is_missing_or_not_elf,
        a_truncated_file,
        a_file_for_another_machine,
        an_object_file,
        a_header_that_claims_an_absurd_size,
        a_profile_that_is_missing_empty_or_unknown,
        a_truncated_profile,
        a_profile_of_another_program,
        a_training_command_that_fails,
        a_training_command_that_never_runs_the_program,
        an_output_that_cannot_be_written,
        wrong_usage,
    ]
}

/// Runs a command whose output is `out/program`, and expects it to leave nothing in that folder.
#[track_caller]
fn assert_refused(command: Cmd, causes: &[&str]) {
    let folder = scratch("out/program").with_file_name("");
    let outcome = command.fails_with(causes[0]);
    assert!(causes.iter().all(|cause| outcome.complains_of(cause)), "no {causes:?} in {outcome}");
    let left: Vec<_> = folder.read_dir().unwrap().collect();
    assert!(left.is_empty(), "{left:?} is left by {outcome}");
}

#[track_caller]
fn assert_binary_refused(binary: &Path, cause: &str) {
    let causes = [cause, binary.file_name().unwrap().to_str().unwrap()];
    assert_refused(hotfold!["instrument", binary, "-o", "out/program"], &causes);
    assert_refused(hotfold!["optimize", binary, "--scramble", "1", "-o", "out/program"], &causes);
    assert_refused(hotfold!["tune", binary, "-o", "out/program", "--", "{}"], &causes);
}

#[track_caller]
fn assert_profile_refused(binary: &Path, profile: &Path, causes: &[&str]) {
    assert_refused(hotfold!["optimize", binary, "-p", profile, "-o", "out/program"], causes);
}

fn patched(bytes: &[u8], offset: usize, patch: &[u8]) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    bytes[offset..][..patch.len()].copy_from_slice(patch);
    bytes
}

fn a_file_that_is_missing_or_not_elf() {
    assert_binary_refused(&scratch("absent"), "no such file");
    assert_binary_refused(&write("nothing", ""), "not an ELF file");
    assert_binary_refused(&write("wrapper", "#!/bin/sh\nexec true\n"), "not an ELF file");
    assert_binary_refused(&test_file("programs"), "not a regular file");
}

fn a_truncated_file() {
    let whole = read(compile("small.c", "").file);
    for length in [20, 100, 2000, whole.len() / 2, whole.len() - 1] {
        assert_binary_refused(&write("partial", &whole[..length]), "truncated");
    }
}

fn a_file_for_another_machine() {
    let whole = read(compile("small.c", "").file);
    assert_binary_refused(&write("foreign", patched(&whole, 18, &[243, 0])), "RISC-V");
    assert_binary_refused(&write("foreign", patched(&whole, 4, &[1])), "32-bit");
    assert_binary_refused(&write("foreign", patched(&whole, 5, &[2])), "big-endian");
}

fn an_object_file() {
    assert_binary_refused(&compile("small.c", "-c").file, "object file");
}

fn a_header_that_claims_an_absurd_size() {
    let whole = read(compile("small.c", "").file);
    let word = |offset: usize| u64::from_le_bytes(whole[offset..][..8].try_into().unwrap()) as usize;
    let (segments, sections) = (word(32), word(40));
    let load = (segments..).step_by(56).find(|&header| whole[header] == 1).unwrap();
    let absurd = (1_u64 << 62).to_le_bytes();
    let fields = [(32, &absurd[..]), (56, &[0xfe, 0xff]), (load + 32, &absurd), (load + 40, &absurd)];
    for (offset, patch) in fields.into_iter().chain([(60, &[0xfe, 0xfe][..]), (sections + 64 + 32, &absurd)]) {
        assert_binary_refused(&write(format!("absurd-at-{offset}"), patched(&whole, offset, patch)), "absurd-at");
    }
}

fn a_profile_that_is_missing_empty_or_unknown() {
    let program = compile("small.c", "").file;
    assert_profile_refused(&program, &scratch("absent"), &["no such file", "absent"]);
    assert_profile_refused(&program, &write("nothing", ""), &["empty", "nothing"]);
    assert_profile_refused(&program, &write("zeros.fdata", "1 main 0 1 collatz 0 0 0\n"), &["empty"]);
    assert_profile_refused(&program, &write("prose", "Dear diary,\n"), &["prose"]);
    assert_profile_refused(&program, &scratch("folder/none").with_file_name(""), &["folder"]);
}

fn a_truncated_profile() {
    let program = compile("small.c", "");
    let (counts, native) = (program.train(&[]), scratch("native"));
    hotfold!["convert", program.file, "-p", counts, "-o", native].succeeds();
    for whole in [read(counts), read(native)] {
        for length in [12, 40, 100] {
            assert_profile_refused(&program.file, &write("partial", &whole[..length]), &["partial"]);
        }
    }
}

fn a_profile_of_another_program() {
    let (program, other) = (compile("small.c", "").file, compile("workload.cc", ""));
    let (counts, fdata) = (other.train(&[]), scratch("other.fdata"));
    hotfold!["convert", other.file, "-p", counts, "-o", fdata, "--format", "fdata"].succeeds();
    for profile in [counts, fdata] {
        assert_profile_refused(&program, &profile, &["another program"]);
    }
}

fn a_training_command_that_fails() {
    let program = compile("life_cycle.c", "").file;
    let tune = || hotfold!["tune", program, "-o", "out/program", "--"];
    assert_refused(tune().args(["sh", "-c", "{} return; exit 37"]), &["training", "37"]);
    assert_refused(tune().args(["{}", "crash"]), &["training", "signal"]);
    assert_refused(tune().args(["./absent", "{}"]), &["absent"]);
}

fn a_training_command_that_never_runs_the_program() {
    let program = compile("small.c", "").file;
    assert_refused(hotfold!["tune", program, "-o", "out/program", "--", "true", "{}"], &["never ran"]);
}

fn an_output_that_cannot_be_written() {
    let program = compile("small.c", "").file;
    assert_refused(hotfold!["instrument", program, "-o", "out/no/such/folder"], &["out/no/such"]);
    assert_refused(hotfold!["instrument", program, "-o", "out"], &["out", "not a regular file"]);
}

fn wrong_usage() {
    let program = compile("small.c", "").file;
    let commands = [
        hotfold!["fold"],
        hotfold!["instrument", program],
        hotfold!["optimize", program, "-o", "out"],
        hotfold!["optimize", program, "--scramble", "many", "-o", "out"],
        hotfold!["optimize", program, "-p", "counts", "--trap-old", "-o", "out"],
        hotfold!["tune", program, "-o", "out"],
    ];
    for outcome in commands.map(Cmd::run) {
        assert!(outcome.status.code() == Some(2) && !outcome.stderr.is_empty(), "{outcome}");
    }
}
