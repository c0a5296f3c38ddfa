// SPDX-License-Identifier: GPL-2.0

//! Lends somebody else's pages to an adapter, without a copy.

use crate::{
    adapter::Gaps,
    direction::Direction,
    dma_buffer::{DmaBuffer, Span},
    domain::{ProtectionDomain, Quiet},
    edges::Edges,
    limits::REGION_PAGE,
    queue_pair::{Completion, Handler},
    receive::Revocation,
    region::{list_spans, Region, Remote},
    send::SendQueue,
    send_ring::{Position, Tag},
    sys,
};
use base::{
    payload::{PageList, Payload, Segment},
    prelude::*,
};
use core::mem;

/// Neighbours are joined only up to about this size, since bounce buffers take at most 256 KiB.
const MAX_JOINED: usize = 128 << 10;

/// What the adapter can still do with the payload.
#[derive(Clone, Copy)]
enum Hold {
    /// Nothing: no work request names it.
    None,
    /// Use it until this work request has completed.
    Until(Position),
    /// Write to it, or read what is outgoing, by a key that this work request registers.
    Open(Position),
}

struct Mapping {
    direction: Direction,
    /// The entries of the list before and after mapping, which may merge some.
    entries: usize,
    mapped: usize,
    hold: Hold,
}

/// Holds one [`Payload`] at a time while an adapter reads or writes it.
///
/// Dropping one whose payload is mapped leaks the payload, since it may still be in use.
///
/// # Invariants
///
/// With a `mapping` that has entries, there is a payload, and `list` describes it and is mapped that
/// way for the region's domain: through the `edges` and trimmed, if there are any. One without
/// entries stands for a [diversion](DmaPayload::divert).
/// Unless its hold says otherwise, the region is invalid and in no queue.
pub struct DmaPayload {
    region: Region,
    list: KVec<sys::scatterlist>,
    edges: Option<KBox<Edges>>,
    payload: Option<Payload>,
    mapping: Option<Mapping>,
}

// SAFETY: The list holds only addresses of its own pages and the payload's, which is `Send`.
unsafe impl Send for DmaPayload {}

impl DmaPayload {
    /// Makes room for payloads of up to `max_len` bytes with no gap between 4 KiB pages. Sleeps.
    pub fn new(domain: &ProtectionDomain, max_len: usize) -> Result<Self> {
        let pages = max_len.div_ceil(REGION_PAGE) + 1;
        let region = Region::new(domain, pages)?;
        let list = KVec::from_elem(sys::scatterlist::default(), pages, GFP_KERNEL)?;
        let needs_edges = domain.adapter.gaps == Gaps::MustBeAvoided;
        Ok(Self {
            region,
            list,
            edges: needs_edges.then(Edges::new).transpose()?,
            payload: None,
            mapping: None,
        })
    }

    /// Takes `payload` and maps it, or hands it back. Never sleeps.
    ///
    /// `ENOMEM` means that the device is short of DMA addresses for now.
    #[inline]
    pub fn load(
        &mut self,
        domain: &ProtectionDomain,
        payload: Payload,
        direction: Direction,
    ) -> Result<(), (Error, Payload)> {
        match self.map(domain, &payload, direction) {
            Ok(()) => {
                self.payload = Some(payload);
                Ok(())
            }
            Err(error) => Err((error, payload)),
        }
    }

    fn map(
        &mut self,
        domain: &ProtectionDomain,
        payload: &Payload,
        direction: Direction,
    ) -> Result {
        domain.check(self.region.domain)?;
        if self.mapping.is_some() {
            return Err(EBUSY);
        }
        if direction != Direction::Outgoing && !payload.is_writable() {
            return Err(EACCES);
        }
        let entries = self.describe(payload)?;
        let (list, count) = (self.list.as_mut_ptr(), entries as c_int);
        // SAFETY: The entries describe the payload and its edges, which are kept until they are unmapped.
        let mapped = unsafe { sys::ib_dma_map_sg(domain.device(), list, count, direction.raw()) };
        if mapped <= 0 {
            return Err(ENOMEM);
        }
        domain.count_payload(1);
        if let Some(edges) = &mut self.edges {
            edges.trim(&mut self.list[..mapped as usize]);
        }
        self.mapping = Some(Mapping {
            direction,
            entries,
            mapped: mapped as usize,
            hold: Hold::None,
        });
        if direction != Direction::Outgoing {
            // SAFETY: The domain is live and the list mapped. By the invariant the region is idle.
            let set = unsafe { self.region.set_pages(&mut self.list[..mapped as usize]) };
            if set.is_err() {
                // SAFETY: This is the region's domain, and nothing has been posted.
                unsafe { self.unmap(domain) };
            }
            return set;
        }
        Ok(())
    }

