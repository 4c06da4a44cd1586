//! Instrument, train and optimize, in one step.

mod in_place;
mod libraries;

use std::ffi::{OsStr, OsString};
use std::fs::{File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use hotfold_process::StopSignals;
use hotfold_sampler::End;

use self::in_place::Place;
use crate::files::{Input, cannot_write, check_output};
use crate::{Instrument, Keep, Layout, Optimize, Outcome, Progress, Record, Subject, mirror, placeholders};

/// Instruments a program, its libraries or both, runs a training command on them, and optimizes them.
#[derive(Clone, Debug, Default)]
pub struct Tune {
    /// Programs and shared libraries, no two with the same base name.
    pub inputs: Vec<PathBuf>,
    /// With one input, the file to write. With several, a directory that gets each under its base name.
    pub output: PathBuf,
    /// The program and its arguments. In each, `{}` stands for the first instrumented file, and `{NAME}` for the one
    /// with that base name. The dynamic loader is pointed at the libraries that the command does not name.
    pub command: Vec<OsString>,
    /// Puts the instrumented files at the inputs' own paths for as long as the command runs.
    pub in_place: bool,
    /// Makes the counts of threads exact, at several times the cost.
    pub atomic: bool,
    /// Samples the inputs as they are, and instruments nothing.
    pub sample: bool,
    /// Code to leave alone, in every input.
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

const INTERRUPTED: &str = "the training was interrupted; nothing was written";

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
        as_training(progress, || self.train(&trainees, places, scratch))?;
        let has_counts = |counts: &PathBuf| counts.metadata().is_ok_and(|metadata| metadata.len() > 0);
        Ok(trainees.into_iter().map(|trainee| Some(trainee.counts).filter(has_counts)).collect())
    }

    /// Samples the training of the inputs themselves, and returns the recording.
    fn record(&self, scratch: &Path, progress: &dyn Progress) -> Result<PathBuf> {
        let subject = Subject::Command(self.words_for(&self.inputs)?);
        let record =
            Record { output: scratch.join("training.perf"), subject, kernel: false, frequency: None, duration: None };
        as_training(progress, || match record.run(&|_| {})?.end {
            End::CommandExited(status) => check_training(status),
            _ => bail!(INTERRUPTED),
        })?;
        Ok(record.output)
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
        };
        instrument.run(&Unheard(progress)).map(drop)
    }

    fn train(&self, trainees: &[Trainee], places: &[Place], scratch: &Path) -> Result<()> {
        let command = self.training_command(trainees, scratch)?;
        let signals = StopSignals::catch();
        let swaps = places.iter().zip(trainees).map(|(place, trainee)| place.lend_to(&trainee.instrumented));
        let swaps = swaps.collect::<Result<Vec<_>>>()?;
        let trained = run_to_its_end(command, &signals);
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
fn as_training(progress: &dyn Progress, train: impl Fn() -> Result<()>) -> Result<()> {
    progress.phase("train");
    let mut trained = Ok(());
    progress.suspended(&mut || trained = train());
    trained
}

fn run_to_its_end(mut command: Command, signals: &StopSignals) -> Result<()> {
    let cannot_start = format!("cannot start the training command {}", command.get_program().display());
    let mut child = command.spawn().context(cannot_start)?;
    loop {
        match child.try_wait()? {
            _ if signals.arrived() => {
                hotfold_process::stop(child);
                bail!(INTERRUPTED);
            }
            Some(status) => return check_training(status),
            None => std::thread::sleep(Duration::from_millis(10)),
        }
    }
}

fn check_training(status: ExitStatus) -> Result<()> {
    ensure!(
        status.success(),
        "the training command failed ({status}); nothing was written, since its profile may be incomplete"
    );
    Ok(())
}

/// Drops the warnings about a temporary file, which optimizing repeats for the real output.
struct Unheard<'a>(&'a dyn Progress);

impl Progress for Unheard<'_> {
    fn phase(&self, name: &'static str) {
        self.0.phase(name);
    }

    fn warn(&self, _message: &str) {}
}
