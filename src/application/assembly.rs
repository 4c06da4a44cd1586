//! Optimizes the candidates, and makes a bundle of those that gain.

use std::cell::Cell;
use std::io;
use std::path::Path;
use std::sync::Mutex;

use anyhow::{Result, anyhow, ensure};
use hotfold_bundle::{Bundle, Draft, Fingerprint, NewFile, Untuned};
use hotfold_process::StopSignals;

use super::choice::{Candidate, reason};
use super::gain::Figures;
use crate::survey::printable;
use crate::{Convert, Format, Instrument, Keep, Layout, Optimize, Profiles, Progress, Silent};

/// With fewer, a new layout and its figures would be guesses.
const FEWEST_SAMPLES: f64 = 20.0;

pub(super) struct Assembly<'a> {
    pub draft: Draft,
    pub untuned: Vec<Untuned>,
    pub signals: StopSignals,
    /// If given, the files count too, as this says.
    pub counting: Option<Instrument>,
    keep: &'a Keep,
    progress: &'a dyn Progress,
    /// Whether a file had too few samples. The busiest one is named, since the others have fewer still.
    is_thin: Cell<bool>,
}

impl<'a> Assembly<'a> {
    pub fn new(draft: Draft, untuned: Vec<Untuned>, keep: &'a Keep, progress: &'a dyn Progress) -> Self {
        Self {
            draft,
            untuned,
            signals: StopSignals::catch(),
            counting: None,
            keep,
            progress,
            is_thin: Cell::new(false),
        }
    }

    pub fn check_signals(&self) -> Result<()> {
        ensure!(!self.signals.arrived(), "interrupted; nothing was written");
        Ok(())
    }

    /// Runs a step for one file. If hotfold refuses the file, that makes a row and `None`, and the others go on. If the
    /// machine fails, as with a full disk, so does the whole.
    pub fn attempt<T>(&mut self, candidate: &Candidate, step: impl FnOnce(&Self) -> Result<T>) -> Result<Option<T>> {
        self.check_signals()?;
        match step(self) {
            Ok(done) => Ok(Some(done)),
            Err(error) if error.root_cause().is::<io::Error>() => Err(error),
            Err(error) => {
                self.untuned.push(candidate.left_alone(&reason(&error, &candidate.input)));
                Ok(None)
            }
        }
    }

    /// As [`Self::add`], from recordings with this many samples in all.
    pub fn add_sampled(&mut self, candidate: &Candidate, recordings: &Profiles, samples: u64) -> Result<()> {
        // Samples hardly tell how often a short function is called, and in the C library that decides.
        let reason = match candidate.share() * samples as f64 >= FEWEST_SAMPLES {
            true if candidate.is_c_library() => "samples cannot tell whether the C library would gain",
            true => return self.add(candidate, recordings),
            false => "it has too few samples",
        };
        self.untuned.push(candidate.left_alone(reason));
        Ok(())
    }

    /// The bundle also gets the profile, for reports and for the next build, unless that is in place already.
    pub fn add(&mut self, candidate: &Candidate, profiles: &Profiles) -> Result<()> {
        self.progress.tell(&format!("Optimizing {}", printable(candidate.path())));
        let workplace = self.draft.workplace(candidate.path())?;
        let Some(taken_branches) = self.attempt(candidate, |this| this.optimize(candidate, profiles, &workplace))?
        else {
            self.draft.discard(&workplace, &candidate.original);
            return Ok(());
        };
        let Candidate { places, input, source, original, installed, .. } = candidate;
        self.draft.add(&NewFile {
            places,
            source,
            model: input,
            original,
            installed: installed.as_ref(),
            taken_branches,
        })
    }

    fn optimize(&self, candidate: &Candidate, profiles: &Profiles, workplace: &Path) -> Result<[f64; 2]> {
        let (input, layout) = (candidate.input.clone(), Layout::Profiled(profiles.clone()));
        let optimize = Optimize { input, output: workplace.into(), layout, keep: self.keep.clone() };
        let progress = OneFile { progress: self.progress, warnings: Default::default() };
        let taken_branches = match &self.counting {
            Some(model) => {
                let Optimize { input, output, keep, .. } = optimize.clone();
                Instrument { input, output, profiles: profiles.clone(), keep, ..model.clone() }.run(&progress)?;
                [0.0; 2]
            }
            None => {
                let figures = Figures::of(&optimize.run(&progress)?.stats);
                figures.reason_to_leave_out().map_or(Ok(figures.taken_branches), |reason| Err(anyhow!(reason)))?
            }
        };
        ensure!(Fingerprint::of_file(workplace)? != candidate.original, "it is tuned for this already");

        let output = self.draft.profile_file(&candidate.original);
        if !output.exists() {
            Convert { input: optimize.input, output, profiles: profiles.clone(), format: Format::Hotfold }
                .run(&Silent)?;
        }
        // Only now is it known that the warnings are about a file that the user gets.
        let (workplace, name) = (workplace.display().to_string(), printable(candidate.path()));
        for warning in progress.warnings.into_inner().unwrap_or_default() {
            let warning = warning.strip_prefix(&format!("{workplace}: ")).unwrap_or(&warning);
            if !warning.contains("samples are too few") {
                self.progress.warn(&format!("{name}: {warning}"));
            } else if !self.is_thin.replace(true) {
                self.progress.warn(&format!("{name} has too few samples to gain much; sample a longer run"));
            }
        }
        Ok(taken_branches)
    }

    pub fn finish(self) -> Result<Bundle> {
        self.check_signals()?;
        let bundle = self.draft.finish(self.untuned)?;
        if bundle.files().is_empty() {
            self.progress.warn("no file would gain, so the bundle is empty");
        }
        Ok(bundle)
    }
}

/// Holds back the warnings about one file of many.
pub(super) struct OneFile<'a> {
    pub progress: &'a dyn Progress,
    pub warnings: Mutex<Vec<String>>,
}

impl Progress for OneFile<'_> {
    fn phase(&self, name: &'static str) {
        self.progress.phase(name);
    }

    fn warn(&self, message: &str) {
        // Nobody named these files, so nobody expects their debug files, or a `--skip` or a profile to match in each.
        let is_expected = message.contains("it gets no debug file")
            || message.starts_with("--skip ")
            || message.ends_with("is another program, and is left out");
        if let (false, Ok(mut warnings)) = (is_expected, self.warnings.lock()) {
            warnings.push(message.into());
        }
    }
}
