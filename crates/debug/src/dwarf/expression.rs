//! The references in a location expression, and changes to its operations.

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

/// What becomes of one operation.
pub(crate) enum Edit {
    Keep,
    Replace(Vec<u8>),
    /// What it reads is no longer there.
    Lose,
}

/// `expression` with each operation edited. A piece of a composite with a lost operation becomes empty. None if no
/// piece is left, or the expression cannot be read.
pub(crate) fn edited<'a>(
    expression: &'a [u8],
    encoding: Encoding,
    mut edit: impl FnMut(&Operation<Bytes<'a>>) -> Edit,
) -> Option<Vec<u8>> {
    let (mut rest, mut out) = (Bytes::new(expression, gimli::LittleEndian), Vec::new());
    // The old and the new position of each operation; and the new end and the old target of each branch.
    let (mut positions, mut branches) = (Vec::new(), Vec::<(usize, usize)>::new());
    let (mut piece_start, mut is_lost, mut has_value) = (0, false, false);
    while !rest.is_empty() {
        let start = expression.len() - rest.len();
        let operation = Operation::parse(&mut rest, encoding).ok()?;
        let end = expression.len() - rest.len();
        positions.push((start, out.len()));
        match (&operation, edit(&operation)) {
            (Operation::Piece { .. }, _) => {
                if std::mem::take(&mut is_lost) {
                    out.truncate(piece_start);
                    branches.retain(|branch| branch.0 <= piece_start);
                }
                has_value |= out.len() > piece_start;
                out.extend(&expression[start..end]);
                piece_start = out.len();
            }
            (&Operation::Bra { target } | &Operation::Skip { target }, _) => {
                out.extend(&expression[start..end]);
                branches.push((out.len(), end.checked_add_signed(target.into())?));
            }
            (_, Edit::Keep) => out.extend(&expression[start..end]),
            (_, Edit::Replace(bytes)) => out.extend(bytes),
            (_, Edit::Lose) => is_lost = true,
        }
    }
    positions.push((expression.len(), out.len()));
    for (end, target) in branches {
        let target = positions[positions.binary_search_by_key(&target, |position| position.0).ok()?].1;
        out[end - 2..end].copy_from_slice(&i16::try_from(target as isize - end as isize).ok()?.to_le_bytes());
    }
    (!is_lost && (has_value || out.len() > piece_start)).then_some(out)
}

/// The operation that `expression` consists of.
pub(crate) fn sole_operation(expression: &[u8], encoding: Encoding) -> Option<Operation<Bytes<'_>>> {
    let mut rest = Bytes::new(expression, gimli::LittleEndian);
    Operation::parse(&mut rest, encoding).ok().filter(|_| rest.is_empty())
}
