// SPDX-License-Identifier: GPL-2.0

//! The life of a mapped device: map, outage, reopen and unmap.

use core::fmt;

use base::{
    sysfs::{Dir, Link},
    time::now_ms,
};
use block::mq::{Disk, DiskConfig};
use kernel::{
    prelude::*,
    sync::{new_mutex, Arc, Mutex, MutexGuard},
};
use rtrs_client::Epoch;

use crate::{
    channel::Channel,
    client::{refused, Lease},
    control::{explain, Control, Opened},
    proto::{
        access::AccessMode,
        flush::Ledger,
        identity::{Backing, Cache, Changed},
        io::SECTOR_SIZE,
        message::OpenReply,
        name::Name,
        options::MapOptions,
        outage::{Event, NoPathTimeout, Outage, Phase},
    },
    session::Session,
    sysfs,
};

/// RTRS needs segments to meet at multiples of 4 KiB.
const VIRTUAL_BOUNDARY_MASK: usize = 4095;

/// How long a forced unmap waits for the server to confirm.
const FORCED_CLOSE_MS: u64 = 5000;

/// What an unmap takes down, in this order.
struct Mapped {
    link: Option<Link>,
    dir: Option<Dir>,
    disk: Disk<Channel>,
    lease: Lease,
}

struct State {
    outage: Outage,
    backing: Backing,
    /// The epoch in which a reopen last failed, and how.
    refused: Option<(Epoch, Error)>,
    /// `None` in [`Phase::Unmapped`], and while [`Device::publish`] makes the directory.
    mapped: Option<Mapped>,
}

#[pin_data]
pub(crate) struct Device {
    pub(crate) session: Arc<Session>,
    pub(crate) name: Name,
    pub(crate) mode: AccessMode,
    pub(crate) channel: Arc<Channel>,
    index: u32,
    /// Never held while waiting for the server or for I/O, so sysfs can always be read.
    #[pin]
    state: Mutex<State>,
}

impl Device {
    /// Opens a device on the session of `lease`, and gives it a disk.
    pub(crate) fn map(lease: Lease, options: &MapOptions<'_>) -> Result {
        let (session, name) = (lease.session.clone(), &options.device);
        let refuse = |error, why: &str| {
            let why = if error == ENOMEM { explain(error) } else { why };
            refused!(error, "{name}@{}: {why}", session.name)
        };

        session
            .reserve(name)
            .map_err(|error| refuse(error, "cannot take the name"))?;
        let abandon = |may_be_open: bool| match may_be_open {
            true => drop(session.close(name, None)),
            false => session.remove(name),
        };
        let opened = session
            .errands
            .open(name, options.mode)
            .and_then(|answer| answer.wait(None))
            .map_err(|error| {
                abandon(error == EINTR || error == ECONNABORTED);
                refuse(error, explain(error))
            })?;
        let device = Self::new(lease, options, &opened).map_err(|error| {
            abandon(true);
            refuse(error, "cannot make a disk with the server's limits")
        })?;
        if let Err(error) = device.publish(options.no_path_timeout) {
            // By force, it fails only if the admin was faster.
            let _ = device.unmap(true);
            return Err(refuse(error, "cannot create its sysfs entries"));
        }

        let (sectors, mode) = (opened.reply.sectors, options.mode.keyword());
        pr_info!("{}: mapped {mode}, {sectors} sectors\n", *device);
        // The workers could not see the device if the path went while it was being added.
        if session.transport.epoch() != Some(opened.epoch) {
            session.signals.wake_both();
        }
        Ok(())
    }

