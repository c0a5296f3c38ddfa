// SPDX-License-Identifier: GPL-2.0

//! The files under `/sys/class/rtrs-client`.

use crate::{
    address::PathAddress,
    path::Path,
    path_set::PathSet,
    stats::{Migrations, Stats},
};
use base::{
    prelude::*,
    sysfs::{Attr, Dir, Page},
};
use core::num::IntErrorKind;
use rtrs::{
    expect_one,
    proto::{
        connect::Features,
        path::{AdminAction, State},
        policy::Policy,
    },
    Ends, Key,
};

const ADD_PATH_USAGE: &str = "Usage: echo [<source addr>@]<destination addr> > add_path\n\n\
                              *addr ::= [ ip:<ipv4|ipv6> | gid:<gid> ]";

pub(crate) fn session_dir(paths: &Arc<PathSet>) -> Result<Dir> {
    let class = crate::CLASS.read(|class| class.cloned()).ok_or(ENODEV)?;
    let data = Arc::new(paths.clone(), GFP_KERNEL)?;
    class.device(&paths.session.name, data, &SESSION)
}

/// What the files in a path's directory act on.
struct PathFiles {
    paths: Arc<PathSet>,
    path: Arc<Path>,
}

/// [`PathSet::add`], with the path's directories.
pub(crate) fn add_path(paths: &Arc<PathSet>, address: PathAddress) -> Result {
    paths.add(address, |parent, path| {
        let (name, paths, path) = (ends(path)?.name()?, paths.clone(), path.clone());
        let files = Arc::new(PathFiles { paths, path }, GFP_KERNEL)?;
        let dir = parent.child(name.to_bytes(), files.clone(), &PATH)?;
        Ok([dir.child(b"stats", files.path.clone(), &STATS)?, dir])
    })
}

static SESSION: [Attr<Arc<PathSet>>; 7] = [
    Attr::rw(
        c"max_reconnect_attempts",
        |paths, page| paths.settings().max_reconnect_attempts.show(page),
        |paths, input| (paths.settings().max_reconnect_attempts).set(digits(input, 10)?),
    ),
    Attr::rw(
        c"key",
        |paths, page| paths.session.keys.show(page),
        store_key,
    ),
    Attr::rw(c"mpath_policy", show_policy, store_policy),
    Attr::rw_detached(
        c"add_path",
        |_, page| writeln!(page, "{ADD_PATH_USAGE}"),
        store_add_path,
    ),
    Attr::rw_detached(
        c"heartbeat_timeout_ms",
        |paths, page| {
            let fenced = paths.settings().fenced.load(Relaxed);
            writeln!(page, "{}", paths.settings().heartbeat_timeout(fenced))
        },
        |paths, input| {
            paths.settings().heartbeat.set(number(input)?)?;
            paths.wake();
            Ok(())
        },
    ),
    Attr::rw(
        c"retry_delay_ms",
        |paths, page| paths.settings().retry_delay.show(page),
        |paths, input| paths.settings().retry_delay.set(number(input)?),
    ),
    Attr::rw(
        c"tos",
        |paths, page| paths.settings().tos.show(page),
        |paths, input| paths.settings().tos.set(number(input)?),
    ),
];

