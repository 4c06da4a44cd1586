//! Decides a branch, or computes a result, from the constants that are known.

use hotfold_isa::effects::{Control, Effects, Location, Op, Value};
use hotfold_isa::{Deferred, Encoded, Flag, Isa, Reg, Source};

/// Whether `branch` is taken in this state, after `test` if there is one. None if that depends on anything else.
pub(super) fn decide(isa: &dyn Isa, state: &Deferred, test: Option<&Encoded>, branch: &Encoded) -> Option<bool> {
    let mut evaluator = Evaluator::default();
    for encoded in test.into_iter().chain([branch]) {
        evaluator.run(isa, state, encoded)?;
        evaluator.result.is_none().then_some(())?;
    }
    let Control::Branch { condition, negated, .. } = evaluator.effects.control else { return None };
    Some((evaluator.values[usize::from(condition.0)]? != 0) != negated)
}

/// The one register that `encoded` writes, and what it gets in this state. None if that depends on anything else.
pub(super) fn compute(isa: &dyn Isa, state: &Deferred, encoded: &Encoded) -> Option<(Reg, i64)> {
    let mut evaluator = Evaluator::default();
    evaluator.run(isa, state, encoded)?;
    evaluator.result.map(|(to, number)| (to, number as i64))
}

#[derive(Default)]
struct Evaluator {
    effects: Effects,
    flags: [Option<u64>; Flag::ALL.len()],
    values: Vec<Option<u64>>,
    result: Option<(Reg, u64)>,
}

impl Evaluator {
    fn run(&mut self, isa: &dyn Isa, state: &Deferred, encoded: &Encoded) -> Option<()> {
        let Self { effects, flags, values, result } = self;
        (isa.lift(encoded.bytes(), encoded.insn.addr, effects) && !effects.uses_memory()).then_some(())?;
        values.clear();
        for &op in &effects.ops {
            let of = |value: Value| values[usize::from(value.0)];
            values.push(match op {
                Op::Constant(number) => Some(number),
                Op::Read(Location::Flag(flag)) => flags[flag as usize],
                Op::Read(Location::Reg(reg)) => match state.source_of(reg)? {
                    Source::Constant(number) => Some(number as u64),
                    _ => return None,
                },
                Op::Write(Location::Flag(flag), value) => std::mem::replace(&mut flags[flag as usize], of(value)),
                Op::Write(Location::Reg(to), value) if result.is_none() => Some(result.insert((to, of(value)?)).1),
                Op::Binary(binary, left, right) => Some(binary.apply(of(left)?, of(right)?)),
                Op::Extend(extend, value) => Some(extend.apply(of(value)?)),
                Op::Flag { flag, of: arithmetic, size, left, right } => {
                    Some(arithmetic.flag(flag, size, of(left)?, of(right)?).into())
                }
                _ => return None,
            });
        }
        Some(())
    }
}
