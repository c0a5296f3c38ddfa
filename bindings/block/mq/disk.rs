// SPDX-License-Identifier: GPL-2.0

//! Adding, changing and removing a disk.

use core::ptr::{self, NonNull};

use base::{
    prelude::*,
    sysfs::{Attr, Dir, Link},
};
use kernel::{
    error::{from_err_ptr, to_result},
    static_lock_class,
};

use super::{
    backlog::{Backlog, Waiter},
    names::DiskNames,
    node::Node,
    queue_data::QueueData,
    tag_set::TagSet,
    Driver,
};
use crate::{sys, Limits};

/// The most sectors whose length in bytes a request can hold.
const MAX_REQUEST_SECTORS: u32 = u32::MAX >> 9;

/// What a new [`Disk`] is like.
pub struct DiskConfig {
    /// Its queue's limits.
    pub limits: Limits,
    /// The best size for a request, in bytes.
    pub optimal_io_size: u32,
    /// Every joint between a request's segments is at an address with none of these bits.
    pub virtual_boundary_mask: usize,
    /// Its size in units of 512 bytes.
    pub sectors: u64,
    /// Whether opening it for writing fails with `EPERM`.
    pub read_only: bool,
    /// How many requests it can have at once.
    pub depth: usize,
    /// Its poll queues, which come on top of one queue for each online CPU.
    pub poll_queues: usize,
    /// Where its busy queues wait.
    pub backlog: Arc<Backlog>,
}

impl DiskConfig {
    fn queue_limits(&self) -> Result<sys::queue_limits> {
        let limits = &self.limits;
        // The block layer refuses these too, but with a kernel warning.
        let least = limits.logical_block_size.max(sys::PAGE_SIZE as u32);
        if limits.max_hw_sectors < least >> 9 {
            return Err(EINVAL);
        }
        Ok(sys::queue_limits {
            features: (u32::from(limits.write_cache) * sys::RUST_BLK_FEAT_WRITE_CACHE)
                | (u32::from(limits.fua) * sys::RUST_BLK_FEAT_FUA),
            logical_block_size: limits.logical_block_size,
            physical_block_size: limits.physical_block_size,
            max_hw_sectors: limits.max_hw_sectors.min(MAX_REQUEST_SECTORS),
            max_segments: limits.max_segments,
            max_write_zeroes_sectors: limits.max_write_zeroes_sectors.min(MAX_REQUEST_SECTORS),
            max_secure_erase_sectors: limits.max_secure_erase_sectors,
            max_hw_discard_sectors: limits.max_discard_sectors,
            discard_granularity: limits.discard_granularity,
            discard_alignment: limits.discard_alignment,
            io_opt: self.optimal_io_size,
            virt_boundary_mask: self.virtual_boundary_mask,
            ..Default::default()
        })
    }
}

/// A disk that the system can see. Dropping it removes it, and sleeps until its I/O has ended.
///
/// # Invariants
///
/// `raw` is an owned reference to a gendisk, whose `private_data` is a boxed `Node` and whose
/// queue has `data`. Outside [`Self::add`] it has been added.
pub struct Disk<D: Driver> {
    raw: NonNull<sys::gendisk>,
    data: Pin<KBox<QueueData<D>>>,
    owner: &'static ThisModule,
    added: bool,
    _tag_set: TagSet<D>,
}

// SAFETY: A gendisk and its tag set belong to no task.
unsafe impl<D: Driver> Send for Disk<D> {}

