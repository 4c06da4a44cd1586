//! Measures two files on the same command.

mod interval;
mod round;

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use hotfold_process::Ended;

pub use self::interval::{SpeedUp, Verdict};
use self::round::{Run, Track};
use crate::{Progress, placeholders};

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

/// The result of a [`Compare`].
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
        let (fewest, most) = Self::ROUNDS.into_inner();
        ensure!(Self::ROUNDS.contains(&self.rounds.unwrap_or(fewest)), "take from {fewest} to {most} rounds");
        ensure!(
            placeholders::occurs(&self.command, OsStr::new("")),
            "write {{}} where the command should name the file"
        );
        let track = Track::new(self)?;

        progress.phase("warm up");
        track.round(0)?;
        progress.phase("measure");
        let (mut rounds, start) = (Vec::new(), Instant::now());
        let is_enough = |done| self.rounds.map_or(done >= fewest && start.elapsed() > BUDGET, |wanted| done == wanted);
        while rounds.len() < most && !is_enough(rounds.len()) {
            // Going first may help or hurt, so they take turns at it.
            rounds.push(track.round((rounds.len() + 1) % 2)?);
            progress.step(rounds.len(), self.rounds.unwrap_or_else(|| expected_rounds(rounds.len(), start.elapsed())));
        }

        let is_steady = |side: usize| rounds.iter().all(|round| round[side].printed == rounds[0][side].printed);
        if is_steady(0) && is_steady(1) && rounds[0][0].printed != rounds[0][1].printed {
            progress.warn("the command prints one thing with the first file, and another with the second");
        }
        Ok(Comparison {
            rounds: rounds.len(),
            elapsed: (!self.interleave).then(|| Measure::of(&rounds, |ended| ended.elapsed)),
            processor: Measure::of(&rounds, |ended| ended.processor_time),
        })
    }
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
