//! An instrumented program in a container or a hardened service: it runs right, and counts or says why not.

use crate::counts::ticks;
use crate::kit::{Cmd, Program, Trial, compile, read_text, scratch, skip};

pub fn tests() -> Vec<Trial> {
    tests![
        the_environment_is_found_without_proc,
        a_read_only_or_full_disk_is_named,
        processes_get_lanes_of_their_own_on_overlayfs,
        counts_are_not_copied_on_write,
        start_up_passes_the_usual_filters_and_interruptions,
    ]
}

/// Runs a script with mounts of its own, in which `$0` is the program.
fn with_mounts(script: &str, program: &Program) -> Cmd {
    if !cmd!["unshare", "-rm", "true"].run().status.success() {
        skip("it needs a user namespace");
    }
    let file =
        if program.variant.has("shared") { program.linked.with_file_name("launcher") } else { program.file.clone() };
    cmd!["unshare", "-rm", "sh", "-ec", script, file].env("LD_LIBRARY_PATH", program.file.parent().unwrap())
}

fn the_environment_is_found_without_proc() {
    for variant in ["pie", "static musl", "shared"] {
        let (program, counts) = (compile("life_cycle.c", variant), scratch(format!("{variant}.counts")));
        let instrumented = program.rewrite("instrument", &[]);
        let script = "mount -t tmpfs none /proc; $0 return 7";
        with_mounts(script, &instrumented).env("HOTFOLD_COUNTS", &counts).succeeds();
        with_mounts(script, &instrumented).succeeds();
        assert_eq!([counts, instrumented.counts()].map(|counts| ticks(&program, &counts)), [7, 7], "{variant}");
    }
}

fn a_read_only_or_full_disk_is_named() {
    let instrumented = compile("life_cycle.c", "").rewrite("instrument", args!["--counts", "disk"]);
    std::fs::create_dir(scratch("disk")).unwrap();
    // There is no room for the template, and then none for a lane.
    for (options, reason) in [("ro", "read-only"), ("size=4k,nr_inodes=1", "no room"), ("size=64k", "no room")] {
        let outcome =
            with_mounts(&format!("mount -t tmpfs -o {options} none disk; $0 threads"), &instrumented).succeeds();
        assert!(outcome.stderr.lines().count() == 1 && outcome.stderr.contains(&format!(" {reason} ")), "{outcome}");
    }
}

fn processes_get_lanes_of_their_own_on_overlayfs() {
    let instrumented = compile("life_cycle.c", "").rewrite("instrument", args!["--counts", "merged"]);
    // Each process shows its lane and then starts the next, and the last round comes after all those have ended.
    let script = "mkdir lower upper work merged
        mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work none merged || exit 77
        export THEN='grep counts /proc/$PPID/maps; [ $((LEFT)) = 0 ] || LEFT=$((LEFT - 1)) $PROGRAM system' PROGRAM=$0
        LEFT=2 $0 system; $0 system";
    let outcome = with_mounts(script, &instrumented).run();
    if outcome.status.code() == Some(77) {
        skip("it needs overlayfs");
    }
    let lanes: Vec<_> = outcome.stdout.lines().filter_map(|line| line.split(' ').nth(2)).collect();
    assert!(matches!(lanes[..], [a, b, c, again] if a < b && b < c && again == a), "{outcome}");
}

/// The file system only claims to be Btrfs.
fn counts_are_not_copied_on_write() {
    let instrumented = compile("branches.c", "static -nostdlib -fcf-protection=none").rewrite("instrument", &[]);
    let asks = |options: &[&str]| {
        cmd!["strace", "-o", "trace"].args(options).arg(&instrumented.file).succeeds();
        std::fs::remove_file(instrumented.counts()).unwrap();
        read_text(scratch("trace")).contains("FS_IOC_SETFLAGS, [FS_NOCOW_FL]")
    };
    assert!(asks(&["-e", "inject=fstatfs:poke_exit=@arg2=3e68239100000000"]));
    assert!(!asks(&["-e", "inject=fstatfs:poke_exit=@arg2=53ef000000000000"]));
}

/// Those that the default profile of Docker allows, and systemd's groups `@default`, `@basic-io` and `@file-system`.
const ALLOWED: &str = "clock_gettime close execve exit exit_group fallocate fcntl fstatfs getpgid getpid linkat mmap munmap \
                       openat pread64 prlimit64 pwrite64 read renameat2 unlinkat write";

fn start_up_passes_the_usual_filters_and_interruptions() {
    let program = compile("branches.c", "static -nostdlib -fcf-protection=none");
    let instrumented = program.rewrite("instrument", &[]);
    for fault in ["fallocate:error=EINTR:when=1", "fallocate:error=EPERM", "linkat:error=EPERM"] {
        for _first_and_later in 0..2 {
            let outcome = cmd!["strace", "-o", "trace", "-e", format!("inject={fault}"), instrumented.file].succeeds();
            assert!(outcome.stderr.is_empty(), "with {fault}: {outcome}");
            let trace = read_text(scratch("trace"));
            let mut calls = trace.lines().filter_map(|line| Some(line.split_once('(')?.0));
            assert_eq!(calls.find(|&call| ALLOWED.split(' ').all(|allowed| allowed != call)), None);
        }
        hotfold!["snapshot", instrumented.counts(), "-o", "profile"].succeeds();
        std::fs::remove_file(instrumented.counts()).unwrap();
    }
}
