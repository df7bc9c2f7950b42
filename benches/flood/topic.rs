//! Creating a topic, getting a first write into each partition, and deleting it.

use std::net::{SocketAddr, TcpStream};

use clap::Args;
use kafka_protocol::messages::create_topics_request::CreatableTopic;
use kafka_protocol::messages::{CreateTopicsRequest, DeleteTopicsRequest, TopicName};

use crate::connection::{Call, PATIENCE_MS, Retries, call, check, connect};
use crate::{Result, batch, produce};

const MAX_PARTITIONS: i64 = 1_000_000;
const PARTITIONS_PER_WRITE: usize = 500;
/// A compacted topic takes no record without a key.
pub const FIRST_KEY: u64 = u64::MAX;
const FIRST_VALUE_BYTES: usize = 100;

impl Call for CreateTopicsRequest {
    const VERSION: i16 = 7;
}

impl Call for DeleteTopicsRequest {
    const VERSION: i16 = 5;
}

#[derive(Args)]
pub struct Topic {
    #[arg(long = "topic")]
    pub name: String,
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(i32).range(1..=MAX_PARTITIONS))]
    pub partitions: i32,
}

impl Topic {
    /// Lends `work` a new topic in which each partition holds one record, and then deletes it.
    pub fn temporary<T>(broker: SocketAddr, partitions: i32, work: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        // `write_each` would wait for a broker that is not there.
        connect(broker)?;
        let topic = Self { name: format!("flood-{:08x}", fastrand::u32(..)), partitions };
        topic.write_each(broker, true)?;
        let outcome = work(&topic);
        let deleted = topic.delete(broker);
        outcome.and_then(|value| deleted.map(|()| value))
    }

    pub fn wire_name(&self) -> TopicName {
        TopicName(self.name.clone().into())
    }

    /// Writes one record to every partition, waiting out refused connections and partitions that
    /// are not ready. Returns the lowest offset that a record was given.
    pub fn write_each(&self, broker: SocketAddr, create: bool) -> Result<i64> {
        let retries = Retries::start();
        let socket = loop {
            match connect(broker) {
                Ok(socket) => break socket,
                Err(error) => retries.pause(error)?,
            }
        };
        while create && !retries.succeeded("CreateTopics", self.create(&socket)?)? {}

        let batch = batch::build_with([Some(FIRST_KEY)].into_iter(), FIRST_VALUE_BYTES, batch::now_ms());
        let mut waiting = Vec::from_iter(0..self.partitions);
        let mut lowest_offset = i64::MAX;
        while !waiting.is_empty() {
            let partitions = waiting.split_off(waiting.len().saturating_sub(PARTITIONS_PER_WRITE));
            let response = call(&socket, &produce::request(self, &partitions, &batch))?;
            let mut error_code = 0;
            for answer in produce::answers(&response, partitions.len())? {
                if answer.error_code == 0 {
                    lowest_offset = lowest_offset.min(answer.base_offset);
                } else {
                    waiting.push(answer.index);
                    error_code = answer.error_code;
                }
            }
            retries.succeeded("Produce", error_code)?;
        }
        Ok(lowest_offset)
    }

    /// Returns the error code.
    fn create(&self, socket: &TcpStream) -> Result<i16> {
        let topic = CreatableTopic::default()
            .with_name(self.wire_name())
            .with_num_partitions(self.partitions)
            .with_replication_factor(1);
        let request = CreateTopicsRequest::default().with_topics(vec![topic]).with_timeout_ms(PATIENCE_MS);
        Ok(call(socket, &request)?.topics.first().ok_or("CreateTopics was answered for no topic")?.error_code)
    }

    pub fn delete(&self, broker: SocketAddr) -> Result<()> {
        let request =
            DeleteTopicsRequest::default().with_topic_names(vec![self.wire_name()]).with_timeout_ms(PATIENCE_MS);
        call(&connect(broker)?, &request)?
            .responses
            .iter()
            .try_for_each(|topic| check("DeleteTopics", topic.error_code))
    }
}
