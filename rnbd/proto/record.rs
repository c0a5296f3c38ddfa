// SPDX-License-Identifier: GPL-2.0

//! Who may write one device: the server's record, and every decision that is taken from it.

use super::{
    access::AccessMode,
    allow::Clients,
    attach::{Bar, Intent},
    digest::Digest,
    identity::Marks,
    name::Name,
};
use ClaimState::{Attached, Away, Ended};

pub mod stored;

/// How many of a writer's addresses are remembered.
pub const MAX_ADDRESSES: usize = 8;
/// How many former writers of a device are remembered.
pub const MAX_EVICTED: usize = 32;

/// How a writer stands to the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClaimState {
    /// Its session has the device open.
    Attached,
    /// Its session has ended, and its claim stands.
    Away,
    /// An admin has ended its claim. It may return if nobody writes meanwhile.
    Ended,
}

/// A mapping that has the device for writing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Writer {
    /// Names the mapping: see [`mapping_of`].
    pub mapping: Digest,
    /// How it has the device.
    pub mode: AccessMode,
    /// How it stands.
    pub claim: ClaimState,
    /// Its client cannot say whether an open is a reopen.
    pub plain: bool,
    /// It was told that the device has no write cache, and so never flushes.
    pub write_through: bool,
    /// Where its paths have come from, the latest first.
    pub addresses: [Option<Clients>; MAX_ADDRESSES],
    /// Its session's name.
    pub session: Name,
    /// Its name for the device.
    pub device: Name,
}

/// Names the mapping of `device` in the session that has that `uuid`.
pub fn mapping_of(uuid: &[u8; 16], device: &Name) -> Digest {
    Digest::of(&[uuid, device.as_bytes()])
}

impl Writer {
    /// The addresses that are remembered.
    pub fn addresses(&self) -> impl Iterator<Item = &Clients> {
        self.addresses.iter().flatten()
    }

    /// Remembers `address`, and returns whether it is new.
    pub fn add_address(&mut self, address: Clients) -> bool {
        let new = !self.addresses.contains(&Some(address));
        if new {
            self.addresses.rotate_right(1);
            self.addresses[0] = Some(address);
        }
        new
    }

    /// Hosts that stand in for each other may share a configuration or an address, but not both.
    fn is_on_host_of(&self, other: &Self) -> bool {
        self.session == other.session
            && (self.addresses()).any(|address| other.addresses.contains(&Some(*address)))
    }
}

/// Why a mapping is no longer a writer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Eviction {
    AnotherWriter = 1,
    /// The device was free for local use.
    Released = 2,
    /// Its statistics show writes that this server did not make.
    Written = 3,
    /// It has no identity, and the server has rebooted.
    Unrecognisable = 4,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Evicted {
    mapping: Digest,
    why: Eviction,
    plain: bool,
}

/// What is known of a request for the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OpenReason {
    /// The client has said it.
    Stated(Intent),
    /// A plain open: a reopen if the record knows the mapping, and otherwise taken for a map.
    Plain {
        /// Its session was connected before, so it may be a reopen all the same.
        returning: bool,
    },
}

impl OpenReason {
    /// Whether it may come from a disk that has had the device before.
    pub fn may_be_reopen(self) -> bool {
        use Intent::{Adopt, Resume};

        matches!(
            self,
            Self::Stated(Resume | Adopt) | Self::Plain { returning: true }
        )
    }
}

/// How far the record as a whole can be relied on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Durability {
    /// It outlasts a reboot.
    Kept,
    /// It does, but has lost entries, which could be of any device.
    Damaged,
    /// It lives in memory only.
    Volatile,
}

/// Why a mapping is not let in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Denial {
    /// It has been a writer, or says so, and may not go on.
    Barred(Bar),
    /// The writers that have the device open exclude its mode.
    InUse,
    /// Another host's claim stands, and only an admin may take it.
    Claimed,
    /// Another host's claim may have stood in the damaged part of the record.
    Damaged,
}

/// What a look at the device shows.
#[derive(Clone, Copy, Debug)]
pub struct Observation {
    /// What it is. `failed_flushes` is not looked at.
    pub marks: Marks,
    /// Counts the sectors that were changed, if the device keeps statistics.
    pub changed: Option<u64>,
    /// Whether that count began with this instance. A loop device's runs on from file to file.
    pub counts_from_zero: bool,
}

/// What the server knows of one device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    /// The device as it was last seen. [`Marks::key`] names the record.
    pub marks: Marks,
    /// Whether the server keeps its own users off the device while a claim stands.
    pub exclusive: bool,
    /// [`Observation::changed`] when the last writer went, unless one has come since.
    changed: Option<u64>,
    /// A writer has come by a map, or has left. Nobody from before the record can be the last.
    settled: bool,
    writers: [Option<Writer>; 2],
    /// The latest first.
    evicted: [Option<Evicted>; MAX_EVICTED],
}

