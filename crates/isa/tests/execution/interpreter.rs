//! Runs [`Effects`] on a concrete state.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

use hotfold_isa::Extend;
use hotfold_isa::effects::{Binary, Control, Effects, Location, Op, Value};

use crate::harness::{CODE, Trial};
use crate::machines::Target;

/// A value of which some bits are known. Two with the same `term` must be equal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Partial {
    /// Zero where it is not known.
    pub bits: u64,
    pub known: u64,
    pub term: u64,
}

pub fn hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(value)
}

impl Partial {
    fn exact(bits: u64) -> Self {
        Self { bits, known: u64::MAX, term: hash(bits) }
    }

    fn unknown(parts: &[u64]) -> Self {
        Self { bits: 0, known: 0, term: hash(parts) }
    }

    fn knowing(self, bits: u64, known: u64) -> Self {
        if known == u64::MAX { Self::exact(bits) } else { Self { bits: bits & known, known, ..self } }
    }

    pub fn number(self) -> Option<u64> {
        (self.known == u64::MAX).then_some(self.bits)
    }

    fn zeros(self) -> u64 {
        self.known & !self.bits
    }
}

pub struct Access {
    pub address: Partial,
    pub size: u16,
    pub stored: Option<Partial>,
}

pub struct Prediction {
    pub writes: HashMap<Location, Partial>,
    pub accesses: Vec<Access>,
    pub performs: bool,
    pub pc: Partial,
}

pub fn interpret(target: &Target, effects: &Effects, trial: &Trial) -> Prediction {
    let (mut values, mut writes, mut accesses) = (Vec::<Partial>::new(), HashMap::new(), Vec::new());
    let rest = Partial::unknown(&[trial.rest_seed]);
    for &op in &effects.ops {
        let get = |value: Value| values[usize::from(value.0)];
        let value = match op {
            Op::Constant(number) => Partial::exact(number),
            Op::Address(addr) | Op::ReturnAddress(addr) => Partial::exact(addr.0),
            Op::Read(location) => {
                assert!(!writes.contains_key(&location), "a read follows a write: {effects:?}");
                match location {
                    Location::Reg(reg) => Partial::exact(trial.registers[usize::from(reg.0)]),
                    Location::Flag(flag) => Partial::exact(target.flag_in(trial.flags, flag)),
                    Location::Rest => rest,
                }
            }
            Op::Write(location, value) => {
                assert!(writes.insert(location, get(value)).is_none(), "a second write: {effects:?}");
                get(value)
            }
            Op::Binary(kind, left, right) => binary(kind, get(left), get(right)),
            Op::Extend(extend, value) => {
                let (value, low) = (get(value), Extend { signed: false, ..extend }.apply(u64::MAX));
                let known = if extend.signed { extend.apply(value.known) } else { value.known | !low };
                Partial::unknown(&[low, extend.signed.into(), value.term]).knowing(extend.apply(value.bits), known)
            }
            Op::Select(condition, chosen, other) => select(get(condition), get(chosen), get(other)),
            Op::Flag { flag, of, size, left, right } => match (get(left).number(), get(right).number()) {
                (Some(left), Some(right)) => Partial::exact(of.flag(flag, size, left, right).into()),
                _ => Partial::unknown(&[flag as u64, of as u64, size.into(), get(left).term, get(right).term]),
            },
            Op::SaveFlags => Partial::unknown(&[rest.term, trial.flags]).knowing(trial.flags, target.flag_mask()),
            Op::RestoreFlags(value) => {
                let word = get(value).number().unwrap();
                let restored = |flag| (Location::Flag(flag), Partial::exact(target.flag_in(word, flag)));
                writes.extend(target.flags.iter().map(|&(flag, _)| restored(flag)));
                writes.insert(Location::Rest, Partial::unknown(&[rest.term, word]));
                rest
            }
            Op::Load { address, size } => {
                accesses.push(Access { address: get(address), size, stored: None });
                load(target, trial, get(address), size)
            }
            Op::Store { address, size, value } => {
                accesses.push(Access { address: get(address), size, stored: Some(get(value)) });
                get(value)
            }
            Op::Function(name) => Partial::unknown(&[3, name]),
            Op::Apply(function, argument) => Partial::unknown(&[get(function).term, get(argument).term]),
            Op::Perform(function) => Partial::unknown(&[get(function).term, trial.seed, trial.mask]),
        };
        values.push(value);
    }
    let (get, next) = (|value: Value| values[usize::from(value.0)], Partial::exact(CODE.0 + u64::from(effects.len)));
    let pc = match effects.control {
        Control::Next | Control::Trap => next,
        Control::Branch { condition, negated: false, target } => select(get(condition), Partial::exact(target.0), next),
        Control::Branch { condition, negated: true, target } => select(get(condition), next, Partial::exact(target.0)),
        Control::Transfer { target, .. } => get(target),
    };
    Prediction { writes, accesses, performs: effects.ops.iter().any(|op| matches!(op, Op::Perform(_))), pc }
}

fn select(condition: Partial, chosen: Partial, other: Partial) -> Partial {
    match condition.number() {
        Some(0) => other,
        Some(_) => chosen,
        None => Partial::unknown(&[condition.term, chosen.term, other.term]),
    }
}

fn load(target: &Target, trial: &Trial, address: Partial, size: u16) -> Partial {
    let Some(start) = address.number() else { return Partial::unknown(&[address.term, size.into(), trial.seed]) };
    let bytes = (0..size.into()).rev().map(|index| u64::from(trial.byte(target, start.wrapping_add(index))));
    match size {
        ..=8 => Partial::exact(bytes.fold(0, |value, byte| value << 8 | byte)),
        _ => Partial::unknown(&Vec::from_iter(bytes)),
    }
}

fn binary(kind: Binary, left: Partial, right: Partial) -> Partial {
    let both = left.known & right.known;
    let known = match (kind, right.number()) {
        _ if both == u64::MAX => u64::MAX,
        (Binary::And, _) => both | left.zeros() | right.zeros(),
        (Binary::Or, _) => both | left.bits | right.bits,
        (Binary::ShiftLeft, Some(count)) => !kind.apply(!left.known, count),
        _ => 0,
    };
    Partial::unknown(&[kind as u64, left.term, right.term]).knowing(kind.apply(left.bits, right.bits), known)
}
