// SPDX-License-Identifier: GPL-2.0

//! Who may write one device: the server's record, and every decision that is taken from it.

use super::{
    access::AccessMode,
    attach::{Bar, Intent},
    clients::{Client, Clients},
    digest::Digest,
    host::Host,
    identity::Marks,
    name::Name,
};
use core::ops::DerefMut;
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
    /// The server's name for its session, which ends in that of its host if it has one.
    pub session: Name,
    /// Its name for the device.
    pub device: Name,
}

/// Names the mapping of `device` in the session that has that `uuid`.
///
/// The wire shows a UUID to anybody, so a `host` is part of its mappings' names.
pub fn mapping_of(uuid: &[u8; 16], host: Option<&Host>, device: &Name) -> Digest {
    match host {
        Some(host) => Digest::of(&[uuid, device.as_bytes(), host.as_bytes()]),
        None => Digest::of(&[uuid, device.as_bytes()]),
    }
}

impl Writer {
    /// The addresses that are remembered.
    pub fn addresses(&self) -> impl Iterator<Item = &Clients> {
        self.addresses.iter().flatten()
    }

    /// Who it is at each of those.
    pub fn clients(&self) -> impl Iterator<Item = Client> + '_ {
        let (_, host) = Host::split_session(self.session.as_bytes());
        (self.addresses()).map(move |&address| Client { address, host })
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

    /// Whether `new` comes from its host.
    ///
    /// Without a name, hosts that stand in for each other may share a configuration or an address,
    /// but not both.
    fn is_on_host_of(&self, new: &Self) -> bool {
        let [(own, host), (other, new_host)] =
            [self, new].map(|writer| Host::split_session(writer.session.as_bytes()));
        match host {
            Some(_) => host == new_host,
            None => {
                own == other
                    && self
                        .addresses()
                        .any(|it| new.addresses.contains(&Some(*it)))
            }
        }
    }

    /// Whether `new` is the same line of its host's configuration, mapped anew.
    fn is_renewed_by(&self, new: &Self) -> bool {
        self.is_on_host_of(new) && (&self.session, &self.device) == (&new.session, &new.device)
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
    /// The record has no place for another writer.
    Full,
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

/// The places that a record has for writers: an even number, and at least two.
///
/// Its owner adds more when `shared` writers need them. A writer keeps its place.
pub trait Places: DerefMut<Target = [Option<Writer>]> {}

impl<T: DerefMut<Target = [Option<Writer>]>> Places for T {}

/// What the server knows of one device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record<P> {
    /// The device as it was last seen. [`Marks::key`] names the record.
    pub marks: Marks,
    /// Whether the server keeps its own users off the device while a claim stands.
    pub exclusive: bool,
    /// [`Observation::changed`] when the last writer went, unless one has come since.
    changed: Option<u64>,
    /// A writer has come by a map, or has left. Nobody from before the record can be the last.
    settled: bool,
    /// For its owner to add empty ones to.
    pub places: P,
    /// The latest first.
    evicted: [Option<Evicted>; MAX_EVICTED],
}

impl<P: Places> Record<P> {
    /// For a device that has had no writer, with `places` that are empty.
    pub fn new(marks: Marks, places: P) -> Self {
        Self {
            marks,
            exclusive: false,
            changed: None,
            settled: false,
            places,
            evicted: [None; MAX_EVICTED],
        }
    }

    /// Becomes like `other`, which must have no more places.
    pub fn copy_from(&mut self, other: &Self) {
        (self.marks, self.exclusive) = (other.marks, other.exclusive);
        (self.changed, self.settled, self.evicted) = (other.changed, other.settled, other.evicted);
        for (n, place) in self.places.iter_mut().enumerate() {
            *place = other.places.get(n).cloned().flatten();
        }
    }

    /// The mappings that may go on writing.
    pub fn writers(&self) -> impl Iterator<Item = &Writer> {
        self.places.iter().flatten()
    }

