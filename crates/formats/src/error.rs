use hotfold_base::Malformed;

/// Why a profile could not be read. The caller adds the file's name.
#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error("it is damaged: {0}")]
    Damaged(Malformed),
    #[error("line {number}: {problem}")]
    Line { number: usize, problem: String },
    /// Sound, but of no use to hotfold. The text says what to do instead.
    #[error("{0}")]
    Unusable(String),
}

impl From<Malformed> for ReadError {
    fn from(malformed: Malformed) -> Self {
        Self::Damaged(malformed)
    }
}
