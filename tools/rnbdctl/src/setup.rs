// SPDX-License-Identifier: GPL-2.0

//! Giving the server all that the configuration file has for it, but the rules.

pub mod exports;
pub mod hosts;
pub mod network;
mod write_through;

use crate::{
    config,
    error::{Error, Result, Status},
    state::Host,
    steps::{Outcome, Steps},
};

/// What `apply` may do beyond adding.
#[derive(Clone, Copy, Default)]
pub struct Licence {
    /// To cut clients off.
    pub force: bool,
    /// To remove what the file lacks.
    pub prune: bool,
}

impl Licence {
    /// Makes a change, unless it would do `harm` that is not allowed.
    fn change(
        self,
        action: String,
        harm: Option<String>,
        steps: &mut Steps,
        change: impl FnOnce() -> Result,
    ) {
        match harm.filter(|_| !self.force) {
            None => _ = steps.run(action, change),
            Some(harm) => {
                let advice = "correct the file, or run `rnbdctl apply --force` if that is meant";
                steps.cannot(Outcome::Failed, action, Error::new(harm).hint(advice));
            }
        }
    }

    /// The same for removing what the file lacks, which is otherwise only reported.
    pub fn remove(
        self,
        action: String,
        harm: Option<String>,
        steps: &mut Steps,
        change: impl FnOnce() -> Result,
    ) {
        if self.prune {
            return self.change(action, harm, steps, change);
        }
        let why = Error::new("it is not in the file, and so lasts only until a reboot");
        let why = why.hint("`rnbdctl apply --prune` removes it");
        steps.cannot(Outcome::Ignored, action, why);
    }
}

/// Returns false if an export or a host is missing, so that its clients would be refused.
pub fn apply(host: &Host, wanted: &config::Server, licence: Licence, steps: &mut Steps) -> bool {
    write_through::apply(host, &wanted.write_through, steps);
    let mut own = Steps::new(steps.dry_run);
    exports::apply(host, &wanted.exports, licence, &mut own);
    hosts::apply(host, &wanted.hosts, licence, &mut own);
    let is_complete = own.status() == Status::Success;
    steps.append(own);
    network::apply(host, wanted, licence, steps);
    is_complete
}
