// SPDX-License-Identifier: GPL-2.0

//! Makes the connections of a link, and takes them down again.

use crate::{
    address::PathAddress, conn::Conn, events::Notifier, permits::Permits, request::Limits,
};
use base::{net::Namespace, prelude::*, reserve::Reserve};
use rdma::{Config, Connection, Id, Polling, ProtectionDomain, Unfit};
use rtrs::{
    proto::{
        connect::{self, Accept, Request},
        failover::Answer,
        proof::Exchange,
        Millis, Violation,
    },
    Cause, Dialer, Ends, Health, SEND_DEPTH,
};

const NO_PROOF: Cause = Cause::with_text(EBADE, UNPROVED, "it is a C server, or an older one");
pub(crate) const UNPROVED: &str = "the server does not prove itself";

const PAGE: usize = 4096;
/// Low enough for the longest write to fit a send queue even at one piece per work request.
const MAX_SEGMENTS: usize = 128;
/// Enough for the default depth on the first connection, where the depth is not yet known.
const ADMIN_RECEIVES: usize = 512;
/// An admin message is in one piece, so this is room for many.
const ADMIN_SENDS: usize = 32;
/// How long an orderly close waits for the server to confirm it.
const FAREWELL: Millis = 1000;

/// What the server said when it accepted a connection.
type Accepted = Result<[u8; connect::LEN], Violation>;

/// What an attempt needs to know.
pub(crate) struct Plan<'a> {
    pub(crate) name: &'a [u8],
    pub(crate) address: PathAddress,
    /// The request of connection 0.
    pub(crate) request: Request,
    pub(crate) tos: Option<u8>,
    /// How long each step may take.
    pub(crate) timeout: u32,
    /// How many connections after the first have interrupts. The rest are polled.
    pub(crate) cpus: usize,
    pub(crate) notifier: &'a Notifier,
    pub(crate) reserve: &'a Arc<Reserve>,
}

impl Plan<'_> {
    fn dialer<'a>(&'a self, health: &'a Arc<Health>) -> Dialer<'a, Accepted> {
        Dialer {
            health,
            sponsor: None,
            reserve: Some(self.reserve),
            namespace: Namespace::initial(),
            source: self.address.source,
            destination: self.address.destination,
            tos: self.tos,
            route_timeout_ms: self.timeout,
            step_timeout_ms: self.timeout,
            no_device: "no RDMA device or route for these addresses",
            accepted: connect::unpadded,
            rejected,
        }
    }

    /// Asks the server for connection `cid`, over an `id` that has its route.
    fn open(
        &self,
        health: &Arc<Health>,
        domain: &Arc<ProtectionDomain>,
        id: Id,
        cid: u16,
        (sends, receives): (usize, usize),
    ) -> Result<Connection<Conn>> {
        let polling = match usize::from(cid) <= self.cpus {
            true => Polling::SoftIrq,
            false => Polling::Direct,
        };
        let mut config = Config::new(domain, polling);
        config.send_depth = sends;
        config.send_segments = if cid == 0 { 2 } else { MAX_SEGMENTS };
        config.receive_depth = receives;
        config.vector = cid.saturating_sub(1).into();

        let (notifier, proof) = (self.notifier.clone(), self.request.features.proof);
        let (conn, state) = Conn::new(health.clone(), notifier, cid.into(), proof);
        Connection::connect(id, &config, conn, state, &self.request_for(cid))
    }

    fn request_for(&self, cid: u16) -> [u8; connect::LEN] {
        Request {
            cid,
            ..self.request
        }
        .encode()
    }

    /// Returns the server's terms, provided that its extensions are right for the request.
    fn check(&self, accept: Accepted) -> Result<Accept, Cause> {
        let (terms, offered) = (Accept::decode(&accept?)?, self.request.features);
        if offered.proof && !terms.features.proof {
            return Err(NO_PROOF);
        }
        if terms.features.shared_with(offered) != terms.features {
            return Err(Violation("extension that was not offered").into());
        }
        Ok(terms)
    }

    /// Asks for the first connection only, and closes it at once if it comes.
    ///
    /// Gives up when `sponsor` fails and `bell` is rung. The answer then means nothing.
    pub(crate) fn probe(&self, sponsor: &Health, bell: &Arc<Bell>) -> Result<Answer> {
        let health = Arc::pin_init(Health::new(bell.clone()), GFP_KERNEL)?;
        let dialer = Dialer {
            sponsor: Some(sponsor),
            ..self.dialer(&health)
        };
        let opened = dialer.dial(|id| {
            let domain = id.new_domain()?;
            Ok((self.open(&health, &domain, id, 0, (1, 1))?, domain))
        });
        Ok(match opened {
            Ok(connection) => {
                // For the server's answer, as in `Connections::close`.
                self.reserve.make_room();
                drop(connection);
                Answer::Dropped
            }
            Err(cause) => (cause.rejection).map_or(Answer::Unknown, Answer::of_rejection),
        })
    }
}

