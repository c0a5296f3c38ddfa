// SPDX-License-Identifier: GPL-2.0

//! One device is stuck under a greedy client, and every request to another must end in time.

use crate::{faults, mapping::Mapping, turn::await_that, world::World};
use kernel::{
    sched::{self, one_in, pick, spread, MS, SECOND},
    trace::count,
};
use std::rc::Rc;

/// Enough to find that a path is gone and to reconnect, but far less than for ever.
const BOUND: u64 = 100 * SECOND;

fn running(world: &World) -> Vec<Rc<Mapping>> {
    let mut all = world.mappings();
    all.retain(|mapping| mapping.on(|mapping| mapping.cause() == "none") == Some(true));
    all
}

/// Whether disks of two devices run.
pub(crate) fn is_possible(world: &World) -> bool {
    let all = running(world);
    (all.iter()).any(|mapping| mapping.device.number != all[0].device.number)
}

pub(crate) fn play(world: &'static World) {
    let stuck = pick(&running(world)).device;
    let (greedy, healthy): (Vec<_>, Vec<_>) =
        (running(world).into_iter()).partition(|mapping| mapping.device.number == stuck.number);
    for mapping in &healthy {
        mapping.on(|mapping| mapping.store("no_path_timeout", "forever"));
    }
    stuck.storage.suspend(true);
    for _ in 0..4 {
        greedy.iter().for_each(Mapping::start_flood);
    }

    // Without the extension, a client cannot tell a reopen that is slow from one that is lost.
    for _ in 0..pick(&[0, 1, 3]) * u32::from(world.settings.rnbd_extension) {
        sched::sleep(spread(100 * MS));
        let mapping = pick(&greedy);
        match sched::below(4) {
            0 => world.begin(move || world.force_close(stuck)),
            1 => world.begin(move || mapping.turn.with(|| world.unmap(&mapping, true))),
            _ => faults::break_connection(world),
        }
    }
    sched::sleep(spread(if one_in(2) { MS } else { 8 * SECOND }));

    let deadline = sched::now() + BOUND;
    let left = Rc::new(std::cell::Cell::new(healthy.len()));
    for mapping in healthy {
        let left = left.clone();
        world.begin(move || {
            mapping.on(|mapping| {
                while !mapping.probe() {
                    sched::sleep(SECOND);
                }
            });
            left.set(left.get() - 1);
        });
    }
    await_that(|| left.get() == 0 || sched::now() > deadline);
    assert!(
        left.get() == 0,
        "bad neighbour: {} holds up a healthy disk",
        stuck.name
    );
    count("a healthy disk works beside a stuck one");
    stuck.storage.suspend(false);
}
