//! The loop of a service: deploy only optimized files, sample those, and optimize the next release from the samples.

use std::path::{Path, PathBuf};

use hotfold_base::Random;
use hotfold_profile::{FunctionProfile, Kind, Profile};
use object::{Object, ObjectSection};
use serde_json::Value;

use crate::kit::{Elf, Program, Trial, compile, inspect, number, read, read_text, scratch, test_file, write};

pub fn tests() -> Vec<Trial> {
    tests![
        an_output_gives_what_its_original_gives,
        a_stripped_output_gives_the_same_code,
        an_output_whose_code_was_changed_is_refused,
        an_output_keeps_what_patchelf_has_done,
        the_last_release_is_matched_with_or_without_symbols,
        max_stale_fails_a_decayed_profile,
        an_unrelated_profile_is_refused,
        one_recording_of_two_stripped_deployments_is_used_whole,
        the_deployed_file_is_found_at_its_path_or_in_perfs_cache,
        samples_revise_the_counts_that_an_output_remembers,
        a_fleet_can_switch_over_from_bolt,
        any_counts_give_a_correct_program,
        blocks_are_listed_with_their_counts,
        compiler_stats_are_summed_over_objects,
    ]
}

const SHORT: &[&str] = &["3000"];
/// Long enough for some hundred samples.
const LONG: &str = "6000000";

fn releases(variant: &str) -> [Program; 2] {
    [compile("releases.c", variant), compile("releases.c", &format!("{variant} -DNEXT"))]
}

fn after(tool: &str, program: &Program) -> Program {
    let stripped = program.sibling(tool);
    cmd![tool, program.file, "-o", stripped.file].succeeds();
    stripped
}

fn section(program: &Program, name: &str) -> Vec<u8> {
    Elf::read(&program.file).parsed().section_by_name(name).unwrap().data().unwrap().to_vec()
}

/// The copy of each function in `optimized`, as `inspect` lists it.
fn copies(optimized: &Program) -> Vec<Value> {
    let json = hotfold!["inspect", optimized.file, "--json", "--blocks"].succeeds().stdout;
    serde_json::from_str::<Value>(&json).unwrap()["blocks"].as_array().unwrap().clone()
}

/// Whether the function of this name in `original` has a copy in `optimized`.
fn is_copied(name: &str, original: &Program, optimized: &Program) -> bool {
    let start = Elf::read(&original.linked).symbol(name).start;
    let blocks = copies(optimized).into_iter().flat_map(|copy| copy["blocks"].as_array().unwrap().clone());
    blocks.into_iter().any(|block| block["original"] == start)
}

fn an_output_gives_what_its_original_gives() {
    for variant in ["pie", "clang lld shared", "gold nopie stripped", "mold -Wl,--build-id=none"] {
        let program = compile("workload.cc", variant);
        let counts = program.train(&["train"]);
        let optimized = program.rewrite("optimize", args!["-p", counts]);
        let (scrambled, instrumented) =
            (program.rewrite("optimize", args!["--scramble", "1"]), program.rewrite("instrument", &[]));
        for output in [&optimized, &scrambled, &instrumented] {
            assert!(read(output.rewrite("optimize", args!["-p", counts]).file) == read(&optimized.file), "{variant}");
            hotfold!["verify", output.file, optimized.file].succeeds();
        }
        optimized.tuned(&["judge"]).assert_runs_like(&program, &["judge"]);
    }
}

fn a_stripped_output_gives_the_same_code() {
    for variant in ["pie", "lld nopie -fno-asynchronous-unwind-tables", "static"] {
        let program = compile("releases.c", variant);
        let counts = program.train(SHORT);
        let optimized = program.rewrite("optimize", args!["-p", counts]);
        // llvm-strip rejects bfd's static programs as they are linked.
        for tool in
            ["strip", "llvm-strip", "eu-strip"].into_iter().filter(|&tool| (tool, variant) != ("llvm-strip", "static"))
        {
            let stripped = after(tool, &optimized);
            assert_eq!(inspect(&stripped.file), inspect(&optimized.file));
            let again = stripped.rewrite("optimize", args!["-p", counts]);
            for name in [".hotfold.text", ".text"] {
                assert!(section(&again, name) == section(&optimized, name), "{name} after {tool}, {variant}");
            }
            again.assert_runs_like(&program, SHORT);
        }
    }
}

