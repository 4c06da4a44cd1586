//! One run of the command on each side.

use std::ffi::OsString;
use std::fs::{self, File, Permissions};
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use hotfold_process::{Ended, Job, Overlay, StopSignals};

use crate::{mirror, placeholders};

/// Long against refilling the caches, and short against the drift of a shared machine.
const SLICE: Duration = Duration::from_millis(40);
/// How much of a failed command's complaint is repeated.
const COMPLAINT_SIZE: u64 = 1000;

pub(super) struct Run {
    pub ended: Ended,
    /// A hash of its standard output.
    pub printed: u64,
}

/// One of the two things that are compared.
pub(super) struct Side {
    /// Completes "the command failed with ...".
    pub name: String,
    pub copies: Vec<FreshCopy>,
    pub command: Vec<OsString>,
    /// Puts the copies in place, if the command does not name them.
    pub overlay: Option<Overlay>,
}

/// Equal files can differ by 3% through where they lie in memory. A new copy for each run turns that bias into noise.
pub(super) struct FreshCopy {
    pub file: PathBuf,
    pub place: PathBuf,
    /// The file whose mode the copy gets, and its owner if the user may give that.
    pub model: PathBuf,
}

impl FreshCopy {
    pub fn make(&self) -> Result<()> {
        let make = || {
            _ = fs::remove_file(&self.place);
            let model = fs::metadata(&self.model)?;
            fs::copy(&self.file, &self.place)?;
            // A set-id bit goes only with its owner.
            let kept = if chown(&self.place, Some(model.uid()), Some(model.gid())).is_ok() { 0o7777 } else { 0o777 };
            fs::set_permissions(&self.place, Permissions::from_mode(model.mode() & kept))
        };
        make().with_context(|| mirror::cannot_write(&self.place))
    }
}

pub(super) struct Track {
    pub sides: [Side; 2],
    pub interleave: bool,
    pub signals: StopSignals,
}

struct Runner {
    job: Job,
    stdout: File,
    stderr: File,
}

impl Track {
    /// The side with the index `first` goes first.
    pub fn round(&self, first: usize) -> Result<[Run; 2]> {
        let sides = [first, 1 - first];
        let mut runs = match self.interleave {
            true => self.interleaved(sides)?,
            false => [self.alone(sides[0])?, self.alone(sides[1])?],
        };
        runs.rotate_left(first);
        Ok(runs)
    }

    fn alone(&self, side: usize) -> Result<Run> {
        let mut runner = self.start(side)?;
        loop {
            if let Some(run) = self.wait(&mut runner, side)? {
                return Ok(run);
            }
        }
    }

    fn interleaved(&self, sides: [usize; 2]) -> Result<[Run; 2]> {
        let start_paused = |side| self.start(side).inspect(|runner| runner.job.pause());
        let (mut runners, mut runs) = ([start_paused(sides[0])?, start_paused(sides[1])?], [None, None]);
        loop {
            for ((runner, run), side) in
                runners.iter_mut().zip(&mut runs).zip(sides).filter(|((_, run), _)| run.is_none())
            {
                runner.job.resume();
                *run = self.wait(runner, side)?;
                if run.is_none() {
                    runner.job.pause();
                }
            }
            if let [Some(first), Some(second)] = runs {
                return Ok([first, second]);
            }
        }
    }

    fn start(&self, side: usize) -> Result<Runner> {
        let Side { name, copies, command: words, overlay } = &self.sides[side];
        copies.iter().try_for_each(FreshCopy::make)?;
        let (stdout, stderr) = (tempfile::tempfile()?, tempfile::tempfile()?);
        let mut command = placeholders::command(words.clone())?;
        command.stdin(Stdio::null()).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
        overlay.iter().for_each(|overlay| overlay.install(&mut command));
        let cannot_start = || format!("cannot start {} with {name}", words[0].display());
        Ok(Runner { job: Job::start(command, self.interleave).with_context(cannot_start)?, stdout, stderr })
    }

    /// Waits for a slice at most.
    fn wait(&self, runner: &mut Runner, side: usize) -> Result<Option<Run>> {
        let ended = runner.job.wait(SLICE)?;
        ensure!(!self.signals.arrived(), "the comparison was interrupted");
        let Some(ended) = ended else { return Ok(None) };
        if !ended.status.success() {
            let (file, complaint) = (&self.sides[side].name, last_lines(&mut runner.stderr)?);
            bail!("the command failed with {file} ({}){complaint}", ended.status);
        }
        Ok(Some(Run { ended, printed: hash(&mut runner.stdout)? }))
    }
}

fn hash(file: &mut File) -> io::Result<u64> {
    file.rewind()?;
    let (mut reader, mut hasher) = (BufReader::new(file), DefaultHasher::new());
    while let bytes @ [_, ..] = reader.fill_buf()? {
        let length = bytes.len();
        hasher.write(bytes);
        reader.consume(length);
    }
    Ok(hasher.finish())
}

fn last_lines(file: &mut File) -> io::Result<String> {
    let mut bytes = Vec::new();
    file.seek(io::SeekFrom::Start(file.metadata()?.len().saturating_sub(COMPLAINT_SIZE)))?;
    file.read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).lines().map(|line| format!("\n  | {line}")).collect())
}
