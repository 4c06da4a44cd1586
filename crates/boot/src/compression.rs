//! The compressed payload. In every format its last four bytes are the size of its contents.

use std::io::{self, ErrorKind, Read, Write};

use hotfold_base::{Reader, Writer};
use lzma_rust2::{CheckType, FilterType, XzOptions, XzReader, XzWriter};
use ruzstd::decoding::StreamingDecoder;
use ruzstd::encoding::CompressionLevel;

use crate::error::Error;

/// The kernel has no more address space than this. No window of a compressor is larger either.
const LARGEST_KERNEL: u32 = 1 << 30;
/// The kernel uses LZ4's legacy format: this number, and then blocks that each follow their length.
const LZ4_MAGIC: &[u8] = b"\x02\x21\x4c\x18";
const LZ4_BLOCK_SIZE: usize = 8 << 20;
/// The higher presets take several times as long, for a tenth of the size.
const XZ_PRESET: u32 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Compression {
    Gzip,
    Lz4,
    Xz,
    Zstd,
}

impl Compression {
    pub fn of(packed: &[u8]) -> Result<Self, Error> {
        match packed {
            [0x1f, 0x8b, ..] => Ok(Self::Gzip),
            [0xfd, b'7', b'z', b'X', b'Z', ..] => Ok(Self::Xz),
            [0x28, 0xb5, 0x2f, 0xfd, ..] => Ok(Self::Zstd),
            _ if packed.starts_with(LZ4_MAGIC) => Ok(Self::Lz4),
            [b'B', b'Z', b'h', ..] => Err(Error::OtherCompression("bzip2")),
            [0x5d, 0, 0, ..] => Err(Error::OtherCompression("LZMA")),
            [0x89, b'L', b'Z', b'O', ..] => Err(Error::OtherCompression("LZO")),
            _ => Err(Error::OtherCompression("an unknown method")),
        }
    }

    pub fn unpack(self, packed: &[u8]) -> io::Result<Vec<u8>> {
        let wrong_size = || io::Error::new(ErrorKind::InvalidData, "it is not as long as it says");
        let (stream, size) = packed.split_last_chunk().ok_or_else(wrong_size)?;
        let size = Some(u32::from_le_bytes(*size)).filter(|&size| size <= LARGEST_KERNEL).ok_or_else(wrong_size)?;
        let read = |decoder: &mut dyn Read| {
            let mut contents = Vec::new();
            decoder.take(u64::from(size) + 1).read_to_end(&mut contents).map(|_| contents)
        };
        let contents = match self {
            Self::Gzip => read(&mut flate2::bufread::GzDecoder::new(packed))?,
            Self::Lz4 => unpack_lz4(stream, size as usize)?,
            Self::Xz => read(&mut XzReader::new_mem_limit(stream, false, LARGEST_KERNEL >> 10))?,
            Self::Zstd => {
                let decoder = StreamingDecoder::new_with_max_window_size(stream, LARGEST_KERNEL.into());
                read(&mut decoder.map_err(io::Error::other)?)?
            }
        };
        if contents.len() == size as usize { Ok(contents) } else { Err(wrong_size()) }
    }

    pub fn pack(self, contents: &[u8]) -> io::Result<Vec<u8>> {
        let mut packed = Vec::new();
        match self {
            Self::Gzip => {
                flate2::bufread::GzEncoder::new(contents, flate2::Compression::default()).read_to_end(&mut packed)?;
                return Ok(packed);
            }
            Self::Lz4 => {
                packed.extend(LZ4_MAGIC);
                for block in contents.chunks(LZ4_BLOCK_SIZE).map(lz4_flex::block::compress) {
                    packed.u32(block.len() as u32);
                    packed.extend(block);
                }
            }
            Self::Xz => {
                // The kernel's decoder knows no other check.
                let mut options = XzOptions::with_preset(XZ_PRESET);
                options.set_check_sum_type(CheckType::Crc32);
                options.prepend_pre_filter(FilterType::BcjX86, 0);
                let mut encoder = XzWriter::new(&mut packed, options)?;
                encoder.write_all(contents)?;
                encoder.finish()?;
            }
            Self::Zstd => ruzstd::encoding::compress(contents, &mut packed, CompressionLevel::Fastest),
        }
        packed.u32(contents.len() as u32);
        Ok(packed)
    }
}

/// As the kernel does: every block but the last is full.
fn unpack_lz4(stream: &[u8], size: usize) -> io::Result<Vec<u8>> {
    let (mut blocks, mut contents) = (Reader::new(stream.get(LZ4_MAGIC.len()..).unwrap_or_default()), vec![0; size]);
    for part in contents.chunks_mut(LZ4_BLOCK_SIZE) {
        let block = blocks.u32().and_then(|length| blocks.take(length.into())).map_err(io::Error::other)?;
        if lz4_flex::block::decompress_into(block, part).map_err(io::Error::other)? != part.len() {
            return Err(ErrorKind::UnexpectedEof.into());
        }
    }
    Ok(contents)
}
