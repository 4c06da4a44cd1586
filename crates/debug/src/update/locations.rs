//! Location expressions of the original, made to hold in the [`State`] of a stretch of new code.
//!
//! A read of a stale register becomes a read of the place where the value is. An expression that reads what is nowhere
//! is left out, so a debugger says "optimized out".

use gimli::constants::*;
use gimli::{Encoding, Operation};
use hotfold_base::{Addr, Span, Writer};

use super::states::{Content, State, States};
use crate::dwarf::{Attribute, Bytes, Edit, Unit, Value, edited, sole_operation};
use crate::error::Result;
use crate::moves::Translation;

/// Expressions, each with the new code in which it holds.
pub(super) type List = Vec<(Span, Vec<u8>)>;

/// What is left of a location.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Location {
    /// It holds in all of the scope.
    Single(Vec<u8>),
    List(List),
}

impl Location {
    /// The location that `attribute` gives, in a scope whose new code is `code`. None if it gives none.
    pub fn of<'a>(
        unit: Unit<'a>,
        attribute: &Attribute<'a>,
        (translation, states, code): (&Translation, &States, &[Span]),
        adapt: impl Fn(&[u8], &State) -> Option<Vec<u8>>,
    ) -> Result<Option<Self>> {
        if let Value::Exprloc(expression) = attribute.value() {
            return Ok(Some(Self::of_single(expression.0.slice(), states, code, adapt)));
        }
        let Some(mut old) = unit.attr_locations(attribute.value())? else { return Ok(None) };
        let mut list = List::new();
        while let Some(gimli::LocationListEntry { range, data }) = old.next()? {
            let code = translation.spans(&[Span::new(Addr(range.begin), Addr(range.end))]);
            list.extend(adapted(&data.0, states, &code, &adapt));
        }
        Ok(Some(Self::List(list)))
    }

    fn of_single(old: &[u8], states: &States, code: &[Span], adapt: impl Fn(&[u8], &State) -> Option<Vec<u8>>) -> Self {
        let list = adapted(old, states, code, &adapt);
        let is_whole = list.iter().map(|entry| entry.0).eq(code.iter().copied());
        match list.first() {
            None if code.is_empty() => Self::Single(old.to_vec()),
            Some(first) if is_whole && list.iter().all(|entry| entry.1 == first.1) => Self::Single(first.1.clone()),
            _ => Self::List(list),
        }
    }
}

fn adapted(old: &[u8], states: &States, code: &[Span], adapt: &impl Fn(&[u8], &State) -> Option<Vec<u8>>) -> List {
    let mut list = List::new();
    for (span, state) in code.iter().flat_map(|&span| states.over(span)) {
        match (adapt(old, state), list.last_mut()) {
            (Some(new), Some(last)) if last.0.end == span.start && last.1 == new => last.0.end = span.end,
            (new, _) => list.extend(new.map(|new| (span, new))),
        }
    }
    list
}

/// Adapts the expressions of the function that a fragment copies.
#[derive(Clone, Copy)]
pub(super) struct Own {
    pub encoding: Encoding,
    pub stack_pointer: u16,
}

impl Own {
    pub fn adapt(self, expression: &[u8], state: &State) -> Option<Vec<u8>> {
        if *state == State::default() || expression.is_empty() {
            return Some(expression.to_vec());
        }
        edited(expression, self.encoding, |operation| {
            reading(operation, |it| state.own_content(it, self.stack_pointer))
        })
    }
}

/// The register that `expression` consists of.
pub(super) fn sole_register(expression: &[u8], encoding: Encoding) -> Option<u16> {
    let Operation::Register { register } = sole_operation(expression, encoding)? else { return None };
    Some(register.0)
}

/// What becomes of `operation`, if the original has this `content` in each register.
fn reading(operation: &Operation<Bytes>, content: impl Fn(u16) -> Content) -> Edit {
    // With the offset that is added to the register's value. Without one, the register is the location.
    let (register, offset, is_typed) = match *operation {
        Operation::Register { register } => (register.0, None, false),
        Operation::RegisterOffset { register, offset, base_type } => (register.0, Some(offset), base_type.0 != 0),
        _ => return Edit::Keep,
    };
    let new = match (content(register), offset) {
        (same, _) if same == Content::Register(register, 0) => return Edit::Keep,
        _ if is_typed => None,
        (Content::Register(other, 0), None) => Some(vec![DW_OP_reg0.0 + other as u8]),
        (Content::Stored(slot), None) => Some(from_frame_address(slot)),
        (content, None) => value(content, 0).map(|value| [value, vec![DW_OP_stack_value.0]].concat()),
        (content, Some(offset)) => value(content, offset),
    };
    new.map_or(Edit::Lose, Edit::Replace)
}

