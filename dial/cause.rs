// SPDX-License-Identifier: GPL-2.0

//! Why a connection went down, as an errno and in words.

use base::prelude::*;
use core::fmt;
use rdma::{Failure, Unfit};

#[derive(Clone, Copy)]
enum Detail {
    None,
    Errno,
    Text(&'static str),
    Shrunk { was: usize, now: usize },
}

/// Why a connection went down or did not come up.
#[derive(Clone, Copy)]
pub struct Cause {
    /// What a waiting admin is told.
    pub error: Error,
    /// The server's application has refused the connection, with this code of its protocol.
    pub rejection: Option<u16>,
    what: &'static str,
    detail: Detail,
}

impl Cause {
    /// A cause that `what` describes in full.
    pub const fn new(error: Error, what: &'static str) -> Self {
        Self {
            error,
            rejection: None,
            what,
            detail: Detail::None,
        }
    }

    /// A cause whose errno is part of the story.
    pub const fn with_errno(error: Error, what: &'static str) -> Self {
        Self {
            detail: Detail::Errno,
            ..Self::new(error, what)
        }
    }

    /// A cause with more `text` to it.
    pub const fn with_text(error: Error, what: &'static str, text: &'static str) -> Self {
        Self {
            detail: Detail::Text(text),
            ..Self::new(error, what)
        }
    }

    /// The connection was refused, for the connection manager's `reason`.
    pub const fn refused(reason: &'static str) -> Self {
        Self::with_text(ECONNRESET, "the connection was refused", reason)
    }

    /// The same cause, as a rejection with that `code`.
    pub const fn rejected_with(self, code: u16) -> Self {
        let rejection = Some(code);
        Self { rejection, ..self }
    }

    /// The peer has broken the protocol, as `text` says.
    pub const fn violation(text: &'static str) -> Self {
        Self::with_text(ECONNRESET, "the peer broke the protocol", text)
    }

    /// A `setting` is `now` below what it `was` when the session began.
    pub const fn shrunk(setting: &'static str, was: usize, now: usize) -> Self {
        Self {
            detail: Detail::Shrunk { was, now },
            ..Self::new(ECONNRESET, setting)
        }
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.what)?;
        match self.detail {
            Detail::None => Ok(()),
            Detail::Errno => write!(f, ": {:?}", self.error),
            Detail::Text(text) => write!(f, ": {text}"),
            Detail::Shrunk { was, now } => write!(f, " is {now}, but the session needs {was}"),
        }
    }
}

base::display!(Cause);

impl From<Error> for Cause {
    fn from(error: Error) -> Self {
        const UNFIT: &str = "this host's RDMA adapter cannot be used";

        match Unfit::of(error) {
            Some(unfit) => Self::with_text(error, UNFIT, unfit.reason()),
            None => Self::with_errno(error, "local failure"),
        }
    }
}

impl From<AllocError> for Cause {
    fn from(_: AllocError) -> Self {
        ENOMEM.into()
    }
}

impl From<Failure> for Cause {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Post(error) => Self::with_errno(error, "the adapter refused a work request"),
            Failure::Completion(text) | Failure::Event(text) => {
                Self::with_text(ECONNRESET, "the connection failed", text)
            }
        }
    }
}
