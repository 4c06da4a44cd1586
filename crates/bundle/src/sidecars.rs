//! The hidden names that installing uses beside a file. They follow from its own, so a later run finds them.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use hotfold_base::hex;
use sha2::{Digest, Sha256};

const BACKUP: &str = ".hotfold-backup";
const STAGED: &str = ".hotfold-staged";
/// A longer name would pass the usual limit of 255 bytes with a suffix.
const LONGEST_NAME: usize = 230;

/// Where the original of an applied file waits.
pub fn backup_of(path: &Path) -> PathBuf {
    beside(path, BACKUP)
}

/// Where the next content of a file waits.
pub(crate) fn staged_for(path: &Path) -> PathBuf {
    beside(path, STAGED)
}

pub(crate) fn is_staged(path: &Path) -> bool {
    owner_of(path).is_some_and(|owner| staged_for(&owner) == path)
}

/// The file that `path` is a backup or the staged content of, if it is either.
pub(crate) fn owner_of(path: &Path) -> Option<PathBuf> {
    let name = path.file_name()?.as_bytes().strip_prefix(b".")?;
    let name = [BACKUP, STAGED].iter().find_map(|suffix| name.strip_suffix(suffix.as_bytes()))?;
    (!matches!(name, b"" | b"." | b"..")).then(|| path.with_file_name(OsStr::from_bytes(name)))
}

fn beside(path: &Path, suffix: &str) -> PathBuf {
    let name = path.file_name().unwrap_or_default();
    let name = if name.len() > LONGEST_NAME { hex(&Sha256::digest(name.as_bytes())).into() } else { name.to_owned() };
    path.with_file_name(OsString::from_iter([".".as_ref(), &*name, suffix.as_ref()]))
}
