//! Stand-ins for files' places in the file system, so that copies find what their originals find beside them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::Permissions;
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tempfile::TempDir;

/// A temporary directory that other users can enter, since a command may run as one, as a server does.
pub(crate) fn scratch() -> Result<TempDir> {
    let made = tempfile::Builder::new().prefix("hotfold-").tempdir().and_then(|scratch| {
        std::fs::set_permissions(&scratch, Permissions::from_mode(0o711))?;
        Ok(scratch)
    });
    made.with_context(|| cannot_write(&std::env::temp_dir()))
}

/// Makes a directory that other users can enter, in the scratch space. Returns its canonical path.
pub(crate) fn open_directory(path: &Path) -> Result<PathBuf> {
    let made = std::fs::create_dir(path).and_then(|()| std::fs::set_permissions(path, Permissions::from_mode(0o711)));
    made.and_then(|()| path.canonicalize()).with_context(|| cannot_write(path))
}

pub(crate) fn cannot_write(directory: &Path) -> String {
    format!("{}: cannot write there; point TMPDIR elsewhere", directory.display())
}

/// Under `root`, makes the directories that lead to `files`, with a link for everything else in them. Returns the
/// paths at which the copies belong. Each has the base name of its file, and every other name of that file in those
/// directories leads to it too, as a library's `SONAME` does.
pub(crate) fn build(root: &Path, files: &[&Path]) -> io::Result<Vec<PathBuf>> {
    let mirrored = |path: &Path| root.join(path.strip_prefix("/").unwrap_or(path));
    let reals = files.iter().map(|file| file.canonicalize()).collect::<io::Result<Vec<_>>>()?;
    let place = |(real, file): (&PathBuf, &&Path)| mirrored(&real.with_file_name(file.file_name().unwrap_or_default()));
    let places: Vec<_> = reals.iter().zip(files).map(place).collect();
    let copies: BTreeMap<_, _> = reals.iter().zip(&places).collect();
    let directories: BTreeSet<_> = reals.iter().flat_map(|real| real.ancestors().skip(1)).collect();

    for &directory in &directories {
        std::fs::create_dir(mirrored(directory))?;
        // A directory that can be entered but not listed gets no links.
        for entry in std::fs::read_dir(directory).into_iter().flatten().flatten() {
            let (original, link) = (entry.path(), mirrored(&entry.path()));
            if directories.contains(original.as_path()) || places.contains(&link) {
                continue;
            }
            let is_link = entry.file_type().is_ok_and(|kind| kind.is_symlink());
            let real = is_link.then(|| original.canonicalize().ok()).flatten().unwrap_or_else(|| original.clone());
            match copies.get(&real) {
                Some(copy) => symlink(copy, link)?,
                None if directories.contains(real.as_path()) => symlink(mirrored(&real), link)?,
                None => symlink(original, link)?,
            }
        }
    }
    Ok(places)
}
