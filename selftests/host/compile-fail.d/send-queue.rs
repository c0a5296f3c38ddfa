// SPDX-License-Identifier: GPL-2.0

//! E0521: a send queue cannot be used outside the lock that holds off its drain

use rdma::{Handler, QueuePair};

pub fn case<H: Handler>(queue_pair: &QueuePair<H>) {
    let mut kept = None;
    #[cfg(not(broken))]
    queue_pair.with(|queue, _| kept = Some(queue.room()));
    #[cfg(broken)]
    queue_pair.with(|queue, _| kept = Some(queue));
    drop(kept);
}
