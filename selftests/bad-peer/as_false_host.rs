// SPDX-License-Identifier: GPL-2.0

//! What a client that poses as a named host does to the server.

use crate::{
    as_client::{case, SCRATCH},
    client::{Client, Transfer::Read, Wire::Extended},
    expect,
    proof::{
        fresh, refusal, Exchange, Key, Role, AGREED, ALL_FEATURES, CLAIM_LEN, HOST, NONCE, OFFERED,
        PROOFS, SERVER_NONCE,
    },
    unique,
    wire::{self, imm, Fields, Spoil, READ},
    Result, Runner,
};
use libc::{EACCES, ECONNRESET, EKEYREJECTED, ENOBUFS, ENOKEY, ENOTCONN, ENXIO, ETIMEDOUT};
use std::{fs, sync::LazyLock};

/// The host that has a rule for [`SCRATCH`], and one that has none.
static PEER: LazyLock<Key> = LazyLock::new(|| Key::new("peer"));
static RIVAL: LazyLock<Key> = LazyLock::new(|| Key::new("rival"));

type Claims = [Vec<u8>; 2];
/// Makes a path's claims from how its connections were made.
type Forge = fn(&[Exchange; 2]) -> Claims;

const UNCHANGED: Spoil = |message| message;
const NEXT_ATTEMPT: Spoil = |request| request.with16(10, 2);
/// Another path, which may not create its session.
const JOINING: Spoil = |request| request.with64(20, 1).with(44, &[0]);

fn add_hosts(runner: &mut Runner) {
    runner.case("the server takes the keys", || {
        for key in [*PEER, *RIVAL] {
            fs::write("/sys/class/rnbd-server/ctl/set_host", key.text())?;
        }
        Ok(())
    });
}

/// Runs `body` while a parameter of the server has that `value`.
fn with_parameter(name: &str, value: u32, body: impl FnOnce() -> Result) -> Result {
    let file = format!("/sys/module/rtrs_server/parameters/{name}");
    let default = fs::read(&file)?;
    fs::write(&file, value.to_string())?;
    let result = body();
    fs::write(&file, default)?;
    result
}

impl Client {
    /// One with the UUIDs and the name that `number` stands for.
    fn numbered(number: u64) -> Result<Self> {
        let mut client = Self::new(Extended)?;
        client.number = number;
        Ok(client)
    }

    fn offer(&self, cid: u16) -> Vec<u8> {
        self.connect_request(cid).with(OFFERED, &[ALL_FEATURES])
    }

    /// Has both connections, with requests that offer the proof until `spoil` gets them.
    fn unproved(number: u64, spoil: Spoil) -> Result<Self> {
        let mut client = Self::numbered(number)?;
        for cid in 0..2 {
            expect("errno", client.connect(&spoil(client.offer(cid)))?, 0)?;
        }
        Ok(client)
    }

    /// Has proved `key`, checked the server's proof, and had a request answered.
    fn proved(number: u64, spoil: Spoil, key: &Key) -> Result<(Self, Claims)> {
        let mut client = Self::unproved(number, spoil)?;
        let claims = client.claim(|both| both.each_ref().map(|it| key.claim(it)))?;
        client.admitted(key, &claims)?;
        Ok((client, claims))
    }

    fn claim(&mut self, forge: impl FnOnce(&[Exchange; 2]) -> Claims) -> Result<Claims> {
        let claims = forge(self.exchanges[..].try_into()?);
        self.path.send(0, &claims[0], None)?;
        self.path.send(1, &claims[1], None)?;
        Ok(claims)
    }

    fn admitted(&mut self, key: &Key, claims: &Claims) -> Result {
        let mut verdicts = [self.path.message()?, self.path.message()?];
        verdicts.sort_by_key(|verdict| verdict.cid);
        for (cid, verdict) in verdicts.into_iter().enumerate() {
            let wanted = key.verdict(&self.exchanges[cid], &claims[cid]);
            expect("verdict", (verdict.cid, verdict.data), (cid, wanted))?;
        }
        self.shake_hands(&self.info_request())?;
        self.greet()
    }

