// SPDX-License-Identifier: GPL-2.0

//! The files of `/sys/block/rnbdN/rnbd`.
//!
//! Stores allocate under locks that the session's threads need to end an outage, so their reclaim
//! must not wait for I/O.

use crate::{
    client::Client,
    device::Device,
    errors::explain_open,
    proto::{
        access::AccessMode,
        name::Name,
        options,
        outage::{NoPathTimeout, Phase},
        status::IoState,
        text::{self, BadNumber},
    },
    session::Session,
};
use base::{
    prelude::*,
    sysfs::{Attr, Page},
    thread::without_io,
};

/// What the files of one disk act on.
pub(crate) struct Mapping {
    pub(crate) client: Arc<Client>,
    pub(crate) session: Arc<Session>,
    pub(crate) device: Arc<Device>,
}

pub(crate) static DISK: [Attr<Mapping>; 24] = [
    Attr::ro(c"state", |map, page| {
        page.put(match map.device.status().outage().phase() {
            Phase::Unmapped => b"unmapped\n",
            _ if map.device.report().0 == IoState::Running => b"open\n",
            _ => b"closed\n",
        })
    }),
    Attr::ro(c"io", |map, page| {
        writeln!(page, "{}", map.device.report().0.keyword())
    }),
    Attr::ro(c"cause", |map, page| match map.device.report().1 {
        Some(cause) => writeln!(page, "{}: {cause}", cause.keyword()),
        None => page.put(b"none\n"),
    }),
    Attr::ro(c"protection", |map, page| {
        page.put(match map.device.status().protection() {
            (true, true) => b"record identity\n",
            (true, false) => b"record\n",
            (false, true) => b"identity\n",
            (false, false) => b"none\n",
        })
    }),
    Attr::ro(c"failed_requests", |map, page| {
        let [reads, writes, others] = map.device.channel.failed();
        writeln!(page, "{reads} {writes} {others}")
    }),
    Attr::ro(c"stalled_ms", |map, page| {
        writeln!(page, "{}", map.device.stalled_ms().unwrap_or(0))
    }),
    Attr::ro(c"losses", |map, page| {
        writeln!(page, "{}", map.device.channel.cache.losses().count())
    }),
    Attr::ro(c"writes", |map, page| {
        writeln!(page, "{}", map.device.writes().0.keywords())
    }),
    Attr::ro(c"copied_bytes", |map, page| {
        let pages = map.device.channel.cache.copied_pages();
        writeln!(page, "{}", pages * PAGE_SIZE as u64)
    }),
    Attr::ro(c"replays", |map, page| {
        writeln!(page, "{}", map.device.channel.cache.replays.load(Relaxed))
    }),
    Attr::rw(
        c"protect_writes",
        |map, page| {
            page.put(if map.device.writes().1 {
                b"yes\n"
            } else {
                b"no\n"
            })
        },
        |map, input| {
            let protect = text::either(input, "yes", "no");
            let protect =
                protect.ok_or_else(|| invalid(&map.device, "protect_writes", "yes or no"))?;
            without_io(|| map.device.protect_writes(protect));
            Ok(())
        },
    ),
    Attr::ro(c"session", |map, page| show_name(&map.session.name, page)),
    Attr::ro(c"mapping_path", |map, page| {
        show_name(&map.device.name, page)
    }),
    Attr::rw_detached(
        c"access_mode",
        |map, page| writeln!(page, "{}", map.device.mode().keyword()),
        change_mode,
    ),
    Attr::ro(c"serial", |map, page| {
        match map.device.status().identity() {
            Some(identity) => writeln!(page, "{identity}"),
            None => page.put(b"\n"),
        }
    }),
    Attr::ro(c"latency_sum", |map, page| {
        map.device.channel.latency.show_sum(page)
    }),
    Attr::ro(c"nr_poll_queues", |map, page| {
        writeln!(page, "{}", map.session.poll_queues)
    }),
    Attr::rw_detached(
        c"unmap_device",
        |_, page| page.put(b"Usage: echo <normal|force> > unmap_device\n"),
        unmap,
    ),
    Attr::rw(
        c"resize",
        |_, page| page.put(b"Usage: echo <new size in sectors> > resize\n"),
        |map, input| resize(&map.device, input),
    ),
    Attr::rw_detached(
        c"remap_device",
        |_, page| page.put(b"Usage: echo <1> > remap_device\n"),
        remap,
    ),
    Attr::rw(
        c"no_path_timeout",
        |map, page| writeln!(page, "{}", map.device.status().outage().timeout()),
        |map, input| set_timeout(&map.device, input),
    ),
    Attr::rw(
        c"io_timeout",
        |map, page| writeln!(page, "{}", map.device.io_timeout()),
        |map, input| {
            let seconds = text::only_word(input).and_then(options::io_timeout);
            let seconds = seconds.ok_or_else(|| invalid(&map.device, "io_timeout", "seconds"))?;
            map.device.set_io_timeout(seconds);
            Ok(())
        },
    ),
    Attr::rw(
        c"lost_writes",
        |map, page| writeln!(page, "{}", u8::from(map.device.has_lost_writes()?)),
        |map, input| {
            expect(&map.device, "lost_writes", "0", input)?;
            map.device.channel.cache.accept_loss();
            Ok(())
        },
    ),
    Attr::rw(
        c"latency",
        |map, page| map.device.channel.latency.show(page),
        |map, input| {
            expect(&map.device, "latency", "1", input)?;
            map.device.channel.latency.reset();
            Ok(())
        },
    ),
];

