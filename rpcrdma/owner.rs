// SPDX-License-Identifier: GPL-2.0

//! The thread that owns a transport's connections, one after the other.
//!
//! It connects when SUNRPC asks, grows the pool of regions, and tears down after any failure without
//! waiting to be asked: an RPC that holds SUNRPC's write lock may be waiting for its regions.

use crate::{
    backoff,
    dial::{Cause, Dialer, Health},
    exchange::{Accepted, Exchange, Server},
    pool,
    proto::{
        reply::{Callback, Message},
        terms::{self, Terms, INLINE},
        Violation,
    },
    shared::Shared,
};
use base::prelude::*;
use rdma::{
    Completion, Config, Connection, Failure, Handler, Id, Polling, Received, SocketAddress, Tag,
};
use sunrpc::{Connecting, Xprt, CALLBACK_SLOTS};

const ROUTE_TIMEOUT_MS: u32 = 3000;
const STEP_TIMEOUT_MS: u32 = 10_000;
/// An unmount waits for a pause to end.
const LONGEST_PAUSE_MS: u64 = 15_000;
/// An RPC waits for its invalidations even if it is killed, and a server can hold those up by not
/// taking an earlier message. They get one to two times this long.
const STALL_MS: u64 = 15_000;
/// The call of a typical read or write is shorter, and need not be fetched by the adapter.
const SHORT_CALL: u32 = 320;
const ALLOCATION_PAUSE_MS: u64 = 100;
/// There is no keep-alive, so it is the adapter that notices a silent server.
const RETRIES: u8 = 6;

/// Handles a connection's completions, on a workqueue.
pub(crate) struct Conn {
    shared: Arc<Shared<Conn>>,
    health: Arc<Health>,
}

impl Conn {
    fn take(&self, received: Received<'_>) -> Result<(), Violation> {
        let (shared, message) = (&*self.shared, Message::decode(received.data)?);
        let call = match message.callback() {
            Some(Callback::Inline(call)) => call,
            Some(Callback::WithChunks) => {
                let refused = shared.with(|exchange| exchange.refuse_callback(message.xid));
                return refused.unwrap_or(Ok(()));
            }
            None => {
                let taken = shared.with(|exchange| exchange.reply(&message, received.revocation));
                return taken.unwrap_or(Ok(()));
            }
        };
        // The server has to see the connection go, or it would wait for the answer.
        match Xprt::callback(&shared.xprt, message.xid, call) {
            Err(error) if error == EBUSY => return Err(Violation("too many callbacks")),
            taken => self.health.require(taken.map_err(Cause::from)),
        }
        Ok(())
    }
}

impl Handler for Conn {
    type State = ();

    fn received(completion: &Completion<'_, Self>, received: Received<'_>) {
        let this = completion.handler();
        if let Err(Violation(text)) = this.take(received) {
            this.shared.counters.bad_replies.add(1);
            this.health.fail(Cause::violation(text));
        }
    }

    fn sent(completion: &Completion<'_, Self>, tag: Option<Tag>) {
        let shared = &*completion.handler().shared;
        shared.with(|exchange| exchange.sent(completion, tag));
    }

    fn failed(&self, failure: Failure) {
        self.health.fail(failure.into());
    }
}

/// A connection that is up.
struct Owned {
    connection: Connection<Conn>,
    accepted: Accepted,
}

/// The thread.
pub(crate) fn run(shared: &Arc<Shared<Conn>>) {
    // Attempts in a row that failed, or whose connection brought no reply.
    let mut strikes = 0u32;
    while let Some(connecting) = next_command(shared) {
        let longest = connecting.longest_pause_ms().min(LONGEST_PAUSE_MS);
        let until = now_ms() + backoff::pause(strikes, longest, base::random::u32());
        while shared.bell.wait(Some(until.saturating_sub(now_ms()))) {}
        strikes = strikes.saturating_add(1);

        let Ok(server) = connecting.server().map(Server) else {
            base::err_limited!("a transport has no IP address to connect to\n");
            connecting.finish(Err(EHOSTUNREACH));
            continue;
        };
        match connect(shared, &connecting, server) {
            Ok(owned) => {
                connecting.finish(Ok(()));
                let cause = owned.serve(shared);
                if cause.error != ECANCELED {
                    base::warn_limited!("{}: connection lost: {}\n", server, cause);
                    // SUNRPC may have noticed already, and this would close the next connection.
                    let commands = shared.commands.lock();
                    if commands.connect.is_none() {
                        shared.xprt.disconnect();
                    }
                }
                if owned.tear_down(shared) {
                    strikes = 0;
                }
            }
            Err(cause) => {
                base::info_limited!("{}: cannot connect: {}\n", server, cause);
                // Any other errno would fail the I/O of a hard mount.
                connecting.finish(Err(match cause.error {
                    error if error == ECONNRESET => ECONNREFUSED,
                    error if [ETIMEDOUT, ENETUNREACH, ENETDOWN].contains(&error) => error,
                    _ => EHOSTUNREACH,
                }));
            }
        }
    }
}

