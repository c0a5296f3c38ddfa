// SPDX-License-Identifier: GPL-2.0

//! The thread that owns a transport's connections, one after the other.
//!
//! It connects when SUNRPC asks, grows the pool of regions, and tears down after any failure without
//! waiting to be asked: an RPC that holds SUNRPC's write lock may be waiting for its regions.

use crate::{
    exchange::Exchange,
    pool,
    proto::{
        reply::Message,
        terms::{self, Terms, INLINE},
        Violation,
    },
    transport::{Rdma, Shared},
};
use base::time::now_ms;
use core::{fmt, net::SocketAddr};
use kernel::{
    prelude::*,
    sync::{new_spinlock, Arc, SpinLock},
};
use rdma::{
    backoff, Cause, Completion, Config, Connection, Event, Failure, Handler, Health, Id, Polling,
    ProtectionDomain, Received, SocketAddress, Tag, Watcher,
};
use sunrpc::{Connecting, Transport, Xprt, CALLBACK_SLOTS};

/// For finding the server's address, and the route. ib_core may take all of it to succeed.
const RESOLVE_TIMEOUT_MS: u32 = 3000;
const STEP_TIMEOUT_MS: u64 = 10_000;
/// An unmount waits for a pause to end.
const LONGEST_PAUSE_MS: u64 = 15_000;
/// An RPC waits for its invalidations even if it is killed, and a server can hold those up by not
/// taking an earlier message. They get one to two times this long.
const STALL_MS: u64 = 15_000;
const STALE_ATTEMPTS: u32 = 64;
/// The call of a typical read or write is shorter, and need not be fetched by the adapter.
const SHORT_CALL: u32 = 320;
const ALLOCATION_PAUSE_MS: u64 = 100;
/// There is no keep-alive, so it is the adapter that notices a silent server.
const RETRIES: u8 = 6;

#[derive(Clone, Copy)]
pub(crate) struct Server(SocketAddr);

impl fmt::Display for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.0, f)
    }
}

base::display!(Server);

struct Progress {
    steps: usize,
    /// The server still remembers a connection that had our queue pair's number.
    stale: bool,
    terms: Terms,
}

/// One attempt to connect, and the connection that it makes.
#[pin_data]
pub(crate) struct Link {
    pub(crate) server: Server,
    #[pin]
    pub(crate) health: Health,
    #[pin]
    progress: SpinLock<Progress>,
}

impl Link {
    fn new(shared: &Shared, server: SocketAddr) -> Result<Arc<Self>> {
        let progress = Progress {
            steps: 0,
            stale: false,
            terms: Terms::LEAST,
        };
        let link = pin_init!(Self {
            server: Server(server),
            health <- Health::new(shared.bell.clone()),
            progress <- new_spinlock!(progress),
        });
        Arc::pin_init(link, GFP_KERNEL)
    }

    pub(crate) fn terms(&self) -> Terms {
        self.progress.lock().terms
    }

    fn await_step(&self, step: usize, what: &'static str) -> Result<(), Cause> {
        let done = || Ok((self.progress.lock().steps >= step).then_some(()));
        self.health.wait_for(STEP_TIMEOUT_MS, what, done)?;
        self.health.check()
    }
}

impl Watcher for Link {
    fn event(&self, event: Event<'_>) {
        match event {
            Event::Established(data) => self.progress.lock().terms = Terms::settle(data),
            Event::Rejected { reason, .. } => self.progress.lock().stale = reason == "stale conn",
            _ => (),
        }
        // A failure is recorded first, so that it cannot pass for a step.
        self.health.watch(&event);
        self.progress.lock().steps += 1;
        self.health.bell.ring();
    }
}

/// Handles a connection's completions, on a workqueue.
pub(crate) struct Conn {
    shared: Arc<Shared>,
    link: Arc<Link>,
}

impl Conn {
    fn take(&self, received: &Received<'_>) -> Result<(), Violation> {
        let (shared, message) = (&*self.shared, Message::decode(received.data)?);
        let Some(call) = message.callback() else {
            let taken = shared.with(|exchange| exchange.reply(shared, &message, received));
            return taken.unwrap_or(Ok(()));
        };
        // The server has to see the connection go, or it would wait for the answer.
        match Xprt::callback(&shared.xprt, message.xid, call) {
            Err(error) if error == EBUSY => return Err(Violation("too many callbacks")),
            taken => self.link.health.require(taken.map_err(Cause::from)),
        }
        Ok(())
    }
}

impl Handler for Conn {
    type State = ();

    fn received(completion: &Completion<'_, Self>, received: Received<'_>) {
        let this = completion.handler();
        if let Err(Violation(text)) = this.take(&received) {
            this.shared.counters.bad_replies.add(1);
            this.link.health.fail(Cause::violation(text));
        }
    }

    fn sent(completion: &Completion<'_, Self>, tag: Option<Tag>) {
        let shared = &*completion.handler().shared;
        shared.with(|exchange| exchange.sent(shared, completion, tag));
    }

    fn failed(&self, failure: Failure) {
        self.link.health.fail(failure.into());
    }
}

/// A connection that is up.
struct Owned {
    connection: Connection<Conn>,
    domain: Arc<ProtectionDomain>,
    link: Arc<Link>,
    region_len: usize,
}

