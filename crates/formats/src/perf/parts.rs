//! The directory that `perf record --threads` writes: a header file `data`, and a file `data.N` for each buffer.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fs::File;
use std::io::{self, BufRead, Read};
use std::path::{Path, PathBuf};

use super::abi;
use super::container::{Item, Records};
use crate::ReadError;

pub(super) const HEADER_FILE: &str = "data";
/// Where the feature bits lie in the header.
const FEATURES_OFFSET: usize = 72;

/// Whether `directory` is one recording. That of `perf record --kcore` is, too, although all its records are in `data`.
pub fn is_recording_directory(directory: &Path) -> bool {
    let (path, mut header) = (directory.join(HEADER_FILE), [0; abi::FILE_HEADER_SIZE as usize]);
    // Asked before opening, which would wait forever on a named pipe.
    let is_read = path.is_file() && File::open(path).and_then(|mut file| file.read_exact(&mut header)).is_ok();
    let features = header[FEATURES_OFFSET..].first_chunk().map_or(0, |&bits| u64::from_le_bytes(bits));
    let has_parts = features >> abi::DIRECTORY_FEATURE & 1 != 0;
    is_read && header.starts_with(abi::MAGIC) && (has_parts || directory.join("kcore_dir").is_dir())
}

/// The files of records, in order. perf numbers them without gaps.
pub(super) fn list(directory: &Path) -> io::Result<Vec<PathBuf>> {
    let mut parts = Vec::new();
    for entry in directory.read_dir()? {
        let path = entry?.path();
        let number = path.file_name().and_then(|name| name.to_str()?.strip_prefix("data.")?.parse::<usize>().ok());
        parts.extend(number.filter(|_| path.is_file()).map(|number| (number, path)));
    }
    parts.sort();
    match (0..parts.len().max(1)).find(|&index| parts.get(index).is_none_or(|part| part.0 != index)) {
        Some(missing) => Err(io::Error::other(format!("its file data.{missing} is missing; copy the whole directory"))),
        None => Ok(parts.into_iter().map(|(_, path)| path).collect()),
    }
}

/// Visits the events of all files, oldest first. Each file is nearly in time order, so a round can end anywhere.
pub(super) fn merge(files: &mut [Records<impl BufRead>], mut visit: impl FnMut(Item)) -> Result<(), ReadError> {
    let mut heads: Vec<Option<Item>> = files.iter().map(|_| None).collect();
    let mut oldest: BinaryHeap<_> = (0..files.len()).map(|index| Reverse((0, index))).collect();
    while let Some(Reverse((_, index))) = oldest.pop() {
        if let Some(item) = heads[index].take() {
            visit(item);
            visit(Item::EndOfRound);
        }
        while let Some(item) = files[index].next_item()? {
            if let Item::Event { time, .. } = item {
                heads[index] = Some(item);
                oldest.push(Reverse((time, index)));
                break;
            }
        }
    }
    Ok(())
}
