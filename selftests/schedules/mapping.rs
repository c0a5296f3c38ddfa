// SPDX-License-Identifier: GPL-2.0

//! A mapped disk, its users, and the half of the oracle that checks what they are told.

use crate::{
    device::{Device, Stamp, SECTORS, SPARE_SECTORS},
    machines::{Machine, SERVER},
    turn::{await_that, Turn},
};
use base::sysfs;
use block::{
    mq::{Job, User},
    storage::SECTOR,
    Operation,
};
use kernel::{
    error::Result,
    note,
    sched::{self, below, one_in, pick, Host, SECOND},
    trace::{count, count_silently},
};
use std::{
    cell::{Cell, RefCell},
    ops::Range,
    rc::Rc,
};

const MAX_USERS: usize = 6;

pub(crate) struct Mapping {
    pub(crate) client: &'static Machine,
    pub(crate) host: Host,
    pub(crate) device: &'static Device,
    pub(crate) session: String,
    /// `/sys/block/rnbdN`.
    disk: String,
    /// `None` if it is read-only.
    pub(crate) writer: Option<u32>,
    /// It has `protect_writes`, so no crash of the server may cost it a write.
    is_protected: bool,
    /// For what closes or removes the disk.
    pub(crate) turn: Turn,
    /// Keeps the disk open between its users, as a filesystem does. No user starts without it.
    mount: RefCell<Option<Rc<User>>>,
    users: Cell<usize>,
    /// For each sector, the last write that has been acknowledged.
    acknowledged: RefCell<Vec<u64>>,
    /// The sectors that are being written. No second write to one is submitted.
    writing: RefCell<Vec<bool>>,
    /// The device lacks an acknowledged write, and nobody has accepted that.
    lost: Cell<bool>,
}

/// What was true when a request was submitted.
struct Before {
    acknowledged: Vec<u64>,
    lost: bool,
    overtaken: bool,
    server: Option<Host>,
}

fn sectors_of(job: &Job) -> Range<usize> {
    job.sector as usize..job.sector as usize + job.data.len() / SECTOR
}

impl Mapping {
    pub(crate) fn new(
        (client, host): (&'static Machine, Host),
        device: &'static Device,
        (session, disk): (String, String),
        (writer, is_protected): (Option<u32>, bool),
    ) -> Rc<Self> {
        // A reader may see another host's replay pass through older writes.
        let known = |n| match writer {
            Some(_) => device.durable(n),
            None => device.rights.promised.borrow()[n],
        };
        Rc::new(Self {
            client,
            host,
            device,
            session,
            disk,
            writer,
            is_protected,
            turn: Turn::default(),
            mount: RefCell::default(),
            users: Cell::new(0),
            acknowledged: RefCell::new((0..SECTORS).map(known).collect()),
            writing: RefCell::new(vec![false; SECTORS]),
            lost: Cell::new(false),
        })
    }

    /// Runs `f` on the client. `None` if that loses its power.
    pub(crate) fn on<R: 'static>(
        self: &Rc<Self>,
        f: impl FnOnce(&Self) -> R + 'static,
    ) -> Option<R> {
        let this = self.clone();
        sched::on(self.host, "shell", move || f(&this))
    }

    /// Reads one of the disk's files.
    pub(crate) fn show(&self, file: &str) -> String {
        sysfs::read(&format!("{}/rnbd/{file}", self.disk)).expect("a file of a disk")
    }

    pub(crate) fn store(&self, file: &str, text: &str) -> Result {
        sysfs::write(&format!("{}/rnbd/{file}", self.disk), text)
    }

    /// The keyword of its `cause`.
    pub(crate) fn cause(&self) -> String {
        self.show("cause").split(':').take(1).collect()
    }

    pub(crate) fn mount(&self) {
        let user = User::open(&self.disk, self.writer.is_some()).expect("a disk that opens");
        self.mount.replace(Some(Rc::new(user)));
    }

    /// Lets no more users start, and returns what keeps the disk open.
    pub(crate) fn withdraw(&self) -> Option<Rc<User>> {
        self.mount.take()
    }

    /// Whether it is as large as its device.
    pub(crate) fn has_grown(&self) -> bool {
        let user = self.mount.borrow().clone().expect("a disk that is mounted");
        self.device.resized_by_hand.get() || user.sectors() == self.device.storage.sectors() as u64
    }

    pub(crate) fn is_in_use(&self) -> bool {
        self.users.get() != 0
    }

    pub(crate) fn await_users(&self) {
        await_that(|| !self.is_in_use());
    }

    pub(crate) fn is_overtaken(&self) -> bool {
        (self.writer).is_some_and(|writer| writer < self.device.rights.writer.get())
    }

    /// The server's cache is gone.
    pub(crate) fn look_for_loss(&self, mut sectors: Range<usize>) {
        let acknowledged = self.acknowledged.borrow();
        if !sectors.any(|n| self.device.visible(n) < acknowledged[n]) {
            return;
        }
        if self.is_protected {
            count("a power cut leaves writes only in their copies");
        } else if !self.lost.replace(true) {
            count("a power cut loses acknowledged writes");
        }
    }

