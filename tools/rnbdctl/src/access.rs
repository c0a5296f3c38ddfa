// SPDX-License-Identifier: GPL-2.0

//! The server's side: the allow-list, and closing an export.

use rnbd_proto::allow::{Clients, Right, Rule, Subject};
use serde_json::json;

use crate::{
    causes, cli,
    error::{bail, Result},
    name::Name,
    output::{self, Format},
    state::{Export, Host, Implementation, Server},
    steps::{Outcome, Steps},
    sysfs::Dir,
    values::{components, Access, DeviceName},
};

/// Parses the clients of a rule, for which `ip:` is optional.
pub fn clients(text: &str) -> Result<Clients> {
    let clients = Clients::parse(text.as_bytes());
    match clients.or_else(|| Clients::parse(format!("ip:{text}").as_bytes())) {
        Some(clients) => Ok(clients),
        None => bail!("'{text}' is not an address, a prefix without host bits, or '*'"),
    }
}

fn subject(clients: Clients, device: &DeviceName) -> Subject {
    let device = Some(device.0.as_bytes()).filter(|name| *name != b"*");
    Subject {
        clients,
        // A `DeviceName` is neither too long nor has a NUL.
        device: device.map(|name| rnbd_proto::name::Name::new(name).expect("a checked name")),
    }
}

pub fn rule(clients: Clients, device: &DeviceName, access: Access) -> Rule {
    Rule {
        subject: subject(clients, device),
        right: match access {
            Access::Ro => Right::Read,
            Access::Rw => Right::Write,
        },
    }
}

fn device_of(subject: &Subject) -> Name {
    Name::new(
        subject
            .device
            .as_ref()
            .map_or(&b"*"[..], |name| name.as_bytes()),
    )
}

fn access_of(rule: &Rule) -> Access {
    match rule.right {
        Right::Read => Access::Ro,
        Right::Write => Access::Rw,
    }
}

/// The list as the kernel shows it, which is at most a page of it.
struct List {
    ctl: Dir,
    state: String,
    rules: Vec<Rule>,
    not_shown: usize,
}

impl List {
    fn read(host: &Host) -> Result<Self> {
        let ctl = host.server_ctl()?;
        let (Some(state), Some(lines)) = (ctl.text("access_control"), ctl.lines("allow")) else {
            bail!("the C server has no allow-list, and admits everybody");
        };
        let (mut rules, mut not_shown) = (Vec::new(), 0);
        for line in lines {
            let count = line
                .strip_prefix("# and ")
                .and_then(|l| l.strip_suffix(" more"));
            match count.and_then(|count| count.parse().ok()) {
                Some(count) => not_shown = count,
                None => match Rule::parse(Name::unescape(&line).as_bytes()) {
                    Ok(rule) => rules.push(rule),
                    Err(bad) => bail!("cannot read the rule '{line}': {}", bad.reason()),
                },
            }
        }
        Ok(Self {
            ctl,
            state,
            rules,
            not_shown,
        })
    }

    fn write(&self, file: &str, subject: &Subject, rest: &str) -> Result {
        let (clients, device) = (format!("{} ", subject.clients), device_of(subject));
        let line = [clients.as_bytes(), device.as_bytes(), rest.as_bytes()].concat();
        let causes = if file == "revoke" {
            causes::REVOKE
        } else {
            &[]
        };
        self.ctl.write(file, line, causes)
    }

    fn allow(&self, rule: &Rule) -> Result {
        self.write("allow", &rule.subject, &format!(" {}", access_of(rule)))
    }

    /// Sees that a rule is gone, whether or not another still lets its clients write.
    fn remove(&self, subject: &Subject) -> Result {
        match self.write("revoke", subject, "") {
            Err(error) if error.is(libc::EBUSY) || error.is(libc::ENOENT) => Ok(()),
            result => result,
        }
    }

    fn show(&self, format: Format) -> Result {
        let fields = |rule: &Rule| {
            let Rule { subject, .. } = rule;
            [
                subject.clients.to_string(),
                device_of(subject).to_string(),
                access_of(rule).to_string(),
            ]
        };
        if format == Format::Json {
            let rules = self.rules.iter().map(fields).map(|[client, device, access]| {
                json!({ "client": client, "device": device, "access": access })
            });
            return output::json(&json!({
                "access_control": self.state,
                "rules": rules.collect::<Vec<_>>(),
                "rules_not_shown": self.not_shown,
            }));
        }
        output::line(format_args!("access control: {}", self.state))?;
        let rows: Vec<_> = self
            .rules
            .iter()
            .map(|rule| fields(rule).to_vec())
            .collect();
        output::table(&rows, 3).iter().try_for_each(output::line)?;
        if self.not_shown != 0 {
            output::line(format_args!(
                "and {} more, which the kernel does not show",
                self.not_shown
            ))?;
        }
        Ok(())
    }
}

