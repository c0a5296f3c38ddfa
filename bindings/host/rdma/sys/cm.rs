// SPDX-License-Identifier: GPL-2.0

//! The connection manager. Its messages take the same routes as data, and are retried for a time.

use super::{queues::number_of, *};
use crate::fabric::{Address, Route};
use core::ffi::{c_int, c_void};
use kernel::{
    error::code::*,
    sched::{self, Host, MS, SECOND, US},
};
use std::collections::VecDeque;

/// For how long a message is sent again.
const PATIENCE: u64 = 20 * SECOND;
/// The private data of a request is padded to this.
const REQUEST_DATA: usize = 56;

#[derive(Clone, Copy, PartialEq)]
enum State {
    Idle,
    Listening(u16),
    /// Active, and waiting for the reply.
    Asking,
    /// Passive, before the answer and after it.
    Asked,
    Accepted,
    Connected,
    /// It has sent a disconnect request, or has got one.
    Leaving,
    Left,
    Closed,
}

struct Event {
    kind: u32,
    status: u32,
    data: Vec<u8>,
}

struct Id {
    raw: *mut rdma_cm_id,
    host: Host,
    state: State,
    route: Option<Route>,
    peer: Option<usize>,
    /// The listener, until the handler of the request has returned.
    parent: Option<usize>,
    pair: Option<usize>,
    events: VecDeque<Event>,
    handling: bool,
    destroyed: bool,
}

#[derive(Clone)]
pub(crate) struct Request {
    from: Option<usize>,
    route: Route,
    port: u16,
    data: Vec<u8>,
}

#[derive(Default)]
pub(crate) struct Manager {
    ids: Vec<Id>,
    requests: Vec<Request>,
}

state!(pub(crate) fn manager() -> Manager);

fn socket_address(address: Address, port: u16) -> sockaddr {
    let ([a, b], [c, d]) = ((AF_INET as u16).to_ne_bytes(), port.to_be_bytes());
    let [e, f, g, h] = address.ip().octets();
    let mut storage = sockaddr::default();
    storage[0] = u64::from_ne_bytes([a, b, c, d, e, f, g, h]);
    storage
}

/// The family, the port, and the address if it is IPv4.
fn parts(address: &sockaddr) -> (u32, u16, [u8; 4]) {
    let [a, b, c, d, ip @ ..] = address[0].to_ne_bytes();
    let family = u16::from_ne_bytes([a, b]).into();
    (family, u16::from_be_bytes([c, d]), ip)
}

fn adapter() -> *mut ib_device {
    let mut name = [0; 64];
    name[..4].copy_from_slice(b"sim0");
    leak(ib_device {
        name,
        attrs: ib_device_attr {
            device_cap_flags: ib_device_cap_flags_IB_DEVICE_MEM_MGT_EXTENSIONS.into(),
            max_qp_wr: 1 << 15,
            max_cqe: 1 << 20,
            max_send_sge: 30,
            max_fast_reg_page_list_len: 512,
            max_qp_rd_atom: 16,
        },
        ops: ib_device_ops::default(),
        num_comp_vectors: sched::cpus() as i32,
    })
}

thread_local! {
    /// Machines do not compare their adapters, so one does for all.
    static ADAPTER: *mut ib_device = adapter();
}

/// Has `arrive` run once a message has crossed `route`, or else `lost` when it is given up.
fn send(
    route: Route,
    arrive: impl FnOnce(&mut Manager) + 'static,
    lost: impl FnOnce(&mut Manager) + 'static,
) {
    let deadline = sched::now() + PATIENCE;
    sched::spawn(Host::OUTSIDE, "cm", move || {
        sched::sleep(sched::spread(2 * MS));
        while !route.is_passable() {
            if sched::now() >= deadline {
                return manager(lost);
            }
            sched::sleep(100 * MS + sched::below(400 * MS));
        }
        manager(arrive)
    });
}

