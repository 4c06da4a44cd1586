//! The start of every record.

use hotfold_base::{Malformed, Reader};

use super::abi::RECORD_HEADER_SIZE;

#[derive(Clone, Copy)]
pub(super) struct Header {
    pub kind: u32,
    pub misc: u16,
    pub body_size: usize,
}

impl Header {
    pub fn parse(bytes: [u8; RECORD_HEADER_SIZE]) -> Result<Self, Malformed> {
        let mut reader = Reader::new(&bytes);
        let (kind, misc, size) = (reader.u32()?, reader.u16()?, usize::from(reader.u16()?));
        let body_size = size.checked_sub(RECORD_HEADER_SIZE).ok_or(Malformed("a record is smaller than its header"))?;
        Ok(Self { kind, misc, body_size })
    }
}
