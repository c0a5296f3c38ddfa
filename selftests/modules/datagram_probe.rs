// SPDX-License-Identifier: GPL-2.0

//! Uses the datagram API in the ways that the sample does not, for `selftests/guest/datagram`.
//!
//! It holds the ports that have the addresses `near` and `far`, a socket on the first and an agent
//! on each, until it is unloaded. Writing a step's name to `/sys/class/datagram-probe/ctl/step`
//! gives that step's error, and the file then reads as its findings.

#![deny(unsafe_code)]

#[path = "../../dial/mod.rs"]
#[allow(dead_code, unreachable_pub, unused_imports)]
mod dial;

use base::{
    net::Namespace,
    param::Text,
    prelude::*,
    sysfs::{Attr, Class, Dir, Page},
};
use core::net::{IpAddr, Ipv4Addr, SocketAddr};
use datagram::{
    mad::{Agent, Interface, Mad, Responder, Service, Target},
    AddressHandle, Buffer, Config, Datagram, Destination, Group, Handler, Port, PortEvent,
    PortWatcher, Role, Sender, Socket, Source, DEFAULT_KEY,
};
use dial::Health;
use rdma::{Failure, SocketAddress};

base::module! {
    type: Module,
    name: "datagram_probe",
    description: "Test user of datagram queue pairs and management datagrams",
    params: {
        near: Text { default: "", mode: 0o444, description: "Socket address of one port" },
        far: Text { default: "", mode: 0o444, description: "Socket address of another" },
    },
}

const TIMEOUT_MS: u16 = 20_000;
const GROUP: IpAddr = IpAddr::V4(Ipv4Addr::new(239, 77, 0, 2));
const SENDS: usize = 16;
const RECEIVES: usize = 32;

const VENDOR_CLASS: u8 = 0x09;
/// The attributes that [`Inverter`] answers and ignores.
const INVERT: u16 = 1;
const IGNORE: u16 = 2;

/// What the handlers have seen.
#[derive(Default)]
struct Seen {
    events: KVec<PortEvent>,
    /// The tag and outcome of each buffer that has come back.
    returned: KVec<(usize, Result)>,
    /// The source, immediate data and length of each datagram.
    received: KVec<(Source, Option<u32>, usize)>,
    ignored: usize,
}

#[pin_data]
struct Log {
    #[pin]
    health: Health,
    #[pin]
    seen: Mutex<Seen>,
}

impl Log {
    fn new() -> Result<Arc<Self>> {
        let bell = Arc::pin_init(Bell::new(), GFP_KERNEL)?;
        let this = pin_init!(Self {
            health <- Health::new(bell),
            seen <- new_mutex!(Seen::default()),
        });
        Arc::pin_init(this, GFP_KERNEL)
    }

    fn note<T>(&self, list: impl FnOnce(&mut Seen) -> &mut KVec<T>, entry: T) {
        let noted = list(&mut self.seen.lock()).push(entry, GFP_KERNEL);
        self.health.require(noted.map_err(Into::into));
        self.health.bell.ring();
    }

    fn wait(&self, enough: impl Fn(&Seen) -> bool) -> Result {
        let ready = || Ok(enough(&self.seen.lock()).then_some(()));
        (self.health.wait_for(TIMEOUT_MS.into(), "a handler", ready)).map_err(|cause| cause.error)
    }
}

impl PortWatcher for Log {
    fn event(&self, event: PortEvent) {
        if event != PortEvent::Changed {
            self.note(|seen| &mut seen.events, event);
        }
    }
}

struct Recorder(Arc<Log>);

impl Handler for Recorder {
    fn received(sender: &Sender<Self>, datagram: Datagram<'_>) {
        let entry = (datagram.source, datagram.immediate, datagram.data.len());
        sender.handler().0.note(|seen| &mut seen.received, entry);
    }

    fn returned(sender: &Sender<Self>, buffer: Buffer, outcome: Result) {
        (sender.handler().0).note(|seen| &mut seen.returned, (buffer.tag, outcome));
    }

