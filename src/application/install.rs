use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use hotfold_bundle::{Action, Archive, Bundle, Directory, Installed};

use crate::Progress;
use crate::attributes::Attributes;
use crate::files::check_output;
use crate::pending::Pending;

/// Installs the tuned files of a bundle over their originals. A file that has changed is left alone.
#[derive(Clone, Debug, Default)]
pub struct Apply {
    pub bundle: PathBuf,
    /// A directory, a wheel, an OCI layout or an image archive, in which the originals are found by their content.
    /// Without one, each is expected at its own path.
    pub target: Option<PathBuf>,
    /// Where to write the result, if the target is to stay as it is.
    pub output: Option<PathBuf>,
    /// Leaves no original beside its tuned file. [`Revert`] then needs room for the bundle's copies.
    pub no_backup: bool,
}

/// Puts the originals back wherever [`Apply`] has put tuned files. A file that has changed since is left alone.
#[derive(Clone, Debug, Default)]
pub struct Revert {
    pub bundle: PathBuf,
    /// The directory that the bundle was applied to, if any.
    pub target: Option<PathBuf>,
}

impl Apply {
    /// Fails if a target holds none of the bundle's files.
    pub fn run(&self, progress: &dyn Progress) -> Result<Installed> {
        ensure!(self.target.is_some() || self.output.is_none(), "an output needs a target");
        let bundle = Bundle::open(&self.bundle)?;
        progress.phase("apply");
        let installed = match (&self.target, &self.output) {
            (None, _) => bundle.apply(!self.no_backup)?,
            (Some(target), output) if !target.is_dir() => {
                to_archive(&bundle, target, output.as_ref().unwrap_or(target))?
            }
            (Some(target), None) => Directory::open(target)?.apply(&bundle, !self.no_backup)?,
            (Some(target), Some(output)) => Directory::open(target)?.apply_to_copy(&bundle, output)?,
        };
        installed.warnings.iter().for_each(|warning| progress.warn(warning));
        self.target.iter().try_for_each(|target| check_found(&installed, target))?;
        Ok(installed)
    }
}

impl Revert {
    pub fn run(&self, progress: &dyn Progress) -> Result<Installed> {
        let bundle = Bundle::open(&self.bundle)?;
        progress.phase("revert");
        let installed = match &self.target {
            None => bundle.revert()?,
            Some(target) => Directory::open(target).context("only a directory can be reverted")?.revert(&bundle)?,
        };
        installed.warnings.iter().for_each(|warning| progress.warn(warning));
        Ok(installed)
    }
}

fn to_archive(bundle: &Bundle, target: &Path, output: &Path) -> Result<Installed> {
    let archive = Archive::open(target)?;
    check_output(output)?;
    // An archive may hold secrets, so the new one is no more open than the old.
    let permissions = Attributes::permissions(&target.metadata()?);
    let mut out = Pending::holding(output, &[], &permissions)?;
    let installed = archive.apply(bundle, out.writer())?;
    check_found(&installed, target)?;
    if output != target || installed.with(Action::Replaced).next().is_some() {
        out.commit()?;
    }
    Ok(installed)
}

fn check_found(installed: &Installed, target: &Path) -> Result<()> {
    ensure!(
        installed.with(Action::Replaced).chain(installed.with(Action::Unneeded)).next().is_some(),
        "{}: it holds none of the bundle's originals, so nothing was written; tune the very files that it has",
        target.display()
    );
    Ok(())
}
