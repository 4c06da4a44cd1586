//! The command sequences of builds that have a BOLT step, with the shims for BOLT's tools.

use std::fs;

use crate::kit::{Cmd, Program, Trial, compile, inspect, number, read_text, scratch, write};

pub fn tests() -> Vec<Trial> {
    tests![
        cpython,
        rustc,
        cargo_pgo,
        clang,
        clang_with_samples,
        llvm_bolt_accepts_what_they_write,
        merging_adds_up,
        flags_are_noted_or_refused,
        every_flag_of_the_real_tools_is_known,
        arguments_may_come_from_files,
        other_files_are_never_replaced,
    ]
}

/// Makes the shims, and the program `app`.
fn prepare(source: &str) -> Program {
    let program = compile(source, "-Wl,-q");
    fs::copy(&program.file, scratch("app")).unwrap();
    hotfold!["shims", "shims"].succeeds();
    program
}

fn shell(script: &str) -> Cmd {
    let path = format!("{}:{}", scratch("shims").display(), std::env::var("PATH").unwrap());
    cmd!["bash", "-euxc", script].env("PATH", path)
}

/// Runs a script that optimizes `app` into `result`.
fn replay(script: &str, result: &str) -> serde_json::Value {
    let program = prepare("workload.cc");
    shell(script).succeeds();
    Program::existing(scratch(result)).assert_runs_like(&program, &["judge"]);
    hotfold!["verify", program.file, result].succeeds();
    let facts = inspect(&scratch(result));
    assert!(number(&facts, "coverage") > 0.95 && number(&facts, "stale.exact") > 0.99, "{facts:#}");
    facts
}

fn cpython() {
    let script = r#"
        common="-update-debug-sections -skip-funcs=_PyEval_EvalFrameDefault,frame_dummy/1,meas"
        mv app app.prebolt
        llvm-bolt app.prebolt -instrument -instrumentation-file-append-pid -instrumentation-file="$PWD/app.bolt" \
          -o app.bolt_inst $common
        mv app.bolt_inst app
        ./app train & ./app train; wait
        [[ $(echo app.*.fdata) =~ ^app\.bolt\.[0-9]+\.fdata$ ]]
        merge-fdata app.*.fdata > app.fdata
        llvm-bolt app.prebolt -o app.bolt -data=app.fdata $common -reorder-blocks=ext-tsp -reorder-functions=cdsort \
          -split-functions -split-strategy=cdsplit -icf=1 -inline-all -split-eh -reorder-functions-use-hot-size \
          -peepholes=none -jump-tables=aggressive -inline-ap -indirect-call-promotion=all -dyno-stats -use-gnu-stack \
          -frame-opt=hot -hugify
        mv app.bolt app"#;
    assert_eq!(number(&replay(script, "app"), "functions.pinned.skipped"), 1.0);
}

fn rustc() {
    let script = r#"
        mkdir profiles; cp app backup
        llvm-bolt -instrument app --instrumentation-file="$PWD/profiles/prof.fdata" --instrumentation-file-append-pid \
          -o instrumented
        cp instrumented app
        ./app train
        merge-fdata profiles/prof.fdata* > bolt.profdata
        cp backup app
        llvm-bolt app -data bolt.profdata -o optimized -reorder-blocks=ext-tsp -reorder-functions=cdsort \
          -split-functions -split-strategy=profile2 -split-all-cold -jump-tables=move -icf=all -update-debug-sections \
          -dyno-stats"#;
    replay(script, "optimized");
}

fn cargo_pgo() {
    let script = r#"
        flags="-reorder-blocks=ext-tsp -reorder-functions=hfsort -split-functions=2 -split-all-cold -jump-tables=move
          -use-gnu-stack -split-eh -lite=1 -icf=1 -relocs -update-debug-sections -dyno-stats"
        llvm-bolt app -o untrained $flags; cmp app untrained
        mkdir -p bolt/app
        llvm-bolt -instrument app --instrumentation-file-append-pid --instrumentation-file "$PWD/bolt/app/profile" \
          -o app-bolt-instrumented -update-debug-sections
        ./app-bolt-instrumented train
        merge-fdata $(find bolt/app -name '*.fdata') > bolt/app/merged.profdata
        llvm-bolt app -data bolt/app/merged.profdata -o app-bolt-optimized $flags"#;
    replay(script, "app-bolt-optimized");
}

const CLANG_FLAGS: &str = "-reorder-blocks=ext-tsp -reorder-functions=cdsort -split-functions -split-all-cold \
                           -split-eh -dyno-stats -use-gnu-stack -update-debug-sections";

fn clang() {
    let script = r#"
        mkdir training
        llvm-bolt app -o app-bolt.inst -instrument --instrumentation-file-append-pid \
          --instrumentation-file="$PWD/training/prof.fdata"
        ./app-bolt.inst train
        merge-fdata -o training/prof.fdata $(find training -name '*.fdata')
        mv app app-prebolt
        llvm-bolt app-prebolt -o app -data training/prof.fdata"#;
    replay(&format!("{script} {CLANG_FLAGS} ''"), "app");
}

/// Pre-aggregated samples stand in for perf's, which not every machine can record.
const SAMPLES: &str = r#"nm app | awk '$3 == "measure" || $3 == "main" { print "S", $1, 500 }' > perf.data"#;

fn clang_with_samples() {
    let program = prepare("workload.cc");
    let script = "
        for run in 1 2; do llvm-bolt app --aggregate-only --profile-format=yaml -nl -p perf.data -o $run.fdata; done
        merge-fdata -o prof.fdata 1.fdata 2.fdata
        llvm-bolt app -o optimized -data prof.fdata -nl";
    shell(&format!("{SAMPLES}{script} {CLANG_FLAGS}")).succeeds();
    let merged = read_text(scratch("prof.fdata"));
    assert!(merged.starts_with("---\n") && merged.contains("1000"), "{merged}");
    Program::existing(scratch("optimized")).assert_runs_like(&program, &["judge"]);
    assert!(number(&inspect(&scratch("optimized")), "functions.moved") >= 2.0);
}

