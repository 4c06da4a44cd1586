//! `tune` and `optimize` without a program's name.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use super::*;
use crate::kit::{inspect, number, read_text};

pub fn tests() -> Vec<Trial> {
    tests![
        a_bundle_counts_and_is_optimized_again,
        the_busy_files_are_found_on_any_machine,
        a_user_needs_no_privileges,
        a_launcher_is_told_where_its_time_goes,
        any_path_will_do,
        both_runs_get_the_same_input,
        a_daemon_is_trained_and_ended,
        a_command_that_works_only_once_is_tuned_from_samples,
        what_cannot_gain_is_left_out_with_a_reason,
        a_failure_leaves_the_older_bundle,
        a_recording_makes_a_bundle,
        the_files_of_a_running_container_are_found,
    ]
}

#[track_caller]
fn assert_has_the_busy_files(bundle: &str) {
    let status = status(bundle);
    for path in BUSY_FILES {
        let file = status_of(&status, path);
        assert!(file["state"] == "original" && (0.03..0.7).contains(&number(&file, "share")), "{status:#}");
    }
    assert!(!status["files"].to_string().contains(LAUNCHER), "{status:#}");
}

fn the_busy_files_are_found_on_any_machine() {
    build_in("app");
    let (before, temporary) = (snapshot(&scratch("app")), scratch("tmp/x").parent().unwrap().to_owned());
    let expected = cmd![scratch(LAUNCHER), "60"].succeeds().stdout;
    for (denied, runs) in [("", 2), ("unshare,perf_event_open", 2), ("unshare,ptrace", 1)] {
        let tune = hotfold_without(denied).args(["tune", "-o", "fast", "--", LAUNCHER, "60"]);
        let outcome = tune.env("TMPDIR", &temporary).succeeds();
        assert_eq!(outcome.stdout, expected.repeat(runs));
        for text in [["run once", "run twice"][runs - 1], "the kernel", "generated code", "a/plugin.so"] {
            assert!(outcome.complains_of(text), "{outcome}");
        }
        assert_has_the_busy_files("fast");
        for path in BUSY_FILES {
            hotfold!["verify", path, tuned_file("fast", path)].succeeds();
            assert!(number(&inspect(&tuned_file("fast", path)), "coverage") > 0.9);
        }
    }
    assert!(snapshot(&scratch("app")) == before && temporary.read_dir().unwrap().count() == 0);
}

/// The test's own directory may be closed to others.
fn a_user_needs_no_privileges() {
    let home = tempfile::tempdir().unwrap();
    build_in(home.path().join("app"));
    cmd!["cp", HOTFOLD, deny(), home.path()].succeeds();
    let script = format!(
        "cd $0 && ./hotfold tune -o fast -- {HELPER} 60 >/dev/null && ./hotfold run fast -- {HELPER} 0 && \
         ./deny unshare ./hotfold run fast -- {HELPER} 0 && ./hotfold -j2 run fast -- id -u"
    );
    let mut user = fs::metadata("/proc/self").unwrap().uid();
    let mut shell = cmd!["env"];
    if is_root() {
        user = 65534;
        cmd!["chown", "-R", "65534:65534", home.path()].succeeds();
        shell = cmd!["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"];
    }
    assert_eq!(shell.args(["sh", "-c", &script]).arg(home.path()).succeeds().stdout, format!("tuned\ntuned\n{user}\n"));
}

fn a_launcher_is_told_where_its_time_goes() {
    build_in("app");
    for denied in ["", "perf_event_open"] {
        let tune =
            |file| hotfold_without(denied).args(["tune", file, "-o", "app/bin/fast", "--", "{}", "50"]).succeeds();
        let outcome = tune(LAUNCHER);
        assert!(outcome.complains_of("other files") && outcome.complains_of("libwork.so"), "{outcome}");
        assert!(!tune(HELPER).complains_of("warning"));
    }
}