impl Record {
    /// For a device that has had no writer.
    pub fn new(marks: Marks) -> Self {
        Self {
            marks,
            exclusive: false,
            changed: None,
            settled: false,
            writers: [None, None],
            evicted: [None; MAX_EVICTED],
        }
    }

    /// The mappings that may go on writing.
    pub fn writers(&self) -> impl Iterator<Item = &Writer> {
        self.writers.iter().flatten()
    }

    /// The writer that is `mapping`.
    pub fn writer(&mut self, mapping: &Digest) -> Option<&mut Writer> {
        (self.writers.iter_mut().flatten()).find(|writer| writer.mapping == *mapping)
    }

    /// Whether any claim stands.
    pub fn is_claimed(&self) -> bool {
        self.writers().any(|writer| writer.claim != Ended)
    }

    /// Whether any session has the device open for writing.
    pub fn is_attached(&self) -> bool {
        self.writers().any(|own| own.claim == Attached)
    }

    /// Whether `mapping` is or was a writer, and has not been unmapped.
    pub fn knows(&self, mapping: &Digest) -> bool {
        self.writers().any(|writer| writer.mapping == *mapping) || self.eviction(mapping).is_some()
    }

    fn eviction(&self, mapping: &Digest) -> Option<Eviction> {
        let mut all = self.evicted.iter().flatten();
        Some(all.find(|evicted| evicted.mapping == *mapping)?.why)
    }

    /// Makes `new` an attached writer. A denial changes nothing.
    ///
    /// Returns whether it is a new one. Whoever is not attached then can never go on.
    pub fn admit(
        &mut self,
        new: &Writer,
        reason: OpenReason,
        durability: Durability,
    ) -> Result<bool, Denial> {
        let is_new = self.let_in(new, reason, durability)?;
        // Should the next count never be stored, this one would blame its writes on the server.
        self.changed = None;
        Ok(is_new)
    }

    fn let_in(
        &mut self,
        new: &Writer,
        reason: OpenReason,
        durability: Durability,
    ) -> Result<bool, Denial> {
        use {Intent::*, OpenReason::*};

        let continues = matches!(reason, Stated(Resume | Adopt) | Plain { .. });
        if let Some(own) = self.writer(&new.mapping) {
            // A map that is sent twice finds itself attached.
            if own.mode == new.mode && (continues || own.claim == Attached) {
                own.claim = Attached;
                own.plain = new.plain;
                own.write_through |= new.write_through;
                for address in new.addresses() {
                    own.add_address(*address);
                }
                self.evict(Eviction::AnotherWriter, |old| old.claim == Ended);
                return Ok(false);
            }
        }
        let doubtful = durability == Durability::Damaged && !self.settled;
        let takes_over = match (reason, self.eviction(&new.mapping)) {
            (Stated(Map | Force), _) => true,
            (Stated(MapIfFree), _) if doubtful => return Err(Denial::Damaged),
            (Stated(MapIfFree), _) => false,
            // It comes from a spell with another server of this host, and so wrote those itself.
            (Stated(Adopt), Some(Eviction::Written)) if durability != Durability::Volatile => {
                self.insert(new);
                return Ok(false);
            }
            (_, Some(why)) => return Err(Denial::Barred(why.bar())),
            (Stated(Resume), None) => return Err(Denial::Barred(Bar::NoRecord)),
            (Stated(Adopt) | Plain { returning: true }, None) if doubtful => {
                return Err(Denial::Barred(Bar::NoRecord))
            }
            (Stated(Adopt), None) => return self.adopt(new).map(|()| false),
            (Plain { returning }, None) => !returning,
        };

        let others = || self.writers().filter(|old| old.mapping != new.mapping);
        let attached = others().filter(|old| old.claim == Attached);
        if !new.mode.admits(attached.count()) {
            return Err(Denial::InUse);
        }
        let claimed = |old: &Writer| old.claim == Away && !old.is_on_host_of(new);
        if !takes_over && others().any(claimed) {
            return Err(Denial::Claimed);
        }
        self.forget(&new.mapping);
        self.evict(Eviction::AnotherWriter, |old| old.claim != Attached);
        for evicted in self.evicted.iter_mut().flatten() {
            evicted.why = Eviction::AnotherWriter;
        }
        self.settled = true;
        self.insert(new);
        Ok(true)
    }

