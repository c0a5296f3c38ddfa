// SPDX-License-Identifier: GPL-2.0

//! A link: the connections of one attempt of a path, and the requests on them.

use crate::{
    conn::Conn,
    slot::Slot,
    stats::Stats,
    trace::{self, Label},
    transport::{Order, Transport},
    PathAddress, Refusal,
};
use base::linux::{
    prelude::*,
    sync::{
        atomic::{Atomic, Full, Relaxed},
        new_mutex, new_spinlock_irq, Arc, Mutex, SetOnce, SpinLockIrq,
    },
};
use base::{payload::Payload, sync::Bell};
use rdma::{DmaBuffer, Event, ProtectionDomain, QueuePair, Watcher};
use rtrs::{
    proto::{
        connect::{self, Accept},
        imm::Imm,
        io::Fence,
        policy::Load,
        Millis, Violation,
    },
    Cause, Health,
};

/// What the owner learns while it sets a link up.
#[derive(Default)]
pub(crate) struct Progress {
    /// Counts the steps that have succeeded: addresses, routes and connections.
    pub(crate) steps: usize,
    pub(crate) accept: Option<Result<Accept, Violation>>,
    /// The server itself has refused a connection.
    pub(crate) rejected: bool,
    /// The errno that it gave.
    pub(crate) rejection: Option<u16>,
    pub(crate) disconnected: bool,
    /// Room for the info reply, and its length once it is there.
    pub(crate) reply: KVVec<u8>,
    pub(crate) reply_len: Option<usize>,
}

/// What a link has from the end of its handshake on.
pub(crate) struct Ready {
    pub(crate) terms: Accept,
    pub(crate) slots: KVVec<Pin<KBox<SpinLockIrq<Slot>>>>,
}

/// What the handlers of a link's connections share with its owner.
#[pin_data]
pub(crate) struct Link {
    #[pin]
    pub(crate) health: Health,
    pub(crate) transport: Arc<Transport>,
    pub(crate) stats: Arc<Stats>,
    #[pin]
    pub(crate) progress: SpinLockIrq<Progress>,
    ready: SetOnce<Ready>,
    pub(crate) label: SetOnce<Label>,
    pub(crate) inflight: Atomic<usize>,
    /// When the heartbeat that is still unanswered left, or zero.
    pub(crate) probed_at: Atomic<u64>,
    /// Extension: how many chunks requests have asked for, and whether some have come.
    pub(crate) chunks_wanted: Atomic<usize>,
    pub(crate) chunks_came: Atomic<bool>,
    /// Extension: a fence has been sent and not yet confirmed.
    pub(crate) fencing: Atomic<bool>,
    /// Rung on that confirmation, and when the link closes.
    pub(crate) fenced: Arc<Bell>,
}

impl Link {
    pub(crate) fn new(
        transport: Arc<Transport>,
        stats: Arc<Stats>,
        bell: Arc<Bell>,
    ) -> Result<Arc<Self>> {
        let fenced = Arc::pin_init(Bell::new(), GFP_KERNEL)?;
        let link = pin_init!(Self {
            health <- Health::new(bell),
            transport,
            stats,
            progress <- new_spinlock_irq!(Progress::default()),
            ready: SetOnce::new(),
            label: SetOnce::new(),
            inflight: Atomic::new(0),
            probed_at: Atomic::new(0),
            chunks_wanted: Atomic::new(0),
            chunks_came: Atomic::new(false),
            fencing: Atomic::new(false),
            fenced,
        });
        Arc::pin_init(link, GFP_KERNEL)
    }

    pub(crate) fn set_ready(&self, ready: Ready) {
        self.ready.populate(ready);
    }

    #[inline]
    pub(crate) fn ready(&self) -> Result<&Ready, Violation> {
        (self.ready.as_ref()).ok_or(Violation("message before the handshake"))
    }

    /// Ends a request that has left its slot, with the server's `errno`. No lock may be held.
    #[inline]
    pub(crate) fn finish(&self, id: u16, payload: Payload, errno: u16) {
        let result = match errno {
            0 => Ok(()),
            // To our user this errno means that the epoch is over.
            _ if base::errno(errno.into()) == ECONNABORTED => Err(EIO),
            _ => Err(base::errno(errno.into())),
        };
        self.inflight.fetch_sub(1, Relaxed);
        trace::complete(self, id, result);
        self.transport.finish(id, payload, result);
    }
}

impl Ready {
    #[inline]
    pub(crate) fn slot(&self, id: u32) -> Result<&SpinLockIrq<Slot>, Violation> {
        let slot = self.slots.get(id as usize);
        slot.map(|slot| &**slot).ok_or(Violation("id out of range"))
    }
}

impl Watcher for Link {
    fn event(&self, event: Event<'_>) {
        let mut progress = self.progress.lock();
        match event {
            Event::AddressResolved | Event::RouteResolved => progress.steps += 1,
            Event::Established(data) => {
                progress.accept.get_or_insert_with(|| Accept::decode(data));
                progress.steps += 1;
            }
            Event::Rejected(rdma::Rejection::Application(data), _) => {
                progress.rejected = true;
                if let Ok(errno) = connect::decode_reject(data) {
                    progress.rejection = Some(errno);
                    self.health.fail(rejection(base::errno(errno.into())));
                }
            }
            Event::Disconnected => progress.disconnected = true,
            _ => (),
        }
        drop(progress);
        self.health.watch(&event);
        self.health.bell.ring();
    }
}

