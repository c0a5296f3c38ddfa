// SPDX-License-Identifier: GPL-2.0

//! Usage: bad-nfs-server ADDRESS:PORT FILE
//!
//! Answers each call with the 32-bit words in FILE, which it reads every time. `xid` stands for the
//! call's, and `;` begins another message. What follows a `|` is sent only when the client has
//! reported an error. It prints a line once it listens, and the words of each such report.

#![forbid(unsafe_code)]

use std::{env, error::Error, fs, rc::Rc};
use user_verbs::{Channel, Connection, Event, Id, Outcome, ProtectionDomain};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

/// The first buffer is for calls, and each of the others for one message of a reply.
const BUFFER: usize = 4096;
const BUFFERS: usize = 8;
/// The fourth word of a report of an error.
const RDMA_ERROR: u32 = 4;

struct Client {
    connection: Connection,
    domain: Rc<ProtectionDomain>,
    /// That of the latest call.
    xid: u32,
}

impl Client {
    fn accept(id: Id) -> Result<Self> {
        let id = Rc::new(id);
        let domain = ProtectionDomain::new(&id, BUFFERS * BUFFER)?;
        let connection = Connection::new(id, &domain)?;
        connection.receive(0, 0..BUFFER)?;
        connection.accept(&[])?;
        Ok(Self {
            connection,
            domain,
            xid: 0,
        })
    }

    fn reply(&mut self, script: &str) -> Result {
        let word = |at| {
            self.domain
                .read(at..at + 4)
                .try_into()
                .map_or(0, u32::from_be_bytes)
        };
        let words = [0, 4, 8, 12, 16].map(word);
        let (to_call, to_error) = script.split_once('|').unwrap_or((script, ""));
        let script = if words[3] == RDMA_ERROR {
            println!("{words:?}");
            to_error
        } else {
            self.xid = words[0];
            to_call
        };
        self.connection.receive(0, 0..BUFFER)?;
        for (at, message) in (BUFFER..).step_by(BUFFER).zip(script.split(';')) {
            let mut bytes = Vec::<u8>::new();
            for word in message.split_whitespace() {
                match word {
                    "xid" => bytes.extend(self.xid.to_be_bytes()),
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
        let Some(client) = &mut latest else { continue };
        while let Some(completion) = client.domain.poll()? {
            if matches!(completion.outcome, Outcome::Received { .. }) {
                client.reply(&fs::read_to_string(script)?)?;
            }
        }
    }
}
