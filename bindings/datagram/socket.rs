// SPDX-License-Identifier: GPL-2.0

//! The owning half of a datagram queue pair: its state, key, receive buffers and groups.

use crate::{
    buffer::{Buffer, Refused},
    destination::Destination,
    group::Group,
    port::Port,
    sender::{Adapter, Handler, Outgoing, Sender},
    DEFAULT_KEY, MAX_MTU,
};
use base::prelude::*;
use core::{mem, ptr};
use kernel::{error::to_result, time::delay::fsleep};
use rdma::{
    raw::{Queues, RawId, BATCH},
    sys, Failure, Polling,
};

/// The shape of a socket. Sizes beyond the device's limits are lowered to them.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Config {
    /// The queue key that a datagram must bring to be received.
    pub key: u32,
    /// The send queue's size, which is rounded down to a power of two, and is at least 16.
    pub send_depth: usize,
    /// The most buffers that [`Socket::receive`] takes.
    pub receive_depth: usize,
    /// The completion vector, modulo their number.
    pub vector: usize,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            key: DEFAULT_KEY,
            send_depth: 64,
            receive_depth: 64,
            vector: 0,
        }
    }
}

/// The state of a socket's queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum State {
    /// It sends and receives.
    Ready,
    /// A send or the whole queue pair has failed. Only a new socket helps.
    Failed,
}

/// Owns a queue pair for unreliable datagrams.
///
/// Every call sleeps, and so does dropping it, which detaches it from its groups and hands back its
/// buffers. None may come from the socket's own handlers.
///
/// # Invariants
///
/// Until `drop`, the queue pair is live, and attached to exactly the `groups`.
pub struct Socket<H: Handler> {
    // Declared first, since the queue pair belongs to the id.
    queues: Queues<Adapter<H>>,
    _id: RawId,
    sender: Sender<H>,
    groups: KVec<Arc<Group>>,
    /// The buffers whose memory the receive ring has.
    receiving: KVVec<Buffer>,
    send_depth: usize,
    receive_depth: usize,
    mtu: usize,
    port: Arc<Port>,
}

impl<H: Handler> Socket<H> {
    /// Creates a queue pair and makes it ready to send.
    pub fn open(port: &Arc<Port>, config: &Config, handler: H) -> Result<Self> {
        // Finding the way back to a sender sleeps, and so does dropping an address handle.
        let mut shape = rdma::Config::new(&port.domain, Polling::Workqueue);
        (shape.send_depth, shape.receive_depth) = (config.send_depth, config.receive_depth);
        shape.vector = config.vector;
        let (send_depth, receive_depth) = shape.depths()?;
        let mtu = port.status()?.mtu;
        let adapter = Adapter {
            handler,
            roce: port.is_roce(),
            closing: Atomic::new(false),
        };
        let outgoing = Outgoing::new(send_depth, mtu)?;
        // SAFETY: `id_event` uses no context.
        let id = unsafe { port.new_id(Some(id_event), ptr::null()) }?;
        // SAFETY: The id is new and has a device, and `Socket` drops it after the queues. Only a
        // `Batch` adds to the send queue.
        let queues = unsafe { Queues::new(id.as_raw(), &shape, adapter, outgoing) }?;
        let mut this = Self {
            sender: Sender(queues.queue_pair().clone()),
            queues,
            _id: id,
            groups: KVec::new(),
            receiving: KVVec::new(),
            send_depth,
            receive_depth: receive_depth.min(config.receive_depth),
            mtu,
            port: port.clone(),
        };
        this.set_key(config.key)?;
        Ok(this)
    }

    /// The part that others may share.
    pub fn sender(&self) -> &Sender<H> {
        &self.sender
    }

    /// The number of its queue pair, which peers send to.
    pub fn number(&self) -> u32 {
        // SAFETY: By the type invariant the queue pair is live. Its number does not change.
        unsafe { (*self.queues.qp()).qp_num }
    }

    /// The bytes in its largest datagram: the port's MTU when it was opened.
    pub fn mtu(&self) -> usize {
        self.mtu
    }

    /// Asks the driver for the queue pair's state.
    pub fn state(&self) -> Result<State> {
        let mut now = sys::ib_qp_attr::default();
        let mut initial = sys::ib_qp_init_attr::default();
        let mask = sys::ib_qp_attr_mask_IB_QP_STATE as c_int;
        // SAFETY: The queue pair is live, and the call only fills in the other two.
        to_result(unsafe { sys::ib_query_qp(self.queues.qp(), &mut now, mask, &mut initial) })?;
        Ok(match now.qp_state {
            sys::ib_qp_state_IB_QPS_RTS => State::Ready,
            _ => State::Failed,
        })
    }

    /// Changes the queue key that a datagram must bring to be received.
    pub fn set_key(&mut self, key: u32) -> Result {
        let mut change = sys::ib_qp_attr {
            qkey: key,
            ..Default::default()
        };
        let mask = sys::ib_qp_attr_mask_IB_QP_QKEY as c_int;
        // SAFETY: The queue pair is live.
        to_result(unsafe { sys::ib_modify_qp(self.queues.qp(), &mut change, mask) })
    }

