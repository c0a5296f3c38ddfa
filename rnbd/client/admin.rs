// SPDX-License-Identifier: GPL-2.0

//! A session's admin messages.

use crate::{
    channel::DeviceHandle,
    proto::{
        access::AccessMode,
        attach::Attach,
        message::{self, Check, CheckReply, Close, Leave, Open, OpenReply, SessionInfo, SetMode},
        name::Name,
        status::Offer,
        wire::{Call, Reply},
    },
};
use base::{prelude::*, sync::Promise};
use core::num::NonZeroU32;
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

/// A name that has no disk here, but that the server may still hold open.
pub(crate) struct Orphan {
    /// Its id, if that is known. It is used once, since the server may give it to another.
    pub(crate) handle: Option<DeviceHandle>,
    /// That of its disk. While a request of that is on its way, the id must stay the device's.
    pub(crate) share: Option<NonZeroU32>,
    /// Is kept once the server has closed it, or cannot be asked.
    pub(crate) closed: Arc<Promise<()>>,
}

/// Room to remember one orphan.
pub(crate) type OrphanNode = RBTreeNodeReservation<Name, Orphan>;

/// Talks to the server, for the one thread that may: see [`crate::admin_queue`].
pub(crate) struct AdminClient {
    transport: Arc<Transport>,
    greeting: Option<Greeting>,
    orphans: RBTree<Name, Orphan>,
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
        self.close_orphan(&attach.open.name)?;
        let opened = self.open(attach)?;
        opened.offer.bar.map_or(Ok(opened), |_| Err(ESTALE))
    }

    /// Closes `name`, or else remembers to close it later.
    pub(crate) fn give_up(&mut self, name: Name, orphan: Orphan, node: OrphanNode) {
        // An earlier disk of that name is still there, so this one was never opened.
        if self.orphans.get(&name).is_some() {
            return orphan.closed.give(Ok(()));
        }
        self.orphans.insert(node.into_node(name.clone(), orphan));
        // The session may end with this disk. If this fails, the name stays an orphan.
        let _ = self.close_orphan(&name);
    }

    /// Closes the orphans. Returns whether some must be tried again without a new epoch.
    pub(crate) fn close_orphans(&mut self) -> bool {
        let (mut last, mut again) = (None, false);
        while let Some(name) = self.orphan_after(last.as_ref()) {
            match self.close_orphan(&name) {
                Err(ECONNABORTED) => {
                    self.release_waiters();
                    return false;
                }
                result => again |= result.is_err(),
            }
            last = Some(name);
        }
        again
    }

    /// Lets every unmap return.
    pub(crate) fn release_waiters(&self) {
        (self.orphans.values()).for_each(|orphan| orphan.closed.give(Ok(())));
    }

    fn orphan_after(&self, last: Option<&Name>) -> Option<Name> {
        let cursor = match last {
            Some(last) => self.orphans.cursor_lower_bound(last)?,
            None => self.orphans.cursor_front()?,
        };
        if Some(cursor.current().0) == last {
            return cursor.peek_next().map(|(name, _)| name.clone());
        }
        Some(cursor.current().0.clone())
    }

    /// Fails if `name` is an orphan, and stays one.
    fn close_orphan(&mut self, name: &Name) -> Result {
        let Some(orphan) = self.orphans.get_mut(name) else {
            return Ok(());
        };
        if (orphan.share).is_some_and(|share| self.transport.oldest_ms(share).is_some()) {
            return Err(EINPROGRESS);
        }
        let (handle, closed) = (orphan.handle.take(), orphan.closed.clone());
        let result = match handle.map(|handle| self.close(handle)) {
            Some(result @ (Ok(()) | Err(EINPROGRESS))) => result,
            Some(Err(_)) | None => self.close_by_name(name),
        };
        if result != Err(EINPROGRESS) {
            closed.give(Ok(()));
        }
        if let Err(ECONNABORTED | ENOMEM | EINPROGRESS) = result {
            return result;
        }
        self.orphans.remove(name);
        Ok(())
    }

    pub(crate) fn close_by_name(&mut self, name: &Name) -> Result {
        let Greeting { epoch, extended } = self.greet()?;
        match extended {
            true => self.call(epoch, &Leave { name: name.clone() }),
            // Only an open tells the id. If it is refused, the name is not open.
            false => {
                let (mode, name) = (AccessMode::ReadOnly, name.clone());
                (self.open_plainly(epoch, &Open { mode, name }))
                    .and_then(|opened| self.close(opened.handle()))
            }
        }
    }

    /// Opens a device in the present epoch. `ECONNABORTED` if there is none, or it ends.
    pub(crate) fn open(&mut self, attach: &Attach) -> Result<Opened> {
        let Greeting { epoch, extended } = self.greet()?;
        if !extended && attach.open.mode == AccessMode::Shared {
            return Err(EOPNOTSUPP);
        }
        if !extended {
            return self.open_plainly(epoch, &attach.open);
        }
        let reply = self.call(epoch, attach)?;
        let offer = Offer {
            reply: reply.open,
            marks: Some(reply.marks),
            keeps_record: reply.keeps_record,
            shared: reply.shared,
            bar: reply.bar,
        };
        Ok(Opened { epoch, offer })
    }

    fn open_plainly(&mut self, epoch: Epoch, open: &Open) -> Result<Opened> {
        let offer = Offer {
            reply: self.call(epoch, open)?,
            marks: None,
            keeps_record: false,
            shared: false,
            bar: None,
        };
        Ok(Opened { epoch, offer })
    }

    /// Asks whether `handle` is open as it was. `None` if the server cannot say.
    pub(crate) fn check(
        &mut self,
        handle: DeviceHandle,
        consents: bool,
    ) -> Option<Result<CheckReply>> {
        let (greeting, DeviceHandle { epoch, device }) = (self.greeting?, handle);
        (greeting.epoch == epoch && greeting.extended)
            .then(|| self.call(epoch, &Check { device, consents }))
    }

    pub(crate) fn close(&mut self, DeviceHandle { epoch, device }: DeviceHandle) -> Result {
        self.call(epoch, &Close { device })
    }

    pub(crate) fn set_mode(&mut self, handle: DeviceHandle, mode: AccessMode) -> Result {
        let DeviceHandle { epoch, device } = handle;
        self.call(epoch, &SetMode { device, mode })
    }

    /// The present epoch. `EOPNOTSUPP` if its server lacks the extension.
    pub(crate) fn extended_epoch(&mut self) -> Result<Epoch> {
        let Greeting { epoch, extended } = self.greet()?;
        extended.then_some(epoch).ok_or(EOPNOTSUPP)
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
        let mut opened = None;
        let result = exchange(&self.transport, epoch, call, |bad| {
            opened = OpenReply::device_of(bad)
        });
        // The server has opened a device that nobody will use.
        if let Some(device) = opened {
            // The reply's fault is the one to report.
            let _ = self.close(DeviceHandle { epoch, device });
        }
        result
    }
}

/// Sends `call` and sleeps until it is answered. A reply that is malformed is shown to `refused`.
pub(crate) fn exchange<C: Call>(
    transport: &Transport,
    epoch: Epoch,
    call: &C,
    refused: impl FnOnce(&[u8]),
) -> Result<C::Reply> {
    let (message, mut reply) = (call.encode(), <C::Reply as Reply>::Bytes::new_zeroed());
    transport.call(epoch, message.as_ref(), reply.as_mut())?;
    C::Reply::decode(reply.as_ref()).map_err(|malformed| {
        refused(reply.as_ref());
        base::err_limited!("bad {} reply: {}\n", C::Reply::NAME, malformed.reason());
        EINVAL
    })
}
