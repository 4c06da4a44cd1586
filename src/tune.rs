use std::ffi::{OsStr, OsString};
use std::fs::{File, Permissions};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};

use anyhow::{Context, Result, bail};
use hotfold_sampler::End;

use crate::files::{Input, check_output};
use crate::{Instrument, Keep, Layout, Optimize, Outcome, Progress, Record, Subject, mirror};

const PLACEHOLDER: &[u8] = b"{}";

/// Instruments a program, runs a training command on it, and optimizes it.
#[derive(Clone, Debug, Default)]
pub struct Tune {
    pub input: PathBuf,
    pub output: PathBuf,
    /// The program and its arguments. In each, `{}` stands for the instrumented file.
    pub command: Vec<OsString>,
    pub atomic: bool,
    /// Sample the program as it is, and instrument nothing.
    pub sample: bool,
    pub keep: Keep,
}

impl Tune {
    pub fn run(&self, progress: &dyn Progress) -> Result<Outcome> {
        Input::open(&self.input)?.image()?;
        check_output(&self.output)?;
        let scratch =
            tempfile::Builder::new().prefix("hotfold-").tempdir().context("cannot make a temporary directory")?;
        let profile =
            if self.sample { self.record(scratch.path(), progress) } else { self.count(scratch.path(), progress) }?;
        let (input, output, keep) = (self.input.clone(), self.output.clone(), self.keep.clone());
        Optimize { input, output, layout: Layout::Profiled(profile.into()), keep }.run(progress)
    }

    /// Trains an instrumented copy, and returns its counts file.
    fn count(&self, scratch: &Path, progress: &dyn Progress) -> Result<PathBuf> {
        let (instrumented, counts) = prepare(scratch, &self.input)
            .with_context(|| format!("{}: cannot write there; point TMPDIR elsewhere", scratch.display()))?;

        let (input, keep) = (self.input.clone(), self.keep.clone());
        Instrument { input, output: instrumented.clone(), counts: Some(counts.clone()), atomic: self.atomic, keep }
            .run(&Unheard(progress))?;

        progress.phase("train");
        let mut trained = Ok(());
        progress.suspended(&mut || trained = self.train(&instrumented));
        trained?;
        if std::fs::metadata(&counts).is_ok_and(|counts| counts.len() == 0) {
            bail!(
                "the training command never ran {}; write {{}} where the command should name it",
                self.input.display()
            );
        }
        Ok(counts)
    }

    /// Samples the training of the program itself, and returns the recording.
    fn record(&self, scratch: &Path, progress: &dyn Progress) -> Result<PathBuf> {
        let program = std::path::absolute(&self.input)?;
        let subject = Subject::Command(self.command.iter().map(|word| substitute(word, program.as_os_str())).collect());
        let record = Record { output: scratch.join("training.perf"), subject, frequency: None, duration: None };
        progress.phase("train");
        let mut end = Ok(End::Interrupted);
        progress.suspended(&mut || end = record.run(&|_| {}).map(|outcome| outcome.end));
        match end? {
            End::CommandExited(status) => check_training(status).map(|()| record.output),
            _ => bail!("the training was interrupted; nothing was written"),
        }
    }

    fn train(&self, instrumented: &Path) -> Result<()> {
        let mut words = self.command.iter().map(|word| substitute(word, instrumented.as_os_str()));
        let program = words.next().context("there is no training command; give one after --")?;
        let status = Command::new(&program).args(words).env_remove("HOTFOLD_COUNTS").status();
        let status = status.with_context(|| format!("cannot start the training command {}", program.display()))?;
        check_training(status)
    }
}

fn check_training(status: ExitStatus) -> Result<()> {
    if !status.success() {
        bail!("the training command failed ({status}); nothing was written, since its profile may be incomplete");
    }
    Ok(())
}

/// Returns the paths for the instrumented file and its counts. Training may run as another user, as a server does.
fn prepare(scratch: &Path, input: &Path) -> std::io::Result<(PathBuf, PathBuf)> {
    let counts = scratch.join("counts");
    File::create(&counts)?.set_permissions(Permissions::from_mode(0o666))?;
    std::fs::set_permissions(scratch, Permissions::from_mode(0o711))?;
    Ok((mirror::build(&scratch.join("root"), input)?, counts))
}

fn substitute(word: &OsStr, path: &OsStr) -> OsString {
    let (mut rest, mut result) = (word.as_bytes(), Vec::new());
    while let Some(at) = rest.windows(PLACEHOLDER.len()).position(|part| part == PLACEHOLDER) {
        result.extend([&rest[..at], path.as_bytes()].concat());
        rest = &rest[at + PLACEHOLDER.len()..];
    }
    result.extend(rest);
    OsString::from_vec(result)
}

/// Drops the warnings about a temporary file, which optimizing repeats for the real output.
struct Unheard<'a>(&'a dyn Progress);

impl Progress for Unheard<'_> {
    fn phase(&self, name: &'static str) {
        self.0.phase(name);
    }

    fn warn(&self, _message: &str) {}
}