    /// It has been unmapped without force.
    pub(crate) fn check_nothing_was_dropped(&self) {
        let device = self.device;
        let is_excused = device.may_lose.get() || device.may_stop.get() || device.claim_ended.get();
        for (n, due) in self.acknowledged.borrow().iter().enumerate() {
            let is_kept = device.durable(n) >= *due;
            assert!(
                is_kept || is_excused,
                "lost writes: an unmap drops write {due} to {n}"
            );
        }
    }

    /// If the disk is stopped for lost writes, ends that in one of the two ways that there are.
    pub(crate) fn accept_loss(&self) {
        if self.cause() != "lost-writes" {
            return;
        }
        let mount = self.withdraw();
        self.await_users();
        for (n, acknowledged) in self.acknowledged.borrow_mut().iter_mut().enumerate() {
            *acknowledged = self.device.durable(n).min(*acknowledged);
        }
        self.lost.set(false);
        count("a loss of writes is accepted");
        if one_in(2) {
            self.store("lost_writes", "0").expect("a loss is accepted");
        }
        drop(mount);
        self.mount();
    }

    /// Starts a program that uses the disk for a while.
    pub(crate) fn start_user(self: &Rc<Self>) {
        let (rounds, pause) = pick(&[(1, 0), (2, 0), (6, 0), (8, 3 * SECOND)]);
        self.start(rounds, pause, |this, user| {
            let jobs = 0..=sched::spread(16).max(below(4));
            let job = |_| Job {
                fails_fast: one_in(16),
                ..this.any_job(user)
            };
            jobs.map(job).collect()
        });
    }

    /// Starts programs that each write one place a few times.
    pub(crate) fn start_writers(self: &Rc<Self>) {
        for n in (0..3).filter(|_| self.writer.is_some()) {
            let sectors = 24 * n..24 * n + pick(&[8, 24]);
            self.start(3, 0, move |this, user| {
                let fits = sectors.len() <= user.max_sectors() && this.is_free(sectors.clone());
                Vec::from_iter(fits.then(|| this.write(sectors.clone(), false)))
            });
        }
    }

    /// Starts a program that goes round a mailbox with small requests, or fills the queue.
    pub(crate) fn start_flood(self: &Rc<Self>) {
        let writes = self.writer.is_some() && one_in(2);
        let (rounds, len, count) = pick(&[(10, 16, 8), (10, 16, 8), (2, 17, 44)]);
        self.start(rounds, 0, move |this, _| {
            let job = |start| match writes && this.is_free(start..start + len) {
                true => this.write(start..start + len, false),
                false => Job::read(start as u64, len),
            };
            (0..count).map(|n| job(128 + n % 8 * len)).collect()
        });
    }

    fn start(
        self: &Rc<Self>,
        rounds: usize,
        pause: u64,
        jobs: impl Fn(&Self, &User) -> Vec<Job> + 'static,
    ) {
        if self.users.get() == MAX_USERS {
            return;
        }
        self.users.set(self.users.get() + 1);
        let this = self.clone();
        sched::spawn(self.host, "user", move || {
            for _ in 0..rounds {
                let Some(user) = this.mount.borrow().clone() else {
                    break;
                };
                this.run(&user, jobs(&this, &user));
                sched::sleep(sched::spread(pause));
            }
            this.users.set(this.users.get() - 1);
        });
    }

    fn is_free(&self, sectors: Range<usize>) -> bool {
        !self.writing.borrow()[sectors].contains(&true)
    }

    fn any_job(&self, user: &User) -> Job {
        let len = pick(&[1, 8, 8, 8, 16, 17, 24, 64, 248]).min(user.max_sectors());
        let room = pick(&[32, SECTORS]).max(len) - len;
        let start = below(room as u64 + 1) as usize;
        let is_free = self.is_free(start..start + len);
        match below(8) {
            0 if self.writer.is_some() => Job::flush(),
            6 if self.writer.is_some() && one_in(3) => {
                let operation = pick(&[Operation::Discard, Operation::WriteZeroes]);
                Job::without_data(operation, SECTORS as u64, SPARE_SECTORS)
            }
            1..6 if self.writer.is_some() && is_free => self.write(start..start + len, one_in(5)),
            _ => Job::read(start as u64, len),
        }
    }

    fn write(&self, sectors: Range<usize>, fua: bool) -> Job {
        self.writing.borrow_mut()[sectors.clone()].fill(true);
        let serial = self.device.next_serial();
        let stamp = |sector: usize| Stamp {
            serial,
            writer: self.writer.expect("a disk that is writable"),
            machine: self.host.machine,
            device: self.device.number,
            sector: sector as u16,
        };
        let mut data = Vec::with_capacity(sectors.len() * SECTOR);
        (sectors.clone()).for_each(|n| data.extend_from_slice(&stamp(n).bytes()));
        Job::write(sectors.start as u64, data, fua)
    }