fn any_path_will_do() {
    let odd = Path::new(OsStr::from_bytes(b"a b:'\"{}$\\\n\xff\xc3\xa9"));
    build_in(odd);
    let (helper, bundle) = (scratch(odd).join("libexec/helper"), odd.with_extension("fast"));
    for denied in ["", "unshare,perf_event_open"] {
        hotfold_without(denied).args(args!["tune", "-o", bundle, "--", helper, "60"]).succeeds();
        assert_eq!(hotfold_without(denied).args(args!["run", bundle, "--", helper, "0"]).succeeds().stdout, "tuned\n");
    }
    assert_eq!(hotfold!["status", bundle].succeeds().stdout.lines().filter(|line| !line.contains("%  ")).count(), 1);
    hotfold!["apply", bundle, "--to", odd].succeeds();
    assert_eq!(status_of(&status(&bundle), "helper")["state"], "applied");
}

fn both_runs_get_the_same_input() {
    build_in("app");
    let tune = format!("{HOTFOLD} tune -o fast -- sh -c 'read work && echo $work >>seen && exec {HELPER} $work'");
    for feed in ["yes 30 | TUNE", "echo 30 >input; TUNE <input"] {
        write("seen", "");
        cmd!["sh", "-c", feed.replace("TUNE", &tune)].succeeds();
        assert_eq!(read_text(scratch("seen")), "30\n30\n");
    }
}

fn a_daemon_is_trained_and_ended() {
    build_in("app");
    for denied in ["", "unshare,perf_event_open"] {
        let outcome = hotfold_without(denied).args(["tune", "-o", "fast", "--", HELPER, "daemon", "40"]).succeeds();
        assert!(outcome.complains_of("left helper running") && !outcome.complains_of("second run"), "{outcome}");
        assert!(number(&status_of(&status("fast"), HELPER), "share") > 0.5);
    }
    let programs = fs::read_dir("/proc").unwrap().flatten().filter_map(|it| it.path().join("exe").read_link().ok());
    assert!(!programs.into_iter().any(|program| program == scratch(HELPER)));
}

fn a_command_that_works_only_once_is_tuned_from_samples() {
    build_in("app");
    let script = format!("test -e done || {HELPER} 150; >done");
    assert!(hotfold!["tune", "-o", "fast", "--", "sh", "-c", script].succeeds().complains_of("hardly used"));
    assert_eq!(hotfold!["run", "fast", "--", HELPER, "0"].succeeds().stdout, "tuned\n");
}

fn what_cannot_gain_is_left_out_with_a_reason() {
    build_in("app");
    write("app/a/.plugin.so.hmac", "");
    let script = format!("rm -f made; cp {HELPER} made; echo >>made; ./made {WORK}; {LAUNCHER} {WORK}");
    hotfold!["tune", "-o", "fast", "--skip", "^library$", "--", "sh", "-c", script].for_gain_only().succeeds();
    let status = status("fast");
    for (name, reason) in [("made", "wrote it"), ("a/plugin.so", "hash or signature"), ("libwork.so", "would not gain")]
    {
        let row =
            status["untuned"].as_array().unwrap().iter().find(|row| row["name"].as_str().unwrap().ends_with(name));
        assert!(row.is_some_and(|row| row["reason"].as_str().unwrap().contains(reason)), "{name}: {status:#}");
        assert!(!status["files"].to_string().contains(name));
    }
    assert!(hotfold!["tune", "-o", "brief", "--", HELPER, "0"].succeeds().complains_of("too few"));
}

fn a_failure_leaves_the_older_bundle() {
    build_and_tune();
    let before = snapshot(&scratch("fast"));
    let second_time = |ending| format!("{HELPER} 30; test -e ran && {ending}; >ran");
    let interrupt = "kill -TERM $(cut -d' ' -f4 /proc/$PPID/stat) && exec sleep 60";
    for (script, cause) in
        [("exit 3".into(), "failed"), (second_time("exit 3"), "second run"), (second_time(interrupt), "interrupted")]
    {
        _ = fs::remove_file(scratch("ran"));
        hotfold!["tune", "-o", "fast", "--", "sh", "-c", script].fails_with(cause);
        assert!(snapshot(&scratch("fast")) == before);
    }
    hotfold!["tune", "-o", "new", "--", "./missing"].fails_with("cannot start");
    assert!(!scratch("new").exists());
    write("mine/root/notes", "");
    hotfold!["tune", "-o", "mine", "--", "true"].fails_with("not a bundle");
    assert!(scratch("mine/root/notes").exists());
}

