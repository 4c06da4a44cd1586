//! Opening a profile: undoing compression and text encodings, and telling the formats apart by content.

use std::io::{self, BufRead, BufReader, Cursor, Read};

use encoding_rs_io::DecodeReaderBytes;
use flate2::bufread::MultiGzDecoder;
use ruzstd::decoding::{FrameDecoder, StreamingDecoder};

use crate::{ReadError, pprof};

/// How much of a file is looked at to tell its format.
const HEAD_SIZE: u64 = 4096;
const BUFFER_SIZE: usize = 128 << 10;
/// A pprof file is gzipped already, and people compress whatever they send.
const MAX_COMPRESSION_LAYERS: usize = 3;
/// The most that is read into memory for a format that cannot be streamed.
const MAX_WHOLE_SIZE: u64 = 2 << 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Perf,
    Pprof,
    Fdata,
    Yaml,
    Preaggregated,
}

/// The content of a profile: decompressed and, if it is text, in UTF-8 without a byte order mark.
pub struct Input<'a> {
    head: Vec<u8>,
    stream: Box<dyn BufRead + 'a>,
}

impl<'a> Input<'a> {
    pub fn new(source: impl Read + 'a) -> io::Result<Self> {
        let mut input = Self::peek(source)?;
        for _ in 0..MAX_COMPRESSION_LAYERS {
            input = match input.head[..] {
                [0x1f, 0x8b, ..] => Self::peek(MultiGzDecoder::new(input))?,
                [0x28, 0xb5, 0x2f, 0xfd, ..] => Self::peek(ZstdFrames::new(input)?)?,
                _ => break,
            };
        }
        // Bytes without a byte order mark pass through as they are, and so do the binary formats.
        Self::peek(DecodeReaderBytes::new(input))
    }

    fn peek(mut source: impl Read + 'a) -> io::Result<Self> {
        let mut head = Vec::new();
        source.by_ref().take(HEAD_SIZE).read_to_end(&mut head)?;
        let stream = BufReader::with_capacity(BUFFER_SIZE, Cursor::new(head.clone()).chain(source));
        Ok(Self { head, stream: Box::new(stream) })
    }

    /// The first few kilobytes.
    pub fn head(&self) -> &[u8] {
        &self.head
    }

    pub fn into_bytes(self) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        if self.take(MAX_WHOLE_SIZE).read_to_end(&mut bytes)? as u64 == MAX_WHOLE_SIZE {
            return Err(io::Error::other("it holds 2 GiB or more, which is too much for a profile of its kind"));
        }
        Ok(bytes)
    }

    pub fn format(&self) -> Option<Format> {
        if self.head.starts_with(b"PERFILE2") {
            return Some(Format::Perf);
        }
        if pprof::looks_like(&self.head) {
            return Some(Format::Pprof);
        }
        let lines = self.head.split(|byte| b"\r\n".contains(byte)).map(<[u8]>::trim_ascii);
        let first = lines.into_iter().find(|line| !line.is_empty() && !line.starts_with(b"#"))?;
        match first.split(u8::is_ascii_whitespace).next()? {
            b"---" | b"%YAML" | b"header:" | b"functions:" => Some(Format::Yaml),
            b"no_lbr" | b"boltedcollection" | [b'0'..=b'5'] => Some(Format::Fdata),
            [b'E' | b'S' | b'T' | b'R' | b'B' | b'F' | b'f' | b'r'] => Some(Format::Preaggregated),
            _ => None,
        }
    }

    /// What to tell someone whose file has no [`Format`].
    pub(crate) fn why_unknown(&self) -> ReadError {
        let why = match self.head.trim_ascii() {
            [] => "it is empty",
            [0x7f, b'E', b'L', b'F', ..] => "it is a program, not a profile",
            head if head.starts_with(b"2ELIFREP") => "it was recorded on a big-endian machine",
            head if head.get(1..6).is_some_and(|magic| magic == b"lprof" || magic == b"rforp") => {
                "it is a compiler's PGO profile, which counts source constructs; profile the finished program instead"
            }
            _ => {
                "it is in none of the profile formats that hotfold reads: its own, a counts file, perf.data, pprof, \
                 and BOLT's .fdata, YAML and pre-aggregated text"
            }
        };
        ReadError::Unusable(why.into())
    }
}

impl Read for Input<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.stream.read(buffer)
    }
}

impl BufRead for Input<'_> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        self.stream.fill_buf()
    }

    fn consume(&mut self, amount: usize) {
        self.stream.consume(amount);
    }
}

/// All the frames of a zstd file, where the library's decoder stops after the first.
struct ZstdFrames<R: BufRead>(Option<StreamingDecoder<R, FrameDecoder>>);

impl<R: BufRead> ZstdFrames<R> {
    fn new(mut source: R) -> io::Result<Self> {
        let more = !source.fill_buf()?.is_empty();
        Ok(Self(more.then(|| StreamingDecoder::new(source)).transpose().map_err(io::Error::other)?))
    }
}

impl<R: BufRead> Read for ZstdFrames<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some(frame) = &mut self.0 {
            let length = frame.read(buffer)?;
            if length > 0 || buffer.is_empty() {
                return Ok(length);
            }
            if let Some(finished) = self.0.take() {
                *self = Self::new(finished.into_inner())?;
            }
        }
        Ok(0)
    }
}
