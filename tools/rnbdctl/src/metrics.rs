// SPDX-License-Identifier: GPL-2.0

//! The `metrics` command.

mod families;

use std::collections::BTreeMap;

use serde::Serialize;

use crate::{
    error::Result,
    output::{self, Format},
    state::{Client, Disk, FailedRequests, Host, Implementation, Path, Protection, Server},
};
use families::*;

type Labels = BTreeMap<&'static str, String>;

#[derive(Serialize)]
struct Sample<'a> {
    name: String,
    labels: &'a Labels,
    value: f64,
}

impl Sample<'_> {
    fn line(&self) -> String {
        // Every value is printable ASCII already.
        let labels = self.labels.iter().map(|(key, value)| {
            let value = value.replace('\\', r"\\").replace('"', "\\\"");
            format!("{key}=\"{value}\"")
        });
        let labels = labels.collect::<Vec<_>>().join(",");
        format!("{}{{{labels}}} {}\n", self.name, self.value)
    }
}

struct Metrics {
    format: Format,
    /// The samples as they will be printed, which takes a fraction of the memory of their labels.
    families: BTreeMap<Family, String>,
}

fn with(labels: &Labels, key: &'static str, value: impl ToString) -> Labels {
    let mut labels = labels.clone();
    labels.insert(key, value.to_string());
    labels
}

impl Metrics {
    fn push(&mut self, family: Family, suffix: &str, labels: &Labels, value: f64) {
        let sample = Sample {
            name: format!("{}{suffix}", family.0),
            labels,
            value,
        };
        *self.families.entry(family).or_default() += &match self.format {
            Format::Text => sample.line(),
            Format::Json => serde_json::to_string(&sample).expect("strings and a number") + ",",
        };
    }

    fn add(&mut self, family: Family, labels: &Labels, value: impl Into<Option<u64>>) {
        if let Some(value) = value.into() {
            self.push(family, "", labels, value as f64);
        }
    }

    /// One sample for each of `states`, of which only `own` is 1.
    fn one_of(&mut self, family: Family, labels: &Labels, states: &[&str], own: Option<&str>) {
        for state in states {
            let is = own.map(|own| u64::from(own == *state));
            self.add(family, &with(labels, "state", state), is);
        }
    }

    fn end(&mut self, end: &str, implementation: Implementation) -> Labels {
        let labels = with(&Labels::new(), "end", end);
        self.add(
            MODULE,
            &with(&labels, "implementation", implementation.as_str()),
            1,
        );
        labels
    }

    fn path(&mut self, session: &Labels, path: &Path) {
        let labels = &with(session, "path", path.label());
        self.add(UP, labels, u64::from(path.is_up()));
        for (op, requests, bytes) in [
            ("read", path.reads, path.read_bytes),
            ("write", path.writes, path.write_bytes),
        ] {
            self.add(REQUESTS, &with(labels, "op", op), requests);
            self.add(BYTES, &with(labels, "op", op), bytes);
        }
        self.add(IN_FLIGHT, labels, path.in_flight);
        self.add(FAILOVERS, labels, path.failovers);
        self.add(
            RECONNECTS,
            &with(labels, "result", "success"),
            path.reconnects,
        );
        self.add(
            RECONNECTS,
            &with(labels, "result", "failure"),
            path.failed_reconnects,
        );
        if let Some(ns) = path.round_trip_ns.filter(|_| path.is_up()) {
            self.push(ROUND_TRIP, "", labels, ns as f64 / 1e9);
        }
    }

    fn latency(&mut self, labels: &Labels, disk: &Disk) {
        let Some(lines) = disk.dir.lines("rnbd/latency") else {
            return;
        };
        let sums = disk.dir.numbers::<3>("rnbd/latency_sum");
        for (column, op) in ["read", "write", "other"].into_iter().enumerate() {
            let labels = with(labels, "op", op);
            let mut total = 0.0;
            for line in lines.iter().skip(1) {
                let numbers: Vec<f64> = line
                    .split(' ')
                    .map_while(|word| word.parse().ok())
                    .collect();
                let (Some(micros), Some(count)) = (numbers.first(), numbers.get(column + 1)) else {
                    continue;
                };
                total += count;
                let bound = match micros.is_finite() {
                    true => (micros / 1e6).to_string(),
                    false => "+Inf".into(),
                };
                self.push(LATENCY, "_bucket", &with(&labels, "le", bound), total);
            }
            if let Some(micros) = sums {
                self.push(LATENCY, "_sum", &labels, micros[column] as f64 / 1e6);
            }
            self.push(LATENCY, "_count", &labels, total);
        }
    }

