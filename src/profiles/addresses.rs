//! Other tools' profiles, which need the binary. They are added up by address, and attributed to blocks once.

use std::cell::OnceCell;
use std::path::Path;

use anyhow::{Result, bail};
use hotfold_base::hex;
use hotfold_formats::{Foreign, Recording, SampledFile, Tally};
use hotfold_profile::bolt::{Names, Resolved};
use hotfold_profile::{Fit, Kind, Listing, Profile, locate};
use hotfold_program::Program;

use super::sources::Source;
use crate::Progress;

/// The share of a profile that may fail to fit the binary before there is a warning, and before it is refused.
const NOTABLE_MISFIT: f64 = 0.01;
const FATAL_MISFIT: f64 = 0.4;
/// How many of a recording's files a message lists.
const LISTED_FILES: usize = 6;

pub(super) struct Addresses<'a> {
    binary: &'a Path,
    program: &'a Program<'a>,
    progress: &'a dyn Progress,
    names: OnceCell<Names<'a>>,
    /// One for each [`Listing`].
    recorded: Tally,
    from_bolt: Tally,
}

impl<'a> Addresses<'a> {
    pub fn new(binary: &'a Path, program: &'a Program<'a>, progress: &'a dyn Progress) -> Self {
        Self {
            binary,
            program,
            progress,
            names: OnceCell::new(),
            recorded: Tally::default(),
            from_bolt: Tally::default(),
        }
    }

    /// Returns the kinds of tallies that the profile holds.
    pub fn add(&mut self, source: &Source, foreign: Foreign) -> Result<Vec<Kind>> {
        let names = || self.names.get_or_init(|| Names::new(self.program));
        let (mut tally, sum) = match foreign {
            Foreign::Recording(recording) => (self.of_recording(source, &recording)?, &mut self.recorded),
            Foreign::Fdata(fdata) => (self.of_bolt(source, names().resolve_fdata(&fdata))?, &mut self.from_bolt),
            Foreign::Yaml(document) => (self.of_bolt(source, names().resolve_yaml(&document))?, &mut self.from_bolt),
        };
        let kinds = [(Kind::Branches, tally.branches.is_empty()), (Kind::Samples, tally.samples.is_empty())];
        tally.multiply(source.weight);
        if sum.is_empty() {
            *sum = tally;
        } else {
            sum.add_mapped(&tally, Some);
        }
        Ok(kinds.into_iter().filter(|&(_, is_absent)| !is_absent).map(|(kind, _)| kind).collect())
    }

    fn of_recording(&self, source: &Source, recording: &Recording) -> Result<Tally> {
        recording.warnings.iter().for_each(|warning| self.progress.warn(&format!("{}: {warning}", source.name())));
        // The kernel reports the file that a link leads to.
        let paths = [Some(self.binary.into()), self.binary.canonicalize().ok()];
        let names: Vec<_> = paths.iter().flatten().filter_map(|path| path.file_name()?.to_str()).collect();
        let mut tally = Tally::default();
        for file in recording.files.iter().filter(|file| locate::is_file_of(file, self.program.image, &names)) {
            tally.add_mapped(&locate::linked(file, self.program.image), Some);
        }
        if tally.is_empty() {
            let build_id =
                self.program.image.build_id().map(|id| format!(" (build id {})", hex(id))).unwrap_or_default();
            bail!("it has no samples of {}{build_id}; {}", self.binary.display(), describe(&recording.files));
        }
        Ok(tally)
    }

    fn of_bolt(&self, source: &Source, Resolved { tally, lost }: Resolved) -> Result<Tally> {
        if tally.is_empty() && lost == 0 {
            bail!("it is empty: it has no counts");
        }
        let found = tally
            .branches
            .iter()
            .filter(|((from, _), _)| *from != hotfold_formats::OUTSIDE)
            .map(|branch| u128::from(branch.1));
        let fit = Fit { plausible: found.sum::<u128>() + u128::from(tally.samples.total()), impossible: lost.into() };
        if let Some(warning) = self.check(fit, "in functions")? {
            self.progress.warn(&format!("{}: {warning}", source.name()));
        }
        Ok(tally)
    }

    /// Refuses a profile that mostly does not fit, and returns a warning for one that partly does not.
    fn check(&self, fit: Fit, place: &str) -> Result<Option<String>> {
        let share = fit.impossible as f64 / (fit.plausible + fit.impossible).max(1) as f64;
        let misfit =
            format!("{:.0}% of the counts are {place} that {} does not have", share * 100.0, self.binary.display());
        if share > FATAL_MISFIT {
            bail!(
                "it is a profile of another program or build: {misfit}; give the binary that was profiled, with its symbols"
            );
        }
        Ok((share > NOTABLE_MISFIT).then(|| format!("{misfit}; is it the build that was profiled?")))
    }

    pub fn attribute(self, profile: &mut Profile) -> Result<()> {
        for (tally, listing) in [(&self.recorded, Listing::Taken), (&self.from_bolt, Listing::Edges)] {
            if !tally.is_empty()
                && let Some(warning) =
                    self.check(profile.add_addresses(self.program, tally, listing), "on instructions")?
            {
                self.progress.warn(&warning);
            }
        }
        Ok(())
    }
}

/// What a recording does hold.
fn describe(files: &[SampledFile]) -> String {
    if files.is_empty() {
        return "it has none of any file, so record while the program is busy".into();
    }
    let line = |file: &SampledFile| {
        let build_id =
            if file.build_id.is_empty() { "no build id".into() } else { format!("build id {}", hex(&file.build_id)) };
        format!("\n  {:>9}  {} ({build_id})", file.sample_count, file.path.escape_debug())
    };
    let more =
        files.len().checked_sub(LISTED_FILES).filter(|&more| more > 0).map(|more| format!("\n  and {more} more"));
    format!("it has samples of:{}", files.iter().take(LISTED_FILES).map(line).chain(more).collect::<String>())
}
