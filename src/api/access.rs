//! Asks the ACLs on a client's behalf, and tells the log and the doctor of what they refuse.
//!
//! Each shard remembers its latest decisions until the ACLs change, so a busy client pays one hash lookup however
//! many ACLs there are. Without an authorizer, a check is one branch.

use std::cell::RefCell;
use std::hash::BuildHasher;
use std::net::IpAddr;

use kafka_protocol::ResponseError;
use rustc_hash::FxBuildHasher;
use uuid::Uuid;

use crate::config::{AuthorizerConfig, Listener};
use crate::doctor::Denial;
use crate::metadata::TOPIC_NAME_MAX_BYTES;
use crate::peer::CLIENT_ID_PREFIX;
use crate::runtime::{self, LogThrottle};
use crate::security::{Acls, Operation, Operations, Principal, Resource, ResourceKind, Subject};
use crate::shard::{Placed, Shard, View};

/// A full bucket forgets its oldest decision, so no choice of names can make a lookup slow.
const BUCKETS: usize = 4096;
const DECISIONS_PER_BUCKET: usize = 4;

thread_local! {
    static DECISIONS: RefCell<Decisions> = RefCell::default();
    static DENIALS: LogThrottle = LogThrottle::default();
}

/// One client's rights.
#[derive(Clone, Copy)]
pub struct Access<'a> {
    shard: &'a Shard,
    subject: Subject<'a>,
}

/// How a request names a topic.
#[derive(Clone, Copy)]
pub enum Named<'a> {
    ByName(&'a str),
    ById(Uuid),
}

impl<'a> Named<'a> {
    pub fn new(uses_ids: bool, name: &'a str, id: Uuid) -> Self {
        if uses_ids { Self::ById(id) } else { Self::ByName(name) }
    }

    /// Asks for no right. A client's request goes through [`Access::topic`] first.
    pub fn find(self, view: &View) -> Result<&Placed, ResponseError> {
        match self {
            Self::ByName(name) => view.by_name(name),
            Self::ById(id) => view.by_id(id),
        }
    }
}

impl<'a> Access<'a> {
    pub fn new(shard: &'a Shard, principal: &'a Principal, address: IpAddr) -> Self {
        Self { shard, subject: Subject { principal, address } }
    }

    /// For what a client asks for outright. A refusal is reported.
    pub fn authorize(self, operation: Operation, resource: Resource<'_>) -> Result<(), ResponseError> {
        if self.may(operation, resource) { Ok(()) } else { Err(self.refuse(operation, resource)) }
    }

    /// For filtering a listing, or for one of several rights that would do. Nothing is reported.
    pub fn may(self, operation: Operation, resource: Resource<'_>) -> bool {
        self.operations(resource).contains(operation)
    }

    #[inline]
    pub fn operations(self, resource: Resource<'_>) -> Operations {
        match &self.shard.node.config.authorizer {
            None => Operations::ALL,
            Some(config) => self.decide(config, resource),
        }
    }

    /// Finds a topic for an operation. A forbidden name is refused whether or not it exists, but an id has to be known.
    pub fn topic<'v>(
        self,
        view: &'v View,
        operation: Operation,
        topic: Named<'_>,
    ) -> Result<&'v Placed, ResponseError> {
        let placed = topic.find(view);
        let name = match topic {
            Named::ByName(name) => name,
            Named::ById(_) => &placed?.topic.name,
        };
        self.authorize(operation, Resource::Topic(name))?;
        placed
    }

    /// Whether the client is another broker. Anyone can choose a client id, so that alone proves nothing.
    pub fn is_peer(self, listener: &Listener, client_id: &str) -> bool {
        client_id.starts_with(CLIENT_ID_PREFIX)
            && listener.name == self.shard.node.config.replication.listener
            && self.may(Operation::ClusterAction, Resource::Cluster)
    }

    /// Whether there could be a topic that the client may write to.
    pub async fn may_write_some_topic(self) -> bool {
        let Some(config) = &self.shard.node.config.authorizer else { return true };
        let acls = self.shard.view().image.acls().clone();
        for (step, does) in acls.writes_some_topic(config, self.subject).enumerate() {
            if does {
                return true;
            }
            runtime::yield_at_step(step).await;
        }
        false
    }

    /// Reports that the client lacks a right, and gives the error that says so.
    #[cold]
    pub fn refuse(self, operation: Operation, resource: Resource<'_>) -> ResponseError {
        let (now, denial) = (runtime::now(), Denial::new(self.subject, operation, resource));
        if let Some(suppressed) = DENIALS.with(|throttle| throttle.admit(now.monotonic_ms)) {
            tracing::info!("{denial}, from {}{suppressed}", denial.address);
        }
        self.shard.observer().on_denial(now, denial);
        resource.refusal()
    }

    fn decide(self, config: &AuthorizerConfig, resource: Resource<'_>) -> Operations {
        let view = self.shard.view();
        DECISIONS.with_borrow_mut(|decisions| decisions.get(view.image.acls(), config, self.subject, resource))
    }
}

#[derive(Default)]
struct Decisions {
    /// What they were made from.
    acls: Acls,
    buckets: Vec<Vec<Decision>>,
}

struct Decision {
    principal: Principal,
    address: IpAddr,
    kind: ResourceKind,
    name: Box<str>,
    operations: Operations,
}

impl Decisions {
    fn get(
        &mut self,
        acls: &Acls,
        config: &AuthorizerConfig,
        subject: Subject<'_>,
        resource: Resource<'_>,
    ) -> Operations {
        let (Subject { principal, address }, kind, name) = (subject, resource.kind(), resource.name());
        if name.len() > TOPIC_NAME_MAX_BYTES {
            return acls.operations(config, subject, resource);
        }
        if !self.acls.is_same(acls) {
            self.acls = acls.clone();
            self.buckets.clear();
            self.buckets.resize_with(BUCKETS, Vec::new);
        }
        let bucket = &mut self.buckets[FxBuildHasher.hash_one((principal, address, name)) as usize % BUCKETS];
        let is_it = |it: &&Decision| {
            *it.name == *name && it.kind == kind && it.address == address && it.principal == *principal
        };
        if let Some(known) = bucket.iter().find(is_it) {
            return known.operations;
        }
        let operations = acls.operations(config, subject, resource);
        bucket.truncate(DECISIONS_PER_BUCKET - 1);
        bucket.insert(0, Decision { principal: principal.clone(), address, kind, name: name.into(), operations });
        operations
    }
}
