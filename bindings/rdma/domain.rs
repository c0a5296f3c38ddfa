// SPDX-License-Identifier: GPL-2.0

//! Protection domains, and the device references, mappings and regions that they own.

use crate::{
    adapter::{Adapter, Gaps},
    direction::Direction,
    limits::Limits,
    sys,
};
use base::{pages::Pages, prelude::*};
use kernel::error::from_err_ptr;

/// In [`ProtectionDomain::active`]: no queue pair is active, and none can be added.
const SEALED: usize = usize::MAX;

/// A number that nothing else has been given, to match handles with what they came from.
pub(crate) fn serial() -> u64 {
    static NEXT: Atomic<u64> = Atomic::new(1);
    NEXT.fetch_add(1, Relaxed)
}

/// A counted reference to a device. The device's removal waits for it.
struct Device(*mut sys::ib_device);

impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: This is the reference that `ProtectionDomain::new` took.
        unsafe { sys::ib_device_put(self.0) };
    }
}

struct Pd(*mut sys::ib_pd);

impl Drop for Pd {
    fn drop(&mut self) {
        // SAFETY: The domain is ours. `ProtectionDomain` has freed its regions, and each queue pair
        // holds a reference to that until it is destroyed.
        unsafe { sys::ib_dealloc_pd(self.0) };
    }
}

struct Mapping {
    pages: Arc<Pages>,
    address: u64,
    direction: Direction,
}

impl Mapping {
    /// # Safety
    ///
    /// It must have been made for `device`, which must be done with it.
    unsafe fn undo(self, device: *mut sys::ib_device) {
        let (len, direction) = (self.pages.len(), self.direction.raw());
        // SAFETY: By the caller's promise.
        unsafe { sys::ib_dma_unmap_single(device, self.address, len, direction) };
    }
}

#[derive(Default)]
struct Owned {
    mappings: KVVec<Mapping>,
    regions: KVVec<*mut sys::ib_mr>,
}

/// A protection domain on one port of a device.
///
/// What is mapped or allocated in it stays until it is dropped, but for an
/// [`OpenBuffer`](crate::OpenBuffer) that is freed. Dropping it sleeps, so the last reference
/// belongs with the owner of its connections.
#[pin_data(PinnedDrop)]
pub struct ProtectionDomain {
    // Dropped in this order.
    pd: Pd,
    device: Device,
    pub(crate) serial: u64,
    port: u32,
    pub(crate) local_key: u32,
    pub(crate) adapter: Adapter,
    /// The queue pairs that have ever been made in it.
    made: Atomic<u64>,
    /// The queue pairs that may touch memory, or [`SEALED`].
    active: Atomic<usize>,
    /// The payloads that are mapped. Only debug builds count them.
    payloads: Atomic<isize>,
    #[pin]
    owned: Mutex<Owned>,
}

// SAFETY: Verbs objects may be used and freed by any task; the lists are behind a mutex.
unsafe impl Send for ProtectionDomain {}
// SAFETY: As above.
unsafe impl Sync for ProtectionDomain {}

/// Proof that no queue pair of a domain touches memory, now or later.
pub struct Quiet<'a>(pub(crate) &'a ProtectionDomain);

impl ProtectionDomain {
    /// A new domain on the device and port of `id`. Sleeps.
    ///
    /// # Safety
    ///
    /// `id` must be live and bound to a device.
    pub unsafe fn new(id: *mut sys::rdma_cm_id) -> Result<Arc<Self>> {
        // SAFETY: The caller vouches for `id`, which keeps its device allocated.
        let (raw, port) = unsafe { ((*id).device, (*id).port_num) };
        // SAFETY: As above.
        if !unsafe { sys::ib_device_try_get(raw) } {
            return Err(ENODEV);
        }
        let device = Device(raw);

        // SAFETY: The device is registered, and an id that is bound to one has a port of it.
        let adapter = unsafe { Adapter::new(raw, port) };

        // SAFETY: The device is registered, and the name is static.
        let pd = unsafe { sys::__ib_alloc_pd(raw, 0, c"rdma_rust_verbs".as_char_ptr()) };
        let pd = Pd(from_err_ptr(pd)?);
        // SAFETY: The domain was just allocated.
        let local_key = unsafe { (*pd.0).local_dma_lkey };
        let domain = pin_init!(Self {
            pd,
            device,
            serial: serial(),
            port,
            local_key,
            adapter,
            made: Atomic::new(0),
            active: Atomic::new(0),
            payloads: Atomic::new(0),
            owned <- new_mutex!(Owned::default()),
        });
        Arc::pin_init(domain, GFP_KERNEL)
    }

    /// What the device can do.
    pub fn limits(&self) -> &Limits {
        &self.adapter.limits
    }

    /// The device's name, padded with zeros.
    pub fn device_name(&self) -> [u8; 64] {
        // SAFETY: The device is registered. A rename can tear the copy, which is only shown.
        unsafe { (&raw const (*self.device()).name).read_volatile() }
    }

    /// The number of the port.
    pub fn port(&self) -> u32 {
        self.port
    }

