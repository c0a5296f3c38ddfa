// SPDX-License-Identifier: GPL-2.0

//! One client's session: its admin messages and its open devices.

use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

use block::device::BlockDevice;
use kernel::{
    prelude::*,
    rbtree::RBTree,
    sync::{new_mutex, Arc, Mutex},
};
use rtrs_server::{Direction, Request, SessionHandler};

use crate::{
    export::{self, Export, Info},
    io::Dispatcher,
    policy::client_of,
    proto::{
        allow::Clients,
        message::{self, Close, Kind, Malformed, Open, OpenReply, SessionInfo, SessionInfoReply},
        name::Name,
    },
    quota::Ticket,
    server::{Refused, Server},
    table,
    trace::Tracer,
};

/// A device id that the client holds.
struct Slot {
    export: Option<Export>,
    /// Tells this use of the id from a later one, also once the export is closed.
    info: Arc<Info>,
    /// The opens that have told the client the id, or still may.
    opens: u64,
    _ticket: Ticket,
}

/// What becomes of the id of a device that is closed.
#[derive(Clone, Copy)]
enum Leave {
    Free,
    /// Closed behind the client's back. Its I/O must fail, not reach the id's next device.
    Reserved,
}

/// What the reply to an open is made from.
struct Opened {
    info: Arc<Info>,
    device: Arc<BlockDevice>,
}

impl Opened {
    fn of(export: &Export) -> Self {
        Self {
            info: export.info.clone(),
            device: export.device.clone(),
        }
    }
}

#[derive(Default)]
struct Exports {
    /// By device id.
    slots: KVVec<Option<Slot>>,
    /// No slot before this one is free.
    first_free: usize,
    ids: RBTree<Name, u32>,
}

impl Exports {
    fn get_mut(&mut self, id: u32) -> Option<&mut Export> {
        self.slots.get_mut(id as usize)?.as_mut()?.export.as_mut()
    }

    /// The slot of `info`, unless its id has been freed.
    fn slot_of(&mut self, info: &Info) -> Option<&mut Slot> {
        let slot = self.slots.get_mut(info.id as usize)?.as_mut();
        slot.filter(|slot| core::ptr::eq(&*slot.info, info))
    }

    /// Returns the lowest free id, which has a slot.
    fn free_id(&mut self) -> Result<u32, Refused> {
        while let Some(Some(_)) = self.slots.get(self.first_free) {
            self.first_free += 1;
        }
        if self.first_free >= table::IDS {
            return Err(Refused(EMFILE, "the session has no device id left"));
        }
        if self.first_free == self.slots.len() {
            self.slots.push(None, GFP_KERNEL)?;
        }
        Ok(self.first_free as u32)
    }

    /// Fills the slot that [`Self::free_id`] has found.
    fn insert(&mut self, export: Export, ticket: Ticket) {
        if let Some(slot) = self.slots.get_mut(export.info.id as usize) {
            *slot = Some(Slot {
                info: export.info.clone(),
                export: Some(export),
                opens: 1,
                _ticket: ticket,
            });
        }
    }

    /// Takes the export out of the slot of `id`.
    fn remove(&mut self, id: u32, leave: Leave) -> Option<Export> {
        let slot = self.slots.get_mut(id as usize)?;
        let export = slot.as_mut()?.export.take();
        if let Leave::Free = leave {
            *slot = None;
            self.first_free = self.first_free.min(id as usize);
        }
        let export = export?;
        self.ids.remove(&export.info.name);
        Some(export)
    }
}

#[pin_data]
pub(crate) struct Session {
    pub(crate) name: Name,
    server: Arc<Server>,
    dispatcher: Dispatcher,
    pub(crate) tracer: Tracer,
    /// Whether the latest session info reply announced marks.
    gives_marks: AtomicBool,
    /// Never taken for I/O.
    #[pin]
    exports: Mutex<Exports>,
}