/// The exports that `rules` would close or restrict on some path.
fn cut_off(server: &Server, rules: &[Rule]) -> Vec<String> {
    let grants = |export: &Export, source: &str| {
        let client = Clients::parse(source.as_bytes());
        let device = rnbd_proto::name::Name::new(export.device.as_bytes());
        client.zip(device).is_some_and(|(client, device)| {
            rules.iter().any(|Rule { subject, right }| {
                subject.clients.contains(&client)
                    && subject.covers(&device)
                    && (*right == Right::Write || export.mode == "ro")
            })
        })
    };
    let mut cut = Vec::new();
    for session in &server.sessions {
        for export in &session.exports {
            if !session
                .paths
                .iter()
                .all(|path| grants(export, &path.source))
            {
                cut.push(format!("{}@{}", export.device, session.name));
            }
        }
    }
    cut
}

pub fn allow(host: &Host, command: &cli::Allow, format: Format) -> Result {
    let mut list = List::read(host)?;
    let (Some(client), Some(device), Some(access)) =
        (command.client, &command.device, command.access)
    else {
        return list.show(format);
    };
    let rule = rule(client, device, access);
    if list.state == "off" && !command.force {
        list.rules.retain(|old| old.subject != rule.subject);
        list.rules.push(rule.clone());
        let cut = host.server().map(|server| cut_off(&server, &list.rules));
        if let Some(cut) = cut.filter(|cut| !cut.is_empty()) {
            bail!(
                "this rule would switch access control on, and cut off {}; \
                 load all rules at once with `rnbdctl apply`, or add --force",
                cut.join(", ")
            );
        }
    }
    list.allow(&rule)
}

pub fn revoke(host: &Host, client: Clients, device: &DeviceName) -> Result {
    List::read(host)?.write("revoke", &subject(client, device), "")
}

/// Revokes the listed rules that are not `wanted`, and returns whether any went.
fn revoke_others(list: &List, wanted: &[Rule], steps: &mut Steps) -> bool {
    let mut revoked = false;
    for Rule { subject, .. } in &list.rules {
        if !wanted.iter().any(|rule| rule.subject == *subject) {
            let action = format!("revoke {} {}", subject.clients, device_of(subject));
            revoked |= steps.run(action, || list.remove(subject));
        }
    }
    revoked
}

fn replace_list(host: &Host, wanted: &[Rule], steps: &mut Steps) -> Result {
    let mut list = List::read(host)?;

    // The first rule switches the list on, and would close what only later ones grant. This one
    // stands in for "off" until they are all there.
    let everybody = Rule {
        subject: Subject {
            clients: Clients::ALL,
            device: None,
        },
        right: Right::Write,
    };
    let was_off = list.state == "off";
    if was_off && !steps.dry_run {
        list.allow(&everybody)?;
    }
    // Grants come before restrictions, so that no client is without its right in between.
    for right in [Right::Write, Right::Read] {
        for rule in wanted
            .iter()
            .filter(|r| r.right == right && !list.rules.contains(r))
        {
            steps.run(format!("allow {rule}"), || list.allow(rule));
        }
    }
    revoke_others(&list, wanted, steps);
    if list.state != "on" {
        steps.run("switch access control on".into(), || {
            match wanted.iter().find(|rule| rule.subject == everybody.subject) {
                Some(rule) if was_off => list.allow(rule),
                None if was_off => list.remove(&everybody.subject),
                _ => list.ctl.write("access_control", "on", &[]),
            }
        });
    }

    // In a long list, each revoke brings further rules into view.
    if list.not_shown != 0 && !steps.dry_run {
        list = List::read(host)?;
        while revoke_others(&list, wanted, steps) {
            list = List::read(host)?;
        }
        let extra = (list.rules.len() + list.not_shown).saturating_sub(wanted.len());
        if extra != 0 {
            bail!(
                "{extra} rules that are not in the file lie beyond what the kernel shows; \
                 remove each with `rnbdctl revoke`"
            );
        }
    }
    Ok(())
}

/// Makes `wanted` the allow-list, and switches that on.
pub fn apply(host: &Host, wanted: &[Rule], steps: &mut Steps) {
    if let Err(error) = replace_list(host, wanted, steps) {
        steps.cannot(Outcome::Failed, "load the allow-list".into(), error);
    }
}

pub fn close(host: &Host, device: &Name, session: Option<&Name>) -> Result {
    host.server_ctl()?;
    let sessions = host.server().into_iter().flat_map(|server| server.sessions);
    let exports: Vec<_> = sessions
        .flat_map(|session| session.exports)
        .filter(|export| session.is_none_or(|session| export.session == *session))
        .filter(|export| {
            export.backing == *device || components(&export.device) == components(device)
        })
        .collect();
    match exports.as_slice() {
        [] => bail!("no such session has {device} open; `rnbdctl list` shows what is"),
        [export] => {
            export.dir.write("force_close", "1", &[])?;
            // The C server reports success without closing, while the session opens or closes.
            if host.implementation("rnbd_server") == Implementation::C && export.dir.exists() {
                bail!("{device} is still open, since its session was busy; try again");
            }
            Ok(())
        }
        _ => {
            let all = exports
                .iter()
                .map(|e| format!("{} in session {}", e.backing, e.session));
            let all = all.collect::<Vec<_>>().join(", ");
            bail!("{device} is ambiguous: {all}; name the kernel's device and give --session")
        }
    }
}
