// SPDX-License-Identifier: GPL-2.0

//! The `discover` command.

use crate::{
    cli,
    discovery::{probe_session, Answer, Device, Target},
    error::{bail, Result},
    key,
    output::{self, Format},
    state::Host,
    system,
};

fn row(device: &Device) -> Vec<String> {
    let mut row = vec![
        device.name.to_string(),
        output::size(device.size_bytes),
        device.access.clone(),
        device.writers.to_string(),
    ];
    row.extend(device.holder.as_ref().map(ToString::to_string));
    row
}

fn show(answer: &Answer) -> Result {
    if answer.devices.is_empty() {
        output::complain(
            "the server has nothing that this client may map; see `rnbdctl allow` there",
        );
        return Ok(());
    }
    let mut heading = Vec::from(["NAME", "SIZE", "ACCESS", "WRITERS"].map(String::from));
    let has_holder = answer.devices.iter().any(|device| device.holder.is_some());
    heading.extend(has_holder.then(|| "HOLDER".into()));
    let rows = [heading].into_iter().chain(answer.devices.iter().map(row));
    let mut lines = output::table(&rows.collect::<Vec<_>>(), usize::MAX);
    if !answer.addresses.is_empty() {
        lines.push(format!("\naddresses: {}", answer.addresses.join(" ")));
    }
    output::line(lines.join("\n"))
}

fn ask(host: &Host, command: &cli::Discover) -> Result<Answer> {
    let key = command.key.as_deref().map(key::read_given).transpose()?;
    let route = command.server.resolve()?;
    system::load_client(host)?;
    let session = command.session.clone().map_or_else(probe_session, |s| s.0);
    if let Some(live) = host.session_without_disks(&session) {
        if !live.paths.iter().any(|path| path.leads_where(&route)) {
            bail!("the session exists, with no path to this server; give another --session");
        }
    }
    let target = Target {
        session: &session,
        routes: &[route],
        port: command.port,
        key: key.as_ref(),
    };
    target.ask(host, command.device.as_ref().map(|device| &device.0))
}

pub fn run(host: &Host, command: &cli::Discover, format: Format) -> Result {
    let answer = ask(host, command)
        .map_err(|error| error.context(format_args!("cannot ask {}", command.server)))?;
    match format {
        Format::Text => show(&answer),
        Format::Json => output::json(&answer),
    }
}
