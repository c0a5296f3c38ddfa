// SPDX-License-Identifier: GPL-2.0

//! Directories and links.

use core::ptr;

use kernel::{
    error::to_result,
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc,
    },
};

use super::{
    attr::{self, Attr, Handlers},
    claim::Claim,
    files::{Files, Host},
    listing::{Lines, Listing, Show},
    name::Name,
};
use crate::{sys, thread::without_io};

kernel::sync::global_lock! {
    /// Makes looking for a name and adding it one step, and keeps a link's removal apart from its
    /// directory's. Stores take it, so it is never held while waiting for a file.
    // SAFETY: `init` runs before anything else here.
    unsafe(uninit) static ENTRIES: Mutex<()> = ();
}

/// # Safety
///
/// Must be called once, before anything else in this module.
pub(crate) unsafe fn init() {
    // SAFETY: By this function's requirements.
    unsafe { ENTRIES.init() };
}

/// # Invariants
///
/// The pointer is a counted reference.
struct Kobject(*mut sys::kobject);

impl Clone for Kobject {
    fn clone(&self) -> Self {
        // SAFETY: We hold a reference.
        Self(unsafe { sys::kobject_get(self.0) })
    }
}

impl Drop for Kobject {
    fn drop(&mut self) {
        // SAFETY: The reference is ours.
        unsafe { sys::kobject_put(self.0) };
    }
}

/// What a directory of our own has.
struct Owned {
    files: Files,
    /// They leave sysfs with the directory, and are freed after it.
    listings: KVec<Pin<KBox<Listing>>>,
    /// Set, under `ENTRIES`, before the directory is removed.
    leaving: Arc<Atomic<bool>>,
    /// Present if the kobject is that of a class device.
    claim: Option<Claim>,
}

/// A directory.
///
/// Dropping it removes it with everything below, and waits for the calls that are running in
/// those files, except detached stores.
///
/// # Invariants
///
/// If `owned` is present, only `drop` deletes `kobj`.
pub struct Dir {
    kobj: Kobject,
    owner: &'static ThisModule,
    owned: Option<Owned>,
}

// SAFETY: A kobject belongs to no task, and the data of the files is `Send` and `Sync`.
unsafe impl Send for Dir {}
// SAFETY: sysfs and `ENTRIES` lock what the methods change.
unsafe impl Sync for Dir {}

impl Dir {
    /// Makes a handle on another's directory, such as a disk's, which dropping does not remove.
    ///
    /// `owner` is the module whose code the files below it will run.
    ///
    /// # Safety
    ///
    /// `kobj` must be a live kobject. It must not be deleted at the same time as an entry is
    /// added to it through the handle, or as a [`Link`] in it is dropped. It may be deleted at any
    /// time if it is only the target of links.
    pub unsafe fn borrow(kobj: *mut sys::kobject, owner: &'static ThisModule) -> Self {
        Self {
            // SAFETY: By this function's requirements.
            kobj: Kobject(unsafe { sys::kobject_get(kobj) }),
            owner,
            owned: None,
        }
    }

    /// # Safety
    ///
    /// `create` must hand over the first reference to a registered device whose groups are `files`.
    pub(super) unsafe fn for_device(
        create: impl FnOnce() -> Result<*mut sys::device>,
        files: Files,
        claim: Claim,
        owner: &'static ThisModule,
    ) -> Result<Self> {
        let leaving = Arc::new(Atomic::new(false), GFP_KERNEL)?;
        let device = create()?;
        Ok(Self {
            // SAFETY: The device is live. Its references are counted in its kobject.
            kobj: Kobject(unsafe { &raw mut (*device).kobj }),
            owner,
            owned: Some(Owned {
                files,
                listings: KVec::new(),
                leaving,
                claim: Some(claim),
            }),
        })
    }

    /// Adds a directory with a file for each of `attrs`.
    ///
    /// A name in use gives `EEXIST`; one that is empty, `.` or `..`, or has a `/` or a NUL,
    /// `EINVAL`. If a directory above has been removed, the error is `ENOENT`.
    pub fn child<T: Send + Sync>(
        &self,
        name: &[u8],
        data: Arc<T>,
        attrs: &'static [Attr<T>],
    ) -> Result<Self> {
        self.add_child(name, attr::bind(data, attrs)?)
    }

    /// Adds a directory without files. Fails like [`Self::child`].
    pub fn empty_child(&self, name: &[u8]) -> Result<Self> {
        self.add_child(name, Handlers::new())
    }

    fn add_child(&self, name: &[u8], handlers: Handlers) -> Result<Self> {
        let name = Name::new(name)?;
        let files = Files::new(Host::Kobject, handlers, self.owner)?;
        let group = files.group();
        let leaving = Arc::new(Atomic::new(false), GFP_KERNEL)?;

        let kobj = self.add_entry(&name, || {
            // SAFETY: The parent is live, and the name is copied.
            let kobj = unsafe { sys::kobject_create_and_add(name.as_ptr(), self.kobj.0) };
            if kobj.is_null() {
                return Err(ENOMEM);
            }
            Ok(Kobject(kobj))
        })?;
        let child = Self {
            kobj,
            owner: self.owner,
            owned: Some(Owned {
                files,
                listings: KVec::new(),
                leaving,
                claim: None,
            }),
        };
        // SAFETY: The kobject is in sysfs and takes `kobj_attribute`s. `child` removes the files
        // before it frees them.
        to_result(unsafe { sys::sysfs_create_group(child.kobj.0, group) })?;
        Ok(child)
    }

