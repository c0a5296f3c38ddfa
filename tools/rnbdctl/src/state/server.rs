// SPDX-License-Identifier: GPL-2.0

//! What a server shows.

use std::{collections::BTreeMap, fs, path};

use serde::Serialize;

use super::{by_session, overdue, paths, Host, Implementation, Path, SECTOR};
use crate::{
    advice,
    catalog::{self, block_device, HostKey},
    claim::Claim,
    name::Name,
    sysfs::Dir,
    values::{normal, split_session},
};

#[derive(Serialize)]
pub struct Server {
    pub implementation: Implementation,
    pub port: Option<u64>,
    pub search_path: Option<Name>,
    pub access_control: Option<String>,
    pub record: Option<String>,
    pub sessions: Vec<ServerSession>,
    pub claims: Option<Vec<Claim>>,
    pub addresses: Option<Vec<String>>,
    pub exports: Option<Vec<NamedExport>>,
    pub hosts: Option<Vec<HostKey>>,
}

#[derive(Serialize)]
pub struct ServerSession {
    pub name: Name,
    /// The host that it has proved to be.
    pub host: Option<String>,
    pub exports: Vec<Export>,
    pub paths: Vec<Path>,
}

#[derive(Clone, Serialize)]
pub struct Export {
    /// The name that the client sent.
    pub device: Name,
    /// The kernel's name for the device.
    pub backing: Name,
    pub mode: String,
    /// The age of the oldest request if that is overdue, or else 0.
    pub stalled_ms: Option<u64>,
    pub next_step: Option<String>,
    #[serde(skip)]
    pub session: Name,
    #[serde(skip)]
    pub dir: Dir,
}

/// A name that the admin has given to a device. Its options are `None` while that is absent.
#[derive(Serialize)]
pub struct NamedExport {
    pub name: Name,
    pub path: Name,
    pub backing: Option<Name>,
    pub size_bytes: Option<u64>,
    pub io: Option<Counters>,
    pub holders: Vec<Holder>,
}

/// All I/O of a device since it appeared, whoever has sent it.
#[derive(Serialize)]
pub struct Counters {
    pub reads: u64,
    pub read_bytes: u64,
    pub writes: u64,
    pub write_bytes: u64,
}

/// A session that has a device open, or a claim on it that waits for the session.
#[derive(Clone, Serialize)]
pub struct Holder {
    pub session: Name,
    pub mode: String,
    pub state: String,
    #[serde(skip)]
    pub backing: Option<Name>,
}

impl NamedExport {
    fn read(host: &Host, export: catalog::Export, holders: Vec<Holder>) -> Self {
        let device = block_device(&host.sysfs, export.path.as_path());
        let device = device.as_ref();
        let io = device.and_then(|device| device.numbers("stat"));
        Self {
            name: export.name,
            path: export.path,
            backing: device.and_then(Dir::target).map(Name::new),
            size_bytes: device.and_then(|it| Some(it.number("size")?.saturating_mul(SECTOR))),
            io: io.map(
                |[reads, _, read, _, writes, _, written]: [u64; 7]| Counters {
                    reads,
                    read_bytes: read.saturating_mul(SECTOR),
                    writes,
                    write_bytes: written.saturating_mul(SECTOR),
                },
            ),
            holders,
        }
    }
}

impl Host {
    pub fn server(&self) -> Option<Server> {
        let ctl = self.server_ctl().ok()?;
        let parameters = self.sysfs.join("module/rnbd_server/parameters");
        let dirs = self.sysfs.join("class/rtrs-server");
        // An export outlasts its session while it has I/O.
        let mut sessions = by_session(exports(&ctl), |export| &export.session);
        for (name, _) in dirs.children() {
            sessions.entry(name).or_default();
        }
        let sessions = sessions.into_iter().map(|(name, exports)| ServerSession {
            paths: paths(self, &dirs.join(name.as_path())),
            host: split_session(&name).1.map(|host| host.to_string()),
            name,
            exports,
        });
        let mut server = Server {
            implementation: self.implementation("rnbd_server"),
            port: ctl.number("port").or_else(|| parameters.number("port_nr")),
            search_path: parameters.name("dev_search_path"),
            access_control: ctl.text("access_control"),
            record: ctl.text("record"),
            sessions: sessions.collect(),
            claims: Claim::read_all(&ctl).ok(),
            addresses: ctl.lines("addresses"),
            exports: None,
            hosts: catalog::host_keys(&ctl).ok(),
        };
        let mut holders = server.holders();
        let read = |export: catalog::Export| {
            let own = holders.remove(&normal(&export.name)).unwrap_or_default();
            NamedExport::read(self, export, own)
        };
        let named = catalog::exports(&ctl).ok();
        let mut named = named.map(|all| all.into_iter().map(read).collect::<Vec<_>>());
        (named.iter_mut()).for_each(|all| all.sort_by(|a, b| a.name.cmp(&b.name)));
        server.exports = named;
        Some(server)
    }
}

impl Server {
    /// By the [`normal`] form of the name that they have mapped.
    pub fn holders(&self) -> BTreeMap<Name, Vec<Holder>> {
        let mut all = BTreeMap::<_, Vec<_>>::new();
        for export in self.sessions.iter().flat_map(|session| &session.exports) {
            all.entry(normal(&export.device)).or_default().push(Holder {
                session: export.session.clone(),
                mode: export.mode.clone(),
                state: "attached".into(),
                backing: Some(export.backing.clone()),
            });
        }
        let claims = self.claims.iter().flatten();
        for claim in claims.filter(|claim| claim.awaits_its_client()) {
            all.entry(normal(&claim.device)).or_default().push(Holder {
                session: claim.session.clone(),
                mode: claim.mode.clone(),
                state: claim.state.clone(),
                backing: claim.backing.clone(),
            });
        }
        all
    }

    /// Whether every device of the host has a name beneath the search path.
    pub fn searches_all_devices(&self) -> bool {
        let root = fs::canonicalize(self.search_root().0);
        root.is_ok_and(|root| path::Path::new("/dev").starts_with(root))
    }

    /// Where the search path begins, and whether each session has its own directory there.
    pub fn search_root(&self) -> (path::PathBuf, bool) {
        const TOKEN: &[u8] = b"%SESSNAME%";
        let text = self.search_path.as_ref().map_or(&[][..], Name::as_bytes);
        let token = text.windows(TOKEN.len()).position(|part| part == TOKEN);
        let root = Name::new(&text[..token.unwrap_or(text.len())]);
        (path::Path::new("/").join(root.as_path()), token.is_some())
    }
}

impl Export {
    /// How it stands if it is stalled, to follow "is", and the next step.
    pub fn trouble(&self) -> Option<(String, &str)> {
        let condition = format!("stalled: {}", overdue(self.stalled_ms)?);
        Some((condition, self.next_step.as_ref()?))
    }
}

fn exports(ctl: &Dir) -> Vec<Export> {
    let mut exports = Vec::new();
    for (backing, device) in ctl.join("devices").children() {
        let sessions = device.join("sessions").children().into_iter();
        exports.extend(sessions.filter_map(|(session, dir)| {
            let stalled_ms = dir.number("stalled_ms");
            Some(Export {
                device: dir.name("mapping_path")?,
                backing: backing.clone(),
                mode: dir.text("access_mode")?,
                stalled_ms,
                next_step: overdue(stalled_ms).map(|_| advice::stalled_export(&backing)),
                session,
                dir,
            })
        }));
    }
    exports
}
