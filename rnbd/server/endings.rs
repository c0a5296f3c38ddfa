// SPDX-License-Identifier: GPL-2.0

//! The [`Ending`]s that wait for their devices, and those who wait for them.
//!
//! Stopping new I/O never waits for a device. What is left to do comes here, where one thread sees
//! to all of it. Whoever depends on some of it waits for just that, and holds no lock meanwhile.

use crate::{
    ending::Ending,
    export::{Export, ExportInfo},
    exporter::Exporter,
    paths::{Lacking, Paths},
    proto::{
        allow::{Right, Subject},
        digest::Digest,
    },
};
use base::{
    prelude::*,
    thread::{without_io, Thread},
};
use core::ops::Range;
use rtrs_server::Path;

/// How long a client that can ask again is kept waiting for one ending.
const PATIENCE_MS: u64 = 200;
/// How often a wait looks at its path, and the thread tries again after a lack of memory.
const POLL_MS: u64 = 100;

/// The device's instance, and the ending's place among all.
type Key = (Digest, u64);

pub(crate) struct Entry {
    info: Arc<ExportInfo>,
    paths: Arc<Mutex<Paths>>,
    /// The right that the I/O in question was let in with, and who lacks that.
    needed: Right,
    lacking: Lacking,
    /// The changes of the allow-list that wait for it.
    changes: Range<u64>,
    since: u64,
    /// `None` while somebody advances it.
    ending: Option<Ending>,
}

/// The memory for one ending, so that a close cannot fail.
pub(crate) type Reservation = RBTreeNodeReservation<Key, Entry>;

/// An ending's entry, from before its export is changed.
pub(crate) struct Notice(Digest, Entry);

impl Notice {
    pub(crate) fn new(export: &Export, paths: &Arc<Mutex<Paths>>) -> Self {
        let entry = Entry {
            info: export.info.clone(),
            paths: paths.clone(),
            needed: Right::needed_for(export.info.mode()),
            lacking: export.lacking,
            changes: 0..0,
            since: now_ms(),
            ending: None,
        };
        Self(export.backing.marks.instance, entry)
    }
}

/// Whose endings somebody waits for.
#[derive(Clone, Copy)]
pub(crate) enum Of {
    /// The device that has this instance.
    Device(Digest),
    Mapping(Digest),
    /// What this change of the allow-list has stopped.
    Change(u64),
}

#[derive(Default)]
struct List {
    entries: RBTree<Key, Entry>,
    /// The last number that an ending or a change has got.
    number: u64,
    stopping: bool,
}

impl List {
    fn first_from(&self, from: Key) -> Option<(Key, &Entry)> {
        let key = *self.entries.cursor_lower_bound(&from)?.current().0;
        Some((key, self.entries.get(&key)?))
    }

    /// Whether an earlier ending of the same export is still there.
    fn is_behind(&self, (device, place): Key, info: &Arc<ExportInfo>) -> bool {
        let next = |((_, before), _): &(Key, _)| self.first_from((device, before + 1));
        core::iter::successors(self.first_from((device, 0)), next)
            .take_while(|(key, _)| *key < (device, place))
            .any(|(_, entry)| Arc::ptr_eq(&entry.info, info))
    }

    /// When one of those that are asked for began.
    fn pending(&self, of: Of) -> Option<u64> {
        let mut all = self.entries.values();
        let entry = match of {
            Of::Device(device) => (self
                .first_from((device, 0))
                .filter(|(key, _)| key.0 == device))
            .map(|(_, entry)| entry),
            Of::Mapping(mapping) => all.find(|entry| entry.info.mapping == mapping),
            Of::Change(change) => all.find(|entry| entry.changes.contains(&change)),
        };
        Some(entry?.since)
    }
}

#[pin_data]
pub(crate) struct Endings {
    pub(crate) exporter: Arc<Exporter>,
    /// Wakes the thread.
    pub(crate) bell: Arc<Bell>,
    #[pin]
    list: Mutex<List>,
    #[pin]
    ended: Condition,
}

