// SPDX-License-Identifier: GPL-2.0

//! A session's admin messages.

use base::linux::{
    prelude::*,
    rbtree::{RBTree, RBTreeNodeReservation},
    sync::Arc,
};
use rtrs_client::{Epoch, Transport};

use crate::{
    channel::Route,
    proto::{
        access::AccessMode,
        attach::{self, Attach, AttachReply, Bar},
        message::{
            self, Check, Close, Leave, Malformed, Open, OpenReply, SessionInfo, SessionInfoReply,
        },
        name::Name,
        standing::{Cause, Offer},
    },
};

/// The server's answer to the session info message of one epoch.
#[derive(Clone, Copy)]
struct Greeting {
    epoch: Epoch,
    extended: bool,
}

/// A device that the server has opened, unless its offer has a bar.
#[derive(Clone, Copy)]
pub(crate) struct Opened {
    pub(crate) epoch: Epoch,
    pub(crate) offer: Offer,
}

impl Opened {
    pub(crate) fn route(&self) -> Route {
        Route {
            epoch: self.epoch,
            device: self.offer.reply.device,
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

    /// Opens a device for a new disk, which must not inherit an earlier one's open.
    pub(crate) fn open_afresh(&mut self, attach: &Attach) -> Result<Opened> {
        if self.orphans.get(&attach.open.name).is_some() {
            self.close_orphan(&attach.open.name)?;
        }
        let opened = self.open(attach)?;
        opened.offer.bar.map_or(Ok(opened), |_| Err(ESTALE))
    }

    /// Closes `name` by `route` or by name, or else remembers to close it later.
    pub(crate) fn give_up(&mut self, name: Name, route: Option<Route>, orphan_place: OrphanPlace) {
        let closed = route.is_some_and(|route| self.close(route).is_ok());
        if !closed {
            self.orphans
                .insert(orphan_place.into_node(name.clone(), ()));
            // The session may end with this disk. If this fails, the name stays an orphan.
            let _ = self.close_orphan(&name);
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
        let Greeting { epoch, extended } = self.greet()?;
        let result = match extended {
            true => self
                .transport
                .call(epoch, &Leave { name: name.clone() }.encode(), &mut []),
            // Only an open tells the id. If it is refused, the name is not open.
            false => {
                let (mode, name) = (AccessMode::ReadOnly, name.clone());
                (self.open_plainly(epoch, &Open { mode, name }))
                    .and_then(|opened| self.close(opened.route()))
            }
        };
        if result == Err(ECONNABORTED) || result == Err(ENOMEM) {
            return result;
        }
        self.orphans.remove(name);
        Ok(())
    }

    /// Opens a device in the present epoch. `ECONNABORTED` if there is none, or it ends.
    pub(crate) fn open(&mut self, attach: &Attach) -> Result<Opened> {
        let Greeting { epoch, extended } = self.greet()?;
        if !extended {
            return self.open_plainly(epoch, &attach.open);
        }
        let mut bytes = [0; attach::REPLY_LEN];
        self.transport.call(epoch, &attach.encode(), &mut bytes)?;
        let reply =
            AttachReply::decode(&bytes).map_err(|bad| self.refuse_open(epoch, &bytes, bad))?;
        let offer = Offer {
            reply: reply.open,
            marks: Some(reply.marks),
            keeps_record: reply.keeps_record,
            bar: reply.bar,
        };
        Ok(Opened { epoch, offer })
    }

    fn open_plainly(&mut self, epoch: Epoch, open: &Open) -> Result<Opened> {
        let mut bytes = [0; message::OPEN_REPLY_LEN];
        self.transport.call(epoch, &open.encode(), &mut bytes)?;
        let offer = Offer {
            reply: OpenReply::decode(&bytes).map_err(|bad| self.refuse_open(epoch, &bytes, bad))?,
            marks: None,
            keeps_record: false,
            bar: None,
        };
        Ok(Opened { epoch, offer })
    }

    fn refuse_open(&mut self, epoch: Epoch, reply: &[u8], malformed: Malformed) -> Error {
        if let Some(device) = OpenReply::device_of(reply) {
            // The reply's fault is the one to report.
            let _ = self.close(Route { epoch, device });
        }
        refuse("open", malformed)
    }

    /// Asks whether `route` is open as it was. `None` if the server cannot say.
    pub(crate) fn check(&mut self, Route { epoch, device }: Route) -> Option<Result> {
        (self
            .greeting
            .filter(|greeting| greeting.epoch == epoch && greeting.extended))
        .map(|_| {
            self.transport
                .call(epoch, &Check { device }.encode(), &mut [])
        })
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
        let SessionInfoReply { extended, .. } = SessionInfoReply::decode(&reply)
            .map_err(|malformed| refuse("session info", malformed))?;
        Ok(*self.greeting.insert(Greeting { epoch, extended }))
    }
}

fn refuse(message: &str, malformed: Malformed) -> Error {
    base::err_limited!("bad {message} reply: {}\n", malformed.reason());
    EINVAL
}

/// What it means for a disk that the server answers `error` about its device.
pub(crate) fn cause_of(error: Error) -> Cause {
    [
        (EAGAIN, Cause::ServerStarting),
        (ENOENT, Cause::DeviceGone),
        (ENODEV, Cause::DeviceGone),
        (ENXIO, Cause::DeviceGone),
        (EBUSY, Cause::DeviceBusy),
        (EREMOTEIO, Cause::RecordUnwritable),
        (EACCES, Cause::NotAllowed),
        (ENOTCONN, Cause::ClosedByServer),
        // Even a server without a record knows who is writing now.
        (EPERM, Cause::Barred(Bar::AnotherWriter)),
        // From one with a record, while its extension is switched off.
        (ESTALE, Cause::Barred(Bar::NoRecord)),
    ]
    .into_iter()
    .find(|(known, _)| *known == error)
    .map_or(Cause::Refused(-error.to_errno()), |(_, cause)| cause)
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
        (EAGAIN, "the server's allow-list is pending, and has no rule for this yet"),
        (EBUSY, "the device is in use on the server"),
        (EREMOTEIO, "the server cannot store its record of writers"),
        (EUCLEAN, "the server's record of writers is damaged"),
        (ESTALE, "this session had the device before another writer"),
        (ENFILE, "the server has reached max_devices"),
        (
            EPERM,
            "the server has another writer or its claim, perhaps a dead session that it has not dropped yet",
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
