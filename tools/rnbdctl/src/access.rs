// SPDX-License-Identifier: GPL-2.0

//! The allow-list. The configuration file has the rules, and the kernel is given a copy.

mod allow;
pub mod cuts;
mod leaks;
pub mod list;
mod revoke;

use std::fs::File;

use rnbd_proto::allow::{Right, Rule, Subject};

use crate::{
    config::{Config, Editor},
    error::{Error, Result},
    rules::{self, Lookup},
    setup::{self, Licence},
    state::Host,
    steps::{Outcome, Steps},
};
pub use allow::allow;
use cuts::Holder;
use list::{Enforcement, List};
pub use revoke::revoke;

const LOAD: &str = "load the allow-list";

/// The kernel's list, and who depends on it.
struct Kernel {
    list: List,
    holders: Vec<Holder>,
}

/// The kernel's list with only the change that `allow` or `revoke` was asked for.
struct Amendment<'a> {
    subject: &'a Subject,
    rules: Vec<Rule>,
}

impl Kernel {
    fn read(host: &Host) -> Result<Self> {
        Ok(Self {
            list: List::read(host)?,
            holders: Holder::all(host)?,
        })
    }

    fn is(&self, enforcement: Enforcement) -> bool {
        self.list.enforcement == enforcement
    }

    /// Its rules, unless it is off.
    fn lookup(&self) -> Option<Lookup<'_>> {
        (!self.is(Enforcement::Off)).then(|| Lookup::new(&self.list.rules))
    }

    fn cuts(&self, rules: &[Rule], chosen: impl Fn(&Holder) -> bool) -> Vec<String> {
        let (old, new) = (self.lookup(), Lookup::new(rules));
        let holders = self.holders.iter().filter(|holder| chosen(holder));
        let cuts = holders.filter_map(|holder| holder.cut(old.as_ref(), &new));
        cuts.collect()
    }

    /// The rules that say whom it admits, also if it is off.
    fn in_force(&self) -> Vec<Rule> {
        match self.is(Enforcement::Off) {
            true => vec![rules::everybody()],
            false => self.list.rules.clone(),
        }
    }

    /// Why the file's rules should not replace the list unasked. What `asked` would do to the
    /// holders within its subject is no reason.
    fn objection(&self, file: Option<&[Rule]>, asked: Option<&Amendment<'_>>) -> Option<Error> {
        let rules = file.unwrap_or_default();
        let asked = asked.map(|asked| {
            let lists = (self.lookup(), Lookup::new(&asked.rules), Lookup::new(rules));
            (asked.subject, lists)
        });
        let cuts = self.cuts(rules, |holder| match &asked {
            Some((subject, (old, amended, whole))) if holder.is_within(subject) => {
                holder.cut(old.as_ref(), amended) != holder.cut(old.as_ref(), whole)
            }
            _ => true,
        });
        let cuts = (!cuts.is_empty()).then(|| format!("it would {}", cuts.join(", ")));
        let count = self.list.rules.len();
        let lost = (file.is_none() && count != 0)
            .then(|| format!("the file has no [server] table, but the kernel has rules ({count})"));
        let reasons: Vec<_> = lost.into_iter().chain(cuts).collect();
        (!reasons.is_empty()).then(|| Error::new(reasons.join(", and ")))
    }

    /// Makes `rules` the list, and switches that on.
    fn replace(&self, rules: &[Rule], steps: &mut Steps) -> Result {
        let rules = &rules::literal(rules);
        let changes = rules::changes(&self.list.rules, rules);
        if changes.is_empty() && self.is(Enforcement::On) {
            return Ok(());
        }
        if !steps.dry_run {
            self.list.replace(rules)?;
        }
        let switch = (!self.is(Enforcement::On)).then(|| "switch access control on".into());
        let actions = changes.iter().map(ToString::to_string).chain(switch);
        for action in actions.chain(self.cuts(rules, |_| true)) {
            steps.record(action);
        }
        Ok(())
    }

    /// Makes `rules` the list one rule at a time, which leaves it pending if it is.
    fn amend(&self, rules: &[Rule], steps: &mut Steps) -> Result {
        for change in rules::changes(&self.list.rules, &rules::literal(rules)) {
            if !steps.dry_run {
                self.list.change(&change)?;
            }
            steps.record(change.to_string());
        }
        Ok(())
    }

    /// Changes only what was asked for, since loading the whole file would do harm.
    fn amend_for(&self, asked: &Amendment<'_>, steps: &mut Steps) -> Result {
        self.amend(&asked.rules, steps)?;
        let cuts = self.cuts(&asked.rules, |holder| holder.is_within(asked.subject));
        cuts.into_iter().for_each(|cut| steps.record(cut));
        Ok(())
    }
}

