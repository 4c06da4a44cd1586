//! Walks and copies directory trees. Symbolic links are never followed, so nothing leads out of a tree.

use std::collections::BTreeMap;
use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use crate::attributes;
use crate::bundle::looks_like_a_bundle;
use crate::links::identity;

/// Visits the regular files under `top`, in order, but not those of bundles. Returns the directories that are closed to
/// this user.
pub(crate) fn for_each_file(
    top: &Path,
    mut visit: impl FnMut(PathBuf, Metadata) -> Result<()>,
) -> Result<Vec<PathBuf>> {
    let (mut pending, mut closed) = (vec![top.to_owned()], Vec::new());
    while let Some(path) = pending.pop() {
        // Files come and go in a live system.
        let Ok(file) = fs::symlink_metadata(&path) else { continue };
        if file.is_file() {
            visit(path, file)?;
        } else if file.is_dir() && !looks_like_a_bundle(&path) {
            match list(&path) {
                Ok(entries) => pending.extend(entries.into_iter().rev()),
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => closed.push(path),
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => return Err(error).with_context(|| format!("{}: cannot list it", path.display())),
            }
        }
    }
    Ok(closed)
}

fn list(directory: &Path) -> io::Result<Vec<PathBuf>> {
    let mut entries = fs::read_dir(directory)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    entries.sort();
    Ok(entries)
}

/// Copies a tree with its links and attributes.
#[derive(Default)]
pub(crate) struct Copier {
    /// The first copy of each file that has hard links.
    copies: BTreeMap<(u64, u64), PathBuf>,
    /// Directories get their attributes last, since those may close them to writing.
    directories: Vec<(PathBuf, PathBuf)>,
}

impl Copier {
    /// `to` is an empty directory.
    pub fn copy_contents(&mut self, from: &Path, to: &Path) -> Result<()> {
        for entry in list(from).with_context(|| format!("{}: cannot list it", from.display()))? {
            let copy = to.join(entry.file_name().unwrap_or_default());
            if fs::symlink_metadata(&entry)?.is_dir() {
                fs::create_dir(&copy)?;
                self.copy_contents(&entry, &copy)?;
            } else {
                self.copy_file(&entry, &copy).with_context(|| format!("{}: cannot copy it", entry.display()))?;
            }
        }
        self.directories.push((from.into(), to.into()));
        Ok(())
    }

    fn copy_file(&mut self, from: &Path, to: &Path) -> Result<()> {
        let file = fs::symlink_metadata(from)?;
        if let Some(first) = self.copies.get(&identity(&file)) {
            return Ok(fs::hard_link(first, to)?);
        }
        if file.is_symlink() {
            symlink(fs::read_link(from)?, to)?;
            _ = std::os::unix::fs::lchown(to, Some(file.uid()), Some(file.gid()));
        } else if file.is_file() {
            io::copy(&mut File::open(from)?, &mut File::create_new(to)?)?;
            copy_attributes(from, to)?;
        } else {
            bail!("it is a device, a socket or a pipe; copy the directory yourself, and apply to the copy");
        }
        self.copies.extend((file.nlink() > 1).then(|| (identity(&file), to.into())));
        Ok(())
    }

    pub fn finish(self) -> Result<()> {
        self.directories.iter().try_for_each(|(from, to)| copy_attributes(from, to))
    }
}

/// As with `cp -a`, a copy of someone else's file becomes the user's own, without set-id bits.
fn copy_attributes(from: &Path, to: &Path) -> Result<()> {
    let (model, copy) = (File::open(from)?, File::open(to)?);
    if attributes::copy(&model, &copy).is_err() {
        copy.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(model.metadata()?.mode() & 0o1777))?;
    }
    Ok(())
}
