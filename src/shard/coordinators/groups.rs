//! Hosts the group coordinator, and keeps it in step with the transactions in its log.

use std::rc::Rc;

use kafka_protocol::ResponseError;

use super::{Asker, Host, Hosts, Machine, Turn};
use crate::config::BrokerConfig;
use crate::group::{
    Caller, Commit, Coordinator, Effects, Malformed, OFFSETS_TOPIC, Record, Request, Response, Standing, Step, excerpt,
};
use crate::log::Appended;
use crate::protocol::ApiError;
use crate::record::{BatchHeader, Marker};
use crate::runtime;
use crate::shard::transactions::Held;
use crate::shard::{Owner, Partition, Shard};
use crate::transaction::{Claim, Decision, Producer};

pub struct Groups {
    coordinator: Coordinator,
    effects: Effects,
}

/// A transactional commit that waits for the word of its transaction's coordinator.
pub struct WaitingCommit {
    host: Rc<Host<Groups>>,
    caller: Caller,
    producer: Producer,
    commit: Commit,
    asker: Asker<Groups>,
}

impl Groups {
    fn run(&mut self, turn: &mut Turn<Self>, call: impl FnOnce(&mut Coordinator, &mut Step)) {
        let (Self { coordinator, effects }, now) = (self, turn.now);
        coordinator.set_config(&turn.view.config().groups);
        call(coordinator, &mut Step { now, topics: &*turn.view.image, room_bytes: turn.room_bytes, effects });
        for (group, event) in effects.events.drain(..) {
            Shard::current().groups.log_event(now, format_args!("group {:?} {event}", excerpt(&group)));
        }
        effects.evictions.drain(..).for_each(|eviction| Shard::current().observer().on_eviction(eviction));
        for (position, record) in effects.records.drain(..).enumerate() {
            let stands_alone = position == 0 || record.stands_alone();
            turn.outbox.push(now.wall_ms, stands_alone, record.transaction, |key, value| record.encode(key, value));
        }
        effects.replies.drain(..).for_each(|(token, reply)| turn.outbox.reply(token, reply));
    }
}

impl Machine for Groups {
    const TOPIC: &str = OFFSETS_TOPIC;
    const SUBJECTS: &str = "groups";
    const LASTS_ONE_EPOCH: bool = false;
    const USES_RESERVE: bool = false;
    type Response = Response;
    type Order = ();

    fn hosts(shard: &Shard) -> &Hosts<Self> {
        &shard.groups
    }

    fn memory_bytes(config: &BrokerConfig) -> usize {
        config.groups.memory_bytes
    }

    fn new(partition: &Partition) -> Self {
        let coordinator = Coordinator::new(partition.shard.node.config.groups.clone(), fastrand::u64(..));
        Self { coordinator, effects: Effects::default() }
    }

    fn load(&mut self, batch: &BatchHeader, key: &[u8], value: Option<&[u8]>) -> Result<(), Malformed> {
        if let Some(mut record) = Record::decode(key, value)? {
            record.transaction = batch.producer_id().map(|id| (id, batch.producer_epoch()));
            self.coordinator.load(&record);
        }
        Ok(())
    }

    fn load_marker(&mut self, batch: &BatchHeader, marker: Marker) {
        batch.producer_id().into_iter().for_each(|id| self.coordinator.end_transaction(id, marker.outcome));
    }

    fn start(&mut self, turn: &mut Turn<Self>) {
        self.run(turn, Coordinator::start);
    }

    fn tick(&mut self, turn: &mut Turn<Self>) {
        self.run(turn, Coordinator::tick);
    }

    fn next_deadline(&self) -> u64 {
        self.coordinator.next_deadline()
    }

    fn size_bytes(&self) -> usize {
        self.coordinator.size_bytes()
    }
}

impl Host<Groups> {
    fn handle(self: &Rc<Self>, caller: &Caller, request: Request, asker: Asker<Groups>) {
        if let Err(error) = self.check_ready(matches!(request, Request::Commit(_))) {
            return asker.send(Err(error.into()));
        }
        self.step(|groups, turn| {
            let token = turn.outbox.admit(asker);
            groups.run(turn, |coordinator, step| coordinator.handle(step, token, caller, request));
        });
    }

    /// `None` while its coordinator is not running.
    pub(super) fn consult<T>(&self, ask: impl FnOnce(&Coordinator) -> Option<T>) -> Option<T> {
        self.peek(|groups| ask(&groups.coordinator)).flatten()
    }

    pub(super) fn on_topics_changed(&self, any_deleted: bool) {
        self.change(|groups| groups.coordinator.on_topics_changed(any_deleted));
    }

    /// Has `append` add a marker to the log, at the same place in the order of things as the coordinator sees it.
    pub fn mark(
        &self,
        decision: &Decision,
        append: impl FnOnce() -> Result<Appended, ApiError>,
    ) -> Result<Appended, ApiError> {
        self.flush();
        self.check_ready(false).map_err(|_| ResponseError::NotLeaderOrFollower)?;
        let appended = append()?;
        self.change(|groups| groups.coordinator.end_transaction(decision.producer.id, decision.marker.outcome));
        Ok(appended)
    }
}

impl WaitingCommit {
    /// The log must show the transaction as open before the gate is next asked.
    pub fn append(self) {
        let Self { host, caller, producer, commit, asker } = self;
        let checked = host.partition.log.producers().check_epoch(producer.id, producer.epoch);
        match checked {
            Ok(()) => host.handle(&caller, Request::Commit(commit), asker),
            Err(error) => asker.send(Err(error)),
        }
        host.flush();
    }

    pub fn refuse(self, error: ApiError) {
        self.asker.send(Err(error));
    }
}

impl Shard {
    /// Has the coordinator of an offsets partition handle `request`. It does so even if the reply is never awaited.
    pub fn ask_coordinator(
        &'static self,
        owner: Owner,
        caller: Caller,
        request: Request,
    ) -> impl Future<Output = Result<Response, ApiError>> + use<> {
        self.ask_host::<Groups, _>(owner, move |host, asker| host.handle(&caller, request, asker))
    }

    /// The groups of this shard's coordinators that fit in `room_bytes`, and whether any did not.
    pub(in crate::shard) async fn group_standings(&self, mut room_bytes: usize) -> (Vec<Standing>, bool) {
        let (mut standings, mut is_cut) = (Vec::new(), false);
        for host in self.groups.all() {
            let mut after = None;
            while let Some((id, standing)) =
                host.consult(|coordinator| coordinator.next_standing(after.as_ref(), &mut room_bytes))
            {
                (after, is_cut) = (Some(id), is_cut || standing.is_none());
                standings.extend(standing);
                runtime::yield_if_needed().await;
            }
        }
        (standings, is_cut)
    }

    /// Commits offsets once the offsets partition is known to be part of the transaction.
    pub async fn commit_in_transaction(
        &'static self,
        owner: Owner,
        caller: Caller,
        claim: Claim,
        commit: Commit,
    ) -> Result<(), ApiError> {
        let admit = move |host: Rc<Host<Groups>>, asker| {
            let (partition, mut asks) = (host.partition.clone(), Vec::new());
            let waiting = WaitingCommit { host, caller, producer: claim.producer, commit, asker };
            partition.admit(claim, Held::Commit(Box::new(waiting)), &mut asks);
            partition.shard.verify(asks);
        };
        self.ask_host::<Groups, _>(owner, admit).await.map(drop)
    }
}
