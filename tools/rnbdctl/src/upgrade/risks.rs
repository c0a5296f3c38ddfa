// SPDX-License-Identifier: GPL-2.0

//! What would not ride out an upgrade.

use super::{client::own_disks, keys, snapshot::Snapshot};
use crate::{
    access::cuts::Holder,
    catalog::block_device,
    config::Config,
    modules::{self, Loaded},
    name::Name,
    rules::Lookup,
    state::{Export, Host, Server, ServerSession},
    system, users,
    values::{normal, split_session, DEFAULT_PORT},
};

/// Who is at risk, and why.
type Risk = (String, String);

fn nfs_mounts(host: &Host) -> Vec<String> {
    let table = host.root().lines("proc/self/mounts").unwrap_or_default();
    let is_rdma = |option: &str| option.starts_with("proto=rdma");
    let point = |line: &String| match line.split(' ').collect::<Vec<_>>()[..] {
        [_, point, "nfs" | "nfs4", options, ..] if options.split(',').any(is_rdma) => {
            Some(point.into())
        }
        _ => None,
    };
    table.iter().filter_map(point).collect()
}

fn nfs_users(host: &Host, module: &Loaded) -> Vec<String> {
    let mut mounts = nfs_mounts(host);
    if mounts.is_empty() && module.dir.number("refcnt") > Some(0) {
        mounts.push("a mount point of another namespace".into());
    }
    let user = |point| format!("NFS uses {} on {point}; unmount that first", module.name);
    mounts.into_iter().map(user).collect()
}

/// What no `--force` overcomes, since it would cost data or keep a module loaded.
pub fn obstacles(host: &Host) -> Vec<String> {
    let (loaded, mut found) = (modules::loaded(host), Vec::new());
    for module in &loaded {
        for holder in module.dir.join("holders").entries() {
            if !loaded.iter().any(|own| own.name == holder) {
                found.push(format!(
                    "the module {holder} uses {}; unload it first",
                    module.name
                ));
            }
        }
        if module.name == modules::NFS {
            found.extend(nfs_users(host, module));
        }
    }
    for disk in own_disks(host) {
        let (node, users) = (&disk.node, users::all(&disk));
        if !users.is_empty() {
            found.push(format!(
                "{node} is {}; unmount or stop that first",
                users.join(", ")
            ));
        }
        // A new map would end a stop unasked.
        if !disk.is_open() || disk.lost_writes == Some(true) {
            found.push(format!(
                "{node} is {}; recover or unmap it first",
                disk.condition()
            ));
        }
    }
    found
}

/// Ends of one release share the mailbox. Those of this and the one before share only the fence.
fn is_current(server: &Server, session: &ServerSession) -> bool {
    let has = |wanted| {
        let mut lists = session.paths.iter().flat_map(|path| &path.extensions);
        lists.any(|list| list.split(' ').any(|word| word == wanted))
    };
    has("proof") || (has("fence") && has("mailbox") == server.record.is_some())
}

/// Whether a reopen would find the device that is open.
fn is_found_again(host: &Host, server: &Server, export: &Export) -> bool {
    let (name, mut named) = (normal(&export.device), server.exports.iter().flatten());
    let backing = match named.find(|it| normal(&it.name) == name) {
        Some(named) => named.backing.clone(),
        None => {
            let (session, _) = split_session(&export.session);
            let search_path = server.search_path.clone().unwrap_or_default().to_string();
            let directory = search_path.replacen("%SESSNAME%", &session.to_string(), 1);
            let path = Name::unescape(&format!("/{directory}/{name}"));
            block_device(&host.sysfs, path.as_path()).and_then(|it| it.target().map(Name::new))
        }
    };
    backing.as_ref() == Some(&export.backing)
}

