//! The places that a bundle can be installed in.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::fingerprint::open_regular;
use crate::install::{Goal, Installer, Site};
use crate::tree::{self, Copier};
use crate::{Action, Bundle, Installed, image, sidecars, wheel};

impl Bundle {
    /// Installs each tuned file at its own path, if the original is still there. With `backups`, that stays beside it.
    pub fn apply(&self, backups: bool) -> Result<Installed> {
        self.install_at_own_paths(Goal::Tuned { backups })
    }

    /// Puts the original back at each path that holds a tuned file.
    pub fn revert(&self) -> Result<Installed> {
        self.install_at_own_paths(Goal::Original)
    }

    fn install_at_own_paths(&self, goal: Goal) -> Result<Installed> {
        let sites: Vec<_> = self.files().iter().map(|entry| (entry.path.clone(), entry)).collect();
        Installer { bundle: self, scope: Path::new("/"), goal }.run(&sites)
    }
}

/// A directory tree, or an OCI image layout.
pub struct Directory(PathBuf);

impl Directory {
    pub fn open(path: &Path) -> Result<Self> {
        ensure!(path.is_dir(), "{}: not a directory", path.display());
        Ok(Self(path.canonicalize()?))
    }

    pub fn apply(&self, bundle: &Bundle, backups: bool) -> Result<Installed> {
        match image::is_layout(&self.0) {
            true => image::apply_to_layout(bundle, &self.0).with_context(|| self.0.display().to_string()),
            false => self.install(bundle, Goal::Tuned { backups }),
        }
    }

    /// Applies the bundle to a copy, which gets the name `output` once it is whole. If the bundle is about nothing in
    /// the directory, there is no copy.
    pub fn apply_to_copy(&self, bundle: &Bundle, output: &Path) -> Result<Installed> {
        let name = output.display();
        let is_free =
            fs::symlink_metadata(output).is_err() || fs::read_dir(output).is_ok_and(|mut it| it.next().is_none());
        ensure!(is_free, "{name}: it exists already; remove it, or name another directory");
        let (cannot_write, absolute) = (|| format!("{name}: cannot write it"), std::path::absolute(output)?);
        let parent = absolute.parent().unwrap_or(&absolute).canonicalize().with_context(cannot_write)?;
        ensure!(!parent.starts_with(&self.0), "{name}: it lies inside the target; name another directory");

        let copy = tempfile::Builder::new().prefix(".hotfold-").tempdir_in(parent).with_context(cannot_write)?;
        let mut copier = Copier::default();
        copier.copy_contents(&self.0, copy.path()).with_context(cannot_write)?;
        let mut installed = Self(copy.path().into()).apply(bundle, false)?;
        if !installed.files.is_empty() {
            copier.finish().and_then(|()| Ok(fs::rename(copy.path(), output)?)).with_context(cannot_write)?;
        }
        for file in &mut installed.files {
            file.path = file.path.strip_prefix(copy.path()).map_or(file.path.clone(), |inner| output.join(inner));
        }
        Ok(installed)
    }

    pub fn revert(&self, bundle: &Bundle) -> Result<Installed> {
        ensure!(
            !image::is_layout(&self.0),
            "{}: an image cannot be reverted; use the one it was made from",
            self.0.display()
        );
        self.install(bundle, Goal::Original)
    }

    fn install(&self, bundle: &Bundle, goal: Goal) -> Result<Installed> {
        let (mut sites, mut unread) = (BTreeMap::new(), Vec::new());
        let closed = tree::for_each_file(&self.0, |path, file| {
            match (bundle.recognise(file.len(), || open_regular(&path)), sidecars::owner_of(&path)) {
                (Ok(None), _) => {}
                (Ok(Some((entry, _))), None) => _ = sites.insert(path, entry),
                // The file itself may have been upgraded, and then only its sidecar tells that there is work here.
                (Ok(Some((entry, _))), Some(owner)) => _ = sites.entry(owner).or_insert(entry),
                (Err(error), _) if error.kind() == io::ErrorKind::PermissionDenied => unread.push(path),
                (Err(error), _) => return Err(error).with_context(|| format!("{}: cannot read it", path.display())),
            }
            Ok(())
        })?;
        let sites: Vec<Site> = sites.into_iter().collect();
        let mut installed = Installer { bundle, scope: &self.0, goal }.run(&sites)?;
        // In a target, only originals are sought. What has become of a file with a stale backup matters to `revert`.
        installed
            .files
            .retain(|file| goal == Goal::Original || matches!(file.action, Action::Replaced | Action::Unneeded));
        if let Some(first) = unread.first().or(closed.first()) {
            let count = unread.len() + closed.len();
            installed.warnings.push(format!("{count} places could not be searched, such as {}", first.display()));
        }
        Ok(installed)
    }
}

/// A wheel, or an image in a tar file: from `docker save`, or an OCI archive.
pub struct Archive {
    path: PathBuf,
    file: File,
}

impl Archive {
    pub fn open(path: &Path) -> Result<Self> {
        let file = open_regular(path).with_context(|| format!("{}: cannot read it", path.display()))?;
        Ok(Self { path: path.into(), file })
    }

    /// Writes the archive with the bundle applied. Its entries are never unpacked, whatever their names.
    pub fn apply(mut self, bundle: &Bundle, out: &mut (impl Write + Seek)) -> Result<Installed> {
        let mut magic = [0; 2];
        let is_zip = self.file.read_exact(&mut magic).is_ok() && magic == *b"PK";
        self.file.rewind()?;
        let applied =
            if is_zip { wheel::apply(bundle, self.file, out) } else { image::apply_to_archive(bundle, self.file, out) };
        applied.with_context(|| self.path.display().to_string())
    }
}
