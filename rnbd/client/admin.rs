// SPDX-License-Identifier: GPL-2.0

//! A session's admin messages.

use crate::{
    channel::DeviceHandle,
    proto::{
        access::AccessMode,
        attach::Attach,
        message::{self, Check, Close, Leave, Open, OpenReply, SessionInfo},
        name::Name,
        status::Offer,
        wire::{Call, Reply},
    },
};
use base::prelude::*;
use rtrs_client::{Epoch, Transport};
use zerocopy::FromZeros;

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
    pub(crate) fn handle(&self) -> DeviceHandle {
        DeviceHandle {
            epoch: self.epoch,
            device: self.offer.reply.device,
        }
    }
}

/// Room to remember one orphan.
pub(crate) type OrphanNode = RBTreeNodeReservation<Name, ()>;

/// Talks to the server, for the one thread that may: see [`crate::admin_queue`].
pub(crate) struct AdminClient {
    transport: Arc<Transport>,
    greeting: Option<Greeting>,
    /// Names that have no disk here, but that the server may still hold open.
    orphans: RBTree<Name, ()>,
}

impl AdminClient {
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

    /// Closes `name` by `handle` or by name, or else remembers to close it later.
    pub(crate) fn give_up(&mut self, name: Name, handle: Option<DeviceHandle>, orphan: OrphanNode) {
        let closed = handle.is_some_and(|handle| self.close(handle).is_ok());
        if !closed {
            self.orphans.insert(orphan.into_node(name.clone(), ()));
            // The session may end with this disk. If this fails, the name stays an orphan.
            let _ = self.close_orphan(&name);
        }
    }

    /// Closes the orphans. `ECONNABORTED` or `ENOMEM` if some have to wait.
    pub(crate) fn close_orphans(&mut self) -> Result {
        let first = |orphans: &RBTree<Name, ()>| orphans.keys().next().cloned();
        while let Some(name) = first(&self.orphans) {
            self.close_orphan(&name)?;
        }
        Ok(())
    }

    fn close_orphan(&mut self, name: &Name) -> Result {
        let Greeting { epoch, extended } = self.greet()?;
        let result = match extended {
            true => self.call(epoch, &Leave { name: name.clone() }),
            // Only an open tells the id. If it is refused, the name is not open.
            false => {
                let (mode, name) = (AccessMode::ReadOnly, name.clone());
                (self.open_plainly(epoch, &Open { mode, name }))
                    .and_then(|opened| self.close(opened.handle()))
            }
        };
        if let Err(ECONNABORTED | ENOMEM) = result {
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
        let reply = self.call(epoch, attach)?;
        let offer = Offer {
            reply: reply.open,
            marks: Some(reply.marks),
            keeps_record: reply.keeps_record,
            bar: reply.bar,
        };
        Ok(Opened { epoch, offer })
    }

    fn open_plainly(&mut self, epoch: Epoch, open: &Open) -> Result<Opened> {
        let offer = Offer {
            reply: self.call(epoch, open)?,
            marks: None,
            keeps_record: false,
            bar: None,
        };
        Ok(Opened { epoch, offer })
    }

    /// Asks whether `handle` is open as it was. `None` if the server cannot say.
    pub(crate) fn check(&mut self, DeviceHandle { epoch, device }: DeviceHandle) -> Option<Result> {
        let greeting = self.greeting?;
        (greeting.epoch == epoch && greeting.extended).then(|| self.call(epoch, &Check { device }))
    }

    pub(crate) fn close(&mut self, DeviceHandle { epoch, device }: DeviceHandle) -> Result {
        self.call(epoch, &Close { device })
    }

    fn greet(&mut self) -> Result<Greeting> {
        let epoch = self.transport.epoch().ok_or(ECONNABORTED)?;
        if let Some(greeting) = self.greeting.filter(|greeting| greeting.epoch == epoch) {
            return Ok(greeting);
        }
        let version = message::VERSION;
        let extended = self.call(epoch, &SessionInfo { version })?.extended;
        Ok(*self.greeting.insert(Greeting { epoch, extended }))
    }

    fn call<C: Call>(&mut self, epoch: Epoch, call: &C) -> Result<C::Reply> {
        let (message, mut reply) = (call.encode(), <C::Reply as Reply>::Bytes::new_zeroed());
        (self.transport).call(epoch, message.as_ref(), reply.as_mut())?;
        C::Reply::decode(reply.as_ref()).map_err(|malformed| {
            // The server has opened a device that nobody will use.
            if let Some(device) = OpenReply::device_of(reply.as_ref()) {
                // The reply's fault is the one to report.
                let _ = self.close(DeviceHandle { epoch, device });
            }
            base::err_limited!("bad {} reply: {}\n", C::Reply::NAME, malformed.reason());
            EINVAL
        })
    }
}
