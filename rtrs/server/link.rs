// SPDX-License-Identifier: GPL-2.0

//! A link: the connections of one attempt of a client's path, and the requests on them.

use crate::{conn::Conn, session::Session, slot::Slot, Path};
use base::linux::{
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        new_mutex, new_spinlock_irq, Arc, Mutex, SetOnce, SpinLockIrq,
    },
};
use base::sync::Bell;
use rdma::{Connection, Event, ProtectionDomain, Watcher};
use rtrs::{
    proto::{
        connect::{Accept, Request},
        gate::LinkId,
        io::Fence,
        Violation,
    },
    Ends, Fifo, Health, Traffic,
};

/// What the owner takes over once the client has asked for the handshake.
pub(crate) struct Parts {
    /// By connection number.
    pub(crate) connections: KVec<Option<Connection<Conn>>>,
    pub(crate) domain: Arc<ProtectionDomain>,
}

/// What the client has asked the owner for.
#[derive(Default)]
pub(crate) struct Wishes {
    /// A copy of the info request.
    pub(crate) handshake: Option<KVec<u8>>,
    pub(crate) greeted: bool,
    pub(crate) chunks: usize,
    pub(crate) fence: Option<Fence>,
}

/// What a link has from its handshake on.
pub(crate) struct Ready {
    pub(crate) session: Arc<Session>,
    pub(crate) slots: KVVec<Pin<KBox<Slot>>>,
    /// The ids that the worker must serve.
    pub(crate) queued: Pin<KBox<SpinLockIrq<Fifo<u16>>>>,
}

/// What the handlers of a link's connections share with its owner and its worker.
#[pin_data]
pub(crate) struct Link {
    pub(crate) id: LinkId,
    /// The request of its first connection.
    pub(crate) request: Request,
    pub(crate) terms: Accept,
    pub(crate) ends: Ends,
    pub(crate) health: Arc<Health>,
    pub(crate) path: Path,
    #[pin]
    pub(crate) parts: Mutex<Option<Parts>>,
    #[pin]
    pub(crate) wishes: Mutex<Wishes>,
    pub(crate) ready: SetOnce<Ready>,
    /// Wakes the worker.
    pub(crate) work: Arc<Bell>,
    /// Some request may be waiting at its gate.
    pub(crate) holding: Atomic<bool>,
    /// It starts no more requests, and its directory is gone.
    pub(crate) quiet: Atomic<bool>,
    pub(crate) traffic: Traffic,
    pub(crate) send_queue_waits: Atomic<u64>,
}

impl Link {
    pub(crate) fn new(
        request: Request,
        terms: Accept,
        ends: Ends,
        domain: Arc<ProtectionDomain>,
    ) -> Result<Arc<Self>> {
        static NEXT_ID: Atomic<u64> = Atomic::new(0);

        let mut connections = KVec::with_capacity(request.connections.into(), GFP_KERNEL)?;
        for _ in 0..request.connections {
            connections.push(None, GFP_KERNEL)?;
        }
        let bell = || Arc::pin_init(Bell::new(), GFP_KERNEL);
        let (owner, work, traffic) = (bell()?, bell()?, Traffic::new()?);
        let health = Arc::pin_init(Health::new(owner), GFP_KERNEL)?;
        let path = Path::new(request, ends.client, health.clone())?;
        let link = pin_init!(Self {
            id: NEXT_ID.fetch_add(1, Relaxed),
            request,
            terms,
            ends,
            health,
            path,
            parts <- new_mutex!(Some(Parts { connections, domain })),
            wishes <- new_mutex!(Wishes::default()),
            ready: SetOnce::new(),
            work,
            holding: Atomic::new(false),
            quiet: Atomic::new(false),
            traffic,
            send_queue_waits: Atomic::new(0),
        });
        Arc::pin_init(link, GFP_KERNEL)
    }

    #[inline]
    pub(crate) fn ready(&self) -> Result<&Ready, Violation> {
        (self.ready.as_ref()).ok_or(Violation("message before the handshake"))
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

impl Ready {
    pub(crate) fn new(session: Arc<Session>, slots: KVVec<Pin<KBox<Slot>>>) -> Result<Self> {
        let queued = new_spinlock_irq!(Fifo::new(slots.len())?);
        Ok(Self {
            session,
            slots,
            queued: KBox::pin_init(queued, GFP_KERNEL)?,
        })
    }

    #[inline]
    pub(crate) fn slot(&self, id: u16) -> Result<&Slot, Violation> {
        let slot = self.slots.get(usize::from(id));
        slot.map(|slot| &**slot).ok_or(Violation("id out of range"))
    }
}

impl Watcher for Link {
    fn event(&self, event: Event<'_>) {
        self.health.watch(&event);
    }
}
