// SPDX-License-Identifier: GPL-2.0

//! A read-only file that may be longer than a page.

use core::fmt;

use kernel::{
    error::from_result,
    prelude::*,
    sync::{new_mutex, Arc, Mutex},
    types::Opaque,
};

use crate::{sys, thread::without_io};

/// How many open files are told apart. More than that may have to start again.
const MAX_READERS: usize = 64;

/// What a listing reads as. `write!` and `writeln!` append to it.
#[derive(Default, PartialEq)]
pub struct Lines(KVVec<u8>);

impl Lines {
    /// Appends all of `other`.
    pub fn append(&mut self, other: &Self) -> Result {
        Ok(self.0.extend_from_slice(&other.0, GFP_KERNEL)?)
    }

    /// Appends formatted text. This is what `write!` calls.
    pub fn write_fmt(&mut self, args: fmt::Arguments<'_>) -> Result {
        fmt::write(self, args).map_err(|_| ENOMEM)
    }
}

impl fmt::Write for Lines {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        (self.0.extend_from_slice(text.as_bytes(), GFP_KERNEL)).map_err(|_| fmt::Error)
    }
}

/// Makes the text of a listing.
pub(super) type Show = dyn Fn(&mut Lines) -> Result + Send + Sync;

/// sysfs reads a page at a time, so the text is made for the first page and kept for the others.
#[derive(Default)]
struct Snapshot {
    lines: Lines,
    /// The addresses of the open files that have read the first page of this very text.
    readers: KVec<usize>,
}

#[pin_data]
#[repr(C)]
pub(super) struct Listing {
    #[pin]
    raw: Opaque<sys::bin_attribute>,
    show: Arc<Show>,
    #[pin]
    snapshot: Mutex<Snapshot>,
}

impl Listing {
    pub(super) fn new(name: &'static CStr, show: Arc<Show>) -> Result<Pin<KBox<Self>>> {
        let mut raw = sys::bin_attribute {
            read: Some(read),
            ..Default::default()
        };
        raw.attr.name = name.as_char_ptr();
        raw.attr.mode = 0o444;
        #[cfg(CONFIG_DEBUG_LOCK_ALLOC)]
        {
            raw.attr.key = kernel::static_lock_class!().as_ptr();
        }
        let listing = pin_init!(Self {
            raw: Opaque::new(raw),
            show,
            snapshot <- new_mutex!(Snapshot::default()),
        });
        KBox::pin_init(listing, GFP_KERNEL)
    }

    /// A pointer to the attribute that [`read`] may turn back into one to the listing.
    pub(super) fn as_raw(&self) -> *const sys::bin_attribute {
        core::ptr::from_ref(self).cast()
    }

    fn refresh(&self, snapshot: &mut Snapshot, reader: usize) -> Result {
        let mut lines = Lines::default();
        (self.show)(&mut lines)?;
        if lines != snapshot.lines {
            snapshot.readers.clear();
            snapshot.lines = lines;
        }
        snapshot.readers.retain(|other| *other != reader);
        if snapshot.readers.len() == MAX_READERS {
            snapshot.readers.remove(0)?;
        }
        Ok(snapshot.readers.push(reader, GFP_KERNEL)?)
    }
}

/// # Safety
///
/// Only for sysfs to call: `attr` is from [`Listing::as_raw`] and has an active reference, and
/// `buffer` is writable for `len` bytes.
unsafe extern "C" fn read(
    file: *mut sys::file,
    _kobj: *mut sys::kobject,
    attr: *const sys::bin_attribute,
    buffer: *mut c_char,
    offset: sys::loff_t,
    len: usize,
) -> isize {
    from_result(|| {
        // SAFETY: A listing is dropped only after its removal, which waits for the reference.
        let listing = unsafe { &*attr.cast::<Listing>() };
        let mut snapshot = listing.snapshot.lock();
        if offset == 0 {
            // `show` takes its owner's locks, which reclaim must not wait behind.
            without_io(|| listing.refresh(&mut snapshot, file.addr()))?;
        } else if !snapshot.readers.contains(&file.addr()) {
            return Err(EAGAIN);
        }
        let rest = snapshot.lines.0.get(usize::try_from(offset)?..);
        let rest = rest.unwrap_or_default();
        let len = len.min(rest.len());
        // SAFETY: Both are valid for `len` bytes, and the caller's buffer is not the snapshot.
        unsafe { buffer.copy_from_nonoverlapping(rest.as_ptr(), len) };
        Ok(isize::try_from(len)?)
    })
}
