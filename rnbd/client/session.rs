// SPDX-License-Identifier: GPL-2.0

//! A session and the devices that are mapped on it.

use crate::{
    admin_queue::{AdminQueue, CloseReservation},
    channel::{Channel, DeviceHandle},
    device::Device,
    in_flight::ABANDON_POLL_MS,
    proto::name::Name,
    wakeups::Wakeups,
};
use base::{prelude::*, sync::Promise, thread::Caller};
use core::num::NonZeroU32;
use rtrs_client::Transport;

/// How often a map that reads its disk is checked for a fatal signal.
const SCAN_POLL_MS: u64 = 250;

struct Entry {
    /// `None` while it is being mapped.
    device: Option<Arc<Device>>,
    /// That of its disk, from when it may have requests.
    share: Option<NonZeroU32>,
    close: CloseReservation,
}

#[pin_data]
pub(crate) struct Session {
    pub(crate) name: Name,
    pub(crate) poll_queues: u32,
    pub(crate) transport: Arc<Transport>,
    pub(crate) wakeups: Arc<Wakeups>,
    #[pin]
    pub(crate) admin_queue: AdminQueue,
    #[pin]
    devices: Mutex<RBTree<Name, Entry>>,
    /// The maps that are in [`Session::scanning`].
    #[pin]
    scans: Mutex<KVec<(Arc<Channel>, Caller)>>,
}

impl Session {
    pub(crate) fn new(
        name: &Name,
        poll_queues: u32,
        transport: &Arc<Transport>,
        wakeups: Arc<Wakeups>,
    ) -> Result<Arc<Self>> {
        let this = pin_init!(Self {
            name: name.clone(),
            poll_queues,
            transport: transport.clone(),
            admin_queue <- AdminQueue::new(wakeups.clone()),
            wakeups,
            devices <- new_mutex!(RBTree::new()),
            scans <- new_mutex!(KVec::new()),
        });
        Arc::pin_init(this, GFP_KERNEL)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.devices.lock().keys().next().is_none()
    }

    pub(crate) fn has(&self, name: &Name) -> bool {
        self.devices.lock().get(name).is_some()
    }

    /// Takes `name` for a device that is about to be mapped.
    pub(crate) fn reserve(&self, name: &Name) -> Result {
        let mut devices = self.devices.lock();
        if devices.get(name).is_some() {
            return Err(EEXIST);
        }
        let entry = Entry {
            device: None,
            share: None,
            close: CloseReservation::new()?,
        };
        devices.try_create_and_insert(name.clone(), entry, GFP_KERNEL)?;
        Ok(())
    }

    /// Runs `add`, which reads the new disk of `name` for partitions, where no signal wakes it.
    ///
    /// After a fatal one, those reads are made to fail and the result is `EINTR`.
    pub(crate) fn scanning<T>(
        &self,
        name: &Name,
        channel: &Arc<Channel>,
        add: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        if let Some(entry) = self.devices.lock().get_mut(name) {
            entry.share = Some(channel.in_flight.share);
        }
        (self.scans.lock()).push((channel.clone(), Caller::current()), GFP_KERNEL)?;
        self.wakeups.admin.ring();
        let added = add();
        (self.scans.lock()).retain(|(other, _)| !Arc::ptr_eq(other, channel));
        channel.handle().ok_or(EINTR).and(added)
    }

    /// Fails the reads of the maps that have been killed, and returns how soon to do so again.
    pub(crate) fn watch_scans(&self) -> Option<u64> {
        let watch = |(channel, caller): &(Arc<Channel>, Caller)| {
            if !caller.is_killed() {
                return SCAN_POLL_MS;
            }
            channel.disconnect();
            channel.in_flight.abandon();
            ABANDON_POLL_MS
        };
        self.scans.lock().iter().map(watch).min()
    }

    /// Puts `device` under its reserved name, where the workers see it.
    pub(crate) fn insert(&self, device: &Arc<Device>) {
        if let Some(entry) = self.devices.lock().get_mut(&device.name) {
            entry.device = Some(device.clone());
        }
    }

    /// Frees `name`, which the server has not opened.
    pub(crate) fn remove(&self, name: &Name) {
        self.devices.lock().remove(name);
    }

    /// Frees `name`, and has the server close it: see [`AdminQueue::close`]. It allocates nothing.
    pub(crate) fn close(
        &self,
        name: &Name,
        handle: Option<DeviceHandle>,
    ) -> Result<Arc<Promise<()>>> {
        let mut devices = self.devices.lock();
        let Entry {
            device,
            share,
            close,
        } = devices.remove(name).ok_or(ENODEV)?;
        // Under the lock, to come before the next open of that name.
        let answer = self.admin_queue.close(name, (handle, share), close);
        drop(devices);
        drop(device);
        answer
    }

    /// Calls `f` for each device, with no lock held. It allocates nothing, as I/O may be stalled.
    pub(crate) fn for_each_device(&self, mut f: impl FnMut(&Device)) {
        let mut previous = None;
        while let Some(device) = self.device_after(previous.as_deref()) {
            f(&device);
            previous = Some(device);
        }
    }

    fn device_after(&self, previous: Option<&Device>) -> Option<Arc<Device>> {
        let previous = previous.map(|device| &device.name);
        let mut devices = self.devices.lock();
        let mut cursor = match previous {
            Some(name) => devices.cursor_lower_bound_mut(name)?,
            None => devices.cursor_front_mut()?,
        };
        loop {
            let (name, Entry { device, .. }) = cursor.current();
            if device.is_some() && Some(name) != previous {
                return device.clone();
            }
            cursor = cursor.move_next()?;
        }
    }
}
