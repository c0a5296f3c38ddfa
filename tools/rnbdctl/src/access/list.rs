// SPDX-License-Identifier: GPL-2.0

//! The allow-list that the kernel has.

use std::fs::File;

use rnbd_proto::allow::{Rule, Subject};
use serde_json::json;

use crate::{
    error::{bail, Result},
    name::Name,
    output::{self, Format},
    rules::{self, Change},
    state::{Host, Implementation},
    sysfs::Dir,
};

/// How much one write to `load_rules` takes.
const BATCH_BYTES: usize = 4095;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Enforcement {
    Off,
    Pending,
    On,
}

pub struct List {
    ctl: Dir,
    pub enforcement: Enforcement,
    pub rules: Vec<Rule>,
}

fn ctl(host: &Host) -> Result<Dir> {
    let ctl = host.server_ctl()?;
    if host.implementation("rnbd_server") == Implementation::C {
        bail!("the C server has no allow-list, and admits everybody");
    }
    if !ctl.join("load_rules").exists() {
        bail!("the loaded rnbd_server is older than this rnbdctl; run `rnbdctl upgrade`");
    }
    Ok(ctl)
}

/// Whether a server is loaded that admits only whom its list names.
pub fn is_enforced(host: &Host) -> bool {
    let state = ctl(host).ok().and_then(|ctl| ctl.text("access_control"));
    state.is_some_and(|state| state != "off")
}

/// Shuts out other loaders, since the kernel collects one new list at a time.
pub fn lock(host: &Host) -> Result<File> {
    ctl(host)?.lock("load_rules")
}

/// The words as the kernel takes them, with the name unescaped.
fn line(subject: &Subject, rest: &str) -> Vec<u8> {
    let (clients, device) = (format!("{} ", subject.clients), rules::device_of(subject));
    [clients.as_bytes(), device.as_bytes(), rest.as_bytes()].concat()
}

fn rule_line(rule: &Rule) -> Vec<u8> {
    line(&rule.subject, &format!(" {}", rule.right.keyword()))
}

/// Parses a line of the kernel's list.
pub fn parse(line: &str) -> Result<Rule> {
    match Rule::parse(Name::unescape(line).as_bytes()) {
        Ok(rule) => Ok(rule),
        Err(bad) => bail!("cannot read the rule '{line}': {}", bad.reason()),
    }
}

impl List {
    pub fn read(host: &Host) -> Result<Self> {
        let ctl = ctl(host)?;
        let enforcement = match ctl.text("access_control").as_deref() {
            Some("off") => Enforcement::Off,
            Some("pending") => Enforcement::Pending,
            Some("on") => Enforcement::On,
            _ => bail!("cannot tell whether access control is on"),
        };
        let rules = ctl.listing("rules")?.into_iter().map(|line| parse(&line));
        Ok(Self {
            rules: rules.collect::<Result<_>>()?,
            ctl,
            enforcement,
        })
    }

    /// Puts `rules` in its place in one step, and switches it on.
    pub fn replace(&self, rules: &[Rule]) -> Result {
        let mut batch = b"begin".to_vec();
        for line in rules.iter().map(rule_line).chain([b"commit".to_vec()]) {
            // Both end with a newline.
            if batch.len() + line.len() + 2 > BATCH_BYTES {
                self.ctl.write("load_rules", &batch, &[])?;
                batch.clear();
            } else {
                batch.push(b'\n');
            }
            batch.extend(line);
        }
        self.ctl.write("load_rules", batch, &[])
    }

    /// Changes one rule. A list that is pending stays so.
    pub fn change(&self, change: &Change<'_>) -> Result {
        match change {
            Change::Put(rule) => self.ctl.write("allow", rule_line(rule), &[]),
            Change::Remove(subject) => match self.ctl.write("revoke", line(subject, ""), &[]) {
                // The rule is gone. Whether others still grant writes is judged at the end.
                Err(error) if error.is(libc::EBUSY) || error.is(libc::ENOENT) => Ok(()),
                result => result,
            },
        }
    }

    pub fn show(&self, format: Format) -> Result {
        let state = match self.enforcement {
            Enforcement::Off => "off",
            Enforcement::Pending => "pending",
            Enforcement::On => "on",
        };
        let rows = self.rules.iter().map(rules::words);
        if format == Format::Json {
            let rules = rows.map(|[client, device, access]| {
                json!({ "client": client, "device": device, "access": access })
            });
            let rules: Vec<_> = rules.collect();
            return output::json(&json!({ "access_control": state, "rules": rules }));
        }
        let mut lines = vec![format!("access control: {state}")];
        lines.extend(output::table(&rows.map(Vec::from).collect::<Vec<_>>(), 3));
        output::line(lines.join("\n"))
    }
}
