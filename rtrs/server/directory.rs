// SPDX-License-Identifier: GPL-2.0

//! Every link and session of a server. The I/O path never comes here.

use crate::{
    conn::SessionHandler,
    fence::ActiveLinks,
    limits::{LinkCharges, Quotas, Usage},
    link::{Link, SessionId, BARRED},
    quota::{Account, Charge},
    session::Session,
    setup::Setup,
    sysfs::Dirs,
};
use base::prelude::*;
use rtrs::{
    proto::{
        address::Address,
        connect::{Request, MAX_PATHS},
        host::Host,
        info, is_later, Uuid,
    },
    Cause, Keys,
};

const FIRST_GONE: Cause = Cause::new(ECONNRESET, "the path's first connection is gone");

/// What a server offers.
pub trait Service: Send + Sync {
    /// A client has opened a session, whose requests have ids below `queue_depth`.
    ///
    /// Runs in process context. No two open sessions have the same `name`. It is the client's
    /// choice, without `/` or `.`, followed by `.HOST` if the client has proved a host's key.
    fn open_session(&self, name: &[u8], queue_depth: usize) -> Result<Arc<dyn SessionHandler>>;

    /// The valid keys of `host`. `ENOKEY` if it has none, and `EAGAIN` if they may yet be loaded.
    ///
    /// Runs in process context, for a peer that has proved nothing.
    fn keys(&self, _host: &[u8]) -> Result<Keys> {
        Err(ENOKEY)
    }
}

/// A session that the [`Service`] has opened.
#[derive(Clone)]
pub(crate) struct Opened {
    pub(crate) session: Arc<Session>,
    pub(crate) handler: Arc<dyn SessionHandler>,
}

/// A session, for as long as it has a link that is not quiet.
struct Entry {
    active: ActiveLinks,
    opened: Option<Opened>,
    dirs: Option<Dirs>,
    _charge: Charge,
}

/// A session's name, padded with zeros.
type Name = [u8; 256];

/// Who has a name, until its handler has been told of its end.
struct Holder {
    id: SessionId,
    /// The bells of the links that wait for the name.
    waiters: KVec<Arc<Bell>>,
    closing: bool,
}

/// What the connections of one link have in common.
type Attempt = (Uuid, Uuid, u16, [Address; 2]);

fn attempt(request: &Request, ends: [Address; 2]) -> Attempt {
    (request.session, request.path, request.attempt, ends)
}

#[derive(Default)]
struct Inner {
    entries: RBTree<SessionId, Entry>,
    /// The links that have yet to be proved. They can affect no session.
    lobby: RBTree<Attempt, Arc<Setup>>,
    names: RBTree<Name, Holder>,
}

#[pin_data]
pub(crate) struct Directory {
    pub(crate) service: Arc<dyn Service>,
    quotas: Quotas,
    /// Apart from the others, so that a host can reconnect to a server that is full.
    lobby_quotas: Quotas,
    #[pin]
    inner: Mutex<Inner>,
}

fn padded(name: &[u8]) -> Name {
    core::array::from_fn(|n| name.get(n).copied().unwrap_or(0))
}

/// The server's name for the session that the client of `link` calls `name`.
fn full_name(name: &[u8], link: &Link) -> Result<KVec<u8>, Cause> {
    let mut full = KVec::new();
    full.extend_from_slice(name, GFP_KERNEL)?;
    if let Some(host) = link.host() {
        info::check_room(name, &host)?;
        full.push(b'.', GFP_KERNEL)?;
        full.extend_from_slice(host.as_bytes(), GFP_KERNEL)?;
    }
    Ok(full)
}

impl Entry {
    fn live(&self) -> impl Iterator<Item = &Arc<Setup>> {
        (self.active.0.iter()).filter(|setup| !setup.link.health.has_failed())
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

    /// What the earlier link of the path in `request` holds. A full server must still let its
    /// clients reconnect.
    fn replaced_by(&self, request: &Request) -> Usage {
        let old = (self.active.links()).find(|old| old.request.path == request.path);
        old.map_or(Usage::default(), |old| {
            Usage::of_link(&old.terms, old.request.connections)
        })
    }
}

impl Directory {
    pub(crate) fn new(service: Arc<dyn Service>) -> Result<Arc<Self>> {
        let directory = try_pin_init!(Self {
            service,
            quotas: Quotas::new()?,
            lobby_quotas: Quotas::of_lobby()?,
            inner <- new_mutex!(Inner::default()),
        });
        Arc::pin_init(directory, GFP_KERNEL)
    }

