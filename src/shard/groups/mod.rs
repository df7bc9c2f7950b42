//! The group coordinators of a shard: one for each partition of `__consumer_offsets` that it leads.

mod host;
mod load;
mod outbox;

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use kafka_protocol::ResponseError;
use rustc_hash::FxHashMap;

use self::host::Host;
use super::{Owner, Shard, Update};
use crate::group::{Caller, OFFSETS_TOPIC, Request, Response};
use crate::protocol::ApiError;
use crate::runtime::{LogThrottle, oneshot};
use crate::types::PartitionId;

type Reply = Result<Response, ApiError>;

#[derive(Default)]
pub(super) struct Groups {
    hosts: RefCell<FxHashMap<PartitionId, Rc<Host>>>,
    /// What all the coordinators hold, against `ringway.group.memory.bytes`.
    size_bytes: Cell<usize>,
    complaints: LogThrottle,
}

impl Shard {
    /// Has the coordinator of an offsets partition handle `request`. It does so even if the reply is never awaited.
    pub fn ask_coordinator(
        &'static self,
        owner: Owner,
        caller: Caller,
        request: Request,
    ) -> impl Future<Output = Reply> + use<> {
        let (sender, receiver) = oneshot::channel();
        self.tell(owner.shard, move |shard| {
            let host = shard.groups.hosts.borrow().get(&owner.partition).cloned();
            if let Some(host) = host {
                host.handle(&caller, request, sender);
            }
        });
        // A coordinator that gives up drops what it owed, and the clients look for it again.
        async { receiver.await.unwrap_or_else(|| Err(ResponseError::NotCoordinator.into())) }
    }

    /// Starts a coordinator for each offsets partition that this shard leads, and closes the others.
    pub(super) fn match_coordinators(&self) {
        self.groups.hosts.borrow_mut().retain(|_, host| host.close_unless_leader());
        let Some(topic) = self.known_view().image.topic(OFFSETS_TOPIC).cloned() else { return };
        for id in (0..topic.partitions.len() as i32).map(|index| PartitionId { topic: topic.id, index }) {
            if let Ok(partition) = self.partition(id)
                && partition.is_leader()
                && !self.groups.hosts.borrow().contains_key(&id)
            {
                let host = Host::new(Self::current(), partition);
                self.groups.hosts.borrow_mut().insert(id, host.clone());
                host.start();
            }
        }
    }

    /// Tells the coordinators of a change to the topics, once the shard's partitions have followed it.
    pub(super) fn update_coordinators(&self, update: &Update) {
        let delta = &update.delta;
        if !delta.changed.is_empty() || !delta.deleted.is_empty() {
            self.groups.hosts.borrow().values().for_each(|host| host.on_topics_changed(!delta.deleted.is_empty()));
        }
        let mut touched = delta.changed.iter().chain(delta.partitions.iter().map(|(id, _)| id));
        let offsets = update.view.image.topic(OFFSETS_TOPIC);
        if !delta.deleted.is_empty() || offsets.is_some_and(|topic| touched.any(|id| *id == topic.id)) {
            self.match_coordinators();
        }
    }
}
