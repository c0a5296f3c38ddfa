// SPDX-License-Identifier: GPL-2.0

//! The devices that any session has open, as sysfs shows them.

use base::linux::{
    prelude::*,
    rbtree::RBTree,
    sync::{new_mutex, Arc, Mutex},
};
use base::sysfs::{Dir, Link};
use block::device::{BlockDevice, Number};

use crate::{export::Info, refused::Refused, sysfs};

/// `ctl/devices/<name>`. The fields are in the order of their removal.
struct Share {
    users: usize,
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
    pub(crate) fn join(
        self: &Arc<Self>,
        device: &BlockDevice,
        info: &Arc<Info>,
    ) -> Result<Seat, Refused> {
        let number = device.number();
        let mut inner = self.inner.lock();
        if inner.shares.get(&number).is_none() {
            let share = Self::new_share(inner.dir.as_ref().ok_or(ENODEV)?, device)?;
            inner
                .shares
                .try_create_and_insert(number, share, GFP_KERNEL)?;
        }
        let share = inner.shares.get_mut(&number).ok_or(ENODEV)?;
        let name = info.session.name.as_bytes();
        let dir = share.sessions.child(name, info.clone(), &sysfs::EXPORT);
        if dir.is_ok() {
            share.users += 1;
        } else if share.users == 0 {
            inner.shares.remove(&number);
        }
        let dir = dir.map_err(|error| match error == EEXIST {
            true => Refused::new(error, "the session has it open by another name"),
            false => error.into(),
        })?;
        Ok(Seat {
            dir: Some(dir),
            shares: self.clone(),
            number,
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
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.dir = None;
        let mut inner = self.shares.inner.lock();
        match inner.shares.get_mut(&self.number) {
            Some(share) if share.users > 1 => share.users -= 1,
            _ => drop(inner.shares.remove(&self.number)),
        }
    }
}
