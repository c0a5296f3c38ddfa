// SPDX-License-Identifier: GPL-2.0

//! The end of an export's I/O so far: it is waited for, flushed, and taken off the record.
//!
//! No step here waits for the device, which may be stuck.

use crate::{
    acl::Enforcement,
    claims::CloseReason,
    export::{Export, ExportInfo},
    exporter::Exporter,
    io::{Flight, Target},
    proto::{digest::Digest, name::Name, record::Writer},
};
use base::prelude::*;
use block::{
    bio::{Completion, Pool, Submitter},
    device::BlockDevice,
};

struct Flushed(Arc<SetOnce<Result>>, Arc<Bell>);

impl Completion for Flushed {
    type Target = Target;

    fn done(self, result: Result) {
        self.0.populate(result);
        self.1.ring();
    }
}

struct Flush {
    _bio: Pool<Flushed>,
    result: Arc<SetOnce<Result>>,
    /// Its own. That ends after the result, once no work item runs this module's code for it.
    flight: Arc<Flight>,
}

pub(crate) struct Ending {
    session: Name,
    info: Arc<ExportInfo>,
    device: Arc<BlockDevice>,
    flight: Arc<Flight>,
    write_through: bool,
    /// The key of the device's record, if the export was one of its attached writers.
    claim: Option<Digest>,
    /// What becomes of that claim, unless it goes on.
    how: Option<CloseReason>,
    flush: Option<Flush>,
    /// The export, if it is closed. It keeps its directory until the end.
    pub(crate) closed: Option<KBox<Export>>,
}

impl Ending {
    /// For the targets of `export` that have been replaced. With `how`, it is a writer no more.
    pub(crate) fn new(session: &Name, export: &mut Export, how: Option<CloseReason>) -> Self {
        let claim = export.claim;
        export.claim.take_if(|_| how.is_some());
        Self {
            session: session.clone(),
            info: export.info.clone(),
            device: export.backing.device.clone(),
            flight: export.flight.clone(),
            write_through: export.write_through,
            claim,
            how,
            flush: None,
            closed: None,
        }
    }

    /// Goes on as far as it can, and returns whether it is over. Otherwise `bell` will be rung,
    /// unless this fails for want of memory.
    pub(crate) fn advance(&mut self, exporter: &Exporter, bell: &Arc<Bell>) -> Result<bool> {
        if self.flush.is_none() {
            if !self.flight.is_drained() {
                return Ok(false);
            }
            if self.flight.written.load(Relaxed) && !self.write_through {
                self.start_flush(bell)?;
            }
        }
        let outcome = |flush: &Flush| flush.result.copy().filter(|_| flush.flight.is_drained());
        match self.flush.as_ref().map_or(Some(Ok(())), outcome) {
            None => Ok(false),
            Some(flushed) => {
                self.finish(exporter, flushed);
                Ok(true)
            }
        }
    }

    fn start_flush(&mut self, bell: &Arc<Bell>) -> Result {
        let flight = Flight::new(bell.clone())?;
        let target = Target::new(false, false, flight.clone());
        let submitter = Submitter::new(self.device.clone(), self.info.owner(), target)?;
        let (pool, result) = (Pool::new(1)?, Arc::new(SetOnce::new(), GFP_KERNEL)?);
        let flushed = Flushed(result.clone(), bell.clone());
        (pool.claim(0, &submitter).ok_or(EBUSY)?).submit(&block::Io::FLUSH, false, None, flushed);
        self.flush = Some(Flush {
            _bio: pool,
            result,
            flight,
        });
        Ok(())
    }

    fn finish(&self, Exporter { claims, acl, .. }: &Exporter, flushed: Result) {
        let (session, name, mapping) = (&self.session, &self.info.name, &self.info.mapping);
        if let (Err(error), Some(key)) = (flushed, &self.claim) {
            base::err_limited!("{session}: cannot flush {name}: {error:?}\n");
            claims.flush_failed(key);
            self.flight.flush_failed.store(true, Relaxed);
        }
        match (&self.claim, self.how, &self.closed) {
            (Some(key), Some(how), _) => {
                claims.detach(key, mapping, &self.device, how);
                // A revoke may have come while it still counted as attached.
                let is_revoked =
                    |writer: &Writer| writer.mapping == *mapping && acl.lock().has_revoked(writer);
                if acl.lock().enforcement == Enforcement::On {
                    claims.end_claims_on(key, is_revoked);
                }
            }
            // A plain client gives up a claim without its id by opening the device `ro`.
            (None, Some(CloseReason::Unmapped), Some(export)) => {
                claims.forget(&export.backing, mapping)
            }
            _ => (),
        }
        if self
            .closed
            .as_ref()
            .is_some_and(|export| export.dir.is_some())
        {
            base::info_limited!("{session}: closed {name}\n");
        }
    }
}
