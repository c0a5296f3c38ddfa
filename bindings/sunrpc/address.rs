// SPDX-License-Identifier: GPL-2.0

//! A transport's server address, and the strings that show it.

use crate::sys;
use base::prelude::*;
use core::{
    mem,
    net::{SocketAddr, SocketAddrV6},
    ptr,
};

/// Long enough for an IPv6 address with a scope.
const TEXT: usize = 64;

const ADDRESS: usize = sys::rpc_display_format_t_RPC_DISPLAY_ADDR as usize;
const PORT: usize = sys::rpc_display_format_t_RPC_DISPLAY_PORT as usize;
const PROTOCOL: usize = sys::rpc_display_format_t_RPC_DISPLAY_PROTO as usize;
const HEX_ADDRESS: usize = sys::rpc_display_format_t_RPC_DISPLAY_HEX_ADDR as usize;
const HEX_PORT: usize = sys::rpc_display_format_t_RPC_DISPLAY_HEX_PORT as usize;
const NETID: usize = sys::rpc_display_format_t_RPC_DISPLAY_NETID as usize;

/// The server's address.
///
/// # Safety
///
/// `xprt` must be live, and be new or locked by the caller.
pub(crate) unsafe fn get(xprt: *mut sys::rpc_xprt) -> Result<SocketAddr> {
    // SAFETY: By the caller's promise. The field is a `sockaddr_storage`, which began zeroed.
    let bytes = unsafe { (&raw const (*xprt).addr).cast::<[u8; 28]>().read() };
    let [family @ .., _, _] = field::<4>(&bytes, 0);
    let port = u16::from_be_bytes(field(&bytes, 2));
    match u16::from_ne_bytes(family).into() {
        sys::AF_INET => Ok((field::<4>(&bytes, 4), port).into()),
        sys::AF_INET6 => {
            let scope = u32::from_ne_bytes(field(&bytes, 24));
            Ok(SocketAddrV6::new(field::<16>(&bytes, 8).into(), port, 0, scope).into())
        }
        _ => Err(EAFNOSUPPORT),
    }
}

fn field<const N: usize>(bytes: &[u8; 28], at: usize) -> [u8; N] {
    core::array::from_fn(|n| bytes[at + n])
}

/// Gives a transport its address.
///
/// # Safety
///
/// `xprt` must be new, and `arguments` be those of its set-up.
pub(crate) unsafe fn set(
    xprt: *mut sys::rpc_xprt,
    arguments: &sys::xprt_create,
    [netid, netid6]: [&CStr; 2],
) -> Result {
    let len = arguments.addrlen;
    if len > size_of::<sys::__kernel_sockaddr_storage>() {
        return Err(EINVAL);
    }
    // SAFETY: The transport is ours, and both addresses have room for `len` bytes.
    let raw = unsafe {
        (*xprt).addrlen = len;
        let raw = (&raw mut (*xprt).addr).cast::<sys::sockaddr>();
        ptr::copy_nonoverlapping(arguments.dstaddr.cast::<u8>(), raw.cast(), len);
        raw
    };
    // SAFETY: The transport is new.
    let (own_netid, bits, digits) = match unsafe { get(xprt) }? {
        SocketAddr::V4(address) => (netid, address.ip().to_bits().into(), 8),
        SocketAddr::V6(address) => (netid6, address.ip().to_bits(), 32),
    };

    let mut text = [0; TEXT];
    // SAFETY: The address is valid, and the last byte stays zero.
    unsafe { sys::rpc_ntop(raw, text.as_mut_ptr(), TEXT - 1) };
    let text = CStr::from_bytes_until_nul(&text).map_err(|_| EINVAL)?;
    let halves = ((bits >> 64) as u64, bits as u64);
    let hex = match digits {
        8 => CString::try_from_fmt(fmt!("{:08x}", halves.1)),
        _ => CString::try_from_fmt(fmt!("{:016x}{:016x}", halves.0, halves.1)),
    }?;
    let strings = [
        (ADDRESS, text),
        (HEX_ADDRESS, &*hex),
        (PROTOCOL, netid),
        (NETID, own_netid),
    ];
    for (index, text) in strings {
        // SAFETY: The transport is new.
        unsafe { set_string(xprt, index, text) }?;
    }
    // SAFETY: The transport is new, and its address valid.
    unsafe { set_port(xprt, sys::rpc_get_port(raw)) }
}

/// # Safety
///
/// `xprt` must be live, and be new or being bound by the caller.
pub(crate) unsafe fn set_port(xprt: *mut sys::rpc_xprt, port: u16) -> Result {
    // SAFETY: By the caller's promise.
    unsafe { sys::rpc_set_port((&raw mut (*xprt).addr).cast(), port) };
    // These two are always as long as for the highest port, and are rewritten in place: SUNRPC
    // lets others read them at any time.
    let texts = [
        (PORT, CString::try_from_fmt(fmt!("{}", port))?),
        (HEX_PORT, CString::try_from_fmt(fmt!("{:4x}", port))?),
    ];
    for (index, text) in texts {
        // SAFETY: By the caller's promise nobody else changes this entry.
        let string = unsafe { &raw mut (*xprt).address_strings[index] };
        // SAFETY: As above.
        if unsafe { *string }.is_null() {
            // SAFETY: Only a new transport lacks it.
            unsafe { set_string(xprt, index, c"65535") }?;
        }
        for (at, &byte) in text.to_bytes_with_nul().iter().enumerate() {
            // SAFETY: The string has six bytes, which no port exceeds. The last stays zero.
            unsafe { (*string).cast_mut().add(at).write_volatile(byte) };
        }
    }
    Ok(())
}

/// # Safety
///
/// `xprt` must be new.
unsafe fn set_string(xprt: *mut sys::rpc_xprt, index: usize, text: &CStr) -> Result {
    // SAFETY: The text is a C string. SUNRPC may replace the copy, and free it with `kfree`.
    let copy = unsafe { sys::kstrdup(text.as_char_ptr(), sys::GFP_KERNEL) };
    // SAFETY: Nobody else sees the transport.
    unsafe { (*xprt).address_strings[index] = copy };
    match copy.is_null() {
        true => Err(ENOMEM),
        false => Ok(()),
    }
}

/// # Safety
///
/// `xprt` must be live, and nobody else may use it.
pub(crate) unsafe fn free(xprt: *mut sys::rpc_xprt) {
    // SAFETY: By the caller's promise.
    for string in unsafe { &mut (*xprt).address_strings } {
        // SAFETY: Each is null, or from `kstrdup`.
        unsafe { sys::kfree(mem::replace(string, ptr::null()).cast()) };
    }
}