    /// Adds a file of mode 0444 and any length, which reads as what `show` writes.
    ///
    /// A read past the first page gives `EAGAIN` if another reader has meanwhile seen other text.
    /// Fails like [`Self::child`], and with `EINVAL` in a directory that is borrowed.
    pub fn add_listing(
        &mut self,
        name: &'static CStr,
        show: impl Fn(&mut Lines) -> Result + Send + Sync + 'static,
    ) -> Result {
        let show: Arc<Show> = Arc::new(show, GFP_KERNEL)?;
        let listing = Listing::new(name, show)?;
        let raw = listing.as_raw();
        let owned = self.owned.as_mut().ok_or(EINVAL)?;
        owned.listings.push(listing, GFP_KERNEL)?;
        self.add_entry(&Name::new(name.to_bytes())?, || {
            // SAFETY: The kobject is in sysfs. The listing is pinned, and is freed only after
            // `drop` has removed the directory, which waits for the readers of its files.
            to_result(unsafe { sys::sysfs_create_bin_file(self.kobj.0, raw) })
        })
    }

    /// Adds a symbolic link to `target`. Fails like [`Self::child`].
    pub fn link(&self, name: &[u8], target: &Self) -> Result<Link> {
        let name = Name::new(name)?;
        self.add_entry(&name, || {
            // SAFETY: Both kobjects are live and ours is in sysfs. The name is copied.
            to_result(unsafe {
                sys::sysfs_create_link_nowarn(self.kobj.0, target.kobj.0, name.as_ptr())
            })
        })?;
        Ok(Link {
            dir: self.kobj.clone(),
            leaving: self.owned.as_ref().map(|owned| owned.leaving.clone()),
            name,
        })
    }

    /// Calls `add` if this directory is in sysfs and has no entry called `name`.
    fn add_entry<R>(&self, name: &Name, add: impl FnOnce() -> Result<R>) -> Result<R> {
        let _entries = ENTRIES.lock();
        // SAFETY: The kobject is live and not being deleted, by the type invariant or the
        // requirements of `borrow`.
        if unsafe { sys::kobject_is_removed(self.kobj.0) } {
            return Err(ENOENT);
        }
        // SAFETY: For the same reason `sd` stays valid, and it was just found to be set.
        let entry =
            unsafe { sys::kernfs_find_and_get_ns((*self.kobj.0).sd, name.as_ptr(), ptr::null()) };
        if !entry.is_null() {
            // SAFETY: The lookup took this reference.
            unsafe { sys::kernfs_put(entry) };
            return Err(EEXIST);
        }
        // A task that is restoring a disk's connection may be waiting for the lock.
        without_io(add)
    }
}

impl Drop for Dir {
    fn drop(&mut self) {
        let Some(owned) = &self.owned else { return };
        let kobj = self.kobj.0;
        {
            let _entries = ENTRIES.lock();
            owned.leaving.store(true, Relaxed);
        }
        if owned.claim.is_some() {
            // SAFETY: With a claim, the kobject is that of a device.
            let device = unsafe { kernel::container_of!(kobj, sys::device, kobj) };
            // SAFETY: It is registered, by the type invariant. This removes the files first.
            unsafe { sys::device_del(device) };
            // SAFETY: We still hold a reference, and nothing reads this field any more.
            unsafe { (*device).groups = ptr::null_mut() };
        } else {
            // The files go first, because a detached store needs `kobj->sd` to detach.
            //
            // SAFETY: The kobject has not been deleted, by the type invariant. Files that were
            // never added, or went with a directory above, are skipped.
            unsafe { sys::sysfs_remove_group(kobj, owned.files.group()) };
            // SAFETY: The kobject has not been deleted, by the type invariant.
            unsafe { sys::kobject_del(kobj) };
        }
    }
}

/// A symbolic link, which dropping removes.
pub struct Link {
    dir: Kobject,
    /// That of the directory, unless it is borrowed.
    leaving: Option<Arc<Atomic<bool>>>,
    name: Name,
}

// SAFETY: A kobject belongs to no task.
unsafe impl Send for Link {}
// SAFETY: A shared reference gives no access to anything.
unsafe impl Sync for Link {}

impl Drop for Link {
    fn drop(&mut self) {
        let _entries = ENTRIES.lock();
        if self.leaving.as_ref().is_some_and(|flag| flag.load(Relaxed)) {
            return;
        }
        // SAFETY: The kobject is live. It is not being deleted: ours would be `leaving`, which
        // cannot change under the lock, and `Dir::borrow` requires it of others.
        if !unsafe { sys::kobject_is_removed(self.dir.0) } {
            // SAFETY: As above, and it is still in sysfs.
            unsafe { sys::sysfs_remove_link(self.dir.0, self.name.as_ptr()) };
        }
    }
}
