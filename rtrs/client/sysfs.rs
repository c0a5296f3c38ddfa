// SPDX-License-Identifier: GPL-2.0

//! The files under `/sys/class/rtrs-client`.

use crate::{
    path::Path,
    session::Shared,
    stats::{Migrations, Stats},
    PathAddress,
};
use base::linux::{
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc,
    },
};
use base::sysfs::{Attr, Dir, Page};
use core::num::IntErrorKind;
use rtrs::{
    expect_one,
    proto::{
        connect::Features,
        path::{AdminAction, State},
        policy::Policy,
    },
    Ends,
};

const ADD_PATH_USAGE: &str = "Usage: echo [<source addr>@]<destination addr> > add_path\n\n\
                              *addr ::= [ ip:<ipv4|ipv6> | gid:<gid> ]";

pub(crate) fn session_dir(session: &Arc<Shared>) -> Result<Dir> {
    let class = crate::CLASS.read(|class| class.cloned()).ok_or(ENODEV)?;
    class.device(
        &session.name,
        Arc::new(session.clone(), GFP_KERNEL)?,
        &SESSION,
    )
}

/// A path's directory and its `stats`, which goes first.
pub(crate) struct PathDirs {
    _stats: Dir,
    _path: Dir,
}

impl PathDirs {
    pub(crate) fn new(parent: &Dir, path: &Arc<Path>) -> Result<Self> {
        let dir = parent.child(ends(path)?.name()?.to_bytes(), path.clone(), &PATH)?;
        Ok(Self {
            _stats: dir.child(b"stats", path.clone(), &STATS)?,
            _path: dir,
        })
    }
}

static SESSION: [Attr<Arc<Shared>>; 6] = [
    Attr::rw(
        c"max_reconnect_attempts",
        |session, page| show_number(page, session.settings.max_reconnect_attempts.load(Relaxed)),
        |session, input| session.settings.set_max_reconnect_attempts(number(input)?),
    ),
    Attr::rw(c"mpath_policy", show_policy, store_policy),
    Attr::rw_detached(
        c"add_path",
        |_, page| writeln!(page, "{ADD_PATH_USAGE}"),
        add_path,
    ),
    Attr::rw_detached(
        c"heartbeat_timeout_ms",
        |session, page| {
            let fenced = session.settings.fenced.load(Relaxed);
            show_number(page, session.settings.heartbeat_timeout(fenced))
        },
        |session, input| {
            session.settings.set_heartbeat_timeout(number(input)?)?;
            session.wake_paths();
            Ok(())
        },
    ),
    Attr::rw(
        c"retry_delay_ms",
        |session, page| show_number(page, session.settings.retry_delay.load(Relaxed)),
        |session, input| session.settings.set_retry_delay(number(input)?),
    ),
    Attr::rw(
        c"tos",
        |session, page| show_number(page, session.settings.tos.load(Relaxed)),
        |session, input| session.settings.set_tos(number(input)?),
    ),
];

static PATH: [Attr<Path>; 12] = [
    Attr::ro(c"state", |path, page| {
        let up = path.control.lock().machine.state() == State::Connected;
        writeln!(page, "{}", if up { "connected" } else { "disconnected" })
    }),
    Attr::ro(c"hca_name", |path, page| {
        writeln!(page, "{}", ends(path)?.adapter())
    }),
    Attr::ro(c"hca_port", |path, page| {
        show_number(page, ends(path)?.port)
    }),
    Attr::ro(c"src_addr", |path, page| {
        writeln!(page, "{}", ends(path)?.client)
    }),
    Attr::ro(c"dst_addr", |path, page| {
        writeln!(page, "{}", ends(path)?.server)
    }),
    Attr::ro(c"cur_latency", |path, page| {
        writeln!(page, "{} ns", path.stats.latency.load(Relaxed))
    }),
    Attr::rw_detached(c"reconnect", |_, page| usage(page, "reconnect"), reconnect),
    Attr::rw_detached(
        c"disconnect",
        |_, page| usage(page, "disconnect"),
        disconnect,
    ),
    Attr::rw_detached(
        c"remove_path",
        |_, page| usage(page, "remove_path"),
        remove_path,
    ),
    Attr::ro(c"events", |path, page| {
        path.control.lock().history.show(page)
    }),
    Attr::ro(c"last_error", |path, page| {
        match path.control.lock().history.last_error {
            Some(cause) => writeln!(page, "{cause}"),
            None => writeln!(page, "none"),
        }
    }),
    Attr::ro(c"extensions", |path, page| {
        let control = path.control.lock();
        let ready = control.link.as_ref().and_then(|link| link.ready().ok());
        let features = ready.map_or(Features::default(), |ready| ready.terms.features);
        writeln!(page, "{}", features.names())
    }),
];