    /// Takes the word of a mapping that is older than the record, while nothing contradicts it.
    fn adopt(&mut self, new: &Writer) -> Result<(), Denial> {
        let migrates = |old: &Writer| [old.mode, new.mode].contains(&AccessMode::Migration);
        let room = self.writers.contains(&None) && self.writers().all(migrates);
        if self.settled || !room {
            return Err(Denial::Barred(Bar::AnotherWriter));
        }
        self.insert(new);
        Ok(())
    }

    fn insert(&mut self, new: &Writer) {
        self.forget_eviction(&new.mapping);
        if let Some(place) = self.writers.iter_mut().find(|place| place.is_none()) {
            place.insert(new.clone()).claim = Attached;
        }
    }

    fn evict(&mut self, why: Eviction, chosen: impl Fn(&Writer) -> bool) -> bool {
        let mut any = false;
        for place in &mut self.writers {
            let Some(&Writer { mapping, plain, .. }) = place.as_ref().filter(|w| chosen(w)) else {
                continue;
            };
            *place = None;
            // To forget a plain client is to let it back in. Others stop if they are not known.
            let not_plain = |old: &Option<Evicted>| old.is_some_and(|old| !old.plain);
            let spare = (self.evicted.iter().rposition(Option::is_none))
                .or_else(|| self.evicted.iter().rposition(not_plain))
                .unwrap_or(MAX_EVICTED - 1);
            self.evicted[..=spare].rotate_right(1);
            self.evicted[0] = Some(Evicted {
                mapping,
                why,
                plain,
            });
            any = true;
        }
        self.settled |= any;
        any
    }

    fn forget_eviction(&mut self, mapping: &Digest) {
        for place in &mut self.evicted {
            place.take_if(|evicted| evicted.mapping == *mapping);
        }
    }

    /// `mapping` has been unmapped. Returns whether it was known.
    pub fn forget(&mut self, mapping: &Digest) -> bool {
        let known = self.knows(mapping);
        for place in &mut self.writers {
            place.take_if(|old| old.mapping == *mapping);
        }
        self.forget_eviction(mapping);
        self.settled |= known;
        known
    }

    /// The I/O of `mapping` has ended, and the device's statistics then showed `changed`.
    pub fn detach(&mut self, mapping: &Digest, changed: Option<u64>) {
        if let Some(writer) = self.writer(mapping) {
            writer.claim = Away;
        }
        self.changed = changed;
    }

    /// Ends the claims of the writers that are away and `chosen`. Returns whether there were any.
    pub fn end_claims(&mut self, chosen: impl Fn(&Writer) -> bool) -> bool {
        let mut any = false;
        for writer in self.writers.iter_mut().flatten() {
            if writer.claim == Away && chosen(writer) {
                writer.claim = Ended;
                any = true;
            }
        }
        // The other one writes on, and from now on alone.
        if self.is_claimed() {
            any |= self.evict(Eviction::AnotherWriter, |old| old.claim == Ended);
        }
        any
    }

    /// Frees the device for local use, unless a writer is attached.
    pub fn release(&mut self) -> Result<(), Denial> {
        if self.is_attached() {
            return Err(Denial::InUse);
        }
        self.evict(Eviction::Released, |_| true);
        Ok(())
    }

    /// The server has loaded the record in `boot`.
    pub fn enter_boot(&mut self, boot: &Digest) {
        if self.marks.boot != *boot {
            // Whoever wrote to a free device in the last boot has left no trace.
            self.evict(Eviction::Released, |old| old.claim == Ended);
            if self.marks.identity.is_none() {
                self.evict(Eviction::Unrecognisable, |_| true);
            }
        }
    }

    /// Takes `device` to be the record's, and evicts the writers if the server has written to it
    /// in their absence. Returns whether it did so.
    pub fn observe(&mut self, device: &Observation) -> bool {
        if self.is_attached() {
            return false;
        }
        let same = device.marks.instance == self.marks.instance;
        let expected = match same {
            true => self.changed,
            false => device.counts_from_zero.then_some(0),
        };
        let written = expected.zip(device.changed).map(|(was, now)| was != now);
        let why = match written {
            // With a cluster filesystem, the server's own writes are expected.
            _ if !self.exclusive => None,
            Some(true) => Some(Eviction::Written),
            // A claim that stands is believed. A device that was free must be shown untouched.
            _ if self.is_claimed() => None,
            Some(false) if same => None,
            Some(false) | None => Some(Eviction::Released),
        };
        (self.marks.boot, self.marks.instance) = (device.marks.boot, device.marks.instance);
        self.changed = device.changed;
        why.is_some_and(|why| self.evict(why, |_| true))
    }
}

impl Eviction {
    fn bar(self) -> Bar {
        match self {
            Self::AnotherWriter => Bar::AnotherWriter,
            Self::Released | Self::Written => Bar::LocalWriter,
            Self::Unrecognisable => Bar::NoRecord,
        }
    }
}
