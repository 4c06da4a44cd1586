//! What /proc and /sys say about the machine and about a running process.

use std::path::PathBuf;
use std::{fs, io};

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

pub(super) fn threads(pid: u32) -> io::Result<Vec<u32>> {
    Ok(fs::read_dir(format!("/proc/{pid}/task"))?
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
        .collect())
}

pub(super) fn name(pid: u32) -> io::Result<String> {
    Ok(String::from_utf8_lossy(fs::read(format!("/proc/{pid}/comm"))?.trim_ascii_end()).into())
}

/// Whether the process is gone, or only waits for its parent. Its first thread may be a zombie while others work.
pub(super) fn has_ended(pid: u32) -> bool {
    let Ok(status) = fs::read(format!("/proc/{pid}/status")) else { return true };
    let status = String::from_utf8_lossy(&status);
    status.contains("\nState:\tZ") && status.contains("\nThreads:\t1\n")
}

pub(super) fn executable_mappings(pid: u32) -> io::Result<Vec<Mapping>> {
    let maps = fs::read(format!("/proc/{pid}/maps"))?;
    Ok(String::from_utf8_lossy(&maps).lines().filter_map(|line| parse_mapping(pid, line)).collect())
}

fn parse_mapping(pid: u32, line: &str) -> Option<Mapping> {
    let [range, permissions, offset, _device, _inode, path] = line.splitn(6, ' ').collect::<Vec<_>>()[..] else {
        return None;
    };
    let hex = |digits| u64::from_str_radix(digits, 16).ok();
    let (start, end) = range.split_once('-').and_then(|(start, end)| hex(start).zip(hex(end)))?;
    let (path, file_offset) = (path.trim_start().to_owned(), hex(offset)?);
    let is_named_code = permissions.contains('x') && !path.is_empty();
    is_named_code.then(|| Mapping { pid, start, length: end - start, file_offset, path, build_id: Vec::new() })
}

/// Paths that may lead to a mapped file from here, although it has been replaced or lies in a container.
pub(super) fn ways_to(mapping: &Mapping) -> Vec<PathBuf> {
    let Mapping { pid, start, length, path, .. } = mapping;
    let program = format!("/proc/{pid}/exe");
    let is_program = fs::read_link(&program).is_ok_and(|target| target.as_os_str() == &path[..]);
    let privileged = format!("/proc/{pid}/map_files/{start:x}-{:x}", start + length);
    let ways = [privileged, if is_program { program } else { format!("/proc/{pid}/root/{path}") }];
    ways.into_iter().map(PathBuf::from).collect()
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
        assert_eq!(parse_mapping(7, "1000-3000 rw-p 00002000 fe:01 99      /opt/data"), None);
    }
}
