//! Tunes whatever a command spends its time in. A first run finds the files, and a second trains them.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use hotfold_bundle::{Bundle, Draft};
use hotfold_process::{Account, Keeper, Overlay, Replay, StopSignals, run_to_its_end};
use tempfile::TempDir;

use super::assembly::{Assembly, OneFile};
use super::choice::{self, Candidate, SMALLEST_SHARE};
use crate::files::Input;
use crate::survey::{self, BusyFile, Census, INTERRUPTED, Shares, printable};
use crate::tune::{Place, as_training};
use crate::{Instrument, LiveCounts, Profiles, Progress, Tune, mirror, placeholders, stand_ins};

/// Samples per second: enough to tell a share of 1% within a second, and enough to lay code out by.
const SURVEY_FREQUENCY: u32 = 1999;
const TRAINING_FREQUENCY: u32 = 9973;
/// With fewer samples than this, even a large share may go unseen.
const FEW_SAMPLES: u64 = 50;
/// From this many samples on, a file's share says roughly how long it ran.
const TELLING_SAMPLES: f64 = 5.0;
/// Even code that waits for memory executes more instructions than this in a second.
const SLOWEST_RATE: f64 = 3e7;

/// One `tune`, from its first run of the command to its last.
struct Training<'a> {
    options: &'a Tune,
    progress: &'a dyn Progress,
    _scratch: TempDir,
    /// Canonical.
    scratch: PathBuf,
    input: Replay,
}

struct Survey {
    shares: Shares,
    processor_time: Duration,
    /// Nothing could be sampled, so the shares only say which files to try.
    is_guessed: bool,
}

struct Trainee {
    candidate: Candidate,
    instrumented: PathBuf,
    counts: PathBuf,
    place: Option<Place>,
}

impl Tune {
    /// Finds the files in which the command spends its time, and writes a bundle with those that gain. An older bundle at
    /// `output` is replaced. The command runs twice with the same standard input, or once for `sample`.
    ///
    /// Fails if the command does, and then writes nothing.
    pub fn bundle(&self, progress: &dyn Progress) -> Result<Bundle> {
        ensure!(self.inputs.is_empty(), "a bundle holds the files that the command turns out to run; name no inputs");
        placeholders::command(self.command.clone())?;
        let (_signals, draft, scratch) = (StopSignals::catch(), Draft::create(&self.output)?, mirror::scratch()?);
        let (path, input) = (scratch.path().canonicalize()?, Replay::of_standard_input()?);
        let training = Training { options: self, progress, _scratch: scratch, scratch: path, input };
        let can_count = !self.sample && training.can_count()?;
        progress.tell(match can_count {
            true => "The command will run twice: to find where it spends its time, and to train those files.",
            false => "The command will run once, and be sampled.",
        });

        let start = training.now()?;
        let survey = training.survey(can_count)?;
        let (candidates, untuned) = choice::choose(&survey.shares, &draft, |file| locate(file, start));
        let mut assembly = Assembly::new(draft, untuned, &self.keep, progress);
        if can_count {
            training.count_and_add(candidates, &survey, &mut assembly)?;
        } else {
            candidates.iter().try_for_each(|candidate| {
                assembly.add_sampled(candidate, &training.recording().into(), survey.shares.samples)
            })?;
        }
        assembly.finish()
    }
}

/// A file that the command builds would be built anew in the second run, and differ in every later one.
fn locate(file: &BusyFile, start: SystemTime) -> Result<PathBuf, String> {
    let found = fs::metadata(&file.path).ok().filter(|_| !file.is_deleted).ok_or("it is gone")?;
    let changed = SystemTime::UNIX_EPOCH + Duration::new(found.ctime().max(0) as u64, found.ctime_nsec() as u32);
    let is_new = changed > start && [found.modified(), found.created()].into_iter().flatten().any(|time| time > start);
    if is_new { Err("the command itself wrote it".into()) } else { Ok(file.path.clone()) }
}

