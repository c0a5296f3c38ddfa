// SPDX-License-Identifier: GPL-2.0

//! A program that keeps writing, and checks what it reads back.

use super::{
    disk::Disk,
    time::{background, wait_for, Background},
};
use block::{
    mq::Job,
    storage::{Storage, SECTOR},
    Operation,
};
use kernel::{error::Result, sched::MS};
use std::{cell::Cell, rc::Rc};

/// Starts and lengths, which take each way of the protocol.
const PLACES: [(u64, usize); 4] = [(64, 8), (72, 8), (96, 32), (128, 64)];

/// Starts a program that submits `count` of these at once. Its result is how many have failed.
pub(crate) fn flood(
    disk: Disk,
    count: usize,
    job: impl Fn() -> Job + 'static,
) -> Background<usize> {
    let user = disk.open(job().operation != Operation::Read).unwrap();
    background(move || {
        let (mut jobs, mut failed) = (Vec::from_iter((0..count).map(|_| job())), 0);
        user.run(&mut jobs, false, |_, _, result| {
            failed += usize::from(result.is_err())
        });
        failed
    })
}

pub(crate) struct Load {
    /// `None` stops it.
    rounds: Rc<Cell<Option<u64>>>,
    job: Background<Result>,
}

impl Load {
    /// Makes `device` slow, so that requests are always in flight.
    pub(crate) fn start(disk: Disk, device: &Storage) -> Self {
        device.delay.set(100 * MS);
        let (rounds, user) = (Rc::new(Cell::new(Some(0))), disk.open(true).unwrap());
        let count = rounds.clone();
        let job = background(move || {
            while let Some(round) = count.get() {
                let data = |start, len| vec![(round * 5 + start / 8) as u8; len * SECTOR];
                let mut writes = PLACES.map(|(at, len)| Job::write(at, data(at, len), false));
                let mut reads = PLACES.map(|(at, len)| Job::read(at, len));
                for jobs in [&mut writes, &mut reads] {
                    let mut outcome = Ok(());
                    user.run(jobs, false, |_, _, result| outcome = outcome.and(result));
                    outcome?;
                }
                let is_same = |(read, write): (&Job, &Job)| read.data == write.data;
                assert!(reads.iter().zip(&writes).all(is_same), "wrong data");
                count.set(count.get().map(|rounds| rounds + 1));
            }
            Ok(())
        });
        let this = Self { rounds, job };
        this.flows();
        this
    }

    #[track_caller]
    pub(crate) fn flows(&self) {
        let before = self.rounds.get().unwrap();
        wait_for(90, || self.rounds.get() >= Some(before + 2));
    }

    /// Ends it. It must have met no error.
    #[track_caller]
    pub(crate) fn stop(self) {
        self.rounds.set(None);
        assert_eq!(self.job.wait(), Ok(()));
    }

    #[track_caller]
    pub(crate) fn fails(self) {
        assert!(self.job.wait().is_err());
    }
}
