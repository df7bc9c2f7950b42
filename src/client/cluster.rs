//! From bootstrap addresses to the nodes of a cluster.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::metadata_response::MetadataResponseBroker;
use kafka_protocol::messages::{MetadataRequest, MetadataResponse, TopicName};
use kafka_protocol::protocol::StrBytes;

use super::error::HUNG_UP;
use super::{Connection, Dialer, Error, Step};
use crate::types::NodeId;

/// A live broker, and where it tells clients to find it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Node {
    pub id: NodeId,
    pub address: String,
}

impl From<&MetadataResponseBroker> for Node {
    fn from(broker: &MetadataResponseBroker) -> Self {
        let (host, port) = (broker.host.as_str(), broker.port);
        let address = if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") };
        Self { id: NodeId(broker.node_id.0), address }
    }
}

pub struct Cluster {
    /// To the bootstrap address that answered.
    pub connection: Connection,
    /// By id, and never empty.
    pub nodes: Vec<Node>,
}

impl Dialer {
    /// Tries each of the comma-separated `addresses` in turn. If none describes a cluster, gives each one's failure.
    pub fn bootstrap(&self, addresses: &str) -> Result<Cluster, Vec<Error>> {
        let mut failures = Vec::new();
        for address in addresses.split(',') {
            match self.open(address.trim()).and_then(describe) {
                Ok(cluster) => return Ok(cluster),
                Err(error) if error.cause == HUNG_UP => failures.push(self.explain_hang_up(error)),
                Err(error) => failures.push(error),
            }
        }
        Err(failures)
    }
}

fn describe(mut connection: Connection) -> Result<Cluster, Error> {
    let mut nodes: Vec<_> = connection.metadata(Some(&[]))?.brokers.iter().map(Node::from).collect();
    if nodes.is_empty() {
        return Err(Error::new(connection.address(), Step::Metadata, "it knows of no live broker"));
    }
    nodes.sort_by_key(|node| node.id);
    Ok(Cluster { connection, nodes })
}

impl Connection {
    /// Describes the brokers and `topics`, or every topic. It creates none.
    pub fn metadata(&mut self, topics: Option<&[&str]>) -> Result<MetadataResponse, Error> {
        let named = |name: &&str| {
            MetadataRequestTopic::default().with_name(Some(TopicName(StrBytes::from_string((*name).to_owned()))))
        };
        let request = MetadataRequest::default()
            .with_topics(topics.map(|names| names.iter().map(named).collect()))
            .with_allow_auto_topic_creation(false);
        // Before version 4, asking for a topic may create it.
        let reply = self.call_within(4..=13, &request).map_err(|error| Error { step: Step::Metadata, ..error })?;
        match ResponseError::try_from_code(reply.error_code) {
            None => Ok(reply),
            Some(error) => Err(Error::new(self.address(), Step::Metadata, format!("it was refused with {error}"))),
        }
    }
}
