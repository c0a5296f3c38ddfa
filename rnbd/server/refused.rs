// SPDX-License-Identifier: GPL-2.0

//! Why an open is refused.

use crate::proto::attach::Bar;
use base::prelude::*;

/// An errno for the client, and its cause for the log.
pub(crate) struct Refused {
    pub(crate) error: Error,
    pub(crate) why: &'static str,
    /// What a client with the extension is told in place of the errno.
    pub(crate) bar: Option<Bar>,
}

impl Refused {
    pub(crate) fn new(error: Error, why: &'static str) -> Self {
        let bar = None;
        Self { error, why, bar }
    }

    pub(crate) fn barred(bar: Bar) -> Self {
        Self {
            bar: Some(bar),
            ..Self::new(ESTALE, bar.reason())
        }
    }
}

impl From<Error> for Refused {
    fn from(error: Error) -> Self {
        Self::new(error, "the server is out of resources")
    }
}

impl From<AllocError> for Refused {
    fn from(_: AllocError) -> Self {
        ENOMEM.into()
    }
}