fn an_output_whose_code_was_changed_is_refused() {
    let optimized = compile("releases.c", "").tuned(SHORT);
    let mut elf = Elf::read(&optimized.file);
    let start = elf.parsed().section_by_name(".fini").unwrap().file_range().unwrap().0;
    elf.bytes[start as usize + 8] ^= 1;
    std::fs::write(&optimized.file, elf.bytes).unwrap();
    hotfold!["instrument", optimized.file, "-o", scratch("out")].fails_with("changed after hotfold wrote it");
}

fn an_output_keeps_what_patchelf_has_done() {
    const LONG_PATH: &str = "/opt/a/path/that/needs/a/larger/string/table";
    const INTERPRETER: &str = "/lib64/../lib64/ld-linux-x86-64.so.2";
    for variant in ["gcc -Wl,-rpath,/build/lib", "clang lld nopie stripped", "gcc shared"] {
        let program = compile("releases.c", variant);
        let counts = program.train(SHORT);
        let mut output = program.rewrite("optimize", args!["-p", counts]);
        let code = section(&output, ".hotfold.text").len();
        let edits = [
            ("set-rpath", "rpath", "/opt/lib"),
            ("set-rpath", "rpath", LONG_PATH),
            ("add-needed", "needed", "libm.so.6"),
        ];
        let interpreter = (!program.variant.has("shared")).then_some(("set-interpreter", "interpreter", INTERPRETER));
        for (edit, query, value) in edits.into_iter().chain(interpreter) {
            cmd!["patchelf", format!("--{edit}"), value, output.file].succeeds();
            output = output.rewrite("optimize", args!["-p", counts]);
            let said = cmd!["patchelf", format!("--print-{query}"), output.file].succeeds().stdout;
            assert_eq!(
                (said.lines().next(), section(&output, ".hotfold.text").len()),
                (Some(value), code),
                "{variant}"
            );
            output.assert_runs_like(&program, SHORT);
            output.stripped().assert_runs_like(&program, SHORT);
        }
    }
}

fn the_last_release_is_matched_with_or_without_symbols() {
    for variant in ["gcc", "gcc stripped", "clang nopie stripped"] {
        let [old, new] = releases(variant);
        let optimized = new.rewrite("optimize", args!["-p", old.train(SHORT)]);
        optimized.assert_runs_like(&new, SHORT);
        let report = inspect(&optimized.file);
        let [exact, inferred, lost] = ["exact", "inferred", "lost"].map(|key| number(&report["stale"], key));
        assert!(exact > 0.2 && inferred > 0.2 && lost > 0.0 && lost < 0.05, "{variant}: {report:#}");
        assert!((exact + inferred + lost - 1.0).abs() < 1e-9);
        let retired = format!("{:#x}", Elf::read(&old.linked).symbol("retired").start);
        assert_eq!(
            report["stale"]["unmatched"][0]["name"],
            if old.variant.has("stripped") { &retired } else { "retired" }
        );
        for (name, is_hot) in [("fingerprint", true), ("handle", true), ("newcomer", true), ("never_called", false)] {
            assert_eq!(is_copied(name, &new, &optimized), is_hot, "{name}, {variant}");
        }
    }
}

fn max_stale_fails_a_decayed_profile() {
    let [old, new] = releases("");
    let (counts, output) = (old.train(SHORT), scratch("out"));
    hotfold!["optimize", new.file, "-p", counts, "--max-stale", "10", "-o", output].fails_with("stale");
    assert!(!output.exists());
    new.rewrite("optimize", args!["-p", counts, "--max-stale", "90%"]);
    old.rewrite("optimize", args!["-p", counts, "--max-stale", "0"]);
}

fn an_unrelated_profile_is_refused() {
    for variant in ["pie", "static stripped"] {
        let (program, counts) = (compile("workload.cc", variant), compile("releases.c", variant).train(&["300000"]));
        hotfold!["optimize", program.file, "-p", counts, "-o", scratch("out")].fails_with("another program");
    }
}

fn record(programs: &[&Program]) -> PathBuf {
    let (recording, script) =
        (programs[0].file.with_added_extension("perf"), format!("for file; do \"$file\" {LONG}; done"));
    hotfold!["record", "-o", recording, "--", "sh", "-c", script, "sh"]
        .args(programs.iter().map(|program| &program.file))
        .succeeds();
    recording
}

fn moved_away(program: &Program, to: impl AsRef<Path>) -> PathBuf {
    let path = scratch(to);
    std::fs::rename(&program.file, &path).unwrap();
    path
}

