// SPDX-License-Identifier: GPL-2.0

//! A client that keeps to the protocol, in steps at which a case can leave it.

use crate::{
    expect,
    path::{self, Path, CLIENT, DATA, RING_LEN, SERVER},
    proof::Exchange,
    unique,
    wire::{self, imm, past, Fields, UNIT},
    Result,
};
use std::net::SocketAddrV4;
use user_verbs::{Event, Id, Remote};

const PORT: u16 = 1234;

/// Whether the extensions are offered.
#[derive(Clone, Copy, PartialEq)]
pub enum Wire {
    Plain,
    Extended,
}

/// What goes with a user message.
#[derive(Clone, Copy)]
pub enum Transfer<'a> {
    Read(usize),
    Write(&'a [u8]),
}

/// An errno, and the data of a successful read.
pub type Reply = (i32, Vec<u8>);

/// A session with one path: the admin connection and one for I/O.
pub struct Client {
    pub path: Path,
    pub number: u64,
    wire: Wire,
    pub depth: usize,
    pub chunk_size: usize,
    new_keys: bool,
    pub chunks: Vec<Remote>,
    /// How each connection was made.
    pub exchanges: Vec<Exchange>,
    /// Where the next batch goes, and where the server's next one lies.
    outbox: Remote,
    inbox: usize,
}

impl Transfer<'_> {
    pub fn record(self, id: usize, message: &[u8]) -> Vec<u8> {
        match self {
            Self::Read(len) => wire::record(id, 0, message, len, &[]),
            Self::Write(data) => wire::record(id, 1, message, data.len(), data),
        }
    }

    fn read_len(self) -> usize {
        match self {
            Self::Read(len) => len,
            Self::Write(_) => 0,
        }
    }
}

impl Client {
    pub fn new(wire: Wire) -> Result<Self> {
        Ok(Self {
            path: Path::new()?,
            number: unique(),
            wire,
            depth: 0,
            chunk_size: 0,
            new_keys: false,
            chunks: Vec::new(),
            exchanges: Vec::new(),
            outbox: Remote::default(),
            inbox: path::ring(1),
        })
    }

    /// Has both connections.
    pub fn connected(wire: Wire) -> Result<Self> {
        let mut client = Self::new(wire)?;
        client.add_connection(0)?;
        client.add_connection(1)?;
        Ok(client)
    }

    /// Has shaken hands, and had a request answered.
    pub fn ready(wire: Wire) -> Result<Self> {
        let mut client = Self::connected(wire)?;
        client.shake_hands(&client.info_request())?;
        client.greet()?;
        Ok(client)
    }

    pub fn connect_request(&self, cid: u16) -> Vec<u8> {
        wire::connect(self.number, self.wire == Wire::Extended).with16(6, cid)
    }

    /// Returns the errno of the rejection, or 0.
    pub fn connect(&mut self, request: &[u8]) -> Result<i32> {
        let (from, to) = (
            SocketAddrV4::new(CLIENT, 0),
            SocketAddrV4::new(SERVER, PORT),
        );
        let id = Id::resolve_address(&self.path.channel, from, to)?;
        ensure!(matches!(self.path.event()?, Event::Resolved), "no address");
        id.resolve_route()?;
        ensure!(matches!(self.path.event()?, Event::Resolved), "no route");
        self.path.add(id)?.connect(request)?;
        match self.path.event()? {
            Event::Established(accept) => {
                self.depth = accept.field(6, 2);
                self.chunk_size = accept.field(8, 4) + accept.field(12, 4);
                self.new_keys = accept.field(16, 4) & 2 != 0;
                self.exchanges.push(Exchange::new(request, &accept));
                Ok(0)
            }
            Event::Rejected(reject) => Ok(-i32::from(reject.field(4, 2) as i16)),
            _ => Err("neither accepted nor rejected".into()),
        }
    }

    pub fn add_connection(&mut self, cid: u16) -> Result {
        expect("errno", self.connect(&self.connect_request(cid))?, 0)?;
        ensure!(self.depth != 0, "rejected without an errno");
        Ok(())
    }

    pub fn info_request(&self) -> Vec<u8> {
        let mut request = vec![0; 272].with(2, format!("bad{}", self.number).as_bytes());
        if self.wire == Wire::Extended {
            let ring = self.path.memory().remote(path::ring(1));
            request.extend(wire::descriptor(ring, RING_LEN));
        }
        request
    }

    pub fn shake_hands(&mut self, request: &[u8]) -> Result {
        self.path.send(0, request, None)?;
        let reply = self.path.message()?.data;
        let count = reply.field(2, 2);
        self.chunks = (0..count).map(|n| reply.remote(8 + 16 * n)).collect();
        if self.wire == Wire::Extended {
            self.outbox = reply.remote(8 + 16 * count);
        }
        Ok(())
    }

