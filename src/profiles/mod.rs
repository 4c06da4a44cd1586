//! Reads and merges the profiles that a command is given.

mod addresses;
pub(crate) mod sources;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use hotfold_profile::{Emphasis, Matched, Profile, Thinness};
use hotfold_program::Program;
use rayon::prelude::*;

use self::addresses::Addresses;
use self::sources::Content;
use crate::Progress;

/// The profiles to use.
#[derive(Clone, Debug, Default)]
pub struct Profiles {
    /// Files or directories, in any supported format. `-` is standard input, and `PATH:N` counts N times.
    pub paths: Vec<PathBuf>,
}

pub(crate) struct Loaded {
    pub profile: Profile,
    /// The highest weight that a file of each kind was given.
    pub emphasis: Emphasis,
}

impl From<PathBuf> for Profiles {
    fn from(path: PathBuf) -> Self {
        Self { paths: vec![path] }
    }
}

impl Profiles {
    /// `binary` is the path of `program`.
    pub(crate) fn load(&self, binary: &Path, program: &Program, progress: &dyn Progress) -> Result<Loaded> {
        let sources = sources::list(&self.paths)?;
        let mut loaded = Loaded { profile: Profile::default(), emphasis: Emphasis::new() };
        let mut addresses = Addresses::new(binary, program, progress);
        // A few files at a time, so that a thousand take no more memory than those.
        for batch in sources.chunks(rayon::current_num_threads()) {
            let contents: Vec<_> = batch.par_iter().map(sources::Source::read).collect();
            for (source, content) in batch.iter().zip(contents) {
                let kinds = match content? {
                    Content::Own(mut profile) => {
                        let kinds = profile.kinds();
                        profile.multiply(source.weight);
                        loaded.profile.merge(profile);
                        kinds
                    }
                    Content::Foreign(foreign) => addresses.add(source, foreign).with_context(|| source.name())?,
                };
                for kind in kinds {
                    let emphasis = loaded.emphasis.entry(kind).or_default();
                    *emphasis = source.weight.max(*emphasis);
                }
            }
        }
        addresses.attribute(&mut loaded.profile).with_context(|| self.names())?;
        Ok(loaded)
    }

    /// Puts the profile on the functions of `program`.
    pub(crate) fn matched(&self, profile: Profile, program: &Program) -> Result<Matched> {
        profile.matched(program).with_context(|| self.names())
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
