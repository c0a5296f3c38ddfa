// SPDX-License-Identifier: GPL-2.0

//! What udev and systemd need.

use std::{
    collections::HashMap,
    env,
    os::{
        linux::net::SocketAddrExt,
        unix::{
            ffi::OsStrExt,
            net::{SocketAddr, UnixDatagram},
        },
    },
    thread::sleep,
    time::{Duration, Instant},
};

use crate::{
    error::{bail, Result},
    output,
    state::{Disk, Host},
    users,
    values::{components, PROBE_PREFIX},
};

/// How long a disk whose server is back gets to finish, as systemd would give its unmount.
const CATCH_UP: Duration = Duration::from_secs(90);
const POLL: Duration = Duration::from_millis(500);

/// Keeps to the characters that udev leaves alone, and gives different names different codes.
fn encode(bytes: &[u8]) -> String {
    let encoded = bytes.iter().map(|&byte| match byte {
        _ if byte.is_ascii_alphanumeric() || b"-_.".contains(&byte) => char::from(byte).to_string(),
        _ => format!("={byte:02x}"),
    });
    encoded.collect()
}

/// The disk's name in `/dev/disk/by-id`, after `rnbd-`.
fn stable_id(disk: &Disk) -> String {
    let parts: Vec<_> = components(&disk.device).into_iter().map(encode).collect();
    let mut device = parts.join("+");
    // A device called vm1-part2 is not the second partition of vm1.
    if let Some((disk, number)) = device.rsplit_once("-part") {
        if !number.is_empty() && number.bytes().all(|byte| byte.is_ascii_digit()) {
            device = format!("{disk}=2dpart{number}");
        }
    }
    format!("{}:{device}", encode(disk.session.as_bytes()))
}

pub fn udev_id(host: &Host, kernel_name: &str) -> Result {
    let whole = kernel_name.split('p').next().unwrap_or(kernel_name);
    let Some(disk) = host.disk(whole) else {
        bail!("{whole} is not a mapped disk");
    };
    if disk.session.as_bytes().starts_with(PROBE_PREFIX.as_bytes()) {
        return output::line("RNBD_PROBE=1");
    }
    if let Some(serial) = &disk.serial {
        output::line(format_args!("ID_SERIAL={serial}\nID_SERIAL_SHORT={serial}"))?;
    }
    output::line(format_args!(
        "RNBD_ID={}\nRNBD_STATE={}",
        stable_id(&disk),
        disk.state
    ))
}

/// What the server still has to get, if anything.
fn unfinished(disk: &Disk) -> Option<String> {
    let [.., requests] = disk.dir.numbers::<9>("stat")?;
    let copied = disk.copied_bytes.unwrap_or(0);
    (requests != 0 || copied != 0).then(|| {
        format!(
            "its requests ({requests}) and unflushed writes ({})",
            output::size(copied)
        )
    })
}

/// Keeps a shutdown from taking the network away while a disk waits for its server.
///
/// The kernel ends each wait, by the disk's `no_path_timeout`.
pub fn await_disks(host: &Host, endless: bool) -> Result {
    // For each disk that is waited for: why it last waited, and when.
    let mut waited = HashMap::<String, (String, Instant)>::new();
    loop {
        let mut is_done = true;
        for disk in host.disks() {
            // Its unmount may not have begun yet.
            let is_waiting = disk.io.as_deref() == Some("waiting");
            let in_use =
                || (is_waiting && !users::all(&disk).is_empty()).then(|| "its last writes".into());
            let Some(what) = unfinished(&disk).or_else(in_use) else {
                continue;
            };
            let (label, why) = (disk.label(), disk.condition());
            match waited.get(&label) {
                before if is_waiting => {
                    if before.is_none_or(|(said, _)| Some(said) != disk.cause.as_ref()) {
                        let limit = disk.no_path_timeout.as_deref().unwrap_or_default();
                        output::line(format_args!(
                            "waiting for the server of {label} to take {what}, \
                             with no_path_timeout {limit}; the disk is {why}"
                        ))?;
                    }
                    waited.insert(label, (disk.cause.unwrap_or_default(), Instant::now()));
                    is_done = false;
                }
                Some((_, last)) if disk.is_open() => is_done &= last.elapsed() > CATCH_UP,
                // Its server may have gone, and not have been missed yet.
                None if disk.is_open() && disk.copied_bytes > Some(0) => {
                    waited.insert(label, (String::new(), Instant::now()));
                    is_done = false;
                }
                _ => {}
            }
        }
        if is_done && !endless {
            break;
        }
        sleep(POLL);
    }
    for disk in host.disks().iter().filter(|disk| !disk.is_open()) {
        if let Some(what) = unfinished(disk) {
            output::line(format_args!("giving up {what} of {}", disk.label()))?;
        }
    }
    Ok(())
}

/// Lets the boot go on, if systemd is waiting.
pub fn notify_ready() -> Result {
    let Some(socket) = env::var_os("NOTIFY_SOCKET") else {
        return Ok(());
    };
    let address = match socket.as_bytes().strip_prefix(b"@") {
        Some(name) => SocketAddr::from_abstract_name(name)?,
        None => SocketAddr::from_pathname(&socket)?,
    };
    UnixDatagram::unbound()?.send_to_addr(b"READY=1", &address)?;
    Ok(())
}
