//! Debug files, side tables, and the commands that speak of source lines and crashes.

use super::debuggers::gdb;
use super::symbolizers::assert_same_positions;
use super::{debuggee, line, scrambled};
use crate::kit::{Elf, Program, Trial, read, read_text, scratch, test_file, write};

pub fn tests() -> Vec<Trial> {
    tests![
        a_debug_file_gets_a_successor,
        a_debug_file_of_another_build_is_not_used,
        what_dwz_has_shrunk_can_grow,
        damaged_information_is_left_out,
        sframe_describes_the_copies,
        a_stripped_output_translates,
        clang_lays_out_a_branch_by_the_exported_profile,
    ]
}

/// A stripped copy, whose debug link names a file beside it that is made from `debug`.
fn shipped(program: &Program, debug: &Program) -> Program {
    let stripped = program.stripped();
    let file = stripped.file.with_extension("dbg");
    cmd!["objcopy", "--only-keep-debug", "--compress-debug-sections", debug.file, file].succeeds();
    cmd!["objcopy", "--add-gnu-debuglink", file, stripped.file].succeeds();
    stripped
}

fn a_debug_file_gets_a_successor() {
    let program = debuggee("-g");
    let shipped = shipped(&program, &program);
    let tuned = shipped.tuned(&["train"]);
    assert!(Elf::read(&tuned.file).symbols("work").is_empty(), "the output is not stripped");
    assert!(!Elf::read(&tuned.file.with_extension("debug")).symbols("work.cold").is_empty());
    assert_same_positions(&shipped, &tuned.file);
    let lines = gdb(&tuned, &["break report", "run judge", "bt"]);
    assert!(
        lines.iter().any(|text| text.starts_with("#1") && text.ends_with(&format!(":{}", line("rare")))),
        "{lines:#?}"
    );
    assert!(read(scrambled(&tuned).file) == read(scrambled(&shipped).file));
}

fn a_debug_file_of_another_build_is_not_used() {
    let shipped = shipped(&debuggee("-g"), &debuggee("-g -O1"));
    let output = scratch("out");
    let said = hotfold!["optimize", shipped.file, "--scramble", "1", "-o", output].succeeds().stderr;
    assert!(said.contains("debuggee.dbg was not found"), "{said}");
    assert!(!cmd!["readelf", "-S", output].succeeds().stdout.contains("debug"));
}

fn what_dwz_has_shrunk_can_grow() {
    let program = debuggee("-g");
    cmd!["dwz", program.file].succeeds();
    assert_same_positions(&program, &scrambled(&program).file);
}

fn damaged_information_is_left_out() {
    let (program, output) = (debuggee("-g"), scratch("out"));
    write("junk", [0x7f; 64]);
    cmd!["objcopy", "--update-section", ".debug_abbrev=junk", program.file].succeeds();
    let said = hotfold!["optimize", program.file, "--scramble", "1", "-o", output].succeeds().stderr;
    assert!(said.contains("it gets no debug information"), "{said}");
    assert!(!cmd!["readelf", "-S", output].succeeds().stdout.contains("debug"));
}

/// Each row of a copy has the rule that its original has, and each function has all its old rules.
fn sframe_describes_the_copies() {
    let program = debuggee("-Wa,--gsframe");
    let tuned = program.tuned(&["train"]);
    let rows = |program: &Program| {
        let text = cmd!["readelf", "--sframe", program.file].succeeds().stdout;
        let rows = text.lines().filter_map(|line| line.trim().split_once(' '));
        rows.filter_map(|(addr, rule)| Some((u64::from_str_radix(addr, 16).ok()?, rule.to_owned()))).collect::<Vec<_>>()
    };
    let (old, new, copy) = (rows(&program), rows(&tuned), Elf::read(&tuned.file).symbol("work"));
    assert_eq!(new[..old.len()], old);
    assert!(new.iter().filter(|row| copy.contains(&row.0)).count() > 2, "{new:#?}");
    for (addr, rule) in new.iter().filter(|row| copy.contains(&row.0)) {
        let frames = hotfold!["translate", tuned.file, format!("{addr:x}")].succeeds().stdout;
        let original = u64::from_str_radix(&frames.split_whitespace().last().unwrap()[2..], 16).unwrap();
        assert_eq!(&old.iter().rfind(|row| row.0 <= original).unwrap().1, rule);
    }
    tuned.assert_runs_like(&program, &["judge"]);
}

fn a_stripped_output_translates() {
    let program = debuggee("");
    let tuned = program.tuned(&["train"]);
    let [old, new] = [&program, &tuned].map(|program| Elf::read(&program.file).symbol("work").start);
    let said = hotfold!["translate", tuned.stripped().file, format!("{new:#x}"), format!("{old:x}")].succeeds();
    assert_eq!(said.stdout, format!("{old:#x}\n{old:#x}\n"));
    hotfold!["translate", program.file, "10"].fails_with("did not write");
}

fn clang_lays_out_a_branch_by_the_exported_profile() {
    let flags = ["-O2", "-gline-tables-only", "-fdebug-info-for-profiling"];
    let (program, profile) = (debuggee(&format!("clang {}", flags.join(" "))), scratch("app.prof"));
    hotfold!["convert", program.file, "-p", program.train(&["train"]), "--format", "llvm-sample", "-o", profile]
        .succeeds();
    let text = read_text(&profile);
    let work = text.split_once("\nwork:").unwrap().1;
    assert!(work.contains(":6000\n") && work.contains(" 2: 6000 debuggee_scale:6000\n"), "{text}");
    assert!(work.contains(" 5: 0\n") && work.contains(": note:"), "{text}");

    let rare_call_is_last = |options: &[String]| {
        let compiled =
            cmd!["clang", "-S", "-o-", test_file("programs/debuggee.c")].args(flags).args(options).succeeds();
        assert_eq!(compiled.stderr, "");
        let body = compiled.stdout.split_once("\nwork:").unwrap().1;
        body.find("\treport").unwrap() > body.find("\tret").unwrap()
    };
    assert!(!rare_call_is_last(&[]) && rare_call_is_last(&[format!("-fprofile-sample-use={}", profile.display())]));

    let bare = debuggee("");
    hotfold!["convert", bare.file, "-p", bare.train(&["train"]), "--format", "llvm-sample", "-o", profile]
        .fails_with("-g");
}
