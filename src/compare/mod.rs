//! Measures two files on the same command, or a bundle against its originals.

mod interval;
mod round;

use std::ffi::{OsStr, OsString};
use std::io;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use hotfold_bundle::{Bundle, Entry};
use hotfold_process::{Ended, StopSignals};

pub use self::interval::{SpeedUp, Verdict};
use self::round::{FreshCopy, Run, Side, Track};
use crate::files::Input;
use crate::{Progress, mirror, placeholders, stand_ins};

/// Left to itself, a comparison takes the fewest rounds, and more until it has lasted this long.
const BUDGET: Duration = Duration::from_secs(10);

/// Runs a command on two files, round after round, and says how their speeds compare.
#[derive(Clone, Debug, Default)]
pub struct Compare {
    /// The baseline, and the file that may be faster.
    pub files: [PathBuf; 2],
    /// The program and its arguments. In each, `{}` stands for a fresh copy of one file or the other.
    pub command: Vec<OsString>,
    /// Within [`Compare::ROUNDS`]. By default, as many as fit in ten seconds.
    pub rounds: Option<usize>,
    /// Starts both commands at once on one core, and lets them take turns in short slices, so that both see the same
    /// drift in the machine's speed. They must not share a file that they write, or a port.
    pub interleave: bool,
}

/// Runs a command with the originals of a bundle and with its tuned files, whichever are installed.
#[derive(Clone, Debug, Default)]
pub struct CompareBundle {
    pub bundle: PathBuf,
    /// The program and its arguments.
    pub command: Vec<OsString>,
    /// As for [`Compare`].
    pub rounds: Option<usize>,
    pub interleave: bool,
}

/// The result of a [`Compare`] or a [`CompareBundle`].
#[derive(Clone, Debug)]
pub struct Comparison {
    pub rounds: usize,
    /// By the clock on the wall. `None` if the runs were interleaved.
    pub elapsed: Option<Measure>,
    /// By processor time, in user and kernel mode.
    pub processor: Measure,
}

/// The two files, by one clock.
#[derive(Clone, Copy, Debug)]
pub struct Measure {
    /// Each file's median time.
    pub medians: [Duration; 2],
    pub speed_up: SpeedUp,
}

impl Compare {
    /// The numbers of rounds that a comparison can have.
    pub const ROUNDS: std::ops::RangeInclusive<usize> = interval::FEWEST_ROUNDS..=1000;

    /// Fails if the command ever does.
    pub fn run(&self, progress: &dyn Progress) -> Result<Comparison> {
        ensure!(
            placeholders::occurs(&self.command, OsStr::new("")),
            "write {{}} where the command should name the file"
        );
        let (signals, scratch) = (StopSignals::catch(), mirror::scratch()?);
        let side = |file: &PathBuf, root| {
            Input::open(file)?;
            let places = mirror::build(&scratch.path().join(root), &[file]);
            let place = places.with_context(|| mirror::cannot_write(scratch.path()))?.remove(0);
            let command = placeholders::fill(&self.command, &[(OsStr::new(""), &place)]);
            let copies = vec![FreshCopy { file: file.clone(), place, model: file.clone() }];
            anyhow::Ok(Side { name: file.display().to_string(), copies, command, overlay: None })
        };
        let sides = [side(&self.files[0], "a")?, side(&self.files[1], "b")?];
        measure(&Track { sides, interleave: self.interleave, signals }, self.rounds, progress)
    }
}

