// SPDX-License-Identifier: GPL-2.0

//! A transport's line in `/proc/self/mountstats`.

use kernel::{
    seq_file::SeqFile,
    seq_print,
    sync::atomic::{Atomic, Relaxed},
};
use sunrpc::Statistics;

pub(crate) struct Counter(Atomic<u64>);

impl Default for Counter {
    fn default() -> Self {
        Self(Atomic::new(0))
    }
}

impl Counter {
    #[inline]
    pub(crate) fn add(&self, amount: usize) {
        self.0.add(amount as u64, Relaxed);
    }

    fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

#[derive(Default)]
pub(crate) struct Counters {
    pub(crate) read_segments: Counter,
    pub(crate) write_segments: Counter,
    pub(crate) reply_segments: Counter,
    pub(crate) bytes_offered: Counter,
    pub(crate) bytes_returned: Counter,
    pub(crate) bytes_copied_out: Counter,
    pub(crate) bytes_copied_in: Counter,
    pub(crate) failed_calls: Counter,
    pub(crate) bad_replies: Counter,
    pub(crate) long_calls: Counter,
    /// Those that were in use when their connection closed.
    pub(crate) regions_reclaimed: Counter,
    pub(crate) regions_allocated: Counter,
    pub(crate) local_invalidations: Counter,
    pub(crate) ring_empty: Counter,
}

impl Counters {
    /// nfs-utils knows the numbers by their order.
    pub(crate) fn show(&self, common: &Statistics, file: &SeqFile) {
        let (port, orphaned_regions, replies_before_sends) = (0, 0, 0);
        let numbers: [u64; 27] = [
            port,
            common.binds,
            common.connects,
            common.connect_seconds,
            common.idle_seconds,
            common.sends,
            common.receives,
            common.bad_xids,
            common.in_flight_sum,
            common.backlog_sum,
            self.read_segments.get(),
            self.write_segments.get(),
            self.reply_segments.get(),
            self.bytes_offered.get(),
            self.bytes_returned.get(),
            self.bytes_copied_out.get(),
            self.bytes_copied_in.get(),
            common.regrown_bytes,
            self.failed_calls.get(),
            self.bad_replies.get(),
            self.long_calls.get(),
            self.regions_reclaimed.get(),
            orphaned_regions,
            self.regions_allocated.get(),
            self.local_invalidations.get(),
            self.ring_empty.get(),
            replies_before_sends,
        ];
        seq_print!(file, "\txprt:\trdma");
        for number in numbers {
            seq_print!(file, " {}", number);
        }
        seq_print!(file, "\n");
    }
}
