//! Which events stand for processor time.

/// How well an event's samples stand for where the time went. Of several events, only the best are used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fitness {
    /// Page faults, cache misses, tracepoints.
    Poor,
    /// An event of a particular processor, known only by its number.
    Unknown,
    /// Instructions or branches.
    Fair,
    /// Cycles, or a clock.
    Good,
}

impl Fitness {
    /// By a name that perf or a pprof profile gives an event, such as `cpu`, `cycles:u` or `cpu_core/instructions/`.
    pub(crate) fn of_name(name: &str) -> Self {
        let name = name.split('/').nth(1).unwrap_or(name);
        let name = name.split([':', ',']).next().unwrap_or(name).to_ascii_lowercase().replace('-', "_");
        let is_numbered = |prefix| {
            let number = name.strip_prefix(prefix).filter(|number: &&str| !number.is_empty());
            number.is_some_and(|number| number.bytes().all(|digit| digit.is_ascii_hexdigit()))
        };
        match name.split('.').next().unwrap_or_default() {
            "cpu" | "cpu_time" | "process_cpu" | "cpu_clock" | "task_clock" => Self::Good,
            "cycles" | "cpu_cycles" | "ref_cycles" | "cpu_clk_unhalted" => Self::Good,
            "instructions" | "inst_retired" | "branches" | "branch_instructions" => Self::Fair,
            "br_inst_retired" | "ex_ret_brn_tkn" | "branch_brs" => Self::Fair,
            _ if ["r", "raw 0x", "event_", "event=0x"].into_iter().any(is_numbered) => Self::Unknown,
            _ => Self::Poor,
        }
    }
}
