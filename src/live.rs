//! The counts of programs that are still running.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use hotfold_profile::{Kind, Profile};
use hotfold_records::counts::{self, CountsFile};

use crate::files::check_output;
use crate::pending::Pending;

/// The counts files to act on.
#[derive(Clone, Debug)]
pub enum LiveCounts {
    /// These files, and the counts files directly in these directories.
    Paths(Vec<PathBuf>),
    /// Those that the process with this id has mapped, which other processes may share. Needs Linux.
    Process(u32),
}

/// What some counts files held.
#[derive(Clone, Debug)]
pub struct Held {
    pub files: Vec<PathBuf>,
    /// How many functions had run.
    pub functions: usize,
    /// How many instructions they had executed.
    pub instructions: u128,
}

/// A counts file, and its contents at one moment.
struct Reading<'a> {
    path: &'a Path,
    file: File,
    bytes: Vec<u8>,
}

impl LiveCounts {
    /// Writes the counts so far as one profile. With `then_zero`, the next snapshot starts where this one ends.
    pub fn snapshot(&self, output: &Path, then_zero: bool) -> Result<Held> {
        check_output(output)?;
        let files = self.files()?;
        let is_counts_file = files.iter().any(|file| Pending::check_spares(output, file).is_err());
        ensure!(!is_counts_file, "{}: that is the counts file itself; name another file", output.display());
        let readings = Reading::take_all(&files, then_zero)?;
        let profile = merge(&readings)?;
        ensure!(profile.functions().next().is_some(), "{}: nothing has been counted yet", files[0].display());
        let mut out = Pending::create(output)?;
        let written = profile.write(&mut out.writer());
        out.finish(written)?;
        readings.iter().filter(|_| then_zero).try_for_each(Reading::cancel)?;
        Ok(Held::new(&files, &profile))
    }

    /// Discards the counts so far. The programs go on counting.
    pub fn zero(&self) -> Result<Held> {
        let files = self.files()?;
        let readings = Reading::take_all(&files, true)?;
        let profile = merge(&readings)?;
        readings.iter().try_for_each(Reading::cancel)?;
        Ok(Held::new(&files, &profile))
    }

    /// At least one, and none twice.
    fn files(&self) -> Result<Vec<PathBuf>> {
        let mut files = match self {
            Self::Paths(paths) => paths.iter().map(|path| files_at(path)).collect::<Result<Vec<_>>>()?.concat(),
            Self::Process(pid) => mapped_by(*pid)?,
        };
        ensure!(!files.is_empty(), "no counts file is named");
        files.sort_by_key(|file| inode(file));
        files.dedup_by_key(|file| inode(file));
        Ok(files)
    }
}

fn inode(path: &Path) -> Option<(u64, u64)> {
    use std::os::unix::fs::MetadataExt;
    path.metadata().ok().map(|metadata| (metadata.dev(), metadata.ino()))
}

fn files_at(path: &Path) -> Result<Vec<PathBuf>> {
    let cannot_read = || format!("{}: cannot read it", path.display());
    let files: Vec<_> = match path.metadata().with_context(cannot_read)?.is_dir() {
        true => fs::read_dir(path).with_context(cannot_read)?.flatten().map(|entry| entry.path()).collect(),
        false => vec![path.into()],
    };
    let files: Vec<_> = files.into_iter().filter(|file| may_hold_counts(file)).collect();
    ensure!(!files.is_empty(), "{}: no counts there; name the file that `hotfold instrument` printed", path.display());
    Ok(files)
}

fn mapped_by(pid: u32) -> Result<Vec<PathBuf>> {
    let maps = fs::read(format!("/proc/{pid}/maps")).with_context(|| format!("cannot look into process {pid}"))?;
    let maps = String::from_utf8_lossy(&maps);
    let shared = maps.lines().filter(|line| line.split(' ').nth(1) == Some("rw-s"));
    // Through its own root, since the process may be in a container.
    let paths = shared.filter_map(|line| Some(PathBuf::from(format!("/proc/{pid}/root{}", &line[line.find('/')?..]))));
    let files: Vec<_> = paths.filter(|path| may_hold_counts(path)).collect();
    ensure!(!files.is_empty(), "process {pid} counts into no file; it is not instrumented, or the file was removed");
    Ok(files)
}

/// A file that cannot be opened may, and gets its error later.
fn may_hold_counts(path: &Path) -> bool {
    let mut head = [0; counts::MAGIC.len()];
    let has_magic = |file: File| file.read_exact_at(&mut head, 0).is_ok() && head == *counts::MAGIC;
    path.is_file() && File::open(path).map_or(true, has_magic)
}

fn merge(readings: &[Reading]) -> Result<Profile> {
    let mut profile = Profile::default();
    for Reading { path, bytes, .. } in readings {
        profile.merge(Profile::from_counts(bytes).with_context(|| path.display().to_string())?);
    }
    Ok(profile)
}

impl Held {
    fn new(files: &[PathBuf], profile: &Profile) -> Self {
        let instructions = profile.functions().map(|function| function.weight(Kind::Counts)).sum();
        Self { files: files.into(), functions: profile.functions().count(), instructions }
    }
}

impl<'a> Reading<'a> {
    fn take_all(paths: &'a [PathBuf], to_cancel: bool) -> Result<Vec<Self>> {
        let take = |path: &'a PathBuf| {
            let (mut file, mut bytes) = (File::options().read(true).write(to_cancel).open(path)?, Vec::new());
            // Two commands must not cancel the same counts.
            if to_cancel {
                file.lock()?;
            }
            file.read_to_end(&mut bytes).map(|_| Self { path, file, bytes })
        };
        paths.iter().map(|path| take(path).with_context(|| format!("{}: cannot use it", path.display()))).collect()
    }

    fn cancel(&self) -> Result<()> {
        self.try_to_cancel().with_context(|| format!("{}: cannot zero its counts", self.path.display()))
    }

    /// A zero written over a busy counter does not last: the increment in flight stores the old value again. So the
    /// counts are subtracted instead, in a lane that no process holds.
    fn try_to_cancel(&self) -> Result<()> {
        let seen = CountsFile::parse(&self.bytes)?;
        let (mut offset, size) = (seen.geometry.first_lane(), seen.geometry.lane_size());
        while !hotfold_process::try_lock_byte(&self.file, offset)? {
            offset += size;
        }
        let mut lane = vec![0; size as usize];
        if offset + size <= self.file.metadata()?.len() {
            self.file.read_exact_at(&mut lane, offset)?;
        }
        seen.subtract_from(&mut lane);
        self.file.write_all_at(&lane, offset)?;
        seen.indirect_counts().try_for_each(|(offset, count)| self.clear(offset, count))
    }

    /// The slots of indirect calls differ from lane to lane, so they are overwritten, again if the zero was lost.
    fn clear(&self, offset: u64, old_count: u64) -> Result<()> {
        const ATTEMPTS: usize = 64;
        let mut count = [0; 8];
        for _ in 0..ATTEMPTS {
            self.file.write_all_at(&[0; 8], offset)?;
            self.file.read_exact_at(&mut count, offset)?;
            if u64::from_le_bytes(count) < old_count {
                break;
            }
        }
        Ok(())
    }
}