    /// Shows that the path works.
    pub fn greet(&mut self) -> Result {
        let (errno, _) = self.call(0, 0, &wire::session_info(), Transfer::Read(36))?;
        expect("errno of the session info", errno, 0)
    }

    /// Returns the device's id.
    pub fn open(&mut self, name: &str, writable: bool) -> Result<u32> {
        let (errno, reply) = self.call(0, 0, &wire::open(name, writable), Transfer::Read(56))?;
        expect("errno of the open", errno, 0)?;
        Ok(reply.field(4, 4) as u32)
    }

    /// The immediate of a request whose header is at `offset` in chunk `id`.
    pub fn place(&self, id: usize, offset: usize) -> u32 {
        let id_bits = self.depth.next_power_of_two().ilog2();
        imm::REQUEST | ((id << (28 - id_bits)) | offset) as u32
    }

    /// Where the data of reads goes.
    pub fn buffer(&self) -> Remote {
        self.path.memory().remote(DATA)
    }

    /// Puts `body` at `at` in chunk `id`, and announces the `header` that follows it.
    pub fn put(&mut self, cid: usize, id: usize, at: usize, body: &[u8], header: &[u8]) -> Result {
        let (to, place) = (past(self.chunks[id], at), self.place(id, at + body.len()));
        self.path
            .write(cid, &[body, header].concat(), to, Some(place))
    }

    /// Sends a request through chunk `id`.
    pub fn request(&mut self, cid: usize, id: usize, message: &[u8], transfer: Transfer) -> Result {
        match transfer {
            Transfer::Read(len) => {
                let header = wire::read_header(message.len(), self.buffer(), len);
                self.put(cid, id, len, message, &header)
            }
            Transfer::Write(data) => {
                let header = wire::write_header(message.len());
                self.put(cid, id, 0, &[data, message].concat(), &header)
            }
        }
    }

    /// Waits for the reply to that request.
    pub fn reply(&mut self, id: usize, transfer: Transfer) -> Result<Reply> {
        let reply = self.path.message()?;
        let immediate = reply.immediate.ok_or("reply without an immediate")?;
        let errno = (immediate & !imm::TYPE) >> imm::ERRNO_SHIFT;
        expect(
            "reply",
            immediate,
            imm::REPLY | (errno << imm::ERRNO_SHIFT) | id as u32,
        )?;
        if self.new_keys && !(self.wire == Wire::Extended && reply.data.is_empty()) {
            self.chunks[id].key = reply.data.field(4, 4) as u32;
        }
        let len = if errno == 0 { transfer.read_len() } else { 0 };
        Ok((errno as i32, self.path.memory().read(DATA..DATA + len)))
    }

    pub fn call(
        &mut self,
        cid: usize,
        id: usize,
        message: &[u8],
        transfer: Transfer,
    ) -> Result<Reply> {
        self.request(cid, id, message, transfer)?;
        self.reply(id, transfer)
    }

    /// Sends a batch. No case sends or gets enough to reach the end of a ring.
    pub fn mail(&mut self, batch: &[u8]) -> Result {
        let to = self.outbox;
        self.outbox = past(to, batch.len());
        self.path.write(1, batch, to, Some(wire::mail(batch.len())))
    }

    /// Waits for a batch of replies. A lone one has `read_len` bytes.
    pub fn mailed_replies(&mut self, read_len: usize) -> Result<Vec<Reply>> {
        let immediate = self.path.message()?.immediate.unwrap_or(0);
        let (memory, mut at) = (self.path.memory(), self.inbox);
        if immediate & imm::TYPE == imm::LONE_REPLY {
            self.inbox += read_len.next_multiple_of(UNIT);
            return Ok(vec![(0, memory.read(at..at + read_len))]);
        }
        expect("type of immediate", immediate & imm::TYPE, imm::MAIL)?;
        self.inbox += ((immediate >> 13) & 0x1fff) as usize * UNIT;
        let mut replies = Vec::new();
        while at < self.inbox {
            let header = memory.read(at..at + 8);
            let end = at + 8 + header.field(6, 2);
            replies.push((header.field(2, 2) as i32, memory.read(at + 8..end)));
            at = end.next_multiple_of(UNIT);
        }
        Ok(replies)
    }

    pub fn call_by_mail(&mut self, id: usize, message: &[u8], transfer: Transfer) -> Result<Reply> {
        self.mail(&transfer.record(id, message))?;
        loop {
            if let Some(reply) = self.mailed_replies(transfer.read_len())?.pop() {
                return Ok(reply);
            }
        }
    }

    /// Waits for the server to close the path, which it must do without answering.
    pub fn await_close(&mut self) -> Result {
        self.path.await_close()?;
        let answers = &self.path.messages;
        ensure!(answers.is_empty(), "the server answered: {answers:?}");
        Ok(())
    }
}
