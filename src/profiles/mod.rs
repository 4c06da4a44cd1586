//! Reads and merges the profiles that a command is given.

mod addresses;
mod deployed;
mod evidence;
mod recordings;
pub(crate) mod sources;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use hotfold_base::hex;
use hotfold_formats::fdata::Fdata;
use hotfold_formats::{DropReason, Dropped, Foreign, Recording};
use hotfold_profile::{Emphasis, Kind, Matched, Profile, Thinness};
use hotfold_program::Program;
use indicatif::HumanCount;
use rayon::prelude::*;

use self::addresses::Addresses;
pub(crate) use self::deployed::cached;
use self::recordings::Recordings;
use self::sources::{Content, Source};
use crate::Progress;
use crate::files::Input;

/// The profiles to use.
#[derive(Clone, Debug, Default)]
pub struct Profiles {
    /// Files or directories, in any supported format. `-` is standard input, and `PATH:N` counts N times.
    pub paths: Vec<PathBuf>,
    /// Copies of the binaries that were profiled, or directories of them, where those are not the program itself.
    pub binaries: Vec<PathBuf>,
    /// The highest percentage of the weight that may be inferred or lost.
    pub max_stale: Option<f64>,
}

pub(crate) struct Loaded {
    pub profile: Profile,
    /// The highest weight that a file of each kind was given.
    pub emphasis: Emphasis,
}

impl Loaded {
    fn emphasize(&mut self, kinds: Vec<Kind>, source: &Source) {
        for kind in kinds {
            let emphasis = self.emphasis.entry(kind).or_default();
            *emphasis = source.weight.max(*emphasis);
        }
    }
}

impl From<PathBuf> for Profiles {
    fn from(path: PathBuf) -> Self {
        Self { paths: vec![path], ..Self::default() }
    }
}

impl Profiles {
    /// `binary` is the path of `program`.
    pub(crate) fn load(&self, binary: &Path, program: &Program, progress: &dyn Progress) -> Result<Loaded> {
        let sources = sources::list(&self.paths)?;
        let mut loaded = Loaded { profile: Profile::default(), emphasis: Emphasis::new() };
        let mut addresses = Addresses::new(binary, program, progress);
        let (mut recordings, mut undated) = (Recordings::new(&addresses, &self.binaries)?, Vec::new());
        // A few files at a time, so that a thousand take no more memory than those.
        for batch in sources.chunks(rayon::current_num_threads()) {
            let contents: Vec<_> = batch.par_iter().map(Source::read).collect();
            for (source, content) in batch.iter().zip(contents) {
                let kinds = match content? {
                    Content::Own(mut profile) => {
                        let kinds = profile.kinds();
                        profile.multiply(source.weight);
                        loaded.profile.merge(profile);
                        Ok(kinds)
                    }
                    Content::Foreign(Foreign::Recording(recording)) => {
                        recordings.add(&mut addresses, source, &recording)
                    }
                    Content::Output(path) => addresses.add_remembered(source, &path),
                    Content::Foreign(Foreign::Yaml(document)) => addresses.add_yaml(source, &document),
                    Content::Foreign(Foreign::Fdata(fdata)) if self.binaries.is_empty() => {
                        addresses.add_fdata(source, &fdata)
                    }
                    Content::Foreign(Foreign::Fdata(fdata)) => {
                        undated.push((source, fdata));
                        continue;
                    }
                };
                loaded.emphasize(kinds.with_context(|| source.name())?, source);
            }
        }
        add_undated(&undated, &recordings.unused().collect::<Vec<_>>(), &mut addresses, &mut loaded)?;
        let (mut dropped, samples) = (std::mem::take(&mut recordings.dropped), recordings.samples);
        recordings.attribute(&mut addresses).with_context(|| self.names())?;
        let placed = addresses.attribute(&mut loaded.profile).with_context(|| self.names())?;
        dropped.add(DropReason::NoFunction, samples.saturating_sub(placed).try_into().unwrap_or(u64::MAX));
        if !dropped.is_empty() {
            progress.summarize(&describe(&dropped));
        }
        Ok(loaded)
    }

    /// Visits each file with the argument that names it alone, and its weight. Fails unless all are recordings.
    pub(crate) fn for_each_recording(&self, mut visit: impl FnMut(PathBuf, u64, &Recording)) -> Result<()> {
        sources::list(&self.paths)?.iter().try_for_each(|source| match source.read()? {
            Content::Foreign(Foreign::Recording(recording)) if recording.files.iter().all(|it| !it.path.is_empty()) => {
                visit(source.argument(), source.weight, &recording);
                Ok(())
            }
            _ => bail!("{}: this kind of profile names no files; give its program before -p", source.name()),
        })
    }

    /// Puts the profile on the functions of `program`.
    pub(crate) fn matched(&self, profile: Profile, program: &Program, progress: &dyn Progress) -> Result<Matched> {
        let matched = profile.matched(program).with_context(|| self.names())?;
        for build_id in &matched.unrelated {
            progress.warn(&format!("{}: build id {} is another program, and is left out", self.names(), hex(build_id)));
        }
        let shares = matched.staleness.shares();
        let (inferred, lost) = (shares.inferred * 100.0, shares.lost * 100.0);
        if let Some(limit) = self.max_stale.filter(|&limit| inferred + lost > limit) {
            bail!(
                "{}: {:.2}% of the profile is stale ({inferred:.2}% inferred, {lost:.2}% lost), and --max-stale allows \
                 {limit}%; profile a newer build",
                self.names(),
                inferred + lost
            );
        }
        Ok(matched)
    }

    pub(crate) fn warn_if_thin(&self, matched: &Matched, progress: &dyn Progress) {
        if let Some(Thinness { samples, factor }) = Thinness::of(matched) {
            progress.warn(&format!(
                "{}: {samples} samples are too few for this program to gain much; record about {factor} times as \
                 many, for longer or at a higher rate (-F)",
                self.names()
            ));
        }
    }

    /// For the front of a message.
    pub(crate) fn names(&self) -> String {
        match &self.paths[..] {
            [first, more @ ..] if more.len() > 3 => format!("{} and {} more", first.display(), more.len()),
            paths => paths.iter().map(|path| path.display().to_string()).collect::<Vec<_>>().join(", "),
        }
    }
}

fn describe(dropped: &Dropped) -> String {
    let reasons = dropped.sorted().into_iter().map(|(reason, count)| format!("{} {reason}", HumanCount(count)));
    format!("Samples left out: {}.", reasons.collect::<Vec<_>>().join(", "))
}

/// .fdata does not say which build it is about. It is taken for that of the one binary which no recording accounts for.
fn add_undated(files: &[(&Source, Fdata)], spare: &[&Path], target: &mut Addresses, loaded: &mut Loaded) -> Result<()> {
    let mut add = |build: &mut Addresses| {
        files.iter().try_for_each(|(source, fdata)| {
            loaded.emphasize(build.add_fdata(source, fdata).with_context(|| source.name())?, source);
            Ok(())
        })
    };
    match spare {
        [binary] if !files.is_empty() => target.on_other_build(&Input::original(binary)?, add),
        _ => {
            for binary in spare {
                target
                    .progress
                    .warn(&format!("--profiled-binary {} is ignored: no profile needs it", binary.display()));
            }
            add(target)
        }
    }
}
