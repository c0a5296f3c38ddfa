// SPDX-License-Identifier: GPL-2.0

//! The devices that any session has open, as sysfs shows them.

use base::linux::{
    prelude::*,
    rbtree::RBTree,
    sync::{new_mutex, Arc, Mutex},
};
use base::sysfs::{Attr, Dir, Link};
use block::device::{BlockDevice, Number};

use crate::{proto::name::Name, refused::Refused};

/// `ctl/devices/<name>`. The fields are in the order of their removal.
struct Share {
    users: usize,
    sessions: Dir,
    _block_dev: Link,
    _dir: Dir,
}

#[pin_data]
pub(crate) struct Shares {
    #[pin]
    shares: Mutex<RBTree<Number, Share>>,
    /// `ctl/devices`.
    dir: Dir,
}

impl Shares {
    pub(crate) fn new(dir: Dir) -> Result<Arc<Self>> {
        let this = pin_init!(Self {
            shares <- new_mutex!(RBTree::new()),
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
    ) -> Result<Seat, Refused> {
        let number = device.number();
        let mut shares = self.shares.lock();
        if shares.get(&number).is_none() {
            shares.try_create_and_insert(number, self.new_share(device)?, GFP_KERNEL)?;
        }
        let share = shares.get_mut(&number).ok_or(ENODEV)?;
        let dir = share.sessions.child(session.as_bytes(), data, files);
        if dir.is_ok() {
            share.users += 1;
        } else if share.users == 0 {
            shares.remove(&number);
        }
        let dir = dir.map_err(|error| match error {
            EEXIST => Refused::new(error, "the session has it open by another name"),
            _ => error.into(),
        })?;
        Ok(Seat {
            dir: Some(dir),
            shares: self.clone(),
            number,
        })
    }

    fn new_share(&self, device: &BlockDevice) -> Result<Share> {
        let mut buffer = [0; 48];
        let len = device.name(&mut buffer).len();
        let name = buffer.get_mut(..len).ok_or(EINVAL)?;
        for slash in name.iter_mut().filter(|byte| **byte == b'/') {
            *slash = b'!';
        }
        let dir = self.dir.empty_child(name)?;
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
        let mut shares = self.shares.shares.lock();
        match shares.get_mut(&self.number) {
            Some(share) if share.users > 1 => share.users -= 1,
            _ => drop(shares.remove(&self.number)),
        }
    }
}
