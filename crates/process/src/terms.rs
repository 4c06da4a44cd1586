//! What the parts that need Linux take and give.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::process::ExitStatus;
use std::time::Duration;

/// A `file` that is to be found at a `path`. Both are absolute.
#[derive(Clone, Debug)]
pub struct StandIn {
    pub path: PathBuf,
    pub file: PathBuf,
}

/// How an [`Overlay`](crate::Overlay) is made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    /// A mount namespace. For anyone but root it lies in a user namespace.
    Mounts,
    Tracing,
}

/// What became of a command under a [`Keeper`](crate::Keeper).
#[derive(Clone, Debug)]
pub struct Account {
    pub status: ExitStatus,
    /// Of all its processes, daemons included.
    pub user_time: Duration,
    pub system_time: Duration,
    /// The names of the processes that it left behind, and that were sent SIGTERM.
    pub terminated: Vec<String>,
}

/// Executable memory of a process.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Code {
    /// Empty for anonymous memory.
    pub path: PathBuf,
    pub file_offset: u64,
    pub length: u64,
}

/// The result of [`run_polled`](crate::run_polled).
#[derive(Debug, Default)]
pub struct Polled {
    /// `None` if a signal asked to stop.
    pub status: Option<ExitStatus>,
    /// How often a thread was found at each distance into each piece of code.
    pub samples: BTreeMap<Code, BTreeMap<u64, u64>>,
    /// The files that running threads had mapped as code, where ptrace was refused.
    pub unsampled: BTreeSet<PathBuf>,
}
