// SPDX-License-Identifier: GPL-2.0

//! The server and its sessions as RTRS sees them, and the admin messages.

use crate::{
    acl::Enforcement,
    dirs::DeviceDirs,
    params,
    paths::client_of,
    proto::{
        attach::{Attach, AttachReply, Intent},
        digest::Digest,
        host::Host,
        message::{self, Check, Close, Leave, Open, SessionInfo, SessionInfoReply, SetMode},
        name::Name,
        record::mapping_of,
        wire::{Call, Kind, Malformed, Reply},
    },
    refused::Refused,
    server::Server,
    session::{Asker, Session},
    trace,
};
use base::prelude::*;
use rtrs_server::{Address, Direction, Keys, Path, Request, SessionHandler};

/// For how long after its return the opens of a plain client wait for a pending allow-list.
const GRACE_MS: u64 = 30_000;
const GRACE_POLL: Delta = Delta::from_millis(50);

pub(crate) struct Service {
    pub(crate) server: Arc<Server>,
    pub(crate) dirs: Arc<DeviceDirs>,
}

impl rtrs_server::Service for Service {
    fn open_session(&self, name: &[u8], queue_depth: usize) -> Result<Arc<dyn SessionHandler>> {
        let name = Name::new(name).ok_or(EINVAL)?;
        let (endings, dirs) = (self.server.endings.clone(), self.dirs.clone());
        let session = Session::new(endings, dirs, name, queue_depth)?;
        let handler = Handler {
            server: self.server.clone(),
            session: session.clone(),
            extended: Atomic::new(false),
            grace_ends: now_ms().saturating_add(GRACE_MS),
            queue_depth,
        };
        let handler = Arc::new(handler, GFP_KERNEL)?;
        self.server.add_session(&session)?;
        trace::created(&session.name, queue_depth);
        Ok(handler)
    }

    fn keys(&self, host: &[u8]) -> Result<Keys> {
        let (exporter, host) = (&self.server.exporter, Host::new(host).ok_or(ENOKEY)?);
        // First, since the keys are loaded before the list is switched on.
        let is_pending = exporter.acl.lock().enforcement == Enforcement::Pending;
        let keys = exporter.hosts.lock().keys(&host).cloned();
        keys.ok_or(if is_pending { EAGAIN } else { ENOKEY })
    }
}

struct Handler {
    server: Arc<Server>,
    session: Arc<Session>,
    /// Whether the latest session info reply announced the extension.
    extended: Atomic<bool>,
    grace_ends: u64,
    queue_depth: usize,
}

impl Handler {
    #[inline(never)]
    fn admin(&self, request: &Request, message: &[u8]) -> Result {
        let session = &self.session;
        match Kind::of(message).map_err(|bad| self.refuse(bad))? {
            Kind::SessionInfo => self.answer(request, message, |info| Ok(self.greet(info))),
            Kind::Open => self.answer(request, message, |open| {
                trace::open(&session.name, open);
                self.await_rules(request, open);
                let opened = self.open(request, open, None);
                // A plain client has no key to have forgotten.
                Ok(opened
                    .map_err(|error| if error == ENOKEY { EACCES } else { error })?
                    .open)
            }),
            Kind::Close => self.answer(request, message, |&Close { device }| {
                trace::close(&session.name, device);
                session.unmapped(device, &self.asker(request))
            }),
            Kind::Attach | Kind::Leave | Kind::Check | Kind::SetMode | Kind::List
                if !self.extended.load(Relaxed) =>
            {
                Err(self.refuse(Malformed::Kind))
            }
            Kind::Attach => self.answer(request, message, |Attach { open, intent }| {
                trace::open(&session.name, open);
                self.open(request, open, Some(*intent))
            }),
            Kind::Leave => self.answer(request, message, |Leave { name }| {
                let mapping = self.mapping(request, name);
                session.left(name, &mapping, &self.asker(request))
            }),
            Kind::Check => self.answer(request, message, |&Check { device, consents }| {
                session.check(device, consents, &self.asker(request))
            }),
            Kind::SetMode => self.answer(request, message, |&SetMode { device, mode }| {
                let changed = session.set_mode(device, mode, &self.asker(request));
                changed.map_err(|Refused { error, why, .. }| {
                    let (name, mode) = (&session.name, mode.keyword());
                    base::err_limited!("{name}: cannot change to {mode}: {why} ({error:?})\n");
                    error
                })
            }),
            Kind::List => self.answer(request, message, |list| {
                session.list(list, &self.asker(request))
            }),
            Kind::Io | Kind::SessionInfoReply | Kind::OpenReply => {
                Err(self.refuse(Malformed::Kind))
            }
        }
    }

