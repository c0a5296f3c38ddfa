// SPDX-License-Identifier: GPL-2.0

//! The files under `/sys/class/rtrs-server`.

use crate::link::Link;
use base::{
    prelude::*,
    sysfs::{Attr, Class, Dir},
};
use rtrs::{expect_one, Cause};

pub(crate) static CLASS: Rcu<Arc<Class>> = Rcu::new();

/// A session's directory with its `paths`, or a path's with its `stats`. The inner one goes first.
pub(crate) struct Dirs {
    inner: Dir,
    _outer: Dir,
}

impl Dirs {
    pub(crate) fn session(name: &[u8]) -> Result<Self> {
        let class = CLASS.read(|class| class.cloned()).ok_or(ENODEV)?;
        let dir = class.device(name, Arc::new((), GFP_KERNEL)?, &[])?;
        let inner = dir.empty_child(b"paths")?;
        Ok(Self { inner, _outer: dir })
    }

    pub(crate) fn path(session: &Self, link: &Arc<Link>) -> Result<Self> {
        let dir = (session.inner).child(link.ends.name()?.to_bytes(), link.clone(), &PATH)?;
        let inner = dir.child(b"stats", link.clone(), &STATS)?;
        Ok(Self { inner, _outer: dir })
    }
}

static PATH: [Attr<Link>; 6] = [
    Attr::ro(c"hca_name", |link, page| {
        writeln!(page, "{}", link.ends.adapter())
    }),
    Attr::ro(c"hca_port", |link, page| {
        writeln!(page, "{}", link.ends.port)
    }),
    Attr::ro(c"src_addr", |link, page| {
        writeln!(page, "{}", link.ends.client)
    }),
    Attr::ro(c"dst_addr", |link, page| {
        writeln!(page, "{}", link.ends.server)
    }),
    Attr::ro(c"extensions", |link, page| {
        writeln!(page, "{}", link.terms.features.names())
    }),
    Attr::rw(
        c"disconnect",
        |_, page| writeln!(page, "Usage: echo 1 > disconnect"),
        |link, input| {
            expect_one("disconnect", input)?;
            link.health.fail(Cause::new(ECANCELED, "closed by request"));
            Ok(())
        },
    ),
];

static STATS: [Attr<Link>; 2] = [
    Attr::rw(
        c"rdma",
        |link, page| writeln!(page, "{}", link.traffic),
        |link, input| expect_one("rdma", input).map(|()| link.traffic.reset()),
    ),
    Attr::ro(c"send_queue_waits", |link, page| {
        writeln!(page, "{}", link.send_queue_waits.load(Relaxed))
    }),
];
