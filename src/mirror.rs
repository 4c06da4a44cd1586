//! A stand-in for a file's place in the file system, so that a copy of it finds what the original finds beside it.

use std::ffi::OsStr;
use std::io;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

/// Under `root`, makes the directories that lead to `file`, with a link for everything else in them. Returns the path
/// at which the copy belongs. It has the base name of `file`, and every other name of `file` in that directory leads to
/// it too, as a library's `SONAME` does.
pub(crate) fn build(root: &Path, file: &Path) -> io::Result<PathBuf> {
    let real = file.canonicalize()?;
    let name = file.file_name().or(real.file_name()).unwrap_or_default();
    let (mut original, mut mirror) = (PathBuf::from("/"), root.to_path_buf());
    for step in real.parent().into_iter().flat_map(Path::iter).skip(1) {
        link_entries(&original, &mirror, step, |entry| entry)?;
        original.push(step);
        mirror.push(step);
    }
    let is_the_file = |entry: &Path| entry.canonicalize().is_ok_and(|target| target == real);
    link_entries(&original, &mirror, name, |entry| if is_the_file(&entry) { name.into() } else { entry })?;
    Ok(mirror.join(name))
}

/// A directory that can be entered but not listed gets no links.
fn link_entries(original: &Path, mirror: &Path, except: &OsStr, target: impl Fn(PathBuf) -> PathBuf) -> io::Result<()> {
    std::fs::create_dir(mirror)?;
    let entries = std::fs::read_dir(original).into_iter().flatten().flatten();
    entries
        .filter(|entry| entry.file_name() != except)
        .try_for_each(|entry| symlink(target(entry.path()), mirror.join(entry.file_name())))
}
