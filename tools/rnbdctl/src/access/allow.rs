// SPDX-License-Identifier: GPL-2.0

//! The `allow` command.

use rnbd_proto::{
    allow::{Right, Rule},
    clients::Who,
};

use super::{
    leave_unequal, leave_unloaded,
    list::{self, Enforcement, List},
    prepare, save, Amendment, Kernel, INCOMPLETE,
};
use crate::{
    cli,
    config::Editor,
    error::{bail, Error, Result, Status},
    output::Format,
    rules,
    state::Host,
    steps::{Outcome, Steps},
    system,
};

/// Names the rules that keep `rule` from meaning what it seems to.
fn warn_of_overlaps(rules: &[Rule], rule: &Rule, steps: &mut Steps) {
    let own = &rule.subject;
    let prevails = |other: &&Rule| match (rule.right, other.right) {
        (Right::None, theirs) => theirs != Right::None && own.contains(&other.subject),
        (_, Right::None) => !other.subject.contains(own),
        (ours, theirs) => theirs > ours,
    };
    let others = rules.iter().filter(|other| other.subject.overlaps(own));
    for other in others.filter(prevails) {
        let action = format!("override the rule '{}'", rules::words(other).join(" "));
        let why = Error::new("it prevails wherever both rules match");
        steps.cannot(Outcome::Ignored, action, why);
    }
}

/// Names what keeps a grant from admitting its client, or lets it admit to too much.
fn warn_of_reach(host: &Host, file: &Editor, rule: &Rule, steps: &mut Steps) {
    if let Who::Host(name) = rule.subject.clients {
        if !file.server().hosts.iter().any(|known| known.name == name) {
            let why = Error::new("the file has no such host");
            let why = why.hint(format_args!("`rnbdctl host add {name}` makes its key"));
            steps.cannot(Outcome::Ignored, format!("know host {name}"), why);
        }
    }
    let is_wide = rule.subject.device.is_none() && rule.right != Right::None;
    if is_wide && host.server().is_some_and(|it| it.searches_all_devices()) {
        let why = Error::new("'*' is every block device of this host, the root disk too");
        let why = why.hint("name each device, or narrow dev_search_path");
        steps.cannot(Outcome::Ignored, "keep the rule to the exports".into(), why);
    }
}

fn add_rule(host: &Host, rule: &Rule, command: &cli::Allow, steps: &mut Steps) -> Result {
    let mut file = Editor::open(&command.file.config)?;
    let wanted = rules::with(&file.server().rules, rule);
    system::load_server(host, steps);
    if host.server_ctl().is_err() {
        save(&mut file, &wanted, steps)?;
        warn_of_overlaps(&wanted, rule, steps);
        leave_unloaded(steps);
        return Ok(());
    }
    let _lock = list::lock(host)?;
    let kernel = Kernel::read(host)?;
    let is_prepared = prepare(host, &kernel, &file, steps);
    let asked = Amendment {
        subject: &rule.subject,
        rules: rules::with(&kernel.in_force(), rule),
    };
    let objection = match file.config().rules() {
        _ if !is_prepared => Some(Error::new(INCOMPLETE)),
        None if !kernel.list.rules.is_empty() && !kernel.is(Enforcement::Off) => {
            Some(Error::new("the kernel has rules that the file lacks"))
        }
        _ => kernel.objection(Some(&wanted), Some(&asked)),
    };
    match objection.filter(|_| !command.force) {
        None => {
            save(&mut file, &wanted, steps)?;
            kernel.replace(&wanted, steps)?;
        }
        Some(objection) if kernel.is(Enforcement::Off) => bail!(
            "this would switch access control on, and {objection}; \
             put all rules in {file} and run `rnbdctl apply`, or add --force"
        ),
        Some(objection) => {
            save(&mut file, &wanted, steps)?;
            kernel.amend_for(&asked, steps)?;
            leave_unequal(objection, steps);
        }
    }
    warn_of_overlaps(&wanted, rule, steps);
    warn_of_reach(host, &file, rule, steps);
    system::enable_unit(host, &command.file.config, steps);
    Ok(())
}

pub fn allow(host: &Host, command: &cli::Allow, format: Format) -> Result<Status> {
    let (Some(client), Some(device), Some(access)) =
        (command.client, &command.device, command.access)
    else {
        return List::read(host)?.show(format).map(|()| Status::Success);
    };
    let (rule, mut steps) = (rules::rule(client, device, access), Steps::default());
    rules::check_literal(&rule.subject).map_err(Error::usage)?;
    let result = add_rule(host, &rule, command, &mut steps);
    let action = format!("allow {}", rules::words(&rule).join(" "));
    steps.conclude(action, result, format)
}
