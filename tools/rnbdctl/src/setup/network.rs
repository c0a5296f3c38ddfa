// SPDX-License-Identifier: GPL-2.0

//! The server's port, and the addresses that it tells its clients.

use std::{collections::BTreeSet, net::Ipv6Addr};

use rnbd_proto::{clients::Clients, list::MAX_SERVER_ADDRESSES};

use super::Licence;
use crate::{
    causes, config,
    error::{bail, Result},
    state::Host,
    steps::Steps,
    sysfs::Dir,
};

fn write(host: &Host, file: &str, line: String) -> Result {
    let ctl = host.server_ctl()?;
    if !ctl.join(file).exists() {
        bail!("the loaded rnbd_server cannot change its {file}; load that of this release");
    }
    ctl.write(file, line, causes::PORT)
}

fn port(host: &Host, wanted: u16, licence: Licence, steps: &mut Steps) {
    let server = host.server();
    let old = server.as_ref().and_then(|server| server.port);
    if old == Some(wanted.into()) {
        return;
    }
    // One that is starting has had its first port only for a moment.
    let server = server.filter(|server| server.access_control.as_deref() != Some("pending"));
    let harm = server.filter(|server| !server.sessions.is_empty()).zip(old);
    let harm = harm.map(|(_, old)| format!("its sessions could reconnect only to port {old}"));
    licence.change(format!("listen on port {wanted}"), harm, steps, || {
        write(host, "port", wanted.to_string())
    });
}

/// The IP addresses of the RoCE ports, but for link-local ones, which need an interface.
fn own_addresses(sysfs: &Dir) -> Vec<Clients> {
    let mut all = BTreeSet::new();
    for (_, adapter) in sysfs.join("class/infiniband").children() {
        for (_, port) in adapter.join("ports").children() {
            if port.text("link_layer").as_deref() != Some("Ethernet") {
                continue;
            }
            let gids = port.join("gids");
            let read = |index: String| gids.text(&index)?.parse::<Ipv6Addr>().ok();
            let gids = gids.entries().into_iter().filter_map(read);
            let usable = gids.filter(|gid| !gid.is_unspecified() && !gid.is_unicast_link_local());
            all.extend(usable.map(|gid| Clients::v6(gid.octets())));
        }
    }
    all.into_iter().take(MAX_SERVER_ADDRESSES).collect()
}

/// Without a list in the file, the server follows its adapters, which is no change to report.
pub fn addresses(host: &Host, wanted: Option<&[Clients]>, steps: &mut Steps) {
    let list = wanted.map_or_else(|| own_addresses(&host.sysfs), <[_]>::to_vec);
    let list: Vec<_> = list.iter().map(Clients::to_string).collect();
    let listed = host.server_ctl().ok().map(|ctl| ctl.lines("addresses"));
    let listed = listed.flatten();
    let is_unasked = wanted.is_none() && (steps.dry_run || listed.is_none());
    if listed.as_ref() == Some(&list) || is_unasked {
        return;
    }
    let line = match list.is_empty() {
        true => "none".into(),
        false => list.join(" "),
    };
    let mut own = Steps::new(steps.dry_run);
    let action = format!("tell clients the addresses {line}");
    if !own.run(action, || write(host, "addresses", line)) || wanted.is_some() {
        steps.append(own);
    }
}

pub fn apply(host: &Host, wanted: &config::Server, licence: Licence, steps: &mut Steps) {
    addresses(host, wanted.addresses.as_deref(), steps);
    if let Some(number) = wanted.port {
        port(host, number, licence, steps);
    }
}
