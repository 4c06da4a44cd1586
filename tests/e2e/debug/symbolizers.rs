//! Symbolizers and checkers, on each form of debug information that compilers and linkers write.

use std::path::Path;

use super::checkers::{Faults, faults};
use super::debuggers::gdb;
use super::positions::assert_same_positions;
use super::{debuggee, scrambled};
use crate::kit::{Program, Trial, Variant, compile, read, test_file, trial, write};

const FORMS: [&str; 17] = [
    "gcc -g",
    "gcc -g3 -gdwarf-4 -gpubnames -fdebug-types-section -ffunction-sections -Wl,--gc-sections",
    "gcc -g3 -gdwarf-3",
    "gcc -gdwarf-2",
    "gcc -g -O0 nopie",
    "gcc -g -flto -gz=zlib",
    "gcc -g -gdwarf64",
    "gcc -g -Wl,--compress-debug-sections=zstd",
    "gcc gold -gdwarf-4 -Wl,--gdb-index",
    "gcc -g -gsplit-dwarf",
    "gcc aarch64 -g",
    "clang -g -gpubnames",
    "clang lld -gdwarf-4 -ffunction-sections",
    "clang lld -g -flto=thin",
    "clang lld -g -gsplit-dwarf",
    "clang lld -gdwarf-4 -gsplit-dwarf",
    "clang lld aarch64 -g",
];
const CXX_FORMS: [&str; 3] = ["gcc -g", "gcc -gdwarf-3", "clang -g"];

pub fn tests() -> Vec<Trial> {
    let name = |form| format!("debug::symbolizers::{form}");
    let c = FORMS.map(|form| trial(name(form.to_owned()), move || check_rewrites(&debuggee(form))));
    let cxx =
        CXX_FORMS.map(|form| trial(name(format!("C++ {form}")), move || check_rewrites(&compile("workload.cc", form))));
    let large = tests![a_program_of_your_choice].into_iter().map(|trial| trial.with_ignored_flag(true));
    let others = tests![
        a_package_gets_a_successor,
        type_units_are_kept_and_indexed,
        each_callee_of_a_call_has_its_frame,
        functions_folded_across_units_keep_their_lines,
        a_rust_panic_prints_the_same_backtrace
    ];
    c.into_iter().chain(cxx).chain(others).chain(large).collect()
}

fn each_callee_of_a_call_has_its_frame() {
    let program = compile("several_callees.c", "gcc -g");
    check(&program, &program.tuned(&[]).file, &faults(&program.file));
}

/// Given many addresses, `addr2line` asks any unit that it has read before, and whose line table covers the next.
fn functions_folded_across_units_keep_their_lines() {
    let source = test_file("programs/twin_units.c");
    let other = write("other.c", format!("#define OTHER_UNIT\n#include {source:?}\n"));
    let program = Program::build(&[source, other], &Variant::parse("gcc -g"));
    for args in [&[][..], &["other"]] {
        check(&program, &program.tuned(args).file, &faults(&program.file));
    }
}

fn a_package_gets_a_successor() {
    for version in ["-gdwarf-4", "-gdwarf-5"] {
        check_package(&compile(
            "typed.cc",
            &format!("clang lld {version} -gsplit-dwarf -fdebug-types-section -gpubnames"),
        ));
    }
}

fn check_package(program: &Program) {
    cmd!["llvm-dwp-22", "-e", program.file, "-o", program.file.with_added_extension("dwp")].succeeds();
    for output in [program.tuned(&["train"]), scrambled(program)] {
        assert!(
            output.file.with_added_extension("dwp").exists() && !output.file.with_added_extension("split").exists()
        );
        check(program, &output.file, &faults(&program.file));
        let types = cmd!["llvm-dwarfdump-22", "--debug-tu-index", output.file.with_added_extension("dwp")].succeeds();
        assert!(types.stdout.contains("units = 2"), "{}", types.stdout);
    }
}

fn type_units_are_kept_and_indexed() {
    for form in ["gcc -gdwarf-4 -gsplit-dwarf", "clang -g -gsplit-dwarf -gpubnames", "clang -g -gpubnames"] {
        let program = compile("typed.cc", &format!("{form} -fdebug-types-section"));
        let tuned = program.sibling("out");
        let said =
            hotfold!["-q", "optimize", program.file, "-p", program.train(&[]), "-o", tuned.file].succeeds().stderr;
        assert_eq!(said, "");
        check(&program, &tuned.file, &faults(&program.file));
        let shown = gdb(&tuned, &["break area", "run x", "print *box"]).pop();
        assert_eq!(shown.unwrap(), "$1 = {low = {x = 2, y = 2}, high = {x = 3, y = 8}}", "{form}");
    }
}

fn a_rust_panic_prints_the_same_backtrace() {
    let source = "#[inline(always)] fn inner(n: usize) -> usize { [1, 2][n] }
        #[inline(never)] fn outer(n: usize) -> usize { inner(n + 5) + 1 }
        fn main() { println!(\"{}\", outer(std::env::args().count())); }";
    let program = compile(write("panic.rs", source), "-g -Cstrip=none");
    let backtrace = |program: &Program| {
        let text = program.command(&["x"]).env("RUST_BACKTRACE", "1").run().stderr;
        text.split_once("stack backtrace").unwrap().1.to_owned()
    };
    assert!(backtrace(&program).contains("inner"));
    assert_eq!(backtrace(&scrambled(&program)), backtrace(&program));
}

/// Checks `$OUTPUT`, which was made from `$ORIGINAL`.
fn a_program_of_your_choice() {
    let [original, output] = ["ORIGINAL", "OUTPUT"].map(|name| std::fs::canonicalize(std::env::var(name).expect(name)));
    let program = Program::existing(original.unwrap());
    println!("{} instructions agree", check(&program, &output.unwrap(), &faults(&program.file)));
}

fn check_rewrites(program: &Program) {
    let (tuned, scrambled, inherited) = (program.tuned(&["train"]), scrambled(program), faults(&program.file));
    for output in [&tuned, &scrambled] {
        check(program, &output.file, &inherited);
    }
    // To the same path, which skeleton units hold.
    let first = read(&scrambled.file);
    hotfold!["optimize", tuned.file, "--scramble", "1", "-o", scrambled.file].succeeds();
    assert!(read(&scrambled.file) == first, "an output rewrites unlike its original");
}

fn check(program: &Program, output: &Path, inherited: &Faults) -> usize {
    let described = assert_same_positions(program, output);
    assert_eq!(faults(output).difference(inherited).collect::<Vec<_>>(), [&""; 0]);
    described
}
