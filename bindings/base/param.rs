// SPDX-License-Identifier: GPL-2.0

//! Module parameters, as declared by [`module!`](crate::module).

use core::{cell::UnsafeCell, ops::Deref, ptr};

use kernel::{
    error::from_result,
    module_param::{KernelParam, ModuleParam},
    prelude::*,
    str::{as_char_ptr_in_const_context, BStr},
    sync::atomic::{Acquire, Atomic, Relaxed, Release},
};

use crate::{sys, sysfs::Page};

/// The size of the buffer that the kernel gives `kernel_param_ops::get`.
const BUFFER_SIZE: usize = 4096;

/// A module parameter.
pub struct Param<T: Kind + ?Sized> {
    store: T::Store,
    mode: u16,
    check: Option<fn(&T) -> bool>,
}

mod sealed {
    use super::*;

    /// A type that a parameter can have.
    pub trait Kind: 'static {
        /// What holds the value.
        type Store: Sync;

        /// What the name alone, without `=`, stands for.
        const IMPLIED: Option<&'static [u8]> = None;

        /// Parses, checks and stores a value.
        fn set(store: &Self::Store, text: &[u8], check: &dyn Fn(&Self) -> bool) -> Result;

        /// Prints the value and a newline.
        fn show(store: &Self::Store, page: &mut Page<'_>) -> Result;
    }

    /// Holds a [`Text`], which can be replaced until it is first read.
    pub struct TextStore {
        pub(super) state: Atomic<u32>,
        pub(super) cell: UnsafeCell<([u8; BUFFER_SIZE], usize)>,
    }
}

use sealed::{Kind, TextStore};

impl<T: Kind + ?Sized> Param<T> {
    const OPS: &'static sys::kernel_param_ops = &sys::kernel_param_ops {
        flags: match T::IMPLIED {
            Some(_) => sys::KERNEL_PARAM_OPS_FL_NOARG,
            None => 0,
        },
        set: Some(Self::set_callback),
        get: Some(Self::get_callback),
        free: None,
    };

    #[doc(hidden)]
    pub const fn check(mut self, check: fn(&T) -> bool) -> Self {
        self.check = Some(check);
        self
    }

    #[doc(hidden)]
    pub const fn describe(&'static self, name: &'static CStr, module: &ThisModule) -> KernelParam {
        KernelParam::new(sys::kernel_param {
            name: as_char_ptr_in_const_context(name),
            mod_: module.as_ptr(),
            ops: Self::OPS,
            perm: self.mode,
            level: -1,
            flags: 0,
            __bindgen_anon_1: sys::kernel_param__bindgen_ty_1 {
                arg: ptr::from_ref(self).cast_mut().cast(),
            },
        })
    }

    /// # Safety
    ///
    /// `param` must have been made by [`Self::describe`].
    unsafe fn from_raw(param: *const sys::kernel_param) -> &'static Self {
        // SAFETY: `describe` put a `&'static Self` in `arg`.
        unsafe { &*(*param).__bindgen_anon_1.arg.cast::<Self>() }
    }

    /// # Safety
    ///
    /// Only for the kernel to call, through [`Self::OPS`].
    unsafe extern "C" fn set_callback(
        text: *const c_char,
        param: *const sys::kernel_param,
    ) -> c_int {
        from_result(|| {
            // SAFETY: Only `describe` uses `OPS`.
            let this = unsafe { Self::from_raw(param) };
            let text = if text.is_null() {
                T::IMPLIED.ok_or(EINVAL)?
            } else {
                // SAFETY: The kernel passes a string that outlives the call.
                unsafe { CStr::from_char_ptr(text) }.to_bytes()
            };
            let check = |value: &T| this.check.is_none_or(|check| check(value));
            T::set(&this.store, text, &check)?;
            Ok(0)
        })
    }

    /// # Safety
    ///
    /// Only for the kernel to call, through [`Self::OPS`].
    unsafe extern "C" fn get_callback(buf: *mut c_char, param: *const sys::kernel_param) -> c_int {
        from_result(|| {
            // SAFETY: Only `describe` uses `OPS`.
            let this = unsafe { Self::from_raw(param) };
            // SAFETY: The kernel lends a sysfs page, which it has zeroed.
            let mut page = unsafe { Page::from_raw(buf) };
            T::show(&this.store, &mut page)?;
            Ok(c_int::try_from(page.written())?)
        })
    }
}

