// SPDX-License-Identifier: GPL-2.0

//! The checks of a server's allow-list, its record of writers, and its claims.

use rnbd_proto::allow::{Right, Rule};

use super::Doctor;
use crate::{
    access::list::{Enforcement, List},
    claim::Claim,
    rules,
    state::{Implementation, Server},
};

const OPEN_TO_ALL: &str = "anybody may open any device beneath dev_search_path";

impl Doctor<'_> {
    fn parameter(&self, name: &str) -> Option<String> {
        self.host
            .sysfs
            .join("module/rnbd_server/parameters")
            .text(name)
    }

    fn c_server(&mut self, has_rules: bool) {
        let swap = "install the Rust modules for this kernel, and load their rnbd_server instead";
        if has_rules {
            let detail = format!("the C server ignores the file's rules: {OPEN_TO_ALL}");
            self.fail("access", detail, swap);
        } else {
            let fix = "the C server has no allow-list; keep the search path narrow";
            self.warn("access", OPEN_TO_ALL, fix);
        }
        let detail = "the C server keeps no record of writers, and cannot recognise a device";
        let fix = format!("unmap a disk on one host before another maps it, or {swap}");
        self.warn("record", detail, &fix);
    }

    fn access(&mut self, server: &Server, wanted: Option<&[Rule]>) {
        let list = match List::read(self.host) {
            Ok(list) => list,
            Err(error) => return self.fail("access", error, "reload rnbd_server"),
        };
        let load = match wanted {
            Some(_) => "run `rnbdctl apply`",
            None => "admit each client with `rnbdctl allow CLIENT DEVICE rw`",
        };
        let off = format!("the allow-list is off: {OPEN_TO_ALL}");
        match list.enforcement {
            Enforcement::Pending => {
                let detail = "the allow-list is pending, so clients without a rule must wait";
                return self.fail("access", detail, load);
            }
            Enforcement::Off if wanted.is_some() => return self.fail("access", off, load),
            Enforcement::Off => return self.warn("access", off, load),
            Enforcement::On if self.parameter("access_control").as_deref() == Some("N") => {
                let detail = "the allow-list is on, but was off when the module was loaded";
                let fix = "take access_control=N out of the module's options in /etc/modprobe.d";
                self.warn("access", detail, fix);
            }
            Enforcement::On => self.ok("access", "the allow-list is on"),
        }
        let is_wide = |rule: &&Rule| rule.subject.device.is_none() && rule.right != Right::None;
        if let Some(rule) = list
            .rules
            .iter()
            .find(is_wide)
            .filter(|_| server.searches_all_devices())
        {
            let detail = format!("the rule '{rule}' reaches every block device, the root disk too");
            self.warn(
                "access",
                detail,
                "name each device, or narrow dev_search_path",
            );
        }
        let wanted = rules::literal(wanted.unwrap_or_default());
        let changes = rules::changes(&list.rules, &wanted).len();
        if changes != 0 {
            let detail = format!(
                "the kernel and the file differ in {changes} of their rules, \
                 and only the file's outlast a reboot"
            );
            let fix = "`rnbdctl apply --dry-run` shows which; correct the file, and apply it";
            self.warn("access", detail, fix);
        }
    }

    fn record(&mut self, state: &str) {
        let file = self.parameter("claims_file").unwrap_or_default();
        match state {
            "kept" => self.ok("record", format_args!("writers are recorded in {file}")),
            "none" => self.warn(
                "record",
                "the server keeps no record of writers across a reload or reboot",
                &format!("create the directory of {file}; it is used from the next load on"),
            ),
            "damaged" => self.fail(
                "record",
                format_args!("{file} is damaged, so claims may be missing"),
                "see that each device is in the rnbd.toml of at most one writer, \
                 and then run `rnbdctl release --damaged`",
            ),
            _ => self.fail(
                "record",
                format_args!("{file} is {state}, so new writers are refused"),
                "give its filesystem free space, or mount that for writing; keep the file",
            ),
        }
        if self.parameter("exclusive").as_deref() == Some("N") {
            let detail = "exclusive is off, so this host can mount a device that a client writes";
            let fix = "unless the devices have a cluster filesystem, take exclusive=N out of the \
                module's options";
            self.warn("record", detail, fix);
        }
    }

    fn claim(&mut self, claim: &Claim) {
        let (label, state) = (claim.label(), &claim.state);
        let detail = format!("the claim of {label} is {state}");
        // The key, unlike the names, is not the client's choice.
        let release = format!(
            "if the client has no more use for it, run `rnbdctl release {}`",
            claim.key
        );
        match (&**state, &claim.backing) {
            ("unheld", Some(backing)) => self.fail(
                "claim",
                format_args!("{detail}: something on this host uses {backing}"),
                &format!(
                    "stop that, but first unmount the disk on the client if it has written; \
                     {release}"
                ),
            ),
            ("unheld", None) => self.fail(
                "claim",
                format_args!("{detail}: the device is absent"),
                &format!("bring the same device back; {release}"),
            ),
            ("away", _) => self.warn(
                "claim",
                format_args!("{detail}: the server holds the device for it"),
                &format!("wait for the client; {release}"),
            ),
            _ => self.ok("claim", detail),
        }
        if !claim.identity && state != "ended" {
            let detail =
                format!("the device of {label} has no identity, so a reboot stops its disk");
            let fix = "export a device with a WWID, serial number or UUID, or have a udev rule \
                set RNBD_IDENTITY for this one";
            self.warn("identity", detail, fix);
        }
    }

    pub fn server(&mut self, server: &Server, wanted: Option<&[Rule]>) {
        if let Some(search_path) = &server.search_path {
            if !server.search_root().0.is_dir() {
                let detail = format!("dev_search_path {search_path} is not a directory");
                self.fail("export", detail, "create it, and link the devices there");
            }
        }
        for export in server.sessions.iter().flat_map(|session| &session.exports) {
            if let Some((condition, next_step)) = export.trouble() {
                let name = format!("{} ({}@{})", export.backing, export.device, export.session);
                self.fail("export", format_args!("{name} is {condition}"), next_step);
            }
        }
        for export in server
            .exports
            .iter()
            .flatten()
            .filter(|it| it.backing.is_none())
        {
            let detail = format!(
                "{} is {}, which is no block device",
                export.name, export.path
            );
            self.fail(
                "export",
                detail,
                "bring the device back, or unexport the name",
            );
        }
        if server.implementation == Implementation::C {
            return self.c_server(wanted.is_some());
        }
        self.access(server, wanted);
        server.record.iter().for_each(|state| self.record(state));
        (server.claims.iter().flatten()).for_each(|claim| self.claim(claim));
    }
}
