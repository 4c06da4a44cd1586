//! `run` and `compare`, with namespaces and without.

use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::ExitStatusExt;

use super::*;
use crate::kit::read_text;

pub fn tests() -> Vec<Trial> {
    tests![
        a_command_sees_the_tuned_files_and_is_otherwise_itself,
        a_daemon_keeps_the_tuned_files,
        a_command_may_become_another_user,
        an_upgraded_file_runs_as_it_is,
        compare_times_the_originals_even_when_they_are_replaced,
    ]
}

const WAYS: [&str; 2] = ["", "unshare"];

fn run(denied: &str, command: &[&str]) -> Cmd {
    hotfold_without(denied).args(["run", "fast", "--"]).args(command)
}

fn a_command_sees_the_tuned_files_and_is_otherwise_itself() {
    build_and_tune();
    symlink("helper", scratch("app/libexec/alias")).unwrap();
    fs::hard_link(scratch(HELPER), scratch("app/libexec/link")).unwrap();
    cmd!["chmod", "+x", write("script", format!("#!{}\n", scratch(HELPER).display()))].succeeds();
    let before = ["app", "fast"].map(|directory| snapshot(&scratch(directory)));
    for denied in WAYS {
        assert_eq!(run(denied, &[LAUNCHER, "0"]).succeeds().stdout, all("tuned"));
        for command in [&["./script"][..], &["app/libexec/link", "0"], &["env", "-i", "app/libexec/alias", "0"]] {
            assert_eq!(run(denied, command).succeeds().stdout, "tuned\n", "{command:?} without {denied}");
        }
        for name in ["app/libexec/alias", "app/libexec/link"] {
            let command = ["env", name, "who"];
            run(denied, &command).run().assert_same_as(&cmd!["env", name, "who"].succeeds());
        }
        run(denied, &["cp", HELPER, "copy"]).succeeds();
        assert!(read(scratch("copy")) == read(tuned_file("fast", HELPER)));

        assert_eq!(run(denied, &["sh", "-c", "exit 7"]).run().status.code(), Some(7));
        assert_eq!(run(denied, &["sh", "-c", "kill -USR1 $$"]).run().status.signal(), Some(10));
        assert_eq!(run(denied, &["./missing"]).run().status.code(), Some(127));
        let stopped = "sleep 9 & kill -STOP $!; until grep -q '^State:.[Tt]' /proc/$!/status; do sleep 0.01; done";
        run(denied, &["sh", "-c", &format!("{stopped}; kill $!; kill -CONT $!; wait")]).succeeds();
    }
    assert!(["app", "fast"].map(|directory| snapshot(&scratch(directory))) == before);
    assert_eq!(cmd![scratch(LAUNCHER), "0"].succeeds().stdout, all("stock"));
    run("unshare,ptrace", &["true"]).fails_with("hotfold apply");
}

fn a_daemon_keeps_the_tuned_files() {
    build_and_tune();
    cmd!["mkfifo", "go", "out"].succeeds();
    for denied in WAYS {
        run(denied, &["sh", "-c", &format!("setsid sh -c 'read word <go; {LAUNCHER} 0 >out' &")]).succeeds();
        assert_eq!(cmd!["sh", "-c", "echo >go; cat out"].succeeds().stdout, all("tuned"));
    }
}

/// Root in a container lacks the rights to mount, and to look into another user's process.
fn a_command_may_become_another_user() {
    require_root();
    let home = tempfile::tempdir().unwrap();
    build_in(home.path());
    fs::set_permissions(home.path(), fs::Permissions::from_mode(0o755)).unwrap();
    fs::set_permissions(scratch(""), fs::Permissions::from_mode(0o700)).unwrap();
    let launcher = home.path().join("bin/launcher");
    let as_nobody = ["--", "setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", launcher.to_str().unwrap()];
    for (dropped, denied) in [("-mknod", ""), ("-sys_admin,-sys_ptrace", "perf_event_open")] {
        let hotfold = || cmd!["setpriv", "--bounding-set", dropped, deny(), denied, HOTFOLD];
        let outcome = hotfold().args(["tune", "-o", "fast"]).args(as_nobody).arg("50").succeeds();
        assert!(!outcome.complains_of("warning"), "{outcome}");
        assert_eq!(hotfold().args(["run", "fast"]).args(as_nobody).arg("0").succeeds().stdout, all("tuned"));
    }
}

fn an_upgraded_file_runs_as_it_is() {
    build_and_tune();
    // The same size and modification time.
    cmd!["sh", "-c", "touch -r $0 then; sed s/stock/newer/ $0 >new; cat new >$0; touch -r then $0", HELPER].succeeds();
    let outcome = run("", &[LAUNCHER, "0"]).succeeds();
    assert!(
        outcome.stdout == "tuned\ntuned\ntuned\nnewer\n" && outcome.complains_of("helper has changed"),
        "{outcome}"
    );

    write(tuned_file("fast", BUSY_FILES[0]), "\x7fELF");
    run("", &[LAUNCHER, "0"]).fails_with("damaged");
}

fn compare_times_the_originals_even_when_they_are_replaced() {
    build_and_tune();
    hotfold!["apply", "fast"].succeeds();
    let script = format!("{HELPER} 0 | tee -a seen; test $({HELPER} 0) = tuned || {HELPER} 10");
    for denied in WAYS {
        write("seen", "");
        let compare = hotfold_without(denied).args(["compare", "fast", "-n", "9", "--json", "--interleave", "--"]);
        let outcome = compare.args(["sh", "-c", &script]).succeeds();
        assert!(outcome.complains_of("one thing with the originals"), "{outcome}");
        assert_eq!(serde_json::from_str::<Value>(&outcome.stdout).unwrap()["rounds"], 9);
        assert_eq!(["stock", "tuned"].map(|word| read_text(scratch("seen")).matches(word).count()), [10, 10]);
    }
}
