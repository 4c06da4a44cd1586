//! A bundle that has been written.

use std::fs;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::fingerprint::open_regular;
use crate::manifest::Manifest;
use crate::stamps::Stamps;
use crate::{Entry, Fingerprint, Untuned};

pub(crate) const ROOT: &str = "root";
pub(crate) const ORIGINALS: &str = "originals";
pub(crate) const PROFILES: &str = "profiles";
pub(crate) const DEBUG: &str = "debug";

/// The tuned files of an application.
#[derive(Debug)]
pub struct Bundle {
    /// Canonical.
    directory: PathBuf,
    manifest: Manifest,
    stamps: Stamps,
}

/// What a file is, to one entry of a bundle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Original,
    /// The tuned file.
    Applied,
    /// An earlier tuning of the same original.
    Earlier,
    /// Anything else, such as an upgrade.
    Changed,
    Missing,
}

impl Entry {
    /// The contents that the entry knows.
    fn versions(&self) -> impl Iterator<Item = (&Fingerprint, State)> {
        let earlier = self.earlier.iter().map(|content| (content, State::Earlier));
        [(&self.original, State::Original), (&self.tuned, State::Applied)].into_iter().chain(earlier)
    }

    fn state_of(&self, content: &Fingerprint) -> State {
        self.versions().find(|version| version.0 == content).map_or(State::Changed, |version| version.1)
    }

    /// Reads the file, if its size leaves any doubt. A symbolic link counts as changed.
    pub fn state_at(&self, path: &Path) -> Result<State> {
        let state = fs::symlink_metadata(path).and_then(|file| {
            let may_be_known = file.is_file() && self.versions().any(|version| version.0.size == file.len());
            Ok(if may_be_known { self.state_of(&Fingerprint::of_file(path)?) } else { State::Changed })
        });
        match state.as_ref().map_err(io::Error::kind) {
            Err(io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => Ok(State::Missing),
            _ => state.with_context(|| format!("{}: cannot read it", path.display())),
        }
    }
}

impl Bundle {
    pub fn open(directory: &Path) -> Result<Self> {
        let (path, mut text) = (directory.join(Manifest::NAME), Vec::new());
        open_regular(&path).and_then(|mut file| file.read_to_end(&mut text)).with_context(|| {
            let way_out = "give a directory that `hotfold tune -o DIR -- CMD` wrote";
            format!("{}: not a bundle; {way_out}: cannot read {}", directory.display(), Manifest::NAME)
        })?;
        let manifest = Manifest::parse(&text).with_context(|| path.display().to_string())?;
        Ok(Self { directory: directory.canonicalize()?, manifest, stamps: Stamps::read(&directory.join(Stamps::NAME)) })
    }

    /// The busiest first.
    pub fn files(&self) -> &[Entry] {
        &self.manifest.files
    }

    pub fn untuned(&self) -> &[Untuned] {
        &self.manifest.untuned
    }

    pub fn tuned_file(&self, entry: &Entry) -> PathBuf {
        under(&self.directory.join(ROOT), &entry.path)
    }

    pub fn original_file(&self, entry: &Entry) -> PathBuf {
        self.directory.join(ORIGINALS).join(&entry.original.sha256)
    }

    pub fn profile_file(&self, entry: &Entry) -> PathBuf {
        self.directory.join(PROFILES).join(&entry.original.sha256)
    }

    /// Of the file at the entry's own path.
    pub fn state(&self, entry: &Entry) -> Result<State> {
        if self.stamps.vouch_for(&entry.path, &entry.original) {
            Ok(State::Original)
        } else {
            entry.state_at(&entry.path)
        }
    }

    /// Fails unless the bundle's tuned file is the one that the manifest describes.
    pub fn check_tuned(&self, entry: &Entry) -> Result<()> {
        match self.stamps.vouch_for(&self.tuned_file(entry), &entry.tuned) {
            true => Ok(()),
            false => self.copy_tuned(entry, io::sink()),
        }
    }

    pub(crate) fn copy_tuned(&self, entry: &Entry, out: impl Write) -> Result<()> {
        copy_checked(&self.tuned_file(entry), &entry.tuned, out)
    }

    /// Fails if the bundle's copy is damaged.
    pub fn copy_original(&self, entry: &Entry, out: impl Write) -> Result<()> {
        copy_checked(&self.original_file(entry), &entry.original, out)
    }

    /// The entry that knows some content, wherever that lies. It is opened only if its size is a known one.
    pub(crate) fn recognise<R: Read>(
        &self,
        size: u64,
        open: impl FnOnce() -> io::Result<R>,
    ) -> io::Result<Option<(&Entry, State)>> {
        if !self.files().iter().flat_map(Entry::versions).any(|version| version.0.size == size) {
            return Ok(None);
        }
        let content = Fingerprint::of(open()?.take(size.saturating_add(1)))?;
        let known = self.files().iter().map(|entry| (entry, entry.state_of(&content)));
        Ok(known.filter(|it| it.1 != State::Changed).min_by_key(|it| it.1 != State::Applied))
    }
}

/// Whether a search of a directory tree should keep out of `directory`, whose files would all look like the quarry.
pub(crate) fn looks_like_a_bundle(directory: &Path) -> bool {
    directory.join(Manifest::NAME).is_file() && directory.join(ORIGINALS).is_dir() && directory.join(ROOT).is_dir()
}

/// The place of an absolute `path` in a tree that stands for the root.
pub(crate) fn under(tree: &Path, path: &Path) -> PathBuf {
    tree.join(path.strip_prefix("/").unwrap_or(path))
}

fn copy_checked(path: &Path, expected: &Fingerprint, out: impl Write) -> Result<()> {
    let damaged = || format!("{}: the bundle is damaged; tune again", path.display());
    let source = open_regular(path).with_context(damaged)?;
    ensure!(Fingerprint::copying(source, out)? == *expected, "{}: the file differs from its manifest", damaged());
    Ok(())
}
