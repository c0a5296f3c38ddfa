// SPDX-License-Identifier: GPL-2.0

//! The server and its sessions as RTRS sees them, and the admin messages.

use base::sync::atomic::{AtomicBool, Ordering::Relaxed};

use base::linux::{
    prelude::*,
    sync::Arc,
    time::{delay::fsleep, Delta},
};
use base::time::now_ms;
use rtrs_server::{Address, Direction, Path, Request, SessionHandler};

use crate::{
    params,
    paths::client_of,
    proto::{
        attach::{self, Attach, AttachReply, Intent},
        message::{
            self, Check, Close, Kind, Leave, Malformed, Open, SessionInfo, SessionInfoReply,
        },
        name::Name,
    },
    refused::Refused,
    server::Server,
    session::Session,
};

/// For how long after its return the opens of a plain client wait for a pending allow-list.
const GRACE_MS: u64 = 30_000;
const GRACE_POLL: Delta = Delta::from_millis(50);

pub(crate) struct Service(pub(crate) Arc<Server>);

impl rtrs_server::Service for Service {
    fn open_session(&self, name: &[u8], queue_depth: usize) -> Result<Arc<dyn SessionHandler>> {
        let name = Name::new(name).ok_or(EINVAL)?;
        let session = Session::new(self.0.clone(), name, queue_depth)?;
        let handler = Handler {
            session: session.clone(),
            extended: AtomicBool::new(false),
            grace_ends: now_ms().saturating_add(GRACE_MS),
        };
        let handler = Arc::new(handler, GFP_KERNEL)?;
        self.0.add_session(&session)?;
        session.tracer.created(&session.name);
        Ok(handler)
    }
}

struct Handler {
    session: Arc<Session>,
    /// Whether the latest session info reply announced the extension.
    extended: AtomicBool,
    grace_ends: u64,
}

impl Handler {
    #[inline(never)]
    fn admin(&self, request: &Request, message: &[u8]) -> Result {
        let session = &self.session;
        let malformed = |malformed: Malformed| {
            base::err_limited!(
                "{}: message refused: {}\n",
                session.name,
                malformed.reason()
            );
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
                session.tracer.open(&session.name, &open);
                check_room(request, message::OPEN_REPLY_LEN).map_err(malformed)?;
                self.await_rules(request, &open)?;
                put_reply(request, &self.open(request, &open, None)?.open.encode())
            }
            Kind::Close => {
                let Close { device } = Close::decode(message).map_err(malformed)?;
                session.tracer.close(&session.name, device);
                check_no_reply(request).map_err(malformed)?;
                session.unmapped(device);
                Ok(())
            }
            Kind::Attach | Kind::Leave | Kind::Check if !self.extended.load(Relaxed) => {
                Err(malformed(Malformed::Kind))
            }
            Kind::Attach => {
                let Attach { open, intent } = Attach::decode(message).map_err(malformed)?;
                session.tracer.open(&session.name, &open);
                check_room(request, attach::REPLY_LEN).map_err(malformed)?;
                put_reply(request, &self.open(request, &open, Some(intent))?.encode())
            }
            Kind::Leave => {
                let Leave { name } = Leave::decode(message).map_err(malformed)?;
                check_no_reply(request).map_err(malformed)?;
                session.left(&name)
            }
            Kind::Check => {
                let Check { device } = Check::decode(message).map_err(malformed)?;
                check_no_reply(request).map_err(malformed)?;
                session.check(device)
            }
            Kind::Io | Kind::SessionInfoReply | Kind::OpenReply => Err(malformed(Malformed::Kind)),
        }
    }

    fn greet(&self, info: SessionInfo) -> SessionInfoReply {
        let (session, version) = (&self.session, info.version.min(message::VERSION));
        session.tracer.greeted(&session.name, info.version, version);
        let has_priorities = version >= message::VERSION_WITH_PRIORITY;
        (session.dispatcher.has_priorities).store(has_priorities, Relaxed);
        let extended = params::extensions.get();
        self.extended.store(extended, Relaxed);
        SessionInfoReply { version, extended }
    }

    /// A C client asks for each device once after an outage, so it is not refused for being early.
    fn await_rules(&self, request: &Request, open: &Open) -> Result {
        let (returning, path) = (self.session.origin()?.returning, request.path());
        let early = || {
            self.session
                .authorize(open)
                .is_err_and(|no| no.error == EAGAIN)
        };
        while returning && path.is_up() && now_ms() < self.grace_ends && early() {
            fsleep(GRACE_POLL);
        }
        Ok(())
    }

    fn open(&self, request: &Request, open: &Open, intent: Option<Intent>) -> Result<AttachReply> {
        let (session, client) = (&self.session.name, client_of(request.peer()));
        let (name, mode) = (&open.name, open.mode.keyword());
        let result = self.session.open(open, intent);
        let barred = (result.as_ref().ok()).and_then(|reply| reply.bar.map(Refused::barred));
        match result.as_ref().err().or(barred.as_ref()) {
            None => base::info_limited!("{session}: {client} opened {name} {mode}\n"),
            Some(Refused { error, why, .. }) => base::err_limited!(
                "{session}: {client} cannot open {name} {mode}: {} ({error:?})\n",
                *why
            ),
        }
        result.map_err(|refused| refused.error)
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

fn check_no_reply(request: &Request) -> Result<(), Malformed> {
    match request.direction() {
        Direction::Write => Ok(()),
        Direction::Read => Err(Malformed::Direction),
    }
}

fn put_reply(request: &Request, reply: &[u8]) -> Result {
    let (pages, offset) = request.data().ok_or(EINVAL)?;
    pages.write(offset, reply)
}

impl SessionHandler for Handler {
    fn request(&self, request: Request, message: &[u8]) {
        let session = &self.session;
        if Kind::of(message) == Ok(Kind::Io) {
            session.tracer.io(&session.name, &request, message);
            return session.dispatcher.start(&session.name, request, message);
        }
        if request.is_barred() {
            return request.abandon();
        }
        let result = self.admin(&request, message);
        request.respond(result);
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
        self.session.remove_path(path);
    }

    fn closed(&self) {
        let session = &self.session;
        session.tracer.destroyed(&session.name);
        session.end();
        session.server.forget(session);
    }
}
