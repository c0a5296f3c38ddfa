// SPDX-License-Identifier: GPL-2.0

//! Commands on a mapped disk.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use crate::{
    causes, cli,
    discovery::Target,
    error::{bail, Error, Result, Status},
    map,
    output::{self, Format},
    saved,
    state::{Disk, Host, SECTOR},
    steps::Steps,
    sysfs::Causes,
    users,
    values::Mode,
};

/// How long to wait for a disk that is open for no visible reason, as while udev reads it.
const BUSY_GRACE: Duration = Duration::from_secs(3);

/// Writes to a file that refuses a disk which is open, and says who has it so.
fn write_when_unused(disk: &Disk, file: &str, line: &str, causes: Causes<'_>) -> Result {
    let (start, sequence) = (Instant::now(), disk.dir.number("diskseq"));
    loop {
        let error = match disk.dir.write(file, line, causes) {
            Err(error) if error.is(libc::EBUSY) => error,
            result => return result,
        };
        let users = users::named(disk);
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

pub fn unmap(disk: &Disk, force: bool) -> Result {
    let how = if force { "force" } else { "normal" };
    write_when_unused(disk, "rnbd/unmap_device", how, causes::UNMAP)
}

pub fn unmap_all(host: &Host, command: &cli::Unmap, format: Format) -> Result<Status> {
    let config = Some(&*command.file.config).filter(|_| !command.temporary);
    let find = |name: &String| match host.find_disk(name) {
        Ok(disk) => Ok(((disk.session.clone(), disk.device.clone()), Some(disk))),
        // Its server may have been away since the boot.
        Err(error) => match config.and_then(|config| saved::find(config, name)) {
            Some(names) if !host.disks().iter().any(|disk| disk.is_called(name)) => {
                Ok((names, None))
            }
            _ => Err(error),
        },
    };
    let disks = command.disks.iter().map(find);
    let mut steps = Steps::default();
    for ((session, device), disk) in disks.collect::<Result<Vec<_>>>()? {
        let is_gone = disk.is_none_or(|disk| {
            steps.run(format!("unmap {}", disk.node), || {
                unmap(&disk, command.force)
            })
        });
        if let Some(config) = config.filter(|_| is_gone) {
            saved::forget(config, &session, &device, &mut steps);
        }
    }
    steps.report_quietly(format)
}

pub fn set_mode(host: &Host, disk: &Disk, mode: Mode) -> Result {
    if !host.client_has("shared") {
        bail!(
            "it is mapped {}, which this rnbd_client cannot change; unmap it first",
            disk.mode
        );
    }
    let target = Target::existing(&disk.session);
    let (line, causes) = (mode.to_string(), target.causes(causes::MODE));
    write_when_unused(disk, "rnbd/access_mode", &line, &causes)
        .map_err(|error| target.name_holder(host, &disk.device, error))
}

pub fn change_mode(host: &Host, command: &cli::ChangeMode, format: Format) -> Result {
    let (disk, mode) = (host.find_disk(&command.disk)?, command.mode);
    set_mode(host, &disk, mode)
        .map_err(|error| error.context(format_args!("cannot make {} {mode}", disk.node)))?;
    if !command.temporary {
        saved::set_mode(&command.file.config, &disk.session, &disk.device, mode).map_err(
            |why| {
                Error::new(format_args!(
                    "{} is {mode}, but the file is not changed: {why}",
                    disk.node
                ))
            },
        )?;
    }
    match format {
        Format::Text => output::line(format_args!("{}: {} -> {mode}", disk.node, disk.mode)),
        Format::Json => output::json(&host.disk_of(&disk.session, &disk.device)),
    }
}

/// Without discovery only an open tells a device's size, and a session cannot open a device twice.
fn size_on_server(host: &Host, disk: &Disk, port: u16) -> Result<u64> {
    let answer = Target::existing(&disk.session).ask(host, Some(&disk.device));
    if let Some(device) = answer.ok().and_then(|mut answer| answer.devices.pop()) {
        return Ok(device.size_bytes);
    }
    let session = host.find_session(&disk.session)?;
    if session.host.is_some() {
        bail!("the server does not tell the device's size; `rnbdctl list` may say why");
    }
    let Some(path) = session.paths.iter().find(|path| path.is_up()) else {
        bail!("the session has no path up; try `rnbdctl recover`");
    };
    let route = path.route()?;
    map::probe(host, &route, port, None, &disk.device).map_err(|error| {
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
