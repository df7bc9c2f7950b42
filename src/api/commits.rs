//! What OffsetCommit and TxnOffsetCommit share: the check of each offset before its coordinator is asked.

use kafka_protocol::ResponseError;
use kafka_protocol::protocol::StrBytes;

use super::Context;
use crate::group::NewOffset;
use crate::shard::Placed;

/// The offsets of one request that have passed.
pub struct Accepted {
    pub offsets: Vec<NewOffset>,
    metadata_max_bytes: usize,
}

impl Accepted {
    pub fn new(context: &Context) -> Self {
        Self { offsets: Vec::new(), metadata_max_bytes: context.config().groups.offset_metadata_max_bytes }
    }

    /// Gives the partition's error code so far. `placed` is the topic of that name, if the client may commit for it.
    pub fn offer(
        &mut self,
        placed: Result<&Placed, ResponseError>,
        (topic, partition): (&StrBytes, i32),
        (offset, leader_epoch): (i64, i32),
        metadata: Option<StrBytes>,
    ) -> i16 {
        let metadata = metadata.unwrap_or_default();
        match placed.map(|placed| &placed.topic) {
            Err(error) => error.code(),
            Ok(known) if known.partition(partition).is_none() => ResponseError::UnknownTopicOrPartition.code(),
            Ok(_) if is_longer(&metadata, self.metadata_max_bytes) => ResponseError::OffsetMetadataTooLarge.code(),
            Ok(known) => {
                let (topic, topic_id) = (topic.clone(), known.id);
                self.offsets.push(NewOffset { topic, topic_id, partition, offset, leader_epoch, metadata });
                0
            }
        }
    }
}

/// Whether a partition with this code so far takes the coordinator's error, if there is one.
pub fn is_for_coordinator(code: i16) -> bool {
    code == 0 || code == ResponseError::OffsetMetadataTooLarge.code()
}

/// Despite the setting's name, Apache counts Java's characters, of which there are never more than bytes.
fn is_longer(metadata: &str, limit: usize) -> bool {
    metadata.len() > limit && metadata.encode_utf16().count() > limit
}
