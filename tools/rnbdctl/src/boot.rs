// SPDX-License-Identifier: GPL-2.0

//! What udev and systemd need.

use std::{
    env,
    os::{
        linux::net::SocketAddrExt,
        unix::{
            ffi::OsStrExt,
            net::{SocketAddr, UnixDatagram},
        },
    },
};

use crate::{
    error::{bail, Result},
    output,
    state::{Disk, Host},
    steps::Steps,
    values::{components, Timeout, PROBE_PREFIX},
};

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
    output::line(format_args!(
        "RNBD_ID={}\nRNBD_STATE={}",
        stable_id(&disk),
        disk.state
    ))
}

/// Keeps an unmount from waiting for ever for a server that has gone.
pub fn limit_waits(host: &Host, seconds: u16) -> Steps {
    let (limit, mut steps) = (Timeout::Seconds(seconds.into()), Steps::default());
    for disk in host.disks() {
        let timeout: Option<Timeout> = disk
            .no_path_timeout
            .as_ref()
            .and_then(|text| text.parse().ok());
        if timeout > Some(limit) {
            steps.run(
                format!("set no_path_timeout of {} to {limit}", disk.label()),
                || {
                    disk.dir
                        .write("rnbd/no_path_timeout", limit.to_string(), &[])
                },
            );
        }
    }
    steps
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
