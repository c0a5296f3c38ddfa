// SPDX-License-Identifier: GPL-2.0

//! The options of a disk and of a session, and the files in sysfs that hold them.

use clap::{builder::BoolishValueParser, Args};

use crate::{
    error::{bail, Result},
    state::{Host, Implementation},
    sysfs::Dir,
    values::{
        Attempts, HeartbeatTimeout, Mode, Policy, PollQueues, RetryDelay, Seconds, Timeout, Tos,
    },
};

// Each is an option, its file, and the word for it among the client's features.
const IO_TIMEOUT: &str = "io_timeout";
const PROTECT_WRITES: &str = "protect_writes";

/// What the C client has no equivalent of. `map_device` takes all of them.
pub const RUST_ONLY: [&str; 6] = [
    IO_TIMEOUT,
    PROTECT_WRITES,
    "no_path_timeout",
    "heartbeat_timeout_ms",
    "retry_delay_ms",
    "tos",
];

#[derive(Args, Clone, Default, PartialEq)]
pub struct DiskOptions {
    /// rw is the only writer; migration is one of at most two; shared is one of many
    #[arg(short, long, default_value_t, ignore_case = true)]
    pub mode: Mode,
    /// How long I/O waits when every path is lost, or 'forever'; 600 by default
    #[arg(long, value_name = "SECONDS")]
    pub no_path_timeout: Option<Timeout>,
    /// Stop the disk when a request takes this long; 0, no limit, by default
    #[arg(long, value_name = "SECONDS")]
    pub io_timeout: Option<Seconds>,
    /// With no, keep no copies and write nothing through: a lost cache then stops the disk
    #[arg(long, value_name = "yes|no", value_parser = BoolishValueParser::new())]
    pub protect_writes: Option<bool>,
    /// Queues for polled I/O, or -1 for one per CPU; the disk needs a session to itself
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    pub poll_queues: Option<PollQueues>,
}

#[derive(Args, Clone, Default, PartialEq)]
pub struct SessionOptions {
    /// The server's port; 1234 by default
    #[arg(long)]
    pub port: Option<u16>,
    /// How a request's path is chosen; min-inflight by default
    #[arg(long, ignore_case = true)]
    pub policy: Option<Policy>,
    /// How long a path may be silent; by default 9000 between Rust ends, and else 35000
    #[arg(long, value_name = "MS")]
    pub heartbeat_timeout_ms: Option<HeartbeatTimeout>,
    /// The longest pause between attempts to reconnect; 30000 by default
    #[arg(long, value_name = "MS")]
    pub retry_delay_ms: Option<RetryDelay>,
    /// Failed attempts after which a path stays down; -1, no limit, by default
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    pub max_reconnect_attempts: Option<Attempts>,
    /// The RoCE type of service
    #[arg(long, value_name = "N")]
    pub tos: Option<Tos>,
}

/// A sysfs file, and what it should read.
pub struct Setting {
    pub file: &'static str,
    pub value: String,
}

impl Setting {
    fn of(file: &'static str, value: Option<impl ToString>) -> Option<Self> {
        let value = value?.to_string();
        Some(Self { file, value })
    }

    pub fn check_support(&self, host: &Host) -> Result {
        if RUST_ONLY.contains(&self.file) && host.implementation("rnbd_client") == Implementation::C
        {
            bail!("the C client has no {}", self.file);
        }
        if [IO_TIMEOUT, PROTECT_WRITES].contains(&self.file) && !host.client_has(self.file) {
            bail!(
                "the loaded rnbd_client is too old for {}; load a newer one",
                self.file
            );
        }
        Ok(())
    }

    /// Whether `apply` fails without it. A mirror relies on its legs' timeouts.
    pub fn is_essential(&self) -> bool {
        self.file == IO_TIMEOUT
    }

    pub fn write(&self, dir: &Dir) -> Result {
        dir.write(self.file, &self.value, &[])
    }
}

impl DiskOptions {
    pub fn settings(&self, host: &Host) -> Vec<Setting> {
        // A client without `io_timeout` already does what 0 asks for.
        let io_timeout = self.io_timeout.map(|seconds| seconds.0);
        let io_timeout = io_timeout.filter(|&seconds| seconds != 0 || host.client_has(IO_TIMEOUT));
        let settings = [
            Setting::of("no_path_timeout", self.no_path_timeout),
            Setting::of(IO_TIMEOUT, io_timeout),
            Setting::of(
                PROTECT_WRITES,
                (self.protect_writes).map(|on| if on { "yes" } else { "no" }),
            ),
        ];
        settings.into_iter().flatten().collect()
    }

    pub fn polls(&self) -> bool {
        self.poll_queues.is_some_and(|queues| queues.0 != 0)
    }
}

impl SessionOptions {
    /// These, and where they say nothing, the `other` ones.
    pub fn or(&self, other: &Self) -> Self {
        Self {
            port: self.port.or(other.port),
            policy: self.policy.or(other.policy),
            heartbeat_timeout_ms: self.heartbeat_timeout_ms.or(other.heartbeat_timeout_ms),
            retry_delay_ms: self.retry_delay_ms.or(other.retry_delay_ms),
            max_reconnect_attempts: self.max_reconnect_attempts.or(other.max_reconnect_attempts),
            tos: self.tos.or(other.tos),
        }
    }

    pub fn settings(&self) -> Vec<Setting> {
        let settings = [
            Setting::of("mpath_policy", self.policy),
            Setting::of(
                "heartbeat_timeout_ms",
                self.heartbeat_timeout_ms.map(|n| n.0),
            ),
            Setting::of("retry_delay_ms", self.retry_delay_ms.map(|n| n.0)),
            Setting::of(
                "max_reconnect_attempts",
                self.max_reconnect_attempts.map(|n| n.0),
            ),
            Setting::of("tos", self.tos.map(|n| n.0)),
        ];
        settings.into_iter().flatten().collect()
    }
}
