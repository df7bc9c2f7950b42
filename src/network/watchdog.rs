//! Runs a connection, and ends it if it is idle, or sits on memory that others need.
//!
//! The deadlines live in a task of their own, so that a request costs no timer.

use std::cell::{Cell, RefCell};
use std::net::{SocketAddr, TcpStream};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_lite::FutureExt;

use super::census::Seat;
use super::connection::Connection;
use super::limits::is_protected;
use super::sealer::Sealer;
use super::{Close, Network};
use crate::config::Listener;
use crate::quota::Allowance;
use crate::runtime::{self, Notify, Socket};
use crate::shard::Shard;
use crate::transport::{Stream, listeners};

/// While memory is short, one request or one reply may take this long to cross the network.
const STALL_MAX_MS: u64 = 5000;
/// How often to look again at a request or a reply that is under way.
const STALL_CHECK_MS: u64 = 500;

/// What a connection tells its watchdog, in monotonic milliseconds.
#[derive(Default)]
pub struct Activity {
    pub last_ms: Cell<u64>,
    /// When bytes last arrived, in microseconds.
    pub read_at_us: Cell<u64>,
    /// Set while memory is reserved for a request that has not fully arrived.
    pub receiving_since_ms: Cell<Option<u64>>,
    /// Set while the client is not taking a reply.
    pub sending_since_ms: Cell<Option<u64>>,
    /// Whether the client is another broker, whose requests and replies have memory of their own.
    pub is_peer: Cell<bool>,
    /// The quotas of the client that sent the last request.
    pub allowance: RefCell<Option<Arc<Allowance>>>,
    /// What a reply over TLS is waiting for.
    pub sealer: RefCell<Sealer>,
    is_evicted: Cell<bool>,
    evicted: Notify,
}

impl Activity {
    pub fn touch(&self) {
        self.last_ms.set(runtime::monotonic_us() / 1000);
    }

    pub fn on_read(&self) {
        self.read_at_us.set(runtime::monotonic_us());
        self.last_ms.set(self.read_at_us.get() / 1000);
    }

    pub fn on_send_blocked(&self) {
        self.touch();
        self.sending_since_ms.update(|since| since.or(Some(self.last_ms.get())));
    }

    /// Closes the connection to make room for others.
    pub fn evict(&self) {
        self.is_evicted.set(true);
        self.evicted.wake_all();
    }

    async fn until_evicted(&self) -> Close {
        self.evicted.until(|| self.is_evicted.get()).await;
        Close::Surplus
    }
}

pub async fn serve(
    shard: &'static Shard,
    stream: TcpStream,
    peer: SocketAddr,
    listener: &'static Listener,
    seat: Seat,
) {
    let activity = Rc::new(Activity::default());
    activity.touch();
    let connection = run(shard, Socket::new(stream.into()), peer, listener, activity.clone());
    shard.connections.update(|count| count + 1);
    let closable = &Network::current().closable;
    let key =
        (!is_protected(&listener.name, &shard.node.config)).then(|| closable.borrow_mut().insert(activity.clone()));
    tracing::debug!("accepted a connection from {peer} on {}", listener.name);
    let reason = runtime::spawn(connection).or(watch(shard, &activity)).or(activity.until_evicted()).await;
    tracing::debug!("the connection from {peer} has ended: {reason}");
    key.into_iter().for_each(|key| drop(closable.borrow_mut().remove(key)));
    shard.connections.update(|count| count - 1);
    if !matches!(reason, Close::Left) {
        Network::current().complain(format_args!("closed the connection from {peer} on {}: {reason}", listener.name));
    }
    drop(seat);
}

async fn run(
    shard: &'static Shard,
    socket: Socket,
    peer: SocketAddr,
    listener: &'static Listener,
    activity: Rc<Activity>,
) -> Close {
    let tls = listener.protocol.has_tls().then(|| listeners::current(&listener.name).expect("it was installed"));
    let accepted = Stream::accept(socket, tls.as_deref()).await;
    drop(tls);
    match accepted {
        // Boxed only now, so that a client which never finishes its handshake costs little.
        Ok((stream, principal)) => {
            Box::pin(Connection::new(shard, stream, peer, listener, principal, activity).run()).await
        }
        Err(error) => error.into(),
    }
}

async fn watch(shard: &Shard, activity: &Activity) -> Close {
    let idle_max_ms = shard.node.config.connections_max_idle_ms.unwrap_or(u64::MAX);
    let memory = &shard.node.memory;
    loop {
        let now_ms = runtime::now().monotonic_ms;
        let idle_ms = now_ms - activity.last_ms.get();
        if idle_ms >= idle_max_ms {
            return Close::Left;
        }
        let is_stalled = |since: &Cell<Option<u64>>| since.get().is_some_and(|ms| now_ms - ms >= STALL_MAX_MS);
        let (are_requests_short, are_replies_short) = match activity.is_peer.get() {
            true => (memory.for_peers.is_short(), false),
            false => (memory.requests.is_short(), memory.replies.is_short()),
        };
        if is_stalled(&activity.receiving_since_ms) && are_requests_short
            || is_stalled(&activity.sending_since_ms) && (are_replies_short || are_requests_short)
        {
            return Close::Stalled;
        }
        let is_in_transit = activity.receiving_since_ms.get().or(activity.sending_since_ms.get()).is_some();
        let pause_ms = if is_in_transit { STALL_CHECK_MS } else { STALL_MAX_MS };
        runtime::sleep(Duration::from_millis(pause_ms.min(idle_max_ms - idle_ms))).await;
    }
}
