//! What a request waits for before it is handled, so that replies stay within their memory.
//!
//! Clients that do not read can keep that memory full. The small requests that producers and consumers live on must
//! then still be answered, so they wait for nothing, and only a large reply to one is refused.

use futures_lite::FutureExt;
use kafka_protocol::messages::ApiKey;
use kafka_protocol::protocol::Encodable;

use super::output::KEPT_BYTES;
use super::{Context, Refusal};
use crate::runtime::Permit;

#[derive(Clone, Copy, PartialEq)]
pub enum Admission {
    /// Its reply is nearly always small. The handler itself waits if it foresees a large one.
    Prompt,
    /// Likewise, but the reply comes only once other clients have acted, which may take minutes.
    Parked,
    /// Its reply is gathered from several shards, and may hold all that they know.
    Listing,
    Other,
}

impl Admission {
    pub fn of(api_key: i16) -> Self {
        use ApiKey::*;
        match ApiKey::try_from(api_key) {
            Ok(
                ApiVersions
                | Metadata
                | FindCoordinator
                | ListOffsets
                | OffsetForLeaderEpoch
                | Heartbeat
                | ConsumerGroupHeartbeat
                | LeaveGroup
                | OffsetCommit
                | OffsetFetch
                | InitProducerId
                | AddPartitionsToTxn
                | AddOffsetsToTxn
                | TxnOffsetCommit
                | EndTxn,
            ) => Self::Prompt,
            // With these an operator shuts a flood out.
            Ok(DescribeCluster | DescribeConfigs | IncrementalAlterConfigs | AlterClientQuotas) => Self::Prompt,
            Ok(JoinGroup | SyncGroup) => Self::Parked,
            Ok(
                ListGroups
                | DescribeGroups
                | ConsumerGroupDescribe
                | ListTransactions
                | DescribeTransactions
                | DescribeProducers
                | DescribeLogDirs,
            ) => Self::Listing,
            _ => Self::Other,
        }
    }

    /// Runs `handling` when it may. The reply must then be encoded before anything else is awaited.
    ///
    /// `elements` is the memory of a request that has many, and is let go at the end.
    pub async fn run<T>(self, context: &Context, elements: Option<Permit>, handling: impl Future<Output = T>) -> T {
        let _turn = match self {
            Self::Listing => Some(context.shard.node.memory.turn_for_listing().await),
            Self::Prompt | Self::Parked if elements.is_none() => None,
            _ => {
                context.room_for_reply().await;
                None
            }
        };
        if self != Self::Parked || elements.is_none() {
            return handling.await;
        }
        // The coordinator has long since dropped the elements, and counts what it keeps of them.
        let give_way = async {
            Permit::until_wanted(elements.as_ref()).await;
            drop(elements);
            std::future::pending().await
        };
        handling.or(give_way).await
    }

    /// Refuses a large reply that nothing has made room for. Clients repeat such requests on a new connection.
    pub fn check_reply(self, context: &Context, reply: &impl Encodable) -> Result<(), Refusal> {
        if matches!(self, Self::Prompt | Self::Parked)
            && !context.is_peer
            && context.shard.node.memory.refuses_large_replies()
            && let Ok(size_bytes) = reply.compute_size(context.version)
            && size_bytes > KEPT_BYTES
        {
            return Err(Refusal::NoRoom { size_bytes });
        }
        Ok(())
    }
}