fn one_recording_of_two_stripped_deployments_is_used_whole() {
    let [old, new] = releases("");
    let optimized = [&old, &new].map(|program| program.tuned(SHORT));
    let deployed = [after("llvm-strip", &optimized[0]), after("eu-strip", &optimized[1])];
    let recording = record(&[&deployed[0], &deployed[1]]);
    let kept = moved_away(&deployed[0], "first");
    moved_away(&deployed[1], "second");
    hotfold!["optimize", new.file, "-p", recording, "-o", scratch("out")].fails_with("--profiled-binary");

    // The second is given as it was before it was stripped.
    let next = new
        .rewrite("optimize", args!["-p", recording, "--profiled-binary", kept, "--profiled-binary", optimized[1].file]);
    next.assert_runs_like(&new, SHORT);
    let report = inspect(&next.file);
    let builds = report["profile"]["builds"].as_array().unwrap();
    for program in [&old, &new] {
        let build = builds.iter().find(|build| build["build_id"] == inspect(&program.file)["build_id"]);
        assert!(number(build.unwrap(), "samples") > 100.0, "{report:#}");
    }
    assert!(number(&report, "stale.lost") < 0.1 && is_copied("fingerprint", &new, &next), "{report:#}");
}

fn the_deployed_file_is_found_at_its_path_or_in_perfs_cache() {
    let [old, new] = releases("stripped");
    let deployed = after("strip", &old.tuned(SHORT));
    let recording = record(&[&deployed]);
    let by_path = new.rewrite("optimize", args!["-p", recording]);
    assert!(is_copied("handle", &new, &by_path));

    let id = inspect(&deployed.file)["build_id"].as_str().unwrap().to_owned();
    moved_away(&deployed, format!("cache/.build-id/{}/{}/elf", &id[..2], &id[2..]));
    hotfold!["optimize", new.file, "-p", recording, "-o", scratch("out")]
        .env("PERF_BUILDID_DIR", scratch("cache"))
        .succeeds();
    assert!(read(scratch("out")) == read(&by_path.file));
}

fn samples_revise_the_counts_that_an_output_remembers() {
    let program = compile("releases.c", "");
    let from_samples_of = |deployed: &Program| {
        let recording = scratch("recording");
        hotfold!["record", "-o", recording, "--", deployed.file, LONG].succeeds();
        program.rewrite("optimize", args!["-p", recording])
    };
    let instructions = |optimized: &Program| number(&inspect(&optimized.file), "instructions.before");
    let deployed = program.tuned(SHORT);
    let kept = instructions(&from_samples_of(&deployed)) / instructions(&deployed);
    assert!((0.5..2.0).contains(&kept), "{kept}");

    let idle = program.tuned(&["0"]);
    assert!(!is_copied("handle", &program, &idle));
    assert!(is_copied("handle", &program, &from_samples_of(&idle)));
}

fn a_fleet_can_switch_over_from_bolt() {
    let [old, new] = releases("-Wl,--emit-relocs");
    let (fdata, yaml, bolted) = (scratch("old.fdata"), scratch("old.yaml"), old.sibling("bolted"));
    hotfold!["convert", old.file, "-p", old.train(SHORT), "--format", "fdata", "-o", fdata].succeeds();
    let options = ["--enable-bat", "--reorder-blocks=ext-tsp", "--split-functions", "--split-all-cold"];
    cmd!["llvm-bolt-22", old.file, "--data", fdata, "-w", yaml, "-o", bolted.file].args(options).succeeds();

    let recording = record(&[&bolted]);
    let translated = old.rewrite("optimize", args!["-p", recording]);
    assert_eq!(number(&inspect(&translated.file), "stale.exact"), 1.0);
    hotfold!["convert", old.file, "-p", recording, "--format", "fdata", "-o", scratch("samples.fdata")].succeeds();
    let samples = read_text(scratch("samples.fdata"));
    assert!(samples.contains(" checksum/") && !samples.contains("never_called"), "{samples}");
    for options in [&args!["-p", recording][..], args!["-p", yaml], args!["-p", fdata, "--profiled-binary", old.file]] {
        let next = new.rewrite("optimize", options);
        assert!(is_copied("handle", &new, &next) && number(&inspect(&next.file), "stale.lost") < 0.6, "{options:?}");
    }
    bolted.tuned(SHORT).assert_runs_like(&old, SHORT);
}

