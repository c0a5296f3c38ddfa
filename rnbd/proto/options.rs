// SPDX-License-Identifier: GPL-2.0

//! The line that is written to `map_device` or `discover`.

use super::{
    access::AccessMode,
    host::{KeyText, KEY_MARK},
    name::Name,
    outage::NoPathTimeout,
    text,
};
use core::fmt;

/// The server's port unless `dest_port` says otherwise.
pub const DEFAULT_PORT: u16 = 1234;
/// How many paths one line may give.
pub const MAX_PATHS: usize = 6;
/// sysfs cuts a write at a page, so a line of this length may have lost its end.
const MAX_LINE: usize = 4096;

/// Why a line is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Problem {
    /// There is no such option.
    Unknown,
    /// It has no value.
    Empty,
    /// It is required and absent.
    Missing,
    /// Its value is not what this text describes.
    Value(&'static str),
    /// It is given twice, with different values.
    Conflict,
    /// There are more than [`MAX_PATHS`].
    TooMany,
    /// The line fills a page.
    LineTooLong,
    /// A key stands in a word other than option `key`, from where it could reach the log.
    StrayKey,
}

/// A refused line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BadOption<'a> {
    /// The option's name as written.
    pub option: &'a [u8],
    /// What is wrong with it.
    pub problem: Problem,
}

impl fmt::Display for BadOption<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let option = self.option.get(..64).unwrap_or(self.option).escape_ascii();
        match self.problem {
            Problem::Unknown => write!(f, "unknown option '{option}'"),
            Problem::Empty => write!(f, "option '{option}' has no value"),
            Problem::Missing => write!(f, "option '{option}' is missing"),
            Problem::Value(expected) => write!(f, "option '{option}' must be {expected}"),
            Problem::Conflict => write!(f, "option '{option}' is given with different values"),
            Problem::TooMany => write!(f, "option '{option}' is given more than {MAX_PATHS} times"),
            Problem::LineTooLong => write!(f, "the line has {MAX_LINE} bytes or more"),
            Problem::StrayKey => f.write_str("a key must follow 'key=', with no space"),
        }
    }
}

/// A `path` option. The addresses are for RTRS to parse.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PathOption<'a> {
    /// The value as written.
    pub text: &'a [u8],
    /// The server's port on this path.
    pub port: u16,
}

/// A whole, valid line.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MapOptions<'a> {
    /// `sessname`.
    pub session: Name,
    /// `key`.
    pub key: Option<KeyText<'a>>,
    /// `device_path`, which only a line for `discover` may leave empty.
    pub device: Name,
    /// The port for paths that are added later.
    pub port: u16,
    /// `access_mode`.
    pub mode: AccessMode,
    /// `nr_poll_queues`.
    pub poll_queues: u32,
    /// `no_path_timeout`.
    pub no_path_timeout: NoPathTimeout,
    /// `io_timeout`, in seconds; 0 for none.
    pub io_timeout: u32,
    /// `takeover`: whether the map may take another host's claim.
    pub takeover: bool,
    /// `protect_writes`.
    pub protect_writes: bool,
    /// `heartbeat_timeout_ms`.
    pub heartbeat_timeout_ms: Option<u32>,
    /// `retry_delay_ms`.
    pub retry_delay_ms: Option<u32>,
    /// `tos`.
    pub tos: Option<u32>,
    paths: [Option<PathOption<'a>>; MAX_PATHS],
}

