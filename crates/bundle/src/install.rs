//! Replaces files in a live file system, so that a kill or a full disk at any point does no harm.
//!
//! No file is ever written in place, and there is no journal: the directories themselves hold all the state.
//!
//! 1. *Stage.* The new content gets the old file's attributes and a hidden name beside each name of the old file. All
//!    files are staged before any is replaced, so a full disk or a missing right changes nothing.
//! 2. *Commit.* Each hidden name is renamed over its file.
//!
//! A run that is cut off between two renames leaves the hard links of one file split in two. But a staged name then
//! remains, and leads to the names that were replaced. So every run starts by rolling those back.
//!
//! An original stays beside its path as a hard link. Reverting moves that back, and so needs no free space. Without a
//! backup, the bundle's copy is staged like a tuned file.

use std::collections::BTreeSet;
use std::fs::{self, File, Metadata, TryLockError};
use std::io::{self, Read, Seek};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use crate::links::{are_one_file, identity, names_of};
use crate::sidecars::{backup_of, is_staged, staged_for};
use crate::{Action, Bundle, Entry, Installed, State, attributes};

/// A path at which the original of an entry is expected, or a tuned form of it.
pub(crate) type Site<'a> = (PathBuf, &'a Entry);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Goal {
    Tuned { backups: bool },
    Original,
}

pub(crate) struct Installer<'a> {
    pub bundle: &'a Bundle,
    /// No name outside this canonical directory is touched.
    pub scope: &'a Path,
    pub goal: Goal,
}

/// A file that is to be replaced under all its names.
struct Swap<'a> {
    entry: &'a Entry,
    state: State,
    /// Locked against another hotfold.
    old: File,
    /// From before its content was recognised.
    seen: Metadata,
    names: Vec<PathBuf>,
}

impl Installer<'_> {
    pub fn run(&self, sites: &[Site]) -> Result<Installed> {
        sites.iter().try_for_each(|site| self.roll_back(site))?;
        let mut installed = Installed::default();
        let swaps = self.plan(sites, &mut installed)?;
        let staged = swaps.iter().try_for_each(|swap| self.stage(swap).map_err(|error| explain(error, swap)));
        let done = staged.context("nothing was changed").and_then(|()| {
            let committed = swaps.iter().try_for_each(|swap| commit(swap).map_err(|error| explain(error, swap)));
            committed.context("some files may have been replaced, as `hotfold status` shows")
        });

        let swapped: Vec<Site> =
            swaps.into_iter().flat_map(|swap| swap.names.into_iter().map(move |name| (name, swap.entry))).collect();
        if done.is_err() {
            swapped.iter().for_each(|site| _ = self.roll_back(site));
        }
        sites.iter().chain(&swapped).for_each(|site| self.remove_needless_backup(site));
        done.map(|()| installed)
    }

    fn plan<'s>(&self, sites: &[Site<'s>], installed: &mut Installed) -> Result<Vec<Swap<'s>>> {
        let (mut swaps, mut planned) = (Vec::new(), BTreeSet::new());
        for &(ref path, entry) in sites {
            let seen = fs::symlink_metadata(path);
            if seen.as_ref().is_ok_and(|seen| planned.contains(&identity(seen))) {
                continue;
            }
            match (entry.state_at(path)?, self.goal) {
                (State::Changed, _) => installed.note(path, Action::Changed),
                (State::Missing, _) => installed.note(path, Action::Missing),
                (State::Original, Goal::Original) | (State::Applied, Goal::Tuned { .. }) => {
                    installed.note(path, Action::Unneeded)
                }
                (state, _) => {
                    let (seen, old, names) = (seen?, lock(path)?, names_of(path, self.scope)?);
                    ensure!(is_elf(&old), "{}: the manifest names it, but it is not a program", path.display());
                    if names.unreached > 0 {
                        installed.warnings.push(format!(
                            "{}: {} of its hard links cannot be found under {}, and stay as they are",
                            path.display(),
                            names.unreached,
                            self.scope.display()
                        ));
                    }
                    names.public.iter().for_each(|name| installed.note(name, Action::Replaced));
                    planned.insert(identity(&seen));
                    swaps.extend((!names.public.is_empty()).then_some(Swap {
                        entry,
                        state,
                        old,
                        seen,
                        names: names.public,
                    }));
                }
            }
        }
        Ok(swaps)
    }

    fn stage(&self, swap: &Swap) -> Result<()> {
        let (path, staged) = (&swap.names[0], staged_for(&swap.names[0]));
        if self.goal != Goal::Original || stage_backup(swap, &staged).is_none() {
            let mut new = File::options().read(true).write(true).create_new(true).mode(0o600).open(&staged)?;
            match self.goal {
                Goal::Tuned { .. } => self.bundle.copy_tuned(swap.entry, &new)?,
                Goal::Original => self.bundle.copy_original(swap.entry, &new)?,
            }
            new.rewind()?;
            ensure!(is_elf(&new), "the bundle's file for it is not a program");
            attributes::copy(&swap.old, &new)?;
            new.sync_all()?;
        }
        for name in &swap.names[1..] {
            link_over(&staged, &staged_for(name)).with_context(|| format!("its hard link {}", name.display()))?;
        }
        // A set-uid backup would keep a security hole open after the upgrade that closes it.
        if swap.state == State::Original
            && self.goal == (Goal::Tuned { backups: true })
            && !attributes::lends_rights(&swap.old)?
        {
            // Not every file system has hard links.
            _ = link_over(path, &backup_of(path));
        }
        Ok(())
    }

    /// Undoes what a run that was cut off did to the file at a site and to its hard links.
    fn roll_back(&self, (path, entry): &Site) -> Result<()> {
        let staged = staged_for(path);
        let Ok(found) = fs::symlink_metadata(&staged) else { return Ok(()) };
        let _lock = path.is_file().then(|| lock(path)).transpose()?;
        let is_known = |path| entry.state_at(path).is_ok_and(|state| !matches!(state, State::Changed | State::Missing));
        let roll_back = || {
            if found.nlink() > 1 && is_known(&staged) {
                let names = names_of(&staged, self.scope)?;
                if is_known(path) {
                    for name in names.public.iter().filter(|name| !are_one_file(name, path)) {
                        link_over(path, &staged_for(name))?;
                        fs::rename(staged_for(name), name)?;
                    }
                }
                names.sidecars.iter().skip(1).filter(|name| is_staged(name)).try_for_each(|name| remove(name))?;
            }
            remove(&staged)
        };
        roll_back().with_context(|| format!("{}: cannot clear up after a run that was cut off", staged.display()))
    }

    /// A backup is needed while a tuned file stands in its place. One with other content is another bundle's.
    fn remove_needless_backup(&self, (path, entry): &Site) {
        let backup = backup_of(path);
        let is_needless = || match entry.state_at(path) {
            Ok(State::Original) => true,
            Ok(State::Changed | State::Missing) => self.goal == Goal::Original,
            _ => false,
        };
        if entry.original.matches_file(&backup) && is_needless() {
            _ = fs::remove_file(backup);
        }
    }
}

