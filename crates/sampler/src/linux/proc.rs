//! What /proc and /sys say about the machine and about a running process.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::{fs, io};

use hotfold_formats::Inode;
use hotfold_formats::perf::Mapping;

/// A number under `/proc/sys/kernel`.
pub(super) fn setting(name: &str) -> Option<i32> {
    fs::read_to_string(format!("/proc/sys/kernel/{name}")).ok()?.trim().parse().ok()
}

pub(super) fn online_processors() -> io::Result<Vec<u32>> {
    let statistics = fs::read_to_string("/proc/stat")?;
    let listed = fs::read_to_string("/sys/devices/system/cpu/online").ok().and_then(|list| parse_ranges(&list));
    let number = |line: &str| line.split(' ').next()?.strip_prefix("cpu")?.parse().ok();
    Ok(listed.unwrap_or_else(|| statistics.lines().filter_map(number).collect()))
}

/// Expands a list such as `0-3,8`.
fn parse_ranges(list: &str) -> Option<Vec<u32>> {
    let mut numbers = Vec::new();
    for range in list.trim().split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        numbers.extend(first.parse::<u32>().ok()?..=last.parse().ok()?);
    }
    Some(numbers)
}

fn numbered_entries(directory: &str) -> Vec<u32> {
    let entries = fs::read_dir(directory).into_iter().flatten();
    entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()).collect()
}

/// Empty if the process is gone.
pub(super) fn threads(pid: u32) -> Vec<u32> {
    numbered_entries(&format!("/proc/{pid}/task"))
}

pub(super) fn name(pid: u32) -> Option<String> {
    Some(String::from_utf8_lossy(fs::read(format!("/proc/{pid}/comm")).ok()?.trim_ascii_end()).into())
}

fn status_field(id: u32, key: &str) -> Option<String> {
    let status = fs::read(format!("/proc/{id}/status")).ok()?;
    String::from_utf8_lossy(&status).lines().find_map(|line| Some(line.strip_prefix(key)?.trim().to_owned()))
}

/// The process that has this id, or a thread with it.
pub(super) fn process_of(id: u32) -> Option<u32> {
    status_field(id, "Tgid:")?.parse().ok()
}

pub(super) fn with_descendants(roots: &[u32]) -> BTreeSet<u32> {
    let mut children = BTreeMap::<u32, Vec<u32>>::new();
    for pid in numbered_entries("/proc") {
        if let Some(parent) = status_field(pid, "PPid:").and_then(|parent| parent.parse().ok()) {
            children.entry(parent).or_default().push(pid);
        }
    }
    let (mut found, mut pending) = (BTreeSet::new(), roots.to_vec());
    while let Some(pid) = pending.pop() {
        found.insert(pid);
        pending.extend(children.remove(&pid).unwrap_or_default());
    }
    found
}

/// Whether the process is gone, or only waits for its parent. Its first thread may be a zombie while others work.
pub(super) fn has_ended(pid: u32) -> bool {
    status_field(pid, "State:").is_none_or(|state| state.starts_with('Z') && threads(pid).len() <= 1)
}

/// A first thread that has ended shows no mappings, so they are asked of each thread in turn.
pub(super) fn executable_mappings(pid: u32) -> Vec<Mapping> {
    let mut maps = threads(pid).into_iter().filter_map(|thread| fs::read(format!("/proc/{thread}/maps")).ok());
    let maps = maps.find(|maps| !maps.is_empty()).unwrap_or_default();
    String::from_utf8_lossy(&maps).lines().filter_map(|line| parse_mapping(pid, line)).collect()
}

fn parse_mapping(pid: u32, line: &str) -> Option<Mapping> {
    let [range, permissions, offset, device, number, path] = line.splitn(6, ' ').collect::<Vec<_>>()[..] else {
        return None;
    };
    let hex = |digits| u64::from_str_radix(digits, 16).ok();
    let (start, end) = range.split_once('-').and_then(|(start, end)| hex(start).zip(hex(end)))?;
    let (major, minor) = device.split_once(':').and_then(|(major, minor)| hex(major).zip(hex(minor)))?;
    let inode = Inode { device: (major as u32, minor as u32), number: number.parse().ok()?, generation: 0 };
    let (path, file_offset, inode) = (path.trim_start().to_owned(), hex(offset)?, (inode.number != 0).then_some(inode));
    let is_named_code = permissions.contains('x') && !path.is_empty();
    is_named_code.then(|| Mapping { pid, start, length: end - start, file_offset, path, build_id: Vec::new(), inode })
}

/// A path that leads to a mapped file from here, although the file has been replaced or lies in a container.
pub(super) fn way_to(mapping: &Mapping) -> Option<PathBuf> {
    let Mapping { pid, start, length, path, inode, .. } = mapping;
    let number = inode.as_ref()?.number;
    let privileged = PathBuf::from(format!("/proc/{pid}/map_files/{start:x}-{:x}", start + length));
    let ways = [format!("/proc/{pid}/exe"), format!("/proc/{pid}/root/{path}"), path.clone()].map(PathBuf::from);
    // Devices are not compared: overlayfs and btrfs report another to `stat` than in a mapping.
    let is_same_file = |way: &PathBuf| way.metadata().is_ok_and(|file| file.ino() == number);
    [privileged].into_iter().chain(ways).find(is_same_file)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn processor_lists_have_ranges_and_gaps() {
        assert_eq!(parse_ranges("0-2,8\n"), Some(vec![0, 1, 2, 8]));
    }

    #[test]
    fn a_mapped_path_may_hold_spaces() {
        let mapping = parse_mapping(7, "1000-3000 r-xp 00002000 fe:01 99      /opt/my app (deleted)").unwrap();
        assert_eq!((mapping.length, mapping.file_offset, &mapping.path[..]), (0x2000, 0x2000, "/opt/my app (deleted)"));
        assert_eq!(mapping.inode, Some(Inode { device: (0xfe, 1), number: 99, generation: 0 }));
        assert_eq!(parse_mapping(7, "1000-3000 rw-p 00002000 fe:01 99      /opt/data"), None);
    }
}
