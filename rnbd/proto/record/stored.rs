// SPDX-License-Identifier: GPL-2.0

//! A record as the claims file holds it. The file is a row of such slots, and nothing else.
//!
//! A record's first slot has its first two places for writers. Each further pair is in a *sequel*,
//! anywhere in the file. A crash may store only some slots of a change. So a writer stays in its
//! slot, the sequels are stored before the first slot, and nobody is told of a change until all of
//! it is stored.

use super::super::{
    access::AccessMode,
    clients::Clients,
    digest::Digest,
    identity::Marks,
    name::{self, Name},
};
use super::{ClaimState, Evicted, Eviction, Places, Record, Writer, MAX_ADDRESSES, MAX_EVICTED};
use zerocopy::{
    little_endian::{U32, U64},
    FromBytes as _, FromZeros as _, IntoBytes as _,
};
use zerocopy_derive::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// The size of a slot.
pub const SLOT_LEN: usize = 2048;

const MAGIC: [u8; 8] = *b"RNBDCLAM";
/// Only `writers` counts in a sequel, and `instance`, which has the key of its record.
const SEQUEL_MAGIC: [u8; 8] = *b"RNBDMORE";
const VERSION: u32 = 1;

const IN_USE: u8 = 1;
const EXCLUSIVE: u8 = 2;
const SETTLED: u8 = 4;
const COUNTED: u8 = 8;
/// Some of its writers are in sequels.
const CONTINUED: u8 = 16;