    /// Fills the list, and returns how many entries that took.
    fn describe(&mut self, payload: &Payload) -> Result<usize> {
        if payload.is_empty() || u32::try_from(payload.len()).is_err() {
            return Err(EINVAL);
        }
        let entries = if let Some(edges) = &mut self.edges {
            edges.copy_in(payload)?;
            Self::list_segments(&mut self.list, |f| edges.segments(payload, f))
        } else if let Some(pages) = payload.page_list() {
            // SAFETY: It is that of a payload of this length.
            unsafe { self.list_pages(pages, payload.len()) }
        } else {
            Self::list_segments(&mut self.list, |f| payload.segments(f))
        };
        let last = self.list.get_mut(entries.wrapping_sub(1)).ok_or(EINVAL)?;
        // SAFETY: The entry is initialised.
        unsafe { sys::sg_mark_end(last) };
        Ok(entries)
    }

    /// Gives each page an entry, while there are any, and returns how many are needed.
    ///
    /// # Safety
    ///
    /// `list` must be that of a live payload of `len` bytes, which is not zero.
    unsafe fn list_pages(&mut self, list: PageList, mut len: usize) -> usize {
        let PageList { pages, mut offset } = list;
        let count = (offset + len).div_ceil(PAGE_SIZE);
        for (n, entry) in self.list.iter_mut().take(count).enumerate() {
            let part = len.min(PAGE_SIZE - offset);
            // The last mapping has left flags in it.
            *entry = sys::scatterlist::default();
            // SAFETY: The entry is initialised, and the payload touches `count` pages.
            unsafe { sys::sg_set_page(entry, *pages.add(n), part as c_uint, offset as c_uint) };
            (offset, len) = (0, len - part);
        }
        count
    }

    /// The same for the `segments` of a payload or its edges, of which neighbours share an entry.
    fn list_segments(
        list: &mut [sys::scatterlist],
        segments: impl FnOnce(&mut dyn FnMut(Segment)),
    ) -> usize {
        let (mut entries, mut joined) = (0, 0);
        let mut end = core::ptr::null_mut();
        segments(&mut |segment| {
            let may_end = joined >= MAX_JOINED && end as usize % REGION_PAGE == 0;
            if entries != 0 && segment.address == end && !may_end {
                if let Some(last) = list.get_mut(entries - 1) {
                    last.length += segment.len as c_uint;
                }
            } else {
                if let Some(entry) = list.get_mut(entries) {
                    *entry = sys::scatterlist::default();
                    // SAFETY: The entry is initialised, and the segment is in the linear map.
                    unsafe {
                        sys::sg_set_buf(entry, segment.address.cast(), segment.len as c_uint)
                    };
                }
                (entries, joined) = (entries + 1, 0);
            }
            joined += segment.len;
            end = segment.address.wrapping_add(segment.len);
        });
        entries
    }

    /// The size of the payload, if there is one.
    #[inline]
    pub fn payload_len(&self) -> Option<usize> {
        self.payload.as_ref().map(Payload::len)
    }

    /// The most work requests that [`DmaPayload::write`] takes on `queue`.
    #[inline]
    pub fn write_cost(&self, queue: &SendQueue<'_>) -> usize {
        let pieces = self.mapping.as_ref().map_or(0, |mapping| mapping.mapped);
        (pieces + 1).div_ceil(queue.max_segments().max(1))
    }

    /// Writes the payload and then `trailer` to `target`, and announces them with `immediate`.
    ///
    /// The payload can be unloaded once `tag` has been reported.
    pub fn write(
        &mut self,
        queue: &mut SendQueue<'_>,
        trailer: Span<'_>,
        target: Remote,
        immediate: u32,
        tag: Tag,
    ) -> Result {
        queue.domain().check(self.region.domain)?;
        let cost = self.write_cost(queue);
        let mapping = self.mapping.as_mut().ok_or(ENODATA)?;
        if !matches!(mapping.hold, Hold::None) || mapping.direction == Direction::Incoming {
            return Err(EBUSY);
        }
        if queue.room() < cost {
            return Err(ENOSPC);
        }
        let trailer = queue.source(trailer)?;
        let pieces = self.list[..mapping.mapped].iter().map(sys::dma_range);
        // SAFETY: There is room. The pieces are mapped in the queue's domain, and the hold keeps
        // them so until the last of the work requests has completed.
        let last = unsafe { queue.gather(pieces, trailer, target, immediate, tag) };
        mapping.hold = Hold::Until(last);
        Ok(())
    }