/// The thread.
pub(crate) fn run(shared: &Arc<Shared>) {
    // Attempts in a row that failed, or whose connection brought no reply.
    let mut strikes = 0u32;
    while let Some(connecting) = next_wish(shared) {
        let longest = connecting.longest_pause_ms().min(LONGEST_PAUSE_MS);
        let until = now_ms() + backoff::pause(strikes, longest, base::random::u32());
        while shared.bell.wait(Some(until.saturating_sub(now_ms()))) {}
        strikes = strikes.saturating_add(1);

        let Ok(server) = connecting.server() else {
            base::err_limited!("a transport has no IP address to connect to\n");
            connecting.finish(Err(EHOSTUNREACH));
            continue;
        };
        match connect(shared, &connecting, server) {
            Ok(owned) => {
                connecting.finish(Ok(()));
                let cause = owned.serve(shared);
                if cause.error != ECANCELED {
                    base::warn_limited!("{}: connection lost: {}\n", Server(server), cause);
                    // SUNRPC may have noticed already, and this would close the next connection.
                    let wishes = shared.wishes.lock();
                    if wishes.connect.is_none() {
                        shared.xprt.disconnect();
                    }
                }
                if owned.tear_down(shared) {
                    strikes = 0;
                }
            }
            Err(cause) => {
                base::info_limited!("{}: cannot connect: {}\n", Server(server), cause);
                // Any other errno would fail the I/O of a hard mount.
                connecting.finish(Err(match cause.error {
                    error if error == ECONNRESET => ECONNREFUSED,
                    error if error == ETIMEDOUT => ETIMEDOUT,
                    _ => EHOSTUNREACH,
                }));
            }
        }
    }
}

fn next_wish(shared: &Shared) -> Option<Connecting> {
    loop {
        let mut wishes = shared.wishes.lock();
        if wishes.stop || wishes.connect.is_some() {
            return wishes.connect.take();
        }
        drop(wishes);
        shared.bell.wait(None);
    }
}

/// A device that was added again repeats its queue pairs' numbers, which the server refuses for
/// minutes. The next number may do, so there is no pause for that.
fn connect(
    shared: &Arc<Shared>,
    connecting: &Connecting,
    server: SocketAddr,
) -> Result<Owned, Cause> {
    let mut left = STALE_ATTEMPTS;
    loop {
        let link = Link::new(shared, server)?;
        match attempt(shared, connecting, link.clone()) {
            Err(_) if left != 0 && link.progress.lock().stale => left -= 1,
            outcome => return outcome,
        }
    }
}

/// Each attempt starts from the address, so it can end up on another device.
fn attempt(shared: &Arc<Shared>, connecting: &Connecting, link: Arc<Link>) -> Result<Owned, Cause> {
    let (namespace, to) = (connecting.namespace(), SocketAddress::Ip(link.server.0));
    let id = Id::resolve_address_in(namespace, None, to, None, RESOLVE_TIMEOUT_MS, link.clone())
        .map_err(|error| Cause::with_errno(error, "no RDMA device or route for this address"))?;
    link.await_step(1, "the server's address")?;
    (id.resolve_route(RESOLVE_TIMEOUT_MS))
        .map_err(|error| Cause::with_errno(error, "no route to the server"))?;
    link.await_step(2, "a route")?;

    let (domain, slots) = (id.new_domain()?, shared.xprt.slots());
    let region_len = pool::region_len(&domain, Rdma::MAX_PAYLOAD).ok_or(Cause::new(
        EOPNOTSUPP,
        "the adapter's memory regions are too small",
    ))?;
    let mut config = Config::new(&domain, Polling::Workqueue);
    config.send_depth = (2 * slots).next_power_of_two().max(256);
    config.inline_len = SHORT_CALL;
    // One for each credit that we take, and for each callback.
    config.receive_depth = slots + 2 * CALLBACK_SLOTS as usize;
    config.vector = base::random::u32() as usize;
    config.retries = Some(RETRIES);
    config.peer_reads = true;
    let conn = Conn {
        shared: shared.clone(),
        link: link.clone(),
    };
    let connection = Connection::connect(id, &config, conn, (), &terms::request())?;
    link.await_step(3, "the server to accept")?;

    let queue_pair = connection.queue_pair().clone();
    let exchange = Exchange::new(link.clone(), queue_pair, domain.clone(), slots, region_len)?;
    connection.receive(0, INLINE)?;
    *shared.exchange.lock() = Some(exchange);
    Ok(Owned {
        connection,
        domain,
        link,
        region_len,
    })
}

impl Owned {
    /// Keeps the pool filled until the connection fails, and returns why.
    fn serve(&self, shared: &Shared) -> Cause {
        let (mut check_at, mut due) = (now_ms() + STALL_MS, 0);
        loop {
            if let Err(cause) = self.link.health.check() {
                return cause;
            }
            if now_ms() >= check_at {
                let counts = shared.with(|exchange| exchange.invalidations);
                let (posted, completed) = counts.unwrap_or((due, due));
                if completed < core::mem::replace(&mut due, posted) {
                    (self.link.health).fail(Cause::new(ETIMEDOUT, "the send queue is stuck"));
                }
                check_at = now_ms() + STALL_MS;
            }
            if shared.with(|exchange| exchange.pool.is_low()) != Some(true) {
                shared.bell.wait(Some(check_at.saturating_sub(now_ms())));
                continue;
            }
            let Ok(region) = pool::new_region(&self.domain, self.region_len) else {
                base::warn_limited!("{}: cannot allocate a region\n", self.link.server);
                shared.bell.wait(Some(ALLOCATION_PAUSE_MS));
                continue;
            };
            shared.counters.regions_allocated.add(1);
            shared.with(|exchange| {
                exchange.pool.add(region);
                exchange.feed(shared);
            });
        }
    }

    /// Returns whether the connection has been of use.
    fn tear_down(mut self, shared: &Shared) -> bool {
        self.connection.close();
        let exchange = shared.exchange.lock().take();
        let (Some(mut exchange), Ok(quiet)) = (exchange, self.domain.quiesce()) else {
            return false;
        };
        exchange.reclaim(shared, &quiet);
        exchange.useful
    }
}
