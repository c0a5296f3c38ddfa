// SPDX-License-Identifier: GPL-2.0

//! The steps from an address to a connection that the server has accepted.

use super::{cause::Cause, health::Health};
use base::{net::Namespace, prelude::*, reserve::Reserve};
use rdma::{Event, Id, Rejection, SocketAddress, Watcher};

/// How long ib_core looks for the server's link-layer address. It can miss a reply that comes at
/// once and then notices it only at this timeout, so this must be short, and below any step's.
const NEIGHBOUR_TIMEOUT_MS: u32 = 3000;
/// A device that was added again repeats its queue pairs' numbers, which the server refuses for
/// minutes. The next number may do, so that many are tried without a pause.
const STALE_RETRIES: u32 = 64;

/// Makes connections to one server. `T` is what the server says when it accepts.
pub struct Dialer<'a, T> {
    /// Gets the failures of each connection, for all of its life. Any failure aborts dialing.
    pub health: &'a Arc<Health>,
    /// A failure here aborts it too, once the bell of `health` is rung.
    pub sponsor: Option<&'a Health>,
    /// Drawn on before each step, whose answer the connection manager allocates for.
    pub reserve: Option<&'a Reserve>,
    /// Where the addresses are valid.
    pub namespace: &'a Namespace,
    /// Our address, unless the route is to choose it.
    pub source: Option<SocketAddress>,
    /// The server's address.
    pub destination: SocketAddress,
    /// The RoCE type of service.
    pub tos: Option<u8>,
    /// How long ib_core looks for a route.
    pub route_timeout_ms: u32,
    /// How long each step may take.
    pub step_timeout_ms: u32,
    /// What the log says if no device leads to the server.
    pub no_device: &'static str,
    /// Reads the private data of an accept.
    pub accepted: fn(&[u8]) -> T,
    /// Improves the cause of a rejection by the server's application, from its private data.
    pub rejected: fn(Cause, &[u8]) -> Cause,
}

impl<T: Send + Unpin + 'static> Dialer<'_, T> {
    /// Finds the route, lets `connect` make a connection of the id, and sleeps until it is up.
    ///
    /// `connect` may be called again, each time with a new id and perhaps on another device.
    pub fn dial<C>(
        &self,
        mut connect: impl FnMut(Id) -> Result<C, Cause>,
    ) -> Result<(C, T), Cause> {
        let mut retries = 0;
        loop {
            let progress = pin_init!(Progress {
                health: self.health.clone(),
                accepted: self.accepted,
                rejected: self.rejected,
                stage <- new_mutex!(Stage::Started),
            });
            let progress = Arc::pin_init(progress, GFP_KERNEL)?;
            let connection = connect(self.resolve(&progress)?)?;
            match self.step("the server to accept", || progress.take_answer())? {
                Answer::Accepted(terms) => return Ok((connection, terms)),
                Answer::Stale(cause) if retries == STALE_RETRIES => return Err(cause),
                Answer::Stale(_) => retries += 1,
            }
        }
    }

    fn resolve(&self, progress: &Arc<Progress<T>>) -> Result<Id, Cause> {
        let (from, to, watcher) = (self.source, self.destination, progress.clone());
        let timeout = NEIGHBOUR_TIMEOUT_MS;
        let id = Id::resolve_address_in(self.namespace, from, to, self.tos, timeout, watcher)
            .map_err(|error| Cause::with_errno(error, self.no_device))?;
        self.step("the server's address", || {
            matches!(*progress.stage.lock(), Stage::HasAddress).then_some(())
        })?;
        (id.resolve_route(self.route_timeout_ms))
            .map_err(|error| Cause::with_errno(error, "no route to the server"))?;
        self.step("a route", || {
            matches!(*progress.stage.lock(), Stage::HasRoute).then_some(())
        })?;
        Ok(id)
    }

    fn step<R>(&self, what: &'static str, done: impl Fn() -> Option<R>) -> Result<R, Cause> {
        if let Some(reserve) = self.reserve {
            reserve.make_room();
        }
        self.health.wait_for(self.step_timeout_ms.into(), what, || {
            self.sponsor.map_or(Ok(()), Health::check)?;
            Ok(done())
        })
    }
}

enum Answer<T> {
    Accepted(T),
    Stale(Cause),
}

enum Stage<T> {
    Started,
    HasAddress,
    HasRoute,
    /// Empty once the owner has taken it.
    Answered(Option<Answer<T>>),
}

/// Watches one id.
#[pin_data]
struct Progress<T> {
    health: Arc<Health>,
    accepted: fn(&[u8]) -> T,
    rejected: fn(Cause, &[u8]) -> Cause,
    #[pin]
    stage: Mutex<Stage<T>>,
}

impl<T: Unpin> Progress<T> {
    fn take_answer(&self) -> Option<Answer<T>> {
        match &mut *self.stage.lock() {
            Stage::Answered(answer) => answer.take(),
            Stage::Started | Stage::HasAddress | Stage::HasRoute => None,
        }
    }
}

impl<T: Send + Unpin> Watcher for Progress<T> {
    fn event(&self, event: Event<'_>) {
        let mut stage = self.stage.lock();
        let asking = matches!(*stage, Stage::HasRoute);
        *stage = match event {
            Event::AddressResolved => Stage::HasAddress,
            Event::RouteResolved => Stage::HasRoute,
            Event::Established(data) => {
                Stage::Answered(Some(Answer::Accepted((self.accepted)(data))))
            }
            // The server's application has seen nothing, so the other connections are unharmed.
            Event::Rejected(Rejection::Stale, reason) if asking => {
                Stage::Answered(Some(Answer::Stale(Cause::refused(reason))))
            }
            Event::Rejected(Rejection::Application(data), reason) => {
                let cause = (self.rejected)(Cause::refused(reason), data);
                return self.health.fail(cause);
            }
            _ => return self.health.watch(&event),
        };
        drop(stage);
        self.health.bell.ring();
    }
}
