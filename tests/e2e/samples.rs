//! Recordings, by `hotfold record` and by perf, and what `optimize` makes of them.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use hotfold_profile::Profile;
use object::Object;

use crate::kit::{Elf, Program, Trial, compile, inspect, number, read, read_text, scratch, skip, write};

pub fn tests() -> Vec<Trial> {
    tests![
        record_follows_threads_forks_and_execs,
        record_attaches_to_a_process_and_keeps_its_samples_on_an_interrupt,
        record_takes_several_processes_with_the_children_that_they_have,
        record_takes_a_control_group_and_whoever_joins_it,
        record_says_what_went_wrong,
        perf_reads_what_record_writes,
        every_form_of_perf_data_gives_the_samples_that_perf_reports,
        a_file_without_a_build_id_is_known_by_its_inode_or_by_the_users_word,
        samples_of_a_replaced_file_are_not_laid_on_its_successor,
        the_summary_accounts_for_every_sample,
        a_recording_of_another_program_is_refused_by_name,
        a_short_or_thin_recording_is_used_with_a_warning,
        tune_can_sample,
    ]
}

fn record(program: &Program, args: &[&str]) -> PathBuf {
    let recording = program.file.with_added_extension("perf");
    hotfold!["record", "-o", recording, "--", program.file].args(args).succeeds();
    recording
}

/// The samples in one function, by way of .fdata.
fn samples_in(function: &str, program: &Program, recording: &Path) -> u64 {
    let fdata = scratch("samples.fdata");
    hotfold!["convert", program.file, "-p", recording, "--format", "fdata", "-o", fdata].succeeds();
    let text = read_text(fdata);
    assert!(text.starts_with("no_lbr"), "{text}");
    let lines = text.lines().map(|line| line.split(' ').collect::<Vec<_>>());
    lines.filter(|fields| fields[1] == function).map(|fields| fields[3].parse::<u64>().unwrap()).sum()
}

fn samples_by_perf(function: &str, recording: &Path) -> u64 {
    let script = cmd!["perf", "script", "--hide-call-graph", "-F", "event,ip,sym", "-i", recording].succeeds().stdout;
    script.lines().filter(|line| line.ends_with(&format!(" {function}")) && !line.contains("page-faults")).count()
        as u64
}

fn has_samples(program: &Program, recording: &Path) -> bool {
    cmd!["perf", "script", "-F", "ip,dso", "-i", recording].succeeds().stdout.contains(program.file.to_str().unwrap())
}

fn record_follows_threads_forks_and_execs() {
    for (variant, how) in [("pie", "thread"), ("lld nopie", "fork")] {
        let (program, recording) = (compile("busy.c", variant), scratch("perf.data"));
        hotfold![
            "record",
            "-F",
            "1000",
            "-o",
            recording,
            "--",
            "sh",
            "-c",
            "\"$@\"; true",
            "sh",
            program.file,
            "200",
            how
        ]
        .succeeds();
        let samples = samples_in("churn", &program, &recording);
        assert!((100..400).contains(&samples), "{samples} samples in 200 ms");
    }
}

fn record_attaches_to_a_process_and_keeps_its_samples_on_an_interrupt() {
    let (program, recording) = (compile("busy.c", "shared"), scratch("out/perf.data"));
    let subject = program.command(&["60000", "thread"]).spawn();
    let pid = subject.child.id().to_string();
    wait_until(|| Path::new("/proc").join(&pid).join("task").read_dir().unwrap().count() == 2);
    let recorder = hotfold!["record", "--pid", pid, "-o", recording].spawn();
    wait_until(|| has_recorded(recorder.child.id(), &program));
    cmd!["sh", "-c", format!("kill -INT {}", recorder.child.id())].succeeds();
    let outcome = recorder.wait();
    assert!(outcome.status.success() && outcome.stderr.contains("Sampling the"), "{outcome}");
    assert!(samples_in("churn", &program, &recording) > 0);

    hotfold!["record", "--pid", pid, "--seconds", "0.1", "-o", recording].succeeds();
}

