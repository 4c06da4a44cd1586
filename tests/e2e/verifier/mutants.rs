//! Random mutants of all the new code. The verifier refuses most, and each that it passes must run as the original does.

use hotfold_base::{Random, Span};
use hotfold_isa::{Code, Flow, Insn, Role};
use hotfold_records::RunKind;

use super::pair::{Pair, put};
use crate::kit::{Program, Trial, compile, trial};

const MUTANTS: usize = 40;

/// Makes a mutant of the instruction with this index: its new bytes, which may run on over the next.
type Mutation = fn(&Pair, &[Insn], usize, &mut Random) -> Option<Vec<u8>>;

const MUTATIONS: [(&str, Mutation); 4] =
    [("operand", flip), ("drop", replace_by_nops), ("swap", swap), ("target", retarget)];

pub fn tests() -> Vec<Trial> {
    let cases = ["x86_64", "aarch64"]
        .into_iter()
        .flat_map(|machine| ["every_edit.cc", "shortcuts.c", "fast_paths.c"].map(|source| (machine, source)));
    cases
        .map(|(machine, source)| {
            trial(format!("verifier::mutants::{machine}::{source}"), move || check(machine, source))
        })
        .collect()
}

fn check(machine: &str, source: &str) {
    let program = compile(source, machine);
    let expected = program.command(&["judge"]).succeeds();
    let (instrumented, mut random) = (program.rewrite("instrument", &[]), Random::new(1));
    for output in [program.tuned(&[]), instrumented] {
        let pair = Pair::read(&program, &output);
        let insns = instructions(&pair);
        for (name, mutation) in MUTATIONS {
            let mutants = std::iter::repeat_with(|| {
                let index = random.below(insns.len() - 1);
                let (addr, bytes) = (insns[index].addr, mutation(&pair, &insns, index, &mut random)?);
                (!pair.output().bytes_from(addr).starts_with(&bytes)).then_some((addr, bytes))
            });
            let passed: Vec<_> =
                mutants.flatten().take(MUTANTS).filter(|(addr, bytes)| pair.verdict(*addr, bytes).is_none()).collect();
            // A counter may be dropped, and instructions that do not depend on each other swapped.
            assert!(passed.len() < MUTANTS * 3 / 4, "{} of {MUTANTS} {name} mutants pass", passed.len());
            for (addr, bytes) in passed {
                let mut file = pair.new.clone();
                put(&mut file, addr, &bytes);
                let mutant = as_program(&output, &format!("{name}-{addr}"), &file);
                mutant.command(&["judge"]).run().assert_same_as(&expected);
            }
        }
    }
}

/// All but the start-up code, which is not proved.
fn instructions(pair: &Pair) -> Vec<Insn> {
    let runs = pair.map().fragments.into_iter().flat_map(|fragment| fragment.runs().unwrap());
    let runs = runs.filter(|run| !matches!(run.kind, RunKind::Startup | RunKind::Recorder));
    runs.flat_map(|run| pair.insns(&run)).filter(|insn| insn.role == Role::Plain).collect()
}

fn as_program(model: &Program, label: &str, bytes: &[u8]) -> Program {
    let program = model.sibling(label);
    std::fs::copy(&model.file, &program.file).unwrap();
    std::fs::write(&program.file, bytes).unwrap();
    program
}

fn bytes_of(pair: &Pair, span: Span) -> Vec<u8> {
    pair.output().read(span).unwrap().to_vec()
}

fn flip(pair: &Pair, insns: &[Insn], index: usize, random: &mut Random) -> Option<Vec<u8>> {
    let mut bytes = bytes_of(pair, insns[index].span());
    let bit = random.below(bytes.len() * 8);
    bytes[bit / 8] ^= 1 << (bit % 8);
    Some(bytes)
}

fn replace_by_nops(pair: &Pair, insns: &[Insn], index: usize, _: &mut Random) -> Option<Vec<u8>> {
    let mut code = Code::default();
    pair.isa().pad(insns[index].len.into(), &mut code);
    Some(code.bytes)
}

fn swap(pair: &Pair, insns: &[Insn], index: usize, _: &mut Random) -> Option<Vec<u8>> {
    let (first, second) = (insns[index], insns[index + 1]);
    (first.end() == second.addr).then(|| [bytes_of(pair, second.span()), bytes_of(pair, first.span())].concat())
}

/// Makes a jump or a branch a jump to a neighbour.
fn retarget(pair: &Pair, insns: &[Insn], index: usize, random: &mut Random) -> Option<Vec<u8>> {
    let (jump, target) = (insns[index], insns.get((index + random.below(12)).checked_sub(6)?)?);
    let is_near = target.addr.relative_to(jump.addr).abs() < 100;
    (matches!(jump.flow, Flow::Jump | Flow::Branch) && is_near).then(|| pair.jump(jump.span(), target.addr))
}
