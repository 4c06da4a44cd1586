//! Whole applications: tuning them into a bundle, running with that, and installing it.

mod archives;
mod installing;
mod running;
mod tuning;

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::kit::{Cmd, HOTFOLD, Trial, read, scratch, skip, test_file, write};

pub fn tests() -> Vec<Trial> {
    [tuning::tests, running::tests, installing::tests, archives::tests].iter().flat_map(|tests| tests()).collect()
}

const LAUNCHER: &str = "app/bin/launcher";
const HELPER: &str = "app/libexec/helper";
/// In the order in which the launcher uses them.
const BUSY_FILES: [&str; 4] = ["app/lib/libwork.so", "app/a/plugin.so", "app/b/plugin.so", HELPER];
/// Millions of rounds in each busy file: enough to leave the C library under 1%.
const WORK: &str = "25";

fn build_in(directory: impl AsRef<Path>) {
    cmd![test_file("programs/application/build"), directory.as_ref()].succeeds();
}

/// Builds `app`, and tunes it into `fast`.
fn build_and_tune() {
    build_in("app");
    tune("fast", &[LAUNCHER, WORK]);
}

fn tune(bundle: &str, command: &[&str]) {
    hotfold!["tune", "-o", bundle, "--"].args(command).for_gain_only().succeeds();
    // A stray sample may bring in the C library, and no test may replace that.
    edit_manifest(bundle, |manifest| {
        let is_ours = |file: &Value| Path::new(file["path"].as_str().unwrap()).starts_with(scratch(""));
        manifest["files"].as_array_mut().unwrap().retain(is_ours);
    });
}

fn edit_manifest(bundle: &str, edit: impl FnOnce(&mut Value)) {
    let path = scratch(bundle).join("manifest.json");
    let mut manifest = serde_json::from_slice(&read(&path)).unwrap();
    edit(&mut manifest);
    write(path, manifest.to_string());
}

fn status(bundle: impl AsRef<Path>) -> Value {
    serde_json::from_str(&hotfold!["status", bundle.as_ref(), "--json"].succeeds().stdout).unwrap()
}

/// What the status says of the file whose path ends so.
#[track_caller]
fn status_of(status: &Value, path: &str) -> Value {
    let found = status["files"].as_array().unwrap().iter().find(|file| file["path"].as_str().unwrap().ends_with(path));
    found.unwrap_or_else(|| panic!("no {path} in {status:#}")).clone()
}

/// The bundle's file for the original at this path in the test's directory.
fn tuned_file(bundle: &str, path: &str) -> PathBuf {
    scratch(bundle).join("root").join(scratch(path).strip_prefix("/").unwrap())
}

/// What the launcher says if `state` is that of all its busy files.
fn all(state: &str) -> String {
    format!("{state}\n").repeat(BUSY_FILES.len())
}

fn deny() -> PathBuf {
    if !scratch("deny").exists() {
        cmd!["gcc", test_file("programs/application/deny.c"), "-o", "deny"].succeeds();
    }
    scratch("deny")
}

/// hotfold, with these system calls forbidden.
fn hotfold_without(calls: &str) -> Cmd {
    cmd![deny(), calls, HOTFOLD].for_gain_only()
}

fn is_root() -> bool {
    fs::metadata("/proc/self").unwrap().uid() == 0
}

fn require_root() {
    if !is_root() {
        skip("it needs root");
    }
}

#[derive(Debug, PartialEq)]
struct Facts {
    inode: u64,
    links: u64,
    owner: (u32, u32),
    mode: u32,
    modified: (i64, i64),
    checksum: u32,
}

/// Everything under a directory but the directories.
fn snapshot(directory: &Path) -> BTreeMap<PathBuf, Facts> {
    let mut files = BTreeMap::new();
    for path in fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()) {
        let file = path.symlink_metadata().unwrap();
        if file.is_dir() {
            files.extend(snapshot(&path));
            continue;
        }
        let checksum = if file.is_file() { crc32fast::hash(&read(&path)) } else { 0 };
        let (owner, modified) = ((file.uid(), file.gid()), (file.mtime(), file.mtime_nsec()));
        files.insert(
            path,
            Facts { inode: file.ino(), links: file.nlink(), owner, mode: file.mode(), modified, checksum },
        );
    }
    files
}
