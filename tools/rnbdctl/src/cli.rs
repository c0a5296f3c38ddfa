// SPDX-License-Identifier: GPL-2.0

//! The command line. The help texts are also the man page.

mod server;

use std::{path::PathBuf, time::Duration};

use clap::{Args, Parser, Subcommand, ValueHint};
use clap_complete::Shell;
use rnbd_proto::clients::Who;

use crate::{
    address::PathSpec,
    error::{bail, Result},
    name::Name,
    options::{DiskOptions, SessionOptions},
    rules,
    values::{self, Access, DeviceName, Mode, SessionName, DEFAULT_PORT},
};
pub use server::{Export, HostCommand, OneHost, Unexport};

pub const CONFIG: &str = "/etc/rnbd/rnbd.toml";

pub const TERMS: &str = "\
A PATH is [SOURCE@]DESTINATION, each a host name, an IP address or gid:GID.
A DISK is /dev/rnbdN or a link to it, DEVICE@SESSION, or DEVICE.";

pub const STATUSES: [(&str, &str); 4] = [
    ("0", "Success."),
    ("1", "A failure."),
    ("2", "The command line or the configuration file is wrong."),
    (
        "3",
        "From apply, recover, rekey and upgrade: nothing failed, except that a path does not connect.",
    ),
];

fn epilogue() -> String {
    let statuses = STATUSES.map(|(status, meaning)| format!("  {status}  {meaning}"));
    format!("{TERMS}\n\nExit status:\n{}", statuses.join("\n"))
}

/// Map, export and watch RNBD block devices
#[derive(Parser)]
#[command(name = "rnbdctl", version, after_help = epilogue())]
pub struct Cli {
    /// Report in JSON
    #[arg(long, global = true, display_order = 100)]
    pub json: bool,
    /// Where sysfs is mounted
    #[arg(long, global = true, display_order = 101, value_name = "DIR", default_value = "/sys", value_hint = ValueHint::DirPath)]
    pub sysfs: PathBuf,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Show what a server lets this client map
    Discover(Discover),
    /// Map a server's device, and print its node; with a key, also at each boot
    Map(Map),
    /// Remove disks, and what map has put into the configuration file for them
    Unmap(Unmap),
    /// Change a disk's mode without unmapping it
    Mode(ChangeMode),
    /// Give the sessions of a host its new key, and reconnect their paths one by one
    Rekey(Rekey),
    /// Ask the server to open a closed or timed-out disk again
    Remap {
        /// The disk
        disk: String,
        /// Take whatever its name now leads to, even if that is other data, has lost writes or
        /// is claimed by a host without a session; a program that has it open may then corrupt it
        #[arg(short, long)]
        force: bool,
    },
    /// Give a disk the size of the server's device, or another
    Resize(Resize),
    /// Reconnect the paths that are down, and reopen closed disks
    Recover {
        /// A session or a DISK; all by default
        target: Option<String>,
        /// Let a disk that is not mounted go on, although the server may have lost writes
        #[arg(long, requires = "target")]
        accept_lost_writes: bool,
    },
    /// Show sessions, with their devices and paths, and a server's exports and hosts
    #[command(visible_alias = "ls")]
    List,
    /// Change the paths of a session
    #[command(subcommand)]
    Path(PathCommand),
    /// On the server: offer a block device under a name, also after a reboot
    Export(Export),
    /// On the server: stop offering a name
    Unexport(Unexport),
    /// On the server: make, replace and remove the keys of named hosts
    #[command(subcommand)]
    Host(HostCommand),
    /// On the server: add a rule to the configuration file and load it, or show the allow-list
    Allow(Allow),
    /// On the server: take rights away for good, and make sure that those clients stop writing
    Revoke(Revoke),
    /// On the server: close a device behind its client's back, until that reconnects or remaps
    Close {
        /// The name that the client mapped, or the kernel's name for the device
        device: Name,
        /// The client's session, if several have the device open
        #[arg(short, long, value_name = "NAME")]
        session: Option<Name>,
    },
    /// On the server: free a claimed device for local use, which stops its clients' disks
    Release(Release),
    /// Put the configuration file in place, and report what differs from it
    Apply(Apply),
    /// Show IOPS, bandwidth, latency and state as they change
    Top {
        /// The time between samples
        #[arg(short, long, value_name = "SECONDS", default_value = "1", value_parser = interval)]
        interval: Duration,
        /// Stop after this many samples
        #[arg(short = 'n', long, value_name = "N")]
        count: Option<u64>,
    },
    /// Check modules, links, routes, servers, disks and claims, and say how to fix what fails
    Doctor(Doctor),
    /// Verify data over each path and through a failover, on a scratch export, and report on it
    Selftest(Selftest),
    /// Replace the loaded modules by the installed ones, and restore what they were doing
    Upgrade(Upgrade),
    /// Print metrics in the Prometheus text format
    Metrics,
    /// Print a shell's completion script
    Completions {
        /// The shell
        shell: Shell,
    },
    /// Print the man page, in roff
    Man,
    #[command(subcommand, hide = true)]
    Internal(Internal),
}

