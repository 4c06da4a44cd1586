//! Decides a branch from the constants that are known.

use hotfold_isa::effects::{Control, Effects, Location, Op, Value};
use hotfold_isa::{Deferred, Encoded, Flag, Isa, Source};

/// Whether `branch` is taken in this state, after `test` if there is one. None if that depends on anything else.
pub(super) fn decide(isa: &dyn Isa, state: &Deferred, test: Option<&Encoded>, branch: &Encoded) -> Option<bool> {
    let (mut flags, mut effects) = ([None; Flag::ALL.len()], Effects::default());
    let mut values = Vec::<Option<u64>>::new();
    for encoded in test.into_iter().chain([branch]) {
        (isa.lift(encoded.bytes(), encoded.insn.addr, &mut effects) && !effects.uses_memory()).then_some(())?;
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
                Op::Binary(binary, left, right) => Some(binary.apply(of(left)?, of(right)?)),
                Op::Extend(extend, value) => Some(extend.apply(of(value)?)),
                Op::Flag { flag, of: arithmetic, size, left, right } => {
                    Some(arithmetic.flag(flag, size, of(left)?, of(right)?).into())
                }
                _ => return None,
            });
        }
    }
    let Control::Branch { condition, negated, .. } = effects.control else { return None };
    Some((values[usize::from(condition.0)]? != 0) != negated)
}
