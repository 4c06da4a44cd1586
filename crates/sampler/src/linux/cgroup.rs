//! A control group: where its directory is, and which processes are in it.

use std::fs;
use std::path::{Path, PathBuf};

use crate::Error;

const MEMBERS_FILE: &str = "cgroup.procs";
/// Where the root of a hierarchy is mounted: version 2, version 1, and version 2 beside version 1.
const ROOTS: [&str; 3] = ["/sys/fs/cgroup", "/sys/fs/cgroup/perf_event", "/sys/fs/cgroup/unified"];

/// `name` is the group's directory, or its path in the hierarchy, as `/proc/PID/cgroup` and systemd print it.
pub(super) fn directory(name: &Path) -> Result<PathBuf, Error> {
    let below_root = name.strip_prefix("/").unwrap_or(name);
    let mut candidates = [name.to_owned()].into_iter().chain(ROOTS.map(|root| Path::new(root).join(below_root)));
    // An unset shell variable must not select the whole machine.
    let found = candidates.find(|path| !name.as_os_str().is_empty() && path.join(MEMBERS_FILE).is_file());
    found.ok_or_else(|| Error::NoCgroup(name.into()))
}

/// The processes in the group and in the groups below it. Those of another pid namespace are listed as 0, and left out.
pub(super) fn members(directory: &Path) -> Vec<u32> {
    let listed = fs::read_to_string(directory.join(MEMBERS_FILE)).unwrap_or_default();
    let own = listed.lines().filter_map(|line| line.parse().ok()).filter(|&pid| pid != 0);
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let subgroups = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    own.chain(subgroups.flat_map(|entry| members(&entry.path()))).collect()
}
