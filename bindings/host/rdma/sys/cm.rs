// SPDX-License-Identifier: GPL-2.0

//! The calls of `rdma_cm`.

use super::{
    adapter,
    manager::{manager, send, Id, Manager, Request, State},
    network::{Address, Route},
    queues::{create_pair, number_of},
    types::*,
    wire::queues,
};
use core::ffi::{c_int, c_void};
use kernel::{
    error::code::*,
    sched::{self, Host, MS, US},
};

/// The private data of a request is padded to this.
const REQUEST_DATA: usize = 56;

/// The family, the port, and the address if it is IPv4.
fn parts(address: &sockaddr) -> (u32, u16, [u8; 4]) {
    let [a, b, c, d, ip @ ..] = address[0].to_ne_bytes();
    let family = u16::from_ne_bytes([a, b]).into();
    (family, u16::from_be_bytes([c, d]), ip)
}

fn id_number(id: *mut rdma_cm_id) -> usize {
    sched::might_sleep();
    sched::point();
    // SAFETY: It is never freed.
    unsafe { (*id).number }
}

/// # Safety
///
/// `data` must have `len` bytes.
unsafe fn bytes(data: *const c_void, len: u8) -> Vec<u8> {
    // SAFETY: The caller says so.
    unsafe { core::slice::from_raw_parts(data.cast(), len.into()) }.into()
}

pub(crate) unsafe fn __rdma_create_kernel_id<N>(
    _namespace: *const N,
    event_handler: rdma_cm_event_handler,
    context: *mut c_void,
    _: rdma_ucm_port_space,
    qp_type: ib_qp_type,
    _: *const u8,
) -> *mut rdma_cm_id {
    if kernel::alloc::attempt().is_err() {
        return ENOMEM.to_ptr();
    }
    let raw = rdma_cm_id {
        event_handler,
        context,
        qp_type,
        ..Default::default()
    };
    manager(|m| {
        let number = m.add(sched::host(), raw);
        m.ids[number].raw
    })
}

pub(crate) unsafe fn rdma_destroy_id(id: *mut rdma_cm_id) {
    let number = id_number(id);
    let listens = manager(|m| matches!(m.ids[number].state, State::Listening(_)));
    manager(|m| m.destroy(number));
    let is_child = |id: &Id| id.parent == Some(number);
    let mut pause = 10 * US;
    while manager(|m| m.ids[number].handling || listens && m.ids.iter().any(is_child)) {
        sched::sleep(pause);
        pause += pause / 2;
    }
}

pub(crate) unsafe fn rdma_bind_addr(id: *mut rdma_cm_id, address: *mut sockaddr) -> c_int {
    // SAFETY: The caller has the id to itself, and passes an address.
    unsafe { (*id).route.addr.src_addr = *address };
    0
}

/// Nobody connects by GID.
pub(crate) unsafe fn rdma_listen(id: *mut rdma_cm_id, _backlog: c_int) -> c_int {
    // SAFETY: It is never freed.
    let ((family, port, _), number) = (parts(unsafe { &(*id).route.addr.src_addr }), id_number(id));
    if family != AF_IB {
        manager(|m| m.ids[number].state = State::Listening(port));
    }
    0
}

pub(crate) unsafe fn rdma_resolve_addr(
    id: *mut rdma_cm_id,
    from: *mut sockaddr,
    to: *mut sockaddr,
    timeout_ms: usize,
) -> c_int {
    // SAFETY: The caller passes an address.
    let ((family, port, ip), number) = (parts(unsafe { &*to }), id_number(id));
    let Some(to) = Address::of(ip).filter(|_| family == AF_INET) else {
        return ENETUNREACH.to_errno();
    };
    let machine = sched::host().machine;
    let route = Route {
        from: Address { machine, ..to },
        to,
    };
    // SAFETY: The caller passes an address, which may have no family.
    let (family, _, source) = parts(unsafe { &*from });
    if family != 0 && Address::of(source) != Some(route.from) {
        return EADDRNOTAVAIL.to_errno();
    }
    if !route.from.has_adapter() {
        return ENODEV.to_errno();
    }
    // The neighbour's entry may be cached.
    let known = sched::one_in(2) || (route.is_passable() && route.back().is_passable());
    sched::spawn(Host::OUTSIDE, "cm", move || {
        let (pause, event) = match known {
            true => (50 * US, rdma_cm_event_type_RDMA_CM_EVENT_ADDR_RESOLVED),
            false => (
                timeout_ms as u64 * MS,
                rdma_cm_event_type_RDMA_CM_EVENT_ADDR_ERROR,
            ),
        };
        sched::sleep(pause);
        manager(|m| {
            let event = match route.from.has_adapter() {
                true => event,
                false => rdma_cm_event_type_RDMA_CM_EVENT_ADDR_ERROR,
            };
            m.bind(number, route, (0, port));
            m.raise(number, event, 0, Vec::new());
        });
    });
    0
}

pub(crate) unsafe fn rdma_resolve_route(id: *mut rdma_cm_id, _timeout_ms: usize) -> c_int {
    let (number, event) = (
        id_number(id),
        rdma_cm_event_type_RDMA_CM_EVENT_ROUTE_RESOLVED,
    );
    manager(|m| m.raise(number, event, 0, Vec::new()));
    0
}

