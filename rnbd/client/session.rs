// SPDX-License-Identifier: GPL-2.0

//! A session and the devices that are mapped on it.

use kernel::{
    prelude::*,
    rbtree::RBTree,
    sync::{new_mutex, Arc, Mutex},
};
use rtrs_client::Transport;

use crate::{device::Device, errands::Errands, proto::name::Name, workers::Signals};

#[pin_data]
pub(crate) struct Session {
    pub(crate) name: Name,
    pub(crate) poll_queues: u32,
    pub(crate) transport: Arc<Transport>,
    pub(crate) signals: Arc<Signals>,
    #[pin]
    pub(crate) errands: Errands,
    /// A name without a device is being mapped.
    #[pin]
    devices: Mutex<RBTree<Name, Option<Arc<Device>>>>,
}

impl Session {
    pub(crate) fn new(
        name: &Name,
        poll_queues: u32,
        transport: &Arc<Transport>,
        signals: Arc<Signals>,
    ) -> Result<Arc<Self>> {
        Arc::pin_init(
            pin_init!(Self {
                name: name.clone(),
                poll_queues,
                transport: transport.clone(),
                errands <- Errands::new(signals.clone()),
                signals,
                devices <- new_mutex!(RBTree::new()),
            }),
            GFP_KERNEL,
        )
    }

    pub(crate) fn get(&self, name: &Name) -> Option<Arc<Device>> {
        self.devices.lock().get(name)?.clone()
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

    /// Frees `name`. Any errand to close it must be queued first, to come before the next open.
    pub(crate) fn remove(&self, name: &Name) {
        let device = self.devices.lock().remove(name);
        drop(device);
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
}
