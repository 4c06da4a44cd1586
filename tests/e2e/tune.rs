//! `tune` on several files, and in place.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;
use std::time::Duration;

use crate::kit::{Cmd, Trial, compile, inspect, number, read, scratch, test_file};

pub fn tests() -> Vec<Trial> {
    tests![
        a_program_and_its_library_train_together,
        a_library_is_found_without_being_named,
        a_file_that_never_ran_is_named,
        hard_links_that_keep_the_old_file_are_mentioned,
        a_library_of_short_functions_gains_no_branches,
        in_place_serves_commands_that_find_the_files_themselves,
        in_place_restores_however_the_training_ends,
        in_place_recovers_after_a_crash_of_the_machine,
    ]
}

/// Makes `bin/app`, which needs `lib/libdigest.so.1`, a link to `lib/libdigest.so.1.2`.
fn build_app(rpath: &str) {
    let [app, digest] = ["app.c", "digest.c"].map(|name| test_file("programs/manual").join(name));
    cmd!["gcc", "-O2", "-shared", "-fPIC", digest, "-Wl,-soname,libdigest.so.1", "-o", scratch(LIBRARY)].succeeds();
    symlink("libdigest.so.1.2", scratch("lib/libdigest.so.1")).unwrap();
    cmd!["gcc", "-O2", app, LIBRARY, rpath, "-o", scratch("bin/app")].succeeds();
    crate::kit::write("input", "some letters");
}

const LIBRARY: &str = "lib/libdigest.so.1.2";

fn assert_both_are_tuned() {
    for file in ["fast/app", "fast/libdigest.so.1.2"] {
        assert!(number(&inspect(&scratch(file)), "coverage") > 0.9);
    }
    let tuned = cmd![scratch("fast/app"), "input"].env("LD_PRELOAD", scratch("fast/libdigest.so.1.2"));
    tuned.run().assert_same_as(&cmd![scratch("bin/app"), "input"].succeeds());
}

fn a_program_and_its_library_train_together() {
    build_app("-Wl,--disable-new-dtags,-rpath,$ORIGIN/../lib");
    let script = "test -f {libdigest.so.1.2} && {} input";
    hotfold!["tune", "bin/app", LIBRARY, "-o", "fast", "--", "sh", "-c", script].succeeds();
    assert_both_are_tuned();
}

fn a_library_is_found_without_being_named() {
    build_app("-Wl,--enable-new-dtags,-rpath,$ORIGIN/../lib");
    hotfold!["tune", LIBRARY, "-o", "fast.so", "--", "bin/app", "input"].succeeds();
    assert!(number(&inspect(&scratch("fast.so")), "coverage") > 0.9);
}

fn a_file_that_never_ran_is_named() {
    build_app("-Wl,--disable-new-dtags,-rpath,$ORIGIN/../lib");
    let idle = compile("small.c", "").file;
    let outcome = hotfold!["tune", "bin/app", idle, "-o", "fast", "--", "{}", "input"].fails_with("never ran");
    assert!(outcome.stderr.contains("small") && scratch("fast/app").exists() && !scratch("fast/small").exists());
    hotfold!["tune", LIBRARY, "lib/libdigest.so.1", "-o", "fast", "--", "true"].fails_with("one file");
}

fn hard_links_that_keep_the_old_file_are_mentioned() {
    let program = compile("small.c", "").file;
    fs::hard_link(&program, scratch("alias")).unwrap();
    let tune = || hotfold!["tune", program, "-o", program, "--", "{}"].succeeds();
    assert!(tune().complains_of("2 hard links") && !tune().complains_of("hard links"));
}

fn a_library_of_short_functions_gains_no_branches() {
    let source = test_file("programs/short_exports.c");
    cmd!["gcc", "-O2", "-shared", "-fPIC", "-DLIBRARY", source, "-o", "libshort.so"].succeeds();
    cmd!["gcc", "-O2", source, "-L.", "-lshort", "-o", "app"].succeeds();
    hotfold!["tune", "libshort.so", "-o", scratch("fast/libshort.so"), "--", "./app"].for_gain_only().succeeds();
    let facts = inspect(&scratch("fast/libshort.so"));
    assert!(number(&facts, "taken_branches.after") < number(&facts, "taken_branches.before"), "{facts:#}");
    let copies = hotfold!["inspect", "fast/libshort.so", "--blocks=^s", "--json"].succeeds().stdout;
    assert!(copies.contains("spread") && !copies.contains("square"), "{copies}");
    cmd![scratch("app")].env("LD_LIBRARY_PATH", "fast").succeeds();
}

/// Each file's name, inode, time and contents.
fn state(directory: &str) -> Vec<(std::ffi::OsString, u64, i64, Vec<u8>)> {
    let entries = fs::read_dir(scratch(directory)).unwrap().flatten();
    let describe = |entry: fs::DirEntry| {
        let metadata = entry.metadata().ok()?;
        Some((entry.file_name(), metadata.ino(), metadata.mtime_nsec(), fs::read(entry.path()).ok()?))
    };
    let mut files: Vec<_> = entries.filter_map(describe).collect();
    files.sort();
    files
}

fn in_place_serves_commands_that_find_the_files_themselves() {
    build_app(&format!("-Wl,--disable-new-dtags,-rpath,{}", scratch("lib").display()));
    let before = ["bin", "lib"].map(state);
    hotfold!["tune", "bin/app", LIBRARY, "--in-place", "-o", "fast", "--", "bin/app", "input"].succeeds();
    assert!(["bin", "lib"].map(state) == before);
    assert_both_are_tuned();
}

fn tune_in_place(script: &str) -> Cmd {
    hotfold!["tune", "bin/app", "--in-place", "-o", "out", "--", "sh", "-c", script].env("TMPDIR", scratch(""))
}

fn in_place_restores_however_the_training_ends() {
    fs::copy(compile("small.c", "").file, scratch("bin/app")).unwrap();
    let before = state("bin");
    let again = format!("{} tune bin/app --in-place -o other -- true", crate::kit::HOTFOLD);
    let endings = [
        ("bin/app; exit 3", "failed"),
        ("rm bin/app", "never ran"),
        ("kill -TERM $PPID; exec sleep 60", "interrupted"),
        (&again, "another hotfold"),
    ];
    for (script, cause) in endings {
        tune_in_place(script).fails_with(cause);
        assert!(state("bin") == before && !scratch("out").exists(), "after {script}");
    }

    assert_eq!(tune_in_place("kill -KILL $PPID").run().status.code(), None);
    let is_restored = |_| {
        std::thread::sleep(Duration::from_millis(20));
        state("bin") == before
    };
    assert!((0..3000).any(is_restored), "the watchdog did nothing");
}

fn in_place_recovers_after_a_crash_of_the_machine() {
    let program = compile("small.c", "");
    let leave_behind = |current: &Path| {
        fs::copy(&program.file, scratch("bin/.app.hotfold-original")).unwrap();
        fs::copy(current, scratch("bin/app")).unwrap();
    };
    leave_behind(&program.rewrite("instrument", &[]).file);
    assert!(tune_in_place("bin/app").succeeds().stderr.contains("put the original back"));
    assert!(read(scratch("bin/app")) == read(&program.file) && state("bin").len() == 1);

    let rebuilt = compile("small.c", "-DFACTOR=5").file;
    leave_behind(&rebuilt);
    tune_in_place("bin/app").fails_with("replaced since");
    assert!(read(scratch("bin/app")) == read(rebuilt));
}
