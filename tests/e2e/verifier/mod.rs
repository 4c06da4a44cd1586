//! The verifier accepts an output, and then rejects it with each kind of damage, for the right reason.

mod miscompiles;
mod mutants;
mod pair;
mod sinking;

use hotfold_base::{Addr, Reader, Span};
use hotfold_elf::unwind::Fde;
use hotfold_elf::{Segment, abi};
use hotfold_isa::{Flow, Insn, Reference, Role};
use hotfold_records::{EditKind, OwnTable, RunKind, StoredWitness, Witness};
use hotfold_verify::{Rule, verify};

use self::pair::{Pair, put};
use crate::kit::{Elf, Trial, compile, inspect, number, scratch, trial, write};
use crate::unwind_tables::with_many_frames;

pub fn tests() -> Vec<Trial> {
    let mut trials = tests![
        the_command_names_the_fault,
        a_function_that_fails_its_proof_gets_a_plain_copy,
        a_branch_into_a_redirect_is_found,
        only_unused_unwind_tables_may_be_left_out,
        an_inlined_frame_is_checked
    ];
    for machine in ["x86_64", "aarch64"] {
        trials.push(trial(format!("verifier::damage_is_found::{machine}"), move || damage_is_found(machine)));
        trials.push(trial(format!("verifier::only_identical_functions_are_folded::{machine}"), move || {
            folding_is_checked(machine)
        }));
    }
    trials.extend(miscompiles::tests().into_iter().chain(mutants::tests()).chain(sinking::tests()));
    trials
}

fn damage_is_found(machine: &str) {
    let program = compile("every_edit.cc", machine);
    let (instrumented, optimized) = (program.rewrite("instrument", &[]), program.tuned(&[]));
    for output in [&instrumented, &optimized] {
        let pair = Pair::read(&program, output);
        let report = verify(&pair.input(), &pair.output()).unwrap();
        assert!(report.fragments >= 4 && report.instructions > 50 && report.edits >= 4, "{report:?}");
        for damage in [control_flow, references, tables, unwind_data, handlers, stray_bytes, headers, witness] {
            damage(&pair);
        }
    }
    let pair = Pair::read(&program, &instrumented);
    // A counter may change to another counter, and a probe may give its site any number and pause on any condition. On AArch64 both may also compute
    // other values, and work in other dead registers.
    let harmless = if machine == "aarch64" { [96, 128] } else { [16, 44] };
    pair.assert_flips_break(pair.run("choose", RunKind::Counter).span, harmless[0], |rule| rule == Rule::Access);
    pair.assert_flips_break(pair.run("choose", RunKind::TargetProbe).span, harmless[1], |rule| {
        rule == Rule::Subroutine
    });
}

fn is_successor(rule: Rule) -> bool {
    matches!(rule, Rule::Successor { .. })
}

fn control_flow(pair: &Pair) {
    let redirect = pair.edit(|kind| kind == EditKind::Redirect).unwrap();
    let call = pair.copied("guarded", |insn| insn.flow == Flow::Call);
    for span in [pair.run("choose", RunKind::Branch).span, call, redirect] {
        // A target may move to a jump or to padding that leads to the same place.
        pair.assert_flips_break(span, 2, is_successor);
    }
    let jump = pair.run("choose", RunKind::Jump).span;
    assert_eq!(pair.verdict(jump.start, &pair.jump(jump, jump.start)), Some(Rule::NoProgress));
    assert_eq!(pair.verdict(redirect.start, &pair.jump(redirect, redirect.start)), Some(Rule::NoProgress));
}

fn references(pair: &Pair) {
    let is_relative = |insn: &Insn| matches!(insn.reference, Reference::Access | Reference::Page);
    pair.assert_every_flip_breaks(pair.copied("add", is_relative), |rule| {
        matches!(rule, Rule::Access | Rule::LiveRegister)
    });
}

fn tables(pair: &Pair) {
    let own =
        pair.output().section(OwnTable::SECTION).map(|section| Span::sized(section.addr + OwnTable::HEADER_SIZE, 4));
    let entry = own.or(pair.edit(|kind| matches!(kind, EditKind::TableEntry { .. }))).unwrap();
    let neighbour = pair.output().read(Span::sized(entry.end, 4)).unwrap();
    assert!(pair.verdict(entry.start, neighbour).is_some_and(is_successor));
    if own.is_some() {
        // A sum may set the flags, or shift by nothing in another way.
        pair.assert_flips_break(pair.run("choose", RunKind::Lookup).span, 4, |rule| rule == Rule::Target);
    }
}

fn unwind_data(pair: &Pair) {
    let program = |fde: &Fde| Span::sized(pair.address_of(fde.instructions), 3);
    let new = pair.fde(pair.fragment("guarded").start);
    pair.assert_every_flip_breaks(program(&new), |rule| matches!(rule, Rule::UnwindRow(_)));
    pair.assert_every_flip_breaks(program(&pair.fde(pair.function("guarded"))), |rule| rule == Rule::UnwindEntry);
    let index = pair.output().segment(abi::PT_GNU_EH_FRAME).unwrap().addr;
    pair.assert_every_flip_breaks(Span::sized(index, 20), |rule| rule == Rule::UnwindIndex);
}

