//! The records inside `perf record -z`'s compressed ones.
//!
//! The payloads form one zstd stream, which perf never ends. A block may straddle payloads, and a record blocks.

use hotfold_base::Malformed;
use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};

use super::abi::RECORD_HEADER_SIZE;
use super::header::Header;

const UNDECODABLE: Malformed = Malformed("its compressed records cannot be decoded");
const MAX_FRAME_HEADER_SIZE: usize = 18;
const BLOCK_HEADER_SIZE: usize = 3;
/// An empty last block, with room for a checksum. It makes the decoder give up the window that it holds back.
const END_OF_FRAME: [u8; 7] = [1, 0, 0, 0, 0, 0, 0];

type Visit<'a> = dyn FnMut(Header, &[u8]) -> Result<(), Malformed> + 'a;

#[derive(Default)]
pub(super) struct Inflater {
    frame: Option<Frame>,
    compressed: Vec<u8>,
    inflated: Vec<u8>,
}

struct Frame {
    decoder: Box<FrameDecoder>,
    has_checksum: bool,
}

impl Inflater {
    pub fn feed(&mut self, payload: &[u8]) {
        self.compressed.extend_from_slice(payload);
    }

    /// Visits the records that the next block completes, and returns whether there was a whole block. It goes block by
    /// block so that a payload cannot inflate to gigabytes at once.
    pub fn step(&mut self, visit: &mut Visit) -> Result<bool, Malformed> {
        if self.compressed.is_empty() {
            return Ok(false);
        }
        let mut pending = std::mem::take(&mut self.compressed);
        let mut rest = &pending[..];
        let has_decoded = self.decode_next(&mut rest)?;
        pending.drain(..pending.len() - rest.len());
        self.compressed = pending;
        self.visit_records(visit).map(|()| has_decoded)
    }

    /// Visits the last records, and returns whether the stream ended with a whole one.
    pub fn finish(&mut self, visit: &mut Visit) -> Result<bool, Malformed> {
        if self.frame.is_some() {
            self.decode_next(&mut &END_OF_FRAME[..])?;
            self.visit_records(visit)?;
        }
        Ok(self.compressed.is_empty() && self.inflated.is_empty())
    }

    /// Decodes a frame header or a block, unless `source` holds only part of it.
    fn decode_next(&mut self, source: &mut &[u8]) -> Result<bool, Malformed> {
        let Some(frame) = &mut self.frame else {
            if source.len() < MAX_FRAME_HEADER_SIZE {
                return Ok(false);
            }
            let mut frame = Frame { decoder: Box::default(), has_checksum: source[4] & 4 != 0 };
            frame.decoder.init(source).map_err(|_| UNDECODABLE)?;
            self.frame = Some(frame);
            return Ok(true);
        };
        if frame.block_size(source).is_none_or(|size| size > source.len()) {
            return Ok(false);
        }
        let finished = frame.decoder.decode_blocks(source, BlockDecodingStrategy::UptoBlocks(1));
        frame.decoder.collect_to_writer(&mut self.inflated).map_err(|_| UNDECODABLE)?;
        if finished.map_err(|_| UNDECODABLE)? {
            self.frame = None;
        }
        Ok(true)
    }

    fn visit_records(&mut self, visit: &mut Visit) -> Result<(), Malformed> {
        let mut rest = &self.inflated[..];
        while let Some((&header, after)) = rest.split_first_chunk::<RECORD_HEADER_SIZE>() {
            let header = Header::parse(header)?;
            let Some((body, after)) = after.split_at_checked(header.body_size) else { break };
            visit(header, body)?;
            rest = after;
        }
        self.inflated.drain(..self.inflated.len() - rest.len());
        Ok(())
    }
}

impl Frame {
    /// The size of the block at the start of `source`, with the frame's checksum if it is the last.
    fn block_size(&self, source: &[u8]) -> Option<usize> {
        let &[low, middle, high] = source.first_chunk::<BLOCK_HEADER_SIZE>()?;
        let header = u32::from_le_bytes([low, middle, high, 0]) as usize;
        let (is_last, repeats_one_byte) = (header & 1 != 0, header >> 1 & 3 == 1);
        let checksum = if is_last && self.has_checksum { 4 } else { 0 };
        Some(BLOCK_HEADER_SIZE + if repeats_one_byte { 1 } else { header >> 3 } + checksum)
    }
}