/// Calls the handler of id `number` with each of its events.
fn handle_events(number: usize) {
    let next = |m: &mut Manager| {
        let id = &mut m.ids[number];
        let event = id.events.pop_front().filter(|_| !id.destroyed);
        id.handling = event.is_some();
        event.map(|event| (id.raw, event))
    };
    while let Some((raw, event)) = manager(next) {
        let conn = rdma_conn_param {
            private_data: event.data.as_ptr().cast(),
            private_data_len: event.data.len() as u8,
            ..Default::default()
        };
        let mut report = rdma_cm_event {
            event: event.kind,
            status: event.status as c_int,
            param: rdma_cm_param { conn },
        };
        // SAFETY: Destroying the id, or the listener of a request, waits for this.
        let refused = unsafe { (*raw).event_handler.expect("a handler")(raw, &mut report) } != 0;
        manager(|m| {
            m.ids[number].parent = None;
            if refused {
                m.destroy(number);
            }
        });
    }
}

impl Manager {
    fn add(&mut self, host: Host, mut raw: rdma_cm_id) -> usize {
        raw.number = self.ids.len();
        self.ids.push(Id {
            raw: leak(raw),
            host,
            state: State::Idle,
            route: None,
            peer: None,
            parent: None,
            pair: None,
            events: VecDeque::new(),
            handling: false,
            destroyed: false,
        });
        raw.number
    }

    fn bind(&mut self, number: usize, route: Route, ports: (u16, u16)) {
        self.ids[number].route = Some(route);
        // SAFETY: It is never freed, and no task runs meanwhile.
        let raw = unsafe { &mut *self.ids[number].raw };
        (raw.device, raw.port_num) = (ADAPTER.with(|adapter| *adapter), 1);
        raw.route.addr.src_addr = socket_address(route.from, ports.0);
        raw.route.addr.dst_addr = socket_address(route.to, ports.1);
    }

    fn raise(&mut self, number: usize, kind: u32, status: u32, data: Vec<u8>) {
        let id = &mut self.ids[number];
        id.events.push_back(Event { kind, status, data });
        if !core::mem::replace(&mut id.handling, true) {
            sched::spawn(id.host, "cm", move || handle_events(number));
        }
    }

    /// If id `number` is in one of the states `from`, moves it to `to` and raises `event`.
    fn step(&mut self, number: usize, from: &[State], to: State, event: u32, data: &[u8]) -> bool {
        let id = &mut self.ids[number];
        let applies = from.contains(&id.state) && sched::is_up(id.host);
        if applies {
            id.state = to;
            self.raise(number, event, 0, data.into());
        }
        applies
    }

    fn unreachable(&mut self, number: usize) {
        let event = rdma_cm_event_type_RDMA_CM_EVENT_UNREACHABLE;
        let connecting = [State::Asking, State::Accepted];
        self.step(number, &connecting, State::Closed, event, &[]);
    }

    fn reject(route: Route, to: Option<usize>, reason: u32, data: Vec<u8>) {
        let Some(to) = to else { return };
        let arrive = move |m: &mut Self| {
            if matches!(m.ids[to].state, State::Asking | State::Accepted) {
                m.ids[to].state = State::Closed;
                m.raise(to, rdma_cm_event_type_RDMA_CM_EVENT_REJECTED, reason, data);
            }
        };
        send(route, arrive, move |m| m.unreachable(to));
    }

    fn request_arrives(&mut self, request: Request) {
        let (route, host) = (
            request.route.back(),
            sched::running(request.route.to.machine),
        );
        let listens = |id: &Id| id.state == State::Listening(request.port) && Some(id.host) == host;
        let Some(listener) = self.ids.iter().position(listens) else {
            let reason = ib_cm_rej_reason_IB_CM_REJ_INVALID_SERVICE_ID;
            return Self::reject(route, request.from, reason, Vec::new());
        };
        // SAFETY: It is never freed.
        let inherited = unsafe { *self.ids[listener].raw };
        let number = self.add(self.ids[listener].host, inherited);
        self.bind(number, route, (request.port, 0));
        let id = &mut self.ids[number];
        (id.state, id.peer, id.parent) = (State::Asked, request.from, Some(listener));
        let event = rdma_cm_event_type_RDMA_CM_EVENT_CONNECT_REQUEST;
        self.raise(number, event, 0, request.data);
    }

