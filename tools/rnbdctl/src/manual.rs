// SPDX-License-Identifier: GPL-2.0

//! The man page and the completion scripts, both made from the command line's definition.
//!
//! clap_mangen would make a page for each command, and `rnbdctl man` prints one for all.

use clap::{Arg, Command, CommandFactory};
use clap_complete::Shell;
use roff::{bold, roman, Roff};

use crate::{
    cli::{Cli, CONFIG, STATUSES, TERMS},
    error::Result,
    output,
};

const DESCRIPTION: &str = "rnbdctl drives the RNBD client and server, which carry block devices \
    over RDMA. It speaks only sysfs, and works with the Rust and the C modules. A command that sets \
    something up loads the module that it needs, but never the C server. A key proves who a host \
    is, and the data is neither encrypted nor signed. \
    Changes need root. In a name, a space or a byte that is not printable ASCII is shown as \\xNN, \
    and a backslash as \\\\; names can be typed in the same way.";

const FILES: [(&str, &str); 5] = [
    (
        CONFIG,
        "A client's disks, and a server's port, exports, hosts and rules, which apply, and so \
        rnbd.service, puts in place. The commands that change those edit it.",
    ),
    (
        "/etc/rnbd/hosts/HOST.key",
        "On a server, a host's one or two keys. Only root can read it.",
    ),
    (
        "/etc/rnbd/keys/SESSION.key",
        "On a client, the copy that map keeps of a session's key. Only root can read it.",
    ),
    (
        "/dev/disk/by-id/rnbd-SESSION:DEVICE",
        "A disk's stable name. A slash in DEVICE becomes +.",
    ),
    (
        "/dev/disk/by-id/rnbd-SERIAL",
        "Its name on every host, if its device has an identity.",
    ),
];

const EXAMPLES: [(&str, &str); 9] = [
    (
        "rnbdctl export vm1 /dev/vg0/vm1",
        "On the server, offer that volume as vm1.",
    ),
    (
        "rnbdctl host add hv1 >hv1.key",
        "On the server, make a key for the host hv1. Copy the file there.",
    ),
    (
        "rnbdctl allow host:hv1 vm1 rw",
        "On the server, let that host write vm1.",
    ),
    (
        "rnbdctl discover storage1 --key hv1.key",
        "Show what the server storage1 offers to this host.",
    ),
    (
        "rnbdctl map storage1 vm1 --key hv1.key",
        "Map vm1, now and at each boot.",
    ),
    (
        "rnbdctl map 10.0.0.1@10.0.0.2 vm1 --path 10.0.1.1@10.0.1.2 --no-path-timeout forever",
        "Use two links, and let I/O wait without a limit if both fail.",
    ),
    (
        "rnbdctl allow 10.0.0.0/23 vm1 rw",
        "On the server, admit those addresses without a key.",
    ),
    (
        "rnbdctl selftest 10.0.0.2 --path 10.0.1.2 --key hv1.key",
        "Test two links against the server's export called scratch.",
    ),
    (
        "rnbdctl upgrade --dry-run",
        "After installing new modules, see who would not ride out their reload.",
    ),
];

/// A command without the subcommands that are hidden, which clap_complete would offer.
fn public() -> Command {
    let all = Cli::command();
    Command::new("rnbdctl")
        .version(env!("CARGO_PKG_VERSION"))
        .args(all.get_arguments())
        .subcommands(
            all.get_subcommands()
                .filter(|command| !command.is_hide_set()),
        )
}

pub fn completions(shell: Shell) -> Result {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut public(), "rnbdctl", &mut script);
    output::bytes(script)
}

fn item(page: &mut Roff, term: &str, meaning: &str) {
    page.control("TP", [])
        .text([bold(term)])
        .text([roman(meaning)]);
}

fn argument(page: &mut Roff, argument: &Arg) {
    let short = argument.get_short().map(|short| format!("-{short}, "));
    let mut help = argument
        .get_help()
        .map(|help| format!("{help}."))
        .unwrap_or_default();
    if argument.get_action().takes_values() {
        let values = argument.get_possible_values();
        let values: Vec<_> = values.iter().map(|value| value.get_name()).collect();
        if !values.is_empty() {
            help += &format!(" One of {}.", values.join(", "));
        }
        if let [default] = argument.get_default_values() {
            help += &format!(" The default is {}.", default.to_string_lossy());
        }
    }
    item(
        page,
        &format!("{}{argument}", short.unwrap_or_default()),
        &help,
    );
}

fn subcommands(page: &mut Roff, parent: &mut Command) {
    for command in parent
        .get_subcommands_mut()
        .filter(|command| command.get_name() != "help")
    {
        if command.has_subcommands() {
            subcommands(page, command);
            continue;
        }
        let usage = command.render_usage().to_string();
        let about = command.get_about().map(|about| format!("{about}."));
        page.control("SS", [usage.trim_start_matches("Usage: rnbdctl ")]);
        page.text([roman(about.unwrap_or_default())]);
        let own = |argument: &&Arg| !argument.is_global_set() && argument.get_id() != "help";
        command
            .get_arguments()
            .filter(own)
            .for_each(|own| argument(page, own));
    }
}

pub fn man() -> Result {
    let mut command = public();
    command.build();
    let mut page = Roff::new();
    let source = concat!("rnbdctl ", env!("CARGO_PKG_VERSION"));
    page.control("TH", ["RNBDCTL", "8", "\"\"", source]);
    page.control("SH", ["NAME"])
        .text([roman("rnbdctl - map, export and watch RNBD block devices")]);
    page.control("SH", ["SYNOPSIS"])
        .text([bold("rnbdctl"), roman(" [OPTIONS] COMMAND [ARGUMENTS]")]);
    page.control("SH", ["DESCRIPTION"])
        .text([roman(DESCRIPTION)]);
    page.control("PP", []).text([roman(TERMS)]);
    page.control("SH", ["OPTIONS"]);
    command
        .get_arguments()
        .for_each(|own| argument(&mut page, own));
    page.control("SH", ["COMMANDS"]);
    subcommands(&mut page, &mut command);
    for (title, items) in [
        ("EXIT STATUS", &STATUSES[..]),
        ("FILES", &FILES[..]),
        ("EXAMPLES", &EXAMPLES[..]),
    ] {
        page.control("SH", [title]);
        items
            .iter()
            .for_each(|(term, meaning)| item(&mut page, term, meaning));
    }
    page.control("SH", ["SEE ALSO"])
        .text([roman("rdma(8), modprobe.d(5), systemd.mount(5)")]);
    output::bytes(page.render())
}
