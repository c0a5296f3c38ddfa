// SPDX-License-Identifier: GPL-2.0

//! The `revoke` command.

use std::{collections::BTreeSet, path::Path};

use rnbd_proto::allow::{Right, Rule, Subject};

use super::{
    leaks, leave_unequal, leave_unloaded,
    list::{self, Enforcement},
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
};

/// Whether a revoke of `subject` finds something to do in `rules`, or finds that it has been done.
fn concerns(rules: &[Rule], subject: &Subject) -> bool {
    rules.iter().any(|rule| match rule.right {
        Right::None => subject.contains(&rule.subject),
        _ => subject.overlaps(&rule.subject),
    })
}

/// The file after a revoke, which nobody else may edit until the kernel has followed.
struct Revoked {
    editor: Editor,
    rules: Vec<Rule>,
    was_concerned: bool,
}

/// Returns `None` if the file has no rules to take `subject` out of.
fn revoke_in_file(path: &Path, subject: &Subject, steps: &mut Steps) -> Result<Option<Revoked>> {
    if !path.try_exists()? {
        return Ok(None);
    }
    let mut editor = Editor::open(path)?;
    let Some(old) = editor.config().rules() else {
        return Ok(None);
    };
    let (rules, was_concerned) = (rules::without(old, subject), concerns(old, subject));
    save(&mut editor, &rules, steps)?;
    Ok(Some(Revoked {
        editor,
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
    let objection = match file.is_none_or(|file| prepare(host, &kernel, &file.editor, steps)) {
        true => wanted.and_then(|rules| kernel.objection(Some(rules), Some(&asked))),
        false => Some(Error::new(INCOMPLETE)),
    };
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
    rules::check_literal(&subject).map_err(Error::usage)?;
    let mut steps = Steps::default();
    let file = revoke_in_file(&command.file.config, &subject, &mut steps).unwrap_or_else(|error| {
        let why = error.hint("until the file is edited, `apply` or a reboot lets the client in");
        steps.cannot(Outcome::Failed, "make the revoke last".into(), why);
        None
    });
    let result = revoke_in_kernel(host, &subject, file.as_ref(), command.force, &mut steps);
    let action = format!("shut out {}", rules::label(&subject));
    steps.conclude(action, result, format)
}