fn leave_unequal(objection: Error, steps: &mut Steps) {
    let why = objection.hint("`rnbdctl apply --dry-run` shows how the file and the kernel differ");
    steps.cannot(Outcome::Ignored, "load the rest of the file".into(), why);
}

pub fn leave_unloaded(steps: &mut Steps) {
    let why = Error::new("rnbd_server is not loaded");
    let why = why.hint("run `modprobe rnbd_server`, and then `rnbdctl apply`");
    steps.cannot(Outcome::Ignored, "load the change".into(), why);
}

fn save(file: &mut Editor, rules: &[Rule], steps: &mut Steps) -> Result {
    if file.save(rules)? {
        steps.record(format!("edit {file}"));
    }
    Ok(())
}

/// Gives a server that is starting the rest of the file. Returns false if some of that has failed.
fn prepare(host: &Host, kernel: &Kernel, file: &Editor, steps: &mut Steps) -> bool {
    !kernel.is(Enforcement::Pending) || setup::apply(host, file.server(), Licence::default(), steps)
}

const INCOMPLETE: &str = "an export or a host is missing, so its clients would be refused";

fn load(
    host: &Host,
    lock: Result<Option<File>>,
    wanted: Option<&[Rule]>,
    is_prepared: bool,
    force: bool,
    steps: &mut Steps,
) -> Result {
    // A host without rules need not be a server, or may be one that admits everybody.
    if wanted.is_none() && !list::is_enforced(host) {
        return Ok(());
    }
    let kernel = Kernel::read(host)?;
    let is_early = !is_prepared && kernel.is(Enforcement::Pending);
    let objection = is_early.then(|| Error::new(INCOMPLETE));
    let objection = objection.or_else(|| kernel.objection(wanted, None));
    if wanted.is_none() && objection.is_none() {
        if kernel.is(Enforcement::Pending) {
            let why = Error::new("the file has no [server] table, so every client is told to wait");
            let why = why.hint("admit one with `rnbdctl allow`");
            steps.cannot(Outcome::Ignored, LOAD.into(), why);
        }
        return Ok(());
    }
    let (_lock, rules) = (lock?, wanted.unwrap_or_default());
    let Some(objection) = objection.filter(|_| !force) else {
        return kernel.replace(rules, steps);
    };
    if steps.dry_run {
        kernel.replace(rules, steps)?;
    } else if kernel.is(Enforcement::Pending) && kernel.list.rules.is_empty() {
        // At boot, one claim without a rule, or one missing key, must not keep all other clients waiting.
        kernel.amend(rules, steps)?;
    }
    Err(objection.hint("correct the file, or run `rnbdctl apply --force` if that is meant"))
}

/// Gives the server its part of the file, the rules last, since they let clients in. `lock` dates
/// from before the file was read, so that no revoke falls in between. A dry run has none.
pub fn apply(
    host: &Host,
    lock: Result<Option<File>>,
    config: &Config,
    licence: Licence,
    steps: &mut Steps,
) {
    let (server, wanted) = (config.server.as_ref(), config.rules());
    let is_prepared = server.is_none_or(|server| setup::apply(host, server, licence, steps));
    if let Err(error) = load(host, lock, wanted, is_prepared, licence.force, steps) {
        steps.cannot(Outcome::Failed, LOAD.into(), error);
    }
    for rule in wanted.unwrap_or_default() {
        if let Err(why) = rules::check_literal(&rule.subject) {
            // A grant that matches nothing keeps a client out, but such a denial lets it in.
            let outcome = match rule.right {
                Right::None => Outcome::Failed,
                Right::Read | Right::Write | Right::Share => Outcome::Ignored,
            };
            steps.cannot(
                outcome,
                format!("expand {}", rules::label(&rule.subject)),
                why,
            );
        }
    }
}
