//! Holds the model of each instruction against a processor: this one for x86-64, and QEMU for AArch64.
//!
//! What the model computes must be what the processor does, and what it does not write must stay. An uninterpreted
//! result cannot be predicted, but equal terms must have equal values. So each state has a twin, which differs in
//! everything that the instruction is said not to read.

#![cfg(all(target_os = "linux", target_arch = "x86_64"))]

mod harness;
mod interpreter;
mod machines;

use std::collections::{BTreeMap, HashMap, HashSet};

use harness::{CODE, Outcome, Trial, mix};
use hotfold_base::Random;
use hotfold_isa::effects::{Control, Effects, Location, Op, Value};
use hotfold_isa::{Flags, Insn, Locations, Reg};
use interpreter::{Partial, hash, interpret};
use machines::Target;

#[test]
fn the_model_of_x86_64_agrees_with_the_processor() {
    test(&machines::X86_64);
}

#[test]
fn the_model_of_aarch64_agrees_with_qemu() {
    test(&machines::AARCH64);
}

struct Subject {
    name: String,
    bytes: Vec<u8>,
    insn: Insn,
    effects: Effects,
    is_listed: bool,
    /// Whether the model must predict every general register, every store and the next instruction.
    is_exact: bool,
}

fn test(target: &Target) {
    if !harness::has_tools(target) {
        return;
    }
    let (folder, mut random) = (tempfile::tempdir().unwrap(), Random::new(16));
    let subjects = subjects(target, &mut random, folder.path());
    let mut trials = Vec::new();
    for subject in &subjects {
        for _ in 0..if subject.is_listed { 8 } else { 1 } {
            let first = state(target, subject, &mut random);
            let second = twin(target, subject, &first, &mut random);
            trials.extend([(subject, first), (subject, second)]);
        }
    }
    let outcomes = harness::run(target, trials.iter().map(|trial| &trial.1), folder.path());
    assert_eq!(outcomes.len(), trials.len());

    let (mut terms, mut ran, mut faults) = (Terms::new(), HashSet::new(), BTreeMap::new());
    for ((subject, trial), outcome) in trials.iter().zip(&outcomes).filter(|(_, outcome)| outcome.pc != CODE.0) {
        ran.insert(&subject.name);
        if let Err(fault) = compare(target, subject, trial, outcome, &mut terms) {
            faults.insert(&subject.name, fault);
        }
    }
    for subject in &subjects {
        if !ran.contains(&subject.name) {
            faults.extend(subject.is_listed.then(|| (&subject.name, "never ran".into())));
        } else if let Err(fault) = compare_flag_use(target, subject) {
            faults.insert(&subject.name, fault);
        }
    }
    let report: String = faults.iter().take(100).map(|(name, fault)| format!("{name}: {fault}\n")).collect();
    assert!(faults.is_empty(), "{} of {} instructions:\n{report}", faults.len(), ran.len());
    assert!(ran.len() > subjects.len() / 3, "only {} of {} instructions ran", ran.len(), subjects.len());
    println!("{} instructions ran", ran.len());
}

/// The listed forms, then random instructions. In the list, `;` parts forms, and those after `[uninterpreted]` need
/// not be exact.
fn subjects(target: &Target, random: &mut Random, folder: &std::path::Path) -> Vec<Subject> {
    let expand = |text: &str| -> Vec<String> {
        let forms = text.lines().filter(|line| !line.is_empty()).flat_map(|line| line.split("; "));
        let count = |form: &str| if form.contains("CC") { usize::MAX } else { 1 };
        forms.flat_map(|form| target.conditions.split(' ').take(count(form)).map(|cc| form.replace("CC", cc))).collect()
    };
    let (exact, others) = target.forms.split_once("[uninterpreted]").unwrap();
    let (exact, lines) = (expand(exact).len(), [expand(exact), expand(others)].concat());
    let forms = harness::assemble(target, &lines, folder);
    let subject = |(index, bytes): (usize, &Vec<u8>)| {
        let (mut effects, mut insns, is_listed) = (Effects::default(), Vec::new(), index < lines.len());
        let is_lifted = target.isa().lift(bytes, CODE, &mut effects);
        assert!(is_lifted || !is_listed, "{}", lines[index]);
        let bytes = bytes[..effects.len.into()].to_vec();
        target.isa().decode(&bytes, CODE, &mut insns);
        let insn = *insns.first()?;
        let can_run =
            effects.control != Control::Trap && !insn.destination().is_some_and(|to| insn.span().contains(to));
        let name = lines.get(index).cloned().unwrap_or_else(|| format!("{bytes:02x?}"));
        can_run.then_some(Subject { name, bytes, insn, effects, is_listed, is_exact: index < exact })
    };
    forms.iter().chain(&(target.random)(random, &forms)).enumerate().filter_map(subject).collect()
}

