//! Code that keys on its own addresses is pinned, in stripped files too, and the C around it still moves.

use std::path::{Path, PathBuf};

use crate::kit::{Elf, Program, Trial, Variant, compile, inspect, number, read, require, scratch, test_file, write};

pub fn tests() -> Vec<Trial> {
    tests![go, go_with_c, ocaml, haskell, stack_maps, a_kept_range, the_c_library_and_the_unwinder]
}

/// Rewrites a program in every way, with and without its symbols, and expects pins for `reason` beside moved code.
fn check(file: PathBuf, reason: &str, args: &[&str]) {
    let original = Program::existing(file);
    for program in [original.stripped(), original] {
        let scrambled = program.rewrite("optimize", args!["--scramble", "1", "--trap-old"]);
        scrambled.assert_runs_like(&program, args);
        program.tuned(args).assert_runs_like(&program, args);
        assert_pinned(&scrambled, reason);
    }
}

#[track_caller]
fn assert_pinned(output: &Program, reason: &str) {
    let report = inspect(&output.file);
    let pinned = report["functions"]["pinned"].as_object().unwrap();
    assert!(pinned.contains_key(reason), "no pin for {reason}: {report:#}");
    assert!(number(&report, "functions.moved") >= 2.0, "{report:#}");
}

fn build_go(options: &[&str]) -> PathBuf {
    let cache = Path::new(env!("CARGO_TARGET_TMPDIR")).join("go-cache");
    let build = cmd!["go", "build", "-o", "collector"].args(options).arg(test_file("programs/collector.go"));
    build.env("GOCACHE", cache).env("GOPATH", scratch("go")).succeeds();
    scratch("collector")
}

fn go() {
    let program = Program::existing(build_go(&[]));
    for program in [program.stripped(), program] {
        hotfold!["instrument", program.file, "-o", "out"].fails_with("Go code");
        program.rewrite("optimize", args!["--scramble", "1", "--trap-old"]).assert_runs_like(&program, &[]);
    }
}

fn go_with_c() {
    check(build_go(&["-ldflags=-linkmode=external"]), "go", &[]);
}

fn ocaml() {
    let source = write("collector.ml", read(test_file("programs/collector.ml")));
    // Without exported symbols, nothing in the stripped file has a name.
    cmd!["ocamlopt", source, "-ccopt", "-Wl,--no-export-dynamic", "-o", "collector"].succeeds();
    check(scratch("collector"), "ocaml", &[]);
}

/// Debian's shellcheck is a stripped program from GHC.
fn haskell() {
    let program = Program::existing(require("shellcheck"));
    let script = write("script.sh", "#!/bin/sh\necho \"$1\" | while read -r line; do echo \"$line\"; done\n");
    let scrambled = program.rewrite("optimize", args!["--scramble", "1", "--trap-old"]);
    scrambled.assert_runs_like(&program, &[script.to_str().unwrap()]);
    assert_pinned(&scrambled, "ghc");
}

fn stack_maps() {
    let sources = ["stack_maps.c", "stack_maps.ll"].map(|name| test_file("programs").join(name));
    check(Program::build(&sources, &Variant::parse("clang nopie -Wno-override-module")).file, "stack-map", &[]);
}

fn a_kept_range() {
    let program = compile("small.c", "stripped");
    let (linked, counts) = (Elf::read(&program.linked), program.train(&[]));
    let body = linked.symbol("collatz");
    // Any overlap keeps the whole function.
    let range = format!("{:#x}-{:#x}", body.start + 8, body.start + 9);
    for (subcommand, options) in [("instrument", &[] as &[_]), ("optimize", args!["-p", counts])] {
        let output = program.rewrite(subcommand, &[options, args!["--keep", range]].concat());
        output.assert_runs_like(&program, &["judge"]);
        assert!(Elf::read(&output.file).loaded(body.clone()) == linked.loaded(body.clone()), "{subcommand} changed it");
    }
    hotfold!["instrument", program.file, "--keep", "0x7000000-0x7000001", "-o", "out"].fails_with("no code");
}

/// Signal trampolines, the unwinder's own frames, cancellation, and much hand-written assembly.
fn the_c_library_and_the_unwinder() {
    let folder = scratch("libraries/any").with_file_name("");
    for name in ["libc.so.6", "libstdc++.so.6", "libgcc_s.so.1"] {
        let library = cmd!["gcc", format!("-print-file-name={name}")].succeeds().stdout;
        hotfold!["optimize", library.trim(), "--scramble", "1", "--trap-old", "-o", folder.join(name)].succeeds();
    }
    let fixtures = [
        ("any/exceptions.cc", "-std=c++14"),
        ("any/cleanups.c", "-fexceptions"),
        ("any/non_local_jumps.c", ""),
        ("x86_64/unwind_everywhere.c", ""),
        ("x86_64/unwind_rules.cc", "-fnon-call-exceptions"),
    ];
    for (fixture, flags) in fixtures {
        let program = compile(test_file("fixtures").join(fixture), flags);
        let expected = program.command(&["judge"]).succeeds();
        program.command(&["judge"]).env("LD_LIBRARY_PATH", &folder).run().assert_same_as(&expected);
    }
}