impl<'a> MapOptions<'a> {
    /// Parses `line` on a machine that has `cpus` possible CPUs.
    pub fn parse(line: &'a [u8], cpus: u32) -> Result<Self, BadOption<'a>> {
        let options = Self::parse_discover(line, cpus)?;
        let (option, problem) = (b"device_path", Problem::Missing);
        (options.device != Name::default())
            .then_some(options)
            .ok_or(BadOption { option, problem })
    }

    /// The same, for a line that need name no device.
    pub fn parse_discover(line: &'a [u8], cpus: u32) -> Result<Self, BadOption<'a>> {
        let refuse = |option, problem| BadOption { option, problem };
        if line.len() >= MAX_LINE {
            return Err(refuse(b"", Problem::LineTooLong));
        }

        let mut seen = Seen::default();
        for word in text::words(line) {
            let (option, value) = text::split_once(word, b'=').unwrap_or((word, b""));
            let is_mark = |part: &[u8]| part.eq_ignore_ascii_case(KEY_MARK.as_bytes());
            if option != b"key" && word.windows(KEY_MARK.len()).any(is_mark) {
                return Err(refuse(b"", Problem::StrayKey));
            }
            seen.take(option, value, cpus)
                .map_err(|problem| refuse(option, problem))?;
        }
        seen.apply_trailing_port()
            .map_err(|problem| refuse(b"dest_port", problem))?;

        Ok(Self {
            session: seen.session.ok_or(refuse(b"sessname", Problem::Missing))?,
            key: seen.key,
            device: seen.device.unwrap_or_default(),
            port: seen.port.unwrap_or(DEFAULT_PORT),
            mode: seen.mode.unwrap_or(AccessMode::ReadWrite),
            poll_queues: seen.poll_queues.unwrap_or(0),
            no_path_timeout: seen.no_path_timeout.unwrap_or(NoPathTimeout::DEFAULT),
            io_timeout: seen.io_timeout.unwrap_or(0),
            takeover: seen.takeover.unwrap_or(true),
            protect_writes: seen.protect_writes.unwrap_or(true),
            heartbeat_timeout_ms: seen.heartbeat_timeout_ms,
            retry_delay_ms: seen.retry_delay_ms,
            tos: seen.tos,
            paths: seen.paths,
        })
    }

    /// The paths, in the order given.
    pub fn paths(&self) -> impl Iterator<Item = &PathOption<'a>> {
        self.paths.iter().flatten()
    }
}

/// Parses the decimal seconds of an `io_timeout`.
pub fn io_timeout(word: &[u8]) -> Option<u32> {
    match NoPathTimeout::parse(word)? {
        NoPathTimeout::Seconds(seconds) => Some(seconds),
        NoPathTimeout::Forever => None,
    }
}

/// The options so far.
#[derive(Default)]
struct Seen<'a> {
    session: Option<Name>,
    key: Option<KeyText<'a>>,
    device: Option<Name>,
    paths: [Option<PathOption<'a>>; MAX_PATHS],
    port: Option<u16>,
    /// No path has come since the last `dest_port`.
    port_unused: bool,
    ports_differ: bool,
    mode: Option<AccessMode>,
    poll_queues: Option<u32>,
    no_path_timeout: Option<NoPathTimeout>,
    io_timeout: Option<u32>,
    takeover: Option<bool>,
    protect_writes: Option<bool>,
    heartbeat_timeout_ms: Option<u32>,
    retry_delay_ms: Option<u32>,
    tos: Option<u32>,
}

impl<'a> Seen<'a> {
    fn take(&mut self, option: &[u8], value: &'a [u8], cpus: u32) -> Result<(), Problem> {
        const MILLISECONDS: &str = "a number of milliseconds";

        let up_to = |max: u32| {
            let number: u32 = text::number(value).ok()?.try_into().ok()?;
            (number <= max).then_some(number)
        };
        let yes_or_no = text::either(value, "yes", "no");
        let result = match option {
            b"sessname" => set(
                &mut self.session,
                Name::new(value).filter(|_| !value.iter().any(|byte| b"/.".contains(byte))),
                "at most 254 bytes, without '/' or '.'",
            ),
            b"device_path" => set(&mut self.device, Name::new(value), "at most 254 bytes"),
            b"key" => set(
                &mut self.key,
                KeyText::parse(value).ok(),
                "the line of a key file: rtrs-key-1:HOST:SECRET",
            ),
            b"path" => self.add_path(value),
            b"dest_port" => self.set_port(up_to(u32::MAX).and_then(|port| port.try_into().ok())),
            b"access_mode" => set(
                &mut self.mode,
                AccessMode::parse(value),
                "ro, rw, migration or shared",
            ),
            b"nr_poll_queues" => set(
                &mut self.poll_queues,
                (value == b"-1").then_some(cpus).or(up_to(cpus)),
                "-1, or from 0 to the number of possible CPUs",
            ),
            b"no_path_timeout" => set(
                &mut self.no_path_timeout,
                NoPathTimeout::parse(value),
                "from 0 to 2147483 seconds, or forever",
            ),
            b"io_timeout" => set(
                &mut self.io_timeout,
                io_timeout(value),
                "from 0 to 2147483 seconds",
            ),
            b"takeover" => set(&mut self.takeover, yes_or_no, "yes or no"),
            b"protect_writes" => set(&mut self.protect_writes, yes_or_no, "yes or no"),
            b"heartbeat_timeout_ms" => set(
                &mut self.heartbeat_timeout_ms,
                up_to(u32::MAX),
                MILLISECONDS,
            ),
            b"retry_delay_ms" => set(&mut self.retry_delay_ms, up_to(u32::MAX), MILLISECONDS),
            b"tos" => set(&mut self.tos, up_to(255), "from 0 to 255"),
            _ => return Err(Problem::Unknown),
        };
        match value {
            [] => Err(Problem::Empty),
            _ => result,
        }
    }

    fn add_path(&mut self, text: &'a [u8]) -> Result<(), Problem> {
        let port = self.port.unwrap_or(DEFAULT_PORT);
        let free = self.paths.iter_mut().find(|path| path.is_none());
        *free.ok_or(Problem::TooMany)? = Some(PathOption { text, port });
        self.port_unused = false;
        Ok(())
    }

    fn set_port(&mut self, port: Option<u16>) -> Result<(), Problem> {
        let port = port.ok_or(Problem::Value("from 0 to 65535"))?;
        if self.port.replace(port).is_some_and(|old| old != port) {
            if self.port_unused {
                return Err(Problem::Conflict);
            }
            self.ports_differ = true;
        }
        self.port_unused = true;
        Ok(())
    }

    /// A port applies to the paths after it. With none after it, it can only mean all of them.
    fn apply_trailing_port(&mut self) -> Result<(), Problem> {
        let Some(port) = self.port.filter(|_| self.port_unused) else {
            return Ok(());
        };
        if self.ports_differ {
            return Err(Problem::Conflict);
        }
        for path in self.paths.iter_mut().flatten() {
            path.port = port;
        }
        Ok(())
    }
}

fn set<T: PartialEq>(
    slot: &mut Option<T>,
    value: Option<T>,
    expected: &'static str,
) -> Result<(), Problem> {
    let value = value.ok_or(Problem::Value(expected))?;
    if slot.as_ref().is_some_and(|old| *old != value) {
        return Err(Problem::Conflict);
    }
    *slot = Some(value);
    Ok(())
}
