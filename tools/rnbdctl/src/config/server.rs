// SPDX-License-Identifier: GPL-2.0

//! The `[server]` table.

use std::{
    collections::HashSet,
    path::{Path, PathBuf},
};

use rnbd_proto::{allow::Rule, clients::Clients, list::MAX_SERVER_ADDRESSES, name::MAX_LEN};
use serde::Deserialize;
use toml::Spanned;

use super::{key_file, mistake, repeated, Checked};
use crate::{
    error::{bail, Result},
    name::Name,
    rules,
    values::{self, normal, Access, DeviceName, HostName, Within},
};

#[derive(Clone, Default, PartialEq)]
pub struct Server {
    pub port: Option<u16>,
    /// What discovery tells clients.
    pub addresses: Option<Vec<Clients>>,
    pub exports: Vec<Export>,
    pub hosts: Vec<Host>,
    /// An empty list admits nobody.
    pub rules: Vec<Rule>,
    /// The devices to export without their write cache.
    pub write_through: Vec<Name>,
}

#[derive(Clone, PartialEq)]
pub struct Export {
    pub name: Name,
    pub path: Name,
}

#[derive(Clone, PartialEq)]
pub struct Host {
    pub name: HostName,
    /// The file that has its one or two keys.
    pub key: PathBuf,
}

impl Export {
    pub fn new(DeviceName(name): &DeviceName, path: &str) -> Result<Self> {
        if name.as_bytes().contains(&b'*') || normal(name) == Name::default() {
            bail!("an export needs a name, and that takes no *");
        }
        if !path.starts_with('/') || path.len() > MAX_LEN {
            bail!("an export's path begins with / and has at most {MAX_LEN} bytes");
        }
        if path.ends_with(' ') || path.contains(char::is_control) {
            bail!("an export's path has no control character, and no space at its end");
        }
        let (name, path) = (name.clone(), Name::new(path));
        Ok(Self { name, path })
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [server] table")]
pub(super) struct ServerTable {
    port: Option<Within<1, 65535>>,
    addresses: Option<Vec<Spanned<String>>>,
    #[serde(default)]
    export: Vec<ExportTable>,
    #[serde(default)]
    host: Vec<HostTable>,
    #[serde(default)]
    allow: Vec<RuleTable>,
    #[serde(default)]
    write_through: Vec<Spanned<DeviceName>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[server.export]] table")]
struct ExportTable {
    name: Spanned<DeviceName>,
    path: Spanned<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[server.host]] table")]
struct HostTable {
    name: Spanned<String>,
    key: Spanned<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[server.allow]] table")]
struct RuleTable {
    client: Spanned<String>,
    device: DeviceName,
    access: Access,
}

fn addresses(list: &[Spanned<String>]) -> Checked<Vec<Clients>> {
    if let Some(extra) = list.get(MAX_SERVER_ADDRESSES) {
        let why = format!("there can be at most {MAX_SERVER_ADDRESSES} addresses");
        return mistake(extra.span(), why);
    }
    let parse = |text: &Spanned<String>| match rules::addresses(text.get_ref()) {
        Some(one) if one.is_one() => Ok(one),
        _ => mistake(text.span(), format!("'{text}' is not one address")),
    };
    list.iter().map(parse).collect()
}

fn exports(tables: &[ExportTable]) -> Checked<Vec<Export>> {
    if let Some(ExportTable { name, .. }) = repeated(tables, |it| normal(&it.name.get_ref().0)) {
        let why = format!("the export {} is repeated", name.get_ref().0);
        return mistake(name.span(), why);
    }
    let check = |ExportTable { name, path }: &ExportTable| {
        Export::new(name.get_ref(), "/").or_else(|why| mistake(name.span(), why))?;
        Export::new(name.get_ref(), path.get_ref()).or_else(|why| mistake(path.span(), why))
    };
    tables.iter().map(check).collect()
}

fn hosts(tables: &[HostTable], directory: &Path) -> Checked<Vec<Host>> {
    let (mut hosts, mut names) = (Vec::new(), HashSet::new());
    for HostTable { name: text, key } in tables {
        let name = values::host_name(text.get_ref()).or_else(|why| mistake(text.span(), why))?;
        if !names.insert(name.to_string()) {
            return mistake(text.span(), format!("the host {name} is repeated"));
        }
        let key = key_file(key, directory)?;
        hosts.push(Host { name, key });
    }
    Ok(hosts)
}

fn rules(tables: &[RuleTable]) -> Checked<Vec<Rule>> {
    let (mut rules, mut subjects) = (Vec::new(), HashSet::new());
    for table in tables {
        let (text, span) = (table.client.get_ref(), table.client.span());
        let clients = rules::clients(text).or_else(|why| mistake(span.clone(), why))?;
        let rule = rules::rule(clients, &table.device, table.access);
        if !subjects.insert(rules::key(&rule.subject)) {
            return mistake(
                span,
                format!("a second rule for {clients} {}", table.device.0),
            );
        }
        rules.push(rule);
    }
    Ok(rules)
}

fn write_through(list: &[Spanned<DeviceName>]) -> Checked<Vec<Name>> {
    let name = |device: &Spanned<DeviceName>| match device.get_ref().0.as_bytes() {
        b"*" => mistake(device.span(), "write_through takes names, not *"),
        _ => Ok(device.get_ref().0.clone()),
    };
    list.iter().map(name).collect()
}

impl ServerTable {
    pub(super) fn check(self, directory: &Path) -> Checked<Server> {
        Ok(Server {
            port: self.port.map(|port| port.0 as u16),
            addresses: self.addresses.as_deref().map(addresses).transpose()?,
            exports: exports(&self.export)?,
            hosts: hosts(&self.host, directory)?,
            rules: rules(&self.allow)?,
            write_through: write_through(&self.write_through)?,
        })
    }
}