static STATS: [Attr<Path>; 5] = [
    Attr::rw(c"rdma", show_traffic, |path, input| {
        reset(path, input, &[Stats::reset_traffic])
    }),
    Attr::rw(c"reconnects", show_reconnects, |path, input| {
        reset(path, input, &[Stats::reset_reconnects])
    }),
    Attr::rw(
        c"cpu_migration_from",
        |path, page| show_migrations(path, page, |cpu| &cpu.from),
        |path, input| reset(path, input, &[Stats::reset_migrations]),
    ),
    Attr::rw(
        c"cpu_migration_to",
        |path, page| show_migrations(path, page, |cpu| &cpu.to),
        |path, input| reset(path, input, &[Stats::reset_migrations]),
    ),
    Attr::rw(
        c"reset_all",
        |_, page| writeln!(page, "echo 1 to reset all statistics"),
        |path, input| {
            let all = [
                Stats::reset_traffic,
                Stats::reset_reconnects,
                Stats::reset_migrations,
            ];
            reset(path, input, &all)
        },
    ),
];

/// A decimal number that fits 32 bits.
fn number(input: &[u8]) -> Result<i64> {
    let text = core::str::from_utf8(input.trim_ascii()).unwrap_or_default();
    text.parse::<i32>().map(i64::from).map_err(|error| {
        base::err_limited!("the value is not a 32-bit decimal number\n");
        match error.kind() {
            IntErrorKind::PosOverflow | IntErrorKind::NegOverflow => ERANGE,
            _ => EINVAL,
        }
    })
}

fn show_number(page: &mut Page<'_>, number: impl Into<i64>) -> Result {
    writeln!(page, "{}", number.into())
}

fn usage(page: &mut Page<'_>, file: &str) -> Result {
    writeln!(page, "Usage: echo 1 > {file}")
}

fn ends(path: &Path) -> Result<Ends> {
    path.control.lock().ends.ok_or(ENOTCONN)
}

fn show_policy(session: &Arc<Shared>, page: &mut Page<'_>) -> Result {
    let policy = session.roster.transport.policy();
    let (name, initials) = policy.names();
    writeln!(page, "{name} ({initials}: {})", policy as u32)
}

fn store_policy(session: &Arc<Shared>, input: &[u8]) -> Result {
    let Some(policy) = Policy::parse(input) else {
        base::err_limited!("mpath_policy takes round-robin, min-inflight or min-latency\n");
        return Err(EINVAL);
    };
    (session.roster.transport.policy).store(policy as u32, Relaxed);
    Ok(())
}

fn add_path(session: &Arc<Shared>, input: &[u8]) -> Result {
    let address = PathAddress::parse(input, session.port).map_err(|_| {
        base::err_limited!("add_path takes one [SOURCE@]DESTINATION, each ip:... or gid:...\n");
        EINVAL
    })?;
    Shared::add_path(session, address)
}

fn reconnect(path: &Path, input: &[u8]) -> Result {
    expect_one("reconnect", input)?;
    let outcome = path.await_outcome(path.order(AdminAction::Reconnect)?);
    outcome.map_err(|error| if error == EINTR { EINTR } else { ENOTCONN })
}

fn disconnect(path: &Path, input: &[u8]) -> Result {
    expect_one("disconnect", input)?;
    path.order(AdminAction::Disconnect)?;
    path.await_closed();
    Ok(())
}

fn remove_path(path: &Path, input: &[u8]) -> Result {
    expect_one("remove_path", input)?;
    path.session.remove_path(path);
    Ok(())
}

fn show_traffic(path: &Path, page: &mut Page<'_>) -> Result {
    let inflight = (path.control.lock().link.as_ref()).map_or(0, |l| l.inflight.load(Relaxed));
    let failovers = path.stats.failovers.load(Relaxed);
    writeln!(page, "{} {inflight} {failovers}", path.stats.traffic)
}

fn show_reconnects(path: &Path, page: &mut Page<'_>) -> Result {
    let (good, bad) = (&path.stats.reconnects, &path.stats.failed_reconnects);
    writeln!(page, "{} {}", good.load(Relaxed), bad.load(Relaxed))
}

fn show_migrations(
    path: &Path,
    page: &mut Page<'_>,
    counter: fn(&Migrations) -> &Atomic<u64>,
) -> Result {
    for cpu in path.stats.migrations.iter() {
        write!(page, "{} ", counter(cpu).load(Relaxed))?;
    }
    writeln!(page)
}

fn reset(path: &Path, input: &[u8], resets: &[fn(&Stats)]) -> Result {
    expect_one("a statistics file", input)?;
    resets.iter().for_each(|reset| reset(&path.stats));
    Ok(())
}
