// SPDX-License-Identifier: GPL-2.0

//! Usage: bad-nfs-server ADDRESS:PORT FILE
//!
//! Answers each call with the 32-bit words in FILE, which it reads every time. `xid` stands for the
//! call's, and `;` begins another message. It prints a line once it listens.

#![forbid(unsafe_code)]

use std::{env, error::Error, fs, rc::Rc};
use user_verbs::{Channel, Connection, Event, Id, Outcome, ProtectionDomain};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

/// The first buffer is for calls, and each of the others for one message of a reply.
const BUFFER: usize = 4096;
const BUFFERS: usize = 8;

struct Client {
    connection: Connection,
    domain: Rc<ProtectionDomain>,
}

impl Client {
    fn accept(id: Id) -> Result<Self> {
        let id = Rc::new(id);
        let domain = ProtectionDomain::new(&id, BUFFERS * BUFFER)?;
        let connection = Connection::new(id, &domain)?;
        connection.receive(0, 0..BUFFER)?;
        connection.accept(&[])?;
        Ok(Self { connection, domain })
    }

    fn reply(&self, script: &str) -> Result {
        let xid = self.domain.read(0..4);
        self.connection.receive(0, 0..BUFFER)?;
        for (at, message) in (BUFFER..).step_by(BUFFER).zip(script.split(';')) {
            let mut bytes = Vec::<u8>::new();
            for word in message.split_whitespace() {
                match word {
                    "xid" => bytes.extend(&xid),
                    number => bytes.extend(number.parse::<u32>()?.to_be_bytes()),
                }
            }
            self.domain.write(at, &bytes);
            self.connection.send(0, at..at + bytes.len(), None, None)?;
        }
        Ok(())
    }
}

fn main() -> Result {
    env::var_os("LAB_GUEST").ok_or("this runs only in the lab's guests")?;
    let arguments: Vec<_> = env::args().skip(1).collect();
    let [address, script] = &arguments[..] else {
        return Err("usage: bad-nfs-server ADDRESS:PORT FILE".into());
    };
    let channel = Channel::new()?;
    let _listener = Id::listen(&channel, address.parse()?)?;
    println!("listening");
    let mut latest = None;
    loop {
        if let Some(Event::Request(id, _)) = channel.next_event(5)? {
            latest = Some(Client::accept(id)?);
        }
        let Some(client) = &latest else { continue };
        while let Some(completion) = client.domain.poll()? {
            if matches!(completion.outcome, Outcome::Received { .. }) {
                client.reply(&fs::read_to_string(script)?)?;
            }
        }
    }
}
