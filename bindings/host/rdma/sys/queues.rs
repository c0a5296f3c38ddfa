// SPDX-License-Identifier: GPL-2.0

//! Queue pairs and completion queues, as the software that posts and polls sees them.

use super::{
    pair::{copy_out, Action, Pair, Receive, Work},
    profiles::Inline,
    wire::{self, completion_key, queues, Completions},
    *,
};
use core::{
    ffi::{c_int, c_void},
    mem,
};
use kernel::{
    error::code::{EINVAL, ENOMEM},
    sched::{self, Atomically, Host},
};
use std::collections::VecDeque;

/// Handles the next completion, if there is one.
fn handle_one(number: usize) -> bool {
    let next = queues(|q| {
        let cq = &mut q.completions[number];
        let entry = cq.entries.pop_front()?;
        assert!(!cq.handling, "a completion queue has two pollers");
        cq.handling = true;
        q.pairs[entry.pair].sends_held -= entry.sends;
        q.pairs[entry.pair].receives_held -= entry.receives;
        Some((cq.raw, entry.completion))
    });
    let Some((raw, mut completion)) = next else {
        return false;
    };
    // SAFETY: Whoever posts a work request keeps its `ib_cqe` until the queue is drained.
    unsafe { (*completion.wr_cqe).done.expect("a handler")(raw, &mut completion) };
    queues(|q| q.completions[number].handling = false);
    true
}

/// A soft interrupt that has emptied its queue uses it once more, when it already counts as idle.
fn arm_again(number: usize) {
    if queues(|q| q.completions[number].entries.is_empty()) {
        sched::point();
        let freed = queues(|q| q.completions[number].freed);
        assert!(!freed, "a completion queue is freed under its poller");
    }
}

pub(crate) unsafe fn __ib_alloc_cq(
    _: *mut ib_device,
    cq_context: *mut c_void,
    size: c_int,
    _vector: c_int,
    polling: u32,
    _: *const u8,
) -> *mut ib_cq {
    if kernel::alloc::attempt().is_err() {
        return ENOMEM.to_ptr();
    }
    let number = queues(|q| q.completions.len());
    let serve = move || {
        while !queues(|q| q.completions[number].freed) {
            let interrupt = (polling == ib_poll_context_IB_POLL_SOFTIRQ).then(Atomically::begin);
            let handled = !queues(|q| q.completions[number].masked) && handle_one(number);
            if handled && interrupt.is_some() {
                arm_again(number);
            }
            drop(interrupt);
            match handled {
                true => sched::point(),
                false => sched::wait(completion_key(number), None),
            }
        }
    };
    let task = (polling != ib_poll_context_IB_POLL_DIRECT)
        .then(|| sched::spawn(sched::host(), &format!("cq{number}"), serve));
    let raw = leak(ib_cq { number, cq_context });
    queues(|q| {
        q.completions.push(Completions {
            raw,
            size: size as usize,
            entries: VecDeque::new(),
            task,
            handling: false,
            disabled: false,
            masked: false,
            freed: false,
        })
    });
    raw
}

pub(crate) unsafe fn cq_poller_disable(cq: *mut ib_cq) {
    // SAFETY: It is never freed.
    let number = unsafe { (*cq).number };
    sched::might_sleep();
    while queues(|q| q.completions[number].handling) {
        sched::sleep(sched::MS);
    }
    let was = queues(|q| mem::replace(&mut q.completions[number].disabled, true));
    assert!(!was, "disabling a poller twice never returns");
}

pub(crate) unsafe fn cq_poller_mask(cq: *mut ib_cq) {
    // SAFETY: It is never freed.
    let number = unsafe { (*cq).number };
    queues(|q| q.completions[number].masked = true);
}

pub(crate) unsafe fn cq_poller_enable(cq: *mut ib_cq) {
    // SAFETY: It is never freed.
    let number = unsafe { (*cq).number };
    let was = queues(|q| mem::take(&mut q.completions[number].disabled));
    assert!(was, "a poller is enabled that was not disabled");
}

pub(crate) use cq_poller_mask as cq_work_disable;

pub(crate) unsafe fn rcu_get_state() -> usize {
    0
}

pub(crate) unsafe fn rcu_wait_since(_: usize) {
    sched::grace_period();
}

pub(crate) unsafe fn ib_free_cq(cq: *mut ib_cq) {
    // SAFETY: It is never freed.
    let number = unsafe { (*cq).number };
    let task = queues(|q| {
        let cq = &mut q.completions[number];
        assert!(!cq.disabled, "freeing a disabled queue never returns");
        assert!(
            cq.masked || cq.task.is_none(),
            "a late interrupt could start the poller of a freed queue"
        );
        cq.freed = true;
        cq.task
    });
    sched::wake(completion_key(number));
    task.into_iter().for_each(sched::join);
}

pub(crate) unsafe fn ib_process_cq_direct(cq: *mut ib_cq, budget: c_int) -> c_int {
    // SAFETY: It is never freed.
    let number = unsafe { (*cq).number };
    (0..budget).take_while(|_| handle_one(number)).count() as c_int
}

pub(super) fn create_pair(pd: *mut ib_pd, attributes: &ib_qp_init_attr) -> *mut ib_qp {
    // SAFETY: Neither is ever freed.
    let (cq, lkey) = unsafe { ((*attributes.send_cq).number, (*pd).local_dma_lkey) };
    let number = queues(|q| {
        q.pairs.push(Pair::new(pd, lkey, cq, attributes.cap));
        q.pairs.len() - 1
    });
    sched::spawn(Host::OUTSIDE, &format!("qp{number}"), move || {
        wire::run(number)
    });
    leak(ib_qp { number })
}

