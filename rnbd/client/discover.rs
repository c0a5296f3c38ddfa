// SPDX-License-Identifier: GPL-2.0

//! Asking a server what this client may map, and who holds a device.

use crate::{
    admin,
    client::{Client, Purpose},
    errors::explain_open,
    proto::{
        list::{Holder, List, Listed},
        name::Name,
        options::MapOptions,
    },
    session::Session,
};
use base::{prelude::*, sysfs::Lines};

/// A server that is not believed must not make the list endless.
const MAX_DEVICES: usize = 64 << 10;

/// Carries out a write to `discover`.
pub(crate) fn discover(client: &Client, line: &[u8]) -> Result {
    let options = MapOptions::parse_discover(line, base::cpu::ids() as u32).map_err(|bad| {
        base::err_limited!("discover refused: {bad}\n");
        EINVAL
    })?;
    let lease = client.acquire(&options, Purpose::Discover)?;
    let lines = gather(&lease.session, &options.device).inspect_err(|&error| {
        let why = match error {
            E2BIG => "the server lists too many devices",
            EALREADY => "the server is still answering an earlier question of this session",
            _ => explain_open(error),
        };
        base::err_limited!("discover refused: {}: {why} ({error:?})\n", options.session);
    })?;
    *client.discovered.lock() = lines;
    Ok(())
}

#[inline(never)]
fn gather(session: &Session, only: &Name) -> Result<Lines> {
    let (mut lines, wants_all) = (Lines::default(), *only == Name::default());
    writeln!(lines, "session {}", session.name.word())?;
    let mut question = match wants_all {
        true => List::First,
        false => List::Only(only.clone()),
    };
    for count in 0..=MAX_DEVICES {
        let Some(listed) = ask(session, &question)? else {
            return Ok(lines);
        };
        for address in listed.addresses.iter().flatten().filter(|_| count == 0) {
            writeln!(lines, "address {address}")?;
        }
        let (name, right) = (listed.name.word(), listed.right.keyword());
        writeln!(
            lines,
            "device {name} {} {right} {}",
            listed.sectors, listed.writers
        )?;
        if let Some(Holder {
            session,
            address,
            mode,
        }) = &listed.holder
        {
            writeln!(
                lines,
                "holder {} {address} {}",
                session.word(),
                mode.keyword()
            )?;
        }
        if listed.sessions != 0 {
            writeln!(lines, "open {}", listed.sessions)?;
        }
        if !wants_all {
            return Ok(lines);
        }
        question = List::After(listed.name.clone());
    }
    Err(E2BIG)
}

/// What the server says of the device called `name`, if anything.
pub(crate) fn describe(session: &Session, name: &Name) -> Option<KBox<Listed>> {
    ask(session, &List::Only(name.clone())).ok()?
}

/// It changes nothing on the server, so the session's thread need not send it, or wait for it.
#[inline(never)]
fn ask(session: &Session, question: &List) -> Result<Option<KBox<Listed>>> {
    let epoch = session.admin_queue.extended_epoch()?;
    match admin::exchange(&session.transport, epoch, question, |_| ()) {
        Err(ENOENT) => Ok(None),
        answer => Ok(Some(KBox::new(answer?, GFP_KERNEL)?)),
    }
}