macro_rules! scalar {
    ($type:ty, $parse:expr, $implied:expr, $from_bits:expr, $shown:expr) => {
        impl Param<$type> {
            #[doc(hidden)]
            pub const fn new(default: $type, mode: u16) -> Self {
                assert!(mode == 0o444 || mode == 0o644);
                Self {
                    store: Atomic::new(default as u32),
                    mode,
                    check: None,
                }
            }

            /// Returns the current value.
            #[inline]
            pub fn get(&self) -> $type {
                $from_bits(self.store.load(Relaxed))
            }
        }

        impl Kind for $type {
            type Store = Atomic<u32>;

            const IMPLIED: Option<&'static [u8]> = $implied;

            fn set(store: &Atomic<u32>, text: &[u8], check: &dyn Fn(&Self) -> bool) -> Result {
                let text = BStr::from_bytes(text.strip_suffix(b"\n").unwrap_or(text));
                let value = $parse(text).map_err(|error| {
                    // C's parameters tell a number that is too large from one that is malformed.
                    match (Self::IMPLIED, u64::try_from_param_arg(text)) {
                        (None, Ok(_)) => ERANGE,
                        _ => error,
                    }
                })?;
                if !check(&value) {
                    return Err(EINVAL);
                }
                store.store(value.into(), Relaxed);
                Ok(())
            }

            fn show(store: &Atomic<u32>, page: &mut Page<'_>) -> Result {
                writeln!(page, "{}", $shown(store.load(Relaxed)))
            }
        }
    };
}

scalar!(
    bool,
    kernel::str::kstrtobool_bytes,
    Some(b"Y"),
    |bits| bits != 0,
    |bits| match bits {
        0 => 'N',
        _ => 'Y',
    }
);
scalar!(
    u16,
    u16::try_from_param_arg,
    None,
    |bits| bits as u16,
    u32::from
);
scalar!(u32, u32::try_from_param_arg, None, u32::from, u32::from);

/// A string parameter of fewer than 4096 bytes, which can be set only when the module loads.
///
/// Its default is a `&str`.
#[repr(transparent)]
pub struct Text([u8]);

impl Deref for Text {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

// SAFETY: The cell is written only while `state` is `WRITING`, and read only once it is `FROZEN`,
// which is final.
unsafe impl Sync for TextStore {}

const OPEN: u32 = 0;
const WRITING: u32 = 1;
const FROZEN: u32 = 2;

impl TextStore {
    fn get(&self) -> &[u8] {
        // An exchange that fails orders nothing, hence the load.
        if self.state.cmpxchg(OPEN, FROZEN, Acquire).is_err() && self.state.load(Acquire) != FROZEN
        {
            // Only the loader writes, before anything that could get here runs.
            return &[];
        }
        // SAFETY: The state is `FROZEN`, so nothing writes any more.
        let (bytes, len) = unsafe { &*self.cell.get() };
        &bytes[..*len]
    }
}

impl Param<Text> {
    #[doc(hidden)]
    pub const fn new(default: &str, mode: u16) -> Self {
        assert!(mode == 0o444 && default.len() < BUFFER_SIZE);
        let mut bytes = [0; BUFFER_SIZE];
        let mut i = 0;
        while i < default.len() {
            bytes[i] = default.as_bytes()[i];
            i += 1;
        }
        Self {
            store: TextStore {
                state: Atomic::new(OPEN),
                cell: UnsafeCell::new((bytes, default.len())),
            },
            mode,
            check: None,
        }
    }

    /// Returns the value, without a NUL.
    pub fn get(&self) -> &[u8] {
        self.store.get()
    }
}

impl Kind for Text {
    type Store = TextStore;

    fn set(store: &TextStore, text: &[u8], check: &dyn Fn(&Self) -> bool) -> Result {
        // SAFETY: `Text` is a transparent wrapper of `[u8]`.
        let value = unsafe { &*(ptr::from_ref(text) as *const Self) };
        if text.len() >= BUFFER_SIZE || !check(value) {
            return Err(EINVAL);
        }
        store
            .state
            .cmpxchg(OPEN, WRITING, Acquire)
            .map_err(|_| EBUSY)?;
        // SAFETY: This call made the state `WRITING`, so it has sole access.
        let (bytes, len) = unsafe { &mut *store.cell.get() };
        bytes[..text.len()].copy_from_slice(text);
        *len = text.len();
        store.state.store(OPEN, Release);
        Ok(())
    }

    fn show(store: &TextStore, page: &mut Page<'_>) -> Result {
        // sysfs shows 4095 bytes, so the longest value loses its last one to the newline.
        let text = store.get();
        page.put(&text[..text.len().min(BUFFER_SIZE - 2)])?;
        page.put(b"\n")
    }
}
