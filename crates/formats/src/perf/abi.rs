//! The numbers of `linux/perf_event.h` and of perf's file format, for every host.

pub const MAGIC: &[u8; 8] = b"PERFILE2";
pub const FILE_HEADER_SIZE: u64 = 104;
pub const PIPE_HEADER_SIZE: u64 = 16;
pub const RECORD_HEADER_SIZE: usize = 8;
/// The feature section that lists build ids.
pub const BUILD_ID_FEATURE: u32 = 2;
/// The feature that says that more records are in files beside this one.
pub const DIRECTORY_FEATURE: u32 = 24;
pub const MAX_BUILD_ID_SIZE: usize = 20;
/// Entries of a call chain from here on say whose frames follow, and are no addresses.
pub const FIRST_CONTEXT_MARKER: u64 = -4095i64 as u64;

/// Record types. Those from 64 on are perf's own.
pub mod record {
    pub const MMAP: u32 = 1;
    pub const LOST: u32 = 2;
    pub const COMM: u32 = 3;
    pub const EXIT: u32 = 4;
    pub const FORK: u32 = 7;
    pub const SAMPLE: u32 = 9;
    pub const MMAP2: u32 = 10;
    pub const ATTR: u32 = 64;
    pub const TRACING_DATA: u32 = 66;
    pub const BUILD_ID: u32 = 67;
    pub const FINISHED_ROUND: u32 = 68;
    pub const AUXTRACE: u32 = 71;
    pub const COMPRESSED: u32 = 81;
    pub const COMPRESSED2: u32 = 83;
}

/// Bits of a record's `misc` field. The high ones depend on the record's type.
pub mod misc {
    pub const MODE: u16 = 7;
    pub const KERNEL: u16 = 1;
    pub const USER: u16 = 2;
    pub const GUEST_KERNEL: u16 = 4;
    pub const GUEST_USER: u16 = 5;
    pub const MMAP_DATA: u16 = 1 << 13;
    pub const COMM_EXEC: u16 = 1 << 13;
    /// On a fork that perf made up, for a process that was running already.
    pub const FORK_EXEC: u16 = 1 << 13;
    pub const MMAP_BUILD_ID: u16 = 1 << 14;
    pub const BUILD_ID_SIZE: u16 = 1 << 15;
}

/// Bits of `sample_type`: the fields that a sample has.
pub mod sample {
    pub const IP: u64 = 1 << 0;
    pub const TID: u64 = 1 << 1;
    pub const TIME: u64 = 1 << 2;
    pub const ADDR: u64 = 1 << 3;
    pub const READ: u64 = 1 << 4;
    pub const CALLCHAIN: u64 = 1 << 5;
    pub const ID: u64 = 1 << 6;
    pub const CPU: u64 = 1 << 7;
    pub const PERIOD: u64 = 1 << 8;
    pub const STREAM_ID: u64 = 1 << 9;
    pub const RAW: u64 = 1 << 10;
    pub const BRANCH_STACK: u64 = 1 << 11;
    pub const IDENTIFIER: u64 = 1 << 16;
}

/// Bits of `read_format`: what comes with a counter's value.
pub mod read {
    pub const TIMES: u64 = 0b11;
    pub const ID: u64 = 1 << 2;
    pub const GROUP: u64 = 1 << 3;
    pub const LOST: u64 = 1 << 4;
}

/// Bits of `branch_sample_type`.
pub mod branch {
    pub const USER: u64 = 1 << 0;
    pub const KERNEL: u64 = 1 << 1;
    pub const ANY: u64 = 1 << 3;
    /// Calls, returns, indirect calls, conditional branches, indirect jumps, direct calls: one kind only.
    pub const ONE_KIND: u64 = 1 << 4 | 1 << 5 | 1 << 6 | 1 << 10 | 1 << 12 | 1 << 13;
    pub const CALL_STACK: u64 = 1 << 11;
    pub const HW_INDEX: u64 = 1 << 17;
}

/// Bits of an attribute's flags.
pub mod flag {
    pub const DISABLED: u64 = 1 << 0;
    pub const INHERIT: u64 = 1 << 1;
    pub const EXCLUDE_USER: u64 = 1 << 4;
    pub const EXCLUDE_KERNEL: u64 = 1 << 5;
    pub const EXCLUDE_HYPERVISOR: u64 = 1 << 6;
    pub const MMAP: u64 = 1 << 8;
    pub const COMM: u64 = 1 << 9;
    pub const FREQUENCY: u64 = 1 << 10;
    pub const ENABLE_ON_EXEC: u64 = 1 << 12;
    pub const TASK: u64 = 1 << 13;
    pub const PRECISE: u64 = 0b11 << 15;
    pub const SAMPLE_ID_ALL: u64 = 1 << 18;
    pub const MMAP2: u64 = 1 << 23;
    pub const COMM_EXEC: u64 = 1 << 24;
    /// The buffer is written from its end, and overwritten: `perf record --overwrite`.
    pub const WRITE_BACKWARD: u64 = 1 << 27;
    pub const BUILD_ID: u64 = 1 << 34;
}

/// An event's type, and within that its configuration.
pub mod event {
    pub const HARDWARE: u32 = 0;
    pub const SOFTWARE: u32 = 1;
    pub const TRACEPOINT: u32 = 2;
    pub const CACHE: u32 = 3;
    pub const RAW: u32 = 4;
    pub const BREAKPOINT: u32 = 5;

    pub const CYCLES: u64 = 0;
    pub const INSTRUCTIONS: u64 = 1;
    pub const BRANCHES: u64 = 4;
    pub const REFERENCE_CYCLES: u64 = 9;
    pub const CPU_CLOCK: u64 = 0;
    pub const TASK_CLOCK: u64 = 1;
}
