// SPDX-License-Identifier: GPL-2.0

//! What a connection does with each completion.

use crate::{
    admit::{self, admit},
    chunk,
    conn::{Conn, Established},
    mailbox,
    outbox::Outbox,
    slot::MessageCopy,
};
use base::prelude::*;
use core::ops::Range;
use rdma::{Completion, DmaBuffer, Failure, Handler, Received, SendQueue, Tag};
use rtrs::{
    proto::{imm::Imm, io::Fence, mailbox::Notice, Violation},
    Cause, Mailbox, MAIL_TAG, MARK_TAG,
};

const UNEXPECTED: Violation = Violation("unexpected message");

impl Handler for Conn {
    type State = Outbox;

    fn received(completion: &Completion<'_, Self>, message: Received<'_>) {
        let health = &completion.handler().link.health;
        health.heard();
        if !health.has_failed() {
            health.require(receive(completion, &message));
        }
    }

    fn sent(completion: &Completion<'_, Self>, tag: Option<Tag>) {
        let conn = completion.handler();
        let Some(established) = conn.established.as_ref() else {
            return;
        };
        Self::drive(&completion.queue_pair(), &established.table, |outbox| {
            if tag == Some(MAIL_TAG) {
                outbox.mailbox.iter_mut().for_each(Mailbox::completed);
            }
        });
        if conn.cid == 0 || tag == Some(MARK_TAG) {
            // The owner may be waiting for room, or to free chunks.
            conn.link.health.bell.ring();
        }
        if let Some(id) = tag.and_then(|tag| u16::try_from(tag).ok()) {
            (conn.link.health).require(admit::invalidated(completion, established, id));
        }
    }

    fn failed(&self, failure: Failure) {
        self.link.health.fail(failure.into());
    }
}

fn receive(completion: &Completion<'_, Conn>, message: &Received<'_>) -> Result<(), Cause> {
    let (conn, qp) = (completion.handler(), completion.queue_pair());
    let Some(immediate) = message.immediate else {
        return greeting(conn, message.data);
    };
    let established =
        (conn.established.as_ref()).ok_or(Violation("message before the handshake"))?;
    let (link, table) = (&*conn.link, &established.table);
    match Imm::decode(immediate)? {
        Imm::Mail(notice) => return mail(completion, established, notice),
        Imm::Request(place) => {
            let place = link.terms.geometry.locate(place)?;
            let slot = table.slot(place.0)?;
            let (domain, copy) = (completion.domain(), &mut MessageCopy::default());
            let incoming = chunk::read(slot, place, conn.cid, &link.terms, domain, copy)?;
            return admit(qp, established, incoming);
        }
        Imm::Heartbeat | Imm::News => {
            Conn::drive(&qp, table, |outbox| outbox.signals.raise(Imm::HeartbeatAck));
            return Ok(());
        }
        Imm::HeartbeatAck => return Ok(()),
        Imm::Grow(chunks) if link.terms.features.mailbox => {
            let mut control = link.control.lock();
            control.chunks = control.chunks.max(chunks as usize);
        }
        Imm::Shrink(chunks) if link.terms.features.mailbox => {
            let (mut control, chunks) = (link.control.lock(), chunks as usize);
            control.keep = Some(control.keep.unwrap_or(chunks).min(chunks));
            control.chunks = chunks;
        }
        Imm::Fence if link.terms.features.fence => {
            link.control.lock().fence = Some(Fence::decode(message.data)?);
        }
        Imm::Grow(_)
        | Imm::Shrink(_)
        | Imm::Fence
        | Imm::Reply { .. }
        | Imm::Grant(_)
        | Imm::Fenced
        | Imm::LoneReply(..) => return Err(UNEXPECTED.into()),
    }
    link.health.bell.ring();
    Ok(())
}

/// A claim, or the info request.
fn greeting(conn: &Conn, data: &[u8]) -> Result<(), Cause> {
    let mut control = conn.link.control.lock();
    if let Some(evidence) = &mut control.evidence {
        evidence.add(conn.cid, data)?;
        if evidence.is_complete() {
            conn.link.health.bell.ring();
        }
        return Ok(());
    }
    if conn.cid != 0 || core::mem::replace(&mut control.greeted, true) {
        return Err(UNEXPECTED.into());
    }
    let mut copy = KVec::new();
    copy.extend_from_slice(data, GFP_KERNEL)?;
    control.info_request = Some(copy);
    conn.link.health.bell.ring();
    Ok(())
}

/// A batch of requests, free room in the client's ring, or both.
fn mail(
    completion: &Completion<'_, Conn>,
    established: &Established,
    notice: Notice,
) -> Result<(), Cause> {
    const NO_MAILBOX: Violation = Violation("mail without a mailbox");

    let (conn, qp) = (completion.handler(), completion.queue_pair());
    let inbox = conn.inbox.as_ref().ok_or(NO_MAILBOX)?;
    let arrived = |_: &mut SendQueue<'_>, outbox: &mut Outbox| {
        outbox.mailbox.as_mut().ok_or(NO_MAILBOX)?.arrived(notice)
    };
    let Some(records) = qp.with(arrived).transpose()? else {
        return Ok(());
    };
    let batch = inbox.span(records.clone())?;
    batch.sync_for_cpu(completion.domain())?;
    if !records.is_empty() {
        admit_batch(completion, established, inbox, records)?;
    }
    batch.sync_for_device(completion.domain())?;
    Conn::drive(&qp, &established.table, |outbox| {
        conn.activity.delivering.store(false, Relaxed);
        outbox.mailbox.iter_mut().for_each(Mailbox::consumed);
    });
    Ok(())
}

fn admit_batch(
    completion: &Completion<'_, Conn>,
    established: &Established,
    inbox: &DmaBuffer,
    mut rest: Range<usize>,
) -> Result<(), Cause> {
    let conn = completion.handler();
    let mut record = mailbox::header(inbox, &rest)?;
    let several = record.size() < rest.len();
    let mut deliver = || loop {
        let copy = &mut MessageCopy::default();
        let incoming = mailbox::read(inbox, rest.start, record, conn.cid, copy)?;
        admit(completion.queue_pair(), established, incoming)?;
        rest.start += record.size();
        if rest.is_empty() {
            return Ok(());
        }
        record = mailbox::header(inbox, &rest)?;
    };
    if !several {
        return deliver();
    }
    conn.activity.delivering.store(true, Relaxed);
    let mut result = Err(Cause::new(EINVAL, "the session's handler dropped a batch"));
    established.handler.batch(&mut || result = deliver());
    result
}
