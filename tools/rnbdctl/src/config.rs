// SPDX-License-Identifier: GPL-2.0

//! The configuration file.

mod editor;
mod rewrite;

use std::{collections::HashSet, fmt::Display, fs, hash::Hash, ops::Range, path::Path};

use rnbd_proto::allow::Rule;
use serde::Deserialize;
use toml::Spanned;

use crate::{
    address::PathSpec,
    error::{Error, Result},
    name::{plain, Name},
    options::{DiskOptions, SessionOptions},
    rules,
    values::{
        normal, Access, Attempts, DeviceName, HeartbeatTimeout, Mode, Policy, PollQueues,
        RetryDelay, Seconds, SessionName, Timeout, Tos, Within,
    },
};
pub use editor::Editor;

pub struct Config {
    pub sessions: Vec<Session>,
    /// `None` without a `[server]` table. An empty list admits nobody.
    pub rules: Option<Vec<Rule>>,
    /// The devices to export without their write cache; `None` as above.
    pub write_through: Option<Vec<Name>>,
}

pub struct Session {
    pub name: Name,
    pub paths: Vec<PathSpec>,
    pub options: SessionOptions,
    pub disks: Vec<Disk>,
}

pub struct Disk {
    pub device: Name,
    pub options: DiskOptions,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(default)]
    session: Vec<SessionTable>,
    server: Option<ServerTable>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[session]] table")]
struct SessionTable {
    name: Spanned<SessionName>,
    paths: Spanned<Vec<Spanned<PathSpec>>>,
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
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [server] table")]
struct ServerTable {
    #[serde(default)]
    allow: Vec<RuleTable>,
    #[serde(default)]
    write_through: Vec<Spanned<DeviceName>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[server.allow]] table")]
struct RuleTable {
    client: Spanned<String>,
    device: DeviceName,
    access: Access,
}

/// What is wrong, and at which byte.
struct Mistake(usize, String);

type Checked<T> = std::result::Result<T, Mistake>;

fn mistake<T>(span: Range<usize>, message: impl Display) -> Checked<T> {
    Err(Mistake(span.start, message.to_string()))
}

/// The first item that has the same key as an earlier one.
fn repeated<T, K: Eq + Hash>(items: &[T], key: impl Fn(&T) -> K) -> Option<&T> {
    let mut seen = HashSet::new();
    items.iter().find(|item| !seen.insert(key(item)))
}

impl SessionTable {
    fn check(self) -> Checked<Session> {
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

impl ServerTable {
    fn write_through(&self) -> Checked<Vec<Name>> {
        let name = |device: &Spanned<DeviceName>| match device.get_ref().0.as_bytes() {
            b"*" => mistake(device.span(), "write_through takes names, not *"),
            _ => Ok(device.get_ref().0.clone()),
        };
        self.write_through.iter().map(name).collect()
    }

    fn check(self) -> Checked<Vec<Rule>> {
        let (mut rules, mut subjects) = (Vec::new(), HashSet::new());
        for RuleTable {
            client,
            device,
            access,
        } in self.allow
        {
            let clients =
                rules::clients(client.get_ref()).or_else(|why| mistake(client.span(), why))?;
            let rule = rules::rule(clients, &device, access);
            if !subjects.insert(rules::key(&rule.subject)) {
                return mistake(
                    client.span(),
                    format!("a second rule for {clients} {}", device.0),
                );
            }
            rules.push(rule);
        }
        Ok(rules)
    }
}

/// Shows how to make a list of the table or the value at byte `at`.
fn list_form(text: &str, at: usize) -> Option<String> {
    let (before, rest) = text.split_at_checked(at)?;
    let before = before.rsplit(['\n', '{', ',']).next()?;
    if let Some((key, _)) = before.split_once('=') {
        let form = "[\"one\", \"another\"]";
        let form = if rest.starts_with('{') {
            "[{ ... }]"
        } else {
            form
        };
        return Some(format!("this must be a list: {} = {form}", key.trim()));
    }
    let line = format!("{before}{}", rest.lines().next()?);
    let name = line.split(']').next()?.rsplit_once('[')?.1.trim();
    // In a name with a dot, the mistake may be in the part before it.
    let name = match name.split_once('.') {
        Some(("session", _)) if !text.contains("[[session]]") => "session",
        _ => name,
    };
    Some(format!(
        "there can be several of these, so each begins with [[{name}]]"
    ))
}

fn parse(bytes: &[u8]) -> Checked<Config> {
    let text = std::str::from_utf8(bytes).map_err(|error| {
        Mistake(
            error.valid_up_to(),
            "this is not UTF-8; save the file so".into(),
        )
    })?;
    let file: File = toml::from_str(text).or_else(|error| {
        let (span, message) = (error.span().unwrap_or_default(), error.message());
        let form = message.ends_with("expected a sequence");
        let form = form.then(|| list_form(text, span.start)).flatten();
        mistake(span, form.as_deref().unwrap_or(message))
    })?;
    let key = |session: &SessionTable| session.name.get_ref().0.clone();
    if let Some(SessionTable { name, .. }) = repeated(&file.session, key) {
        return mistake(
            name.span(),
            format!("the session {} is repeated", name.get_ref().0),
        );
    }
    let sessions = file.session.into_iter().map(SessionTable::check);
    Ok(Config {
        sessions: sessions.collect::<Checked<_>>()?,
        write_through: file
            .server
            .as_ref()
            .map(ServerTable::write_through)
            .transpose()?,
        rules: file.server.map(ServerTable::check).transpose()?,
    })
}

pub fn read(path: &Path) -> Result<Config> {
    let bytes = fs::read(path).map_err(|error| Error::usage(error).context(path.display()))?;
    check(path, &bytes)
}

/// Parses what was read from `path`.
fn check(path: &Path, bytes: &[u8]) -> Result<Config> {
    parse(bytes).map_err(|Mistake(offset, message)| {
        let line = 1 + bytes
            .iter()
            .take(offset)
            .filter(|&&byte| byte == b'\n')
            .count();
        Error::usage(plain(message.as_bytes()))
            .context(format_args!("{}, line {line}", path.display()))
    })
}
