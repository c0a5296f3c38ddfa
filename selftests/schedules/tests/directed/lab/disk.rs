// SPDX-License-Identifier: GPL-2.0

//! A mapped disk, and the session that it is in.
//!
//! A session whose name begins with `a` uses link 0, and with `b` link 1: they stand for two hosts.
//! Any other uses both.

use super::{
    server::{self, stamp_bytes, stamp_on, STAMPED},
    time::{background, wait_for, Background},
};
use base::sysfs;
use block::{
    mq::{Job, User},
    storage::Storage,
};
use kernel::{
    error::{code::*, Result},
    sched,
};
use rdma::fabric::{Address, Route};

pub(crate) const MAP: &str = "/sys/class/rnbd-client/ctl/map_device";
pub(crate) const SESSIONS: &str = "/sys/class/rtrs-client";
/// The client's address on each link.
pub(crate) const ADDRESS: [&str; 2] = ["ip:10.2.0.1", "ip:10.2.1.1"];
/// The path on each link, which is also the name of its directory.
pub(crate) const PATH: [&str; 2] = ["ip:10.2.0.1@ip:10.1.0.1", "ip:10.2.1.1@ip:10.1.1.1"];

/// The way from the client to the server.
pub(crate) fn link(number: usize) -> Route {
    let network = number as u8;
    let [from, to] = [2, server::MACHINE].map(|machine| Address { machine, network });
    Route { from, to }
}

#[track_caller]
pub(crate) fn read(file: &str) -> String {
    sysfs::read(file).expect(file)
}

#[track_caller]
pub(crate) fn put(file: &str, text: &str) {
    sysfs::write(file, text).expect(file);
}

fn links_of(session: &str) -> &'static [usize] {
    match session.as_bytes()[0] {
        b'a' => &[0],
        b'b' => &[1],
        _ => &[0, 1],
    }
}

pub(crate) fn try_map(session: &str, device: &str, options: &str) -> Result<Disk> {
    let mut line = format!("sessname={session} device_path={device} {options}");
    if !options.contains("path=") {
        (links_of(session).iter()).for_each(|link| line += &format!(" path={}", PATH[*link]));
    }
    sysfs::write(MAP, &line).map(|()| Disk::find(session, device))
}

