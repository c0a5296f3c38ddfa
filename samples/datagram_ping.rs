// SPDX-License-Identifier: GPL-2.0

//! Answers each datagram that begins with `ping` by one that begins with `pong`.
//!
//! ```sh
//! insmod datagram_ping.ko address=10.0.0.2
//! cat /sys/class/datagram-ping/ctl/queue_pair
//! echo 239.1.2.3 > /sys/class/datagram-ping/ctl/group    # joins, and says "hello" there
//! echo none > /sys/class/datagram-ping/ctl/group         # leaves
//! ```

#![deny(unsafe_code)]

#[path = "../dial/mod.rs"]
#[allow(dead_code, unreachable_pub, unused_imports)]
mod dial;

use base::{
    net::Namespace,
    param::Text,
    prelude::*,
    sysfs::{Attr, Class, Dir, Page},
    thread::Thread,
};
use core::net::IpAddr;
use datagram::{
    AddressHandle, Buffer, Config, Datagram, Destination, Group, Handler, Port, PortEvent,
    PortWatcher, Refused, Role, Sender, Socket, Source, DEFAULT_KEY,
};
use dial::{Cause, Health};
use rdma::{Failure, SocketAddress};

base::module! {
    type: Module,
    name: "datagram_ping",
    description: "Answers datagram pings, also those to a multicast group (sample)",
    params: {
        address: Text { default: "", mode: 0o444, description: "The IP address to answer on" },
    },
}

const JOIN_TIMEOUT_MS: u32 = 5000;

/// Tells the owner thread to let go of the device.
#[pin_data]
struct Alarm {
    #[pin]
    health: Health,
}

impl PortWatcher for Alarm {
    fn event(&self, event: PortEvent) {
        if event == PortEvent::Removed {
            self.health
                .fail(Cause::new(ENODEV, "the RDMA device was removed"));
        }
    }
}

/// The socket's handler.
struct Answerer {
    port: Arc<Port>,
    alarm: Arc<Alarm>,
    spare: Pin<KBox<Mutex<KVVec<Buffer>>>>,
    latest: Pin<KBox<Mutex<Option<Caller>>>>,
}

/// Who has pinged, and the way back.
struct Caller(Source, Arc<AddressHandle>);

impl Answerer {
    fn way_back(&self, source: &Source) -> Result<Destination> {
        let mut latest = self.latest.lock();
        let handle = match &*latest {
            Some(Caller(known, handle)) if known.same_host(source) => handle.clone(),
            _ => AddressHandle::back_to(&self.port, source)?,
        };
        *latest = Some(Caller(*source, handle.clone()));
        Ok(Destination {
            handle,
            queue_pair: source.queue_pair(),
            key: DEFAULT_KEY,
        })
    }

    fn say(
        sender: &Sender<Self>,
        parts: &[&[u8]],
        to: &Destination,
        immediate: Option<u32>,
    ) -> Result {
        let mut buffer = sender.handler().spare.lock().pop().ok_or(ENOBUFS)?;
        let sent = match buffer.fill(parts) {
            Ok(()) => sender.send(buffer, Some(to), immediate),
            Err(error) => Err(Refused(error, buffer)),
        };
        sent.map_err(|Refused(error, buffer)| {
            Self::returned(sender, buffer, Err(error));
            error
        })
    }
}

impl Handler for Answerer {
    fn received(sender: &Sender<Self>, datagram: Datagram<'_>) {
        let Some(rest) = datagram.data.strip_prefix(b"ping") else {
            return;
        };
        let answered = (sender.handler().way_back(&datagram.source))
            .and_then(|to| Self::say(sender, &[b"pong", rest], &to, datagram.immediate));
        if let Err(error) = answered {
            base::warn_limited!("a ping goes unanswered: {:?}\n", error);
        }
    }

    fn returned(sender: &Sender<Self>, buffer: Buffer, _outcome: Result) {
        // Only the receive buffers find no room, when all is over.
        let _ = sender.handler().spare.lock().push_within_capacity(buffer);
    }

    fn failed(&self, failure: Failure) {
        self.alarm.health.fail(failure.into());
    }
}

