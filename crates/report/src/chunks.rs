//! Packs the details of as many functions as there is room for.

use std::io::Write;
use std::ops::Range;

use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::Compression;
use flate2::write::ZlibEncoder;
use rayon::prelude::*;
use serde::Serialize;

use crate::Subject;
use crate::detail::Describer;
use crate::layout::PlacedCode;

/// How much code a chunk describes: enough to compress well, and little enough to unpack at once.
const CHUNK_CODE: u64 = 64 << 10;
/// More than the markup around a chunk takes.
const WRAPPING: usize = 64;

pub(crate) struct Chunks {
    /// Each with the rank of its first function.
    pub packed: Vec<(usize, String)>,
    pub disassembled: usize,
}

impl Chunks {
    /// Every function's flow graph comes before any function's text, unless the graphs alone take half of the room.
    pub fn fit(subject: &Subject, layout: &PlacedCode, room: usize) -> Self {
        let ranges = divide(layout);
        let describe = |range: &Range<usize>, with_text| {
            let mut describer = Describer::new(subject, layout, with_text);
            pack(&layout.functions[range.clone()].iter().map(|placed| describer.describe(placed)).collect::<Vec<_>>())
        };
        let mut packed: Vec<_> = ranges.par_iter().map(|range| (range.start, describe(range, false))).collect();
        let size = |packed: &[(usize, String)]| packed.iter().map(|chunk| chunk.1.len() + WRAPPING).sum::<usize>();
        while size(&packed) > room / 2 {
            packed.pop();
        }

        let (mut spare, mut disassembled) = (room - size(&packed), 0);
        // A few at a time, so that little is described in vain.
        let batches = ranges[..packed.len()].chunks(rayon::current_num_threads() * 2);
        let full = batches.flat_map(|batch| batch.par_iter().map(|range| describe(range, true)).collect::<Vec<_>>());
        for (((_, chunk), full), range) in packed.iter_mut().zip(full).zip(&ranges) {
            let Some(left) = (spare + chunk.len()).checked_sub(full.len()) else { break };
            (*chunk, spare, disassembled) = (full, left, range.end);
        }
        Self { packed, disassembled }
    }
}

fn divide(layout: &PlacedCode) -> Vec<Range<usize>> {
    let (mut ranges, mut filled) = (Vec::<Range<usize>>::new(), CHUNK_CODE);
    for (rank, placed) in layout.functions.iter().enumerate() {
        match ranges.last_mut().filter(|_| filled < CHUNK_CODE) {
            Some(range) => range.end += 1,
            None => {
                ranges.push(rank..rank + 1);
                filled = 0;
            }
        }
        filled += u64::from(placed.counts.shape.size);
    }
    ranges
}

/// JSON, in zlib's format, in base64.
pub(crate) fn pack(value: &impl Serialize) -> String {
    let json = serde_json::to_vec(value).expect("every key is a string");
    let mut encoder = ZlibEncoder::new(Vec::new(), Compression::new(7));
    BASE64_STANDARD.encode(encoder.write_all(&json).and_then(|()| encoder.finish()).expect("it writes to memory"))
}
