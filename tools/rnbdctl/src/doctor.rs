// SPDX-License-Identifier: GPL-2.0

//! The `doctor` command.

mod client;
mod modules;
mod network;
mod server;

use std::{fmt::Display, path::Path};

use serde::Serialize;

use crate::{
    apply::extras,
    cli,
    config::{self, Config},
    error::{Result, Status},
    key,
    map::Mapped,
    output::{self, Format},
    setup::{self, Licence},
    state::{Host, Implementation},
    steps::{Outcome, Steps},
};
use network::{ports, Port};

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Ok,
    Warn,
    Fail,
}

#[derive(Serialize)]
struct Finding {
    check: &'static str,
    status: Verdict,
    detail: String,
    fix: Option<String>,
}

struct Doctor<'a> {
    host: &'a Host,
    ports: Vec<Port>,
    findings: Vec<Finding>,
}

impl Doctor<'_> {
    fn note(&mut self, status: Verdict, check: &'static str, detail: impl Display, fix: &str) {
        self.findings.push(Finding {
            check,
            status,
            detail: detail.to_string(),
            fix: (status != Verdict::Ok).then(|| fix.into()),
        });
    }

    fn ok(&mut self, check: &'static str, detail: impl Display) {
        self.note(Verdict::Ok, check, detail, "");
    }

    fn warn(&mut self, check: &'static str, detail: impl Display, fix: &str) {
        self.note(Verdict::Warn, check, detail, fix);
    }

    fn fail(&mut self, check: &'static str, detail: impl Display, fix: &str) {
        self.note(Verdict::Fail, check, detail, fix);
    }

    fn module(&mut self, end: &str, loaded: bool, needed: bool) {
        let module = format!("rnbd_{end}");
        if loaded {
            let implementation = self.host.implementation(&module).as_str();
            self.ok(
                "modules",
                format_args!("{module} is loaded ({implementation})"),
            );
        } else if needed {
            let fix = format!("on a {end}, run `modprobe {module}`");
            self.fail("modules", format_args!("{module} is not loaded"), &fix);
        }
    }

    /// Reports what `apply` would change or prune. The rules and the disks have their own checks.
    fn differences(&mut self, config: &Config) {
        let (mut steps, licence) = (Steps::new(true), Licence::default());
        let is_served = self.host.implementation("rnbd_server") == Implementation::Rust;
        if let Some(server) = config.server.as_ref().filter(|_| is_served) {
            setup::apply(self.host, server, licence, &mut steps);
        }
        extras::apply(self.host, &config.sessions, licence, &mut steps);
        for step in steps.iter() {
            let (action, error) = (&step.action, step.error.as_deref().unwrap_or_default());
            let (why, fix) = (error.split_once("; ")).unwrap_or((error, "mend that, and apply it"));
            match step.outcome {
                Outcome::Planned | Outcome::Done => {
                    let detail = format!("the file differs: `apply` would {action}");
                    self.warn("config", detail, "run `rnbdctl apply`, or correct the file");
                }
                Outcome::Ignored | Outcome::Deferred => {
                    self.warn(
                        "config",
                        format_args!("`apply` will not {action}: {why}"),
                        fix,
                    );
                }
                Outcome::Failed => {
                    self.fail(
                        "config",
                        format_args!("`apply` cannot {action}: {why}"),
                        fix,
                    );
                }
            }
        }
        let hosts = config.server.iter().flat_map(|server| &server.hosts);
        let sessions = config.sessions.iter().flat_map(|session| &session.key);
        let files = hosts.map(|host| &host.key).chain(sessions);
        for exposure in files.filter_map(|file| key::exposure(file)) {
            let fix = "run `chmod 600` on it, and replace the key if others have been on this host";
            self.warn("key", exposure, fix);
        }
    }

    fn whole_host(&mut self, file: &Path) {
        let config = file.exists().then(|| config::read(file)).transpose();
        let config = config.unwrap_or_else(|error| {
            self.fail(
                "config",
                error,
                "correct the file, and check it with `rnbdctl apply --dry-run`",
            );
            None
        });
        let config = config.unwrap_or_default();
        let (sessions, rules) = (&config.sessions, config.rules());
        let (client, server) = (self.host.client(), self.host.server());
        let no_role =
            client.is_none() && server.is_none() && sessions.is_empty() && rules.is_none();
        self.module("client", client.is_some(), no_role || !sessions.is_empty());
        self.module("server", server.is_some(), no_role || rules.is_some());
        self.installed_modules();
        self.links();
        client.iter().for_each(|client| self.client(client));
        let mut disks = Mapped::all(self.host);
        for session in sessions {
            self.configured(session, &disks.remove(&session.name).unwrap_or_default());
        }
        if let Some(server) = &server {
            self.server(server, rules);
        }
        self.differences(&config);
    }
}

pub fn run(host: &Host, command: &cli::Doctor, format: Format) -> Result<Status> {
    let key = command.key.as_deref().map(key::read_given).transpose()?;
    let mut doctor = Doctor {
        host,
        ports: ports(host),
        findings: Vec::new(),
    };
    if command.paths.is_empty() {
        doctor.whole_host(&command.file.config);
    } else {
        doctor.module("client", host.client_ctl().is_ok(), true);
        doctor.links();
        for path in &command.paths {
            doctor.reach(path, command.port, key.as_ref());
        }
    }

    match format {
        Format::Json => output::json(&doctor.findings)?,
        Format::Text => {
            for Finding {
                check,
                status,
                detail,
                fix,
            } in &doctor.findings
            {
                let status = match status {
                    Verdict::Ok => "ok",
                    Verdict::Warn => "warn",
                    Verdict::Fail => "FAIL",
                };
                output::line(format_args!("{status:<5} {check:<8} {detail}"))?;
                if let Some(fix) = fix {
                    output::line(format_args!("{:<5} {:<8} {fix}", "", "fix:"))?;
                }
            }
        }
    }
    let failed = doctor
        .findings
        .iter()
        .any(|finding| finding.status == Verdict::Fail);
    Ok(if failed {
        Status::Failure
    } else {
        Status::Success
    })
}
