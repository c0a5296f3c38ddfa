// SPDX-License-Identifier: GPL-2.0

//! Drives the drivers through chosen situations, by sysfs, their disks and the fabric alone.
//!
//! `DIRECTED_SEED=N cargo test -p rnbd-schedules --test directed NAME` takes other orders of the
//! steps, and `DIRECTED_TRACE=1` adds the trace to a failure.

#![deny(unsafe_code)]

mod access;
mod adapters;
mod admission;
mod catalog;
mod copies;
mod data;
mod exports;
mod failover;
mod files;
mod hosts;
mod identity;
mod lab;
mod limits;
mod modes;
mod multipath;
mod neighbours;
mod outage;
mod overdue;
mod power_cuts;
mod races;
mod record;
mod shares;
mod sharing;
mod stopped;
mod typed_lines;
mod waiting;
mod writers;
