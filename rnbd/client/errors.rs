// SPDX-License-Identifier: GPL-2.0

//! What the errnos of a connect and of an open mean.

use crate::proto::{attach::Bar, status::Cause};
use base::prelude::*;

/// What it means for a disk that the server answers `error` about its device.
pub(crate) fn cause_of(error: Error) -> Cause {
    match error {
        EAGAIN => Cause::ServerStarting,
        ENOENT | ENODEV | ENXIO => Cause::DeviceGone,
        EBUSY => Cause::DeviceBusy,
        EINPROGRESS => Cause::Stalled,
        EREMOTEIO => Cause::RecordUnwritable,
        EACCES | ENOKEY => Cause::NotAllowed,
        ENOTCONN => Cause::ClosedByServer,
        // Even a server without a record knows who is writing now.
        EPERM => Cause::Barred(Bar::AnotherWriter),
        // From one with a record, while its extension is switched off.
        ESTALE => Cause::Barred(Bar::NoRecord),
        _ => Cause::Refused(-error.to_errno()),
    }
}

/// Says in words why the open of a map failed with `error`.
pub(crate) fn explain_open(error: Error) -> &'static str {
    const HAS_WRITER: &str = "the server has another writer or its claim, \
        perhaps a dead session that it has not dropped yet";

    match error {
        EACCES | EREMOTEIO => cause_of(error).reason(),
        ENOKEY => "this session has no key, and the server has no rule for its address",
        EOPNOTSUPP => "the server lacks the extension for this, or the block size is too large",
        ENOSPC => "the device has all the writers that it may",
        ECONNABORTED => "no path to the server",
        EINTR => "interrupted by a signal",
        ENOMEM => "this host or the server is out of memory",
        ENOENT => "the server has no such device beneath its dev_search_path",
        ENOTBLK => "the server says that it is not a block device",
        EAGAIN => "the server's allow-list is pending, and has no rule for this yet",
        EBUSY => "the device is in use on the server, or its writer has not made room",
        EUCLEAN => "the server's record of writers is damaged",
        ESTALE => "this session had the device before another writer",
        ENFILE => "the server has reached max_devices, or this host its share",
        EPERM => HAS_WRITER,
        EEXIST => "the server has the device open for this session under another name",
        EINVAL => "the server rejects the name, or its reply is malformed",
        _ => "the server could not open the device",
    }
}

/// Says in words why a new session failed with `error`.
pub(crate) fn explain_connect(error: Error) -> &'static str {
    const NOT_LISTENING: &str = "the server does not listen, or still has a session of this name, \
        perhaps a dead one that it has not dropped yet";

    match error {
        EINTR | ENOMEM => explain_open(error),
        EINVAL => "an address, a name, 'heartbeat_timeout_ms' or 'retry_delay_ms' is not usable",
        ENOKEY => "the server does not know the key's host",
        EKEYREJECTED => "the server has another key for this host",
        EBADE => "the server does not prove that it knows the key",
        EAGAIN => "the server is starting, and does not know the key's host yet",
        EEXIST => "option 'path' gives the same path twice",
        EHOSTUNREACH => "this host has no RDMA route to the server",
        ENETUNREACH => "this host has no route to the server",
        EADDRNOTAVAIL => "this host has no such source address",
        ENODEV => "this host has no RDMA device for the path",
        ETIMEDOUT => "the server does not answer",
        ECONNRESET => NOT_LISTENING,
        _ => "the server refused the connection",
    }
}
