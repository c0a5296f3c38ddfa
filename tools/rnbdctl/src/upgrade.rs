// SPDX-License-Identifier: GPL-2.0

//! The `upgrade` command.

mod client;
mod keys;
mod reload;
mod risks;
mod server;
mod snapshot;

use std::{
    fs::{self, File},
    io,
};

use rustix::fs::{flock, FlockOperation};

use crate::{
    cli,
    config::{self, Config, Editor},
    error::{bail, Error, Result, Status},
    modules::{self, installed::Installed, Loaded},
    output::Format,
    state::Host,
    steps::{Outcome, Steps},
    system,
};
use reload::Replacement;
use snapshot::Snapshot;

const UPGRADE: &str = "upgrade";

/// Keeps out another upgrade, and udev. That would load the server without its parameters, or
/// take a claimed device for a free one and give it to md or LVM.
fn lock(host: &Host) -> Result<File> {
    let directory = host.root().path().join("run/rnbd");
    let take = || -> io::Result<_> {
        fs::create_dir_all(&directory)?;
        let file = File::create(directory.join("loading"))?;
        flock(&file, FlockOperation::LockExclusive)?;
        Ok(file)
    };
    take().map_err(|error| Error::from(error).context("cannot lock /run/rnbd/loading"))
}

/// Returns false if what it has found must stop the upgrade.
fn weigh(host: &Host, config: &Config, now: &Snapshot, force: bool, steps: &mut Steps) -> bool {
    for obstacle in risks::obstacles(host) {
        steps.cannot(Outcome::Failed, UPGRADE.into(), Error::new(obstacle));
    }
    for (what, why) in risks::all(host, config, now) {
        let (action, why) = (format!("spare {what}"), Error::new(why));
        match force {
            true => steps.cannot(Outcome::Ignored, action, why),
            false => steps.cannot(Outcome::Failed, action, why.hint("add --force to go ahead")),
        }
    }
    steps.status() == Status::Success
}

/// If a disk or a module will not go, the disks are mapped again with the old modules.
fn replace(
    host: &Host,
    config: &Config,
    (old, new): (&[Loaded], &Replacement),
    saved: &Snapshot,
    steps: &mut Steps,
) {
    // Nothing tells the kernel that a new module does not fit an old one beneath it.
    if old.is_empty() || (client::unmap(host, steps) && reload::unload(old, steps)) {
        for module in &saved.modules {
            // The next would load it, with other parameters.
            if !new.load(host, module, steps) {
                return;
            }
            match &saved.server {
                Some(server) if module.name == modules::SERVER => {
                    server.restore(host, config, steps)
                }
                _ => {}
            }
        }
    }
    client::restore(host, config, &saved.sessions, steps);
}

pub fn is_unfinished(host: &Host) -> bool {
    snapshot::file(host).exists()
}

fn upgrade(host: &Host, command: &cli::Upgrade, config: &Config, steps: &mut Steps) -> Result {
    let (now, unfinished) = (Snapshot::take(host, config)?, Snapshot::read(host)?);
    let resumes = unfinished.is_some();
    let saved = match unfinished {
        Some(earlier) => earlier.updated_by(&now),
        None => now.clone(),
    };
    let installed = Installed::for_running_kernel(host);
    let replacement = Replacement::find(host, &installed, &saved.modules)?;
    let loaded = modules::loaded(host);
    let unloads = command.reload || !replacement.is_loaded(&loaded);
    if saved.modules.is_empty() || !(unloads || resumes) {
        return Ok(());
    }
    if unloads {
        replacement.check(host, &loaded)?;
        if !weigh(host, config, &now, command.force, steps) {
            return Ok(());
        }
    }
    if !steps.dry_run {
        saved.write(host)?;
    }
    let mut own = Steps::new(steps.dry_run);
    let old = if unloads { &loaded[..] } else { &[] };
    replace(host, config, (old, &replacement), &saved, &mut own);
    let is_finished = own.status() != Status::Failure;
    steps.append(own);
    // An unmap that was refused has changed nothing that has not been undone.
    if !steps.dry_run && (is_finished || saved.is_within(&Snapshot::take(host, config)?)) {
        return Snapshot::remove(host);
    }
    if !is_finished {
        bail!("it is unfinished; mend that, and run `rnbdctl upgrade` again");
    }
    Ok(())
}

pub fn run(host: &Host, command: &cli::Upgrade, format: Format) -> Result<Status> {
    if !command.dry_run && !system::is_this_machine(host) {
        return Err(Error::usage(
            "with another --sysfs, upgrade needs --dry-run",
        ));
    }
    let path = &command.file.config;
    let has_directory = path.exists() || path.parent().is_some_and(|it| it.exists());
    // No revoke may fall between the look at the rules and their return.
    let editor = (!command.dry_run && has_directory).then(|| Editor::open(path));
    let _editor = editor.transpose()?;
    let _lock = (!command.dry_run).then(|| lock(host)).transpose()?;
    let config = path.exists().then(|| config::read(path)).transpose()?;
    let mut steps = Steps::new(command.dry_run);
    let result = upgrade(host, command, &config.unwrap_or_default(), &mut steps);
    if result.is_ok() && steps.iter().next().is_none() {
        let why = match modules::loaded(host).is_empty() {
            true => "none of the Rust modules is loaded",
            false => "the loaded modules are the installed ones",
        };
        steps.cannot(Outcome::Ignored, UPGRADE.into(), Error::new(why));
    }
    steps.conclude(UPGRADE.into(), result, format)
}