/// All that holds the device.
struct Service {
    socket: Socket<Answerer>,
    group: Option<(IpAddr, Arc<Group>)>,
}

impl Service {
    fn open(address: IpAddr, alarm: &Arc<Alarm>) -> Result<Self> {
        let address = SocketAddress::Ip((address, 0).into());
        let port = Port::open(Namespace::initial(), address, alarm.clone())?;
        let (config, mtu) = (Config::default(), port.status()?.mtu);
        let spare = Buffer::many(&port, config.send_depth, mtu)?;
        let answerer = Answerer {
            port: port.clone(),
            alarm: alarm.clone(),
            spare: KBox::pin_init(new_mutex!(spare), GFP_KERNEL)?,
            latest: KBox::pin_init(new_mutex!(None), GFP_KERNEL)?,
        };
        let mut socket = Socket::open(&port, &config, answerer)?;
        socket.receive(Buffer::many(
            &port,
            config.receive_depth,
            datagram::MAX_MTU,
        )?)?;
        Ok(Self {
            socket,
            group: None,
        })
    }

    fn join(&mut self, address: IpAddr) -> Result {
        if self.group.is_some() {
            return Err(EBUSY);
        }
        let port = &self.socket.sender().handler().port;
        let group = Group::join(port, address, Role::Full, JOIN_TIMEOUT_MS)?;
        self.socket.attach(&group)?;
        let (_, group) = self.group.insert((address, group));
        Answerer::say(self.socket.sender(), &[b"hello"], group.destination(), None)
    }

    fn leave(&mut self) -> Result {
        if let Some((_, group)) = &self.group {
            self.socket.detach(group)?;
        }
        self.group = None;
        Ok(())
    }
}

/// The service, until it has failed.
type Shared = Mutex<Option<Service>>;

struct Module {
    alarm: Arc<Alarm>,
    _ctl: Dir,
    _owner: Thread,
}

impl kernel::Module for Module {
    fn init(module: &'static ThisModule) -> Result<Self> {
        let bell = Arc::pin_init(Bell::new(), GFP_KERNEL)?;
        let alarm = Arc::pin_init(pin_init!(Alarm { health <- Health::new(bell) }), GFP_KERNEL)?;
        let service = Service::open(parse(params::address.get())?, &alarm)?;
        let shared = Arc::pin_init(new_mutex!(Some(service)), GFP_KERNEL)?;
        let ctl = Class::new(c"datagram-ping", module)?.device(b"ctl", shared.clone(), &FILES)?;

        // No handler may drop the socket or the port, so a thread waits to do that.
        let watched = alarm.clone();
        let owner = Thread::spawn(fmt!("datagram_ping"), move || {
            let never = || Ok(None::<()>);
            if let Err(cause) = watched.health.wait_for(u64::MAX, "the end", never) {
                pr_info!("stopping: {}\n", cause);
            }
            *shared.lock() = None;
        })?;
        Ok(Self {
            alarm,
            _ctl: ctl,
            _owner: owner,
        })
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        self.alarm
            .health
            .fail(Cause::new(ESHUTDOWN, "the module is unloading"));
    }
}

fn parse(text: &[u8]) -> Result<IpAddr> {
    core::str::from_utf8(text)?.parse().map_err(|_| EINVAL)
}

static FILES: [Attr<Shared>; 2] = [
    Attr::ro(c"queue_pair", show_queue_pair),
    Attr::rw(c"group", show_group, store_group),
];

fn show_queue_pair(shared: &Shared, page: &mut Page<'_>) -> Result {
    let number = shared.lock().as_ref().ok_or(ENODEV)?.socket.number();
    writeln!(page, "{number}")
}

fn show_group(shared: &Shared, page: &mut Page<'_>) -> Result {
    match &shared.lock().as_ref().ok_or(ENODEV)?.group {
        Some((address, _)) => writeln!(page, "{address}"),
        None => writeln!(page, "none"),
    }
}

fn store_group(shared: &Shared, line: &[u8]) -> Result {
    let mut service = shared.lock();
    let service = (*service).as_mut().ok_or(ENODEV)?;
    match line.trim_ascii() {
        b"none" => service.leave(),
        address => service.join(parse(address)?),
    }
}
