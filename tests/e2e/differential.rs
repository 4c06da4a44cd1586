//! Runs generated assembly programs instrumented, optimized, scrambled and with their old code trapped, and compares
//! each with the original. `HOTFOLD_TEST_SEEDS=100..600` takes other seeds than the usual few.

mod dialect;
mod generator;

use std::ops::Range;

use hotfold_base::Random;

use crate::kit::{Program, Trial, Variant, test_file, trial, write};
use dialect::{AARCH64, Dialect, X86_64};

const USUAL_SEEDS: Range<u64> = 0..16;

pub fn tests() -> Vec<Trial> {
    let machines = [("x86_64", &X86_64), ("aarch64", &AARCH64)];
    let test = |(machine, dialect), seed| {
        trial(format!("differential::{machine}::{seed}"), move || check(machine, dialect, seed))
    };
    seeds().flat_map(|seed| machines.map(|machine| test(machine, seed))).collect()
}

fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("HOTFOLD_TEST_SEEDS") else { return USUAL_SEEDS };
    let range = text.split_once("..").and_then(|(start, end)| Some(start.parse().ok()?..end.parse().ok()?));
    range.unwrap_or_else(|| panic!("HOTFOLD_TEST_SEEDS is {text:?}, and not a range such as 100..600"))
}

fn check(machine: &str, dialect: &Dialect, seed: u64) {
    let mut random = Random::new(seed);
    let source = write("generated.S", generator::generate(dialect, &mut |limit| random.below(limit)));
    let kind = ["pie", "nopie", "pie stripped"][seed as usize % 3];
    let original =
        Program::build(&[source, test_file("fixtures/probes.c")], &Variant::parse(&format!("{machine} {kind}")));

    let instrumented = original.rewrite("instrument", &[]);
    instrumented.assert_runs_like(&original, &["train"]);
    let outputs = [
        original.rewrite("optimize", args!["-p", instrumented.counts()]),
        original.rewrite("optimize", args!["--scramble", seed.to_string()]),
        original.rewrite("optimize", args!["--scramble", (seed + 1).to_string(), "--trap-old"]),
        instrumented,
    ];
    let expected = original.command(&["judge"]).succeeds();
    for output in outputs {
        output.command(&["judge"]).run().assert_same_as(&expected);
    }
}
