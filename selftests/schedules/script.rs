// SPDX-License-Identifier: GPL-2.0

//! The course of a schedule: map disks, use them in a storm of faults, and take it all down.

use crate::{
    admin::SESSIONS,
    faults,
    machines::{SERVER, SERVER_CTL},
    mapping::Mapping,
    neighbour,
    turn::await_that,
    world::World,
};
use base::sysfs;
use kernel::{
    error::code::ESTALE,
    note,
    sched::{self, below, one_in, pick, spread, Host, MS, SECOND},
    trace::{self, count},
};
use std::{cell::Cell, rc::Rc};

/// How long an act without new faults may take. It is less than the default `no_path_timeout`.
const PATIENCE: u64 = 400 * SECOND;

pub(crate) fn play() {
    trace::read_log(|_, line| {
        let bad = [
            "BUG",
            "broke the protocol",
            "refused a work request",
            "request id is in use",
            "local failure: ENOSPC",
            "local failure: EINVAL",
        ];
        // A server also says that of a connect request which comes twice, or beside a probe.
        let is_connect = line.starts_with("refused ip:");
        assert!(
            is_connect || !bad.iter().any(|bad| line.contains(bad)),
            "logged: {line}"
        );
    });
    let world = World::new();
    // A client that loses its power may leave a reference to it.
    std::mem::forget(rtrs_client::load().expect("rtrs_client loads"));
    act("the start", || {
        world.start(&world.server);
        world.clients.iter().for_each(|client| world.start(client));
        for device in &world.devices {
            world.map(world.any_client(), device);
        }
    });
    storm(world);
    // One time in four, everything is closed in the thick of it.
    if !one_in(4) {
        act("the recovery", || recover(world));
        if neighbour::is_possible(world) {
            act("the bad neighbour", || neighbour::play(world));
            act("the second recovery", || recover(world));
        }
        act("the parting", || part(world));
    }
    act("the end", || take_down(world));
}

/// Runs `f`, which must not take long.
fn act(name: &'static str, f: impl FnOnce()) {
    note!("== {name}");
    let over = Rc::new(Cell::new(false));
    let seen = over.clone();
    sched::spawn(Host::OUTSIDE, "watchdog", move || {
        sched::sleep(PATIENCE);
        if !seen.get() {
            sched::list_tasks().iter().for_each(|task| note!("{task}"));
            panic!("hang: {name} takes for ever");
        }
    });
    f();
    over.set(true);
}

fn storm(world: &'static World) {
    note!("== the storm");
    let strikes = faults::choose();
    let longest = pick(&[100 * MS, 4 * SECOND, 12 * SECOND]);
    for _ in 0..4 + below(40) {
        let strike = pick(&strikes);
        world.begin(move || strike(world));
        sched::sleep(spread(pick(&[2 * MS, longest])));
    }
}

/// Does what an admin would who wants a session's paths back.
fn revive_paths(world: &'static World, mapping: &Mapping) {
    let session = format!("{SESSIONS}/{}", mapping.session);
    mapping.client.on(move || {
        let files = sysfs::find(&session);
        let paths: Vec<_> = files
            .iter()
            .filter_map(|file| file.strip_suffix("/state"))
            .collect();
        // Failures show in the end, as a disk that does not come back.
        if paths.is_empty() {
            let address = world.any_address(SERVER).to_string();
            let _ = sysfs::write(&format!("{session}/add_path"), &address);
        }
        for path in paths {
            // A path that has failed must come back by itself, unless an admin has closed it.
            let is_down = sysfs::read(&format!("{path}/state")).is_ok_and(|s| s != "connected");
            if is_down && world.disconnected.get() {
                let _ = sysfs::write(&format!("{path}/reconnect"), "1");
            }
        }
    });
}

/// Waits for the end of what the storm has begun, which may need a path.
fn calm_down(world: &'static World) {
    while world.under_way.get() != 0 {
        world.mappings().iter().for_each(|m| revive_paths(world, m));
        sched::sleep(2 * SECOND);
    }
}

/// Waits until every cut and stall is over, and every path that one has hurt is known to be lost.
fn await_aftermath(world: &World) {
    let (start, settings) = (sched::now(), &world.settings);
    let by_default = if settings.rtrs_extensions {
        9000
    } else {
        35_000
    };
    let silence = u64::from(settings.heartbeat_timeout_ms.unwrap_or(by_default)) * MS;
    let mended = rdma::fabric::mended_at().max(start + faults::STALL);
    sched::sleep(mended - start + 2 * silence + 2 * SECOND);
    // Requests may still wait for the server to drop a path. Idle heartbeats are most of the cost
    // of a schedule, so only some go on without such a reason.
    let idles = one_in(10);
    while sched::now() < start + 100 * SECOND
        && (idles || world.mappings().iter().any(|mapping| mapping.is_in_use()))
    {
        sched::sleep(SECOND);
    }
}

