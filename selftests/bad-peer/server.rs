// SPDX-License-Identifier: GPL-2.0

//! A server that keeps to the protocol, in steps at which a case can leave it, and the admin who
//! has the client module map a disk from it.

use crate::{
    disk::Disk,
    expect,
    path::{self, Path, CLIENT, DATA, RING_LEN, SERVER},
    proof::Exchange,
    unique, wait_until,
    wire::{self, imm, past, Fields, UNIT},
    Result,
};
use std::{
    collections::VecDeque,
    fs, io,
    net::SocketAddrV4,
    thread::{self, JoinHandle},
};
use user_verbs::{Event, Id, Remote};

const PORT: u16 = 1235;
const CONTROL: &str = "/sys/class/rnbd-client/ctl";
pub const DEPTH: usize = 4;
pub const CHUNK_SIZE: usize = 32 << 10;
/// What the disk is full of.
pub const BYTE: u8 = 0x5a;

/// A system call that waits for this server.
pub type Job<T> = JoinHandle<io::Result<T>>;

#[derive(Clone, Copy, PartialEq)]
pub enum Terms {
    /// No extensions, and `always_invalidate=N`.
    Plain,
    /// Both extensions, and `always_invalidate=Y`.
    Extended,
}

pub struct Request {
    pub cid: usize,
    pub id: usize,
    message: Vec<u8>,
    read_len: usize,
    /// Where a read's data goes, unless it came by mail.
    pub target: Option<Remote>,
}

pub struct Server {
    pub path: Path,
    terms: Terms,
    session: String,
    listener: Option<Id>,
    map: Option<Job<()>>,
    /// For each connection but the first: where the next batch goes, and where the client's lies.
    rings: Vec<(Remote, usize)>,
    requests: VecDeque<Request>,
    /// How each connection was made.
    pub exchanges: Vec<Exchange>,
    pub session_info_reply: Vec<u8>,
    pub open_reply: Vec<u8>,
}

/// The result of a `job` that no longer depends on this server, with any errno.
pub fn outcome<T>(job: Job<T>) -> Result<std::result::Result<T, i32>> {
    wait_until("the client's system call", || job.is_finished())?;
    let result = job.join().map_err(|_| "a thread panicked")?;
    Ok(result.map_err(|error| error.raw_os_error().unwrap_or(-1)))
}

impl Server {
    /// Runs `body` while the client tries to map a disk with these `options`, and then unmaps it.
    pub fn run(terms: Terms, options: &str, body: impl FnOnce(&mut Self) -> Result) -> Result {
        let (path, session) = (Path::new()?, format!("victim{}", unique()));
        let listener = Id::listen(&path.channel, SocketAddrV4::new(SERVER, PORT))?;
        let line = format!(
            "sessname={session} dest_port={PORT} path=ip:{CLIENT},ip:{SERVER} no_path_timeout=0 device_path=disk {options}"
        );
        let mut server = Self {
            path,
            terms,
            session,
            listener: Some(listener),
            map: Some(thread::spawn(|| {
                fs::write(format!("{CONTROL}/map_device"), line)
            })),
            rings: Vec::new(),
            requests: VecDeque::new(),
            exchanges: Vec::new(),
            session_info_reply: wire::session_info().with16(0, 1),
            open_reply: wire::open_reply(),
        };
        let result = body(&mut server);

        let (map, link) = (server.map.take(), server.link());
        let session = format!("/sys/class/rtrs-client/{}", server.session);
        drop(server);
        map.map(outcome).transpose()?;
        if fs::exists(&link)? {
            fs::write(format!("{link}/rnbd/unmap_device"), "force")?;
        }
        let gone = wait_until("the session's end", || {
            fs::exists(&session).is_ok_and(|is| !is)
        });
        result.and(gone)
    }

    fn link(&self) -> String {
        format!("{CONTROL}/devices/disk@{}", self.session)
    }

