//! Makes a bundle from another: one that counts, or one that is optimized for newer profiles.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use hotfold_bundle::{Bundle, Draft, Entry, State};

use super::assembly::Assembly;
use super::choice::{self, Candidate};
use crate::analyzed::Analyzed;
use crate::files::Input;
use crate::survey::BusyFile;
use crate::{Instrument, Keep, Profiles, Progress, Silent};

/// Writes the files of a bundle again, into another. Where a file has been upgraded since, its new build is taken.
#[derive(Clone, Debug, Default)]
pub struct RenewBundle {
    pub input: PathBuf,
    /// The directory of the new bundle, which must be another.
    pub output: PathBuf,
    /// Of any of its files. A file that they are not about keeps the profile that the bundle has for it.
    pub profiles: Profiles,
    pub keep: Keep,
}

impl RenewBundle {
    pub fn optimize(&self, progress: &dyn Progress) -> Result<Bundle> {
        self.run(None, progress)
    }

    /// Each file is optimized and counts, as `model` says but for its input, output, profiles and kept code. The
    /// counts go to a directory, with a file for each.
    pub fn instrument(&self, model: &Instrument, progress: &dyn Progress) -> Result<Bundle> {
        let counts = Instrument { output: self.output.components().collect(), ..model.clone() }.counts_path()?;
        let bundle = self.run(Some(Instrument { counts: Some(counts.clone()), ..model.clone() }), progress)?;
        // A directory that the user names may be one of another machine.
        if model.counts.is_none() {
            std::fs::create_dir_all(&counts).with_context(|| format!("{}: cannot make it", counts.display()))?;
        }
        Ok(bundle)
    }

    fn run(&self, counting: Option<Instrument>, progress: &dyn Progress) -> Result<Bundle> {
        let old = Bundle::open(&self.input)?;
        let is_the_same = self.output.canonicalize().ok() == self.input.canonicalize().ok();
        ensure!(!is_the_same, "{}: that is the bundle itself; name another directory", self.output.display());
        let mut assembly = Assembly::new(Draft::create(&self.output)?, old.untuned().to_vec(), &self.keep, progress);
        assembly.counting = counting;
        let mut candidates = Vec::<(Candidate, PathBuf)>::new();
        for entry in old.files() {
            let new = candidate(&old, entry, &assembly.draft).with_context(|| entry.path.display().to_string())?;
            match candidates.iter_mut().find(|other| other.0.original == new.original) {
                Some(other) => other.0.places.extend(new.places),
                None => candidates.push((new, old.profile_file(entry))),
            }
        }
        let mut is_any_covered = self.profiles.paths.is_empty();
        for (candidate, stored) in candidates {
            let is_covered = !self.profiles.paths.is_empty() && self.covers(&candidate.input)?;
            is_any_covered |= is_covered;
            let stored = Profiles { max_stale: self.profiles.max_stale, ..stored.into() };
            assembly.add(&candidate, if is_covered { &self.profiles } else { &stored })?;
        }
        ensure!(is_any_covered, "{}: it is about none of the files of the bundle", self.profiles.names());
        assembly.finish()
    }

    /// Whether the profiles have counts for this file, or for another build of it.
    fn covers(&self, file: &Path) -> Result<bool> {
        let input = Input::original(file)?;
        let image = input.image()?;
        let program = Analyzed::new(&image).with_context(|| input.name())?.program;
        Ok(self.profiles.load(file, &program, &Silent)?.profile.matched(&program).is_ok())
    }
}

fn candidate(bundle: &Bundle, entry: &Entry, draft: &Draft) -> Result<Candidate> {
    let (path, share, state) = (entry.path.clone(), entry.share, bundle.state(entry)?);
    if matches!(state, State::Original | State::Changed) {
        let (is_deleted, build_id, pids, recordings) = Default::default();
        let found =
            choice::examine(&BusyFile { path, share, is_deleted, build_id, pids, recordings }, &entry.path, draft)?;
        let installed = found.installed.or((found.original == entry.original).then(|| entry.tuned.clone()));
        return Ok(Candidate { installed, ..found });
    }
    bundle.copy_original(entry, std::io::sink())?;
    let (source, original) = (bundle.original_file(entry), entry.original.clone());
    // The tuned file has the original's attributes, and the stored copy has not.
    let (input, installed) = (bundle.tuned_file(entry), Some(entry.tuned.clone()));
    Ok(Candidate { places: vec![(path, share)], input, source, original, installed, recordings: Vec::new() })
}
