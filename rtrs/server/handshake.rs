// SPDX-License-Identifier: GPL-2.0

//! Turns a link whose connections are up into one that serves requests.

use crate::{
    conn::Conn,
    directory::Directory,
    limits,
    link::{Link, Ready},
    params,
    path::BARRED,
    session::Session,
    slot::Slot,
    sysfs::PathDirs,
};
use base::linux::{prelude::*, sync::Arc};
use base::{text::Escaped, time::now_ms};
use rdma::{Direction, DmaBuffer, MemoryRegion, ProtectionDomain, QueuePair, SendQueue};
use rtrs::{
    proto::{info, io::Descriptor, mailbox, Millis},
    Cause, Inbox, Mailbox,
};

/// The pause between tries to allocate a chunk.
const STARVED_PAUSE: Millis = 100;

/// How long the client may take to get to the handshake, and each step of it.
pub(crate) fn timeout() -> Millis {
    params::handshake_timeout_ms.get().into()
}

/// A link's memory and the means to open it to the client.
pub(crate) struct Stock<'a> {
    link: &'a Arc<Link>,
    domain: &'a ProtectionDomain,
    queue_pairs: &'a [Arc<QueuePair<Conn>>],
    /// How many chunks the client has.
    pub(crate) chunks: usize,
    /// Memory for the next chunk. The domain would keep it even if it were dropped.
    spare: Option<DmaBuffer>,
    /// Since when there has been no memory for the next chunk.
    starved_at: Option<Millis>,
    /// When to try again. The client can ring the bell, and must not set the pace of reclaim.
    retry_at: Millis,
}

impl<'a> Stock<'a> {
    pub(crate) fn new(
        link: &'a Arc<Link>,
        domain: &'a ProtectionDomain,
        queue_pairs: &'a [Arc<QueuePair<Conn>>],
    ) -> Self {
        Self {
            link,
            domain,
            queue_pairs,
            chunks: 0,
            spare: None,
            starved_at: None,
            retry_at: 0,
        }
    }

    /// Answers the info request in `bytes`. `dirs` gets the link's directory, and `told` the
    /// session once its handler has taken the link.
    pub(crate) fn shake_hands(
        &mut self,
        directory: &Directory,
        bytes: &[u8],
        dirs: &mut Option<PathDirs>,
        told: &mut Option<Arc<Session>>,
    ) -> Result<(), Cause> {
        let link = self.link;
        let request = info::Request::decode(bytes, link.mailboxes())?;
        let (session, made) =
            link.health
                .wait_for(timeout(), "an earlier path to close", || {
                    directory.enrol(link, request.name, |parent| PathDirs::new(parent, link))
                })?;
        *dirs = Some(made);
        (session.handler.path_up(link.path.clone())).map_err(|error| match error == EACCES {
            true => BARRED,
            false => error.into(),
        })?;
        *told = Some(session.clone());
        self.make_ready(session)?;

        let chunks = limits::first_chunks(&link.terms);
        let len = info::REPLY_LEN + (chunks + link.mailboxes()) * Descriptor::LEN;
        let reply = DmaBuffer::new(self.domain, len, Direction::Outgoing)?;
        reply.whole().write(&info::Reply::encode(chunks as u16))?;
        let mut places = (info::REPLY_LEN..len).step_by(Descriptor::LEN);
        let mut append = |descriptor: Descriptor| {
            (reply.at(places.next().ok_or(ERANGE)?, Descriptor::LEN)?).write(&descriptor.encode())
        };

        while self.chunks < chunks {
            let chunk = self.allocate_chunk()?;
            append(self.add_chunk(chunk, false)?)?;
        }
        for (queue_pair, theirs) in self
            .queue_pairs
            .iter()
            .skip(1)
            .zip(request.mailboxes.iter())
        {
            let mut inbox = Inbox::new(self.domain, mailbox::size_for(link.mailboxes()))?;
            let mailbox = Mailbox::new(self.domain, &inbox, &theirs)?;
            append(self.post(1, |queue| inbox.open(queue))?)?;
            queue_pair.with(|_, state| state.mailbox = Some(mailbox));
            queue_pair.handler().inbox.populate(inbox.buffer);
        }
        // It follows the registrations on the same queue, so the keys work when it arrives.
        self.post(1, |queue| queue.send(reply.whole(), None))
    }

