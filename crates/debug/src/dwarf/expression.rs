//! What a location expression depends on.

use gimli::constants::*;
use gimli::{Encoding, Operation};
use hotfold_base::Reader;

use super::{Bytes, Field, Header, Link, offset_in};
use crate::error::Result;
use crate::sections::Kind;

/// Reports the references to entries in `expression`, at positions that count from its start.
///
/// Ends at an operation that gimli does not know, as a debugger would.
pub(crate) fn expression_links(
    expression: Bytes,
    unit: &Header,
    report: &mut dyn FnMut(Link) -> Result<()>,
) -> Result<()> {
    let (whole, mut rest) = (expression.slice(), expression);
    // Every operation that refers to an entry has a high opcode, and most expressions have none.
    if !whole.iter().any(|&byte| byte >= DW_OP_call2.0 && byte != DW_OP_stack_value.0) {
        return Ok(());
    }
    while !rest.is_empty() {
        let mut operands = Reader::new(whole);
        operands.take(offset_in(whole, &rest) as u64)?;
        match Operation::parse(&mut rest, unit.encoding()) {
            // Its operations are read where they lie, since recursion could exhaust the stack.
            Ok(Operation::EntryValue { expression: inner }) => rest = expression.range_from(offset_in(whole, &inner)..),
            Ok(_) => operand_link(&mut operands, unit)?.map_or(Ok(()), &mut *report)?,
            Err(_) => break,
        }
    }
    Ok(())
}

fn operand_link(reader: &mut Reader, unit: &Header) -> Result<Option<Link>> {
    let operand = match DwOp(reader.u8()?) {
        DW_OP_call_ref | DW_OP_GNU_variable_value | DW_OP_implicit_pointer | DW_OP_GNU_implicit_pointer => {
            let size = if unit.version() == 2 { unit.address_size() } else { unit.format().word_size() };
            return Ok(Some(Link::absolute(Field::take(reader, size)?, Kind::Info)));
        }
        DW_OP_call2 => Field::take(reader, 2)?,
        DW_OP_call4 | DW_OP_GNU_parameter_ref => Field::take(reader, 4)?,
        DW_OP_const_type | DW_OP_GNU_const_type | DW_OP_convert | DW_OP_GNU_convert => Field::take_leb(reader)?,
        DW_OP_reinterpret | DW_OP_GNU_reinterpret => Field::take_leb(reader)?,
        DW_OP_regval_type | DW_OP_GNU_regval_type | DW_OP_deref_type | DW_OP_GNU_deref_type | DW_OP_xderef_type => {
            reader.uleb()?;
            Field::take_leb(reader)?
        }
        _ => return Ok(None),
    };
    Ok(Some(Link::relative(operand, Kind::Info, unit.offset().0)))
}

/// Whether `expression` holds in another function's frame and unit, where the stack pointer has another value.
pub(crate) fn is_portable(mut expression: Bytes, encoding: Encoding, stack_pointer: u16) -> bool {
    while !expression.is_empty() {
        let portable = Operation::parse(&mut expression, encoding).is_ok_and(|operation| match operation {
            Operation::Register { register } => register.0 != stack_pointer,
            Operation::RegisterOffset { register, base_type, .. } => register.0 != stack_pointer && base_type.0 == 0,
            Operation::Deref { base_type, .. }
            | Operation::TypedLiteral { base_type, .. }
            | Operation::Convert { base_type }
            | Operation::Reinterpret { base_type } => base_type.0 == 0,
            Operation::FrameOffset { .. }
            | Operation::CallFrameCFA
            | Operation::EntryValue { .. }
            | Operation::ParameterRef { .. }
            | Operation::Call { .. }
            | Operation::VariableValue { .. }
            | Operation::ImplicitPointer { .. }
            | Operation::AddressIndex { .. }
            | Operation::ConstantIndex { .. } => false,
            _ => true,
        });
        if !portable {
            return false;
        }
    }
    true
}
