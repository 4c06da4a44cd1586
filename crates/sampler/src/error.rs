use std::io;
use std::path::PathBuf;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("recording needs Linux; record there, and use the file here")]
    NotLinux,
    #[error(
        "the kernel lets only privileged users sample, because kernel.perf_event_paranoid is {0}; allow it for \
         everyone's own programs with `sudo sysctl kernel.perf_event_paranoid=2`, or run as root"
    )]
    Paranoid(i32),
    #[error(
        "the kernel refuses to sample, although kernel.perf_event_paranoid allows it; another user's process needs \
         root or CAP_PERFMON, and so does a container that blocks perf_event_open (docker run --cap-add PERFMON)"
    )]
    Forbidden,
    #[error(
        "only privileged users may sample the kernel, or see where it is; run as root, with kernel.kptr_restrict below 2"
    )]
    KernelForbidden,
    #[error("this kernel cannot sample ({0}); `hotfold instrument` needs no support from it")]
    Unsupported(io::Error),
    #[error("there is no process {0}")]
    NoProcess(u32),
    #[error("{}: there is no such control group; /proc/PID/cgroup names that of a process", .0.display())]
    NoCgroup(PathBuf),
    #[error(
        "each thread takes a descriptor on each processor, and there are too few; raise `ulimit -Hn`, or use --cgroup"
    )]
    TooManyThreads,
    #[error("cannot run {command}: {cause}")]
    Spawn { command: String, cause: io::Error },
    #[error("cannot map a sample buffer ({0}); raise kernel.perf_event_mlock_kb or `ulimit -l`")]
    Buffer(io::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}
