//! Code that defers its saves is proved, and no longer once its compensation or its unwind rows are wrong.

use hotfold_isa::Code;
use hotfold_records::RunKind;
use hotfold_verify::Rule;

use super::pair::Pair;
use crate::kit::{Trial, compile, inspect, number, trial};

pub fn tests() -> Vec<Trial> {
    let each = |machine| trial(format!("verifier::deferred_saves_are_checked::{machine}"), move || check(machine));
    ["x86_64", "aarch64"].map(each).into_iter().chain(tests![added_code_is_told_from_the_originals]).collect()
}

fn added_code_is_told_from_the_originals() {
    for program in ["called_twice.c", "caught_up.S"].map(|source| compile(source, "gcc")) {
        for seed in 1..=24 {
            program.rewrite("optimize", args!["--scramble", seed.to_string()]).assert_runs_like(&program, &[]);
        }
    }
}

fn check(machine: &str) {
    let program = compile("fast_paths.c", machine);
    let optimized = program.tuned(&[]);
    optimized.assert_runs_like(&program, &[]);
    let [with, without] =
        [&optimized, &program.tuned_without("sink-code")].map(|it| number(&inspect(&it.file), "instructions.after"));
    assert!(with < 0.92 * without, "{with} instructions, and {without} without sinking");

    let pair = Pair::read(&program, &optimized);
    let compensation: Vec<_> =
        pair.runs_of("lookup").into_iter().filter(|run| run.kind == RunKind::Compensation).collect();
    assert!(compensation.len() >= 3, "{compensation:#?}");
    for run in compensation {
        let mut nothing = Code::default();
        pair.isa().pad(run.span.len() as u32, &mut nothing);
        assert_ne!(pair.verdict(run.span.start, &nothing.bytes), None, "{run:?} can be dropped");
        // Only the bits of a prefix or an index that is not used may change.
        pair.assert_flips_break(run.span, 4, |_| true);
    }

    // The original's first rows move the stack pointer and save a register, which the copy does not.
    const FIRST_ROWS: usize = 5;
    let [old, new] = [pair.function("lookup"), pair.fragment("lookup").start].map(|addr| pair.fde(addr).instructions);
    let rows = [&old[..FIRST_ROWS], &vec![0; new.len() - FIRST_ROWS]].concat();
    let verdict = pair.verdict(pair.address_of(new), &rows);
    assert!(matches!(verdict, Some(Rule::UnwindRow(_))), "{verdict:?}");
}