const ENDED: u8 = 2;
const PLAIN: u8 = 4;
const WRITE_THROUGH: u8 = 8;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct StoredName {
    len: u8,
    bytes: [u8; name::MAX_LEN],
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct StoredWriter {
    flags: u8,
    mode: u8,
    mapping: [u8; 16],
    addresses: [[u8; 17]; MAX_ADDRESSES],
    session: StoredName,
    device: StoredName,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct StoredEvicted {
    /// An [`Eviction`], or 0 for nobody.
    why: u8,
    plain: u8,
    mapping: [u8; 16],
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Body {
    magic: [u8; 8],
    version: U32,
    flags: u8,
    padding: [u8; 3],
    boot: [u8; 16],
    instance: [u8; 16],
    identity: [u8; 16],
    changed: U64,
    failed_flushes: U32,
    writers: [StoredWriter; 2],
    evicted: [StoredEvicted; MAX_EVICTED],
    unused: [u8; 52],
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Slot {
    body: Body,
    checksum: [u8; 16],
}

const _: () = assert!(size_of::<Slot>() == SLOT_LEN);

/// The slot is torn, overwritten, or of a later version.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Damaged;

fn bit(on: bool, flag: u8) -> u8 {
    u8::from(on) * flag
}

/// What a slot holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Content {
    /// Nothing.
    Free,
    /// A record.
    Record,
    /// More writers of the record with this key.
    Sequel(Digest),
}

fn seal(bytes: &mut [u8], fill: impl FnOnce(&mut Body)) -> Result<(), Damaged> {
    let slot = Slot::mut_from_bytes(bytes).map_err(|_| Damaged)?;
    slot.zero();
    (slot.body.magic, slot.body.version) = (MAGIC, VERSION.into());
    fill(&mut slot.body);
    slot.checksum = Digest::of(&[slot.body.as_bytes()]).0;
    Ok(())
}

/// Fills `bytes`, which must be a slot long, as a free slot.
pub fn encode_free(bytes: &mut [u8]) -> Result<(), Damaged> {
    seal(bytes, |_| ())
}

/// Fills them with a `part` of `record`: its first slot for 0, and otherwise that sequel.
pub fn encode(record: &Record<impl Places>, part: usize, bytes: &mut [u8]) -> Result<(), Damaged> {
    seal(bytes, |body| {
        let pair = record.places.chunks(2).nth(part).unwrap_or_default();
        for (to, place) in body.writers.iter_mut().zip(pair) {
            place.iter().for_each(|writer| to.set(writer));
        }
        if part != 0 {
            (body.magic, body.instance) = (SEQUEL_MAGIC, record.marks.key().0);
            return;
        }
        body.flags = IN_USE
            | bit(record.exclusive, EXCLUSIVE)
            | bit(record.settled, SETTLED)
            | bit(record.changed.is_some(), COUNTED)
            | bit(record.places.iter().skip(2).any(Option::is_some), CONTINUED);
        (body.boot, body.instance) = (record.marks.boot.0, record.marks.instance.0);
        body.identity = record.marks.identity.unwrap_or_default().0;
        body.changed = record.changed.unwrap_or(0).into();
        body.failed_flushes = record.marks.failed_flushes.into();
        for (to, evicted) in body.evicted.iter_mut().zip(record.evicted.iter().flatten()) {
            (to.why, to.plain, to.mapping) =
                (evicted.why as u8, evicted.plain.into(), evicted.mapping.0);
        }
    })
}

/// Reads a slot into `record`, of which a sequel fills only the first two places. No writer is
/// attached then.
pub fn decode(bytes: &[u8], record: &mut Record<impl Places>) -> Result<Content, Damaged> {
    let Slot { body, checksum } = Slot::ref_from_bytes(bytes).map_err(|_| Damaged)?;
    if ![MAGIC, SEQUEL_MAGIC].contains(&body.magic)
        || body.version.get() != VERSION
        || *checksum != Digest::of(&[body.as_bytes()]).0
    {
        return Err(Damaged);
    }
    record.marks = Marks {
        boot: Digest(body.boot),
        instance: Digest(body.instance),
        identity: Digest::unless_zero(body.identity),
        failed_flushes: body.failed_flushes.get(),
    };
    record.exclusive = body.flags & EXCLUSIVE != 0;
    record.settled = body.flags & SETTLED != 0;
    record.changed = (body.flags & COUNTED != 0).then(|| body.changed.get());
    for (to, writer) in record.places.iter_mut().zip(&body.writers) {
        *to = (writer.flags & IN_USE != 0)
            .then(|| writer.get().ok_or(Damaged))
            .transpose()?;
    }
    for (to, evicted) in record.evicted.iter_mut().zip(&body.evicted) {
        *to = (evicted.why != 0)
            .then(|| evicted.get().ok_or(Damaged))
            .transpose()?;
    }
    Ok(match body.magic {
        SEQUEL_MAGIC if record.writers().next().is_some() => Content::Sequel(Digest(body.instance)),
        MAGIC if body.flags & IN_USE != 0 => Content::Record,
        _ => Content::Free,
    })
}

/// Whether the record that [`decode`] has found in `bytes` had writers in sequels.
pub fn is_continued(bytes: &[u8]) -> bool {
    Slot::ref_from_bytes(bytes).is_ok_and(|slot| slot.body.flags & CONTINUED != 0)
}

impl StoredName {
    fn set(&mut self, name: &Name) {
        self.len = name.as_bytes().len() as u8;
        for (to, from) in self.bytes.iter_mut().zip(name.as_bytes()) {
            *to = *from;
        }
    }

    fn get(&self) -> Option<Name> {
        Name::new(self.bytes.get(..self.len.into())?)
    }
}

impl StoredWriter {
    fn set(&mut self, writer: &Writer) {
        self.flags = IN_USE
            | bit(writer.claim == ClaimState::Ended, ENDED)
            | bit(writer.plain, PLAIN)
            | bit(writer.write_through, WRITE_THROUGH);
        (self.mode, self.mapping) = (writer.mode as u8, writer.mapping.0);
        for (to, address) in self.addresses.iter_mut().zip(writer.addresses()) {
            *to = address.to_stored();
        }
        self.session.set(&writer.session);
        self.device.set(&writer.device);
    }

    fn get(&self) -> Option<Writer> {
        Some(Writer {
            mapping: Digest(self.mapping),
            mode: AccessMode::from_wire(self.mode)?,
            claim: match self.flags & ENDED {
                0 => ClaimState::Away,
                _ => ClaimState::Ended,
            },
            plain: self.flags & PLAIN != 0,
            write_through: self.flags & WRITE_THROUGH != 0,
            addresses: self.addresses.map(Clients::from_stored),
            session: self.session.get()?,
            device: self.device.get()?,
        })
    }
}

impl StoredEvicted {
    fn get(&self) -> Option<Evicted> {
        use Eviction::*;

        let mut all = [AnotherWriter, Released, Written, Unrecognisable].into_iter();
        Some(Evicted {
            mapping: Digest(self.mapping),
            why: all.find(|&why| why as u8 == self.why)?,
            plain: self.plain != 0,
        })
    }
}
