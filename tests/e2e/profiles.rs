//! Profile formats: each says what instrumentation says, and any of them merge.

use std::collections::HashMap;
use std::io::Cursor;
use std::path::{Path, PathBuf};

use hotfold_formats::perf::abi::{branch, misc, record, sample};
use hotfold_formats::perf::{Attr, Mapping, Writer};
use object::{Object, ObjectSegment};

use crate::kit::{Elf, Program, Trial, compile, inspect, number, read, read_text, scratch, write};

pub fn tests() -> Vec<Trial> {
    tests![
        a_fused_comparison_stands_for_its_jump,
        branch_stacks_give_the_counts_of_instrumentation,
        preaggregated_text_gives_the_counts_of_instrumentation,
        a_trace_of_an_output_gives_the_counts_of_its_original,
        counts_name_the_targets_of_virtual_calls,
        bolts_formats_round_trip,
        llvm_bolt_accepts_ours_and_we_read_its,
        any_grouping_of_merges_gives_the_same_file,
        a_weight_counts_as_that_many_copies,
        neither_samples_nor_counts_drown_the_other,
        text_of_another_program_is_refused,
    ]
}

const STACK_DEPTH: usize = 16;

fn convert(program: &Program, profiles: &[&Path], format: &str) -> PathBuf {
    let output = program.sibling(format).file;
    let outcome = hotfold!["convert", program.file, "--format", format, "-o", output, "-p"].args(profiles).succeeds();
    assert!(!outcome.stderr.contains("warning"), "{outcome}");
    output
}

/// The lines of the profile as .fdata, but for entries from outside, which nothing precedes in a trace.
fn edges(program: &Program, profile: &Path) -> Vec<String> {
    let text = read_text(convert(program, &[profile], "fdata"));
    let mut lines: Vec<_> = text.lines().filter(|line| !line.starts_with("0 ")).map(String::from).collect();
    lines.sort();
    assert!(lines.len() > 10, "{text}");
    lines
}

fn freestanding() -> Program {
    compile("branches.c", "static -nostdlib -fcf-protection=none")
}

/// Each taken branch of a single-stepped run, with the instruction at which the straight line after it ends.
/// The first stands for the kernel's jump to the entry point.
fn taken_branches(program: &Program) -> Vec<[u64; 3]> {
    let hex = |digits: &str| u64::from_str_radix(digits, 16).unwrap();
    let listing = cmd!["objdump", "--disassemble", "--no-show-raw-insn", program.file].succeeds().stdout;
    let lines: Vec<_> = listing.lines().filter_map(|line| line.trim().split_once(":\t")).collect();
    // A jump is taken even if it leads to the next instruction.
    let falling = lines.iter().zip(&lines[1..]).filter(|(line, _)| !line.1.starts_with("jmp"));
    let next: HashMap<_, _> = falling.map(|(line, next)| (hex(line.0), hex(next.0))).collect();
    let trace: Vec<_> = compile("stepper.c", "").command(&[&program.file]).succeeds().stdout.lines().map(hex).collect();
    let mut from = 0xffff_ffff_8100_0000;
    let runs = trace.chunk_by(|before, after| next.get(before) == Some(after));
    runs.map(|run| [std::mem::replace(&mut from, run[run.len() - 1]), run[0], run[run.len() - 1]]).collect()
}

fn a_fused_comparison_stands_for_its_jump() {
    let function =
        |name, body| format!(".globl {name}\n.type {name}, @function\n{name}: {body}\n.size {name}, . - {name}\n");
    let source = function("main", "cmp $1, %edi; jne other; ret") + &function("other", "xor %eax, %eax; ret");
    let program = compile(write("fused.s", source), "-Wl,-z,noexecstack");
    let [main, other] = ["main", "other"].map(|name| Elf::read(&program.file).symbol(name).start);
    let profile = write("branches.txt", format!("B {main:x} {other:x} 70 0\n"));
    hotfold!["convert", program.file, "-p", profile, "--format", "fdata", "-o", "out"].succeeds();
    assert_eq!(read_text(scratch("out")), "1 main 3 1 other 0 0 70\n");
}

