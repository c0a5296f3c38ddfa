// SPDX-License-Identifier: GPL-2.0

//! I/O through block devices, and the good client that must notice nothing.

use crate::{wait_until, Result};
use std::{
    fs::File,
    io,
    os::unix::fs::{FileExt, OpenOptionsExt},
    sync::{
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
        Arc,
    },
    thread::{self, JoinHandle},
    time::Duration,
};

const PAGE: usize = 4096;

/// A block device, without its cache.
pub struct Disk(File);

impl Disk {
    pub fn open(path: &str) -> io::Result<Self> {
        let mut options = File::options();
        options.read(true).write(true).custom_flags(libc::O_DIRECT);
        options.open(path).map(Self)
    }

    pub fn read(&self, at: u64, len: usize) -> io::Result<Vec<u8>> {
        aligned(len, 0, |buffer| {
            self.0.read_exact_at(buffer, at).map(|()| buffer.to_vec())
        })
    }

    pub fn fill(&self, at: u64, len: usize, byte: u8) -> io::Result<()> {
        aligned(len, byte, |buffer| self.0.write_all_at(buffer, at))
    }
}

fn aligned<T>(len: usize, byte: u8, with: impl FnOnce(&mut [u8]) -> T) -> T {
    let mut room = vec![byte; len + PAGE];
    let start = room.as_ptr().align_offset(PAGE);
    with(&mut room[start..start + len])
}

/// Writes to a disk and reads it back, all the time.
pub struct Witness {
    rounds: Arc<AtomicUsize>,
    stop: Arc<AtomicBool>,
    thread: JoinHandle<Result>,
}

impl Witness {
    pub fn start(path: &str) -> Result<Self> {
        let disk = Disk::open(path)?;
        let (rounds, stop) = <(Arc<AtomicUsize>, Arc<AtomicBool>)>::default();
        let (counter, stopped) = (rounds.clone(), stop.clone());
        let thread = thread::spawn(move || {
            while !stopped.load(Relaxed) {
                let round = counter.load(Relaxed);
                // One size goes by mail, the other through a chunk.
                let len = [PAGE, 3 * PAGE][round % 2];
                let (at, byte) = ((round % 7 * 4 * PAGE) as u64, 1 + (round % 255) as u8);
                disk.fill(at, len, byte)?;
                ensure!(
                    disk.read(at, len)? == vec![byte; len],
                    "the good client read wrong data"
                );
                counter.fetch_add(1, Relaxed);
                thread::sleep(Duration::from_millis(10));
            }
            Ok(())
        });
        Ok(Self {
            rounds,
            stop,
            thread,
        })
    }

    /// Waits for one more round to succeed.
    pub fn goes_on(&self) -> Result {
        let before = self.rounds.load(Relaxed);
        wait_until("the good client", || {
            self.rounds.load(Relaxed) > before || self.thread.is_finished()
        })?;
        ensure!(!self.thread.is_finished(), "the good client has failed");
        Ok(())
    }

    /// Returns how many rounds there were.
    pub fn stop(self) -> Result<usize> {
        self.stop.store(true, Relaxed);
        self.thread
            .join()
            .map_err(|_| "the good client panicked")??;
        Ok(self.rounds.load(Relaxed))
    }
}