    fn new(lease: Lease, options: &MapOptions<'_>, opened: &Opened) -> Result<Arc<Self>> {
        let session = lease.session.clone();
        let channel = Channel::new(session.transport.clone(), opened.epoch, &opened.reply)?;
        let config = disk_config(&session, &opened.reply, options.mode)?;
        let disk = Disk::add(&lease.client.major, &config, channel.clone())?;
        let index = disk.index();
        let state = State {
            // I/O must not wait until there is an `unmap_device` to end the wait with.
            outage: Outage::new(NoPathTimeout::OFF),
            backing: Backing::new(&opened.reply, opened.boot),
            refused: None,
            mapped: Some(Mapped {
                link: None,
                dir: None,
                disk,
                lease,
            }),
        };
        Arc::pin_init(
            pin_init!(Self {
                session,
                name: options.device.clone(),
                mode: options.mode,
                channel,
                index,
                state <- new_mutex!(state),
            }),
            GFP_KERNEL,
        )
    }

    fn publish(self: &Arc<Self>, timeout: NoPathTimeout) -> Result {
        self.session.insert(self);
        let mut link_name = KVec::new();
        for &byte in self.name.as_bytes() {
            link_name.push(if byte == b'/' { b'!' } else { byte }, GFP_KERNEL)?;
        }
        link_name.push(b'@', GFP_KERNEL)?;
        link_name.extend_from_slice(self.session.name.as_bytes(), GFP_KERNEL)?;

        // Not under the lock: a failure waits for readers of the files so far, who may want it.
        let mapped = self.state.lock().mapped.take().ok_or(ENODEV)?;
        let dir = mapped.disk.child_dir(b"rnbd", self.clone(), &sysfs::DISK);
        let mut state = self.state.lock();
        let mapped = state.mapped.insert(mapped);
        mapped.dir = Some(dir?);
        mapped.disk.announce(true);
        let links = mapped.lease.client.links.lock();
        mapped.link = Some(
            mapped
                .disk
                .link_from(links.as_ref().ok_or(ENODEV)?, &link_name)?,
        );
        drop(links);
        self.apply_timeout(&mut state, timeout);
        Ok(())
    }

    fn apply_timeout(&self, state: &mut State, timeout: NoPathTimeout) {
        let turns_on =
            timeout != NoPathTimeout::OFF && state.outage.timeout() == NoPathTimeout::OFF;
        if let Some(mapped) = state.mapped.as_ref().filter(|_| turns_on) {
            // While writeback waits, dirty pages could fill the memory that a reconnect needs.
            mapped.disk.limit_dirty_pages();
        }
        self.step(state, Event::Timeout(timeout), now_ms());
    }

