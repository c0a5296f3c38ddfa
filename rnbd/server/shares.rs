// SPDX-License-Identifier: GPL-2.0

//! The devices that any session has open: their writers, and their sysfs directories.

use base::sysfs::{Dir, Link};
use block::device::{BlockDevice, Number};
use kernel::{
    prelude::*,
    rbtree::RBTree,
    sync::{new_mutex, Arc, Mutex},
};

use crate::{export::Info, proto::access::AccessMode, sysfs};

/// `ctl/devices/<name>`. The fields are in the order of their removal.
struct Share {
    users: usize,
    writers: usize,
    sessions: Dir,
    _block_dev: Link,
    _dir: Dir,
}

struct Inner {
    /// `ctl/devices`.
    dir: Option<Dir>,
    shares: RBTree<Number, Share>,
}

#[pin_data]
pub(crate) struct Shares {
    #[pin]
    inner: Mutex<Inner>,
}

impl Shares {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let inner = Inner {
            dir: None,
            shares: RBTree::new(),
        };
        Arc::pin_init(
            pin_init!(Self {
                inner <- new_mutex!(inner),
            }),
            GFP_KERNEL,
        )
    }

    pub(crate) fn set_dir(&self, dir: Option<Dir>) {
        self.inner.lock().dir = dir;
    }

    /// Adds a session to the users of `device`.
    ///
    /// `EPERM` if the device's writers exclude the mode, `EEXIST` if the session is a user already.
    pub(crate) fn join(self: &Arc<Self>, device: &BlockDevice, info: &Arc<Info>) -> Result<Seat> {
        let (number, mode) = (device.number(), info.mode());
        let mut inner = self.inner.lock();
        if inner.shares.get(&number).is_none() {
            let share = Self::new_share(inner.dir.as_ref().ok_or(ENODEV)?, device)?;
            inner
                .shares
                .try_create_and_insert(number, share, GFP_KERNEL)?;
        }
        let share = inner.shares.get_mut(&number).ok_or(ENODEV)?;
        let dir = match mode.admits(share.writers) {
            true => {
                let name = info.session.name.as_bytes();
                share.sessions.child(name, info.clone(), &sysfs::EXPORT)
            }
            false => Err(EPERM),
        };
        if dir.is_ok() {
            share.users += 1;
            share.writers += usize::from(mode.writes());
        } else if share.users == 0 {
            inner.shares.remove(&number);
        }
        Ok(Seat {
            dir: Some(dir?),
            shares: self.clone(),
            number,
            mode,
        })
    }

    fn new_share(parent: &Dir, device: &BlockDevice) -> Result<Share> {
        let mut buffer = [0; 48];
        let len = device.name(&mut buffer).len();
        let name = buffer.get_mut(..len).ok_or(EINVAL)?;
        for slash in name.iter_mut().filter(|byte| **byte == b'/') {
            *slash = b'!';
        }
        let dir = parent.empty_child(name)?;
        Ok(Share {
            users: 0,
            writers: 0,
            sessions: dir.empty_child(b"sessions")?,
            _block_dev: device.link_from(&dir, b"block_dev")?,
            _dir: dir,
        })
    }
}

/// One session's use of a device. Dropping it sleeps.
pub(crate) struct Seat {
    /// `sessions/<session>`.
    dir: Option<Dir>,
    shares: Arc<Shares>,
    number: Number,
    mode: AccessMode,
}

impl Seat {
    /// Stops counting as a writer.
    pub(crate) fn stop_writing(&mut self) {
        let mode = core::mem::replace(&mut self.mode, AccessMode::ReadOnly);
        if let Some(share) = self.shares.inner.lock().shares.get_mut(&self.number) {
            share.writers -= usize::from(mode.writes());
        }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.dir = None;
        self.stop_writing();
        let mut inner = self.shares.inner.lock();
        match inner.shares.get_mut(&self.number) {
            Some(share) if share.users > 1 => share.users -= 1,
            _ => drop(inner.shares.remove(&self.number)),
        }
    }
}
