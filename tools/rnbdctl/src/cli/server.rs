// SPDX-License-Identifier: GPL-2.0

//! The arguments of the commands that give a server its exports and hosts.

use std::path::PathBuf;

use clap::{Args, Subcommand, ValueHint};

use super::ConfigFile;
use crate::values::{self, DeviceName, HostName};

#[derive(Args)]
pub struct Export {
    /// The name that clients map
    pub name: DeviceName,
    /// The block device, by a name that stays the same across a reboot
    #[arg(value_name = "NODE", value_hint = ValueHint::FilePath)]
    pub path: PathBuf,
    /// Also if the device is absent, or if clients have another one under that name
    #[arg(short, long)]
    pub force: bool,
    #[command(flatten)]
    pub file: ConfigFile,
}

#[derive(Args)]
pub struct Unexport {
    /// The export's name
    pub name: DeviceName,
    /// Also if clients have it: they keep it only until they next reconnect
    #[arg(short, long)]
    pub force: bool,
    #[command(flatten)]
    pub file: ConfigFile,
}

#[derive(Subcommand)]
pub enum HostCommand {
    /// Make a key for a new host, and print it; for a known host, print its newest key
    Add(OneHost),
    /// Show the fingerprint of each key, and how many paths use it
    #[command(visible_alias = "ls")]
    List(ConfigFile),
    /// Make a second key for a host, and print it; both are valid until one is retired
    Rotate(OneHost),
    /// Drop the older of a host's two keys
    Retire {
        #[command(flatten)]
        which: OneHost,
        /// Drop the newer instead
        #[arg(long)]
        newer: bool,
        /// Also if paths use it, which are then closed
        #[arg(short, long)]
        force: bool,
    },
    /// Remove a host, with its keys and its rules
    Remove {
        #[command(flatten)]
        which: OneHost,
        /// Also if it has disks, which are then cut off
        #[arg(short, long)]
        force: bool,
    },
}

#[derive(Args)]
pub struct OneHost {
    /// The host's name, which need not be known to DNS
    #[arg(value_parser = values::host_name)]
    pub name: HostName,
    #[command(flatten)]
    pub file: ConfigFile,
}