fn record_takes_several_processes_with_the_children_that_they_have() {
    let programs = [compile("busy.c", "pie"), compile("busy.c", "nopie")];
    let subjects = programs.each_ref().map(|program| program.command(&["60000", "fork"]).spawn());
    let [first, second] = subjects.each_ref().map(|subject| subject.child.id());
    let children = |pid| read_text(format!("/proc/{pid}/task/{pid}/children"));
    wait_until(|| !children(first).is_empty() && !children(second).is_empty());
    // One worker is also named itself, and must not count twice.
    let (recording, list) = (scratch("perf.data"), format!("{second},{}", children(second)));
    let outcome = hotfold!["record", "-o", recording, "--seconds", "0.4", "--pid", first.to_string(), list].run();
    cmd!["sh", "-c", format!("kill {} {}", children(first), children(second))].succeeds();
    assert!(outcome.status.success(), "{outcome}");
    assert!(programs.iter().all(|program| has_samples(program, &recording)));
    let times = cmd!["perf", "script", "-F", "tid,time", "-i", recording].succeeds().stdout;
    for worker in times.lines().filter_map(|line| line.split_whitespace().next()).collect::<BTreeSet<_>>() {
        let fields = times.lines().filter_map(|line| line.trim().strip_prefix(worker)?.trim().strip_suffix(':'));
        let seconds: Vec<f64> = fields.map(|time| time.parse().unwrap()).collect();
        let span = seconds[seconds.len() - 1] - seconds[0];
        assert!(seconds.len() as f64 <= 1100.0 * span + 5.0, "{} samples in {span} s", seconds.len());
    }
}

/// A control group of the test's own.
struct Cgroup(PathBuf);

impl Drop for Cgroup {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir(self.0.join("inner")).and_then(|()| std::fs::remove_dir(&self.0));
    }
}

/// The kernel samples a group of version 2 as a whole. In the `pids` hierarchy, each process is attached by itself.
fn record_takes_a_control_group_and_whoever_joins_it() {
    let programs = ["pie", "nopie", "static"].map(|variant| compile("busy.c", variant));
    let roots = ["", "unified", "pids"].map(|root| Path::new("/sys/fs/cgroup").join(root));
    let groups = roots.iter().filter(|root| root.join("cgroup.procs").exists());
    let groups = groups.map(|root| Cgroup(root.join(format!("hotfold-test-{}", std::process::id()))));
    let groups: Vec<_> = groups.filter(|group| std::fs::create_dir_all(group.0.join("inner")).is_ok()).collect();
    if groups.is_empty() {
        skip("this user cannot make a control group");
    }
    for (group, index) in groups.iter().zip(0..) {
        let [member, joiner, _outsider] = programs.each_ref().map(|program| program.command(&["60000"]).spawn());
        let join = |file, pid: u32| std::fs::write(group.0.join(file), pid.to_string()).unwrap();
        join("inner/cgroup.procs", member.child.id());
        let recording = scratch(format!("{index}/perf.data"));
        let recorder = hotfold!["record", "--cgroup", group.0, "-o", recording].spawn();
        wait_until(|| has_recorded(recorder.child.id(), &programs[0]));
        join("cgroup.procs", joiner.child.id());
        wait_until(|| has_recorded(recorder.child.id(), &programs[1]));
        cmd!["sh", "-c", format!("kill -INT {}", recorder.child.id())].succeeds();
        assert!(recorder.wait().status.success());
        assert_eq!(programs.each_ref().map(|program| has_samples(program, &recording)), [true, true, false]);
    }
}

/// Whether the recorder's file, which has no name yet, holds the program's mapping and some samples after it.
fn has_recorded(recorder: u32, program: &Program) -> bool {
    let path = program.file.as_os_str().as_encoded_bytes();
    let files = std::fs::read_dir(format!("/proc/{recorder}/fd")).unwrap().flatten().map(|entry| entry.path());
    files.filter(|file| file.is_file()).filter_map(|file| std::fs::read(file).ok()).any(|bytes| {
        bytes.windows(path.len()).position(|window| window == path).is_some_and(|at| bytes.len() > at + 8000)
    })
}

