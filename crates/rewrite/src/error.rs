use hotfold_base::{Addr, Malformed};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Elf(#[from] hotfold_elf::Error),
    #[error(
        "the code at {from} cannot reach {to}: the copies must follow the program's data, and that is too large; \
         allocate the largest arrays at run time"
    )]
    OutOfReach { from: Addr, to: Addr },
}

impl From<Malformed> for Error {
    fn from(error: Malformed) -> Self {
        Self::Elf(error.into())
    }
}
