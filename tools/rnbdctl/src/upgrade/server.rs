// SPDX-License-Identifier: GPL-2.0

//! A server's settings, as they are in the kernel and whatever the configuration file says.

use std::collections::{BTreeMap, BTreeSet};

use rnbd_proto::allow::{BadRule, Right, Rule};
use serde::{Deserialize, Serialize};

use super::keys;
use crate::{
    access::list::{self, Enforcement, List},
    catalog,
    config::{self, Config},
    error::{bail, Result},
    name::Name,
    rules::{self, Change},
    setup::{exports, hosts},
    state::Host,
    steps::Steps,
    sysfs::Dir,
    values::normal,
};

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Server {
    access_control: String,
    rules: Vec<String>,
    /// How many an earlier server had beyond the page that it shows. The file's stand in for them.
    pub unseen_rules: Option<String>,
    exports: BTreeMap<Name, Name>,
    /// Those that the file had, to tell what has been revoked or unexported since.
    file_rules: Vec<String>,
    file_exports: BTreeSet<Name>,
    /// The fingerprints of each.
    pub hosts: BTreeMap<String, Vec<String>>,
    addresses: Vec<String>,
    write_through: Vec<String>,
}

fn file_rules(config: &Config) -> Vec<Rule> {
    rules::literal(config.rules().unwrap_or_default())
}

fn file_exports(config: &Config) -> BTreeSet<Name> {
    let exports = config.server.iter().flat_map(|server| &server.exports);
    exports.map(|export| normal(&export.name)).collect()
}

fn lines_of(rules: &[Rule]) -> Vec<String> {
    rules
        .iter()
        .map(|rule| rules::words(rule).join(" "))
        .collect()
}

/// An earlier server took a device name with a `*` in it, and never matched it.
fn parse(lines: &[String]) -> Result<Vec<Rule>> {
    let is_pattern = |line| {
        matches!(
            Rule::parse(Name::unescape(line).as_bytes()),
            Err(BadRule::Pattern)
        )
    };
    let lines = lines.iter().filter(|line| !is_pattern(line));
    lines.map(|line| list::parse(line)).collect()
}

/// The `list`, with the edit that has turned the file's rules from `old` into `new`.
fn edited(mut list: Vec<Rule>, old: &[Rule], new: &[Rule]) -> Vec<Rule> {
    for change in rules::changes(old, new) {
        match change {
            Change::Put(rule) => list = rules::with(&list, rule),
            Change::Remove(subject) => {
                let grants =
                    |rule: &Rule| rule.right != Right::None && rule.subject.overlaps(subject);
                match old.iter().any(grants) && !new.iter().any(grants) {
                    // A wider rule that only the kernel had must not undo a revoke.
                    true => list = rules::without(&list, subject),
                    false => list.retain(|rule| rule.subject != *subject),
                }
            }
        }
    }
    list
}

/// An earlier server lacks some files, and what they stand for.
fn if_present<T: Default>(ctl: &Dir, file: &str, read: impl Fn(&Dir) -> Result<T>) -> Result<T> {
    match ctl.join(file).exists() {
        true => read(ctl),
        false => Ok(T::default()),
    }
}

