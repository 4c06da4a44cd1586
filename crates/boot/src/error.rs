use hotfold_base::{Addr, Malformed};

/// The caller adds the name of the boot image.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("it is no boot image of Linux for x86-64; give a vmlinuz or a bzImage, not a unified kernel image")]
    NotBootImage,
    #[error("it is cut short; copy it again")]
    Truncated,
    #[error("its kernel is compressed with {0}, and hotfold handles gzip, LZ4, xz and zstd")]
    OtherCompression(&'static str),
    #[error("its kernel does not unpack ({0}); copy it again")]
    Damaged(#[from] std::io::Error),
    #[error(
        "hotfold does not know the layout of its {0}; leave out --boot-image, and make the image in the kernel's \
         source tree as docs/kernel.md shows"
    )]
    UnknownLayout(&'static str),
    #[error("the two differ at {0}")]
    OtherBuild(Addr),
    #[error(transparent)]
    Elf(#[from] hotfold_elf::Error),
}

impl From<Malformed> for Error {
    fn from(cause: Malformed) -> Self {
        Self::Elf(cause.into())
    }
}
