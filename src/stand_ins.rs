//! Puts files in the places of others, for one command.

use std::os::unix::fs::{DirEntryExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use hotfold_bundle::{Bundle, Entry, State};
use hotfold_process::{Overlay, StandIn};

use crate::Progress;
use crate::survey::printable;

/// Each pair is a path, and the file that is to be found there and at its hard links in the same directory.
pub(crate) fn overlay(pairs: impl IntoIterator<Item = (PathBuf, PathBuf)>) -> Result<Overlay> {
    let mut stand_ins = Vec::<StandIn>::new();
    for (path, file) in pairs {
        check_can_run(&file)?;
        stand_ins.extend(neighbouring_links(&path).into_iter().map(|path| StandIn { path, file: file.clone() }));
        stand_ins.push(StandIn { path, file });
    }
    stand_ins.sort_by(|a, b| a.path.cmp(&b.path));
    stand_ins.dedup_by(|a, b| a.path == b.path);
    Overlay::new(stand_ins).context("cannot put files in the originals' places for one command")
}

pub(crate) fn check_can_run(path: &Path) -> Result<()> {
    /// Linux's `ST_NOEXEC`. Stand-ins work on no other system.
    const NOEXEC: u64 = 8;
    let is_forbidden = rustix::fs::statvfs(path).is_ok_and(|status| status.f_flag.bits() & NOEXEC != 0);
    ensure!(!is_forbidden, "{}: programs cannot run from this file system, which is mounted noexec", path.display());
    Ok(())
}

fn neighbouring_links(path: &Path) -> Vec<PathBuf> {
    let Some(file) = path.metadata().ok().filter(|file| file.nlink() > 1) else { return Vec::new() };
    let entries = path.parent().and_then(|directory| directory.read_dir().ok()).into_iter().flatten().flatten();
    let links =
        entries.filter(|entry| entry.ino() == file.ino() && entry.metadata().is_ok_and(|it| it.dev() == file.dev()));
    links.map(|entry| entry.path()).collect()
}

/// The entries whose tuned files fit this machine, with the state of each. Warns of the others.
pub(crate) fn usable<'a>(bundle: &'a Bundle, progress: &dyn Progress) -> Result<Vec<(&'a Entry, State)>> {
    let mut usable = Vec::new();
    for entry in bundle.files() {
        let path = printable(&entry.path);
        match bundle.state(entry)? {
            State::Changed => progress.warn(&format!("{path} has changed since it was tuned, and runs as it is")),
            State::Missing => progress.warn(&format!("{path} is missing, so its tuned file is not used")),
            state => usable.push(bundle.check_tuned(entry).map(|()| (entry, state))?),
        }
    }
    Ok(usable)
}
