// SPDX-License-Identifier: GPL-2.0

//! Failures in words, and exit statuses.

use std::{fmt, io};

pub type Result<T = ()> = std::result::Result<T, Error>;

/// The exit status.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Success = 0,
    Failure = 1,
    /// The command line or the configuration file is wrong.
    Usage = 2,
    /// Nothing failed, except that a path does not connect.
    Degraded = 3,
    /// Whoever read the output has gone. A shell shows the same for SIGPIPE.
    BrokenPipe = 141,
}

#[derive(Clone, Debug)]
pub struct Error {
    message: String,
    pub status: Status,
    /// Set only if the kernel refused what was written to it.
    pub errno: Option<i32>,
}

impl Error {
    pub fn new(message: impl fmt::Display) -> Self {
        Self {
            message: message.to_string(),
            status: Status::Failure,
            errno: None,
        }
    }

    pub fn usage(message: impl fmt::Display) -> Self {
        Self {
            status: Status::Usage,
            ..Self::new(message)
        }
    }

    /// Puts what was being done before the cause.
    pub fn context(mut self, what: impl fmt::Display) -> Self {
        self.message = format!("{what}: {}", self.message);
        self
    }

    /// Puts advice after the cause.
    pub fn hint(mut self, advice: impl fmt::Display) -> Self {
        self.message = format!("{}; {advice}", self.message);
        self
    }

    /// Gives the same failure in other words.
    pub fn reworded(mut self, message: impl fmt::Display) -> Self {
        self.message = message.to_string();
        self
    }

    pub fn is(&self, errno: i32) -> bool {
        self.errno == Some(errno)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        let mut this = Self::new(&error);
        if error.kind() == io::ErrorKind::BrokenPipe {
            this.status = Status::BrokenPipe;
        }
        this
    }
}

/// Returns a failure with a formatted message.
macro_rules! bail {
    ($($message:tt)*) => {
        return Err($crate::error::Error::new(format_args!($($message)*)))
    };
}
pub(crate) use bail;
