// SPDX-License-Identifier: GPL-2.0

//! The first and the last MiB of a device, and what each of their sectors should hold.
//!
//! The selftest writes nowhere else, and so overwrites only what it has seen to be nobody's.

use std::{
    fs::File,
    hash::{BuildHasher, RandomState},
    io::{Seek, SeekFrom},
    os::unix::fs::{FileExt, FileTypeExt, OpenOptionsExt},
    path::Path,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::Instant,
};

use super::mark::{self, Content, SECTOR};
use crate::error::{bail, Error, Result};

/// The length of each end. A position counts through the first, and then through the last.
pub const END: usize = 1 << 20;

/// Stands for a sector that this run has not written.
const UNKNOWN: u32 = 0;

pub struct Scratch {
    file: File,
    size: u64,
    pub block: usize,
    deadline: Instant,
    stamps: Vec<AtomicU32>,
    next_stamp: AtomicU32,
}

/// One request.
#[derive(Clone, Copy)]
pub struct Extent {
    pub position: usize,
    pub len: usize,
    /// How far into a page its memory begins.
    pub skew: usize,
}

const ENDS: [Extent; 2] = [Extent::new(0, END), Extent::new(END, END)];

impl Extent {
    pub const fn new(position: usize, len: usize) -> Self {
        let skew = 0;
        Self {
            position,
            len,
            skew,
        }
    }

    fn with_buffer(self, work: impl FnOnce(&mut [u8]) -> Result) -> Result {
        let page = rustix::param::page_size();
        let mut memory = vec![0; page + self.skew + self.len];
        let start = memory.as_ptr().align_offset(page) + self.skew;
        work(&mut memory[start..start + self.len])
    }
}

impl Scratch {
    /// Fails unless each sector of both ends is zeros or a mark.
    pub fn open(node: &Path, writes: bool, block: usize, deadline: Instant) -> Result<Self> {
        let flags = match node.metadata()?.file_type().is_block_device() {
            true => libc::O_DIRECT | libc::O_EXCL,
            false => 0,
        };
        let mut options = File::options();
        let mut file = (options.read(true).write(writes).custom_flags(flags)).open(node)?;
        let size = file.seek(SeekFrom::End(0))?;
        if size < 2 * END as u64 {
            bail!("it is smaller than 2 MiB");
        }
        // A mark of an earlier run must not pass for one of this.
        let first_stamp = RandomState::new().hash_one(()) as u32 / 2 + 1;
        let this = Self {
            file,
            size,
            block,
            deadline,
            stamps: (0..2 * END / SECTOR).map(|_| UNKNOWN.into()).collect(),
            next_stamp: first_stamp.into(),
        };
        for end in ENDS {
            this.read(end, |_, offset, content| match content {
                Content::Zeros | Content::Mark { .. } => Ok(()),
                Content::OtherVersion(version) => {
                    bail!("another rnbdctl has left a mark of version {version}; zero it to go on")
                }
                Content::Data => bail!("it holds data at byte {offset}, so it is left as it is"),
            })?;
        }
        Ok(this)
    }

    fn offset(&self, position: usize) -> u64 {
        match position < END {
            true => position as u64,
            false => self.size - (2 * END - position) as u64,
        }
    }

    /// Where on the device `extent` begins, if it may be sent.
    fn locate(&self, extent: Extent) -> Result<u64> {
        assert!(extent.position < 2 * END && extent.position % END + extent.len <= END);
        if Instant::now() > self.deadline {
            bail!("the time is up, so the link or the device is very slow");
        }
        Ok(self.offset(extent.position))
    }

    /// Gives `judge` the number, the offset and the content of each sector.
    fn read(&self, extent: Extent, judge: impl Fn(usize, u64, Content) -> Result) -> Result {
        let (offset, len) = (self.locate(extent)?, extent.len);
        extent.with_buffer(|buffer| {
            let failed = |why| Error::new(format!("a read of {len} bytes at {offset}: {why}"));
            self.file.read_exact_at(buffer, offset).map_err(failed)?;
            for (n, sector) in buffer.chunks(SECTOR).enumerate() {
                let offset = offset + (n * SECTOR) as u64;
                judge(extent.position / SECTOR + n, offset, mark::classify(sector))?;
            }
            Ok(())
        })
    }

    fn put(&self, buffer: &[u8], offset: u64) -> Result {
        let len = buffer.len();
        let failed = |why| Error::new(format!("a write of {len} bytes at {offset}: {why}"));
        self.file.write_all_at(buffer, offset).map_err(failed)
    }

