// SPDX-License-Identifier: GPL-2.0

//! May this disk go on? The client asks only here.
//!
//! A disk is right, waiting or stopped. [`Outage`] keeps its clock, [`KnownDevice`] recognises its
//! device, and [`super::flush`] says what keeps its writes from being lost.

use super::{
    attach::{Bar, Intent},
    digest::Digest,
    identity::{Cache, Changed, KnownDevice, Marks},
    message::OpenReply,
    outage::{Event, NoPathTimeout, Outage, Phase},
};
use core::fmt;

/// How often the server is asked again while I/O waits.
const EAGER_MS: u64 = 500;
/// And while it fails.
const PATIENT_MS: u64 = 5000;

/// A disk is stalled from when its oldest request has this age.
pub const STALLED_MS: u64 = 5000;

/// Why a disk cannot do all of its I/O.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// The server cannot be asked.
    NoPath,
    /// It has not loaded all its rules.
    ServerStarting,
    /// It has no such device.
    DeviceGone,
    /// Something on the server holds the device.
    DeviceBusy,
    /// The device is slow to end requests: new ones, or those that a reopen must wait for.
    Stalled,
    /// It is being sent the writes that it may have lost.
    Replaying,
    /// It cannot store its record of writers.
    RecordUnwritable,
    /// It refuses with this positive errno.
    Refused(i32),
    /// No rule allows the mapping.
    NotAllowed,
    /// The device is open, but the server refuses writes.
    ReadOnly,
    /// The server's admin has closed the device.
    ClosedByServer,
    /// Acknowledged writes may be gone.
    LostWrites,
    /// A request took longer than `io_timeout`.
    TimedOut,
    /// Somebody else may have written.
    Barred(Bar),
    /// The device may not be the one that went away.
    Changed(Changed),
}

impl Cause {
    /// The word by which programs know it.
    pub fn keyword(self) -> &'static str {
        match self {
            Self::NoPath => "no-path",
            Self::ServerStarting => "server-starting",
            Self::DeviceGone => "device-gone",
            Self::DeviceBusy => "device-busy",
            Self::Stalled => "stalled",
            Self::Replaying => "replaying",
            Self::TimedOut => "timed-out",
            Self::RecordUnwritable => "record-unwritable",
            Self::Refused(_) => "refused",
            Self::NotAllowed => "not-allowed",
            Self::ReadOnly => "read-only",
            Self::ClosedByServer => "closed-by-server",
            Self::LostWrites => "lost-writes",
            Self::Barred(Bar::AnotherWriter) => "another-writer",
            Self::Barred(Bar::LocalWriter) => "local-writer",
            Self::Barred(Bar::NoRecord) => "no-record",
            Self::Changed(Changed::Unrecognisable) => "unknown-device",
            Self::Changed(_) => "another-device",
        }
    }

    /// Whether going on could destroy data, so that no retry may end it.
    pub fn stops(self) -> bool {
        matches!(
            self,
            Self::LostWrites | Self::TimedOut | Self::Barred(_) | Self::Changed(_)
        )
    }

    /// The cause in words, without its details.
    pub fn reason(self) -> &'static str {
        match self {
            Self::NoPath => "the last path to the server was lost",
            Self::ServerStarting => {
                "the server's allow-list is pending, and has no rule for it yet"
            }
            Self::DeviceGone => "the server does not have the device",
            Self::DeviceBusy => "something on the server is using the device",
            Self::Stalled => "the server's device has requests that are overdue",
            Self::Replaying => "the writes that the server may have lost are being sent again",
            Self::TimedOut => "a request took longer than io_timeout",
            Self::RecordUnwritable => "the server cannot store its record of writers",
            Self::Refused(_) => "the server refuses it",
            Self::NotAllowed => "the server's allow-list or the device forbids this access",
            Self::ReadOnly => "the server's allow-list or the device no longer permits writes",
            Self::ClosedByServer => "the device was closed on the server",
            Self::LostWrites => "the server may have lost writes that were not flushed",
            Self::Barred(bar) => bar.reason(),
            Self::Changed(_) => "the device came back",
        }
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.reason())?;
        match self {
            Self::Refused(errno) => write!(f, " with errno {errno}"),
            Self::Changed(changed) => write!(f, " {changed}"),
            _ => Ok(()),
        }
    }
}