    /// Whether a read and a write succeed, once the disk's other users have ended.
    pub(crate) fn probe(&self) -> bool {
        let user = self.withdraw().expect("a disk that is mounted");
        self.await_users();
        let write = self.writer.map(|_| self.write(0..8, true));
        let failed = self.run(&user, write.into_iter().chain([Job::read(8, 8)]).collect());
        self.mount.replace(Some(user));
        failed == 0
    }

    /// Whether a flush succeeds, on a disk that has no other user.
    pub(crate) fn can_flush(&self) -> bool {
        let user = self.withdraw().expect("a disk that is mounted");
        self.await_users();
        let failed = self.run(&user, Vec::from_iter(self.writer.map(|_| Job::flush())));
        self.mount.replace(Some(user));
        failed == 0
    }

    /// Writes, flushes and reads all of a disk that has no other user. All of that must succeed.
    pub(crate) fn verify(&self) {
        let user = self.withdraw().expect("a disk that is mounted");
        self.await_users();
        let step = user.max_sectors();
        let read = |n: usize| Job::read(n as u64, step.min(SECTORS - n));
        let mut failed = self.run(&user, (0..SECTORS).step_by(step).map(read).collect());
        if self.writer.is_some() {
            for job in [self.write(8..8 + step, false), Job::flush(), read(8)] {
                failed += self.run(&user, vec![job]);
            }
        }
        assert!(failed == 0, "no recovery: I/O fails on a disk that runs");
        count("a disk is verified at the end");
        self.mount.replace(Some(user));
    }

    /// Returns how many have failed.
    fn run(&self, user: &User, mut jobs: Vec<Job>) -> usize {
        let before = Before {
            acknowledged: self.acknowledged.borrow().clone(),
            lost: self.lost.get(),
            overtaken: self.is_overtaken(),
            server: sched::running(SERVER),
        };
        jobs.iter().for_each(|job| note!("{}", self.describe(job)));
        let mut failed = 0;
        user.run(&mut jobs, one_in(2), |_, job, result| {
            note!("{}: {result:?}", self.describe(job));
            if job.operation == Operation::Write {
                self.writing.borrow_mut()[sectors_of(job)].fill(false);
            }
            if result.is_ok() {
                return self.check(user, job, &before);
            }
            count_silently("requests that fail");
            failed += 1;
            assert!(
                self.device.may_fail.get() || job.fails_fast,
                "needless error: {}: {result:?}",
                self.describe(job)
            );
        });
        failed
    }

    /// Checks a job that has succeeded.
    fn check(&self, user: &User, job: &Job, before: &Before) {
        let (device, sectors) = (self.device, sectors_of(job));
        let what = || self.describe(job);
        let was_sent = job.operation != Operation::Flush || user.has_write_cache();
        assert!(
            !(was_sent && before.lost),
            "lost writes: {} succeeds after a loss",
            what()
        );
        // A writer that a rule has made read-only reads on, like any other reader.
        let as_writer = job.operation == Operation::Write || !device.demoted.get();
        assert!(
            !(was_sent && as_writer && before.overtaken),
            "two writers: {} succeeds after another has had the device",
            what()
        );
        count_silently("requests that succeed");
        match job.operation {
            Operation::Read => {
                for (n, bytes) in sectors.zip(job.data.chunks(SECTOR)) {
                    let (stamp, due) = (Stamp::of(bytes, device.number, n), before.acknowledged[n]);
                    assert!(
                        stamp.serial >= due,
                        "old data: {} gets {stamp:?}, not write {due}",
                        what()
                    );
                }
            }
            Operation::Write => {
                let serial = Stamp::of(&job.data[..SECTOR], device.number, sectors.start).serial;
                let durable = job.fua || !user.has_write_cache();
                let was_cut = !before.server.is_some_and(sched::is_up);
                for n in sectors.clone() {
                    let kept = match durable {
                        true => device.durable(n) >= serial,
                        false => device.visible(n) >= serial || was_cut,
                    };
                    assert!(
                        kept,
                        "false acknowledgement: {} has not reached {n}",
                        what()
                    );
                    device.promise(n, if durable { serial } else { 0 });
                }
                self.acknowledged.borrow_mut()[sectors.clone()].fill(serial);
                self.look_for_loss(sectors);
            }
            Operation::Flush => {
                for (n, due) in before.acknowledged.iter().enumerate() {
                    assert!(
                        device.durable(n) >= *due,
                        "false acknowledgement: after {}, write {due} to {n} is not durable",
                        what()
                    );
                    device.promise(n, *due);
                }
            }
            _ => count_silently("a range is discarded or zeroed"),
        }
    }

    fn describe(&self, job: &Job) -> String {
        let (disk, sectors) = (
            format!("{}@{}", self.device.name, self.session),
            sectors_of(job),
        );
        match job.operation {
            Operation::Read => format!("{disk} read {sectors:?}"),
            Operation::Write => {
                let stamp = Stamp::of(&job.data[..SECTOR], self.device.number, sectors.start);
                let fua = if job.fua { " FUA" } else { "" };
                format!("{disk} write {} to {sectors:?}{fua}", stamp.serial)
            }
            Operation::Flush => format!("{disk} flush"),
            _ => format!("{disk} discard or zero {sectors:?}"),
        }
    }
}
