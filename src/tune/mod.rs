//! Instrument, train and optimize, in one step.

mod in_place;
mod libraries;

use std::ffi::{OsStr, OsString};
use std::fs::{File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use hotfold_process::StopSignals;

pub(crate) use self::in_place::Place;
use crate::files::{Input, cannot_write, check_output};
use crate::survey::{self, Census, Sampled, printable};
use crate::{Instrument, Keep, Layout, Optimize, Outcome, Progress, mirror, placeholders};

/// Instruments programs and libraries, runs a training command on them, and optimizes them. [`Tune::run`] does that for
/// the `inputs`, and [`Tune::bundle`] for whatever the command runs.
#[derive(Clone, Debug, Default)]
pub struct Tune {
    /// Programs and shared libraries, no two with the same base name. None for a bundle.
    pub inputs: Vec<PathBuf>,
    /// With one input, the file to write. With several, a directory that gets each under its base name. With none, the
    /// directory of the bundle.
    pub output: PathBuf,
    /// The program and its arguments. In each, `{}` stands for the first instrumented file, and `{NAME}` for the one
    /// with that base name. The dynamic loader is pointed at the libraries that the command does not name.
    pub command: Vec<OsString>,
    /// Puts the instrumented files at the originals' paths, for everyone, as long as the command runs.
    pub in_place: bool,
    /// Makes the counts of threads exact, at several times the cost.
    pub atomic: bool,
    /// Samples the files as they are, and instruments nothing.
    pub sample: bool,
    /// Code to leave alone, in every file.
    pub keep: Keep,
}

/// What became of one of the inputs of a [`Tune`].
#[derive(Clone, Debug)]
pub struct Tuned {
    pub input: PathBuf,
    pub output: PathBuf,
    /// `None` if the training never ran this file, in which case there is no output.
    pub outcome: Option<Outcome>,
}

/// An instrumented input.
struct Trainee<'a> {
    input: &'a Path,
    instrumented: PathBuf,
    counts: PathBuf,
}

/// Samples per second while counting, which only have to tell the files apart, and for `sample`.
const WATCHING_FREQUENCY: u32 = 499;
const SAMPLING_FREQUENCY: u32 = 9973;
/// Fewer samples than this are those of a command that does little but start.
const FEWEST_TELLING_SAMPLES: u64 = 20;

impl Tune {
    /// Returns an entry for each input. Fails if the training ran none of them.
    pub fn run(&self, progress: &dyn Progress) -> Result<Vec<Tuned>> {
        let claimed = self.inputs.iter().filter(|_| self.in_place).map(|input| Place::claim(input, progress));
        let places = claimed.collect::<Result<Vec<_>>>()?;
        let outputs = self.outputs()?;
        let scratch = mirror::scratch()?;
        let profiles = match self.sample {
            true => vec![Some(self.record(scratch.path(), progress)?); self.inputs.len()],
            false => self.count(&places, scratch.path(), progress)?,
        };
        if profiles.iter().all(Option::is_none) {
            bail!(self.never_ran(&self.inputs));
        }
        let tuned = self.inputs.iter().zip(outputs).zip(profiles).map(|((input, output), profile)| {
            let outcome = profile.map(|profile| self.optimize(input, &output, profile, progress)).transpose()?;
            Ok(Tuned { input: input.clone(), output, outcome })
        });
        tuned.collect()
    }

    /// The message for inputs that the training did not run.
    pub fn never_ran(&self, inputs: &[PathBuf]) -> String {
        let names: Vec<_> = inputs.iter().map(|input| input.display().to_string()).collect();
        let advice = match self.in_place {
            true => "give a command that does",
            false => "write {} where the command should name the file, or add --in-place if it finds the file itself",
        };
        format!("the training command never ran {}; {advice}", names.join(" or "))
    }

