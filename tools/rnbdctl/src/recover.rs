// SPDX-License-Identifier: GPL-2.0

//! The `recover` and `remap` commands. Both succeed only if the disk can do its I/O afterwards.

use std::{thread::sleep, time::Duration};

use crate::{
    advice, causes,
    error::{bail, Error, Result},
    name::Name,
    output, path,
    state::{Disk, Host, Session},
    steps::{Outcome, Steps},
    users,
};

/// The disk as it is now.
fn refresh(host: &Host, disk: &Disk) -> Result<Disk> {
    match host.disk_of(&disk.session, &disk.device) {
        Some(disk) => Ok(disk),
        None => bail!("it has been unmapped"),
    }
}

/// The same, once it has ended any replay. One that is stuck shows as stalled.
fn after_replay(host: &Host, disk: &Disk) -> Result<Disk> {
    loop {
        match refresh(host, disk)? {
            now if now.has_cause("replaying") && now.io.as_deref() == Some("waiting") => {
                sleep(Duration::from_millis(100))
            }
            now => return Ok(now),
        }
    }
}

/// Writes `how` to `remap_device`, and judges by what has become of the disk.
fn reopen(host: &Host, disk: &Disk, how: &str) -> Result {
    let own = match disk.has_cause("timed-out") {
        true => causes::TIMED_OUT,
        false => &[],
    };
    let causes = [own, causes::REMAP, causes::OPEN, causes::CONNECT].concat();
    let result = disk.dir.write("rnbd/remap_device", how, &causes);
    let (was_well, disk) = (disk.trouble().is_none(), after_replay(host, disk)?);
    match (result, disk.trouble()) {
        // It has gone on by itself meanwhile.
        (Err(error), None) if error.is(libc::EALREADY) && !was_well => Ok(()),
        (result, None) => result,
        // That cause stays, whatever has kept the disk from reopening.
        (Err(error), _) if disk.has_cause("timed-out") => Err(error),
        (Err(error), _) if !disk.is_stopped() && !error.is(libc::EALREADY) => Err(error),
        (_, Some(trouble)) => Err(Error::new(format_args!("it is {trouble}"))),
    }
}

fn force(host: &Host, disk: &Disk) -> Result {
    if disk.io.is_none() {
        bail!("this client has no --force; unmap the disk, and map it again");
    }
    users::check_unused(disk)?;
    if disk.trouble().is_some() {
        output::complain(advice::at_stake(&disk.node, disk.cause.as_deref()));
    }
    reopen(host, disk, "force")
}

pub fn remap(host: &Host, disk: &Disk, by_force: bool) -> Result {
    let result = match by_force {
        true => force(host, disk),
        // Its users have seen errors, and cannot know which of their writes have landed.
        false if disk.has_cause("timed-out") => {
            users::check_unused(disk).and_then(|()| reopen(host, disk, "1"))
        }
        false => reopen(host, disk, "1"),
    };
    result.map_err(|error| error.context(format_args!("cannot remap {}", disk.node)))
}

/// The sessions that `target` names, with only the disks that it names.
fn select(host: &Host, target: Option<&str>) -> Result<Vec<Session>> {
    host.client_ctl()?;
    let Some(target) = target else {
        return Ok(host.sessions());
    };
    if let Some(session) = host.session(&Name::unescape(target)) {
        return Ok(vec![session]);
    }
    let disk = host
        .find_disk(target)
        .map_err(|error| error.context("no such session"))?;
    let mut session = host.find_session(&disk.session)?;
    session.disks = vec![disk];
    Ok(vec![session])
}

fn recover_disk(host: &Host, disk: &Disk, accept_lost_writes: bool, steps: &mut Steps) -> Result {
    // A path's return reopens disks too.
    let reopen = || match reopen(host, disk, "1") {
        Err(error) if error.is(libc::EALREADY) => Ok(()),
        result => result,
    };
    let now = refresh(host, disk)?;
    match now.trouble() {
        None if disk.trouble().is_none() => return Ok(()),
        // The one goes on by itself, and a reopen would wait with it. The other needs a `remap`.
        Some(trouble) if now.has_cause("stalled") || now.has_cause("timed-out") => {
            bail!("it is {trouble}")
        }
        _ => {}
    }
    let mut result = reopen();
    // Only the reopen has shown whether writes were lost.
    if accept_lost_writes && refresh(host, disk)?.lost_writes == Some(true) {
        users::check_unused(disk)?;
        disk.dir.write("rnbd/lost_writes", "0", &[])?;
        steps.record(format!("accept the lost writes of {}", disk.node));
        result = reopen();
    }
    result.map(|()| steps.record(format!("reopen {}", disk.node)))
}

pub fn run(host: &Host, target: Option<&str>, accept_lost_writes: bool) -> Result<Steps> {
    let mut steps = Steps::default();
    for session in select(host, target)? {
        for path in session.paths.iter().filter(|path| !path.is_up()) {
            let action = format!("reconnect {} of {}", path.label(), session.name);
            steps.run_or(Outcome::Deferred, action, || path::reconnect(path));
        }
        for disk in &session.disks {
            if let Err(error) = recover_disk(host, disk, accept_lost_writes, &mut steps) {
                steps.cannot(Outcome::Failed, format!("reopen {}", disk.node), error);
            }
        }
    }
    Ok(steps)
}
