// SPDX-License-Identifier: GPL-2.0

//! The connection manager. Its messages take the same routes as data, and are retried for a time.

use super::{
    adapter, leak,
    network::{Address, Route},
    state,
    types::*,
    wire::queues,
};
use core::ffi::c_int;
use kernel::sched::{self, Host, MS, SECOND};
use std::collections::VecDeque;

/// For how long a message is sent again.
const PATIENCE: u64 = 20 * SECOND;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum State {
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

pub(super) struct Id {
    pub(super) raw: *mut rdma_cm_id,
    pub(super) host: Host,
    pub(super) state: State,
    pub(super) route: Option<Route>,
    pub(super) peer: Option<usize>,
    /// The listener, until the handler of the request has returned.
    pub(super) parent: Option<usize>,
    pub(super) pair: Option<usize>,
    events: VecDeque<Event>,
    pub(super) handling: bool,
    pub(super) destroyed: bool,
}

#[derive(Clone)]
pub(super) struct Request {
    pub(super) from: Option<usize>,
    pub(super) route: Route,
    pub(super) port: u16,
    pub(super) data: Vec<u8>,
}

#[derive(Default)]
pub(crate) struct Manager {
    pub(super) ids: Vec<Id>,
    pub(super) requests: Vec<Request>,
}

state!(pub(crate) fn manager() -> Manager);

fn socket_address(address: Address, port: u16) -> sockaddr {
    let ([a, b], [c, d]) = ((AF_INET as u16).to_ne_bytes(), port.to_be_bytes());
    let [e, f, g, h] = address.ip().octets();
    let mut storage = sockaddr::default();
    storage[0] = u64::from_ne_bytes([a, b, c, d, e, f, g, h]);
    storage
}

/// Has `arrive` run once a message has crossed `route`, or else `lost` when it is given up.
pub(super) fn send(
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
    pub(super) fn add(&mut self, host: Host, mut raw: rdma_cm_id) -> usize {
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

    pub(super) fn bind(&mut self, number: usize, route: Route, ports: (u16, u16)) {
        self.ids[number].route = Some(route);
        // SAFETY: It is never freed, and no task runs meanwhile.
        let raw = unsafe { &mut *self.ids[number].raw };
        (raw.device, raw.port_num) = (adapter::of(route.from.machine).device, 1);
        raw.route.addr.src_addr = socket_address(route.from, ports.0);
        raw.route.addr.dst_addr = socket_address(route.to, ports.1);
    }

    pub(super) fn raise(&mut self, number: usize, kind: u32, status: u32, data: Vec<u8>) {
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

    pub(super) fn unreachable(&mut self, number: usize) {
        let event = rdma_cm_event_type_RDMA_CM_EVENT_UNREACHABLE;
        let connecting = [State::Asking, State::Accepted];
        self.step(number, &connecting, State::Closed, event, &[]);
    }

    pub(super) fn reject(route: Route, to: Option<usize>, reason: u32, data: Vec<u8>) {
        let Some(to) = to else { return };
        let arrive = move |m: &mut Self| {
            if matches!(m.ids[to].state, State::Asking | State::Accepted) {
                m.ids[to].state = State::Closed;
                m.raise(to, rdma_cm_event_type_RDMA_CM_EVENT_REJECTED, reason, data);
            }
        };
        send(route, arrive, move |m| m.unreachable(to));
    }

    pub(super) fn request_arrives(&mut self, request: Request) {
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

    /// The ids that use the adapter with `address`.
    pub(crate) fn ids_at(&self, address: Address) -> impl Iterator<Item = usize> + '_ {
        let is_there = move |id: &Id| id.route.is_some_and(|route| route.from == address);
        (0..self.ids.len()).filter(move |number| {
            let id = &self.ids[*number];
            is_there(id) && !id.destroyed && sched::is_up(id.host)
        })
    }

    pub(crate) fn announce_removal(&mut self, address: Address) {
        for number in Vec::from_iter(self.ids_at(address)) {
            let event = rdma_cm_event_type_RDMA_CM_EVENT_DEVICE_REMOVAL;
            self.raise(number, event, 0, Vec::new());
        }
    }

    /// Delivers some earlier connect request again.
    pub(crate) fn repeat_request(&mut self) {
        if !self.requests.is_empty() {
            let mut request = sched::pick(&self.requests);
            request.from = None;
            send(request.route, |m| m.request_arrives(request), |_| ());
        }
    }

    pub(super) fn reply_arrives(&mut self, passive: usize, data: &[u8]) {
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

    pub(super) fn join_pairs(&self, number: usize) {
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

    pub(super) fn disconnect(&mut self, number: usize) {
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

    pub(super) fn destroy(&mut self, number: usize) {
        self.disconnect(number);
        let id = &mut self.ids[number];
        if let (State::Asked | State::Accepted, Some(route)) = (id.state, id.route) {
            let reason = ib_cm_rej_reason_IB_CM_REJ_TIMEOUT;
            Self::reject(route, id.peer, reason, Vec::new());
        }
        (id.state, id.destroyed) = (State::Closed, true);
    }
}
