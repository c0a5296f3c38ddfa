// SPDX-License-Identifier: GPL-2.0

//! A libibverbs peer of `samples/datagram_ping.rs`.
//!
//! Usage: `datagram-peer unicast|multicast OWN SAMPLE GROUP`
//!
//! `OWN` and `SAMPLE` are the addresses of two devices on this host. It finds the sample, and has
//! it join and leave `GROUP`, through sysfs. It exits with 0 if all answers were as they should be.

#![forbid(unsafe_code)]

use std::{
    env,
    error::Error,
    fs,
    net::Ipv4Addr,
    thread,
    time::{Duration, Instant},
};
use user_verbs::{Channel, Datagrams, Event, Outcome, HEADER};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;
/// A host or group, and a queue pair's number.
type Address = (Ipv4Addr, u32);

const CONTROL: &str = "/sys/class/datagram-ping/ctl";
const KEY: u32 = 0x0123_4567;
const ALL_ATTACHED: u32 = 0xff_ffff;
const MTU: usize = 4096;
const TIMEOUT_MS: u16 = 20_000;

/// The memory is this many receive buffers, and then one to send from.
const RECEIVES: u64 = 8;
const BUFFER: usize = HEADER + MTU;

#[derive(Debug, PartialEq)]
struct Arrival {
    from: Address,
    to: Ipv4Addr,
    data: Vec<u8>,
    immediate: Option<u32>,
}

struct Peer {
    socket: Datagrams,
    address: Ipv4Addr,
    /// Those that came while a send was awaited.
    arrivals: Vec<Arrival>,
}

impl Peer {
    fn open(address: Ipv4Addr, group: Option<Ipv4Addr>) -> Result<Self> {
        let channel = Channel::new()?;
        let mut socket = Datagrams::open(&channel, address, (RECEIVES as usize + 1) * BUFFER)?;
        for tag in 0..RECEIVES {
            let start = tag as usize * BUFFER;
            socket.receive(tag, start..start + BUFFER)?;
        }
        if let Some(group) = group {
            socket.join(group)?;
            let Some(Event::Joined) = channel.next_event(TIMEOUT_MS)? else {
                return Err(format!("{address} cannot join {group}").into());
            };
        }
        let arrivals = Vec::new();
        Ok(Self {
            socket,
            address,
            arrivals,
        })
    }

    /// Waits for a completion, and returns whether it was that of a send.
    fn complete(&mut self) -> Result<bool> {
        let deadline = Instant::now() + Duration::from_millis(TIMEOUT_MS.into());
        let completion = loop {
            match self.socket.domain().poll()? {
                Some(completion) => break completion,
                None if Instant::now() < deadline => thread::sleep(Duration::from_micros(500)),
                None => return Err(format!("nothing came to {}", self.address).into()),
            }
        };
        let (len, immediate) = match completion.outcome {
            Outcome::Sent => return Ok(true),
            Outcome::Received { len, immediate } => (len, immediate),
            other => return Err(format!("a work request ended as {other:?}").into()),
        };
        let start = completion.tag as usize * BUFFER;
        let mut header = self.socket.domain().read(start..start + len);
        let data = header.split_off(HEADER);
        let address = |at| <[u8; 4]>::try_from(&header[at..at + 4]).map(Ipv4Addr::from);
        self.arrivals.push(Arrival {
            from: (address(32)?, completion.sender),
            to: address(36)?,
            data,
            immediate,
        });
        self.socket.receive(completion.tag, start..start + BUFFER)?;
        Ok(false)
    }

    fn send(&mut self, to: Address, key: u32, data: &[u8], immediate: Option<u32>) -> Result {
        let start = RECEIVES as usize * BUFFER;
        self.socket.domain().write(start, data);
        (self.socket).send(RECEIVES, start..start + data.len(), to, key, immediate)?;
        while !self.complete()? {}
        Ok(())
    }

    fn next(&mut self) -> Result<Arrival> {
        while self.arrivals.is_empty() {
            self.complete()?;
        }
        Ok(self.arrivals.remove(0))
    }

