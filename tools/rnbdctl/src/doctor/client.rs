// SPDX-License-Identifier: GPL-2.0

//! The checks of a client's paths and disks.

use std::time::UNIX_EPOCH;

use super::{network, Doctor};
use crate::{
    advice, config, key,
    map::Mapped,
    state::{Client, Disk, Path, Session},
    values::DEFAULT_PORT,
};

/// For how long a path that is up again stays suspect.
const SUSPECT_SECONDS: u64 = 600;

/// Whether `why` is what becomes of a path that drops only large packets.
fn may_be_mtu(why: &str) -> bool {
    why.contains("heartbeats but no data") || why.contains("transport retry counter exceeded")
}

/// The latest event of that kind, if it is recent. Such a path connects, and fails again under load.
fn recent_mtu_event(path: &Path) -> Option<String> {
    let now = UNIX_EPOCH.elapsed().ok()?.as_secs();
    let events = path.dir.lines("events")?;
    let latest = events.iter().rfind(|event| may_be_mtu(event))?;
    let (time, event) = latest.split_once(' ')?;
    let age = now.saturating_sub(time.split('.').next()?.parse().ok()?);
    (age <= SUSPECT_SECONDS).then(|| format!("{age} s ago: {event}"))
}

impl Doctor<'_> {
    fn mtu_fix(&self, path: &Path) -> String {
        let own = network::mtu(self.host, path);
        let own = own.map(|(netdev, mtu)| format!(" (here, {netdev} has {mtu})"));
        format!(
            "compare the MTU of both ends and of each switch between{}; \
             if they agree, look for a link that loses packets",
            own.unwrap_or_default()
        )
    }

    fn path(&mut self, session: &Session, path: &Path) {
        let detail = format!("{} of {} is {}", path.label(), session.name, path.state);
        if path.is_up() {
            return match recent_mtu_event(path) {
                Some(event) => self.warn("path", detail + ", but " + &event, &self.mtu_fix(path)),
                None => self.ok("path", detail),
            };
        }
        let fix = match &path.last_error {
            Some(why) if why.contains("allow-list") => format!(
                "unless {} was revoked on purpose, `rnbdctl allow` it on the server \
                 for each device of the session",
                path.source
            ),
            Some(why) if why.contains("key") || why.contains("prove") => {
                "see that this is the right server, and compare `rnbdctl host list` there with \
                 `rnbdctl list` here; `rnbdctl rekey` gives the session another key"
                    .into()
            }
            Some(why) if may_be_mtu(why) => self.mtu_fix(path),
            _ => format!(
                "run `rnbdctl recover {}`; if that fails, `rnbdctl doctor {}`",
                session.name.quoted(),
                path.label()
            ),
        };
        let why = path.last_error.as_ref().map(|why| format!(": {why}"));
        self.fail("path", detail + &why.unwrap_or_default(), &fix);
    }

    fn disk(&mut self, disk: &Disk) {
        let name = format!("{} ({})", disk.node, disk.label());
        let detail = format!("{name} is {}", disk.condition());
        match &disk.next_step {
            Some(next_step) => self.fail("disk", detail, next_step),
            None => self.ok("disk", detail),
        }
        if let Some(failures) = disk.past_failures() {
            let fix = "unless that has been done since, unmount and check its filesystem; \
                after a loss, resync its mirror in full";
            self.warn("disk", format_args!("{name} has had {failures}"), fix);
        }
        if let Some((what, fix)) = disk.writes.as_deref().and_then(advice::writes) {
            self.warn("writes", format_args!("writes to {name} {what}"), &fix);
        }
        if disk.protection.is_some_and(|has| !has.identity) {
            let detail = format!("the server cannot recognise {name} after a reboot");
            self.warn("identity", detail, "run `rnbdctl doctor` on the server");
        }
    }

    pub fn client(&mut self, client: &Client) {
        for session in &client.sessions {
            (session.paths.iter()).for_each(|path| self.path(session, path));
            session.disks.iter().for_each(|disk| self.disk(disk));
            let writers = session.disks.iter().filter(|disk| disk.mode != "ro");
            if writers.flat_map(|d| d.protection).any(|has| !has.record) {
                let detail = format!(
                    "the server of {} keeps no record of writers, so a disk may go on after \
                     another host has written to it",
                    session.name
                );
                let fix = "run `rnbdctl doctor` on the server; until it keeps one, unmap a disk \
                    here before another host maps it";
                self.warn("record", detail, fix);
            }
        }
    }

    /// Checks the file's disks, and those of its paths that no session has.
    pub fn configured(&mut self, wanted: &config::Session, disks: &Mapped) {
        let live = self.host.session_without_disks(&wanted.name);
        let key = wanted.key.as_deref().map(key::read).transpose();
        let key = key.unwrap_or_else(|error| {
            self.fail(
                "key",
                error,
                "put the host's key there, and run `rnbdctl doctor` as root",
            );
            None
        });
        if let Some((live, key)) = live.as_ref().zip(key.as_ref()) {
            if !live.fingerprints.contains(&key.fingerprint()) {
                let detail = format!("{} does not have the file's key", wanted.name);
                self.fail("key", detail, "run `rnbdctl apply`");
            }
        }
        for spec in &wanted.paths {
            let has = |live: &Session| spec.resolve().is_ok_and(|route| live.has(&route));
            if !live.as_ref().is_some_and(has) {
                self.reach(
                    spec,
                    wanted.options.port.unwrap_or(DEFAULT_PORT),
                    key.as_ref(),
                );
                if live.is_some() {
                    let detail = format!("{} lacks the path {spec}", wanted.name);
                    self.fail("path", detail, "run `rnbdctl apply`");
                }
            }
        }
        for disk in &wanted.disks {
            let (label, mode) = (
                format!("{}@{}", disk.device, wanted.name),
                disk.options.mode,
            );
            match disks.disk(self.host, &wanted.name, &disk.device) {
                None => self.fail("disk", label + " is not mapped", "run `rnbdctl apply`"),
                Some(live) if live.mode != mode.to_string() => {
                    let detail = format!("{label} is {}, and in the file {mode}", live.mode);
                    self.warn("config", detail, "`rnbdctl mode` changes both");
                }
                Some(_) => {}
            }
        }
    }
}
