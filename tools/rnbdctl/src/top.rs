// SPDX-License-Identifier: GPL-2.0

//! The `top` command.

use std::{
    collections::BTreeMap,
    io::{self, IsTerminal},
    thread::sleep,
    time::{Duration, Instant},
};

use serde::Serialize;

use crate::{
    error::Result,
    list::Ends,
    name::Name,
    output::{self, Format},
    state::{Disk, FailedRequests, Host, Path, SECTOR},
};

const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(Clone, Copy, Default)]
struct Counters {
    reads: u64,
    read_bytes: u64,
    writes: u64,
    write_bytes: u64,
    /// The time that a disk's reads and writes took.
    milliseconds: Option<u64>,
}

/// A path or a disk, at one moment.
struct Reading {
    state: String,
    counters: Counters,
    in_flight: Option<u64>,
    round_trip_ns: Option<u64>,
    health: Health,
}

/// What only a disk has.
#[derive(Clone, Default, Serialize)]
struct Health {
    io: Option<String>,
    cause: Option<String>,
    next_step: Option<String>,
    failed_requests: Option<FailedRequests>,
    #[serde(skip)]
    trouble: Option<String>,
}

/// The kind, the session and the name.
type Key = (&'static str, Name, String);

#[derive(Serialize)]
struct Row {
    kind: &'static str,
    session: Name,
    name: String,
    state: String,
    read_iops: f64,
    write_iops: f64,
    read_bytes_per_second: f64,
    write_bytes_per_second: f64,
    in_flight: Option<u64>,
    latency_ns: Option<u64>,
    #[serde(flatten)]
    health: Health,
}

impl Reading {
    fn of_path(path: &Path) -> Self {
        Self {
            state: path.state.clone(),
            counters: Counters {
                reads: path.reads,
                read_bytes: path.read_bytes,
                writes: path.writes,
                write_bytes: path.write_bytes,
                milliseconds: None,
            },
            in_flight: path.in_flight,
            round_trip_ns: path.round_trip_ns.filter(|_| path.is_up()),
            health: Health::default(),
        }
    }

    fn of_disk(disk: &Disk) -> Option<Self> {
        let [reads, _, read_sectors, read_ms, writes, _, write_sectors, write_ms, in_flight] =
            disk.dir.numbers("stat")?;
        Some(Self {
            state: disk.state.clone(),
            counters: Counters {
                reads,
                read_bytes: read_sectors.saturating_mul(SECTOR),
                writes,
                write_bytes: write_sectors.saturating_mul(SECTOR),
                milliseconds: Some(read_ms.saturating_add(write_ms)),
            },
            in_flight: Some(in_flight),
            round_trip_ns: None,
            health: Health {
                io: disk.io.clone(),
                cause: disk.cause.clone(),
                next_step: disk.next_step.clone(),
                failed_requests: disk.failed_requests,
                trouble: disk.trouble(),
            },
        })
    }

    fn row(&self, (kind, session, name): Key, before: Counters, elapsed: Duration) -> Row {
        let now = self.counters;
        // A counter that has been reset shows nothing for one sample.
        let gain = |counter: fn(&Counters) -> u64| counter(&now).saturating_sub(counter(&before));
        let rate = |counter| (gain(counter) as f64 / elapsed.as_secs_f64()).round();
        let requests = gain(|c| c.reads).saturating_add(gain(|c| c.writes));
        let spent_ns = gain(|c| c.milliseconds.unwrap_or(0)).saturating_mul(1_000_000);
        Row {
            kind,
            session,
            name,
            state: self.state.clone(),
            read_iops: rate(|c| c.reads),
            write_iops: rate(|c| c.writes),
            read_bytes_per_second: rate(|c| c.read_bytes),
            write_bytes_per_second: rate(|c| c.write_bytes),
            in_flight: self.in_flight,
            latency_ns: match now.milliseconds {
                Some(_) => spent_ns.checked_div(requests),
                None => self.round_trip_ns,
            },
            health: self.health.clone(),
        }
    }
}

fn sample(host: &Host) -> Result<BTreeMap<Key, Reading>> {
    let Ends { client, server } = Ends::read(host)?;
    let mut readings = BTreeMap::new();
    for session in client.iter().flat_map(|client| &client.sessions) {
        for path in &session.paths {
            readings.insert(
                ("client", session.name.clone(), path.label()),
                Reading::of_path(path),
            );
        }
        for disk in &session.disks {
            let key = ("disk", session.name.clone(), disk.node.clone());
            readings.extend(Reading::of_disk(disk).map(|reading| (key, reading)));
        }
    }
    for session in server.iter().flat_map(|server| &server.sessions) {
        for path in &session.paths {
            readings.insert(
                ("server", session.name.clone(), path.label()),
                Reading::of_path(path),
            );
        }
    }
    Ok(readings)
}

fn table(rows: &[Row]) -> String {
    let titles = [
        "KIND", "SESSION", "NAME", "STATE", "READ/s", "WRITE/s", "RMiB/s", "WMiB/s", "INFLIGHT",
        "LATENCY",
    ];
    let mib = |bytes: f64| format!("{:.1}", bytes / f64::from(1 << 20));
    let mut cells = vec![titles.map(String::from).to_vec()];
    cells.extend(rows.iter().map(|row| {
        vec![
            row.kind.into(),
            row.session.to_string(),
            row.name.clone(),
            row.state.clone(),
            row.read_iops.to_string(),
            row.write_iops.to_string(),
            mib(row.read_bytes_per_second),
            mib(row.write_bytes_per_second),
            row.in_flight.map_or("-".into(), |count| count.to_string()),
            row.latency_ns.map_or("-".into(), output::duration),
        ]
    }));
    let mut lines = output::table(&cells, 4);
    for Row { name, health, .. } in rows {
        lines.extend(
            health
                .trouble
                .as_ref()
                .map(|what| format!("{name} is {what}")),
        );
    }
    lines.join("\n")
}

pub fn run(host: &Host, interval: Duration, count: Option<u64>, format: Format) -> Result {
    let redraws = io::stdout().is_terminal() && count != Some(1);
    let (mut before, mut then) = (sample(host)?, Instant::now());
    for index in 0..count.unwrap_or(u64::MAX) {
        sleep(interval);
        let (readings, now) = (sample(host)?, Instant::now());
        let rows = readings.iter().map(|(key, reading)| {
            let earlier = before.get(key).unwrap_or(reading);
            reading.row(key.clone(), earlier.counters, now - then)
        });
        let rows: Vec<_> = rows.collect();
        match format {
            Format::Json => output::json(&rows)?,
            Format::Text if redraws => {
                output::line(format_args!("{CLEAR_SCREEN}{}", table(&rows)))?
            }
            Format::Text if index == 0 => output::line(table(&rows))?,
            Format::Text => output::line(format_args!("\n{}", table(&rows)))?,
        }
        (before, then) = (readings, now);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn counters(reads: u64, milliseconds: u64) -> Counters {
        Counters {
            reads,
            read_bytes: reads * 4096,
            milliseconds: Some(milliseconds),
            ..Default::default()
        }
    }

    fn row(before: Counters, counters: Counters) -> Row {
        let reading = Reading {
            state: "open".into(),
            counters,
            in_flight: None,
            round_trip_ns: None,
            health: Health::default(),
        };
        reading.row(
            ("disk", Name::default(), String::new()),
            before,
            Duration::from_secs(2),
        )
    }

    #[test]
    fn rates_are_per_second_and_latency_per_request() {
        let row = row(counters(100, 10), counters(300, 60));
        assert_eq!((row.read_iops, row.write_iops), (100.0, 0.0));
        assert_eq!(row.read_bytes_per_second, 409_600.0);
        assert_eq!(row.latency_ns, Some(250_000));
    }

    #[test]
    fn a_reset_shows_no_traffic() {
        let row = row(counters(300, 60), counters(1, 1));
        assert_eq!((row.read_iops, row.latency_ns), (0.0, None));
    }
}
