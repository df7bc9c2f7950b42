//! What a handler knows beside its request.

use std::cell::Cell;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use kafka_protocol::ResponseError;
use kafka_protocol::protocol::StrBytes;

use super::{Access, Request, rights};
use crate::config::{BrokerConfig, Listener};
use crate::controller::{Command, Outcome};
use crate::metadata::Image;
use crate::protocol::ApiError;
use crate::quorum;
use crate::quota::Allowance;
use crate::runtime::{self, oneshot};
use crate::security::{Operation, Principal, Resource};
use crate::shard::Shard;

pub struct Context {
    pub version: i16,
    /// Empty if the client sent none.
    pub client_id: StrBytes,
    pub peer: SocketAddr,
    pub principal: Principal,
    /// The listener that the client came in on.
    pub listener: &'static Listener,
    /// Whether the client is another broker, which has memory of its own. With an authorizer, it needs ClusterAction.
    pub is_peer: bool,
    /// The connection's shard.
    pub shard: &'static Shard,
    /// The client's quotas. A peer has none.
    pub allowance: Option<Arc<Allowance>>,
    /// How long the connection is not read after this request, because of them.
    pub delay_ms: Cell<u64>,
}

impl Context {
    pub fn new(
        shard: &'static Shard,
        request: &Request,
        peer: SocketAddr,
        listener: &'static Listener,
        principal: &Principal,
    ) -> Self {
        let client_id = request.head.client_id.clone().unwrap_or_default();
        let is_peer = Access::new(shard, principal, peer.ip()).is_peer(listener, &client_id);
        let (allowance, delay_ms) = Default::default();
        let principal = principal.clone();
        Self {
            version: request.head.version,
            client_id,
            peer,
            principal,
            listener,
            is_peer,
            shard,
            allowance,
            delay_ms,
        }
    }

    pub fn access(&self) -> Access<'_> {
        Access::new(self.shard, &self.principal, self.peer.ip())
    }

    /// See [`Access::authorize`].
    pub fn authorize(&self, operation: Operation, resource: Resource<'_>) -> Result<(), ResponseError> {
        self.access().authorize(operation, resource)
    }

    /// See [`Access::may`].
    pub fn may(&self, operation: Operation, resource: Resource<'_>) -> bool {
        self.access().may(operation, resource)
    }

    pub fn delay_by(&self, delay_ms: u64) {
        self.delay_ms.update(|known_ms| known_ms.max(delay_ms));
    }

    /// Counts the time that the request has taken against `request_percentage`.
    pub fn charge_time(&self) {
        if let Some(allowance) = &self.allowance {
            self.delay_by(self.shard.billing.pass_to(Some(allowance)));
        }
    }

    /// Counts partitions that are to be created or deleted against `controller_mutation_rate`.
    ///
    /// A client that is in debt is refused if its version is `refusable_since` or later, and otherwise only delayed.
    pub fn charge_mutations(&self, partitions: usize, refusable_since: i16) -> Result<(), ApiError> {
        let Some(allowance) = self.allowance.as_ref().filter(|_| partitions > 0) else { return Ok(()) };
        let spent = allowance.spend_mutations(partitions, self.version >= refusable_since, runtime::now().monotonic_ms);
        self.delay_by(spent.unwrap_or_else(|delay_ms| delay_ms));
        let message = "The client has spent its controller_mutation_rate. Try again after throttle_time_ms.";
        spent.map(drop).map_err(|_| ApiError::new(ResponseError::ThrottlingQuotaExceeded, message))
    }

    /// Waits while unsent replies exceed their share. Produces may be waiting for a peer, so that never does.
    pub async fn room_for_reply(&self) {
        if !self.is_peer {
            self.shard.node.memory.room_for_reply().await;
        }
    }

    /// The settings with which the node started.
    pub fn config(&self) -> &'static BrokerConfig {
        &self.shard.node.config
    }

    /// The settings with their dynamic changes.
    pub fn config_in_force(&self) -> Arc<BrokerConfig> {
        self.shard.view().config().clone()
    }

    pub fn image(&self) -> Arc<Image> {
        self.shard.view().image.clone()
    }

    /// Has the controller carry out `command`. The change is committed, and in `image`, when this returns.
    pub async fn submit(&self, command: Command) -> Result<Outcome, ApiError> {
        self.ask_controller(quorum::Request::Change(command)).await
    }

    /// As [`submit`](Self::submit), for a request with a `timeout_ms`. That bounds only a wait for other nodes.
    pub async fn submit_within(&self, command: Command, timeout_ms: i32) -> Result<Outcome, ApiError> {
        self.ask_within(quorum::Request::Change(command), timeout_ms).await
    }

    /// An image with all that the controller has decided so far, whichever node asked for it.
    pub async fn current_image(&self, timeout_ms: i32) -> Result<Arc<Image>, ApiError> {
        // Any answer waits until this node has applied the log on which it depends.
        self.ask_within(quorum::Request::DescribeQuorum, timeout_ms).await.map(|_| self.image())
    }

    async fn ask_within(&self, request: quorum::Request, timeout_ms: i32) -> Result<Outcome, ApiError> {
        let cluster = &self.config().cluster;
        if cluster.is_alone(self.config().node_id) || timeout_ms <= 0 {
            return self.ask_controller(request).await;
        }
        let timeout = Duration::from_millis(timeout_ms.unsigned_abs().into());
        let late =
            || ApiError::new(ResponseError::RequestTimedOut, "The controllers did not commit the change in time.");
        runtime::timeout(timeout, self.ask_controller(request)).await.unwrap_or_else(|| Err(late()))
    }

    pub async fn ask_controller(&self, request: quorum::Request) -> Result<Outcome, ApiError> {
        if let quorum::Request::Change(command) = &request {
            rights::check_command(self, command)?;
        }
        let (sender, receiver) = oneshot::channel();
        self.shard.node.quorum.ask(request, Box::new(|outcome| sender.send(outcome)));
        receiver.await.unwrap_or_else(|| Err(ApiError::new(ResponseError::NotController, "The node is stopping.")))
    }
}
