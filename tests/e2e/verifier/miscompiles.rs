//! The ways in which a rewrite has broken programs. Each test takes a right output, and changes the original under it
//! until the output is wrong in that way.

use hotfold_base::{Addr, Span};
use hotfold_records::EditKind;
use hotfold_verify::Rule;

use super::pair::{Pair, put};
use crate::kit::{Program, Trial, compile, read, test_file};

pub fn tests() -> Vec<Trial> {
    tests![
        a_counter_changes_live_flags,
        a_promoted_call_changes_the_carry,
        call_sites_are_merged,
        code_leaves_a_section_with_bounds,
        a_hash_before_a_function_is_overwritten,
        virtual_slots_become_equal_or_odd,
        a_jump_becomes_a_call_under_bti,
        a_multiplication_follows_a_load,
    ]
}

const SET_IF_EQUAL: [u8; 3] = [0x0f, 0x94, 0xc0];
const SET_IF_CARRY: [u8; 3] = [0x0f, 0x92, 0xc0];

/// The functions whose names start with `kept` get no copy, so only their neighbours' code can do harm.
fn rewritten(program: &Program, is_optimized: bool) -> Pair {
    let mut output = program.rewrite("instrument", args!["--skip", "^kept"]);
    if is_optimized {
        output.command(&["train"]).succeeds();
        output = program.rewrite("optimize", args!["--skip", "^kept", "-p", output.counts()]);
    }
    let pair = Pair::read(program, &output);
    assert_eq!(pair.rule(), None);
    pair
}

fn rule_with(machine: &str, is_optimized: bool, label: &str, bytes: &[u8]) -> Option<Rule> {
    let mut pair = rewritten(&compile("exposed.S", machine), is_optimized);
    pair.put_everywhere(label, bytes);
    pair.rule()
}

fn a_counter_changes_live_flags() {
    for label in ["hole_after_a_return", "hole_behind_a_pointer"] {
        assert_eq!(rule_with("", false, label, &SET_IF_EQUAL), Some(Rule::LiveFlags), "{label}");
    }
    // This block has a counter itself, so the wrong flag is in a register by its end.
    assert_eq!(rule_with("", false, "hole_in_a_case", &SET_IF_EQUAL), Some(Rule::LiveRegister));
    assert_eq!(rule_with("", false, "hole_after_a_return", &SET_IF_CARRY), None, "an increment keeps the carry");
}

fn a_promoted_call_changes_the_carry() {
    assert_eq!(rule_with("", true, "hole_behind_a_pointer", &SET_IF_CARRY), Some(Rule::LiveFlags));
}

fn call_sites_are_merged() {
    const LOAD_RETURN_ADDRESS: [u8; 4] = [0x48, 0x8b, 0x04, 0x24];
    let rule = rule_with("", true, "hole_in_a_callee", &LOAD_RETURN_ADDRESS);
    assert!(matches!(rule, Some(Rule::Successor(_) | Rule::CallSite)), "{rule:?}");
}

fn code_leaves_a_section_with_bounds() {
    let mut pair = rewritten(&compile("exposed.S", ""), false);
    let (lea, end) = (pair.function("hole_for_an_address"), pair.input().section("named").unwrap().span().end);
    pair.put_in_original(lea + 3, &(end.relative_to(lea + 7) as i32).to_le_bytes());
    assert_eq!(pair.rule(), Some(Rule::Bounds));
}

fn a_hash_before_a_function_is_overwritten() {
    assert_eq!(rule_with("", false, "hole_in_a_prefix", &[0x90]), Some(Rule::Data));
}

fn virtual_slots_become_equal_or_odd() {
    let program = compile(test_file("fixtures/any/virtual_calls.cc"), "");
    let pair = Pair::read(&program, &program.tuned(&["train"]));
    let edits: Vec<_> = pair.map().edits.into_iter().filter(|edit| edit.kind == EditKind::Label).collect();
    let (first, other) = (edits[0], edits.iter().find(|edit| edit.original != edits[0].original).unwrap());
    // The relocations that hold the slots may have moved.
    let [old, new] = [pair.input(), pair.output()].map(|image| image.section(".rela.dyn").unwrap().addr);
    let place = |at: Addr| new + (at - old);
    let value = pair.output().integer(place(first.at), 8).unwrap();
    assert_eq!(pair.verdict(place(other.at), &value.to_le_bytes()), Some(Rule::Pointer));
    assert_eq!(pair.verdict(place(first.at), &(value + 1).to_le_bytes()), Some(Rule::Pointer));
}

fn a_jump_becomes_a_call_under_bti() {
    const FEATURES: u64 = 24;
    let program = compile("exposed.S", "aarch64 -Wl,-z,force-bti");
    let mut file = read(&program.file);
    let note: Span = hotfold_elf::Image::parse(&file).unwrap().section(".note.gnu.property").unwrap().span();
    put(&mut file, note.start + FEATURES, &[0]);
    std::fs::write(&program.file, file).unwrap();

    let mut pair = rewritten(&program, true);
    let moved = pair.output().section(".note.gnu.property").unwrap().addr;
    put(&mut pair.old.bytes, note.start + FEATURES, &[1]);
    assert_eq!(pair.verdict(moved + FEATURES, &[1]), Some(Rule::Guarded));
}

fn a_multiplication_follows_a_load() {
    const MULTIPLY_ADD: u32 = 0x9b03_1040;
    assert_eq!(rule_with("aarch64", true, "hole_after_a_load", &MULTIPLY_ADD.to_le_bytes()), Some(Rule::Erratum));
}
