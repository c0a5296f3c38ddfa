// SPDX-License-Identifier: GPL-2.0

//! What to do about a disk that cannot do its I/O.
//!
//! Whoever follows these to the letter must not lose data. So none suggests `--force`, and none
//! lets a disk go on beneath something that has cached its content.

use crate::name::Name;

const LET_GO: &str = "unmount it and stop whatever else uses it";

pub fn next_step(
    node: &str,
    cause: Option<&str>,
    is_open: bool,
    has_copies: bool,
) -> Option<String> {
    let unmap = format!("{LET_GO}, and run `rnbdctl unmap {node}`");
    let unless_written = |command: &str| {
        format!(
            "if nobody else has written to the device meanwhile, run `rnbdctl {command} {node}`; \
             otherwise {unmap}"
        )
    };
    Some(match cause {
        None if is_open => return None,
        None => unless_written("recover"),
        Some("no-path") => format!(
            "bring the server or a link back; `rnbdctl recover {node}` tries each path at once"
        ),
        Some("replaying") => "wait; the I/O goes on by itself when the replay has ended; if it fails meanwhile, see `dmesg` on the server".into(),
        Some("server-starting") => "run `rnbdctl apply` on the server".into(),
        Some("device-gone") => "bring the same device back under its name on the server".into(),
        Some("device-busy") => format!(
            "find what uses the device on the server; if that only reads, stop it; \
             otherwise first {unmap}"
        ),
        Some("stalled") => "run `rnbdctl doctor` on the server, and mend the device that it names; \
             the I/O then goes on by itself"
            .into(),
        Some("timed-out") => format!(
            "{LET_GO}, or remove it from its mirror; when `rnbdctl doctor` on the server finds \
             its device no longer stalled, run `rnbdctl remap {node}`; then check its filesystem, \
             or add it to its mirror again"
        ),
        Some("record-unwritable") => "run `rnbdctl doctor` on the server".into(),
        Some("not-allowed" | "read-only") => format!(
            "if the disk is still this host's, see on the server that `rnbdctl allow` has a rule \
             for it and that the device is not read-only; otherwise {unmap}"
        ),
        Some("closed-by-server") => unless_written("remap"),
        Some("lost-writes") => format!(
            "{LET_GO}; if it then stays stopped, run `rnbdctl recover --accept-lost-writes {node}`; \
             check its filesystem, or resync its mirror in full, before it is used again"
        ),
        Some("another-writer" | "local-writer" | "no-record") => format!(
            "{unmap}; map it again only when neither the server nor another host uses the device"
        ),
        Some("another-device") if has_copies => format!(
            "{LET_GO}; this host may have the only copy of some writes, so put the right device \
             back under its name on the server, and run `rnbdctl remap {node}`"
        ),
        Some("another-device" | "unknown-device") => format!(
            "{unmap}; make sure on the server that the name leads to the right device, \
             and only then map it again"
        ),
        Some(_) => "see `dmesg` on the server".into(),
    })
}

/// Why a disk's writes cost more than they need to or are at risk, given its `writes`, and the fix.
pub fn writes(writes: &str) -> Option<(String, String)> {
    let (why, fix) = match writes {
        "unprotected" => {
            let risk =
                "are not protected, so a reboot of the server can lose some and stop the disk";
            return Some((
                risk.into(),
                "set protect_writes = true, unless that is meant".into(),
            ));
        }
        "through no-record" => (
            "its server keeps no record of writers",
            "run the Rust server there",
        ),
        "through no-identity" => ("its device has no identity", "give it one on the server"),
        "through no-pool" => (
            "there is no pool for their copies",
            "see copy_pool_kb and `dmesg`",
        ),
        "through no-flushes" => {
            let cost =
                "each wait for the medium, because the device has gained a cache since the map";
            return Some((cost.into(), "map it anew when you can".into()));
        }
        _ => return None,
    };
    Some((
        format!(
            "each wait for the medium, which on a slow device can cost most of their speed, \
             because {why}"
        ),
        format!(
            "{fix}; or set protect_writes = false, and accept that an outage with unflushed \
             writes stops the disk"
        ),
    ))
}

/// What to do on the server about a device whose requests are overdue.
pub fn stalled_export(backing: &Name) -> String {
    format!(
        "find what holds up {backing} or a device beneath it, with `dmesg` and `dmsetup info`; \
         its overdue writes may still land, so let nothing else write to it until they have ended"
    )
}

/// What may go wrong if the disk is reopened by force.
pub fn at_stake(node: &str, cause: Option<&str>) -> String {
    let own = match cause {
        Some("lost-writes") => "writes that were acknowledged may be missing from it",
        Some("timed-out") => "a write that failed may or may not have reached it",
        Some("another-device" | "unknown-device") => {
            "its name may now lead to other data, which writes would destroy"
        }
        _ => "somebody else may have written to it, or may still need it",
    };
    format!(
        "forcing {node}: {own}; a host that has a claim on it but no session loses it, and a program \
         that still has it open may corrupt it; copies of unflushed writes are dropped; check its content before it is used"
    )
}
