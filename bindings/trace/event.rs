// SPDX-License-Identifier: GPL-2.0

//! Safe calls of the tracepoints that this directory's headers define.
//!
//! A driver's events must come and go with the driver, whose place the C module of the same name
//! may take. So this is no crate of its own: each driver compiles its system's file, and Kbuild
//! links the C file beside it into that driver.

#[cfg(feature = "host")]
pub(crate) use base::trace as sys;

#[cfg(not(feature = "host"))]
#[allow(
    clippy::all,
    dead_code,
    improper_ctypes,
    non_upper_case_globals,
    unreachable_pub,
    unused_imports
)]
pub(crate) mod sys {
    pub use kernel::bindings::*;
    use kernel::ffi;

    include!(concat!(env!("SYS_DIR"), "/trace_generated.rs"));
}

/// A string argument: at most 255 bytes, and a NUL.
///
/// # Invariants
///
/// The last byte is NUL.
#[cfg(CONFIG_TRACEPOINTS)]
pub(super) struct Text([u8; 256]);

#[cfg(CONFIG_TRACEPOINTS)]
impl Text {
    /// Formats `value`, and cuts off what does not fit.
    pub(super) fn new(value: &dyn core::fmt::Display) -> Self {
        use core::fmt::{Result, Write};

        struct Cutter<'a>(core::slice::IterMut<'a, u8>);

        impl Write for Cutter<'_> {
            fn write_str(&mut self, text: &str) -> Result {
                (text.bytes().zip(&mut self.0)).for_each(|(byte, place)| *place = byte);
                Ok(())
            }
        }

        let mut bytes = [0; 256];
        // INVARIANT: The last byte is left out.
        let [room @ .., _] = &mut bytes;
        let _ = write!(Cutter(room.iter_mut()), "{value}");
        Self(bytes)
    }

    pub(super) fn as_ptr(&self) -> *const kernel::ffi::c_char {
        self.0.as_ptr()
    }
}

/// Whether anything is attached to a tracepoint. While nothing is, this is one no-op instruction.
#[cfg(all(CONFIG_TRACEPOINTS, CONFIG_JUMP_LABEL))]
macro_rules! is_on {
    ($tracepoint:path) => {
        'branch: {
            // SAFETY: This is the architecture's static branch, and the symbol and offset name a
            // static key that C has defined as false.
            unsafe {
                ::kernel::asm!(
                    include!(concat!(env!("SYS_DIR"), "/../trace/branch_generated.rs"));
                    on = label { break 'branch true },
                    tracepoint = sym $tracepoint,
                    key = const ::core::mem::offset_of!(event::sys::tracepoint, key),
                )
            };
            false
        }
    };
}

/// Whether anything is attached to a tracepoint.
#[cfg(all(CONFIG_TRACEPOINTS, not(CONFIG_JUMP_LABEL)))]
macro_rules! is_on {
    ($tracepoint:path) => {{
        // SAFETY: A tracepoint's key is a static key that C has defined.
        unsafe { ::kernel::static_branch_unlikely!($tracepoint, event::sys::tracepoint, key) }
    }};
}

#[cfg(CONFIG_TRACEPOINTS)]
pub(super) use is_on;

/// Makes a function for each `name[strings](numbers)`, in the order of its `TP_PROTO`.
///
/// The function takes a closure, and calls it only while the event is on. That closure works out
/// the arguments and passes them to the function that it is given. Any context.
macro_rules! events {
    ($($name:ident[$($text:ident),+]($($number:ident: $type:ty),+ $(,)?);)+) => {$(
        #[inline(always)]
        #[allow(clippy::type_complexity)]
        pub(crate) fn $name(
            gather: impl FnOnce(fn($($text: &dyn ::core::fmt::Display,)+ $($number: $type),+)),
        ) {
            #[cfg(not(any(CONFIG_TRACEPOINTS, feature = "host")))]
            let _ = gather;

            #[cfg(feature = "host")]
            event::sys::if_on(|| {
                gather(|$($text,)+ $($number),+| {
                    let numbers = [$((stringify!($number), i128::from($number))),+];
                    event::sys::print(stringify!($name), &[$($text),+], &numbers)
                })
            });

            #[cfg(CONFIG_TRACEPOINTS)]
            ::kernel::macros::paste! {
                #[cold]
                #[inline(never)]
                #[allow(clippy::too_many_arguments)]
                fn emit($($text: &dyn ::core::fmt::Display,)+ $($number: $type),+) {
                    $(let $text = event::Text::new($text);)+
                    // SAFETY: Each string ends in NUL by the invariant of `Text`, and outlives
                    // the call. The events take no other pointer, and any number will do.
                    unsafe {
                        event::sys::[<rust_do_trace_ $name>]($($text.as_ptr(),)+ $($number),+)
                    }
                }

                if event::is_on!(event::sys::[<__tracepoint_ $name>]) {
                    gather(emit);
                }
            }
        }
    )+};
}

pub(super) use events;