/// The general registers and flags on which each value depends.
fn dependencies(effects: &Effects) -> impl Fn(Value) -> Locations + use<> {
    let mut all = Vec::<Locations>::new();
    for &op in &effects.ops {
        let of = |value: Value| all[usize::from(value.0)];
        all.push(match op {
            Op::Constant(_) | Op::Address(_) | Op::ReturnAddress(_) | Op::Function(_) => Locations::NONE,
            Op::Read(location) => location.into(),
            Op::SaveFlags => Flags::ALL.into(),
            Op::Write(_, value) | Op::Extend(_, value) | Op::RestoreFlags(value) | Op::Perform(value) => of(value),
            Op::Load { address, .. } => of(address),
            Op::Binary(_, left, right) | Op::Apply(left, right) | Op::Flag { left, right, .. } => of(left) | of(right),
            Op::Store { address, value, .. } => of(address) | of(value),
            Op::Select(condition, chosen, other) => of(condition) | of(chosen) | of(other),
        });
    }
    move |value| all[usize::from(value.0)]
}

fn number(random: &mut Random) -> u64 {
    match random.below(4) {
        0 => random.below(3) as u64,
        1 => [0u64, 1 << 7, 1 << 15, 1 << 31, 1 << 32, 1 << 63][random.below(6)].wrapping_sub(random.below(2) as u64),
        _ => random.bits(),
    }
}

/// A random state, in which the instruction is unlikely to fault.
fn state(target: &Target, subject: &Subject, random: &mut Random) -> Trial {
    const POINTER: u64 = 0xffff_ffc0;
    let (effects, of) = (&subject.effects, dependencies(&subject.effects));
    let (mut pointers, mut mask) = (Locations::NONE, if random.one_in(4) { 0x8000_0081 } else { u64::MAX });
    for &op in &effects.ops {
        match op {
            Op::Load { address, .. } | Op::Store { address, .. } => pointers = pointers | of(address),
            Op::Perform(_) => pointers = Locations::ALL,
            Op::RestoreFlags(_) => mask = target.flag_mask(),
            _ => {}
        }
    }
    if let Control::Transfer { target, .. } = effects.control {
        (pointers, mask) = (pointers | of(target), POINTER);
    }
    let mut registers: [u64; 32] = std::array::from_fn(|index| match pointers.registers.contains(Reg(index as u8)) {
        true => 1 << 32 | random.bits() & POINTER,
        false => number(random),
    });
    // What is performed may repeat or divide by a register, which then must be small.
    if pointers == Locations::ALL && random.one_in(2) {
        registers[..3].fill_with(|| random.below(4) as u64);
    }
    let (system_call, register, getpid) = target.system_call;
    if subject.bytes == system_call {
        registers[register] = getpid;
    }
    let (flags, rest_seed, seed) = (random.bits() & target.flag_mask(), random.bits(), random.bits());
    Trial { bytes: subject.bytes.clone(), registers, flags, rest_seed, mask, seed, ..Trial::default() }
}

fn twin(target: &Target, subject: &Subject, first: &Trial, random: &mut Random) -> Trial {
    let (effects, mut twin) = (&subject.effects, first.clone());
    for reg in (0..target.registers).filter(|&reg| !effects.reads().registers.contains(Reg(reg))) {
        twin.registers[usize::from(reg)] = random.bits();
    }
    // `syscall` leaves the flags in r11, which the model treats as garbage.
    if subject.bytes != target.system_call.0 {
        let unread = target.flags.iter().filter(|entry| !subject.insn.flags.reads.contains(entry.0));
        twin.flags ^= unread.fold(0, |mask, entry| mask | 1 << entry.1);
    }
    if !effects.ops.contains(&Op::Read(Location::Rest)) {
        twin.rest_seed = random.bits();
    }
    let prediction = interpret(target, effects, first);
    let loads = prediction.accesses.iter().filter(|access| access.stored.is_none());
    let spans = loads.map(|load| load.address.number().map(|start| start..start.wrapping_add(load.size.into())));
    if let Some(spans) = spans.collect::<Option<Vec<_>>>().filter(|_| !prediction.performs) {
        twin.kept = spans.into_iter().reduce(|first, second| first.start..second.end).unwrap_or_default();
        (twin.kept_seed, twin.seed) = (first.seed, random.bits());
    }
    twin
}

/// The value that each term has had, with the instruction that gave it.
type Terms<'a> = HashMap<u64, (u64, &'a str)>;

fn require(holds: bool, fault: impl FnOnce() -> String) -> Result<(), String> {
    if holds { Ok(()) } else { Err(fault()) }
}

