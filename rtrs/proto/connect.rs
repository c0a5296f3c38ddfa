// SPDX-License-Identifier: GPL-2.0

//! The private data of connect, accept and reject.

use super::{ensure, imm::Geometry, mailbox, take, Uuid, Violation};
use zerocopy::{
    little_endian::{I16, U16, U32},
    transmute, FromZeros,
};
use zerocopy_derive::{FromBytes, Immutable, IntoBytes};

/// The length of each message here.
pub const LEN: usize = 56;
/// The most connections that a path may have.
pub const MAX_CONNECTIONS: u16 = 4096;
/// The most paths that a session may have.
pub const MAX_PATHS: usize = 128;

/// A server's fresh number.
pub type ServerNonce = [u8; 24];

const MAGIC: u16 = 0x1bbd;
const VERSION: u16 = 0x0200;
const EXTENSION_MAGIC: [u8; 4] = *b"RsX1";
const NEW_KEYS: u32 = 1 << 1;
/// The flag is a C bit field: bit 0 from little-endian hosts, bit 7 from big-endian ones.
const FIRST_CONN: u8 = 0x81;

/// Extensions that one end offers, or that both have agreed on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Features {
    /// The client may have a lost path shut before it resends that path's requests.
    pub fence: bool,
    /// Small requests travel in batches through mailboxes, chunks come and go on demand,
    /// and every connection answers heartbeats.
    pub mailbox: bool,
    /// Both ends of every connection prove that they know a host's secret. It needs `fence`.
    pub proof: bool,
}

impl Features {
    /// Every extension that needs no key, or none.
    pub const fn all(on: bool) -> Self {
        Self {
            fence: on,
            mailbox: on,
            proof: false,
        }
    }

    /// The same, with the proof and what it needs if `proof` is set.
    pub const fn with_proof(self, proof: bool) -> Self {
        Self {
            fence: self.fence || proof,
            proof,
            ..self
        }
    }

    /// The extensions that are in both.
    pub const fn shared_with(self, other: Self) -> Self {
        Self {
            fence: self.fence && other.fence,
            mailbox: self.mailbox && other.mailbox,
            proof: self.proof && other.proof,
        }
    }

    /// Their names, for sysfs.
    pub const fn names(self) -> &'static str {
        match (self.fence, self.mailbox) {
            (_, true) if self.proof => "fence mailbox proof",
            (_, false) if self.proof => "fence proof",
            (true, true) => "fence mailbox",
            (true, false) => "fence",
            (false, true) => "mailbox",
            (false, false) => "none",
        }
    }

    fn encode(self) -> RawFeatures {
        match u8::from(self.fence) | u8::from(self.mailbox) << 2 | u8::from(self.proof) << 3 {
            0 => RawFeatures::new_zeroed(),
            bits => RawFeatures {
                magic: EXTENSION_MAGIC,
                bits,
            },
        }
    }
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RawFeatures {
    magic: [u8; 4],
    bits: u8,
}

impl RawFeatures {
    fn decode(&self) -> Features {
        let has = |bit: u8| self.magic == EXTENSION_MAGIC && self.bits & bit != 0;
        Features {
            fence: has(1),
            mailbox: has(4),
            proof: has(1) && has(8),
        }
    }
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Greeting {
    magic: U16,
    version: U16,
}

impl Greeting {
    const OURS: Self = Self {
        magic: U16::new(MAGIC),
        version: U16::new(VERSION),
    };

    fn check(&self) -> Result<(), Violation> {
        ensure(self.magic.get() == MAGIC, "connect data is not RTRS")?;
        let major = self.version.get() >> 8;
        ensure(major == VERSION >> 8, "unsupported RTRS version")
    }
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RawRequest {
    zero: [u8; 2],
    greeting: Greeting,
    cid: U16,
    connections: U16,
    attempt: U16,
    path: Uuid,
    session: Uuid,
    first_conn: u8,
    features: RawFeatures,
    free: [u8; 6],
}

/// What a client sends with each connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request {
    /// This connection's number within the path.
    pub cid: u16,
    /// How many connections the path has.
    pub connections: u16,
    /// Counts the path's attempts to connect, and wraps.
    pub attempt: u16,
    /// The path; kept across reconnects.
    pub path: Uuid,
    /// The session.
    pub session: Uuid,
    /// Whether a server that does not know the session may create it.
    pub may_create: bool,
    /// The extensions on offer.
    pub features: Features,
}

impl Request {
    /// The request's bytes.
    pub fn encode(&self) -> [u8; LEN] {
        transmute!(RawRequest {
            zero: [0; 2],
            greeting: Greeting::OURS,
            cid: self.cid.into(),
            connections: self.connections.into(),
            attempt: self.attempt.into(),
            path: self.path,
            session: self.session,
            first_conn: self.may_create.into(),
            features: self.features.encode(),
            free: [0; 6],
        })
    }

