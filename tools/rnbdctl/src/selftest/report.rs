// SPDX-License-Identifier: GPL-2.0

//! What a selftest has found, and on what. It is for a bug tracker, and so has no key.

use std::{env::consts::ARCH, time::Instant};

use serde::Serialize;

use crate::{
    error::{Result, Status},
    modules::{self, Loaded},
    name::Name,
    output::{self, Format},
    state::{Disk, Host, Path},
};

#[derive(Serialize)]
pub struct Report {
    passed: bool,
    rnbdctl: &'static str,
    kernel: Option<String>,
    architecture: &'static str,
    page_bytes: usize,
    modules: Vec<Loaded>,
    adapters: Vec<Adapter>,
    paths: Vec<Path>,
    disk: Option<Disk>,
    checks: Vec<Check>,
}

#[derive(Serialize)]
struct Adapter {
    name: Name,
    port: Name,
    driver: Option<String>,
    firmware: Option<String>,
    board: Option<String>,
    link_layer: Option<String>,
    rate: Option<String>,
    state: Option<String>,
}

#[derive(Serialize)]
struct Check {
    check: String,
    passed: bool,
    detail: String,
    duration_ms: u128,
}

fn adapters(host: &Host) -> Vec<Adapter> {
    let mut adapters = Vec::new();
    for (name, dir) in host.sysfs.join("class/infiniband").children() {
        let text = |file| dir.text(file).filter(|text| !text.is_empty());
        // The description of any other adapter may be the admin's text.
        let software =
            text("node_desc").filter(|it| it == "rxe" || it.starts_with("Software iWARP"));
        let driver = software.or_else(|| dir.join("device/driver").target());
        for (number, port) in dir.join("ports").children() {
            adapters.push(Adapter {
                name: name.clone(),
                port: number,
                driver: driver.clone(),
                firmware: text("fw_ver"),
                board: text("board_id").or_else(|| text("hca_type")),
                link_layer: port.text("link_layer"),
                rate: port.text("rate"),
                state: (port.text("state")).and_then(|it| Some(it.rsplit(' ').next()?.into())),
            });
        }
    }
    adapters
}

/// Each value that is known, after its label.
fn known(values: &[(&str, &Option<String>)]) -> String {
    let shown =
        |(label, value): &(&str, &Option<String>)| Some(format!("{label}{}", value.as_ref()?));
    values
        .iter()
        .filter_map(shown)
        .collect::<Vec<_>>()
        .join(", ")
}

impl Report {
    pub fn new(host: &Host) -> Self {
        Self {
            passed: true,
            rnbdctl: env!("CARGO_PKG_VERSION"),
            kernel: host.release(),
            architecture: ARCH,
            page_bytes: rustix::param::page_size(),
            modules: modules::loaded(host),
            adapters: adapters(host),
            paths: Vec::new(),
            disk: None,
            checks: Vec::new(),
        }
    }

    /// Returns `None` if it has failed.
    pub fn check(&mut self, check: String, test: impl FnOnce() -> Result<String>) -> Option<()> {
        let start = Instant::now();
        let result = test();
        let passed = result.is_ok();
        self.passed &= passed;
        self.checks.push(Check {
            check,
            passed,
            detail: result.unwrap_or_else(|error| error.to_string()),
            duration_ms: start.elapsed().as_millis(),
        });
        passed.then_some(())
    }

    /// Notes how the session stands, before it ends.
    pub fn describe(&mut self, host: &Host, session: &Name) {
        if let Some(mut session) = host.session(session) {
            (self.paths, self.disk) = (session.paths, session.disks.pop());
        }
    }

    fn lines(&self) -> Vec<(&str, String)> {
        let (kernel, pages) = (
            known(&[("", &self.kernel)]),
            output::size(self.page_bytes as u64),
        );
        let mut lines = vec![
            ("rnbdctl", self.rnbdctl.into()),
            (
                "kernel",
                format!("{kernel} on {}, pages of {pages}", self.architecture),
            ),
        ];
        for module in &self.modules {
            let facts = known(&[("", &module.version), ("build ", &module.build_id)]);
            lines.push(("module", format!("{}: {facts}", module.name)));
        }
        for adapter in &self.adapters {
            let facts = known(&[
                ("driver ", &adapter.driver),
                ("firmware ", &adapter.firmware),
                ("board ", &adapter.board),
                ("", &adapter.link_layer),
                ("", &adapter.rate),
                ("", &adapter.state),
            ]);
            lines.push((
                "adapter",
                format!("{}/{}: {facts}", adapter.name, adapter.port),
            ));
        }
        for path in &self.paths {
            let facts = known(&[
                ("extensions ", &path.extensions),
                ("last error: ", &path.last_error),
            ]);
            let (label, hca, port) = (path.label(), &path.hca, path.hca_port);
            lines.push(("path", format!("{label} on {hca}/{port}: {facts}")));
        }
        if let Some(disk) = &self.disk {
            let state = Some(disk.condition());
            let facts = known(&[
                ("", &state),
                ("writes ", &disk.writes),
                ("", &disk.past_failures()),
            ]);
            lines.push((
                "disk",
                format!("{}, {facts}", output::size(disk.size_bytes)),
            ));
        }
        let verdict = |passed| if passed { "ok" } else { "FAIL" };
        for it in &self.checks {
            let line = format!("{}: {} ({} ms)", it.check, it.detail, it.duration_ms);
            lines.push((verdict(it.passed), line));
        }
        lines.push((
            "result",
            if self.passed { "passed" } else { "FAILED" }.into(),
        ));
        lines
    }

    pub fn print(&self, format: Format) -> Result<Status> {
        match format {
            Format::Json => output::json(self)?,
            Format::Text => {
                for (label, line) in self.lines() {
                    output::line(format_args!("{label:<8} {line}"))?;
                }
            }
        }
        Ok(match self.passed {
            true => Status::Success,
            false => Status::Failure,
        })
    }
}
