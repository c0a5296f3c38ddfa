// SPDX-License-Identifier: GPL-2.0

//! The files under `/sys/class/rtrs-server`.

use crate::link::Link;
use base::linux::{
    prelude::*,
    sync::{atomic::Relaxed, Arc},
};
use base::sysfs::{Attr, Dir};
use rtrs::{expect_one, Cause};

/// A session's directory and its `paths`, which goes first.
pub(crate) struct SessionDirs {
    paths: Dir,
    _session: Dir,
}

impl SessionDirs {
    pub(crate) fn new(name: &[u8]) -> Result<Self> {
        let class = crate::CLASS.read(|class| class.cloned()).ok_or(ENODEV)?;
        let dir = class.device(name, Arc::new((), GFP_KERNEL)?, &[])?;
        Ok(Self {
            paths: dir.empty_child(b"paths")?,
            _session: dir,
        })
    }
}

/// A path's directory and its `stats`, which goes first.
pub(crate) struct PathDirs {
    _stats: Dir,
    _path: Dir,
}

impl PathDirs {
    pub(crate) fn new(parent: &SessionDirs, link: &Arc<Link>) -> Result<Self> {
        let dir = (parent.paths).child(link.ends.name()?.to_bytes(), link.clone(), &PATH)?;
        Ok(Self {
            _stats: dir.child(b"stats", link.clone(), &STATS)?,
            _path: dir,
        })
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