    /// The state, for a sysfs file. Fails while [`Self::publish`] is still making the others.
    fn published(&self) -> Result<MutexGuard<'_, State>> {
        let state = self.state.lock();
        if state.mapped.is_none() && state.outage.phase() != Phase::Unmapped {
            return Err(EAGAIN);
        }
        Ok(state)
    }

    /// Applies `event`, and makes the I/O path follow.
    fn step(&self, state: &mut State, event: Event, now: u64) {
        let waiting = |state: &State| matches!(state.outage.phase(), Phase::Waiting { .. });
        let waited = waiting(state);
        state.outage.step(event, now);
        if waited && state.outage.phase() == Phase::Failing && event != Event::Rejected {
            pr_err!("{}: no_path_timeout has passed, I/O fails\n", *self);
        }
        self.channel.set_waits(state.outage.io_waits());
        let paused = waiting(state);
        if let Some(mapped) = &mut state.mapped {
            mapped.disk.set_paused(paused);
        }
    }

    /// Closes the device if its epoch is over, and returns the present epoch.
    fn notice_loss(&self, state: &mut State, now: u64) -> Option<Epoch> {
        let epoch = self.session.transport.epoch();
        let route = self.channel.route();
        if route.is_some_and(|route| Some(route.epoch) != epoch) {
            self.channel.disconnect();
            self.step(state, Event::Lost, now);
            let fate = match state.outage.io_waits() {
                true => "waits",
                false => "fails",
            };
            base::warn_limited!("{}: lost the last path, I/O {fate}\n", *self);
            if let Some(mapped) = &state.mapped {
                mapped.disk.announce(false);
            }
        }
        epoch
    }

    /// Catches up with the paths and the clock, and returns when to be called again.
    pub(crate) fn tick(&self, now: u64) -> Option<u64> {
        let mut state = self.state.lock();
        self.notice_loss(&mut state, now);
        self.step(&mut state, Event::Tick, now);
        state.outage.deadline()
    }

    /// Reopens a closed device: once in each epoch, and again for as long as its I/O waits or
    /// either end is short of memory.
    ///
    /// Returns whether to be called again soon.
    pub(crate) fn reopen_if_due(&self, control: &mut Control) -> bool {
        let mut state = self.state.lock();
        let Some(epoch) = self.notice_loss(&mut state, now_ms()) else {
            return false;
        };
        let due = match state.outage.phase() {
            Phase::Waiting { .. } => true,
            Phase::Failing => {
                (state.refused).is_none_or(|(tried, error)| tried != epoch || error == ENOMEM)
            }
            Phase::Open | Phase::Unmapped => false,
        };
        drop(state);
        due && self.reopen(control).is_err()
    }

    /// Carries out a write to `remap_device`.
    pub(crate) fn remap(&self) -> Result {
        drop(self.published()?);
        let this = self
            .session
            .get(&self.name)
            .filter(|device| core::ptr::eq(&**device, self));
        self.session
            .errands
            .reopen(&this.ok_or(ENODEV)?)?
            .wait(None)
    }

    /// Asks the server for a closed device again.
    pub(crate) fn reopen(&self, control: &mut Control) -> Result {
        let is_closed = |state: &State| match state.outage.phase() {
            Phase::Waiting { .. } | Phase::Failing => Ok(()),
            Phase::Open => Err(EALREADY),
            Phase::Unmapped => Err(ENODEV),
        };
        let mut state = self.state.lock();
        let epoch = self.notice_loss(&mut state, now_ms());
        is_closed(&state)?;
        let epoch = epoch.ok_or(ECONNABORTED)?;
        drop(state);

        let result = control.open(&self.name, self.mode);
        let mut state = self.state.lock();
        // If it was unmapped meanwhile, the errand to close it follows.
        is_closed(&state)?;
        let opened = result.inspect_err(|&error| self.note_refusal(&mut state, epoch, error))?;
        if let Err(changed) = self.resume(&mut state, &opened) {
            base::err_limited!("{}: the device came back {changed}, I/O fails\n", *self);
            state.refused = Some((opened.epoch, ESTALE));
            self.step(&mut state, Event::Rejected, now_ms());
            drop(state);
            // Otherwise the server closes it when the session ends.
            let _ = control.close(opened.route());
            return Err(ESTALE);
        }
        if self.session.transport.epoch() != Some(opened.epoch) {
            self.session.signals.wake_both();
        }
        Ok(())
    }

    fn note_refusal(&self, state: &mut State, epoch: Epoch, error: Error) {
        if error == ECONNABORTED {
            return;
        }
        if state.refused.replace((epoch, error)) != Some((epoch, error)) {
            base::err_limited!("{}: cannot reopen: {} ({error:?})\n", *self, explain(error));
        }
        if error == EACCES {
            self.step(state, Event::Rejected, now_ms());
        }
    }

    /// Lets I/O go on, unless the device is no longer the one that the disk's users know.
    fn resume(&self, state: &mut State, opened: &Opened) -> Result<(), Changed> {
        let Some(Mapped { disk, .. }) = &state.mapped else {
            return Ok(());
        };
        // `resize` may have made the disk smaller than the device on purpose, or larger by mistake.
        let needed = disk.sectors().min(self.channel.known_sectors());
        let cache = state.backing.reopened(&opened.reply, opened.boot, needed)?;
        if cache == Cache::Unknown && self.channel.with_ledger(Ledger::cache_lost) {
            pr_err!(
                "{}: the server may have lost writes that were not flushed, flushes fail\n",
                *self
            );
        }
        disk.resize(opened.reply.sectors);
        self.channel.connect(opened.epoch, &opened.reply);
        disk.announce(true);
        state.refused = None;
        self.step(state, Event::Reopened, now_ms());
        base::info_limited!("{}: reopened\n", *self);
        Ok(())
    }

    /// Removes the disk. Without `force`, only if nobody has it open.
    pub(crate) fn unmap(&self, force: bool) -> Result {
        let mut state = self.published()?;
        let mapped = state.mapped.as_ref().ok_or(EALREADY)?;
        if !force {
            mapped.disk.refuse_opens_if_unused().inspect_err(|_| {
                base::err_limited!("{}: cannot unmap, the disk is in use\n", *self);
            })?;
        }
        let route = self.channel.disconnect();
        self.step(&mut state, Event::Unmap, now_ms());
        let mapped = state.mapped.take().ok_or(EALREADY)?;
        drop(state);

        drop((mapped.link, mapped.dir, mapped.disk));
        let closing = self.session.close(&self.name, route);
        // The disk is gone whatever comes of this. At worst, the session's end closes the device.
        let _ = closing.and_then(|answer| answer.wait(force.then_some(FORCED_CLOSE_MS)));
        drop(mapped.lease);
        pr_info!("{}: unmapped\n", *self);
        Ok(())
    }

    pub(crate) fn resize(&self, sectors: u64) -> Result {
        let state = self.published()?;
        let open = state.outage.phase() == Phase::Open;
        let mapped = state.mapped.as_ref().filter(|_| open).ok_or(ENOENT)?;
        mapped.disk.resize(sectors);
        Ok(())
    }

    pub(crate) fn outage(&self) -> Outage {
        self.state.lock().outage
    }

    pub(crate) fn set_timeout(&self, timeout: NoPathTimeout) -> Result {
        let mut state = self.published()?;
        self.apply_timeout(&mut state, timeout);
        if state.outage.deadline().is_some() {
            self.session.signals.watch.ring();
        }
        Ok(())
    }

    pub(crate) fn has_lost_writes(&self) -> Result<bool> {
        let state = self.published()?;
        let tenancy = state.mapped.as_ref().ok_or(ENODEV)?.disk.tenancy();
        Ok(self.channel.with_ledger(|ledger| ledger.has_lost(tenancy)))
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "rnbd{} ({}@{})",
            self.index, self.name, self.session.name
        )
    }
}

