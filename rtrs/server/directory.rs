// SPDX-License-Identifier: GPL-2.0

//! Every link and session of a server. The I/O path never comes here.

use crate::{
    conn::SessionHandler,
    fence::ActiveLinks,
    limits::{self, Usage},
    link::Link,
    session::Session,
    setup::Setup,
    sysfs::Dirs,
};
use base::{prelude::*, thread::Thread};
use rtrs::{
    proto::{
        address::Address,
        connect::{Accept, Request, MAX_PATHS},
        gate::LinkId,
        is_later, Uuid,
    },
    Cause,
};

/// What a server offers.
pub trait Service: Send + Sync {
    /// A client has opened a session, whose requests have ids below `queue_depth`.
    ///
    /// Runs in process context. No two open sessions have the same `name`, which holds neither
    /// `/` nor `.` but is otherwise the client's choice.
    fn open_session(&self, name: &[u8], queue_depth: usize) -> Result<Arc<dyn SessionHandler>>;
}

/// A session that the [`Service`] has opened.
#[derive(Clone)]
pub(crate) struct Opened {
    pub(crate) session: Arc<Session>,
    pub(crate) handler: Arc<dyn SessionHandler>,
}

struct Member {
    setup: Arc<Setup>,
    owner: Thread,
    /// What it holds, or is going to once its client has finished connecting.
    usage: Usage,
}

/// A session, from its first connection until its handler has been told of its end.
#[derive(Default)]
struct Entry {
    uuid: Uuid,
    /// Empty once the session is closing. It then only holds on to its name.
    members: KVec<Member>,
    active: ActiveLinks,
    opened: Option<Opened>,
    dirs: Option<Dirs>,
}

#[derive(Default)]
struct Inner {
    entries: KVec<Entry>,
    /// A thread cannot wait for its own end, so each owner leaves that to the next.
    last_owner: Option<Thread>,
}

#[pin_data]
pub(crate) struct Directory {
    service: Arc<dyn Service>,
    #[pin]
    inner: Mutex<Inner>,
    #[pin]
    emptied: CondVar,
}

impl Entry {
    fn links(&self) -> impl Iterator<Item = &Arc<Link>> {
        self.members.iter().map(|member| &member.setup.link)
    }

    fn live(&self) -> impl Iterator<Item = &Arc<Setup>> {
        let all = self.members.iter().map(|member| &member.setup);
        all.filter(|setup| !setup.link.health.has_failed())
    }

    /// The link that `request` is one more connection of, unless it begins a new one.
    fn find(&self, request: &Request, ends: [Address; 2]) -> Result<Option<&Arc<Setup>>, Cause> {
        for setup in self.live() {
            let link = &setup.link;
            if link.request.path != request.path {
                if link.addresses() == ends {
                    let text = "the session has a path between these addresses";
                    return Err(Cause::new(EEXIST, text));
                }
            } else if link.request.attempt == request.attempt {
                return Ok(Some(setup));
            } else if !is_later(request.attempt, link.request.attempt) {
                let text = "a later attempt of this path is known";
                return Err(Cause::new(ECONNRESET, text));
            }
        }
        Ok(None)
    }
}

impl Inner {
    fn open_entry(&mut self, uuid: &Uuid) -> Option<&mut Entry> {
        (self.entries.iter_mut()).find(|entry| entry.uuid == *uuid && !entry.members.is_empty())
    }

    /// What all links hold, with `usage` in place of that of the link `replaced`.
    fn usage_with(&self, usage: Usage, replaced: Option<LinkId>) -> Usage {
        (self.entries.iter().flat_map(|entry| &entry.members))
            .filter(|member| Some(member.setup.link.id) != replaced)
            .fold(usage, |sum, member| sum.plus(member.usage))
    }

