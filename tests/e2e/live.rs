//! `snapshot` and `zero`, on a program that goes on running.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::path::Path;

use crate::kit::{Program, Trial, compile, read, read_text, scratch};

pub fn tests() -> Vec<Trial> {
    tests![snapshots_divide_the_counts_of_a_service, later_runs_add_to_zeroed_counts, mistakes_change_nothing]
}

/// The sum of the counts of the .fdata lines that lead into `function`.
fn arrivals(program: &Program, profile: &Path, function: &str) -> u64 {
    hotfold!["convert", program.file, "-p", profile, "--format", "fdata", "-o", "seen.fdata"].succeeds();
    let fdata = read_text(scratch("seen.fdata"));
    let lines = fdata.lines().map(|line| line.split(' ').collect::<Vec<_>>());
    lines.filter(|fields| fields[4] == function).map(|fields| fields[7].parse::<u64>().unwrap()).sum()
}

fn snapshots_divide_the_counts_of_a_service() {
    let program = compile("service.c", "");
    let instrumented = program.rewrite("instrument", &[]);
    cmd!["mkfifo", "requests", "replies"].succeeds();
    let service = instrumented.command(&["requests", "replies"]).spawn();
    let mut requests = File::create(scratch("requests")).unwrap();
    let mut replies = BufReader::new(File::open(scratch("replies")).unwrap()).lines();
    let mut ask = |request: &str| {
        writeln!(requests, "{request}").unwrap();
        replies.next().unwrap().unwrap();
    };
    let (pid, profile) = (service.child.id().to_string(), scratch("snapshot"));
    let calls = || ["warm", "serve"].map(|function| arrivals(&program, &profile, function));

    ask("warm");
    hotfold!["snapshot", instrumented.counts(), "-o", profile].succeeds();
    assert_eq!(calls(), [100, 0]);
    hotfold!["zero", "--pid", pid].succeeds();
    ask("serve");
    ask("rest");
    hotfold!["snapshot", "--pid", pid, "--zero", "-o", profile].succeeds();
    assert_eq!(calls(), [0, 200]);
    ask("serve");
    hotfold!["snapshot", "--pid", pid, "-o", profile].succeeds();
    assert_eq!((calls(), arrivals(&program, &profile, "spin")), ([0, 100], 0));
    assert_eq!(arrivals(&program, &instrumented.counts(), "serve"), 100);
}

fn later_runs_add_to_zeroed_counts() {
    let program = compile("life_cycle.c", "");
    let instrumented = program.rewrite("instrument", &[]);
    instrumented.command(&["return", "500"]).succeeds();
    hotfold!["zero", instrumented.counts().parent().unwrap()].succeeds();
    hotfold!["optimize", program.file, "-p", instrumented.counts(), "-o", "out"].fails_with("empty");
    instrumented.command(&["return", "7"]).succeeds();
    assert_eq!(arrivals(&program, &instrumented.counts(), "tick"), 7);
}

fn mistakes_change_nothing() {
    let program = compile("small.c", "");
    let counts = program.train(&[]);
    let before = [read(&program.file), read(&counts)];
    hotfold!["zero", program.file].fails_with("no counts");
    hotfold!["zero", "--pid", std::process::id().to_string()].fails_with("not instrumented");
    hotfold!["snapshot", counts, "-o", counts].fails_with("itself");
    hotfold!["snapshot", counts, "--zero", "-o", "no/such/folder"].fails_with("cannot write");
    assert!(before == [read(&program.file), read(&counts)]);
}
