//! Instrumented programs count exactly, however they run and end.

use std::collections::HashMap;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;

use crate::kit::{Elf, Program, Trial, compile, inspect, number, read, read_text, scratch, write};

pub fn tests() -> Vec<Trial> {
    tests![
        equal_a_single_stepped_run,
        taken_branches_agree_with_a_single_stepped_run,
        survive_every_ending,
        add_up_over_runs,
        add_up_over_concurrent_processes,
        are_exact_in_threads_when_atomic,
        threads_and_forked_workers_count_in_shards_of_their_own,
        are_the_same_in_an_optimized_build,
        carry_a_service_through_three_releases,
        never_reach_a_block_that_did_not_run,
        never_go_to_the_file_of_another_build,
        go_where_the_option_or_the_environment_says,
        an_unusable_file_does_not_stop_the_program,
        survive_the_native_format_and_fdata,
    ]
}

/// One line of an .fdata file. Each end is a function's name and an offset.
struct Branch {
    from: (String, u64),
    to: (String, u64),
    count: u64,
}

fn branches(program: &Program, profile: &Path) -> Vec<Branch> {
    let fdata = scratch("converted.fdata");
    hotfold!["convert", program.file, "-p", profile, "-o", fdata, "--format", "fdata"].succeeds();
    let parse = |line: &str| {
        let fields: Vec<_> = line.split(' ').collect();
        let name = |index: usize| fields[index].split('/').next().unwrap().to_owned();
        let place = |index| (name(index), u64::from_str_radix(fields[index + 1], 16).unwrap());
        Branch { from: place(1), to: place(4), count: fields[7].parse().unwrap() }
    };
    read_text(fdata).lines().map(parse).collect()
}

fn arrivals(branches: &[Branch], function: &str, offset: u64) -> u64 {
    branches.iter().filter(|branch| branch.to.0 == function && branch.to.1 == offset).map(|branch| branch.count).sum()
}

pub fn ticks(program: &Program, profile: &Path) -> u64 {
    arrivals(&branches(program, profile), "tick", 0)
}

/// How often each instruction was followed by each other.
fn single_step(program: &Program) -> HashMap<(u64, u64), u64> {
    let trace = compile("stepper.c", "").command(&[&program.file]).succeeds().stdout;
    let addresses: Vec<_> = trace.lines().map(|line| u64::from_str_radix(line, 16).unwrap()).collect();
    let mut steps = HashMap::new();
    for pair in addresses.windows(2) {
        *steps.entry((pair[0], pair[1])).or_default() += 1;
    }
    steps
}

/// The steps that were jumps or taken branches, by objdump's reading of the program.
fn taken_jumps(program: &Program) -> HashMap<(u64, u64), u64> {
    let listing = cmd!["objdump", "--disassemble", "--no-show-raw-insn", program.file].succeeds().stdout;
    let lines = listing.lines().filter_map(|line| line.trim().split_once(":\t"));
    let instructions: Vec<_> = lines.map(|(at, text)| (u64::from_str_radix(at, 16).unwrap(), text)).collect();
    let mut steps = single_step(program);
    steps.retain(|&(from, to), _| {
        let index = instructions.iter().position(|&(at, _)| at == from).expect("a step outside the listing");
        let (text, goes_on) = (instructions[index].1, instructions.get(index + 1).is_some_and(|next| next.0 == to));
        text.starts_with("jmp") || text.starts_with('j') && !goes_on
    });
    steps
}

fn freestanding() -> Program {
    compile("branches.c", "static -nostdlib -fcf-protection=none")
}

fn equal_a_single_stepped_run() {
    let program = freestanding();
    let elf = Elf::read(&program.file);
    let address = |(function, offset): &(String, u64)| elf.symbol(function).start + offset;
    let branches = branches(&program, &program.train(&[]));
    let mut counted = HashMap::new();
    for branch in branches.iter().filter(|branch| branch.from.0 != "[unknown]") {
        *counted.entry((address(&branch.from), address(&branch.to))).or_default() += branch.count;
    }

    let stepped = single_step(&program);
    for (step, &count) in &counted {
        assert_eq!(count, stepped.get(step).copied().unwrap_or(0), "the count of {step:x?}");
    }
    for (step, count) in taken_jumps(&program) {
        assert_eq!(counted.get(&step), Some(&count), "the count of the jump {step:x?}");
    }
    // Nine in ten of 4 * (10 + 20 + 30 + 40) iterations make the call.
    assert_eq!(arrivals(&branches, "choose", 0), 360);
    assert_eq!(arrivals(&branches, "loops", 0), 1);
}

fn taken_branches_agree_with_a_single_stepped_run() {
    let original = freestanding();
    let optimized = original.tuned(&[]);
    let report = inspect(&optimized.file);
    let [before, after] =
        [("taken_branches.before", &original), ("taken_branches.after", &optimized)].map(|(key, program)| {
            let (claimed, stepped) = (number(&report, key), taken_jumps(program).values().sum::<u64>() as f64);
            assert!((claimed / stepped - 1.0).abs() <= 0.02, "{key} is {claimed}, but {stepped} were taken");
            stepped
        });
    assert!(after < 0.8 * before, "{before} taken branches only fell to {after}");
}

