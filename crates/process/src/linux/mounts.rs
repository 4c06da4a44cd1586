//! Stand-ins by bind mounts, in a mount namespace of the command's own.

use std::ffi::{CStr, CString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::{fs, io, ptr};

use libc::c_ulong;

use super::forked::checked;
use crate::terms::StandIn;

pub(super) fn enter(stand_ins: &[StandIn]) -> io::Result<()> {
    // SAFETY: none of these takes a pointer.
    let (user, group) = unsafe { (libc::geteuid(), libc::getegid()) };
    match unshare(libc::CLONE_NEWNS) {
        // In a user namespace of its own, root could no longer become another user or reach another user's files.
        Err(_) if user != 0 => {
            unshare(libc::CLONE_NEWUSER | libc::CLONE_NEWNS)?;
            fs::write("/proc/self/setgroups", "deny")?;
            fs::write("/proc/self/uid_map", format!("{user} {user} 1"))?;
            fs::write("/proc/self/gid_map", format!("{group} {group} 1"))?;
        }
        unshared => unshared?,
    }
    // Without this, the mounts would show in the namespace that this one was copied from.
    mount(None, c"/", libc::MS_REC | libc::MS_SLAVE)?;
    for StandIn { path, file } in stand_ins {
        let (path, file) = (c_path(path)?, c_path(file)?);
        mount(Some(&file), &path, libc::MS_BIND)?;
        // A command that writes to the path would otherwise write to the stand-in.
        mount(None, &path, libc::MS_BIND | libc::MS_REMOUNT | libc::MS_RDONLY | locked_flags(&path)?)?;
    }
    Ok(())
}

/// The flags of a mount that a user namespace may not clear. `statvfs` and `mount` number these alike.
fn locked_flags(path: &CStr) -> io::Result<c_ulong> {
    // SAFETY: the struct holds only integers, and the call writes one.
    let status = unsafe {
        let mut status = std::mem::zeroed::<libc::statvfs>();
        checked(libc::statvfs(path.as_ptr(), &mut status)).map(|_| status)?
    };
    Ok(status.f_flag & (libc::MS_NOSUID | libc::MS_NODEV | libc::MS_NOEXEC))
}

fn unshare(flags: libc::c_int) -> io::Result<()> {
    // SAFETY: it takes no pointers.
    checked(unsafe { libc::unshare(flags) }).map(drop)
}

fn mount(source: Option<&CStr>, target: &CStr, flags: c_ulong) -> io::Result<()> {
    let source = source.map_or(ptr::null(), CStr::as_ptr);
    // SAFETY: each pointer is null, which these flags allow, or to a string that ends in a zero.
    checked(unsafe { libc::mount(source, target.as_ptr(), ptr::null(), flags, ptr::null()) }).map(drop)
}

fn c_path(path: &Path) -> io::Result<CString> {
    Ok(CString::new(path.as_os_str().as_bytes())?)
}
