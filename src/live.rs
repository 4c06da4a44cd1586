//! The counts of programs that are still running.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use hotfold_profile::{Kind, Profile};
use hotfold_records::counts::{self, CountsFile, Geometry, IndirectCall};

use crate::files::{Input, check_output};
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

/// A counts file, and what it held at one moment.
struct Reading<'a> {
    path: &'a Path,
    file: File,
    geometry: Geometry,
    totals: Vec<u64>,
    indirect_calls: Vec<IndirectCall>,
}

impl LiveCounts {
    /// Writes the counts so far as one profile. With `then_zero`, the next snapshot starts where this one ends.
    pub fn snapshot(&self, output: &Path, then_zero: bool) -> Result<Held> {
        check_output(output)?;
        let files = self.files()?;
        let is_counts_file = files.iter().any(|file| Pending::check_spares(output, file).is_err());
        ensure!(!is_counts_file, "{}: that is the counts file itself; name another file", output.display());
        let (readings, profile) = Reading::take_all(&files, then_zero)?;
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
        let (readings, profile) = Reading::take_all(&files, true)?;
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
    ensure!(
        !files.is_empty(),
        "process {pid} counts into no file: it is not instrumented, the file was removed, or it could not use the \
         file and said why on standard error when it started"
    );
    Ok(files)
}

/// A file that cannot be opened may, and gets its error later.
fn may_hold_counts(path: &Path) -> bool {
    let mut head = [0; counts::MAGIC.len()];
    let has_magic = |file: File| file.read_exact_at(&mut head, 0).is_ok() && head == *counts::MAGIC;
    path.is_file() && File::open(path).map_or(true, has_magic)
}

impl Held {
    fn new(files: &[PathBuf], profile: &Profile) -> Self {
        let instructions = profile.functions().map(|function| function.weight(Kind::Counts)).sum();
        Self { files: files.into(), functions: profile.functions().count(), instructions }
    }
}

impl<'a> Reading<'a> {
    /// Also gives the sum of the files.
    fn take_all(paths: &'a [PathBuf], to_cancel: bool) -> Result<(Vec<Self>, Profile)> {
        let (mut readings, mut profile) = (Vec::new(), Profile::default());
        for path in paths {
            // Two commands must not cancel the same counts.
            let locked = |file: File| if to_cancel { file.lock().map(|()| file) } else { Ok(file) };
            let file = File::options().read(true).write(to_cancel).open(path).and_then(locked);
            let file = file.with_context(|| format!("{}: cannot use it", path.display()))?;
            let mapped = Input::open(path)?;
            let seen = CountsFile::parse(mapped.bytes()).with_context(|| path.display().to_string())?;
            profile.merge(Profile::from_counts_file(&seen).with_context(|| path.display().to_string())?);
            let CountsFile { geometry, totals, indirect_calls, .. } = seen;
            readings.push(Self { path, file, geometry, totals, indirect_calls });
        }
        Ok((readings, profile))
    }

    fn cancel(&self) -> Result<()> {
        self.try_to_cancel().with_context(|| format!("{}: cannot zero its counts", self.path.display()))
    }

    /// A zero written over a busy counter does not last: the increment in flight stores the old value again. So the
    /// counts are subtracted instead, in words that no process holds.
    fn try_to_cancel(&self) -> Result<()> {
        let (offset, size) = match self.geometry.baseline() {
            Some(baseline) => (baseline, self.geometry.counters * counts::COUNTER_SIZE),
            None => (self.free_lane()?, self.geometry.lane_size()),
        };
        let mut words = vec![0; size as usize];
        if offset + size <= self.file.metadata()?.len() {
            self.file.read_exact_at(&mut words, offset)?;
        }
        counts::subtract(&self.totals, &mut words);
        self.file.write_all_at(&words, offset)?;
        self.indirect_calls.iter().try_for_each(|call| self.clear(call.offset, call.count))
    }

    fn free_lane(&self) -> Result<u64> {
        let mut offset = self.geometry.first_lane();
        while !hotfold_process::try_lock_byte(&self.file, offset)? {
            offset += self.geometry.lane_size();
        }
        Ok(offset)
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
