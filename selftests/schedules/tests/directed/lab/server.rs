// SPDX-License-Identifier: GPL-2.0

//! The server, and its devices.

use super::time::wait_for;
use base::{module::Loaded, sysfs};
use block::storage::{Model, Storage};
use kernel::{error::Result, sched};
use std::cell::RefCell;

pub(crate) const MACHINE: u8 = 1;
pub(crate) const CTL: &str = "/sys/class/rnbd-server/ctl";
pub(crate) const SESSIONS: &str = "/sys/class/rtrs-server";
pub(crate) const RECORD: &str = "/etc/rnbd/claims";
/// The path of the device called `disk`.
pub(crate) const DEVICE: &str = "/dev/disk";

thread_local! {
    static MODULES: RefCell<Vec<Loaded>> = const { RefCell::new(Vec::new()) };
}

pub(crate) fn on<R: 'static>(f: impl FnOnce() -> R + 'static) -> R {
    sched::on(sched::running(MACHINE).unwrap(), "shell", f).unwrap()
}

/// Loads it anew, with no rule.
pub(crate) fn load_bare() -> Result {
    unload();
    on(|| {
        let rtrs = rtrs_server::load()?;
        let rnbd = rnbd_server::load()?;
        MODULES.set(vec![rtrs, rnbd]);
        Ok(())
    })
}

/// Loads it anew, and admits everybody.
pub(crate) fn load() {
    load_bare().unwrap();
    put("load_rules", "begin\n* * shared\ncommit");
}

pub(crate) fn unload() {
    on(|| MODULES.take().into_iter().rev().for_each(drop));
}

pub(crate) fn cut_power() {
    sched::cut_power(sched::running(MACHINE).unwrap());
    std::mem::forget(MODULES.take());
    block::fs::cut_power(MACHINE);
}

pub(crate) fn boot() {
    sched::boot(MACHINE);
    load();
}

/// Cuts its power, and so empties the caches of `devices`.
pub(crate) fn reboot(devices: &[&Storage]) {
    cut_power();
    for device in devices {
        device.lose_cache(|| false);
        device.cut_power();
    }
    boot();
}

fn path_of(file: &str) -> String {
    match file.starts_with('/') {
        true => file.into(),
        false => format!("{CTL}/{file}"),
    }
}

#[track_caller]
pub(crate) fn read(file: &str) -> String {
    let path = path_of(file);
    on(move || sysfs::read(&path)).expect(file)
}

pub(crate) fn write(file: &str, text: &str) -> Result {
    let (path, text) = (path_of(file), text.to_owned());
    on(move || sysfs::write(&path, &text))
}

#[track_caller]
pub(crate) fn put(file: &str, text: &str) {
    write(file, text).expect(file);
}

pub(crate) fn find(directory: &str) -> Vec<String> {
    let path = path_of(directory);
    on(move || sysfs::find(&path))
}

/// Replaces the rule for everybody by one for each link.
pub(crate) fn admit_hosts() {
    let rules = "begin\nip:10.2.0.1 /dev/disk rw\nip:10.2.1.1 /dev/disk rw\ncommit";
    put("load_rules", rules);
}

#[track_caller]
pub(crate) fn force_close(device: &str, session: &str) {
    put(
        &format!("devices/{device}/sessions/{session}/force_close"),
        "1",
    );
}

/// Waits until nothing is left of `session`.
#[track_caller]
pub(crate) fn await_end(session: &str) {
    let (own, export) = (
        format!("{SESSIONS}/{session}"),
        format!("/sessions/{session}"),
    );
    let is_left = |file: &String| *file == own || file.ends_with(&export);
    wait_for(20, || !find("/sys").iter().any(is_left));
}

/// The key and the state of the claim of `session`.
pub(crate) fn claim_of(session: &str) -> Option<(String, String)> {
    read("claims").lines().find_map(|line| {
        let words: Vec<_> = line.split(' ').collect();
        (words[6] == session).then(|| (words[0].into(), words[1].into()))
    })
}

#[track_caller]
pub(crate) fn expect_claim(session: &str, state: &str) {
    assert_eq!(
        claim_of(session).map_or("none".into(), |claim| claim.1),
        state
    );
}

/// Adds `/dev/NAME`, which has no cache and no identity.
pub(crate) fn device(name: &str) -> &'static Storage {
    device_with(name, |_| ())
}

/// Adds one that has both.
pub(crate) fn cached_device(name: &str) -> &'static Storage {
    device_with(name, |model| {
        model.write_cache = true;
        model.attributes.push(("wwid", format!("naa.{name}")));
    })
}

pub(crate) fn device_with(name: &str, change: impl FnOnce(&mut Model)) -> &'static Storage {
    let mut model = Model {
        name: name.into(),
        attributes: Vec::new(),
        sectors: 1024,
        block_size: 512,
        write_cache: false,
        fua: true,
        tags: 64,
    };
    change(&mut model);
    Storage::install(MACHINE, model, Box::new(|_, _| ()))
}

/// A stamp is a text in the block that begins at this sector.
pub(crate) const STAMPED: usize = 8;

pub(crate) fn stamp_bytes(text: &str, len: usize) -> Vec<u8> {
    let mut bytes = text.as_bytes().to_vec();
    bytes.resize(len, 0);
    bytes
}

pub(super) fn text_of(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).trim_end_matches('\0').into()
}

pub(crate) fn stamp_on(device: &Storage) -> String {
    text_of(&device.visible(STAMPED))
}

/// Writes as a program on the server does that does not ask for the device alone.
pub(crate) fn stamp_locally(device: &Storage, text: &str) {
    device.write_locally(STAMPED, &stamp_bytes(text, 512));
}