/// Stages the original's own inode, with whatever has been done to the attributes since. The backup is moved only if
/// there is no room even for a link, since a roll-back would then lose it.
fn stage_backup(swap: &Swap, staged: &Path) -> Option<()> {
    let backup = swap.names.iter().map(|name| backup_of(name)).find(|it| swap.entry.original.matches_file(it))?;
    attributes::copy(&swap.old, &File::open(&backup).ok()?).ok()?;
    fs::hard_link(&backup, staged).or_else(|_| fs::rename(&backup, staged)).ok()
}

/// The first name goes last: while its staged name is there, a roll-back finds the others.
fn commit(swap: &Swap) -> Result<()> {
    let version = |file: &Metadata| (file.len(), file.mtime(), file.mtime_nsec());
    for name in swap.names.iter().rev() {
        let now = fs::symlink_metadata(name)?;
        // Making the backup copies a file up in an overlay, which may give it another inode.
        let is_same_file = identity(&now) == identity(&swap.seen) || are_one_file(name, &backup_of(name));
        ensure!(is_same_file && version(&now) == version(&swap.seen), "it was changed meanwhile");
        fs::rename(staged_for(name), name)?;
    }
    // Some file systems cannot flush a directory. The file is whole either way.
    _ = swap.names[0].parent().map(|directory| File::open(directory)?.sync_all());
    Ok(())
}

fn explain(error: anyhow::Error, swap: &Swap) -> anyhow::Error {
    let way_out = match error.root_cause().downcast_ref::<io::Error>().map(io::Error::kind) {
        Some(io::ErrorKind::PermissionDenied) => "; try as root",
        Some(io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded) => "; free some space",
        _ => "",
    };
    anyhow::anyhow!("{}: cannot replace it: {error:#}{way_out}", swap.names[0].display())
}

fn lock(path: &Path) -> Result<File> {
    let file = File::open(path).with_context(|| format!("{}: cannot read it", path.display()))?;
    if let Err(TryLockError::WouldBlock) = file.try_lock() {
        bail!("{}: another hotfold is replacing it; wait for that to end", path.display());
    }
    Ok(file)
}

/// Whatever a manifest says, only programs and libraries are replaced.
fn is_elf(mut file: &File) -> bool {
    let mut magic = [0; 4];
    file.read_exact(&mut magic).is_ok() && magic == *b"\x7fELF"
}

fn link_over(file: &Path, name: &Path) -> io::Result<()> {
    remove(name).and_then(|()| fs::hard_link(file, name))
}

fn remove(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed,
    }
}
