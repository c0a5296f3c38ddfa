// SPDX-License-Identifier: GPL-2.0

//! The devices that any session has open, as sysfs shows them.

use crate::{proto::name::Name, refused::Refused};
use base::{
    prelude::*,
    sysfs::{Attr, Dir, Link},
};
use block::device::{BlockDevice, Number};

/// `ctl/devices/<name>`. The fields are in the order of their removal.
struct DeviceDir {
    users: usize,
    sessions: Dir,
    _block_dev: Link,
    _dir: Dir,
}

#[pin_data]
pub(crate) struct DeviceDirs {
    #[pin]
    dirs: Mutex<RBTree<Number, DeviceDir>>,
    /// `ctl/devices`.
    dir: Dir,
}

impl DeviceDirs {
    pub(crate) fn new(dir: Dir) -> Result<Arc<Self>> {
        let this = pin_init!(Self {
            dirs <- new_mutex!(RBTree::new()),
            dir,
        });
        Arc::pin_init(this, GFP_KERNEL)
    }

    /// Gives `session` a directory of `files` among the users of `device`.
    pub(crate) fn join<T: Send + Sync>(
        self: &Arc<Self>,
        device: &BlockDevice,
        session: &Name,
        data: Arc<T>,
        files: &'static [Attr<T>],
    ) -> Result<ExportDir, Refused> {
        let number = device.number();
        let mut dirs = self.dirs.lock();
        if dirs.get(&number).is_none() {
            dirs.try_create_and_insert(number, self.new_dir(device)?, GFP_KERNEL)?;
        }
        let entry = dirs.get_mut(&number).ok_or(ENODEV)?;
        let dir = entry.sessions.child(session.as_bytes(), data, files);
        if dir.is_ok() {
            entry.users += 1;
        } else if entry.users == 0 {
            dirs.remove(&number);
        }
        let dir = dir.map_err(|error| match error {
            EEXIST => Refused::new(error, "the session has it open by another name"),
            _ => error.into(),
        })?;
        Ok(ExportDir {
            dir: Some(dir),
            dirs: self.clone(),
            number,
        })
    }

    /// How many sessions have `device` open.
    pub(crate) fn users(&self, device: &BlockDevice) -> usize {
        let dirs = self.dirs.lock();
        dirs.get(&device.number()).map_or(0, |entry| entry.users)
    }

    fn new_dir(&self, device: &BlockDevice) -> Result<DeviceDir> {
        let mut buffer = [0; 48];
        let len = device.name(&mut buffer).len();
        let name = buffer.get_mut(..len).ok_or(EINVAL)?;
        for slash in name.iter_mut().filter(|byte| **byte == b'/') {
            *slash = b'!';
        }
        let dir = self.dir.empty_child(name)?;
        Ok(DeviceDir {
            users: 0,
            sessions: dir.empty_child(b"sessions")?,
            _block_dev: device.link_from(&dir, b"block_dev")?,
            _dir: dir,
        })
    }
}

/// One session's use of a device. Dropping it sleeps.
pub(crate) struct ExportDir {
    /// `sessions/<session>`.
    dir: Option<Dir>,
    dirs: Arc<DeviceDirs>,
    number: Number,
}

impl Drop for ExportDir {
    fn drop(&mut self) {
        self.dir = None;
        let mut dirs = self.dirs.dirs.lock();
        match dirs.get_mut(&self.number) {
            Some(entry) if entry.users > 1 => entry.users -= 1,
            _ => drop(dirs.remove(&self.number)),
        }
    }
}