    /// Ends the domain's use. Fails with `EBUSY` unless all of its connections are closed.
    pub fn quiesce(&self) -> Result<Quiet<'_>> {
        match self.active.cmpxchg(0, SEALED, Full) {
            Ok(_) | Err(SEALED) => Ok(Quiet(self)),
            Err(_) => Err(EBUSY),
        }
    }

    /// Counts a new queue pair.
    pub(crate) fn activate(&self) -> Result {
        self.made.add(1, Relaxed);
        let mut count = self.active.load(Relaxed);
        while count != SEALED {
            match self.active.cmpxchg(count, count + 1, Full) {
                Ok(_) => return Ok(()),
                Err(now) => count = now,
            }
        }
        Err(ESHUTDOWN)
    }

    /// Whether no more than one queue pair has ever been made in it.
    #[inline]
    pub(crate) fn has_one_queue_pair(&self) -> bool {
        self.made.load(Relaxed) <= 1
    }

    /// A queue pair that was counted touches memory no more.
    pub(crate) fn deactivate(&self) {
        self.active.fetch_sub(1, Full);
    }

    /// A payload has been mapped (1) or unmapped (-1).
    #[inline]
    pub(crate) fn count_payload(&self, change: isize) {
        if cfg!(debug_assertions) {
            let mapped = self.payloads.fetch_add(change, Relaxed) + change;
            debug_assert!(mapped >= 0, "a payload is unmapped twice");
        }
    }

    /// The device, which stays registered as long as the domain lives.
    #[inline]
    pub fn device(&self) -> *mut sys::ib_device {
        self.device.0
    }

    /// The C structure.
    pub fn pd(&self) -> *mut sys::ib_pd {
        self.pd.0
    }

    /// Checks that a handle with that `serial` came from this domain, and so is still backed.
    #[inline]
    pub(crate) fn check(&self, serial: u64) -> Result {
        match serial == self.serial {
            true => Ok(()),
            false => Err(EXDEV),
        }
    }

    /// Maps `pages`, and keeps them for the rest of the domain's life.
    pub(crate) fn map(&self, pages: &Arc<Pages>, direction: Direction) -> Result<u64> {
        let mut owned = self.owned.lock();
        owned.mappings.reserve(1, GFP_KERNEL)?;
        let (start, len) = (pages.as_ptr().cast(), pages.len());
        // SAFETY: The pages are contiguous, in the linear map, and kept until they are unmapped.
        let address = unsafe { sys::ib_dma_map_single(self.device(), start, len, direction.raw()) };
        // SAFETY: The address came from this device.
        if unsafe { sys::ib_dma_mapping_error(self.device(), address) } != 0 {
            return Err(ENOMEM);
        }
        let mapping = Mapping {
            pages: pages.clone(),
            address,
            direction,
        };
        // Cannot fail, since there is room.
        owned.mappings.push(mapping, GFP_KERNEL)?;
        Ok(address)
    }

    /// Allocates a fast-registration region that lasts for the rest of the domain's life.
    pub(crate) fn new_region(&self, pages: usize) -> Result<*mut sys::ib_mr> {
        // Every proof that an adapter has let go of a region's pages rests on this.
        self.adapter.check_keys()?;
        if pages == 0 || pages > self.limits().region_pages {
            return Err(E2BIG);
        }
        let mut owned = self.owned.lock();
        owned.regions.reserve(1, GFP_KERNEL)?;
        let kind = match self.adapter.gaps {
            Gaps::Allowed => sys::ib_mr_type_IB_MR_TYPE_SG_GAPS,
            Gaps::Refused | Gaps::MustBeAvoided => sys::ib_mr_type_IB_MR_TYPE_MEM_REG,
        };
        // SAFETY: The domain is live.
        let region = from_err_ptr(unsafe { sys::ib_alloc_mr(self.pd(), kind, pages as u32) })?;
        // Cannot fail, since there is room.
        owned.regions.push(region, GFP_KERNEL)?;
        Ok(region)
    }

    /// Undoes [`Self::map`], if `pages` are mapped.
    ///
    /// # Safety
    ///
    /// No handle, region or work request may name them any more.
    pub(crate) unsafe fn unmap(&self, pages: &Arc<Pages>) {
        let mappings = &mut self.owned.lock().mappings;
        let place = (mappings.iter()).rposition(|mapping| Arc::ptr_eq(&mapping.pages, pages));
        if let Some(mapping) = place.and_then(|place| mappings.remove(place).ok()) {
            // SAFETY: It is this domain's, and by the caller's promise nothing uses it.
            unsafe { mapping.undo(self.device()) };
        }
    }

    /// Undoes [`Self::new_region`]. Afterwards its keys open nothing.
    ///
    /// # Safety
    ///
    /// No handle or work request may name `region` any more.
    pub(crate) unsafe fn free_region(&self, region: *mut sys::ib_mr) {
        let regions = &mut self.owned.lock().regions;
        let place = regions.iter().rposition(|own| *own == region);
        if place.is_some_and(|place| regions.remove(place).is_ok()) {
            // SAFETY: It was this domain's, and by the caller's promise nothing uses it.
            unsafe { sys::ib_dereg_mr_user(region, core::ptr::null_mut()) };
        }
    }
}

#[pinned_drop]
impl PinnedDrop for ProtectionDomain {
    fn drop(self: Pin<&mut Self>) {
        debug_assert_eq!(self.payloads.load(Relaxed), 0, "payloads stay mapped");
        let owned = core::mem::take(&mut *self.owned.lock());
        for region in owned.regions {
            // SAFETY: The region is ours and no queue pair is left. Its handles are only used
            // together with this domain.
            unsafe { sys::ib_dereg_mr_user(region, core::ptr::null_mut()) };
        }
        for mapping in owned.mappings {
            // SAFETY: It is this domain's, and neither a queue pair nor a region is left.
            unsafe { mapping.undo(self.device()) };
        }
    }
}
