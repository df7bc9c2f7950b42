//! What a handler knows beside its request.

use std::net::SocketAddr;
use std::sync::Arc;

use kafka_protocol::ResponseError;
use kafka_protocol::protocol::StrBytes;

use super::Request;
use crate::config::{BrokerConfig, Listener};
use crate::controller::{Command, Outcome};
use crate::metadata::Image;
use crate::protocol::ApiError;
use crate::runtime::oneshot;
use crate::shard::Shard;

pub struct Context {
    pub version: i16,
    /// Empty if the client sent none.
    pub client_id: StrBytes,
    pub peer: SocketAddr,
    /// The listener that the client came in on.
    pub listener: &'static Listener,
    /// The connection's shard.
    pub shard: &'static Shard,
}

impl Context {
    pub fn new(shard: &'static Shard, request: &Request, peer: SocketAddr, listener: &'static Listener) -> Self {
        let client_id = request.head.client_id.clone().unwrap_or_default();
        Self { version: request.head.version, client_id, peer, listener, shard }
    }

    pub fn config(&self) -> &'static BrokerConfig {
        &self.shard.node.config
    }

    pub fn image(&self) -> Arc<Image> {
        self.shard.view().image.clone()
    }

    /// Has the controller carry out `command`. The change is committed, and in `image`, when this returns.
    pub async fn submit(&self, command: Command) -> Result<Outcome, ApiError> {
        let (sender, receiver) = oneshot::channel();
        self.shard.node.quorum.submit(command, Box::new(|outcome| sender.send(outcome)));
        receiver.await.unwrap_or_else(|| Err(ApiError::new(ResponseError::NotController, "The node is stopping.")))
    }
}
