// SPDX-License-Identifier: GPL-2.0

//! An open that overlaps another one of the same device.
//!
//! The server reads a device's label before it chooses the id, and without a lock. A FIFO in
//! place of the label holds an open at that point.

use crate::{
    as_client::{case, HOLLOW, SCRATCH},
    client::{
        Client,
        Transfer::{Read, Write},
        Wire::Plain,
    },
    disk::Disk,
    expect, wait_until,
    wire::{self, Fields as _, READ},
    Result, Runner,
};
use libc::ENOMEM;
use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::Command,
};

const LABEL: &str = "/sys/block/scratch/wwid";
const EXPORT: &str = "/sys/class/rnbd-server/ctl/devices/scratch";

/// The directories in `/proc` of the kernel's threads that wait on a pipe.
fn readers() -> Vec<PathBuf> {
    let tasks = fs::read_dir("/proc").into_iter().flatten().flatten();
    let reads = |task: &PathBuf| {
        let file = |name| fs::read_to_string(task.join(name));
        file("cmdline").is_ok_and(|line| line.is_empty())
            && file("wchan").is_ok_and(|place| place.contains("pipe_read"))
    };
    tasks.map(|task| task.path()).filter(reads).collect()
}

/// An open of [`SCRATCH`] that waits for the label.
struct Held {
    /// Both its connection and its chunk.
    id: usize,
    thread: PathBuf,
    writer: File,
}

impl Held {
    fn open(client: &mut Client, id: usize) -> Result<Self> {
        ensure!(
            Command::new("mkfifo").arg(LABEL).status()?.success(),
            "no FIFO"
        );
        let writer = File::options().read(true).write(true).open(LABEL)?;
        let (earlier, mut thread) = (readers(), None);
        client.request(id, id, &wire::open(SCRATCH, true), Read(56))?;
        let waited = wait_until("the open to read the label", || {
            thread = readers().into_iter().find(|task| !earlier.contains(task));
            thread.is_some()
        });
        fs::remove_file(LABEL)?;
        waited?;
        let thread = thread.ok_or("no reader")?;
        Ok(Self { id, thread, writer })
    }

    /// Lets it go on, and returns the device's id.
    fn finish(self, client: &mut Client) -> Result<u32> {
        drop(self.writer);
        let (errno, reply) = client.reply(self.id, Read(56))?;
        expect("errno of the open", errno, 0)?;
        Ok(reply.field(4, 4) as u32)
    }

    /// Lets it go on, and fails its next allocation.
    fn fail(self, client: &mut Client) -> Result {
        fs::write(self.thread.join("fail-nth"), "1")?;
        drop(self.writer);
        let (errno, _) = client.reply(self.id, Read(56))?;
        expect("errno of the open", errno, ENOMEM)
    }
}

pub fn opens(runner: &mut Runner) {
    case(runner, "the first open fails after the second", || {
        Disk::open(SCRATCH)?.fill(0, 4096, 0x22)?;
        let mut client = Client::ready(Plain)?;
        let first = Held::open(&mut client, 1)?;
        let id = client.open(SCRATCH, true)?;
        first.fail(&mut client)?;
        ensure!(client.open(HOLLOW, false)? != id, "two devices got one id");
        let reply = client.call(1, 1, &wire::io(id, READ, 0, 4096), Read(4096))?;
        ensure!(reply == (0, vec![0x22; 4096]), "the id has lost its device");
        Ok(())
    });
    case(runner, "both opens fail", || {
        let mut client = Client::ready(Plain)?;
        let (first, second) = (Held::open(&mut client, 0)?, Held::open(&mut client, 1)?);
        first.fail(&mut client)?;
        second.fail(&mut client)?;
        ensure!(!Path::new(EXPORT).exists(), "the device is still open");
        Ok(())
    });
    case(runner, "both opens succeed", || {
        let mut client = Client::ready(Plain)?;
        let (first, second) = (Held::open(&mut client, 0)?, Held::open(&mut client, 1)?);
        let id = second.finish(&mut client)?;
        expect("the id of the other", first.finish(&mut client)?, id)?;
        client.call(0, 0, &wire::close(id), Write(&[]))?;
        ensure!(!Path::new(EXPORT).exists(), "the device is still open");
        Ok(())
    });
}
