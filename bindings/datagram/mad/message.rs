// SPDX-License-Identifier: GPL-2.0

//! The format of a management datagram.

use kernel::prelude::*;
use zerocopy::big_endian::{U16, U32, U64};
use zerocopy_derive::Immutable;

/// The bit that makes a method that of a response.
const RESPONSE: u8 = 0x80;
const TRAP: u8 = 0x05;
const TRAP_REPRESS: u8 = 0x07;
/// In this class, a bit of the status says that a message is on its way back.
const DIRECTED_ROUTE: u8 = 0x81;
const RETURNING: u16 = 0x8000;

/// A management datagram, as it is on the wire.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Mad {
    base_version: u8,
    /// The management class.
    pub class: u8,
    /// The version of that class.
    pub class_version: u8,
    /// What to do, such as [`Mad::GET`].
    pub method: u8,
    /// In a response, 0 for success.
    pub status: U16,
    /// Its meaning depends on the class.
    pub class_specific: U16,
    /// Matches a response with its request.
    pub transaction: U64,
    /// What the method applies to.
    pub attribute: U16,
    reserved: U16,
    /// Its meaning depends on the attribute.
    pub modifier: U32,
    /// The class's own header, if it has one, and the attribute.
    pub data: [u8; 232],
}

static_assert!(size_of::<Mad>() == size_of::<rdma::sys::ib_mad>());

impl Mad {
    /// The method that reads an attribute.
    pub const GET: u8 = 0x01;
    /// The method that writes an attribute.
    pub const SET: u8 = 0x02;
    /// The method of a message that has no response.
    pub const SEND: u8 = 0x03;

    pub(super) const HEADER_LEN: usize = core::mem::offset_of!(Self, data);
    pub(super) const BASE_VERSION: u8 = 1;

    /// A message whose other fields are zero.
    pub fn new(class: u8, class_version: u8, method: u8, attribute: u16) -> Self {
        Self {
            base_version: Self::BASE_VERSION,
            class,
            class_version,
            method,
            status: U16::ZERO,
            class_specific: U16::ZERO,
            transaction: U64::ZERO,
            attribute: attribute.into(),
            reserved: U16::ZERO,
            modifier: U32::ZERO,
            data: [0; 232],
        }
    }

    /// A copy of this request that is its successful response.
    pub fn response(&self) -> Self {
        Self {
            method: match self.method {
                Self::SET => RESPONSE | Self::GET,
                TRAP => TRAP_REPRESS,
                other => RESPONSE | other,
            },
            status: match self.class {
                DIRECTED_ROUTE => RETURNING.into(),
                _ => U16::ZERO,
            },
            ..*self
        }
    }
}
