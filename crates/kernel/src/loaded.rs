//! The loaded bytes of the output, which start as the input's.

use hotfold_base::{Addr, Span};
use hotfold_elf::{Encoding, Image};

pub(crate) struct Loaded<'a> {
    image: &'a Image<'a>,
    pub bytes: Vec<u8>,
}

/// Every address that these are given was read from the image, or lies in its text.
impl<'a> Loaded<'a> {
    pub fn new(image: &'a Image<'a>) -> Self {
        Self { image, bytes: image.loaded_bytes().to_vec() }
    }

    fn offset(&self, addr: Addr) -> usize {
        self.image.file_offset(addr).map_or(self.bytes.len(), |offset| offset as usize)
    }

    pub fn at(&mut self, span: Span) -> &mut [u8] {
        let offset = self.offset(span.start);
        &mut self.bytes[offset..][..span.len() as usize]
    }

    pub fn put(&mut self, at: Addr, bytes: &[u8]) {
        self.at(Span::sized(at, bytes.len() as u64)).copy_from_slice(bytes);
    }

    /// Copies the input's bytes of `span`, whatever has been written there since.
    pub fn copy(&mut self, span: Span, to: Addr) {
        self.put(to, self.image.read(span).unwrap_or_default());
    }

    pub fn put_address(&mut self, at: Addr, encoding: Encoding, target: Addr) {
        encoding.write(self.at(Span::sized(at, encoding.size.into())), at, target);
    }

    /// None if `at` is not loaded.
    pub fn address(&self, at: Addr, encoding: Encoding) -> Option<Addr> {
        encoding.read(&self.bytes[self.offset(at)..], at)
    }
}
