// SPDX-License-Identifier: GPL-2.0

//! The sessions by name, and `map_device`.

use base::linux::{
    prelude::*,
    rbtree::RBTree,
    sync::{new_condvar, new_mutex, Arc, CondVar, Mutex},
};
use base::{sysfs::Dir, text::Escaped};
use block::mq::Major;
use rtrs_client::{Config, PathAddress};

use crate::{
    map,
    proto::{
        name::Name,
        options::{MapOptions, Problem},
    },
    session::Session,
    workers::{Running, Signals},
};

/// Logs why a map is refused, and evaluates to the error.
macro_rules! refused {
    ($error:expr, $($why:tt)+) => {{
        let error: Error = $error;
        base::err_limited!("map_device refused: {} ({:?})\n", fmt!($($why)+), error);
        error
    }};
}
pub(crate) use refused;

enum Entry {
    /// Connecting or closing.
    Changing,
    /// `users` counts its devices, and the maps that are under way.
    Ready { running: Running, users: usize },
}

#[pin_data]
pub(crate) struct Client {
    pub(crate) major: Major,
    /// `ctl/devices`.
    #[pin]
    pub(crate) links: Mutex<Option<Dir>>,
    #[pin]
    sessions: Mutex<RBTree<Name, Entry>>,
    /// An entry has stopped changing.
    #[pin]
    settled: CondVar,
}

impl Client {
    pub(crate) fn new(module: &'static ThisModule) -> Result<Arc<Self>> {
        Arc::pin_init(
            try_pin_init!(Self {
                major: Major::register(c"rnbd", module)?,
                links <- new_mutex!(None),
                sessions <- new_mutex!(RBTree::new()),
                settled <- new_condvar!(),
            }),
            GFP_KERNEL,
        )
    }

    /// Carries out a write to `map_device`.
    pub(crate) fn map(self: &Arc<Self>, line: &[u8]) -> Result {
        let options = MapOptions::parse(line, base::cpu::ids() as u32).map_err(|bad| {
            let too_many = bad.problem == Problem::TooMany;
            refused!(if too_many { ENOMEM } else { EINVAL }, "{bad}")
        })?;
        let session = self.acquire(&options, &addresses(&options)?)?;
        map::map(Lease::new(self, &session), &options)
    }

    /// Finds or connects the session, and counts one more user.
    fn acquire(&self, options: &MapOptions<'_>, paths: &[PathAddress]) -> Result<Arc<Session>> {
        let name = &options.session;
        let mut sessions = self.sessions.lock();
        while let Some(entry) = sessions.get_mut(name) {
            if let Entry::Ready { running, users } = entry {
                may_join(&running.session, options)?;
                *users += 1;
                return Ok(running.session.clone());
            }
            if self.settled.wait_interruptible(&mut sessions) {
                return Err(refused!(EINTR, "interrupted while waiting for {name}"));
            }
        }
        if paths.is_empty() {
            return Err(refused!(ENXIO, "new session {name} needs option 'path'"));
        }
        sessions.try_create_and_insert(name.clone(), Entry::Changing, GFP_KERNEL)?;
        drop(sessions);

        let running = connect(options, paths).map_err(|error| {
            self.forget(name);
            refused!(error, "session {name}: {}", explain_connect(error))
        })?;
        let session = running.session.clone();
        if let Some(entry) = self.sessions.lock().get_mut(name) {
            *entry = Entry::Ready { running, users: 1 };
        }
        self.settled.notify_all();
        Ok(session)
    }

    /// Counts one user less, and closes the session after its last.
    fn release(&self, name: &Name) {
        let mut sessions = self.sessions.lock();
        let last = match sessions.get_mut(name) {
            Some(entry @ Entry::Ready { users: 1, .. }) => {
                core::mem::replace(entry, Entry::Changing)
            }
            Some(Entry::Ready { users, .. }) => return *users -= 1,
            // The module is unloading, and has taken the session.
            Some(Entry::Changing) | None => return,
        };
        drop(sessions);
        drop(last);
        self.forget(name);
    }

    fn forget(&self, name: &Name) {
        self.sessions.lock().remove(name);
        self.settled.notify_all();
    }

    /// Removes every disk. No map or unmap is under way, since those hold the module.
    pub(crate) fn shut_down(&self) {
        let mut sessions = core::mem::take(&mut *self.sessions.lock());
        for entry in sessions.values_mut() {
            if let Entry::Ready { running, .. } = core::mem::replace(entry, Entry::Changing) {
                let session = running.session.clone();
                // Closing first means that a silent server cannot hold up the unload.
                drop(running);
                session.for_each_device(|device| {
                    // By force, it fails only for a device that is gone already.
                    let _ = device.unmap(true);
                });
            }
        }
        let links = self.links.lock().take();
        drop(links);
    }
}

/// One user of a session. Dropping the last closes the session, and sleeps.
pub(crate) struct Lease {
    pub(crate) client: Arc<Client>,
    pub(crate) session: Arc<Session>,
}

impl Lease {
    fn new(client: &Arc<Client>, session: &Arc<Session>) -> Self {
        Self {
            client: client.clone(),
            session: session.clone(),
        }
    }
}

impl Clone for Lease {
    fn clone(&self) -> Self {
        if let Some(Entry::Ready { users, .. }) =
            self.client.sessions.lock().get_mut(&self.session.name)
        {
            *users += 1;
        }
        Self::new(&self.client, &self.session)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.client.release(&self.session.name);
    }
}

fn addresses(options: &MapOptions<'_>) -> Result<KVec<PathAddress>> {
    let mut addresses = KVec::new();
    for path in options.paths() {
        let address = path
            .normalized(&mut [0; 192])
            .ok_or(EINVAL)
            .and_then(|text| PathAddress::parse(text, path.port))
            .map_err(|error| {
                let text = Escaped(path.text.get(..192).unwrap_or(path.text));
                refused!(error, "option 'path' has a bad address: {text}")
            })?;
        addresses.push(address, GFP_KERNEL)?;
    }
    Ok(addresses)
}

fn may_join(session: &Session, options: &MapOptions<'_>) -> Result {
    let (name, device) = (&session.name, &options.device);
    if session.has(device) {
        return Err(refused!(EEXIST, "{device} is already mapped on {name}"));
    }
    if session.poll_queues != 0 || options.poll_queues != 0 {
        return Err(refused!(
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

    let signals = Signals::new()?;
    let connection = rtrs_client::Session::open(&config, signals.clone())?;
    let transport = connection.transport();
    let session = Session::new(&options.session, options.poll_queues, transport, signals)?;
    Running::start(session, connection)
}

fn explain_connect(error: Error) -> &'static str {
    const NOT_LISTENING: &str = "the server does not listen, or still has a session of this name, \
        perhaps a dead one that it has not dropped yet";

    [
        (EINTR, "interrupted by a signal"),
        (ENOMEM, "this host or the server is out of memory"),
        (
            EINVAL,
            "an address, 'heartbeat_timeout_ms' or 'retry_delay_ms' is not usable",
        ),
        (EEXIST, "option 'path' gives the same path twice"),
        (EHOSTUNREACH, "this host has no RDMA route to the server"),
        (ENETUNREACH, "this host has no route to the server"),
        (EADDRNOTAVAIL, "this host has no such source address"),
        (ENODEV, "this host has no RDMA device for the path"),
        (ETIMEDOUT, "the server does not answer"),
        (ECONNRESET, NOT_LISTENING),
    ]
    .into_iter()
    .find(|(known, _)| *known == error)
    .map_or("the server refused the connection", |(_, words)| words)
}