#[derive(Args)]
pub struct ConfigFile {
    /// The configuration file
    #[arg(short, long, value_name = "FILE", default_value = CONFIG)]
    pub config: PathBuf,
}

#[derive(Args)]
pub struct Discover {
    /// A PATH to the server
    #[arg(value_hint = ValueHint::Hostname)]
    pub server: PathSpec,
    /// Ask only about this device, and who holds it
    pub device: Option<DeviceName>,
    /// The file with this host's key, which `rnbdctl host add` has printed on the server
    #[arg(short, long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    pub key: Option<PathBuf>,
    /// The server's port; 1234 by default
    #[arg(long)]
    pub port: Option<u16>,
    /// The session to ask in, for a server whose search path has %SESSNAME%
    #[arg(short, long, value_name = "NAME")]
    pub session: Option<SessionName>,
}

#[derive(Args)]
pub struct Map {
    /// The first PATH to the server
    #[arg(value_hint = ValueHint::Hostname)]
    pub server: PathSpec,
    /// The name of an export, or a device's name beneath the server's dev_search_path
    pub device: DeviceName,
    /// A further path; all must connect
    #[arg(short, long = "path", value_name = "PATH", value_hint = ValueHint::Hostname)]
    pub paths: Vec<PathSpec>,
    /// The session to open or join; THISHOST-SERVER by default
    #[arg(short, long, value_name = "NAME")]
    pub session: Option<SessionName>,
    /// The file with this host's key, which `rnbdctl host add` has printed on the server
    #[arg(short, long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    pub key: Option<PathBuf>,
    /// Put the disk into the configuration file until it is unmapped, as with --key
    #[arg(long)]
    pub save: bool,
    /// Leave the configuration file alone, as without --key
    #[arg(long, conflicts_with = "save")]
    pub temporary: bool,
    #[command(flatten)]
    pub file: ConfigFile,
    #[command(flatten)]
    pub disk_options: DiskOptions,
    #[command(flatten)]
    pub session_options: SessionOptions,
}

#[derive(Args)]
pub struct Unmap {
    #[arg(value_name = "DISK", required = true, help = "The disks")]
    pub disks: Vec<String>,
    /// Also if they are in use: their I/O then fails, and what is not yet written is lost
    #[arg(short, long)]
    pub force: bool,
    /// Leave the configuration file alone, so that the next boot or apply maps them again
    #[arg(long)]
    pub temporary: bool,
    #[command(flatten)]
    pub file: ConfigFile,
}

#[derive(Args)]
pub struct ChangeMode {
    /// The disk, which must be unused for a change to or from ro
    pub disk: String,
    /// The new mode
    #[arg(ignore_case = true)]
    pub mode: Mode,
    /// Leave the disk's entry in the configuration file alone
    #[arg(long)]
    pub temporary: bool,
    #[command(flatten)]
    pub file: ConfigFile,
}

#[derive(Args)]
pub struct Rekey {
    /// The session; by default each of the key's host whose server takes the key
    pub session: Option<Name>,
    /// The file with the key that `rnbdctl host rotate` has printed on the server
    #[arg(short, long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    pub key: PathBuf,
    /// The server's port; by default that of the configuration file, or 1234
    #[arg(long)]
    pub port: Option<u16>,
    #[command(flatten)]
    pub file: ConfigFile,
}

#[derive(Args)]
pub struct Doctor {
    /// Servers to try, in place of this host's sessions and configuration file
    #[arg(value_name = "PATH", value_hint = ValueHint::Hostname)]
    pub paths: Vec<PathSpec>,
    /// The port of those servers
    #[arg(long, default_value_t = DEFAULT_PORT)]
    pub port: u16,
    /// The file with a key to try on those servers
    #[arg(short, long, value_name = "FILE", value_hint = ValueHint::FilePath, requires = "paths")]
    pub key: Option<PathBuf>,
    #[command(flatten)]
    pub file: ConfigFile,
}

#[derive(Args)]
pub struct Selftest {
    /// The first PATH to the server
    #[arg(value_hint = ValueHint::Hostname)]
    pub server: PathSpec,
    /// An export that nobody has mapped, and whose first and last MiB are zeros
    #[arg(default_value = "scratch")]
    pub device: DeviceName,
    /// A further path; all must connect
    #[arg(short, long = "path", value_name = "PATH", value_hint = ValueHint::Hostname)]
    pub paths: Vec<PathSpec>,
    /// The file with this host's key, which `rnbdctl host add` has printed on the server
    #[arg(short, long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    pub key: Option<PathBuf>,
    /// The server's port; 1234 by default
    #[arg(long)]
    pub port: Option<u16>,
}