fn wait_until(is_done: impl Fn() -> bool) {
    let mut tries = std::iter::repeat_with(|| std::thread::sleep(Duration::from_millis(10))).take(3000);
    assert!(tries.any(|()| is_done()), "waited in vain");
}

fn record_says_what_went_wrong() {
    let recording = scratch("perf.data");
    hotfold!["record", "-o", recording, "--", "no-such-command"].fails_with("cannot run no-such-command");
    hotfold!["record", "-o", recording, "--pid", "2147483647"].fails_with("no process 2147483647");
    hotfold!["record", "-o", recording, "--cgroup", "absent.service"].fails_with("no such control group");
    let idle = cmd!["sleep", "60"].spawn();
    let pid = idle.child.id().to_string();
    wait_until(|| read_text(format!("/proc/{pid}/stat")).contains("(sleep) S"));
    hotfold!["record", "-o", recording, "--pid", pid, "--seconds", "0.05"].fails_with("there were no samples");
    assert!(!recording.exists());
    hotfold!["record", "-o", recording, "--", "false"].fails_with("the command failed");
}

fn perf_reads_what_record_writes() {
    let program = compile("busy.c", "");
    let recording = record(&program, &["100"]);
    let samples = samples_in("churn", &program, &recording);
    assert!(samples > 0 && samples == samples_by_perf("churn", &recording));
}

fn perf_record(options: &str, program: &Program) -> PathBuf {
    let script = format!("perf record --no-buildid-cache -e cpu-clock:u {options} -- \"$0\" 100 fork");
    cmd!["sh", "-c", script, program.file].succeeds();
    scratch(if options.contains("--threads") { "threads" } else { "perf.data" })
}

fn every_form_of_perf_data_gives_the_samples_that_perf_reports() {
    let program = compile("busy.c", "lld -fno-omit-frame-pointer");
    for options in [
        "",
        "-z",
        "-g",
        "-e page-faults:u",
        "--buildid-mmap",
        "--overwrite -m 8M --call-graph dwarf,8192",
        "--threads -o threads",
        "--threads -z -o threads",
        "-o - > perf.data",
    ] {
        let recording = perf_record(options, &program);
        let samples = samples_in("churn", &program, &recording);
        assert!(samples > 0 && samples == samples_by_perf("churn", &recording), "with {options:?}");
        if recording.is_dir() {
            assert_eq!(samples_in("churn", &program, &recording.join("data")), samples);
            std::fs::remove_file(recording.join("data.0")).unwrap();
            hotfold!["convert", program.file, "-p", recording, "-o", "out"].fails_with("data.0 is missing");
            std::fs::remove_dir_all(recording).unwrap();
        }
    }
    let piped = "gzip < perf.data | \"$0\" convert \"$1\" -p - -o piped.profile";
    cmd!["sh", "-c", piped, crate::kit::HOTFOLD, program.file].succeeds();
    assert_eq!(
        samples_in("churn", &program, &scratch("piped.profile")),
        samples_by_perf("churn", &scratch("perf.data"))
    );
}

fn a_file_without_a_build_id_is_known_by_its_inode_or_by_the_users_word() {
    let [program, next] = ["", " -O1"].map(|flags| compile("busy.c", &format!("-Wl,--build-id=none{flags}")));
    let recording = record(&program, &["50"]);
    let copy = program.sibling("copy");
    std::fs::copy(&program.file, &copy.file).unwrap();
    assert!([&program, &copy].iter().all(|program| samples_in("churn", program, &recording) > 0));

    let vouched = hotfold!["convert", copy.file, "-p", recording, "--profiled-binary", copy.file, "-o", "out"];
    assert!(!vouched.succeeds().complains_of("warning"));

    // The same inode, name and number of pages, with other code.
    cmd!["cp", "--preserve=timestamps", next.file, program.file].succeeds();
    let convert = |program: &Program| hotfold!["convert", program.file, "-p", recording, "-o", "out"];
    for program in [&program, &copy] {
        assert!(convert(program).fails_with("for certain").complains_of("--profiled-binary"));
    }
    for program in [&program, &copy] {
        convert(program).arg("--profiled-binary").arg(&copy.file).succeeds();
    }
    let larger = compile("busy.c", "static -Wl,--build-id=none");
    convert(&larger).arg("--profiled-binary").arg(&larger.file).fails_with("no samples of");
}

