// SPDX-License-Identifier: GPL-2.0

//! A session's paths, as an admin adds and removes them.

use crate::{
    address::PathAddress,
    owner,
    path::{Identity, Path},
    settings::Settings,
    shared::Shared,
};
use base::{
    prelude::*,
    sysfs::Dir,
    thread::{without_io, Thread},
};
use rtrs::proto::{
    connect::MAX_PATHS,
    path::{AdminAction, State},
};

/// How many removed paths a session knows.
const REMEMBERED: usize = 16;

/// Dropping it waits for the thread, which must have been told to go.
struct Member {
    dirs: Option<[Dir; 2]>,
    thread: Option<Thread>,
    path: Arc<Path>,
}

#[derive(Default)]
struct Members {
    list: KVec<Member>,
    /// The paths that were removed last, oldest first. The server may not have heard of that, and
    /// refuses a new path between the same addresses. So one that is added again is a reconnect.
    removed: KVec<(PathAddress, Identity)>,
    added: u64,
    /// The `paths` directory; gone once the session closes.
    dir: Option<Dir>,
}

impl Members {
    fn find(&mut self, path: &Path) -> Option<&mut Member> {
        self.list.iter_mut().find(|m| core::ptr::eq(&*m.path, path))
    }

    fn identity_for(&self, address: PathAddress) -> Identity {
        let earlier = self.removed.iter().find(|(old, _)| *old == address);
        earlier.map_or_else(Identity::fresh, |(_, identity)| *identity)
    }

    /// Needs no memory.
    fn remember(&mut self, path: &Path) {
        self.removed.retain(|(old, _)| *old != path.address);
        if self.removed.len() == REMEMBERED {
            let _ = self.removed.remove(0);
        }
        let identity = path.control.lock().identity;
        let _ = self.removed.push_within_capacity((path.address, identity));
    }
}

#[pin_data]
pub(crate) struct PathSet {
    pub(crate) session: Arc<Shared>,
    /// The server's port, for paths that are added through sysfs.
    pub(crate) port: u16,
    /// The paths' threads never take this lock, so it may be held while waiting for them.
    #[pin]
    members: Mutex<Members>,
}

impl PathSet {
    pub(crate) fn new(session: Arc<Shared>, port: u16) -> Result<Arc<Self>> {
        let removed = KVec::with_capacity(REMEMBERED, GFP_KERNEL)?;
        let members = new_mutex!(Members {
            removed,
            ..Members::default()
        });
        Arc::pin_init(
            pin_init!(Self { session, port, members <- members }),
            GFP_KERNEL,
        )
    }

    pub(crate) fn settings(&self) -> &Settings {
        &self.session.settings
    }

    /// Lets paths be added, under `dir`, until [`PathSet::close`].
    pub(crate) fn open(&self, dir: Dir) {
        self.members.lock().dir = Some(dir);
    }

    /// Adds a path and sleeps until it is up. A path that does not come up is not kept.
    ///
    /// `publish` makes its directories, in the order in which they are to go.
    pub(crate) fn add(
        &self,
        address: PathAddress,
        publish: impl FnOnce(&Dir, &Arc<Path>) -> Result<[Dir; 2]>,
    ) -> Result {
        let path = self.start(address).inspect_err(|error| {
            let name = Escaped(&self.session.name);
            base::err_limited!("{}: path {} not added: {:?}\n", name, address, error);
        })?;
        let added = path.await_outcome(1).and_then(|()| {
            let Members { list, dir, .. } = &mut *self.members.lock();
            let member = list.iter_mut().find(|m| Arc::ptr_eq(&m.path, &path));
            let (member, dir) = member.zip(dir.as_ref()).ok_or(ECONNABORTED)?;
            member.dirs = Some(publish(dir, &path)?);
            Ok(())
        });
        added.inspect_err(|_| {
            // It has had no time for requests, so its end is near, and not even a signal skips it.
            let _ = path.apply(AdminAction::Remove);
            let thread = (self.members.lock().find(&path)).and_then(|m| m.thread.take());
            drop(thread);
            self.reap(&path);
        })
    }

    fn start(&self, address: PathAddress) -> Result<Arc<Path>> {
        let mut members = self.members.lock();
        if members.dir.is_none() {
            return Err(ECONNABORTED);
        }
        if members.list.iter().any(|m| m.path.address == address) {
            return Err(EEXIST);
        }
        if members.list.len() == MAX_PATHS {
            return Err(ENOSPC);
        }
        members.list.reserve(1, GFP_KERNEL)?;
        members.added += 1;
        let path = Path::new(self.session.clone(), address, members.identity_for(address))?;
        let (owned, rank, first) = (path.clone(), members.added, members.list.is_empty());
        // Writeback may be waiting for this very path to come back.
        let run = move || without_io(|| owner::run(&owned, rank, first));
        let member = Member {
            dirs: None,
            thread: Some(Thread::spawn(fmt!("rtrs_path"), run)?),
            path: path.clone(),
        };
        // There is room.
        let _ = members.list.push_within_capacity(member);
        self.count(&members);
        Ok(path)
    }

    /// Removes a path, and sleeps until its requests have left it.
    ///
    /// After a fatal signal the path stays, disconnected, until it is removed again.
    pub(crate) fn remove(&self, path: &Path) -> Result {
        let _ = path.apply(AdminAction::Remove);
        // Waiting for a fence under the lock would hold up a close, which ends that wait.
        path.await_state(|state| state == State::Dead)?;
        self.reap(path);
        Ok(())
    }

    /// Takes a dead `path` out of the session, and sleeps until its thread has ended.
    fn reap(&self, path: &Path) {
        let mut members = self.members.lock();
        let place = (members.list.iter()).position(|m| core::ptr::eq(&*m.path, path));
        let member = place.and_then(|place| members.list.remove(place).ok());
        if member.is_some() {
            members.remember(path);
        }
        self.count(&members);
        // Its directories must be gone before those of the session.
        let thread = member.map(|member| member.thread);
        drop(members);
        drop(thread);
    }

    /// Has every path look at the settings again.
    pub(crate) fn wake(&self) {
        (self.members.lock().list.iter()).for_each(|member| member.path.bell.ring());
    }

    /// Removes every path for good, and sleeps until they are gone.
    pub(crate) fn close(&self) {
        let mut members = self.members.lock();
        // All at once, so that requests do not move to a path that is about to go.
        for member in &members.list {
            let _ = member.path.apply(AdminAction::Remove);
        }
        members.list.clear();
        members.dir = None;
    }

    fn count(&self, members: &Members) {
        (self.session.multipath.selector.paths).store(members.list.len(), Relaxed);
    }
}
