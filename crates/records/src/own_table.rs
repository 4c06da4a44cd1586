//! A switch table that belongs to a copy, where the original's entries are too narrow to reach it.

use hotfold_base::{Addr, Malformed, Reader, Writer};

/// Stored as the distance to `original`, the number of entries, and the distance to each target: 32 bits each. The
/// distances count from the first entry, which is the address that the code uses.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OwnTable {
    /// The table that this one stands in for.
    pub original: Addr,
    pub targets: Vec<Addr>,
}

impl OwnTable {
    pub const SECTION: &'static str = ".hotfold.tables";
    pub const HEADER_SIZE: u64 = 8;

    pub fn size(&self) -> u64 {
        Self::HEADER_SIZE + self.targets.len() as u64 * 4
    }

    /// Its bytes when its header is loaded at `addr`. None if an address is out of reach.
    pub fn encode(&self, addr: Addr) -> Option<Vec<u8>> {
        let distance = |to: Addr| i32::try_from(to.relative_to(addr + Self::HEADER_SIZE)).ok().map(i32::cast_unsigned);
        let mut out = Vec::new();
        out.u32(distance(self.original)?);
        out.u32(self.targets.len() as u32);
        self.targets.iter().try_for_each(|&target| distance(target).map(|entry| out.u32(entry)))?;
        Some(out)
    }

    pub fn parse(bytes: &[u8], addr: Addr) -> Result<Self, Malformed> {
        let address = |distance: u32| (addr + Self::HEADER_SIZE).offset(distance.cast_signed().into());
        let mut reader = Reader::new(bytes);
        let (original, count) = (address(reader.u32()?), reader.u32()?);
        let targets = (0..count).map(|_| reader.u32().map(address));
        Ok(Self { original, targets: targets.collect::<Result<_, _>>()? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_round_trips_within_its_reach() {
        let table = OwnTable { original: Addr(0x500), targets: vec![Addr(0x100), Addr(0x7000_0000)] };
        let bytes = table.encode(Addr(0x9000)).unwrap();
        assert_eq!((bytes.len() as u64, OwnTable::parse(&bytes, Addr(0x9000))), (table.size(), Ok(table.clone())));
        assert_eq!(table.encode(Addr(0x9000_0000)), None);
    }
}
