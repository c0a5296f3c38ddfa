// SPDX-License-Identifier: GPL-2.0

//! The `[[session]]` tables.

use std::path::{Path, PathBuf};

use serde::Deserialize;
use toml::Spanned;

use super::{key_file, mistake, repeated, Checked};
use crate::{
    address::PathSpec,
    name::Name,
    options::{DiskOptions, SessionOptions},
    values::{
        normal, Attempts, DeviceName, HeartbeatTimeout, Mode, Policy, PollQueues, RetryDelay,
        Seconds, SessionName, Timeout, Tos, Within,
    },
};

/// The field by which `map` marks its entries.
pub const UNTIL_UNMAP: &str = "until_unmap";

#[derive(Clone, Default, PartialEq)]
pub struct Session {
    pub name: Name,
    pub paths: Vec<PathSpec>,
    /// The file that has its key.
    pub key: Option<PathBuf>,
    pub options: SessionOptions,
    pub disks: Vec<Disk>,
}

#[derive(Clone, PartialEq)]
pub struct Disk {
    pub device: Name,
    pub options: DiskOptions,
    /// Whether `unmap` takes it out of the file.
    pub until_unmap: bool,
}

impl Session {
    pub fn position(&self, device: &Name) -> Option<usize> {
        let wanted = normal(device);
        self.disks
            .iter()
            .position(|it| normal(&it.device) == wanted)
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[session]] table")]
pub(super) struct SessionTable {
    pub(super) name: Spanned<SessionName>,
    paths: Spanned<Vec<Spanned<PathSpec>>>,
    key: Option<Spanned<String>>,
    port: Option<Within<0, 65535>>,
    policy: Option<Policy>,
    heartbeat_timeout_ms: Option<HeartbeatTimeout>,
    retry_delay_ms: Option<RetryDelay>,
    max_reconnect_attempts: Option<Attempts>,
    tos: Option<Tos>,
    #[serde(default)]
    disk: Vec<DiskTable>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[session.disk]] table")]
struct DiskTable {
    device: Spanned<DeviceName>,
    #[serde(default)]
    mode: Mode,
    no_path_timeout: Option<Timeout>,
    io_timeout: Option<Seconds>,
    protect_writes: Option<bool>,
    poll_queues: Option<PollQueues>,
    #[serde(default)]
    until_unmap: bool,
}

impl SessionTable {
    pub(super) fn check(self, directory: &Path) -> Checked<Session> {
        let paths = self.paths.get_ref();
        if paths.is_empty() {
            return mistake(self.paths.span(), "a session needs a path");
        }
        let mut indexed = paths.iter().enumerate();
        if let Some((_, path)) = indexed.find(|(index, path)| paths[..*index].contains(path)) {
            return mistake(
                path.span(),
                format!("the path {} is repeated", path.get_ref()),
            );
        }
        if self.disk.is_empty() {
            return mistake(self.name.span(), "a session needs a [[session.disk]]");
        }
        let key = |disk: &DiskTable| normal(&disk.device.get_ref().0);
        if let Some(DiskTable { device, .. }) = repeated(&self.disk, key) {
            return mistake(
                device.span(),
                format!("the device {} is repeated", device.get_ref().0),
            );
        }
        let polling = self
            .disk
            .iter()
            .find(|disk| disk.poll_queues.is_some_and(|n| n.0 != 0));
        if let Some(disk) = polling.filter(|_| self.disk.len() > 1) {
            return mistake(
                disk.device.span(),
                "a disk with poll_queues needs a session to itself",
            );
        }
        let disks = self.disk.into_iter().map(|disk| Disk {
            device: disk.device.into_inner().0,
            until_unmap: disk.until_unmap,
            options: DiskOptions {
                mode: disk.mode,
                no_path_timeout: disk.no_path_timeout,
                io_timeout: disk.io_timeout,
                protect_writes: disk.protect_writes,
                poll_queues: disk.poll_queues,
            },
        });
        Ok(Session {
            name: self.name.into_inner().0,
            paths: self
                .paths
                .into_inner()
                .into_iter()
                .map(Spanned::into_inner)
                .collect(),
            key: self.key.map(|key| key_file(&key, directory)).transpose()?,
            options: SessionOptions {
                port: self.port.map(|port| port.0 as u16),
                policy: self.policy,
                heartbeat_timeout_ms: self.heartbeat_timeout_ms,
                retry_delay_ms: self.retry_delay_ms,
                max_reconnect_attempts: self.max_reconnect_attempts,
                tos: self.tos,
            },
            disks: disks.collect(),
        })
    }
}
