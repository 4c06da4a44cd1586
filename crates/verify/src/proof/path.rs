use hotfold_base::Addr;

use super::footprint::Footprint;
use crate::symbolic::State;

/// Where the new code has got to.
#[derive(Clone)]
pub(super) struct Path {
    pub state: State,
    pub footprint: Footprint,
    /// The last instruction that it ran.
    pub at: Addr,
    /// Whether it has written a register or a flag, and made no access of its own.
    pub has_computed: bool,
    pub branches: u32,
    /// How things stood when it last went back to try again.
    last_retry: Option<Box<(State, Footprint)>>,
}

impl Path {
    pub fn new(state: State, at: Addr) -> Self {
        Self { state, footprint: Footprint::default(), at, has_computed: false, branches: 0, last_retry: None }
    }

    /// Whether nothing but a counter has changed since it last took this branch. That is how a store is tried again
    /// after it has lost its reservation, and the processor promises that this ends.
    pub fn has_come_round(&mut self) -> bool {
        let Some(last) = self.last_retry.replace(Box::new((self.state.clone(), self.footprint.clone()))) else {
            return false;
        };
        let (state, footprint) = *last;
        (&state, &footprint.spills, footprint.matched.len())
            == (&self.state, &self.footprint.spills, self.footprint.matched.len())
            && footprint.counter_stores < self.footprint.counter_stores
    }
}