impl Training<'_> {
    fn recording(&self) -> PathBuf {
        self.scratch.join("survey.perf")
    }

    /// By the clock that stamps files. That is coarse, so this returns once it has moved on.
    fn now(&self) -> Result<SystemTime> {
        let stamp = || tempfile::tempfile_in(&self.scratch)?.metadata()?.modified();
        let now = stamp().with_context(|| mirror::cannot_write(&self.scratch))?;
        std::thread::sleep(Duration::from_millis(10));
        Ok(now)
    }

    /// Whether instrumented files can be put in place. It is asked first, so as to say how often the command will run.
    fn can_count(&self) -> Result<bool> {
        if self.options.in_place {
            return Ok(true);
        }
        stand_ins::check_can_run(&self.scratch).context("point TMPDIR elsewhere")?;
        let probe = self.scratch.join("probe");
        File::create(&probe).with_context(|| mirror::cannot_write(&self.scratch))?;
        let refusal = stand_ins::overlay([(probe.clone(), probe)]).err();
        if let Some(refusal) = &refusal {
            self.progress.warn(&format!("{refusal:#}; samples gain less than counts, which --in-place would give"));
        }
        Ok(refusal.is_none())
    }

    /// Runs the command under a keeper. `run` starts and awaits what the given function returns.
    fn run_command<T>(
        &self,
        overlay: Option<&Overlay>,
        run: impl Fn(&dyn Fn() -> Result<Command>) -> Result<T>,
    ) -> Result<(T, Account)> {
        let keeper = Keeper::new().context("cannot run the training command")?;
        let done = as_training(self.progress, || {
            let fed = self.input.feed(|input| {
                run(&|| {
                    let mut command = placeholders::command(self.options.command.clone())?;
                    command.stdin(input()?).env_remove("HOTFOLD_COUNTS");
                    keeper.install(&mut command);
                    overlay.iter().for_each(|overlay| overlay.install(&mut command));
                    Ok(command)
                })
            });
            fed.context("cannot pass standard input on")?
        })?;
        let account = keeper.account()?;
        if !account.terminated.is_empty() {
            let names = account.terminated.join(", ");
            self.progress.warn(&format!("the command left {names} running, so that was sent SIGTERM"));
        }
        Ok((done, account))
    }

    fn survey(&self, can_count: bool) -> Result<Survey> {
        can_count.then(|| self.progress.tell("Run 1 of 2: sampling"));
        let frequency = if can_count { SURVEY_FREQUENCY } else { TRAINING_FREQUENCY };
        let (sampled, account) =
            self.run_command(None, |command| survey::sample(command, frequency, &self.recording()))?;
        ensure!(
            account.status.success(),
            "the training command failed ({}); nothing was written. If that is expected, wrap it in sh -c '... || true'",
            account.status
        );

        let mut census = Census::default();
        census.add(&sampled.recording, 1);
        let processor_time = account.user_time + account.system_time;
        let kernel = account.system_time.div_duration_f64(processor_time.max(Duration::from_micros(1)));
        let mut shares = census.shares(Some(kernel));
        let is_guessed = sampled.recording.files.is_empty() && !sampled.unsampled.is_empty();
        if is_guessed {
            let cause = "neither perf_event_open nor ptrace is allowed here";
            ensure!(can_count, "{cause}, so nothing can be sampled; give --in-place, and not --sample");
            self.progress.warn(&format!("{cause}, so every file in use is counted, and shares are of instructions"));
            let paths = sampled.unsampled.into_iter().filter(|path| path.is_absolute());
            shares.files = paths.map(|path| BusyFile { path, share: SMALLEST_SHARE, ..BusyFile::default() }).collect();
        } else if shares.samples < FEW_SAMPLES {
            self.progress.warn(&format!(
                "{} samples in {processor_time:.0?} of processor time are too few to tell where that goes; train on a \
                 second of work or more",
                shares.samples
            ));
            self.include_the_program(&mut shares);
        }
        Ok(Survey { shares, processor_time, is_guessed })
    }

    /// The command's own program has run, whether or not a sample shows it.
    fn include_the_program(&self, shares: &mut Shares) {
        let (name, search_path) = (Path::new(&self.options.command[0]), std::env::var_os("PATH").unwrap_or_default());
        let directories = match name.components().count() > 1 {
            true => vec![PathBuf::new()],
            false => std::env::split_paths(&search_path).collect(),
        };
        let program = directories.iter().filter_map(|it| it.join(name).canonicalize().ok()).find(|it| it.is_file());
        let program = program.filter(|path| Input::open(path).is_ok_and(|file| file.image().is_ok()));
        let Some(path) = program else { return };
        match shares.files.iter_mut().find(|file| file.path == path) {
            Some(file) => file.share = file.share.max(SMALLEST_SHARE),
            None => shares.files.push(BusyFile { path, share: SMALLEST_SHARE, ..BusyFile::default() }),
        }
    }

    fn count_and_add(&self, candidates: Vec<Candidate>, survey: &Survey, assembly: &mut Assembly) -> Result<()> {
        let mut trainees = Vec::new();
        for (index, candidate) in candidates.into_iter().enumerate() {
            let prepared = assembly.attempt(&candidate, |_| self.instrument(&candidate, index))?;
            trainees.extend(prepared.map(|(instrumented, counts, place)| Trainee {
                candidate,
                instrumented,
                counts,
                place,
            }));
        }
        if trainees.is_empty() {
            self.progress.tell("There is nothing to train, so the second run is left out.");
            return Ok(());
        }
        assembly.check_signals()?;
        let account = self.train(&trainees, &assembly.signals)?;
        let did_less = (account.user_time + account.system_time) * 2 < survey.processor_time;

        let mut counted = Vec::new();
        for Trainee { candidate, counts, .. } in trainees {
            let profile = assembly.draft.profile_file(&candidate.original);
            let instructions = match LiveCounts::Paths(vec![counts]).snapshot(&profile, false) {
                Err(error) if error.root_cause().is::<std::io::Error>() => return Err(error),
                held => held.map_or(0.0, |held| held.instructions as f64),
            };
            counted.push((candidate, profile, instructions));
        }
        if survey.is_guessed {
            share_by_instructions(&mut counted, 1.0 - survey.shares.kernel.unwrap_or(0.0));
            let small =
                counted.extract_if(.., |it| it.0.share() < SMALLEST_SHARE).inspect(|it| _ = fs::remove_file(&it.1));
            assembly.untuned.extend(choice::small_files(&small.map(|it| it.0.share()).collect::<Vec<_>>()));
        }
        let mut has_warned = false;
        for (candidate, profile, instructions) in counted {
            let seconds = candidate.share() * survey.processor_time.as_secs_f64();
            let is_sampled = seconds * f64::from(SURVEY_FREQUENCY) >= TELLING_SAMPLES && !survey.is_guessed;
            if instructions > if is_sampled { seconds * SLOWEST_RATE } else { 0.0 } {
                assembly.add(&candidate, &Profiles::from(profile))?;
                continue;
            }
            // The counts have missed where the time goes: to work that is done only once, or to code that cannot move.
            _ = fs::remove_file(profile);
            if candidate.recordings.is_empty() {
                assembly.untuned.push(candidate.left_alone("the second run did not use it"));
                continue;
            }
            if (did_less || instructions == 0.0) && !std::mem::replace(&mut has_warned, true) {
                self.progress.warn(&format!(
                    "the second run hardly used {}, so the samples of the first stand in, which gain less; give a \
                     command that does its work each time, as in sh -c 'make clean && make'",
                    printable(candidate.path())
                ));
            }
            assembly.add_sampled(&candidate, &self.recording().into(), survey.shares.samples)?;
        }
        Ok(())
    }

    /// Returns the instrumented file, its counts file, and with `in_place` the right to the original's path.
    fn instrument(&self, candidate: &Candidate, index: usize) -> Result<(PathBuf, PathBuf, Option<Place>)> {
        self.progress.tell(&format!(
            "Instrumenting {} ({:.0}% of the time)",
            printable(candidate.path()),
            candidate.share() * 100.0
        ));
        let place = self.options.in_place.then(|| Place::claim(candidate.path(), self.progress)).transpose();
        let place = place.map_err(|error| anyhow::anyhow!("{error:#}"))?;
        let directory = mirror::open_directory(&self.scratch.join(index.to_string()))?;
        let (output, counts) =
            (directory.join(candidate.path().file_name().unwrap_or_default()), directory.with_extension("counts"));
        // The command may become another user, as a server does.
        let created = File::create(&counts).and_then(|file| file.set_permissions(Permissions::from_mode(0o666)));
        created.with_context(|| mirror::cannot_write(&self.scratch))?;
        let (input, atomic, keep) = (candidate.input.clone(), self.options.atomic, self.options.keep.clone());
        let instrument =
            Instrument { input, output, counts: Some(counts.clone()), atomic, keep, ..Instrument::default() };
        instrument.run(&OneFile { progress: self.progress, warnings: Default::default() })?;
        // Only root can give a file away. That would clear set-id bits, which the rewrite has dealt with.
        let (wanted, found) = (fs::metadata(&candidate.input)?, fs::metadata(&instrument.output)?);
        if (wanted.uid(), wanted.gid()) != (found.uid(), found.gid()) && found.mode() & 0o6000 == 0 {
            _ = chown(&instrument.output, Some(wanted.uid()), Some(wanted.gid()));
        }
        Ok((instrument.output, counts, place))
    }

    fn train(&self, trainees: &[Trainee], signals: &StopSignals) -> Result<Account> {
        self.progress.tell("Run 2 of 2: counting");
        let overlaid = trainees.iter().filter(|trainee| trainee.place.is_none());
        let pairs =
            overlaid.flat_map(|it| it.candidate.places.iter().map(|place| (place.0.clone(), it.instrumented.clone())));
        let overlay = stand_ins::overlay(pairs)?;
        let swaps = trainees.iter().filter_map(|it| Some(it.place.as_ref()?.lend_to(&it.instrumented)));
        let swaps = swaps.collect::<Result<Vec<_>>>()?;
        let trained = self.run_command(Some(&overlay), |command| {
            let ended = run_to_its_end(command()?, signals).context("cannot start the training command again")?;
            ended.context(INTERRUPTED)
        });
        let (_, account) = swaps.into_iter().try_for_each(|swap| swap.undo()).and(trained)?;
        if !account.status.success() {
            bail!(
                "the training command failed in its second run ({}); nothing was written. It must work twice in a row, \
                 and only root can run sudo or su in it; --sample runs it once, as it is",
                account.status
            );
        }
        Ok(account)
    }
}

/// Where nothing could be sampled, the counts divide the `time` outside the kernel.
fn share_by_instructions(counted: &mut [(Candidate, PathBuf, f64)], time: f64) {
    let all: f64 = counted.iter().map(|it| it.2).sum();
    for (candidate, _, instructions) in counted {
        let factor = time * *instructions / all.max(1.0) / candidate.share();
        candidate.places.iter_mut().for_each(|place| place.1 *= factor);
    }
}
