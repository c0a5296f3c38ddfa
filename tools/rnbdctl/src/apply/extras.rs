// SPDX-License-Identifier: GPL-2.0

//! The disks and paths that a client has, and its configuration file lacks.

use std::collections::{HashMap, HashSet};

use crate::{
    address::PathSpec,
    config, disk,
    error::Result,
    setup::Licence,
    state::{Host, Path, Session},
    steps::Steps,
    values::{normal, PROBE_PREFIX},
};

fn paths(session: &Session, wanted: &config::Session, licence: Licence, steps: &mut Steps) {
    // A name that does not resolve just now may stand for any of them.
    let routes = wanted.paths.iter().map(PathSpec::resolve);
    let Ok(routes) = routes.collect::<Result<Vec<_>>>() else {
        return;
    };
    let is_wanted = |path: &&Path| routes.iter().any(|route| path.is(route));
    let (kept, extra): (Vec<_>, Vec<_>) = session.paths.iter().partition(is_wanted);
    for path in extra {
        let action = format!("remove path {} from {}", path.label(), session.name);
        let harm = (!kept.iter().any(|path| path.is_up()))
            .then(|| "none of the file's paths is connected".into());
        licence.remove(action, harm, steps, || {
            path.dir.write("remove_path", "1", &[])
        });
    }
}

/// A file without a session says nothing about a client. A disk that is in use always stays.
pub fn apply(host: &Host, wanted: &[config::Session], licence: Licence, steps: &mut Steps) {
    if wanted.is_empty() {
        return;
    }
    let wanted: HashMap<_, _> = wanted.iter().map(|it| (&it.name, it)).collect();
    for session in host.sessions() {
        if session.name.as_bytes().starts_with(PROBE_PREFIX.as_bytes()) {
            continue;
        }
        let saved = wanted.get(&session.name);
        (saved.iter()).for_each(|saved| paths(&session, saved, licence, steps));
        let devices = saved.iter().flat_map(|saved| &saved.disks);
        let devices: HashSet<_> = devices.map(|disk| normal(&disk.device)).collect();
        for own in &session.disks {
            // Another disk may have taken its number since the list was read.
            let unmap = || match host.disk_of(&own.session, &own.device) {
                Some(disk) => disk::unmap(&disk, false),
                None => Ok(()),
            };
            if !devices.contains(&normal(&own.device)) {
                licence.remove(format!("unmap {}", own.label()), None, steps, unmap);
            }
        }
    }
}
