//! The tables that lead from an address to its unit.

use hotfold_base::{Malformed, Reader, Writer};

use super::grown::Grown;
use crate::dwarf::{Contribution, Field};
use crate::error::{Error, Result};
use crate::sections::{Kind, Sections};
use crate::splice::{Splice, Splices};

pub(super) fn extend_aranges(sections: &Sections, grown: &[Grown], splices: &mut Splices) -> Result<()> {
    const END: [u8; 16] = [0; 16];
    for mut set in Contribution::all(&sections[Kind::Aranges])? {
        set.reader.u16()?;
        let Some(grown) = Grown::of(grown, set.offset()?.1) else { continue };
        if !set.reader.rest().ends_with(&END) {
            return Err(Malformed("a table of address ranges has no end").into());
        }
        let mut tuples = Vec::new();
        grown.code.iter().flat_map(|span| [span.start.0, span.len()]).for_each(|field| tuples.u64(field));
        splices[Kind::Aranges].push(Splice::insert(set.end - END.len(), tuples).within(set.length));
    }
    Ok(())
}

pub(super) fn extend_gdb_index(sections: &Sections, grown: &[Grown], splices: &mut Splices) -> Result<()> {
    let mut header = Reader::new(&sections[Kind::GdbIndex]);
    let later_tables = match header.u32() {
        Err(_) => return Ok(()),
        Ok(4..=8) => 2,
        Ok(9) => 3,
        Ok(_) => return Err(Error::Unsupported("a .gdb_index of an unknown version")),
    };
    let (units, type_units, _addresses) = (header.u32()?, header.u32()?, header.u32()?);
    let (mut list, mut added) = (sections.reader(Kind::GdbIndex, units as usize)?, Vec::new());
    for index in 0..type_units.saturating_sub(units) / 16 {
        let (unit, _size) = (list.u64()?, list.u64()?);
        for span in Grown::of(grown, unit as usize).into_iter().flat_map(|grown| &grown.code) {
            added.u64(span.start.0);
            added.u64(span.end.0);
            added.u32(index);
        }
    }
    let addresses_end = header.clone().u32()? as usize;
    for _ in 0..later_tables {
        let (field, offset) = Field::take(&mut header, 4)?;
        let mut bytes = vec![0; 4];
        field.write((offset + added.len()) as u64, &mut bytes)?;
        splices[Kind::GdbIndex].push(Splice::replace(field.range(), bytes));
    }
    splices[Kind::GdbIndex].push(Splice::insert(addresses_end, added));
    Ok(())
}