    fn failed(&self, failure: Failure) {
        self.0.health.fail(failure.into());
    }
}

/// Answers with each bit of the data inverted.
struct Inverter(Arc<Log>);

impl Responder for Inverter {
    fn request(&self, _source: &Source, request: &Mad) -> Option<Mad> {
        if request.attribute != INVERT {
            self.0.seen.lock().ignored += 1;
            self.0.health.bell.ring();
            return None;
        }
        let mut response = request.response();
        response.data = request.data.map(|byte| !byte);
        Some(response)
    }
}

/// One end of the link.
struct End {
    address: SocketAddress,
    port: Arc<Port>,
    mtu: usize,
    agent: Agent,
    log: Arc<Log>,
}

impl End {
    fn open(text: &[u8]) -> Result<Self> {
        let address = SocketAddress::Ip(core::str::from_utf8(text)?.parse().map_err(|_| EINVAL)?);
        let log = Log::new()?;
        let port = Port::open(Namespace::initial(), address, log.clone())?;
        Ok(Self {
            address,
            mtu: port.status()?.mtu,
            agent: Self::serve(&port, &log)?,
            port,
            log,
        })
    }

    fn serve(port: &Arc<Port>, log: &Arc<Log>) -> Result<Agent> {
        let service = Service {
            class: VENDOR_CLASS,
            class_version: 1,
            vendor: [0; 3],
            methods: &[Mad::GET, Mad::SEND],
            responder: Arc::new(Inverter(log.clone()), GFP_KERNEL)?,
        };
        Agent::register(port, Interface::General, Some(service))
    }

    fn socket(&self, key: u32) -> Result<(Socket<Recorder>, Arc<Log>)> {
        let (mut config, log) = (Config::default(), Log::new()?);
        (config.key, config.send_depth, config.receive_depth) = (key, SENDS, RECEIVES);
        let socket = Socket::open(&self.port, &config, Recorder(log.clone()))?;
        Ok((socket, log))
    }

    fn buffers(&self, count: usize) -> Result<KVVec<Buffer>> {
        Buffer::many(&self.port, count, self.mtu)
    }

    /// A datagram of `len` bytes.
    fn datagram(&self, len: usize, tag: usize) -> Result<Buffer> {
        let mut buffer = Buffer::many(&self.port, 1, len)?.pop().ok_or(ENOMEM)?;
        buffer.fill(&[&KVec::from_elem(b'x', len, GFP_KERNEL)?])?;
        buffer.tag = tag;
        Ok(buffer)
    }

    fn join(&self, role: Role) -> Result<Arc<Group>> {
        Group::join(&self.port, GROUP, role, TIMEOUT_MS.into())
    }
}

struct Probe {
    /// With receives posted, and a default destination. The step `drop` takes it.
    held: Option<(Socket<Recorder>, Arc<Log>)>,
    near: End,
    far: End,
    findings: Option<CString>,
}

macro_rules! findings {
    ($($text:tt)+) => { Ok(Some(CString::try_from_fmt(fmt!($($text)+))?)) };
}

type Findings = Result<Option<CString>>;

impl Probe {
    fn new() -> Result<Self> {
        let mut this = Self {
            held: None,
            near: End::open(params::near.get())?,
            far: End::open(params::far.get())?,
            findings: None,
        };
        let (mut socket, log) = this.near.socket(DEFAULT_KEY)?;
        socket.receive(this.near.buffers(RECEIVES)?)?;
        // No queue pair has that number.
        socket.set_default(Some(this.far_queue_pair(0xff_fffe, DEFAULT_KEY)?))?;
        this.held = Some((socket, log));
        Ok(this)
    }

