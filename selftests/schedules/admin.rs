// SPDX-License-Identifier: GPL-2.0

//! What admins do, through sysfs. Each action notes what the manual lets follow from it.

use crate::{
    device::{Device, Stamp},
    machines::{Machine, SERVER, SERVER_CTL},
    mapping::Mapping,
    world::World,
};
use base::sysfs;
use kernel::{
    error::code::*,
    sched::{self, one_in, pick, MS},
    trace::count,
};
use rdma::fabric::{self, Address};
use std::rc::Rc;

pub(crate) const CLIENT_CTL: &str = "/sys/class/rnbd-client/ctl";
pub(crate) const SESSIONS: &str = "/sys/class/rtrs-client";

/// Writes 1 to one of the files called `name` below `directory`.
fn trigger_any(directory: &str, name: &str) {
    let mut files = sysfs::find(directory);
    files.retain(|file| file.ends_with(&format!("/{name}")));
    if !files.is_empty() {
        // The file may go meanwhile, and a path may fail to connect.
        let _ = sysfs::write(&pick(&files), "1");
    }
}

fn subject(client: &Machine, device: &Device) -> String {
    match client.name() {
        Some(name) => format!("host:{name} {}", device.name),
        None => format!("ip:10.{}.0.0/16 {}", client.number, device.name),
    }
}

/// The clients' admins.
impl World {
    pub(crate) fn map(&'static self, client: &'static Machine, device: &'static Device) {
        device.turn.try_with(|| self.map_in_turn(client, device));
    }

    fn map_in_turn(&'static self, client: &'static Machine, device: &'static Device) -> Option<()> {
        let (host, settings) = (sched::running(client.number)?, &self.settings);
        let mut others = self.mappings();
        others.retain(|other| other.device.number == device.number);
        if others.iter().any(|other| other.host == host) {
            return None;
        }
        let writes = !one_in(8);
        if writes && others.iter().any(|other| other.writer.is_some()) {
            device.allow_stop();
        }
        let timeout = pick(&["forever", "forever", "forever", "600", "2", "0"]);
        if timeout.len() == 1 {
            device.may_fail.set(true);
        }
        let protects = !one_in(8);
        if !protects && device.storage.model.write_cache {
            device.allow_loss();
        }
        let session = match settings.poll_queues {
            0 => format!("host{}", client.number),
            _ => format!("host{}-{}", client.number, device.name),
        };
        let mut line = format!(
            "sessname={session} device_path={} access_mode={} no_path_timeout={timeout} \
             nr_poll_queues={} retry_delay_ms={} takeover={} protect_writes={}",
            device.name,
            if writes { "rw" } else { "ro" },
            settings.poll_queues,
            pick(&[1000, 5000]),
            pick(&["yes", "yes", "no"]),
            if protects { "yes" } else { "no" },
        );
        if let Some(key) = client.key() {
            line += &format!(" key={key}");
        }
        if let Some(timeout) = settings.heartbeat_timeout_ms {
            line += &format!(" heartbeat_timeout_ms={timeout}");
        }
        for network in (0..settings.networks).filter(|network| *network == 0 || !one_in(5)) {
            let machine = SERVER;
            line += &format!(" path={}", Address { machine, network });
        }
        let link = format!("{CLIENT_CTL}/devices/{}@{session}", device.name);
        let mapped = sched::on(host, "shell", move || {
            if one_in(10) {
                fabric::allow_late_writes();
                sched::signal_after(sched::spread(100 * MS));
            }
            sysfs::write(&format!("{CLIENT_CTL}/map_device"), &line)?;
            let disk = sysfs::read(&link).expect("a link to the new disk");
            let writer = writes.then(|| device.new_writer());
            let mapping = Mapping::new((client, host), device, (session, disk), (writer, protects));
            count(
                match others.iter().any(|other| writes && other.writer.is_some()) {
                    true => "a map takes a device from another writer",
                    false => "a disk is mapped",
                },
            );
            mapping.mount();
            mapping.start_user();
            self.mappings.borrow_mut().push(mapping);
            Ok(())
        });
        // The server may yet get the request, and take it for an admin's word.
        if writes && matches!(mapped, None | Some(Err(EINTR | ECONNABORTED))) {
            device.allow_stop();
        }
        mapped?.ok()
    }

    pub(crate) fn unmap(&self, mapping: &Rc<Mapping>, force: bool) {
        if !self
            .mappings()
            .iter()
            .any(|other| Rc::ptr_eq(other, mapping))
        {
            return;
        }
        mapping.on(move |mapping| {
            let _mount = mapping.withdraw().filter(|_| force);
            let result = (!force).then(|| {
                mapping.await_users();
                match mapping.store("unmap_device", "normal") {
                    Err(EIO) if mapping.device.may_lose.get() => Err(ENOTEMPTY),
                    result => result,
                }
            });
            match result {
                Some(Ok(())) => mapping.check_nothing_was_dropped(),
                Some(Err(ENOTEMPTY)) | None => {
                    result.inspect(|_| count("an unmap is refused for its copies"));
                    mapping.device.may_fail.set(true);
                    fabric::allow_late_writes();
                    (mapping.store("unmap_device", "force")).expect("a forced unmap works");
                }
                Some(Err(error)) => panic!("an unmap fails: {error:?}"),
            }
            mapping.await_users();
            count("a disk is unmapped");
        });
        (self.mappings.borrow_mut()).retain(|other| !Rc::ptr_eq(other, mapping));
    }

