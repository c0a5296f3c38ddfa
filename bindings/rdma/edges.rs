// SPDX-License-Identifier: GPL-2.0

//! Whole pages that stand in for the two ends of a payload.
//!
//! A bounce buffer does not keep the offset of its memory in a page, and only one of a page or more
//! begins at a page's start. A payload that begins or ends within a page therefore has gaps once it
//! is mapped, which most adapters' regions cannot take. Mapping the rest of those two pages along
//! would expose what belongs to others, so the two ends are copied.

use crate::sys;
use base::{
    pages::Pages,
    payload::{Payload, Segment},
};
use kernel::{page::PAGE_SIZE, prelude::*, sync::Arc};

pub(crate) struct Edges {
    /// The payload's first `head_len` bytes are at the end of this page.
    head: Arc<Pages>,
    head_len: usize,
    /// Its last `tail_len` bytes are at the start of this one.
    tail: Arc<Pages>,
    tail_len: usize,
    /// The first and the last entry of the mapped list, as they were before [`Edges::trim`].
    untrimmed: [sys::scatterlist; 2],
}

impl Edges {
    /// Sleeps.
    pub(crate) fn new() -> Result<KBox<Self>> {
        let this = Self {
            head: Pages::new(PAGE_SIZE)?,
            head_len: 0,
            tail: Pages::new(PAGE_SIZE)?,
            tail_len: 0,
            untrimmed: Default::default(),
        };
        Ok(KBox::new(this, GFP_KERNEL)?)
    }

    /// Copies the ends of `payload`, also of one that is to be written: a peer may leave some out.
    #[cold]
    pub(crate) fn copy_in(&mut self, payload: &Payload) -> Result {
        let (mut start, len) = (None, payload.len());
        payload.segments(&mut |segment| start = start.or(Some(segment.address as usize)));
        let in_first_page = PAGE_SIZE - start.unwrap_or(0) % PAGE_SIZE;
        (self.head_len, self.tail_len) = match len <= in_first_page {
            true => (0, 0),
            false => (in_first_page % PAGE_SIZE, (len - in_first_page) % PAGE_SIZE),
        };
        payload.copy_part_to(0..self.head_len, &self.head, PAGE_SIZE - self.head_len)?;
        payload.copy_part_to(len - self.tail_len..len, &self.tail, 0)
    }

    /// Calls `f` with each segment to map in place of `payload`, which has been copied in.
    #[cold]
    pub(crate) fn segments(&self, payload: &Payload, f: &mut dyn FnMut(Segment)) {
        let whole = |page: &Pages| Segment {
            address: page.as_ptr(),
            len: PAGE_SIZE,
        };
        if self.head_len != 0 {
            f(whole(&self.head));
        }
        payload.segments_in(self.head_len..payload.len() - self.tail_len, f);
        if self.tail_len != 0 {
            f(whole(&self.tail));
        }
    }

    /// Cuts the `mapped` list of those segments down to the payload's bytes.
    #[cold]
    pub(crate) fn trim(&mut self, mapped: &mut [sys::scatterlist]) {
        let spare = |len| ((PAGE_SIZE - len) % PAGE_SIZE) as u32;
        if let (Some(first), Some(last)) = (mapped.first(), mapped.last()) {
            self.untrimmed = [*first, *last];
        }
        if let Some(first) = mapped.first_mut() {
            let ((address, len), spare) = (sys::dma_range(first), spare(self.head_len));
            sys::set_dma_range(first, address + u64::from(spare), len - spare);
        }
        if let Some(last) = mapped.last_mut() {
            let (address, len) = sys::dma_range(last);
            sys::set_dma_range(last, address, len - spare(self.tail_len));
        }
    }

    /// Undoes [`Edges::trim`], so that the list can be unmapped.
    #[cold]
    pub(crate) fn untrim(&self, mapped: &mut [sys::scatterlist]) {
        match mapped {
            [] => (),
            [only] => *only = self.untrimmed[0],
            [first, .., last] => [*first, *last] = self.untrimmed,
        }
    }

    /// Copies the ends back to the `payload` that was copied in, once it has been unmapped.
    #[cold]
    pub(crate) fn copy_out(&self, payload: &mut Payload) -> Result {
        let len = payload.len();
        payload.copy_part_from(0..self.head_len, &self.head, PAGE_SIZE - self.head_len)?;
        payload.copy_part_from(len - self.tail_len..len, &self.tail, 0)
    }
}
