// SPDX-License-Identifier: GPL-2.0

//! A link's connections, which arrive one by one and then pass to its owner.

use crate::{conn::Conn, link::Link, outbox::Outbox};
use base::prelude::*;
use rdma::{Config, ConnectRequest, Connection, Polling, ProtectionDomain, QueuePair};
use rtrs::{
    proto::{
        connect::{self, ServerNonce},
        info,
        io::{Descriptor, Fence},
        proof::{Claim, Exchange},
        Violation,
    },
    Cause, MAIL_SEGMENTS, SEND_DEPTH,
};

pub(crate) struct Connections {
    /// By connection number.
    pub(crate) all: KVec<Option<Connection<Conn>>>,
    pub(crate) domain: Arc<ProtectionDomain>,
    /// Has room for them all.
    remains: KVec<Arc<QueuePair<Conn>>>,
}

impl Connections {
    /// Destroys the connections and their domain. Needs no memory.
    pub(crate) fn into_queue_pairs(mut self) -> KVec<Arc<QueuePair<Conn>>> {
        for connection in self.all.iter().flatten() {
            let _ = (self.remains).push_within_capacity(connection.queue_pair().clone());
        }
        self.remains
    }

    pub(crate) fn queue_pairs(&self) -> Result<KVec<Arc<QueuePair<Conn>>>, Cause> {
        let mut all = KVec::with_capacity(self.all.len(), GFP_KERNEL)?;
        for place in &self.all {
            let connection =
                (place.as_ref()).ok_or(Violation("handshake before all connections"))?;
            all.push(connection.queue_pair().clone(), GFP_KERNEL)?;
        }
        Ok(all)
    }
}

/// A link as the listener sees it.
#[pin_data]
pub(crate) struct Setup {
    pub(crate) link: Arc<Link>,
    /// The owner takes them when it stops waiting for the handshake.
    #[pin]
    pub(crate) connections: Mutex<Option<Connections>>,
}

impl Setup {
    pub(crate) fn new(link: Arc<Link>, domain: Arc<ProtectionDomain>) -> Result<Arc<Self>> {
        let mut all = KVec::with_capacity(link.request.connections.into(), GFP_KERNEL)?;
        for _ in 0..link.request.connections {
            all.push(None, GFP_KERNEL)?;
        }
        let remains = KVec::with_capacity(all.len(), GFP_KERNEL)?;
        let setup = pin_init!(Self {
            link,
            connections <- new_mutex!(Some(Connections { all, domain, remains })),
        });
        Arc::pin_init(setup, GFP_KERNEL)
    }

    /// Accepts `incoming` as connection `cid`.
    pub(crate) fn accept(&self, incoming: &mut ConnectRequest<'_>, cid: u16) -> Result<(), Cause> {
        let (link, mut connections) = (&self.link, self.connections.lock());
        let Some(Connections { all, domain, .. }) = &mut *connections else {
            return Err(Cause::new(ECONNRESET, "the path is past connecting"));
        };
        let Some(place @ None) = all.get_mut(usize::from(cid)) else {
            return Err(Violation("connection number is taken").into());
        };
        let mut config = Config::new(domain, Polling::Workqueue);
        config.send_depth = SEND_DEPTH;
        if cid != 0 && link.terms.features.mailbox {
            config.send_segments = MAIL_SEGMENTS;
        }
        config.receive_depth = link.depth();
        config.vector = link.id as usize + usize::from(cid);
        let info_len = info::REQUEST_LEN + link.mailboxes() * Descriptor::LEN;
        let (mut nonce, mut claim_len) = (ServerNonce::default(), 0);
        if link.terms.features.proof {
            base::random::fill_seeded(&mut nonce)?;
            claim_len = Claim::LEN;
        }
        let accept = link.terms.encode_with(nonce);
        if let Some(evidence) = &mut link.control.lock().evidence {
            let request = connect::unpadded(incoming.private_data())?;
            evidence.open(cid, Exchange { request, accept });
        }
        let accepted = Outbox::new(link.depth()).and_then(|outbox| {
            let conn = Conn::new(link.clone(), cid);
            let connection = incoming.accept(&config, link.clone(), conn, outbox, &accept)?;
            let connection = place.insert(connection);
            match cid {
                0 => connection.receive_after([claim_len, info_len], Fence::LEN),
                _ => connection.receive(claim_len, 0),
            }
        });
        (accepted.map_err(Cause::from)).inspect_err(|cause| link.health.fail(*cause))
    }
}
