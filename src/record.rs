use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use hotfold_sampler::{Error, Options, Outcome, Source, Target};

use crate::files::{Input, cannot_write, check_output};
use crate::pending::Pending;

/// Samples per second. They are primes, so as not to keep step with anything periodic. A command is a training run,
/// which may as well be slowed; a running process may be serving someone.
const COMMAND_FREQUENCY: u32 = 9973;
const PROCESS_FREQUENCY: u32 = 997;

/// Samples a program, and writes a perf.data file.
#[derive(Clone, Debug)]
pub struct Record {
    pub output: PathBuf,
    pub subject: Subject,
    /// Sample the kernel instead, on all processors, as long as the subject runs.
    pub kernel: bool,
    /// Samples per second of processor time, if not the default.
    pub frequency: Option<u32>,
    pub duration: Option<Duration>,
}

/// What to sample, together with every process and thread that it starts.
#[derive(Clone, Debug)]
pub enum Subject {
    /// A program and its arguments.
    Command(Vec<OsString>),
    Process(u32),
}

impl Record {
    /// Calls `on_start` with what is being sampled. The file is written however the subject ends.
    pub fn run(&self, on_start: &dyn Fn(Source)) -> Result<Outcome> {
        check_output(&self.output)?;
        let (target, frequency) = match &self.subject {
            Subject::Command(words) => {
                let (program, arguments) = words.split_first().context("there is no command; give one after --")?;
                Pending::check_spares(&self.output, Path::new(program))?;
                let mut command = Command::new(program);
                command.args(arguments);
                (Target::Command(Box::new(command)), COMMAND_FREQUENCY)
            }
            Subject::Process(pid) => (Target::Process(*pid), PROCESS_FREQUENCY),
        };
        let frequency = self.frequency.unwrap_or(frequency);
        let options =
            Options { kernel: self.kernel, frequency, duration: self.duration, build_id_of: &build_id_of, on_start };
        let mut out = Pending::create(&self.output)?;
        match hotfold_sampler::record(target, &options, out.writer()) {
            Ok(outcome) => out.finish(Ok(())).map(|_| outcome),
            Err(Error::Io(error)) => Err(error).with_context(|| cannot_write(&self.output)),
            Err(error) => Err(error.into()),
        }
    }
}

fn build_id_of(path: &Path) -> Option<Vec<u8>> {
    Input::open(path).ok()?.image().ok()?.build_id().map(<[u8]>::to_vec)
}