    fn mapping(&self, request: &Request, name: &Name) -> Digest {
        mapping_of(
            &request.path().session_uuid(),
            self.session.host.as_ref(),
            name,
        )
    }

    fn asker(&self, request: &Request) -> Asker {
        let (path, can_retry) = (request.path(), self.extended.load(Relaxed));
        Asker { path, can_retry }
    }

    fn refuse(&self, malformed: Malformed) -> Error {
        let why = malformed.reason();
        base::err_limited!("{}: message refused: {why}\n", self.session.name);
        EINVAL
    }

    /// Has `act` carry out the call in `message`, if `request` has just the room for its reply.
    ///
    /// Inlined, the calls and replies of all kinds would be on the stack together.
    #[inline(never)]
    fn answer<C: Call>(
        &self,
        request: &Request,
        message: &[u8],
        act: impl FnOnce(&C) -> Result<C::Reply>,
    ) -> Result {
        let call = &C::decode(message).map_err(|bad| self.refuse(bad))?;
        match (request.direction(), size_of::<<C::Reply as Reply>::Bytes>()) {
            (Direction::Write, 0) => act(call).map(drop),
            (Direction::Write, _) | (Direction::Read, 0) => Err(self.refuse(Malformed::Direction)),
            // A reply is all the data of its read, so that nothing else in the buffer goes out.
            (Direction::Read, len) if len == request.data_len() => {
                let reply = act(call)?.encode();
                let (pages, offset) = request.data().ok_or(EINVAL)?;
                pages.write(offset, reply.as_ref())
            }
            (Direction::Read, _) => Err(self.refuse(Malformed::Length)),
        }
    }

    fn greet(&self, info: &SessionInfo) -> SessionInfoReply {
        let (session, version) = (&self.session, info.version.min(message::VERSION));
        trace::greeted(&session.name, info.version, version);
        session.dispatcher.version.store(version.into(), Relaxed);
        let extended = params::extensions.get();
        self.extended.store(extended, Relaxed);
        SessionInfoReply { version, extended }
    }

    /// A C client asks for each device once after an outage, so it is not refused for being early.
    fn await_rules(&self, request: &Request, open: &Open) {
        let (returning, path) = (self.session.paths.lock().returning, request.path());
        let early = || (self.session.authorize(open)).is_err_and(|no| no.error == EAGAIN);
        while returning && path.is_up() && now_ms() < self.grace_ends && early() {
            fsleep(GRACE_POLL);
        }
    }

    fn open(&self, request: &Request, open: &Open, intent: Option<Intent>) -> Result<AttachReply> {
        let (session, client) = (&self.session.name, client_of(request.peer()));
        let (name, mode) = (&open.name, open.mode.keyword());
        let mapping = self.mapping(request, name);
        let asker = Asker {
            can_retry: intent.is_some(),
            ..self.asker(request)
        };
        let result = loop {
            match self.session.open(open, mapping, intent, &asker) {
                // It waits for the consent of the device's writer.
                Err(refused) if refused.error == EINPROGRESS && !asker.can_retry => {
                    fsleep(GRACE_POLL);
                }
                result => break result,
            }
        };
        let barred = (result.as_ref().ok()).and_then(|reply| reply.bar.map(Refused::barred));
        match result.as_ref().err().or(barred.as_ref()) {
            None => base::info_limited!("{session}: {client} opened {name} {mode}\n"),
            // The client asks again.
            Some(refused) if matches!(refused.error, EINPROGRESS | ECONNABORTED) => (),
            Some(Refused { error, why, .. }) => base::err_limited!(
                "{session}: {client} cannot open {name} {mode}: {} ({error:?})\n",
                *why
            ),
        }
        result.map_err(|refused| refused.error)
    }
}

impl SessionHandler for Handler {
    fn request(&self, request: Request, message: &[u8]) {
        let session = &self.session;
        if Kind::of(message) == Ok(Kind::Io) {
            return session.dispatcher.start(&session.name, request, message);
        }
        if request.is_barred() {
            return request.abandon();
        }
        let result = self.admin(&request, message);
        match result {
            // Its link is down.
            Err(ECONNABORTED) => request.abandon(),
            _ => request.respond(result),
        }
    }

    fn batch(&self, deliver: &mut dyn FnMut()) {
        block::bio::plugged(deliver);
    }

    fn admits(&self, client: Address) -> bool {
        self.session.admits(client)
    }

    fn path_up(&self, path: Path) -> Result {
        self.session.add_path(path)
    }

    fn path_down(&self, path: &Path) {
        self.session.paths.lock().remove(path);
    }

    fn closed(&self) {
        let session = &self.session;
        trace::destroyed(&session.name, self.queue_depth);
        session.end();
        self.server.forget(session);
    }
}
