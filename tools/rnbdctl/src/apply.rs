// SPDX-License-Identifier: GPL-2.0

//! Bringing the kernel into line with the configuration file.

pub mod extras;

use std::{
    collections::{BTreeMap, BTreeSet},
    panic::resume_unwind,
    thread::{self, sleep},
    time::Duration,
};

use crate::{
    access,
    address::Route,
    boot, cli,
    config::{self, Config},
    disk,
    error::{Error, Result, Status},
    key::{self, Key},
    map::{self, Mapped, Request},
    name::Name,
    options::Setting,
    output::{self, Format},
    path, rekey,
    setup::Licence,
    state::{self, Disk, Host, Implementation},
    steps::{Outcome, Steps},
    sysfs::Dir,
    system,
    values::Mode,
};

const MAP: &str = "map the disks";

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// What `--retry` has seen in place. It stays away from that, so as not to undo an admin's later
/// unmap or `path remove`.
#[derive(Default)]
struct Settled {
    disks: BTreeSet<Name>,
    paths: BTreeSet<String>,
    tuned: bool,
}

/// By session.
type Progress = BTreeMap<Name, Settled>;

/// One attempt at one session.
struct Attempt<'a> {
    host: &'a Host,
    wanted: &'a config::Session,
    key: Option<Key>,
    /// The session's disks: those that it had before the attempt, and those mapped since.
    disks: Mapped,
    settled: Settled,
    steps: Steps,
    /// The paths that resolve, and have not failed in this attempt.
    routes: Vec<Route>,
    /// The others, and why. Each is tried once, since that can take half a minute.
    dead: Vec<(String, Error)>,
}

