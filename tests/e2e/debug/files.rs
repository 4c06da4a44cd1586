//! Debug files, side tables, and the translation of crash addresses.

use hotfold_base::Random;
use object::{Object, ObjectSection};

use super::debuggers::gdb;
use super::positions::assert_same_positions;
use super::{debuggee, line, scrambled, shipped};
use crate::kit::{Elf, Program, Trial, read, scratch, write};

pub fn tests() -> Vec<Trial> {
    tests![
        a_debug_file_gets_a_successor,
        a_debug_file_of_another_build_is_not_used,
        only_a_wanted_debug_file_is_missed,
        what_dwz_has_shrunk_can_grow,
        damaged_information_is_left_out,
        no_damage_stops_a_rewrite,
        sframe_describes_the_copies,
        a_stripped_output_translates,
    ]
}

fn a_debug_file_gets_a_successor() {
    let program = debuggee("-g");
    let shipped = shipped(&program, &program);
    let tuned = shipped.tuned(&["train"]);
    assert!(Elf::read(&tuned.file).symbols("work").is_empty(), "the output is not stripped");
    assert!(!Elf::read(&tuned.file.with_extension("debug")).symbols("work.cold").is_empty());
    assert_same_positions(&shipped, &tuned.file);
    let lines = gdb(&tuned, &["break report", "run judge", "bt"]);
    assert!(
        lines.iter().any(|text| text.starts_with("#1") && text.ends_with(&format!(":{}", line("rare")))),
        "{lines:#?}"
    );
    assert!(read(scrambled(&tuned).file) == read(scrambled(&shipped).file));
}

fn a_debug_file_of_another_build_is_not_used() {
    let shipped = shipped(&debuggee("-g"), &debuggee("-g -O1"));
    let output = scratch("out");
    let said = hotfold!["optimize", shipped.file, "--scramble", "1", "-o", output].succeeds().stderr;
    assert!(said.contains("debuggee.dbg was not found"), "{said}");
    assert!(!cmd!["readelf", "-S", output].succeeds().stdout.contains("debug"));
}

fn only_a_wanted_debug_file_is_missed() {
    let (program, output) = (debuggee("-g -Wl,--build-id=0x0123456789abcdef"), scratch("out"));
    let linked_to = |name: &str| {
        let (link, stripped) = (write(name, "absent"), scratch("stripped"));
        cmd!["objcopy", "--strip-all", format!("--add-gnu-debuglink={}", link.display()), program.file, stripped]
            .succeeds();
        std::fs::remove_file(link).unwrap();
        stripped
    };
    let scramble = |file: &std::path::Path| hotfold!["optimize", file, "--scramble", "1", "-o", output];
    let is_missed = |said: String| said.contains("it gets no debug file");

    let own = linked_to("own.debug");
    assert!(is_missed(scramble(&own).succeeds().stderr));
    assert!(!is_missed(hotfold!["instrument", own, "-o", output].succeeds().stderr));
    let packaged = linked_to("23456789abcdef.debug");
    assert!(!is_missed(scramble(&packaged).succeeds().stderr));
    assert!(is_missed(scramble(&packaged).env("HOTFOLD_DEBUG_PATH", "absent").succeeds().stderr));
}

fn what_dwz_has_shrunk_can_grow() {
    let program = debuggee("-g");
    cmd!["dwz", program.file].succeeds();
    assert_same_positions(&program, &scrambled(&program).file);
}

fn damaged_information_is_left_out() {
    let (program, output) = (debuggee("-g"), scratch("out"));
    write("junk", [0x7f; 64]);
    cmd!["objcopy", "--update-section", ".debug_abbrev=junk", program.file].succeeds();
    let said = hotfold!["optimize", program.file, "--scramble", "1", "-o", output].succeeds().stderr;
    assert!(said.contains("it gets no debug information"), "{said}");
    assert!(!cmd!["readelf", "-S", output].succeeds().stdout.contains("debug"));
}

fn no_damage_stops_a_rewrite() {
    const TRIES_PER_SECTION: usize = 8;
    let (mut random, mut warnings) = (Random::new(1), 0);
    for form in ["gcc -g", "gcc gold -gdwarf-4 -Wl,--gdb-index", "clang -g -gpubnames"] {
        let program = debuggee(form);
        let (elf, counts) = (Elf::read(&program.file), program.train(&["train"]));
        let file = elf.parsed();
        let sections =
            file.sections().filter(|it| [".debug", ".gdb"].iter().any(|at| it.name().unwrap().starts_with(at)));
        for (start, size) in sections.flat_map(|section| [section.file_range().unwrap(); TRIES_PER_SECTION]) {
            let mut bytes = elf.bytes.clone();
            for _ in 0..3 {
                bytes[start as usize + random.below(size as usize)] = [0, 0x7f, 0x80, 0xff][random.below(4)];
            }
            let said = hotfold!["optimize", write("damaged", bytes), "-p", counts, "-o", "out"].succeeds().stderr;
            warnings += usize::from(said.contains("it gets no debug information"));
        }
    }
    assert!(warnings > 20, "only {warnings} files were found to be damaged");
}

/// Each row of a copy has the rule that its original has, and each function has all its old rules.
fn sframe_describes_the_copies() {
    let program = debuggee("-Wa,--gsframe");
    let tuned = program.tuned(&["train"]);
    let rows = |program: &Program| {
        let text = cmd!["readelf", "--sframe", program.file].succeeds().stdout;
        let rows = text.lines().filter_map(|line| line.trim().split_once(' '));
        rows.filter_map(|(addr, rule)| Some((u64::from_str_radix(addr, 16).ok()?, rule.to_owned()))).collect::<Vec<_>>()
    };
    let (old, new, copy) = (rows(&program), rows(&tuned), Elf::read(&tuned.file).symbol("work"));
    assert_eq!(new[..old.len()], old);
    assert!(new.iter().filter(|row| copy.contains(&row.0)).count() > 2, "{new:#?}");
    for (addr, rule) in new.iter().filter(|row| copy.contains(&row.0)) {
        let frames = hotfold!["translate", tuned.file, format!("{addr:x}")].succeeds().stdout;
        let original = u64::from_str_radix(&frames.split_whitespace().last().unwrap()[2..], 16).unwrap();
        assert_eq!(&old.iter().rfind(|row| row.0 <= original).unwrap().1, rule);
    }
    tuned.assert_runs_like(&program, &["judge"]);
}

fn a_stripped_output_translates() {
    let program = debuggee("");
    let tuned = program.tuned(&["train"]);
    let [old, new] = [&program, &tuned].map(|program| Elf::read(&program.file).symbol("work").start);
    let said = hotfold!["translate", tuned.stripped().file, format!("{new:#x}"), format!("{old:x}")].succeeds();
    assert_eq!(said.stdout, format!("{old:#x}\n{old:#x}\n"));
    hotfold!["translate", program.file, "10"].fails_with("did not write");
}
