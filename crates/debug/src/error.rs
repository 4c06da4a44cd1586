use hotfold_base::Malformed;

/// Why debug information cannot be used. The caller adds the file's name.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("its debug information is damaged: {0}")]
    Malformed(Malformed),
    #[error("its debug information cannot be read: {0}")]
    Unreadable(gimli::Error),
    #[error("its debug information has {0}")]
    Unsupported(&'static str),
    #[error("another tool has changed its debug information since hotfold wrote it; to keep that, give the original")]
    Edited,
    #[error("{} was not found", .0.display())]
    Missing(std::path::PathBuf),
    /// The offset of each unit that is at fault, with its own error. There is at least one.
    #[error("{}", .0[0].1)]
    InUnits(Vec<(usize, Error)>),
}

// These are no sources, since the messages above already quote them.
impl From<Malformed> for Error {
    fn from(cause: Malformed) -> Self {
        Self::Malformed(cause)
    }
}

impl From<gimli::Error> for Error {
    fn from(cause: gimli::Error) -> Self {
        Self::Unreadable(cause)
    }
}

pub(crate) type Result<T> = std::result::Result<T, Error>;

/// The results for the units at these offsets, or the errors of all that have one.
pub(crate) fn of_units<T>(results: Vec<(usize, Result<T>)>) -> Result<Vec<T>> {
    let (mut values, mut errors) = (Vec::with_capacity(results.len()), Vec::new());
    for (unit, result) in results {
        match result {
            Ok(value) => values.push(value),
            Err(error) => errors.push((unit, error)),
        }
    }
    if errors.is_empty() { Ok(values) } else { Err(Error::InUnits(errors)) }
}
