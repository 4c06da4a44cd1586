//! Writes a bundle, perhaps over an older one.
//!
//! Files of the older bundle may be installed, and its copies of their originals may be the only ones left. So the new
//! bundle inherits what it takes to revert those. All is made in a staging directory. Originals move in first and the
//! manifest last, so that after a kill `revert` still works with whichever manifest is there.

use std::collections::BTreeSet;
use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use crate::bundle::{DEBUG, ORIGINALS, PROFILES, ROOT, under};
use crate::fingerprint::open_regular;
use crate::manifest::{Manifest, is_plain};
use crate::stamps::Stamps;
use crate::{Bundle, Entry, Fingerprint, State, Untuned, attributes};

const STAGING: &str = ".hotfold-staging";
/// Under this name the manifest waits while the other parts move in. It shows that they are a bundle's.
const NEXT_MANIFEST: &str = ".hotfold-manifest";
/// The parts that a new bundle replaces whole.
const REPLACED: [&str; 4] = [ROOT, PROFILES, DEBUG, Stamps::NAME];

/// A bundle in the making. Dropping it leaves the directory as it was.
pub struct Draft {
    directory: PathBuf,
    staging: PathBuf,
    made_directory: bool,
    previous: Option<Bundle>,
    files: Vec<Entry>,
    stamps: Stamps,
    _lock: File,
}

/// A file that has been tuned into [`Draft::workplace`].
pub struct NewFile<'a> {
    /// Each path at which the original lies, with its share of the time. The first is that of the workplace.
    pub places: &'a [(PathBuf, f64)],
    /// Where the original can be read now, and what that must be.
    pub source: &'a Path,
    pub original: &'a Fingerprint,
    /// The file whose owner, mode and attributes the tuned one gets.
    pub model: &'a Path,
    /// Another tuning of the original that is installed.
    pub installed: Option<&'a Fingerprint>,
    pub taken_branches: [f64; 2],
}

impl Draft {
    /// Fails if `directory` has files of someone else under the names that a bundle uses.
    pub fn create(directory: &Path) -> Result<Self> {
        let name = directory.display();
        let made_directory = !directory.exists();
        ensure!(made_directory || directory.is_dir(), "{name}: not a directory; a bundle needs one");
        let lock = fs::create_dir_all(directory).and_then(|()| File::open(directory));
        let lock = lock.with_context(|| cannot_write(directory))?;
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            bail!("{name}: another hotfold is writing a bundle there; wait for that to end");
        }
        let has = |part: &&str| fs::symlink_metadata(directory.join(part)).is_ok();
        let previous = has(&Manifest::NAME).then(|| Bundle::open(directory)).transpose();
        let previous = previous.with_context(|| format!("{name}: name another directory for the bundle"))?;
        if previous.is_none()
            && !has(&NEXT_MANIFEST)
            && let Some(part) = REPLACED.into_iter().chain([ORIGINALS]).find(has)
        {
            bail!("{name}: it is not a bundle, and a bundle would replace its `{part}`; name another directory");
        }
        ensure!(!directory.join(ORIGINALS).is_symlink(), "{name}: its `{ORIGINALS}` is a symbolic link; remove that");

