//! Puts events in time order, in bounded memory.
//!
//! Each processor has a buffer, and the recorder empties them in turn, so a sample can precede the mapping that
//! explains it. But nothing in a round is older than the newest event of the round before last. Decompression delays
//! events against the marks between rounds, hence a further round of patience.

use std::collections::VecDeque;

use super::Event;

const ROUNDS_HELD: usize = 2;
/// Rounds smaller than this, in bytes of records, are taken together: the decompressor holds back as much.
const MIN_ROUND_SIZE: usize = 512 << 10;
/// Where a round is taken to end in a file that marks none, and in one that does.
const UNMARKED_ROUND_SIZE: usize = 2 << 20;
const MAX_ROUND_SIZE: usize = 256 << 20;

#[derive(Default)]
pub(super) struct TimeOrder {
    pending: Vec<(u64, Event)>,
    newest: u64,
    /// The newest time at the end of each of the last rounds.
    round_ends: VecDeque<u64>,
    round_size: usize,
    has_marks: bool,
}

impl TimeOrder {
    pub fn push(&mut self, time: u64, size: usize, event: Event, deliver: impl FnMut(Event)) {
        self.pending.push((time, event));
        self.newest = self.newest.max(time);
        self.round_size += size;
        if self.round_size >= if self.has_marks { MAX_ROUND_SIZE } else { UNMARKED_ROUND_SIZE } {
            self.advance(deliver);
        }
    }

    pub fn end_round(&mut self, deliver: impl FnMut(Event)) {
        self.has_marks = true;
        if self.round_size >= MIN_ROUND_SIZE {
            self.advance(deliver);
        }
    }

    pub fn finish(mut self, deliver: impl FnMut(Event)) {
        self.deliver_until(u64::MAX, deliver);
    }

    fn advance(&mut self, deliver: impl FnMut(Event)) {
        self.round_size = 0;
        self.round_ends.push_back(self.newest);
        if self.round_ends.len() > ROUNDS_HELD
            && let Some(limit) = self.round_ends.pop_front()
        {
            self.deliver_until(limit, deliver);
        }
    }

    fn deliver_until(&mut self, limit: u64, deliver: impl FnMut(Event)) {
        self.pending.sort_by_key(|&(time, _)| time);
        let ready = self.pending.partition_point(|&(time, _)| time <= limit);
        self.pending.drain(..ready).map(|(_, event)| event).for_each(deliver);
    }
}
