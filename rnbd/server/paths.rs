// SPDX-License-Identifier: GPL-2.0

//! Holds a session's paths to the allow-list.
//!
//! A client spreads its I/O over all paths, whatever the device. So a path is kept only if its
//! address has the right to every device that the session has open, and no I/O needs a rule.

use crate::{
    acl::AllowList,
    proto::{
        allow::Right,
        clients::{Client, Clients, Who},
        host::Host,
        name::Name,
    },
};
use base::prelude::*;
use rtrs_server::{Address, Path};

/// Twice the paths that a session can have at once.
const MAX_SEEN: usize = 256;

/// Which of the addresses that a session has had lack some right.
#[derive(Clone, Copy, Default)]
pub(crate) struct Lacking([u128; MAX_SEEN / 128]);

impl Lacking {
    /// Becomes `now`, and returns whether some address has lost the right since.
    pub(crate) fn update(&mut self, now: Self) -> bool {
        let before = core::mem::replace(self, now);
        (now.0.iter().zip(before.0)).any(|(now, before)| now & !before != 0)
    }
}

#[derive(Default)]
pub(crate) struct Paths {
    /// The name that every path has proved, if any.
    host: Option<Host>,
    /// The first path has told that the client had the session before, with this server or another.
    pub(crate) returning: bool,
    all: KVec<Path>,
    /// The address of the path that went last. It stands for the session until the next comes.
    last: Option<Clients>,
    /// Every address that a path has had. Its I/O can outlast the path.
    seen: KVec<Clients>,
    /// How many there have been. The latest takes the place of the oldest.
    sightings: usize,
    /// What each open device takes.
    needs: RBTree<Name, Right>,
}

impl Paths {
    pub(crate) fn new(host: Option<Host>) -> Self {
        Self {
            host,
            ..Self::default()
        }
    }

    fn client(&self, address: Clients) -> Client {
        let host = self.host;
        Client { address, host }
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Path> {
        self.all.iter()
    }

    pub(crate) fn admits(&self, address: Address, acl: &AllowList) -> bool {
        let client = self.client(client_of(address));
        (self.needs.iter()).all(|(name, needed)| acl.right(&client, name) >= *needed)
    }

    pub(crate) fn add(&mut self, path: Path, acl: &AllowList) -> Result {
        if !self.admits(path.address(), acl) {
            return Err(EACCES);
        }
        let client = client_of(path.address());
        if self.seen.is_empty() {
            self.returning = path.is_reconnect();
        }
        if !self.seen.contains(&client) {
            match self.seen.get_mut(self.sightings % MAX_SEEN) {
                Some(oldest) => *oldest = client,
                None => self.seen.push(client, GFP_KERNEL)?,
            }
            self.sightings += 1;
        }
        Ok(self.all.push(path, GFP_KERNEL)?)
    }

    pub(crate) fn remove(&mut self, path: &Path) {
        self.all.retain(|other| !other.is(path));
        self.last = Some(client_of(path.address()));
    }

    /// The addresses of all paths.
    pub(crate) fn addresses(&self) -> impl Iterator<Item = Clients> + '_ {
        self.all.iter().map(|path| client_of(path.address()))
    }

    /// The best right on the device called `name` among the paths that are up or, if none is,
    /// among those that were.
    pub(crate) fn best_right(&self, name: &Name, acl: &AllowList) -> Right {
        let right = |address| acl.right(&self.client(address), name);
        let up = self.all.iter().filter(|path| path.is_up());
        (up.map(|path| right(client_of(path.address()))).max())
            .or_else(|| self.addresses().map(right).max())
            .or_else(|| self.last.map(right))
            .unwrap_or(Right::None)
    }

    /// Notes that the device called `name` takes `needed`, and bars the paths without that right.
    pub(crate) fn require(&mut self, name: &Name, needed: Right, acl: &AllowList) -> Result {
        if let Some(old) = self.needs.get_mut(name) {
            *old = needed;
        } else {
            (self.needs).try_create_and_insert(name.clone(), needed, GFP_KERNEL)?;
        }
        let lacks =
            |path: &&Path| acl.right(&self.client(client_of(path.address())), name) < needed;
        self.all.iter().filter(lacks).for_each(Path::bar);
        Ok(())
    }

    /// The addresses without the right `needed` on `name`, whose I/O may still be under way.
    pub(crate) fn lacking(&self, name: &Name, needed: Right, acl: &AllowList) -> Lacking {
        let mut lacking = Lacking::default();
        for (bits, clients) in lacking.0.iter_mut().zip(self.seen.chunks(128)) {
            for (n, client) in clients.iter().enumerate() {
                *bits |= u128::from(acl.right(&self.client(*client), name) < needed) << n;
            }
        }
        lacking
    }

    /// Whether one of those addresses is among `clients`.
    pub(crate) fn lacks(&self, clients: &Who, name: &Name, needed: Right, acl: &AllowList) -> bool {
        (self.seen.iter().map(|address| self.client(*address)))
            .any(|client| clients.includes(&client) && acl.right(&client, name) < needed)
    }

    /// The device called `name` is no longer open.
    pub(crate) fn waive(&mut self, name: &Name) {
        self.needs.remove(name);
    }

    /// Has the client look at its devices again.
    pub(crate) fn notify(&self) {
        self.all.iter().for_each(Path::notify);
    }
}

pub(crate) fn client_of(address: Address) -> Clients {
    match address {
        Address::V4(address) => Clients::v4(address),
        Address::V6(address) => Clients::v6(address),
        Address::Gid(address) => Clients::gid(address),
    }
}