        let (files, stamps, directory) = (Vec::new(), Stamps::default(), directory.canonicalize()?);
        let staging = directory.join(STAGING);
        let draft = Self { directory, staging, made_directory, previous, files, stamps, _lock: lock };
        _ = fs::remove_dir_all(&draft.staging);
        let made = [ROOT, ORIGINALS, PROFILES].iter().try_for_each(|part| fs::create_dir_all(draft.staging.join(part)));
        made.with_context(|| cannot_write(&draft.directory))?;
        Ok(draft)
    }

    /// The bundle that this one will replace.
    pub fn previous(&self) -> Option<&Bundle> {
        self.previous.as_ref()
    }

    /// Whether the bundle will replace the file at this canonical path.
    pub fn replaces(&self, path: &Path) -> bool {
        REPLACED.iter().any(|part| path.starts_with(self.directory.join(part)))
    }

    /// Where to write the tuned form of the file at `path`. What is written beside it counts as debug information.
    pub fn workplace(&self, path: &Path) -> Result<PathBuf> {
        ensure!(is_plain(path), "{}: the path is not absolute, or has `..` in it", path.display());
        with_directory(under(&self.staging.join(DEBUG), path)).with_context(|| cannot_write(&self.directory))
    }

    /// Where to write the profile of an original.
    pub fn profile_file(&self, original: &Fingerprint) -> PathBuf {
        self.staging.join(PROFILES).join(&original.sha256)
    }

    /// Removes what was written for a file that does not go into the bundle after all.
    pub fn discard(&self, workplace: &Path, original: &Fingerprint) {
        for suffix in ["debug", "dwp"] {
            _ = fs::remove_file(workplace.with_added_extension(suffix));
        }
        _ = fs::remove_dir_all(workplace.with_added_extension("split"));
        _ = (fs::remove_file(workplace), fs::remove_file(self.profile_file(original)));
    }

    pub fn add(&mut self, file: &NewFile) -> Result<()> {
        let workplace = self.workplace(&file.places[0].0)?;
        ensure!(file.places.iter().all(|place| is_plain(&place.0)), "a path is not absolute, or has `..` in it");
        let copied = self.copy_original(file.source, file.original).with_context(|| cannot_write(&self.directory))?;
        ensure!(copied == *file.original, "{}: it changed while it was being tuned; tune again", file.source.display());
        // Only root can give a file away. Anyone else's bundle still runs, and `apply` takes these from the target.
        _ = attributes::copy(&open_regular(file.model)?, &File::open(&workplace)?);

        let tuned = Fingerprint::of_file(&workplace)?;
        let kin = self.previous.iter().flat_map(Bundle::files).filter(|old| old.original == *file.original);
        let mut earlier: Vec<_> =
            kin.flat_map(|old| old.earlier.iter().chain([&old.tuned])).chain(file.installed).cloned().collect();
        let mut seen = BTreeSet::from([tuned.sha256.clone()]);
        earlier.retain(|content| seen.insert(content.sha256.clone()));
        for (path, share) in file.places {
            let (path, original, tuned, earlier) =
                (path.clone(), file.original.clone(), tuned.clone(), earlier.clone());
            let entry = Entry { path, share: *share, original, tuned, earlier, taken_branches: file.taken_branches };
            self.place(&workplace, entry).with_context(|| cannot_write(&self.directory))?;
        }
        Ok(fs::remove_file(workplace)?)
    }

    fn copy_original(&mut self, source: &Path, expected: &Fingerprint) -> io::Result<Fingerprint> {
        let (source, copy) =
            (open_regular(source)?, File::create(self.staging.join(ORIGINALS).join(&expected.sha256))?);
        let metadata = source.metadata()?;
        copy.set_permissions(Permissions::from_mode(metadata.mode() & 0o644 | 0o600))?;
        let copied = Fingerprint::copying(source, &copy)?;
        self.stamps.add(&metadata, &copied);
        copy.sync_all().map(|()| copied)
    }

    fn place(&mut self, tuned: &Path, entry: Entry) -> io::Result<()> {
        link_or_copy(tuned, &with_directory(under(&self.staging.join(ROOT), &entry.path))?)?;
        self.files.push(entry);
        Ok(())
    }

    /// Takes over the files of the previous bundle that are installed, and were not tuned this time.
    fn inherit(&mut self) -> Result<()> {
        let Some(previous) = self.previous.take() else { return Ok(()) };
        for old in previous.files() {
            let is_superseded = self.files.iter().any(|new| new.path == old.path);
            if !is_superseded && matches!(previous.state(old), Ok(State::Applied | State::Earlier)) {
                previous.check_tuned(old).context("revert the bundle first")?;
                self.place(&previous.tuned_file(old), Entry { share: 0.0, ..old.clone() })?;
                _ = fs::hard_link(previous.profile_file(old), self.profile_file(&old.original));
            }
        }
        Ok(())
    }

    pub fn finish(mut self, untuned: Vec<Untuned>) -> Result<Bundle> {
        self.inherit()?;
        self.files.sort_by(|a, b| b.share.total_cmp(&a.share));
        let manifest = Manifest::new(std::mem::take(&mut self.files), untuned);
        self.move_in(&manifest).with_context(|| cannot_write(&self.directory))?;
        Bundle::open(&self.directory)
    }

    fn move_in(&mut self, manifest: &Manifest) -> io::Result<()> {
        let (directory, staging) = (&self.directory, &self.staging);
        for entry in &manifest.files {
            self.stamps.add(&fs::metadata(under(&staging.join(ROOT), &entry.path))?, &entry.tuned);
        }
        self.stamps.write(&staging.join(Stamps::NAME))?;
        remove_empty_directories(&staging.join(DEBUG));
        let mut file = File::create(staging.join(Manifest::NAME))?;
        file.write_all((serde_json::to_string_pretty(manifest)? + "\n").as_bytes())?;
        file.sync_all()?;
        fs::rename(staging.join(Manifest::NAME), directory.join(NEXT_MANIFEST))?;

        let originals = directory.join(ORIGINALS);
        fs::create_dir_all(&originals)?;
        for original in fs::read_dir(staging.join(ORIGINALS))?.collect::<io::Result<Vec<_>>>()? {
            fs::rename(original.path(), originals.join(original.file_name()))?;
        }
        for part in REPLACED {
            rename_if_there(&directory.join(part), &staging.join(part).with_added_extension("old"))?;
            rename_if_there(&staging.join(part), &directory.join(part))?;
        }
        fs::rename(directory.join(NEXT_MANIFEST), directory.join(Manifest::NAME))?;
        for original in fs::read_dir(&originals)?.flatten() {
            if !manifest.files.iter().any(|entry| original.file_name() == *entry.original.sha256) {
                _ = fs::remove_file(original.path());
            }
        }
        Ok(())
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        _ = fs::remove_dir_all(&self.staging);
        if self.made_directory {
            _ = fs::remove_dir(&self.directory);
        }
    }
}

fn with_directory(path: PathBuf) -> io::Result<PathBuf> {
    path.parent().map_or(Ok(()), fs::create_dir_all).map(|()| path)
}

/// Not every file system has hard links.
fn link_or_copy(from: &Path, to: &Path) -> io::Result<()> {
    fs::hard_link(from, to).or_else(|_| fs::copy(from, to).map(drop))
}

fn rename_if_there(from: &Path, to: &Path) -> io::Result<()> {
    if fs::symlink_metadata(from).is_ok() { fs::rename(from, to) } else { Ok(()) }
}

fn remove_empty_directories(directory: &Path) {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let directories = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    directories.for_each(|entry| remove_empty_directories(&entry.path()));
    _ = fs::remove_dir(directory);
}

fn cannot_write(directory: &Path) -> String {
    format!("{}: cannot write the bundle", directory.display())
}
