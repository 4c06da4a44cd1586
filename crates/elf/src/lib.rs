//! Reads an ELF image, and writes it again with additions. Knows nothing of instructions or profiles.

mod dynamic;
mod error;
mod exports;
mod guards;
mod headers;
mod image;
mod limits;
mod probes;
mod relocations;
#[doc(hidden)]
pub mod sample;
mod static_relocations;
mod symbols;
pub mod unwind;
pub mod write;

pub use dynamic::Dynamic;
pub use error::Error;
pub use exports::{Exports, Libc, Named};
pub use guards::Guards;
pub use headers::{Section, Segment};
pub use image::{Image, Note};
/// The constants of the ELF specification.
pub use object::elf as abi;
pub use probes::Probe;
pub use relocations::{Relocation, RelocationKind};
pub use static_relocations::{Encoding, StaticRelocation};
pub use symbols::Symbol;
