// SPDX-License-Identifier: GPL-2.0

//! The admin command for RNBD. It speaks only sysfs, so it also drives the C modules.

#![forbid(unsafe_code)]

mod access;
mod address;
mod advice;
mod apply;
mod boot;
mod causes;
mod claim;
mod cli;
mod config;
mod disk;
mod doctor;
mod error;
mod export;
mod list;
mod manual;
mod map;
mod metrics;
mod name;
mod options;
mod output;
mod path;
mod recover;
mod rules;
mod scope;
mod state;
mod steps;
mod sysfs;
mod top;
mod users;
mod values;
mod write_through;

use std::process::ExitCode;

use clap::{error::ErrorKind, Parser};
use serde_json::json;

use cli::{Cli, Command, Internal};
use error::{Error, Result, Status};
use output::Format;

fn run(cli: Cli) -> Result<Status> {
    let host = &state::Host {
        sysfs: sysfs::Dir::new(cli.sysfs),
    };
    let format = if cli.json { Format::Json } else { Format::Text };
    match cli.command {
        Command::Map(map) => map::run(host, map, format)?,
        Command::Unmap { disks, force } => return disk::unmap_all(host, &disks, force, format),
        Command::Remap { disk, force } => recover::remap(host, &host.find_disk(&disk)?, force)?,
        Command::Resize(resize) => disk::resize(host, &resize, format)?,
        Command::Recover {
            target,
            accept_lost_writes,
        } => return recover::run(host, target.as_deref(), accept_lost_writes)?.report(format),
        Command::List => list::run(host, format)?,
        Command::Path(command) => path::run(host, &command)?,
        Command::Allow(allow) => return access::allow(host, &allow, format),
        Command::Revoke(revoke) => return access::revoke(host, &revoke, format),
        Command::Close { device, session } => export::close(host, &device, session.as_ref())?,
        Command::Release(release) => return export::release(host, &release, format),
        Command::Apply(apply) => return apply::run(host, &apply, format),
        Command::Top { interval, count } => top::run(host, interval, count, format)?,
        Command::Doctor {
            paths,
            port,
            config,
        } => return doctor::run(host, &paths, port, &config, format),
        Command::Metrics => metrics::run(host, format)?,
        Command::Completions { shell } => manual::completions(shell)?,
        Command::Man => manual::man()?,
        Command::Internal(Internal::UdevId { kernel_name }) => boot::udev_id(host, &kernel_name)?,
        Command::Internal(Internal::MapDevice { line }) => map::write_for_parent(host, &line)?,
        Command::Internal(Internal::AwaitDisks { endless }) => boot::await_disks(host, endless)?,
    }
    Ok(Status::Success)
}

/// With `--json`, a mistake in it is reported as any other error.
fn parse() -> Result<Cli> {
    Cli::try_parse().map_err(|mistake| {
        if !mistake.use_stderr() || !wants_json() {
            mistake.exit();
        }
        if mistake.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand {
            return Error::usage("a command is missing; see --help");
        }
        let text = mistake.to_string();
        let cause = text.split("\n\n").next().unwrap_or_default();
        let words: Vec<_> = cause.split_whitespace().skip(1).collect();
        Error::usage(name::plain(words.join(" ").as_bytes()))
    })
}

fn wants_json() -> bool {
    let mut options = std::env::args_os().take_while(|word| word != "--");
    options.any(|word| word == "--json")
}

fn main() -> ExitCode {
    let status = parse().and_then(run).unwrap_or_else(|error| {
        if error.status != Status::BrokenPipe {
            output::complain(&error);
            if wants_json() {
                // There is nowhere left to report a failure.
                let _ = output::json(&json!({ "error": error.to_string() }));
            }
        }
        error.status
    });
    ExitCode::from(status as u8)
}