fn survive_every_ending() {
    let endings = [("return", 1000), ("_exit", 1000), ("kill", 1000), ("crash", 1000), ("exec", 2000), ("fork", 3000)];
    for variant in ["pie", "static musl", "shared"] {
        let program = compile("life_cycle.c", variant);
        let instrumented = program.rewrite("instrument", &[]);
        for (ending, expected) in endings {
            instrumented.command(&[ending]).run().assert_same_as(&program.command(&[ending]).run());
            assert_eq!(ticks(&program, &instrumented.counts()), expected, "{variant}, ended by {ending}");
            std::fs::remove_file(instrumented.counts()).unwrap();
        }
    }
}

fn add_up_over_runs() {
    let program = compile("life_cycle.c", "");
    let instrumented = program.rewrite("instrument", &[]);
    for ticks in ["1", "20", "300"] {
        instrumented.command(&["return", ticks]).succeeds();
    }
    assert_eq!(ticks(&program, &instrumented.counts()), 321);
}

fn add_up_over_concurrent_processes() {
    let program = compile("life_cycle.c", "");
    let instrumented = program.rewrite("instrument", &[]);
    // They also race to create the file.
    let running: Vec<_> = (0..12).map(|_| instrumented.command(&["return", "3000000"]).spawn()).collect();
    for outcome in running.into_iter().map(|process| process.wait()) {
        assert!(outcome.status.success() && outcome.stderr.is_empty(), "{outcome}");
    }
    assert_eq!(ticks(&program, &instrumented.counts()), 36_000_000);
}

fn are_exact_in_threads_when_atomic() {
    let program = compile("life_cycle.c", "");
    let instrumented = program.rewrite("instrument", args!["--atomic"]);
    instrumented.command(&["threads", "500000"]).succeeds();
    assert_eq!(ticks(&program, &instrumented.counts()), 2_500_000);
}

fn threads_and_forked_workers_count_in_shards_of_their_own() {
    let program = compile("life_cycle.c", "");
    let sharded = |profile: &Path| {
        number(&inspect(&program.rewrite("instrument", args!["-p", profile]).file), "sharded_counters")
    };
    let [alone, forked] = ["return", "workers"].map(|ending| program.train(&[ending]));
    assert_eq!(sharded(&alone), 0.0, "this profile shows that nothing is started");
    assert!(sharded(&forked) > 0.0);

    for program in [program.clone(), compile("life_cycle.c", "aarch64")] {
        for ending in ["threads", "workers"] {
            let instrumented = program.rewrite("instrument", &[]);
            instrumented.command(&[ending, "400000"]).succeeds();
            assert_eq!(ticks(&program, &instrumented.counts()), 2_000_000, "with {ending}");
            // Lost increments need luck, but the words in use show on one processor too.
            let bytes = read(instrumented.counts());
            let shards = bytes.as_chunks().0.iter().filter(|&&word| u64::from_le_bytes(word) == 400_000).count();
            assert!(shards >= 3, "{shards} words hold the count of one of the {ending}");
        }
    }
}

/// The training leaves much of the code cold, and the judging run then counts there too.
fn are_the_same_in_an_optimized_build() {
    for (variant, concurrent) in [("", "no"), ("", "yes"), ("aarch64", "yes")] {
        let program = compile("workload.cc", variant);
        let judged = |instrumented: Program| {
            instrumented.assert_runs_like(&program, &["judge"]);
            assert_eq!(number(&inspect(&instrumented.file), "functions.unproved"), 0.0);
            let branches = branches(&program, &instrumented.counts()).into_iter();
            // The targets of indirect calls are sampled.
            Vec::from_iter(branches.filter(|it| it.from.0 == it.to.0).map(|it| (it.from, it.to, it.count)))
        };
        let (plain, profile) = (judged(program.rewrite("instrument", &[])), program.train(&["train"]));
        let optimized = judged(program.rewrite("instrument", args!["-p", profile, "--concurrent", concurrent]));
        assert!(plain.len() > 20);
        assert_eq!(optimized, plain, "{variant} {concurrent}");
    }
}

/// Each release is deployed as a counting build that is optimized for the snapshot of the one before.
fn carry_a_service_through_three_releases() {
    let releases = ["", "-DNEXT", "-DNEXT -Os"].map(|variant| compile("releases.c", variant));
    let mut profile = releases[1].tuned(&["300"]).file;
    for (release, ordinal) in releases.iter().zip(1..) {
        let deployed = release.rewrite("instrument", args!["-p", profile]);
        assert!(number(&inspect(&deployed.file), "stale.inferred") > 0.0, "release {ordinal} has changed");
        deployed.assert_runs_like(release, &["3000"]);
        profile = scratch(format!("{ordinal}.profile"));
        hotfold!["snapshot", deployed.counts(), "-o", profile].succeeds();
    }
    let (last, code) = (&releases[2], |program: Program| read(program.file));
    assert!(code(last.rewrite("optimize", args!["-p", profile])) == code(last.tuned(&["3000"])));
}