    /// Fails the links that the attempt in `request` supersedes. Returns its session's handler.
    ///
    /// A client without the fence extension takes the answer to an attempt, even most refusals,
    /// as proof that the path's earlier links start no more requests.
    fn begin_attempt(&self, id: &SessionId, request: &Request) -> Option<Arc<dyn SessionHandler>> {
        let inner = self.inner.lock();
        let entry = inner.entries.get(id)?;
        entry.active.supersede(request);
        Some(entry.opened.as_ref()?.handler.clone())
    }

    /// The link that a connection belongs to. If it is the first, `create` makes one, and `start`
    /// starts its owner.
    pub(crate) fn link_for(
        &self,
        host: Option<Host>,
        request: &Request,
        ends: [Address; 2],
        create: impl FnOnce() -> Result<Arc<Setup>>,
        start: impl FnOnce(Arc<Setup>, LinkCharges) -> Result,
    ) -> Result<Arc<Setup>, Cause> {
        let (id, [address, _]) = ((host, request.session), ends);
        if request.cid == 0 {
            let handler = self.begin_attempt(&id, request);
            if handler.is_some_and(|handler| !handler.admits(address)) {
                return Err(BARRED);
            }
        }
        let client = host.map_or(Account::Address(address), Account::Host);
        let entries = &mut self.inner.lock().entries;
        let known = entries.get(&id);
        if let Some(setup) = known.map_or(Ok(None), |entry| entry.find(request, ends))? {
            return Ok(setup.clone());
        }
        // Only a handshake makes a session known. The entry may stem from a stale request to a
        // server that has restarted, and the client would take it for the session that it had.
        if !request.may_create && known.is_none_or(|entry| entry.opened.is_none()) {
            return Err(Cause::new(ENXIO, "unknown session"));
        }
        if request.cid != 0 {
            return Err(FIRST_GONE);
        }
        if known.is_some_and(|entry| entry.active.0.len() >= MAX_PATHS) {
            return Err(Cause::new(ECONNRESET, "the session has 128 paths already"));
        }
        if known.is_none() {
            let entry = Entry {
                active: ActiveLinks::default(),
                opened: None,
                dirs: None,
                _charge: self.quotas.session(client)?,
            };
            entries.try_create_and_insert(id, entry, GFP_KERNEL)?;
        }

        let entry = entries.get_mut(&id).ok_or(ENOENT)?;
        let add = || -> Result<_, Cause> {
            entry.active.0.reserve(1, GFP_KERNEL)?;
            let setup = create()?;
            let usage = Usage::of_link(&setup.link.terms, request.connections);
            let charges = self
                .quotas
                .link(client, usage, entry.replaced_by(request))?;
            start(setup.clone(), charges)?;
            // Room was reserved, since nothing may fail once the owner runs.
            let _ = entry.active.0.push_within_capacity(setup.clone());
            entry.active.supersede(request);
            Ok(setup)
        };
        let added = add();
        if (entries.get(&id)).is_some_and(|entry| entry.active.0.is_empty()) {
            entries.remove(&id);
        }
        added
    }

    /// The same for a link that is to be proved. It stays in the lobby until [`Self::admit`].
    pub(crate) fn unproved_link_for(
        &self,
        request: &Request,
        ends: [Address; 2],
        create: impl FnOnce() -> Result<Arc<Setup>>,
        start: impl FnOnce(Arc<Setup>, LinkCharges) -> Result,
    ) -> Result<Arc<Setup>, Cause> {
        let (lobby, key) = (&mut self.inner.lock().lobby, attempt(request, ends));
        if let Some(setup) = lobby.get(&key) {
            return Ok(setup.clone());
        }
        if request.cid != 0 {
            return Err(FIRST_GONE);
        }
        let (place, setup) = (RBTreeNodeReservation::new(GFP_KERNEL)?, create()?);
        let usage = Usage::of_unproved(&setup.link.terms, request.connections);
        let charges = (self.lobby_quotas).link(setup.link.account(), usage, Usage::default())?;
        start(setup.clone(), charges)?;
        lobby.insert(place.into_node(key, setup.clone()));
        Ok(setup)
    }

