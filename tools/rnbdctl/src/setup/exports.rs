// SPDX-License-Identifier: GPL-2.0

//! The names under which the server offers its devices.

use std::collections::BTreeMap;

use super::Licence;
use crate::{
    catalog::{self, block_device},
    causes, config,
    error::Result,
    name::Name,
    state::{Host, Server},
    steps::{Outcome, Steps},
    sysfs::Dir,
    values::normal,
};

pub fn add(ctl: &Dir, export: &config::Export) -> Result {
    let line = [export.name.as_bytes(), b" ", export.path.as_bytes()].concat();
    ctl.write("export", line, causes::EXPORT)
}

pub fn remove(ctl: &Dir, name: &Name) -> Result {
    ctl.write("unexport", name.as_bytes(), &[])
}

pub fn action(export: &config::Export) -> String {
    format!("export {} as {}", export.path, export.name)
}

/// Who would lose their device if `name` led to `path` from now on, or to nothing.
pub fn harm(host: &Host, server: &Server, name: &Name, path: Option<&Name>) -> Option<String> {
    let device = path.and_then(|path| block_device(&host.sysfs, path.as_path()));
    let backing = device.and_then(|link| link.target()).map(Name::new);
    let holders = server.holders().remove(&normal(name))?.into_iter();
    let losers = holders.filter(|holder| backing.is_none() || holder.backing != backing);
    let losers: Vec<_> = losers.map(|holder| holder.session.to_string()).collect();
    (!losers.is_empty()).then(|| format!("{} could not reopen {name}", losers.join(" and ")))
}

pub fn apply(host: &Host, wanted: &[config::Export], licence: Licence, steps: &mut Steps) {
    let (ctl, listed) = match (host.server_ctl()).and_then(|ctl| Ok((catalog::exports(&ctl)?, ctl)))
    {
        Ok((listed, ctl)) => (ctl, listed),
        Err(_) if wanted.is_empty() => return,
        Err(error) => return steps.cannot(Outcome::Failed, "load the exports".into(), error),
    };
    let listed = listed.into_iter().map(|old| (normal(&old.name), old));
    let mut listed: BTreeMap<_, _> = listed.collect();
    let harm = |name, path| harm(host, &host.server()?, name, path);
    for export in wanted {
        match listed.remove(&normal(&export.name)) {
            None => _ = steps.run(action(export), || add(&ctl, export)),
            Some(old) if normal(&old.path) == normal(&export.path) => {}
            Some(old) => licence.change(
                format!("{}, in place of {}", action(export), old.path),
                harm(&export.name, Some(&export.path)),
                steps,
                || remove(&ctl, &old.name).and_then(|()| add(&ctl, export)),
            ),
        }
    }
    for catalog::Export { name, .. } in listed.values() {
        let harm = licence.prune.then(|| harm(name, None)).flatten();
        licence.remove(format!("unexport {name}"), harm, steps, || {
            remove(&ctl, name)
        });
    }
}
