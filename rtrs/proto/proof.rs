// SPDX-License-Identifier: GPL-2.0

//! The two messages by which the ends of a connection prove that they know a host's secret.

use super::{address::Address, connect, ensure, host::Host, take, Violation};
use zerocopy::{little_endian::U16, transmute};
use zerocopy_derive::{FromBytes, Immutable, IntoBytes};

/// An HMAC-SHA256.
pub type Mac = [u8; 32];
/// The client's fresh number. The server's is in its accept.
pub type Nonce = [u8; 32];

const CLAIM: u16 = 0x100;
const VERDICT: u16 = 0x101;

/// Who makes a proof. It is part of what is signed, so that none can be sent back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// In a [`Claim`].
    Client = 1,
    /// In a [`Verdict`].
    Server = 2,
}

/// What both ends have seen of the making of one connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Exchange {
    /// As it was sent. It has the session, the path, the connection's number and the offer.
    pub request: [u8; connect::LEN],
    /// As it was sent. It has what was agreed, and the server's nonce.
    pub accept: [u8; connect::LEN],
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct Statement {
    label: [u8; 12],
    role: u8,
    host: [u8; 64],
    request: [u8; connect::LEN],
    accept: [u8; connect::LEN],
    ends: [[u8; 17]; 2],
    nonce: Nonce,
}

impl Exchange {
    /// What the end with that `role` signs. `ends` are the client's address and the server's.
    pub fn statement(
        &self,
        role: Role,
        host: &Host,
        ends: [Address; 2],
        nonce: &Nonce,
    ) -> [u8; size_of::<Statement>()] {
        transmute!(Statement {
            label: *b"RTRS-PROOF-1",
            role: role as u8,
            host: host.padded(),
            request: self.request,
            accept: self.accept,
            ends: ends.map(encode_address),
            nonce: *nonce,
        })
    }
}

fn encode_address(address: Address) -> [u8; 17] {
    let (family, octets): (u8, &[u8]) = match &address {
        Address::V4(octets) => (1, octets),
        Address::V6(octets) => (2, octets),
        Address::Gid(octets) => (3, octets),
    };
    let mut bytes = core::iter::once(&family).chain(octets);
    core::array::from_fn(|_| bytes.next().copied().unwrap_or(0))
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RawClaim {
    kind: U16,
    zero: [u8; 6],
    host: [u8; 64],
    nonce: Nonce,
    macs: [Mac; 2],
}

/// The client's first message on each connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Claim {
    /// Who it says that it is.
    pub host: Host,
    /// New for each connection.
    pub nonce: Nonce,
    /// By the secret that it prefers, and by its other one or else the same.
    pub macs: [Mac; 2],
}

impl Claim {
    /// Its length.
    pub const LEN: usize = size_of::<RawClaim>();

    /// Its bytes.
    pub fn encode(&self) -> [u8; Self::LEN] {
        transmute!(RawClaim {
            kind: CLAIM.into(),
            zero: [0; 6],
            host: self.host.padded(),
            nonce: self.nonce,
            macs: self.macs,
        })
    }

    /// Checks its form.
    pub fn decode(bytes: &[u8]) -> Result<Self, Violation> {
        let (raw, _) = take::<RawClaim>(bytes, "short proof")?;
        ensure(raw.kind.get() == CLAIM, "message before the proof")?;
        let name = raw.host.split(|byte| *byte == 0).next();
        let host = (name.and_then(Host::new)).filter(|host| host.padded() == raw.host);
        Ok(Self {
            host: host.ok_or(Violation("bad name of a host"))?,
            nonce: raw.nonce,
            macs: raw.macs,
        })
    }
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RawVerdict {
    kind: U16,
    errno: U16,
    zero: [u8; 4],
    mac: Mac,
}

/// The server's first message on each connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// It has let the path in, and proves itself by the secret that it has found in the claim.
    Proved(Mac),
    /// It has not, for this positive errno. Anybody could say so.
    Refused(u16),
}

impl Verdict {
    /// Its length.
    pub const LEN: usize = size_of::<RawVerdict>();

    /// Its bytes.
    pub fn encode(&self) -> [u8; Self::LEN] {
        let (errno, mac) = match *self {
            Self::Proved(mac) => (0, mac),
            Self::Refused(errno) => (errno, Mac::default()),
        };
        transmute!(RawVerdict {
            kind: VERDICT.into(),
            errno: errno.into(),
            zero: [0; 4],
            mac,
        })
    }

    /// Checks its form.
    pub fn decode(bytes: &[u8]) -> Result<Self, Violation> {
        let (raw, _) = take::<RawVerdict>(bytes, "short proof")?;
        ensure(raw.kind.get() == VERDICT, "message before the proof")?;
        Ok(match raw.errno.get() {
            0 => Self::Proved(raw.mac),
            errno => Self::Refused(errno),
        })
    }
}