/// What becomes of a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IoState {
    /// It goes to the server.
    Running,
    /// It is held.
    Waiting,
    /// It fails, until the server takes the disk back.
    Failing,
    /// It fails, and the disk does not go on by itself.
    Stopped,
}

impl IoState {
    /// Its name in sysfs.
    pub fn keyword(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Waiting => "waiting",
            Self::Failing => "failing",
            Self::Stopped => "stopped",
        }
    }
}

/// A server's answer to an open of either kind.
#[derive(Clone, Copy, Debug)]
pub struct Offer {
    /// The device's id and limits.
    pub reply: OpenReply,
    /// What it is, if the server has the extension.
    pub marks: Option<Marks>,
    /// Whether the server's record of writers outlasts a reboot.
    pub keeps_record: bool,
    /// Whether it says that the device has another writer.
    pub shared: bool,
    /// Present if the device was not opened.
    pub bar: Option<Bar>,
}

/// What has happened since the server was last asked.
#[derive(Clone, Copy, Debug, Default)]
pub struct News {
    /// The session has lost all its paths, and has one again.
    pub reconnected: bool,
    /// The server says that something has changed.
    pub noticed: bool,
}

/// When to ask the server for the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Due {
    /// At once.
    Now,
    /// At this time.
    At(u64),
    /// Not without [`News`], or an admin.
    Never,
}

/// Where one disk stands, and why.
#[derive(Clone, Copy, Debug)]
pub struct DiskStatus {
    outage: Outage,
    device: KnownDevice,
    /// Whether the server that last opened the device keeps a record.
    recorded: bool,
    /// Never one that can begin or end in the I/O path, such as [`Cause::LostWrites`].
    cause: Option<Cause>,
    /// When the server last refused.
    asked_at: u64,
}

impl DiskStatus {
    /// Starts with the device open, and with I/O that does not wait.
    pub fn new(offer: &Offer) -> Self {
        Self {
            outage: Outage::new(NoPathTimeout::OFF),
            device: KnownDevice::new(&offer.reply, offer.marks),
            recorded: offer.keeps_record,
            cause: None,
            asked_at: 0,
        }
    }

    /// Its clock.
    pub fn outage(&self) -> &Outage {
        &self.outage
    }

    /// Whether a reboot of the server would leave a record, and a way to recognise the device.
    pub fn protection(&self) -> (bool, bool) {
        (self.recorded, self.device.is_recognisable())
    }

    /// The identity of its device, if a server has given one.
    pub fn identity(&self) -> Option<Digest> {
        self.device.identity()
    }

    fn is_stopped(&self) -> bool {
        self.cause.is_some_and(Cause::stops)
    }

    /// What becomes of requests and why, given whether the disk has `lost_writes`.
    pub fn report(&self, lost_writes: bool) -> (IoState, Option<Cause>) {
        let io = match self.outage.phase() {
            _ if self.is_stopped() => IoState::Stopped,
            _ if lost_writes => return (IoState::Stopped, Some(Cause::LostWrites)),
            Phase::Open => IoState::Running,
            Phase::Waiting { .. } => IoState::Waiting,
            Phase::Failing | Phase::Unmapped => IoState::Failing,
        };
        (io, self.cause)
    }

    /// Time has passed.
    pub fn tick(&mut self, now: u64) {
        self.outage.step(Event::Tick, now);
    }

    /// The admin chose a timeout.
    pub fn set_timeout(&mut self, timeout: NoPathTimeout, now: u64) {
        self.outage.step(Event::Timeout(timeout), now);
    }

