//! The seccomp filter that stops a traced command at the system calls which may need redirecting, and at no others.
//!
//! Those are the calls that follow a path to its end and only read. Calls that do not follow a last symbolic link see
//! the original, in pairs that agree (`lstat`, `O_NOFOLLOW`). So walking a large tree, as git does, costs nothing.

use std::io;

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_JSET, BPF_K, BPF_LD, BPF_RET, BPF_W, c_int, c_long, sock_filter};

use super::forked::{checked, prctl};

pub(super) struct Call {
    number: c_long,
    /// The index of the path among its arguments. One before it is a directory's descriptor.
    pub path: usize,
    pub reads_link: bool,
    /// An argument, and the flags in it with which the call goes untraced.
    unless: (u32, c_int),
}

const WRITING_OR_NO_FILE: c_int =
    libc::O_WRONLY | libc::O_RDWR | libc::O_CREAT | libc::O_TRUNC | libc::O_DIRECTORY | libc::O_NOFOLLOW;
const NO_PATH_TO_FOLLOW: c_int = libc::AT_SYMLINK_NOFOLLOW | libc::AT_EMPTY_PATH;

pub(super) const CALLS: &[Call] = &[
    Call { number: libc::SYS_openat, path: 1, reads_link: false, unless: (2, WRITING_OR_NO_FILE) },
    Call { number: libc::SYS_newfstatat, path: 1, reads_link: false, unless: (3, NO_PATH_TO_FOLLOW) },
    Call { number: libc::SYS_statx, path: 1, reads_link: false, unless: (2, NO_PATH_TO_FOLLOW) },
    Call { number: libc::SYS_readlinkat, path: 1, reads_link: true, unless: (0, 0) },
    #[cfg(target_arch = "x86_64")]
    Call { number: libc::SYS_open, path: 0, reads_link: false, unless: (1, WRITING_OR_NO_FILE) },
    #[cfg(target_arch = "x86_64")]
    Call { number: libc::SYS_stat, path: 0, reads_link: false, unless: (0, 0) },
    #[cfg(target_arch = "x86_64")]
    Call { number: libc::SYS_readlink, path: 0, reads_link: true, unless: (0, 0) },
];

/// `AUDIT_ARCH_X86_64` or `AUDIT_ARCH_AARCH64`.
const MACHINE: u32 = if cfg!(target_arch = "x86_64") { 0xc000_003e } else { 0xc000_00b7 };
/// Offsets in `seccomp_data`.
const NUMBER: u32 = 0;
const ARCHITECTURE: u32 = 4;
const ARGUMENTS: u32 = 16;

/// At a stop, the message of the event is the index into [`CALLS`].
pub(super) fn install() -> io::Result<()> {
    let step = |code: u32, k, jt, jf| sock_filter { code: code as u16, jt, jf, k };
    let load = |offset| step(BPF_LD | BPF_W | BPF_ABS, offset, 0, 0);
    let answer = |action| step(BPF_RET | BPF_K, action, 0, 0);
    let allow = answer(libc::SECCOMP_RET_ALLOW);
    let mut program = vec![load(ARCHITECTURE), step(BPF_JMP | BPF_JEQ | BPF_K, MACHINE, 1, 0), allow, load(NUMBER)];
    for (&Call { number, unless: (argument, flags), .. }, index) in CALLS.iter().zip(0..) {
        program.extend([
            step(BPF_JMP | BPF_JEQ | BPF_K, number as u32, 0, 4),
            load(ARGUMENTS + 8 * argument),
            step(BPF_JMP | BPF_JSET | BPF_K, flags as u32, 1, 0),
            answer(libc::SECCOMP_RET_TRACE | index),
            allow,
        ]);
    }
    program.push(allow);

    let program = libc::sock_fprog { len: program.len() as u16, filter: program.as_mut_ptr() };
    // Without this flag, kernels before 5.16 slow a filtered process down with mitigations.
    let flags = libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
    // SAFETY: the pointer is to a program, which points to as many steps as it says.
    let load = || checked(unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program) });
    load().or_else(|_| prctl(libc::PR_SET_NO_NEW_PRIVS, 1).and_then(|()| load())).map(drop)
}
