// SPDX-License-Identifier: GPL-2.0

//! The `list` command.

use serde::Serialize;

use crate::{
    claim::Claim,
    error::{bail, Result},
    output::{self, Format},
    state::{Client, Disk, Host, NamedExport, Path, Server},
};

/// Both ends, each if its module is loaded.
#[derive(Serialize)]
pub struct Ends {
    pub client: Option<Client>,
    pub server: Option<Server>,
}

impl Ends {
    pub fn read(host: &Host) -> Result<Self> {
        let (client, server) = (host.client(), host.server());
        if client.is_none() && server.is_none() {
            bail!("neither rnbd_client nor rnbd_server is loaded; load one with `modprobe`");
        }
        Ok(Self { client, server })
    }
}

fn disk_row(disk: &Disk) -> Vec<String> {
    let mut row = vec![
        format!("disk {}", disk.node),
        disk.device.to_string(),
        output::size(disk.size_bytes),
        disk.mode.clone(),
        disk.state.clone(),
    ];
    row.extend(disk.serial.as_ref().map(|it| format!("serial {it}")));
    row.extend((disk.lost_writes == Some(true)).then(|| "lost writes".into()));
    row
}

/// What goes beneath a disk's row. A disk that has always been well has nothing there.
fn disk_notes(disk: &Disk) -> Vec<String> {
    let mut notes = Vec::new();
    if let Some(next_step) = &disk.next_step {
        notes.extend(disk.cause.as_ref().map(|_| disk.condition()));
        notes.push(format!("next: {next_step}"));
    }
    notes.extend(disk.past_failures());
    notes
}

fn claim_row(claim: &Claim) -> Vec<String> {
    let backing = claim.backing.as_ref().map(ToString::to_string);
    vec![
        format!("claim {}", backing.as_deref().unwrap_or("-")),
        claim.label(),
        claim.mode.clone(),
        claim.state.clone(),
        claim.addresses.join(","),
    ]
}

fn export_row(export: &NamedExport) -> Vec<String> {
    let mut row = vec![format!("export {}", export.name), export.path.to_string()];
    row.push(export.size_bytes.map_or("absent".into(), output::size));
    if let Some(io) = &export.io {
        row.extend([
            format!("reads {} ({})", io.reads, output::size(io.read_bytes)),
            format!("writes {} ({})", io.writes, output::size(io.write_bytes)),
        ]);
    }
    row
}

/// The exports, each with its holders, and then the hosts.
fn offered(server: &Server) -> Vec<Vec<String>> {
    let exports = || server.exports.iter().flatten();
    let mut children = leaves(exports().map(export_row));
    for (lines, export) in children.iter_mut().zip(exports()) {
        let holders = export.holders.iter();
        lines.extend(
            holders.map(|it| format!("  held by {}  {}  {}", it.session, it.mode, it.state)),
        );
    }
    children.extend(leaves(server.hosts.iter().flatten().map(|key| {
        vec![
            format!("host {}", key.host),
            format!("key {}", key.fingerprint),
            format!("paths {}", key.paths),
        ]
    })));
    children
}

fn path_row(path: &Path) -> Vec<String> {
    let mut row = vec![
        format!("path {}", path.label()),
        format!("{}/{}", path.hca, path.hca_port),
        path.state.clone(),
    ];
    row.extend(path.last_error.clone().filter(|_| !path.is_up()));
    row
}

/// Puts `children`, each of one or more lines, beneath `title`.
fn tree(title: String, children: Vec<Vec<String>>) -> Vec<String> {
    let mut lines = vec![title];
    let count = children.len();
    for (index, child) in children.into_iter().enumerate() {
        let (first, rest) = if index + 1 < count {
            ("|- ", "|  ")
        } else {
            ("`- ", "   ")
        };
        let prefixes = [first].into_iter().chain(std::iter::repeat(rest));
        lines.extend(
            prefixes
                .zip(child)
                .map(|(prefix, line)| format!("{prefix}{line}")),
        );
    }
    lines
}

/// Lines `rows` up, and gives each as a child for [`tree`].
fn leaves(rows: impl Iterator<Item = Vec<String>>) -> Vec<Vec<String>> {
    let lines = output::table(&rows.collect::<Vec<_>>(), usize::MAX);
    lines.into_iter().map(|line| vec![line]).collect()
}

fn session_tree(title: String, mut devices: Vec<Vec<String>>, paths: &[Path]) -> Vec<String> {
    devices.extend(leaves(paths.iter().map(path_row)));
    tree(title, devices)
}

fn client_tree(client: &Client) -> Vec<String> {
    let sessions = client.sessions.iter().map(|session| {
        let mut disks = leaves(session.disks.iter().map(disk_row));
        for (lines, disk) in disks.iter_mut().zip(&session.disks) {
            lines.extend(disk_notes(disk).iter().map(|note| format!("  {note}")));
        }
        let mut title = format!("session {}  {}", session.name, session.policy);
        if let Some(host) = &session.host {
            title += &format!("  host {host}  key {}", session.fingerprints.join(" "));
        }
        session_tree(title, disks, &session.paths)
    });
    tree(
        format!("client ({})", client.implementation.as_str()),
        sessions.collect(),
    )
}

fn server_tree(server: &Server) -> Vec<String> {
    let sessions = server.sessions.iter().map(|session| {
        let exports = session.exports.iter().map(|export| {
            vec![
                format!("device {}", export.backing),
                export.device.to_string(),
                export.mode.clone(),
            ]
        });
        let mut exports = leaves(exports);
        for (lines, export) in exports.iter_mut().zip(&session.exports) {
            if let Some((condition, next_step)) = export.trouble() {
                lines.extend([format!("  {condition}"), format!("  next: {next_step}")]);
            }
        }
        let title = format!("session {}", session.name);
        session_tree(title, exports, &session.paths)
    });
    let mut title = vec![format!("server ({})", server.implementation.as_str())];
    title.extend(server.port.map(|port| format!("port {port}")));
    title.extend(
        server
            .search_path
            .as_ref()
            .map(|path| format!("search path {path}")),
    );
    title.extend(
        server
            .access_control
            .as_ref()
            .map(|state| format!("access control {state}")),
    );
    title.extend(
        server
            .record
            .as_ref()
            .map(|state| format!("record {state}")),
    );
    let claims = leaves(server.claims.iter().flatten().map(claim_row));
    let children = offered(server).into_iter().chain(sessions).chain(claims);
    tree(title.join("  "), children.collect())
}

pub fn run(host: &Host, format: Format) -> Result {
    let ends = Ends::read(host)?;
    if format == Format::Json {
        return output::json(&ends);
    }
    let trees = ends
        .client
        .iter()
        .map(client_tree)
        .chain(ends.server.iter().map(server_tree));
    output::line(trees.flatten().collect::<Vec<_>>().join("\n"))
}
