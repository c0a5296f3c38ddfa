// SPDX-License-Identifier: GPL-2.0

//! Losing a path while requests are on it.

use std::{
    panic::resume_unwind,
    sync::{
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc::{channel, Receiver, Sender},
    },
    thread,
    time::{Duration, Instant},
};

use super::scratch::{Extent, Scratch, END};
use crate::{
    error::{bail, Error, Result},
    output, path,
    state::Path,
};

const WORKERS: usize = 16;
const LANE: usize = 2 * END / WORKERS;

/// A path may happen to be idle when it is cut, which tests nothing.
const MOST_CUTS: usize = 20;

/// Writes and verifies its own lane, through the mailbox and through chunks. Returns the longest
/// that one request has taken.
fn work(scratch: &Scratch, lane: usize, stop: &AtomicBool, done: Sender<()>) -> Result<Duration> {
    let mut longest = Duration::ZERO;
    let sizes = [4 << 10, 32 << 10].into_iter().cycle().skip(lane);
    for len in sizes.take_while(|_| !stop.load(Relaxed)) {
        let extent = Extent::new(lane * LANE, scratch.block.max(len));
        for request in [Scratch::write, Scratch::verify] {
            let start = Instant::now();
            request(scratch, extent).inspect_err(|_| stop.store(true, Relaxed))?;
            longest = longest.max(start.elapsed());
        }
        // The receiver outlives the workers.
        let _ = done.send(());
    }
    Ok(longest)
}

/// Waits for some requests that end from now on.
fn flows(done: &Receiver<()>) -> Result {
    done.try_iter().for_each(drop);
    (0..WORKERS).try_for_each(|_| done.recv().map_err(Error::new))
}

fn under_load(
    scratch: &Scratch,
    disturb: impl FnOnce(&Receiver<()>) -> Result<String>,
) -> Result<String> {
    let (stop, (sender, done)) = (&AtomicBool::new(false), channel());
    let (detail, longest) = thread::scope(|scope| {
        let spawn = |(lane, sender)| scope.spawn(move || work(scratch, lane, stop, sender));
        let workers: Vec<_> = vec![sender; WORKERS]
            .into_iter()
            .enumerate()
            .map(spawn)
            .collect();
        let detail = disturb(&done).and_then(|detail| flows(&done).map(|()| detail));
        stop.store(true, Relaxed);
        let ends = workers.into_iter().map(|worker| worker.join());
        let ends = ends.map(|end| end.unwrap_or_else(|panic| resume_unwind(panic)));
        (detail, ends.collect::<Result<Vec<_>>>())
    });
    // A worker's failure is the cause of any other.
    let longest = longest?.into_iter().max().unwrap_or_default();
    let (detail, longest) = (detail?, output::duration(longest.as_nanos() as u64));
    scratch.flush()?;
    scratch.verify_all()?;
    Ok(format!("{detail}; the longest took {longest}"))
}

fn failovers(paths: &[Path]) -> u64 {
    let counts = paths.iter().flat_map(|path| path.dir.numbers("stats/rdma"));
    counts.map(|[.., failovers]: [u64; 6]| failovers).sum()
}

/// Cuts `path`, so that its requests move to the other `paths`.
pub fn leave(scratch: &Scratch, paths: &[Path], path: &Path) -> Result<String> {
    under_load(scratch, |done| {
        for _ in 0..MOST_CUTS {
            flows(done)?;
            let before = failovers(paths);
            path.dir.write("disconnect", "1", &[])?;
            flows(done)?;
            let moved = failovers(paths).saturating_sub(before);
            path::reconnect(path)?;
            if moved != 0 {
                return Ok(format!("requests failed over: {moved}"));
            }
        }
        bail!("in {MOST_CUTS} cuts, no request has failed over")
    })
}

/// Cuts the only path, so that requests wait for its return.
pub fn reconnect(scratch: &Scratch, _: &[Path], path: &Path) -> Result<String> {
    under_load(scratch, |done| {
        flows(done)?;
        path::reconnect(path)?;
        Ok("requests waited, since a failover needs a second --path".into())
    })
}