impl Session {
    pub(crate) fn new(server: Arc<Server>, name: Name, queue_depth: usize) -> Result<Arc<Self>> {
        Arc::pin_init(
            try_pin_init!(Self {
                name,
                server,
                dispatcher: Dispatcher::new(queue_depth)?,
                tracer: Tracer::new(queue_depth),
                gives_marks: AtomicBool::new(false),
                exports <- new_mutex!(Exports::default()),
            }),
            GFP_KERNEL,
        )
    }

    #[inline(never)]
    fn admin(self: &Arc<Self>, request: &Request, message: &[u8]) -> Result {
        let malformed = |malformed: Malformed| {
            base::err_limited!("{}: message refused: {}\n", self.name, malformed.reason());
            EINVAL
        };
        match Kind::of(message).map_err(malformed)? {
            Kind::SessionInfo => {
                let info = SessionInfo::decode(message).map_err(malformed)?;
                check_room(request, message::SESSION_INFO_LEN).map_err(malformed)?;
                put_reply(request, &self.greet(info).encode())
            }
            Kind::Open => {
                let open = Open::decode(message).map_err(malformed)?;
                self.tracer.open(&self.name, &open);
                check_room(request, message::OPEN_REPLY_LEN).map_err(malformed)?;
                let client = client_of(request.peer());
                let reply = self.open(&open, client).map_err(|Refused(error, why)| {
                    let (session, name, mode) = (&self.name, &open.name, open.mode.keyword());
                    base::err_limited!(
                        "{session}: {client} cannot open {name} {mode}: {why} ({error:?})\n"
                    );
                    error
                })?;
                put_reply(request, &reply.encode())
            }
            Kind::Close => {
                let Close { device } = Close::decode(message).map_err(malformed)?;
                self.tracer.close(&self.name, device);
                if !matches!(request.direction(), Direction::Write) {
                    return Err(malformed(Malformed::Direction));
                }
                self.close(&mut self.exports.lock(), device, Leave::Free);
                Ok(())
            }
            Kind::Io | Kind::SessionInfoReply | Kind::OpenReply => Err(malformed(Malformed::Kind)),
        }
    }

    fn greet(&self, info: SessionInfo) -> SessionInfoReply {
        let version = info.version.min(message::VERSION);
        self.tracer.greeted(&self.name, info.version, version);
        let has_priorities = version >= message::VERSION_WITH_PRIORITY;
        self.dispatcher
            .has_priorities
            .store(has_priorities, Relaxed);
        let boot = self.server.boot.filter(|_| crate::params::extensions.get());
        self.gives_marks.store(boot.is_some(), Relaxed);
        SessionInfoReply { version, boot }
    }

    fn open(self: &Arc<Self>, open: &Open, client: Clients) -> Result<OpenReply, Refused> {
        let Opened { info, device } = self.export(open, client)?;
        // This reads sysfs. Stores there take `exports`, so lockdep forbids it under that lock.
        export::describe(&device, info.id, self.gives_marks.load(Relaxed)).map_err(|error| {
            let mut exports = self.exports.lock();
            if let Some(slot) = exports.slot_of(&info) {
                slot.opens = slot.opens.saturating_sub(1);
                if slot.opens == 0 {
                    self.close(&mut exports, info.id, Leave::Free);
                }
            }
            Refused(error, "its limits cannot be sent")
        })
    }

