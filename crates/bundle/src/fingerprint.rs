//! Recognises a file by its content.

use std::fs::{self, File};
use std::io::{self, BufReader, Read, Write};
use std::path::Path;

use hotfold_base::hex;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

pub(crate) const BUFFER_SIZE: usize = 256 << 10;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Fingerprint {
    pub size: u64,
    /// In lower-case hexadecimal.
    pub sha256: String,
}

impl Fingerprint {
    pub fn of_file(path: &Path) -> io::Result<Self> {
        Self::of(open_regular(path)?)
    }

    pub(crate) fn of(source: impl Read) -> io::Result<Self> {
        Self::copying(source, io::sink())
    }

    /// Of the very bytes that were written, whatever happens to the source meanwhile.
    pub(crate) fn copying(source: impl Read, destination: impl Write) -> io::Result<Self> {
        let mut hashing = Hashing::new(destination);
        io::copy(&mut BufReader::with_capacity(BUFFER_SIZE, source), &mut hashing)?;
        Ok(hashing.finish().1)
    }

    pub(crate) fn is_well_formed(&self) -> bool {
        self.sha256.len() == 64 && self.sha256.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'))
    }

    /// False also for a symbolic link, and for a file that cannot be read.
    pub(crate) fn matches_file(&self, path: &Path) -> bool {
        let has_size = fs::symlink_metadata(path).is_ok_and(|it| it.is_file() && it.len() == self.size);
        has_size && Self::of_file(path).is_ok_and(|found| found == *self)
    }
}

/// Asks before opening, which would wait forever on a named pipe.
pub(crate) fn open_regular(path: &Path) -> io::Result<File> {
    if fs::metadata(path)?.is_file() { File::open(path) } else { Err(io::Error::other("not a regular file")) }
}

/// Fingerprints what passes through a reader or a writer.
pub(crate) struct Hashing<T> {
    inner: T,
    hasher: Sha256,
    size: u64,
}

impl<T> Hashing<T> {
    pub fn new(inner: T) -> Self {
        Self { inner, hasher: Sha256::new(), size: 0 }
    }

    pub fn finish(self) -> (T, Fingerprint) {
        (self.inner, Fingerprint { size: self.size, sha256: hex(&self.hasher.finalize()) })
    }

    fn note(&mut self, bytes: &[u8]) -> usize {
        self.hasher.update(bytes);
        self.size += bytes.len() as u64;
        bytes.len()
    }
}

impl<W: Write> Write for Hashing<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.inner.write(bytes).map(|length| self.note(&bytes[..length]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}

impl<R: Read> Read for Hashing<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.inner.read(buffer).map(|length| self.note(&buffer[..length]))
    }
}