fn compare<'a>(
    target: &Target,
    subject: &'a Subject,
    trial: &Trial,
    outcome: &Outcome,
    terms: &mut Terms<'a>,
) -> Result<(), String> {
    let prediction = interpret(target, &subject.effects, trial);
    let mut agree = |what: &dyn std::fmt::Debug, model: Partial, real: u64| {
        require(real & model.known == model.bits, || format!("{what:x?} is {real:#x}, not {:#x}", model.bits))?;
        let (earlier, name) = *terms.entry(model.term).or_insert((real, &subject.name));
        require(earlier == real, || format!("{what:x?} is {real:#x}, but its term was {earlier:#x} in {name}"))
    };
    agree(&"pc", prediction.pc, outcome.pc)?;

    let registers = (0..target.registers)
        .map(|reg| (Location::Reg(Reg(reg)), trial.registers[usize::from(reg)], outcome.registers[usize::from(reg)]));
    let flags = (target.flags.iter()).map(|&(flag, _)| {
        (Location::Flag(flag), target.flag_in(trial.flags, flag), target.flag_in(outcome.flags, flag))
    });
    for (location, before, after) in registers.chain(flags).chain([(Location::Rest, outcome.rest_before, outcome.rest)])
    {
        match prediction.writes.get(&location) {
            Some(&model) => agree(&location, model, after)?,
            None => require(before == after, || format!("{location:?} changed"))?,
        }
    }

    let mut unexplained = outcome.memory.clone();
    unexplained.retain(|&at, &mut byte| byte != trial.byte(target, at));
    for access in &prediction.accesses {
        let Some(stored) = access.stored else { continue };
        let Some(start) = access.address.number() else { return Ok(()) };
        let span = start..start + u64::from(access.size);
        let bytes = span.clone().rev().map(|at| outcome.memory.get(&at).copied().unwrap_or(trial.byte(target, at)));
        let real = bytes.fold(
            0,
            |value, byte| if access.size > 8 { mix(value, byte.into()) } else { value << 8 | u64::from(byte) },
        );
        let low = u64::MAX >> (64 - 8 * access.size.min(8));
        let model =
            Partial { bits: stored.bits & low, known: stored.known & low, term: hash((stored.term, access.size)) };
        // The harness's signals make every exclusive store fail.
        if subject.insn.role != hotfold_isa::Role::Commits {
            agree(&span, model, real)?;
        }
        unexplained.retain(|at, _| !span.contains(at));
    }
    require(prediction.performs || unexplained.is_empty(), || format!("memory changed: {unexplained:x?}"))?;

    let registers = prediction.writes.iter().filter(|write| matches!(write.0, Location::Reg(_))).map(|write| *write.1);
    let mut results =
        registers.chain(prediction.accesses.iter().filter_map(|access| access.stored)).chain([prediction.pc]);
    let is_exact = !prediction.performs && results.all(|value| value.number().is_some());
    require(is_exact || !subject.is_exact, || "is not modelled exactly".into())?;
    compare_summaries(target, subject, trial, outcome, &prediction.accesses)
}

/// Checks [`Effects::stack_step`] and [`Effects::accesses`].
fn compare_summaries(
    target: &Target,
    subject: &Subject,
    trial: &Trial,
    outcome: &Outcome,
    accesses: &[interpreter::Access],
) -> Result<(), String> {
    let stack = target.isa().conventions().stack_pointer;
    let before = |reg: Option<Reg>| reg.map_or(0, |reg| trial.registers[usize::from(reg.0)]);
    let step = outcome.registers[usize::from(stack.0)].wrapping_sub(before(Some(stack))) as i64;
    require(subject.effects.stack_step(stack).is_none_or(|said| said == step), || {
        format!("the stack moved by {step}")
    })?;
    subject.effects.accesses().try_for_each(|(memory, size, is_store)| {
        let scaled = before(memory.index).wrapping_mul(memory.scale.into());
        let said = (Some(before(memory.base).wrapping_add(scaled).wrapping_add_signed(memory.offset)), size, is_store);
        let is_made = accesses.iter().any(|made| (made.address.number(), made.size, made.stored.is_some()) == said);
        require(is_made, || format!("no access to {memory:?}"))
    })
}

/// `Insn::flags` must read each flag that the model does more with than pass on, and overwrite only what the model does.
fn compare_flag_use(target: &Target, subject: &Subject) -> Result<(), String> {
    let (effects, said, of) = (&subject.effects, subject.insn.flags, dependencies(&subject.effects));
    let (mut reads, mut overwrites) = (Flags::NONE, Flags::NONE);
    for (&op, index) in effects.ops.iter().zip(0..) {
        let used = of(Value(index)).flags;
        match op {
            Op::Write(Location::Flag(flag), _) if used.contains(flag) && !said.reads.contains(flag) => {
                reads |= used - Flags::of(&[flag]);
            }
            Op::Write(Location::Flag(flag), _) => (reads, overwrites) = (reads | used, overwrites | Flags::of(&[flag])),
            Op::RestoreFlags(_) => overwrites = Flags::ALL,
            Op::Write(..) | Op::Store { .. } | Op::Perform(_) | Op::SaveFlags => reads |= used,
            _ => {}
        }
    }
    if let Control::Branch { condition, .. } = effects.control {
        reads |= of(condition).flags;
    }
    let all: Flags = target.flags.iter().map(|entry| entry.0).collect();
    let agrees = (reads & all) - said.reads == Flags::NONE && said.overwrites - overwrites == Flags::NONE;
    require(agrees, || format!("the decoder has {said:?}; the model reads {reads:?} and overwrites {overwrites:?}"))
}