fn handlers(pair: &Pair) {
    let table = pair.fde(pair.fragment("guarded").start).lsda().unwrap();
    let mut reader = Reader::new(pair.output().bytes_from(table));
    let _header = (reader.array::<2>(), reader.uleb(), reader.u8(), reader.uleb());
    let mut field = || (table + reader.position() as u64, reader.uleb().unwrap());
    let mut sites = std::iter::repeat_with(|| [field(), field(), field(), field()]);
    let [_, _, pad, action] = sites.find(|[.., action]| action.1 != 0).unwrap();
    pair.assert_every_flip_breaks(Span::sized(pad.0, 1), is_successor);
    assert!(matches!(pair.verdict(action.0, &[0]), Some(Rule::Handler(_))));
}

fn stray_bytes(pair: &Pair) {
    for name in [".rodata", ".data", ".plt", ".dynstr", ".interp"] {
        let end = pair.output().section(name).unwrap().span().end;
        pair.assert_every_flip_breaks(Span::sized(end.offset(-1), 1), |rule| rule == Rule::Changed);
    }
    let fragments = pair.map().fragments;
    let gap = fragments.windows(2).find(|pair| pair[0].span.end < pair[1].span.start);
    if let Some([before, _]) = gap {
        pair.assert_every_flip_breaks(Span::sized(before.span.end, 1), |rule| rule == Rule::Unmapped);
    }
}

fn headers(pair: &Pair) {
    let output = pair.output();
    let (entry_field, first_segment) = (output.span().start + 24, output.span().start + 64);
    assert!(pair.verdict(entry_field, &pair.function("add").0.to_le_bytes()).is_some_and(is_successor));
    let stack = output.segments.iter().position(|segment| segment.kind == abi::PT_GNU_STACK).unwrap();
    let flags = Span::sized(first_segment + stack as u64 * 56 + 4, 1);
    pair.assert_every_flip_breaks(flags, |rule| rule == Rule::Header);
    let first_value = Span::sized(output.segment(abi::PT_DYNAMIC).unwrap().addr + 8, 2);
    pair.assert_every_flip_breaks(first_value, |rule| rule == Rule::Dynamic);
}

/// A wrong witness proves nothing.
fn witness(pair: &Pair) {
    let (output, map) = (pair.output(), pair.map());
    let stored = StoredWitness::parse(output.contents(output.section(Witness::SECTION).unwrap()), &map).unwrap();
    let index = map.fragments.iter().position(|fragment| fragment.function == pair.function("add")).unwrap();
    let with_flip = |mask: u8| {
        let mut witness = stored.view();
        let mut points = witness.fragments[index].encoded_cut_points.to_vec();
        points[0] ^= mask;
        witness.fragments[index].encoded_cut_points = &points;
        pair.verdict_with_section(Witness::SECTION, &StoredWitness::encode(&witness, &map))
    };
    assert_eq!(with_flip(0), None);
    let caught: Vec<_> = (0..8).filter_map(|bit| with_flip(1 << bit)).collect();
    let is_in_the_proof = |rule: &Rule| matches!(rule, Rule::UnwindRow(_) | Rule::Successor(_));
    assert!(caught.len() >= 7 && caught.iter().any(is_in_the_proof), "{caught:?}");
}

fn a_function_that_fails_its_proof_gets_a_plain_copy() {
    let program = compile("hidden_call_site.S", "");
    let (counts, output) = (program.train(&[]), program.sibling("optimize"));
    let optimize = || hotfold!["optimize", program.file, "-p", counts, "-o", output.file];
    optimize().fails_with("two copies");
    assert_eq!(cmd![scratch("unproved")].run().status.code(), Some(1), "the refused output is wrong");

    assert!(optimize().with_fallback().succeeds().complains_of("the proof failed for 1"));
    output.assert_runs_like(&program, &[]);
    assert_eq!(number(&inspect(&output.file), "functions.unproved"), 1.0);
}

fn the_command_names_the_fault() {
    let program = compile("every_edit.cc", "");
    let optimized = program.tuned(&[]);
    hotfold!["verify", program.file, optimized.file].succeeds();
    hotfold!["verify", optimized.file, program.file].fails_with("no address map");
    hotfold!["verify", compile("every_edit.cc", "-O1").file, optimized.file].fails_with("another file");

    let mut pair = Pair::read(&program, &optimized);
    let addr = pair.output().section(".rodata").unwrap().addr;
    put(&mut pair.new, addr, b"?");
    hotfold!["verify", program.file, write("damaged", pair.new)].fails_with(&format!("{addr}: a loaded byte differs"));
}

/// The analysis is not known to miss this, so the original is changed after the fact.
fn a_branch_into_a_redirect_is_found() {
    let program = compile("every_edit.cc", "");
    let mut pair = Pair::read(&program, &program.tuned(&[]));
    let (site, target) = (Span::sized(pair.input().section(".plt").unwrap().addr, 5), pair.function("add") + 1);
    let jump = pair.jump(site, target);
    pair.put_in_original(site.start, &jump);
    assert_eq!(pair.verdict(site.start, &jump), Some(Rule::IntoRedirect("a branch of the old code")));
}