    /// The writer that is `mapping`.
    pub fn writer(&mut self, mapping: &Digest) -> Option<&mut Writer> {
        (self.places.iter_mut().flatten()).find(|writer| writer.mapping == *mapping)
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
        // The client has not heard that its mode was changed, and goes on in the old one.
        let reverts = matches!(reason, Stated(Resume | Adopt))
            && self
                .rivals_of(&new.mapping)
                .all(|mode| new.mode.goes_with(mode));
        if let Some(own) = self.writer(&new.mapping) {
            // A map that is sent twice finds itself attached.
            if reverts || own.mode == new.mode && (continues || own.claim == Attached) {
                (own.claim, own.mode) = (Attached, new.mode);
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

        // Those who share a device never stop each other, even while they are away.
        let stays = |old: &Writer| match old.claim {
            Away => [old.mode, new.mode] == [AccessMode::Shared; 2] && !old.is_renewed_by(new),
            claim => claim == Attached,
        };
        let others = || self.writers().filter(|old| old.mapping != new.mapping);
        let staying = || others().filter(|old| stays(old));
        if !new.mode.admits(staying().map(|old| old.mode)) {
            return Err(Denial::InUse);
        }
        let claimed = |old: &Writer| old.claim == Away && !stays(old) && !old.is_on_host_of(new);
        if !takes_over && others().any(claimed) {
            return Err(Denial::Claimed);
        }
        if staying().count() == self.places.len() {
            return Err(Denial::Full);
        }
        self.forget(&new.mapping);
        self.evict(Eviction::AnotherWriter, |old| !stays(old));
        for evicted in self.evicted.iter_mut().flatten() {
            evicted.why = Eviction::AnotherWriter;
        }
        self.settled = true;
        self.insert(new);
        Ok(true)
    }

    /// Takes the word of a mapping that is older than the record, while nothing contradicts it.
    fn adopt(&mut self, new: &Writer) -> Result<(), Denial> {
        let pairs = new.mode == AccessMode::Shared || self.writers().count() < 2;
        let fits = self.writers().all(|old| old.mode.goes_with(new.mode));
        let room = self.places.contains(&None) && pairs && fits;
        if self.settled || !room {
            return Err(Denial::Barred(Bar::AnotherWriter));
        }
        self.insert(new);
        Ok(())
    }

    /// The modes of the other writers whose claims stand.
    fn rivals_of<'a>(&'a self, mapping: &'a Digest) -> impl Iterator<Item = AccessMode> + 'a {
        let others = self.writers().filter(move |old| old.mapping != *mapping);
        others.filter(|old| old.claim != Ended).map(|old| old.mode)
    }

    /// Gives the writer `mapping` another `mode` that writes, unless a claim stands against that.
    pub fn set_mode(&mut self, mapping: &Digest, mode: AccessMode) -> Result<(), Denial> {
        if !mode.admits(self.rivals_of(mapping)) {
            return Err(Denial::InUse);
        }
        let own = self.writer(mapping).ok_or(Denial::Barred(Bar::NoRecord))?;
        own.mode = mode;
        Ok(())
    }

    fn insert(&mut self, new: &Writer) {
        self.forget_eviction(&new.mapping);
        if let Some(place) = self.places.iter_mut().find(|place| place.is_none()) {
            place.insert(new.clone()).claim = Attached;
        }
    }

    fn evict(&mut self, why: Eviction, chosen: impl Fn(&Writer) -> bool) -> bool {
        let mut any = false;
        for place in self.places.iter_mut() {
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
        for place in self.places.iter_mut() {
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
        for writer in self.places.iter_mut().flatten() {
            if writer.claim == Away && chosen(writer) {
                writer.claim = Ended;
                any = true;
            }
        }
        // The others write on without them.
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

    /// Some of its writers may have been in a slot that is damaged.
    pub fn doubt(&mut self) {
        self.settled = false;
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