impl CompareBundle {
    /// Fails if the command ever does.
    pub fn run(&self, progress: &dyn Progress) -> Result<Comparison> {
        let (signals, scratch, bundle) = (StopSignals::catch(), mirror::scratch()?, Bundle::open(&self.bundle)?);
        let entries: Vec<_> = stand_ins::usable(&bundle, progress)?.into_iter().map(|usable| usable.0).collect();
        if entries.is_empty() {
            progress
                .warn(&format!("{}: it has no file for this machine, so both sides are alike", self.bundle.display()));
        }
        entries.iter().try_for_each(|entry| bundle.copy_original(entry, io::sink()))?;
        // The originals are put in place in the same way, so that what that way costs is not held against the bundle.
        let side = |name: &str, directory, file_of: fn(&Bundle, &Entry) -> PathBuf| {
            let mut copies = Vec::new();
            for (index, entry) in entries.iter().enumerate() {
                let directory = mirror::open_directory(&scratch.path().join(format!("{directory}{index}")))?;
                let place = directory.join(entry.path.file_name().unwrap_or_default());
                copies.push(FreshCopy { file: file_of(&bundle, entry), place, model: entry.path.clone() });
            }
            copies.iter().try_for_each(FreshCopy::make)?;
            let overlay = stand_ins::overlay(copies.iter().map(|copy| (copy.model.clone(), copy.place.clone())))?;
            anyhow::Ok(Side { name: name.into(), copies, command: self.command.clone(), overlay: Some(overlay) })
        };
        let sides =
            [side("the originals", "a", Bundle::original_file)?, side("the tuned files", "b", Bundle::tuned_file)?];
        measure(&Track { sides, interleave: self.interleave, signals }, self.rounds, progress)
    }
}

fn measure(track: &Track, wanted: Option<usize>, progress: &dyn Progress) -> Result<Comparison> {
    let (fewest, most) = Compare::ROUNDS.into_inner();
    ensure!(Compare::ROUNDS.contains(&wanted.unwrap_or(fewest)), "take from {fewest} to {most} rounds");
    progress.phase("warm up");
    track.round(0)?;
    progress.phase("measure");
    let (mut rounds, start) = (Vec::new(), Instant::now());
    let is_enough = |done| wanted.map_or(done >= fewest && start.elapsed() > BUDGET, |wanted| done == wanted);
    while rounds.len() < most && !is_enough(rounds.len()) {
        // Going first may help or hurt, so they take turns at it.
        rounds.push(track.round((rounds.len() + 1) % 2)?);
        progress.step(rounds.len(), wanted.unwrap_or_else(|| expected_rounds(rounds.len(), start.elapsed())));
    }

    let is_steady = |side: usize| rounds.iter().all(|round| round[side].printed == rounds[0][side].printed);
    if is_steady(0) && is_steady(1) && rounds[0][0].printed != rounds[0][1].printed {
        let [first, second] = track.sides.each_ref().map(|side| &side.name);
        progress.warn(&format!("the command prints one thing with {first}, and another with {second}"));
    }
    Ok(Comparison {
        rounds: rounds.len(),
        elapsed: (!track.interleave).then(|| Measure::of(&rounds, |ended| ended.elapsed)),
        processor: Measure::of(&rounds, |ended| ended.processor_time),
    })
}

fn expected_rounds(done: usize, elapsed: Duration) -> usize {
    let fitting = (done as f64 * BUDGET.div_duration_f64(elapsed)).ceil() as usize;
    fitting.clamp(*Compare::ROUNDS.start(), *Compare::ROUNDS.end())
}

impl Measure {
    fn of(rounds: &[[Run; 2]], clock: impl Fn(&Ended) -> Duration) -> Self {
        // A coarse clock may read zero.
        let seconds = |run: &Run| clock(&run.ended).max(Duration::from_micros(1)).as_secs_f64();
        let pairs: Vec<_> = rounds.iter().map(|round| round.each_ref().map(seconds)).collect();
        let median = |side: usize| interval::median(&mut pairs.iter().map(|pair| pair[side]).collect::<Vec<_>>());
        Self { medians: [0, 1].map(|side| Duration::from_secs_f64(median(side))), speed_up: SpeedUp::of(&pairs) }
    }
}

impl Comparison {
    /// By elapsed time, or by processor time if only that shows a difference.
    pub fn deciding_measure(&self) -> &Measure {
        let differs = |measure: &&Measure| measure.speed_up.verdict() != Verdict::Level;
        self.elapsed.as_ref().filter(differs).unwrap_or(&self.processor)
    }
}
