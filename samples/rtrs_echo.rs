// SPDX-License-Identifier: GPL-2.0

//! An echo service over RTRS, and its client.
//!
//! ```sh
//! echo "ip:10.0.0.2 hello" > /sys/class/rtrs-echo/ctl/echo
//! cat /sys/class/rtrs-echo/ctl/echo
//! ```
//!
//! An RTRS request has a short message, and data that goes one way. Here the message is the text,
//! and the request is a read whose data the server fills with that text.

#![deny(unsafe_code)]

use base::{
    prelude::*,
    sysfs::{Attr, Class, Dir, Page},
};
use rtrs_client::{Config, Events, PathAddress, Session};
use rtrs_server::{Direction, Request, Server, Service, SessionHandler};

base::module! {
    type: Module,
    name: "rtrs_echo",
    description: "An echo service over RTRS (sample)",
    params: {
        port: u16 {
            default: 1235,
            mode: 0o444,
            description: "The port to listen on and to call (default: 1235)",
        },
    },
}

struct Module {
    _server: Server,
    _ctl: Dir,
}

impl kernel::Module for Module {
    fn init(module: &'static ThisModule) -> Result<Self> {
        let server = Server::listen(params::port.get(), Arc::new(Echo, GFP_KERNEL)?)?;
        let reply = Arc::pin_init(new_mutex!(KVec::new()), GFP_KERNEL)?;
        let ctl = Class::new(c"rtrs-echo", module)?.device(b"ctl", reply, &FILES)?;
        Ok(Self {
            _server: server,
            _ctl: ctl,
        })
    }
}

/// The server. It keeps nothing for a session, so it is its own session handler.
struct Echo;

impl Service for Echo {
    fn open_session(&self, _name: &[u8], _queue_depth: usize) -> Result<Arc<dyn SessionHandler>> {
        Ok(Arc::new(Echo, GFP_KERNEL)?)
    }
}

impl SessionHandler for Echo {
    fn request(&self, request: Request, message: &[u8]) {
        // The client is not trusted to have asked for what makes sense.
        let fits = request.direction() == Direction::Read && request.data_len() == message.len();
        let result = match request.data() {
            Some((pages, offset)) if fits => pages.write(offset, message),
            _ => Err(EINVAL),
        };
        request.respond(result);
    }

    fn closed(&self) {}
}

/// A client that sleeps in `call` has no use for a session's events.
struct Ignore;

impl Events for Ignore {
    fn connectivity_changed(&self) {}

    fn room(&self) {}
}

/// The client: connects to `address`, sends `text` and returns the reply.
fn call(address: &[u8], text: &[u8]) -> Result<KVec<u8>> {
    let port = params::port.get();
    let paths = [PathAddress::parse(address, port)?];
    // A server takes each session name only once at a time.
    let name = CString::try_from_fmt(fmt!("echo-{:08x}", base::random::u32()))?;
    let config = Config::new(name.to_bytes(), &paths, port);
    let session = Session::open(&config, Arc::new(Ignore, GFP_KERNEL)?)?;

    let transport = session.transport();
    let mut reply = KVec::from_elem(0, text.len(), GFP_KERNEL)?;
    transport.call(transport.epoch().ok_or(ECONNABORTED)?, text, &mut reply)?;
    Ok(reply)
}

/// The latest reply.
type Reply = Mutex<KVec<u8>>;

static FILES: [Attr<Reply>; 1] = [Attr::rw(c"echo", show, store)];

fn show(reply: &Reply, page: &mut Page<'_>) -> Result {
    page.put(&reply.lock())
}

fn store(reply: &Reply, line: &[u8]) -> Result {
    let mut words = line.splitn(2, |&byte| byte == b' ');
    let (Some(address), Some(text)) = (words.next(), words.next()) else {
        base::err_limited!("echo takes an address, a space and some text\n");
        return Err(EINVAL);
    };
    *reply.lock() = call(address, text)?;
    Ok(())
}
