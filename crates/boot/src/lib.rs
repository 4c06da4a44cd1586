//! Linux's x86 boot image, the `bzImage` or `vmlinuz`: taking its kernel out, and putting another in. Knows nothing of
//! the kernel's own tables.
//!
//! ```text
//! | headers, real-mode setup | entry code | payload | decompressor and EFI stub | signature |
//!                                            `- compressed: | vmlinux without symbols | relocations for KASLR |
//! ```
//!
//! The entry code, the payload and the decompressor are one linked program, and a new payload is mostly longer than the
//! old one. So the decompressor moves up by whole pages, and every offset that crosses the payload is changed as a linker
//! would change it: those in the [`headers`], and those in the code ([`decompressor`]).

mod compression;
mod decompressor;
mod error;
mod headers;
mod payload;

use hotfold_base::Malformed;

use crate::compression::Compression;
use crate::decompressor::Decompressor;
pub use crate::error::Error;
use crate::headers::{Headers, add, put};
pub use crate::payload::Payload;

/// The decompressor's page tables and its sections need this alignment.
const PAGE_SIZE: usize = 4096;

pub struct BootImage<'a> {
    /// Without the signature.
    bytes: &'a [u8],
    pub is_signed: bool,
    headers: Headers,
    compression: Compression,
    decompressor: Decompressor,
}

impl<'a> BootImage<'a> {
    pub fn parse(file: &'a [u8]) -> Result<Self, Error> {
        let headers = Headers::read(file)?;
        let (bytes, signature) = file.split_at(headers.image_end);
        let compression = Compression::of(&bytes[headers.payload.clone()])?;
        let decompressor = Decompressor::read(bytes, &headers)?;
        Ok(Self { bytes, is_signed: !signature.is_empty(), headers, compression, decompressor })
    }

    /// The kernel's release, as `uname -r` prints it.
    pub fn release(&self) -> String {
        headers::release(self.bytes)
    }

    pub fn unpack(&self) -> Result<Payload, Error> {
        Payload::parse(self.compression.unpack(&self.bytes[self.headers.payload.clone()])?)
    }

    /// The image with `payload` in the place of its own, and without a signature. `payload` must be as long as its own.
    pub fn repack(&self, payload: &Payload) -> Result<Vec<u8>, Error> {
        let (old, mut packed) = (&self.headers.payload, self.compression.pack(&payload.encode())?);
        let length = u32::try_from(packed.len()).map_err(|_| Malformed("its payload is too long"))?;
        let growth = packed.len().saturating_sub(old.len()).next_multiple_of(PAGE_SIZE);
        let padding = old.len() + growth - packed.len();

        let mut image = self.bytes.to_vec();
        self.headers.forward_offsets.iter().for_each(|&field| add(&mut image, field, growth as u32));
        self.decompressor.forward_offsets.iter().for_each(|&field| add(&mut image, field, growth as u32));
        let shrinkage = (growth as u32).wrapping_neg();
        self.decompressor.backward_offsets.iter().for_each(|&field| add(&mut image, field, shrinkage));
        put(&mut image, self.decompressor.payload_length, length);
        packed.resize(old.len() + growth, 0);
        image.splice(old.clone(), packed);
        self.headers.finish(&mut image, length, growth as u32, padding.next_multiple_of(PAGE_SIZE) as u32);
        Ok(image)
    }

    /// Whether all but the payload is `original`'s, and each offset that crosses the payload leads where it led there.
    pub fn has_boot_code_of(&self, original: &Self) -> bool {
        // With the difference in length known, the fields of either image turn it into the other.
        let Some(growth) = self.bytes.len().checked_sub(original.bytes.len()) else { return false };
        let (mut undone, mut expected) = (self.bytes.to_vec(), original.bytes.to_vec());
        let forward = self.headers.forward_offsets.iter().chain(&self.decompressor.forward_offsets);
        forward.for_each(|&field| add(&mut undone, field, (growth as u32).wrapping_neg()));
        self.decompressor.backward_offsets.iter().for_each(|&field| add(&mut undone, field, growth as u32));
        for (image, bytes, growth) in [(self, &mut undone, growth), (original, &mut expected, 0)] {
            put(bytes, image.decompressor.payload_length, 0);
            image.headers.clear_lengths_and_checksums(bytes);
            bytes.drain(original.headers.payload.start..original.headers.payload.end + growth);
        }
        undone == expected && self.compression == original.compression
    }
}
