//! The errors that have an exit status of their own.

use std::ffi::OsString;
use std::io;

/// A mistake in the arguments that clap did not parse. It gets clap's exit status.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Usage(pub String);

/// The command of `run` could not be started. That gets the exit status that a shell would give.
#[derive(Debug, thiserror::Error)]
#[error("cannot run {}: {}", .0.display(), .1)]
pub struct CannotRun(pub OsString, pub io::Error);

impl CannotRun {
    pub fn exit_status(&self) -> u8 {
        if self.1.kind() == io::ErrorKind::NotFound { 127 } else { 126 }
    }
}