base::display!(Device);

fn disk_config(session: &Session, reply: &OpenReply, mode: AccessMode) -> Result<DiskConfig> {
    let transport = session.transport.limits();
    let max_io_size = u32::try_from(transport.max_io_size)?;
    Ok(DiskConfig {
        limits: block::Limits {
            logical_block_size: reply.logical_block_size.into(),
            physical_block_size: reply.physical_block_size.into(),
            max_hw_sectors: max_io_size / SECTOR_SIZE,
            max_segments: transport.max_segments.try_into()?,
            max_write_zeroes_sectors: reply.max_write_zeroes_sectors,
            max_secure_erase_sectors: u32::from(reply.secure_erase) * reply.max_discard_sectors,
            max_discard_sectors: reply.max_discard_sectors,
            discard_granularity: reply.discard_granularity,
            discard_alignment: reply.discard_alignment,
            write_cache: reply.write_cache,
            fua: reply.write_cache && reply.fua,
        },
        optimal_io_size: max_io_size,
        virtual_boundary_mask: VIRTUAL_BOUNDARY_MASK,
        sectors: reply.sectors,
        read_only: !mode.writes(),
        depth: transport.queue_depth,
        poll_queues: session.poll_queues as usize,
        backlog: session.signals.backlog.clone(),
    })
}
