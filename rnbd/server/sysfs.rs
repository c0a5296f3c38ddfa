// SPDX-License-Identifier: GPL-2.0

//! The files of `/sys/class/rnbd-server/ctl`.
//!
//! What allocates under a lock that a reopen needs runs [`without_io`]: reclaim could wait for a
//! disk of this host that waits for the reopen.

use base::{
    sysfs::{Attr, Page},
    thread::without_io,
};
use kernel::{prelude::*, str::CString};

use crate::{
    export::Info,
    policy::Enforcement,
    proto::{
        allow::{BadRule, Rule, Subject},
        text,
    },
    server::Server,
};

/// How much of its page `allow` fills with rules. The rest is for saying that some are left out.
const LISTING_BYTES: usize = 4000;

pub(crate) static CTL: [Attr<Server>; 3] = [
    Attr::rw_detached(c"access_control", show_enforcement, set_enforcement),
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
];

pub(crate) static EXPORT: [Attr<Info>; 4] = [
    Attr::ro(c"read_only", |info, page| {
        writeln!(page, "{}", u8::from(!info.mode().writes()))
    }),
    Attr::ro(c"access_mode", |info, page| {
        writeln!(page, "{}", info.mode().keyword())
    }),
    Attr::ro(c"mapping_path", |info, page| {
        page.put(info.name.as_bytes())?;
        page.put(b"\n")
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

fn show_enforcement(server: &Server, page: &mut Page<'_>) -> Result {
    page.put(match server.policy.lock().enforcement {
        Enforcement::Off => b"off\n",
        Enforcement::Pending => b"pending\n",
        Enforcement::On => b"on\n",
    })
}

fn set_enforcement(server: &Server, input: &[u8]) -> Result {
    let enforcement = match text::only_word(input) {
        Some(word) if word.eq_ignore_ascii_case(b"on") => Enforcement::On,
        Some(word) if word.eq_ignore_ascii_case(b"off") => Enforcement::Off,
        _ => {
            base::err_limited!("access_control takes on or off\n");
            return Err(EINVAL);
        }
    };
    without_io(|| server.set_enforcement(enforcement));
    Ok(())
}

fn show_rules(server: &Server, page: &mut Page<'_>) -> Result {
    let policy = server.policy.lock();
    let mut bytes = 0;
    for (shown, rule) in policy.rules().iter().enumerate() {
        let line = CString::try_from_fmt(fmt!("{rule}\n"))?;
        bytes += line.to_bytes().len();
        if bytes > LISTING_BYTES {
            return writeln!(page, "# and {} more", policy.rules().len() - shown);
        }
        page.put(line.to_bytes())?;
    }
    Ok(())
}

fn force_close(info: &Info, input: &[u8]) -> Result {
    if text::only_word(input) != Some(b"1") {
        base::err_limited!("force_close takes 1\n");
        return Err(EINVAL);
    }
    without_io(|| info.session.force_close(info));
    Ok(())
}
