//! Puts events in time order, in bounded memory.
//!
//! Each processor has a buffer, and the recorder empties them in turn, so a sample can precede the mapping that
//! explains it. But nothing in a round is older than the newest event of the round before last. Decompression delays
//! events against the marks between rounds, so events are held for one more round.

use std::collections::VecDeque;

use super::event::Event;

const ROUNDS_HELD: usize = 2;
/// Rounds smaller than this, in bytes of records, are taken together: the decompressor holds back as much.
const MIN_ROUND_SIZE: usize = 512 << 10;
/// A round is taken to end once its events fill this much memory, as happens in a file that marks none.
const MAX_ROUND_MEMORY: usize = 128 << 20;

#[derive(Default)]
pub(super) struct TimeOrder {
    pending: Vec<(u64, Event)>,
    newest: u64,
    /// The newest time at the end of each of the last rounds.
    round_ends: VecDeque<u64>,
    round_size: usize,
    round_memory: usize,
}

impl TimeOrder {
    pub fn push(&mut self, time: u64, size: usize, event: Event) {
        self.newest = self.newest.max(time);
        self.round_size += size;
        self.round_memory += event.memory();
        self.pending.push((time, event));
    }

    pub fn is_round_overdue(&self) -> bool {
        self.round_memory >= MAX_ROUND_MEMORY
    }

    pub fn end_round(&mut self, deliver: impl FnMut(u64, Event)) {
        if self.round_size >= MIN_ROUND_SIZE {
            self.advance(deliver);
        }
    }

    pub fn finish(mut self, deliver: impl FnMut(u64, Event)) {
        self.deliver_until(u64::MAX, deliver);
    }

    fn advance(&mut self, deliver: impl FnMut(u64, Event)) {
        (self.round_size, self.round_memory) = (0, 0);
        self.round_ends.push_back(self.newest);
        if self.round_ends.len() > ROUNDS_HELD
            && let Some(limit) = self.round_ends.pop_front()
        {
            self.deliver_until(limit, deliver);
        }
    }

    fn deliver_until(&mut self, limit: u64, mut deliver: impl FnMut(u64, Event)) {
        self.pending.sort_by_key(|&(time, _)| time);
        let ready = self.pending.partition_point(|&(time, _)| time <= limit);
        self.pending.drain(..ready).for_each(|(time, event)| deliver(time, event));
    }
}
