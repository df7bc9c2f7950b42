//! What goes into a coordinator and what comes out.

use std::collections::BTreeSet;
use std::sync::Arc;

use kafka_protocol::messages::{describe_transactions_response, list_transactions_response};

use super::{Filter, Record, Text};
use crate::group::Token;
use crate::protocol::ApiError;
use crate::record::{Marker, Outcome};
use crate::types::{Now, ProducerId};

/// A partition by its topic's name, which is how Apache's records have it.
pub type TopicPartition = (Text, i32);
pub type Partitions = BTreeSet<TopicPartition>;

/// One life of a producer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Producer {
    pub id: ProducerId,
    pub epoch: i16,
}

impl Producer {
    pub fn from_wire(id: i64, epoch: i16) -> Self {
        Self { id: ProducerId(id), epoch }
    }
}

/// The values of the feature `transaction.version` that differ on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Protocol {
    /// The client adds each partition, and keeps its epoch from one transaction to the next.
    V1,
    /// A partition's leader adds it, and the end of each transaction raises the epoch (KIP-890).
    V2,
}

impl Protocol {
    /// The protocol that a request's version stands for.
    pub fn of(version: i16, first_v2_version: i16) -> Self {
        if version >= first_v2_version { Self::V2 } else { Self::V1 }
    }
}

/// The surroundings of one call.
pub struct Step<'a> {
    pub now: Now,
    /// Gives an unused id, if there is one at hand.
    pub new_producer_id: &'a mut dyn FnMut() -> Option<ProducerId>,
    /// By how much the coordinator may grow before it refuses new ids and partitions.
    pub room_bytes: usize,
    pub effects: &'a mut Effects,
}

/// What the driver must do.
#[derive(Default)]
pub struct Effects {
    /// To append, in order. Each stands alone.
    pub records: Vec<Record>,
    /// To send once these records, and all before them, are committed.
    pub replies: Vec<(Token, Result<Response, ApiError>)>,
    /// To send once they are committed, too. What becomes of them goes to `Coordinator::on_marked`.
    pub markers: Vec<MarkerOrder>,
    /// To log: the ids whose transactions ran out of time.
    pub timed_out: Vec<Text>,
}

/// A request about one transactional id, or for `List` about all of a coordinator's.
#[derive(Clone, Debug)]
pub enum Request {
    /// `held` is what a producer that has run before believes itself to be.
    Init {
        id: Text,
        timeout_ms: i32,
        held: Option<Producer>,
    },
    /// The partitions must exist.
    Add {
        id: Text,
        producer: Producer,
        partitions: Vec<TopicPartition>,
        protocol: Protocol,
    },
    Verify {
        id: Text,
        producer: Producer,
        partitions: Vec<TopicPartition>,
    },
    End {
        id: Text,
        producer: Producer,
        outcome: Outcome,
        protocol: Protocol,
    },
    Describe(Text),
    List(Arc<Filter>),
}

impl Request {
    /// The transactional id that it is for.
    pub fn id(&self) -> Option<&Text> {
        match self {
            Self::Init { id, .. } | Self::Add { id, .. } | Self::Verify { id, .. } | Self::End { id, .. } => Some(id),
            Self::Describe(id) => Some(id),
            Self::List(_) => None,
        }
    }
}

crate::group::responses! {
    /// For `Init` and `End`: who the producer is from now on.
    Producer(Producer),
    /// For `Add` and `Verify`: those of the partitions that are not in the transaction.
    Missing(Partitions),
    Describe(describe_transactions_response::TransactionState),
    List(Vec<list_transactions_response::TransactionState>),
}

/// The end of a transaction, as its partitions are told of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Decision {
    pub producer: Producer,
    pub marker: Marker,
    /// With `V2` the producer's epoch is that of its next transaction.
    pub protocol: Protocol,
    /// Rises with each decision in one coordinator epoch, which lets a leader tell a late copy from a new decision.
    /// An abort by hand has none.
    pub serial: Option<i64>,
}

/// Markers to write, each at the leader of its partition.
///
/// A leader remembers serials only within its leader epoch. So the driver addresses each marker to a leader epoch,
/// and a leader refuses one that is meant for another.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MarkerOrder {
    pub id: Text,
    pub decision: Decision,
    pub partitions: Partitions,
}