fn show_name(name: &Name, page: &mut Page<'_>) -> Result {
    page.put(name.as_bytes())?;
    page.put(b"\n")
}

fn invalid(device: &Device, file: &str, expected: &str) -> Error {
    base::err_limited!("{}: {file} takes {expected}\n", *device);
    EINVAL
}

fn expect(device: &Device, file: &str, word: &str, input: &[u8]) -> Result {
    match text::is_word(input, word) {
        true => Ok(()),
        false => Err(invalid(device, file, word)),
    }
}

fn unmap(map: &Mapping, input: &[u8]) -> Result {
    let force = text::either(input, "force", "normal")
        .ok_or_else(|| invalid(&map.device, "unmap_device", "normal or force"))?;
    without_io(|| map.client.unmap(&map.session, &map.device, force))
}

fn remap(map: &Mapping, input: &[u8]) -> Result {
    let force = text::either(input, "force", "1")
        .ok_or_else(|| invalid(&map.device, "remap_device", "1 or force"))?;
    map.device.expect_mapped()?;
    let queue = &map.session.admin_queue;
    without_io(|| queue.reopen(&map.device, force))
}

fn change_mode(map: &Mapping, input: &[u8]) -> Result {
    let mode = (text::only_word(input).and_then(AccessMode::parse))
        .ok_or_else(|| invalid(&map.device, "access_mode", "ro, rw, migration or shared"))?;
    map.device.expect_mapped()?;
    let changed = without_io(|| map.session.admin_queue.change_mode(&map.device, mode));
    changed.inspect_err(|&error| {
        let why = match error {
            EBUSY => "the disk is open, or the device is in use on the server",
            ENOTCONN => "the disk is not running",
            EROFS => "the server refuses its writes",
            _ => explain_open(error),
        };
        base::err_limited!(
            "{}: cannot change to {}: {why}\n",
            *map.device,
            mode.keyword()
        );
    })
}

fn resize(device: &Device, input: &[u8]) -> Result {
    let word = text::only_word(input).ok_or(BadNumber::Syntax);
    match word.and_then(text::number) {
        Ok(sectors) => without_io(|| device.resize(sectors)),
        Err(BadNumber::Range) => Err(ERANGE),
        Err(BadNumber::Syntax) => Err(invalid(device, "resize", "a number of sectors")),
    }
}

fn set_timeout(device: &Device, input: &[u8]) -> Result {
    let timeout = text::only_word(input)
        .and_then(NoPathTimeout::parse)
        .ok_or_else(|| invalid(device, "no_path_timeout", "seconds or forever"))?;
    device.set_timeout(timeout)
}
