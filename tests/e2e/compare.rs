//! `compare`. Its statistics have unit tests; the differences here are far beyond any noise.

use std::fs;
use std::path::PathBuf;

use serde_json::Value;

use crate::kit::{Cmd, Trial, compile, number, scratch, write};

pub fn tests() -> Vec<Trial> {
    tests![a_file_is_level_with_its_copy, a_difference_has_its_direction, failures_and_different_results_are_named]
}

fn looper(rounds: u32) -> PathBuf {
    let source = "#include <stdio.h>\nint main(void) { for (volatile int n = 0; n < N; n++) {} printf(\"%d\", N); }";
    compile(write("looper.c", source), &format!("-DN={rounds}")).file
}

fn json(command: Cmd) -> Value {
    serde_json::from_str(&command.args(["--json", "--", "{}"]).succeeds().stdout).unwrap()
}

/// By design, up to one comparison in a hundred errs, so this one gets a second try.
fn a_file_is_level_with_its_copy() {
    let (program, copy) = (looper(1_000_000), scratch("copy"));
    fs::copy(&program, &copy).unwrap();
    for mode in [&[][..], &["--interleave"]] {
        let compare = |_| hotfold!["compare", program, copy, "-n", "30"].args(mode).args(["--", "{}"]).succeeds();
        let is_level = |text: String| text.contains("is level with") && text.contains("noise");
        assert!((0..2).map(compare).any(|outcome| is_level(outcome.stdout)));
    }
}

fn a_difference_has_its_direction() {
    let (slow, fast) = (looper(60_000_000), looper(100_000));
    let forward = json(hotfold!["compare", slow, fast, "-n", "12"]);
    assert!(forward["verdict"] == "faster" && number(&forward, "cpu.low") > 2.0, "{forward}");
    let backward = json(hotfold!["compare", fast, slow, "-n", "12", "--interleave"]);
    assert!(backward["verdict"] == "slower" && number(&backward, "cpu.high") < 0.5, "{backward}");
}

fn failures_and_different_results_are_named() {
    let (one, other) = (looper(1), looper(2));
    let compare = || hotfold!["compare", one, other, "-n", "9", "--"];
    assert!(compare().arg("{}").succeeds().stderr.contains("prints one thing"));
    compare().arg("true").fails_with("write {}");
    compare().args(["sh", "-c", "{}; echo no luck >&2; exit 1"]).fails_with("| no luck");
    compare().args(["sh", "-c", ": {}; kill -TERM $PPID; sleep 600"]).fails_with("interrupted");
}
