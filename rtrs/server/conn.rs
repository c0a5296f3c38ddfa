// SPDX-License-Identifier: GPL-2.0

//! Where a connection meets the session's handler.
//!
//! A [`Conn`] holds the [`SessionHandler`], which takes a [`Request`], which holds the connection
//! that answers it.

use crate::{
    link::{Link, Path},
    outbox::{Activity, Job, Outbox},
    slot::{Arrival, RequestTable, Via},
    trace,
};
use base::{prelude::*, scatter::Scatter};
use rdma::{DmaBuffer, QueuePair};
use rtrs::proto::{address::Address, io::Direction};

/// Serves one session.
pub trait SessionHandler: Send + Sync {
    /// A request has arrived. `message` is a private copy.
    ///
    /// Runs in process context, on several CPUs at once. A request that the client made by `call`
    /// has a task to itself, and may sleep for long. Any other holds up its connection meanwhile.
    fn request(&self, request: Request, message: &[u8]);

    /// Must call `deliver`, which passes a run of requests to [`SessionHandler::request`].
    fn batch(&self, deliver: &mut dyn FnMut()) {
        deliver();
    }

    /// Whether a `client` at that address may begin another link. If not, it gets `EACCES`.
    ///
    /// May sleep. The session may be closing meanwhile, or have just closed.
    fn admits(&self, _client: Address) -> bool {
        true
    }

    /// A link is shaking hands, and has brought no request yet. An error closes it. May sleep.
    fn path_up(&self, _path: Path) -> Result {
        Ok(())
    }

    /// A link whose [`SessionHandler::path_up`] succeeded brings no more requests. May sleep.
    ///
    /// Some of them may still be unanswered, and the path's next link may be up already.
    fn path_down(&self, _path: &Path) {}

    /// The last link is down, though some requests may still be unanswered. The session's name is
    /// free for another once this returns. May sleep.
    fn closed(&self);
}

/// What a link has from its handshake on.
pub(crate) struct Established {
    pub(crate) table: RequestTable,
    pub(crate) handler: Arc<dyn SessionHandler>,
}

/// One connection of a link. `receive` handles its completions.
pub(crate) struct Conn {
    pub(crate) link: Arc<Link>,
    pub(crate) cid: u16,
    /// The handshake travels over the connections, so they exist before it.
    pub(crate) established: SetOnce<Arc<Established>>,
    /// Extension: the ring that the client writes requests to.
    pub(crate) inbox: SetOnce<DmaBuffer>,
    pub(crate) activity: Activity,
}

impl Conn {
    pub(crate) fn new(link: Arc<Link>, cid: u16) -> Self {
        Self {
            link,
            cid,
            established: SetOnce::new(),
            inbox: SetOnce::new(),
            activity: Activity {
                serving: Atomic::new(0),
                delivering: Atomic::new(false),
            },
        }
    }

    /// Changes the outbox, and then sends all that can be sent.
    #[inline]
    pub(crate) fn drive(qp: &QueuePair<Self>, table: &RequestTable, f: impl FnOnce(&mut Outbox)) {
        let Self { link, activity, .. } = qp.handler();
        qp.with(|queue, outbox| {
            f(outbox);
            link.health.require(outbox.pump(queue, (table, activity)));
        });
    }

    /// Does `job` now, or as soon as there is room.
    #[inline]
    pub(crate) fn enqueue(qp: &QueuePair<Self>, table: &RequestTable, job: Job) {
        let Self { link, activity, .. } = qp.handler();
        qp.with(|queue, outbox| {
            let begun = outbox.begin(queue, (table, activity), job, &link.send_queue_waits);
            link.health.require(begun);
        });
    }
}

/// A client's request. Dropping it answers `EIO`.
pub struct Request {
    /// Taken by the answer.
    queue_pair: Option<Arc<QueuePair<Conn>>>,
    id: u16,
    direction: Direction,
    by_mail: bool,
    /// Where the data is, unless in the slot's private buffer.
    chunk: Option<Arc<Scatter>>,
    data_len: u32,
}

impl Request {
    #[inline]
    pub(crate) fn new(
        queue_pair: Arc<QueuePair<Conn>>,
        arrival: &Arrival,
        chunk: Option<Arc<Scatter>>,
    ) -> Self {
        Self {
            queue_pair: Some(queue_pair),
            id: arrival.id,
            direction: arrival.direction,
            by_mail: matches!(arrival.via, Via::Mailbox),
            chunk,
            data_len: arrival.data_len,
        }
    }