fn never_reach_a_block_that_did_not_run() {
    const MARKER: &[u8] = b"\xb8RVEN";
    let program = compile("strays.cc", "");
    let elf = Elf::read(&program.file);
    let code = elf.loaded(elf.symbol("subject"));
    let unreached: Vec<_> = (0..code.len()).filter(|&offset| code[offset..].starts_with(MARKER)).collect();
    assert!(unreached.len() >= 5);

    // Threads that share their counters lose increments.
    let (profile, hows) = (program.train(&["exceptions"]), ["threads", "longjmp", "exceptions", "kill"]);
    let builds = [["--concurrent", "no"], ["-p", profile.to_str().unwrap()]];
    for (how, options) in hows.into_iter().flat_map(|how| builds.map(|options| (how, options))) {
        let instrumented = program.rewrite("instrument", args![options[0], options[1]]);
        let outcome = instrumented.command(&[how]).run();
        assert!(outcome.status.success() || (how == "kill" && outcome.status.signal() == Some(9)), "{outcome}");
        let branches = branches(&program, &instrumented.counts());
        let calls = arrivals(&branches, "subject", 0);
        assert!(calls >= 299, "{calls} calls with {how}");
        for &offset in &unreached {
            let count = arrivals(&branches, "subject", offset as u64);
            assert!(count == 0, "with {how}, subject+{offset:#x} never ran, but got {count} of {calls}");
        }
    }
}

fn never_go_to_the_file_of_another_build() {
    // With no build id to tell them apart, and with the same blocks.
    for variant in ["", "-Wl,--build-id=none"] {
        let counts = compile("small.c", &format!("{variant} -DFACTOR=3")).train(&[]);
        let before = read(&counts);
        let other = compile("small.c", &format!("{variant} -DFACTOR=5"));
        let outcome = other.rewrite("instrument", args!["--counts", counts]).command(&["judge"]).succeeds();
        assert_eq!(outcome.stdout, other.command(&["judge"]).succeeds().stdout);
        assert_eq!(outcome.stderr.lines().count(), 1, "it should say so once: {outcome}");
        assert!(read(&counts) == before, "the file changed");
    }
}

fn go_where_the_option_or_the_environment_says() {
    let program = compile("life_cycle.c", "");
    let [by_option, by_variable, folder] = ["option.counts", "variable.counts", "folder"].map(scratch);
    let instrumented = program.rewrite("instrument", args!["--counts", "option.counts"]);
    std::fs::create_dir(&folder).unwrap();
    cmd!["env", "--chdir", folder, instrumented.file, "return", "1"].succeeds();
    instrumented.command(&["return", "20"]).env("HOTFOLD_COUNTS", &by_variable).succeeds();
    instrumented.command(&["return", "300"]).env("HOTFOLD_COUNTS", &folder).succeeds();
    assert_eq!([&by_option, &by_variable, &folder].map(|counts| ticks(&program, counts)), [1, 20, 300]);

    compile("small.c", "").rewrite("instrument", &[]).command(&["train"]).env("HOTFOLD_COUNTS", &folder).succeeds();
    assert_eq!(folder.read_dir().unwrap().count(), 2, "one file for each build");
}

fn an_unusable_file_does_not_stop_the_program() {
    let program = compile("small.c", "");
    let expected = program.command(&["judge"]).succeeds().stdout;
    let instrumented = program.rewrite("instrument", &[]);
    let diary = write("diary.txt", "not counts\n");
    for counts in [diary.clone(), diary.join("under-a-file"), scratch("no").join("folder"), "x".repeat(9000).into()] {
        let outcome = instrumented.command(&["judge"]).env("HOTFOLD_COUNTS", counts).succeeds();
        assert!(outcome.stdout == expected && outcome.stderr.lines().count() == 1, "{outcome}");
    }
    assert_eq!(read_text(diary), "not counts\n");

    instrumented.command(&["train"]).succeeds();
    let whole = read(instrumented.counts());
    for length in [0, 10, 100, whole.len() / 2, whole.len() - 1] {
        write(instrumented.counts(), &whole[..length]);
        assert_eq!(instrumented.command(&["judge"]).succeeds().stdout, expected, "with {length} bytes left");
    }
}

fn survive_the_native_format_and_fdata() {
    let program = compile("life_cycle.c", "");
    let counts = program.train(&["return"]);
    let [native, fdata] = ["hotfold", "fdata"].map(|format| {
        let profile = scratch(format!("profile.{format}"));
        hotfold!["convert", program.file, "-p", counts, "-o", profile, "--format", format].succeeds();
        assert_eq!(ticks(&program, &profile), 1000, "through {format}");
        let optimized = program.rewrite("optimize", args!["-p", profile]);
        optimized.assert_runs_like(&program, &["fork"]);
        assert!(number(&inspect(&optimized.file), "coverage") > 0.98);
        profile
    });
    let merged = scratch("merged");
    for (first, second) in [(&counts, &native), (&fdata, &write("again.fdata", read(&fdata)))] {
        hotfold!["convert", program.file, "-p", first, second, "-o", merged].succeeds();
        assert_eq!(ticks(&program, &merged), 2000);
    }
}
