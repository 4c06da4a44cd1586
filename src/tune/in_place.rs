//! Lends a file's path to its instrumented copy, and takes it back.
//!
//! The original is never written: it waits under a second name in its directory, and returns by a rename, with its
//! times, owner, attributes and hard links. Three things bring it back. hotfold does, however the training ends. If
//! hotfold is killed, a watchdog process does. If the machine goes down, the next `tune --in-place` does.

use std::ffi::OsString;
use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, fchown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use hotfold_records::counts;

use crate::Progress;
use crate::files::{Input, directory_of};

/// Its standard input ends when hotfold does. A line means that hotfold has put the original back itself.
const WATCHDOG: &str =
    r#"trap '' HUP INT QUIT TERM; read -r _ || { mv -f -- "$1" "$2"; [ "$1" -ef "$2" ] && rm -- "$1"; }"#;

/// A path that this process alone may lend.
pub(crate) struct Place {
    path: PathBuf,
    /// Where the original waits.
    aside: PathBuf,
    /// Locked, which tells a run in progress from one that was cut off.
    original: File,
}

impl Place {
    pub fn claim(input: &Path, progress: &dyn Progress) -> Result<Self> {
        Input::open(input)?;
        let path = input.canonicalize()?;
        let mut name = OsString::from(".");
        name.extend([path.file_name().unwrap_or_default(), ".hotfold-original".as_ref()]);
        let aside = path.with_file_name(name);
        let was_cut_off = aside.is_file();
        let original = File::open(if was_cut_off { &aside } else { &path })?;
        if let Err(TryLockError::WouldBlock) = original.try_lock() {
            bail!("{}: another hotfold is training it in place; wait for that to end", input.display());
        }
        let place = Self { path, aside, original };
        if was_cut_off {
            place.recover()?;
            progress.warn(&format!("{}: put the original back, since an earlier run was cut off", input.display()));
        }
        tempfile::tempfile_in(directory_of(&place.path)).with_context(|| place.cannot_replace())?;
        Ok(place)
    }

    fn recover(&self) -> Result<()> {
        let current = Input::open(&self.path)?;
        let is_instrumented = current.image().is_ok_and(|image| image.section(counts::SECTION).is_some());
        ensure!(
            is_instrumented || current.metadata.ino() == self.original.metadata()?.ino(),
            "{}: an earlier run left its original at {}, and it has been replaced since; remove that older file",
            self.path.display(),
            self.aside.display()
        );
        self.restore()
    }

    pub fn lend_to(&self, instrumented: &Path) -> Result<Swap<'_>> {
        let mut watchdog = Command::new("/bin/sh");
        watchdog.args(["-c", WATCHDOG, "hotfold"]).args([&self.aside, &self.path]).process_group(0);
        watchdog.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        // Without a shell there is no watchdog, and the other two ways back remain.
        let swap = Swap { place: self, watchdog: watchdog.spawn().ok() };
        self.install(instrumented).with_context(|| self.cannot_replace())?;
        Ok(swap)
    }

    /// The copy looks as old as the original, so that a build system does not remake what depends on it.
    fn install(&self, instrumented: &Path) -> io::Result<()> {
        let metadata = self.original.metadata()?;
        let mut copy = tempfile::Builder::new().prefix(".hotfold-").tempfile_in(directory_of(&self.path))?;
        io::copy(&mut File::open(instrumented)?, copy.as_file_mut())?;
        // Only root can give a file away, and only then does the mode mean what it did.
        let is_owned_alike = fchown(copy.as_file(), Some(metadata.uid()), Some(metadata.gid())).is_ok();
        let mode = metadata.mode() & if is_owned_alike { 0o7777 } else { 0o777 };
        copy.as_file().set_permissions(std::os::unix::fs::PermissionsExt::from_mode(mode))?;
        copy.as_file().set_modified(metadata.modified()?)?;
        let copy = copy.into_temp_path();
        // With a link, the path is never empty. Not every file system has them.
        fs::hard_link(&self.path, &self.aside).or_else(|_| fs::rename(&self.path, &self.aside))?;
        Ok(copy.persist(&self.path)?)
    }

    fn restore(&self) -> Result<()> {
        fs::rename(&self.aside, &self.path).with_context(|| {
            format!("{}: cannot put the original back from {}", self.path.display(), self.aside.display())
        })?;
        // Renaming one name of a file to another of its names leaves both.
        _ = fs::remove_file(&self.aside);
        Ok(())
    }

    fn cannot_replace(&self) -> String {
        format!(
            "{}: cannot replace it for the training; --in-place needs to write in its directory",
            self.path.display()
        )
    }
}

/// The time during which a [`Place`] is lent.
pub(crate) struct Swap<'a> {
    place: &'a Place,
    watchdog: Option<Child>,
}

impl Swap<'_> {
    /// Dropping does the same, but cannot say if it fails.
    pub fn undo(self) -> Result<()> {
        self.place.restore()
    }
}

impl Drop for Swap<'_> {
    fn drop(&mut self) {
        _ = self.place.restore();
        if let Some(mut watchdog) = self.watchdog.take() {
            _ = watchdog.stdin.take().map(|mut pipe| writeln!(pipe));
            _ = watchdog.wait();
        }
    }
}