    /// The far address as the near port reaches it, which differs if it is link-local.
    fn far_address(&self) -> SocketAddress {
        match (self.near.address, self.far.address) {
            (
                SocketAddress::Ip(SocketAddr::V6(near)),
                SocketAddress::Ip(SocketAddr::V6(mut far)),
            ) => {
                far.set_scope_id(near.scope_id());
                SocketAddress::Ip(far.into())
            }
            (_, far) => far,
        }
    }

    fn far_queue_pair(&self, queue_pair: u32, key: u32) -> Result<Destination> {
        let handle =
            AddressHandle::resolve(&self.near.port, self.far_address(), TIMEOUT_MS.into())?;
        Ok(Destination {
            handle,
            queue_pair,
            key,
        })
    }

    fn held(&mut self) -> Result<&mut Socket<Recorder>> {
        Ok(&mut self.held.as_mut().ok_or(ENOTCONN)?.0)
    }

    fn step(&mut self, name: &[u8]) -> Findings {
        match name {
            b"status" => {
                let port = self.near.port.status()?;
                let (mtu, rate) = (port.mtu, port.megabits_per_second);
                let state = self.held()?.state()?;
                findings!(
                    "active={} mtu={} rate={} {:?}",
                    port.active,
                    mtu,
                    rate,
                    state
                )
            }
            b"fill" => self.fill(),
            b"keys" => self.keys(),
            b"send-only" => self.send_only(),
            b"attach" => {
                let group = self.near.join(Role::Full)?;
                self.held()?.attach(&group).map(|()| None)
            }
            b"drop" => self.drop_held(),
            b"unclaimed" => self.unclaimed(),
            b"invert" => self.invert(TIMEOUT_MS),
            b"invert-briefly" => self.invert(200),
            b"unanswered" => self.unanswered(),
            _ => self.misuse(name).map(|()| None),
        }
    }

    /// Each of these must be refused.
    fn misuse(&self, name: &[u8]) -> Result {
        let (near, far) = (&self.near, &self.far);
        let (mut socket, _) = near.socket(DEFAULT_KEY)?;
        let sender = socket.sender().clone();
        let send = |buffer, queue_pair| -> Result {
            let to = self.far_queue_pair(queue_pair, DEFAULT_KEY)?;
            Ok(sender.send(buffer, Some(&to), None)?)
        };
        match name {
            b"undersized" => {
                let mut buffers = near.buffers(RECEIVES - 1)?;
                buffers.push(near.datagram(near.mtu - 1, 0)?, GFP_KERNEL)?;
                Ok(socket.receive(buffers)?)
            }
            b"odd-receives" => Ok(socket.receive(near.buffers(RECEIVES + 1)?)?),
            b"many-receives" => Ok(socket.receive(near.buffers(RECEIVES + 16)?)?),
            b"foreign-receives" => Ok(socket.receive(far.buffers(RECEIVES)?)?),
            b"second-ring" => {
                socket.receive(near.buffers(RECEIVES)?)?;
                Ok(socket.receive(near.buffers(RECEIVES)?)?)
            }
            b"oversized" => send(near.datagram(near.mtu + 1, 0)?, 2),
            b"foreign-send" => send(far.datagram(0, 0)?, 2),
            b"wide-number" => send(near.datagram(1, 0)?, 1 << 24),
            b"nowhere" => Ok(sender.send(near.datagram(1, 0)?, None, None)?),
            b"closed" => {
                drop(socket);
                send(near.datagram(1, 0)?, 2)
            }
            b"foreign-group" => socket.attach(&far.join(Role::Full)?),
            b"stranger" => socket.detach(&*near.join(Role::Full)?),
            b"method-taken" => End::serve(&near.port, &near.log).map(drop),
            b"subnet-agent" => Agent::register(&near.port, Interface::Subnet, None).map(drop),
            b"subnet-class" => {
                let directed = Mad::new(0x81, 1, Mad::GET, 0);
                near.agent.send(Target::Host(self.far_address()), &directed)
            }
            _ => Err(EBADRQC),
        }
    }

