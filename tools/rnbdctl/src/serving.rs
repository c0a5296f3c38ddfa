// SPDX-License-Identifier: GPL-2.0

//! What the commands that add to a server's configuration file share.

use std::{fs::File, path::Path};

use crate::{
    access::{
        self,
        list::{self, Enforcement, List},
    },
    config::Editor,
    error::{bail, Result},
    setup::{self, Licence},
    state::Host,
    steps::Steps,
    system,
};

/// Loads the server if need be, and then gives it the file as it is, as a boot would.
///
/// Until the result is dropped, no `apply` comes between an edit and its change to the kernel.
pub fn begin(host: &Host, file: &Editor, steps: &mut Steps) -> Result<Option<File>> {
    if system::load_server(host, steps) && file.config().server.is_some() {
        let lock = list::lock(host).map(Some);
        access::apply(host, lock, file.config(), Licence::default(), steps);
    }
    // With the table, the next boot would admit only whom the file names.
    let admits = |list: List| list.enforcement == Enforcement::Off || !list.rules.is_empty();
    if file.config().server.is_none() && List::read(host).is_ok_and(admits) {
        bail!("the server admits clients that {file} does not; give them rules there first");
    }
    lock(host)
}

/// The same lock, if a server is loaded.
pub fn lock(host: &Host) -> Result<Option<File>> {
    let ctl = host.server_ctl().ok();
    ctl.map(|_| list::lock(host)).transpose()
}

/// Lets clients find what has been added, now and after a reboot.
pub fn finish(host: &Host, file: &Editor, path: &Path, steps: &mut Steps) {
    if file.server().addresses.is_none() {
        setup::network::addresses(host, None, steps);
    }
    system::enable_unit(host, path, steps);
}
