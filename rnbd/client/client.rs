// SPDX-License-Identifier: GPL-2.0

//! The sessions by name, each of which lasts as long as it has a disk, a map or an unmap.

use crate::{
    device::Device,
    errors::explain_connect,
    pool::LazyPool,
    protection::flush_copies,
    proto::{name::Name, options::MapOptions},
    session::Session,
    wakeups::Wakeups,
    workers::Running,
};
use base::{
    prelude::*,
    sysfs::{Dir, Lines},
    work::WorkQueue,
};
use block::mq::DiskNames;
use rtrs_client::{Config, PathAddress};

/// From its start, how long a forced unmap waits for the server to confirm.
const FORCED_CLOSE_MS: u64 = 5000;
/// How long an unload waits for the servers to flush what still has copies.
const UNLOAD_FLUSH_MS: u64 = 3000;
/// No pair of addresses is longer.
const MAX_PATH_TEXT: usize = 192;

/// Logs why a write is refused, and evaluates to the error.
macro_rules! refused {
    ($purpose:expr, $error:expr, $($why:tt)+) => {{
        let error: Error = $error;
        base::err_limited!("{} refused: {} ({:?})\n", $purpose.file(), fmt!($($why)+), error);
        error
    }};
}
pub(crate) use refused;

/// What a session is wanted for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    Map,
    Discover,
}

impl Purpose {
    pub(crate) fn file(self) -> &'static str {
        match self {
            Self::Map => "map_device",
            Self::Discover => "discover",
        }
    }
}

enum Entry {
    /// Connecting or closing.
    Changing,
    /// `users` counts its leases.
    Ready { running: Running, users: usize },
}

#[pin_data]
pub(crate) struct Client {
    pub(crate) module: &'static ThisModule,
    pub(crate) names: DiskNames,
    pub(crate) pool: Arc<LazyPool>,
    /// Runs the disks' keepers.
    pub(crate) keepers: WorkQueue,
    /// `ctl/devices`.
    #[pin]
    pub(crate) links: Mutex<Option<Dir>>,
    /// `ctl/discovered`.
    #[pin]
    pub(crate) discovered: Mutex<Lines>,
    #[pin]
    sessions: Mutex<RBTree<Name, Entry>>,
    /// An entry has stopped changing.
    #[pin]
    settled: Condition,
}

impl Client {
    pub(crate) fn new(module: &'static ThisModule) -> Result<Arc<Self>> {
        let this = try_pin_init!(Self {
            module,
            names: DiskNames::new(c"rnbd", module)?,
            pool: LazyPool::new()?,
            keepers: WorkQueue::for_reclaim(c"rnbd_keeper")?,
            links <- new_mutex!(None),
            discovered <- new_mutex!(Lines::default()),
            sessions <- new_mutex!(RBTree::new()),
            settled <- Condition::new(),
        });
        Arc::pin_init(this, GFP_KERNEL)
    }

    /// Finds or connects the session of `options`.
    pub(crate) fn acquire(&self, options: &MapOptions<'_>, purpose: Purpose) -> Result<Lease<'_>> {
        let (name, paths) = (&options.session, addresses(options, purpose)?);
        let is_settled = |sessions: &MutexGuard<'_, RBTree<_, _>>| {
            !matches!(sessions.get(name), Some(Entry::Changing))
        };
        let mut sessions = (self.settled)
            .wait_for(None, || Some(self.sessions.lock()).filter(is_settled))
            .map_err(|error| refused!(purpose, error, "interrupted while waiting for {name}"))?;
        if let Some(Entry::Ready { running, users }) = sessions.get_mut(name) {
            may_join(running, options, purpose)?;
            *users += 1;
            return Ok(self.lease(&running.session));
        }
        if paths.is_empty() {
            return Err(refused!(
                purpose,
                ENXIO,
                "new session {name} needs option 'path'"
            ));
        }
        sessions.try_create_and_insert(name.clone(), Entry::Changing, GFP_KERNEL)?;
        drop(sessions);

        let running = connect(options, &paths).map_err(|error| {
            self.forget(name);
            refused!(purpose, error, "session {name}: {}", explain_connect(error))
        })?;
        let session = running.session.clone();
        if let Some(entry) = self.sessions.lock().get_mut(name) {
            *entry = Entry::Ready { running, users: 1 };
        }
        self.settled.notify_all();
        Ok(self.lease(&session))
    }

    /// Removes the disk of `device`. Without `force`, only if nobody has it open.
    pub(crate) fn unmap(&self, session: &Arc<Session>, device: &Device, force: bool) -> Result {
        let deadline = now_ms() + FORCED_CLOSE_MS;
        let handle = device.remove_disk(force)?;
        // The device's name has kept the session so far. It must last until the server has heard.
        if let Some(Entry::Ready { users, .. }) = self.sessions.lock().get_mut(&session.name) {
            *users += 1;
        }
        let lease = self.lease(session);
        let closing = session.close(&device.name, handle);
        // The disk is gone whatever comes of this. At worst, the session's end closes the device.
        let _ = closing
            .and_then(|answer| answer.wait(force.then(|| deadline.saturating_sub(now_ms()))));
        drop(lease);
        pr_info!("{}: unmapped\n", *device);
        Ok(())
    }

