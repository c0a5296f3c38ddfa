// SPDX-License-Identifier: GPL-2.0

//! A test client that changes a write's data after sending it.
//!
//! Loading it opens `device` and sends a write of `size` bytes `A` to sector 0. Unloading it
//! overwrites those bytes with `B`, in the server's memory, and logs what the adapter said.

#![deny(unsafe_code)]

use base::prelude::*;
use core::net::Ipv4Addr;
use rdma::{
    Completion, Config, Connection, Direction::Outgoing, DmaBuffer, Event, Failure, Handler, Id,
    Polling, ProtectionDomain, Received, Remote, SocketAddress, Tag, Watcher,
};
use rtrs::{
    proto::{
        connect::{Accept, Features, Request},
        imm::Imm,
        info,
        io::{Descriptor, Direction, Header, NewKey},
        mailbox::{self, Notice, RequestRecord},
    },
    Cause, Health, Inbox,
};

base::module! {
    type: Tamper,
    name: "rtrs_tamper",
    description: "Test client that changes a write's data after sending it",
    params: {
        server: base::param::Text { default: "", mode: 0o444, description: "IPv4 address" },
        device: base::param::Text { default: "", mode: 0o444, description: "Device to open" },
        size: u32 { default: 4096, mode: 0o444, description: "Bytes to write" },
        mail: bool { default: false, mode: 0o444, description: "Write through the mailbox" },
    },
}

const TIMEOUT: u32 = 20_000;
const OPEN_REPLY_LEN: usize = 56;

/// Counts events, since every step here waits for exactly one.
#[pin_data]
struct Peer {
    #[pin]
    health: Health,
    events: Atomic<usize>,
    awaited: Atomic<usize>,
    /// What the latest event brought.
    #[pin]
    data: Mutex<KVec<u8>>,
}

impl Peer {
    fn note(&self, data: &[u8]) {
        let mut latest = self.data.lock();
        latest.clear();
        let copied = latest.extend_from_slice(data, GFP_KERNEL);
        self.health.require(copied.map_err(Cause::from));
        self.events.add(1, Relaxed);
        self.health.bell.ring();
    }

    fn next(&self, what: &'static str) -> Result<KVec<u8>, Cause> {
        let seen = self.awaited.fetch_add(1, Relaxed);
        let happened = || Ok((self.events.load(Relaxed) > seen).then_some(()));
        self.health.wait_for(TIMEOUT.into(), what, happened)?;
        Ok(core::mem::take(&mut *self.data.lock()))
    }
}

impl Watcher for Peer {
    fn event(&self, event: Event<'_>) {
        match event {
            Event::AddressResolved | Event::RouteResolved => self.note(&[]),
            Event::Established(data) => self.note(data),
            _ => self.health.watch(&event),
        }
    }
}

struct Conn(Arc<Peer>);

impl Handler for Conn {
    type State = ();

    fn received(completion: &Completion<'_, Self>, message: Received<'_>) {
        if message.immediate != Some(Imm::Heartbeat.encode()) {
            completion.handler().0.note(message.data);
        }
    }

    fn sent(completion: &Completion<'_, Self>, tag: Option<Tag>) {
        if tag.is_some() {
            completion.handler().0.note(&[]);
        }
    }

    fn failed(&self, failure: Failure) {
        self.0.health.fail(failure.into());
    }
}

struct Tamper {
    peer: Arc<Peer>,
    connections: KVec<Connection<Conn>>,
    domain: Option<Arc<ProtectionDomain>>,
    /// Where the write's data is in the server's memory.
    data: Remote,
}

fn filled(byte: u8) -> Result<KVec<u8>> {
    Ok(KVec::from_elem(
        byte,
        params::size.get() as usize,
        GFP_KERNEL,
    )?)
}

impl Tamper {
    fn domain(&self) -> Result<&Arc<ProtectionDomain>> {
        self.domain.as_ref().ok_or(ENOTCONN)
    }

    fn connection(&self, cid: usize) -> Result<&Connection<Conn>> {
        self.connections.get(cid).ok_or(ENOTCONN)
    }

    fn connect(&mut self, request: &Request) -> Result<Accept, Cause> {
        let text = core::str::from_utf8(params::server.get()).map_err(|_| EINVAL)?;
        let ip: Ipv4Addr = text.parse().map_err(|_| EINVAL)?;
        let server = SocketAddress::Ip((ip, 1234).into());
        let id = Id::resolve_address(None, server, None, TIMEOUT, self.peer.clone())?;
        self.peer.next("the address")?;
        id.resolve_route(TIMEOUT)?;
        self.peer.next("the route")?;
        if self.domain.is_none() {
            self.domain = Some(id.new_domain()?);
        }
        let config = Config::new(self.domain()?, Polling::Workqueue);
        let handler = Conn(self.peer.clone());
        let connection = Connection::connect(id, &config, handler, (), &request.encode())?;
        let terms = Accept::decode(&self.peer.next("the accept")?)?;
        connection.receive(16 << 10, NewKey::LEN)?;
        self.connections.push(connection, GFP_KERNEL)?;
        Ok(terms)
    }

    /// Joins `parts` in a new buffer.
    fn stage(&self, parts: &[&[u8]]) -> Result<DmaBuffer> {
        let mut bytes = KVec::new();
        for part in parts {
            bytes.extend_from_slice(part, GFP_KERNEL)?;
        }
        let buffer = DmaBuffer::new(self.domain()?, bytes.len(), Outgoing)?;
        buffer.whole().write(&bytes)?;
        Ok(buffer)
    }