    /// Delivers some earlier connect request again.
    pub(crate) fn repeat_request(&mut self) {
        if !self.requests.is_empty() {
            let mut request = sched::pick(&self.requests);
            request.from = None;
            send(request.route, |m| m.request_arrives(request), |_| ());
        }
    }

    fn reply_arrives(&mut self, passive: usize, data: &[u8]) {
        let event = rdma_cm_event_type_RDMA_CM_EVENT_ESTABLISHED;
        let route = self.ids[passive].route.expect("a route").back();
        let active = (self.ids[passive].peer)
            .filter(|active| self.step(*active, &[State::Asking], State::Connected, event, data));
        let Some(active) = active else {
            let reason = ib_cm_rej_reason_IB_CM_REJ_TIMEOUT;
            return Self::reject(route, Some(passive), reason, Vec::new());
        };
        self.ids[active].peer = Some(passive);
        self.join_pairs(active);
        let ready = move |m: &mut Self| {
            m.step(passive, &[State::Accepted], State::Connected, event, &[]);
        };
        send(route, ready, move |m| m.unreachable(passive));
    }

    fn join_pairs(&self, number: usize) {
        let id = &self.ids[number];
        let peer = id.peer.and_then(|peer| self.ids[peer].pair);
        let (pair, route) = id.pair.zip(id.route).expect("a queue pair");
        queues(|q| q.pairs[pair].peer = Some((peer, route)));
    }

    fn confirm_disconnect(route: Route, to: usize) {
        let end = move |m: &mut Self| {
            let event = rdma_cm_event_type_RDMA_CM_EVENT_DISCONNECTED;
            m.step(to, &[State::Leaving], State::Closed, event, &[]);
        };
        send(route, end, |_| ());
    }

    fn disconnect(&mut self, number: usize) {
        let id = &mut self.ids[number];
        let Some((peer, route)) = id.peer.zip(id.route) else {
            return;
        };
        match id.state {
            State::Connected => id.state = State::Leaving,
            State::Left => {
                id.state = State::Closed;
                return Self::confirm_disconnect(route, peer);
            }
            _ => return,
        }
        let arrive = move |m: &mut Self| {
            let event = rdma_cm_event_type_RDMA_CM_EVENT_DISCONNECTED;
            let open = [State::Accepted, State::Connected];
            if !m.step(peer, &open, State::Left, event, &[]) {
                Self::confirm_disconnect(route.back(), number);
            }
        };
        send(route, arrive, |_| ());
    }

    fn destroy(&mut self, number: usize) {
        self.disconnect(number);
        let id = &mut self.ids[number];
        if let (State::Asked | State::Accepted, Some(route)) = (id.state, id.route) {
            let reason = ib_cm_rej_reason_IB_CM_REJ_TIMEOUT;
            Self::reject(route, id.peer, reason, Vec::new());
        }
        (id.state, id.destroyed) = (State::Closed, true);
    }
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
    manager(|m| m.destroy(number));
    let is_child = |id: &Id| id.parent == Some(number);
    let mut pause = 10 * US;
    while manager(|m| m.ids[number].handling || m.ids.iter().any(is_child)) {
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
    _from: *mut sockaddr,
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
    // SAFETY: The caller passes attributes.
    let qp = queues::create_pair(pd, unsafe { &*attributes });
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
        _ => "timeout",
    }
}

pub(crate) fn rdma_event_msg(event: u32) -> &'static str {
    match event {
        rdma_cm_event_type_RDMA_CM_EVENT_ADDR_ERROR => "address error",
        _ => "unreachable",
    }
}
