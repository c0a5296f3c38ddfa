// SPDX-License-Identifier: GPL-2.0

//! The devices that a server exports without their write cache.

use std::collections::HashSet;

use crate::{
    error::Error,
    name::Name,
    state::Host,
    steps::{Outcome, Steps},
    values::normal,
};

/// Makes the server's list the one that is `wanted`.
pub fn apply(host: &Host, wanted: &[Name], steps: &mut Steps) {
    let ctl = host.server_ctl().ok();
    let Some((ctl, lines)) =
        ctl.and_then(|ctl| Some((ctl.clone(), ctl.listing("write_through").ok()?)))
    else {
        if !wanted.is_empty() {
            let error = Error::new("that needs this release's rnbd_server to be loaded");
            steps.cannot(Outcome::Failed, "apply write_through".into(), error);
        }
        return;
    };
    let listed: Vec<_> = lines.iter().map(|line| Name::from_kernel(line)).collect();
    for (names, others, how) in [(wanted, &listed[..], "through"), (&listed, wanted, "back")] {
        let others: HashSet<_> = others.iter().map(normal).collect();
        for name in names.iter().filter(|name| !others.contains(&normal(name))) {
            steps.run(
                format!("export {name} as write-{how}, from its next map"),
                || {
                    ctl.write(
                        "set_cache",
                        [name.as_bytes(), b" ", how.as_bytes()].concat(),
                        &[],
                    )
                },
            );
        }
    }
}
