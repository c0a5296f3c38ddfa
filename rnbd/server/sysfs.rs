// SPDX-License-Identifier: GPL-2.0

//! The files of `/sys/class/rnbd-server/ctl`.
//!
//! What allocates under a lock that a reopen needs runs [`without_io`]: reclaim could wait for a
//! disk of this host that waits for the reopen.

use crate::{
    acl::Enforcement,
    export::ExportInfo,
    hosts,
    proto::{
        allow::{BadRule, Rule, Subject},
        digest::Digest,
        host::Host,
        name::Name,
        status::STALLED_MS,
        text,
    },
    server::{Loading, Server},
    session::Session,
};
use base::{
    prelude::*,
    sysfs::{Attr, Dir, Page},
    thread::{without_io, Thread},
};

/// How much of its page `allow` fills with rules. The rest is for saying that some are left out.
const LISTING_BYTES: usize = 4000;
/// sysfs cuts a write at a page, so one of this length may have lost its end.
const MAX_WRITE: usize = 4096;

pub(crate) static CTL: [Attr<Arc<Server>>; 14] = [
    Attr::rw_detached(
        c"port",
        |server, page| {
            writeln!(
                page,
                "{}",
                (*server.listener.lock()).as_ref().ok_or(EAGAIN)?.0
            )
        },
        |server, input| without_io(|| set_port(server, input)),
    ),
    Attr::rw(
        c"addresses",
        |server, page| {
            let addresses = server.exporter.catalog.lock().addresses;
            (addresses.iter().flatten()).try_for_each(|address| writeln!(page, "{address}"))
        },
        |server, input| server.exporter.catalog.lock().set_addresses(input),
    ),
    Attr::rw(
        c"export",
        |_, page| page.put(b"Usage: echo <name> <absolute path> > export\n"),
        |server, input| without_io(|| server.exporter.catalog.lock().add(input)),
    ),
    Attr::rw(
        c"unexport",
        |_, page| page.put(b"Usage: echo <name> > unexport\n"),
        |server, input| server.exporter.catalog.lock().remove(input),
    ),
    Attr::rw_detached(
        c"set_host",
        |_, page| page.put(b"Usage: write one or two keys of a host\n"),
        |server, input| {
            let (host, keys) = hosts::parse(input)?;
            without_io(|| server.change_hosts(|hosts| hosts.set(host, keys)))
        },
    ),
    Attr::rw_detached(
        c"remove_host",
        |_, page| page.put(b"Usage: echo <host> > remove_host\n"),
        |server, input| without_io(|| remove_host(server, input)),
    ),
    Attr::rw_detached(
        c"access_control",
        |server, page| show_enforcement(server, page),
        |server, input| set_enforcement(server, input),
    ),
    Attr::rw_detached(
        c"allow",
        |server, page| without_io(|| show_rules(server, page)),
        |server, input| {
            let rule = Rule::parse(input).map_err(|bad| refuse("allow", bad))?;
            without_io(|| server.allow(&rule))
        },
    ),
    Attr::rw_detached(
        c"revoke",
        |_, page| page.put(b"Usage: echo <client> <device> > revoke\n"),
        |server, input| {
            let subject = Subject::parse(input).map_err(|bad| refuse("revoke", bad))?;
            without_io(|| server.revoke(&subject))
        },
    ),
    Attr::rw_detached(
        c"load_rules",
        |_, page| page.put(b"Usage: write begin, the rules and commit, each on a line\n"),
        |server, input| {
            without_io(|| {
                load_rules(server, input)
                    .or_else(|error| server.load(Loading::Abandon).and(Err(error)))
            })
        },
    ),
    Attr::rw_detached(
        c"set_cache",
        |_, page| page.put(b"Usage: echo <device> <through|back> > set_cache\n"),
        |server, input| without_io(|| set_cache(server, input)),
    ),
    Attr::ro(c"record", |server, page| {
        writeln!(page, "{}", server.exporter.claims.condition())
    }),
    Attr::rw_detached(
        c"release",
        |_, page| page.put(b"Usage: echo <key|damaged> > release\n"),
        |server, input| without_io(|| release(server, input)),
    ),
    Attr::rw_detached(
        c"reclaim",
        |_, page| page.put(b"Usage: echo <path of a device> > reclaim\n"),
        reclaim,
    ),
];

/// Adds the files that may be longer than a page.
pub(crate) fn add_listings(ctl: &mut Dir, server: &Arc<Server>) -> Result {
    let (of_rules, of_claims) = (server.exporter.clone(), server.exporter.clone());
    ctl.add_listing(c"rules", move |lines| {
        (of_rules.acl.lock().rules.iter()).try_for_each(|rule| writeln!(lines, "{rule}"))
    })?;
    let of_names = server.exporter.clone();
    ctl.add_listing(c"write_through", move |lines| {
        let names = of_names.write_through.lock();
        let listed = (names.values()).try_for_each(|name| writeln!(lines, "{}", name.word()));
        listed
    })?;
    let (of_exports, of_hosts) = (server.exporter.clone(), server.clone());
    ctl.add_listing(c"exports", move |lines| {
        of_exports.catalog.lock().list(lines)
    })?;
    ctl.add_listing(c"hosts", move |lines| of_hosts.list_hosts(lines))?;
    ctl.add_listing(c"claims", move |lines| of_claims.claims.list(lines))
}

