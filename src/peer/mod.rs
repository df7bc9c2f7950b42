//! A shard's connections to other brokers, over the inter-broker listener.
//!
//! - Nothing here blocks the shard: names are resolved on helper threads, and sockets wait on the ring.
//! - A connection has the listener's TLS and login, and renews a session that ends between two requests.
//! - Every exchange has a deadline, and every reply a size limit.
//! - Replies are read field by field with a [`Reader`], which allocates nothing on a peer's word.

mod connection;
pub mod fetch;
mod reader;
pub mod transactions;
pub mod watermarks;

use std::io;

pub use connection::Connection;
pub use reader::Reader;

use crate::transport::Failure;

/// The start of the client id by which a broker knows a peer. The peer's node id follows.
pub const CLIENT_ID_PREFIX: &str = "ringway-peer-";

/// Why an exchange failed. The connection is of no use afterwards.
#[derive(Debug, thiserror::Error)]
pub enum PeerError {
    #[error("it is not registered with a listener named {0} (inter.broker.listener.name)")]
    NoEndpoint(String),
    #[error("cannot resolve {0}: {1}")]
    Resolve(String, io::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("it closed the connection")]
    Closed,
    #[error("it did not answer within {0}")]
    TimedOut(&'static str),
    #[error("it stalled in the middle of a reply while others waited for ringway.memory.bytes")]
    Stalled,
    #[error("its reply is malformed: {0}")]
    Malformed(&'static str),
    #[error("{0}")]
    Login(String),
    #[error("this node's principal lacks ClusterAction on the cluster; put the nodes in super.users")]
    Denied,
    #[error("it hung up on a new connection; if it is running, compare both nodes' listener.security.protocol.map")]
    HungUp,
    #[error("it refused the request: {0}")]
    Refused(kafka_protocol::ResponseError),
}

impl PeerError {
    /// Whether it comes from TLS, the login or the authorizer, so that only a change of settings or rights ends it.
    pub fn needs_an_operator(&self) -> bool {
        match self {
            Self::Io(error) => Failure::of(error).is_some(),
            other => matches!(other, Self::Login(_) | Self::Denied | Self::HungUp),
        }
    }
}
