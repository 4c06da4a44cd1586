//! The thresholds of the optimizer, fitted by racing its outputs. Counts are given per instruction that the profile
//! executes, so that no decision depends on how long the training ran.

pub(crate) struct Tuning {
    /// How many jumps, calls and returns a byte of inlined code must save.
    pub inline_price: f64,
    /// In a program with fewer bytes of code than this, prices rise in proportion. For code that is repeated within its
    /// function they rise only so far: that hides no frame from a debugger, and a tiny program may be just one loop.
    pub large_program: u64,
    pub highest_repeat_surcharge: f64,
    /// The least that prices rise by under estimated counts, where one sample makes a rare block look warm.
    pub estimate_surcharge: f64,
    /// The limits under which a callee is tried, to take the most profitable.
    pub inline_limits: [Limit; 3],
    /// How many instructions a byte of compensation code or of a block's version must save.
    pub sink_price: f64,
    /// How often some block of a function must run for sinking to be worth the optimizer's time.
    pub sunk_runs: f64,
    /// How many taken branches a byte of duplicated code must save, and the most bytes that are duplicated for one.
    pub duplicate_price: f64,
    pub duplicate_size: u32,
    /// The most bytes that are duplicated to save a jump of which nothing is known.
    pub duplicate_return_size: u32,
    /// How often an import must be called from one place to go without its stub, if it is near and if it is distant.
    /// Intel's processors lose more on many indirect calls to distant targets than the stubs' jumps cost.
    pub near_import_calls: f64,
    pub distant_import_calls: f64,
    /// The same for estimated counts, which may miss the hottest calls: the samples of those lie in the library.
    pub estimated_distant_import_calls: f64,
    /// The share of the remaining calls that a target needs to be promoted to a direct call.
    pub promotion_share: f64,
    /// How often a function must be entered to be aligned.
    pub aligned_entries: f64,
    pub entry_align: u8,
    /// How often a loop must go round to be aligned, in all and for each time that the padding before it runs.
    pub aligned_trips: f64,
    pub trips_per_entry: u64,
    pub loop_align: u8,
}

/// How much of a callee may be inlined.
#[derive(Clone, Copy, Default)]
pub(crate) struct Limit {
    pub size: u32,
    pub with_frame: bool,
}

impl Tuning {
    pub fn largest_inlined(&self) -> u32 {
        self.inline_limits.iter().map(|limit| limit.size).max().unwrap_or(0)
    }
}

pub(crate) const TUNING: Tuning = Tuning {
    inline_price: 1.5e-8,
    large_program: 4 << 20,
    highest_repeat_surcharge: 4.0,
    estimate_surcharge: 7.0,
    inline_limits: [
        Limit { size: 256, with_frame: false },
        Limit { size: 224, with_frame: true },
        Limit { size: 640, with_frame: true },
    ],
    sink_price: 3e-8,
    sunk_runs: 3e-6,
    duplicate_price: 1e-7,
    duplicate_size: 96,
    duplicate_return_size: 24,
    near_import_calls: 2e-7,
    distant_import_calls: 1e-3,
    estimated_distant_import_calls: 1e-4,
    promotion_share: 0.6,
    aligned_entries: 1e-6,
    entry_align: 32,
    aligned_trips: 1e-5,
    trips_per_entry: 8,
    loop_align: 32,
};
