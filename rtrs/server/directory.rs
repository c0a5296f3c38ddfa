// SPDX-License-Identifier: GPL-2.0

//! Every link and session of a server. The I/O path never comes here.

use crate::{
    limits::{self, Usage},
    link::Link,
    owner,
    session::Session,
    sysfs::SessionDirs,
    Service,
};
use base::linux::{
    prelude::*,
    sync::{atomic::Acquire, new_condvar, new_mutex, Arc, CondVar, Mutex},
};
use base::thread::Thread;
use rtrs::{
    proto::{
        connect::{Accept, Request, MAX_PATHS},
        gate::LinkId,
        is_later, Uuid,
    },
    Cause, Ends,
};

struct Member {
    link: Arc<Link>,
    owner: Thread,
    /// What it holds, or is going to once its client has finished connecting.
    usage: Usage,
}

/// A session, from its first connection until its handler has been told of its end.
struct Entry {
    uuid: Uuid,
    /// Empty once the session is closing. It then only holds on to its name.
    members: KVec<Member>,
    session: Option<Arc<Session>>,
    dirs: Option<SessionDirs>,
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
        self.members.iter().map(|member| &member.link)
    }

    fn live_links(&self) -> impl Iterator<Item = &Arc<Link>> {
        self.links().filter(|link| !link.health.has_failed())
    }

    /// Fails the links of the attempts that came before the one in `request`.
    fn supersede(&self, request: &Request) {
        let earlier = |old: &&Arc<Link>| {
            old.request.path == request.path && is_later(request.attempt, old.request.attempt)
        };
        for old in self.live_links().filter(earlier) {
            (old.health).fail(Cause::new(ECONNRESET, "the client has reconnected"));
        }
    }
}

impl Inner {
    fn open_entry(&mut self, uuid: &Uuid) -> Option<&mut Entry> {
        (self.entries.iter_mut()).find(|entry| entry.uuid == *uuid && !entry.members.is_empty())
    }

    fn links(&self) -> impl Iterator<Item = &Arc<Link>> {
        self.entries.iter().flat_map(Entry::links)
    }

    /// What all links hold, with `usage` in place of that of the link `replaced`.
    fn usage_with(&self, usage: Usage, replaced: Option<LinkId>) -> Usage {
        (self.entries.iter().flat_map(|entry| &entry.members))
            .filter(|member| Some(member.link.id) != replaced)
            .fold(usage, |sum, member| sum.plus(member.usage))
    }

