//! Pointers in the `DW_EH_PE` encodings.

use hotfold_base::{Addr, Malformed, Reader};

const UNKNOWN: Malformed = Malformed("its unwind data has an unknown pointer encoding");
pub(super) const OUT_OF_REACH: Malformed = Malformed("a pointer of its unwind data cannot reach the new segments");

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Encoding(pub u8);

impl Encoding {
    pub const ABSOLUTE: Self = Self(0);
    pub const ULEB: Self = Self(0x01);
    pub const UNSIGNED_32: Self = Self(0x03);
    pub const RELATIVE_32: Self = Self(0x1b);
    pub const INDEX_RELATIVE_32: Self = Self(0x3b);
    pub const OMITTED: Self = Self(0xff);

    pub fn is_relative(self) -> bool {
        self.0 & 0x70 == 0x10
    }

    /// Whether the pointer leads to a word that holds the address.
    pub fn is_indirect(self) -> bool {
        self != Self::OMITTED && self.0 & 0x80 != 0
    }

    /// The width of an encoding that has a fixed one.
    pub fn size(self) -> Result<usize, Malformed> {
        match self.0 & 0x0f {
            0x2 | 0xa => Ok(2),
            0x3 | 0xb => Ok(4),
            0x0 | 0x4 | 0xc => Ok(8),
            _ => Err(UNKNOWN),
        }
    }

    pub fn number(self, reader: &mut Reader) -> Result<u64, Malformed> {
        Ok(match self.0 & 0x0f {
            0x0 | 0x4 | 0xc => reader.u64()?,
            0x1 => reader.uleb()?,
            0x2 => reader.u16()?.into(),
            0x3 => reader.u32()?.into(),
            0x9 => reader.sleb()? as u64,
            0xa => reader.u16()? as i16 as u64,
            0xb => reader.u32()? as i32 as u64,
            _ => return Err(UNKNOWN),
        })
    }

    /// Reads a pointer from a reader whose first byte is loaded at `origin`. Null stays null in every encoding.
    pub fn pointer(self, reader: &mut Reader, origin: Addr) -> Result<Pointer, Malformed> {
        let at = origin + reader.position() as u64;
        let target = match (self.number(reader)?, self.0 & 0x70) {
            (0, _) => Addr(0),
            (number, 0x00) => Addr(number),
            (number, 0x10) => at + number,
            _ => return Err(UNKNOWN),
        };
        Ok(Pointer { at, target, encoding: self })
    }

    /// Fills the start of `field`, which is loaded at `at`, with a pointer to `target`.
    pub fn store(self, field: &mut [u8], at: Addr, target: Addr) -> Result<(), Malformed> {
        let number = if self.is_relative() && target != Addr(0) { target - at } else { target.0 };
        self.store_number(field, number)
    }

    /// Keeps a pointer at the start of `field` on its target, while the field moves by `distance`.
    pub fn follow_move(self, field: &mut [u8], distance: u64) -> Result<(), Malformed> {
        match self.number(&mut Reader::new(field))? {
            number if number != 0 && self.is_relative() => self.store_number(field, number.wrapping_sub(distance)),
            _ => Ok(()),
        }
    }

    fn store_number(self, field: &mut [u8], number: u64) -> Result<(), Malformed> {
        let size = self.size()?;
        field[..size].copy_from_slice(&number.to_le_bytes()[..size]);
        if self.number(&mut Reader::new(field))? == number { Ok(()) } else { Err(OUT_OF_REACH) }
    }

    /// Appends a pointer to a table that will be loaded at `origin`.
    pub fn append(self, table: &mut Vec<u8>, origin: Addr, target: Addr) -> Result<(), Malformed> {
        let offset = table.len();
        table.resize(offset + self.size()?, 0);
        self.store(&mut table[offset..], origin + offset as u64, target)
    }
}

/// A pointer as it was found, so that it can be encoded again when its table moves.
#[derive(Clone, Copy, Debug)]
pub(super) struct Pointer {
    pub at: Addr,
    pub target: Addr,
    pub encoding: Encoding,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_relative_pointer_counts_from_its_own_place() {
        let (mut table, origin) = (Vec::new(), Addr(0x2000));
        Encoding::RELATIVE_32.append(&mut table, origin, Addr(0x1ff0)).unwrap();
        assert_eq!(table, (-16i32).to_le_bytes());
        assert_eq!(Encoding::RELATIVE_32.pointer(&mut Reader::new(&table), origin).unwrap().target, Addr(0x1ff0));
        assert_eq!(Encoding::RELATIVE_32.append(&mut table, origin, Addr(1 << 32)), Err(OUT_OF_REACH));
    }
}
