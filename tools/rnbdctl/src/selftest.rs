// SPDX-License-Identifier: GPL-2.0

//! The `selftest` command.

mod borrow;
mod failover;
pub mod guard;
mod mark;
mod report;
mod scratch;
mod sizes;

use std::time::{Duration, Instant};

use rnbd_proto::options::MAX_PATHS;

use crate::{
    address::PathSpec,
    cli,
    discovery::Target,
    error::{bail, Error, Result, Status},
    key, map,
    output::Format,
    path,
    state::{Disk, Host, Path},
    system,
};
use guard::Guard;
use report::Report;
use scratch::Scratch;

/// No request is begun after this.
const TIME_LIMIT: Duration = Duration::from_secs(60);

fn disconnect(path: &Path) -> Result {
    path.dir.write("disconnect", "1", &[])
}

/// Runs `test` while all paths but `only` are down.
fn alone(paths: &[Path], only: &Path, test: impl FnOnce() -> Result<String>) -> Result<String> {
    let others = || paths.iter().filter(|path| path.label() != only.label());
    others().try_for_each(disconnect)?;
    let losses = || only.dir.numbers::<2>("stats/reconnects");
    let (before, detail) = (losses(), test()?);
    // The disk hides that, and an adapter that cannot carry some request shows in no other way.
    if losses() != before {
        bail!("the data is right, but the path was lost on the way");
    }
    others().try_for_each(path::reconnect)?;
    Ok(detail)
}

fn exercise(host: &Host, disk: &Disk, scratch: &Scratch, report: &mut Report) -> Option<()> {
    let paths = host.session_without_disks(&disk.session);
    let paths = paths.map(|session| session.paths).unwrap_or_default();
    for path in &paths {
        report.check(format!("sizes over {}", path.label()), || {
            alone(&paths, path, || sizes::run(scratch, disk))
        })?;
    }
    for path in &paths {
        let (kind, test): (_, fn(_, _, _) -> _) = match paths.len() {
            1 => ("reconnect of", failover::reconnect),
            _ => ("failover from", failover::leave),
        };
        report.check(format!("{kind} {}", path.label()), || {
            test(scratch, &paths, path)
        })?;
    }
    // After a failure, what is there may be evidence, or somebody else's.
    report.check("wipe".into(), || {
        scratch.wipe()?;
        Ok("the first and the last MiB are zeros again".into())
    })
}

pub fn run(host: &Host, command: &cli::Selftest, format: Format) -> Result<Status> {
    if command.paths.len() >= MAX_PATHS {
        return Err(Error::usage(format!("a selftest takes {MAX_PATHS} paths")));
    }
    let specs = [&command.server].into_iter().chain(&command.paths);
    let routes = specs.map(PathSpec::resolve).collect::<Result<Vec<_>>>()?;
    let key = command.key.as_deref().map(key::read_given).transpose()?;
    system::load_client(host)?;
    let (session, device) = (guard::session()?, &command.device.0);
    let target = Target {
        session: &session,
        routes: &routes,
        port: command.port,
        key: key.as_ref(),
    };

    let guard = Guard::start(host)?;
    let deadline = Instant::now() + TIME_LIMIT;
    let (mut report, mut borrowed) = (Report::new(host), None);
    report.check(format!("map {device}"), || {
        let disk = borrow::map(host, target, device)?;
        map::wait_for_node(&disk)?;
        let scratch = borrow::for_writing(host, &disk, deadline)?;
        borrowed = Some((disk, scratch));
        Ok("nobody else has it, and it holds no data at its ends".into())
    });
    if let Some((disk, scratch)) = borrowed {
        exercise(host, &disk, &scratch, &mut report);
    }
    report.describe(host, &session);
    report.check("unmap".into(), || {
        guard.finish(host).map(|()| "nothing is left mapped".into())
    });
    report.print(format)
}
