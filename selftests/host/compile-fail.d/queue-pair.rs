// SPDX-License-Identifier: GPL-2.0

//! E0505: the queues cannot be freed under a borrowed queue pair

use rdma::{Connection, Handler};

pub fn case<H: Handler>(connection: Connection<H>) -> usize {
    // A counted reference may stay, and then finds the queue pair shut.
    #[cfg(not(broken))]
    let queue_pair = connection.queue_pair().clone();
    #[cfg(broken)]
    let queue_pair = connection.queue_pair();
    drop(connection);
    queue_pair.poll(1)
}
