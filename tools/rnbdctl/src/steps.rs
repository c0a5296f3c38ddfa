// SPDX-License-Identifier: GPL-2.0

//! The record of a command that makes several changes, and goes on after one has failed.

use std::collections::HashSet;

use serde::Serialize;

use crate::{
    error::{Error, Result, Status},
    output::{self, Format},
};

#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Done,
    /// It would be done, but for `--dry-run`.
    Planned,
    /// It is left undone, and what was asked for works without it.
    Ignored,
    /// A path is down, and the disks work without it.
    Deferred,
    Failed,
}

#[derive(Clone, PartialEq, Eq, Hash, Serialize)]
pub struct Step {
    pub action: String,
    pub outcome: Outcome,
    pub error: Option<String>,
}

#[derive(Clone, Default)]
pub struct Steps {
    pub dry_run: bool,
    list: Vec<Step>,
}

impl Steps {
    pub fn new(dry_run: bool) -> Self {
        Self {
            dry_run,
            list: Vec::new(),
        }
    }

    /// Makes a change, unless this is a dry run, and returns false if it failed.
    pub fn run(&mut self, action: String, change: impl FnOnce() -> Result) -> bool {
        self.run_or(Outcome::Failed, action, change)
    }

    /// The same, with another outcome for a failure.
    pub fn run_or(&mut self, or: Outcome, action: String, change: impl FnOnce() -> Result) -> bool {
        let (outcome, error) = match (!self.dry_run).then(change) {
            None => (Outcome::Planned, None),
            Some(Ok(())) => (Outcome::Done, None),
            Some(Err(error)) => (or, Some(error.to_string())),
        };
        let succeeded = error.is_none();
        self.list.push(Step {
            action,
            outcome,
            error,
        });
        succeeded
    }

    /// Records a change that the caller has made, or left out because of a dry run.
    pub fn record(&mut self, action: String) {
        self.run(action, || Ok(()));
    }

    /// Records a change that cannot be made.
    pub fn cannot(&mut self, outcome: Outcome, action: String, why: Error) {
        self.list.push(Step {
            action,
            outcome,
            error: Some(why.to_string()),
        });
    }

    pub fn append(&mut self, other: Self) {
        self.list.extend(other.list);
    }

    pub fn iter(&self) -> impl Iterator<Item = &Step> {
        self.list.iter()
    }

    pub fn status(&self) -> Status {
        let any = |outcome| self.list.iter().any(|step| step.outcome == outcome);
        if any(Outcome::Failed) {
            Status::Failure
        } else if any(Outcome::Deferred) {
            Status::Degraded
        } else {
            Status::Success
        }
    }

    /// The steps that `earlier` does not have.
    pub fn news_since(&self, earlier: &Self) -> Option<Self> {
        let earlier: HashSet<_> = earlier.list.iter().collect();
        let news = self.list.iter().filter(|step| !earlier.contains(step));
        let list: Vec<_> = news.cloned().collect();
        (!list.is_empty()).then_some(Self { list, ..*self })
    }

    pub fn report(&self, format: Format) -> Result<Status> {
        if format == Format::Json {
            output::json(&self.list)?;
            return Ok(self.status());
        }
        for Step {
            action, outcome, ..
        } in &self.list
        {
            match outcome {
                Outcome::Done => output::line(action)?,
                Outcome::Planned => output::line(format_args!("would {action}"))?,
                Outcome::Ignored | Outcome::Deferred | Outcome::Failed => {}
            }
        }
        Ok(self.complain())
    }

    /// Reports the steps that were taken towards `action`, also if a later one failed.
    pub fn conclude(mut self, action: String, result: Result, format: Format) -> Result<Status> {
        match result {
            Err(error) if error.status == Status::Usage => return Err(error),
            Err(error) => self.cannot(Outcome::Failed, action, error),
            Ok(()) => {}
        }
        self.report(format)
    }

    /// For a command that says nothing of its success, except in JSON.
    pub fn report_quietly(&self, format: Format) -> Result<Status> {
        match format {
            Format::Text => Ok(self.complain()),
            Format::Json => self.report(format),
        }
    }

    /// Reports only what went wrong.
    pub fn complain(&self) -> Status {
        for Step {
            action,
            outcome,
            error,
        } in &self.list
        {
            let verb = match outcome {
                Outcome::Done | Outcome::Planned => continue,
                Outcome::Ignored => "will not",
                Outcome::Deferred => "cannot yet",
                Outcome::Failed => "cannot",
            };
            let error = error.as_deref().unwrap_or_default();
            output::complain(format_args!("{verb} {action}: {error}"));
        }
        self.status()
    }
}