impl Attempt<'_> {
    fn live(&self) -> Option<state::Session> {
        let session = self.host.session_without_disks(&self.wanted.name);
        session.filter(|_| !self.disks.is_empty())
    }

    fn tune(&mut self, dir: &Dir, owner: &str, settings: Vec<Setting>) {
        for setting in settings {
            let action = format!("set {} of {owner} to {}", setting.file, setting.value);
            if let Err(error) = setting.check_support(self.host) {
                let outcome = match setting.is_essential() {
                    true => Outcome::Failed,
                    false => Outcome::Ignored,
                };
                self.steps.cannot(outcome, action, error);
            } else if state::setting(dir, setting.file).as_ref() != Some(&setting.value) {
                self.steps.run(action, || setting.write(dir));
            }
        }
    }

    fn add_paths(&mut self, session: &state::Session) {
        for route in std::mem::take(&mut self.routes) {
            let action = format!("add path {route} to {}", session.name);
            if self.settled.paths.contains(&route.to_string())
                || session.has(&route)
                || self
                    .steps
                    .run_or(Outcome::Deferred, action, || path::add(session, &route))
            {
                self.settled.paths.insert(route.to_string());
                self.routes.push(route);
            }
        }
    }

    fn request<'r>(&'r self, disk: &'r config::Disk, route: &'r Route) -> Request<'r> {
        Request {
            session: &self.wanted.name,
            device: &disk.device,
            routes: std::slice::from_ref(route),
            key: self.key.as_ref(),
            session_options: &self.wanted.options,
            disk_options: &disk.options,
            takes_over: false,
        }
    }

    /// Maps over the first path that connects, since the kernel wants all that it is given.
    fn map_new(&mut self, disk: &config::Disk) -> Result<Disk> {
        let joins = !self.disks.is_empty();
        // The C client cannot be interrupted.
        let is_rust = || self.host.implementation("rnbd_client") == Implementation::Rust;
        if !joins && self.routes.len() > 1 && is_rust() {
            // A refusal is left to the patient tries, since a slow path before may be let in.
            let mut quick = self.routes.iter().map(|route| self.request(disk, route));
            if let Some(mapped) = quick.find_map(|request| request.send_if_quick(self.host)) {
                return Ok(mapped);
            }
        }
        while let Some(route) = self.routes.first() {
            match self.request(disk, route).send(self.host) {
                Err(error) if !joins && map::is_unreachable(&error) => {
                    self.dead.push((self.routes.remove(0).to_string(), error));
                }
                result => return result,
            }
        }
        Err(self.no_path())
    }

    fn no_path(&self) -> Error {
        let causes = self.dead.iter().map(|(path, why)| format!("{path}: {why}"));
        match causes.collect::<Vec<_>>().join("; ") {
            causes if causes.is_empty() => Error::new("the session has none of the file's paths"),
            causes => Error::new(causes),
        }
    }

    /// Returns whether the disk is now mapped as the file says.
    fn map(&mut self, disk: &config::Disk) -> bool {
        let label = format!("{}@{}", disk.device, self.wanted.name);
        let (mode, action) = (disk.options.mode, format!("map {label}"));
        let mapped = match self.disks.disk(self.host, &self.wanted.name, &disk.device) {
            Some(mapped) => mapped,
            None if self.steps.dry_run && !self.routes.is_empty() => {
                self.steps.record(action);
                return true;
            }
            None => match self.map_new(disk) {
                Ok(mapped) => {
                    self.steps.record(action.clone());
                    self.disks.add(mapped.device.clone());
                    mapped
                }
                Err(error) => return self.fail(action, error),
            },
        };
        if mapped.mode != mode.to_string() && !self.set_mode(&mapped, mode) {
            return false;
        }
        // Only an admin may let it go on, so there is nothing to try again.
        if let Some(trouble) = mapped.trouble().filter(|_| mapped.is_stopped()) {
            self.fail(
                format!("use {label}"),
                Error::new(format!("it is {trouble}")),
            );
        }
        self.tune(
            &mapped.dir.join("rnbd"),
            &label,
            disk.options.settings(self.host),
        );
        true
    }

    fn set_mode(&mut self, disk: &Disk, mode: Mode) -> bool {
        let action = format!("set the mode of {} to {mode}", disk.label());
        if disk.mode == Mode::Migration.to_string() && self.host.client_has("shared") {
            let why = Error::new("it is in a migration, which only `rnbdctl mode` ends");
            self.steps.cannot(Outcome::Ignored, action, why);
            return true;
        }
        self.steps
            .run(action, || disk::set_mode(self.host, disk, mode))
    }

    /// Returns false if disks must not join the session, since it would not prove its server.
    fn take_key(&mut self, existing: Option<&state::Session>) -> bool {
        let action = format!("give {} its key", self.wanted.name);
        self.key = match self.wanted.key.as_deref().map(key::read).transpose() {
            Ok(key) => key,
            Err(error) => return self.fail(action, error),
        };
        let Some((session, key)) = existing.zip(self.key.as_ref()) else {
            return true;
        };
        session.fingerprints.contains(&key.fingerprint())
            || self.steps.run(action, || rekey::offer(session, key))
    }

    fn fail(&mut self, action: String, why: Error) -> bool {
        self.steps.cannot(Outcome::Failed, action, why);
        false
    }

    fn run(mut self) -> (Steps, Settled) {
        let wanted = self.wanted;
        for spec in &wanted.paths {
            match spec.resolve() {
                Ok(route) => self.routes.push(route),
                Err(error) => self.dead.push((spec.to_string(), error)),
            }
        }
        // A disk joins an existing session only over a path of the file, since the name alone
        // does not show that it leads to the same server.
        let existing = self.live();
        if !self.take_key(existing.as_ref()) {
            return (self.steps, self.settled);
        }
        match &existing {
            Some(session) => self.add_paths(session),
            None => {
                self.settled.paths.clear();
                self.settled.tuned = false;
            }
        }
        for disk in &wanted.disks {
            if !self.settled.disks.contains(&disk.device) && self.map(disk) {
                self.settled.disks.insert(disk.device.clone());
            }
        }
        if let Some(session) = self.live() {
            if existing.is_none() {
                self.add_paths(&session);
            }
            if !std::mem::replace(&mut self.settled.tuned, true) {
                self.tune(
                    &session.dir,
                    &wanted.name.to_string(),
                    wanted.options.settings(),
                );
            }
            for (path, why) in self.dead {
                let action = format!("add path {path} to {}", wanted.name);
                self.steps.cannot(Outcome::Deferred, action, why);
            }
        }
        (self.steps, self.settled)
    }
}

