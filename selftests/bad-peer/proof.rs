// SPDX-License-Identifier: GPL-2.0

//! The proof of a host's key, as `Documentation/reference/rtrs-extensions.md` specifies it.

use crate::{
    path::{CLIENT, SERVER},
    unique,
    wire::{Fields, CONNECT_LEN},
};
use hmac::{Hmac, Mac};
use sha2::{Digest, Sha256};
use std::fmt::Write;

/// The feature bits of fence, mailbox and proof.
pub const ALL_FEATURES: u8 = 0x0d;
/// Where those bits are in a connect request, and in an accept.
pub const OFFERED: usize = 49;
pub const AGREED: usize = 24;
/// Where an accept has its nonce.
pub const SERVER_NONCE: usize = 32;

/// The fields of a claim.
pub const HOST: usize = 8;
pub const NONCE: usize = 72;
pub const PROOFS: usize = 104;
pub const CLAIM_LEN: usize = 168;
pub const VERDICT_LEN: usize = 40;

#[derive(Clone, Copy)]
pub enum Role {
    Client = 1,
    Server = 2,
}

/// The private data with which a connection was made.
#[derive(Clone)]
pub struct Exchange {
    pub request: Vec<u8>,
    pub accept: Vec<u8>,
}

impl Exchange {
    pub fn new(request: &[u8], accept: &[u8]) -> Self {
        let [request, accept] = [request, accept].map(|data| data.to_vec().resized(CONNECT_LEN));
        Self { request, accept }
    }
}

/// Bytes that no other call in this boot gets.
pub fn fresh() -> [u8; 32] {
    Sha256::digest(unique().to_le_bytes()).into()
}

#[derive(Clone, Copy)]
pub struct Key {
    host: &'static str,
    secret: [u8; 32],
}

impl Key {
    /// With a new secret.
    pub fn new(host: &'static str) -> Self {
        let secret = fresh();
        Self { host, secret }
    }

    /// As sysfs takes it.
    pub fn text(&self) -> String {
        let mut text = format!("rtrs-key-1:{}:", self.host);
        for byte in self.secret {
            write!(text, "{byte:02x}").expect("a string has room");
        }
        text
    }

    pub fn sign(&self, role: Role, exchange: &Exchange, nonce: &[u8]) -> Vec<u8> {
        let statement = vec![0; 255]
            .with(0, b"RTRS-PROOF-1")
            .with(12, &[role as u8])
            .with(13, self.host.as_bytes())
            .with(77, &exchange.request)
            .with(133, &exchange.accept)
            .with(189, &[1])
            .with(190, &CLIENT.octets())
            .with(206, &[1])
            .with(207, &SERVER.octets())
            .with(223, nonce);
        let hmac = Hmac::<Sha256>::new_from_slice(&self.secret).expect("any length will do");
        hmac.chain_update(statement)
            .finalize()
            .into_bytes()
            .to_vec()
    }

    /// A claim with that `nonce`, whose proofs are those of `role`.
    pub fn claim_as(&self, role: Role, exchange: &Exchange, nonce: &[u8]) -> Vec<u8> {
        let claim = vec![0; CLAIM_LEN].with16(0, 0x100);
        let claim = claim.with(HOST, self.host.as_bytes()).with(NONCE, nonce);
        claim.with(PROOFS, &self.sign(role, exchange, nonce).repeat(2))
    }

    pub fn claim(&self, exchange: &Exchange) -> Vec<u8> {
        self.claim_as(Role::Client, exchange, &fresh())
    }

    /// The verdict that lets `claim` in.
    pub fn verdict(&self, exchange: &Exchange, claim: &[u8]) -> Vec<u8> {
        refusal(0).with(8, &self.sign(Role::Server, exchange, &claim[NONCE..PROOFS]))
    }
}

pub fn refusal(errno: i32) -> Vec<u8> {
    (vec![0; VERDICT_LEN].with16(0, 0x101)).with16(2, errno as u16)
}
