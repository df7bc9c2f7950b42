//! Small transactions under the protocol of Kafka 4 (KIP-890): one Produce and one EndTxn each.

use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use kafka_protocol::messages::{
    EndTxnRequest, FindCoordinatorRequest, InitProducerIdRequest, ProducerId, TransactionalId,
};
use serde_json::Value;

use crate::connection::{Call, Retries, call, connect};
use crate::measure::{Meter, Tally, percentiles};
use crate::topic::Topic;
use crate::{Result, batch, fetch, produce, threads};

/// Each has a thread, a connection and a partition of its own.
pub const PRODUCERS: i32 = 32;
const VALUE_BYTES: usize = 100;
const TIMEOUT_MS: i32 = 60_000;
const TRANSACTION_KEY: i8 = 1;

impl Call for InitProducerIdRequest {
    const VERSION: i16 = 5;
}

impl Call for EndTxnRequest {
    const VERSION: i16 = 5;
}

pub fn flood(broker: SocketAddr, topic: &Topic, duration: Duration, meter: Meter) -> Result<Value> {
    let producers = (0..topic.partitions).map(|partition| Producer::start(broker, partition));
    let (producers, mut commits) = (producers.collect::<Result<Vec<_>>>()?, Vec::new());
    let measured = meter.measure(|| {
        let deadline = Instant::now() + duration;
        commits.extend(threads::each(producers, |producer| producer.run(topic, deadline))?.into_iter().flatten());
        Ok(Tally { requests: commits.len() as u64, records: commits.len() as u64, bytes: 0 })
    })?;
    fetch::read_back(broker, topic, 1)?.expect_records(measured.tally.records + topic.partitions as u64)?;
    let mut report = measured.to_json();
    report["commit_p99_ms"] = percentiles(commits)["p99_ms"].take();
    Ok(report)
}

struct Producer {
    socket: TcpStream,
    partition: i32,
    name: TransactionalId,
    id: ProducerId,
    epoch: i16,
}

impl Producer {
    fn start(broker: SocketAddr, partition: i32) -> Result<Self> {
        let (socket, retries) = (connect(broker)?, Retries::start());
        let name = TransactionalId(format!("flood-transactions-{partition}").into());
        let find = FindCoordinatorRequest::default().with_key(name.0.clone()).with_key_type(TRANSACTION_KEY);
        while !retries.succeeded("FindCoordinator", call(&socket, &find)?.error_code)? {}
        let init = InitProducerIdRequest::default()
            .with_transactional_id(Some(name.clone()))
            .with_transaction_timeout_ms(TIMEOUT_MS);
        loop {
            let response = call(&socket, &init)?;
            if retries.succeeded("InitProducerId", response.error_code)? {
                return Ok(Self { socket, partition, name, id: response.producer_id, epoch: response.producer_epoch });
            }
        }
    }

    /// Returns how long each commit took.
    fn run(mut self, topic: &Topic, deadline: Instant) -> Result<Vec<Duration>> {
        let (plain, mut commits) = (batch::build(1, VALUE_BYTES), Vec::new());
        while Instant::now() < deadline {
            self.write(topic, &plain)?;
            let started = Instant::now();
            self.commit()?;
            commits.push(started.elapsed());
        }
        Ok(commits)
    }

    fn write(&self, topic: &Topic, plain: &[u8]) -> Result<()> {
        let request = produce::request(topic, &[self.partition], &batch::in_transaction(plain, self.id.0, self.epoch))
            .with_transactional_id(Some(self.name.clone()));
        let retries = Retries::start();
        loop {
            let response = call(&self.socket, &request)?;
            let answer = produce::answers(&response, 1)?.next().ok_or("Produce was not answered")?;
            if retries.succeeded("Produce", answer.error_code)? {
                return Ok(());
            }
        }
    }

    /// Every commit starts a new epoch.
    fn commit(&mut self) -> Result<()> {
        let request = EndTxnRequest::default()
            .with_transactional_id(self.name.clone())
            .with_producer_id(self.id)
            .with_producer_epoch(self.epoch)
            .with_committed(true);
        let retries = Retries::start();
        loop {
            let response = call(&self.socket, &request)?;
            if retries.succeeded("EndTxn", response.error_code)? {
                (self.id, self.epoch) = (response.producer_id, response.producer_epoch);
                return Ok(());
            }
        }
    }
}