pub(crate) unsafe fn rdma_create_qp(
    id: *mut rdma_cm_id,
    pd: *mut ib_pd,
    attributes: *mut ib_qp_init_attr,
) -> c_int {
    let number = id_number(id);
    if kernel::alloc::attempt().is_err() {
        return ENOMEM.to_errno();
    }
    // SAFETY: The caller passes attributes, and has them to itself.
    let attributes = unsafe { &mut *attributes };
    let Some(granted) = adapter::own().profile.grant(attributes.cap) else {
        return EINVAL.to_errno();
    };
    attributes.cap = granted;
    let qp = create_pair(pd, attributes);
    // SAFETY: It is never freed, and no task runs meanwhile.
    unsafe { (*id).qp = qp };
    manager(|m| m.ids[number].pair = Some(number_of(qp)));
    0
}

pub(crate) unsafe fn rdma_destroy_qp(id: *mut rdma_cm_id) {
    let number = id_number(id);
    let pair = manager(|m| m.ids[number].pair).expect("a queue pair");
    queues(|q| q.destroy(pair));
}

pub(crate) unsafe fn rdma_connect(id: *mut rdma_cm_id, with: *mut rdma_conn_param) -> c_int {
    let number = id_number(id);
    // SAFETY: The caller passes parameters, and the id is never freed.
    let (mut data, (_, port, _)) = unsafe {
        let data = bytes((*with).private_data, (*with).private_data_len);
        (data, parts(&(*id).route.addr.dst_addr))
    };
    assert!(data.len() <= REQUEST_DATA, "too much private data");
    data.resize(REQUEST_DATA, 0);
    manager(|m| {
        let (from, route) = (Some(number), m.ids[number].route.expect("a route"));
        let request = Request {
            from,
            route,
            port,
            data,
        };
        m.ids[number].state = State::Asking;
        m.requests.push(request.clone());
        let lost = move |m: &mut Manager| m.unreachable(number);
        send(route, |m| m.request_arrives(request), lost);
    });
    0
}

pub(crate) unsafe fn rdma_accept(id: *mut rdma_cm_id, with: *mut rdma_conn_param) -> c_int {
    let number = id_number(id);
    // SAFETY: The caller passes parameters.
    let data = unsafe { bytes((*with).private_data, (*with).private_data_len) };
    manager(|m| {
        m.ids[number].state = State::Accepted;
        m.join_pairs(number);
        let route = m.ids[number].route.expect("a route");
        let lost = move |m: &mut Manager| m.unreachable(number);
        send(route, move |m| m.reply_arrives(number, &data), lost);
    });
    0
}

pub(crate) unsafe fn rdma_reject(
    id: *mut rdma_cm_id,
    data: *const c_void,
    len: u8,
    why: u8,
) -> c_int {
    // SAFETY: The caller passes that many bytes.
    let (number, data) = (id_number(id), unsafe { bytes(data, len) });
    manager(|m| {
        let id = &mut m.ids[number];
        id.state = State::Closed;
        Manager::reject(id.route.expect("a route"), id.peer, why.into(), data);
    });
    0
}

pub(crate) unsafe fn rdma_disconnect(id: *mut rdma_cm_id) -> c_int {
    let number = id_number(id);
    manager(|m| {
        let pair = m.ids[number].pair.expect("a queue pair");
        queues(|q| q.fail(pair));
        m.disconnect(number);
    });
    0
}

pub(crate) unsafe fn rdma_consumer_reject_data(
    _: *mut rdma_cm_id,
    event: *mut rdma_cm_event,
    len: *mut u8,
) -> *const c_void {
    // SAFETY: The caller passes the event that it is handling, and a place for the length.
    let (status, conn, len) = unsafe { ((*event).status, (*event).param.conn, &mut *len) };
    *len = conn.private_data_len;
    match status as u32 {
        ib_cm_rej_reason_IB_CM_REJ_CONSUMER_DEFINED => conn.private_data,
        _ => core::ptr::null(),
    }
}

pub(crate) unsafe fn rdma_set_reuseaddr(_: *mut rdma_cm_id, _: c_int) -> c_int {
    0
}

pub(crate) unsafe fn rdma_set_service_type(_: *mut rdma_cm_id, _: c_int) {}

pub(crate) unsafe fn rdma_set_min_rnr_timer(_: *mut rdma_cm_id, _: u8) -> c_int {
    0
}

pub(crate) unsafe fn rdma_notify(_: *mut rdma_cm_id, _: u32) {}

pub(crate) fn rdma_reject_msg(_: *mut rdma_cm_id, reason: c_int) -> &'static str {
    match reason as u32 {
        ib_cm_rej_reason_IB_CM_REJ_CONSUMER_DEFINED => "consumer defined",
        ib_cm_rej_reason_IB_CM_REJ_INVALID_SERVICE_ID => "invalid service ID",
        ib_cm_rej_reason_IB_CM_REJ_STALE_CONN => "stale conn",
        _ => "timeout",
    }
}

pub(crate) fn rdma_event_msg(event: u32) -> &'static str {
    match event {
        rdma_cm_event_type_RDMA_CM_EVENT_ADDR_ERROR => "address error",
        _ => "unreachable",
    }
}
