// SPDX-License-Identifier: GPL-2.0

//! Opening and closing a session.

use crate::{
    address::PathAddress, events::Events, keys::SessionKeys, multipath::Multipath,
    path_set::PathSet, settings::Settings, shared::Shared, sysfs, transport::Transport,
};
use base::{prelude::*, sysfs::Dir};
use rtrs::{
    proto::{connect::MAX_CONNECTIONS, info, Uuid},
    Key,
};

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
    /// This host's key, as `rtrs-key-1:HOST:SECRET`. The server must then prove that it knows it.
    pub key: Option<&'a [u8]>,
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
            key: None,
        }
    }

    fn settings(&self) -> Result<Settings> {
        let settings = Settings::new();
        for (setting, value) in [
            (&settings.heartbeat, self.heartbeat_timeout_ms),
            (&settings.retry_delay, self.retry_delay_ms),
            (&settings.tos, self.tos),
        ] {
            value.map_or(Ok(()), |value| setting.set(value.into()))?;
        }
        Ok(settings)
    }
}

/// Owns a session with a server.
///
/// Dropping it sleeps: it closes every path and fails the requests in flight with `ECONNABORTED`.
pub struct Session {
    transport: Arc<Transport>,
    guard: Guard,
}

impl Session {
    /// Connects every path, in turn. Sleeps; a signal gives `EINTR`.
    pub fn open(config: &Config<'_>, events: Arc<dyn Events>) -> Result<Self> {
        let key = config.key.map(Key::parse).transpose()?;
        let has_room = (key.iter()).try_for_each(|key| info::check_room(config.name, &key.host));
        if let Err(violation) = info::check_name(config.name).and(has_room) {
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
        let multipath = Multipath::new(events.clone())?;
        let notifier = Arc::new(Rcu::new(), GFP_KERNEL)?;
        notifier.replace(Some(KBox::new(events, GFP_KERNEL)?));
        let reserve = (crate::RESERVE.read(|reserve| reserve.cloned())).ok_or(ENODEV)?;
        let shared = pin_init!(Shared {
            name,
            uuid,
            cpus: base::cpu::ids().max(1),
            poll_queues: config.poll_queues,
            settings,
            keys <- SessionKeys::new(key),
            multipath,
            notifier,
            reserve,
            permits <- new_mutex!(None),
        });
        let shared: Arc<Shared> = Arc::pin_init(shared, GFP_KERNEL)?;
        let paths = PathSet::new(shared.clone(), config.port)?;
        let dir = sysfs::session_dir(&paths)?;
        let guard = Guard { paths, dir };

        guard.paths.open(guard.dir.empty_child(b"paths")?);
        for address in config.paths {
            sysfs::add_path(&guard.paths, *address)?;
        }
        let transport = Transport {
            selector: shared.multipath.selector.clone(),
            permits: shared.permits.lock().clone().ok_or(ENOTCONN)?,
            cpus: shared.cpus,
            poll_queues: shared.poll_queues,
        };
        Ok(Self {
            transport: Arc::new(transport, GFP_KERNEL)?,
            guard,
        })
    }

    /// Whether `key`, as in [`Config::key`], is one that the session has. Sleeps.
    pub fn has_key(&self, key: &[u8]) -> Result<bool> {
        Ok(self.guard.paths.session.keys.has(&*Key::parse(key)?))
    }

    /// Where requests go.
    pub fn transport(&self) -> &Arc<Transport> {
        &self.transport
    }
}

/// Closes the session when it is dropped, however many of its paths have come up.
struct Guard {
    paths: Arc<PathSet>,
    dir: Dir,
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.paths.close();
        self.paths.session.multipath.retire();
        self.paths.session.notifier.replace(None);
    }
}