    /// Also checks all that can be checked before the long work.
    fn outputs(&self) -> Result<Vec<PathBuf>> {
        ensure!(!self.inputs.is_empty(), "there is no file to tune");
        for (index, input) in self.inputs.iter().enumerate() {
            Input::open(input)?.image()?;
            let clashes = |other: &&PathBuf| {
                base_name(other) == base_name(input) || other.canonicalize().ok() == input.canonicalize().ok()
            };
            if let Some(other) = self.inputs[..index].iter().find(clashes) {
                bail!("{} and {} are one file or share a name; give only one", other.display(), input.display());
            }
        }
        let outputs = match self.inputs.len() {
            1 => vec![self.output.clone()],
            _ => {
                let advice = || format!("{}; several inputs need a directory", cannot_write(&self.output));
                std::fs::create_dir_all(&self.output).with_context(advice)?;
                self.inputs.iter().map(|input| self.output.join(base_name(input))).collect()
            }
        };
        outputs.iter().try_for_each(|output| check_output(output))?;
        Ok(outputs)
    }

    /// Trains instrumented copies, and returns the counts file of each that ran.
    fn count(&self, places: &[Place], scratch: &Path, progress: &dyn Progress) -> Result<Vec<Option<PathBuf>>> {
        let trainees = self.prepare(scratch).with_context(|| mirror::cannot_write(scratch))?;
        trainees.iter().try_for_each(|trainee| self.instrument(trainee, progress))?;
        let sampled = as_training(progress, || self.train(&trainees, places, scratch))?;
        let tuned = self.inputs.iter().chain(trainees.iter().map(|trainee| &trainee.instrumented));
        warn_of_other_files(&sampled, tuned, progress);
        let has_counts = |counts: &PathBuf| counts.metadata().is_ok_and(|metadata| metadata.len() > 0);
        Ok(trainees.into_iter().map(|trainee| Some(trainee.counts).filter(has_counts)).collect())
    }

    /// Samples the training of the inputs themselves, and returns the recording.
    fn record(&self, scratch: &Path, progress: &dyn Progress) -> Result<PathBuf> {
        let (command, recording) =
            (|| placeholders::command(self.words_for(&self.inputs)?), scratch.join("training.perf"));
        let sampled =
            as_training(progress, || survey::sample(&command, SAMPLING_FREQUENCY, &recording).and_then(succeeded))?;
        ensure!(
            sampled.unsampled.is_empty() || !sampled.recording.files.is_empty(),
            "neither perf_event_open nor ptrace is allowed here, so nothing can be sampled; leave out --sample"
        );
        warn_of_other_files(&sampled, self.inputs.iter(), progress);
        Ok(recording)
    }