/// perf finds no build id for a file that was replaced before it started, and the wrong one if that happens meanwhile.
fn samples_of_a_replaced_file_are_not_laid_on_its_successor() {
    let builds = ["", "-O1"].map(|flags| compile("busy.c", flags));
    let perf = "perf record --no-buildid-cache -e cpu-clock:u -o perf.data";
    let before = "./app 60000 & until [ /proc/$!/exe -ef app ]; do sleep 0.01; done; mv next app";
    let scripts = [
        format!("{before}; {perf} -p $! -- sleep 0.3; kill $!; wait"),
        format!("{perf} -- sh -c './app 100; mv next app'"),
    ];
    for script in scripts {
        let script = format!("rm -f app perf.data; cp \"$0\" app; cp \"$1\" next; {script}");
        cmd!["sh", "-c", script, builds[0].file, builds[1].file].succeeds();
        let convert = || hotfold!["convert", "app", "-p", "perf.data", "-o", "out"];
        assert!(convert().fails_with("for certain").complains_of("--profiled-binary"));
        convert().arg("--profiled-binary").arg(&builds[0].file).succeeds();
        let profiled: Vec<_> = Profile::from_native(&read(scratch("out"))).unwrap().builds.into_keys().collect();
        assert_eq!(profiled, [Elf::read(&builds[0].file).parsed().build_id().unwrap().unwrap()]);
    }
}

fn the_summary_accounts_for_every_sample() {
    let program = compile("busy.c", "");
    let recording = perf_record("-e page-faults/period=1/u", &program);
    let events = cmd!["perf", "script", "-F", "event", "-i", recording].succeeds().stdout;
    let said = hotfold!["convert", program.file, "-p", recording, "-o", "out"].succeeds().stderr.replace(',', "");
    let faults = events.matches("page-faults").count();
    assert!(faults > 0 && said.contains(&format!(" {faults} of other events")), "{said}");
    let counts = said.split_once("It holds").unwrap().1.lines().enumerate().flat_map(|(index, line)| {
        line.split(' ').filter_map(|word| word.parse::<usize>().ok()).take(if index == 0 { 1 } else { usize::MAX })
    });
    assert_eq!(counts.sum::<usize>(), events.lines().count(), "{said}");
}

fn a_recording_of_another_program_is_refused_by_name() {
    let (program, other) = (compile("busy.c", ""), compile("workload.cc", ""));
    let recording = record(&program, &["50"]);
    hotfold!["optimize", other.file, "-p", recording, "-o", scratch("out")].fails_with(program.file.to_str().unwrap());
    assert!(!scratch("out").exists());
}

fn a_short_or_thin_recording_is_used_with_a_warning() {
    let program = compile("busy.c", "");
    let whole = read(record(&program, &["50"]));
    let half = write("half.perf", &whole[..whole.len() / 2 + 3]);
    let warnings = hotfold!["optimize", program.file, "-p", half, "-o", scratch("out")].succeeds().stderr;
    assert!(warnings.contains("cut short") && warnings.contains("times as many"), "{warnings}");
}

fn tune_can_sample() {
    let program = compile("busy.c", "");
    let tuned = program.sibling("tuned");
    hotfold!["tune", "--sample", program.file, "-o", tuned.file, "--", "{}", "400"].succeeds();
    tuned.assert_runs_like(&program, &["1"]);
    let report = inspect(&tuned.file);
    assert!(number(&report, "coverage") > 0.98, "{report:#}");
    // A function with few samples of its own, or none, moves along with its caller.
    let [old, new] = [&program, &tuned].map(|program| Elf::read(&program.file));
    assert!(["churn", "brief"].iter().all(|name| new.symbol(name).start > old.symbol(name).start));
    hotfold!["tune", "--sample", program.file, "-o", tuned.file, "--", "false"].fails_with("training command failed");
}
