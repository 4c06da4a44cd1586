//! Finds the other names of a file.
//!
//! No file system keeps a list of them, so they are searched for: in the file's own directory first, and then ever
//! further out, until the link count is reached. At worst that lists every directory of the file system once.

use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::{DirEntryExt, MetadataExt};
use std::path::{Path, PathBuf};

use crate::sidecars;

pub(crate) struct Names {
    /// The name that was given comes first.
    pub public: Vec<PathBuf>,
    /// Backups and staged names.
    pub sidecars: Vec<PathBuf>,
    /// How many lie outside the scope, or in directories that cannot be listed.
    pub unreached: u64,
}

pub(crate) fn identity(file: &Metadata) -> (u64, u64) {
    (file.dev(), file.ino())
}

pub(crate) fn are_one_file(a: &Path, b: &Path) -> bool {
    matches!([a, b].map(fs::symlink_metadata), [Ok(a), Ok(b)] if identity(&a) == identity(&b))
}

/// The names of the file at `path` that lie under `scope`. Symbolic links are not followed.
pub(crate) fn names_of(path: &Path, scope: &Path) -> io::Result<Names> {
    let (file, mut found) = (fs::symlink_metadata(path)?, vec![path.to_owned()]);
    let is_complete = |found: &Vec<_>| found.len() as u64 >= file.nlink();
    // By the real directory, or a name would be found a second time.
    let home = path.parent().unwrap_or(path).canonicalize()?;
    let (device, own_name) = (fs::metadata(&home)?.dev(), home.join(path.file_name().unwrap_or_default()));
    let is_same_device = |directory: &Path| fs::symlink_metadata(directory).is_ok_and(|it| it.dev() == device);
    let mut searched = None;
    for top in home.ancestors().take_while(|top| top.starts_with(scope) && is_same_device(top)) {
        let mut pending = vec![top.to_owned()];
        while let Some(directory) = pending.pop().filter(|_| !is_complete(&found)) {
            for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
                let name = entry.path();
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    pending.extend((Some(&*name) != searched && is_same_device(&name)).then_some(name));
                } else if entry.ino() == file.ino() && name != own_name && are_one_file(&name, path) {
                    found.push(name);
                }
            }
        }
        searched = Some(top);
    }
    found[1..].sort();
    let unreached = file.nlink().saturating_sub(found.len() as u64);
    let (sidecars, public) = found.into_iter().partition(|name| sidecars::owner_of(name).is_some());
    Ok(Names { public, sidecars, unreached })
}
