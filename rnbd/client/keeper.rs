// SPDX-License-Identifier: GPL-2.0

//! Looks after a disk's copies: it flushes to be rid of them, and replays them if it must.
//!
//! It is a work item that neither sleeps nor allocates, so no disk waits for another's.

use crate::{
    cache::{Duty, Flush, ServerCache},
    channel::{has_reached_device, Channel, DeviceHandle},
    copies::Line,
    own_io::OwnIo,
    pool::END,
};
use base::{
    prelude::*,
    work::{Next, WorkQueue},
};
use core::ops::Range;

/// A disk that has not been written for so long is flushed.
const IDLE_MS: u64 = 1000;
/// How often it looks whether requests have ended, or the session has room for its own.
const POLL_MS: u64 = 5;
/// How soon it tries again what has not reached the device.
const RETRY_MS: u64 = 500;
/// The most pages that a replay has in flight.
const WINDOW: usize = 32;

/// Dropping it frees the disk's copies. No request of the disk may be in flight then.
pub(crate) struct Keeper {
    stopping: Arc<Atomic<bool>>,
    bell: Arc<Bell>,
}

impl Keeper {
    pub(crate) fn start(queue: &WorkQueue, channel: &Arc<Channel>) -> Result<Self> {
        let stopping = Arc::new(Atomic::new(false), GFP_KERNEL)?;
        let mut work = Work {
            channel: channel.clone(),
            stopping: stopping.clone(),
            io: OwnIo::new(channel)?,
            line: Line::EMPTY,
            sent: None,
            progress: None,
            written: (0, 0),
            pause: (0, 0),
        };
        let bell = channel.cache.alarm.bell.clone();
        queue.serve(bell.clone(), move || work.run())?;
        Ok(Self { stopping, bell })
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        self.stopping.store(true, Relaxed);
        self.bell.ring();
    }
}

/// How far a [`Duty`] has come.
#[derive(Clone, Copy)]
struct Progress {
    generation: u32,
    duty: Duty,
    /// The next page to send. The flush follows the last.
    next: u32,
}

/// What is in flight: a flush, or else copies.
struct Sent {
    generation: u32,
    handle: DeviceHandle,
    flush: Option<Flush>,
}

struct Work {
    channel: Arc<Channel>,
    stopping: Arc<Atomic<bool>>,
    io: OwnIo,
    line: Line,
    sent: Option<Sent>,
    /// While there is any, no page leaves the line.
    progress: Option<Progress>,
    /// The last ticket that was seen, and when it first was.
    written: (u64, u64),
    /// After a failure in this generation, nothing is sent before this time.
    pause: (u32, u64),
}

/// When to run again, unless the bell rings first.
type Wait = Option<u64>;

impl Work {
    fn cache(&self) -> &ServerCache {
        &self.channel.cache
    }

    fn run(&mut self) -> Next {
        let Some(result) = self.io.collect(&self.channel) else {
            self.sweep();
            return Next::Wait(None);
        };
        if let Some(sent) = self.sent.take() {
            self.conclude(&sent, result);
        }
        let ((holds, generation), acknowledged) =
            (self.cache().holds(), self.cache().acknowledged());
        (self.progress).take_if(|progress| progress.generation != generation);
        if self.stopping.load(Relaxed) {
            self.line.sweep(&self.channel.cache.copies, u64::MAX);
            return Next::Done;
        }
        if self.written.0 != acknowledged {
            self.written = (acknowledged, now_ms());
        }
        self.cache().forfeit_if_barred();
        self.sweep();
        let wait = match holds {
            true => self.settle(generation),
            false => self.tend(generation),
        };
        if wait.is_some() || self.sent.is_some() {
            return Next::Wait(wait);
        }
        // Either the next write sees this, or its ticket is seen here.
        let cache = self.cache();
        cache.alarm.asleep.xchg(true, Full);
        let is_behind = cache.acknowledged() != acknowledged
            || (self.progress.is_none() && cache.copies.has_fresh());
        Next::Wait(is_behind.then_some(0))
    }

    fn sweep(&mut self) {
        if self.progress.is_none() {
            let cache = &self.channel.cache;
            let needless = cache.needless();
            self.line.sweep(&cache.copies, needless);
            cache.freed.store(needless, Relaxed);
        }
    }

