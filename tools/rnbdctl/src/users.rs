// SPDX-License-Identifier: GPL-2.0

//! Who uses a mapped disk.

use std::{collections::HashSet, fs, os::unix::fs::OpenOptionsExt, path::Path};

use crate::{
    error::{bail, Result},
    name::plain,
    state::Disk,
    sysfs::Dir,
};

/// The mounts of one namespace.
struct Mounts {
    /// The content of `mountinfo`.
    table: Vec<u8>,
    /// Words that name the namespace, unless it is ours.
    place: String,
}

/// Our namespace first, and then each other one that has a process.
fn namespaces() -> Vec<Mounts> {
    let proc = Path::new("/proc");
    let entries = fs::read_dir(proc).into_iter().flatten().flatten();
    let mut ids: Vec<u32> = entries
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .collect();
    ids.sort_unstable();
    let mut seen = HashSet::new();
    let processes = [None].into_iter().chain(ids.into_iter().map(Some));
    let read = |id: Option<u32>| {
        let dir = proc.join(id.map_or("self".into(), |id| id.to_string()));
        // A process sees only the mounts beneath its root.
        let [namespace, root] = ["ns/mnt", "root"].map(|link| fs::read_link(dir.join(link)).ok());
        let view = (namespace?, root?);
        let table = (!seen.contains(&view)).then(|| fs::read(dir.join("mountinfo")));
        let table = table?.ok()?;
        seen.insert(view);
        let name = Dir::new(dir).text("comm").unwrap_or_default();
        let place = id.map(|id| format!(" in the mount namespace of process {id} ({name})"));
        let place = place.unwrap_or_default();
        Some(Mounts { table, place })
    };
    processes.filter_map(read).collect()
}

impl Mounts {
    /// Where the device with that `number` is mounted.
    fn of(&self, number: &str) -> Vec<String> {
        let lines = self.table.split(|&byte| byte == b'\n').map(plain);
        let mount = |line: String| match line.split(' ').collect::<Vec<_>>()[..] {
            [_, _, device, _, point, ..] if device == number => {
                Some(format!("mounted on {point}{}", self.place))
            }
            _ => None,
        };
        lines.filter_map(mount).collect()
    }
}

/// What is mounted or stacked on the disk or its partitions.
pub fn named(disk: &Disk) -> Vec<String> {
    let namespaces = namespaces();
    let partitions = disk.dir.children().into_iter().map(|(_, dir)| dir);
    let partitions = partitions.filter(|dir| dir.join("partition").exists());
    let mut users = Vec::new();
    for dir in partitions.chain([disk.dir.clone()]) {
        let number = dir.text("dev").unwrap_or_default();
        // Every sandboxed service has a copy of our mounts, which goes when they do.
        let mut mounts = namespaces.iter().map(|mounts| mounts.of(&number));
        users.extend(mounts.find(|found| !found.is_empty()).unwrap_or_default());
        let holders = dir.join("holders").entries().into_iter();
        users.extend(holders.map(|holder| format!("held by {holder}")));
    }
    users
}

/// This also finds swap, a mount that no process can see, and btrfs, whose mounts have no device
/// number.
pub fn has_exclusive_user(node: &Path) -> bool {
    let mut options = fs::File::options();
    let opened = options.read(true).custom_flags(libc::O_EXCL).open(node);
    opened.is_err_and(|error| error.raw_os_error() == Some(libc::EBUSY))
}

/// Those that can be [`named`], or else that something has the disk for itself.
pub fn all(disk: &Disk) -> Vec<String> {
    let mut users = named(disk);
    if users.is_empty() && has_exclusive_user(disk.node.as_ref()) {
        users.push("in exclusive use".into());
    }
    users
}

/// Fails if the kernel keeps content of the disk, as a filesystem, an array or swap does.
pub fn check_unused(disk: &Disk) -> Result {
    let users = all(disk);
    if !users.is_empty() {
        bail!(
            "it is {}, and what that has cached could corrupt it; unmount or stop that first",
            users.join(", ")
        );
    }
    Ok(())
}
