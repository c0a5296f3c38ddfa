// SPDX-License-Identifier: GPL-2.0

//! The allow-list in force.

use crate::proto::{
    allow::{self, Clients, Right, Rule, Subject},
    name::Name,
};
use base::prelude::*;

/// Whether the list applies.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Enforcement {
    Off,
    /// It applies, but is still being loaded: a client without a rule is told to try again.
    Pending,
    On,
}

pub(crate) struct AllowList {
    pub(crate) enforcement: Enforcement,
    pub(crate) rules: KVVec<Rule>,
}

impl AllowList {
    /// Adds `rule`, in place of any with the same subject.
    pub(crate) fn allow(&mut self, rule: &Rule) -> Result {
        let mut replaced = false;
        for old in (self.rules.iter_mut()).filter(|old| old.subject == rule.subject) {
            *old = rule.clone();
            replaced = true;
        }
        if !replaced {
            self.rules.push(rule.clone(), GFP_KERNEL)?;
        }
        Ok(())
    }

    /// Removes the rule about `subject`. `ENOENT` if there is none.
    pub(crate) fn revoke(&mut self, subject: &Subject) -> Result {
        let before = self.rules.len();
        self.rules.retain(|rule| rule.subject != *subject);
        (self.rules.len() < before).then_some(()).ok_or(ENOENT)
    }

    pub(crate) fn right(&self, client: &Clients, name: &Name) -> Right {
        match self.enforcement {
            Enforcement::Off => Right::Write,
            Enforcement::Pending | Enforcement::On => allow::right(&self.rules, client, name),
        }
    }
}