    /// The next request to connect, with its private data.
    pub fn connect_request(&mut self) -> Result<(Id, Vec<u8>)> {
        loop {
            if let Event::Request(id, request) = self.path.event()? {
                return Ok((id, request));
            }
        }
    }

    pub fn terms(&self) -> Vec<u8> {
        let extended = self.terms == Terms::Extended;
        wire::accept(DEPTH, CHUNK_SIZE, extended, extended)
    }

    /// Accepts one connection, and returns how many the path has.
    pub fn accept_one(&mut self, terms: &[u8]) -> Result<usize> {
        let (id, request) = self.connect_request()?;
        self.path.add(id)?.accept(terms)?;
        self.exchanges.push(Exchange::new(&request, terms));
        Ok(request.field(8, 2))
    }

    /// Accepts the path, but none of its later attempts.
    pub fn accept_all(&mut self, terms: &[u8]) -> Result {
        for _ in 1..self.accept_one(terms)? {
            self.accept_one(terms)?;
        }
        self.listener = None;
        Ok(())
    }

    /// The same on its own terms. Returns the reply to the path's info request.
    pub fn accept(&mut self) -> Result<Vec<u8>> {
        self.accept_all(&self.terms())?;
        self.info_reply()
    }

    /// Waits for the info request, and returns the reply to it.
    pub fn info_reply(&mut self) -> Result<Vec<u8>> {
        let request = self.path.message()?.data;
        let (chunks, rings) = match self.terms {
            Terms::Plain => (DEPTH, 1..1),
            Terms::Extended => (DEPTH - 1, 1..self.exchanges.len()),
        };
        let mut reply = vec![0; 8].with16(0, 1).with16(2, chunks as u16);
        reply.extend((0..chunks).flat_map(|id| self.chunk(id)));
        for cid in rings {
            let ours = path::ring(cid);
            self.rings
                .push((request.remote(272 + 16 * (cid - 1)), ours));
            reply.extend(wire::descriptor(self.path.memory().remote(ours), RING_LEN));
        }
        Ok(reply)
    }

    pub fn chunk(&self, id: usize) -> Vec<u8> {
        wire::descriptor(
            self.path.memory().remote(DATA + id * CHUNK_SIZE),
            CHUNK_SIZE,
        )
    }

    pub fn shake_hands(&mut self) -> Result {
        let reply = self.accept()?;
        self.path.send(0, &reply, None)
    }

    /// Serves until the map has ended, and returns its errno or 0.
    pub fn finish_map(&mut self) -> Result<i32> {
        let map = self.map.take().ok_or("the map has ended already")?;
        Ok(self.serve(map)?.err().unwrap_or(0))
    }

    /// Checks that the map fails with `errno`, while this server does nothing more.
    pub fn map_fails(&mut self, errno: i32) -> Result {
        let map = self.map.take().ok_or("the map has ended already")?;
        self.path.wait("the map to fail", |path| {
            (path.closed || map.is_finished()).then_some(())
        })?;
        expect("result of the map", outcome(map)?, Err(errno))
    }

    /// Gets as far as a mapped disk.
    pub fn map(&mut self) -> Result {
        self.shake_hands()?;
        expect("errno of the map", self.finish_map()?, 0)
    }

    /// Answers requests until `job` has ended.
    pub fn serve<T>(&mut self, job: Job<T>) -> Result<std::result::Result<T, i32>> {
        loop {
            self.path.wait("the client", |path| {
                (path.closed || job.is_finished() || !path.messages.is_empty()).then_some(())
            })?;
            if self.path.closed || job.is_finished() {
                return outcome(job);
            }
            self.take_requests()?;
            while let Some(request) = self.requests.pop_front() {
                self.answer(&request)?;
            }
        }
    }

    /// Has the client read `len` bytes from its disk.
    pub fn start_read(&self, len: usize) -> Result<Job<Vec<u8>>> {
        let directory = fs::canonicalize(self.link())?;
        let name = directory.file_name().ok_or("the disk has no name")?;
        let disk = Disk::open(&format!("/dev/{}", name.to_string_lossy()))?;
        Ok(thread::spawn(move || disk.read(0, len)))
    }

