//! Whether a file on disk is the one that a recording mapped, where no build id settles it.
//!
//! An inode number alone proves little: a linker unlinks its output and gets the same number back, and `cp` overwrites
//! a file in place. So the generation must agree where both sides know it, and the file must not have changed since the
//! recording was written.

use std::fs::{File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use hotfold_formats::{Inode, SampledFile};

/// When the file of a recording was created and last written, as far as is known. A copy has later times.
#[derive(Clone, Copy, Default)]
pub(super) struct Lifetime {
    created: Option<SystemTime>,
    written: Option<SystemTime>,
}

impl Lifetime {
    pub fn of(metadata: &Metadata) -> Self {
        Self { created: metadata.created().ok(), written: metadata.modified().ok() }
    }
}

/// What the file system says of a file.
pub(super) struct OnDisk {
    /// Without links, and as the processes that use it see it.
    pub path: PathBuf,
    metadata: Metadata,
    generation: Option<u64>,
}

impl OnDisk {
    /// `path` must lead to a regular file.
    pub fn at(path: &Path) -> Option<Self> {
        let file = File::open(path).ok()?;
        let (metadata, generation) = (file.metadata().ok()?, hotfold_sampler::generation_of(&file));
        Some(Self { path: path.canonicalize().unwrap_or_else(|_| path.into()), metadata, generation })
    }

    pub fn is_at_path_of(&self, file: &SampledFile) -> bool {
        self.path == Path::new(file.plain_path())
    }

    pub fn was_mapped_as(&self, file: &SampledFile, recording: Lifetime) -> bool {
        let is_at_path = self.is_at_path_of(file);
        let is_same = match file.inode {
            None => is_at_path && !file.is_deleted(),
            Some(inode) if !self.may_be(inode) => false,
            Some(inode) if inode.generation != 0 && self.generation.is_some() => true,
            // The number of a deleted file is free for the next one, unless a process still holds the file.
            Some(_) if file.is_deleted() => self.metadata.nlink() == 0,
            // overlayfs and btrfs report another device to `stat` than in a mapping.
            Some(inode) => is_at_path || inode.device == self.device(),
        };
        // A copy can bring an old modification time along, but not an old change time. Renaming sets that too, though.
        let touched = if is_at_path { self.changed() } else { self.metadata.modified().ok() };
        is_same && recording.written.is_none_or(|written| touched.is_some_and(|touched| touched <= written))
    }

    /// Whether this file took the place of the mapped one while the recording ran. perf reads build ids at the end,
    /// and so reports this file's for the other.
    pub fn has_displaced(&self, file: &SampledFile, recording: Lifetime) -> bool {
        let during = recording.created.zip(recording.written).map(|(created, written)| created..=written);
        let is_new = during.zip(self.changed()).is_some_and(|(during, changed)| during.contains(&changed));
        is_new && self.is_at_path_of(file) && file.inode.is_some_and(|inode| !self.may_be(inode))
    }

    fn may_be(&self, inode: Inode) -> bool {
        let is_same_generation = inode.generation == 0 || self.generation.is_none_or(|own| own == inode.generation);
        inode.number == self.metadata.ino() && is_same_generation
    }

    fn device(&self) -> (u32, u32) {
        let device = self.metadata.dev() as rustix::fs::Dev;
        (rustix::fs::major(device), rustix::fs::minor(device))
    }

    fn changed(&self) -> Option<SystemTime> {
        let (seconds, nanoseconds) = (self.metadata.ctime().try_into().ok()?, self.metadata.ctime_nsec() as u32);
        SystemTime::UNIX_EPOCH.checked_add(Duration::new(seconds, nanoseconds))
    }
}
