//! What perf makes of an output, and clang of a profile that hotfold exports.

use std::collections::BTreeSet;

use super::{debuggee, shipped};
use crate::kit::{Cmd, Program, Trial, compile, read_text, scratch, test_file, write};

pub fn tests() -> Vec<Trial> {
    tests![
        perf_names_functions_and_callers,
        clang_promotes_an_indirect_call_by_the_exported_profile,
        flow_sensitive_discriminators_are_exported_whole,
        clang_lays_out_a_branch_by_the_exported_profile,
        no_call_site_is_stale
    ]
}

/// One line for each function or chain of callers, after its share.
fn perf_report(program: &Program, options: &[&str]) -> String {
    let record = cmd!["perf", "record", "--no-buildid-cache", "-e", "cpu-clock:u", "-F", "500"];
    record.args(options).args(args!["--", program.file, "200"]).succeeds();
    let report = cmd!["perf", "report", "--stdio", "--quiet", "--no-children", "--sort", "symbol"];
    report.args(options.first().map(|_| "--call-graph=folded,0,callee")).succeeds().stdout
}

fn perf_names_functions_and_callers() {
    let program = compile("busy.c", "-g");
    for input in [shipped(&program, &program), program] {
        let tuned = input.tuned(&["10"]);
        let flat = perf_report(&tuned, &[]);
        assert!(flat.lines().next().is_some_and(|hottest| hottest.contains("] churn ")), "{flat}");
        let graph = perf_report(&tuned, &["--call-graph", "dwarf"]);
        let chains: Vec<_> = graph.lines().filter(|line| line.contains("churn;")).collect();
        assert!(chains.iter().any(|chain| chain.contains("churn;work;main;")), "{graph}");
        assert!(chains.iter().all(|chain| chain.contains(";main;") && chain.ends_with("_start")), "{graph}");
    }
}

const FOR_PROFILING: [&str; 3] = ["-O2", "-gline-tables-only", "-fdebug-info-for-profiling"];

/// Only a recent clang can tell.
fn no_call_site_is_stale() {
    let (source, profile) = (test_file("programs/workload.cc"), scratch("app.prof"));
    let clang = |source| cmd!["clang++-22", "-I", test_file("fixtures")].args(FOR_PROFILING).arg(source);
    clang(&source).args(["-o", "app"]).succeeds();
    let program = Program::existing(scratch("app"));
    hotfold!["convert", program.file, "-p", program.train(&["judge"]), "--format", "llvm-sample", "-o", profile]
        .succeeds();
    let stale_and_all = |source| {
        let options = ["-c", "-fprofile-sample-use=app.prof", "-mllvm", "-report-profile-staleness"];
        let said = clang(source).args(options).succeeds().stderr;
        let counts = said.split_once(") of callsites' profile are invalid").expect(&said).0.rsplit('(').next().unwrap();
        let (stale, all) = counts.split_once('/').unwrap();
        [stale, all].map(|count| count.parse::<u32>().unwrap())
    };
    let [stale, all] = stale_and_all(&source);
    assert!(stale == 0 && all >= 5, "{stale} of {all} are stale");
    let edited = write("edited.cc", read_text(&source).replace("{\n", "{\n\n"));
    assert!(stale_and_all(&edited)[0] > 0);
}

fn clang_lays_out_a_branch_by_the_exported_profile() {
    let (program, profile) = (debuggee(&format!("clang {}", FOR_PROFILING.join(" "))), scratch("app.prof"));
    hotfold!["convert", program.file, "-p", program.train(&["train"]), "--format", "llvm-sample", "-o", profile]
        .succeeds();
    let text = read_text(&profile);
    let work = text.split_once("\nwork:").unwrap().1;
    assert!(work.contains(":6000\n") && work.contains(" 2: 6000 debuggee_scale:6000\n"), "{text}");
    assert!(work.contains(" 5: 0\n") && work.contains(": note:"), "{text}");

    let rare_call_is_last = |options: &[String]| {
        let compiled =
            cmd!["clang", "-S", "-o-", test_file("programs/debuggee.c")].args(FOR_PROFILING).args(options).succeeds();
        assert_eq!(compiled.stderr, "");
        let body = compiled.stdout.split_once("\nwork:").unwrap().1;
        body.find("\treport").unwrap() > body.find("\tret").unwrap()
    };
    assert!(!rare_call_is_last(&[]) && rare_call_is_last(&[format!("-fprofile-sample-use={}", profile.display())]));

    for version in ["-gdwarf-4", "-gdwarf-5"] {
        let split = debuggee(&format!("clang -fdebug-info-for-profiling {version} -gsplit-dwarf"));
        hotfold!["convert", split.file, "-p", split.train(&["train"]), "--format", "llvm-sample", "-o", profile]
            .succeeds();
        assert_eq!(read_text(&profile), text, "{version}");
    }

    let bare = debuggee("");
    hotfold!["convert", bare.file, "-p", bare.train(&["train"]), "--format", "llvm-sample", "-o", profile]
        .fails_with("-g");
}

fn clang_on_indirect(options: &[&str]) -> Cmd {
    cmd!["clang-22", test_file("programs/indirect.c")].args(FOR_PROFILING).args(options)
}

/// Builds and trains the program, and returns the text of `app.prof`.
fn export(options: &[&str]) -> String {
    clang_on_indirect(options).args(["-o", "app"]).succeeds();
    let counts = Program::existing(scratch("app")).train(&[]);
    hotfold!["convert", "app", "-p", counts, "--format", "llvm-sample", "-o", "app.prof"].succeeds();
    read_text(scratch("app.prof"))
}

fn clang_promotes_an_indirect_call_by_the_exported_profile() {
    let text = export(&[]);
    assert!(text.contains(" 2: 10000 often:9000 seldom:1000\n") && text.contains(" 4: 1 seldom:1\n"), "{text}");
    let said = clang_on_indirect(&["-c", "-fprofile-sample-use=app.prof", "-Rpass=pgo-icall-prom"]).succeeds().stderr;
    assert!(said.contains("Promote indirect call to often with count 9000 out of 10000"), "{said}");
}

fn flow_sensitive_discriminators_are_exported_whole() {
    const FLOW_SENSITIVE: [&str; 2] = ["-mllvm", "-enable-fs-discriminator"];
    let text = export(&FLOW_SENSITIVE);
    let rows = cmd!["llvm-dwarfdump-22", "--debug-line", "app"].succeeds().stdout;
    let rows = rows.lines().filter(|row| row.starts_with("0x")).map(|row| row.split_whitespace().collect::<Vec<_>>());
    // Line 10 is the third of `unrolled`, and the sixth column has the discriminator.
    let expected: BTreeSet<u32> = rows.filter(|row| row[1] == "10").map(|row| row[5].parse().unwrap()).collect();
    let lines = text.split_once("\nunrolled:").unwrap().1.lines().filter_map(|line| line.strip_prefix(" 3"));
    let exported: BTreeSet<u32> = lines
        .map(|line| line.split(':').next().unwrap().strip_prefix('.').map_or(0, |it| it.parse().unwrap()))
        .collect();
    assert!(expected.last() > Some(&0xff) && exported == expected, "{expected:?} in {text}");

    let options = ["-c", "-fprofile-sample-use=app.prof", "-Rpass=pgo-icall-prom", "-mllvm", "-profile-isfs"];
    let said = clang_on_indirect(&options).args(FLOW_SENSITIVE).succeeds().stderr;
    assert!(said.contains("Promote indirect call to often"), "{said}");
}
