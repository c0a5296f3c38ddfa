// SPDX-License-Identifier: GPL-2.0

//! The allow-list in force.

use kernel::prelude::*;
use rtrs_server::Address;

use crate::proto::{
    allow::{self, Clients, Grant, Right, Rule, Subject},
    name::Name,
};

/// Whether the list applies.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Enforcement {
    Off,
    /// It applies, but is still being loaded: a client without a rule is told to try again.
    Pending,
    On,
}

/// Who may do what with one device.
pub(crate) enum Rights {
    Unrestricted,
    Listed(KVec<Grant>),
}

impl Rights {
    pub(crate) fn of(&self, client: &Clients) -> Option<Right> {
        match self {
            Self::Unrestricted => Some(Right::Write),
            Self::Listed(grants) => allow::right_of(grants, client),
        }
    }

    /// Whether going to `new` may take a right from somebody.
    pub(crate) fn narrow_to(&self, new: &Self) -> bool {
        match (self, new) {
            (_, Self::Unrestricted) => false,
            (Self::Unrestricted, Self::Listed(_)) => true,
            (Self::Listed(old), Self::Listed(new)) => allow::narrows(old, new),
        }
    }

    pub(crate) fn try_clone(&self) -> Result<Self> {
        let Self::Listed(grants) = self else {
            return Ok(Self::Unrestricted);
        };
        let mut copy = KVec::new();
        copy.extend_from_slice(grants, GFP_KERNEL)?;
        Ok(Self::Listed(copy))
    }
}

pub(crate) struct Policy {
    pub(crate) enforcement: Enforcement,
    rules: KVVec<Rule>,
}

impl Policy {
    pub(crate) fn new(enforcement: Enforcement) -> Self {
        Self {
            enforcement,
            rules: KVVec::new(),
        }
    }

    pub(crate) fn rules(&self) -> &[Rule] {
        &self.rules
    }

    /// Adds `rule`, in place of one with the same subject.
    pub(crate) fn allow(&mut self, rule: Rule) -> Result {
        match self.rules.iter_mut().find(|r| r.subject == rule.subject) {
            Some(old) => *old = rule,
            None => self.rules.push(rule, GFP_KERNEL)?,
        }
        Ok(())
    }

    /// Removes the rule about `subject`. `ENOENT` if there is none.
    pub(crate) fn revoke(&mut self, subject: &Subject) -> Result {
        let index = self.rules.iter().position(|rule| rule.subject == *subject);
        self.rules.remove(index.ok_or(ENOENT)?)?;
        Ok(())
    }

    pub(crate) fn rights_on(&self, name: &Name) -> Result<Rights> {
        if self.enforcement == Enforcement::Off {
            return Ok(Rights::Unrestricted);
        }
        let mut grants = KVec::new();
        for grant in self.rules.iter().filter_map(|rule| rule.grant_on(name)) {
            grants.push(grant, GFP_KERNEL)?;
        }
        Ok(Rights::Listed(grants))
    }
}

pub(crate) fn client_of(address: Address) -> Clients {
    match address {
        Address::V4(address) => Clients::v4(address),
        Address::V6(address) => Clients::v6(address),
        Address::Gid(address) => Clients::gid(address),
    }
}