fn of_sessions(host: &Host, server: &Server, risks: &mut Vec<Risk>) {
    for session in &server.sessions {
        if !session.exports.is_empty() && !session.paths.is_empty() && !is_current(server, session)
        {
            let why = "its client is C or older, or has its extensions off, so its I/O may fail: \
                unmount its disks or freeze their filesystems";
            risks.push((format!("session {}", session.name), why.into()));
        }
        for export in &session.exports {
            let label = || format!("{}@{}", export.device, session.name);
            if let Some((condition, _)) = export.trouble() {
                risks.push((
                    label(),
                    format!("it is {condition}, and all would wait for it"),
                ));
            }
            // An earlier server did not hold its devices for itself.
            let node = host
                .root()
                .path()
                .join("dev")
                .join(export.backing.to_string().replace('!', "/"));
            if server.record.is_none() && export.mode != "ro" && users::has_exclusive_user(&node) {
                let why = format!(
                    "this host uses {} too, so the new server cannot hold it; stop that use",
                    export.backing
                );
                risks.push((label(), why));
            }
            if system::is_this_machine(host) && !is_found_again(host, server, export) {
                risks.push((
                    label(),
                    format!("its name no longer leads to {}", export.backing),
                ));
            }
        }
    }
}

fn of_rules(server: &Server, config: &Config, risks: &mut Vec<Risk>) {
    // An earlier server was open by default, and this one only on purpose.
    let is_off = server.access_control.as_deref() == Some("off");
    if is_off && server.record.is_some() && config.server.is_none() {
        return;
    }
    let rules = Lookup::new(config.rules().unwrap_or_default());
    for holder in Holder::of(server, server.claims.as_deref().unwrap_or_default()) {
        if let Some(cut) = holder.cut(None, &rules) {
            let why = format!("the file lacks its rule, so the next apply or boot would {cut}");
            risks.push(("a mapping".into(), why));
        }
    }
}

fn of_record(server: &Server) -> Option<Risk> {
    server.claims.as_ref().filter(|claims| !claims.is_empty())?;
    let why = match server.record.as_deref()? {
        "none" => "the server keeps no record, and will forget them",
        "unwritable" => "the record cannot be written, so their disks may stop",
        _ => return None,
    };
    Some(("the writers".into(), why.into()))
}

pub fn all(host: &Host, config: &Config, now: &Snapshot) -> Vec<Risk> {
    let mut risks = Vec::new();
    if let Some((saved, server)) = now.server.as_ref().zip(host.server()) {
        of_sessions(host, &server, &mut risks);
        of_rules(&server, config, &mut risks);
        risks.extend(of_record(&server));
        if let Some(count) = &saved.unseen_rules {
            let why = format!(
                "the loaded server does not show {count} of its rules, so the file's take their place; \
                 see that it has every denial, and no rule that was revoked"
            );
            risks.push(("the allow-list".into(), why));
        }
        for (name, fingerprints) in &saved.hosts {
            if keys::of_host(config, name, fingerprints).len() < fingerprints.len() {
                let why = "the file lacks a key of it, which cannot be read back from the kernel";
                risks.push((format!("host {name}"), why.into()));
            }
        }
    }
    for session in now
        .sessions
        .iter()
        .filter_map(|it| host.session_without_disks(&it.name))
    {
        for path in session.paths.iter().filter(|path| !path.is_up()) {
            let why = "it is down, and unless it is back in time you must add it again";
            risks.push((
                format!("path {} of {}", path.label(), session.name),
                why.into(),
            ));
        }
    }
    for disk in own_disks(host) {
        let session = now.sessions.iter().find(|it| it.name == disk.session);
        let has_key = |keys: &[String]| keys.is_empty() || keys::of_session(config, keys).is_some();
        let fate = match session.filter(|session| has_key(&session.fingerprints)) {
            None => {
                "is not mapped again, since the file lacks its key or its session is a test".into()
            }
            Some(_) if config.session(&disk.session).is_none() => {
                format!("is mapped again by port {DEFAULT_PORT}, since the file lacks its session")
            }
            Some(_) => "may return under another number".into(),
        };
        let what = format!("{} ({})", disk.node, disk.label());
        risks.push((
            what,
            format!("this host's own disk is unmapped, and {fate}"),
        ));
    }
    risks
}
