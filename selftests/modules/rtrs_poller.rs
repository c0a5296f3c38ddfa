// SPDX-License-Identifier: GPL-2.0

//! An RTRS session with more poll queues than RNBD allows in a guest that has few CPUs.
//!
//! Loading it connects over the lab's first two paths, and submits two requests to each poll queue.
//! Its own server answers none that comes by the first path. Reading `/sys/class/rtrs-poller/ctl/ends`
//! polls every queue, and shows how many requests have succeeded and how many have failed.

#![deny(unsafe_code)]

use base::{
    pages::Pages,
    payload::{PagesOwner, Payload},
    prelude::*,
    sysfs::{Attr, Class, Dir, Page},
};
use core::num::NonZeroU32;
use rtrs_client::{Config, Direction, Events, PathAddress, Queue, Session, Share, Transport};
use rtrs_server::{Address, Path, Request, Server, Service, SessionHandler};

const PORT: u16 = 1236;
const POLL_QUEUES: usize = 32;

base::module! {
    type: Poller,
    name: "rtrs_poller",
    description: "An RTRS session with many poll queues (test)",
}

struct Poller {
    _ctl: Dir,
    _session: Session,
    _server: Server,
}

impl Module for Poller {
    fn init(module: &'static ThisModule) -> Result<Self> {
        let server = Server::listen(PORT, Arc::new(Reception, GFP_KERNEL)?)?;
        let paths = [
            PathAddress::parse(b"ip:10.77.0.1,ip:10.77.0.2", PORT)?,
            PathAddress::parse(b"ip:10.77.1.1,ip:10.77.1.2", PORT)?,
        ];
        let mut config = Config::new(b"poller", &paths, PORT);
        config.poll_queues = POLL_QUEUES;
        let session = Session::open(&config, Arc::new(Ignore, GFP_KERNEL)?)?;
        let load = Load::start(session.transport().clone())?;
        Ok(Self {
            _ctl: Class::new(c"rtrs-poller", module)?.device(b"ctl", load, &FILES)?,
            _session: session,
            _server: server,
        })
    }
}

struct Reception;

impl Service for Reception {
    fn open_session(&self, _name: &[u8], _depth: usize) -> Result<Arc<dyn SessionHandler>> {
        let holder = pin_init!(Holder { held <- new_mutex!(KVec::new()) });
        Ok(Arc::pin_init(holder, GFP_KERNEL)?)
    }
}

/// Keeps the requests of the first path until a path is down.
#[pin_data]
struct Holder {
    #[pin]
    held: Mutex<KVec<Request>>,
}

impl SessionHandler for Holder {
    fn request(&self, request: Request, _message: &[u8]) {
        match request.peer() {
            // Without memory the request is dropped, which fails it.
            Address::V4([10, 77, 0, 1]) => drop(self.held.lock().push(request, GFP_KERNEL)),
            _ => request.respond(Ok(())),
        }
    }

    fn path_down(&self, _path: &Path) {
        self.held.lock().clear();
    }

    fn closed(&self) {
        self.held.lock().clear();
    }
}

struct Ignore;

impl Events for Ignore {
    fn connectivity_changed(&self) {}

    fn room(&self) {}
}

struct Load {
    transport: Arc<Transport>,
    succeeded: Atomic<u32>,
    failed: Atomic<u32>,
}

impl Load {
    fn start(transport: Arc<Transport>) -> Result<Arc<Self>> {
        let epoch = transport.epoch().ok_or(ECONNABORTED)?;
        let load = Self {
            transport,
            succeeded: Atomic::new(0),
            failed: Atomic::new(0),
        };
        let (load, number) = (Arc::new(load, GFP_KERNEL)?, NonZeroU32::MIN);
        for in_flight in 0..2 * POLL_QUEUES {
            let (user, queue) = (
                (epoch, Share { number, in_flight }),
                Queue::Poll(in_flight / 2),
            );
            let payload = Payload::from_pages(load.clone());
            (load
                .transport
                .submit(user, queue, Direction::Write, b"poll", payload, false))
            .map_err(|(refusal, _)| Error::from(refusal))?;
        }
        Ok(load)
    }
}

impl PagesOwner for Load {
    fn pages(&self) -> Option<&Pages> {
        None
    }

    fn completed(&self, result: Result) {
        match result {
            Ok(()) => self.succeeded.add(1, Relaxed),
            Err(_) => self.failed.add(1, Relaxed),
        }
    }
}

static FILES: [Attr<Load>; 1] = [Attr::ro(c"ends", show)];

fn show(load: &Load, page: &mut Page<'_>) -> Result {
    for queue in 0..POLL_QUEUES {
        load.transport.poll(queue);
    }
    let (succeeded, failed) = (load.succeeded.load(Relaxed), load.failed.load(Relaxed));
    writeln!(page, "{succeeded} {failed}")
}
