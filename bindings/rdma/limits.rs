// SPDX-License-Identifier: GPL-2.0

//! The limits of a device.

/// What a device can do.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Limits {
    /// Work requests in one queue.
    pub queue_entries: usize,
    /// Entries in one completion queue.
    pub completion_entries: usize,
    /// Pieces that one send may gather.
    pub send_segments: usize,
    /// Pages in one fast-registration region.
    pub region_pages: usize,
    /// Completion vectors.
    pub vectors: usize,
    /// RDMA reads that a peer may have in flight on one connection.
    pub peer_reads: usize,
}

impl Limits {
    /// Work requests in each of a connection's two queues, which share a completion queue.
    pub fn entries_per_queue(&self) -> usize {
        self.queue_entries.min(self.completion_entries / 2)
    }
}