    /// Takes a link that has been proved from the lobby to its host's session.
    pub(crate) fn admit(&self, setup: &Arc<Setup>) -> Result<LinkCharges, Cause> {
        let (link, mut charged) = (&setup.link, None);
        let keep = |_, charges| {
            charged = Some(charges);
            Ok(())
        };
        self.link_for(
            link.host(),
            &link.request,
            link.addresses(),
            || Ok(setup.clone()),
            keep,
        )?;
        // Only now, so that `close` finds it in one place or the other.
        Self::leave_lobby(&mut self.inner.lock(), link);
        charged.ok_or(Cause::new(ECONNRESET, "this attempt of the path is known"))
    }

    fn leave_lobby(Inner { lobby, .. }: &mut Inner, link: &Link) {
        let key = attempt(&link.request, link.addresses());
        if lobby
            .get(&key)
            .is_some_and(|setup| setup.link.id == link.id)
        {
            lobby.remove(&key);
        }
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
        let (id, name) = (link.session().ok_or(EINVAL)?, &*full_name(name, link)?);
        let Inner { entries, names, .. } = &mut *self.inner.lock();
        let (key, bell) = (padded(name), &link.health.bell);
        if let Some(holder) = names.get_mut(&key).filter(|it| it.closing || it.id != id) {
            let other = entries.get(&holder.id).filter(|_| !holder.closing);
            if other.is_some_and(|other| other.live().next().is_some()) {
                let text = "the session name is in use; if its client has died, it is free again \
                            after the heartbeat timeout";
                return Err(Cause::new(EEXIST, text));
            }
            if !holder.waiters.iter().any(|other| Arc::ptr_eq(other, bell)) {
                holder.waiters.push(bell.clone(), GFP_KERNEL)?;
            }
            return Ok(None);
        }

        let entry = entries.get_mut(&id).ok_or(ENOENT)?;
        if entry.active.hold_back(link) {
            return Ok(None);
        }
        let opened = match &entry.opened {
            Some(opened) if opened.session.name == *name => opened,
            Some(_) => return Err(Cause::new(EINVAL, "the session has another name")),
            None => {
                // These first, so that nothing can fail once the service has a session to close.
                let place = RBTreeNodeReservation::new(GFP_KERNEL)?;
                let session = Session::new(name, link.depth())?;
                let handler = self.service.open_session(name, link.depth())?;
                let (waiters, closing) = (KVec::new(), false);
                names.insert(place.into_node(
                    key,
                    Holder {
                        id,
                        waiters,
                        closing,
                    },
                ));
                entry.opened.insert(Opened { session, handler })
            }
        };
        let dirs = match &entry.dirs {
            Some(dirs) => dirs,
            None => entry.dirs.insert(Dirs::session(name)?),
        };
        Ok(Some((opened.clone(), Dirs::path(dirs, link)?)))
    }

    /// Runs `f` on the active links of the session that `link` belongs to.
    pub(crate) fn with_active<R>(
        &self,
        link: &Link,
        f: impl FnOnce(&ActiveLinks) -> R,
    ) -> Option<R> {
        Some(f(&self.inner.lock().entries.get(&link.session()?)?.active))
    }

    /// `link` is quiet. The last link takes the session with it.
    pub(crate) fn remove(&self, link: &Link) {
        let mut inner = self.inner.lock();
        Self::leave_lobby(&mut inner, link);
        let Some(id) = &link.session() else {
            return;
        };
        let is_last = inner.entries.get_mut(id).is_some_and(|entry| {
            entry.active.remove(link);
            entry.active.0.is_empty()
        });
        let ended = is_last.then(|| inner.entries.remove(id)).flatten();
        let Some(Opened { session, handler }) = ended.and_then(|entry| entry.opened) else {
            return;
        };
        let key = padded(&session.name);
        if let Some(holder) = inner.names.get_mut(&key) {
            holder.closing = true;
        }
        drop(inner);
        handler.closed();
        let holder = self.inner.lock().names.remove(&key);
        (holder.iter().flat_map(|holder| &holder.waiters)).for_each(|bell| bell.ring());
    }

    /// Has every link close, once no more connections can come.
    pub(crate) fn close(&self) {
        let Inner { entries, lobby, .. } = &*self.inner.lock();
        let unproved = lobby.values().map(|setup| &*setup.link);
        let proved = entries.values().flat_map(|entry| entry.active.links());
        for link in Iterator::chain(unproved, proved) {
            (link.health).fail(Cause::new(ECANCELED, "the server is stopping"));
        }
    }
}
