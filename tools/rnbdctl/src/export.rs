// SPDX-License-Identifier: GPL-2.0

//! The `export` and `unexport` commands.

use std::path::{self, Path, PathBuf};

use crate::{
    access,
    catalog::{self, block_device},
    cli,
    config::{self, Editor},
    error::{bail, Error, Result, Status},
    name::{shown, Name},
    output::Format,
    rules, serving,
    setup::exports,
    state::Host,
    steps::{Outcome, Steps},
    values::normal,
};

/// Takes a path, or a name as `lsblk` or `lvs` prints it. Links stay, since they are what lasts.
fn locate(host: &Host, command: &cli::Export) -> Result<PathBuf> {
    let own = path::absolute(&command.path)?;
    let others = ["/dev", "/dev/mapper"].map(|start| Path::new(start).join(&command.path));
    let mut all = [own.clone()].into_iter().chain(others);
    match all.find(|path| block_device(&host.sysfs, path).is_some()) {
        Some(found) => Ok(found),
        None if own.exists() => bail!(
            "{} is not a block device; `losetup` makes one of a file",
            shown(&own)
        ),
        None if command.force => Ok(own),
        None => bail!(
            "{} does not exist; add --force if it is to come later",
            shown(&own)
        ),
    }
}

fn warn_of_kernel_name(path: &Path, steps: &mut Steps) {
    if path.parent() == Some(Path::new("/dev")) && !path.is_symlink() {
        let action = format!("keep {} the same device across a reboot", shown(path));
        let why = Error::new("the kernel's names can change");
        let why = why.hint("export a link from /dev/disk/by-id instead");
        steps.cannot(Outcome::Ignored, action, why);
    }
}

fn add(host: &Host, command: &cli::Export, steps: &mut Steps) -> Result {
    let path = locate(host, command)?;
    let Some(text) = path.to_str() else {
        bail!("{} is not UTF-8, as the file must be", shown(&path));
    };
    let export = config::Export::new(&command.name, text).map_err(Error::usage)?;
    let mut file = Editor::open(&command.file.config)?;
    let _lock = serving::begin(host, &file, steps)?;
    let ctl = host.server_ctl().ok();
    let loaded = ctl.as_ref().map(catalog::exports).transpose()?;

    let is_named = |name: &Name| normal(name) == normal(&export.name);
    let mut loaded = loaded.iter().flatten();
    let loaded = loaded.find(|old| is_named(&old.name)).map(|old| &old.path);
    let saved = file.server().exports.iter().find(|old| is_named(&old.name));
    let saved = saved.map(|old| old.path.clone());
    let mut old = saved.iter().chain(loaded);
    if let Some(other) = old.find(|old| normal(old) != normal(&export.path)) {
        bail!("the name stands for {other}; unexport it first");
    }
    // Clients may have the name through the search path.
    let server = host.server().filter(|_| loaded.is_none() && !command.force);
    let harm = server.and_then(|it| exports::harm(host, &it, &export.name, Some(&export.path)));
    if let Some(harm) = harm {
        bail!("{harm}, which is another device now; add --force if that is meant");
    }

    if saved.is_none() {
        file.add_export(&export)?;
        steps.record(format!("edit {file}"));
    }
    match ctl {
        None => access::leave_unloaded(steps),
        Some(_) if loaded.is_some() => {}
        Some(ctl) => _ = steps.run(exports::action(&export), || exports::add(&ctl, &export)),
    }
    warn_of_kernel_name(&path, steps);
    serving::finish(host, &file, &command.file.config, steps);
    Ok(())
}

pub fn export(host: &Host, command: &cli::Export, format: Format) -> Result<Status> {
    let mut steps = Steps::default();
    let result = add(host, command, &mut steps);
    steps.conclude(format!("export {}", command.name.0), result, format)
}

fn remove(host: &Host, command: &cli::Unexport, steps: &mut Steps) -> Result {
    let name = &command.name.0;
    let is_named = |other: &Name| normal(other) == normal(name);
    let mut file = Editor::open(&command.file.config)?;
    let _lock = serving::lock(host)?;
    let server = host.server();
    let mut loaded = server.iter().flat_map(|it| it.exports.iter().flatten());
    let is_loaded = loaded.any(|export| is_named(&export.name));
    let saved = (file.server().exports.iter()).position(|export| is_named(&export.name));
    if saved.is_none() && !is_loaded {
        bail!("there is no such export; `rnbdctl list` shows them");
    }
    let harm = server.and_then(|server| exports::harm(host, &server, name, None));
    if let Some(harm) = harm.filter(|_| !command.force) {
        bail!("{harm}; unmap it there or revoke that client first, or add --force");
    }

    if let Some(index) = saved {
        file.remove_export(index)?;
        steps.record(format!("edit {file}"));
    }
    if is_loaded {
        let ctl = host.server_ctl()?;
        steps.run(format!("unexport {name}"), || exports::remove(&ctl, name));
    }
    let all = file.server().rules.iter();
    for rule in all.filter(|rule| is_named(&rules::device_of(&rule.subject))) {
        let action = format!("remove the rule '{}'", rules::words(rule).join(" "));
        let why = Error::new("it will hold for the next device of that name, unless it is revoked");
        steps.cannot(Outcome::Ignored, action, why);
    }
    Ok(())
}

pub fn unexport(host: &Host, command: &cli::Unexport, format: Format) -> Result<Status> {
    let mut steps = Steps::default();
    let result = remove(host, command, &mut steps);
    steps.conclude(format!("unexport {}", command.name.0), result, format)
}
