// SPDX-License-Identifier: GPL-2.0

//! A server and a client on two links. A case runs on the client.

mod case;
mod disk;
mod load;
mod log;
pub(crate) mod server;
mod time;

pub(crate) use base::sysfs::{find, write};
pub(crate) use block::{
    mq::Job,
    storage::{Model, Storage, SECTOR},
    Operation,
};
pub(crate) use case::{case, cases, is_client_in_use, load_client, unload_client};
pub(crate) use disk::{link, map, put, read, try_map, Disk, ADDRESS, MAP, PATH, SESSIONS};
pub(crate) use kernel::{
    error::{code::*, Error, Result},
    sched::{self, now, sleep, MS, SECOND},
};
pub(crate) use load::{flood, Load};
pub(crate) use log::{expect_logged, forget_log, logged};
pub(crate) use server::{cached_device, device, device_with, stamp_on, DEVICE, STAMPED};
pub(crate) use time::{background, wait_for, within, Background};