    fn expect(&mut self, wanted: Arrival) -> Result {
        match self.next()? {
            got if got == wanted => Ok(()),
            got => {
                let text = String::from_utf8_lossy(&got.data);
                Err(format!("got '{text:.40}': {got:?}, but wanted {wanted:?}").into())
            }
        }
    }

    /// The next datagram must be the `sample`'s answer to a ping `to` it or to its group.
    fn ping(
        &mut self,
        to: Address,
        sample: Address,
        text: &[u8],
        immediate: Option<u32>,
    ) -> Result {
        self.send(to, KEY, &[b"ping", text].concat(), immediate)?;
        self.expect(Arrival {
            from: sample,
            to: self.address,
            data: [b"pong", text].concat(),
            immediate,
        })
    }

    /// The next datagram must be that `text`, sent to `group`.
    fn overhear(&mut self, group: Ipv4Addr, text: &str) -> Result<Address> {
        match self.next()? {
            got if got.to == group && got.data == text.as_bytes() => Ok(got.from),
            got => Err(format!("got {got:?}, but wanted '{text}' to {group}").into()),
        }
    }
}

fn unicast(own: Ipv4Addr, sample: Address) -> Result {
    let mut peer = Peer::open(own, None)?;
    // More than twice round the sample's rings.
    for round in 0..150u32 {
        let len = [0, 1, 59, 60, 61, 1000, MTU - 4][round as usize % 7];
        let text: Vec<u8> = (0..len).map(|n| (n as u32 * 7 + round) as u8).collect();
        peer.ping(
            sample,
            sample,
            &text,
            (round % 2 == 0).then_some((round << 20) + 1),
        )?;
    }
    // An answer to any of these would come before the next.
    peer.send(sample, KEY + 1, b"ping with another key", None)?;
    peer.send(sample, KEY, b"pong", None)?;
    peer.send(sample, KEY, b"pin", None)?;
    peer.send(sample, KEY, b"", None)?;
    peer.ping(sample, sample, b" after those", None)?;

    // Another host needs another address handle.
    Peer::open(sample.0, None)?.ping(sample, sample, b" from its own device", None)?;
    peer.ping(sample, sample, b" from afar again", None)
}

fn multicast(own: Ipv4Addr, sample: Address, group: Ipv4Addr) -> Result {
    let (control, everybody) = (format!("{CONTROL}/group"), (group, ALL_ATTACHED));
    let mut listener = Peer::open(own, Some(group))?;
    fs::write(&control, group.to_string())?;
    if listener.overhear(group, "hello")? != sample {
        return Err("the greeting is not the sample's".into());
    }
    drop(listener);

    let mut peer = Peer::open(own, None)?;
    peer.ping(everybody, sample, b" the only member", None)?;
    // With this member, the device still gets the group's datagrams when the sample has left.
    let mut neighbour = Peer::open(sample.0, Some(group))?;
    peer.ping(everybody, sample, b" both", Some(7))?;
    neighbour.overhear(group, "ping both")?;

    fs::write(&control, "none")?;
    peer.send(everybody, KEY, b"ping whoever is left", None)?;
    neighbour.overhear(group, "ping whoever is left")?;
    // The sample answers in order, so its answer to that would come first.
    peer.ping(sample, sample, b" after it has left", None)?;

    fs::write(&control, group.to_string())?;
    peer.ping(everybody, sample, b" after it is back", None)
}

fn main() -> Result {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let [mode, own, sample, group] = &arguments[..] else {
        return Err("usage: datagram-peer unicast|multicast OWN SAMPLE GROUP".into());
    };
    let number = fs::read_to_string(format!("{CONTROL}/queue_pair"))?;
    let (own, sample) = (own.parse()?, (sample.parse()?, number.trim().parse()?));
    match mode.as_str() {
        "unicast" => unicast(own, sample),
        "multicast" => multicast(own, sample, group.parse()?),
        _ => Err(format!("no such mode: {mode}").into()),
    }
}
