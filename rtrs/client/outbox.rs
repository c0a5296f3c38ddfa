// SPDX-License-Identifier: GPL-2.0

//! What a connection has to send, and whose turn it is with the send queue.
//!
//! A queue pair sends in order, so whatever is posted waits for all that was posted before. Large
//! writes are therefore held back beyond what keeps the wire busy, and small requests pass them.

use crate::{
    by_mail::Mailer,
    link_state::LinkState,
    request::{Class, Step},
};
use base::prelude::*;
use rdma::{DmaBuffer, SendQueue};
use rtrs::{proto::imm::Imm, Cause, Fifo, Health, SEND_DEPTH};

/// The bytes of large writes that may be on their way: 80 µs of a wire of 100 Gbit/s.
const WINDOW: usize = 1 << 20;

pub(crate) struct Outbox {
    /// By [`Class`], the ids that wait for their next step. Each is there at most once.
    waiting: [Fifo<u16>; 3],
    /// Whether a large write goes next, or something light.
    bulk_next: bool,
    /// For each large write on its way, the work requests up to its last, and its length.
    sending: Fifo<(u64, usize)>,
    sending_bytes: usize,
    /// Extension: a fence that waits to be sent.
    pub(crate) fence: Option<DmaBuffer>,
    pub(crate) mailer: Option<Mailer>,
}

impl Outbox {
    pub(crate) fn new(depth: usize, mailer: Option<Mailer>) -> Result<Self> {
        Ok(Self {
            waiting: [Fifo::new(depth)?, Fifo::new(depth)?, Fifo::new(depth)?],
            bulk_next: false,
            sending: Fifo::new(SEND_DEPTH)?,
            sending_bytes: 0,
            fence: None,
            mailer,
        })
    }

    #[inline]
    pub(crate) fn list(&mut self, class: Class) -> &mut Fifo<u16> {
        &mut self.waiting[class as usize]
    }

    /// Sends all that can be sent.
    #[inline(always)]
    pub(crate) fn pump(
        &mut self,
        link: &LinkState,
        health: &Health,
        queue: &mut SendQueue<'_>,
    ) -> Result<(), Cause> {
        let mail = (self.mailer.as_ref()).is_some_and(|mailer| !mailer.mailbox.is_idle());
        if mail || self.fence.is_some() || !self.list(Class::Mail).is_empty() {
            self.pump_mail(link, health, queue)?;
        }
        if !self.list(Class::Light).is_empty() || !self.list(Class::Bulk).is_empty() {
            self.pump_chunks(link, health, queue)?;
        }
        Ok(())
    }

    fn pump_mail(
        &mut self,
        link: &LinkState,
        health: &Health,
        queue: &mut SendQueue<'_>,
    ) -> Result<(), Cause> {
        if let Some(fence) = self.fence.take_if(|_| queue.room() != 0) {
            queue.send(fence.whole(), Some(Imm::Fence.encode()))?;
        }
        // A batch takes one entry of the queue, and goes first or it might never get that.
        while self.step(Class::Mail, link, health, queue)? {}
        if let Some(mailer) = &mut self.mailer {
            let coming = mailer.unanswered;
            (mailer.mailbox).flush(queue, coming.saturating_sub(1), Some(coming))?;
        }
        Ok(())
    }

    fn pump_chunks(
        &mut self,
        link: &LinkState,
        health: &Health,
        queue: &mut SendQueue<'_>,
    ) -> Result<(), Cause> {
        while let Some((_, len)) = self
            .sending
            .front()
            .filter(|(end, _)| *end <= queue.retired())
        {
            self.sending.pop();
            self.sending_bytes -= len;
        }
        loop {
            let light = !self.list(Class::Light).is_empty();
            let bulk = !self.list(Class::Bulk).is_empty() && self.sending_bytes < WINDOW;
            if !light && !bulk {
                return Ok(());
            }
            // One that finds no room keeps its turn.
            self.bulk_next = bulk && (self.bulk_next || !light);
            let class = if self.bulk_next {
                Class::Bulk
            } else {
                Class::Light
            };
            if !self.step(class, link, health, queue)? {
                return Ok(());
            }
            self.bulk_next = !self.bulk_next;
        }
    }

    /// Has the first request of `class` take its step. Returns false if there is none, or no room.
    #[inline(always)]
    fn step(
        &mut self,
        class: Class,
        link: &LinkState,
        health: &Health,
        queue: &mut SendQueue<'_>,
    ) -> Result<bool, Cause> {
        let Some(id) = self.list(class).front() else {
            return Ok(false);
        };
        let (mut slot, terms) = (
            link.slot(id.into())?.lock(),
            (link.terms.geometry, &link.sink),
        );
        match slot.advance(id, terms, queue, self.mailer.as_mut())? {
            Step::NoRoom => return Ok(false),
            Step::Taken if class == Class::Bulk => {
                let len = slot.chunk.data.payload_len().unwrap_or(0);
                self.sending.push((queue.added(), len))?;
                self.sending_bytes += len;
            }
            Step::Taken => (),
            Step::NoChunk => {
                link.permits.want_chunk(id.into());
                health.bell.ring();
            }
            Step::Dropped => {
                drop(slot);
                link.free(id, Err(ECANCELED));
            }
        }
        self.list(class).pop();
        Ok(true)
    }
}
