use hotfold_base::Malformed;

/// Why a file cannot be read or extended. The caller adds the file's name.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("not an ELF file; give the linked program or shared library itself, not a script or an archive")]
    NotElf,
    #[error("the file is truncated: {0} should lie beyond its end; copy or build it again")]
    Truncated(&'static str),
    #[error("the file is damaged: {0}")]
    Malformed(#[from] Malformed),
    #[error("built for another machine ({0}); hotfold handles 64-bit little-endian x86-64 and AArch64")]
    OtherMachine(String),
    #[error("{0}")]
    Unsupported(String),
}