impl<D: Driver> Disk<D> {
    /// Adds a disk with the lowest free index. The scan for partitions does I/O before it returns.
    pub fn add(names: &DiskNames, config: &DiskConfig, driver: Arc<D>) -> Result<Self> {
        let mut limits = config.queue_limits()?;
        let node = Node::new(names.take_index()?, config.read_only, names.owner)?;
        let index = node.index.value;
        let name = CString::try_from_fmt(fmt!("{}{index}", names.name))?;
        let mut disk_name = [0; sys::DISK_NAME_LEN as usize];
        let name = name.to_bytes_with_nul();
        let room = disk_name.get_mut(..name.len()).ok_or(ENAMETOOLONG)?;
        room.copy_from_slice(name);

        let cpu_queues = base::cpu::online();
        let tag_set = TagSet::new(config.depth, cpu_queues, config.poll_queues)?;
        let mut waiters = KVec::new();
        for _ in 0..cpu_queues + config.poll_queues {
            waiters.push(Waiter::new()?, GFP_KERNEL)?;
        }
        let data = QueueData {
            driver,
            backlog: config.backlog.clone(),
            waiters,
            paused: Atomic::new(false),
            cpu_queues,
        };
        let data = KBox::pin(data, GFP_KERNEL)?;

        let queuedata = ptr::from_ref::<QueueData<D>>(&data).cast_mut().cast();
        let class = static_lock_class!().as_ptr();
        // SAFETY: The tag set is allocated, and the disk keeps it and `data` until it is gone.
        let raw = from_err_ptr(unsafe {
            sys::__blk_mq_alloc_disk(tag_set.as_raw(), &mut limits, queuedata, class)
        })?;
        let node = KBox::into_raw(node);
        // SAFETY: Nobody else knows the new gendisk. The node lives as long as it does.
        unsafe {
            (*raw).disk_name = disk_name;
            (*raw).fops = &raw const (*node).operations;
            (*raw).private_data = node.cast();
        }
        // INVARIANT: All was set above.
        let mut this = Self {
            // SAFETY: The allocation returns a gendisk or an error, never null.
            raw: unsafe { NonNull::new_unchecked(raw) },
            data,
            owner: names.owner,
            added: false,
            _tag_set: tag_set,
        };

        // SAFETY: By the type invariant.
        unsafe { sys::set_capacity(raw, config.sectors) };
        // SAFETY: By the type invariant.
        unsafe { sys::set_disk_ro(raw, config.read_only) };
        // SAFETY: The gendisk is complete, and has not been added.
        to_result(unsafe { sys::device_add_disk(ptr::null_mut(), raw, ptr::null_mut()) })?;
        this.added = true;
        Ok(this)
    }

    fn node(&self) -> &Node {
        // SAFETY: By the type invariant.
        unsafe { Node::of(self.raw.as_ptr()) }
    }

    fn kobject(&self) -> *mut sys::kobject {
        // SAFETY: By the type invariant.
        unsafe { sys::disk_kobj(self.raw.as_ptr()) }
    }

    /// Returns the number in the disk's name.
    pub fn index(&self) -> u32 {
        self.node().index.value
    }

    /// Returns a number that changes each time the disk's last user closes it.
    pub fn tenancy(&self) -> u32 {
        self.node().tenancy.load(Relaxed)
    }

    fn with_dir<R>(&self, f: impl FnOnce(&Dir) -> R) -> R {
        // SAFETY: The kobject is live, and only `drop` deletes it, which the borrow holds off.
        f(&unsafe { Dir::borrow(self.kobject(), self.owner) })
    }

    /// Adds a directory to the disk's own in sysfs, like [`Dir::child`].
    pub fn child_dir<T: Send + Sync>(
        &self,
        name: &[u8],
        data: Arc<T>,
        attrs: &'static [Attr<T>],
    ) -> Result<Dir> {
        self.with_dir(|dir| dir.child(name, data, attrs))
    }

    /// Adds a link to the disk's directory in `parent`, like [`Dir::link`].
    pub fn link_from(&self, parent: &Dir, name: &[u8]) -> Result<Link> {
        self.with_dir(|dir| parent.link(name, dir))
    }

    /// Returns the size in units of 512 bytes.
    pub fn sectors(&self) -> u64 {
        // SAFETY: By the type invariant.
        unsafe { sys::get_capacity(self.raw.as_ptr()) }
    }

    /// Sets the size, and sends a `change` uevent if that changes it. Sleeps.
    pub fn resize(&self, sectors: u64) {
        // SAFETY: By the type invariant.
        unsafe { sys::set_capacity_and_notify(self.raw.as_ptr(), sectors) };
    }

