//! The files that `-p` names, and their contents.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use hotfold_elf::abi;
use hotfold_formats::{Foreign, perf};
use hotfold_profile::{Error, Profile};
use hotfold_records::counts;

use super::evidence::Lifetime;
use crate::files::{Input, directory_of};

const STANDARD_INPUT: &str = "-";
/// Directories are searched this deep, which ends a loop of links.
const MAX_DEPTH: usize = 16;

pub(super) struct Source {
    path: PathBuf,
    pub weight: u64,
}

pub(super) enum Content {
    /// A counts file or a native profile, which needs no binary.
    Own(Profile),
    Foreign(Foreign),
    /// An ELF file, which should be an optimized one that remembers its counts.
    Output(PathBuf),
}

pub(super) fn list(arguments: &[PathBuf]) -> Result<Vec<Source>> {
    let mut sources = Vec::new();
    for argument in arguments {
        let (path, weight) = split_weight(argument)?;
        let mut files = Vec::new();
        collect_files(path, 0, &mut files)?;
        if files.is_empty() {
            bail!("{}: this directory is empty of profiles", path.display());
        }
        sources.extend(files.into_iter().map(|path| Source { path, weight }));
    }
    Ok(sources)
}

/// A file may have a colon in its name, so `PATH:N` has a weight only if nothing has that whole name.
fn split_weight(argument: &Path) -> Result<(&Path, u64)> {
    let bytes = argument.as_os_str().as_bytes();
    let Some(colon) = bytes.iter().rposition(|&byte| byte == b':').filter(|_| !argument.exists()) else {
        return Ok((argument, 1));
    };
    let path = Path::new(OsStr::from_bytes(&bytes[..colon]));
    match String::from_utf8_lossy(&bytes[colon + 1..]).parse() {
        _ if !path.exists() && path != STANDARD_INPUT => Ok((argument, 1)),
        Ok(weight @ 1..) => Ok((path, weight)),
        _ => bail!("{}: a weight must be a whole number from 1 up", argument.display()),
    }
}

/// Leaves out hidden files, such as those that are still being copied. A recording that is a directory counts as a file.
pub(crate) fn collect_files(path: &Path, depth: usize, files: &mut Vec<PathBuf>) -> Result<()> {
    if !path.is_dir() || perf::is_recording_directory(path) {
        files.push(path.into());
        return Ok(());
    }
    if depth == MAX_DEPTH {
        bail!("{}: directories are nested too deeply here", path.display());
    }
    let entries = std::fs::read_dir(path).and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect());
    let mut names: Vec<_> = entries.with_context(|| format!("{}: cannot list it", path.display()))?;
    names.retain(|name| !name.as_bytes().starts_with(b"."));
    names.sort();
    names.iter().try_for_each(|name| collect_files(&path.join(name), depth + 1, files))
}

impl Source {
    /// As `-p` would name it.
    pub fn argument(&self) -> PathBuf {
        let weight = if self.weight == 1 { String::new() } else { format!(":{}", self.weight) };
        std::ffi::OsString::from_iter([self.path.as_os_str(), weight.as_ref()]).into()
    }

    /// For the front of a message.
    pub fn name(&self) -> String {
        if self.path == Path::new(STANDARD_INPUT) { "standard input".into() } else { self.path.display().to_string() }
    }

    pub fn lifetime(&self) -> Lifetime {
        let path = match self.recording_directory() {
            Some(directory) => directory.join("data"),
            None if self.path == Path::new(STANDARD_INPUT) => "/dev/stdin".into(),
            None => self.path.clone(),
        };
        path.metadata().ok().filter(|metadata| metadata.is_file()).as_ref().map(Lifetime::of).unwrap_or_default()
    }

    /// The directory of `perf record --threads` that this is, or is the header of.
    fn recording_directory(&self) -> Option<&Path> {
        let directory =
            if self.path.is_file() && self.path.ends_with("data") { directory_of(&self.path) } else { &self.path };
        perf::is_recording_directory(directory).then_some(directory)
    }

    pub fn read(&self) -> Result<Content> {
        if self.path == Path::new(STANDARD_INPUT) {
            return read_stream(std::io::stdin()).with_context(|| self.name());
        }
        if let Some(directory) = self.recording_directory() {
            let recording = perf::read_directory(directory).with_context(|| self.name())?;
            return Ok(Content::Foreign(Foreign::Recording(recording)));
        }
        let mapped = Input::open(&self.path)?;
        if mapped.bytes().starts_with(&abi::ELFMAG) {
            return Ok(Content::Output(self.path.clone()));
        }
        // A counts file is large and sparse. Anything else streams, and so never occupies memory as a whole.
        let content = match mapped.bytes().starts_with(counts::MAGIC) {
            true => Profile::from_counts(mapped.bytes()).map(Content::Own).map_err(Into::into),
            false => File::open(&self.path).map_err(Into::into).and_then(read_stream),
        };
        content.with_context(|| self.name())
    }
}

fn read_stream(stream: impl std::io::Read) -> Result<Content> {
    let input = hotfold_formats::Input::new(stream)?;
    Ok(match input.head() {
        [] => return Err(Error::Empty.into()),
        head if head.starts_with(counts::MAGIC) => Content::Own(Profile::from_counts(&input.into_bytes()?)?),
        head if head.starts_with(Profile::MAGIC) => Content::Own(Profile::from_native(&input.into_bytes()?)?),
        _ => Content::Foreign(hotfold_formats::read(input)?),
    })
}