pub(crate) static EXPORT: [Attr<(Arc<Session>, Arc<ExportInfo>)>; 5] = [
    Attr::ro(c"read_only", |(_, info), page| {
        writeln!(page, "{}", u8::from(!info.mode().writes()))
    }),
    Attr::ro(c"access_mode", |(_, info), page| {
        writeln!(page, "{}", info.mode().keyword())
    }),
    Attr::ro(c"mapping_path", |(_, info), page| {
        page.put(info.name.as_bytes())?;
        page.put(b"\n")
    }),
    Attr::ro(c"stalled_ms", |(session, info), page| {
        let age = session.dispatcher.oldest_ms(info.owner());
        writeln!(page, "{}", if age < STALLED_MS { 0 } else { age })
    }),
    Attr::rw_detached(
        c"force_close",
        |_, page| page.put(b"Usage: echo 1 > force_close\n"),
        force_close,
    ),
];

fn refuse(file: &str, bad: BadRule) -> Error {
    base::err_limited!("{file}: {}\n", bad.reason());
    EINVAL
}

fn set_port(server: &Server, input: &[u8]) -> Result {
    let port = text::only_word(input).and_then(|word| text::number(word).ok()?.try_into().ok());
    let Some(port @ 1..) = port else {
        base::err_limited!("port takes a number from 1 to 65535\n");
        return Err(EINVAL);
    };
    server.set_port(port)
}

fn remove_host(server: &Server, input: &[u8]) -> Result {
    let host = text::only_word(input).and_then(Host::new).ok_or(EINVAL);
    let removed = host.and_then(|host| server.change_hosts(|hosts| hosts.remove(&host)));
    removed.inspect_err(|_| base::err_limited!("remove_host takes the name of a known host\n"))
}

fn show_enforcement(server: &Server, page: &mut Page<'_>) -> Result {
    page.put(match server.exporter.acl.lock().enforcement {
        Enforcement::Off => b"off\n",
        Enforcement::Pending => b"pending\n",
        Enforcement::On => b"on\n",
    })
}

fn set_enforcement(server: &Server, input: &[u8]) -> Result {
    let enforcement = match text::either(input, "on", "off") {
        Some(true) => Enforcement::On,
        Some(false) => Enforcement::Off,
        None => {
            base::err_limited!("access_control takes on or off\n");
            return Err(EINVAL);
        }
    };
    without_io(|| server.set_enforcement(enforcement))
}

fn show_rules(server: &Server, page: &mut Page<'_>) -> Result {
    let acl = server.exporter.acl.lock();
    let mut bytes = 0;
    for (shown, rule) in acl.rules.iter().enumerate() {
        let line = CString::try_from_fmt(fmt!("{rule}\n"))?;
        bytes += line.to_bytes().len();
        if bytes > LISTING_BYTES {
            return writeln!(page, "# and {} more", acl.rules.iter().count() - shown);
        }
        page.put(line.to_bytes())?;
    }
    Ok(())
}

fn load_rules(server: &Server, input: &[u8]) -> Result {
    if input.len() >= MAX_WRITE {
        base::err_limited!("load_rules: a write must have less than {MAX_WRITE} bytes\n");
        return Err(EINVAL);
    }
    for line in input.split(|&byte| byte == b'\n') {
        if text::is_word(line, "begin") {
            server.load(Loading::Begin)?;
        } else if text::is_word(line, "commit") {
            server.load(Loading::Commit)?;
        } else if text::words(line).next().is_some() {
            let rule = Rule::parse(line).map_err(|bad| refuse("load_rules", bad))?;
            server.load(Loading::Add(&rule))?;
        }
    }
    Ok(())
}

fn set_cache(server: &Server, input: &[u8]) -> Result {
    let mut words = text::words(input);
    let name = words.next().and_then(Name::new);
    let through = words
        .next()
        .and_then(|word| text::either(word, "through", "back"));
    let (Some(name), Some(through), None) = (name, through, words.next()) else {
        base::err_limited!("set_cache takes a device's name, and through or back\n");
        return Err(EINVAL);
    };
    let (key, mut names) = (name.path_digest(), server.exporter.write_through.lock());
    match through {
        true => _ = names.try_create_and_insert(key, name, GFP_KERNEL)?,
        false => _ = names.remove(&key),
    }
    Ok(())
}

fn release(server: &Server, input: &[u8]) -> Result {
    if text::is_word(input, "damaged") {
        return server.exporter.claims.drop_damaged();
    }
    let Some(key) = text::only_word(input).and_then(Digest::parse) else {
        base::err_limited!("release takes a key from claims, or damaged\n");
        return Err(EINVAL);
    };
    server.exporter.claims.release(&key).inspect_err(|&error| {
        let why = match error {
            ENOENT => "there is no such record",
            EBUSY => "a session has the device open for writing",
            _ => "the record cannot be stored",
        };
        base::err_limited!("release: {why}\n");
    })
}

fn reclaim(server: &Arc<Server>, input: &[u8]) -> Result {
    let path = text::only_word(input).and_then(|word| core::str::from_utf8(word).ok());
    let Some(path) = path.filter(|path| path.starts_with('/')) else {
        base::err_limited!("reclaim takes an absolute path\n");
        return Err(EINVAL);
    };
    let (server, path) = (server.clone(), CString::try_from_fmt(fmt!("{path}"))?);
    let result = Arc::new(SetOnce::new(), GFP_KERNEL)?;
    let outcome = result.clone();
    // To lockdep, a store must not read sysfs. Dropping the thread waits for it.
    drop(Thread::spawn(fmt!("rnbd_reclaim"), move || {
        outcome.populate(without_io(|| server.exporter.reclaim(&path)));
    })?);
    result.copy().unwrap_or(Err(EIO))
}

fn force_close((session, info): &(Arc<Session>, Arc<ExportInfo>), input: &[u8]) -> Result {
    if !text::is_word(input, "1") {
        base::err_limited!("force_close takes 1\n");
        return Err(EINVAL);
    }
    without_io(|| session.force_close(info))
}
