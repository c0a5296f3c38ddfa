// SPDX-License-Identifier: GPL-2.0

//! A session and the devices that are mapped on it.

use block::mq::{TagSet, TagSetConfig};
use kernel::{
    prelude::*,
    rbtree::RBTree,
    sync::{new_mutex, Arc, Mutex},
};
use rtrs_client::Transport;

use crate::{
    channel::Channel,
    control::Control,
    device::Device,
    proto::{access::AccessMode, name::Name},
    workers::Signals,
};

#[pin_data]
pub(crate) struct Session {
    pub(crate) name: Name,
    pub(crate) poll_queues: u32,
    pub(crate) transport: Arc<Transport>,
    pub(crate) tag_set: Arc<TagSet<Channel>>,
    pub(crate) signals: Arc<Signals>,
    #[pin]
    pub(crate) control: Control,
    /// A name without a device is being mapped.
    #[pin]
    devices: Mutex<RBTree<Name, Option<Arc<Device>>>>,
    /// Names that have no disk here, but that the server may still hold open.
    #[pin]
    orphans: Mutex<KVec<Name>>,
}

impl Session {
    pub(crate) fn new(
        name: &Name,
        poll_queues: u32,
        transport: &Arc<Transport>,
        signals: Arc<Signals>,
    ) -> Result<Arc<Self>> {
        let tag_set = TagSet::new(TagSetConfig {
            depth: transport.limits().queue_depth,
            poll_queues: poll_queues as usize,
            backlog: signals.backlog.clone(),
        })?;
        Arc::pin_init(
            pin_init!(Self {
                name: name.clone(),
                poll_queues,
                transport: transport.clone(),
                tag_set,
                signals,
                control <- Control::new(transport.clone()),
                devices <- new_mutex!(RBTree::new()),
                orphans <- new_mutex!(KVec::new()),
            }),
            GFP_KERNEL,
        )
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
        devices.try_create_and_insert(name.clone(), None, GFP_KERNEL)?;
        Ok(())
    }

    /// Puts `device` under its reserved name, where the workers see it.
    pub(crate) fn insert(&self, device: &Arc<Device>) {
        if let Some(place) = self.devices.lock().get_mut(&device.name) {
            *place = Some(device.clone());
        }
    }

    /// Frees `name`. With `orphan`, the server is told later, since it may hold the device open.
    pub(crate) fn remove(&self, name: &Name, orphan: bool) {
        let device = self.devices.lock().remove(name);
        drop(device);
        if !orphan {
            return;
        }
        let mut orphans = self.orphans.lock();
        // Without memory, the device stays open on the server until the session ends.
        if !orphans.contains(name) && orphans.push(name.clone(), GFP_KERNEL).is_ok() {
            self.signals.reopen.ring();
        }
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
            match cursor.current() {
                (name, Some(device)) if Some(name) != previous => return Some(device.clone()),
                _ => cursor = cursor.move_next()?,
            }
        }
    }

    /// Makes the server close the orphans, for as long as it can be reached.
    pub(crate) fn close_orphans(&self) -> Result {
        while !self.orphans.lock().is_empty() {
            let mut turn = self.control.turn()?;
            let Some(name) = self.orphans.lock().last().cloned() else {
                break;
            };
            if !self.has(&name) {
                // Only an open tells the id. For a name that is open, the mode does not matter.
                let result = turn
                    .open(&name, AccessMode::ReadOnly)
                    .and_then(|opened| turn.close(opened.route()));
                if result == Err(ECONNABORTED) {
                    return result;
                }
            }
            self.orphans.lock().retain(|orphan| *orphan != name);
        }
        Ok(())
    }
}