pub(super) fn number_of(qp: *mut ib_qp) -> usize {
    // SAFETY: It is never freed.
    unsafe { (*qp).number }
}

/// # Safety
///
/// `list` must have `count` entries.
unsafe fn pieces(list: *const ib_sge, count: c_int, lkey: Option<u32>) -> Vec<(u64, u32)> {
    // SAFETY: The caller says so.
    let entries = (0..count as usize).map(|n| unsafe { *list.add(n) });
    let check = |entry: ib_sge| {
        assert!(lkey.is_none_or(|key| key == entry.lkey), "a bad local key");
        (entry.addr, entry.length)
    };
    entries.map(check).collect()
}

/// # Safety
///
/// `raw` must be a work request of the kind that its opcode says.
unsafe fn read_work(raw: *const ib_send_wr, pair: &Pair) -> Work {
    // SAFETY: The caller says so, and regions are never freed.
    let (wr, action) = unsafe {
        let action = match (*raw).opcode {
            ib_wr_opcode_IB_WR_SEND | ib_wr_opcode_IB_WR_SEND_WITH_IMM => Action::Send,
            ib_wr_opcode_IB_WR_LOCAL_INV => Action::Invalidate((*raw).ex.invalidate_rkey),
            ib_wr_opcode_IB_WR_REG_MR => {
                let wr = *raw.cast::<ib_reg_wr>();
                Action::Register(wr.key, (*wr.mr).iova, wr.access as u32)
            }
            _ => {
                let wr = *raw.cast::<ib_rdma_wr>();
                Action::Write(wr.rkey, wr.remote_addr)
            }
        };
        (*raw, action)
    };
    let has = |flag| wr.send_flags as u32 & flag != 0;
    let is_inline = has(ib_send_flags_IB_SEND_INLINE);
    assert!(
        wr.num_sge as u32 <= pair.cap.max_send_sge,
        "too many pieces"
    );
    // SAFETY: A work request has that many.
    let source = unsafe { pieces(wr.sg_list, wr.num_sge, (!is_inline).then_some(pair.lkey)) };
    // SAFETY: The poster of an inline request lends its memory for the call.
    let mut inline = is_inline.then(|| unsafe { copy_out(&source) });
    let inline_len = inline.as_ref().map_or(0, Vec::len);
    assert!(inline_len <= pair.cap.max_inline_data as usize);
    if matches!(pair.profile.inline, Inline::Lost(_)) {
        inline.iter_mut().for_each(Vec::clear);
    }
    let with_immediate = [
        ib_wr_opcode_IB_WR_SEND_WITH_IMM,
        ib_wr_opcode_IB_WR_RDMA_WRITE_WITH_IMM,
    ];
    Work {
        cqe: wr.wr_cqe,
        signalled: has(ib_send_flags_IB_SEND_SIGNALED),
        action,
        immediate: with_immediate
            .contains(&wr.opcode)
            .then_some(wr.ex.imm_data),
        source,
        inline,
    }
}

pub(crate) unsafe fn ib_post_send(qp: *mut ib_qp, first: *const ib_send_wr, _: *mut ()) -> c_int {
    let (number, at_once) = (number_of(qp), sched::one_in(4));
    let refused = queues(|q| {
        let (pair, mut next) = (&mut q.pairs[number], first);
        // SAFETY: The caller passes a chain of work requests.
        while unsafe { next.as_ref() }.is_some_and(|wr| !pair.profile.refuses.contains(&wr.opcode))
        {
            // SAFETY: Likewise.
            let work = unsafe { read_work(next, pair) };
            pair.post(work, at_once);
            // SAFETY: Likewise.
            next = unsafe { (*next).next };
        }
        if at_once {
            q.advance(number);
        }
        !next.is_null()
    });
    wire::nudge(number);
    if at_once {
        sched::preempt();
    }
    if refused {
        EINVAL.to_errno()
    } else {
        0
    }
}

pub(crate) unsafe fn ib_post_recv(qp: *mut ib_qp, first: *const ib_recv_wr, _: *mut ()) -> c_int {
    let number = number_of(qp);
    queues(|q| {
        let (pair, mut next) = (&mut q.pairs[number], first);
        // SAFETY: The caller passes a chain of work requests.
        while let Some(wr) = unsafe { next.as_ref() } {
            // SAFETY: A work request has that many.
            let place = unsafe { pieces(wr.sg_list, wr.num_sge, Some(pair.lkey)) };
            pair.post_receive(Receive {
                cqe: wr.wr_cqe,
                place,
            });
            next = wr.next;
        }
    });
    wire::nudge(number);
    0
}

pub(crate) unsafe fn ib_modify_qp(qp: *mut ib_qp, to: *mut ib_qp_attr, _: c_int) -> c_int {
    // SAFETY: The caller passes attributes.
    assert!(unsafe { (*to).qp_state } == ib_qp_state_IB_QPS_ERR);
    queues(|q| q.fail(number_of(qp)));
    0
}

pub(crate) fn ib_wc_status_msg(status: u32) -> &'static str {
    match status {
        ib_wc_status_IB_WC_RETRY_EXC_ERR => "transport retry counter exceeded",
        _ => "WR flushed",
    }
}

pub(crate) fn ib_event_msg(_: u32) -> &'static str {
    "QP fatal error"
}