    /// Does `f` to some disk, on its client.
    pub(crate) fn with_any_disk(&self, f: fn(&Mapping)) {
        if let Some(mapping) = self.any_mapping() {
            mapping.turn.try_with(|| mapping.on(f));
        }
    }

    pub(crate) fn change_paths(&'static self) {
        let Some(mapping) = self.any_mapping() else {
            return;
        };
        let session = format!("{SESSIONS}/{}", mapping.session);
        let address = self.any_address(SERVER).to_string();
        count("admin: paths are changed");
        mapping.client.on(move || {
            // The session may be gone, or have that path already.
            let store = |file, text| _ = sysfs::write(&format!("{session}/{file}"), text);
            match sched::below(6) {
                0 | 1 => store("add_path", &address),
                2 => store(
                    "mpath_policy",
                    pick(&["round-robin", "min-inflight", "min-latency"]),
                ),
                3 => trigger_any(&session, "reconnect"),
                4 => {
                    self.disconnected.set(true);
                    trigger_any(&session, "disconnect");
                }
                _ => trigger_any(&session, "remove_path"),
            }
        });
    }

    /// Reads every file of some machine, as monitoring does.
    pub(crate) fn read_everything(&'static self) {
        pick(&[&self.server, self.any_client()]).on(|| {
            for file in sysfs::find("/sys") {
                // It may be a directory, or be gone by now.
                let _ = sysfs::read(&file);
            }
        });
    }
}

/// The server's admin.
impl World {
    /// Loads the keys and the whole list, as at boot. The caller has the turn.
    pub(crate) fn load_rules(&self) {
        (self.clients.iter()).for_each(|client| self.load_keys(client));
        let mut lines = vec!["begin".to_owned()];
        for device in &self.devices {
            for client in &self.clients {
                let restricted = device.restricted.borrow();
                let right = match restricted.iter().find(|rule| rule.0 == client.number) {
                    None => "shared",
                    Some((_, true)) => "ro",
                    Some((_, false)) => continue,
                };
                lines.push(format!("{} {right}", subject(client, device)));
            }
        }
        lines.extend(
            self.cut_out
                .get()
                .map(|address| format!("{address} * none")),
        );
        lines.push("commit".into());
        while self.server.store("load_rules", lines.join("\n")) == Some(Err(ENOMEM)) {
            sched::sleep(100 * MS);
        }
    }

    fn note_ended_claim(&self, device: &Device) {
        device.may_fail.set(true);
        device.claim_ended.set(true);
    }

    /// Takes away a client's right to write a device, or to use it at all.
    pub(crate) fn restrict(&self) {
        let (client, device, reads) = (self.any_client(), self.any_device(), one_in(3));
        let machine = client.number;
        self.rules.try_with(|| {
            self.note_ended_claim(device);
            device.demoted.set(device.demoted.get() || reads);
            device.restricted.borrow_mut().insert(0, (machine, reads));
            let done = match reads {
                true => self.server.store("allow", subject(client, device) + " ro"),
                false => self.server.store("revoke", subject(client, device)),
            };
            if done == Some(Ok(())) {
                count("admin: a right is taken away");
                device.rights.barred.borrow_mut().insert(machine);
            }
        });
    }

    /// Forbids one address of a client.
    pub(crate) fn cut_out_address(&self) {
        self.rules.try_with(|| {
            count("admin: an address is forbidden");
            (self.devices.iter()).for_each(|device| self.note_ended_claim(device));
            (self.cut_out).set(Some(self.any_address(self.any_client().number)));
            self.load_rules();
        });
    }

    pub(crate) fn allow_all(&self) {
        self.rules.with(|| {
            for device in &self.devices {
                device.restricted.take();
                device.rights.barred.take();
            }
            self.cut_out.take();
            self.load_rules();
        });
    }

    pub(crate) fn force_close(&self, device: &Device) {
        let directory = format!("{SERVER_CTL}/devices/{}", device.name);
        count("admin: a device is closed on the server");
        self.note_ended_claim(device);
        self.server
            .on(move || trigger_any(&directory, "force_close"));
    }

    pub(crate) fn disconnect_on_server(&self) {
        count("admin: the server disconnects a path");
        self.server
            .on(|| trigger_any("/sys/class/rtrs-server", "disconnect"));
    }

    /// Frees a device whose writer is away, and writes to it on the server.
    pub(crate) fn release(&self, device: &'static Device) {
        let release = move || {
            let claims = sysfs::read(&format!("{SERVER_CTL}/claims")).ok()?;
            let line = claims.lines().find(|line| line.ends_with(&device.name))?;
            device.allow_stop();
            sysfs::write(&format!("{SERVER_CTL}/release"), line.split(' ').next()?).ok()?;
            count("admin: a device is released");
            let stamp = Stamp {
                serial: device.next_serial(),
                writer: device.new_writer(),
                machine: SERVER,
                device: device.number,
                sector: 0,
            };
            one_in(2).then(|| device.storage.write_locally(0, &stamp.bytes()))
        };
        device.turn.try_with(|| self.server.on(release));
    }
}
