//! Hosts the transaction coordinator.

use std::cell::Cell;
use std::rc::Rc;

use kafka_protocol::ResponseError;

use super::{Asker, Host, Hosts, Machine, Turn};
use crate::config::BrokerConfig;
use crate::group::{Malformed, excerpt};
use crate::protocol::ApiError;
use crate::record::BatchHeader;
use crate::runtime;
use crate::shard::{Node, Owner, Partition, Shard};
use crate::transaction::{
    Coordinator, Effects, MarkerOrder, Record, Request, Response, STATE_TOPIC, Step, TopicPartition,
};
use crate::types::ProducerId;

/// The pause after a search for stale ids has found too few.
const SEARCH_PAUSE_MS: u64 = 1000;

pub struct Transactions {
    coordinator: Coordinator,
    effects: Effects,
    node: &'static Node,
}

impl Transactions {
    fn run(&mut self, turn: &mut Turn<Self>, call: impl FnOnce(&mut Coordinator, &mut Step)) {
        let (Self { coordinator, effects, node }, now) = (self, turn.now);
        let new_producer_id = &mut || node.producer_ids.lock().expect("a panic aborts").next().map(ProducerId);
        call(coordinator, &mut Step { now, new_producer_id, room_bytes: turn.room_bytes, effects });
        for id in effects.timed_out.drain(..) {
            let (hosts, id) = (&Shard::current().transactions, excerpt(&id));
            hosts.log_event(
                now,
                format_args!("aborting the transaction of {id:?}, which has outlasted its transaction.timeout.ms"),
            );
        }
        for record in effects.records.drain(..) {
            turn.outbox.push(now.wall_ms, true, None, |key, value| record.encode(key, value));
        }
        effects.replies.drain(..).for_each(|(token, reply)| turn.outbox.reply(token, reply));
        turn.outbox.mail.orders.append(&mut effects.markers);
    }
}

impl Machine for Transactions {
    const TOPIC: &str = STATE_TOPIC;
    const SUBJECTS: &str = "transactions";
    /// Its markers bear the epoch.
    const LASTS_ONE_EPOCH: bool = true;
    /// Open transactions must end even then, or they would hold back the compaction that makes room.
    const USES_RESERVE: bool = true;
    type Response = Response;
    type Order = MarkerOrder;

    fn hosts(shard: &Shard) -> &Hosts<Self> {
        &shard.transactions
    }

    fn memory_bytes(config: &BrokerConfig) -> usize {
        config.transactions.memory_bytes
    }

    fn new(Partition { shard, leader_epoch, log, .. }: &Partition) -> Self {
        let coordinator =
            Coordinator::new(shard.node.config.transactions.clone(), leader_epoch.get(), log.next_offset());
        Self { coordinator, effects: Effects::default(), node: shard.node }
    }

    fn load(&mut self, _: &BatchHeader, key: &[u8], value: Option<&[u8]>) -> Result<(), Malformed> {
        Record::decode(key, value)?.into_iter().for_each(|record| self.coordinator.apply(record));
        Ok(())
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

    fn carry_out(host: &Rc<Host<Self>>, orders: Vec<MarkerOrder>) {
        host.partition.shard.send_markers(host, orders);
    }
}

impl Host<Transactions> {
    fn handle(self: &Rc<Self>, request: Request, asker: Asker<Transactions>) {
        let appends = matches!(request, Request::Init { .. } | Request::Add { .. } | Request::End { .. });
        if let Err(error) = self.check_ready(appends) {
            return asker.send(Err(error.into()));
        }
        let shard = self.partition.shard;
        if let Request::Init { id, .. } = &request
            && self.peek(|it| it.coordinator.is_crowded(id, shard.transactions.room_bytes(shard))) == Some(true)
        {
            shard.expire_stale_ids();
        }
        self.step(|transactions, turn| {
            let token = turn.outbox.admit(asker);
            transactions.run(turn, |coordinator, step| coordinator.handle(step, token, request));
        });
    }

    pub fn on_marked(
        self: &Rc<Self>,
        order: &MarkerOrder,
        results: impl IntoIterator<Item = (TopicPartition, Result<(), ResponseError>)>,
    ) {
        self.step(|transactions, turn| {
            transactions
                .run(turn, |coordinator, step| coordinator.on_marked(step, &order.id, &order.decision, results));
        });
    }
}

impl Shard {
    /// Nothing deletes a transactional id, so without this a flood would keep new ones out until it has expired.
    ///
    /// It acts only once stale ids fill a quarter of the memory. Fewer are more likely idle applications than a flood.
    fn expire_stale_ids(&self) {
        thread_local!(static NEXT_SEARCH_MS: Cell<u64> = const { Cell::new(0) });
        let now = runtime::now();
        if now.monotonic_ms < NEXT_SEARCH_MS.get() {
            return;
        }
        let weigh = |host: Rc<Host<Transactions>>| {
            host.check_ready(true).ok()?;
            Some((host.peek(|it| it.coordinator.stale_bytes(now))?, host))
        };
        let weighed = Vec::from_iter(self.transactions.all().into_iter().filter_map(weigh));
        let are_many =
            weighed.iter().map(|(bytes, _)| bytes).sum::<usize>() >= self.node.config.transactions.memory_bytes / 4;
        let Some((_, host)) = weighed.into_iter().max_by_key(|(bytes, _)| *bytes).filter(|_| are_many) else {
            return NEXT_SEARCH_MS.set(now.monotonic_ms + SEARCH_PAUSE_MS);
        };
        let mut count = 0;
        host.step(|it, turn| it.run(turn, |coordinator, step| count = coordinator.expire_stale(step)));
        host.complain(format_args!(
            "transactional ids fill ringway.transaction.memory.bytes, so {count} idle ones have expired early; have \
             applications keep their transactional.id, or raise it"
        ));
    }

    /// Sends `request` to the coordinator of its id, which must be on this node. `T` is the content of its [`Response`].
    pub fn ask_transactions<T>(&'static self, request: Request) -> impl Future<Output = Result<T, ApiError>> + use<T>
    where
        T: TryFrom<Response, Error = ()>,
    {
        let (view, id) = (self.view(), request.id().expect("only a list is for no one id"));
        let owner = if id.is_empty() { Err(ResponseError::InvalidRequest) } else { view.coordinator(STATE_TOPIC, id) };
        let asked = owner.map(|owner| self.ask_transactions_at(owner, request));
        async move { asked?.await }
    }

    /// Sends `request` to the coordinator of one partition. It is handled even if the reply is never awaited.
    pub fn ask_transactions_at<T>(
        &'static self,
        owner: Owner,
        request: Request,
    ) -> impl Future<Output = Result<T, ApiError>> + use<T>
    where
        T: TryFrom<Response, Error = ()>,
    {
        let reply = self.ask_host::<Transactions, _>(owner, move |host, asker| host.handle(request, asker));
        async { Ok(reply.await?.try_into().expect("a coordinator answers in kind")) }
    }
}
