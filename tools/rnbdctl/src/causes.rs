// SPDX-License-Identifier: GPL-2.0

//! What the modules' errnos mean, and what to do about them.

use libc::*;

use crate::sysfs::Causes;

/// A path does not connect.
pub const CONNECT: Causes<'_> = &[
    (EHOSTUNREACH, "the server's address does not answer; check the address and the link"),
    (ENETUNREACH, "there is no route to the server; see `ip route`"),
    (ETIMEDOUT, "the server does not answer; check that it has loaded rnbd_server, that its RDMA link is up, and that UDP port 4791 is open for RoCE"),
    (ENODEV, "no RDMA device leads to the server; see `rdma link`"),
    (ENETDOWN, "the link is down; see `rdma link`"),
    (EADDRNOTAVAIL, "the source is not an address of an RDMA device of this host; see `ip address` and `rdma link`"),
    (ECONNRESET, "the server refuses the connection: rnbd_server does not listen on this port, or another client has this session name, or a dead one still has it"),
    (ECONNABORTED, "the session has no path up; try `rnbdctl recover`"),
    (EUSERS, "the server has reached its max_paths, or this host its share of that"),
    (EDQUOT, "the server has reached its max_sessions, or this host its share of that"),
    (EMLINK, "the server has reached its max_connections, or this host its share of that"),
    (ENOBUFS, "the server has reached its max_memory_mb, or this host its share of that"),
    (EMEDIUMTYPE, "the RDMA adapter of this host or of the server is iWARP, which lacks immediate data; use a path over InfiniBand or RoCE"),
    (ENOPROTOOPT, "the driver of this host's or of the server's RDMA adapter cannot take a memory key back from a peer; use a path over another adapter"),
    (ENOMEM, "this host or the server is out of memory"),
    (EINTR, "interrupted"),
];

/// A path has a key, and the two ends do not agree on it. Before [`OPEN`] and [`CONNECT`].
pub const KEY: Causes<'_> = &[
    (ENOKEY, "the server does not know the key's host; `rnbdctl host list` there shows those that it does"),
    (EKEYREJECTED, "the key is wrong: the server has other keys for that host, or the session exists with another key or none; compare `rnbdctl host list` there with `rnbdctl list` here"),
    (EBADE, "the server has not proved that it knows the key: it is the C server or an older one, or another machine answers at its address"),
];

/// The server was reached, and does not open the device.
pub const OPEN: Causes<'_> = &[
    (ENOENT, "the server has no such device, neither as an export nor beneath its dev_search_path; `rnbdctl discover` shows what it offers"),
    (ENOKEY, "the session has no key, and no rule of the server admits this address; give --key, or see `rnbdctl allow` on the server"),
    (EOPNOTSUPP, "the server is the C one or too old for the mode shared, or the device's blocks are larger than 32 KiB"),
    (ENOSPC, "the device has as many writers as it can"),
    (ESTALE, "another writer has had the device since this session; map it in a new session"),
    (ENOTBLK, "on the server, that is not a block device"),
    (EPERM, "another session has the device open for writing, or has a claim on it; `rnbdctl list` on the server shows which; unmount and unmap it on that host, or revoke that host"),
    (EBUSY, "the device is in use on the server: it is mounted or in an array or volume group there, or its disk or one of its partitions is exported; see `lsblk` there"),
    (EREMOTEIO, "the server cannot store its record of writers; run `rnbdctl doctor` there"),
    (EUCLEAN, "the server's record of writers is damaged, so another host may have the device; run `rnbdctl doctor` there"),
    (EACCES, "the server's allow-list forbids this access, or the device is read-only; see `rnbdctl allow` on the server"),
    (EAGAIN, "the server has not loaded its allow-list yet, and has no rule for this; run `rnbdctl apply` or `rnbdctl allow` there"),
    (EEXIST, "the session already has this device, perhaps by another name, or a path is given twice"),
    (ENFILE, "the server has reached its max_devices, or this host its share of that"),
    (EINVAL, "the kernel or the server rejects a name or a value; `dmesg` says which"),
];

/// `discover`, before those of a map.
pub const DISCOVER: Causes<'_> = &[
    (EOPNOTSUPP, "the server cannot list its devices: it is the C one or an older one, or its extensions are off"),
    (E2BIG, "the server lists more devices than this client takes; name one"),
];

/// `access_mode`, before [`OPEN`] and [`CONNECT`].
pub const MODE: Causes<'_> = &[
    (EBUSY, "the disk is open, which it must not be for a change to or from ro, or the device is in use on the server"),
    (EOPNOTSUPP, "the server is the C one or too old to change a mode; unmap the disk, and map it again"),
    (ENOTCONN, "the disk is not running; `rnbdctl list` says why"),
    (EROFS, "the server refuses the disk's writes; see `rnbdctl allow` there"),
];

/// A session's `key`.
pub const REKEY: Causes<'_> = &[(
    EKEYREJECTED,
    "the session belongs to another host than the key",
)];

pub const EXPORT: Causes<'_> = &[(
    EEXIST,
    "the name stands for another device; unexport it first",
)];

pub const PORT: Causes<'_> = &[(
    EADDRINUSE,
    "something else listens on that port; see `rdma resource show cm_id`",
)];

/// `add_path`, before [`KEY`] and [`CONNECT`].
pub const ADD_PATH: Causes<'_> = &[
    (EEXIST, "the session has this path already"),
    (EACCES, "the server's allow-list does not give this address all of the session's devices; see `rnbdctl allow` on the server"),
    (ENOSPC, "the session has as many paths as it can"),
    (ECONNRESET, "the server refuses the connection: rnbd_server does not listen there, or it is not this session's server"),
];

pub const RECONNECT: Causes<'_> = &[
    (ENOTCONN, "the path does not connect"),
    (
        EBUSY,
        "the path is being connected or closed; try again in a moment",
    ),
];

/// `remap_device`, before [`OPEN`] and [`CONNECT`].
pub const REMAP: Causes<'_> = &[
    (EALREADY, "the disk is open"),
    (
        ESTALE,
        "it is not safe for the disk to go on; `rnbdctl list` says why",
    ),
    (ENODEV, "the disk is being unmapped"),
];

/// `remap_device` of a disk that has timed out, before [`REMAP`].
pub const TIMED_OUT: Causes<'_> = &[
    (EBUSY, "its overdue requests are still unanswered, or something on the server uses the device; run `rnbdctl doctor` there, and try again when the device is well"),
];

pub const UNMAP: Causes<'_> = &[
    (EBUSY, "the disk is in use"),
    (EIO, "its device has failed the last flush, so writes may be lost; check its content, and then unmap it again"),
    (ENOTEMPTY, "this host may have the only copy of some writes; bring the disk back as `rnbdctl list` says, or give them up with --force"),
    (EALREADY, "the disk is being unmapped already"),
];

pub const RESIZE: Causes<'_> = &[(ENOENT, "the disk is closed; `rnbdctl list` says what to do")];

pub const RELEASE: Causes<'_> = &[
    (ENOENT, "the record has no such entry"),
    (EBUSY, "a client has the device open for writing; unmount and unmap it there, or revoke that client"),
    (EREMOTEIO, "the server cannot store its record of writers; `rnbdctl doctor` says where"),
];
