//! Outputs appear whole or not at all, are repeatable, and leave the input alone.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::time::Instant;

use object::Object;

use crate::kit::{Elf, HOTFOLD, Trial, compile, inspect, number, read, scratch, skip, write};

pub fn tests() -> Vec<Trial> {
    tests![
        are_the_same_at_any_thread_count,
        keep_the_mode_and_get_a_new_build_id,
        may_replace_the_input,
        pass_verify_only_against_their_input,
        describe_themselves,
        survive_a_kill_at_any_moment,
        survive_a_full_disk,
        a_full_disk_does_not_stop_an_instrumented_program,
        tune_starts_from_fresh_counts,
        tune_keeps_the_name_and_the_origin,
    ]
}

fn are_the_same_at_any_thread_count() {
    let program = compile("workload.cc", "static");
    let counts = program.train(&[]);
    let commands = [args!["instrument"] as &[_], args!["optimize", "-p", counts], args!["optimize", "--scramble", "7"]];
    for command in commands {
        let [one, many] = ["1", "7"].map(|threads| {
            hotfold![]
                .args(args![command[0], program.file, "-o", "out"])
                .args(&command[1..])
                .env("RAYON_NUM_THREADS", threads)
                .succeeds();
            read(scratch("out"))
        });
        assert!(one == many, "{command:?} depends on the number of threads");
    }
}

fn keep_the_mode_and_get_a_new_build_id() {
    let program = compile("small.c", "-Wl,--build-id");
    fs::set_permissions(&program.file, Permissions::from_mode(0o710)).unwrap();
    let before = read(&program.file);
    let scrambled = |seed: &str| program.rewrite("optimize", args!["--scramble", seed]);
    let programs = [program.clone(), program.rewrite("instrument", &[]), scrambled("1"), scrambled("2")];
    let mut ids = Vec::new();
    for file in programs.iter().map(|program| &program.file) {
        assert_eq!(file.metadata().unwrap().permissions().mode() & 0o7777, 0o710);
        let id = Elf::read(file).parsed().build_id().unwrap().unwrap().to_vec();
        assert!(!ids.contains(&id), "{} repeats a build id", file.display());
        ids.push(id);
    }
    assert!(read(&program.file) == before, "the input changed");
}

fn may_replace_the_input() {
    let original = compile("small.c", "");
    let (counts, program) = (original.train(&[]), original.sibling("replaced"));
    fs::copy(&original.file, &program.file).unwrap();
    hotfold!["optimize", program.file, "-p", counts, "-o", program.file].succeeds();
    program.assert_runs_like(&original, &["judge"]);
    assert!(number(&inspect(&program.file), "functions.moved") >= 2.0);
}

fn pass_verify_only_against_their_input() {
    let (program, other) = (compile("small.c", ""), compile("small.c", "-DFACTOR=5"));
    for output in [program.rewrite("instrument", &[]), program.tuned(&[])] {
        hotfold!["verify", program.file, output.file].succeeds();
        hotfold!["verify", other.file, output.file].fails_with("made from another file");
    }
}

fn describe_themselves() {
    let report = inspect(&compile("workload.cc", "").tuned(&[]).file);
    let value = |key| number(&report, key);
    assert!((0.98..=1.0).contains(&value("coverage")), "{report:#}");
    assert!(value("functions.moved") >= 3.0 && value("functions.found") > value("functions.moved"), "{report:#}");
    assert!(report["functions"]["pinned"].is_object(), "{report:#}");
    assert!(value("taken_branches.after") < value("taken_branches.before"), "{report:#}");
    assert_eq!(["stale.exact", "stale.inferred", "stale.lost"].map(value), [1.0, 0.0, 0.0]);
}

