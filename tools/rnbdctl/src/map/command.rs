// SPDX-License-Identifier: GPL-2.0

//! The `map` command.

use std::{
    fs,
    path::Path,
    thread::sleep,
    time::{Duration, Instant},
};

use rnbd_proto::options::MAX_PATHS;

use super::{is_unreachable, Request};
use crate::{
    address::{PathSpec, Route},
    cli,
    error::{bail, Error, Result},
    key,
    options::SessionOptions,
    output::{self, Format},
    path, saved,
    state::{Disk, Host, Session},
    system,
    values::{normal, Mode, SessionName},
};

const NODE_TIMEOUT: Duration = Duration::from_secs(10);

/// A name must differ for each server of a client, and for each client of a server.
pub fn default_session(prefix: &str, server: &str) -> Result<SessionName> {
    let hostname = fs::read_to_string("/proc/sys/kernel/hostname")
        .map_err(|error| Error::from(error).context("cannot read the host name"))?;
    let name = format!("{prefix}{}-{server}", hostname.trim());
    name.replace(|c: char| !c.is_ascii_alphanumeric() && c != '-', "_")
        .parse()
}

/// The kernel ignores the paths of a map that joins a session, wherever they lead.
fn join(session: &Session, request: &Request<'_>) -> Result {
    let wanted = normal(request.device);
    if let Some(disk) = session.disks.iter().find(|d| normal(&d.device) == wanted) {
        bail!("it is mapped already, as {}", disk.node);
    }
    let polls = |disk: &Disk| {
        disk.dir
            .number("rnbd/nr_poll_queues")
            .is_some_and(|n| n != 0)
    };
    if request.disk_options.polls() || session.disks.iter().any(polls) {
        bail!("a disk with poll queues needs a session to itself; give another --session");
    }
    let leads_to = |route: &Route| session.paths.iter().any(|path| path.leads_where(route));
    if !request.routes.iter().any(leads_to) {
        bail!("the session exists, with no path to this server; give another --session");
    }
    let has = |key: &key::Key| session.fingerprints.contains(&key.fingerprint());
    if request.key.is_some_and(|key| !has(key)) {
        bail!("the session exists with another key or none; give another --session, or run `rnbdctl rekey`");
    }
    for route in request.routes.iter().filter(|route| !session.has(route)) {
        path::add(session, route).map_err(|error| error.context(route))?;
    }
    Ok(())
}

fn map(host: &Host, request: &Request<'_>) -> Result<Disk> {
    system::load_client(host)?;
    if request.disk_options.mode == Mode::Shared && !host.client_has("shared") {
        bail!("the loaded rnbd_client has no mode shared; load that of this release");
    }
    request
        .settings(host)
        .try_for_each(|setting| setting.check_support(host))?;
    // Without either, it is just beginning or ending, and the kernel waits for that.
    if let Some(session) = host
        .session(request.session)
        .filter(|s| !(s.disks.is_empty() && s.paths.is_empty()))
    {
        join(&session, request)?;
    }
    request.send(host).map_err(|error| {
        if !is_unreachable(&error) {
            return error;
        }
        let port = request
            .session_options
            .port
            .map(|port| format!("--port {port}"));
        let words: Vec<_> = request
            .routes
            .iter()
            .map(Route::to_string)
            .chain(port)
            .collect();
        error.hint(format_args!(
            "`rnbdctl doctor {}` checks each step",
            words.join(" ")
        ))
    })
}

pub fn wait_for_node(disk: &Disk) -> Result {
    let start = Instant::now();
    while !Path::new(&disk.node).exists() {
        if start.elapsed() > NODE_TIMEOUT {
            bail!("its node does not appear; is devtmpfs mounted on /dev?");
        }
        sleep(Duration::from_millis(20));
    }
    Ok(())
}

fn finish(host: &Host, disk: &Disk, options: &SessionOptions) -> Result {
    let session = host.find_session(&disk.session)?;
    for setting in options.settings() {
        setting
            .write(&session.dir)
            .map_err(|error| error.context(setting.file))?;
    }
    wait_for_node(disk)
}

pub fn run(host: &Host, command: cli::Map, format: Format) -> Result {
    if command.paths.len() >= MAX_PATHS {
        let message = format!("a map takes {MAX_PATHS} paths; add more with `rnbdctl path add`");
        return Err(Error::usage(message));
    }
    let SessionName(session) = match command.session {
        Some(session) => session,
        None => default_session("", &command.server.server())?,
    };
    let specs = [vec![command.server], command.paths].concat();
    let routes = specs.iter().map(PathSpec::resolve);
    let routes = routes.collect::<Result<Vec<_>>>()?;
    let device = &command.device.0;
    let cannot = |error: Error| error.context(format_args!("cannot map {device}@{session}"));
    let mut key = command.key.as_deref().map(key::read_given).transpose()?;
    let lasts = command.save || (key.is_some() && !command.temporary);
    let entry = lasts.then_some(saved::Map {
        config: &command.file.config,
        session: &session,
        paths: &specs,
        session_options: &command.session_options,
        device,
        disk_options: &command.disk_options,
    });
    if let Some(entry) = &entry {
        key = entry.check(host, key.as_ref()).map_err(cannot)?;
    }
    let request = Request {
        session: &session,
        device,
        routes: &routes,
        key: key.as_ref(),
        session_options: &command.session_options,
        disk_options: &command.disk_options,
        takes_over: true,
    };
    let disk = map(host, &request).map_err(cannot)?;
    // Not a usage error, since that says that nothing has changed.
    let is_mapped = |error| Error::new(format_args!("{} is mapped, but: {error}", disk.node));
    let saved = entry
        .map(|entry| entry.save(host, key.as_ref()))
        .transpose();
    finish(host, &disk, request.session_options).map_err(is_mapped)?;
    saved.map_err(|error| is_mapped(error.context("it will not return at boot")))?;
    match format {
        Format::Text => output::line(&disk.node),
        Format::Json => output::json(&disk),
    }
}
