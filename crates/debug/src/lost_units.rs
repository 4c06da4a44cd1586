//! Takes a unit that cannot be updated out of the debug information.
//!
//! It cannot stay as it is: its offsets into other sections would lead to the wrong bytes, and its breakpoints into the
//! jumps that lead to the copies. It keeps its size, and becomes a unit whose only entry has the rest as one block.

use gimli::constants::*;
use hotfold_base::{Malformed, Writer};

use crate::dwarf::Contribution;
use crate::error::Result;
use crate::sections::{Kind, Sections};

/// How a message names the unit at `offset`.
pub(crate) fn name(sections: &Sections, offset: usize) -> String {
    let dwarf = sections.dwarf();
    let unit = dwarf.unit_header(gimli::DebugInfoOffset(offset)).and_then(|header| dwarf.unit(header)).ok();
    let name = unit.and_then(|unit| unit.name.or_else(|| dwarf.attr_string(&unit, unit.dwo_name().ok()??).ok()));
    name.map_or_else(|| format!("the unit at {offset:#x}"), |name| format!("the unit {}", name.slice().escape_ascii()))
}

pub(crate) fn empty(sections: &mut Sections, units: impl Iterator<Item = usize>) -> Result<()> {
    const VERSION: u16 = 4;
    const ADDRESS_SIZE: u8 = 8;
    const CODE: u8 = 1;
    let table = sections[Kind::Abbrev].len() as u64;
    let shape = [CODE.into(), DW_TAG_compile_unit.0, 0, DW_AT_hi_user.0, DW_FORM_block4.0, 0, 0, 0];
    shape.into_iter().for_each(|number| sections[Kind::Abbrev].to_mut().uleb(number.into()));
    for offset in units {
        let Contribution { length, end, .. } = Contribution::at(&sections[Kind::Info], offset)?;
        let (start, mut front) = (length.range().end, Vec::new());
        front.u16(VERSION);
        front.extend(table.to_le_bytes()[..length.size.into()].iter().chain(&[ADDRESS_SIZE, CODE]));
        let rest = (end - start).checked_sub(front.len() + 4).and_then(|rest| u32::try_from(rest).ok());
        front.u32(rest.ok_or(Malformed("a unit has an impossible length"))?);
        sections[Kind::Info].to_mut()[start..][..front.len()].copy_from_slice(&front);
    }
    Ok(())
}
