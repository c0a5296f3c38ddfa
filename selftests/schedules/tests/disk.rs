// SPDX-License-Identifier: GPL-2.0

//! Maps a disk through the drivers, without faults. A process makes one run, so this is one test.

use base::sysfs;
use block::{
    mq::{Job, User},
    storage::{Model, Storage, SECTOR},
};
use kernel::sched;

const SECTORS: usize = 1024;

fn run(disk: &User, job: Job) -> Vec<u8> {
    let mut jobs = [job];
    disk.run(&mut jobs, false, |_, _, result| assert_eq!(result, Ok(())));
    let [job] = jobs;
    job.data
}

fn use_disk(storage: &Storage) {
    let _rtrs = rtrs_client::load().unwrap();
    let _rnbd = rnbd_client::load().unwrap();
    let line = "sessname=one path=ip:10.1.0.1 device_path=/dev/vm";
    sysfs::write("/sys/class/rnbd-client/ctl/map_device", line).unwrap();
    let disk = User::open("/sys/block/rnbd0", true).unwrap();

    // By mailbox, and by chunk.
    for (start, sectors) in [(3, 1), (8, 8), (21, 17), (500, disk.max_sectors())] {
        let data: Vec<_> = (0..sectors * SECTOR)
            .map(|_| sched::below(256) as u8)
            .collect();
        let durable = || -> Vec<_> {
            (start..start + sectors)
                .flat_map(|n| storage.durable(n).to_vec())
                .collect()
        };
        run(&disk, Job::write(start as u64, data.clone(), false));
        assert!(run(&disk, Job::read(start as u64, sectors)) == data);
        assert!(durable() != data);
        run(&disk, Job::flush());
        assert!(durable() == data);
    }

    drop(disk);
    sysfs::write("/sys/block/rnbd0/rnbd/unmap_device", "normal").unwrap();
    assert!(User::open("/sys/block/rnbd0", false).is_err());
}

#[test]
fn data_reaches_the_medium_and_comes_back() {
    sched::run(0, || {
        let model = Model {
            name: "vm".into(),
            wwid: None,
            sectors: SECTORS,
            write_cache: true,
            fua: true,
            tags: 4,
        };
        let storage = Storage::install(1, model, Box::new(|_, _| ()));
        sched::on(sched::boot(1), "shell", || {
            let modules = (rtrs_server::load().unwrap(), rnbd_server::load().unwrap());
            sysfs::write("/sys/class/rnbd-server/ctl/allow", "ip:10.2.0.1 /dev/vm rw").unwrap();
            std::mem::forget(modules);
        });
        sched::on(sched::boot(2), "shell", || use_disk(storage)).unwrap();
    });
}
