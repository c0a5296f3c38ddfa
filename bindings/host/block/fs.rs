// SPDX-License-Identifier: GPL-2.0

//! Each machine's files. Every directory exists, but for `/nowhere`.

use crate::storage::{Storage, SECTOR};
use core::{
    cell::{Cell, RefCell},
    ops::Range,
};
use kernel::{
    prelude::*,
    sched::{self, MS},
    trace::count,
};
use std::collections::BTreeMap;

#[derive(Default)]
struct Content {
    visible: Vec<u8>,
    /// `None` until the file is first synced.
    durable: Option<Vec<u8>>,
    unsynced: Vec<Range<usize>>,
}

type Place = (u8, Vec<u8>);

thread_local! {
    static FILES: RefCell<BTreeMap<Place, Content>> = const { RefCell::new(BTreeMap::new()) };
    static FULL_UNTIL: Cell<u64> = const { Cell::new(0) };
    static SYNC_TIME: Cell<u64> = const { Cell::new(50 * MS) };
}

/// Sets the longest that a sync takes.
pub fn set_sync_time(span: u64) {
    SYNC_TIME.set(span);
}

/// Has every write to a file fail for `span`.
pub fn refuse_writes(span: u64) {
    FULL_UNTIL.set(sched::now() + span);
}

/// Lets `f` change, make or remove one of the present machine's files, for good.
pub fn edit(path: &str, f: impl FnOnce(&mut Option<Vec<u8>>)) {
    let place = (sched::host().machine, path.into());
    FILES.with_borrow_mut(|files| {
        let mut content = files.remove(&place).map(|file| file.visible);
        f(&mut content);
        let (durable, unsynced) = (content.clone(), Vec::new());
        files.extend(content.map(|visible| {
            (
                place,
                Content {
                    visible,
                    durable,
                    unsynced,
                },
            )
        }));
    });
}

/// Leaves of each sector that was not synced the old content or the new. Returns whether some
/// file has become a mixture.
pub fn cut_power(machine: u8) -> bool {
    let mut torn = false;
    FILES.with_borrow_mut(|files| {
        files.retain(|place, file| place.0 != machine || file.durable.is_some());
        for (_, file) in files.iter_mut().filter(|(place, _)| place.0 == machine) {
            let old = file.durable.take().unwrap_or_default();
            let mut left = old.clone();
            if sched::one_in(2) {
                left.resize(file.visible.len(), 0);
                let sectors = left.chunks_mut(SECTOR).zip(file.visible.chunks(SECTOR));
                for (left, new) in sectors.filter(|_| sched::one_in(2)) {
                    left.copy_from_slice(new);
                }
            }
            torn |= left != old && left != file.visible;
            (file.visible, file.durable) = (left.clone(), Some(left));
            file.unsynced.clear();
        }
    });
    torn
}

#[derive(Clone, Copy)]
pub enum Purpose {
    Read,
    Write,
    Create,
}

#[derive(Clone, Copy)]
pub struct Status {
    pub is_block_device: bool,
    pub inode: u64,
    pub birth: Option<(i64, i64)>,
}

impl Status {
    pub fn of(path: &CStr) -> Result<Self> {
        let is_block_device = Storage::at(path).is_ok();
        let is_directory = path.to_bytes().ends_with(b"/") && path != c"/nowhere/";
        if !is_block_device && !is_directory {
            File::open(path, Purpose::Read)?;
        }
        Ok(Self {
            is_block_device,
            inode: 0,
            birth: None,
        })
    }
}

pub struct File(Place);

impl File {
    pub fn open(path: &CStr, purpose: Purpose) -> Result<Self> {
        kernel::alloc::attempt()?;
        let place = (sched::host().machine, path.to_bytes().to_vec());
        FILES.with_borrow_mut(|files| {
            match (purpose, files.contains_key(&place)) {
                (Purpose::Read | Purpose::Write, false) => return Err(ENOENT),
                (Purpose::Create, true) => return Err(EEXIST),
                _ => files.entry(place.clone()).or_default(),
            };
            Ok(Self(place))
        })
    }

    fn with<R>(&self, f: impl FnOnce(&mut Content) -> R) -> R {
        sched::might_sleep();
        sched::point();
        FILES.with_borrow_mut(|files| f(files.get_mut(&self.0).expect("an open file stays")))
    }

    pub fn read_at<'a>(&self, offset: u64, buffer: &'a mut [u8]) -> Result<&'a [u8]> {
        Ok(self.with(|file| fill(buffer, file.visible.get(offset as usize..).unwrap_or(&[]))))
    }

    pub fn write_at(&self, offset: u64, bytes: &[u8]) -> Result {
        if sched::now() < FULL_UNTIL.get() {
            count("a write to a file fails");
            return Err(ENOSPC);
        }
        let range = offset as usize..offset as usize + bytes.len();
        self.with(|file| {
            file.visible.resize(range.end.max(file.visible.len()), 0);
            file.visible[range.clone()].copy_from_slice(bytes);
            file.unsynced.push(range);
        });
        Ok(())
    }

    pub fn sync(&self) -> Result {
        sched::sleep(sched::spread(SYNC_TIME.get()));
        self.with(|file| {
            let durable = file.durable.get_or_insert_default();
            durable.resize(file.visible.len(), 0);
            for range in file.unsynced.drain(..) {
                durable[range.clone()].copy_from_slice(&file.visible[range]);
            }
        });
        Ok(())
    }
}

pub fn read_attribute<'a>(path: &CStr, buffer: &'a mut [u8]) -> Result<&'a [u8]> {
    if path == c"/proc/sys/kernel/random/boot_id" {
        let id = format!("{:08x}-0000-4000-8000-000000000000", sched::host().boot);
        return Ok(fill(buffer, id.as_bytes()));
    }
    let file = File::open(path, Purpose::Read)?;
    Ok(file.read_at(0, buffer)?.trim_ascii())
}

/// Copies as much of `bytes` as fits.
pub(crate) fn fill<'a>(buffer: &'a mut [u8], bytes: &[u8]) -> &'a [u8] {
    let len = buffer.len().min(bytes.len());
    buffer[..len].copy_from_slice(&bytes[..len]);
    &buffer[..len]
}
