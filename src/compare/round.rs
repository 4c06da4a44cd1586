//! One run of the command on each file.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use hotfold_process::{Ended, Job, StopSignals};
use tempfile::TempDir;

use super::Compare;
use crate::files::Input;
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

pub(super) struct Track<'a> {
    compare: &'a Compare,
    /// Where each file is copied to.
    places: Vec<PathBuf>,
    _scratch: TempDir,
    signals: StopSignals,
}

struct Runner {
    job: Job,
    stdout: File,
    stderr: File,
}

impl<'a> Track<'a> {
    pub fn new(compare: &'a Compare) -> Result<Self> {
        let (signals, scratch, mut places) = (StopSignals::catch(), mirror::scratch()?, Vec::new());
        for (file, root) in compare.files.iter().zip(["a", "b"]) {
            Input::open(file)?;
            let place = mirror::build(&scratch.path().join(root), &[file]);
            places.extend(place.with_context(|| mirror::cannot_write(scratch.path()))?);
        }
        Ok(Self { compare, places, _scratch: scratch, signals })
    }

    /// The file with the index `first` goes first.
    pub fn round(&self, first: usize) -> Result<[Run; 2]> {
        let sides = [first, 1 - first];
        let mut runs = match self.compare.interleave {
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
        let (file, place) = (&self.compare.files[side], &self.places[side]);
        copy_afresh(file, place).with_context(|| mirror::cannot_write(place))?;
        let (stdout, stderr) = (tempfile::tempfile()?, tempfile::tempfile()?);
        let mut command = placeholders::command(placeholders::fill(&self.compare.command, &[(OsStr::new(""), place)]))?;
        command.stdin(Stdio::null()).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
        let cannot_start = || format!("cannot start {} with {}", self.compare.command[0].display(), file.display());
        Ok(Runner { job: Job::start(command, self.compare.interleave).with_context(cannot_start)?, stdout, stderr })
    }

    /// Waits for a slice at most.
    fn wait(&self, runner: &mut Runner, side: usize) -> Result<Option<Run>> {
        let ended = runner.job.wait(SLICE)?;
        ensure!(!self.signals.arrived(), "the comparison was interrupted");
        let Some(ended) = ended else { return Ok(None) };
        if !ended.status.success() {
            let (file, complaint) = (self.compare.files[side].display(), last_lines(&mut runner.stderr)?);
            bail!("the command failed with {file} ({}){complaint}", ended.status);
        }
        Ok(Some(Run { ended, printed: hash(&mut runner.stdout)? }))
    }
}

/// Equal files can differ by 3% through where they lie in memory. A new copy for each run turns that bias into noise.
fn copy_afresh(file: &Path, place: &Path) -> io::Result<()> {
    _ = fs::remove_file(place);
    fs::copy(file, place).map(drop)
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
