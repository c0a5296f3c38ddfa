// SPDX-License-Identifier: GPL-2.0

//! What a server that cannot prove itself does to a client with a key.

use crate::{
    expect,
    proof::{
        fresh, refusal, Key, Role, AGREED, ALL_FEATURES, NONCE, OFFERED, PROOFS, SERVER_NONCE,
        VERDICT_LEN,
    },
    server::{Server, Terms::Extended, BYTE},
    wire::{imm, Fields},
    Result, Runner,
};
use libc::{EBADE, ECONNRESET, EINTR, EKEYREJECTED};
use std::{collections::BTreeSet, sync::LazyLock};

static KEY: LazyLock<Key> = LazyLock::new(|| Key::new("victim"));

/// One for each connection.
type Messages = Vec<Vec<u8>>;

fn run(body: impl FnOnce(&mut Server) -> Result) -> Result {
    let options = format!("key={} heartbeat_timeout_ms=5000", KEY.text());
    Server::run(Extended, &options, body)
}

impl Server {
    /// Accepts the path with the proof, and returns its claims, which must be right.
    fn take_claims(&mut self) -> Result<Messages> {
        let terms = self.terms().with(AGREED, &[ALL_FEATURES]);
        self.accept_all(&terms.with(SERVER_NONCE, &[7; 24]))?;
        let mut claims = vec![Vec::new(); self.exchanges.len()];
        for _ in 0..claims.len() {
            let claim = self.path.message()?;
            claims[claim.cid] = claim.data;
        }
        for (exchange, claim) in self.exchanges.iter().zip(&claims) {
            expect("features", exchange.request[OFFERED], ALL_FEATURES)?;
            let nonce = claim.get(NONCE..PROOFS).ok_or("short claim")?;
            expect("claim", claim, &KEY.claim_as(Role::Client, exchange, nonce))?;
        }
        Ok(claims)
    }

    fn verdicts(&self, key: &Key, claims: &Messages) -> Messages {
        let each = self.exchanges.iter().zip(claims);
        (each.map(|(exchange, claim)| key.verdict(exchange, claim))).collect()
    }

    /// Sends each on its connection, for as long as the client listens.
    fn send_all(&mut self, messages: &[Vec<u8>]) -> Result {
        for (cid, message) in messages.iter().enumerate() {
            if !self.path.closed {
                self.path.send(cid, message, None)?;
            }
        }
        Ok(())
    }

    /// Checks that the map fails with `errno`, and that the client has sent nothing more.
    fn is_refused(&mut self, errno: i32) -> Result {
        self.map_fails(errno)?;
        self.path.await_close()?;
        let sent = &self.path.messages;
        ensure!(sent.is_empty(), "the client went on: {sent:?}");
        Ok(())
    }
}

/// What comes in place of good verdicts.
pub fn verdicts(runner: &mut Runner) {
    let (mut old_claims, mut old_verdicts) = (Messages::new(), Messages::new());
    runner.case("an honest server is believed", || {
        run(|server| {
            old_claims = server.take_claims()?;
            old_verdicts = server.verdicts(&KEY, &old_claims);
            server.send_all(&old_verdicts)?;
            let reply = server.info_reply()?;
            server.path.send(0, &reply, None)?;
            expect("errno of the map", server.finish_map()?, 0)?;
            let read = server.start_read(512)?;
            expect("a read", server.serve(read)?, Ok(vec![BYTE; 512]))
        })
    });
    runner.case("replayed verdicts", || {
        run(|server| {
            let claims = [server.take_claims()?, old_claims].concat();
            let nonces: BTreeSet<_> = claims.iter().map(|it| &it[NONCE..PROOFS]).collect();
            expect("different nonces", nonces.len(), claims.len())?;
            server.send_all(&old_verdicts)?;
            server.is_refused(EBADE)
        })
    });
    for (name, features) in [("no proof agreed", 5), ("proof without the fence", 12)] {
        runner.case(name, || {
            run(|server| {
                server.accept_one(&server.terms().with(AGREED, &[features]))?;
                server.is_refused(EBADE)
            })
        });
    }

    /// Gets the claims and the right verdicts.
    type Forge = fn(&Server, Messages, Messages) -> Messages;
    let forged: [(&str, i32, Forge); 11] = [
        ("a wrong secret", EBADE, |server, claims, _| {
            server.verdicts(&Key::new("victim"), &claims)
        }),
        ("success without a proof", EBADE, |_, claims, _| {
            vec![refusal(0); claims.len()]
        }),
        ("the client's proofs, reflected", EBADE, |_, claims, _| {
            let reflect = |claim: &Vec<u8>| refusal(0).with(8, &claim[PROOFS..][..32]);
            claims.iter().map(reflect).collect()
        }),
        ("one verdict on all connections", EBADE, |_, _, right| {
            vec![right[0].clone(); right.len()]
        }),
        (
            "a wrong proof on the last connection",
            EBADE,
            |_, _, mut right| {
                *right.last_mut().unwrap() = refusal(0).with(8, &fresh());
                right
            },
        ),
        ("empty verdict", ECONNRESET, |_, _, _| vec![vec![]]),
        ("short verdict", ECONNRESET, |_, _, right| {
            vec![right[0][..VERDICT_LEN - 1].into()]
        }),
        ("claim for a verdict", ECONNRESET, |_, claims, _| {
            vec![claims[0][..VERDICT_LEN].into()]
        }),
        ("info reply for a verdict", ECONNRESET, |server, _, _| {
            vec![[
                vec![1, 0, 1, 0, 0, 0, 0, 0],
                server.chunk(0),
                server.chunk(1),
            ]
            .concat()]
        }),
        ("refusal", EKEYREJECTED, |_, _, _| {
            vec![refusal(EKEYREJECTED)]
        }),
        ("refusal with EINTR", ECONNRESET, |_, _, _| {
            vec![refusal(EINTR)]
        }),
    ];
    for (name, errno, forge) in forged {
        runner.case(name, || {
            run(|server| {
                let claims = server.take_claims()?;
                let right = server.verdicts(&KEY, &claims);
                server.send_all(&forge(server, claims, right))?;
                server.is_refused(errno)
            })
        });
    }

    // The first connection gets a good verdict before each.
    type Step = fn(&mut Server) -> Result;
    let early: [(&str, Step); 3] = [
        ("info reply with unproved I/O connections", |s| {
            s.path.send(0, &[1, 0, 0, 0, 0, 0, 0, 0], None)
        }),
        ("early heartbeat", |s| s.path.signal(1, imm::HEARTBEAT)),
        ("early reply", |s| s.reply(1, 0, 0)),
    ];
    for (name, step) in early {
        runner.case(name, || {
            run(|server| {
                let claims = server.take_claims()?;
                server.send_all(&server.verdicts(&KEY, &claims)[..1])?;
                step(server)?;
                server.is_refused(ECONNRESET)
            })
        });
    }
    runner.case("a proof that was not offered", || {
        Server::run(Extended, "", |server| {
            server.accept_one(&server.terms().with(AGREED, &[ALL_FEATURES]))?;
            server.is_refused(ECONNRESET)
        })
    });
}

pub fn silence(runner: &mut Runner) {
    runner.case("no verdict on the last connection", || {
        run(|server| {
            let claims = server.take_claims()?;
            server.send_all(&server.verdicts(&KEY, &claims)[..claims.len() - 1])?;
            server.is_refused(EBADE)
        })
    });
}