    /// Checks that the limits leave room for the link that `request` begins.
    fn check_room(&self, request: &Request, terms: &Accept) -> Result<(), Cause> {
        let open = || {
            self.entries
                .iter()
                .filter(|entry| !entry.members.is_empty())
        };
        let replaced = match open().find(|entry| entry.uuid == request.session) {
            // A full server must still let its clients reconnect.
            Some(entry) => (entry.links().filter(|old| old.request.path == request.path))
                .map(|old| old.id)
                .max(),
            None => limits::check_sessions(open().count()).map(|()| None)?,
        };
        // A path that could not grow would be closed for that, come back, and be closed again.
        let grown = Usage::of_link(
            terms,
            request.connections,
            terms.geometry.queue_depth().into(),
        );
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

    /// Fails the links that the attempt in `request` supersedes. Returns its session, if open.
    ///
    /// A client without the fence extension takes the answer to an attempt, even most refusals,
    /// as proof that the path's earlier links start no more requests.
    pub(crate) fn begin_attempt(&self, request: &Request) -> Option<Arc<Session>> {
        let mut inner = self.inner.lock();
        let entry = inner.open_entry(&request.session)?;
        entry.supersede(request);
        entry.session.clone()
    }

    /// The link that a connection belongs to. If it is the first, `create` makes one.
    pub(crate) fn link_for(
        this: &Arc<Self>,
        request: &Request,
        terms: &Accept,
        ends: (crate::Address, crate::Address),
        create: impl FnOnce() -> Result<Arc<Link>>,
    ) -> Result<Arc<Link>, Cause> {
        const UNKNOWN: Cause = Cause::new(ENXIO, "unknown session");

        let mut inner = this.inner.lock();
        let room = inner.check_room(request, terms);
        let create = || room.and_then(|()| Ok(create()?));
        let Some(entry) = inner.open_entry(&request.session) else {
            if !request.may_create {
                return Err(UNKNOWN);
            }
            inner.entries.reserve(1, GFP_KERNEL)?;
            let mut entry = Entry {
                uuid: request.session,
                members: KVec::new(),
                session: None,
                dirs: None,
            };
            let link = Self::add(this, &mut entry, request, create)?;
            // There is room.
            let _ = inner.entries.push_within_capacity(entry);
            return Ok(link);
        };

        for link in entry.live_links() {
            let Ends { client, server, .. } = link.ends;
            if link.request.path != request.path {
                if (client, server) == ends {
                    return Err(Cause::new(
                        EEXIST,
                        "the session has a path between these addresses",
                    ));
                }
            } else if link.request.attempt == request.attempt {
                return Ok(link.clone());
            } else if !is_later(request.attempt, link.request.attempt) {
                return Err(Cause::new(
                    ECONNRESET,
                    "a later attempt of this path is known",
                ));
            }
        }
        // Only a handshake makes a session known. The entry may stem from a stale request to a
        // server that has restarted, and the client would take it for the session that it had.
        if !request.may_create && entry.session.is_none() {
            return Err(UNKNOWN);
        }
        let link = Self::add(this, entry, request, create)?;
        entry.supersede(request);
        Ok(link)
    }

    fn add(
        this: &Arc<Self>,
        entry: &mut Entry,
        request: &Request,
        create: impl FnOnce() -> Result<Arc<Link>, Cause>,
    ) -> Result<Arc<Link>, Cause> {
        if request.cid != 0 {
            return Err(Cause::new(
                ECONNRESET,
                "the path's first connection is gone",
            ));
        }
        if entry.members.len() >= MAX_PATHS {
            return Err(Cause::new(ECONNRESET, "the session has 128 paths already"));
        }
        entry.members.reserve(1, GFP_KERNEL)?;
        let link = create()?;
        let (directory, owned) = (this.clone(), link.clone());
        let member = Member {
            usage: Usage::of_link(
                &link.terms,
                request.connections,
                limits::first_chunks(&link.terms),
            ),
            link: link.clone(),
            owner: Thread::spawn(fmt!("rtrs_link"), move || owner::run(&directory, &owned))?,
        };
        // There is room.
        let _ = entry.members.push_within_capacity(member);
        Ok(link)
    }

    /// Joins `link` to its session, which this opens if need be, and makes the link's directory.
    ///
    /// Returns `None` while something that is closing stands in the way; the link's bell is rung
    /// when that changes.
    pub(crate) fn enrol<T>(
        &self,
        link: &Link,
        name: &[u8],
        make_dir: impl FnOnce(&SessionDirs) -> Result<T>,
    ) -> Result<Option<(Arc<Session>, T)>, Cause> {
        let mut inner = self.inner.lock();
        let ours = |entry: &Entry| entry.links().any(|other| other.id == link.id);
        let named = |entry: &&Entry| entry.session.as_ref().is_some_and(|s| s.name == *name);
        match inner.entries.iter().find(named) {
            Some(other) if ours(other) => (),
            Some(other) if other.live_links().next().is_none() => return Ok(None),
            Some(_) => {
                let text = "the session name is in use; if its client has died, it is free again \
                            after the heartbeat timeout";
                return Err(Cause::new(EEXIST, text));
            }
            None => (),
        }

        let entry = inner.open_entry(&link.request.session).ok_or(ENOENT)?;
        // What an earlier link of this path has received must start before anything new does.
        let in_the_way = |other: &Arc<Link>| {
            let same_ends =
                (other.ends.client, other.ends.server) == (link.ends.client, link.ends.server);
            other.id < link.id
                && (same_ends || other.request.path == link.request.path)
                && !other.quiet.load(Acquire)
        };
        if entry.links().any(in_the_way) {
            return Ok(None);
        }
        let session = match &entry.session {
            Some(session) if session.name == *name => session.clone(),
            Some(_) => return Err(Cause::new(EINVAL, "the session has another name")),
            None => (entry
                .session
                .insert(Session::open(&*self.service, name, link.depth())?))
            .clone(),
        };
        let dirs = match &entry.dirs {
            Some(dirs) => dirs,
            None => entry.dirs.insert(SessionDirs::new(name)?),
        };
        Ok(Some((session, make_dir(dirs)?)))
    }

    /// Counts `link` as having that many `chunks`, unless that takes too much memory.
    pub(crate) fn grow(&self, link: &Link, chunks: usize) -> Result<(), Cause> {
        let usage = Usage::of_link(&link.terms, link.request.connections, chunks);
        let mut inner = self.inner.lock();
        inner.usage_with(usage, Some(link.id)).check_memory()?;
        let entry = inner.open_entry(&link.request.session).ok_or(ENOENT)?;
        let member = entry
            .members
            .iter_mut()
            .find(|member| member.link.id == link.id);
        member.ok_or(ENOENT)?.usage = usage;
        Ok(())
    }

    /// Fails the links that `chosen` picks. Returns whether all of them are quiet.
    pub(crate) fn fail_links(&self, cause: Cause, chosen: impl Fn(&Link) -> bool) -> bool {
        let mut quiet = true;
        for link in self.inner.lock().links().filter(|link| chosen(link)) {
            if !link.health.has_failed() {
                link.health.fail(cause);
            }
            quiet &= link.quiet.load(Acquire);
        }
        quiet
    }

    /// Wakes the owners that may be waiting for `link` to become quiet.
    pub(crate) fn wake_siblings(&self, link: &Link) {
        if let Some(entry) = self.inner.lock().open_entry(&link.request.session) {
            entry.links().for_each(|sibling| sibling.health.bell.ring());
        }
    }

    /// The last act of a link's owner. The last link takes the session with it.
    pub(crate) fn remove(&self, link: &Link) {
        let mut inner = self.inner.lock();
        let Some(entry) = inner.open_entry(&link.request.session) else {
            return;
        };
        let place = entry.links().position(|other| other.id == link.id);
        let member = place.and_then(|place| entry.members.remove(place).ok());

        if entry.members.is_empty() {
            entry.dirs = None;
            if let Some(session) = entry.session.clone() {
                drop(inner);
                session.handler.closed();
                inner = self.inner.lock();
                let same = |other: &Arc<Session>| Arc::ptr_eq(other, &session);
                (inner.entries).retain(|entry| !entry.session.as_ref().is_some_and(same));
                // A handshake may be waiting for the name.
                let waiting = inner.links().filter(|link| link.ready().is_err());
                waiting.for_each(|link| link.health.bell.ring());
            } else {
                (inner.entries)
                    .retain(|entry| !entry.members.is_empty() || entry.session.is_some());
            }
        }
        let previous = core::mem::replace(&mut inner.last_owner, member.map(|member| member.owner));
        drop(inner);
        self.emptied.notify_all();
        drop(previous);
    }

    /// Closes every session, once no more connections can come. Sleeps.
    pub(crate) fn close(&self) {
        self.fail_links(Cause::new(ECANCELED, "the server is stopping"), |_| true);
        let mut inner = self.inner.lock();
        while !inner.entries.is_empty() {
            self.emptied.wait(&mut inner);
        }
        let last = inner.last_owner.take();
        drop(inner);
        drop(last);
    }
}
