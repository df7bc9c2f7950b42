//! The rights without which nothing reaches a coordinator or the controller.
//!
//! Every way there passes through one of these, and none has a catch-all arm: a new kind of request or command does
//! not compile until it names its right. What a handler adds is the rights on the topics that its request names.

use kafka_protocol::ResponseError;

use super::Context;
use crate::controller::Command;
use crate::security::Operation::{Alter, AlterConfigs, ClusterAction, Delete, Describe, Read, Write};
use crate::security::Resource;
use crate::transaction::Protocol;
use crate::{group, transaction};

pub fn check_group(context: &Context, request: &group::Request) -> Result<(), ResponseError> {
    use group::Request as R;
    let operation = match request {
        R::Join(_) | R::Sync(_) | R::Heartbeat(_) | R::Leave { .. } | R::ConsumerHeartbeat(_) | R::Commit(_) => Read,
        R::Fetch(_) | R::FetchStable(_) | R::Describe(_) | R::DescribeConsumers(_) => Describe,
        R::DeleteOffsets { .. } | R::Delete(_) => Delete,
        // Its answer is filtered instead.
        R::List(_) => return Ok(()),
    };
    context.authorize(operation, Resource::Group(request.group().expect("only a list is for no one group")))
}

pub fn check_transaction(context: &Context, request: &transaction::Request) -> Result<(), ResponseError> {
    use transaction::Request as R;
    match request {
        // A partition's leader sends these, having checked the producer's rights itself.
        R::Verify { .. } | R::Add { protocol: Protocol::V2, .. } => context.authorize(ClusterAction, Resource::Cluster),
        R::Init { id, .. } | R::Add { id, .. } | R::End { id, .. } => {
            context.authorize(Write, Resource::TransactionalId(id))
        }
        R::Describe(id) => context.authorize(Describe, Resource::TransactionalId(id)),
        // Its answer is filtered instead.
        R::List(_) => Ok(()),
    }
}

pub fn check_command(context: &Context, command: &Command) -> Result<(), ResponseError> {
    use Command::*;
    let operation = match command {
        UnregisterBroker(_) | ElectLeaders { .. } | Reassign { .. } | CreateAcls(_) | DeleteAcls(_) => Alter,
        AlterScram(_) => Alter,
        AlterBrokerConfigs { .. } | AlterQuotas { .. } => AlterConfigs,
        RegisterBroker { .. }
        | UnfenceBroker { .. }
        | FenceBroker { .. }
        | ShutDownBroker { .. }
        | FailReplicas { .. }
        | ReportLosses { .. }
        | AlterPartitions { .. } => ClusterAction,
        // These hold only the topics that passed their handler's checks.
        CreateTopics { .. } | DeleteTopics(_) | CreatePartitions { .. } | AlterTopicConfigs { .. } => return Ok(()),
        // The ids are the node's own, until it hands one out.
        AllocateProducerIds => return Ok(()),
    };
    context.authorize(operation, Resource::Cluster)
}
