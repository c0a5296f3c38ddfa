// SPDX-License-Identifier: GPL-2.0

//! Errnos.

use core::{convert::Infallible, fmt, num::TryFromIntError};

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Error(i32);

pub type Result<T = (), E = Error> = core::result::Result<T, E>;

macro_rules! codes {
    ($($name:ident $number:literal)+) => {
        pub mod code {
            $(pub const $name: super::Error = super::Error(-$number);)+
        }

        impl fmt::Debug for Error {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match -self.0 {
                    $($number => f.write_str(stringify!($name)),)+
                    other => write!(f, "errno {other}"),
                }
            }
        }
    };
}

codes! {
    EPERM 1 ENOENT 2 EINTR 4 EIO 5 ENXIO 6 E2BIG 7 EBADF 9 EAGAIN 11 ENOMEM 12 EACCES 13
    ENOTBLK 15 EBUSY 16 EEXIST 17 EXDEV 18 ENODEV 19 EINVAL 22 ENFILE 23 EMFILE 24 EFBIG 27
    ENOSPC 28 EROFS 30 EMLINK 31 ERANGE 34 ENOTEMPTY 39 EBADE 52 ENODATA 61 EUSERS 87
    ENOPROTOOPT 92 EPROTONOSUPPORT 93 EOPNOTSUPP 95 EAFNOSUPPORT 97 EADDRINUSE 98
    EADDRNOTAVAIL 99 ENETUNREACH 101 ECONNABORTED 103 ECONNRESET 104 ENOBUFS 105
    ENOTCONN 107 ESHUTDOWN 108 ETIMEDOUT 110 ECONNREFUSED 111 EHOSTUNREACH 113 EALREADY 114
    EINPROGRESS 115 ESTALE 116 EUCLEAN 117 EREMOTEIO 121 EDQUOT 122 EMEDIUMTYPE 124 ECANCELED 125
    ENOKEY 126 EKEYREJECTED 129 ERESTARTSYS 512
}

impl Error {
    pub fn from_errno(errno: i32) -> Self {
        assert!((-4095..0).contains(&errno), "{errno} is no errno");
        Self(errno)
    }

    pub fn to_errno(self) -> i32 {
        self.0
    }

    pub fn to_ptr<T>(self) -> *mut T {
        core::ptr::without_provenance_mut(self.0 as usize)
    }
}

pub fn to_result(returned: i32) -> Result {
    match returned {
        ..0 => Err(Error::from_errno(returned)),
        _ => Ok(()),
    }
}

pub fn from_err_ptr<T>(pointer: *mut T) -> Result<*mut T> {
    match pointer.addr() as isize {
        errno @ -4095..0 => Err(Error(errno as i32)),
        _ => Ok(pointer),
    }
}

impl From<TryFromIntError> for Error {
    fn from(_: TryFromIntError) -> Self {
        code::EINVAL
    }
}

impl From<Infallible> for Error {
    fn from(never: Infallible) -> Self {
        match never {}
    }
}