/// An expression that computes `content` plus `offset`. Only the first 32 registers stand in for others.
fn value(content: Content, offset: i64) -> Option<Vec<u8>> {
    let with_operand = |opcode: u8, operand: i64| {
        let mut expression = vec![opcode];
        expression.sleb(operand);
        expression
    };
    Some(match content {
        Content::Register(register, base) => with_operand(DW_OP_breg0.0 + register as u8, base.wrapping_add(offset)),
        Content::LowHalf(register) => {
            let mask = [DW_OP_const4u.0, 0xff, 0xff, 0xff, 0xff, DW_OP_and.0];
            plus([&with_operand(DW_OP_breg0.0 + register as u8, 0), &mask[..]].concat(), offset)
        }
        Content::Constant(number) => with_operand(DW_OP_consts.0, number.wrapping_add(offset)),
        Content::Address(place) => from_frame_address(place.wrapping_add(offset)),
        Content::Stored(slot) => plus([from_frame_address(slot), vec![DW_OP_deref.0]].concat(), offset),
        Content::Unknown => return None,
    })
}

/// Adapts the expressions of a function to a call at which it is inlined.
pub(super) struct Inlined<'s, 'a> {
    pub caller: Own,
    /// That of the callee.
    pub unit: Unit<'a>,
    /// Whether the caller is in that unit too.
    pub is_at_home: bool,
    pub frame_base: &'a [u8],
    /// The registers that the call passes, each with an expression of the caller for its value.
    pub arguments: &'s [(u16, &'a [u8])],
}

impl Inlined<'_, '_> {
    pub fn adapt(&self, expression: &[u8], state: &State) -> Option<Vec<u8>> {
        let mut new =
            edited(expression, self.unit.encoding(), |operation| self.edit(operation, state).unwrap_or(Edit::Lose))?;
        // For a parameter that is a bare register, gdb would show that register's value at the caller's entry as `@entry`.
        if sole_register(&new, self.unit.encoding()).is_some() {
            new.insert(0, DW_OP_nop.0);
        }
        Some(new)
    }

    fn edit(&self, operation: &Operation<Bytes>, state: &State) -> Option<Edit> {
        let (encoding, stack_pointer) = (self.unit.encoding(), self.caller.stack_pointer);
        let is_known = |base_type: gimli::UnitOffset| base_type.0 == 0 || self.is_at_home;
        // Without a frame, the callee lacks the slot of its return address, and has only its arguments on the stack.
        let content = |register| match state.frame {
            None if register == stack_pointer => Content::Unknown,
            _ => state.content(register),
        };
        // The callee's canonical frame address is the stack pointer at the call.
        let in_frame = |offset: i64| {
            let is_there = offset >= 0 || state.frame.is_some();
            value(state.own_content(stack_pointer, stack_pointer), offset).filter(|_| is_there).map(Edit::Replace)
        };
        let holds = match *operation {
            Operation::RegisterOffset { base_type, .. } if !is_known(base_type) => false,
            Operation::Register { .. } | Operation::RegisterOffset { .. } => return Some(reading(operation, content)),
            Operation::Deref { base_type, .. }
            | Operation::TypedLiteral { base_type, .. }
            | Operation::Convert { base_type }
            | Operation::Reinterpret { base_type } => is_known(base_type),
            Operation::FrameOffset { offset } if self.frame_base == [DW_OP_call_frame_cfa.0] => {
                return in_frame(offset);
            }
            Operation::FrameOffset { offset } => {
                return value(content(sole_register(self.frame_base, encoding)?), offset).map(Edit::Replace);
            }
            Operation::CallFrameCFA => return in_frame(0).filter(|_| state.frame.is_some()),
            Operation::EntryValue { expression } => {
                let register = sole_register(&expression, encoding)?;
                let value = self.arguments.iter().find(|argument| argument.0 == register)?.1;
                return self.caller.adapt(value, state).map(Edit::Replace);
            }
            Operation::AddressIndex { index } if !self.is_at_home => {
                let address = self.unit.address(index).ok()?.to_le_bytes();
                return Some(Edit::Replace([&[DW_OP_addr.0], &address[..]].concat()));
            }
            Operation::ConstantIndex { .. } => self.is_at_home,
            Operation::ParameterRef { .. }
            | Operation::Call { .. }
            | Operation::VariableValue { .. }
            | Operation::ImplicitPointer { .. } => false,
            _ => true,
        };
        holds.then_some(Edit::Keep)
    }
}

