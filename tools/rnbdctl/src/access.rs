// SPDX-License-Identifier: GPL-2.0

//! The allow-list. The configuration file has the rules, and the kernel is given a copy.

mod cuts;
mod leaks;
pub mod list;

use std::{collections::BTreeSet, fs::File, path::Path};

use rnbd_proto::allow::{Right, Rule, Subject};

use crate::{
    cli,
    config::Editor,
    error::{bail, Error, Result, Status},
    output::Format,
    rules::{self, Lookup},
    state::Host,
    steps::{Outcome, Steps},
};
use cuts::Holder;
use list::{Enforcement, List};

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
        for change in rules::changes(&self.list.rules, rules) {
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

fn leave_unloaded(steps: &mut Steps) {
    let why = Error::new("rnbd_server is not loaded");
    let why = why.hint("run `modprobe rnbd_server`, and then `rnbdctl apply`");
    steps.cannot(Outcome::Ignored, LOAD.into(), why);
}

fn save(file: &Editor, rules: &[Rule], steps: &mut Steps) -> Result {
    if file.save(rules)? {
        steps.record(format!("edit {file}"));
    }
    Ok(())
}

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

fn add_rule(host: &Host, rule: &Rule, command: &cli::Allow, steps: &mut Steps) -> Result {
    let file = Editor::open(&command.config)?;
    let wanted = rules::with(file.rules().unwrap_or_default(), rule);
    if host.server_ctl().is_err() {
        save(&file, &wanted, steps)?;
        warn_of_overlaps(&wanted, rule, steps);
        leave_unloaded(steps);
        return Ok(());
    }
    let _lock = list::lock(host)?;
    let kernel = Kernel::read(host)?;
    let asked = Amendment {
        subject: &rule.subject,
        rules: rules::with(&kernel.in_force(), rule),
    };
    let objection = match file.rules() {
        None if !kernel.list.rules.is_empty() && !kernel.is(Enforcement::Off) => {
            Some(Error::new("the kernel has rules that the file lacks"))
        }
        _ => kernel.objection(Some(&wanted), Some(&asked)),
    };
    match objection.filter(|_| !command.force) {
        None => {
            save(&file, &wanted, steps)?;
            kernel.replace(&wanted, steps)?;
        }
        Some(objection) if kernel.is(Enforcement::Off) => bail!(
            "this would switch access control on, and {objection}; \
             put all rules in {file} and run `rnbdctl apply`, or add --force"
        ),
        Some(objection) => {
            save(&file, &wanted, steps)?;
            kernel.amend_for(&asked, steps)?;
            leave_unequal(objection, steps);
        }
    }
    warn_of_overlaps(&wanted, rule, steps);
    Ok(())
}

/// Reports the steps that were taken, also if a later one failed.
fn conclude(mut steps: Steps, action: String, result: Result, format: Format) -> Result<Status> {
    match result {
        Err(error) if error.status == Status::Usage => return Err(error),
        Err(error) => steps.cannot(Outcome::Failed, action, error),
        Ok(()) => {}
    }
    steps.report(format)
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
    conclude(steps, action, result, format)
}

/// Whether a revoke of `subject` finds something to do in `rules`, or finds that it has been done.
fn concerns(rules: &[Rule], subject: &Subject) -> bool {
    rules.iter().any(|rule| match rule.right {
        Right::None => subject.contains(&rule.subject),
        _ => subject.overlaps(&rule.subject),
    })
}

/// The file after a revoke, which nobody else may edit until the kernel has followed.
struct Revoked {
    _editor: Editor,
    rules: Vec<Rule>,
    was_concerned: bool,
}

/// Returns `None` if the file has no rules to take `subject` out of.
fn revoke_in_file(path: &Path, subject: &Subject, steps: &mut Steps) -> Result<Option<Revoked>> {
    if !path.try_exists()? {
        return Ok(None);
    }
    let editor = Editor::open(path)?;
    let Some(old) = editor.rules() else {
        return Ok(None);
    };
    let (rules, was_concerned) = (rules::without(old, subject), concerns(old, subject));
    save(&editor, &rules, steps)?;
    Ok(Some(Revoked {
        _editor: editor,
        rules,
        was_concerned,
    }))
}

fn revoke_in_kernel(
    host: &Host,
    subject: &Subject,
    file: Option<&Revoked>,
    force: bool,
    steps: &mut Steps,
) -> Result {
    let was_in_file = file.is_some_and(|file| file.was_concerned);
    if was_in_file && host.server_ctl().is_err() {
        leave_unloaded(steps);
        return Ok(());
    }
    let _lock = list::lock(host)?;
    let (kernel, server) = (Kernel::read(host)?, host.server());
    let is_off = kernel.is(Enforcement::Off);
    if !was_in_file && !is_off && !concerns(&kernel.list.rules, subject) {
        bail!("there is no such rule; `rnbdctl allow` lists them");
    }
    let wanted = file.map(|file| &*file.rules);
    let asked = Amendment {
        subject,
        rules: rules::without(&kernel.in_force(), subject),
    };
    let objection = wanted.and_then(|rules| kernel.objection(Some(rules), Some(&asked)));
    let mut amended = Vec::new();
    match (wanted, objection.filter(|_| !force)) {
        (Some(rules), None) => kernel.replace(rules, steps)?,
        (None, _) if is_off => bail!("access control is off, so everybody may still write"),
        (_, Some(objection)) if is_off => bail!(
            "access control is off, so everybody may still write, and if it were switched on \
             {objection}; add the missing rules to the file, or add --force"
        ),
        (_, objection) => {
            kernel.amend_for(&asked, steps)?;
            amended = asked.rules;
            objection.into_iter().for_each(|o| leave_unequal(o, steps));
        }
    }

    // A way in that only the file has would open at the next boot.
    let mut leaks = BTreeSet::new();
    for rules in [wanted.unwrap_or_default(), &amended] {
        leaks.extend(
            server
                .iter()
                .flat_map(|server| leaks::find(host, server, rules, subject)),
        );
    }
    if !leaks.is_empty() {
        let leaks = Vec::from_iter(leaks).join(", and ");
        bail!("the client may still write {leaks}; revoke that too before another host writes");
    }
    Ok(())
}

/// Edits the file first, so that the revoke lasts whatever becomes of the rest. It cuts the client
/// off also if the file cannot be edited.
pub fn revoke(host: &Host, command: &cli::Revoke, format: Format) -> Result<Status> {
    let subject = rules::subject(command.client, &command.device);
    let is_listed = |list: List| list.rules.iter().any(|rule| rule.subject == subject);
    if let Err(why) = rules::check_literal(&subject) {
        if !List::read(host).is_ok_and(is_listed) {
            return Err(Error::usage(why));
        }
    }
    let mut steps = Steps::default();
    let file = revoke_in_file(&command.config, &subject, &mut steps).unwrap_or_else(|error| {
        let why = error.hint("until the file is edited, `apply` or a reboot lets the client in");
        steps.cannot(Outcome::Failed, "make the revoke last".into(), why);
        None
    });
    let result = revoke_in_kernel(host, &subject, file.as_ref(), command.force, &mut steps);
    let action = format!("shut out {}", rules::label(&subject));
    conclude(steps, action, result, format)
}

fn load(
    host: &Host,
    lock: Result<Option<File>>,
    wanted: Option<&[Rule]>,
    force: bool,
    steps: &mut Steps,
) -> Result {
    // A host without rules need not be a server, or may be one that admits everybody.
    if wanted.is_none() && !list::is_enforced(host) {
        return Ok(());
    }
    let kernel = Kernel::read(host)?;
    let objection = kernel.objection(wanted, None);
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
        // At boot, one claim without a rule must not keep all other clients waiting.
        kernel.amend(rules, steps)?;
    }
    Err(objection.hint("correct the file, or run `rnbdctl apply --force` if that is meant"))
}

/// Makes `wanted` the allow-list, and switches that on. `lock` dates from before the file was read,
/// so that no revoke falls in between. A dry run has none.
pub fn apply(
    host: &Host,
    lock: Result<Option<File>>,
    wanted: Option<&[Rule]>,
    force: bool,
    steps: &mut Steps,
) {
    if let Err(error) = load(host, lock, wanted, force, steps) {
        steps.cannot(Outcome::Failed, LOAD.into(), error);
    }
    for rule in wanted.unwrap_or_default() {
        if let Err(why) = rules::check_literal(&rule.subject) {
            // A grant that matches nothing keeps a client out, but such a denial lets it in.
            let outcome = match rule.right {
                Right::None => Outcome::Failed,
                Right::Read | Right::Write => Outcome::Ignored,
            };
            steps.cannot(
                outcome,
                format!("expand {}", rules::label(&rule.subject)),
                why,
            );
        }
    }
}
