// SPDX-License-Identifier: GPL-2.0

//! A session: its paths, as an admin adds and removes them.

use crate::{path::Path, roster::Roster, settings::Settings, sysfs, PathAddress, Transport};
use base::linux::{
    prelude::*,
    sync::{new_mutex, Arc, Mutex},
};
use base::{
    reserve::Reserve,
    sysfs::Dir,
    text::Escaped,
    thread::{without_io, Thread},
};
use rtrs::proto::{
    connect::{MAX_CONNECTIONS, MAX_PATHS},
    info,
    path::AdminAction,
    Uuid,
};

/// What a session tells its user. Nothing is called once the session has been dropped.
pub trait Events: Send + Sync {
    /// [`Transport::epoch`] has changed. If it has ended, this comes before its requests fail.
    ///
    /// Runs in process context, and must not wait for the session: wake a worker instead.
    fn connectivity_changed(&self);

    /// A request that was refused as busy may fit now. Runs in any context.
    fn room(&self);

    /// The server has news of the session, or a path that may have carried some was lost while
    /// others live. Runs in any context, and must not sleep.
    fn noticed(&self) {}
}

/// How to open a session.
#[non_exhaustive]
pub struct Config<'a> {
    /// Its name, which the server sees too: up to 254 bytes, without `/` or `.`.
    pub name: &'a [u8],
    /// Its paths, all of which must connect.
    pub paths: &'a [PathAddress],
    /// The server's port, for paths that are added later.
    pub port: u16,
    /// The number of [`Queue::Poll`](crate::Queue::Poll) queues.
    pub poll_queues: usize,
    /// How long a path may be silent.
    pub heartbeat_timeout_ms: Option<u32>,
    /// The longest pause between attempts to reconnect.
    pub retry_delay_ms: Option<u32>,
    /// The RoCE type of service.
    pub tos: Option<u32>,
}

impl<'a> Config<'a> {
    /// A session with the default settings.
    pub fn new(name: &'a [u8], paths: &'a [PathAddress], port: u16) -> Self {
        Self {
            name,
            paths,
            port,
            poll_queues: 0,
            heartbeat_timeout_ms: None,
            retry_delay_ms: None,
            tos: None,
        }
    }

    fn settings(&self) -> Result<Settings> {
        let settings = Settings::new();
        let set = |value: Option<u32>, set: fn(&Settings, i64) -> Result| {
            value.map_or(Ok(()), |value| set(&settings, value.into()))
        };
        set(self.heartbeat_timeout_ms, Settings::set_heartbeat_timeout)?;
        set(self.retry_delay_ms, Settings::set_retry_delay)?;
        set(self.tos, Settings::set_tos)?;
        Ok(settings)
    }
}

/// Dropping it waits for the thread, which must have been told to go.
struct Member {
    dirs: Option<sysfs::PathDirs>,
    _thread: Thread,
    path: Arc<Path>,
}

struct Members {
    list: KVec<Member>,
    added: u64,
    /// The `paths` directory; gone once the session closes.
    dir: Option<Dir>,
}

/// What a session's owner shares with its paths and its sysfs files.
#[pin_data]
pub(crate) struct Shared {
    pub(crate) name: KVec<u8>,
    pub(crate) uuid: Uuid,
    pub(crate) port: u16,
    pub(crate) settings: Settings,
    pub(crate) roster: Arc<Roster>,
    pub(crate) reserve: Arc<Reserve>,
    /// The paths' threads never take this lock, so it may be held while waiting for them.
    #[pin]
    members: Mutex<Members>,
}

impl Shared {
    /// Adds a path and sleeps until it is up. A path that does not come up is not kept.
    pub(crate) fn add_path(this: &Arc<Self>, address: PathAddress) -> Result {
        let path = Self::start_path(this, address).inspect_err(|error| {
            let name = Escaped(&this.name);
            base::err_limited!("{}: path {} not added: {:?}\n", name, address, error);
        })?;
        let added = path.await_outcome(1).and_then(|()| {
            let Members { list, dir, .. } = &mut *this.members.lock();
            let member = list.iter_mut().find(|m| Arc::ptr_eq(&m.path, &path));
            let (member, dir) = member.zip(dir.as_ref()).ok_or(ECONNABORTED)?;
            member.dirs = Some(sysfs::PathDirs::new(dir, &path)?);
            Ok(())
        });
        added.inspect_err(|_| this.remove_path(&path))
    }

