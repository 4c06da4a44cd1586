//! What an instruction does with the stack and the return address.

use std::ops::Range;

use hotfold_isa::effects::{Binary, Control, Effects, Location, Op, Value};
use hotfold_isa::{Encoded, Isa, Reg};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum StackUse {
    /// It uses neither the stack pointer nor a link register.
    None,
    /// It moves the stack pointer by a constant, or names a fixed place on the stack, and lets no address there escape.
    Plain {
        /// By how many bytes it lowers the stack pointer.
        grows: i64,
        /// What it reads or writes, counted from the stack pointer before it.
        accessed: Range<i64>,
    },
    Other,
}

pub(crate) fn stack_use(isa: &dyn Isa, encoded: &Encoded, effects: &mut Effects) -> StackUse {
    let conventions = isa.conventions();
    if !isa.lift(encoded.bytes(), encoded.insn.addr, effects) || encoded.insn.is_call() {
        return StackUse::Other;
    }
    let used = (effects.reads() | effects.writes()).registers;
    match conventions.link_register {
        Some(link) if used.contains(link) => StackUse::Other,
        _ => stack_pointer_use(effects, conventions.stack_pointer),
    }
}

/// The same without regard to a link register.
pub(crate) fn stack_pointer_use(effects: &Effects, stack_pointer: Reg) -> StackUse {
    if !(effects.reads() | effects.writes()).registers.contains(stack_pointer) {
        return StackUse::None;
    }
    plain_use(effects, Location::Reg(stack_pointer)).unwrap_or(StackUse::Other)
}

/// Whether the instruction does more with the stack pointer than to move it by a constant, or name a fixed place by it.
pub fn leaks_the_stack(effects: &Effects, stack_pointer: Reg) -> bool {
    stack_pointer_use(effects, stack_pointer) == StackUse::Other
}

fn plain_use(effects: &Effects, stack_pointer: Location) -> Option<StackUse> {
    let (mut grows, mut accessed) = (0, None::<Range<i64>>);
    // For each value that is an address on the stack, its distance from the stack pointer.
    let mut offsets: Vec<Option<i64>> = Vec::with_capacity(effects.ops.len());
    for &op in &effects.ops {
        let offset = |value: Value| offsets[usize::from(value.0)];
        let constant = |value| if let Op::Constant(number) = effects[value] { Some(number as i64) } else { None };
        let mut access = |address, size: u16| match offset(address) {
            Some(start) => {
                let end = start.checked_add(size.into())?;
                accessed = Some(accessed.take().map_or(start..end, |it| it.start.min(start)..it.end.max(end)));
                Some(())
            }
            None => Some(()),
        };
        offsets.push(match op {
            Op::Read(location) if location == stack_pointer => Some(0),
            Op::Binary(Binary::Add, left, right) if offset(left).is_some() => {
                Some(offset(left)?.checked_add(constant(right)?)?)
            }
            Op::Binary(Binary::Subtract, left, right) if offset(left).is_some() => {
                Some(offset(left)?.checked_sub(constant(right)?)?)
            }
            Op::Write(location, value) if location == stack_pointer => {
                grows = offset(value)?.checked_neg()?;
                None
            }
            Op::Load { address, size } => access(address, size).map(|()| None)?,
            Op::Store { address, size, value } if offset(value).is_none() => access(address, size).map(|()| None)?,
            Op::Flag { .. } => None,
            _ if op.operands().any(|operand| offset(operand).is_some()) => return None,
            _ => None,
        });
    }
    (effects.control == Control::Next).then(|| StackUse::Plain { grows, accessed: accessed.unwrap_or(0..0) })
}

#[cfg(test)]
mod tests {
    use hotfold_base::{Addr, Machine};

    use super::*;

    fn used(bytes: &[u8]) -> StackUse {
        let (isa, mut insns) = (hotfold_isa::for_machine(Machine::X86_64), Vec::new());
        isa.decode(bytes, Addr(0), &mut insns);
        stack_use(isa, &Encoded::new(insns[0], bytes), &mut Effects::default())
    }

    #[test]
    fn only_plain_uses_of_the_stack_are_understood() {
        let plain = |grows, accessed| StackUse::Plain { grows, accessed };
        assert_eq!(used(&[0x48, 0x89, 0xf8]), StackUse::None, "mov rax, rdi");
        assert_eq!(used(&[0x53]), plain(8, -8..0), "push rbx");
        assert_eq!(used(&[0x41, 0x5e]), plain(-8, 0..8), "pop r14");
        assert_eq!(used(&[0x48, 0x83, 0xc4, 0x80]), plain(128, 0..0), "add rsp, -128");
        assert_eq!(used(&[0x0f, 0x29, 0x44, 0x24, 0xf0]), plain(0, -16..0), "movaps [rsp - 16], xmm0");
        assert_eq!(used(&[0xff, 0x74, 0x24, 0x08]), plain(8, -8..16), "push [rsp + 8]");
        let escapes: [&[u8]; 8] = [
            &[0x54],                         // push rsp
            &[0x48, 0x89, 0xe5],             // mov rbp, rsp
            &[0x48, 0x8d, 0x7c, 0x24, 0x08], // lea rdi, [rsp + 8]
            &[0x48, 0x8b, 0x04, 0xfc],       // mov rax, [rsp + rdi * 8]
            &[0x48, 0x0f, 0xa3, 0x04, 0x24], // bt [rsp], rax
            &[0x48, 0x83, 0xe4, 0xf0],       // and rsp, -16
            &[0xc9],                         // leave
            &[0x0f, 0x05],                   // syscall
        ];
        assert_eq!(escapes.map(used), [const { StackUse::Other }; 8]);
    }
}
