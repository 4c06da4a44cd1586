//! The tracer's table of stand-ins, and the paths by which a tracee can reach them.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, File, Metadata, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};

use libc::pid_t;
use tempfile::TempDir;

use super::proc;
use crate::terms::StandIn;

/// The kernel cuts the name of a process to this length.
const LONGEST_NAME: usize = 15;

struct Row<'a> {
    stand_in: &'a StandIn,
    /// Of the original. With its size and time, since a new file may get the inode of one that was upgraded away.
    identity: Option<Identity>,
    /// For other users, if they cannot reach the stand-in itself.
    copy: Option<PathBuf>,
}

type Identity = (u64, u64, u64, i64, i64);

fn identity(file: &Metadata) -> Identity {
    (file.dev(), file.ino(), file.len(), file.mtime(), file.mtime_nsec())
}

pub(super) struct StandIns<'a> {
    rows: Vec<Row<'a>>,
    /// The path of the original that each thread last executed, or inherited.
    pub programs: HashMap<pid_t, PathBuf>,
    /// Made when first needed.
    scratch: Option<TempDir>,
}

impl<'a> StandIns<'a> {
    pub fn new(stand_ins: &'a [StandIn]) -> Self {
        let row = |stand_in: &'a StandIn| Row {
            stand_in,
            identity: fs::metadata(&stand_in.path).ok().as_ref().map(identity),
            copy: None,
        };
        Self { rows: stand_ins.iter().map(row).collect(), programs: HashMap::new(), scratch: None }
    }

    /// The path by which `thread` can reach the stand-in for the file that the tracer finds at `path`, if that has one.
    pub fn find(&mut self, thread: pid_t, path: &Path) -> Option<PathBuf> {
        let wanted = Some(identity(&proc::with_rights_over(thread, || fs::metadata(path)).ok()?));
        let index = self.rows.iter().position(|row| row.identity == wanted)?;
        let file = self.reachable(thread, index).ok()?;
        // After a chroot, the path would lead elsewhere.
        let as_seen = Path::new(&format!("/proc/{thread}/root")).join(file.strip_prefix("/").ok()?);
        let as_seen = proc::with_rights_over(thread, || fs::metadata(&as_seen)).ok()?;
        (identity(&as_seen) == identity(&fs::metadata(&file).ok()?)).then_some(file)
    }

    /// The path by which `thread` was started, if it runs the stand-in `file`. An original may have several.
    pub fn original_of(&self, thread: pid_t, file: &Path) -> Option<&Path> {
        let row = self.rows.iter().find(|row| row.stand_in.file == file || row.copy.as_deref() == Some(file))?;
        Some(self.programs.get(&thread).unwrap_or(&row.stand_in.path))
    }

    /// A path to `file` that gives a process this name.
    pub fn named(&mut self, file: PathBuf, name: &OsStr) -> PathBuf {
        let own = file.file_name().unwrap_or_default().as_encoded_bytes();
        if own[..own.len().min(LONGEST_NAME)] == *name.as_encoded_bytes() {
            return file;
        }
        let link = self.scratch_for(&format!("names-{}", fs::metadata(&file).map_or(0, |it| it.ino())));
        let link = link.map(|directory| directory.join(name)).inspect(|link| _ = symlink(&file, link));
        link.ok().filter(|link| fs::read_link(link).is_ok_and(|target| target == file)).unwrap_or(file)
    }

    fn reachable(&mut self, thread: pid_t, index: usize) -> io::Result<PathBuf> {
        let file = &self.rows[index].stand_in.file;
        let is_open = |directory: &Path| fs::metadata(directory).is_ok_and(|it| it.mode() & 0o001 != 0);
        // SAFETY: it takes no pointers.
        let is_own = proc::owner(thread).is_none_or(|(user, _)| user == unsafe { libc::geteuid() });
        if is_own || file.ancestors().skip(1).all(is_open) {
            return Ok(file.clone());
        }
        if let Some(copy) = &self.rows[index].copy {
            return Ok(copy.clone());
        }
        let (copy, model) =
            (self.scratch_for(&index.to_string())?.join(file.file_name().unwrap_or_default()), fs::metadata(file)?);
        io::copy(&mut File::open(file)?, &mut File::options().write(true).create_new(true).mode(0o600).open(&copy)?)?;
        chown(&copy, Some(model.uid()), Some(model.gid()))?;
        fs::set_permissions(&copy, Permissions::from_mode(model.mode() & 0o777))?;
        Ok(self.rows[index].copy.insert(copy).clone())
    }

    /// A directory that every user can enter.
    fn scratch_for(&mut self, name: &str) -> io::Result<PathBuf> {
        let scratch = match &self.scratch {
            Some(scratch) => scratch,
            None => self.scratch.insert(tempfile::Builder::new().prefix("hotfold-").tempdir()?),
        };
        let directory = scratch.path().canonicalize()?.join(name);
        fs::create_dir_all(&directory)?;
        for open in [scratch.path(), &directory] {
            fs::set_permissions(open, Permissions::from_mode(0o711))?;
        }
        Ok(directory)
    }
}
