//! Choosing the best thing to sample that the machine offers.
#![cfg_attr(not(target_os = "linux"), allow(dead_code))]

use std::{fmt, io};

use hotfold_formats::perf::Attr;
use hotfold_formats::perf::abi::{branch, event, flag, sample};

use crate::Error;

/// Above this value of `kernel.perf_event_paranoid`, users cannot sample even their own programs.
const MAX_USABLE_PARANOIA: i32 = 2;
/// AMD's event for retired taken branches, the only one that the kernel accepts with BRS.
const AMD_TAKEN_BRANCHES: u64 = 0xc4;
/// About how many a busy core retires. BRS takes no frequency, so its period is derived from this.
const TAKEN_BRANCHES_PER_SECOND: u64 = 400_000_000;
/// The kernel wants a period above the depth of BRS, and throttles one that is not far above.
const MIN_BRANCH_PERIOD: u64 = 4000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    BranchStacks,
    /// AMD's BRS, on Zen 3: the 16 taken branches that follow an overflow of their counter.
    BranchSampling,
    Cycles,
    Timer,
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::BranchStacks | Self::BranchSampling => "the processor's branch records",
            Self::Cycles => "the cycle counter (this machine has no branch records)",
            Self::Timer => "the timer (this machine has no hardware counters)",
        })
    }
}

impl Source {
    const BEST_FIRST: [Self; 4] = [Self::BranchStacks, Self::BranchSampling, Self::Cycles, Self::Timer];

    /// It is of user code, unless `extra_flags` exclude that.
    fn attr(self, frequency: u32, extra_flags: u64) -> Attr {
        const PROCESS_EVENTS: u64 = flag::MMAP | flag::MMAP2 | flag::COMM | flag::COMM_EXEC | flag::TASK;
        let (scope, branches) = match extra_flags & flag::EXCLUDE_USER {
            0 => (flag::EXCLUDE_KERNEL | PROCESS_EVENTS | flag::INHERIT, branch::USER),
            _ => (0, branch::KERNEL),
        };
        let cycles = Attr {
            kind: event::HARDWARE,
            config: event::CYCLES,
            period: frequency.into(),
            sample_type: sample::IP | sample::TID | sample::TIME | sample::PERIOD,
            flags: scope | flag::EXCLUDE_HYPERVISOR | flag::FREQUENCY | flag::SAMPLE_ID_ALL | extra_flags,
            ..Attr::default()
        };
        let with_stacks = Attr {
            sample_type: cycles.sample_type | sample::BRANCH_STACK,
            branch_sample_type: branches | branch::ANY,
            ..cycles
        };
        match self {
            Self::BranchStacks => with_stacks,
            Self::BranchSampling => Attr {
                kind: event::RAW,
                config: AMD_TAKEN_BRANCHES,
                period: prime_from((TAKEN_BRANCHES_PER_SECOND / cycles.period.max(1)).max(MIN_BRANCH_PERIOD)),
                flags: cycles.flags & !flag::FREQUENCY,
                ..with_stacks
            },
            Self::Cycles => cycles,
            Self::Timer => Attr { kind: event::SOFTWARE, config: event::CPU_CLOCK, ..cycles },
        }
    }
}

/// A period that shares a factor with a loop's number of branches would always interrupt the same few.
fn prime_from(least: u64) -> u64 {
    (least..).find(|&number| (2..=number.isqrt()).all(|factor| number % factor != 0)).unwrap_or(least)
}

/// Offers each source to `open`, best first, and returns the first that it accepts, or else the last refusal.
pub(crate) fn choose<T>(
    frequency: u32,
    flags: u64,
    mut open: impl FnMut(&Attr) -> io::Result<T>,
) -> io::Result<(Source, Attr, T)> {
    let mut refusal = io::ErrorKind::Unsupported.into();
    for source in Source::BEST_FIRST {
        // Linux reports the build ids of mappings from 5.12 on, and rejects the request before.
        for attr in [flags | flag::BUILD_ID, flags].map(|flags| source.attr(frequency, flags)) {
            match open(&attr) {
                Ok(opened) => return Ok((source, attr, opened)),
                Err(error) => refusal = error,
            }
        }
    }
    Err(refusal)
}

pub(crate) fn explain_refusal(refusal: io::Error, paranoia: Option<i32>) -> Error {
    match (refusal.kind(), paranoia) {
        (io::ErrorKind::PermissionDenied, Some(level)) if level > MAX_USABLE_PARANOIA => Error::Paranoid(level),
        (io::ErrorKind::PermissionDenied, _) => Error::Forbidden,
        _ => Error::Unsupported(refusal),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What is chosen on a machine whose kernel accepts the attributes for which `accepts` holds.
    fn chosen(accepts: impl Fn(&Attr) -> bool) -> (Source, bool) {
        let open = |attr: &Attr| if accepts(attr) { Ok(()) } else { Err(io::ErrorKind::InvalidInput.into()) };
        let (source, attr, ()) = choose(1000, 0, open).unwrap();
        (source, attr.flags & flag::BUILD_ID != 0)
    }

    #[test]
    fn the_best_source_that_opens_is_chosen() {
        assert_eq!(chosen(|_| true), (Source::BranchStacks, true));
        assert_eq!(chosen(|attr| attr.sample_type & sample::BRANCH_STACK == 0), (Source::Cycles, true));
        assert_eq!(chosen(|attr| attr.kind == event::SOFTWARE), (Source::Timer, true));
    }

    /// The conditions are those of `amd_brs_hw_config` in Linux's `arch/x86/events/amd/brs.c`.
    #[test]
    fn zen_3_gets_branch_records_on_its_own_terms() {
        let zen_3 = |attr: &Attr| {
            attr.sample_type & sample::BRANCH_STACK == 0
                || (attr.kind, attr.config, attr.flags & flag::FREQUENCY) == (event::RAW, 0xc4, 0)
                    && attr.period > 16
                    && attr.branch_sample_type & !(branch::USER | branch::KERNEL) == branch::ANY
        };
        assert_eq!(chosen(zen_3), (Source::BranchSampling, true));
        assert!(zen_3(&Source::BranchSampling.attr(u32::MAX, flag::EXCLUDE_USER)));
    }

    #[test]
    fn an_old_kernel_keeps_its_branch_records() {
        assert_eq!(chosen(|attr| attr.flags & flag::BUILD_ID == 0), (Source::BranchStacks, false));
    }

    #[test]
    fn a_refusal_names_its_cause() {
        let message = |kind: io::ErrorKind, paranoia| {
            let refusal = choose::<()>(1000, 0, |_| Err(kind.into())).unwrap_err();
            explain_refusal(refusal, Some(paranoia)).to_string()
        };
        assert!(message(io::ErrorKind::PermissionDenied, 4).contains("perf_event_paranoid is 4"));
        assert!(message(io::ErrorKind::PermissionDenied, 2).contains("CAP_PERFMON"));
        assert!(message(io::ErrorKind::Unsupported, 4).contains("hotfold instrument"));
    }
}
