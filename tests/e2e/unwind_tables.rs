//! An output holds the old unwind entries once, unless the program reads their table by its address.

use object::{Object, ObjectSection};

use crate::kit::{Elf, Program, Trial, Variant, read, test_file, trial, write};

pub fn tests() -> Vec<Trial> {
    let variants = ["gcc bfd pie", "gcc gold nopie", "clang lld shared", "gcc mold pie", "aarch64 gcc bfd pie"];
    let test = |variant: &'static str| {
        trial(format!("unwind_tables::are_not_repeated::{}", variant.replace(' ', ",")), move || {
            are_not_repeated(variant)
        })
    };
    variants.map(test).into_iter().chain(tests![stay_for_a_program_that_reads_them]).collect()
}

pub fn with_many_frames(source: &str, variant: &str) -> Program {
    Program::build(&[source, "many_frames.S"].map(|name| test_file("programs").join(name)), &Variant::parse(variant))
}

fn table_size(program: &Program) -> usize {
    Elf::read(&program.file).parsed().section_by_name(".eh_frame").unwrap().size() as usize
}

fn has_old_table(output: &Program) -> bool {
    let elf = Elf::read(&output.file);
    elf.parsed().sections().any(|section| section.name().unwrap().starts_with(".hotfold.old.eh_frame"))
}

fn are_not_repeated(variant: &str) {
    let original = with_many_frames("workload.cc", variant);
    let counts = original.train(&["train"]);
    let optimized = original.rewrite("optimize", args!["-p", counts]);
    let growth = read(&optimized.file).len().saturating_sub(read(&original.file).len());
    // The new segments of an AArch64 file are aligned to more than that.
    assert!(!has_old_table(&optimized) && (growth < table_size(&original) / 3 || original.variant.has("aarch64")));
    optimized.assert_runs_like(&original, &["judge"]);
    assert!(read(optimized.rewrite("optimize", args!["-p", counts]).file) == read(&optimized.file));
    let lint = |file| cmd!["eu-elflint", "--gnu-ld", "--quiet", file].run().text();
    assert!(lint(&optimized.file).lines().count() <= lint(&original.file).lines().count(), "{}", lint(&optimized.file));

    for tool in [&original.variant.gnu_tool("strip"), "llvm-strip", "eu-strip"] {
        let stripped = optimized.sibling("stripped");
        assert_eq!(cmd![tool, optimized.file, "-o", stripped.file].succeeds().stderr, "");
        stripped.assert_runs_like(&original, &["judge"]);
        stripped.rewrite("optimize", args!["-p", counts]).assert_runs_like(&original, &["judge"]);
    }
    if variant == "gcc bfd pie" {
        let commands = ["-ex", "catch throw long", "-ex", "run judge", "-ex", "backtrace -past-main"];
        let said = cmd!["gdb", "-batch", "-nx", optimized.file].args(commands).succeeds().stdout;
        assert!(said.contains("in measure") && said.contains("in main") && said.contains("in _start"), "{said}");
    }
}

fn stay_for_a_program_that_reads_them() {
    let label = write("label.ld", "frames = ADDR(.eh_frame);");
    let labelled = format!("-Wl,{}", label.display());
    for variant in [format!("pie {labelled}"), format!("nopie {labelled}"), "lld pie -DWHOLE".into()] {
        let original = with_many_frames("reads_itself.c", &variant);
        let output = original.rewrite("optimize", args!["--scramble", "1"]);
        assert!(has_old_table(&output), "{variant}");
        output.assert_runs_like(&original, &[]);
    }
    // Its start-up code registers the table with the unwinder.
    let original = with_many_frames("workload.cc", "static -Wl,--eh-frame-hdr");
    let optimized = original.tuned(&["train"]);
    assert!(has_old_table(&optimized));
    optimized.assert_runs_like(&original, &["judge"]);
}