#[track_caller]
pub(crate) fn map(session: &str, device: &str, options: &str) -> Disk {
    try_map(session, device, options).expect("a map")
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Disk {
    pub(crate) session: &'static str,
    /// `/sys/block/rnbdN`.
    directory: &'static str,
}

/// Its files.
impl Disk {
    pub(crate) fn find(session: &str, device: &str) -> Self {
        let name = device.replace('/', "!");
        let link = format!("/sys/class/rnbd-client/ctl/devices/{name}@{session}");
        Self {
            session: session.to_owned().leak(),
            directory: read(&link).leak(),
        }
    }

    pub(crate) fn file(self, name: &str) -> String {
        format!("{}/rnbd/{name}", self.directory)
    }

    #[track_caller]
    pub(crate) fn show(self, file: &str) -> String {
        read(&self.file(file))
    }

    pub(crate) fn store(self, file: &str, text: &str) -> Result {
        sysfs::write(&self.file(file), text)
    }

    #[track_caller]
    pub(crate) fn put(self, file: &str, text: &str) {
        put(&self.file(file), text);
    }

    #[track_caller]
    pub(crate) fn unmap(self) {
        self.put("unmap_device", "normal");
    }

    /// `state`, `io` and the keyword of `cause`.
    pub(crate) fn standing(self) -> String {
        let [state, io, cause] = ["state", "io", "cause"].map(|file| self.show(file));
        format!("{state} {io} {}", cause.split(':').next().unwrap())
    }

    #[track_caller]
    pub(crate) fn await_standing(self, wanted: &str) {
        let deadline = sched::now() + 10 * sched::SECOND;
        let mut last = String::new();
        wait_for(11, || {
            last = self.standing();
            last == wanted || sched::now() > deadline
        });
        assert_eq!(last, wanted);
    }

    #[track_caller]
    pub(crate) fn await_state(self, state: &str) {
        wait_for(60, || self.show("state") == state);
    }
}

/// Its session.
impl Disk {
    pub(crate) fn session_file(self, name: &str) -> String {
        format!("{SESSIONS}/{}/{name}", self.session)
    }

    #[track_caller]
    pub(crate) fn set(self, file: &str, text: &str) {
        put(&self.session_file(file), text);
    }

    pub(crate) fn path_file(self, link: usize, name: &str) -> String {
        self.session_file(&format!("paths/{}/{name}", PATH[link]))
    }

    pub(crate) fn server_file(self, link: usize, name: &str) -> String {
        format!(
            "{}/{}/paths/{}/{name}",
            server::SESSIONS,
            self.session,
            PATH[link]
        )
    }

    #[track_caller]
    pub(crate) fn path(self, link: usize, file: &str) -> String {
        read(&self.path_file(link, file))
    }

    #[track_caller]
    pub(crate) fn trigger(self, link: usize, file: &str) {
        put(&self.path_file(link, file), "1");
    }

    #[track_caller]
    pub(crate) fn await_path(self, link: usize, state: &str) {
        wait_for(60, || self.path(link, "state") == state);
    }

    /// Reads, their bytes, writes, their bytes, requests in flight and requests taken over.
    pub(crate) fn traffic(self, link: usize) -> Vec<u64> {
        let text = self.path(link, "stats/rdma");
        text.split(' ').map(|word| word.parse().unwrap()).collect()
    }

    /// Disconnects, and waits until the server has noticed.
    #[track_caller]
    pub(crate) fn leave(self) {
        for link in links_of(self.session) {
            self.trigger(*link, "disconnect");
        }
        server::await_end(self.session);
    }

    /// Connects, anew if it is connected.
    #[track_caller]
    pub(crate) fn come_back(self) {
        for link in links_of(self.session) {
            wait_for(30, || {
                sysfs::write(&self.path_file(*link, "reconnect"), "1").is_ok()
            });
        }
    }
}

/// Its I/O. Each call opens the disk and closes it.
impl Disk {
    pub(crate) fn open(self, writable: bool) -> Result<User> {
        User::open(self.directory, writable)
    }

    pub(crate) fn run(self, job: Job) -> Result<Vec<u8>> {
        let user = self.open(job.operation != block::Operation::Read)?;
        let (mut jobs, mut outcome) = ([job], Ok(()));
        user.run(&mut jobs, false, |_, _, result| outcome = result);
        let [job] = jobs;
        outcome.map(|()| job.data)
    }

    pub(crate) fn sectors(self) -> u64 {
        self.open(false).unwrap().sectors()
    }

    /// Writes `text` durably.
    pub(crate) fn stamp(self, text: &str) -> Result {
        self.run(Job::write(STAMPED as u64, stamp_bytes(text, 4096), true))
            .map(drop)
    }

    pub(crate) fn stamp_cached(self, text: &str) -> Result {
        self.run(Job::write(STAMPED as u64, stamp_bytes(text, 4096), false))
            .map(drop)
    }

    /// Starts a write of `waited`, which must not end yet.
    #[track_caller]
    pub(crate) fn waiting_write(self) -> Background<Result> {
        let writer = background(move || self.stamp("waited"));
        writer.expect_waiting();
        writer
    }

    pub(crate) fn read_stamp(self) -> Result<String> {
        self.run(Job::read(STAMPED as u64, 8))
            .map(|bytes| server::text_of(&bytes))
    }

    pub(crate) fn flush(self) -> Result {
        self.run(Job::flush()).map(drop)
    }

    /// With no help, it must take a write to `device`.
    #[track_caller]
    pub(crate) fn goes_on(self, device: &Storage) {
        let text = format!("{} goes on at {}", self.session, sched::now());
        wait_for(20, || self.show("state") == "open");
        assert_eq!(self.stamp(&text), Ok(()));
        assert_eq!(stamp_on(device), text);
    }

    /// Neither waiting nor a remap may let it write.
    #[track_caller]
    pub(crate) fn stays_out(self, device: &Storage, cause: &str) {
        let before = stamp_on(device);
        assert_eq!(self.stamp("the old writer"), Err(EIO));
        assert_eq!(self.store("remap_device", "1"), Err(ESTALE));
        assert_eq!(self.stamp("the old writer"), Err(EIO));
        assert_eq!(stamp_on(device), before);
        assert_eq!(self.standing(), format!("closed stopped {cause}"));
    }
}
