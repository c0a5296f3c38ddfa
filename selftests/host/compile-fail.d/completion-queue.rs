// SPDX-License-Identifier: GPL-2.0

//! E0616: a completion queue cannot be freed apart from its queue pair

use rdma::{Connection, Handler};

pub fn case<H: Handler>(connection: Connection<H>) {
    #[cfg(not(broken))]
    drop(connection);
    #[cfg(broken)]
    drop(connection.queues);
}
