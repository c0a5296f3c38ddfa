// SPDX-License-Identifier: GPL-2.0

//! The files of `/sys/class/rnbd-client/ctl` and `/sys/block/rnbdN/rnbd`.
//!
//! Stores allocate under locks that the session's threads need to end an outage, so their reclaim
//! must not wait for I/O.

use base::linux::{prelude::*, sync::Arc};
use base::{
    sysfs::{Attr, Page},
    thread::without_io,
};

use crate::{
    client::Client,
    device::Device,
    proto::{
        flush::Ledger,
        name::Name,
        outage::{NoPathTimeout, Phase},
        standing::Flow,
        text::{self, BadNumber},
    },
};

const MAP_USAGE: &[u8] = b"Usage: echo \"[dest_port=server port number] \
    sessname=<name of the rtrs session> path=<[srcaddr@]dstaddr> [path=<[srcaddr@]dstaddr>] \
    device_path=<full path on remote side> [access_mode=<ro|rw|migration>] \
    [nr_poll_queues=<number of queues>]\" > map_device\n\n\
    addr ::= [ ip:<ipv4> | ip:<ipv6> | gid:<gid> ]\n";

pub(crate) static CTL: [Attr<Arc<Client>>; 2] = [
    Attr::ro(c"features", |_, page| page.put(b"takeover\n")),
    Attr::rw_detached(
        c"map_device",
        |_, page| page.put(MAP_USAGE),
        |client, line| without_io(|| client.map(line)),
    ),
];

pub(crate) static DISK: [Attr<Device>; 16] = [
    Attr::ro(c"state", show_state),
    Attr::ro(c"io", |device, page| {
        writeln!(page, "{}", device.report().0.keyword())
    }),
    Attr::ro(c"cause", |device, page| match device.report().1 {
        Some(cause) => writeln!(page, "{}: {cause}", cause.keyword()),
        None => page.put(b"none\n"),
    }),
    Attr::ro(c"protection", |device, page| {
        page.put(match device.standing().protection() {
            (true, true) => b"record identity\n",
            (true, false) => b"record\n",
            (false, true) => b"identity\n",
            (false, false) => b"none\n",
        })
    }),
    Attr::ro(c"failed_requests", |device, page| {
        let [reads, writes, others] = device.channel.failed();
        writeln!(page, "{reads} {writes} {others}")
    }),
    Attr::ro(c"losses", |device, page| {
        writeln!(
            page,
            "{}",
            device.channel.with_ledger(|ledger| ledger.losses())
        )
    }),
    Attr::ro(c"session", |device, page| {
        show_name(&device.session.name, page)
    }),
    Attr::ro(c"mapping_path", |device, page| {
        show_name(&device.name, page)
    }),
    Attr::ro(c"access_mode", |device, page| {
        writeln!(page, "{}", device.mode.keyword())
    }),
    Attr::ro(c"nr_poll_queues", |device, page| {
        writeln!(page, "{}", device.session.poll_queues)
    }),
    Attr::rw_detached(
        c"unmap_device",
        |_, page| page.put(b"Usage: echo <normal|force> > unmap_device\n"),
        unmap,
    ),
    Attr::rw(
        c"resize",
        |_, page| page.put(b"Usage: echo <new size in sectors> > resize\n"),
        resize,
    ),
    Attr::rw_detached(
        c"remap_device",
        |_, page| page.put(b"Usage: echo <1> > remap_device\n"),
        |device, input| {
            let force = is_word(input, "force");
            if !force && !is_word(input, "1") {
                return Err(invalid(device, "remap_device", "1 or force"));
            }
            without_io(|| device.remap(force))
        },
    ),
    Attr::rw(
        c"no_path_timeout",
        |device, page| writeln!(page, "{}", device.standing().outage().timeout()),
        set_timeout,
    ),
    Attr::rw(
        c"lost_writes",
        |device, page| writeln!(page, "{}", u8::from(device.has_lost_writes()?)),
        |device, input| {
            expect(device, "lost_writes", "0", input)?;
            device.channel.with_ledger(Ledger::accept_loss);
            Ok(())
        },
    ),
    Attr::rw(
        c"latency",
        |device, page| device.channel.latency.show(page),
        |device, input| {
            expect(device, "latency", "1", input)?;
            device.channel.latency.reset();
            Ok(())
        },
    ),
];

fn show_name(name: &Name, page: &mut Page<'_>) -> Result {
    page.put(name.as_bytes())?;
    page.put(b"\n")
}

fn show_state(device: &Device, page: &mut Page<'_>) -> Result {
    page.put(match device.standing().outage().phase() {
        Phase::Unmapped => b"unmapped\n",
        _ if device.report().0 == Flow::Running => b"open\n",
        _ => b"closed\n",
    })
}

fn invalid(device: &Device, file: &str, expected: &str) -> Error {
    base::err_limited!("{}: {file} takes {expected}\n", *device);
    EINVAL
}

fn is_word(input: &[u8], word: &str) -> bool {
    text::only_word(input).is_some_and(|only| only.eq_ignore_ascii_case(word.as_bytes()))
}

fn expect(device: &Device, file: &str, word: &str, input: &[u8]) -> Result {
    match is_word(input, word) {
        true => Ok(()),
        false => Err(invalid(device, file, word)),
    }
}

fn unmap(device: &Device, input: &[u8]) -> Result {
    let force = is_word(input, "force");
    if !force && !is_word(input, "normal") {
        return Err(invalid(device, "unmap_device", "normal or force"));
    }
    without_io(|| device.unmap(force))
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
