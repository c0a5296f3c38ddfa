// SPDX-License-Identifier: GPL-2.0

//! A session's admin messages.

use kernel::{
    prelude::*,
    sync::{new_condvar, new_mutex, Arc, CondVar, Mutex},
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

/// Lets one task at a time open and close devices.
///
/// The server does not count opens, so an open and a close of one name must never cross.
#[pin_data]
pub(crate) struct Control {
    transport: Arc<Transport>,
    /// The latest greeting. The outer `None` means that somebody has the turn.
    #[pin]
    idle: Mutex<Option<Option<Greeting>>>,
    #[pin]
    returned: CondVar,
}

impl Control {
    pub(crate) fn new(transport: Arc<Transport>) -> impl PinInit<Self> {
        pin_init!(Self {
            transport,
            idle <- new_mutex!(Some(None)),
            returned <- new_condvar!(),
        })
    }

    /// Waits for the turn. `EINTR` on a signal, since its holder may be talking to a silent server.
    pub(crate) fn turn(&self) -> Result<Turn<'_>> {
        let mut idle = self.idle.lock();
        loop {
            if let Some(greeting) = idle.take() {
                return Ok(Turn {
                    control: self,
                    greeting,
                });
            }
            if self.returned.wait_interruptible(&mut idle) {
                return Err(EINTR);
            }
        }
    }
}

pub(crate) struct Turn<'a> {
    control: &'a Control,
    greeting: Option<Greeting>,
}

impl Turn<'_> {
    /// Opens `name` in the present epoch. `ECONNABORTED` if there is none, or it ends.
    pub(crate) fn open(&mut self, name: &Name, mode: AccessMode) -> Result<Opened> {
        let Greeting { epoch, boot } = self.greet()?;
        let name = name.clone();
        let mut reply = [0; message::OPEN_REPLY_LEN];
        let request = Open { mode, name }.encode();
        self.control.transport.call(epoch, &request, &mut reply)?;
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
        self.control.transport.call(epoch, &request, &mut [])
    }

    fn greet(&mut self) -> Result<Greeting> {
        let transport = &self.control.transport;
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

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        *self.control.idle.lock() = Some(self.greeting);
        self.control.returned.notify_all();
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
