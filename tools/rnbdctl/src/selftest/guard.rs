// SPDX-License-Identifier: GPL-2.0

//! A second process, which unmaps the selftest's disk however the first one ends.
//!
//! It also holds the lock that lets one selftest run at a time.

use std::{
    io::{self, Read},
    os::unix::process::CommandExt,
    process::{Child, Command, Stdio},
};

use crate::{
    disk,
    error::{bail, Result},
    map,
    name::Name,
    output, path,
    state::Host,
    values::PROBE_PREFIX,
};

/// The same in each run, so that one can clear up after another. udev leaves such a disk alone.
pub fn session() -> Result<Name> {
    Ok(map::default_session(PROBE_PREFIX, "selftest")?.0)
}

fn clear_up(host: &Host) -> Result {
    let Some(session) = host.session(&session()?) else {
        return Ok(());
    };
    // Without a path, the claim would stay on the server. The next run takes it back.
    if !session.paths.iter().any(|path| path.is_up()) {
        let _ = session.paths.first().map(path::reconnect);
    }
    let mut disks = session.disks.iter();
    disks.try_for_each(|own| {
        disk::unmap(own, false).or_else(|_| {
            // Another disk may have taken its number.
            let own = host.disk_of(&own.session, &own.device);
            own.map_or(Ok(()), |own| disk::unmap(&own, true))
        })
    })
}

/// What the second process does.
pub fn watch(host: &Host) -> Result {
    let _turn = host.client_ctl()?.lock("map_device")?;
    clear_up(host)?;
    output::bytes("\n")?;
    io::copy(&mut io::stdin(), &mut io::sink())?;
    clear_up(host)
}

pub struct Guard(Child);

impl Guard {
    /// Returns once no other selftest runs, and none has left a disk.
    pub fn start(host: &Host) -> Result<Self> {
        let mut command = Command::new("/proc/self/exe");
        command.arg("--sysfs").arg(host.sysfs.path());
        command.args(["internal", "guard-selftest"]);
        // A terminal's signals go to our group.
        command.process_group(0);
        let mut child = (command.stdin(Stdio::piped()).stdout(Stdio::piped())).spawn()?;
        let ready = child.stdout.take().map(|mut it| it.read_exact(&mut [0]));
        if !matches!(ready, Some(Ok(()))) {
            child.wait()?;
            bail!("cannot begin the selftest");
        }
        Ok(Self(child))
    }

    pub fn finish(mut self, host: &Host) -> Result {
        // This closes its input first.
        match self.0.wait()?.success() {
            true => Ok(()),
            false => clear_up(host),
        }
    }
}
