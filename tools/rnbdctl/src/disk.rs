// SPDX-License-Identifier: GPL-2.0

//! Commands on a mapped disk.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use crate::{
    causes, cli,
    error::{bail, Result, Status},
    map,
    output::{self, Format},
    state::{Disk, Host, SECTOR},
    steps::Steps,
    users,
};

/// How long to wait for a disk that is open for no visible reason, as while udev reads it.
const BUSY_GRACE: Duration = Duration::from_secs(3);

pub fn unmap(disk: &Disk, force: bool) -> Result {
    let (start, how) = (Instant::now(), if force { "force" } else { "normal" });
    let sequence = disk.dir.number("diskseq");
    loop {
        let error = match disk.dir.write("rnbd/unmap_device", how, causes::UNMAP) {
            Err(error) if error.is(libc::EBUSY) => error,
            result => return result,
        };
        let users = users::all(disk);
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

/// Only an open tells a device's size, and a session cannot open a device twice.
fn size_on_server(host: &Host, disk: &Disk, port: u16) -> Result<u64> {
    let session = host.find_session(&disk.session)?;
    let Some(path) = session.paths.iter().find(|path| path.is_up()) else {
        bail!("the session has no path up; try `rnbdctl recover`");
    };
    let route = path.route()?;
    map::probe(host, &route, port, &disk.device).map_err(|error| {
        let advice = match error.errno {
            Some(libc::ECONNRESET) => "give --port, or the size with --force",
            Some(libc::ENOENT) => "if that has %SESSNAME%, give the size with --force",
            _ => "give the size with --force",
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
    if command.size.is_some() && size > disk.size_bytes && !command.force {
        let most = size_on_server(host, disk, command.port)?;
        if size > most {
            bail!(
                "the server's device has only {most} bytes, and I/O past that fails; \
                 grow it first, or add --force"
            );
        }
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