    fn disk(&mut self, disk: &Disk) {
        let labels = &with(
            &with(&Labels::new(), "session", &disk.session),
            "device",
            &disk.device,
        );
        self.add(
            DISK,
            &with(&with(labels, "node", &disk.node), "mode", &disk.mode),
            1,
        );
        self.add(OPEN, labels, u64::from(disk.is_open()));
        self.add(SIZE, labels, disk.size_bytes);
        self.add(LOST, labels, disk.lost_writes.map(u64::from));
        let flows = ["running", "waiting", "failing", "stopped"];
        self.one_of(IO, labels, &flows, disk.io.as_deref());
        if let Some(cause) = &disk.cause {
            self.add(CAUSE, &with(labels, "cause", cause), 1);
        }
        if let Some(ms) = disk.stalled_ms {
            self.push(STALLED, "", labels, ms as f64 / 1e3);
        }
        if let Some(FailedRequests {
            reads,
            writes,
            others,
        }) = disk.failed_requests
        {
            for (op, count) in [("read", reads), ("write", writes), ("other", others)] {
                self.add(FAILED, &with(labels, "op", op), count);
            }
        }
        self.add(LOSSES, labels, disk.losses);
        let kinds = ["durable", "copied", "through", "unprotected"];
        let kind = disk.writes.as_ref().and_then(|all| all.split(' ').next());
        self.one_of(WRITES, labels, &kinds, kind);
        self.add(COPIED, labels, disk.copied_bytes);
        self.add(REPLAYS, labels, disk.replays);
        if let Some(Protection { record, identity }) = disk.protection {
            for (kind, has) in [("record", record), ("identity", identity)] {
                self.add(PROTECTION, &with(labels, "kind", kind), u64::from(has));
            }
        }
        self.latency(labels, disk);
    }

    fn client(&mut self, client: &Client) {
        let end = self.end("client", client.implementation);
        for session in &client.sessions {
            let labels = with(&end, "session", &session.name);
            session
                .paths
                .iter()
                .for_each(|path| self.path(&labels, path));
            session.disks.iter().for_each(|disk| self.disk(disk));
        }
    }

    fn server(&mut self, server: &Server) {
        let end = self.end("server", server.implementation);
        let (none, states) = (&Labels::new(), ["off", "pending", "on"]);
        self.one_of(ACCESS, none, &states, server.access_control.as_deref());
        let states = ["kept", "none", "damaged", "unwritable"];
        self.one_of(RECORD, none, &states, server.record.as_deref());
        for export in server.exports.iter().flatten() {
            let labels = with(none, "device", &export.name);
            self.add(NAMED, &labels, u64::from(export.backing.is_some()));
        }
        for key in server.hosts.iter().flatten() {
            let labels = with(none, "host", &key.host);
            let labels = with(&labels, "fingerprint", &key.fingerprint);
            self.add(HOST_PATHS, &labels, key.paths);
        }
        for claim in server.claims.iter().flatten() {
            let backing = claim.backing.as_ref().map(ToString::to_string);
            let labels = Labels::from([
                ("key", claim.key.clone()),
                ("session", claim.session.to_string()),
                ("device", claim.device.to_string()),
                ("backing", backing.unwrap_or_default()),
                ("mode", claim.mode.clone()),
                ("state", claim.state.clone()),
                ("addresses", claim.addresses.join(",")),
            ]);
            self.add(CLAIM, &labels, 1);
        }
        for session in &server.sessions {
            let labels = with(&end, "session", &session.name);
            session
                .paths
                .iter()
                .for_each(|path| self.path(&labels, path));
            for export in &session.exports {
                let labels = Labels::from([
                    ("session", session.name.to_string()),
                    ("device", export.device.to_string()),
                    ("backing", export.backing.to_string()),
                ]);
                self.add(EXPORT, &with(&labels, "mode", &export.mode), 1);
                if let Some(ms) = export.stalled_ms {
                    self.push(EXPORT_STALLED, "", &labels, ms as f64 / 1e3);
                }
            }
        }
    }

    fn print(self) -> Result {
        if self.format == Format::Json {
            let samples: String = self.families.into_values().collect();
            return output::line(format_args!("[{}]", samples.trim_end_matches(',')));
        }
        for ((name, kind, help), samples) in self.families {
            output::line(format_args!("# HELP {name} {help}\n# TYPE {name} {kind}"))?;
            output::bytes(samples)?;
        }
        Ok(())
    }
}

pub fn run(host: &Host, format: Format) -> Result {
    let mut metrics = Metrics {
        format,
        families: BTreeMap::new(),
    };
    host.client()
        .iter()
        .for_each(|client| metrics.client(client));
    host.server()
        .iter()
        .for_each(|server| metrics.server(server));
    metrics.print()
}