    /// No other request for these sectors may be under way.
    pub fn write(&self, extent: Extent) -> Result {
        let (offset, stamp) = (self.locate(extent)?, self.next_stamp.fetch_add(1, Relaxed));
        extent.with_buffer(|buffer| {
            for (n, sector) in buffer.chunks_mut(SECTOR).enumerate() {
                mark::fill(sector, stamp, offset + (n * SECTOR) as u64);
                self.stamps[extent.position / SECTOR + n].store(stamp, Relaxed);
            }
            self.put(buffer, offset)
        })
    }

    pub fn verify(&self, extent: Extent) -> Result {
        self.read(extent, |sector, own, content| {
            let wanted = self.stamps[sector].load(Relaxed);
            let found = match content {
                Content::Zeros | Content::Mark { .. } if wanted == UNKNOWN => return Ok(()),
                Content::Mark { offset, .. } if offset != own => {
                    format!("the data of byte {offset}")
                }
                Content::Mark { stamp, .. } if stamp == wanted => return Ok(()),
                Content::Mark { .. } => "the data of another write".into(),
                Content::Zeros => "zeros".into(),
                Content::OtherVersion(_) | Content::Data => "bytes that were never written".into(),
            };
            let len = extent.len;
            bail!("wrong data: a read of {len} bytes has found {found} at byte {own}")
        })
    }

    /// This also finds a write that has landed in a second place.
    pub fn verify_all(&self) -> Result {
        ENDS.into_iter().try_for_each(|end| self.verify(end))
    }

    pub fn flush(&self) -> Result {
        (self.file.sync_data()).map_err(|why| Error::new(why).context("a flush"))
    }

    pub fn wipe(&self) -> Result {
        for end in ENDS {
            end.with_buffer(|zeros| self.put(zeros, self.offset(end.position)))?;
        }
        self.flush()
    }
}

#[cfg(test)]
mod tests {
    use std::{fs, time::Duration};

    use tempfile::NamedTempFile;

    use super::*;

    const SIZE: u64 = 3 << 20;

    fn device() -> NamedTempFile {
        let file = NamedTempFile::new().unwrap();
        file.as_file().set_len(SIZE).unwrap();
        file
    }

    fn open(device: &NamedTempFile) -> Result<Scratch> {
        let deadline = Instant::now() + Duration::from_secs(3600);
        Scratch::open(device.path(), true, SECTOR, deadline)
    }

    fn refusal(device: &NamedTempFile) -> String {
        open(device).err().expect("it was taken").to_string()
    }

    #[test]
    fn one_foreign_byte_at_either_end_refuses_a_device() {
        for (at, is_marked) in [0, END as u64 - 1, SIZE - END as u64, SIZE - 1]
            .into_iter()
            .flat_map(|at| [(at, false), (at, true)])
        {
            let (device, mut byte) = (device(), [0]);
            let scratch = open(&device).unwrap();
            (ENDS.iter().filter(|_| is_marked)).for_each(|end| scratch.write(*end).unwrap());
            device.as_file().read_exact_at(&mut byte, at).unwrap();
            device.as_file().write_all_at(&[!byte[0]], at).unwrap();
            assert!(refusal(&device).contains(&format!("data at byte {},", at & !511)));
        }
    }

    #[test]
    fn a_run_that_was_cut_short_can_be_repeated_and_spares_the_middle() {
        let device = device();
        let middle = vec![7; END];
        (device.as_file().write_all_at(&middle, END as u64)).unwrap();
        let before = fs::read(&device).unwrap();
        open(&device)
            .unwrap()
            .write(Extent::new(512, 1024))
            .unwrap();
        let again = open(&device).unwrap();
        ENDS.iter().for_each(|end| again.write(*end).unwrap());
        again.verify_all().unwrap();
        again.wipe().unwrap();
        assert!(fs::read(&device).unwrap() == before);
    }

    #[test]
    fn a_small_device_and_a_later_mark_are_refused() {
        let device = device();
        (device.as_file().write_all_at(b"rnbdctl-selftest\x02", 0)).unwrap();
        assert!(refusal(&device).contains("version 2"));
        device.as_file().set_len(2 * END as u64 - 512).unwrap();
        assert!(refusal(&device).contains("smaller"));
    }

    #[test]
    fn lost_misplaced_and_damaged_writes_are_told_apart() {
        let (device, extent) = (device(), Extent::new(0, 1024));
        let scratch = open(&device).unwrap();
        scratch.write(extent).unwrap();
        let old = fs::read(&device).unwrap();
        scratch.write(extent).unwrap();
        let new = fs::read(&device).unwrap();
        for (sector, words) in [
            (&old[..512], "another write"),
            (&new[512..1024], "the data of byte 512"),
            (&[0; 512][..], "zeros"),
            (&[&new[..256], &old[256..512]].concat(), "never written"),
        ] {
            device.as_file().write_all_at(sector, 0).unwrap();
            let error = scratch.verify_all().unwrap_err().to_string();
            assert!(error.contains(words), "{error}");
        }
    }
}
