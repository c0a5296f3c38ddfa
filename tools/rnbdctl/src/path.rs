// SPDX-License-Identifier: GPL-2.0

//! The `path` commands.

use crate::{
    address::Route,
    causes,
    cli::{OnePath, PathCommand},
    error::{bail, Result},
    state::{Host, Path, Session},
};

pub fn add(session: &Session, route: &Route) -> Result {
    let causes = [causes::ADD_PATH, causes::KEY, causes::CONNECT].concat();
    session.dir.write("add_path", route.to_string(), &causes)
}

pub fn reconnect(path: &Path) -> Result {
    path.dir
        .write("reconnect", "1", causes::RECONNECT)
        .map_err(|error| match path.dir.text("last_error") {
            Some(why) if error.is(libc::ENOTCONN) => error.hint(why),
            _ => error,
        })
}

/// Finds the one path that was named, and makes sure that the session can do without it.
fn choose<'a>(paths: &'a [Path], wanted: &OnePath) -> Result<&'a Path> {
    let OnePath {
        session,
        path: spec,
        force,
    } = wanted;
    let route = spec.resolve()?;
    let starts_there = |path: &Path| {
        route.source.is_none() && route.leads_to(&path.source) && path.is_in_scope_of(&route)
    };
    let is_named = |path: &&Path| path.is(&route) || starts_there(path);
    let named: Vec<_> = paths.iter().filter(is_named).collect();
    let path = match named.as_slice() {
        [] => bail!("session {session} has no path {spec}; `rnbdctl list` shows them"),
        [path] => *path,
        _ => {
            let all: Vec<_> = named.iter().map(|path| path.label()).collect();
            bail!("{spec} is ambiguous: {}", all.join(", "))
        }
    };
    if !force && path.is_up() && paths.iter().filter(|path| path.is_up()).count() == 1 {
        bail!(
            "{} is the last connected path of {session}, so I/O would fail or wait; \
             add --force to go ahead",
            path.label()
        );
    }
    Ok(path)
}

fn change(
    paths: &[Path],
    wanted: &OnePath,
    verb: &str,
    how: fn(&Path) -> Result,
) -> Result<String> {
    let path = choose(paths, wanted)?;
    let action = format!("{verb} {}", path.label());
    how(path).map_err(|error| error.context(format_args!("cannot {action}")))?;
    Ok(action)
}

/// The server's paths if they are asked for, or if this host is only the session's server.
fn paths_to_disconnect(host: &Host, wanted: &OnePath, on_server: bool) -> Result<Vec<Path>> {
    let name = &wanted.session;
    if !on_server && (host.session(name).is_some() || host.server_ctl().is_err()) {
        return Ok(host.find_session(name)?.paths);
    }
    host.server_ctl()?;
    let mut sessions = host.server().into_iter().flat_map(|server| server.sessions);
    match sessions.find(|session| session.name == *name) {
        Some(session) => Ok(session.paths),
        None => bail!("there is no session {name}; `rnbdctl list` shows them"),
    }
}

/// Returns what it has done.
pub fn run(host: &Host, command: &PathCommand) -> Result<String> {
    match command {
        PathCommand::Add { session, path } => {
            let (session, route) = (host.find_session(session)?, path.resolve()?);
            add(&session, &route)
                .map_err(|error| error.context(format_args!("cannot add {route}")))?;
            Ok(format!("add {route}"))
        }
        PathCommand::Remove(wanted) => {
            let paths = host.find_session(&wanted.session)?.paths;
            change(&paths, wanted, "remove", |path| {
                path.dir.write("remove_path", "1", &[])
            })
        }
        PathCommand::Reconnect(wanted) => {
            let paths = host.find_session(&wanted.session)?.paths;
            change(&paths, wanted, "reconnect", reconnect)
        }
        PathCommand::Disconnect {
            path: wanted,
            server,
        } => {
            let paths = paths_to_disconnect(host, wanted, *server)?;
            change(&paths, wanted, "disconnect", |path| {
                path.dir.write("disconnect", "1", &[])
            })
        }
    }
}
