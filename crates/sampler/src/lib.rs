//! Samples running programs with Linux's `perf_event_open`, and writes what the kernel reports as perf.data.

mod error;
#[cfg(target_os = "linux")]
mod linux;
mod recording;
mod source;

use std::fs::File;
use std::io::{Seek, Write};

pub use error::Error;
pub use recording::{End, Options, Outcome, Target};
pub use source::Source;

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