fn branch_stacks_give_the_counts_of_instrumentation() {
    let program = freestanding();
    let attr = Attr {
        sample_type: sample::IP | sample::TID | sample::BRANCH_STACK,
        branch_sample_type: branch::ANY,
        ..Attr::default()
    };
    let mut writer = Writer::new(Cursor::new(Vec::new()), attr).unwrap();
    let elf = Elf::read(&program.file);
    for segment in elf.parsed().segments() {
        let (start, length, file_offset) = (segment.address(), segment.size(), segment.file_range().0);
        let build_id = elf.parsed().build_id().unwrap().unwrap().to_vec();
        writer
            .existing_mapping(&Mapping {
                pid: 1,
                start,
                length,
                file_offset,
                path: "/renamed".into(),
                build_id,
                inode: None,
            })
            .unwrap();
    }
    for stack in taken_branches(&program).chunks(STACK_DEPTH) {
        let entries = stack.iter().rev().flat_map(|&[from, to, _]| [from, to, 0]);
        let words = [stack[stack.len() - 1][2], 1, stack.len() as u64].into_iter().chain(entries);
        writer.record(record::SAMPLE, misc::USER, &words.flat_map(u64::to_le_bytes).collect::<Vec<_>>()).unwrap();
    }
    let recording = write("perf.data", writer.finish(&[]).unwrap().into_inner());

    let counts = program.train(&[]);
    assert_eq!(edges(&program, &recording), edges(&program, &counts));
    let [by_stacks, by_counts] =
        [recording, counts].map(|profile| inspect(&program.rewrite("optimize", args!["-p", profile]).file));
    assert_eq!(by_stacks["taken_branches"], by_counts["taken_branches"]);
}

fn preaggregated_text_gives_the_counts_of_instrumentation() {
    let program = freestanding();
    assert_eq!(edges(&program, &traces(&program)), edges(&program, &program.train(&[])));
}

fn traces(program: &Program) -> PathBuf {
    let lines = taken_branches(program).into_iter().map(|[from, to, end]| format!("T {from:x} {to:x} {end:x} 1\n"));
    write("traces.txt", lines.collect::<String>())
}

/// The output leaves out calls, saves and moves, and takes other branches.
fn a_trace_of_an_output_gives_the_counts_of_its_original() {
    let program = freestanding();
    let (counts, optimized) = (program.train(&[]), program.tuned(&[]));
    let (recording, translated) = (traces(&optimized), scratch("translated.fdata"));
    let convert = hotfold!["convert", program.file, "-p", recording, "--profiled-binary", optimized.file];
    convert.args(args!["--format", "fdata", "-o", translated]).succeeds();
    assert_eq!(edges(&program, &translated), edges(&program, &counts));
}

fn counts_name_the_targets_of_virtual_calls() {
    let program = compile("workload.cc", "pie");
    let lines = edges(&program, &program.train(&["train"]));
    for callee in ["Square4area", "Strip4area"] {
        assert!(lines.iter().any(|line| line.starts_with("1 measure ") && line.contains(callee)), "{lines:#?}");
    }
}

fn bolts_formats_round_trip() {
    for variant in ["", "clang stripped"] {
        let program = compile("workload.cc", variant);
        let counts = program.train(&["judge"]);
        let within_functions = |profile: &Path| {
            let mut lines = edges(&program, profile);
            lines.retain(|line| line.split(' ').nth(1) == line.split(' ').nth(4));
            lines
        };
        assert_eq!(edges(&program, &convert(&program, &[&counts], "fdata")), edges(&program, &counts));
        assert_eq!(within_functions(&convert(&program, &[&counts], "yaml")), within_functions(&counts));
    }
}