fn llvm_bolt_accepts_what_they_write() {
    prepare("workload.cc");
    let script = r#"
        llvm-bolt app -instrument -instrumentation-file="$PWD/counts" -o instrumented
        ./instrumented judge
        merge-fdata counts > counts.fdata
        perf2bolt app -nl -p perf.data -o 1.fdata
        merge-fdata 1.fdata,1.fdata > samples.fdata"#;
    shell(&format!("{SAMPLES}{script}")).succeeds();
    hotfold!["convert", "app", "-p", "counts", "--format", "fdata", "-o", "with-binary.fdata"].succeeds();
    assert_eq!(sorted_lines("counts.fdata"), sorted_lines("with-binary.fdata"));
    for profile in ["counts.fdata", "1.fdata", "samples.fdata"] {
        let log = cmd!["llvm-bolt-22", "app", "-data", profile, "-o", "bolted"].succeeds().text();
        let is_used = log.contains("have non-empty execution profile") && !log.contains("INFO: 0 out of");
        // It ignores one name in its own profiles too: `[unknown]`.
        let knows_the_names = !log.contains("was ignored") || log.contains("for 1 objects was ignored");
        assert!(is_used && knows_the_names && !log.contains("invalid (possibly stale)"), "{log}");
    }
}

fn sorted_lines(name: &str) -> Vec<String> {
    let mut lines: Vec<_> = read_text(scratch(name)).lines().map(String::from).collect();
    lines.sort();
    lines
}

fn merging_adds_up() {
    hotfold!["shims", "shims"].succeeds();
    write("in/a", "1 main 5 1 a\\ b/1 0 0 10\n1 main 9 1 main 20 0 1\n");
    write("in/deeper/b", "1 other 0 0 [unknown] 0 0 2\r\n1 main 5 1 a\\ b/1 0 0 5");
    shell("merge-fdata in > sum").succeeds();
    assert_eq!(
        sorted_lines("sum"),
        ["1 main 5 1 a\\ b/1 0 0 15", "1 main 9 1 main 20 0 1", "1 other 0 0 [unknown] 0 0 2"]
    );
    write("samples", "no_lbr\n1 main 5 3\n");
    shell("merge-fdata in samples -o mixed").fails_with("samples and branches");
    assert!(!scratch("mixed").exists());
}

fn flags_are_noted_or_refused() {
    prepare("small.c");
    let llvm_bolt = || cmd![scratch("shims/llvm-bolt"), "app", "-o", "out"];
    assert_eq!(llvm_bolt().args(["-icf=1", "--icf"]).succeeds().stderr.matches("-icf").count(), 1);
    let refused = llvm_bolt().arg("-reorder-everything").run();
    assert!(refused.status.code() == Some(2) && refused.stderr.contains("-reorder-everything"), "{refused}");
    assert!(llvm_bolt().arg("--version").succeeds().stdout.starts_with("hotfold"));
    for (flag, reason) in [("-insert-retpolines", "-mretpoline"), ("-funcs=main", "-skip-funcs")] {
        let refused = llvm_bolt().arg(flag).run();
        assert!(refused.status.code() == Some(2) && refused.complains_of(reason), "{refused}");
    }
    llvm_bolt().args(["-insert-retpolines=false", "-print-cfg", "-icp-topn", "3"]).succeeds();
}

fn every_flag_of_the_real_tools_is_known() {
    hotfold!["shims", "shims"].succeeds();
    for (tool, least) in [("llvm-bolt", 250), ("perf2bolt", 20), ("merge-fdata", 8)] {
        let ours = cmd![scratch("shims").join(tool), "--help-hidden"].succeeds().stdout;
        let theirs = cmd![format!("{tool}-22"), "--help-hidden"].succeeds().stdout;
        let lines: Vec<_> = theirs.lines().filter_map(|line| line.strip_prefix("  -")).collect();
        assert!(lines.len() >= least, "{theirs}");
        for line in lines {
            let line = line.trim_start_matches('-');
            let (name, rest) = line.split_at(line.find(['=', '[', ' ']).unwrap());
            let has = |suffix: &str| ours.lines().any(|line| line == format!("  -{name}{suffix}"));
            // An alias does not show its value, and that of -icf is optional.
            let needs_value = (rest.starts_with("=<") || rest.starts_with(" <")) && name != "icf";
            assert!(has("=VALUE") && (needs_value || rest.contains("lias for")) || has("") && !needs_value, "{line}");
        }
    }
}

fn arguments_may_come_from_files() {
    prepare("small.c");
    write("outer", "\u{feff}-instrument\r\n@inner -o 'my app'\r\n");
    write("inner", "-instrumentation-file=my\\ counts");
    shell("llvm-bolt app @outer; './my app'; merge-fdata @<(echo '\"my counts\"') | grep main").succeeds();
    write("inner", "@outer");
    let refused = shell("llvm-bolt app @outer").run();
    assert!(refused.status.code() == Some(2) && refused.complains_of("includes itself"), "{refused}");
}

fn other_files_are_never_replaced() {
    hotfold!["shims", "shims"].succeeds();
    hotfold!["shims", "shims"].succeeds();
    write("bin/perf2bolt", "the real one");
    hotfold!["shims", "bin"].fails_with("not a shim");
    assert!(read_text(scratch("bin/perf2bolt")) == "the real one" && !scratch("bin/llvm-bolt").exists());
}
