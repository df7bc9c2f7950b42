//! Creating a topic, finding its leaders, getting a first write into each partition, and deleting it.

use std::collections::BTreeSet;
use std::net::{SocketAddr, TcpStream};

use clap::Args;
use kafka_protocol::messages::create_topics_request::CreatableTopic;
use kafka_protocol::messages::incremental_alter_configs_request::{AlterConfigsResource, AlterableConfig};
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::{
    CreateTopicsRequest, DeleteTopicsRequest, IncrementalAlterConfigsRequest, ListOffsetsRequest, MetadataRequest,
    TopicName,
};

use crate::connection::{Call, PATIENCE_MS, Retries, call, check, connect, resolve};
use crate::{Error, Result, batch, produce};

const MAX_PARTITIONS: i64 = 1_000_000;
const PARTITIONS_PER_WRITE: usize = 500;
/// A compacted topic takes no record without a key.
pub const FIRST_KEY: u64 = u64::MAX;
const FIRST_VALUE_BYTES: usize = 100;
const BROKERS_DEFAULT: i16 = -1;
const TOPIC_RESOURCE: i8 = 2;
const EARLIEST: i64 = -2;
const CONSUMER: i32 = -1;

impl Call for IncrementalAlterConfigsRequest {
    const VERSION: i16 = 1;
}

impl Call for ListOffsetsRequest {
    const VERSION: i16 = 7;
}

impl Call for CreateTopicsRequest {
    const VERSION: i16 = 7;
}

impl Call for DeleteTopicsRequest {
    const VERSION: i16 = 5;
}

impl Call for MetadataRequest {
    const VERSION: i16 = 12;
}

/// A broker, and the partitions of one topic that it leads.
pub struct Leader {
    pub address: SocketAddr,
    pub partitions: Vec<i32>,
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

        let (mut waiting, mut lowest_offset) = (BTreeSet::from_iter(0..self.partitions), i64::MAX);
        while !waiting.is_empty() {
            let mut cause = Error::from(format!("a partition of {} has no leader", self.name));
            for leader in self.known_leaders(&socket)? {
                cause = self.write_to(&leader, &mut waiting, &mut lowest_offset).err().unwrap_or(cause);
            }
            if !waiting.is_empty() {
                retries.pause(cause)?;
            }
        }
        Ok(lowest_offset)
    }

    /// Tries once each of the leader's partitions that is still `waiting`.
    fn write_to(&self, leader: &Leader, waiting: &mut BTreeSet<i32>, lowest_offset: &mut i64) -> Result<()> {
        let batch = batch::build_with([Some(FIRST_KEY)].into_iter(), FIRST_VALUE_BYTES, batch::now_ms());
        let (socket, mut outcome) = (connect(leader.address)?, Ok(()));
        let own = Vec::from_iter(leader.partitions.iter().copied().filter(|partition| waiting.contains(partition)));
        for partitions in own.chunks(PARTITIONS_PER_WRITE) {
            let response = call(&socket, &produce::request(self, partitions, &batch))?;
            for answer in produce::answers(&response, partitions.len())? {
                if answer.error_code == 0 {
                    *lowest_offset = answer.base_offset.min(*lowest_offset);
                    waiting.remove(&answer.index);
                } else {
                    outcome = check("Produce", answer.error_code);
                }
            }
        }
        outcome
    }

    /// Fails unless every partition has a leader.
    pub fn leaders(&self, broker: SocketAddr) -> Result<Vec<Leader>> {
        let leaders = self.known_leaders(&connect(broker)?)?;
        if leaders.iter().flat_map(|leader| &leader.partitions).any(|index| !(0..self.partitions).contains(index)) {
            return Err(format!("{} has more than {} partitions", self.name, self.partitions).into());
        }
        match leaders.iter().map(|leader| leader.partitions.len()).sum::<usize>() {
            led if led == self.partitions as usize => Ok(leaders),
            led => Err(format!("{led} partitions of {} have a leader, not {}", self.name, self.partitions).into()),
        }
    }

    /// Divides each leader's partitions into at most `hands` sets, none of them empty.
    pub fn dealt_out(&self, broker: SocketAddr, hands: usize) -> Result<Vec<(SocketAddr, Vec<i32>)>> {
        let mut dealt = Vec::new();
        for Leader { address, partitions } in self.leaders(broker)? {
            let hand = |first| (address, partitions.iter().copied().skip(first).step_by(hands).collect());
            dealt.extend((0..hands.min(partitions.len())).map(hand));
        }
        Ok(dealt)
    }

    /// Each partition's first offset that retention has left.
    pub fn start_offsets(&self, broker: SocketAddr) -> Result<Vec<i64>> {
        let mut starts = vec![0; self.partitions as usize];
        for Leader { address, partitions } in self.leaders(broker)? {
            let earliest = |index| ListOffsetsPartition::default().with_partition_index(index).with_timestamp(EARLIEST);
            let topic = ListOffsetsTopic::default()
                .with_name(self.wire_name())
                .with_partitions(partitions.into_iter().map(earliest).collect());
            let request = ListOffsetsRequest::default().with_replica_id(CONSUMER.into()).with_topics(vec![topic]);
            for answer in call(&connect(address)?, &request)?.topics.iter().flat_map(|topic| &topic.partitions) {
                check("ListOffsets", answer.error_code)?;
                let start = starts.get_mut(answer.partition_index as usize);
                *start.ok_or("ListOffsets was answered for a partition that it did not name")? = answer.offset;
            }
        }
        Ok(starts)
    }

    pub fn set(&self, socket: &TcpStream, key: &'static str, value: impl ToString) -> Result<()> {
        let config = AlterableConfig::default().with_name(key.into()).with_value(Some(value.to_string().into()));
        let resource = AlterConfigsResource::default()
            .with_resource_type(TOPIC_RESOURCE)
            .with_resource_name(self.wire_name().0)
            .with_configs(vec![config]);
        let response = call(socket, &IncrementalAlterConfigsRequest::default().with_resources(vec![resource]))?;
        response.responses.iter().try_for_each(|answer| check("IncrementalAlterConfigs", answer.error_code))
    }

    fn known_leaders(&self, socket: &TcpStream) -> Result<Vec<Leader>> {
        let topic = MetadataRequestTopic::default().with_name(Some(self.wire_name()));
        let request = MetadataRequest::default().with_topics(Some(vec![topic])).with_allow_auto_topic_creation(false);
        let (response, mut leaders) = (call(socket, &request)?, Vec::new());
        for broker in &response.brokers {
            let all = response.topics.iter().flat_map(|topic| &topic.partitions);
            let mut partitions =
                Vec::from_iter(all.filter(|it| it.leader_id == broker.node_id).map(|it| it.partition_index));
            partitions.sort();
            let address = resolve(&broker.host, broker.port)?;
            leaders.extend((!partitions.is_empty()).then_some(Leader { address, partitions }));
        }
        Ok(leaders)
    }

    /// Returns the error code.
    fn create(&self, socket: &TcpStream) -> Result<i16> {
        let topic = CreatableTopic::default()
            .with_name(self.wire_name())
            .with_num_partitions(self.partitions)
            .with_replication_factor(BROKERS_DEFAULT);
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
