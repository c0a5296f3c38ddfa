// SPDX-License-Identifier: GPL-2.0

//! The limits of a device.

/// The page size of every region. All adapters support it.
pub(crate) const REGION_PAGE: usize = 4096;

/// Gather entries to ask for if the driver refuses what its attributes allow.
const MODEST_SEGMENTS: usize = 4;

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
    /// Pieces that one send may gather, even if the driver refuses a queue pair with the most.
    pub fn sure_segments(&self) -> usize {
        self.send_segments.clamp(1, MODEST_SEGMENTS)
    }

    /// Work requests in each of a connection's two queues, which share a completion queue.
    pub fn entries_per_queue(&self) -> usize {
        self.queue_entries.min(self.completion_entries / 2)
    }
}