fn next_command(shared: &Shared<Conn>) -> Option<Connecting> {
    loop {
        let mut commands = shared.commands.lock();
        if commands.stop || commands.connect.is_some() {
            return commands.connect.take();
        }
        drop(commands);
        shared.bell.wait(None);
    }
}

fn connect(
    shared: &Arc<Shared<Conn>>,
    connecting: &Connecting,
    server: Server,
) -> Result<Owned, Cause> {
    let health = Arc::pin_init(Health::new(shared.bell.clone()), GFP_KERNEL)?;
    let dialer = Dialer {
        health: &health,
        sponsor: None,
        reserve: None,
        namespace: connecting.namespace(),
        source: None,
        destination: SocketAddress::Ip(server.0),
        tos: None,
        route_timeout_ms: ROUTE_TIMEOUT_MS,
        step_timeout_ms: STEP_TIMEOUT_MS,
        no_device: "no RDMA device or route for this address",
        accepted: Terms::settle,
        rejected: |cause, _| cause,
    };
    let ((connection, domain, region_len), terms) = dialer.dial(|id: Id| {
        let (domain, slots) = (id.new_domain_without_immediates()?, shared.xprt.slots());
        let region_len = pool::region_len(&domain).ok_or(Cause::new(
            EOPNOTSUPP,
            "the adapter's memory regions are too small",
        ))?;
        let mut config = Config::new(&domain, Polling::Workqueue);
        config.send_depth = (2 * slots).next_power_of_two().max(256);
        config.inline_len = SHORT_CALL;
        // One for each credit that we take, and for each callback.
        config.receive_depth = slots + 2 * CALLBACK_SLOTS as usize;
        config.vector = base::random::u32() as usize;
        config.retries = RETRIES;
        config.peer_reads = true;
        let (shared, health) = (shared.clone(), health.clone());
        let conn = Conn { shared, health };
        let connection = Connection::connect(id, &config, conn, (), &terms::request())?;
        Ok((connection, domain, region_len))
    })?;

    let accepted = Accepted {
        server,
        health,
        domain,
        terms,
        region_len,
    };
    let queue_pair = connection.queue_pair().clone();
    let exchange = Exchange::new(&shared.xprt, &shared.counters, queue_pair, &accepted)?;
    connection.receive(0, INLINE)?;
    *shared.exchange.lock() = Some(exchange);
    Ok(Owned {
        connection,
        accepted,
    })
}

impl Owned {
    /// Keeps the pool filled until the connection fails, and returns why.
    fn serve(&self, shared: &Shared<Conn>) -> Cause {
        let accepted = &self.accepted;
        let (mut check_at, mut due) = (now_ms() + STALL_MS, 0);
        loop {
            if let Err(cause) = accepted.health.check() {
                return cause;
            }
            if now_ms() >= check_at {
                let counts = shared.with(|exchange| exchange.invalidations);
                let (posted, completed) = counts.unwrap_or((due, due));
                if completed < core::mem::replace(&mut due, posted) {
                    (accepted.health).fail(Cause::new(ETIMEDOUT, "the send queue is stuck"));
                }
                check_at = now_ms() + STALL_MS;
            }
            if shared.with(|exchange| exchange.pool.is_low()) != Some(true) {
                shared.bell.wait(Some(check_at.saturating_sub(now_ms())));
                continue;
            }
            let Ok(region) = pool::new_region(&accepted.domain, accepted.region_len) else {
                base::warn_limited!("{}: cannot allocate a region\n", accepted.server);
                shared.bell.wait(Some(ALLOCATION_PAUSE_MS));
                continue;
            };
            shared.counters.regions_allocated.add(1);
            shared.with(|exchange| {
                exchange.pool.add(region);
                exchange.feed();
            });
        }
    }

    /// Returns whether the connection has been of use.
    fn tear_down(mut self, shared: &Shared<Conn>) -> bool {
        self.connection.close();
        let exchange = shared.exchange.lock().take();
        let (Some(mut exchange), Ok(quiet)) = (exchange, self.accepted.domain.quiesce()) else {
            return false;
        };
        exchange.reclaim(&quiet);
        exchange.useful
    }
}