    pub fn request(&mut self) -> Result<Request> {
        loop {
            match self.requests.pop_front() {
                Some(request) => return Ok(request),
                None => self.take_requests()?,
            }
        }
    }

    /// Waits for a message, and queues the requests that it announces. None may carry data.
    fn take_requests(&mut self) -> Result {
        let message = self.path.message()?;
        let (cid, immediate) = (message.cid, message.immediate.ok_or("no immediate")?);
        let memory = self.path.memory();
        if immediate & imm::TYPE == imm::REQUEST {
            let (id, offset) = (immediate >> 26, immediate & ((1 << 26) - 1));
            let at = DATA + id as usize * CHUNK_SIZE + offset as usize;
            let header = memory.read(at..at + 24);
            let has_buffer = header.field(0, 2) == 3 && header.field(6, 2) == 1;
            self.requests.push_back(Request {
                cid,
                id: id as usize,
                message: memory.read(at - header.field(2, 2)..at),
                read_len: if has_buffer { header.field(20, 4) } else { 0 },
                target: Some(header.remote(8)),
            });
            return Ok(());
        }
        expect("type of immediate", immediate & imm::TYPE, imm::MAIL)?;
        let at = &mut self.rings[cid - 1].1;
        let end = *at + ((immediate >> 13) & 0x1fff) as usize * UNIT;
        while *at < end {
            let header = memory.read(*at..*at + 8);
            let message = *at + 8..*at + 8 + header.field(4, 2);
            *at = message.end.next_multiple_of(UNIT);
            self.requests.push_back(Request {
                cid,
                id: header.field(0, 2),
                message: memory.read(message),
                read_len: header.field(6, 2),
                target: None,
            });
        }
        Ok(())
    }

    /// Answers with success.
    pub fn answer(&mut self, request: &Request) -> Result {
        let data = match request.message.field(0, 2) {
            0 => self.session_info_reply.clone(),
            2 => self.open_reply.clone(),
            _ => vec![BYTE; request.read_len],
        };
        let Some(target) = request.target else {
            return self.mail(
                request.cid,
                &wire::record(request.id, 0, &[], data.len(), &data),
            );
        };
        if !data.is_empty() {
            self.path.write(request.cid, &data, target, None)?;
        }
        self.reply(request.cid, request.id, 0)
    }

    /// Ends a request in a chunk.
    pub fn reply(&mut self, cid: usize, id: usize, errno: u32) -> Result {
        let immediate = imm::REPLY | (errno << imm::ERRNO_SHIFT) | id as u32;
        match self.terms {
            Terms::Plain => self.path.signal(cid, immediate),
            Terms::Extended => {
                let key = wire::new_key(id, self.path.memory().remote(0).key);
                self.path.send(cid, &key, Some(immediate))
            }
        }
    }

    /// Sends a batch. No case sends or gets enough to reach the end of a ring.
    pub fn mail(&mut self, cid: usize, batch: &[u8]) -> Result {
        let to = self.rings[cid - 1].0;
        self.rings[cid - 1].0 = past(to, batch.len());
        self.path
            .write(cid, batch, to, Some(wire::mail(batch.len())))
    }

    /// Waits for the client to close the path, and checks the `cause` that it gives.
    pub fn await_close(&mut self, cause: &str) -> Result {
        self.path.await_close()?;
        let file = format!(
            "/sys/class/rtrs-client/{}/paths/ip:{CLIENT}@ip:{SERVER}/events",
            self.session
        );
        let events = fs::read_to_string(file)?;
        let lost = events.lines().find(|line| line.contains(" disconnected: "));
        ensure!(
            lost.is_some_and(|line| line.contains(cause)),
            "wanted {cause:?}, got {events:?}"
        );
        Ok(())
    }
}