    fn refused(&mut self, errno: i32) -> Result {
        let verdict = self.path.message()?;
        expect("verdict", (verdict.cid, verdict.data), (0, refusal(errno)))
    }

    /// Waits for the server to close the path, having said at most that the protocol was broken.
    fn thrown_out(&mut self) -> Result {
        self.path.await_close()?;
        (self.path.messages).retain(|message| message.data != refusal(ECONNRESET));
        self.await_close()
    }

    fn errno_of_read(&mut self, device: u32) -> Result<i32> {
        Ok(self
            .call(1, 1, &wire::io(device, READ, 0, 512), Read(512))?
            .0)
    }
}

fn honest(exchanges: &[Exchange; 2]) -> Claims {
    exchanges.each_ref().map(|exchange| PEER.claim(exchange))
}

/// Claims of the right key, about exchanges that `change` has had.
fn misremembered(exchanges: &[Exchange; 2], change: fn(&mut Exchange)) -> Claims {
    let mut exchanges = exchanges.clone();
    exchanges.iter_mut().for_each(change);
    honest(&exchanges)
}

/// What comes in place of good claims.
pub fn claims(runner: &mut Runner) {
    add_hosts(runner);
    case(runner, "an honest peer is admitted", || {
        let (mut client, _) = Client::proved(unique(), UNCHANGED, &PEER)?;
        let [first, second] = [0, 1].map(|cid| &client.exchanges[cid].accept);
        expect("features", first[AGREED], ALL_FEATURES)?;
        ensure!(
            first[SERVER_NONCE..] != second[SERVER_NONCE..],
            "one nonce for both"
        );
        let directory = format!("/sys/class/rtrs-server/bad{}.peer", client.number);
        ensure!(fs::exists(&directory)?, "there is no {directory}");
        // An I/O connection serves it on the deepest stack.
        let listed = vec![0; 816].with16(0, 0x105).with(4, &[1]).with64(8, 2048);
        let reply = client.call(1, 1, &wire::list(0, ""), Read(816))?;
        expect("list", reply, (0, listed.with(16, SCRATCH.as_bytes())))?;
        let device = client.open(SCRATCH, false)?;
        expect("errno of a read", client.errno_of_read(device)?, 0)
    });
    case(runner, "the second proof is enough", || {
        let mut client = Client::unproved(unique(), UNCHANGED)?;
        let claims = client.claim(|both| honest(both).map(|it| it.with(PROOFS, &fresh())))?;
        client.admitted(&PEER, &claims)
    });

    let forged: [(&str, Forge); 9] = [
        ("I/O connection with a wrong secret", |[admin, io]| {
            [PEER.claim(admin), Key::new("peer").claim(io)]
        }),
        ("first connection with a wrong secret", |[admin, io]| {
            [Key::new("peer").claim(admin), PEER.claim(io)]
        }),
        ("I/O connection of another host", |[admin, io]| {
            [PEER.claim(admin), RIVAL.claim(io)]
        }),
        ("one claim on both connections", |[admin, _]| {
            let claim = PEER.claim(admin);
            [claim.clone(), claim]
        }),
        ("another host's proofs", |both| {
            let claim = |it| RIVAL.claim(it).with(HOST, b"peer\0");
            both.each_ref().map(claim)
        }),
        ("the server's proofs, reflected", |both| {
            let claim = |it| PEER.claim_as(Role::Server, it, &fresh());
            both.each_ref().map(claim)
        }),
        ("a changed nonce", |both| {
            honest(both).map(|claim| claim.with(NONCE, &fresh()))
        }),
        ("other features offered", |both| {
            misremembered(both, |it| it.request[OFFERED] = 9)
        }),
        ("other features agreed", |both| {
            misremembered(both, |it| it.accept[AGREED] = 9)
        }),
    ];
    for (name, forge) in forged {
        case(runner, name, || {
            let mut client = Client::unproved(unique(), UNCHANGED)?;
            client.claim(forge)?;
            client.refused(EKEYREJECTED)
        });
    }
    case(runner, "an unknown host that stays", || {
        let (mut client, key) = (Client::unproved(unique(), UNCHANGED)?, Key::new("nobody"));
        client.claim(|both| both.each_ref().map(|it| key.claim(it)))?;
        client.refused(ENOKEY)?;
        client.await_close()
    });
    case(runner, "a handshake after the refusal", || {
        let mut client = Client::unproved(unique(), UNCHANGED)?;
        client.claim(|both| honest(both).map(|it| it.with(PROOFS, &[0; 64])))?;
        client.refused(EKEYREJECTED)?;
        client.path.send(0, &client.info_request(), None)?;
        client.await_close()
    });

    let malformed: [(&str, Spoil); 4] = [
        ("empty claim", |c| c.resized(0)),
        ("short claim", |c| c.resized(CLAIM_LEN - 1)),
        ("verdict for a claim", |c| c.with16(0, 0x101)),
        ("host with a slash", |c| c.with(HOST, b"../")),
    ];
    for (name, spoil) in malformed {
        case(runner, name, || {
            let mut client = Client::unproved(unique(), UNCHANGED)?;
            client.claim(|[admin, io]| [PEER.claim(admin), spoil(PEER.claim(io))])?;
            client.thrown_out()
        });
    }

    // The first connection makes a good claim before each.
    type Step = fn(&mut Client) -> Result;
    let early: [(&str, Step); 5] = [
        ("handshake with an unproved I/O connection", |c| {
            c.path.send(0, &c.info_request(), None)
        }),
        ("two claims on the first connection", |c| {
            c.path.send(0, &PEER.claim(&c.exchanges[1]), None)
        }),
        ("long claim", |c| {
            let claim = PEER.claim(&c.exchanges[1]).resized(CLAIM_LEN + 1);
            c.path.bounce(1, &claim, None, None)
        }),
        ("request for a claim", |c| c.path.signal(1, imm::REQUEST)),
        ("early fence", |c| {
            c.path.send(0, &wire::fence(c.number), Some(imm::FENCE))
        }),
    ];
    for (name, step) in early {
        case(runner, name, || {
            let mut client = Client::unproved(unique(), UNCHANGED)?;
            client
                .path
                .send(0, &PEER.claim(&client.exchanges[0]), None)?;
            step(&mut client)?;
            client.thrown_out()
        });
    }
    case(runner, "handshake for a claim", || {
        let mut client = Client::unproved(unique(), UNCHANGED)?;
        client.path.bounce(0, &client.info_request(), None, None)?;
        client.thrown_out()
    });
    case(runner, "I/O connection that offers no proof", || {
        let (mut client, mut stray) = (Client::new(Extended)?, Client::new(Extended)?);
        expect("errno", client.connect(&client.offer(0))?, 0)?;
        expect(
            "errno",
            stray.connect(&client.connect_request(1))?,
            ECONNRESET,
        )?;
        expect("errno", client.connect(&client.offer(1))?, 0)?;
        let claims = client.claim(honest)?;
        client.admitted(&PEER, &claims)
    });
}

