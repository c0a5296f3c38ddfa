// SPDX-License-Identifier: GPL-2.0

//! What can happen in a storm.

use crate::{machines::SERVER, mapping::Mapping, world::World};
use kernel::{
    note,
    sched::{self, below, one_in, pick, spread, MS, SECOND},
    trace::count,
};
use rdma::fabric::{self, Route};

/// Each runs in a task of its own.
pub(crate) type Strike = fn(&'static World);

/// How long a task or a device may stall. Without the fence, far longer would let a write go stale.
pub(crate) const STALL: u64 = 5 * SECOND;

/// Chooses what one schedule draws from. Few kinds at a time meet more often, and excuse less.
pub(crate) fn choose() -> Vec<Strike> {
    let all: &[(usize, Strike)] = &[
        (1, flood_disk),
        (4, cut_route),
        (2, cut_client_off),
        (3, break_connection),
        (4, abandon_writes),
        (2, move_disk),
        (1, repeat_connect_request),
        (1, remove_adapter),
        (1, grow_device),
        (3, stall_tasks),
        (3, stall_device),
        (2, stick_device),
        (1, set_io_timeout),
        (1, lower_memory_limit),
        (1, fail_flush),
        (1, run_short_of_memory),
        (1, fill_root_filesystem),
        (1, World::reload_server),
        (2, |world| world.cut_power(&world.server)),
        (2, cut_power_under_writes),
        (1, |world| world.cut_power(world.any_client())),
        (3, World::change_paths),
        (3, |world| world.map(world.any_client(), world.any_device())),
        (1, unmap),
        (1, set_timeout),
        (2, |world| world.with_any_disk(change_mode)),
        (2, World::replace_key),
        (1, World::pose_as_host),
        (1, |world| world.with_any_disk(remap)),
        (2, |world| world.with_any_disk(Mapping::accept_loss)),
        (1, World::read_everything),
        (1, |world| for_a_while(world, World::restrict)),
        (1, |world| for_a_while(world, World::cut_out_address)),
        (1, |world| world.force_close(world.any_device())),
        (1, |world| world.disconnect_on_server()),
        (1, |world| world.release(world.any_device())),
    ];
    let odds = pick(&[1, 2, 3, 4]);
    let chosen = all.iter().filter(|_| one_in(odds));
    let mut strikes: Vec<_> = chosen.flat_map(|&(n, strike)| vec![strike; n]).collect();
    strikes.extend(vec![use_disk as Strike; 1 + strikes.len() / 2]);
    strikes
}

pub(crate) fn use_disk(world: &'static World) {
    world.any_mapping().inspect(|mapping| mapping.start_user());
}

fn flood_disk(world: &'static World) {
    world.any_mapping().inspect(|mapping| mapping.start_flood());
}

fn cut(routes: &[Route], span: u64) {
    for route in routes {
        note!("{} to {} is cut for {} ms", route.from, route.to, span / MS);
        route.cut(span);
    }
}

fn route_from(from: fabric::Address) -> Route {
    let machine = SERVER;
    let to = fabric::Address { machine, ..from };
    Route { from, to }
}

fn routes_from(world: &World, machine: u8) -> Vec<Route> {
    let route = |network| route_from(fabric::Address { machine, network });
    (0..world.settings.networks).map(route).collect()
}

fn cut_route(world: &'static World) {
    count("faults: a route is cut");
    let route = route_from(world.any_address(world.any_client().number));
    let both = [route, route.back()];
    cut(
        &both[pick(&[0..1, 1..2, 0..2])],
        below(pick(&[1, 4, 12, 50]) * SECOND),
    );
    use_disk(world);
}

fn cut_client_off(world: &'static World) {
    count("faults: a client is cut off");
    let (machine, span) = (
        world.any_client().number,
        below(pick(&[4, 12, 50]) * SECOND),
    );
    for route in routes_from(world, machine) {
        cut(&[route, route.back()], span);
    }
}

pub(crate) fn break_connection(world: &'static World) {
    count("faults: a connection breaks at one end");
    let route = route_from(world.any_address(world.any_client().number));
    pick(&[route, route.back()]).break_connection();
}

/// A client gives up on paths whose writes are only slow, and goes on writing the same sectors.
fn abandon_writes(world: &'static World) {
    let Some(mapping) = world.any_mapping() else {
        return;
    };
    count("faults: a client abandons writes that are late");
    let mut routes = routes_from(world, mapping.client.number);
    if one_in(2) {
        routes = vec![pick(&routes)];
    }
    let span = 100 * MS + below(2 * SECOND);
    match one_in(2) {
        true => cut(&routes, span),
        false => mapping.device.storage.stall(span),
    }
    mapping.start_writers();
    sched::sleep(MS + spread(20 * MS));
    // Now and then the server hears of it only when the client is back.
    if one_in(2) {
        cut(&routes, 5 * MS);
    }
    routes.iter().for_each(|route| route.break_connection());
}

/// A writer is away, or is made to look so, while another host maps its device.
fn move_disk(world: &'static World) {
    let Some(mapping) = world.any_mapping() else {
        return;
    };
    count("faults: a disk is moved");
    let (device, span) = (mapping.device, below(20 * SECOND));
    if one_in(2) {
        device.storage.stall(below(STALL));
    }
    mapping.start_writers();
    sched::sleep(spread(5 * MS));
    for route in routes_from(world, mapping.client.number) {
        cut(&[route, route.back()], span);
        route.back().break_connection();
    }
    if one_in(3) {
        world.force_close(device);
    }
    sched::sleep(spread(span));
    match one_in(4) {
        true => world.release(device),
        false => (world.clients.iter()).for_each(|client| world.map(client, device)),
    }
}

/// The server loses power at some step of a device, and perhaps again at one of the replay.
fn cut_power_under_writes(world: &'static World) {
    let Some(mapping) = world.any_mapping() else {
        return;
    };
    mapping.start_writers();
    for _ in 0..pick(&[1, 1, 2]) {
        let storage = mapping.device.storage;
        storage.await_step(20 * SECOND);
        (0..spread(40)).for_each(|_| storage.await_step(5 * MS));
        world.cut_power(&world.server);
    }
}

fn repeat_connect_request(_: &'static World) {
    count("faults: a connect request comes again");
    fabric::repeat_connect_request();
}

fn remove_adapter(world: &'static World) {
    let address = world.any_address(pick(&[SERVER, world.any_client().number]));
    if address.has_adapter() {
        count("faults: an adapter is removed");
        use_disk(world);
        sched::sleep(spread(2 * MS));
        address.remove_adapter();
        sched::sleep(spread(10 * SECOND));
        address.add_adapter();
    }
}

fn grow_device(world: &'static World) {
    world.with_any_disk(|mapping| {
        let storage = mapping.device.storage;
        storage.resize(storage.sectors() + 8);
        if one_in(2) {
            return count("a device grows, and nobody tells its clients");
        }
        mapping.device.resized_by_hand.set(true);
        // Only a disk that is open takes it.
        if mapping
            .store("resize", &storage.sectors().to_string())
            .is_ok()
        {
            count("admin: a disk grows");
        }
    });
}

fn stall_tasks(world: &'static World) {
    if let Some(host) = sched::running(pick(&[SERVER, world.any_client().number])) {
        count("faults: tasks stall");
        sched::stall(host, pick(&[2, 4, 10]), below(STALL) >> below(4));
        use_disk(world);
    }
}

fn stall_device(world: &'static World) {
    count("faults: a device stalls");
    world.any_device().storage.stall(below(STALL) >> below(4));
    use_disk(world);
}

fn stick_device(world: &'static World) {
    let storage = world.any_device().storage;
    count("faults: a device is stuck");
    storage.suspend(true);
    world.mappings().iter().for_each(Mapping::start_flood);
    use_disk(world);
    sched::sleep(spread(20 * SECOND));
    storage.suspend(false);
}

fn set_io_timeout(world: &'static World) {
    world.with_any_disk(|mapping| {
        mapping.device.may_fail.set(true);
        fabric::allow_late_writes();
        (mapping.store("io_timeout", pick(&["1", "3"]))).expect("a timeout");
    });
}

/// Greedy clients find that their paths cannot grow, or come back.
fn lower_memory_limit(world: &'static World) {
    count("faults: max_memory_mb is lowered");
    rtrs_server::params::max_memory_mb.set(pick(&[4, 10, 20]));
    world.mappings().iter().for_each(Mapping::start_flood);
    sched::sleep(spread(10 * SECOND));
    rtrs_server::params::max_memory_mb.set(0);
}

fn fail_flush(world: &'static World) {
    let device = world.any_device();
    device.allow_loss();
    device.rights.may_replay.set(true);
    device.storage.fail_flushes(1);
}

fn run_short_of_memory(world: &'static World) {
    count("faults: memory is short");
    let machine = pick(&[SERVER, world.any_client().number]);
    kernel::alloc::fail_one_in(Some((machine, pick(&[3, 30, 300]))));
    sched::sleep(spread(10 * SECOND));
    kernel::alloc::fail_one_in(None);
}

fn fill_root_filesystem(world: &'static World) {
    count("faults: the record cannot be written");
    let span = spread(10 * SECOND);
    world.record_full_until.set(sched::now() + span);
    block::fs::refuse_writes(span);
}

fn unmap(world: &'static World) {
    if let Some(mapping) = world.any_mapping() {
        mapping.turn.try_with(|| world.unmap(&mapping, one_in(2)));
        sched::sleep(spread(SECOND));
        world.map(world.any_client(), mapping.device);
    }
}

fn set_timeout(world: &'static World) {
    world.with_any_disk(|mapping| {
        mapping.device.may_fail.set(true);
        let timeout = pick(&["0", "1", "forever"]);
        mapping
            .store("no_path_timeout", timeout)
            .expect("a timeout");
    });
}

/// Every map asks for `rw`, so the device still has one writer at a time.
fn change_mode(mapping: &Mapping) {
    let mode = pick(&["rw", "migration", "shared", "shared"]);
    if mapping.writer.is_some() && mapping.store("access_mode", mode).is_ok() {
        count("admin: a mode is changed");
    }
}

pub(crate) fn remap(mapping: &Mapping) {
    if mapping.store("remap_device", "1").is_ok() {
        count("admin: a disk is remapped");
    }
}

fn for_a_while(world: &'static World, change_rules: fn(&World)) {
    change_rules(world);
    sched::sleep(spread(20 * SECOND));
    world.allow_all();
}
