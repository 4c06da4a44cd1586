//! An output goes through the tools that make packages, and is then debugged as its input is.

use std::os::unix::fs::PermissionsExt;

use super::debuggers::gdb;
use super::{debuggee, line};
use crate::kit::{Program, Trial, read, scratch, test_file, write};

pub fn tests() -> Vec<Trial> {
    tests![a_deb_is_debugged_through_its_dbgsym, debugedit_takes_an_output, mini_debug_info_names_the_copies]
}

/// Its lines from a stop on the rare path, without the directories of the sources.
fn backtrace(program: &Program, settings: &[&str]) -> Vec<String> {
    let lines = gdb(program, &[settings, &["break report", "run judge", "bt"]].concat());
    let without_directory = |line: &String| match line.split_once(" at ") {
        Some((frame, file)) => format!("{frame} at {}", file.rsplit('/').next().unwrap()),
        None => line.clone(),
    };
    lines.iter().filter(|line| line.starts_with('#')).map(without_directory).collect()
}

fn a_deb_is_debugged_through_its_dbgsym() {
    const CONTROL: &str = "Source: app\nMaintainer: Nobody <nobody@example.org>\nRules-Requires-Root: no\n\
        Build-Depends: debhelper-compat (= 13)\n\nPackage: app\nArchitecture: any\nDescription: a test\n";
    const CHANGES: &str = "app (1) unstable; urgency=low\n\n  * First.\n\n -- Nobody <nobody@example.org>  Mon, 01 Jan 2024 00:00:00 +0000\n";
    let program = debuggee("-g");
    let [hotfold, input, counts] = [crate::kit::HOTFOLD.into(), program.file.clone(), program.train(&["train"])]
        .map(|path: std::path::PathBuf| path.display().to_string());
    // The steps of `dh` that touch programs, in its order. All of its sixty take five times as long.
    let rules = format!(
        "#!/bin/sh -e\ncd app\ninstall -D '{input}' debian/app/usr/bin/app\n\
         '{hotfold}' -q optimize debian/app/usr/bin/app -p '{counts}' -o debian/app/usr/bin/app\n\
         dh_dwz\ndh_strip\ndh_gencontrol\ndh_builddeb\n"
    );
    write("app/debian/control", CONTROL);
    write("app/debian/changelog", CHANGES);
    let rules = write("app/debian/rules", rules);
    std::fs::set_permissions(&rules, std::fs::Permissions::from_mode(0o755)).unwrap();
    crate::kit::require("dh_strip");
    assert_eq!(cmd![rules].succeeds().stderr, "");

    for package in ["app_1_amd64.deb", "app-dbgsym_1_amd64.deb"] {
        cmd!["dpkg-deb", "--extract", package, "root"].succeeds();
    }
    let installed = Program::existing(scratch("root/usr/bin/app"));
    assert!(!cmd!["readelf", "-SW", installed.file].succeeds().stdout.contains(" .debug"));
    installed.assert_runs_like(&program, &["judge"]);
    let (expected, reload) = (backtrace(&program, &[]), format!("file {}", installed.file.display()));
    assert!(expected[1].ends_with(&format!("debuggee.c:{}", line("rare"))), "{expected:?}");
    let directory = format!("set debug-file-directory {}", scratch("root/usr/lib/debug").display());
    assert_eq!(backtrace(&installed, &[&directory, &reload]), expected);
}

fn debugedit_takes_an_output() {
    for form in ["gcc -g", "clang -gdwarf-4"] {
        let program = debuggee(form);
        let tuned = program.tuned(&["train"]);
        let said =
            cmd!["debugedit", "-b", test_file("programs"), "-d", "/usr/src/debug/app", "-i", tuned.file].succeeds();
        assert_eq!(said.stderr, "");
        assert_eq!(backtrace(&tuned, &[]), backtrace(&program, &[]));
        let said = hotfold!["optimize", tuned.file, "--scramble", "1", "-o", "again"].succeeds().stderr;
        assert_eq!(said.matches("another tool has changed").count(), 1, "{said}");
    }
}

fn mini_debug_info_names_the_copies() {
    let program = debuggee("");
    let stripped = program.stripped();
    cmd!["objcopy", "--only-keep-debug", program.file, "mini"].succeeds();
    cmd!["xz", "mini"].succeeds();
    cmd!["objcopy", "--add-section", ".gnu_debugdata=mini.xz", stripped.file].succeeds();
    let counts = stripped.train(&["train"]);
    let tuned = stripped.rewrite("optimize", args!["-p", counts]);
    let names = |program| backtrace(program, &[]).concat().replace("[cold]", "");
    assert!(names(&stripped).contains("main") && names(&tuned) == names(&stripped), "{}", names(&tuned));
    assert!(read(tuned.rewrite("optimize", args!["-p", counts]).file) == read(&tuned.file));
}
