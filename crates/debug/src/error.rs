use hotfold_base::Malformed;

/// Why debug information cannot be used. The caller adds the file's name.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("its debug information is damaged: {0}")]
    Malformed(#[from] Malformed),
    #[error("its debug information cannot be read: {0}")]
    Unreadable(#[from] gimli::Error),
    #[error("its debug information has {0}")]
    Unsupported(&'static str),
    #[error("{} was not found", .0.display())]
    Missing(std::path::PathBuf),
}

pub(crate) type Result<T> = std::result::Result<T, Error>;
