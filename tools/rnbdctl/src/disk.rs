// SPDX-License-Identifier: GPL-2.0

//! Commands on a mapped disk.

use std::{
    fs,
    os::unix::fs::OpenOptionsExt,
    thread::sleep,
    time::{Duration, Instant},
};

use crate::{
    address::PathSpec,
    causes, cli,
    error::{bail, Result, Status},
    map,
    name::plain,
    output::{self, Format},
    state::{Disk, Host, SECTOR},
    steps::Steps,
};

/// How long to wait for a disk that is open for no visible reason, as while udev reads it.
const BUSY_GRACE: Duration = Duration::from_secs(3);

/// What is mounted or stacked on the disk or its partitions.
pub fn users(disk: &Disk) -> Vec<String> {
    let mounts = fs::read("/proc/self/mountinfo").unwrap_or_default();
    let partitions = disk.dir.children().into_iter().map(|(_, dir)| dir);
    let partitions = partitions.filter(|dir| dir.join("partition").exists());
    let mut users = Vec::new();
    for dir in partitions.chain([disk.dir.clone()]) {
        let number = dir.text("dev").unwrap_or_default();
        for mount in mounts.split(|&byte| byte == b'\n').map(plain) {
            if let [_, _, device, _, point, ..] = mount.split(' ').collect::<Vec<_>>()[..] {
                users.extend((device == number).then(|| format!("mounted on {point}")));
            }
        }
        let holders = dir.join("holders").entries().into_iter();
        users.extend(holders.map(|holder| format!("held by {holder}")));
    }
    users
}

pub fn unmap(disk: &Disk, force: bool) -> Result {
    let (start, how) = (Instant::now(), if force { "force" } else { "normal" });
    let sequence = disk.dir.number("diskseq");
    loop {
        let error = match disk.dir.write("rnbd/unmap_device", how, causes::UNMAP) {
            Err(error) if error.is(libc::EBUSY) => error,
            result => return result,
        };
        let users = users(disk);
        if !users.is_empty() {
            return Err(error.hint(format_args!("it is {}", users.join(", "))));
        }
        if start.elapsed() > BUSY_GRACE {
            return Err(error.hint(format_args!("`fuser -v {}` shows by whom", disk.node)));
        }
        sleep(Duration::from_millis(250));
        // Another disk may have taken its number meanwhile.
        if disk.dir.number("diskseq") != sequence {
            return Ok(());
        }
    }
}

pub fn unmap_all(host: &Host, names: &[String], force: bool, format: Format) -> Result<Status> {
    let disks = names.iter().map(|name| host.find_disk(name));
    let mut steps = Steps::default();
    for disk in disks.collect::<Result<Vec<_>>>()? {
        steps.run(format!("unmap {}", disk.node), || unmap(&disk, force));
    }
    match format {
        Format::Text => Ok(steps.complain()),
        Format::Json => steps.report(format),
    }
}

/// Fails if the kernel keeps content of the disk, as a filesystem, an array or swap does.
pub fn check_unused(disk: &Disk) -> Result {
    let mut users = users(disk);
    // This also finds a mount in another namespace.
    let mut exclusive = fs::File::options();
    let opened = exclusive
        .read(true)
        .custom_flags(libc::O_EXCL)
        .open(&disk.node);
    if users.is_empty() && opened.is_err_and(|e| e.raw_os_error() == Some(libc::EBUSY)) {
        users.push("in exclusive use".into());
    }
    if !users.is_empty() {
        bail!(
            "it is {}, and what that has cached could corrupt it; unmount or stop that first",
            users.join(", ")
        );
    }
    Ok(())
}

/// Only an open tells a device's size, and a session cannot open a device twice.
fn size_on_server(host: &Host, disk: &Disk, port: u16) -> Result<u64> {
    let session = host.find_session(&disk.session)?;
    let Some(path) = session.paths.iter().find(|path| path.is_up()) else {
        bail!("the session has no path up; try `rnbdctl recover`");
    };
    let route = path.label().parse::<PathSpec>()?.resolve()?;
    map::probe(host, &route, port, &disk.device).map_err(|error| {
        let advice = match error.errno {
            Some(libc::ECONNRESET) => "give --port, or the size",
            Some(libc::ENOENT) => "if that has %SESSNAME%, give the size",
            _ => "give the size",
        };
        error.context("cannot ask the server").hint(advice)
    })
}

fn set_size(host: &Host, disk: &Disk, command: &cli::Resize) -> Result<u64> {
    let size = match command.size {
        Some(size) => size,
        None => size_on_server(host, disk, command.port)?,
    };
    let block = disk
        .dir
        .number("queue/logical_block_size")
        .unwrap_or(SECTOR);
    if command.size.is_some() && size % block.max(SECTOR) != 0 {
        bail!("{size} bytes are not whole blocks of {block}");
    }
    if size < disk.size_bytes && !command.shrink {
        let old = disk.size_bytes;
        bail!("it would shrink from {old} to {size} bytes; add --shrink if that is meant");
    }
    if size != disk.size_bytes {
        disk.dir
            .write("rnbd/resize", (size / SECTOR).to_string(), causes::RESIZE)?;
    }
    Ok(size)
}

pub fn resize(host: &Host, command: &cli::Resize, format: Format) -> Result {
    let mut disk = host.find_disk(&command.disk)?;
    let old = output::size(disk.size_bytes);
    disk.size_bytes = set_size(host, &disk, command)
        .map_err(|error| error.context(format_args!("cannot resize {}", disk.node)))?;
    let new = output::size(disk.size_bytes);
    match format {
        Format::Text => output::line(format_args!("{}: {old} -> {new}", disk.node)),
        Format::Json => output::json(&disk),
    }
}
