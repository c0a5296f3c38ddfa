// SPDX-License-Identifier: GPL-2.0

//! Which of our kernel modules are loaded.

pub mod image;
pub mod installed;

use serde::Serialize;

use crate::{
    key::hex,
    state::{Host, Implementation},
    sysfs::Dir,
};

/// Each comes after those that it uses. They are unloaded from the end, so a module that may turn
/// out to be busy is met before the server has gone.
const NAMES: [&str; 11] = [
    BASE,
    "rdma_rust_verbs",
    "rdma_rust_block",
    "rtrs_rust",
    "rtrs_server",
    SERVER,
    "rdma_rust_datagram",
    "rdma_rust_sunrpc",
    NFS,
    "rtrs_client",
    CLIENT,
];

/// All others use it, and no C module does.
const BASE: &str = "rdma_rust_base";
pub const CLIENT: &str = "rnbd_client";
pub const SERVER: &str = "rnbd_server";
pub const NFS: &str = "rpcrdma_rust";

const BUILD_ID_SECTION: &str = ".note.gnu.build-id";

#[derive(Serialize)]
pub struct Loaded {
    pub name: &'static str,
    pub version: Option<String>,
    /// Unlike the version, it changes with the code.
    pub build_id: Option<String>,
    #[serde(skip)]
    pub dir: Dir,
}

/// The note has three words and the name "GNU" before the id.
fn build_id(note: &[u8]) -> Option<String> {
    note.get(16..).filter(|id| !id.is_empty()).map(hex)
}

/// In the order of their loading. C modules of the same names are left out.
pub fn loaded(host: &Host) -> Vec<Loaded> {
    let is_rust = |name: &&str| host.implementation(name) == Implementation::Rust;
    let read = |name| {
        let dir = host.sysfs.join("module").join(name);
        let note = dir.join("notes").binary(BUILD_ID_SECTION);
        Loaded {
            name,
            version: dir.text("version"),
            build_id: note.as_deref().and_then(build_id),
            dir,
        }
    };
    NAMES.into_iter().filter(is_rust).map(read).collect()
}

impl Loaded {
    /// Whether it is known to be that very build.
    pub fn is(&self, build_id: &Option<String>) -> bool {
        self.build_id.is_some() && self.build_id == *build_id
    }
}
