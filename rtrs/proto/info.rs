// SPDX-License-Identifier: GPL-2.0

//! The handshake that names a session and hands out its keys.

use super::{connect::Accept, ensure, host::Host, io::Descriptor, mailbox, take, Violation};
use core::num::NonZeroU32;
use zerocopy::{little_endian::U16, transmute, FromZeros};
use zerocopy_derive::{FromBytes, Immutable, IntoBytes};

/// The longest session name.
pub const MAX_NAME: usize = 254;
/// The length of a request, without mailbox descriptors.
pub const REQUEST_LEN: usize = 272;
/// The length of a reply, without descriptors.
pub const REPLY_LEN: usize = 8;

const REQUEST: u16 = 0;
const REPLY: u16 = 1;

/// A run of descriptors, all of which have been checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Descriptors<'a>(&'a [u8]);

impl<'a> Descriptors<'a> {
    fn take(
        bytes: &'a [u8],
        count: usize,
        check: impl Fn(Descriptor) -> Result<(), Violation>,
    ) -> Result<(Self, &'a [u8]), Violation> {
        let (run, rest) = bytes
            .split_at_checked(count.saturating_mul(Descriptor::LEN))
            .ok_or(Violation("handshake lacks descriptors"))?;
        run.chunks_exact(Descriptor::LEN)
            .try_for_each(|raw| check(Descriptor::decode(raw)?))?;
        Ok((Self(run), rest))
    }

    fn mailboxes(bytes: &'a [u8], count: usize) -> Result<Self, Violation> {
        let (run, _) = Self::take(bytes, count, |inbox| {
            let size = inbox.len as usize;
            // The other end mirrors the ring, so its size is not the owner's business alone.
            ensure(size <= mailbox::size_for(count), "mailbox is too large")?;
            mailbox::check_size(size)
        })?;
        Ok(run)
    }

    /// The descriptors, in order.
    pub fn iter(&self) -> impl Iterator<Item = Descriptor> + 'a {
        let run = self.0.chunks_exact(Descriptor::LEN);
        run.filter_map(|raw| Descriptor::decode(raw).ok())
    }
}

/// Checks that `name` can name a session, and so a directory.
pub fn check_name(name: &[u8]) -> Result<(), Violation> {
    ensure(!name.is_empty(), "empty session name")?;
    ensure(name.len() <= MAX_NAME, "session name is too long")?;
    let plain = !name.iter().any(|c| matches!(c, b'/' | b'.' | 0));
    ensure(plain, "session name holds '/' or '.'")
}

/// Checks that a server has room for `name` with that of its `host`, as `SESSION.HOST`.
pub fn check_room(name: &[u8], host: &Host) -> Result<(), Violation> {
    let fits = name.len() + host.as_bytes().len() < MAX_NAME;
    ensure(fits, "the names of session and host are too long together")
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RawRequest {
    kind: U16,
    name: [u8; MAX_NAME + 1],
    free: [u8; 15],
}

/// The client's half.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request<'a> {
    /// The session's name.
    pub name: &'a [u8],
    /// Extension: the client's mailbox for each connection but the first.
    pub mailboxes: Descriptors<'a>,
}

impl<'a> Request<'a> {
    /// The bytes that precede the mailbox descriptors.
    pub fn encode(name: &[u8]) -> Result<[u8; REQUEST_LEN], Violation> {
        check_name(name)?;
        let mut raw = RawRequest::new_zeroed();
        raw.kind = REQUEST.into();
        for (to, from) in raw.name.iter_mut().zip(name) {
            *to = *from;
        }
        Ok(transmute!(raw))
    }

    /// Checks a request that must describe that many `mailboxes`.
    pub fn decode(bytes: &'a [u8], mailboxes: usize) -> Result<Self, Violation> {
        let (raw, rest) = take::<RawRequest>(bytes, "short info request")?;
        ensure(raw.kind.get() == REQUEST, "message before the handshake")?;
        let name = (raw.name.iter().position(|c| *c == 0))
            .and_then(|len| bytes.get(2..2 + len))
            .ok_or(Violation("unterminated session name"))?;
        check_name(name)?;
        let mailboxes = Descriptors::mailboxes(rest, mailboxes)?;
        Ok(Self { name, mailboxes })
    }
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RawReply {
    kind: U16,
    count: U16,
    free: [u8; 4],
}

/// The server's half.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reply<'a> {
    regions: Descriptors<'a>,
    chunk_size: NonZeroU32,
    /// Extension: the server's mailbox for each connection but the first.
    pub mailboxes: Descriptors<'a>,
}

impl<'a> Reply<'a> {
    /// The bytes that precede `count` chunk descriptors and then those of the mailboxes.
    pub fn encode(count: u16) -> [u8; REPLY_LEN] {
        transmute!(RawReply {
            kind: REPLY.into(),
            count: count.into(),
            free: [0; 4],
        })
    }

    /// Checks a reply against the `terms` of the path and its number of `mailboxes`.
    pub fn decode(bytes: &'a [u8], terms: &Accept, mailboxes: usize) -> Result<Self, Violation> {
        let (raw, rest) = take::<RawReply>(bytes, "short info reply")?;
        ensure(raw.kind.get() == REPLY, "message before the handshake")?;
        let chunk_size = NonZeroU32::new(terms.geometry.chunk_size()).unwrap_or(NonZeroU32::MAX);
        let (regions, rest) = Descriptors::take(rest, raw.count.get().into(), |region| {
            let whole = region.len != 0 && region.len % chunk_size == 0;
            ensure(whole, "descriptor does not hold whole chunks")
        })?;

        let chunks: u64 = regions.iter().map(|r| u64::from(r.len / chunk_size)).sum();
        let depth = terms.geometry.queue_depth().into();
        let least = if terms.features.mailbox { 1 } else { depth };
        let covered = (least..=depth).contains(&chunks);
        ensure(covered, "descriptors do not match the queue depth")?;
        Ok(Self {
            regions,
            chunk_size,
            mailboxes: Descriptors::mailboxes(rest, mailboxes)?,
        })
    }

    /// A descriptor for each chunk, from id 0 on.
    pub fn chunks(&self) -> impl Iterator<Item = Descriptor> + 'a {
        let (size, len) = (self.chunk_size, self.chunk_size.get());
        self.regions.iter().flat_map(move |region| {
            (0..region.len / size).map(move |n| Descriptor {
                address: region.address + u64::from(n * len),
                key: region.key,
                len,
            })
        })
    }
}
