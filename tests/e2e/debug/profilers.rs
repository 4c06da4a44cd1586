//! What perf makes of an output, and clang of a profile that hotfold exports.

use super::{debuggee, shipped};
use crate::kit::{Program, Trial, compile, read_text, scratch, test_file, write};

pub fn tests() -> Vec<Trial> {
    tests![perf_names_functions_and_callers, clang_lays_out_a_branch_by_the_exported_profile, no_call_site_is_stale]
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

    let bare = debuggee("");
    hotfold!["convert", bare.file, "-p", bare.train(&["train"]), "--format", "llvm-sample", "-o", profile]
        .fails_with("-g");
}
