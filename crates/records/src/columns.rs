//! A record whose fields are stored by kind, each kind in a column that is deflated by itself.
//!
//! Tags, sizes and distances have little in common, so each does better with a Huffman code of its own. The columns are
//! also deflated in parallel.

use std::io::{Read, Write};

use flate2::{Compression, bufread::ZlibDecoder, write::ZlibEncoder};
use hotfold_base::{Malformed, Reader, Writer};
use rayon::prelude::*;

/// Up to this size a column gets a thorough search, which gains 3%. A larger one gets the fastest level that still fits
/// its codes to the data.
const SMALL: usize = 1 << 16;

/// Appends each column as its size and a `blob` of its zlib stream.
pub(crate) fn write(out: &mut Vec<u8>, columns: &[Vec<u8>]) {
    let deflate = |column: &Vec<u8>| {
        let level = Compression::new(if column.len() <= SMALL { 7 } else { 2 });
        let mut encoder = ZlibEncoder::new(Vec::with_capacity(column.len()), level);
        encoder.write_all(column).and_then(|()| encoder.finish()).expect("a vector takes every write")
    };
    for (column, deflated) in columns.iter().zip(columns.par_iter().map(deflate).collect::<Vec<_>>()) {
        out.uleb(column.len() as u64);
        out.blob(&deflated);
    }
}

pub(crate) fn read(reader: &mut Reader, count: usize) -> Result<Vec<Vec<u8>>, Malformed> {
    let inflate = |_| {
        let (size, deflated) = (reader.uleb()?, reader.blob()?);
        // A size that is wrong must not cost memory. Reading one byte more makes the decoder compare the checksum.
        let mut column = Vec::with_capacity(size.min(deflated.len() as u64 * 16) as usize);
        match ZlibDecoder::new(deflated).take(size.saturating_add(1)).read_to_end(&mut column) {
            Ok(length) if length as u64 == size => Ok(column),
            _ => Err(Malformed("a compressed record is cut short or garbled")),
        }
    };
    (0..count).map(inflate).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_round_trip_and_damage_is_noticed() {
        let (columns, mut bytes) = (vec![b"abc".repeat(100), Vec::new(), (0..=255).collect()], Vec::new());
        write(&mut bytes, &columns);
        assert_eq!(read(&mut Reader::new(&bytes), 3), Ok(columns));
        assert!((0..bytes.len()).all(|length| read(&mut Reader::new(&bytes[..length]), 3).is_err()));
        let middle = bytes.len() - 100;
        bytes[middle] ^= 1;
        assert!(read(&mut Reader::new(&bytes), 3).is_err());
    }
}