pub(super) fn from_frame_address(offset: i64) -> Vec<u8> {
    plus(vec![DW_OP_call_frame_cfa.0], offset)
}

fn plus(mut expression: Vec<u8>, offset: i64) -> Vec<u8> {
    if offset != 0 {
        expression.push(DW_OP_consts.0);
        expression.sleb(offset);
        expression.push(DW_OP_plus.0);
    }
    expression
}

#[cfg(test)]
mod tests {
    use super::super::states::InlinedFrame;
    use super::*;

    const OWN: Own =
        Own { encoding: Encoding { address_size: 8, format: gimli::Format::Dwarf32, version: 5 }, stack_pointer: 7 };
    const RBX: u8 = DW_OP_reg3.0;
    const RBP: u8 = DW_OP_reg6.0;

    fn span(start: u64, end: u64) -> Span {
        Span::new(Addr(start), Addr(end))
    }

    /// In a scope from 0 to 30, in which the original has `content` in `rbx` from 10 to 20.
    fn with_rbx(content: Content, expression: &[u8]) -> Location {
        let mut states = States::default();
        states.add(span(10, 20), State { stale_registers: vec![(3, content)], frame: None });
        Location::of_single(expression, &states, &[span(0, 30)], |old, state| OWN.adapt(old, state))
    }

    fn with_stale_rbx(expression: &[u8]) -> Location {
        with_rbx(Content::Unknown, expression)
    }

    #[test]
    fn a_deferred_move_is_read_from_its_source() {
        let cases: [(_, &[u8], &[u8]); 4] = [
            (Content::Register(6, 0), &[RBX], &[RBP]),
            (Content::Register(7, -8), &[DW_OP_breg3.0, 24], &[DW_OP_breg7.0, 16]),
            (Content::Constant(5), &[RBX], &[DW_OP_consts.0, 5, DW_OP_stack_value.0]),
            (
                Content::LowHalf(5),
                &[DW_OP_breg3.0, 0],
                &[DW_OP_breg5.0, 0, DW_OP_const4u.0, 255, 255, 255, 255, DW_OP_and.0],
            ),
        ];
        for (content, old, new) in cases {
            let list = [(span(0, 10), old), (span(10, 20), new), (span(20, 30), old)];
            assert_eq!(with_rbx(content, old), Location::List(list.map(|(span, it)| (span, it.to_vec())).into()));
        }
    }

    #[test]
    fn a_location_is_left_out_where_it_reads_a_stale_register() {
        for reader in [&[RBX][..], &[DW_OP_breg3.0, 8], &[DW_OP_regx.0, 3]] {
            let rest = vec![(span(0, 10), reader.to_vec()), (span(20, 30), reader.to_vec())];
            assert_eq!(with_stale_rbx(reader), Location::List(rest));
        }
        for other in [&[RBP][..], &[DW_OP_entry_value.0, 1, RBX, DW_OP_stack_value.0], &[DW_OP_fbreg.0, 0x53]] {
            assert_eq!(with_stale_rbx(other), Location::Single(other.to_vec()));
        }
    }

    #[test]
    fn a_composite_loses_only_the_stale_piece() {
        let whole = [RBX, DW_OP_piece.0, 8, RBP, DW_OP_piece.0, 8];
        let list = [(span(0, 10), &whole[..]), (span(10, 20), &whole[1..]), (span(20, 30), &whole[..])];
        assert_eq!(with_stale_rbx(&whole), Location::List(list.map(|(span, it)| (span, it.to_vec())).into()));
    }

    #[test]
    fn a_register_that_an_inlined_callee_has_saved_is_read_from_its_slot() {
        let saves = [(3, Content::Stored(-48)), (6, Content::Unknown)].into_iter().collect();
        let state = State { frame: Some(InlinedFrame { caller_size: Some(32), saves }), ..State::default() };
        let slot = [DW_OP_call_frame_cfa.0, DW_OP_consts.0, 0x50, DW_OP_plus.0];
        assert_eq!(OWN.adapt(&[RBX], &state), Some(slot.to_vec()));
        assert_eq!(OWN.adapt(&[RBP], &state), None);
        let skipping = OWN.adapt(&[DW_OP_skip.0, 2, 0, DW_OP_breg3.0, 0, DW_OP_lit1.0], &state);
        assert_eq!(skipping, Some([&[DW_OP_skip.0, 5, 0][..], &slot, &[DW_OP_deref.0, DW_OP_lit1.0]].concat()));
    }
}