static PATH: [Attr<PathFiles>; 12] = [
    Attr::ro(c"state", |files, page| {
        let up = files.path.control.lock().machine.state() == State::Connected;
        writeln!(page, "{}", if up { "connected" } else { "disconnected" })
    }),
    Attr::ro(c"hca_name", |files, page| {
        writeln!(page, "{}", ends(&files.path)?.adapter())
    }),
    Attr::ro(c"hca_port", |files, page| {
        writeln!(page, "{}", ends(&files.path)?.port)
    }),
    Attr::ro(c"src_addr", |files, page| {
        writeln!(page, "{}", ends(&files.path)?.client)
    }),
    Attr::ro(c"dst_addr", |files, page| {
        writeln!(page, "{}", ends(&files.path)?.server)
    }),
    Attr::ro(c"cur_latency", |files, page| {
        writeln!(page, "{} ns", files.path.stats.latency.load(Relaxed))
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
    Attr::ro(c"events", |files, page| {
        files.path.control.lock().history.show(page)
    }),
    Attr::ro(c"last_error", |files, page| {
        match files.path.control.lock().history.last_error {
            Some(cause) => writeln!(page, "{cause}"),
            None => writeln!(page, "none"),
        }
    }),
    Attr::ro(c"extensions", |files, page| {
        let control = files.path.control.lock();
        let features = (control.link.as_ref()).map_or(Features::default(), |l| l.terms.features);
        writeln!(page, "{}", features.names())
    }),
];

static STATS: [Attr<Path>; 5] = [
    Attr::rw(c"rdma", show_traffic, |path, input| {
        reset(path, input, Stats::reset_traffic)
    }),
    Attr::rw(c"reconnects", show_reconnects, |path, input| {
        reset(path, input, Stats::reset_reconnects)
    }),
    Attr::rw(
        c"cpu_migration_from",
        |path, page| show_migrations(path, page, |cpu| &cpu.from),
        |path, input| reset(path, input, Stats::reset_migrations),
    ),
    Attr::rw(
        c"cpu_migration_to",
        |path, page| show_migrations(path, page, |cpu| &cpu.to),
        |path, input| reset(path, input, Stats::reset_migrations),
    ),
    Attr::rw(
        c"reset_all",
        |_, page| writeln!(page, "echo 1 to reset all statistics"),
        |path, input| reset(path, input, Stats::reset),
    ),
];

/// A number as `map_device` reads it: decimal, octal after `0`, or hexadecimal after `0x`.
fn number(input: &[u8]) -> Result<i64> {
    let word = input.trim_ascii();
    match word.strip_prefix(b"+").unwrap_or(word) {
        [b'0', b'x' | b'X', rest @ ..] if rest.iter().all(u8::is_ascii_hexdigit) => {
            digits(rest, 16)
        }
        [b'0', ..] => digits(word, 8),
        _ => digits(word, 10),
    }
}

fn digits(input: &[u8], radix: u32) -> Result<i64> {
    let text = core::str::from_utf8(input.trim_ascii()).unwrap_or_default();
    i32::from_str_radix(text, radix)
        .map(i64::from)
        .map_err(|error| {
            let kind = if radix == 10 { "decimal " } else { "" };
            base::err_limited!("the value is not a 32-bit {}number\n", kind);
            match error.kind() {
                IntErrorKind::PosOverflow | IntErrorKind::NegOverflow => ERANGE,
                _ => EINVAL,
            }
        })
}

fn usage(page: &mut Page<'_>, file: &str) -> Result {
    writeln!(page, "Usage: echo 1 > {file}")
}

fn ends(path: &Path) -> Result<Ends> {
    path.control.lock().ends.ok_or(ENOTCONN)
}

fn show_policy(paths: &Arc<PathSet>, page: &mut Page<'_>) -> Result {
    let policy = paths.session.multipath.selector.policy();
    let (name, initials) = policy.names();
    writeln!(page, "{name} ({initials}: {})", policy as u32)
}

fn store_policy(paths: &Arc<PathSet>, input: &[u8]) -> Result {
    let Some(policy) = Policy::parse(input) else {
        base::err_limited!("mpath_policy takes round-robin, min-inflight or min-latency\n");
        return Err(EINVAL);
    };
    (paths.session.multipath.selector.policy).store(policy as u32, Relaxed);
    Ok(())
}

fn store_key(paths: &Arc<PathSet>, input: &[u8]) -> Result {
    let key = Key::parse(input.trim_ascii())?;
    paths.session.keys.propose(key).inspect_err(|_| {
        let name = Escaped(&paths.session.name);
        base::err_limited!("{name}: a session keeps the host that it was made with, if any\n");
    })
}

fn store_add_path(paths: &Arc<PathSet>, input: &[u8]) -> Result {
    let address = PathAddress::parse(input, paths.port).map_err(|_| {
        base::err_limited!("add_path takes one [SOURCE@]DESTINATION, each ip:... or gid:...\n");
        EINVAL
    })?;
    add_path(paths, address)
}

fn reconnect(PathFiles { path, .. }: &PathFiles, input: &[u8]) -> Result {
    expect_one("reconnect", input)?;
    let outcome = path.await_outcome(path.apply(AdminAction::Reconnect)?);
    outcome.map_err(|error| if error == EINTR { EINTR } else { ENOTCONN })
}

fn disconnect(PathFiles { path, .. }: &PathFiles, input: &[u8]) -> Result {
    expect_one("disconnect", input)?;
    path.apply(AdminAction::Disconnect)?;
    path.await_state(|state| !matches!(state, State::Closing(_)))
}

fn remove_path(files: &PathFiles, input: &[u8]) -> Result {
    expect_one("remove_path", input)?;
    files.paths.remove(&files.path)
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

fn reset(path: &Path, input: &[u8], reset: fn(&Stats)) -> Result {
    expect_one("a statistics file", input).map(|()| reset(&path.stats))
}
