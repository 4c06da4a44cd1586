//! The other names of a file. Replacing a file by renaming would leave them with the old one.

use std::fs;
use std::os::unix::fs::{DirEntryExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::files::{behind_links, cannot_write, directory_of};

/// The names that the file at `path` has in its own directory, with `path` among them. None if it has only one anywhere.
pub(crate) fn in_directory(path: &Path) -> Vec<PathBuf> {
    let Some(file) = path.metadata().ok().filter(|file| file.nlink() > 1) else { return Vec::new() };
    let entries = path.parent().and_then(|directory| directory.read_dir().ok()).into_iter().flatten().flatten();
    let links =
        entries.filter(|entry| entry.ino() == file.ino() && entry.metadata().is_ok_and(|it| it.dev() == file.dev()));
    links.map(|entry| entry.path()).collect()
}

/// The hard links of a program that is about to be replaced.
///
/// Those beside it are the names of a multi-call program, and get the output too. One elsewhere may just as well be a
/// backup or a package manager's cache, so only the user can tell what should become of it.
pub(crate) struct OtherNames {
    output: PathBuf,
    beside: Vec<PathBuf>,
    pub warning: Option<String>,
}

impl OtherNames {
    /// The name by which the `input` was given keeps the old file, unless that is `output` itself.
    pub fn of(output: &Path, input: &Path, force: bool) -> Result<Self> {
        let (target, input) = (behind_links(output), behind_links(input));
        let [file, source] =
            [&target, &input].map(|path| path.metadata().ok().map(|it| (it.dev(), it.ino(), it.nlink())));
        let mut beside = in_directory(&target);
        beside.retain(|name| *name != target && *name != input);
        let known = 1 + beside.len() as u64 + u64::from(input != target && file == source);
        let warning = file
            .filter(|&(.., links)| links > known)
            .map(|_| format!("{}: it has hard links in other directories, which keep the old file", output.display()));
        if let Some(cause) = &warning {
            ensure!(force, "{cause}; write to another path, or give --force to leave those as they are");
        }
        Ok(Self { output: target, beside, warning })
    }

    /// Once the output is in place. Each name changes in one step.
    pub fn relink(&self) -> Result<()> {
        self.beside.iter().try_for_each(|name| {
            let link = |path: &Path| fs::hard_link(&self.output, path);
            let staged = tempfile::Builder::new().prefix(".hotfold-").make_in(directory_of(name), link);
            staged.and_then(|staged| Ok(staged.persist(name)?)).with_context(|| cannot_write(name))
        })
    }
}
