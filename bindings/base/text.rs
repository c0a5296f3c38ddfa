// SPDX-License-Identifier: GPL-2.0

//! Printing bytes that came from a peer or a user.

use core::fmt::{self, Write};
#[doc(hidden)]
pub use kernel::fmt::Display as LogDisplay;

/// Displays printable ASCII as it is and every other byte as `\xNN`.
///
/// `BStr` has other escapes for tabs and line ends, and rnbdctl shows all bytes in this one form.
#[derive(Clone, Copy)]
pub struct Escaped<'a>(pub &'a [u8]);

impl fmt::Display for Escaped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|&byte| match byte {
            b' '..=b'~' => f.write_char(byte.into()),
            _ => write!(f, "\\x{byte:02x}"),
        })
    }
}

/// Lets the kernel's printing macros display a type that implements [`core::fmt::Display`].
#[macro_export]
macro_rules! display {
    ($type:ty) => {
        impl $crate::text::LogDisplay for $type {
            fn fmt(&self, f: &mut ::core::fmt::Formatter<'_>) -> ::core::fmt::Result {
                ::core::fmt::Display::fmt(self, f)
            }
        }
    };
}

display!(Escaped<'_>);
