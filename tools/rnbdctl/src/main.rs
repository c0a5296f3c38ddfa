// SPDX-License-Identifier: GPL-2.0

//! The admin command for RNBD. It speaks only sysfs, so it also drives the C modules.

#![forbid(unsafe_code)]

mod access;
mod address;
mod advice;
mod apply;
mod boot;
mod catalog;
mod causes;
mod claim;
mod cli;
mod config;
mod discover;
mod discovery;
mod disk;
mod doctor;
mod durable;
mod error;
mod export;
mod hosts;
mod key;
mod list;
mod manual;
mod map;
mod metrics;
mod modules;
mod name;
mod options;
mod output;
mod path;
mod recover;
mod rekey;
mod release;
mod rules;
mod saved;
mod scope;
mod selftest;
mod serving;
mod setup;
mod state;
mod steps;
mod sysfs;
mod system;
mod top;
mod upgrade;
mod users;
mod values;

use std::process::ExitCode;

use clap::{error::ErrorKind, Parser};
use serde_json::json;

use cli::{Cli, Command, Internal};
use error::{Error, Result, Status};
use output::Format;

/// The report of a command that is one step.
fn done(action: String, format: Format) -> Result<Status> {
    let mut steps = steps::Steps::default();
    steps.record(action);
    steps.report_quietly(format)
}

fn run(cli: Cli) -> Result<Status> {
    let host = &state::Host {
        sysfs: sysfs::Dir::new(cli.sysfs),
    };
    let format = if cli.json { Format::Json } else { Format::Text };
    match cli.command {
        Command::Discover(discover) => discover::run(host, &discover, format)?,
        Command::Map(map) => map::run(host, map, format)?,
        Command::Unmap(unmap) => return disk::unmap_all(host, &unmap, format),
        Command::Mode(change) => disk::change_mode(host, &change, format)?,
        Command::Rekey(rekey) => return rekey::run(host, &rekey, format),
        Command::Remap { disk, force } => {
            let disk = host.find_disk(&disk)?;
            recover::remap(host, &disk, force)?;
            return done(format!("remap {}", disk.node), format);
        }
        Command::Resize(resize) => disk::resize(host, &resize, format)?,
        Command::Recover {
            target,
            accept_lost_writes,
        } => return recover::run(host, target.as_deref(), accept_lost_writes)?.report(format),
        Command::List => list::run(host, format)?,
        Command::Path(command) => return done(path::run(host, &command)?, format),
        Command::Export(export) => return export::export(host, &export, format),
        Command::Unexport(unexport) => return export::unexport(host, &unexport, format),
        Command::Host(command) => return hosts::run(host, &command, format),
        Command::Allow(allow) => return access::allow(host, &allow, format),
        Command::Revoke(revoke) => return access::revoke(host, &revoke, format),
        Command::Close { device, session } => {
            release::close(host, &device, session.as_ref())?;
            return done(format!("close {device}"), format);
        }
        Command::Release(release) => return release::release(host, &release, format),
        Command::Apply(apply) => return apply::run(host, &apply, format),
        Command::Top { interval, count } => top::run(host, interval, count, format)?,
        Command::Doctor(doctor) => return doctor::run(host, &doctor, format),
        Command::Selftest(selftest) => return selftest::run(host, &selftest, format),
        Command::Upgrade(upgrade) => return upgrade::run(host, &upgrade, format),
        Command::Metrics => metrics::run(host, format)?,
        Command::Completions { shell } => manual::completions(shell)?,
        Command::Man => manual::man()?,
        Command::Internal(Internal::UdevId { kernel_name }) => boot::udev_id(host, &kernel_name)?,
        Command::Internal(Internal::MapDevice) => map::write_for_parent(host)?,
        Command::Internal(Internal::GuardSelftest) => selftest::guard::watch(host)?,
        Command::Internal(Internal::AwaitDisks { endless }) => boot::await_disks(host, endless)?,
    }
    Ok(Status::Success)
}

/// With `--json`, a mistake in it is reported as any other error.
fn parse() -> Result<Cli> {
    // Any other message would repeat it.
    if std::env::args_os().any(|word| key::is_in(&word.to_string_lossy())) {
        let why = Error::usage("a key does not belong on a command line, which anybody can read");
        return Err(why.hint("replace it with `rnbdctl host rotate`, and give --key a file"));
    }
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
