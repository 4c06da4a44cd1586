//! The vocabulary that every other crate shares: addresses, typed indices and byte codecs.

mod addr;
mod codec;
mod directory;
mod id;
mod new_code;
mod random;
mod span;

pub use addr::Addr;
pub use codec::{Malformed, Reader, Writer};
pub use directory::Directory;
pub use new_code::{Extent, Offset, OutputAddr, OutputSpan};
pub use random::Random;
pub use span::{Place, Span};

/// The instruction sets that hotfold rewrites.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Machine {
    X86_64,
    Aarch64,
}

impl std::fmt::Display for Machine {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::X86_64 => "x86-64",
            Self::Aarch64 => "AArch64",
        })
    }
}

/// Lowercase hexadecimal, as build ids are written.
pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
