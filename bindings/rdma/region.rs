// SPDX-License-Identifier: GPL-2.0

//! Fast-registration regions, which open memory to a peer.

use crate::{
    direction::Direction,
    dma_buffer::{DmaBuffer, Span},
    domain::ProtectionDomain,
    limits::REGION_PAGE,
    sys,
};
use core::ptr;
use kernel::prelude::*;

const LARGEST_PAGE: u64 = 64 << 10;
/// Where every region begins, as a peer sees it.
const FIRST_ADDRESS: u64 = 1 << 32;

/// Memory that can be the target of an RDMA write, or the source of a read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Remote {
    /// Its first byte's address.
    pub address: u64,
    /// The key that opens it.
    pub key: u32,
}

/// The only handle on a region of a [`ProtectionDomain`].
///
/// # Invariants
///
/// `raw` is live as long as the domain whose serial number is `domain`.
pub(crate) struct Region {
    pub(crate) domain: u64,
    pub(crate) raw: *mut sys::ib_mr,
    /// How the latest registration is reached.
    pub(crate) remote: Remote,
}

// SAFETY: A region may be used from any task and context.
unsafe impl Send for Region {}
// SAFETY: A shared reference reaches only the copies in the handle.
unsafe impl Sync for Region {}

impl Region {
    pub(crate) fn new(domain: &ProtectionDomain, pages: usize) -> Result<Self> {
        let raw = domain.new_region(pages)?;
        // SAFETY: The region was just allocated.
        let key = unsafe { (*raw).rkey };
        Ok(Self {
            domain: domain.serial,
            raw,
            remote: Remote { address: 0, key },
        })
    }

    /// Sets the pages that the next registration opens.
    ///
    /// # Safety
    ///
    /// - The region's domain must be live, and `list` be mapped for its device.
    /// - The region must be invalid, with no registration waiting in a queue.
    #[inline]
    pub(crate) unsafe fn set_pages(&mut self, list: &mut [sys::scatterlist]) -> Result {
        let count = list.len() as c_int;
        let (list, size) = (list.as_mut_ptr(), REGION_PAGE as c_uint);
        // SAFETY: By the caller's promises. The call reads `count` entries and keeps none.
        if unsafe { sys::ib_map_mr_sg(self.raw, list, count, ptr::null_mut(), size) } != count {
            return Err(EINVAL);
        }
        // SAFETY: The region is live, and only this handle uses the field until it is registered.
        let address = unsafe { &mut (*self.raw).iova };
        // A software adapter has put a kernel pointer there. Only the offset in a page matters.
        *address = FIRST_ADDRESS + *address % LARGEST_PAGE;
        self.remote.address = *address;
        Ok(())
    }

    /// Has the next registration open its pages under the key and at the address of `old`.
    ///
    /// # Safety
    ///
    /// As for [`Self::set_pages`], which must have set pages that begin at the same offset.
    pub(crate) unsafe fn repeat(&mut self, old: Remote) {
        // SAFETY: The region is live, and only this handle uses the field until it is registered.
        unsafe { (*self.raw).iova = old.address };
        let before = (old.key as u8).wrapping_sub(1);
        let key = old.key & !0xff | u32::from(before);
        self.remote = Remote { key, ..old };
    }

    /// Moves on to the next of the region's 256 keys.
    #[inline]
    pub(crate) fn next_key(&mut self, domain: &ProtectionDomain) -> Result {
        domain.check(self.domain)?;
        let variant = (self.remote.key as u8).wrapping_add(1);
        self.remote.key = self.remote.key & !0xff | u32::from(variant);
        // SAFETY: The region is live since its domain is, and no other handle exists.
        unsafe { sys::ib_update_fast_reg_key(self.raw, variant) };
        Ok(())
    }
}

/// Fills `list` with mapped `spans`, of which there must be as many.
pub(crate) fn list_spans<'a>(list: &mut [sys::scatterlist], spans: impl Iterator<Item = Span<'a>>) {
    for (entry, span) in list.iter_mut().zip(spans) {
        *entry = sys::scatterlist::default();
        // SAFETY: The entry is initialised, and a buffer is in the linear map.
        unsafe { sys::sg_set_buf(entry, span.as_ptr().cast(), span.len as c_uint) };
        sys::set_dma_range(entry, span.address(), span.len as u32);
    }
    if let Some(last) = list.last_mut() {
        // SAFETY: The entry is initialised.
        unsafe { sys::sg_mark_end(last) };
    }
}

/// A region over one [`DmaBuffer`], through which a peer may write to it.
///
/// It opens with [`SendQueue::register`](crate::SendQueue::register).
pub struct MemoryRegion(pub(crate) Region);

impl MemoryRegion {
    /// Allocates the region, still closed. Sleeps.
    pub fn new(domain: &ProtectionDomain, buffer: &DmaBuffer) -> Result<Self> {
        buffer.check_domain(domain)?;
        if buffer.direction == Direction::Outgoing {
            return Err(EACCES);
        }
        let span = buffer.whole();
        let pages = (span.address() as usize % REGION_PAGE + span.len).div_ceil(REGION_PAGE);
        let mut region = Region::new(domain, pages)?;

        let mut list = [sys::scatterlist::default()];
        list_spans(&mut list, [span].into_iter());
        // SAFETY: The domain is live and has the buffer mapped; the region is new.
        unsafe { region.set_pages(&mut list) }?;
        Ok(Self(region))
    }

    /// How a peer reaches the buffer since the latest registration.
    #[inline]
    pub fn remote(&self) -> Remote {
        self.0.remote
    }
}