    fn prepare(&self, scratch: &Path) -> std::io::Result<Vec<Trainee<'_>>> {
        let inputs: Vec<_> = self.inputs.iter().map(PathBuf::as_path).collect();
        let places = mirror::build(&scratch.join("root"), &inputs)?;
        let trainees = inputs.into_iter().zip(places).enumerate().map(|(index, (input, instrumented))| {
            let counts = scratch.join(format!("{index}.counts"));
            File::create(&counts)?.set_permissions(Permissions::from_mode(0o666))?;
            Ok(Trainee { input, instrumented, counts })
        });
        trainees.collect()
    }

    fn instrument(&self, trainee: &Trainee, progress: &dyn Progress) -> Result<()> {
        let instrument = Instrument {
            input: trainee.input.into(),
            output: trainee.instrumented.clone(),
            counts: Some(trainee.counts.clone()),
            atomic: self.atomic,
            keep: self.keep.clone(),
            ..Instrument::default()
        };
        instrument.run(&Unheard(progress)).map(drop)
    }

    fn train(&self, trainees: &[Trainee], places: &[Place], scratch: &Path) -> Result<Sampled> {
        let _signals = StopSignals::catch();
        let swaps = places.iter().zip(trainees).map(|(place, trainee)| place.lend_to(&trainee.instrumented));
        let swaps = swaps.collect::<Result<Vec<_>>>()?;
        let command = || self.training_command(trainees, scratch);
        let trained = survey::sample(&command, WATCHING_FREQUENCY, &scratch.join("training.perf")).and_then(succeeded);
        swaps.into_iter().try_for_each(|swap| swap.undo()).and(trained)
    }

    fn training_command(&self, trainees: &[Trainee], scratch: &Path) -> Result<Command> {
        let copies: Vec<_> = trainees.iter().map(|trainee| trainee.instrumented.clone()).collect();
        let mut command = placeholders::command(self.words_for(if self.in_place { &self.inputs } else { &copies })?)?;
        command.env_remove("HOTFOLD_COUNTS");
        if !self.in_place {
            let occurs = |name| placeholders::occurs(&self.command, name);
            let unnamed = copies.iter().skip(occurs(OsStr::new("")).into()).filter(|copy| !occurs(base_name(copy)));
            libraries::offer(unnamed, &scratch.join("lib"), &mut command)?;
        }
        Ok(command)
    }

    /// The training command, with these files for its placeholders.
    fn words_for(&self, files: &[PathBuf]) -> Result<Vec<OsString>> {
        let paths = files.iter().map(std::path::absolute).collect::<Result<Vec<_>, _>>()?;
        let named = paths.iter().map(|path| (base_name(path), path.as_path()));
        let placeholders: Vec<_> = named.chain([(OsStr::new(""), paths[0].as_path())]).collect();
        Ok(placeholders::fill(&self.command, &placeholders))
    }

    fn optimize(&self, input: &Path, output: &Path, profile: PathBuf, progress: &dyn Progress) -> Result<Outcome> {
        let layout = Layout::Profiled(profile.into());
        Optimize { input: input.into(), output: output.into(), layout, keep: self.keep.clone() }.run(progress)
    }
}

fn base_name(path: &Path) -> &OsStr {
    path.file_name().unwrap_or_default()
}

/// The training command has the terminal to itself.
pub(crate) fn as_training<T>(progress: &dyn Progress, train: impl Fn() -> Result<T>) -> Result<T> {
    progress.phase("train");
    let mut trained = None;
    progress.suspended(&mut || trained = Some(train()));
    trained.context("the training command was not run")?
}

fn succeeded(sampled: Sampled) -> Result<Sampled> {
    ensure!(
        sampled.status.success(),
        "the training command failed ({}); nothing was written, since its profile may be incomplete",
        sampled.status
    );
    Ok(sampled)
}

/// A launcher does little itself, and tuning it alone gains nothing.
fn warn_of_other_files<'a>(sampled: &Sampled, tuned: impl Iterator<Item = &'a PathBuf>, progress: &dyn Progress) {
    const MOST_NAMED: usize = 4;
    let (mut census, tuned): (_, Vec<_>) =
        (Census::default(), tuned.filter_map(|path| path.canonicalize().ok()).collect());
    census.add(&sampled.recording, 1);
    let shares = census.shares(None);
    let others: Vec<_> = shares.files.iter().filter(|file| !tuned.contains(&file.path)).collect();
    let share: f64 = others.iter().map(|file| file.share).sum();
    if share > 0.5 && shares.samples >= FEWEST_TELLING_SAMPLES {
        let named = others.iter().take(MOST_NAMED).filter(|file| file.share >= others[0].share / 10.0);
        let named: Vec<_> =
            named.map(|file| format!("{} ({:.0}%)", printable(&file.path), file.share * 100.0)).collect();
        progress.warn(&format!(
            "{:.0}% of the training's time lies in other files: {}; `hotfold tune -o DIR -- CMD` tunes all that matter",
            share * 100.0,
            named.join(", ")
        ));
    }
}

/// Drops the warnings about a temporary file, which optimizing repeats for the real output.
struct Unheard<'a>(&'a dyn Progress);

impl Progress for Unheard<'_> {
    fn phase(&self, name: &'static str) {
        self.0.phase(name);
    }

    fn warn(&self, _message: &str) {}
}