    /// Offers one datagram too many under one lock, so that none can complete meanwhile.
    fn fill(&self) -> Findings {
        let (mut receiver, arrivals) = self.far.socket(DEFAULT_KEY)?;
        receiver.receive(self.far.buffers(RECEIVES)?)?;
        let (mut socket, log) = self.near.socket(DEFAULT_KEY)?;
        socket.set_default(Some(self.far_queue_pair(receiver.number(), DEFAULT_KEY)?))?;
        let mut buffers = KVec::new();
        for tag in 0..=SENDS {
            buffers.push(self.near.datagram(tag * 100, tag)?, GFP_KERNEL)?;
        }
        let mut buffers = buffers.into_iter();
        let refusal = socket.sender().with(|batch| {
            let refused = buffers.find_map(|buffer| batch.send(buffer, None, None).err());
            refused.map(|refused| (refused, batch.room()))
        });
        let (refused, room) = refusal.flatten().ok_or(EOVERFLOW)?;
        let (errno, tag) = (-refused.0.to_errno(), refused.1.tag);

        log.wait(|seen| {
            seen.returned
                .iter()
                .filter(|(_, sent)| sent.is_ok())
                .count()
                == SENDS
        })?;
        let later = socket.sender().with(|batch| batch.room()).ok_or(ENOTCONN)?;
        socket.sender().send(refused.1, None, None)?;
        arrivals.wait(|seen| seen.received.len() == SENDS + 1)?;
        let bytes: usize = arrivals
            .seen
            .lock()
            .received
            .iter()
            .map(|(.., len)| len)
            .sum();
        findings!(
            "refused={} errno={} room={} then={} bytes={}",
            tag,
            errno,
            room,
            later,
            bytes
        )
    }

    /// Sends with each of two keys while the receiver has the first, and again with the second.
    fn keys(&self) -> Findings {
        let (mut receiver, arrivals) = self.far.socket(1)?;
        receiver.receive(self.far.buffers(RECEIVES)?)?;
        let (socket, _) = self.near.socket(DEFAULT_KEY)?;
        for (round, keys) in [(1, [2, 1]), (2, [1, 2])] {
            for key in keys {
                let to = self.far_queue_pair(receiver.number(), key)?;
                (socket.sender()).send(
                    self.near.datagram(8, 0)?,
                    Some(&to),
                    Some(round * 10 + key),
                )?;
            }
            arrivals.wait(|seen| seen.received.len() >= round as usize)?;
            if round == 1 {
                receiver.set_key(2)?;
            }
        }
        let seen = arrivals.seen.lock();
        let [(source, Some(first), _), (_, Some(second), _)] = seen.received[..] else {
            return Err(EPROTO);
        };
        let (from, to) = source.address().zip(source.sent_to()).ok_or(EPROTO)?;
        let ours = source.queue_pair() == socket.number();
        findings!(
            "{} {} from={:?} to={:?} ours={}",
            first,
            second,
            from,
            to,
            ours
        )
    }

    fn send_only(&self) -> Findings {
        let (mut receiver, arrivals) = self.far.socket(DEFAULT_KEY)?;
        receiver.receive(self.far.buffers(RECEIVES)?)?;
        receiver.attach(&self.far.join(Role::Full)?)?;
        let ((socket, _), group) = (
            self.near.socket(DEFAULT_KEY)?,
            self.near.join(Role::SendOnly)?,
        );
        (socket.sender()).send(self.near.datagram(100, 0)?, Some(group.destination()), None)?;
        arrivals.wait(|seen| !seen.received.is_empty())?;
        let &(source, _, len) = arrivals.seen.lock().received.first().ok_or(EPROTO)?;
        findings!("{} bytes to {:?}", len, source.sent_to().ok_or(EPROTO)?)
    }

