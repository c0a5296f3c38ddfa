// SPDX-License-Identifier: GPL-2.0

//! Getting a device for the selftest, but only one that is nobody's.
//!
//! Even a map for writing that writes nothing can stop an earlier writer. So the device is mapped
//! read-only until its content has been seen.

use std::time::Instant;

use super::scratch::Scratch;
use crate::{
    discovery::Target,
    disk,
    error::{bail, Result},
    map::Request,
    name::Name,
    options::{DiskOptions, SessionOptions},
    state::{Disk, Host},
    values::{Mode, Policy, Timeout, Within},
};

/// How long a request may take, or wait for a path.
const PATIENCE_SECONDS: i64 = 15;

/// Fails if the device has a claim, or more than our `own` sessions have it open.
fn check_free(host: &Host, target: Target<'_>, device: &Name, own: u64) -> Result {
    let Some(found) = target.ask(host, Some(device))?.devices.pop() else {
        bail!(
            "the server offers this client no such device; export an empty one of 2 MiB or more, \
             and allow it as rw"
        );
    };
    if found.access == "ro" {
        bail!("the server lets this client only read it; see `rnbdctl allow` there");
    }
    match (found.writers, &found.holder) {
        (0, _) => {}
        // A run was cut off from the server. The map is refused if it was another host's.
        (1, Some(holder)) if holder.session == *target.session => {}
        (_, Some(holder)) => bail!("it is held by {holder}"),
        (_, None) => bail!("it has a writer"),
    }
    if found.sessions > own {
        bail!("another session has it mapped; `rnbdctl list` on the server shows which");
    }
    Ok(())
}

pub fn map(host: &Host, target: Target<'_>, device: &Name) -> Result<Disk> {
    check_free(host, target, device, 0)?;
    let request = Request {
        session: target.session,
        device,
        routes: target.routes,
        key: target.key,
        session_options: &SessionOptions {
            port: target.port,
            ..Default::default()
        },
        disk_options: &DiskOptions {
            mode: Mode::Ro,
            no_path_timeout: Some(Timeout::Seconds(PATIENCE_SECONDS)),
            io_timeout: Some(Within(PATIENCE_SECONDS)),
            ..Default::default()
        },
        takes_over: false,
    };
    let disk = request.send(host)?;
    // Each path then has requests to lose.
    let session = host.find_session(target.session)?.dir;
    session.write("mpath_policy", Policy::RoundRobin.to_string(), &[])?;
    Ok(disk)
}

pub fn for_writing(host: &Host, disk: &Disk, deadline: Instant) -> Result<Scratch> {
    let block = disk.dir.number("queue/logical_block_size").unwrap_or(512) as usize;
    let open = |writes| Scratch::open(disk.node.as_ref(), writes, block, deadline);
    drop(open(false)?);
    check_free(host, Target::existing(&disk.session), &disk.device, 1)?;
    disk::set_mode(host, disk, Mode::Rw)?;
    // Only now can no other writer come, so the content is looked at again.
    open(true)
}