#[derive(Args)]
pub struct Upgrade {
    /// Only say what would be done, and what would not ride it out
    #[arg(short = 'n', long)]
    pub dry_run: bool,
    /// Also if some clients or disks would not ride it out
    #[arg(short, long)]
    pub force: bool,
    /// Also if the loaded modules are the installed ones
    #[arg(long)]
    pub reload: bool,
    #[command(flatten)]
    pub file: ConfigFile,
}

#[derive(Args)]
pub struct Resize {
    /// The disk
    pub disk: String,
    /// Bytes, or a number with K, M, G, T or P; by default the server is asked
    #[arg(value_parser = values::size)]
    pub size: Option<u64>,
    /// Allow the disk to become smaller
    #[arg(long)]
    pub shrink: bool,
    /// Let the disk grow without asking the server whether its device is that large
    #[arg(long, requires = "size")]
    pub force: bool,
    /// The port on which to ask the server
    #[arg(long, default_value_t = DEFAULT_PORT)]
    pub port: u16,
}

#[derive(Subcommand)]
pub enum PathCommand {
    /// Connect one more path
    Add {
        /// The session
        session: Name,
        /// The new path
        #[arg(value_hint = ValueHint::Hostname)]
        path: PathSpec,
    },
    /// Remove a path
    Remove(OnePath),
    /// Drop a path's connection, if it has one, and connect it again
    Reconnect(OnePath),
    /// Take a path down until it is told to reconnect
    Disconnect {
        #[command(flatten)]
        path: OnePath,
        /// Act on the server's end; the client then reconnects by itself
        #[arg(long)]
        server: bool,
    },
}

#[derive(Args)]
pub struct OnePath {
    /// The session
    pub session: Name,
    /// The path, or one of its ends
    pub path: PathSpec,
    /// Also if it is the session's last connected path
    #[arg(short, long)]
    pub force: bool,
}

#[derive(Args)]
pub struct Allow {
    /// host:NAME, an address, a prefix such as 10.0.0.0/24, or '*'
    #[arg(value_parser = rules::clients, requires_all = ["device", "access"])]
    pub client: Option<Who>,
    /// The name that the client maps, or '*'
    pub device: Option<DeviceName>,
    /// What the client may do
    #[arg(ignore_case = true)]
    pub access: Option<Access>,
    /// Load the whole file also if that cuts other clients off
    #[arg(short, long, requires = "client")]
    pub force: bool,
    #[command(flatten)]
    pub file: ConfigFile,
}

#[derive(Args)]
pub struct Revoke {
    /// host:NAME, an address, a prefix or '*'; it may be part of a rule's prefix
    #[arg(value_parser = rules::clients)]
    pub client: Who,
    /// The name that the client maps, or '*' for all
    pub device: DeviceName,
    /// Load the whole file also if that cuts other clients off
    #[arg(short, long)]
    pub force: bool,
    #[command(flatten)]
    pub file: ConfigFile,
}

#[derive(Args)]
pub struct Release {
    /// The name that the client mapped, the device's node or kernel name, or the claim's key
    #[arg(required_unless_present = "damaged")]
    pub device: Option<Name>,
    /// Drop the damaged entries of the record instead, whoever's claims those were
    #[arg(long, conflicts_with = "device")]
    pub damaged: bool,
}

#[derive(Args)]
pub struct Apply {
    #[command(flatten)]
    pub file: ConfigFile,
    /// Only say what would change
    #[arg(short = 'n', long)]
    pub dry_run: bool,
    /// Also if that cuts clients off, or if the file has no [server] table
    #[arg(short, long, conflicts_with = "undo")]
    pub force: bool,
    /// Remove the exports, hosts, paths and unused disks that the file lacks
    #[arg(long, conflicts_with = "undo")]
    pub prune: bool,
    /// Keep trying the disks and paths that fail, until all are in place
    #[arg(long, conflicts_with_all = ["dry_run", "undo"])]
    pub retry: bool,
    /// Unmap the file's disks instead, but for those in use
    #[arg(long)]
    pub undo: bool,
}

/// For the udev rules and the systemd units
#[derive(Subcommand)]
pub enum Internal {
    /// Print the udev properties of a disk or partition
    UdevId { kernel_name: String },
    /// Write the standard input to map_device, unless the parent process ends first
    MapDevice,
    /// Unmap the disk of a selftest, now and when the standard input ends
    GuardSelftest,
    /// Wait while a disk has I/O or copies for a server that is away, and say so
    AwaitDisks {
        /// Go on watching when no disk waits
        #[arg(long)]
        endless: bool,
    },
}

fn interval(text: &str) -> Result<Duration> {
    match text.parse() {
        Ok(seconds) if (0.1..=86400.0).contains(&seconds) => Ok(Duration::from_secs_f64(seconds)),
        _ => bail!("expected 0.1 to 86400 seconds"),
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn the_definition_is_consistent() {
        super::Cli::command().debug_assert();
    }
}
