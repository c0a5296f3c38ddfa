// SPDX-License-Identifier: GPL-2.0

//! The `list` command.

use serde::Serialize;

use crate::{
    error::{bail, Result},
    output::{self, Format},
    state::{Client, Disk, Host, Path, Server},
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
    row.extend((disk.lost_writes == Some(true)).then(|| "lost writes".into()));
    row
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

fn session_tree(title: String, devices: &[Vec<String>], paths: &[Path]) -> Vec<String> {
    let paths: Vec<_> = paths.iter().map(path_row).collect();
    let rows = [devices, &paths].map(|rows| output::table(rows, usize::MAX));
    tree(
        title,
        rows.into_iter().flatten().map(|row| vec![row]).collect(),
    )
}

fn client_tree(client: &Client) -> Vec<String> {
    let sessions = client.sessions.iter().map(|session| {
        let disks: Vec<_> = session.disks.iter().map(disk_row).collect();
        let title = format!("session {}  {}", session.name, session.policy);
        session_tree(title, &disks, &session.paths)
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
        let title = format!("session {}", session.name);
        session_tree(title, &exports.collect::<Vec<_>>(), &session.paths)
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
    tree(title.join("  "), sessions.collect())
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