/// What one can try who has seen all that a host has sent.
pub fn intruders(runner: &mut Runner) {
    /// Gets the number of the victim's UUIDs, its claims, and the id of its device.
    type Intrude = fn(u64, &Claims, u32) -> Result;

    fn fence_and_read(intruder: &mut Client, device: u32) -> Result {
        let fence = wire::fence(intruder.number);
        intruder.path.send(0, &fence, Some(imm::FENCE))?;
        expect(
            "answer",
            intruder.path.message()?.immediate,
            Some(imm::FENCED),
        )?;
        expect("errno of a read", intruder.errno_of_read(device)?, ENOTCONN)?;
        let (errno, _) = intruder.call(0, 0, &wire::open(SCRATCH, false), Read(56))?;
        expect("errno of an open", errno, EACCES)
    }

    fn keyless(number: u64) -> Result<Client> {
        Client::unproved(number, |r| NEXT_ATTEMPT(r).with(OFFERED, &[5]))
    }

    let attempts: [(&str, Intrude); 8] = [
        ("one more connection", |number, _, _| {
            for features in [ALL_FEATURES, 5] {
                let mut stray = Client::numbered(number)?;
                let request = stray.offer(1).with(OFFERED, &[features]);
                expect("errno", stray.connect(&request)?, ECONNRESET)?;
            }
            Ok(())
        }),
        ("joining without a key", |number, _, _| {
            let mut stray = Client::numbered(number)?;
            expect(
                "errno",
                stray.connect(&JOINING(stray.connect_request(0)))?,
                ENXIO,
            )
        }),
        ("joining as another host", |number, _, _| {
            let mut rival = Client::unproved(number, JOINING)?;
            rival.claim(|both| both.each_ref().map(|it| RIVAL.claim(it)))?;
            rival.refused(ENXIO)
        }),
        ("the same attempt, replayed", |number, claims, _| {
            let mut intruder = Client::unproved(number, UNCHANGED)?;
            intruder.claim(|_| claims.clone())?;
            intruder.refused(EKEYREJECTED)
        }),
        (
            "a later attempt with the old claims",
            |number, claims, _| {
                let mut intruder = Client::unproved(number, NEXT_ATTEMPT)?;
                intruder.claim(|_| claims.clone())?;
                intruder.refused(EKEYREJECTED)
            },
        ),
        ("a later attempt without a key", |number, _, device| {
            let mut intruder = keyless(number)?;
            intruder.shake_hands(&intruder.info_request())?;
            fence_and_read(&mut intruder, device)
        }),
        ("a later attempt of another host", |number, _, device| {
            fence_and_read(&mut Client::proved(number, NEXT_ATTEMPT, &RIVAL)?.0, device)
        }),
        ("the host's name in the session's", |number, _, _| {
            let (mut intruder, name) = (keyless(number)?, format!("bad{number}.peer"));
            let request = intruder.info_request().with(2, name.as_bytes());
            intruder.path.send(0, &request, None)?;
            intruder.await_close()
        }),
    ];
    add_hosts(runner);
    for (name, intrude) in attempts {
        case(runner, name, || {
            let (mut victim, claims) = Client::proved(unique(), UNCHANGED, &PEER)?;
            let device = victim.open(SCRATCH, false)?;
            intrude(victim.number, &claims, device)?;
            expect(
                "errno of the victim's read",
                victim.errno_of_read(device)?,
                0,
            )
        });
    }
    case(
        runner,
        "a later attempt evicts only once it is proved",
        || {
            let (mut old, _) = Client::proved(unique(), UNCHANGED, &PEER)?;
            let mut new = Client::unproved(old.number, NEXT_ATTEMPT)?;
            old.greet()?;
            let claims = new.claim(honest)?;
            old.await_close()?;
            new.admitted(&PEER, &claims)
        },
    );
}

/// The limits on paths that are not proved yet.
pub fn lobby(runner: &mut Runner) {
    add_hosts(runner);
    case(runner, "they get a quarter of max_memory_mb", || {
        // At the test's queue depth, each of these counts as 140 MiB.
        let large = |client: &mut Client| client.connect(&client.offer(0).with16(8, 1024));
        with_parameter("max_memory_mb", 1024, || {
            let (mut first, mut second) = (Client::new(Extended)?, Client::new(Extended)?);
            expect("errno of the first", large(&mut first)?, 0)?;
            expect("errno of the second", large(&mut second)?, ENOBUFS)?;
            Client::proved(unique(), UNCHANGED, &PEER).map(drop)
        })
    });
}

pub fn silence(runner: &mut Runner) {
    add_hosts(runner);
    case(runner, "no claim on the I/O connection", || {
        with_parameter("handshake_timeout_ms", 2100, || {
            let mut client = Client::unproved(unique(), UNCHANGED)?;
            client
                .path
                .send(0, &PEER.claim(&client.exchanges[0]), None)?;
            client.refused(ETIMEDOUT)?;
            client.await_close()
        })
    });
}
