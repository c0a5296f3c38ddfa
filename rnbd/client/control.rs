// SPDX-License-Identifier: GPL-2.0

//! A session's admin messages.

use kernel::{
    prelude::*,
    rbtree::{RBTree, RBTreeNodeReservation},
    sync::Arc,
};
use rtrs_client::{Epoch, Transport};

use crate::{
    channel::Route,
    proto::{
        access::AccessMode,
        identity::BootId,
        message::{self, Close, Malformed, Open, OpenReply, SessionInfo, SessionInfoReply},
        name::Name,
    },
};

/// The server's answer to the session info message of one epoch.
#[derive(Clone, Copy)]
struct Greeting {
    epoch: Epoch,
    boot: Option<BootId>,
}

/// A device that the server has opened.
#[derive(Clone, Copy)]
pub(crate) struct Opened {
    pub(crate) epoch: Epoch,
    pub(crate) boot: Option<BootId>,
    pub(crate) reply: OpenReply,
}

impl Opened {
    pub(crate) fn route(&self) -> Route {
        Route {
            epoch: self.epoch,
            device: self.reply.device,
        }
    }
}

/// Room to remember one orphan.
pub(crate) type OrphanPlace = RBTreeNodeReservation<Name, ()>;

/// Talks to the server, for the one thread that may: see [`crate::errands`].
pub(crate) struct Control {
    transport: Arc<Transport>,
    greeting: Option<Greeting>,
    /// Names that have no disk here, but that the server may still hold open.
    orphans: RBTree<Name, ()>,
}

impl Control {
    pub(crate) fn new(transport: Arc<Transport>) -> Self {
        Self {
            transport,
            greeting: None,
            orphans: RBTree::new(),
        }
    }

    /// Opens `name` for a new disk, which must not inherit an earlier one's open.
    pub(crate) fn open_afresh(&mut self, name: &Name, mode: AccessMode) -> Result<Opened> {
        if self.orphans.get(name).is_some() {
            self.close_orphan(name)?;
        }
        self.open(name, mode)
    }

    /// Closes `name` by `route`, or else remembers to close it later.
    pub(crate) fn give_up(&mut self, name: Name, route: Option<Route>, orphan_place: OrphanPlace) {
        let closed = route.is_some_and(|route| self.close(route).is_ok());
        if !closed {
            self.orphans.insert(orphan_place.into_node(name, ()));
        }
    }

    /// Closes the orphans. `ECONNABORTED` or `ENOMEM` if some have to wait.
    pub(crate) fn close_orphans(&mut self) -> Result {
        while let Some(name) = self.first_orphan() {
            self.close_orphan(&name)?;
        }
        Ok(())
    }

    fn first_orphan(&self) -> Option<Name> {
        self.orphans.keys().next().cloned()
    }

    fn close_orphan(&mut self, name: &Name) -> Result {
        // Only an open tells the id. If it is refused, the name is not open.
        let result = self
            .open(name, AccessMode::ReadOnly)
            .and_then(|opened| self.close(opened.route()));
        if result == Err(ECONNABORTED) || result == Err(ENOMEM) {
            return result;
        }
        self.orphans.remove(name);
        Ok(())
    }

    /// Opens `name` in the present epoch. `ECONNABORTED` if there is none, or it ends.
    pub(crate) fn open(&mut self, name: &Name, mode: AccessMode) -> Result<Opened> {
        let Greeting { epoch, boot } = self.greet()?;
        let name = name.clone();
        let mut reply = [0; message::OPEN_REPLY_LEN];
        let request = Open { mode, name }.encode();
        self.transport.call(epoch, &request, &mut reply)?;
        let reply = OpenReply::decode(&reply).map_err(|malformed| {
            if let Some(device) = OpenReply::device_of(&reply) {
                // The reply's fault is the one to report.
                let _ = self.close(Route { epoch, device });
            }
            refuse("open", malformed)
        })?;
        Ok(Opened { epoch, boot, reply })
    }

    pub(crate) fn close(&mut self, Route { epoch, device }: Route) -> Result {
        let request = Close { device }.encode();
        self.transport.call(epoch, &request, &mut [])
    }

    fn greet(&mut self) -> Result<Greeting> {
        let transport = &self.transport;
        let epoch = transport.epoch().ok_or(ECONNABORTED)?;
        if let Some(greeting) = self.greeting.filter(|greeting| greeting.epoch == epoch) {
            return Ok(greeting);
        }
        let version = message::VERSION;
        let mut reply = [0; message::SESSION_INFO_LEN];
        transport.call(epoch, &SessionInfo { version }.encode(), &mut reply)?;
        let SessionInfoReply { boot, .. } = SessionInfoReply::decode(&reply)
            .map_err(|malformed| refuse("session info", malformed))?;
        Ok(*self.greeting.insert(Greeting { epoch, boot }))
    }
}

fn refuse(message: &str, malformed: Malformed) -> Error {
    base::err_limited!("bad {message} reply: {}\n", malformed.reason());
    EINVAL
}

/// Says in words why an open failed with `error`.
pub(crate) fn explain(error: Error) -> &'static str {
    [
        (ECONNABORTED, "no path to the server"),
        (EINTR, "interrupted by a signal"),
        (ENOMEM, "this host or the server is out of memory"),
        (
            ENOENT,
            "the server has no such device beneath its dev_search_path",
        ),
        (ENOTBLK, "the server says that it is not a block device"),
        (
            EACCES,
            "the server's allow-list or the device forbids this access",
        ),
        (EAGAIN, "the server's allow-list is not loaded yet"),
        (ENFILE, "the server has reached max_devices"),
        (
            EPERM,
            "the server has another writer, perhaps a dead session that it has not dropped yet",
        ),
        (
            EEXIST,
            "the server has the device open for this session under another name",
        ),
        (
            EINVAL,
            "the server rejects the name, or its reply is malformed",
        ),
    ]
    .into_iter()
    .find(|(known, _)| *known == error)
    .map_or("the server could not open the device", |(_, words)| words)
}