fn rejection(error: Error) -> Cause {
    const REFUSED: &str = "the server refused the connection";
    const REASONS: [(Error, &str); 7] = [
        (
            ENXIO,
            "it does not know the session, so it is another server or has restarted",
        ),
        (
            EEXIST,
            "the session already has a path between these addresses",
        ),
        (
            EACCES,
            "its allow-list has no rule for this path's address, for a device that the session \
             has open",
        ),
        (EDQUOT, "it has reached max_sessions"),
        (EUSERS, "it has reached max_paths"),
        (EMLINK, "it has reached max_connections"),
        (ENOBUFS, "it has reached max_memory_mb"),
    ];
    if let Some((_, text)) = REASONS.iter().find(|(errno, _)| *errno == error) {
        Cause::with_text(error, REFUSED, text)
    } else if error == EINTR || error == ECANCELED {
        // To an admin these mean that the command was called off.
        Cause::new(ECONNRESET, REFUSED)
    } else {
        Cause::with_errno(error, REFUSED)
    }
}

/// A link that is up, as submitters see it. The last reference must go in process context.
#[pin_data]
pub(crate) struct Route {
    pub(crate) link: Arc<Link>,
    pub(crate) domain: Arc<ProtectionDomain>,
    pub(crate) queue_pairs: KVec<Arc<QueuePair<Conn>>>,
    /// Its path's place in the session.
    pub(crate) rank: u64,
    pub(crate) address: PathAddress,
    /// Whether the server takes fences.
    pub(crate) can_fence: bool,
    /// Where they are sent from. Whoever holds the lock may wait for the link's `fenced`.
    #[pin]
    pub(crate) fence: Mutex<Option<DmaBuffer>>,
}

impl Route {
    pub(crate) fn new(
        link: Arc<Link>,
        domain: Arc<ProtectionDomain>,
        queue_pairs: KVec<Arc<QueuePair<Conn>>>,
        rank: u64,
        address: PathAddress,
        fence: Option<DmaBuffer>,
    ) -> Result<Arc<Self>> {
        let route = pin_init!(Self {
            link,
            domain,
            queue_pairs,
            rank,
            address,
            can_fence: fence.is_some(),
            fence <- new_mutex!(fence),
        });
        Arc::pin_init(route, GFP_KERNEL)
    }

    /// Takes over a request. From then on only a reply or the link's end gives it up.
    #[inline]
    pub(crate) fn start(
        &self,
        order: &Order<'_>,
        payload: Payload,
        more: bool,
    ) -> Result<(), (Refusal, Payload)> {
        let link = &*self.link;
        let found = (link.ready().ok()).and_then(|ready| {
            let slot = ready.slot(order.id.into()).ok()?;
            Some((&ready.terms, slot, self.queue_pairs.get(order.cid)?))
        });
        let Some((terms, slot, queue_pair)) = found else {
            return Err((Refusal::Invalid, payload));
        };
        let len = payload.len();
        let by_mail = terms.features.mailbox && order.cid != 0 && len <= terms.max_small_io_size();
        slot.lock().fill(&self.domain, order, payload, by_mail)?;

        link.inflight.add(1, Relaxed);
        link.stats.count(order, len);
        trace::submit(link, order, len);
        Conn::enqueue(queue_pair, order.id, more);
        Ok(())
    }

    /// Sends what connection `cid` has held back for `more`.
    #[inline]
    pub(crate) fn commit(&self, cid: usize) {
        if let Some(queue_pair) = self.queue_pairs.get(cid) {
            Conn::commit(queue_pair);
        }
    }

    pub(crate) fn signal(&self, signal: Imm) {
        if let Some(admin) = self.queue_pairs.first() {
            Conn::drive(admin, |state| state.signals.raise(signal));
        }
    }

    /// Has the server shut a lost link, and sleeps until it has.
    ///
    /// An error means that this link has failed too. Its own owner, who keeps no heartbeat
    /// meanwhile, must give a `timeout`.
    pub(crate) fn fence(&self, fence: &Fence, timeout: Option<Millis>) -> Result<(), Cause> {
        let (turn, link) = (self.fence.lock(), &self.link);
        let (Some(window), Some(admin)) = (&*turn, self.queue_pairs.first()) else {
            return Err(EINVAL.into());
        };
        link.health.check()?;
        window.whole().write(&fence.encode())?;
        link.fencing.xchg(true, Full);
        Conn::drive(admin, |state| state.fence = Some(window.clone()));
        if let Some(timeout) = timeout {
            let fenced = || Ok((!link.fencing.load(Relaxed)).then_some(()));
            return link
                .health
                .wait_for(timeout, "the server to shut a lost path", fenced);
        }
        while link.fencing.load(Relaxed) {
            link.health.check()?;
            link.fenced.wait(None);
        }
        Ok(())
    }
}

impl Load for Route {
    #[inline]
    fn inflight(&self) -> usize {
        self.link.inflight.load(Relaxed)
    }

    #[inline]
    fn latency(&self) -> u64 {
        self.link.stats.latency.load(Relaxed)
    }
}