fn only_unused_unwind_tables_may_be_left_out() {
    let program = with_many_frames("small.c", "");
    let mut pair = Pair::read(&program, &program.tuned(&[]));
    let (input, output) = (pair.input(), pair.output());
    let [table, constants] = [".eh_frame", ".rodata"].map(|name| input.section(name).unwrap().addr);
    assert!(output.load_at(table).is_none() && pair.rule().is_none());

    let holds_constants = |segment: &Segment| segment.kind == abi::PT_LOAD && segment.span().contains(constants);
    let sizes = Addr(64 + output.segments.iter().position(holds_constants).unwrap() as u64 * 56 + 32);
    assert_eq!(pair.verdict(sizes, [1u64.to_le_bytes(); 2].as_flattened()), Some(Rule::Header));

    // The start-up code now takes the table's address.
    let (code, mut insns) = (pair.function("register_tm_clones"), Vec::new());
    pair.isa().decode(&input.bytes_from(code)[..64], code, &mut insns);
    let end =
        insns.iter().find(|insn| insn.reference == Reference::Address && pair.is_unedited(insn.addr)).unwrap().end();
    pair.put_in_original(end.offset(-4), &(table.relative_to(end) as i32).to_le_bytes());
    assert_eq!(pair.rule(), Some(Rule::UnwindTableInUse));
}

fn an_inlined_frame_is_checked() {
    let program = compile("shortcuts.c", "");
    let mut pair = Pair::read(&program, &program.tuned_without("sink-code"));
    let runs = pair.runs_of("caller");
    let slots: Vec<_> = runs.iter().filter(|run| run.kind == RunKind::Compensation).collect();
    let call = pair.run("caller", RunKind::Call);
    assert!(slots.len() == 2 && call.depth == 16, "{runs:#?}");
    // Any register may be pushed.
    pair.assert_flips_break(slots[0].span, 3, |rule| rule == Rule::Access);
    // A scale or an extension for an index that is not there changes nothing.
    pair.assert_flips_break(slots[1].span, 2, |rule| rule == Rule::Access);
    pair.assert_flips_break(call.span, 6, |rule| rule == Rule::Access);
    let rows = pair.fde(call.span.start).instructions;
    let rows = Span::sized(pair.address_of(rows), rows.iter().rposition(|&byte| byte != 0).unwrap() as u64);
    // A row may start later, as long as that is within the same instruction.
    pair.assert_flips_break(rows, 6, |rule| matches!(rule, Rule::UnwindRow(_)));

    // The callee's `lea` becomes a load from its frame, in every place.
    let copies = runs.iter().filter(|run| run.kind == RunKind::Copy && run.depth > 0);
    let mut insns = copies.flat_map(|run| pair.insns(run).into_iter().map(|insn| (run.original(insn.addr), insn)));
    let (old, new) = insns.find(|(old, insn)| insn.len == 4 && pair.is_unedited(*old)).unwrap();
    let own = pair.runs_of("framed").into_iter().find(|it| Span::sized(it.of, it.span.len()).contains(old)).unwrap();
    for (offset, verdict) in [(0, None), (8, Some(Rule::Access)), (16, None), (0xfc, None), (0x80, Some(Rule::Access))]
    {
        let load = [0x8b, 0x44, 0x24, offset];
        pair.put_in_original(old, &load);
        put(&mut pair.new, own.span.start + (old - own.of), &load);
        assert_eq!(pair.verdict(new.addr, &load), verdict, "at {offset}");
    }
}

fn folding_is_checked(machine: &str) {
    let program = compile("shortcuts.c", machine);
    let optimized = program.tuned(&[]);
    let mut pair = Pair::read(&program, &optimized);
    assert!(pair.runs_of("seldom").is_empty());
    let names = Elf::read(&optimized.file).symbols("seldom");
    assert!(names.iter().any(|name| name.start == pair.fragment("often").start.0), "{names:x?}");

    // The path that never ran calls a function that did.
    let retargeted = pair.edit(|kind| kind == EditKind::Retarget).unwrap();
    pair.assert_flips_break(retargeted, 2, is_successor);

    let folded = pair.old.symbol("seldom");
    let mut insns = Vec::new();
    pair.isa().decode(pair.old.loaded(folded.clone()), Addr(folded.start), &mut insns);
    for addr in (folded.start..folded.end).map(Addr) {
        let byte = pair.input().bytes_from(addr)[0];
        let is_edited = pair.map().edits.iter().any(|edit| edit.span().contains(addr));
        let is_padding = insns.iter().any(|insn| insn.role == Role::Nop && insn.span().contains(addr));
        if !is_edited && !is_padding {
            pair.put_in_original(addr, &[byte ^ 0x10]);
            assert!(pair.verdict(addr, &[byte ^ 0x10]).is_some_and(is_successor), "at {addr}");
            pair.put_in_original(addr, &[byte]);
        }
    }
}
