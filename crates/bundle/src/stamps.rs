//! Remembers the hashes of files by what `stat` says of them, so that running a command need not read them all.
//!
//! Any write moves a file's change time, which no user can set. The cache may be lost at any time.

use std::collections::BTreeSet;
use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::Fingerprint;
use crate::fingerprint::open_regular;

#[derive(Debug, Default)]
pub(crate) struct Stamps(BTreeSet<String>);

impl Stamps {
    pub const NAME: &str = "stamps";

    pub fn read(path: &Path) -> Self {
        Self(open_regular(path).and_then(io::read_to_string).unwrap_or_default().lines().map(Into::into).collect())
    }

    pub fn write(&self, path: &Path) -> io::Result<()> {
        fs::write(path, self.0.iter().flat_map(|line| [line, "\n"]).collect::<String>())
    }

    pub fn add(&mut self, file: &Metadata, content: &Fingerprint) {
        self.0.insert(line(file, content));
    }

    pub fn vouch_for(&self, path: &Path, content: &Fingerprint) -> bool {
        fs::symlink_metadata(path).is_ok_and(|file| self.0.contains(&line(&file, content)))
    }
}

fn line(file: &Metadata, content: &Fingerprint) -> String {
    let (device, inode, size) = (file.dev(), file.ino(), file.len());
    format!("1 {} {device} {inode} {size} {}.{:09}", content.sha256, file.ctime(), file.ctime_nsec())
}