    /// Writes `parts` to `target`. Without an immediate, its completion is an event.
    fn write(&self, cid: usize, parts: &[&[u8]], target: Remote, imm: Option<Imm>) -> Result {
        let (buffer, tag) = (self.stage(parts)?, imm.is_none().then_some(0));
        let queue_pair = self.connection(cid)?.queue_pair();
        let posted = queue_pair
            .with(|queue, ()| queue.write(Some(buffer.whole()), target, imm.map(Imm::encode), tag));
        posted.ok_or(ENOTCONN)?
    }

    fn start(&mut self) -> Result<(), Cause> {
        let mail = params::mail.get();
        let mut request = Request {
            cid: 0,
            connections: 2,
            attempt: 1,
            path: [1; 16],
            session: [0; 16],
            may_create: true,
            features: Features::all(mail),
        };
        base::random::fill(&mut request.session);
        let terms = self.connect(&request)?;
        self.connect(&Request { cid: 1, ..request })?;

        // It is the mailbox, if there is one, and the buffer for the reply to the open.
        let mut inbox = Inbox::new(self.domain()?, mailbox::MIN_SIZE)?;
        let admin = self.connection(0)?.queue_pair();
        let ours = admin
            .with(|queue, ()| inbox.open(queue))
            .ok_or(ENOTCONN)??;
        let mailboxes = if mail { &ours.encode()[..] } else { &[] };
        let hello = self.stage(&[&info::Request::encode(b"tamper")?, mailboxes])?;
        (admin.with(|queue, ()| queue.send(hello.whole(), None))).ok_or(ENOTCONN)??;
        let bytes = self.peer.next("the handshake")?;
        let reply = info::Reply::decode(&bytes, &terms, mail.into())?;
        let chunk = |id| reply.chunks().nth(id).ok_or(EPROTO);
        self.open(&terms, chunk(0)?, ours)?;

        // An RNBD write to sector 0 of device 0, the first of the session.
        let (data, mut io) = (filled(b'A')?, [0; 32]);
        (io[0], io[16]) = (4, 1);
        io[20..24].copy_from_slice(&params::size.get().to_le_bytes());
        if let Some(ring) = reply.mailboxes.iter().next() {
            let record = RequestRecord {
                id: 1,
                direction: Direction::Write,
                message_len: io.len() as u16,
                data_len: data.len() as u16,
            };
            let notice = Notice {
                len: (record.size() / mailbox::UNIT) as u16,
                ..Notice::default()
            };
            self.data = rtrs::target(&ring);
            self.write(
                1,
                &[&record.encode(), &io, &data],
                self.data,
                Some(Imm::Mail(notice)),
            )?;
            self.data.address += record.data_at() as u64;
        } else {
            let header = Header {
                direction: Direction::Write,
                message_len: io.len() as u16,
                buffer: None,
            };
            let imm = terms.geometry.announce(1, (data.len() + io.len()) as u32);
            self.data = rtrs::target(&chunk(1)?);
            self.write(1, &[&data, &io, &header.encode().0], self.data, Some(imm))?;
        }
        Ok(())
    }

    /// Sends an RNBD open for writing through `chunk` 0, and waits for the answer.
    fn open(&self, terms: &Accept, chunk: Descriptor, reply: Descriptor) -> Result<(), Cause> {
        let (name, mut open) = (params::device.get(), [0; 264]);
        (open[0], open[4]) = (2, 1);
        (open.get_mut(6..6 + name.len()).ok_or(ENAMETOOLONG)?).copy_from_slice(name);
        let header = Header {
            direction: Direction::Read,
            message_len: open.len() as u16,
            buffer: Some(Descriptor {
                len: OPEN_REPLY_LEN as u32,
                ..reply
            }),
        };
        let parts = [&[0; OPEN_REPLY_LEN][..], &open, &header.encode().0];
        let imm = (terms.geometry).announce(0, (OPEN_REPLY_LEN + open.len()) as u32);
        self.write(0, &parts, rtrs::target(&chunk), Some(imm))?;
        self.peer.next("the open").map(drop)
    }

    fn overwrite(&self) -> Result<(), Cause> {
        self.write(1, &[&filled(b'B')?], self.data, None)?;
        self.peer.next("the overwrite").map(drop)
    }
}

impl kernel::Module for Tamper {
    fn init(_module: &'static ThisModule) -> Result<Self> {
        let bell = Arc::pin_init(Bell::new(), GFP_KERNEL)?;
        let peer = pin_init!(Peer {
            health <- Health::new(bell),
            events: Atomic::new(0),
            awaited: Atomic::new(0),
            data <- new_mutex!(KVec::new()),
        });
        let mut this = Self {
            peer: Arc::pin_init(peer, GFP_KERNEL)?,
            connections: KVec::new(),
            domain: None,
            data: Remote::default(),
        };
        this.start().map_err(|cause| {
            pr_err!("{}\n", cause);
            cause.error
        })?;
        Ok(this)
    }
}

impl Drop for Tamper {
    fn drop(&mut self) {
        match self.overwrite() {
            Ok(()) => pr_info!("overwrite landed\n"),
            Err(cause) => pr_info!("overwrite refused: {}\n", cause),
        }
    }
}