    /// Checks that the limits leave room for the link that `request` begins.
    fn check_room(&self, request: &Request, terms: &Accept) -> Result<(), Cause> {
        let open = || (self.entries.iter()).filter(|entry| !entry.members.is_empty());
        let replaced = match open().find(|entry| entry.uuid == request.session) {
            // A full server must still let its clients reconnect.
            Some(entry) => (entry.links().filter(|old| old.request.path == request.path))
                .map(|old| old.id)
                .max(),
            None => limits::check_sessions(open().count()).map(|()| None)?,
        };
        // A path that could not grow would be closed for that, come back, and be closed again.
        let depth = terms.geometry.queue_depth().into();
        let grown = Usage::of_link(terms, request.connections, depth);
        self.usage_with(grown, replaced).check()
    }
}

impl Directory {
    pub(crate) fn new(service: Arc<dyn Service>) -> Result<Arc<Self>> {
        let directory = pin_init!(Self {
            service,
            inner <- new_mutex!(Inner::default()),
            emptied <- new_condvar!(),
        });
        Arc::pin_init(directory, GFP_KERNEL)
    }

    /// Fails the links that the attempt in `request` supersedes. Returns its session's handler.
    ///
    /// A client without the fence extension takes the answer to an attempt, even most refusals,
    /// as proof that the path's earlier links start no more requests.
    pub(crate) fn begin_attempt(&self, request: &Request) -> Option<Arc<dyn SessionHandler>> {
        let mut inner = self.inner.lock();
        let entry = inner.open_entry(&request.session)?;
        entry.active.supersede(request);
        Some(entry.opened.as_ref()?.handler.clone())
    }

    /// The link that a connection belongs to. If it is the first, `create` makes one, and `spawn`
    /// starts its owner.
    pub(crate) fn link_for(
        &self,
        request: &Request,
        terms: &Accept,
        ends: [Address; 2],
        create: impl FnOnce() -> Result<Arc<Setup>>,
        spawn: impl FnOnce(Arc<Setup>) -> Result<Thread>,
    ) -> Result<Arc<Setup>, Cause> {
        let mut inner = self.inner.lock();
        let room = inner.check_room(request, terms);
        let mut fresh = Entry::default();
        if request.may_create {
            inner.entries.reserve(1, GFP_KERNEL)?;
        }
        let entry = inner.open_entry(&request.session).unwrap_or(&mut fresh);
        if let Some(setup) = entry.find(request, ends)? {
            return Ok(setup.clone());
        }
        // Only a handshake makes a session known. The entry may stem from a stale request to a
        // server that has restarted, and the client would take it for the session that it had.
        if !request.may_create && entry.opened.is_none() {
            return Err(Cause::new(ENXIO, "unknown session"));
        }
        if request.cid != 0 {
            let text = "the path's first connection is gone";
            return Err(Cause::new(ECONNRESET, text));
        }
        if entry.members.len() >= MAX_PATHS {
            return Err(Cause::new(ECONNRESET, "the session has 128 paths already"));
        }
        room?;

        entry.members.reserve(1, GFP_KERNEL)?;
        let setup = create()?;
        entry.active.add(setup.link.clone())?;
        let member = Member {
            owner: spawn(setup.clone()).inspect_err(|_| entry.active.remove(&setup.link))?,
            setup: setup.clone(),
            usage: Usage::of_link(terms, request.connections, limits::first_chunks(terms)),
        };
        // Room was reserved, since nothing may fail once the owner runs.
        let _ = entry.members.push_within_capacity(member);
        entry.active.supersede(request);
        if !fresh.members.is_empty() {
            fresh.uuid = request.session;
            let _ = inner.entries.push_within_capacity(fresh);
        }
        Ok(setup)
    }