    fn start_path(this: &Arc<Self>, address: PathAddress) -> Result<Arc<Path>> {
        let mut members = this.members.lock();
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
        let path = Path::new(this.clone(), address, members.added)?;
        let (runner, first) = (path.clone(), members.list.is_empty());
        // Writeback may be waiting for this very path to come back.
        let run = move || without_io(|| runner.run(first));
        let member = Member {
            dirs: None,
            _thread: Thread::spawn(fmt!("rtrs_path"), run)?,
            path: path.clone(),
        };
        // There is room.
        let _ = members.list.push_within_capacity(member);
        this.roster.transport.set_paths(members.list.len());
        Ok(path)
    }

    /// Removes a path, and sleeps until its requests have left it.
    pub(crate) fn remove_path(&self, path: &Path) {
        let _ = path.order(AdminAction::Remove);
        // Waiting for a fence under the lock would hold up a close, which ends that wait.
        path.await_dead();
        let mut members = self.members.lock();
        members.list.retain(|m| !core::ptr::eq(&*m.path, path));
        self.roster.transport.set_paths(members.list.len());
    }

    /// Has every path look at the settings again.
    pub(crate) fn wake_paths(&self) {
        (self.members.lock().list.iter()).for_each(|member| member.path.bell.ring());
    }
}

/// Owns a session with a server.
///
/// Dropping it sleeps: it closes every path and fails the requests in flight with `ECONNABORTED`.
pub struct Session {
    shared: Arc<Shared>,
    dir: Option<Dir>,
}

impl Session {
    /// Connects every path, in turn. Sleeps; a signal gives `EINTR`.
    pub fn open(config: &Config<'_>, events: Arc<dyn Events>) -> Result<Self> {
        if let Err(violation) = info::check_name(config.name) {
            base::err_limited!("{}\n", violation.0);
            return Err(EINVAL);
        }
        let settings = config.settings()?;
        let spare = usize::from(MAX_CONNECTIONS).checked_sub(1 + base::cpu::ids());
        if config.paths.is_empty() || spare.is_none_or(|spare| config.poll_queues > spare) {
            return Err(EINVAL);
        }

        let (mut name, mut uuid) = (KVec::new(), Uuid::default());
        name.extend_from_slice(config.name, GFP_KERNEL)?;
        base::random::fill(&mut uuid);
        let roster = Roster::new(Transport::new(config.poll_queues)?, events)?;
        let reserve = crate::RESERVE
            .read(|reserve| reserve.cloned())
            .ok_or(ENODEV)?;
        let members = Members {
            list: KVec::new(),
            added: 0,
            dir: None,
        };
        let shared = pin_init!(Shared {
            name,
            uuid,
            port: config.port,
            settings,
            roster,
            reserve,
            members <- new_mutex!(members),
        });
        let mut session = Self {
            shared: Arc::pin_init(shared, GFP_KERNEL)?,
            dir: None,
        };

        let dir = session.dir.insert(sysfs::session_dir(&session.shared)?);
        let paths = dir.empty_child(b"paths")?;
        session.shared.members.lock().dir = Some(paths);
        for address in config.paths {
            Shared::add_path(&session.shared, *address)?;
        }
        Ok(session)
    }

    /// Where requests go.
    pub fn transport(&self) -> &Arc<Transport> {
        &self.shared.roster.transport
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let mut members = self.shared.members.lock();
        // All at once, so that requests do not move to a path that is about to go.
        for member in &members.list {
            let _ = member.path.order(AdminAction::Remove);
        }
        members.list.clear();
        members.dir = None;
        drop(members);
        self.shared.roster.retire();
    }
}