/// Owns the connections of a link, all of which the server has accepted.
pub(crate) struct Connections {
    pub(crate) list: KVec<Connection<Conn>>,
    /// How each was made, if the link is to be proved.
    pub(crate) exchanges: KVVec<Exchange>,
    pub(crate) domain: Arc<ProtectionDomain>,
    pub(crate) health: Arc<Health>,
    pub(crate) ends: Ends,
    pub(crate) terms: Accept,
    pub(crate) permits: Arc<Permits>,
    /// Empty once they are closed.
    reserve: Option<Arc<Reserve>>,
}

impl Connections {
    /// `settle` gives the session's permits, which it makes with this link's limits if need be.
    pub(crate) fn connect(
        plan: &Plan<'_>,
        health: &Arc<Health>,
        settle: impl FnOnce(Limits) -> Result<Arc<Permits>>,
    ) -> Result<Self, Cause> {
        let (dialer, count) = (plan.dialer(health), plan.request.connections);
        let list = KVec::with_capacity(count.into(), GFP_KERNEL)?;
        let (first, accept) = dialer.dial(|id| {
            let domain = id.new_domain()?;
            let (client, server) = id.ends()?;
            let ends = Ends::new(client, server, &domain);
            let admin = plan.open(health, &domain, id, 0, (ADMIN_SENDS, ADMIN_RECEIVES))?;
            Ok((admin, domain, ends))
        })?;
        let (terms, permits) = (plan.check(accept))
            .and_then(|terms| Ok((terms, agree_on_limits(&terms, &first.1, settle)?)))
            // For the answer to the disconnect, as in `close`.
            .inspect_err(|_| plan.reserve.make_room())?;

        let (admin, domain, ends) = first;
        let mut this = Self {
            list,
            exchanges: KVVec::new(),
            domain,
            health: health.clone(),
            ends,
            terms,
            permits,
            reserve: Some(plan.reserve.clone()),
        };
        this.add(plan, admin, accept)?;
        let limits = this.permits.limits;
        let depths = (send_depth(limits, &this.domain), limits.queue_depth);
        for cid in 1..count {
            let open = |id| Ok(plan.open(health, &this.domain, id, cid, depths)?);
            let (connection, accept) = dialer.dial(open)?;
            this.add(plan, connection, accept)?;
        }
        Ok(this)
    }

    fn add(
        &mut self,
        plan: &Plan<'_>,
        new: Connection<Conn>,
        accept: Accepted,
    ) -> Result<(), Cause> {
        let cid = self.list.len() as u16;
        // First, so that it is closed with the others whatever fails.
        self.list.push(new, GFP_KERNEL)?;
        let accept = accept?;
        if self.terms.features.proof {
            let request = plan.request_for(cid);
            self.exchanges
                .push(Exchange { request, accept }, GFP_KERNEL)?;
        }
        Ok(())
    }

    /// Stops all use of the link's memory.
    pub(crate) fn close(&mut self) {
        // ib_core allocates for the server's answer, and would wait in reclaim for this very path.
        if let Some(reserve) = self.reserve.take() {
            reserve.make_room();
        }
        Connection::<Conn>::close_all(&mut self.list);
    }