fn a_recording_makes_a_bundle() {
    build_in("app");
    hotfold!["record", "-o", "all.perf", "--", LAUNCHER, "60"].succeeds();
    hotfold!["record", "-o", "one.perf", "--", HELPER, "10"].succeeds();
    hotfold!["optimize", "-p", "-", "one.perf:2", "-o", "fast"].stdin(scratch("all.perf")).succeeds();
    assert_has_the_busy_files("fast");
    // The other plug-in has the same name and nearly the same code, but is not a build of this one.
    assert_eq!(inspect(&tuned_file("fast", BUSY_FILES[1]))["profile"]["builds"].as_array().unwrap().len(), 1);
    assert_eq!(hotfold!["run", "fast", "--", LAUNCHER, "0"].succeeds().stdout, all("tuned"));

    // As if it had run in a container that is gone, of which there is an unpacked image.
    fs::rename(scratch("app"), scratch(scratch("image").join(scratch("app").strip_prefix("/").unwrap()))).unwrap();
    hotfold!["optimize", "-p", "all.perf", "-o", "remote"].fails_with("--profiled-binary");
    hotfold!["optimize", "-p", "all.perf", "--profiled-binary", "image", "-o", "remote"].succeeds();
    let applied = hotfold!["apply", "remote", "--to", "image"].succeeds();
    assert!(BUSY_FILES.iter().all(|path| applied.stderr.contains(path)), "{applied}");

    let profile = scratch("fast/profiles").read_dir().unwrap().next().unwrap().unwrap().path();
    hotfold!["optimize", "-p", profile, "-o", "other"].fails_with("names no files");
}

fn the_files_of_a_running_container_are_found() {
    require_root();
    build_in("app");
    cmd!["sh", "-c", "mkdir inside; mkfifo ready"].succeeds();
    let script = "mount --bind app inside; echo >ready; while :; do inside/libexec/helper 20; done";
    let container = cmd!["unshare", "-m", "sh", "-ec", script].spawn();
    cmd!["cat", "ready"].succeeds();
    let pid = container.child.id().to_string();
    hotfold!["record", "-o", "web.perf", "--pid", pid, "--seconds", "1", "-F", "5000"].succeeds();
    hotfold!["optimize", "-p", "web.perf", "-o", "fast"].succeeds();
    drop(container);
    assert_eq!(status_of(&status("fast"), "inside/libexec/helper")["state"], "changed");
    hotfold!["apply", "fast", "--to", "app"].succeeds();
    assert_eq!(cmd![scratch(HELPER), "0"].succeeds().stdout, "tuned\n");
}

fn a_bundle_counts_and_is_optimized_again() {
    build_and_tune();
    hotfold!["instrument", "fast", "-o", "fast"].fails_with("itself");
    hotfold!["instrument", "fast", "-o", "counting/"].succeeds();
    let counted = hotfold!["run", "counting", "--", LAUNCHER, "1"].for_gain_only().succeeds();
    assert_eq!(counted.stdout, hotfold!["run", "fast", "--", LAUNCHER, "1"].for_gain_only().succeeds().stdout);
    assert!(scratch("counting.counts").read_dir().unwrap().count() >= 3);

    hotfold!["optimize", "counting", "-p", "counting.counts", "-o", "faster"].succeeds();
    let facts = |bundle| inspect(&tuned_file(bundle, HELPER));
    let executed = |bundle| facts(bundle)["profile"]["builds"].to_string();
    assert_eq!([&facts("counting")["mode"], &facts("faster")["mode"]], ["instrumented", "optimized"]);
    assert_eq!(executed("counting"), executed("fast"));
    assert_ne!(executed("faster"), executed("fast"), "the shorter run has replaced the profile");
}
