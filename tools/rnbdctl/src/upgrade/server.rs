// SPDX-License-Identifier: GPL-2.0

//! A server's settings, as they are in the kernel and whatever the configuration file says.

use std::collections::BTreeMap;

use rnbd_proto::allow::Rule;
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
};

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Server {
    access_control: String,
    rules: Vec<String>,
    /// Those that the file had, to tell whether a revoke has come since.
    file_rules: Vec<String>,
    exports: BTreeMap<Name, Name>,
    /// The fingerprints of each.
    pub hosts: BTreeMap<String, Vec<String>>,
    addresses: Vec<String>,
    write_through: Vec<String>,
}

fn file_rules(config: &Config) -> Vec<String> {
    let rules = config.rules().unwrap_or_default().iter();
    rules.map(|rule| rules::words(rule).join(" ")).collect()
}

fn parse(lines: &[String]) -> Result<Vec<Rule>> {
    let rules = lines.iter().map(|line| list::parse(line));
    Ok(rules::literal(&rules.collect::<Result<Vec<_>>>()?))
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
        let mut rules = match ctl.join("rules").exists() {
            true => ctl.listing("rules")?,
            false => ctl.listing("allow")?,
        };
        // An earlier server shows only a page of them.
        if rules.last().is_some_and(|line| line.starts_with("# and ")) {
            rules = file_rules(config);
        }
        parse(&rules)?;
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
            rules,
            file_rules: file_rules(config),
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
        for (name, path) in self.exports.clone() {
            exports::add(ctl, &config::Export { name, path })?;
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
        let in_file = file_rules(config);
        let is_edited = in_file != self.file_rules;
        let rules = parse(if is_edited { &in_file } else { &self.rules })?;
        let list = List::read(host)?;
        if self.access_control == "on" || is_edited {
            return list.replace(&rules);
        }
        // A whole list would switch it on, and turn clients away for a moment.
        (rules.iter()).try_for_each(|rule| list.change(&Change::Put(rule)))?;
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