/// Works on all sessions at once, so that a dead server holds up no other.
fn map_all(host: &Host, sessions: &[config::Session], progress: &mut Progress, steps: &mut Steps) {
    if let (Err(error), [_, ..]) = (host.client_ctl(), sessions) {
        return steps.cannot(Outcome::Failed, MAP.into(), error);
    }
    let mut disks = Mapped::all(host);
    thread::scope(|scope| {
        let mut threads = Vec::new();
        for wanted in sessions {
            let attempt = Attempt {
                host,
                wanted,
                key: None,
                disks: disks.remove(&wanted.name).unwrap_or_default(),
                settled: progress.remove(&wanted.name).unwrap_or_default(),
                steps: Steps::new(steps.dry_run),
                routes: Vec::new(),
                dead: Vec::new(),
            };
            threads.push((&wanted.name, scope.spawn(move || attempt.run())));
        }
        for (name, thread) in threads {
            let (done, settled) = thread.join().unwrap_or_else(|panic| resume_unwind(panic));
            steps.append(done);
            progress.insert(name.clone(), settled);
        }
    });
}

/// Makes one attempt at `sessions`.
pub fn map_once(host: &Host, sessions: &[config::Session], steps: &mut Steps) {
    map_all(host, sessions, &mut Progress::new(), steps);
}

fn undo(host: &Host, config: &Config, steps: &mut Steps) {
    let mut disks = Mapped::all(host);
    for wanted in &config.sessions {
        let own = disks.remove(&wanted.name).unwrap_or_default();
        for config::Disk { device, .. } in &wanted.disks {
            if let Some(disk) = own.disk(host, &wanted.name, device) {
                steps.run(format!("unmap {}", disk.label()), || {
                    disk::unmap(&disk, false)
                });
            }
        }
    }
}

/// Tries the disks and paths again until all are in place, and reports only what is new.
fn retry(
    host: &Host,
    command: &cli::Apply,
    mut progress: Progress,
    mut last: Steps,
    format: Format,
) -> Result {
    let mut pause = FIRST_PAUSE;
    while last.status() != Status::Success {
        sleep(pause);
        pause = LONGEST_PAUSE.min(pause * 2);
        let mut steps = Steps::default();
        // What has been taken out of the file meanwhile is no longer wanted.
        match config::read(&command.file.config) {
            Ok(config) => map_all(host, &config.sessions, &mut progress, &mut steps),
            Err(error) => steps.cannot(Outcome::Failed, "read the file".into(), error),
        }
        if let Some(news) = steps.news_since(&last) {
            news.report(format)?;
        }
        last = steps;
    }
    Ok(())
}

pub fn run(host: &Host, command: &cli::Apply, format: Format) -> Result<Status> {
    let loads = !command.dry_run && !command.undo;
    let read = || {
        let lock = loads.then(|| access::list::lock(host)).transpose();
        config::read(&command.file.config).map(|config| (lock, config))
    };
    let ((mut lock, mut config), mut all) = (read()?, Steps::new(command.dry_run));
    if command.undo {
        undo(host, &config, &mut all);
        return all.report(format);
    }

    if config.server.is_some() && system::load_server(host, &mut all) {
        drop(lock);
        (lock, config) = read()?;
    }
    let licence = Licence {
        force: command.force,
        prune: command.prune,
    };
    // Before the maps, since clients wait for the rules and a map can take minutes.
    access::apply(host, lock, &config, licence, &mut all);
    let server_status = all.status();
    let (mut progress, mut client) = (Progress::new(), Steps::new(command.dry_run));
    match (loads && !config.sessions.is_empty()).then(|| system::load_client(host)) {
        Some(Err(error)) => client.cannot(Outcome::Failed, MAP.into(), error),
        _ => map_all(host, &config.sessions, &mut progress, &mut client),
    }
    all.append(client.clone());
    extras::apply(host, &config.sessions, licence, &mut all);
    let status = all.report(format)?;
    if !command.retry {
        return Ok(status);
    }
    if let Err(error) = boot::notify_ready() {
        output::complain(error.context("cannot tell systemd"));
    }
    retry(host, command, progress, client, format)?;
    Ok(server_status)
}
