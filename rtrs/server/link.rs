// SPDX-License-Identifier: GPL-2.0

//! A link, which is one attempt of a client's path, and how the session's handler sees it.

use crate::{evidence::Evidence, quota::Account};
use base::prelude::*;
use rdma::{Event, Watcher};
use rtrs::{
    proto::{
        address::Address,
        connect::{Accept, Request},
        gate::LinkId,
        host::Host,
        io::Fence,
        Uuid,
    },
    Cause, Ends, Fingerprint, Health, Traffic,
};

/// Why a link is closed, or a connection refused, at the word of the session's handler.
pub(crate) const BARRED: Cause = Cause::new(
    EACCES,
    "the allow-list has no rule for this path's address, for a device that the session has open",
);

pub(crate) const EXPIRED: Cause = Cause::new(EKEYREJECTED, "its host's key has been withdrawn");

/// Anybody can see a session's UUID on the wire, so each host has sessions of its own.
pub(crate) type SessionId = (Option<Host>, Uuid);

/// What the client has sent that the link's owner must answer.
#[derive(Default)]
pub(crate) struct ControlMessages {
    /// Its claims so far, while the proof is awaited.
    pub(crate) evidence: Option<Evidence>,
    pub(crate) info_request: Option<KVec<u8>>,
    /// The info request has come, and there is no second one.
    pub(crate) greeted: bool,
    /// How many chunks the client wants in all.
    pub(crate) chunks: usize,
    /// It has forgotten all chunks but so many.
    pub(crate) keep: Option<usize>,
    /// The latest fence, until it stands.
    pub(crate) fence: Option<Fence>,
}

/// What a link has in every phase. It holds no buffer, connection or device.
#[pin_data]
pub(crate) struct Link {
    pub(crate) id: LinkId,
    /// The request of its first connection.
    pub(crate) request: Request,
    pub(crate) terms: Accept,
    pub(crate) ends: Ends,
    /// Whose key every connection has proved, and which.
    pub(crate) proved: SetOnce<(Host, Fingerprint)>,
    #[pin]
    pub(crate) health: Health,
    #[pin]
    pub(crate) control: Mutex<ControlMessages>,
    /// See [`Path::lane`].
    pub(crate) lane: Atomic<usize>,
    pub(crate) barred: Atomic<bool>,
    /// The client is to be told to look at its session again.
    pub(crate) news: Atomic<bool>,
    pub(crate) traffic: Traffic,
    pub(crate) send_queue_waits: Atomic<u64>,
}

impl Link {
    pub(crate) fn new(request: Request, terms: Accept, ends: Ends) -> Result<Arc<Self>> {
        static NEXT_ID: Atomic<u64> = Atomic::new(0);

        let (bell, traffic) = (Arc::pin_init(Bell::new(), GFP_KERNEL)?, Traffic::new()?);
        let evidence = (terms.features.proof).then(|| Evidence::new(request.connections.into()));
        let control = ControlMessages {
            evidence: evidence.transpose()?,
            ..ControlMessages::default()
        };
        let link = pin_init!(Self {
            id: NEXT_ID.fetch_add(1, Relaxed),
            request,
            terms,
            ends,
            proved: SetOnce::new(),
            health <- Health::new(bell),
            control <- new_mutex!(control),
            lane: Atomic::new(0),
            barred: Atomic::new(false),
            news: Atomic::new(false),
            traffic,
            send_queue_waits: Atomic::new(0),
        });
        Arc::pin_init(link, GFP_KERNEL)
    }

    pub(crate) fn bar(&self) {
        self.health.fail(BARRED);
        self.barred.store(true, Release);
    }

    pub(crate) fn host(&self) -> Option<Host> {
        self.proved.as_ref().map(|(host, _)| *host)
    }

    /// Its session, unless it has yet to prove whose that is.
    pub(crate) fn session(&self) -> Option<SessionId> {
        (self.terms.features.proof == self.host().is_some())
            .then(|| (self.host(), self.request.session))
    }

    pub(crate) fn account(&self) -> Account {
        (self.host()).map_or(Account::Address(self.ends.client), Account::Host)
    }

    pub(crate) fn addresses(&self) -> [Address; 2] {
        [self.ends.client, self.ends.server]
    }

    pub(crate) fn depth(&self) -> usize {
        self.terms.geometry.queue_depth().into()
    }

    /// Every connection but the first has a mailbox, if any has.
    pub(crate) fn mailboxes(&self) -> usize {
        match self.terms.features.mailbox {
            true => usize::from(self.request.connections).saturating_sub(1),
            false => 0,
        }
    }
}

impl Watcher for Link {
    fn event(&self, event: Event<'_>) {
        self.health.watch(&event);
    }
}

/// One link of a client's path. A reconnect makes another.
///
/// It holds none of the link's buffers, connections or devices, and may be dropped in any context.
#[derive(Clone)]
pub struct Path(pub(crate) Arc<Link>);

impl Path {
    /// The client's address.
    pub fn address(&self) -> Address {
        self.0.ends.client
    }

    /// That of the key which the link has proved, if any.
    pub fn fingerprint(&self) -> Option<Fingerprint> {
        self.0.proved.as_ref().map(|(_, fingerprint)| *fingerprint)
    }

    /// Whose share of a [`Quota`](crate::Quota) the client uses.
    pub fn account(&self) -> Account {
        self.0.account()
    }

    /// The number that the client has drawn for its session. It keeps it across reconnects.
    pub fn session_uuid(&self) -> [u8; 16] {
        self.0.request.session
    }

    /// Whether the client had tried to connect this path before.
    pub fn is_reconnect(&self) -> bool {
        // Both the C client and ours count from 1.
        self.0.request.attempt != 1
    }

    /// A number below [`MAX_LANES`](crate::MAX_LANES) that no other link of the session gets until
    /// this one is down and all its requests are answered. Low ones are used first.
    pub fn lane(&self) -> usize {
        self.0.lane.load(Relaxed)
    }

    /// Whether the link has not failed.
    pub fn is_up(&self) -> bool {
        !self.0.health.has_failed()
    }

    /// Whether both stand for the same link.
    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Closes the link because its address has no right to the session. Never sleeps.
    pub fn bar(&self) {
        self.0.bar();
    }

    /// Closes the link because its key is no longer valid. Never sleeps.
    pub fn expire(&self) {
        self.0.health.fail(EXPIRED);
        self.0.bar();
    }

    /// Tells the client to look at its session again. Never sleeps.
    ///
    /// A client that has agreed on no extension is not told.
    pub fn notify(&self) {
        self.0.news.xchg(true, Full);
        self.0.health.bell.ring();
    }
}
