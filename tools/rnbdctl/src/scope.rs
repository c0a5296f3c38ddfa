// SPDX-License-Identifier: GPL-2.0

//! The interface of a path between link-local addresses, which its own files leave out.

use std::{fmt, net::IpAddr};

use serde::{Serialize, Serializer};

use crate::{address::Address, sysfs::Dir};

pub struct Scope {
    name: String,
    /// `/sys/class/net`.
    interfaces: Dir,
}

impl Scope {
    /// Finds the interface by this host's address, in the table of the adapter's port.
    pub fn of_path(sysfs: &Dir, path: &Dir, own: &str, peer: &str) -> Option<Self> {
        let link_local = |text| Address::parse(text).filter(Address::needs_scope);
        let own = link_local(peer).and(link_local(own))?.ip;
        let adapters = sysfs.join("class/infiniband");
        let adapter = adapters.child(path.name("hca_name")?.as_bytes())?;
        let port = adapter.join(format!("ports/{}", path.number("hca_port")?));
        let has_own = |entry: &String| {
            let gid = port.text(&format!("gids/{entry}"));
            gid.and_then(|gid| gid.parse::<IpAddr>().ok()) == Some(own)
        };
        let entries = port.join("gids").entries().into_iter().filter(has_own);
        let mut names: Vec<_> = entries
            .filter_map(|entry| port.text(&format!("gid_attrs/ndevs/{entry}")))
            .collect();
        names.sort();
        names.dedup();
        // The VLANs of one port can share an address, and then it does not tell.
        let [name] = names.try_into().ok()?;
        let interfaces = sysfs.join("class/net");
        Some(Self { name, interfaces })
    }

    /// Whether `text`, a name or a number, is known to be another interface. sysfs does not have
    /// an interface's alternative names.
    pub fn is_other(&self, text: &str) -> bool {
        let index = |name: &str| self.interfaces.number(&format!("{name}/ifindex"));
        let indices = index(&self.name).zip(index(text).or(text.parse().ok()));
        indices.is_some_and(|(own, other)| own != other)
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

impl Serialize for Scope {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.name)
    }
}
