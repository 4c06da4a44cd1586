//! A data file that is written bit by bit, and still appears whole or not at all.

use std::fs::Permissions;
use std::io::{self, BufWriter, Seek, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use anyhow::{Context, Result, bail};
use tempfile::NamedTempFile;

use crate::files::{cannot_write, directory_of};

pub(crate) struct Pending<'a> {
    path: &'a Path,
    file: BufWriter<NamedTempFile>,
}

impl<'a> Pending<'a> {
    /// Fails if writing `path` would replace `program`.
    pub fn check_spares(path: &Path, program: &Path) -> Result<()> {
        let inode = |path: &Path| path.metadata().ok().map(|metadata| (metadata.dev(), metadata.ino()));
        if inode(path).is_some() && inode(path) == inode(program) {
            bail!("{}: that is the program itself; name another file for the profile", path.display());
        }
        Ok(())
    }

    pub fn create(path: &'a Path) -> Result<Self> {
        let mut builder = tempfile::Builder::new();
        let file =
            builder.prefix(".hotfold-").permissions(Permissions::from_mode(0o666)).tempfile_in(directory_of(path));
        Ok(Self { path, file: BufWriter::new(file.with_context(|| cannot_write(path))?) })
    }

    pub fn writer(&mut self) -> &mut (impl Write + Seek + use<>) {
        &mut self.file
    }

    /// Gives the file its name, if it was `written` without an error, and returns its size.
    pub fn finish(self, written: io::Result<()>) -> Result<u64> {
        let finished = written.and_then(|()| Ok(self.file.into_inner()?.persist(self.path)?.metadata()?.len()));
        finished.with_context(|| cannot_write(self.path))
    }
}
