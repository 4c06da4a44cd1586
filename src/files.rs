//! Inputs are mapped and never written. Outputs appear whole or not at all.

use std::fs::{File, Metadata, Permissions};
use std::io::{self, Seek, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use hotfold_elf::Image;
use hotfold_records::Claims;
use memmap2::Mmap;
use rustix::fs::{AtFlags, CWD, linkat};
use tempfile::NamedTempFile;

pub(crate) const SET_ID_BITS: u32 = 0o6000;

pub(crate) struct Input {
    pub path: PathBuf,
    pub metadata: Metadata,
    map: Mmap,
    /// Stands in for the file's contents.
    restored: Option<Vec<u8>>,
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

    /// The program at `path`; if hotfold wrote that, the original inside it. It has the symbols of its debug file.
    pub fn original(path: &Path) -> Result<Self> {
        let mut input = Self::open(path)?;
        if input.image()?.is_kernel() {
            let way_out = "give the vmlinux that it was made from";
            let is_output = input.image()?.section(Claims::SECTION).is_some();
            ensure!(!is_output, "{}: an optimized kernel does not hold its original; {way_out}", input.name());
            return Ok(input);
        }
        if let Some(debug_file) = crate::debug::find_file(&input.image()?, path) {
            input.restored = crate::debug::with_symbols(&input.image()?, &debug_file).with_context(|| input.name())?;
            input.debug_file = Some(debug_file.into());
        }
        let restored = hotfold_restore::original(&input.image()?).with_context(|| input.name())?;
        Ok(Self { restored: restored.or(input.restored), ..input })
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

    /// For the front of a message.
    pub fn name(&self) -> String {
        self.path.display().to_string()
    }
}

/// The directory that a file with this path is in.
pub(crate) fn directory_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Fails early, before any long work, if `path` plainly cannot be written.
pub(crate) fn check_output(path: &Path) -> Result<()> {
    if std::fs::metadata(path).is_ok_and(|metadata| !metadata.is_file()) {
        bail!("{}: not a regular file; name a file for the output", path.display());
    }
    tempfile::tempfile_in(directory_of(&behind_links(path))).map(drop).with_context(|| cannot_write(path))
}

/// Writes a file with the mode of `model`.
pub(crate) fn write_atomically(path: &Path, bytes: &[u8], model: &Metadata) -> Result<()> {
    Staged::write(path, bytes, model)?.commit()
}

/// A file that is written, and lacks only its name. Until then it has none at all, so not even a kill leaves it behind.
pub(crate) struct Staged<'a> {
    path: &'a Path,
    model: &'a Metadata,
    file: File,
}

impl<'a> Staged<'a> {
    pub fn write(path: &'a Path, bytes: &[u8], model: &'a Metadata) -> Result<Self> {
        let file = tempfile::tempfile_in(directory_of(&behind_links(path)));
        let file = file.and_then(|mut file| file.write_all(bytes).map(|()| file));
        Ok(Self { path, model, file: file.with_context(|| cannot_write(path))? })
    }

    /// A set-id bit lends out its owner's rights, so it goes only with that owner.
    pub fn commit(self) -> Result<()> {
        let (mode, Self { path, model, file }) = (self.model.mode(), self);
        let file = named(file, directory_of(&behind_links(path))).with_context(|| cannot_write(path))?;
        let may_lend = mode & SET_ID_BITS != 0 && fchown(&file, Some(model.uid()), Some(model.gid())).is_ok();
        let permissions = Permissions::from_mode(if may_lend { mode } else { mode & !SET_ID_BITS });
        file.as_file().set_permissions(permissions).with_context(|| cannot_write(path))?;
        file.persist(behind_links(path)).map(drop).map_err(|failure| failure.error).with_context(|| cannot_write(path))
    }
}

/// Gives a nameless file a temporary name. Where the system cannot do that, it is copied.
fn named(mut file: File, directory: &Path) -> io::Result<NamedTempFile> {
    let (mut builder, descriptor) = (tempfile::Builder::new(), format!("/proc/self/fd/{}", file.as_raw_fd()));
    let link = |path: &Path| linkat(CWD, &descriptor, CWD, path, AtFlags::SYMLINK_FOLLOW).map_err(io::Error::from);
    if let Ok(linked) = builder.prefix(".hotfold-").make_in(directory, link) {
        return Ok(NamedTempFile::from_parts(file, linked.into_temp_path()));
    }
    let mut copy = builder.tempfile_in(directory)?;
    file.rewind()?;
    io::copy(&mut file, copy.as_file_mut()).map(|_| copy)
}

/// A library is mostly named through a link, and its other names must lead to the new file too.
fn behind_links(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| path.into())
}

pub(crate) fn cannot_write(path: &Path) -> String {
    format!("{}: cannot write it", path.display())
}
