//! Debug files, side tables, and the translation of crash addresses.

use hotfold_base::Random;
use object::{Object, ObjectSection};

use super::debuggers::gdb;
use super::positions::assert_same_positions;
use super::{debuggee, line, scrambled, shipped};
use crate::kit::{Cmd, Elf, Program, Trial, read, scratch, write};

pub fn tests() -> Vec<Trial> {
    tests![
        a_debug_file_gets_a_successor,
        a_debug_file_of_another_build_is_not_used,
        only_a_wanted_debug_file_is_missed,
        what_dwz_has_shrunk_can_grow,
        a_damaged_unit_is_left_out_alone,
        a_missing_split_unit_costs_only_its_own_entries,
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
    let said = hotfold!["optimize", shipped.file, "--scramble", "1", "-o", output]
        .env("HOTFOLD_DEBUG_PATH", "absent")
        .succeeds()
        .stderr;
    assert!(said.contains("debuggee.dbg was not found"), "{said}");
    assert!(!cmd!["readelf", "-S", output].succeeds().stdout.contains("debug"));
}

fn only_a_wanted_debug_file_is_missed() {
    let program = debuggee("-g");
    let link = write("own.debug", "absent");
    cmd!["objcopy", "--strip-all", "--add-gnu-debuglink=own.debug", program.file, "stripped"].succeeds();
    std::fs::remove_file(link).unwrap();
    let scramble = || hotfold!["optimize", "stripped", "--scramble", "1", "-o", "out"];
    let is_missed = |command: Cmd| command.succeeds().stderr.contains("it gets no debug file");
    assert!(!is_missed(scramble()));
    assert!(is_missed(scramble().env("HOTFOLD_DEBUG_PATH", "absent")));
    assert!(!is_missed(hotfold!["instrument", "stripped", "-o", "out"].env("HOTFOLD_DEBUG_PATH", "absent")));
}

fn what_dwz_has_shrunk_can_grow() {
    let program = debuggee("-g");
    cmd!["dwz", program.file].succeeds();
    assert_same_positions(&program, &scrambled(&program).file);
}

fn a_damaged_unit_is_left_out_alone() {
    let program = debuggee("-g");
    let mut elf = Elf::read(&program.file);
    let start = elf.parsed().section_by_name(".debug_info").unwrap().file_range().unwrap().0 as usize;
    let second = start + 4 + u32::from_le_bytes(*elf.bytes[start..].first_chunk().unwrap()) as usize;
    let end = second + 4 + u32::from_le_bytes(*elf.bytes[second..].first_chunk().unwrap()) as usize;
    elf.bytes[end - 40..end].fill(0x7f);
    std::fs::write(&program.file, elf.bytes).unwrap();
    let output = program.sibling("out");
    let said = hotfold!["optimize", program.file, "--scramble", "1", "-o", output.file].succeeds().stderr;
    assert!(said.contains("debuggee_leaf.c is left out") && !said.contains("debuggee.c"), "{said}");
    let lines = gdb(&output, &["break report", "run judge", "bt"]);
    let rare = format!("debuggee.c:{}", line("rare"));
    assert!(lines.iter().any(|text| text.starts_with("#1  work (n=4") && text.ends_with(&rare)), "{lines:#?}");
}

fn a_missing_split_unit_costs_only_its_own_entries() {
    let program = debuggee("-g -gsplit-dwarf");
    std::fs::remove_file(program.file.with_file_name("debuggee-debuggee_leaf.dwo")).unwrap();
    let output = program.sibling("out");
    let said = hotfold!["optimize", program.file, "--scramble", "1", "-o", output.file].succeeds().stderr;
    assert!(said.contains("debuggee_leaf.dwo was not found"), "{said}");
    let lines = gdb(&output, &["break work", "run judge", "print limit"]);
    assert!(lines.contains(&"$1 = 3".into()), "{lines:#?}");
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
            warnings += usize::from(said.contains("it gets no debug information") || said.contains("is left out"));
        }
    }
    assert!(warnings > 20, "only {warnings} files were found to be damaged");
}

/// At each row of the new code, SFrame gives the frame that `.eh_frame` does.
fn sframe_describes_the_copies() {
    let program = debuggee("-Wa,--gsframe");
    let rows = |program: &Program, option| {
        let text = cmd!["readelf", option, program.file].succeeds().stdout;
        let rows = text.lines().map(str::split_whitespace).filter_map(|mut fields| fields.next().zip(fields.next()));
        let rows = rows.filter(|row| row.0.len() == 16).map(|(addr, frame)| (addr, frame.replace("rsp", "sp")));
        rows.filter_map(|(addr, frame)| Some((u64::from_str_radix(addr, 16).ok()?, frame))).collect::<Vec<_>>()
    };
    let old = rows(&program, "--sframe");
    for output in [program.tuned(&["train"]), program.rewrite("instrument", &[])] {
        let (new, copy) = (rows(&output, "--sframe"), Elf::read(&output.file).symbol("work"));
        assert_eq!(new[..old.len()], old);
        let [new, mut expected] = [new, rows(&output, "--debug-dump=frames-interp")]
            .map(|rows| rows.into_iter().filter(|row| copy.contains(&row.0)).collect::<Vec<_>>());
        expected.dedup_by(|later, earlier| later.1 == earlier.1);
        assert!(new.len() > 2 && expected.iter().all(|row| new.contains(row)), "{new:?} lacks some of {expected:?}");
        output.assert_runs_like(&program, &["judge"]);
    }
}

fn a_stripped_output_translates() {
    let program = debuggee("");
    let tuned = program.tuned(&["train"]);
    let [old, new] = [&program, &tuned].map(|program| Elf::read(&program.file).symbol("main").start);
    let said = hotfold!["translate", tuned.stripped().file, format!("{new:#x}"), format!("{old:x}")].succeeds();
    assert_eq!(said.stdout, format!("{old:#x}\n{old:#x}\n"));
    hotfold!["translate", program.file, "10"].fails_with("did not write");
}