fn survive_a_kill_at_any_moment() {
    const MOMENTS: u32 = 12;
    let program = compile("small.c", "static");
    let before = read(&program.file);
    let start = Instant::now();
    let after = read(program.rewrite("optimize", args!["--scramble", "1"]).file);
    let whole_run = start.elapsed();
    for moment in 1..=MOMENTS {
        let file = write("in-place", &before);
        let running = hotfold!["optimize", file, "--scramble", "1", "-o", file].spawn();
        std::thread::sleep(whole_run * moment / MOMENTS);
        drop(running);
        assert!([&before, &after].contains(&&read(&file)), "a kill at {moment}/{MOMENTS} of the run broke the file");
    }
}

/// Runs a shell script with a small file system on `disk`, in a mount namespace of its own.
fn with_a_small_disk(kilobytes: usize, script: &str) -> crate::kit::Cmd {
    let mount = format!("mkdir -p disk && mount -t tmpfs -o size={kilobytes}k none disk");
    let shell = |script: &str| cmd!["unshare", "--map-root-user", "--mount", "sh", "-ec", script];
    if !shell(&mount).run().status.success() {
        skip("mount namespaces are not available");
    }
    shell(&format!("{mount}\n{script}")).env("HOTFOLD", HOTFOLD)
}

fn survive_a_full_disk() {
    let program = compile("small.c", "static");
    let script = r#"
        cp "$INPUT" disk/program
        echo earlier >disk/output
        for output in program output; do
            "$HOTFOLD" optimize disk/program --scramble 1 -o disk/$output >&2 || echo "status $?"
        done
        cmp "$INPUT" disk/program && cat disk/output && ls -A disk"#;
    let outcome = with_a_small_disk(read(&program.file).len() / 700, script).env("INPUT", &program.file).succeeds();
    assert_eq!(outcome.stdout, "status 1\nstatus 1\nearlier\noutput\nprogram\n", "{outcome}");
    assert!(outcome.stderr.contains("No space left"), "{outcome}");
}

fn a_full_disk_does_not_stop_an_instrumented_program() {
    let program = compile("small.c", "static");
    let instrumented = program.rewrite("instrument", args!["--counts", "disk/counts"]);
    // The disk fills before the file is made, while it is made, before a lane is taken, or not at all.
    let script = r#"
        for free in 0 4 16 64 128 192 256 320 384 448 512 640 768 1024 1536 2048; do
            head -c $((2048 - free))k /dev/zero >disk/filler
            "$PROGRAM" judge
            "$PROGRAM" judge
            rm -f disk/*
        done"#;
    let outcome = with_a_small_disk(2048, script).env("PROGRAM", &instrumented.file).succeeds();
    assert_eq!(outcome.stdout, program.command(&["judge"]).succeeds().stdout.repeat(32));
    assert!((1..32).contains(&outcome.stderr.lines().count()), "some runs, but not all, lack room: {outcome}");
}

fn tune_starts_from_fresh_counts() {
    let program = compile("workload.cc", "stripped");
    let tuned = program.sibling("tuned");
    let [first, second] = [(); 2].map(|()| {
        hotfold!["tune", program.file, "-o", tuned.file, "--", "{}", "train"].succeeds();
        read(&tuned.file)
    });
    tuned.assert_runs_like(&program, &["judge"]);
    assert!(first == second, "the second run saw the first one's counts");
    assert_eq!(tuned.file.with_file_name("").read_dir().unwrap().count(), 1, "something was left behind");
}

fn tune_keeps_the_name_and_the_origin() {
    let library = compile("small.c", "shared");
    let (beside, program) = (scratch("app/lib/libsmall.so"), scratch("app/bin/my tool"));
    fs::copy(&library.file, &beside).unwrap();
    let source = write("empty.c", "int unused;\n");
    cmd!["gcc", source, beside, "-Wl,-rpath,$ORIGIN/../lib", "-o", program].succeeds();
    let script = r#"test "$(basename "$1")" = "my tool" && "$1" train"#;
    hotfold!["tune", program, "-o", "tuned", "--", "sh", "-c", script, "sh", "{}"].succeeds();
    assert_eq!(program.with_file_name("").read_dir().unwrap().count(), 1, "something was left behind");
}
