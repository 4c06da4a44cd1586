//! Samples running programs with Linux's `perf_event_open`, and writes what the kernel reports as perf.data.

#[cfg(target_os = "linux")]
mod linux;
mod source;

use std::fs::File;
use std::io::{self, Seek, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::time::Duration;

pub use source::Source;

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

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("recording needs Linux; record there, and use the file here")]
    NotLinux,
    #[error(
        "the kernel lets only privileged users sample, because kernel.perf_event_paranoid is {0}; allow it for \
         everyone's own programs with `sudo sysctl kernel.perf_event_paranoid=2`, or run as root"
    )]
    Paranoid(i32),
    #[error(
        "the kernel refuses to sample, although kernel.perf_event_paranoid allows it; another user's process needs \
         root or CAP_PERFMON, and so does a container that blocks perf_event_open (docker run --cap-add PERFMON)"
    )]
    Forbidden,
    #[error(
        "only privileged users may sample the kernel, or see where it is; run as root, with kernel.kptr_restrict below 2"
    )]
    KernelForbidden,
    #[error("this kernel cannot sample ({0}); `hotfold instrument` needs no support from it")]
    Unsupported(io::Error),
    #[error("there is no process {0}")]
    NoProcess(u32),
    #[error("{}: there is no such control group; /proc/PID/cgroup names that of a process", .0.display())]
    NoCgroup(PathBuf),
    #[error(
        "each thread takes a descriptor on each processor, and there are too few; raise `ulimit -Hn`, or use --cgroup"
    )]
    TooManyThreads,
    #[error("cannot run {command}: {cause}")]
    Spawn { command: String, cause: io::Error },
    #[error("cannot map a sample buffer ({0}); raise kernel.perf_event_mlock_kb or `ulimit -l`")]
    Buffer(io::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// Records until the target ends, the time is up or a signal asks to stop. In each case, `out` is complete.
pub fn record(target: Target, options: &Options, out: impl Write + Seek) -> Result<Outcome, Error> {
    #[cfg(target_os = "linux")]
    return linux::record(target, options, out);
    #[cfg(not(target_os = "linux"))]
    {
        drop((target, options, out));
        Err(Error::NotLinux)
    }
}

/// The generation of a file's inode, which tells it from earlier files of the same number, where the system keeps one.
pub fn generation_of(file: &File) -> Option<u64> {
    #[cfg(target_os = "linux")]
    return linux::generation_of(file);
    #[cfg(not(target_os = "linux"))]
    {
        let _ = file;
        None
    }
}