/// Every disk must come back, or be stopped for a reason.
fn recover(world: &'static World) {
    calm_down(world);
    world.devices.iter().for_each(|d| d.storage.fail_flushes(0));
    await_aftermath(world);
    for mapping in world.mappings() {
        revive_paths(world, &mapping);
        mapping.on(|mapping| mapping.store("io_timeout", "0"));
        while mapping.on(|mapping| !is_settled(world, mapping)) == Some(true) {
            sched::sleep(SECOND);
            revive_paths(world, &mapping);
        }
    }
}

fn is_settled(world: &World, mapping: &Mapping) -> bool {
    let (cause, device, settings) = (mapping.cause(), mapping.device, &world.settings);
    note!("{}@{}: {cause}", device.name, mapping.session);
    let hears_news = settings.rnbd_extension && settings.rtrs_extensions;
    let rebooted = device.claim_ended.get() && world.server.power_cuts.get() != 0;
    let may_stop = device.may_stop.get() || rebooted;
    match cause.as_str() {
        // Without news from the server, only a request shows that the device was closed.
        "none" if !hears_news && !mapping.probe() => return false,
        // The error of a flush that the server made itself goes to the client's next.
        "none" if device.may_lose.get() && !mapping.can_flush() => return false,
        "none" if settings.rnbd_extension && !mapping.has_grown() => return false,
        "none" => {
            assert!(
                !mapping.is_overtaken(),
                "two writers: a disk that was overtaken runs"
            );
            mapping.verify();
            return true;
        }
        "lost-writes" => {
            assert!(device.may_lose.get(), "needless stop: {cause}");
            mapping.probe();
            mapping.accept_loss();
        }
        "closed-by-server" => faults::remap(mapping),
        "timed-out" => {
            assert!(device.may_fail.get(), "needless stop: {cause}");
            assert!(!mapping.probe(), "a disk that has timed out does I/O");
            count("a disk has timed out");
            faults::remap(mapping);
        }
        // Without the extension a disk is not told why it may not write again, and reads on.
        "read-only"
            if !settings.rnbd_extension && mapping.store("remap_device", "1") == Err(ESTALE) =>
        {
            assert!(may_stop, "needless stop: {cause}");
            assert!(
                !mapping.probe(),
                "two writers: a disk that is barred writes"
            );
            return true;
        }
        "not-allowed" | "read-only" if !hears_news => faults::remap(mapping),
        _ if mapping.show("io") == "stopped" => {
            assert!(may_stop, "needless stop: {cause}");
            assert!(!mapping.probe(), "a disk that is stopped does I/O");
            count("a disk is stopped at the end");
            return true;
        }
        _ => (),
    }
    false
}

/// Unmaps some disks that run, whose claims must go, and leaves the others to an unload.
fn part(world: &'static World) {
    for mapping in world.mappings() {
        let runs = mapping.on(|mapping| mapping.cause() == "none") == Some(true);
        if runs && one_in(2) {
            world.unmap(&mapping, false);
            let claims = world
                .server
                .on(|| sysfs::read(&format!("{SERVER_CTL}/claims")));
            let claims = claims.and_then(Result::ok).expect("a list of claims");
            let session = mapping.client.on_server(&mapping.session);
            let own = format!(" {session} {}", mapping.device.name);
            let is_left = mapping.writer.is_some() && claims.lines().any(|c| c.ends_with(&own));
            assert!(!is_left, "leak: an unmap leaves a claim: {claims}");
        }
    }
    if one_in(2) {
        for mapping in world.mappings.take() {
            mapping.withdraw();
            count("a module is unloaded with a disk");
        }
    }
}

fn take_down(world: &'static World) {
    loop {
        for mapping in world.mappings() {
            world.begin(move || mapping.turn.with(|| world.unmap(&mapping, one_in(2))));
        }
        calm_down(world);
        if world.mappings().is_empty() {
            break;
        }
    }
    for machine in world.clients.iter().chain([&world.server]) {
        world.begin(|| machine.unload());
    }
    await_that(|| world.under_way.get() == 0);
}
