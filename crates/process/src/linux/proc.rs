//! What `/proc` says about other processes.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::{fs, io};

use libc::pid_t;

use super::forked::prctl;
use crate::terms::Code;

pub(super) struct Status {
    pub name: String,
    pub is_running: bool,
    pub parent: pid_t,
    /// Processor time, of the process and of the children that it has waited for.
    pub ticks: u64,
}

/// `directory` is that of a process or of a thread.
pub(super) fn status(directory: &str) -> Option<Status> {
    let text = fs::read(format!("{directory}/stat")).ok()?;
    let text = String::from_utf8_lossy(&text);
    let (name, rest) = text.split_once('(')?.1.rsplit_once(") ")?;
    let fields: Vec<_> = rest.split(' ').take(15).collect();
    let ticks = fields.get(11..15)?.iter().filter_map(|field| field.parse::<u64>().ok()).sum();
    Some(Status { name: name.into(), is_running: fields[0] == "R", parent: fields[1].parse().ok()?, ticks })
}

pub(super) fn numbered_entries(directory: &str) -> impl Iterator<Item = pid_t> + use<> {
    fs::read_dir(directory).into_iter().flatten().flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// A process and its descendants. Each process on the machine is asked for its parent only once.
pub(super) struct Family {
    is_member: BTreeMap<pid_t, bool>,
}

impl Family {
    pub fn of(head: pid_t) -> Self {
        Self { is_member: BTreeMap::from([(head, true)]) }
    }

    pub fn members(&mut self) -> Vec<pid_t> {
        let alive: Vec<_> = numbered_entries("/proc").collect();
        let verdicts = alive.into_iter().map(|pid| (pid, self.has(pid))).collect();
        self.is_member = verdicts;
        self.is_member.iter().filter(|member| *member.1).map(|member| *member.0).collect()
    }

    fn has(&mut self, pid: pid_t) -> bool {
        if let Some(&known) = self.is_member.get(&pid) {
            return known;
        }
        self.is_member.insert(pid, false);
        let is_member = status(&format!("/proc/{pid}")).is_some_and(|status| self.has(status.parent));
        self.is_member.insert(pid, is_member);
        is_member
    }
}

pub(super) struct Mapped {
    pub start: u64,
    pub code: Code,
}

/// Nothing, if the thread is gone or closed to this user.
pub(super) fn mapped_code(thread: pid_t) -> Vec<Mapped> {
    let text = with_rights_over(thread, || fs::read(format!("/proc/{thread}/maps"))).unwrap_or_default();
    text.split(|&byte| byte == b'\n').filter_map(parse_code).collect()
}

fn parse_code(line: &[u8]) -> Option<Mapped> {
    let mut fields = line.splitn(6, |&byte| byte == b' ');
    let mut text = || str::from_utf8(fields.next()?).ok();
    let ((start, end), permissions, offset, _device, _inode) =
        (text()?.split_once('-')?, text()?, text()?, text()?, text()?);
    let [start, end, file_offset] = [start, end, offset].map(|digits| u64::from_str_radix(digits, 16).ok());
    let mut escaped = fields.next().unwrap_or_default().trim_ascii_start();
    let mut path = Vec::new();
    while let Some((&byte, rest)) = escaped.split_first() {
        let (byte, rest) = escaped.strip_prefix(b"\\012").map_or((byte, rest), |rest| (b'\n', rest));
        path.push(byte);
        escaped = rest;
    }
    let code =
        Code { path: OsString::from_vec(path).into(), file_offset: file_offset?, length: end?.checked_sub(start?)? };
    permissions.contains('x').then_some(Mapped { start: start?, code })
}

pub(super) fn owner(thread: pid_t) -> Option<(u32, u32)> {
    fs::metadata(format!("/proc/{thread}")).ok().map(|directory| (directory.uid(), directory.gid()))
}

/// Root in a container lacks the right to inspect another user's process, but may become that user. So if `look` is
/// refused, it is tried again as the thread's owner. The raw calls change only the calling thread.
pub(super) fn with_rights_over<T>(thread: pid_t, look: impl Fn() -> io::Result<T>) -> io::Result<T> {
    const UNCHANGED: u32 = u32::MAX;
    let refusal = match look() {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => error,
        result => return result,
    };
    // SAFETY: none of these takes a pointer.
    let (users, groups) = unsafe { ([libc::getuid(), libc::geteuid()], [libc::getgid(), libc::getegid()]) };
    let Some((user, group)) = owner(thread).filter(|&(user, _)| users == [0, 0] && user != 0) else {
        return Err(refusal);
    };
    // SAFETY: it takes no pointers.
    let set = |call, [real, effective]: [u32; 2]| unsafe { libc::syscall(call, real, effective, UNCHANGED) };
    set(libc::SYS_setresgid, [group; 2]);
    set(libc::SYS_setresuid, [user; 2]);
    let result = look();
    assert!(set(libc::SYS_setresuid, users) == 0, "the saved user id is root's");
    set(libc::SYS_setresgid, groups);
    // A change of user makes a process untraceable, and its children until they `exec`.
    _ = prctl(libc::PR_SET_DUMPABLE, 1);
    result
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mapped_path_may_hold_anything() {
        let Mapped { start, code } = parse_code(b"1000-3000 r-xp 00002000 fe:01 99    /my app\\012\xff").unwrap();
        assert_eq!((start, code.length, code.file_offset), (0x1000, 0x2000, 0x2000));
        assert_eq!(code.path.as_os_str().as_encoded_bytes(), b"/my app\n\xff");
        assert!(parse_code(b"1000-3000 rwxp 00000000 00:00 0 ").unwrap().code.path.as_os_str().is_empty());
        assert!(parse_code(b"1000-3000 rw-p 00002000 fe:01 99    /data").is_none());
    }

    #[test]
    fn a_family_holds_its_head_and_not_the_parent() {
        let (own, parent) = (std::process::id() as pid_t, std::os::unix::process::parent_id() as pid_t);
        assert_eq!(status("/proc/self").unwrap().parent, parent);
        let mut family = Family::of(own);
        assert!(family.has(own) && !family.has(parent));
    }

    #[test]
    fn the_code_of_this_test_is_among_the_mappings() {
        let here = parse_code as fn(&[u8]) -> Option<Mapped> as usize as u64;
        let mapped = mapped_code(std::process::id() as pid_t);
        let own = mapped.iter().find(|mapped| (mapped.start..mapped.start + mapped.code.length).contains(&here));
        assert_eq!(own.unwrap().code.path, std::env::current_exe().unwrap());
    }
}