    /// Sets where a send without a destination goes. One of another port gives `EXDEV`.
    pub fn set_default(&mut self, to: Option<Destination>) -> Result {
        if let Some(to) = &to {
            to.handle.port.check_domain(&self.port.domain)?;
        }
        drop((self.sender.0).with_state(|outgoing| mem::replace(&mut outgoing.default, to)));
        Ok(())
    }

    /// Starts to receive into `buffers`; once per socket. They are posted again 16 at a time, and
    /// handed back when the socket is dropped. A datagram that finds none posted is lost.
    ///
    /// Their number must be a multiple of 16 from 32 up (`EINVAL`) that fits the queue (`ENOSPC`).
    /// Each must be of this port (`EXDEV`) and hold [`MAX_MTU`] bytes (`EMSGSIZE`), since a
    /// longer datagram fails an adapter's queue pair, whoever sent it.
    pub fn receive(&mut self, buffers: KVVec<Buffer>) -> Result<(), Refused<KVVec<Buffer>>> {
        let mut memory = KVVec::new();
        let taken = self.admit(&buffers).and_then(|()| {
            let mut lend = |buffer: &Buffer| memory.push(buffer.memory.clone(), GFP_KERNEL);
            Ok(buffers.iter().try_for_each(&mut lend)?)
        });
        if let Err(error) = taken {
            return Err(Refused(error, buffers));
        }
        self.receiving = buffers;
        // SAFETY: `admit` has counted the buffers. Only they led to this memory, and they stay here
        // until after the drain.
        if let Err(error) = unsafe { self.queues.receive_into(memory) } {
            // Some may be posted, so none can be handed back yet.
            self.sender.handler().failed(Failure::Post(error));
        }
        Ok(())
    }

    fn admit(&self, buffers: &[Buffer]) -> Result {
        if !self.receiving.is_empty() {
            return Err(EALREADY);
        }
        if buffers.len() < 2 * BATCH || buffers.len() % BATCH != 0 {
            return Err(EINVAL);
        }
        if buffers.len() > self.receive_depth {
            return Err(ENOSPC);
        }
        for buffer in buffers {
            buffer.memory.check_domain(&self.port.domain)?;
            if buffer.capacity() < MAX_MTU {
                return Err(EMSGSIZE);
            }
        }
        Ok(())
    }

    /// Starts to receive the datagrams of `group`, if the socket has the group's key. The port
    /// stays a member while any socket is attached.
    ///
    /// A second time gives `EEXIST`, and a membership of another port `EXDEV`.
    pub fn attach(&mut self, group: &Arc<Group>) -> Result {
        (group.destination().handle.port).check_domain(&self.port.domain)?;
        // A driver would take it for done, but ib_core would count it, and never destroy the queue.
        if self.position(group).is_some() {
            return Err(EEXIST);
        }
        self.groups.reserve(1, GFP_KERNEL)?;
        let mut gid = sys::ib_gid { raw: group.gid };
        // SAFETY: The queue pair is live, and the call copies the identifier.
        to_result(unsafe { sys::ib_attach_mcast(self.queues.qp(), &mut gid, group.lid) })?;
        // Cannot fail, since there is room.
        Ok(self.groups.push(group.clone(), GFP_KERNEL)?)
    }

    /// Stops receiving the datagrams of `group`. Gives `ENOENT` unless the socket is attached.
    pub fn detach(&mut self, group: &Group) -> Result {
        let position = self.position(group).ok_or(ENOENT)?;
        let attached = self.groups.get(position).ok_or(ENOENT)?;
        let mut gid = sys::ib_gid { raw: attached.gid };
        // SAFETY: The queue pair is live, and the call copies the identifier.
        to_result(unsafe { sys::ib_detach_mcast(self.queues.qp(), &mut gid, attached.lid) })?;
        drop(self.groups.remove(position)?);
        Ok(())
    }

    fn position(&self, group: &Group) -> Option<usize> {
        self.groups.iter().position(|held| held.gid == group.gid)
    }
}

impl<H: Handler> Drop for Socket<H> {
    fn drop(&mut self) {
        self.sender.0.handler().closing.store(true, Relaxed);
        while let Some(group) = self.groups.last().cloned() {
            // An attached queue pair cannot be destroyed, and nothing that it uses may go before
            // it.
            if let Err(error) = self.detach(&group) {
                base::err_limited!("cannot detach from a multicast group: {:?}\n", error);
                fsleep(Delta::from_secs(1));
            }
        }
        self.queues.close(false);

        drop(self.sender.0.with_state(|outgoing| outgoing.default.take()));
        for place in 0..self.send_depth {
            self.sender.hand_back(place, Err(ECANCELED));
        }
        for mut buffer in mem::take(&mut self.receiving) {
            // What it was filled with is gone.
            buffer.len = 0;
            H::returned(&self.sender, buffer, Err(ECANCELED));
        }
    }
}

/// The port's own id reports all that can happen to a socket's.
extern "C" fn id_event(_id: *mut sys::rdma_cm_id, _event: *mut sys::rdma_cm_event) -> c_int {
    0
}