    fn lease(&self, session: &Arc<Session>) -> Lease<'_> {
        let (client, session) = (self, session.clone());
        Lease { client, session }
    }

    /// Counts one user less, and closes the session if that leaves it idle.
    fn release(&self, name: &Name) {
        let mut sessions = self.sessions.lock();
        // Otherwise the module is unloading, and has taken the session.
        let Some(Entry::Ready { running, users }) = sessions.get_mut(name) else {
            return;
        };
        *users -= 1;
        if *users == 0 && running.session.is_empty() {
            let entry = sessions.get_mut(name);
            let idle = entry.map(|entry| core::mem::replace(entry, Entry::Changing));
            drop(sessions);
            drop(idle);
            self.forget(name);
        }
    }

    fn forget(&self, name: &Name) {
        self.sessions.lock().remove(name);
        self.settled.notify_all();
    }

    /// Removes every disk. No map or unmap is under way, since those hold the module.
    pub(crate) fn shut_down(&self) {
        let mut sessions = core::mem::take(&mut *self.sessions.lock());
        let deadline = now_ms() + UNLOAD_FLUSH_MS;
        for entry in sessions.values() {
            if let Entry::Ready { running, .. } = entry {
                running.session.for_each_device(|device| {
                    // Otherwise the server flushes when the session ends, unless it has crashed.
                    let _ = flush_copies(&device.channel, Some(deadline.saturating_sub(now_ms())));
                });
            }
        }
        for entry in sessions.values_mut() {
            if let Entry::Ready { running, .. } = core::mem::replace(entry, Entry::Changing) {
                let session = running.session.clone();
                // Closing first means that a silent server cannot hold up the unload.
                drop(running);
                session.for_each_device(|device| {
                    device.channel.disconnect();
                    // By force, it fails only for a device that is gone already.
                    let _ = self.unmap(&session, device, true);
                });
            }
        }
        let links = self.links.lock().take();
        drop(links);
    }
}

/// A map, an unmap or a discovery that is under way. Only its holder adds or removes a name of the session.
///
/// Dropping it may close the session, and sleeps.
pub(crate) struct Lease<'a> {
    client: &'a Client,
    pub(crate) session: Arc<Session>,
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        self.client.release(&self.session.name);
    }
}

fn addresses(options: &MapOptions<'_>, purpose: Purpose) -> Result<KVec<PathAddress>> {
    let mut addresses = KVec::new();
    for path in options.paths() {
        let text = path.text.get(..MAX_PATH_TEXT).unwrap_or(path.text);
        let address = match text == path.text {
            true => PathAddress::parse(text, path.port),
            false => Err(EINVAL),
        };
        let address = address.map_err(|error| {
            refused!(
                purpose,
                error,
                "option 'path' has a bad address: {}",
                Escaped(text)
            )
        })?;
        addresses.push(address, GFP_KERNEL)?;
    }
    Ok(addresses)
}

fn may_join(running: &Running, options: &MapOptions<'_>, purpose: Purpose) -> Result {
    let (session, name, device) = (&running.session, &options.session, &options.device);
    if let Some(key) = options.key {
        if !running.connection.has_key(key.reveal())? {
            return Err(refused!(
                purpose,
                EKEYREJECTED,
                "session {name} exists, and has no such key"
            ));
        }
    }
    if purpose == Purpose::Discover {
        return Ok(());
    }
    if session.has(device) {
        return Err(refused!(
            purpose,
            EEXIST,
            "{device} is already mapped on {name}"
        ));
    }
    if session.poll_queues != 0 || options.poll_queues != 0 {
        return Err(refused!(
            purpose,
            EINVAL,
            "option 'nr_poll_queues' needs a session to itself, and {name} is in use"
        ));
    }
    let settings = [
        options.heartbeat_timeout_ms,
        options.retry_delay_ms,
        options.tos,
    ];
    if settings.iter().any(Option::is_some) {
        base::info_limited!("{name} exists, and keeps its heartbeat, retry and tos settings\n");
    }
    Ok(())
}

fn connect(options: &MapOptions<'_>, paths: &[PathAddress]) -> Result<Running> {
    let mut config = Config::new(options.session.as_bytes(), paths, options.port);
    config.poll_queues = options.poll_queues as usize;
    config.heartbeat_timeout_ms = options.heartbeat_timeout_ms;
    config.retry_delay_ms = options.retry_delay_ms;
    config.tos = options.tos;
    config.key = options.key.map(|key| key.reveal());

    let wakeups = Wakeups::new()?;
    let connection = rtrs_client::Session::open(&config, wakeups.clone())?;
    let transport = connection.transport();
    let session = Session::new(&options.session, options.poll_queues, transport, wakeups)?;
    Running::start(session, connection)
}
