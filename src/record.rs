use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use hotfold_sampler::{End, Error, Options, Outcome, Source, Target};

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
    /// Running processes, with the children that they have already.
    Processes(Vec<u32>),
    /// A service or a container: the directory of its control group, or the group's path in the hierarchy.
    Cgroup(PathBuf),
}

impl Record {
    /// Calls `on_start` with what is being sampled. The file is written however the subject ends. Having no samples
    /// is an error and writes nothing, unless the command failed, which says more and is for the caller to report.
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
            Subject::Processes(pids) => (Target::Processes(pids.clone()), PROCESS_FREQUENCY),
            Subject::Cgroup(path) => (Target::Cgroup(path.clone()), PROCESS_FREQUENCY),
        };
        let frequency = self.frequency.unwrap_or(frequency);
        let options =
            Options { kernel: self.kernel, frequency, duration: self.duration, build_id_of: &build_id_of, on_start };
        let mut out = Pending::create(&self.output)?;
        match hotfold_sampler::record(target, &options, out.writer()) {
            Ok(Outcome { samples: 0, end, .. }) if !matches!(end, End::CommandExited(status) if !status.success()) => {
                bail!(
                    "{}: not written, since there were no samples; record while the program is busy, for longer, or at \
                     a higher rate (-F)",
                    self.output.display()
                )
            }
            Ok(outcome) => out.finish(Ok(())).map(|_| outcome),
            Err(Error::Io(error)) => Err(error).with_context(|| cannot_write(&self.output)),
            Err(error) => Err(error.into()),
        }
    }
}

pub(crate) fn build_id_of(path: &Path) -> Option<Vec<u8>> {
    Input::open(path).ok()?.image().ok()?.build_id().map(<[u8]>::to_vec)
}