    /// The disk is going away.
    pub fn unmap(&mut self, now: u64) {
        self.outage.step(Event::Unmap, now);
    }

    /// No path is left, and so the device id is void.
    pub fn cut_off(&mut self, now: u64) {
        self.outage.step(Event::Lost, now);
        self.refused(Cause::NoPath, false, now);
    }

    /// The server did not open the device, or has closed it.
    ///
    /// With `settled`, waiting would not change its answer.
    pub fn refused(&mut self, cause: Cause, settled: bool, now: u64) {
        // A plain remap ends a stop by timeout, and must never end one after another writer.
        let outranks = matches!(
            (self.cause, cause),
            (Some(Cause::TimedOut), Cause::Barred(_))
        );
        if !self.is_stopped() || outranks {
            self.cause = Some(cause);
        }
        self.asked_at = now;
        if settled || cause.stops() {
            self.outage.step(Event::Lost, now);
            self.outage.step(Event::Rejected, now);
        }
    }

    /// The server has the device open, and says whether it takes writes.
    pub fn confirmed(&mut self, writable: bool) {
        if self.outage.phase() == Phase::Open {
            self.cause = (!writable).then_some(Cause::ReadOnly);
        }
    }

    /// When the client should ask for the device by itself.
    pub fn due(&self, news: News, now: u64) -> Due {
        let waits = matches!(self.outage.phase(), Phase::Waiting { .. });
        let at = match self.cause {
            _ if self.outage.phase() == Phase::Unmapped || self.is_stopped() => return Due::Never,
            None => return Due::Never,
            Some(_) if news.reconnected => now,
            Some(Cause::ClosedByServer) => return Due::Never,
            Some(Cause::NoPath) => now,
            Some(_) if news.noticed => now,
            Some(_) if waits => self.asked_at.saturating_add(EAGER_MS),
            Some(Cause::NotAllowed | Cause::ReadOnly) => return Due::Never,
            Some(_) => self.asked_at.saturating_add(PATIENT_MS),
        };
        match at <= now {
            true => Due::Now,
            false => Due::At(at),
        }
    }

    /// What to tell the server in a reopen, or why there must be none.
    pub fn intent(&self, force: bool) -> Result<Intent, Cause> {
        match self.cause {
            _ if force => Ok(Intent::Force),
            // A server without a record could not say so again.
            Some(cause @ Cause::Barred(_)) => Err(cause),
            _ if self.recorded => Ok(Intent::Resume),
            _ => Ok(Intent::Adopt),
        }
    }

    /// Judges the answer to a reopen of a disk that relies on `sectors`.
    ///
    /// On success the disk is open, and its I/O path must learn what became of the cache
    /// before any request goes out. Otherwise it is stopped.
    pub fn offered(
        &mut self,
        offer: &Offer,
        intent: Intent,
        sectors: u64,
        now: u64,
    ) -> Result<Cache, Cause> {
        let mut device = self.device;
        let judged = match (intent, self.cause) {
            (Intent::Force, _) => device.replace(&offer.reply, offer.marks),
            // What a server with marks has found, one without cannot undo.
            (_, Some(Cause::Changed(was @ (Changed::AnotherDisk | Changed::Unrecognisable))))
                if offer.marks.is_none() =>
            {
                Err(was)
            }
            _ => device.reopened(&offer.reply, offer.marks, sectors),
        };
        match (judged.map_err(Cause::Changed), offer.bar.map(Cause::Barred)) {
            (Ok(cache), None) => {
                (self.device, self.recorded, self.cause) = (device, offer.keeps_record, None);
                self.outage.step(Event::Reopened, now);
                Ok(cache)
            }
            (Err(cause), _) | (_, Some(cause)) => {
                // Another device says nothing of who has written to ours.
                if !matches!(self.cause, Some(Cause::Barred(_))) {
                    self.cause = None;
                }
                self.refused(cause, true, now);
                Err(cause)
            }
        }
    }
}