    /// Opens the payload to the peer's writes, with one work request.
    #[inline]
    pub fn open(&mut self, queue: &mut SendQueue<'_>) -> Result<Remote> {
        let mapping = self.mapping.as_mut().ok_or(ENODATA)?;
        if !matches!(mapping.hold, Hold::None) || mapping.direction == Direction::Outgoing {
            return Err(EBUSY);
        }
        // SAFETY: The region's pages are the payload's, which the hold keeps until the key has
        // been invalidated.
        let opened = unsafe { queue.register_region(&mut self.region, mapping.direction) }?;
        mapping.hold = Hold::Open(opened);
        Ok(self.region.remote)
    }

    /// Opens an outgoing payload to the peer's reads, with one work request.
    #[inline]
    pub fn share(&mut self, queue: &mut SendQueue<'_>) -> Result<Remote> {
        queue.domain().check(self.region.domain)?;
        let mapping = self.mapping.as_mut().ok_or(ENODATA)?;
        if !matches!(mapping.hold, Hold::None) || mapping.direction != Direction::Outgoing {
            return Err(EBUSY);
        }
        // SAFETY: The domain is live and the list mapped. By the invariant the region is idle.
        unsafe { self.region.set_pages(&mut self.list[..mapping.mapped]) }?;
        // SAFETY: The region's pages are the payload's, which the hold keeps until the key has
        // been invalidated.
        let opened = unsafe { queue.register_region(&mut self.region, Direction::Outgoing) }?;
        mapping.hold = Hold::Open(opened);
        Ok(self.region.remote)
    }

    /// Whether the peer has a key to the payload, whose invalidation has not been posted.
    #[inline]
    pub fn is_open(&self) -> bool {
        (self.mapping.as_ref()).is_some_and(|mapping| matches!(mapping.hold, Hold::Open(_)))
    }

    /// Invalidates the key, with one work request on the queue that opened it.
    ///
    /// The payload can be unloaded once `tag` has been reported.
    pub fn close(&mut self, queue: &mut SendQueue<'_>, tag: Tag) -> Result {
        let mapping = self.mapping.as_mut().ok_or(ENODATA)?;
        match mapping.hold {
            // On another queue, the invalidation could overtake the registration.
            Hold::Open(opened) if queue.ring.holds(opened) => {
                mapping.hold = Hold::Until(queue.invalidate_region(&self.region, tag)?);
                Ok(())
            }
            Hold::None | Hold::Until(_) | Hold::Open(_) => Err(EINVAL),
        }
    }

    /// Gives the payload back, if `completion` shows that the adapter has let go of it.
    pub fn unload<H: Handler>(&mut self, completion: &Completion<'_, H>) -> Option<Payload> {
        let domain = completion.domain();
        let free = match self.mapping.as_ref()?.hold {
            Hold::None => true,
            Hold::Until(last) => completion.has_passed(last),
            Hold::Open(_) => false,
        };
        if !free || domain.check(self.region.domain).is_err() {
            return None;
        }
        // SAFETY: Both conditions were just checked.
        unsafe { self.unmap(domain) };
        self.payload.take()
    }

    /// Like [`DmaPayload::unload`], with what `queue` has retired as the proof.
    pub fn unload_sent(&mut self, queue: &SendQueue<'_>) -> Option<Payload> {
        let mapping = self.mapping.as_mut()?;
        if matches!(mapping.hold, Hold::Until(last) if queue.ring.has_passed(last)) {
            mapping.hold = Hold::None;
        }
        self.unload_unused(queue.domain())
    }

    /// Whether it holds nothing, and its key opens nothing.
    pub fn is_idle(&self) -> bool {
        self.mapping.is_none()
    }

