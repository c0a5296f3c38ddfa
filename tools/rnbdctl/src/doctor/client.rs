// SPDX-License-Identifier: GPL-2.0

//! The checks of a client's paths and disks.

use super::Doctor;
use crate::{
    config, map,
    state::{Client, Disk, Path, Session},
    values::DEFAULT_PORT,
};

impl Doctor<'_> {
    fn path(&mut self, session: &Session, path: &Path) {
        let detail = format!("{} of {} is {}", path.label(), session.name, path.state);
        if path.is_up() {
            return self.ok("path", detail);
        }
        let fix = match &path.last_error {
            Some(why) if why.contains("allow-list") => format!(
                "unless {} was revoked on purpose, `rnbdctl allow` it on the server \
                 for each device of the session",
                path.source
            ),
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
    pub fn configured(&mut self, wanted: &config::Session, disks: &[Disk]) {
        let live = self.host.session_among(&wanted.name, disks);
        for spec in &wanted.paths {
            let has = |live: &Session| spec.resolve().is_ok_and(|route| live.has(&route));
            if !live.as_ref().is_some_and(has) {
                self.reach(spec, wanted.options.port.unwrap_or(DEFAULT_PORT));
                if live.is_some() {
                    let detail = format!("{} lacks the path {spec}", wanted.name);
                    self.fail("path", detail, "run `rnbdctl apply`");
                }
            }
        }
        for config::Disk { device, .. } in &wanted.disks {
            if map::mapped(disks, &wanted.name, device).is_none() {
                let detail = format!("{device}@{} is not mapped", wanted.name);
                self.fail("disk", detail, "run `rnbdctl apply`");
            }
        }
    }
}