impl Endings {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let this = try_pin_init!(Self {
            exporter: Exporter::new()?,
            bell: Arc::pin_init(Bell::new(), GFP_KERNEL)?,
            list <- new_mutex!(List::default()),
            ended <- Condition::new(),
        });
        Arc::pin_init(this, GFP_KERNEL)
    }

    /// Carries `ending` out: at once, as far as that needs no wait.
    pub(crate) fn add(&self, place: Reservation, Notice(device, entry): Notice, ending: Ending) {
        let mut list = self.list.lock();
        list.number += 1;
        let key = (device, list.number);
        list.entries.insert(place.into_node(key, entry));
        drop(list);
        if self.advance(key, ending) != Ok(true) {
            // The thread may have looked while the ending was not in its entry.
            self.bell.ring();
        }
    }

    /// Removes the entry if the ending comes to its end, and otherwise leaves the ending there.
    fn advance(&self, key: Key, mut ending: Ending) -> Result<bool> {
        let list = self.list.lock();
        let is_behind = (list.entries.get(&key)).is_some_and(|own| list.is_behind(key, &own.info));
        drop(list);
        let over = match is_behind {
            true => Ok(false),
            false => ending.advance(&self.exporter, &self.bell),
        };
        if over == Ok(true) {
            drop(ending);
            let mut list = self.list.lock();
            let _entry = list.entries.remove(&key);
            if list.pending(Of::Device(key.0)).is_some() || list.stopping {
                self.bell.ring();
            }
            drop(list);
            self.ended.notify_all();
        } else if let Some(entry) = self.list.lock().entries.get_mut(&key) {
            entry.ending = Some(ending);
        }
        over
    }

    /// Advances each. Returns whether one was short of memory.
    fn pass(&self) -> bool {
        let (mut from, mut short) = (Key::default(), false);
        loop {
            let mut list = self.list.lock();
            let Some((key, _)) = list.first_from(from) else {
                return short;
            };
            let ending = list.entries.get_mut(&key).and_then(|it| it.ending.take());
            drop(list);
            short |= ending.is_some_and(|ending| self.advance(key, ending).is_err());
            from = (key.0, key.1 + 1);
        }
    }

    /// The allow-list has changed, and every session obeys it. Returns what that change waits for:
    /// the I/O that has lost its right by it, and any of its `subject` that had lost it before.
    pub(crate) fn note_change(&self, subject: Option<&Subject>) -> Of {
        let List {
            entries, number, ..
        } = &mut *self.list.lock();
        *number += 1;
        for entry in entries.values_mut() {
            let (paths, acl) = (entry.paths.lock(), self.exporter.acl.lock());
            let (name, needed) = (&entry.info.name, entry.needed);
            let is_meant =
                |it: &Subject| it.covers(name) && paths.lacks(&it.clients, name, needed, &acl);
            if entry.lacking.update(paths.lacking(name, needed, &acl))
                || subject.is_some_and(is_meant)
            {
                let first = entry.changes.next().unwrap_or(*number);
                entry.changes = first..*number + 1;
            }
        }
        Of::Change(*number)
    }

    pub(crate) fn any(&self, of: Of) -> bool {
        self.list.lock().pending(of).is_some()
    }

    /// For an admin: sleeps until none is left. A fatal signal gives `EINTR`.
    pub(crate) fn wait(&self, of: Of) -> Result {
        self.ended.wait_for(None, || (!self.any(of)).then_some(()))
    }

    /// The same for a client, until its `path` is down. One that `can_retry` soon gets
    /// `EINPROGRESS`, since its other disks wait for the answer.
    pub(crate) fn wait_for_client(&self, of: Of, path: &Path, can_retry: bool) -> Result {
        loop {
            let Some(since) = self.list.lock().pending(of) else {
                return Ok(());
            };
            let left = match (since + PATIENCE_MS).saturating_sub(now_ms()) {
                _ if !path.is_up() => return Err(ECONNABORTED),
                0 if can_retry => return Err(EINPROGRESS),
                0 => POLL_MS,
                left => left,
            };
            let _ = (self.ended).wait_for(Some(left), || (!self.any(of)).then_some(()));
        }
    }
}

/// The thread. Dropping it sleeps until no ending is left.
pub(crate) struct Closer {
    endings: Arc<Endings>,
    _thread: Thread,
}

impl Closer {
    pub(crate) fn start(endings: Arc<Endings>) -> Result<Self> {
        let own = endings.clone();
        let run = move || loop {
            let short = without_io(|| own.pass());
            let list = own.list.lock();
            if list.stopping && list.entries.is_empty() {
                return;
            }
            drop(list);
            own.bell.wait(short.then_some(POLL_MS));
        };
        let _thread = Thread::spawn(fmt!("rnbd_close"), run)?;
        Ok(Self { endings, _thread })
    }
}

impl Drop for Closer {
    fn drop(&mut self) {
        self.endings.list.lock().stopping = true;
        self.endings.bell.ring();
    }
}
