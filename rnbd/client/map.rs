// SPDX-License-Identifier: GPL-2.0

//! `/sys/class/rnbd-client/ctl`, and how a write to `map_device` becomes a disk.

use crate::{
    admin::Opened,
    channel::Channel,
    client::{refused, Client, Purpose::Map},
    device::Device,
    discover::{describe, discover},
    errors::explain_open,
    keeper::Keeper,
    protection::Protection,
    proto::{
        access::AccessMode,
        attach::{Attach, Intent},
        io::SECTOR_SIZE,
        message::{Open, OpenReply},
        name::Name,
        options::{MapOptions, Problem},
    },
    session::Session,
    sysfs::{Mapping, DISK},
};
use base::{prelude::*, sysfs::Attr, thread::without_io};
use block::mq::{Disk, DiskConfig};

/// RTRS needs segments to meet at multiples of 4 KiB.
const VIRTUAL_BOUNDARY_MASK: usize = 4095;

/// How long a map that has failed waits for the server to close the device.
const ABANDON_MS: u64 = 1000;

const MAP_USAGE: &[u8] = b"Usage: echo \"[dest_port=server port number] \
    sessname=<name of the rtrs session> path=<[srcaddr@]dstaddr> [path=<[srcaddr@]dstaddr>] \
    device_path=<full path on remote side> [access_mode=<ro|rw|migration>] \
    [nr_poll_queues=<number of queues>]\" > map_device\n\n\
    addr ::= [ ip:<ipv4> | ip:<ipv6> | gid:<gid> ]\n";

pub(crate) static CTL: [Attr<Arc<Client>>; 3] = [
    Attr::ro(c"features", |_, page| {
        page.put(b"takeover io_timeout protect_writes key shared\n")
    }),
    Attr::rw_detached(
        c"discover",
        |_, page| page.put(b"Usage: write the options of map_device, and read discovered\n"),
        |client, line| without_io(|| discover(client, line)),
    ),
    Attr::rw_detached(
        c"map_device",
        |_, page| page.put(MAP_USAGE),
        |client, line| without_io(|| map(client, line)),
    ),
];

fn map(client: &Arc<Client>, line: &[u8]) -> Result {
    let options = &MapOptions::parse(line, base::cpu::ids() as u32).map_err(|bad| {
        let too_many = bad.problem == Problem::TooMany;
        refused!(Map, if too_many { ENOMEM } else { EINVAL }, "{bad}")
    })?;
    let lease = client.acquire(options, Map)?;
    let (session, name) = (&lease.session, &options.device);
    (session.reserve(name)).map_err(|error| refuse(options, error, "cannot take the name"))?;
    let notices = session.wakeups.notices();
    let opened = open(session, options).map_err(|error| {
        abandon(session, name, error == EINTR || error == ECONNABORTED);
        refuse_open(session, options, error)
    })?;
    add_disk(client, session, options, &opened)?;
    if session.wakeups.notices() != notices {
        session.wakeups.notice();
    }
    Ok(())
}

fn refuse(options: &MapOptions<'_>, error: Error, why: &str) -> Error {
    let why = match error {
        ENOMEM | EINTR => explain_open(error),
        _ => why,
    };
    refused!(Map, error, "{}@{}: {why}", options.device, options.session)
}

/// Gives up a name that was reserved.
fn abandon(session: &Session, name: &Name, may_be_open: bool) {
    if !may_be_open {
        session.remove(name);
    } else if let Ok(close) = session.close(name, None) {
        // The session must last until the server has heard, or the claim would stay.
        let _ = close.wait_uninterruptible(Some(ABANDON_MS));
    }
}

// The next three each have a large stack frame, and none is needed while another runs.

#[inline(never)]
fn open(session: &Session, options: &MapOptions<'_>) -> Result<Opened> {
    let open = Open {
        mode: options.mode,
        name: options.device.clone(),
    };
    let intent = match options.takeover {
        true => Intent::Map,
        false => Intent::MapIfFree,
    };
    session.admin_queue.open(&Attach { open, intent })
}

#[inline(never)]
fn refuse_open(session: &Session, options: &MapOptions<'_>, error: Error) -> Error {
    let (own, name) = (&options.session, &options.device);
    let listed = (error == EPERM).then(|| describe(session, name)).flatten();
    let Some(holder) = listed.as_ref().and_then(|listed| listed.holder.as_ref()) else {
        return refuse(options, error, explain_open(error));
    };
    let (other, address, mode) = (&holder.session, holder.address, holder.mode.keyword());
    refused!(
        Map,
        error,
        "{name}@{own}: the server has another writer: {other} at {address}, {mode}"
    )
}

#[inline(never)]
fn add_disk(
    client: &Arc<Client>,
    session: &Arc<Session>,
    options: &MapOptions<'_>,
    opened: &Opened,
) -> Result {
    let device = new_device(client, session, options, opened).map_err(|error| {
        abandon(session, &options.device, true);
        refuse(
            options,
            error,
            "cannot make a disk with the server's limits",
        )
    })?;
    session.insert(&device);
    let mapping = Mapping {
        client: client.clone(),
        session: session.clone(),
        device: device.clone(),
    };
    let published = (Arc::new(mapping, GFP_KERNEL).map_err(Error::from))
        .and_then(|mapping| device.publish(mapping, &DISK, &client.links, options));
    if let Err(error) = published {
        // By force, it fails only if the admin was faster.
        let _ = client.unmap(session, &device, true);
        return Err(refuse(options, error, "cannot create its sysfs entries"));
    }

    let (sectors, mode) = (opened.offer.reply.sectors, options.mode.keyword());
    pr_info!("{}: mapped {mode}, {sectors} sectors\n", *device);
    // The workers could not see the device if the path went, or the server closed it, while it
    // was being added.
    if session.transport.epoch() != Some(opened.epoch) || device.next_check().is_some() {
        session.wakeups.wake_both();
    }
    Ok(())
}

fn new_device(
    client: &Client,
    session: &Session,
    options: &MapOptions<'_>,
    opened: &Opened,
) -> Result<Arc<Device>> {
    let reply = &opened.offer.reply;
    let (transport, wakeups) = (session.transport.clone(), session.wakeups.clone());
    // Even a disk that is read-only may become a writer.
    let is_kept = reply.write_cache;
    let channel = Channel::new(transport, wakeups, client.pool.clone(), is_kept)?;
    let keeper = is_kept.then(|| Keeper::start(&client.keepers, &channel));
    let keeper = keeper.transpose()?;
    let protection = Protection::new(&channel, &opened.offer, options, client.module);
    channel.connect(opened.epoch, reply);
    let config = disk_config(session, reply, options.mode)?;
    let add = || Disk::add(&client.names, &config, channel.clone());
    let disk = session.scanning(&options.device, &channel, add)?;
    Device::new((disk, keeper), channel, protection, options, opened)
}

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
        // LVM and parted align to it, and a chunk less its header is no power of two.
        optimal_io_size: max_io_size.checked_next_power_of_two().ok_or(EINVAL)?,
        virtual_boundary_mask: VIRTUAL_BOUNDARY_MASK,
        sectors: reply.sectors,
        read_only: !mode.writes(),
        depth: transport.queue_depth,
        poll_queues: session.poll_queues as usize,
        backlog: session.wakeups.backlog.clone(),
    })
}