impl Server {
    pub fn read(host: &Host, config: &Config) -> Result<Self> {
        let ctl = &host.server_ctl()?;
        let lines = |file| if_present(ctl, file, |ctl| ctl.listing(file));
        let mut listing = match ctl.join("rules").exists() {
            true => ctl.listing("rules")?,
            false => ctl.listing("allow")?,
        };
        let count =
            |line: &String| Some(line.strip_prefix("# and ")?.strip_suffix(" more")?.into());
        let unseen_rules = listing.last().and_then(count);
        listing.retain(|line| count(line).is_none());
        let (mut rules, in_file) = (parse(&listing)?, file_rules(config));
        if unseen_rules.is_some() {
            let seen = rules::index(&rules);
            let is_unseen = |rule: &&Rule| !seen.contains_key(&rules::key(&rule.subject));
            rules.extend(in_file.iter().filter(is_unseen).cloned());
        }
        let Some(access_control) = ctl.text("access_control") else {
            bail!("cannot tell whether access control is on");
        };
        let mut hosts = BTreeMap::<_, Vec<_>>::new();
        for key in if_present(ctl, "hosts", catalog::host_keys)? {
            hosts.entry(key.host).or_default().push(key.fingerprint);
        }
        let exports = if_present(ctl, "exports", catalog::exports)?.into_iter();
        Ok(Self {
            access_control,
            rules: lines_of(&rules),
            unseen_rules,
            file_rules: lines_of(&in_file),
            file_exports: file_exports(config),
            exports: exports.map(|export| (export.name, export.path)).collect(),
            hosts,
            addresses: lines("addresses")?,
            write_through: lines("write_through")?,
        })
    }

    pub fn is_pending(&self) -> bool {
        self.access_control == "pending"
    }

    fn restore_catalog(&self, ctl: &Dir, config: &Config, steps: &mut Steps) -> Result {
        for name in &self.write_through {
            let line = [Name::from_kernel(name).as_bytes(), b" through"].concat();
            ctl.write("set_cache", line, &[])?;
        }
        // A file that is missing, or is another one, has withdrawn nothing.
        let withdrawn = match config.server {
            Some(_) => &self.file_exports - &file_exports(config),
            None => BTreeSet::new(),
        };
        for (name, path) in self.exports.clone() {
            if !withdrawn.contains(&normal(&name)) {
                exports::add(ctl, &config::Export { name, path })?;
            }
        }
        if !self.addresses.is_empty() {
            ctl.write("addresses", self.addresses.join(" "), &[])?;
        }
        for (name, fingerprints) in &self.hosts {
            let keys = keys::of_host(config, name, fingerprints);
            // One that is lost has been named, and must not keep the other hosts waiting.
            if !keys.is_empty() {
                let action = format!("restore the keys of host {name}");
                steps.run(action, || hosts::set(ctl, &keys));
            }
        }
        Ok(())
    }

    fn restore_rules(&self, host: &Host, config: &Config) -> Result {
        let (list, saved) = (List::read(host)?, parse(&self.rules)?);
        let (old, new) = (parse(&self.file_rules)?, file_rules(config));
        let is_edited = config.server.is_some() && !rules::changes(&old, &new).is_empty();
        let rules = match (is_edited, &*self.access_control) {
            (false, _) => saved,
            // As on a running server, an edit switches the list on.
            (true, "off") => return list.replace(&new),
            (true, _) => edited(saved, &old, &new),
        };
        if self.access_control == "on" {
            return list.replace(&rules);
        }
        // A whole list would switch it on, and turn clients away for a moment.
        (rules::changes(&[], &rules).iter()).try_for_each(|change| list.change(change))?;
        match self.is_pending() {
            true => Ok(()),
            false => host.server_ctl()?.write("access_control", "off", &[]),
        }
    }

    /// The rules come last, since clients are told to wait until then.
    pub fn restore(&self, host: &Host, config: &Config, steps: &mut Steps) {
        if steps.dry_run {
            return steps.record("restore the exports, the keys and the allow-list".into());
        }
        // Somebody has set it up since an upgrade that was unfinished.
        if List::read(host).is_ok_and(|list| list.enforcement != Enforcement::Pending) {
            return;
        }
        let mut keys = Steps::default();
        let is_ready = steps.run("restore the exports".into(), || {
            self.restore_catalog(&host.server_ctl()?, config, &mut keys)
        }) && keys.iter().all(|step| step.error.is_none());
        steps.append(keys);
        if is_ready {
            steps.run("restore the allow-list".into(), || {
                self.restore_rules(host, config)
            });
        }
    }
}