fn llvm_bolt_accepts_ours_and_we_read_its() {
    let program = compile("workload.cc", "clang -Wl,--emit-relocs");
    let (counts, theirs) = (program.train(&["judge"]), scratch("bolt.yaml"));
    for format in ["yaml", "fdata"] {
        let ours = convert(&program, &[&counts], format);
        let bolt = cmd![
            "llvm-bolt-22",
            program.file,
            "-data",
            ours,
            "--profile-ignore-hash",
            "-w",
            theirs,
            "-o",
            scratch("out")
        ];
        let log = bolt.succeeds().text();
        // The C library's start-up functions have no size, and so BOLT counts their padding as a block.
        let is_stale = |line: &str| line.contains("samples in the binary") && !line.contains("(0.0%)");
        assert!(log.contains("non-empty execution profile") && !log.lines().any(is_stale), "{log}");
    }
    let facts = inspect(&program.rewrite("optimize", args!["-p", theirs]).file);
    assert!(number(&facts, "stale.lost") < 0.01 && number(&facts, "coverage") > 0.98, "{facts}");
}

fn samples_of(function: &str, count: u64) -> PathBuf {
    write(format!("{function}-{count}.fdata"), format!("no_lbr\n1 {function} 0 {count}\n"))
}

fn any_grouping_of_merges_gives_the_same_file() {
    let program = freestanding();
    let counts = program.train(&[]);
    let fdata = convert(&program, &[&counts], "fdata");
    let yaml = convert(&program, &[&counts], "yaml");
    for index in 0..1000 {
        write(
            format!("fleet/{}/{index}", index % 7),
            format!("no_lbr\n1 {} 0 {index}1\n", ["leaf", "loops"][index % 2]),
        );
    }
    let fleet = scratch("fleet");
    let at_once = convert(&program, &[&counts, &fdata, &yaml, &fleet], "hotfold");
    let (first, second) =
        (convert(&program, &[&fleet, &yaml], "hotfold"), convert(&program, &[&fdata, &counts], "hotfold"));
    assert!(read(convert(&program, &[&second, &first], "hotfold")) == read(at_once));
    let total: u64 = (0..1000).step_by(2).map(|index| index * 10 + 1).sum();
    assert!(read_text(convert(&program, &[&fleet], "fdata")).contains(&format!("1 leaf 0 {total}\n")));
}

fn a_weight_counts_as_that_many_copies() {
    let program = freestanding();
    for profile in [program.train(&[]), samples_of("leaf", 5)] {
        let weighted = PathBuf::from(format!("{}:3", profile.display()));
        assert!(
            read(convert(&program, &[&weighted], "hotfold"))
                == read(convert(&program, &[profile.as_path(); 3], "hotfold"))
        );
        hotfold!["convert", program.file, "-p", format!("{}:0.5", profile.display()), "-o", scratch("out")]
            .fails_with("whole number");
    }
}

fn neither_samples_nor_counts_drown_the_other() {
    let program = compile("busy.c", "");
    let counts = write("counts.fdata", "0 [unknown] 0 1 brief 0 0 1000000000000\n");
    let calls = |samples: &Path, function: &str| -> f64 {
        let text = read_text(convert(&program, &[&counts, samples], "fdata"));
        text.lines()
            .find_map(|line| line.strip_prefix(&format!("0 [unknown] 0 1 {function} 0 0 ")))
            .unwrap()
            .parse()
            .unwrap()
    };
    let samples = samples_of("never_runs", 3);
    let share = calls(&samples, "never_runs") / calls(&samples, "brief");
    assert!((0.2..5.0).contains(&share), "{share}");
    let weighted = PathBuf::from(format!("{}:10", samples.display()));
    assert!((calls(&weighted, "never_runs") / calls(&weighted, "brief") / share - 10.0).abs() < 0.1);
}

fn text_of_another_program_is_refused() {
    let (program, output) = (freestanding(), scratch("out"));
    let optimize = |text: &str| hotfold!["optimize", program.file, "-p", write("profile", text), "-o", output];
    optimize("1 elsewhere 4 1 elsewhere 10 0 9\n").fails_with("another program");
    optimize("no_lbr\n").fails_with("empty");
    optimize("1 leaf 4 1 leaf\n").fails_with("line 1");
    assert!(!output.exists());
}
