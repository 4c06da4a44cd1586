//! What is to be recorded, and how that went.

use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::time::Duration;

use crate::Source;

pub enum Target {
    /// A command to start, with every process and thread that it starts in turn.
    Command(Box<Command>),
    /// Running processes, with the descendants that they have and will have. The target ends when the named ones have.
    Processes(Vec<u32>),
    /// Whatever runs in a control group or below it, until the group is removed. The path is the group's directory, or
    /// its place in the hierarchy.
    Cgroup(PathBuf),
}

pub struct Options<'a> {
    /// Sample the kernel instead, whatever it works for, as long as the target runs.
    pub kernel: bool,
    /// Samples per second of processor time.
    pub frequency: u32,
    /// Stop after this long, if the target has not ended by then.
    pub duration: Option<Duration>,
    /// Reads a file's build id, for the mappings to which the kernel attaches none.
    pub build_id_of: &'a dyn Fn(&Path) -> Option<Vec<u8>>,
    /// Called once sampling has begun.
    pub on_start: &'a dyn Fn(Source),
}

#[derive(Debug)]
pub struct Outcome {
    pub source: Source,
    pub samples: u64,
    /// Records that did not fit the kernel's buffers.
    pub lost: u64,
    /// Processes of the target that this user may not sample.
    pub forbidden: Vec<u32>,
    pub end: End,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    CommandExited(ExitStatus),
    ProcessEnded,
    TimeUp,
    /// By SIGINT, SIGTERM or SIGHUP.
    Interrupted,
}
