//! The writer of every output file. An output appears whole or not at all.

use std::fs::{File, Permissions};
use std::io::{self, BufWriter, Seek, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, bail};
use rustix::fs::{AtFlags, CWD, linkat};
use tempfile::NamedTempFile;

use crate::attributes::Attributes;
use crate::files::{behind_links, cannot_write, directory_of, is_same_file, nameless_file_for};

/// A file that is being written. It has no name until it is finished, so not even a kill leaves it behind.
pub(crate) struct Pending<'a> {
    path: &'a Path,
    file: BufWriter<File>,
    /// Without these, the umask decides the mode.
    attributes: Option<&'a Attributes>,
}

impl<'a> Pending<'a> {
    /// Fails if writing `path` would replace `program`.
    pub fn check_spares(path: &Path, program: &Path) -> Result<()> {
        if is_same_file(path, program) {
            bail!("{}: that is the program itself; name another file for the profile", path.display());
        }
        Ok(())
    }

    /// An empty data file.
    pub fn create(path: &'a Path) -> Result<Self> {
        Ok(Self { path, file: BufWriter::new(nameless_file_for(path)?), attributes: None })
    }

    /// A file that holds `bytes`, and will get as many of `attributes` as the user may give it.
    pub fn holding(path: &'a Path, bytes: &[u8], attributes: &'a Attributes) -> Result<Self> {
        let mut pending = Self { attributes: Some(attributes), ..Self::create(path)? };
        pending.file.write_all(bytes).with_context(|| cannot_write(path))?;
        Ok(pending)
    }

    pub fn writer(&mut self) -> &mut (impl Write + Seek + use<>) {
        &mut self.file
    }

    /// Gives the file its name, if it was `written` without an error, and returns its size.
    pub fn finish(self, written: io::Result<()>) -> Result<u64> {
        written.with_context(|| cannot_write(self.path))?;
        self.commit()
    }

    /// Gives the file its name, and returns its size.
    pub fn commit(self) -> Result<u64> {
        let target = behind_links(self.path);
        let committed = || -> io::Result<u64> {
            let file = named(self.file.into_inner()?, directory_of(&target))?;
            self.attributes.map(|attributes| attributes.give_to(file.as_file())).transpose()?;
            Ok(file.persist(&target)?.metadata()?.len())
        };
        committed().with_context(|| cannot_write(self.path))
    }
}

/// Gives a nameless file a temporary name. Where the system cannot do that, it is copied.
fn named(mut file: File, directory: &Path) -> io::Result<NamedTempFile> {
    let (mut builder, descriptor) = (tempfile::Builder::new(), format!("/proc/self/fd/{}", file.as_raw_fd()));
    let link = |path: &Path| linkat(CWD, &descriptor, CWD, path, AtFlags::SYMLINK_FOLLOW).map_err(io::Error::from);
    if let Ok(linked) = builder.prefix(".hotfold-").make_in(directory, link) {
        return Ok(NamedTempFile::from_parts(file, linked.into_temp_path()));
    }
    let mut copy = builder.permissions(Permissions::from_mode(0o666)).tempfile_in(directory)?;
    file.rewind()?;
    io::copy(&mut file, copy.as_file_mut()).map(|_| copy)
}