    fn conclude(&mut self, sent: &Sent, result: Result) {
        let (channel, generation) = (&self.channel, sent.generation);
        let cache = &channel.cache;
        match (result, sent.flush, self.progress) {
            (Ok(()), None, _) => return cache.set_refused(generation, false),
            (Ok(()), Some(flush), None) => cache.flushed(flush),
            (Ok(()), Some(flush), Some(progress)) => cache.done(generation, progress.duty, flush),
            (Err(error), ..) if !has_reached_device(error) => {
                channel.note_refusal(sent.handle, error);
                cache.set_refused(generation, !matches!(error, ECONNABORTED | ECANCELED));
                self.pause = (generation, now_ms() + RETRY_MS);
            }
            (Err(_), Some(flush), _) => cache.flush_failed(flush),
            (Err(_), None, _) => cache.replay_failed(),
        }
        channel.settled.notify_all();
        if self.progress.take().is_some() {
            channel.gate_changed();
        }
    }

    /// Flushes the copies if the pool is filling, the disk is idle, or somebody waits for that.
    fn tend(&mut self, generation: u32) -> Wait {
        let cache = self.cache();
        cache.alarm.crowded.store(false, Relaxed);
        let until_idle = (self.written.1 + IDLE_MS).saturating_sub(now_ms());
        let timer = Some(until_idle).filter(|left| *left != 0);
        if !cache.has_copies() || !cache.is_clear() {
            cache.alarm.hurried.store(false, Relaxed);
            return timer;
        }
        match timer.is_none() || cache.is_crowded() || cache.alarm.hurried.load(Relaxed) {
            true => self.send(generation),
            false => timer,
        }
    }

    /// Does what held requests wait for.
    fn settle(&mut self, generation: u32) -> Wait {
        if self.progress.is_none() {
            // One that is still on its way could yet add a copy, or make one needless.
            if !self.channel.in_flight.is_empty() {
                return Some(POLL_MS);
            }
            let Some(duty) = self.cache().duty(generation) else {
                self.channel.gate_changed();
                return Some(0);
            };
            self.sweep();
            let next = match duty {
                Duty::Replay => self.line.first,
                Duty::Flush => END,
            };
            self.progress = Some(Progress {
                generation,
                duty,
                next,
            });
        }
        self.send(generation)
    }

    /// Sends the next copies of a replay, or else a flush.
    fn send(&mut self, generation: u32) -> Wait {
        let (now, channel) = (now_ms(), &*self.channel);
        if self.pause.0 == generation && now < self.pause.1 {
            return Some(self.pause.1 - now);
        }
        let mut batch = self.io.begin(channel)?;
        // The handle may be of a reopen that changes what is to be done.
        if channel.cache.generation() != generation {
            return Some(0);
        }
        let mut flush = None;
        let sent = match self.progress.as_mut().filter(|it| it.next != END) {
            Some(progress) => replay(&channel.cache, &mut progress.next, |page| batch.write(page)),
            None => {
                flush = Some(channel.cache.begin_flush());
                batch.flush()
            }
        };
        if batch.is_empty() {
            return Some(if sent.is_ok() { 0 } else { POLL_MS });
        }
        self.sent = Some(Sent {
            generation,
            handle: batch.handle,
            flush,
        });
        None
    }
}

/// Has `write` send pages from `next` on, as long as the order of their arrival does not matter.
fn replay(cache: &ServerCache, next: &mut u32, mut write: impl FnMut(u32) -> Result) -> Result {
    let (pool, needless) = (cache.copies.pool.get().ok_or(EIO)?, cache.needless());
    let mut window: [Range<u64>; WINDOW] = Default::default();
    for count in 0..WINDOW {
        let Some(page) = pool.page(*next) else {
            break;
        };
        let place = page.place();
        let overlaps = |sent: &Range<u64>| sent.start < place.end && place.start < sent.end;
        if window.iter().any(overlaps) {
            break;
        }
        if page.ticket.load(Relaxed) > needless {
            write(*next)?;
            window[count] = place;
        }
        *next = pool.after(*next);
    }
    Ok(())
}