    /// Checks a request. Padding may follow it.
    pub fn decode(bytes: &[u8]) -> Result<Self, Violation> {
        let (raw, _) = take::<RawRequest>(bytes, "short connect request")?;
        raw.greeting.check()?;
        let (cid, connections) = (raw.cid.get(), raw.connections.get());
        ensure(connections <= MAX_CONNECTIONS, "too many connections")?;
        ensure(cid < connections, "connection number out of range")?;
        Ok(Self {
            cid,
            connections,
            attempt: raw.attempt.get(),
            path: raw.path,
            session: raw.session,
            may_create: raw.first_conn & FIRST_CONN != 0,
            features: raw.features.decode(),
        })
    }
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RawResponse {
    greeting: Greeting,
    errno: I16,
    queue_depth: U16,
    max_io_size: U32,
    max_header_size: U32,
    flags: U32,
    features: RawFeatures,
    free: [u8; 7],
    nonce: ServerNonce,
}

impl RawResponse {
    fn decode(bytes: &[u8]) -> Result<Self, Violation> {
        let (raw, _) = take::<Self>(bytes, "short connect response")?;
        raw.greeting.check()?;
        Ok(raw)
    }
}

/// The terms on which a server accepts a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Accept {
    /// The number and size of the chunks.
    pub geometry: Geometry,
    /// The part of a chunk that is not for data.
    pub max_header_size: u32,
    /// Whether a reply may change its chunk's key (`always_invalidate`).
    pub new_keys: bool,
    /// The extensions agreed on.
    pub features: Features,
}

impl Accept {
    /// The most data that one request may carry.
    pub fn max_io_size(&self) -> u32 {
        let chunk_size = self.geometry.chunk_size();
        chunk_size.saturating_sub(self.max_header_size)
    }

    /// The most data that a request may carry through a mailbox.
    pub fn max_small_io_size(&self) -> usize {
        mailbox::MAX_DATA.min(self.max_io_size() as usize)
    }

    /// The response's bytes.
    pub fn encode(&self) -> [u8; LEN] {
        self.encode_with(ServerNonce::default())
    }

    /// The same, with the server's `nonce` for the proof of one connection.
    pub fn encode_with(&self, nonce: ServerNonce) -> [u8; LEN] {
        transmute!(RawResponse {
            greeting: Greeting::OURS,
            errno: I16::ZERO,
            queue_depth: self.geometry.queue_depth().into(),
            max_io_size: self.max_io_size().into(),
            max_header_size: self.max_header_size.into(),
            flags: if self.new_keys { NEW_KEYS } else { 0 }.into(),
            features: self.features.encode(),
            free: [0; 7],
            nonce,
        })
    }

    /// Checks a response. Padding may follow it.
    pub fn decode(bytes: &[u8]) -> Result<Self, Violation> {
        let raw = RawResponse::decode(bytes)?;
        ensure(raw.errno.get() == 0, "accepted with an error")?;
        let (io, header) = (raw.max_io_size.get(), raw.max_header_size.get());
        ensure(io >= 4096 && header >= 512, "chunks are too small")?;
        Ok(Self {
            geometry: Geometry::new(raw.queue_depth.get().into(), io.saturating_add(header))?,
            max_header_size: header,
            new_keys: raw.flags.get() & NEW_KEYS != 0,
            features: raw.features.decode(),
        })
    }
}

/// A message without the padding that the connection manager adds.
pub fn unpadded(bytes: &[u8]) -> Result<[u8; LEN], Violation> {
    Ok(take(bytes, "short connect data")?.0)
}

/// The bytes of a rejection with a positive `errno`.
pub fn encode_reject(errno: u16) -> [u8; LEN] {
    transmute!(RawResponse {
        greeting: Greeting::OURS,
        errno: (errno as i16).wrapping_neg().into(),
        ..RawResponse::new_zeroed()
    })
}

/// The positive errno in a rejection.
pub fn decode_reject(bytes: &[u8]) -> Result<u16, Violation> {
    let errno = RawResponse::decode(bytes)?.errno.get();
    ensure(errno < 0, "rejected without an error")?;
    Ok(errno.unsigned_abs())
}