    fn make_ready(&self, session: Arc<Session>) -> Result {
        let (terms, depth) = (&self.link.terms, self.link.depth());
        let buffers = if terms.new_keys || terms.features.mailbox {
            depth
        } else {
            0
        };
        let buffers =
            DmaBuffer::many(self.domain, buffers, mailbox::MAX_DATA, Direction::Outgoing)?;
        let mut buffers = buffers.into_iter();
        let mut slots = KVVec::with_capacity(depth, GFP_KERNEL)?;
        for note in DmaBuffer::many(self.domain, depth, Descriptor::LEN, Direction::Outgoing)? {
            slots.push(Slot::new(buffers.next(), note)?, GFP_KERNEL)?;
        }
        self.link.ready.populate(Ready::new(session, slots)?);
        Ok(())
    }

    /// Grants the next chunk, or pauses if there is no memory for it yet.
    ///
    /// Closing the path at once would fail I/O over a shortage that reclaim soon ends.
    pub(crate) fn grow(&mut self) -> Result<(), Cause> {
        let pause = self.retry_at.saturating_sub(now_ms());
        if pause > 0 {
            self.link.health.bell.wait(Some(pause));
            return Ok(());
        }
        match self.allocate_chunk() {
            Err(error) if error == ENOMEM => self.starve(),
            chunk => {
                self.starved_at = None;
                self.add_chunk(chunk?, true).map(drop)
            }
        }
    }

    fn starve(&mut self) -> Result<(), Cause> {
        let (link, now) = (self.link, now_ms());
        if self.starved_at.is_none() {
            let name = Escaped(&link.ready()?.session.name);
            base::warn_limited!("{}: path {} waits for memory\n", name, link.ends);
        }
        if now.saturating_sub(*self.starved_at.get_or_insert(now)) >= timeout() {
            return Err(Cause::new(ENOMEM, "no memory for another chunk"));
        }
        self.retry_at = now.saturating_add(STARVED_PAUSE);
        Ok(())
    }

    /// Allocates the next chunk, still closed.
    fn allocate_chunk(&mut self) -> Result<(DmaBuffer, MemoryRegion)> {
        let size = self.link.terms.geometry.chunk_size() as usize;
        let window = match self.spare.take() {
            Some(window) => window,
            None => DmaBuffer::new(self.domain, size, Direction::Both)?,
        };
        match MemoryRegion::new(self.domain, &window) {
            Ok(exposure) => Ok((window, exposure)),
            Err(error) => {
                self.spare = Some(window);
                Err(error)
            }
        }
    }

    /// Opens `chunk` as the next one. With `grant`, tells the client so.
    fn add_chunk(
        &mut self,
        chunk: (DmaBuffer, MemoryRegion),
        grant: bool,
    ) -> Result<Descriptor, Cause> {
        let id = self.chunks as u16;
        let slot = self.link.ready()?.slot(id)?;
        let mut chunk = Some(chunk);
        let descriptor = self.post(2, |queue| {
            let descriptor = slot.open_chunk(queue, chunk.take().ok_or(EINVAL)?)?;
            if grant {
                slot.grant(queue, id, &descriptor)?;
            }
            Ok(descriptor)
        })?;
        self.chunks += 1;
        Ok(descriptor)
    }

    fn post<T>(
        &self,
        room: usize,
        post: impl FnMut(&mut SendQueue<'_>) -> Result<T>,
    ) -> Result<T, Cause> {
        let admin = self.queue_pairs.first().ok_or(EINVAL)?;
        self.link.health.post(admin, room, timeout(), post)
    }
}
