//! Inputs, which are mapped and never written, and the paths of outputs.

use std::fs::{File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use hotfold_elf::Image;
use memmap2::Mmap;

use crate::attributes::Attributes;

pub(crate) struct Input {
    pub path: PathBuf,
    pub metadata: Metadata,
    map: Mmap,
    /// Stands in for the file's contents.
    pub restored: Option<Vec<u8>>,
    /// Where its debug information is, if that was split off. [`Input::original`] looks for it.
    pub debug_file: Option<Box<Input>>,
}

impl Input {
    pub fn open(path: &Path) -> Result<Self> {
        let cannot_read = || format!("{}: cannot read it", path.display());
        // Asked before opening, which would wait forever on a named pipe.
        let metadata = std::fs::metadata(path).with_context(cannot_read)?;
        if !metadata.is_file() {
            bail!("{}: not a regular file", path.display());
        }
        let file = File::open(path).with_context(cannot_read)?;
        // SAFETY: sound as long as no one else shortens or rewrites the file meanwhile, which every linker assumes of
        // its inputs too. hotfold itself replaces files only by renaming, and that leaves a mapping intact.
        #[allow(unsafe_code)]
        let map = unsafe { Mmap::map(&file) }.with_context(cannot_read)?;
        Ok(Self { path: path.into(), metadata, map, restored: None, debug_file: None })
    }

    /// The file as it is, whatever stands in for it.
    pub fn stored_bytes(&self) -> &[u8] {
        &self.map
    }

    pub fn bytes(&self) -> &[u8] {
        self.restored.as_deref().unwrap_or(&self.map)
    }

    pub fn image(&self) -> Result<Image<'_>> {
        Image::parse(self.bytes()).with_context(|| self.name())
    }

    pub fn attributes(&self) -> Attributes {
        Attributes::of(&self.path, &self.metadata)
    }

    /// For the front of a message.
    pub fn name(&self) -> String {
        self.path.display().to_string()
    }
}

/// The directory that a file with this path is in.
pub(crate) fn directory_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Whether both paths lead to one file that exists.
pub(crate) fn is_same_file(left: &Path, right: &Path) -> bool {
    let inode = |path: &Path| path.metadata().ok().map(|metadata| (metadata.dev(), metadata.ino()));
    inode(left).is_some() && inode(left) == inode(right)
}

/// Fails early, before any long work, if `path` plainly cannot be written.
pub(crate) fn check_output(path: &Path) -> Result<()> {
    if std::fs::metadata(path).is_ok_and(|metadata| !metadata.is_file()) {
        bail!("{}: not a regular file; name a file for the output", path.display());
    }
    nameless_file_for(path).map(drop)
}

/// A new file in the directory that an output at `path` goes to.
pub(crate) fn nameless_file_for(path: &Path) -> Result<File> {
    tempfile::tempfile_in(directory_of(&behind_links(path))).with_context(|| cannot_write(path))
}

/// A library is mostly named through a link, and its other names must lead to the new file too.
pub(crate) fn behind_links(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| path.into())
}

pub(crate) fn cannot_write(path: &Path) -> String {
    format!("{}: cannot write it", path.display())
}
