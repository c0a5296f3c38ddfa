// SPDX-License-Identifier: GPL-2.0

//! The requests that a disk makes of its own accord, past blk-mq, which may be holding its users'.

use crate::{
    channel::{Channel, DeviceHandle},
    pool::{LazyPool, Page, END},
    proto::io::{flag, Io, Operation, SECTOR_SIZE},
};
use base::{
    pages::Pages,
    payload::{PagesOwner, Payload},
    prelude::*,
};
use rtrs_client::{Direction, Queue, Share};

const QUEUE: Queue = Queue::Cpu(0);

/// Stands behind every request of a batch.
struct Owner {
    pool: Arc<LazyPool>,
    /// The page that the next payload gets.
    lending: Atomic<u32>,
    pending: Atomic<u32>,
    /// The first error of the batch as a positive errno, or zero.
    errno: Atomic<i32>,
    bell: Arc<Bell>,
}

impl Owner {
    fn page(&self) -> Option<&Page> {
        self.pool.get()?.page(self.lending.load(Relaxed))
    }
}

/// What RTRS hands back is completed with this, which no server can send.
const NOT_SENT: Error = ERESTARTSYS;

impl PagesOwner for Owner {
    fn pages(&self) -> Option<&Pages> {
        self.page().map(|page| &*page.data)
    }

    fn most(&self) -> usize {
        self.page().map_or(0, |page| bytes_of(page) as usize)
    }

    fn completed(&self, result: Result) {
        if let Some(error) = result.err().filter(|error| *error != NOT_SENT) {
            let _ = self.errno.cmpxchg(0, -error.to_errno(), Relaxed);
        }
        if self.pending.fetch_sub(1, Full) == 1 && result != Err(NOT_SENT) {
            self.bell.ring();
        }
    }
}

fn bytes_of(page: &Page) -> u32 {
    let place = page.place();
    (place.end - place.start) as u32 * SECTOR_SIZE
}

/// Has one batch in flight at a time, and rings the keeper's bell at its end.
pub(crate) struct OwnIo {
    owner: Arc<Owner>,
    /// How many of the disk's requests in flight are the batch's.
    counted: usize,
}

impl OwnIo {
    pub(crate) fn new(channel: &Channel) -> Result<Self> {
        let owner = Owner {
            pool: channel.cache.copies.pool.clone(),
            lending: Atomic::new(END),
            pending: Atomic::new(0),
            errno: Atomic::new(0),
            bell: channel.cache.alarm.bell.clone(),
        };
        let owner = Arc::new(owner, GFP_KERNEL)?;
        Ok(Self { owner, counted: 0 })
    }

    /// Begins a batch, unless the disk is disconnected.
    pub(crate) fn begin<'a>(&'a mut self, channel: &'a Channel) -> Option<Batch<'a>> {
        let share = channel.in_flight.begin();
        let Some(handle) = channel.handle() else {
            channel.in_flight.end();
            return None;
        };
        Some(Batch {
            io: self,
            channel,
            handle,
            share,
        })
    }

    /// The result of the last batch, unless that is still in flight.
    pub(crate) fn collect(&mut self, channel: &Channel) -> Option<Result> {
        if self.owner.pending.load(Acquire) != 0 {
            return None;
        }
        (0..core::mem::take(&mut self.counted)).for_each(|_| channel.in_flight.end());
        Some(match self.owner.errno.xchg(0, Relaxed) {
            0 => Ok(()),
            errno => Err(base::errno(errno)),
        })
    }
}

/// Itself counts as a request in flight. Dropping it sends what it has taken.
pub(crate) struct Batch<'a> {
    io: &'a mut OwnIo,
    channel: &'a Channel,
    pub(crate) handle: DeviceHandle,
    share: Share,
}

impl Batch<'_> {
    pub(crate) fn is_empty(&self) -> bool {
        self.io.counted == 0
    }

    /// Writes the copy in the pool's page `index`. An error means that it was not taken.
    pub(crate) fn write(&mut self, index: u32) -> Result {
        self.io.owner.lending.store(index, Relaxed);
        let page = self.io.owner.page().ok_or(EINVAL)?;
        let io = Io {
            device: self.handle.device,
            operation: Operation::Write,
            flags: flag::SYNC,
            sector: page.place().start,
            bytes: bytes_of(page),
            priority: 0,
        };
        self.submit(&io, Direction::Write)
    }

    pub(crate) fn flush(&mut self) -> Result {
        self.io.owner.lending.store(END, Relaxed);
        self.submit(&Io::flush(self.handle.device), Direction::Read)
    }

    fn submit(&mut self, io: &Io, direction: Direction) -> Result {
        let (Channel { transport, .. }, owner) = (self.channel, &self.io.owner);
        owner.pending.fetch_add(1, Full);
        let (sender, message) = ((self.handle.epoch, self.share), io.encode());
        let payload = Payload::from_pages(owner.clone());
        let sent = transport.submit(sender, QUEUE, direction, &message, payload, true);
        if let Err((refusal, payload)) = sent {
            payload.complete(Err(NOT_SENT));
            return Err(refusal.into());
        }
        self.share = self.channel.in_flight.begin();
        self.io.counted += 1;
        Ok(())
    }
}

impl Drop for Batch<'_> {
    fn drop(&mut self) {
        self.channel.transport.commit(QUEUE);
        self.channel.in_flight.end();
        // The last of them may have ended while one that was then handed back still counted.
        if !self.is_empty() && self.io.owner.pending.load(Acquire) == 0 {
            self.io.owner.bell.ring();
        }
    }
}