/// Once as the profile of this build, and once as that of another, which goes through matching and inference.
fn any_counts_give_a_correct_program() {
    let fixtures = ["../../programs/workload.cc", "switches.c", "computed_goto.c", "non_local_jumps.c"];
    for (fixture, seed) in fixtures.into_iter().zip(0..) {
        let [program, other] =
            ["gcc", "gcc -O1"].map(|variant| compile(test_file("fixtures/any").join(fixture), variant));
        let mut random = Random::new(seed);
        for counts in [program.train(&["judge"]), other.train(&["judge"])] {
            for kind in Kind::ALL {
                let mut profile = Profile::from_counts(&read(&counts)).unwrap();
                let functions = profile.builds.values_mut().flat_map(|build| build.functions.values_mut());
                functions.for_each(|function| randomize(function, kind, &mut random));
                let (mut bytes, output) = (Vec::new(), program.sibling("optimized"));
                profile.write(&mut bytes).unwrap();
                let outcome =
                    hotfold!["optimize", program.file, "-p", write("arbitrary", bytes), "-o", output.file].run();
                if !outcome.stderr.contains("another program") {
                    assert!(outcome.status.success(), "{fixture}: {outcome}");
                    output.assert_runs_like(&program, &["judge"]);
                }
            }
        }
    }
}

fn randomize(function: &mut FunctionProfile, kind: Kind, random: &mut Random) {
    let mut tally = function.tallies.remove(&Kind::Counts).unwrap();
    for count in tally.blocks.iter_mut().chain(&mut tally.edges).chain(tally.calls.values_mut()) {
        *count = [0, 1, random.bits() >> random.below(64), u64::MAX][random.below(4)];
    }
    function.tallies.insert(kind, tally);
}

fn blocks_are_listed_with_their_counts() {
    let program = compile("releases.c", "");
    let optimized = program.tuned(SHORT);
    let handle = Elf::read(&program.file).symbol("handle").start;
    let mut entry_counts = Vec::new();
    for copy in copies(&after("strip", &optimized)) {
        let mut end = number(&copy, "address");
        for block in copy["blocks"].as_array().unwrap() {
            assert_eq!(number(block, "address"), end);
            end += number(block, "size");
            entry_counts.extend((block["original"] == handle).then(|| number(block, "count")));
        }
        assert_eq!(end, number(&copy, "address") + number(&copy, "size"));
    }
    assert!(!entry_counts.is_empty() && entry_counts.iter().all(|&count| count == 3000.0), "{entry_counts:?}");

    let report = inspect(&optimized.file);
    // The compiler has laid out so small a program well already.
    assert!(number(&report, "layout_score.after") >= 0.9 * number(&report, "layout_score.before"), "{report:#}");
    assert!(number(&report, "hot_bytes.after") >= number(&report, "bytes.new"), "{report:#}");
    assert!(hotfold!["inspect", program.file, "--blocks=^handle$"].succeeds().stdout.contains(&format!("{handle:#x}")));
}

fn compiler_stats_are_summed_over_objects() {
    let profile = "one:900:10\n 1: 100 gone:100\n 2: 30 two:30\ntwo:700:10\n 1: 70 gone:70\n 5: 8 other:8\n";
    let sources = [
        (
            "one.c",
            "int two(int);\nint one(int x) {\n  x *= 3;\n  return two(x) + 1;\n}\nint main(void) { return one(0); }\n",
        ),
        ("two.c", "int two(int x) {\n  return x - 1;\n}\n"),
    ];
    let (profile, mut printed) =
        (format!("-fprofile-sample-use={}", write("samples.txt", profile).display()), [0.0; 2]);
    let flags = ["-O2", "-g", "-c", "-mllvm", "-persist-profile-staleness", "-mllvm", "-report-profile-staleness"];
    for (name, source) in sources {
        // "(1/2) of callsites' profile are invalid and ..."
        let report = cmd!["clang-22", profile, write(name, source)].args(flags).succeeds().stderr;
        let line = report.lines().find(|line| line.contains("of callsites' profile are invalid")).unwrap();
        let numbers = line[1..].split(['/', ')']).map(|number| number.parse::<f64>().unwrap());
        printed.iter_mut().zip(numbers).for_each(|(sum, number)| *sum += number);
    }
    cmd!["clang-22", "one.o", "two.o", "-o", "linked"].succeeds();
    let linked = Program::existing(scratch("linked"));
    for program in [&linked, &linked.rewrite("optimize", args!["--scramble", "1"])] {
        let stats = &inspect(&program.file)["compiler_stats"];
        let invalid = number(stats, "NumMismatchedCallsites") + number(stats, "NumRecoveredCallsites");
        assert_eq!([invalid, number(stats, "TotalProfiledCallsites")], printed);
    }
    assert_eq!(printed, [3.0, 4.0]);
}
