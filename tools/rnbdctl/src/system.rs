// SPDX-License-Identifier: GPL-2.0

//! Loading the modules, and having the next boot apply the configuration file.
//!
//! With another `--sysfs`, the running kernel is not the one that is meant, and nothing is run.

use std::{
    env,
    ffi::OsStr,
    path::Path,
    process::{Command, Stdio},
};

use crate::{
    cli::CONFIG,
    error::{bail, Error, Result},
    name::plain,
    state::Host,
    steps::{Outcome, Steps},
};

const UNIT: &str = "rnbd.service";

pub fn is_this_machine(host: &Host) -> bool {
    host.sysfs.path() == Path::new("/sys")
}

fn command(program: &str, arguments: &[impl AsRef<OsStr>]) -> Command {
    // `su` without a dash leaves these out.
    let mut path = env::var_os("PATH").unwrap_or("/usr/bin:/bin".into());
    path.push(":/usr/sbin:/sbin");
    let mut command = Command::new(program);
    command.args(arguments).stdin(Stdio::null());
    command.env("PATH", path).env_remove("NOTIFY_SOCKET");
    command
}

/// Returns what it has printed.
pub fn output(program: &str, arguments: &[impl AsRef<OsStr>]) -> Result<Vec<u8>> {
    let output = command(program, arguments).output();
    let output = output.map_err(|error| Error::new(error).context(program))?;
    if !output.status.success() {
        bail!(
            "{program} has failed: {}",
            plain(output.stderr.trim_ascii())
        );
    }
    Ok(output.stdout)
}

fn run(program: &str, arguments: &[&str]) -> Result<String> {
    Ok(plain(output(program, arguments)?.trim_ascii()))
}

fn modprobe(host: &Host, module: &str) -> Result {
    run("modprobe", &["--use-blacklist", module])?;
    if !host.sysfs.join("module").join(module).exists() {
        bail!("it is blacklisted; `modprobe {module}` loads it all the same");
    }
    Ok(())
}

pub fn load_client(host: &Host) -> Result {
    if is_this_machine(host) && host.client_ctl().is_err() {
        modprobe(host, "rnbd_client").map_err(|error| error.context("cannot load rnbd_client"))?;
    }
    host.client_ctl().map(drop)
}

/// Returns whether it had to, so that the server now waits for all of the file.
pub fn load_server(host: &Host, steps: &mut Steps) -> bool {
    let load = || match run("modinfo", &["--field=version", "rnbd_server"])? {
        version if version.contains("rust") => modprobe(host, "rnbd_server"),
        _ => bail!("this kernel has only the C one, which admits everybody"),
    };
    is_this_machine(host)
        && host.server_ctl().is_err()
        && steps.run("load rnbd_server".into(), load)
}

fn has_unit_for(host: &Host, config: &Path) -> bool {
    is_this_machine(host)
        && config == Path::new(CONFIG)
        && Path::new("/run/systemd/system").exists()
}

/// Sees to it that what was written to `config` returns at boot.
pub fn enable_unit(host: &Host, config: &Path, steps: &mut Steps) {
    let is_enabled = || run("systemctl", &["is-enabled", UNIT]).is_ok();
    if has_unit_for(host, config) && !is_enabled() {
        let enable = || run("systemctl", &["enable", UNIT]).map(drop);
        steps.run_or(Outcome::Ignored, format!("enable {UNIT}"), enable);
    }
}

/// Only a unit that has been started keeps the network up for the disks at shutdown.
pub fn start_unit(host: &Host, config: &Path, steps: &mut Steps) {
    if has_unit_for(host, config) {
        // The caller may itself be a part of the boot that the unit waits for.
        let start = || run("systemctl", &["start", "--no-block", UNIT]).map(drop);
        steps.run_or(Outcome::Ignored, format!("start {UNIT}"), start);
    }
}