    /// Finds or makes the export that `open` asks for.
    fn export(self: &Arc<Self>, open: &Open, client: Clients) -> Result<Opened, Refused> {
        // The rights are read under this lock, so a change of the list cannot miss the export.
        let mut exports = self.exports.lock();
        let rights = self.server.authorize(&client, open)?;

        let earlier = exports.ids.get(&open.name).copied();
        if let Some(id) = earlier {
            if let Some(export) = exports.get_mut(id).filter(|e| e.info.mode() == open.mode) {
                // The client lost every path and gave up on its I/O. None of that may land after
                // what it sends next.
                self.dispatcher.drain(&export.device);
                export.opener = client;
                let opened = Opened::of(export);
                if let Some(slot) = exports.slot_of(&opened.info) {
                    slot.opens = slot.opens.saturating_add(1);
                }
                return Ok(opened);
            }
        }
        let ticket = Ticket::take()?;
        if let Some(id) = earlier {
            self.close(&mut exports, id, Leave::Reserved);
        }

        let device = self.server.open_device(&self.name, open)?;
        let id = exports.free_id()?;
        let info = Info::new(self.clone(), open.name.clone(), id, open.mode)?;
        let seat = self.server.shares.join(&device, &info);
        let export = Export {
            seat: seat.map_err(|error| match error {
                _ if error == EPERM => Refused(error, "another session has it open for writing"),
                _ if error == EEXIST => Refused(error, "the session has it open by another name"),
                _ => error.into(),
            })?,
            info,
            device,
            opener: client,
            rights,
        };
        let opened = Opened::of(&export);
        let published = exports
            .ids
            .try_create_and_insert(open.name.clone(), id, GFP_KERNEL)
            .and_then(|_| export.publish(&self.dispatcher));
        exports.insert(export, ticket);
        published.inspect_err(|_| self.close(&mut exports, id, Leave::Free))?;
        let mode = open.mode.keyword();
        base::info_limited!("{}: {client} opened {} {mode}\n", self.name, open.name);
        Ok(opened)
    }

    /// Closes `id` once its I/O has ended. Only then can another session become its writer.
    fn close(&self, exports: &mut Exports, id: u32, leave: Leave) {
        if let Some(export) = exports.remove(id, leave) {
            self.dispatcher.clear(id);
            self.dispatcher.drain(&export.device);
            base::info_limited!("{}: closed {}\n", self.name, export.info.name);
        }
    }

    /// Closes the export of `info` without telling the client.
    pub(crate) fn force_close(&self, info: &Info) {
        let mut exports = self.exports.lock();
        if exports.slot_of(info).is_some() {
            self.close(&mut exports, info.id, Leave::Reserved);
        }
    }

    /// Holds the exports whose name is `affected` to the present allow-list.
    pub(crate) fn enforce(&self, affected: impl Fn(&Name) -> bool) {
        let mut exports = self.exports.lock();
        for id in (0..).take(exports.slots.len()) {
            let Some(export) = exports.get_mut(id).filter(|e| affected(&e.info.name)) else {
                continue;
            };
            let rights = self.server.rights_on(&export.info.name);
            // Running out of memory closes it too, so that a revoke cannot fail.
            if let Err(error) = rights.and_then(|new| export.restrict(new, &self.dispatcher)) {
                let (session, name) = (&self.name, &export.info.name);
                pr_warn!("{session}: the allow-list takes {name} away ({error:?})\n");
                self.close(&mut exports, id, Leave::Reserved);
            }
        }
    }
}

/// A reply is all the data of its read, so that nothing else in the buffer goes out with it.
fn check_room(request: &Request, len: usize) -> Result<(), Malformed> {
    match request.direction() {
        Direction::Write => Err(Malformed::Direction),
        Direction::Read if request.data_len() != len => Err(Malformed::Length),
        Direction::Read => Ok(()),
    }
}

fn put_reply(request: &Request, reply: &[u8]) -> Result {
    let (pages, offset) = request.data().ok_or(EINVAL)?;
    pages.write(offset, reply)
}

/// A session as RTRS sees it.
pub(crate) struct Handler(pub(crate) Arc<Session>);

impl SessionHandler for Handler {
    fn request(&self, request: Request, message: &[u8]) {
        let session = &self.0;
        if Kind::of(message) == Ok(Kind::Io) {
            session.tracer.io(&session.name, &request, message);
            return session.dispatcher.start(&session.name, request, message);
        }
        let result = session.admin(&request, message);
        request.respond(result);
    }

    fn batch(&self, deliver: &mut dyn FnMut()) {
        block::bio::plugged(deliver);
    }

    fn closed(&self) {
        let session = &self.0;
        session.tracer.destroyed(&session.name);
        let mut exports = session.exports.lock();
        for id in (0..).take(exports.slots.len()) {
            session.close(&mut exports, id, Leave::Free);
        }
        drop(exports);
        session.server.forget(session);
    }
}
