//! Gives the same standard input to several runs of a command.

use std::fs::File;
use std::io::{self, IsTerminal, PipeWriter, Read, Seek, SeekFrom, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering};

const PATIENCE_MILLISECONDS: i32 = 20;
/// A pipe that is ready for writing takes this much without waiting.
const CHUNK: usize = libc::PIPE_BUF;

pub enum Replay {
    /// A terminal or a device, which each run reads as it is.
    Shared,
    File {
        input: File,
        start: u64,
    },
    /// It is read only as fast as a run takes it, since it may never end.
    Stream {
        input: File,
        spool: File,
    },
}

impl Replay {
    pub fn of_standard_input() -> io::Result<Self> {
        let mut input = File::from(io::stdin().as_fd().try_clone_to_owned()?);
        let kind = input.metadata()?.file_type();
        Ok(if kind.is_file() {
            Self::File { start: input.stream_position()?, input }
        } else if (kind.is_fifo() || kind.is_socket()) && !input.is_terminal() {
            Self::Stream { input, spool: tempfile::tempfile()? }
        } else {
            Self::Shared
        })
    }

    /// `run` gets a function that gives the standard input, from its start.
    pub fn feed<T>(&self, run: impl FnOnce(&dyn Fn() -> io::Result<Stdio>) -> T) -> io::Result<T> {
        match self {
            Self::Shared => Ok(run(&|| Ok(Stdio::inherit()))),
            Self::File { input, start } => {
                (&*input).seek(SeekFrom::Start(*start)).map(|_| run(&|| Ok(Stdio::inherit())))
            }
            Self::Stream { input, spool } => {
                let ((reader, writer), is_over) = (io::pipe()?, AtomicBool::new(false));
                std::thread::scope(|scope| {
                    let pump = scope.spawn(|| pump(input, spool, writer, &is_over));
                    let result = run(&|| reader.try_clone().map(Stdio::from));
                    is_over.store(true, Ordering::Relaxed);
                    pump.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).map(|()| result)
                })
            }
        }
    }
}

/// Writes what the spool has, and then what more the input gives, which also goes to the spool.
fn pump(mut input: &File, spool: &File, mut out: PipeWriter, is_over: &AtomicBool) -> io::Result<()> {
    let (mut position, mut chunk) = (0, [0; CHUNK]);
    while !is_over.load(Ordering::Relaxed) {
        let length = spool.read_at(&mut chunk, position)?;
        if length > 0 && is_ready(&out, libc::POLLOUT) {
            out.write_all(&chunk[..length])?;
            position += length as u64;
        } else if length == 0 && is_ready(&input, libc::POLLIN) {
            match input.read(&mut chunk) {
                Ok(0) => break,
                Ok(length) => spool.write_all_at(&chunk[..length], position)?,
                Err(error) if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {}
                Err(error) => return Err(error),
            }
        }
    }
    Ok(())
}

fn is_ready(file: &impl AsFd, events: i16) -> bool {
    let mut request = libc::pollfd { fd: file.as_fd().as_raw_fd(), events, revents: 0 };
    // SAFETY: the pointer is to one request.
    unsafe { libc::poll(&mut request, 1, PATIENCE_MILLISECONDS) > 0 }
}
