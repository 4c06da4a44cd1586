//! A rewritten `ld.so` starts programs, also on the kernels that fill only its last segment with zeros.

use std::path::Path;

use crate::kit::{Program, Trial, compile, read, scratch, skip};

pub fn tests() -> Vec<Trial> {
    tests![of_glibc, of_musl, of_aarch64]
}

fn of_glibc() {
    check("/lib64/ld-linux-x86-64.so.2", "glibc");
}

fn of_musl() {
    check("/lib/ld-musl-x86_64.so.1", "musl");
}

fn of_aarch64() {
    check("/usr/aarch64-linux-gnu/lib/ld-linux-aarch64.so.1", "aarch64");
}

fn check(interpreter: &str, variant: &str) {
    if !Path::new(interpreter).exists() {
        skip(&format!("{interpreter} is not installed"));
    }
    let (installed, old_kernel) = (scratch("ld.so"), compile("old_kernel.c", ""));
    let program = compile("small.c", &format!("{variant} -Wl,--dynamic-linker={}", installed.display()));
    let run_on = |interpreter: &Program| {
        std::fs::copy(&interpreter.file, &installed).unwrap();
        assert_eq!(old_kernel.command(&[&installed]).succeeds().stdout, "0 unfilled, 0 unwritable\n");
        program.command(&["judge"]).succeeds()
    };
    let mut original = Program::existing(interpreter.into());
    original.variant = program.variant.clone();
    // Without the system's debug file, which would only cost time.
    let copy = original.sibling("copied");
    cmd!["llvm-objcopy", "-R", ".gnu_debuglink", "-R", ".note.gnu.build-id", original.file, copy.file].succeeds();
    let expected = run_on(&copy);

    let instrumented = copy.rewrite("instrument", &[]);
    let scrambled = copy.rewrite("optimize", args!["--scramble", "1"]);
    for output in [&instrumented, &scrambled, &instrumented.stripped(), &scrambled.stripped()] {
        run_on(output).assert_same_as(&expected);
    }
    let again = scrambled.stripped().rewrite("optimize", args!["--scramble", "1"]);
    assert!(read(again.file) == read(scrambled.file));
}
