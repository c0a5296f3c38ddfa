// SPDX-License-Identifier: GPL-2.0

//! The files of one directory as C sees them, and the calls that come back from there.
//!
//! Nothing here is generic, so that it is all compiled into this module: a detached store goes on
//! for a moment after it has let go of its owner.

use core::ptr;

use kernel::{error::from_result, prelude::*, sync::Arc, types::Opaque};

use super::{
    attr::{Handler, Handlers},
    name::Name,
    Page,
};
use crate::sys;

/// Decides which C structure describes a file.
#[derive(Clone, Copy)]
pub(super) enum Host {
    Kobject,
    Device,
}

/// Both start with a `struct attribute`.
#[repr(C)]
union RawAttr {
    kobject: core::mem::ManuallyDrop<sys::kobj_attribute>,
    device: core::mem::ManuallyDrop<sys::device_attribute>,
}

#[repr(C)]
struct File {
    raw: Opaque<RawAttr>,
    handler: Arc<dyn Handler>,
    owner: &'static ThisModule,
}

/// The group, and the NULL-terminated list of groups that holds only it.
struct Group {
    group: Opaque<sys::attribute_group>,
    list: Opaque<[*const sys::attribute_group; 2]>,
}

/// An unnamed attribute group. It must be removed from sysfs before it is dropped.
///
/// # Invariants
///
/// `group` points to `_pointers`, which points to `_files`. None of them is changed or moved.
pub(super) struct Files {
    group: KBox<Group>,
    _pointers: KVec<*mut sys::attribute>,
    _files: KVec<File>,
}

impl Files {
    pub(super) fn new(host: Host, handlers: Handlers, owner: &'static ThisModule) -> Result<Self> {
        let mut files = KVec::<File>::with_capacity(handlers.len(), GFP_KERNEL)?;
        for handler in handlers {
            Name::check(handler.name().to_bytes())?;
            if files
                .iter()
                .any(|file| file.handler.name() == handler.name())
            {
                return Err(EEXIST);
            }
            files.push(File::new(host, handler, owner), GFP_KERNEL)?;
        }

        let mut pointers = KVec::with_capacity(files.len() + 1, GFP_KERNEL)?;
        for file in &files {
            pointers.push(ptr::from_ref(file).cast_mut().cast(), GFP_KERNEL)?;
        }
        pointers.push(ptr::null_mut(), GFP_KERNEL)?;

        let group = Group {
            group: Opaque::zeroed(),
            list: Opaque::zeroed(),
        };
        let group = KBox::new(group, GFP_KERNEL)?;
        // SAFETY: The group is ours to write.
        unsafe { sys::attribute_group_set(group.group.get(), pointers.as_mut_ptr()) };
        // SAFETY: So is the list.
        unsafe { group.list.get().write([group.group.get(), ptr::null()]) };
        // INVARIANT: All three are on the heap, and no method changes them.
        Ok(Self {
            group,
            _pointers: pointers,
            _files: files,
        })
    }

    pub(super) fn group(&self) -> *const sys::attribute_group {
        self.group.group.get()
    }

    pub(super) fn group_list(&self) -> *mut *const sys::attribute_group {
        self.group.list.get().cast()
    }
}

impl File {
    fn new(host: Host, handler: Arc<dyn Handler>, owner: &'static ThisModule) -> Self {
        let raw = Opaque::<RawAttr>::zeroed();
        match host {
            // SAFETY: `raw` has room for this structure.
            Host::Kobject => unsafe {
                sys::kobj_attribute_set(raw.get().cast(), Some(show), Some(store))
            },
            // SAFETY: `raw` has room for this structure.
            Host::Device => unsafe {
                sys::device_attribute_set(raw.get().cast(), Some(show), Some(store))
            },
        }
        // SAFETY: Either structure starts with an attribute, and nothing else has seen it yet.
        let attr = unsafe { &mut *raw.get().cast::<sys::attribute>() };
        attr.name = handler.name().as_char_ptr();
        attr.mode = handler.mode();
        // Lockdep uses only the address of a key in static memory.
        #[cfg(CONFIG_DEBUG_LOCK_ALLOC)]
        {
            attr.key = handler.lock_class().cast_mut().cast();
        }
        Self {
            raw,
            handler,
            owner,
        }
    }
}

/// # Safety
///
/// Only for sysfs to call: `attr` is a [`File`] with an active reference, and `buffer` is a
/// zeroed page.
unsafe extern "C" fn show<H, A>(_host: *mut H, attr: *mut A, buffer: *mut c_char) -> isize {
    from_result(|| {
        // SAFETY: A file is dropped only after its removal, which waits for the active reference.
        let file = unsafe { &*attr.cast::<File>() };
        // SAFETY: By this function's requirements.
        let mut page = unsafe { Page::from_raw(buffer) };
        file.handler.show(&mut page)?;
        Ok(isize::try_from(page.written())?)
    })
}

// `store` relies on this.
static_assert!(core::mem::offset_of!(sys::device, kobj) == 0);

/// # Safety
///
/// Only for sysfs to call: `attr` is a [`File`] with an active reference, `host` is the kobject
/// or device that has it, and `input` holds `len` bytes until the call returns.
unsafe extern "C" fn store<H, A>(
    host: *mut H,
    attr: *mut A,
    input: *const c_char,
    len: usize,
) -> isize {
    from_result(|| {
        let consumed = isize::try_from(len)?;
        // SAFETY: By this function's requirements.
        let input = unsafe { core::slice::from_raw_parts(input, len) };
        // SAFETY: A file is dropped only after its removal, which waits for the active reference.
        let file = unsafe { &*attr.cast::<File>() };
        if file.handler.is_detached() {
            let (handler, owner) = (file.handler.clone(), file.owner.as_ptr());
            // SAFETY: A device starts with its kobject. `file` is not used again.
            unsafe { store_detached(host.cast(), attr.cast(), handler, owner, input) }?;
        } else {
            file.handler.store(input)?;
        }
        Ok(consumed)
    })
}

/// # Safety
///
/// The caller must hold the active reference of `attr`, a file of `kobj` whose directory belongs
/// to `owner`. The file may have been freed when this returns.
unsafe fn store_detached(
    kobj: *mut sys::kobject,
    attr: *const sys::attribute,
    handler: Arc<dyn Handler>,
    owner: *mut sys::module,
    input: &[u8],
) -> Result {
    // SAFETY: The owner cannot finish unloading while one of its files is active.
    if !unsafe { sys::owner_get(owner) } {
        return Err(ENODEV);
    }
    // A failed load frees the module whatever references it has. Only an active one makes it wait.
    //
    // SAFETY: We hold a reference on the owner.
    let loading = unsafe { sys::owner_is_loading(owner) };
    let node = if loading {
        core::ptr::null_mut()
    } else {
        // SAFETY: We hold the active reference. `kobj->sd` is still set, because a directory's
        // files are removed, and so waited for, before the directory.
        unsafe { sys::sysfs_break_active_protection(kobj, attr) }
    };
    let result = if node.is_null() && !loading {
        Err(ENODEV)
    } else {
        handler.store(input)
    };
    // This may be the last reference to the data, whose destructor is the owner's code and may
    // remove directories.
    drop(handler);
    if !node.is_null() {
        // SAFETY: `node` is from the matching call above.
        unsafe { sys::sysfs_unbreak_active_protection(node) };
    }
    // Nothing may sleep after this: see `Base::drop`.
    //
    // SAFETY: The reference was taken above.
    unsafe { sys::owner_put(owner) };
    result
}