    /// Joins `link` to its session, which this opens if need be, and makes the link's directory.
    ///
    /// Returns `None` while something that is closing stands in the way; the link's bell is rung
    /// when that changes.
    pub(crate) fn enrol(
        &self,
        link: &Arc<Link>,
        name: &[u8],
    ) -> Result<Option<(Opened, Dirs)>, Cause> {
        let mut inner = self.inner.lock();
        let ours = |entry: &Entry| entry.links().any(|other| other.id == link.id);
        let named = |entry: &&Entry| (entry.opened.iter()).any(|it| it.session.name == *name);
        match inner.entries.iter().find(named) {
            Some(other) if ours(other) => (),
            Some(other) if other.live().next().is_none() => return Ok(None),
            Some(_) => {
                let text = "the session name is in use; if its client has died, it is free again \
                            after the heartbeat timeout";
                return Err(Cause::new(EEXIST, text));
            }
            None => (),
        }

        let entry = inner.open_entry(&link.request.session).ok_or(ENOENT)?;
        if entry.active.hold_back(link) {
            return Ok(None);
        }
        let opened = match &entry.opened {
            Some(opened) if opened.session.name == *name => opened,
            Some(_) => return Err(Cause::new(EINVAL, "the session has another name")),
            None => entry.opened.insert(Opened {
                // First, so that nothing can fail once the service has a session to close.
                session: Session::new(name, link.depth())?,
                handler: self.service.open_session(name, link.depth())?,
            }),
        };
        let dirs = match &entry.dirs {
            Some(dirs) => dirs,
            None => entry.dirs.insert(Dirs::session(name)?),
        };
        Ok(Some((opened.clone(), Dirs::path(dirs, link)?)))
    }

    /// Counts `link` as having that many `chunks`, unless that takes too much memory.
    pub(crate) fn grow(&self, link: &Link, chunks: usize) -> Result<(), Cause> {
        let usage = Usage::of_link(&link.terms, link.request.connections, chunks);
        let mut inner = self.inner.lock();
        inner.usage_with(usage, Some(link.id)).check_memory()?;
        let entry = inner.open_entry(&link.request.session).ok_or(ENOENT)?;
        let member = (entry.members.iter_mut()).find(|member| member.setup.link.id == link.id);
        member.ok_or(ENOENT)?.usage = usage;
        Ok(())
    }

    /// Runs `f` on the active links of the session that `link` belongs to.
    pub(crate) fn with_active<R>(
        &self,
        link: &Link,
        f: impl FnOnce(&mut ActiveLinks) -> R,
    ) -> Option<R> {
        let mut inner = self.inner.lock();
        Some(f(&mut inner.open_entry(&link.request.session)?.active))
    }

    /// The last act of a link's owner. The last link takes the session with it.
    pub(crate) fn remove(&self, link: &Link) {
        let mut inner = self.inner.lock();
        let Some(entry) = inner.open_entry(&link.request.session) else {
            return;
        };
        let place = entry.links().position(|other| other.id == link.id);
        let member = place.and_then(|place| entry.members.remove(place).ok());

        // It outlives the lock, since the last reference to the handler may be here.
        let mut closed = None;
        if entry.members.is_empty() {
            entry.dirs = None;
            closed = entry.opened.clone();
        }
        if let Some(Opened { session, handler }) = &closed {
            drop(inner);
            handler.closed();
            inner = self.inner.lock();
            for entry in inner.entries.iter_mut() {
                (entry.opened).take_if(|other| Arc::ptr_eq(&other.session, session));
                if entry.opened.is_none() {
                    // Its handshake may be waiting for the name.
                    entry.links().for_each(|link| link.health.bell.ring());
                }
            }
        }
        (inner.entries).retain(|entry| !entry.members.is_empty() || entry.opened.is_some());
        let previous = core::mem::replace(&mut inner.last_owner, member.map(|member| member.owner));
        drop(inner);
        self.emptied.notify_all();
        drop(previous);
    }

    /// Closes every session, once no more connections can come. Sleeps.
    pub(crate) fn close(&self) {
        let mut inner = self.inner.lock();
        for link in inner.entries.iter().flat_map(Entry::links) {
            (link.health).fail(Cause::new(ECANCELED, "the server is stopping"));
        }
        while !inner.entries.is_empty() {
            self.emptied.wait(&mut inner);
        }
        let last = inner.last_owner.take();
        drop(inner);
        drop(last);
    }
}
