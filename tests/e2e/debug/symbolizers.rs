//! Every new instruction has the source position of its original, and no checker finds a new kind of fault.

use std::collections::BTreeSet;
use std::path::Path;

use super::{debuggee, scrambled};
use crate::kit::{Program, Trial, compile, read, test_file, trial, write};

const FORMS: [&str; 13] = [
    "gcc -g",
    "gcc -g3 -gdwarf-4 -gpubnames -fdebug-types-section -ffunction-sections -Wl,--gc-sections",
    "gcc -g -O0 nopie",
    "gcc -g -flto -gz=zlib",
    "gcc -g -gdwarf64",
    "gcc gold -gdwarf-4 -Wl,--gdb-index",
    "gcc -g -gsplit-dwarf",
    "gcc aarch64 -g",
    "clang -g -gpubnames",
    "clang lld -gdwarf-4 -ffunction-sections",
    "clang lld -g -flto=thin",
    "clang lld -g -gsplit-dwarf",
    "clang lld aarch64 -g",
];

pub fn tests() -> Vec<Trial> {
    let forms = FORMS.map(|form| trial(format!("debug::symbolizers::{form}"), move || check_rewrites(&debuggee(form))));
    forms.into_iter().chain(tests![c_plus_plus, a_rust_panic_prints_the_same_backtrace]).collect()
}

fn c_plus_plus() {
    check_rewrites(&compile("workload.cc", "clang -g"));
    // On gcc's original, `llvm-dwarfdump --verify` loops before it has listed the faults that the output inherits.
    let program = compile("workload.cc", "gcc -g");
    assert_same_positions(&program, &scrambled(&program).file);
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

fn check_rewrites(program: &Program) {
    let tuned = program.variant.has("x86_64").then(|| program.tuned(&["train"]));
    let (scrambled, faults_before) = (scrambled(program), faults(&program.file));
    for output in tuned.iter().chain([&scrambled]) {
        assert_same_positions(program, &output.file);
        assert_eq!(faults(&output.file).difference(&faults_before).collect::<Vec<_>>(), [&""; 0]);
    }
    if let Some(tuned) = tuned {
        assert!(read(super::scrambled(&tuned).file) == read(scrambled.file), "an output rewrites unlike its original");
    }
}

/// The kinds of error and warning that the checkers report.
fn faults(file: &Path) -> BTreeSet<String> {
    let llvm = cmd!["timeout", "20", "llvm-dwarfdump", "--verify", file].run().text();
    let llvm = llvm.lines().filter(|line| line.starts_with("error") || line.starts_with("warning"));
    let gnu = cmd!["readelf", "--debug-dump", file].run().stderr;
    let is_word = |word: &&str| !word.contains(|letter: char| letter.is_ascii_digit() || letter == '/');
    llvm.chain(gnu.lines()).map(|line| line.split(' ').filter(is_word).collect::<Vec<_>>().join(" ")).collect()
}

pub fn assert_same_positions(original: &Program, output: &Path) {
    let listing =
        cmd![original.variant.gnu_tool("objdump"), "-dj.hotfold.text", "--no-show-raw-insn", output].succeeds();
    let instructions = listing.stdout.lines().filter_map(|line| line.trim().split_once(":\t"));
    // Jumps and no-ops may be hotfold's own, and traps lie between the copies.
    let is_copy = |text: &str| {
        !["jmp", "b\t", "nop", "data16", "cs nop", "xchg", "int3", "brk", "udf", "..."]
            .iter()
            .any(|name| text.starts_with(name))
    };
    let new: Vec<_> = instructions.filter(|line| is_copy(line.1)).map(|line| format!("0x{}", line.0)).collect();
    let old = hotfold!["translate", output].args(&new).succeeds().stdout;
    let old: Vec<Vec<_>> = old.lines().map(|line| line.split(' ').collect()).collect();

    let chains = |file: &Path, addresses: &[&str]| {
        let text = cmd!["llvm-symbolizer", "--no-demangle", "--obj", file].args(addresses).succeeds().stdout;
        text.split_terminator("\n\n").map(frames).collect::<Vec<_>>()
    };
    let lines = |file: &Path, addresses: &[&str]| {
        let text = cmd![original.variant.gnu_tool("addr2line"), "-e", file].args(addresses).succeeds().stdout;
        text.lines().map(str::to_owned).collect::<Vec<_>>()
    };
    let (new, innermost): (Vec<_>, Vec<_>) =
        (new.iter().map(String::as_str).collect(), old.iter().map(|all| all[0]).collect());
    let (mut expected, mut described) = (chains(&original.linked, &old.concat()).into_iter(), 0);
    let gnu = lines(output, &new).into_iter().zip(lines(&original.linked, &innermost));
    for (((addr, frames), chain), (line, old_line)) in new.iter().zip(&old).zip(chains(output, &new)).zip(gnu) {
        let expected: Vec<_> = expected.by_ref().take(frames.len()).flatten().collect();
        if expected[0].contains(test_file("").to_str().unwrap()) {
            assert_eq!(chain, expected, "at {addr}, which stands for {frames:?}");
            assert!(line == old_line || old_line.contains('?'), "addr2line gives {line} for {addr}, not {old_line}");
            described += 1;
        }
    }
    assert!(described > 30, "only {described} instructions have a position");
}

/// The outermost name comes from the symbols, which tell the parts of a function apart by a suffix.
fn frames(chain: &str) -> Vec<String> {
    let lines: Vec<_> = chain.lines().collect();
    lines.chunks(2).map(|frame| format!("{} {}", frame[0].split('.').next().unwrap(), frame[1])).collect()
}
