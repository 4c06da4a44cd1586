//! Reads and merges the profiles that a command is given.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use hotfold_profile::{Applied, Profile};
use hotfold_program::Program;
use hotfold_records::counts;

use crate::files::Input;

pub(crate) fn load(paths: &[PathBuf], program: &Program) -> Result<Applied> {
    let mut profile = Profile::default();
    for path in paths {
        for file in files_under(path)? {
            profile.merge(read(&Input::open(&file)?).with_context(|| file.display().to_string())?);
        }
    }
    let names = || paths.iter().map(|path| path.display().to_string()).collect::<Vec<_>>().join(", ");
    profile.apply(program).with_context(names)
}

fn read(file: &Input) -> Result<Profile> {
    match file.bytes() {
        [] => Err(hotfold_profile::Error::Empty.into()),
        bytes if bytes.starts_with(counts::MAGIC) => Ok(Profile::from_counts(bytes)?),
        _ => bail!("not a profile in any format that hotfold reads"),
    }
}

fn files_under(path: &Path) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let entries = std::fs::read_dir(path).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut files: Vec<_> = entries.with_context(|| format!("{}: cannot list it", path.display()))?;
    files.sort();
    Ok(files)
}
