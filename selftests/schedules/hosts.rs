// SPDX-License-Identifier: GPL-2.0

//! Named hosts: their keys, replacing one, and somebody who only claims a name.

use crate::{
    admin::{CLIENT_CTL, SESSIONS},
    machines::{Machine, SERVER},
    world::World,
};
use base::sysfs;
use kernel::{
    error::code::ENOMEM,
    sched::{self, one_in, MS, SECOND},
    trace::count,
};

impl Machine {
    pub(crate) fn perhaps_named(self) -> Self {
        if one_in(2) {
            count("a client is a named host");
            self.secrets.replace(vec![u64::from(self.number) << 32]);
        }
        self
    }

    pub(crate) fn name(&self) -> Option<String> {
        (!self.secrets.borrow().is_empty()).then(|| format!("hv{}", self.number))
    }

    fn key_with(&self, secret: u64) -> String {
        format!("rtrs-key-1:hv{}:{secret:064x}", self.number)
    }

    /// Its newest.
    pub(crate) fn key(&self) -> Option<String> {
        Some(self.key_with(*self.secrets.borrow().first()?))
    }

    /// What the server calls its `session`.
    pub(crate) fn on_server(&self, session: &str) -> String {
        (self.name()).map_or(session.into(), |name| format!("{session}.{name}"))
    }
}

impl World {
    /// Gives the server the keys of `client`. The caller has the turn for the rules.
    pub(crate) fn load_keys(&self, client: &Machine) {
        let secrets = client.secrets.borrow().clone();
        let keys = Vec::from_iter(secrets.iter().map(|secret| client.key_with(*secret)));
        while !keys.is_empty() && self.server.store("set_host", keys.join(" ")) == Some(Err(ENOMEM))
        {
            sched::sleep(100 * MS);
        }
    }

    /// Replaces a host's key as the manual says. It excuses no error.
    pub(crate) fn replace_key(&'static self) {
        let client = self.any_client();
        let is_begun = self.rules.with(|| {
            let [old] = client.secrets.borrow()[..] else {
                return false;
            };
            client.secrets.replace(vec![old + 1, old]);
            self.load_keys(client);
            true
        });
        if !is_begun {
            return;
        }
        // A map that is under way may make a session with the old key.
        (self.devices.iter()).for_each(|device| device.turn.with(|| ()));
        client.on(|| {
            let key = client.key().expect("a key");
            let is_own = |file: &&String| file.ends_with("/key") && !file.contains("impostor");
            for file in sysfs::find(SESSIONS).iter().filter(is_own) {
                // The session may be gone.
                while sysfs::write(file, &key) == Err(ENOMEM) {
                    sched::sleep(100 * MS);
                }
            }
        });
        sched::sleep(sched::spread(5 * SECOND));
        self.rules.with(|| {
            client.secrets.borrow_mut().truncate(1);
            self.load_keys(client);
        });
        count("admin: a key is replaced");
    }

    /// Asks for a device in a host's name, with another secret.
    pub(crate) fn pose_as_host(&'static self) {
        let (victim, device) = (self.any_client(), self.any_device());
        if victim.name().is_none() {
            return;
        }
        let (key, path) = (victim.key_with(1), self.any_address(SERVER));
        let line = format!(
            "sessname=impostor device_path={} key={key} path={path}",
            device.name
        );
        let map = move || sysfs::write(&format!("{CLIENT_CTL}/map_device"), &line);
        if let Some(result) = self.any_client().on(map) {
            assert!(result.is_err(), "impostor: a wrong key gets a disk");
            count("faults: a wrong key is refused");
        }
    }
}
