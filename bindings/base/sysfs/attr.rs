// SPDX-License-Identifier: GPL-2.0

//! Describing a file.

use kernel::{prelude::*, sync::Arc};

use super::Page;

type Show<T> = fn(&T, &mut Page<'_>) -> Result;
type Store<T> = fn(&T, &[u8]) -> Result;

/// A file of a directory whose data is a `T`.
///
/// A store gets the bytes of one `write`, with any final newline. To lockdep, all files made from
/// one `Attr` are one lock class.
pub struct Attr<T> {
    name: &'static CStr,
    show: Show<T>,
    store: Option<Store<T>>,
    detached: bool,
}

impl<T> Attr<T> {
    /// A file of mode 0444.
    pub const fn ro(name: &'static CStr, show: Show<T>) -> Self {
        Self {
            name,
            show,
            store: None,
            detached: false,
        }
    }

    /// A file of mode 0644.
    ///
    /// Removing the file waits for `store`, so `store` must not drop the file's directory or one
    /// above it, nor wait for a task that does.
    pub const fn rw(name: &'static CStr, show: Show<T>, store: Store<T>) -> Self {
        Self {
            store: Some(store),
            ..Self::ro(name, show)
        }
    }

    /// A file of mode 0644 whose removal does not wait for `store`.
    ///
    /// So `store` may drop any directory or block for long, and may still run when the directory
    /// is gone. It holds a reference to the `T`, and one to the directory's owner module; while
    /// that module unloads, a write gets `ENODEV`. Until the module has finished loading, it is
    /// an ordinary store.
    ///
    /// The kernel frees a module whose `init` fails whatever references it has, so such a file
    /// must be the last thing that `init` makes.
    pub const fn rw_detached(name: &'static CStr, show: Show<T>, store: Store<T>) -> Self {
        Self {
            detached: true,
            ..Self::rw(name, show, store)
        }
    }
}

/// An [`Attr`] together with its data, without the type.
pub(super) trait Handler: Send + Sync {
    fn name(&self) -> &'static CStr;
    fn mode(&self) -> u16;
    fn is_detached(&self) -> bool;
    /// Returns an address that only this `Attr` has.
    #[cfg(CONFIG_DEBUG_LOCK_ALLOC)]
    fn lock_class(&self) -> *const c_void;
    fn show(&self, page: &mut Page<'_>) -> Result;
    fn store(&self, input: &[u8]) -> Result;
}

struct Bound<T: 'static> {
    attr: &'static Attr<T>,
    data: Arc<T>,
}

impl<T: Send + Sync> Handler for Bound<T> {
    fn name(&self) -> &'static CStr {
        self.attr.name
    }

    fn mode(&self) -> u16 {
        match self.attr.store {
            Some(_) => 0o644,
            None => 0o444,
        }
    }

    fn is_detached(&self) -> bool {
        self.attr.detached
    }

    #[cfg(CONFIG_DEBUG_LOCK_ALLOC)]
    fn lock_class(&self) -> *const c_void {
        core::ptr::from_ref(self.attr).cast()
    }

    fn show(&self, page: &mut Page<'_>) -> Result {
        (self.attr.show)(&self.data, page)
    }

    fn store(&self, input: &[u8]) -> Result {
        self.attr.store.ok_or(EACCES)?(&self.data, input)
    }
}

pub(super) type Handlers = KVec<Arc<dyn Handler>>;

pub(super) fn bind<T: Send + Sync>(data: Arc<T>, attrs: &'static [Attr<T>]) -> Result<Handlers> {
    let mut handlers = Handlers::with_capacity(attrs.len(), GFP_KERNEL)?;
    for attr in attrs {
        let data = data.clone();
        let handler: Arc<dyn Handler> = Arc::new(Bound { attr, data }, GFP_KERNEL)?;
        handlers.push(handler, GFP_KERNEL)?;
    }
    Ok(handlers)
}
