//! What the stand-ins for BOLT's tools need beyond hotfold's own commands.

mod merge;

use std::io::ErrorKind;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

pub use self::merge::MergedProfile;
use crate::files::{Input, cannot_write, check_output};
use crate::pending::Pending;

/// The names under which hotfold acts as one of BOLT's tools.
pub const NAMES: [&str; 3] = ["llvm-bolt", "perf2bolt", "merge-fdata"];

/// Makes a link to `hotfold` under each of the [`NAMES`]. Replaces older links to a hotfold, and nothing else.
pub fn install(directory: &Path, hotfold: &Path) -> Result<()> {
    std::fs::create_dir_all(directory).with_context(|| cannot_write(directory))?;
    let links = NAMES.map(|name| directory.join(name));
    let is_a_shim = |link: &Path| link.read_link().is_ok_and(|target| target.file_name() == hotfold.file_name());
    if let Some(taken) = links.iter().find(|link| link.symlink_metadata().is_ok() && !is_a_shim(link)) {
        bail!("{}: it exists and is not a shim; name another directory", taken.display());
    }
    for link in &links {
        remove_if_present(link)?;
        symlink(hotfold, link).with_context(|| cannot_write(link))?;
    }
    Ok(())
}

/// Clears the path at which a build looks for the profile that BOLT would write to `file`, and returns it.
///
/// With `append_pid` that is `FILE.NUMBER.fdata`. All processes add to one counts file, so the number is not a process
/// id. It comes from the program, and so keeps programs that were given the same `file` apart.
pub fn prepare_counts(program: &Path, file: &Path, append_pid: bool) -> Result<PathBuf> {
    let program = Input::original(program)?;
    let number =
        program.image()?.identity().iter().fold(0, |number, &byte| (number * 251 + u32::from(byte)) % 4_194_301);
    let mut path = file.as_os_str().to_owned();
    if append_pid {
        path.push(format!(".{}.fdata", number + 1));
    }
    let path = PathBuf::from(path);
    // BOLT's program would overwrite it, where hotfold's would refuse another build's file.
    if path.is_file() {
        Pending::check_spares(&path, &program.path)?;
        remove_if_present(&path)?;
    }
    Ok(path)
}

/// Copies a program that there is no profile for.
pub fn copy_unchanged(input: &Path, output: &Path) -> Result<()> {
    let input = Input::open(input)?;
    input.image()?;
    check_output(output)?;
    Pending::holding(output, input.bytes(), &input.attributes())?.commit().map(drop)
}

fn remove_if_present(path: &Path) -> Result<()> {
    match std::fs::remove_file(path) {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error).with_context(|| cannot_write(path)),
        _ => Ok(()),
    }
}