    /// Holds writers strictly to the disk's share of dirty pages, as 1 in `bdi/strict_limit` does.
    pub fn limit_dirty_pages(&self) {
        // `bdi_set_strict_limit` is not exported, so this sets the bit itself, as FUSE does.
        //
        // SAFETY: By the type invariant, and a gendisk keeps its `bdi`. The update is atomic, and
        // the only other writer, that sysfs file, changes the same bit at any time.
        unsafe { sys::disk_set_strict_limit(self.raw.as_ptr()) };
    }

    /// Sends an `online` or `offline` uevent. Sleeps.
    pub fn announce(&self, online: bool) {
        let action = match online {
            true => sys::kobject_action_KOBJ_ONLINE,
            false => sys::kobject_action_KOBJ_OFFLINE,
        };
        // SAFETY: By the type invariant, the kobject is live.
        unsafe { sys::kobject_uevent(self.kobject(), action) };
    }

    /// While the disk is paused, requests that are left for [later](super::Request::later) are set
    /// aside. Others still reach the driver.
    pub fn set_paused(&self, paused: bool) {
        if self.data.paused.xchg(paused, Relaxed) && !paused {
            // Either this kick finds a request in line, or whoever put it there sees the flag.
            // SAFETY: A barrier has no conditions.
            unsafe { sys::smp_mb() };
            // SAFETY: By the type invariant, and the queue lives as long as its disk.
            unsafe { sys::blk_mq_kick_requeue_list((*self.raw.as_ptr()).queue) };
        }
    }

    /// Sets whether opening it for writing fails. Those who have it open are not affected. Sleeps.
    pub fn set_read_only(&self, read_only: bool) {
        self.node().read_only.store(read_only, Relaxed);
        // SAFETY: By the type invariant.
        unsafe { sys::set_disk_ro(self.raw.as_ptr(), read_only) };
    }

    /// Undoes [`Self::refuse_opens_if_unused`].
    pub fn allow_opens(&self) {
        self.node().refuses_opens.store(false, Relaxed);
    }

    /// Makes every later open fail with `ENXIO`, unless the disk is open now: then `EBUSY`.
    ///
    /// An open or close that is under way counts as use, since it may be waiting for I/O. `also` is
    /// asked while nobody can open the disk, and its error is returned.
    pub fn refuse_opens_if_unused(&self, also: impl FnOnce() -> Result) -> Result {
        let raw = self.raw.as_ptr();
        // The count of openers is stable only under `open_mutex`, which has no accessor.
        //
        // SAFETY: By the type invariant.
        if !unsafe { sys::disk_trylock_opens(raw) } {
            return Err(EBUSY);
        }
        // SAFETY: By the type invariant.
        let unused = unsafe { sys::disk_openers(raw) } == 0;
        let result = unused.then(also).unwrap_or(Err(EBUSY));
        if result.is_ok() {
            self.node().refuses_opens.store(true, Relaxed);
        }
        // SAFETY: It was locked above.
        unsafe { sys::disk_unlock_opens(raw) };
        result
    }
}

impl<D: Driver> Drop for Disk<D> {
    fn drop(&mut self) {
        let raw = self.raw.as_ptr();
        self.node().refuses_opens.store(true, Relaxed);
        self.set_paused(false);
        // SAFETY: The waiters were used with this backlog only.
        unsafe { self.data.backlog.retire(&self.data.waiters) };

        let node = ptr::from_ref(self.node()).cast_mut();
        if self.added {
            // SAFETY: The gendisk was added, and is deleted only here.
            unsafe { sys::del_gendisk(raw) };
            // A dispatch can still be running after its last request has ended.
            //
            // SAFETY: This function may sleep.
            unsafe { sys::synchronize_rcu_expedited() };
        }
        // SAFETY: The reference is ours.
        unsafe { sys::put_disk(raw) };
        if !self.added {
            // SAFETY: A gendisk that was never added does not call `free_disk`, or use its
            // operations on its way out.
            drop(unsafe { KBox::from_raw(node) });
        }
    }
}