    /// Opens the last key again, with one work request, so that a late write of up to `len` bytes
    /// does not break the connection. All of that goes to the first 4 KiB of `sink`.
    ///
    /// It must be idle, and is so again after [`DmaPayload::close`] and [`DmaPayload::unload`].
    pub fn divert(&mut self, queue: &mut SendQueue<'_>, sink: &DmaBuffer, len: usize) -> Result {
        queue.domain().check(self.region.domain)?;
        sink.check_domain(queue.domain())?;
        if self.mapping.is_some() || sink.direction == Direction::Outgoing {
            return Err(EBUSY);
        }
        let old = self.region.remote;
        let offset = old.address as usize % REGION_PAGE;
        let (first, page) = (sink.span(offset..REGION_PAGE)?, sink.at(0, REGION_PAGE)?);
        let pages = offset.saturating_add(len).div_ceil(REGION_PAGE);
        let list = self.list.get_mut(..pages).ok_or(EINVAL)?;
        list_spans(list, (0..).map(|n| if n == 0 { first } else { page }));
        // SAFETY: The domain is live and has the sink mapped. By the invariant the region is idle.
        unsafe { self.region.set_pages(list) }?;
        // SAFETY: As above, and the pages begin at the offset that the old ones had.
        unsafe { self.region.repeat(old) };
        // SAFETY: The region's pages are a DMA buffer's, which the domain keeps as long as it.
        let opened = unsafe { queue.register_region(&mut self.region, Direction::Incoming) }?;
        self.mapping = Some(Mapping {
            direction: Direction::Incoming,
            entries: 0,
            mapped: 0,
            hold: Hold::Open(opened),
        });
        Ok(())
    }

    /// Gives back a payload that no work request has named.
    pub fn unload_unused(&mut self, domain: &ProtectionDomain) -> Option<Payload> {
        let unused = matches!(self.mapping.as_ref()?.hold, Hold::None);
        if !unused || domain.check(self.region.domain).is_err() {
            return None;
        }
        // SAFETY: Both conditions were just checked.
        unsafe { self.unmap(domain) };
        self.payload.take()
    }

    /// Whether `revocation` is of the key under which the payload is open.
    #[inline]
    pub fn is_revoked_by(&self, revocation: &Revocation<'_>) -> bool {
        // A diversion has no payload, and repeats a key that may have been revoked before.
        (revocation.domain, revocation.key) == (self.region.domain, self.region.remote.key)
            && self.is_open()
            && self.payload.is_some()
    }

    /// Gives the payload back, if it [is revoked by](DmaPayload::is_revoked_by) `revocation` and
    /// `domain` has never had a second queue pair.
    #[inline]
    pub fn unload_revoked(
        &mut self,
        domain: &ProtectionDomain,
        revocation: Revocation<'_>,
    ) -> Option<Payload> {
        let is_own = domain.check(revocation.domain).is_ok() && domain.has_one_queue_pair();
        if !is_own || !self.is_revoked_by(&revocation) {
            return None;
        }
        // SAFETY:
        // - This is the region's domain.
        // - The revocation is of the latest registration, which the adapter has then carried out,
        //   since it checks keys. The key cannot have come round: each of the 256 steps waits for a
        //   completion of the only queue pair, and those that are new come after this message.
        // - No other work request names the payload.
        unsafe { self.unmap(domain) };
        self.payload.take()
    }

    /// Gives the payload back after its connections have been closed.
    pub fn reclaim(&mut self, quiet: &Quiet<'_>) -> Option<Payload> {
        quiet.0.check(self.region.domain).ok()?;
        // SAFETY: This is the region's domain. A key works only through its queue pairs, and none
        // of them runs or ever will, so the region's state no longer matters either.
        unsafe { self.unmap(quiet.0) };
        // The region may still be valid, so it must not be given new pages.
        self.region.domain = 0;
        self.payload.take()
    }

    /// # Safety
    ///
    /// `domain` must be the region's, and the adapter must have let go of the payload.
    #[inline]
    unsafe fn unmap(&mut self, domain: &ProtectionDomain) {
        if let Some(mapping) = self.mapping.take().filter(|mapping| mapping.entries != 0) {
            if let Some(edges) = &self.edges {
                edges.untrim(&mut self.list[..mapping.mapped]);
            }
            let (list, count) = (self.list.as_mut_ptr(), mapping.entries as c_int);
            // SAFETY: By the invariant, these entries were mapped for this device in this way.
            unsafe { sys::ib_dma_unmap_sg(domain.device(), list, count, mapping.direction.raw()) };
            domain.count_payload(-1);
            if let (Some(edges), Some(payload)) = (&self.edges, &mut self.payload) {
                if mapping.direction != Direction::Outgoing {
                    // Cannot fail: the same parts were copied in, and `map` found them writable.
                    let _ = edges.copy_out(payload);
                }
            }
        }
    }
}

impl Drop for DmaPayload {
    fn drop(&mut self) {
        if self.payload.is_some() {
            pr_crit!("BUG: a payload is leaked because an adapter may still use it\n");
            mem::forget((self.payload.take(), self.edges.take()));
        }
    }
}