    /// Gives the server a moment to confirm the close, so that the session's name and the path's
    /// addresses are free again when an admin's command returns.
    pub(crate) fn linger(&self) {
        let deadline = now_ms() + FAREWELL;
        while !self.health.is_disconnected() && now_ms() < deadline {
            (self.health.bell).wait(Some(deadline.saturating_sub(now_ms())));
        }
    }
}

impl Drop for Connections {
    fn drop(&mut self) {
        // Each would otherwise wait for its own flush in turn.
        self.close();
    }
}

/// Room for two work requests for each id, and for two of the longest writes.
fn send_depth(limits: Limits, domain: &ProtectionDomain) -> usize {
    // Data that starts inside a page ends in one more, and the header follows.
    let pieces = limits.max_io_size / PAGE + 2;
    let longest = pieces.div_ceil(domain.limits().sure_segments());
    (2 * limits.queue_depth.max(longest))
        .next_power_of_two()
        .min(SEND_DEPTH)
}

/// Returns the session's permits, provided that this server and adapter can keep their limits.
fn agree_on_limits(
    terms: &Accept,
    domain: &ProtectionDomain,
    settle: impl FnOnce(Limits) -> Result<Arc<Permits>>,
) -> Result<Arc<Permits>, Cause> {
    let adapter = domain.limits();
    // Data that starts inside a page ends in one more; a write must fit half the send queue.
    let gathered = (adapter.entries_per_queue() / 4).saturating_mul(adapter.send_segments);
    let pages = adapter.region_pages.min(gathered).saturating_sub(1);
    let max_segments = pages.min(MAX_SEGMENTS);
    let adapter_io = max_segments * PAGE;
    let depth = terms.geometry.queue_depth().into();
    let server_io = terms.max_io_size() as usize;
    let permits = settle(Limits {
        queue_depth: depth,
        max_io_size: server_io.min(adapter_io),
        max_segments,
    })?;

    let (limits, header) = (permits.limits, terms.max_header_size as usize);
    let (chunk, request) = (limits.max_io_size + header, limits.max_io_size.max(PAGE));
    let needs = [
        ("the server's sess_queue_depth", limits.queue_depth, depth),
        ("the server's max_chunk_size", chunk, server_io + header),
        ("the adapter's largest request", request, adapter_io),
    ];
    match needs.into_iter().find(|(_, needed, has)| has < needed) {
        Some((setting, needed, has)) => Err(Cause::shrunk(setting, needed, has)),
        None => Ok(permits),
    }
}

/// Reads the errno in the server's refusal. One that has none gets zero.
fn rejected(unexplained: Cause, data: &[u8]) -> Cause {
    let unexplained = unexplained.rejected_with(0);
    connect::decode_reject(data).map_or(unexplained, refusal)
}

/// The server has refused the path with `errno`.
pub(crate) fn refusal(errno: u16) -> Cause {
    explain(base::errno(errno.into())).rejected_with(errno)
}

fn explain(error: Error) -> Cause {
    const REFUSED: &str = "the server refused the connection";
    if let Some(unfit) = Unfit::of(error) {
        return Cause::with_text(
            error,
            "the server's RDMA adapter cannot be used",
            unfit.reason(),
        );
    }
    let text = match error {
        ENXIO => "it does not know the session, so it is another server or has restarted",
        EEXIST => "the session already has a path between these addresses",
        EACCES => {
            "its allow-list has no rule for this path's address, for a device that the session \
             has open"
        }
        ENOKEY => "it does not know this host",
        EKEYREJECTED => "it has another key for this host",
        EAGAIN => "it is starting, and does not know this host yet",
        EDQUOT => "it has reached max_sessions, or this host its share",
        EUSERS => "it has reached max_paths, or this host its share",
        EMLINK => "it has reached max_connections, or this host its share",
        ENOBUFS => "it has reached max_memory_mb, or this host its share",
        // To an admin these mean that the command was called off.
        EINTR | ECANCELED => return Cause::new(ECONNRESET, REFUSED),
        _ => return Cause::with_errno(error, REFUSED),
    };
    Cause::with_text(error, REFUSED, text)
}
