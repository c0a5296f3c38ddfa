// SPDX-License-Identifier: GPL-2.0

//! Reference counts.
//!
//! The drivers take `self: &Arc<Self>` and make an `Arc<dyn Trait>`. As in the kernel, that takes
//! unstable features, but here only this crate has them.

use crate::{
    alloc::{self, AllocError, Flags, InPlaceInit},
    error::{Error, Result},
    sched::{self, Host},
};
use core::{
    alloc::{Allocator, Layout},
    cell::RefCell,
    marker::{PhantomData, Unsize},
    mem::{ManuallyDrop, MaybeUninit},
    ops::{CoerceUnsized, Deref, LegacyReceiver},
    ptr::NonNull,
};
use pinned_init::PinInit;
use std::collections::BTreeMap;

const ARENA: usize = 256 << 20;

/// Gives out rising addresses, so that their order is the same in every run of a seed, and fills
/// what is freed with a pattern that no pointer survives.
#[derive(Clone, Copy)]
struct Arena;

struct Heap {
    free: &'static mut [MaybeUninit<u8>],
    live: BTreeMap<usize, (Host, &'static str)>,
}

thread_local! {
    static HEAP: RefCell<Heap> = RefCell::new(Heap {
        free: Box::leak(Box::new_uninit_slice(ARENA)),
        live: BTreeMap::new(),
    });
}

// SAFETY: Each block is cut off a leaked slice, fits its layout, and is never given out again.
unsafe impl Allocator for Arena {
    fn allocate(&self, layout: Layout) -> Result<NonNull<[u8]>, core::alloc::AllocError> {
        HEAP.with_borrow_mut(|heap| {
            let gap = heap.free.as_ptr().align_offset(layout.align());
            let (block, rest) = core::mem::take(&mut heap.free)[gap..].split_at_mut(layout.size());
            heap.free = rest;
            let start = NonNull::from(block).cast();
            Ok(NonNull::slice_from_raw_parts(start, layout.size()))
        })
    }

    unsafe fn deallocate(&self, start: NonNull<u8>, layout: Layout) {
        let inside = start.addr().get() + 1..=start.addr().get() + layout.size();
        HEAP.with_borrow_mut(|heap| {
            let value = heap.live.range(inside).next().map(|(value, _)| *value);
            value.and_then(|value| heap.live.remove(&value))
        });
        // SAFETY: The caller gives up that many bytes.
        unsafe { start.write_bytes(0x6b, layout.size()) };
    }
}

/// The types of the counted objects that `host` has made and that are not freed.
pub fn live_objects(host: Host) -> Vec<&'static str> {
    HEAP.with_borrow(|heap| {
        let own = heap.live.values().filter(|(maker, _)| *maker == host);
        own.map(|(_, name)| *name).collect()
    })
}

type Counted<T> = std::sync::Arc<T, Arena>;

pub struct Arc<T: ?Sized>(Counted<T>);

impl<T: ?Sized> LegacyReceiver for Arc<T> {}

impl<T: ?Sized + Unsize<U>, U: ?Sized> CoerceUnsized<Arc<U>> for Arc<T> {}

fn allocate<T>() -> Result<Counted<MaybeUninit<T>>, AllocError> {
    alloc::attempt()?;
    let place = Counted::<T>::new_uninit_in(Arena);
    let entry = (sched::host(), core::any::type_name::<T>());
    HEAP.with_borrow_mut(|heap| heap.live.insert(Counted::as_ptr(&place).addr(), entry));
    Ok(place)
}

impl<T> Arc<T> {
    pub fn new(value: T, flags: Flags) -> Result<Self, AllocError> {
        Ok(UniqueArc::new_uninit(flags)?.write(value).into())
    }

    pub fn as_ptr(this: &Self) -> *const T {
        Counted::as_ptr(&this.0)
    }

    pub fn ptr_eq(this: &Self, other: &Self) -> bool {
        Counted::ptr_eq(&this.0, &other.0)
    }

    pub fn into_raw(self) -> *const T {
        Self::as_ptr(&ManuallyDrop::new(self))
    }

    /// # Safety
    ///
    /// `raw` must be from [`Self::into_raw`], and not be used again.
    pub unsafe fn from_raw(raw: *const T) -> Self {
        // SAFETY: The caller hands back a count.
        Self(unsafe { Counted::from_raw_in(raw, Arena) })
    }

    pub fn as_arc_borrow(&self) -> ArcBorrow<'_, T> {
        // SAFETY: The result borrows `self`.
        unsafe { ArcBorrow::from_raw(Self::as_ptr(self)) }
    }
}

impl<T: ?Sized> Clone for Arc<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: ?Sized> Deref for Arc<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> InPlaceInit<T> for Arc<T> {
    type Pinned = Self;

    fn pin_init<E>(init: impl PinInit<T, E>, _: Flags) -> Result<Self>
    where
        Error: From<E>,
    {
        let mut place = allocate::<T>()?;
        let value = Counted::get_mut(&mut place).expect("it is new");
        // SAFETY: The place is valid, is only freed after an error, and is never moved out of.
        unsafe { init.__pinned_init(value.as_mut_ptr()) }?;
        // SAFETY: That has initialised it.
        Ok(Self(unsafe { place.assume_init() }))
    }
}

pub struct UniqueArc<T>(Counted<T>);

impl<T> UniqueArc<T> {
    pub fn new_uninit(_: Flags) -> Result<UniqueArc<MaybeUninit<T>>, AllocError> {
        allocate().map(UniqueArc)
    }
}

impl<T> UniqueArc<MaybeUninit<T>> {
    pub fn write(mut self, value: T) -> UniqueArc<T> {
        Counted::get_mut(&mut self.0).expect("unique").write(value);
        // SAFETY: That has initialised it.
        UniqueArc(unsafe { self.0.assume_init() })
    }
}

impl<T> From<UniqueArc<T>> for Arc<T> {
    fn from(unique: UniqueArc<T>) -> Self {
        Self(unique.0)
    }
}

/// # Invariants
///
/// The pointer is that of an [`Arc`] that lives for `'a`.
pub struct ArcBorrow<'a, T>(NonNull<T>, PhantomData<&'a T>);

impl<T> ArcBorrow<'_, T> {
    /// # Safety
    ///
    /// `raw` must be the pointer of an [`Arc`] that outlives the result.
    pub unsafe fn from_raw(raw: *const T) -> Self {
        Self(NonNull::new(raw.cast_mut()).unwrap(), PhantomData)
    }
}

impl<T> Clone for ArcBorrow<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for ArcBorrow<'_, T> {}

impl<T> Deref for ArcBorrow<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: By the type invariant.
        unsafe { self.0.as_ref() }
    }
}

impl<T> From<ArcBorrow<'_, T>> for Arc<T> {
    fn from(borrow: ArcBorrow<'_, T>) -> Self {
        // SAFETY: By the type invariant there is a count, which this never drops.
        let lent = ManuallyDrop::new(unsafe { Self::from_raw(borrow.0.as_ptr()) });
        Self::clone(&lent)
    }
}
