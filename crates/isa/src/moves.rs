//! Recognises the instructions that only move values about: the inverse of [`Isa::assign`] and [`Isa::access_stack`].
//!
//! [`Isa::assign`]: crate::Isa::assign
//! [`Isa::access_stack`]: crate::Isa::access_stack

use crate::effects::{Control, Effects, Location, Op, Value};
use crate::{Extend, Memory, Reg, RegSet, Source, StackAccess};

const LOW_HALF: Extend = Extend { size: 4, signed: false };

impl Effects {
    /// The register and its new value, if that and the flags are all that the instruction changes.
    pub fn as_assignment(&self, stack_pointer: Reg) -> Option<(Reg, Source)> {
        let mut writes = self.register_writes()?;
        let (to, value) = writes.next().filter(|_| writes.next().is_none() && !self.uses_memory())?;
        let source = match self[value] {
            Op::Constant(number) => Source::Constant(number as i64),
            Op::Extend(LOW_HALF, inner) => Source::LowHalf(self.register(inner, stack_pointer)?),
            _ => match self.register(value, stack_pointer) {
                Some(from) => Source::Register(from),
                None => Source::Stack(self.stack_offset(value, stack_pointer)?),
            },
        };
        Some((to, source))
    }

    /// The register that the instruction computes from other registers, if it does nothing else but set flags.
    pub fn as_computation(&self) -> Option<Reg> {
        let mut writes = self.register_writes()?;
        writes.next().filter(|_| writes.next().is_none() && !self.uses_memory()).map(|write| write.0)
    }

    /// What the instruction loads or stores, if it does nothing else.
    pub fn as_stack_access(&self, stack_pointer: Reg) -> Option<StackAccess> {
        let results = self.register_writes()?.filter(|write| write.0 != stack_pointer);
        let mut words = self.ops.iter().zip(0..).filter_map(|(op, index)| match *op {
            Op::Load { address, size } => {
                Some((false, address, size, results.clone().find(|it| it.1 == Value(index)).map(|write| write.0)))
            }
            Op::Store { address, size, value } => Some((true, address, size, self.register(value, stack_pointer))),
            _ => None,
        });
        let word = |(is_store, address, size, reg): (bool, Value, u16, Option<Reg>)| {
            Some((is_store, self.stack_offset(address, stack_pointer).filter(|_| size == 8)?, reg?))
        };
        let (is_store, offset, first) = word(words.next()?)?;
        let second = match words.next().map(word) {
            Some(next) => Some(next.filter(|it| (it.0, it.1) == (is_store, offset + StackAccess::WORD))?.2),
            None => None,
        };
        let loaded = if is_store { 0 } else { 1 + usize::from(second.is_some()) };
        let is_all = words.next().is_none() && results.count() == loaded && self.writes().flags.is_empty();
        let step = self.stack_step(stack_pointer)?.try_into().ok()?;
        is_all.then_some(StackAccess { is_store, offset, first, second, step })
    }

    /// The registers of which more than the low 32 bits are read.
    pub fn wide_reads(&self) -> RegSet {
        let users = self.ops.iter().filter(|op| !matches!(op, Op::Extend(Extend { size: ..=4, .. }, _)));
        let target = if let Control::Branch { condition, .. } = self.control { Some(condition) } else { None };
        let read = |value| if let Op::Read(Location::Reg(reg)) = self[value] { Some(reg) } else { None };
        users.flat_map(|op| op.operands()).chain(target).filter_map(read).collect()
    }

    /// The registers from which a jump or a call computes its target.
    pub fn target_reads(&self) -> RegSet {
        let Control::Transfer { target, .. } = self.control else { return RegSet(0) };
        let (mut reads, mut pending) = (RegSet(0), vec![target]);
        while let Some(value) = pending.pop() {
            if let Op::Read(Location::Reg(reg)) = self[value] {
                reads = reads.with(RegSet::of(reg));
            }
            pending.extend(self[value].operands());
        }
        reads
    }

    /// Whether it loads, stores or may do either.
    pub fn uses_memory(&self) -> bool {
        self.ops.iter().any(|op| matches!(op, Op::Load { .. } | Op::Store { .. } | Op::Perform(_)))
    }

    /// None if the instruction transfers control, or changes more than general registers, flags and plain memory.
    fn register_writes(&self) -> Option<impl Iterator<Item = (Reg, Value)> + Clone> {
        let is_more = |op: &Op| matches!(op, Op::Write(Location::Rest, _) | Op::RestoreFlags(_) | Op::Perform(_));
        let write = |op: &Op| if let Op::Write(Location::Reg(reg), value) = *op { Some((reg, value)) } else { None };
        (self.control == Control::Next && !self.ops.iter().any(is_more)).then(|| self.ops.iter().filter_map(write))
    }

    fn register(&self, value: Value, except: Reg) -> Option<Reg> {
        if let Op::Read(Location::Reg(reg)) = self[value] { Some(reg).filter(|&reg| reg != except) } else { None }
    }

    /// Far below the limit of its type, so that sums of a few do not overflow.
    fn stack_offset(&self, value: Value, stack_pointer: Reg) -> Option<i32> {
        let Memory { base, index: None, offset, .. } = self.sum(value)? else { return None };
        i16::try_from(offset).ok().filter(|_| base == Some(stack_pointer)).map(i32::from)
    }
}

#[cfg(test)]
mod tests {
    use hotfold_base::{Addr, Machine};

    use super::*;
    use crate::{Encoded, Isa};

    fn lifted(isa: &dyn Isa, encoded: Encoded) -> Effects {
        let mut effects = Effects::default();
        assert!(isa.lift(encoded.bytes(), Addr(0), &mut effects) && effects.writes().flags.is_empty());
        effects
    }

    #[test]
    fn what_is_built_is_recognised() {
        for (machine, registers, least) in [(Machine::X86_64, 16, 2000), (Machine::Aarch64, 31, 9000)] {
            let (isa, mut built) = (crate::for_machine(machine), 0);
            let stack_pointer = isa.conventions().stack_pointer;
            let general = || (0..registers).map(Reg).filter(|&reg| reg != stack_pointer);
            for (first, other) in general().flat_map(|to| general().map(move |from| (to, from))) {
                let numbers = [0, 7, -2, 0xffff_fffe, 1 << 40].map(Source::Constant);
                let others = [Source::Register(other), Source::LowHalf(other), Source::Stack(0), Source::Stack(-272)];
                for source in numbers.into_iter().chain(others) {
                    let Some(encoded) = isa.assign(first, source) else { continue };
                    assert_eq!(lifted(isa, encoded).as_assignment(stack_pointer), Some((first, source)));
                    built += 1;
                }
                let places = [(-8, -8), (0, 8), (-32, -32), (0, 48), (0, 0), (24, 0), (400, 0)];
                for ((offset, step), is_store) in places.into_iter().flat_map(|it| [(it, true), (it, false)]) {
                    let access =
                        StackAccess { is_store, offset, first, second: Some(other).filter(|&it| it > first), step };
                    let Some(encoded) = isa.access_stack(access) else { continue };
                    assert_eq!(lifted(isa, encoded).as_stack_access(stack_pointer), Some(access));
                    built += 1;
                }
            }
            assert!(built > least, "{built}");
        }
    }
}
