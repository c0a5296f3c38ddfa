// SPDX-License-Identifier: GPL-2.0

//! The error codes that these modules use and Linux 7.2's `kernel` crate does not name.

use core::num::NonZeroI32;
use kernel::{bindings, error::Error};

macro_rules! errnos {
    ($($name:ident)+) => {$(
        #[doc = concat!("`", stringify!($name), "`.")]
        pub const $name: Error = {
            let code = NonZeroI32::new(-(bindings::$name as i32)).unwrap();
            // SAFETY: `Error` has one field, a `NonZeroI32` that holds a negative errno, and
            // `transmute` checks that it has no more bytes than that.
            unsafe { core::mem::transmute::<NonZeroI32, Error>(code) }
        };
    )+};
}

errnos! {
    EADDRNOTAVAIL EAFNOSUPPORT EALREADY EBADE EBADRQC EBADSLT ECANCELED ECONNABORTED ECONNREFUSED
    ECONNRESET EDESTADDRREQ EDQUOT EHOSTUNREACH EINPROGRESS EKEYREJECTED EMEDIUMTYPE ENAMETOOLONG
    ENETDOWN ENETUNREACH ENOBUFS ENODATA ENOKEY ENOPROTOOPT ENOTCONN ENOTEMPTY EOPNOTSUPP EPROTO
    EPROTONOSUPPORT EREMOTEIO ESHUTDOWN ESTALE EUCLEAN EUSERS
}