    /// Fills the held socket's send queue and drops it at once.
    fn drop_held(&mut self) -> Findings {
        let (socket, log) = self.held.take().ok_or(ENOTCONN)?;
        let mut buffers = KVec::new();
        for tag in RECEIVES..RECEIVES + SENDS {
            buffers.push(self.near.datagram(self.near.mtu, tag)?, GFP_KERNEL)?;
        }
        for buffer in buffers {
            socket.sender().send(buffer, None, None)?;
        }
        drop(socket);

        let seen = log.seen.lock();
        let count = |wanted: &dyn Fn(usize, Result) -> bool| {
            (seen
                .returned
                .iter()
                .filter(|&&(tag, outcome)| wanted(tag, outcome)))
            .count()
        };
        let once = (0..RECEIVES + SENDS).filter(|&n| count(&|tag, _| tag == n) == 1);
        let receives = count(&|tag, outcome| tag < RECEIVES && outcome == Err(ECANCELED));
        let sends = count(&|tag, outcome| tag >= RECEIVES && outcome == Err(ECANCELED));
        findings!(
            "back={} once={} failed={} cancelled: receives={} sends={}",
            seen.returned.len(),
            once.count(),
            log.health.has_failed(),
            receives,
            sends
        )
    }

    /// Asks for a class that has no agent, so that the far ib_core itself answers.
    fn unclaimed(&self) -> Findings {
        let agent = Agent::register(&self.near.port, Interface::General, None)?;
        let request = Mad::new(VENDOR_CLASS + 1, 1, Mad::GET, INVERT);
        let response = agent.request(Target::Host(self.far_address()), &request, TIMEOUT_MS, 0)?;
        findings!(
            "method={:#x} status={:#x}",
            response.method,
            response.status.get()
        )
    }

    fn invert(&self, timeout_ms: u16) -> Findings {
        let mut request = Mad::new(VENDOR_CLASS, 1, Mad::GET, INVERT);
        base::random::fill(&mut request.data);
        let far = Target::Host(self.far_address());
        let response = self.near.agent.request(far, &request, timeout_ms, 0)?;
        let inverted = response.data == request.data.map(|byte| !byte);
        findings!("inverted={}", inverted)
    }

    /// Sends a message, and a request with two retries.
    fn unanswered(&self) -> Findings {
        let (agent, far) = (&self.near.agent, Target::Host(self.far_address()));
        agent.send(far, &Mad::new(VENDOR_CLASS, 1, Mad::SEND, IGNORE))?;
        let outcome = agent.request(far, &Mad::new(VENDOR_CLASS, 1, Mad::GET, IGNORE), 50, 2);
        let errno = -outcome.err().ok_or(EPROTO)?.to_errno();
        self.far.log.wait(|seen| seen.ignored >= 4)?;
        findings!(
            "errno={} arrived={}",
            errno,
            self.far.log.seen.lock().ignored
        )
    }
}

struct Module {
    _ctl: Dir,
}

impl kernel::Module for Module {
    fn init(module: &'static ThisModule) -> Result<Self> {
        let probe = Arc::pin_init(new_mutex!(Probe::new()?), GFP_KERNEL)?;
        let ctl = Class::new(c"datagram-probe", module)?.device(b"ctl", probe, &FILES)?;
        Ok(Self { _ctl: ctl })
    }
}

static FILES: [Attr<Mutex<Probe>>; 2] = [
    Attr::rw(c"step", show_findings, store_step),
    Attr::ro(c"events", show_events),
];

fn show_findings(probe: &Mutex<Probe>, page: &mut Page<'_>) -> Result {
    page.put(probe.lock().findings.as_ref().ok_or(ENODATA)?.to_bytes())?;
    page.put(b"\n")
}

fn store_step(probe: &Mutex<Probe>, line: &[u8]) -> Result {
    let mut probe = probe.lock();
    probe.findings = None;
    probe.findings = probe.step(line.trim_ascii())?;
    Ok(())
}

fn show_events(probe: &Mutex<Probe>, page: &mut Page<'_>) -> Result {
    writeln!(page, "{:?}", &probe.lock().near.log.seen.lock().events[..])
}