    /// A number below the queue depth that no other unanswered request of its lane has.
    ///
    /// It may be in use again as soon as [`Request::respond`] has begun.
    #[inline]
    pub fn id(&self) -> usize {
        self.id.into()
    }

    /// The [lane](Path::lane) of its link.
    #[inline]
    pub fn lane(&self) -> usize {
        (self.queue_pair.as_ref()).map_or(0, |qp| qp.handler().link.lane.load(Relaxed))
    }

    /// Which way the data goes.
    #[inline]
    pub fn direction(&self) -> Direction {
        self.direction
    }

    /// The length of the data. A successful read sends all of it.
    #[inline]
    pub fn data_len(&self) -> usize {
        self.data_len as usize
    }

    /// The memory that holds the data and its offset there, a multiple of 4096, if there is any.
    ///
    /// A read's buffer starts out with zeros or with earlier data of the same client.
    #[inline]
    pub fn data(&self) -> Option<(&Arc<Scatter>, usize)> {
        if self.data_len == 0 || self.chunk.is_some() {
            return self
                .chunk
                .as_ref()
                .filter(|_| self.data_len != 0)
                .map(|chunk| (chunk, 0));
        }
        let established = self.queue_pair.as_ref()?.handler().established.as_ref()?;
        let private = established.table.slot(self.id).ok()?.private().ok()?;
        Some((&private.memory, private.buffer.whole().pages().1))
    }

    /// The client's address on the path that brought the request.
    #[inline]
    pub fn peer(&self) -> Address {
        let queue_pair = self.queue_pair.as_ref();
        queue_pair.map_or(Address::V4([0; 4]), |qp| qp.handler().link.ends.client)
    }

    /// The link that brought the request.
    pub fn path(&self) -> Path {
        match &self.queue_pair {
            Some(queue_pair) => Path(queue_pair.handler().link.clone()),
            None => unreachable!("only the end of a request takes its queue pair"),
        }
    }

    /// Whether [`Path::bar`] has closed that link.
    #[inline]
    pub fn is_barred(&self) -> bool {
        (self.queue_pair.as_ref()).is_some_and(|qp| qp.handler().link.barred.load(Acquire))
    }

    /// Ends the request without a reply, so that the client sends it again on another path.
    ///
    /// Bars the link if it is not barred yet. Any context; never sleeps.
    pub fn abandon(mut self) {
        self.end(|queue_pair, table, id| {
            let conn = queue_pair.handler();
            conn.link.bar();
            table.session.leave(id, &conn.link);
            conn.activity.serving.fetch_sub(1, Full);
            conn.link.health.bell.ring();
        });
    }

    /// Answers. Any context; never sleeps.
    #[inline]
    pub fn respond(mut self, result: Result) {
        self.answer(result);
    }

    fn answer(&mut self, result: Result) {
        let errno = result.map_or_else(|error| -error.to_errno() as u16, |()| 0);
        let (direction, by_mail, reply) = (self.direction, self.by_mail, Some(errno));
        self.end(|queue_pair, table, id| {
            let conn = queue_pair.handler();
            trace::reply(&table.session, &conn.link, id, direction, errno);
            table.session.leave(id, &conn.link);
            let last = conn.activity.serving.fetch_sub(1, Full) == 1;
            Conn::enqueue(queue_pair, table, Job { id, reply, by_mail });
            if last && conn.link.health.has_failed() {
                conn.link.health.bell.ring();
            }
        });
    }

    #[inline(always)]
    fn end(&mut self, how: impl FnOnce(&QueuePair<Conn>, &RequestTable, u16)) {
        // The link's owner waits for a grace period after the last answer. So the reference that
        // is dropped here is never the last, and the module is not unloaded under this code.
        let _grace = rcu::read_lock();
        if let Some(queue_pair) = self.queue_pair.take() {
            if let Some(established) = queue_pair.handler().established.as_ref() {
                how(&queue_pair, &established.table, self.id);
            }
        }
    }
}

impl Drop for Request {
    #[inline]
    fn drop(&mut self) {
        if self.queue_pair.is_some() {
            self.answer(Err(EIO));
        }
    }
}
