// SPDX-License-Identifier: GPL-2.0

//! The metrics that there are.

/// A name, a type and a help text.
pub type Family = (&'static str, &'static str, &'static str);

pub const MODULE: Family = (
    "rnbd_module_info",
    "gauge",
    "An end whose module is loaded.",
);
pub const DISK: Family = (
    "rnbd_disk_info",
    "gauge",
    "A mapped disk, with its node and mode.",
);
pub const OPEN: Family = (
    "rnbd_disk_open",
    "gauge",
    "Whether the disk's requests go to the server.",
);
pub const SIZE: Family = ("rnbd_disk_size_bytes", "gauge", "The size of the disk.");
pub const LOST: Family = (
    "rnbd_disk_lost_writes",
    "gauge",
    "Whether the disk is stopped because writes may be lost.",
);
pub const IO: Family = (
    "rnbd_disk_io",
    "gauge",
    "What becomes of the disk's requests.",
);
pub const CAUSE: Family = (
    "rnbd_disk_cause",
    "gauge",
    "Why the disk cannot do all of its I/O.",
);
pub const STALLED: Family = (
    "rnbd_disk_stalled_seconds",
    "gauge",
    "The age of the disk's oldest request if that is overdue, or else 0.",
);
pub const FAILED: Family = (
    "rnbd_disk_failed_requests_total",
    "counter",
    "Requests that ended with an error.",
);
pub const LOSSES: Family = (
    "rnbd_disk_losses_total",
    "counter",
    "Times that writes may have been lost.",
);
pub const WRITES: Family = (
    "rnbd_disk_writes",
    "gauge",
    "What keeps the disk's acknowledged writes safe.",
);
pub const COPIED: Family = (
    "rnbd_disk_copied_bytes",
    "gauge",
    "Memory that holds copies of writes which the server has not flushed.",
);
pub const REPLAYS: Family = (
    "rnbd_disk_replays_total",
    "counter",
    "Times that such copies were sent again.",
);
pub const PROTECTION: Family = (
    "rnbd_disk_protection",
    "gauge",
    "What the server still knows of the disk after a reboot.",
);
pub const RECORD: Family = (
    "rnbd_server_record",
    "gauge",
    "The state of the record of writers.",
);
pub const CLAIM: Family = (
    "rnbd_claim_info",
    "gauge",
    "A writer in the server's record.",
);
pub const LATENCY: Family = (
    "rnbd_disk_request_duration_seconds",
    "histogram",
    "How long requests took.",
);
pub const EXPORT: Family = (
    "rnbd_export_info",
    "gauge",
    "A device that a client has open.",
);
pub const EXPORT_STALLED: Family = (
    "rnbd_export_stalled_seconds",
    "gauge",
    "The age of the export's oldest request if that is overdue, or else 0.",
);
pub const NAMED: Family = (
    "rnbd_named_export_present",
    "gauge",
    "Whether an exported name leads to a device.",
);
pub const HOST_PATHS: Family = (
    "rnbd_host_paths",
    "gauge",
    "Connected paths that were proved with that key of the host.",
);
pub const ACCESS: Family = (
    "rnbd_server_access_control",
    "gauge",
    "The state of the allow-list.",
);
pub const UP: Family = ("rnbd_path_up", "gauge", "Whether the path is connected.");
pub const REQUESTS: Family = (
    "rnbd_path_requests_total",
    "counter",
    "Requests, admin messages included.",
);
pub const BYTES: Family = (
    "rnbd_path_bytes_total",
    "counter",
    "Bytes of data and of RNBD messages.",
);
pub const IN_FLIGHT: Family = (
    "rnbd_path_requests_in_flight",
    "gauge",
    "Requests that have not ended.",
);
pub const FAILOVERS: Family = (
    "rnbd_path_failovers_total",
    "counter",
    "Requests that moved to this path.",
);
pub const RECONNECTS: Family = (
    "rnbd_path_reconnects_total",
    "counter",
    "Attempts to reconnect.",
);
pub const ROUND_TRIP: Family = (
    "rnbd_path_round_trip_seconds",
    "gauge",
    "The last heartbeat's round trip.",
);
