//! Examine: this node's chart, for `ringway doctor`. Its format is in [`crate::protocol::examine`].

use kafka_protocol::ResponseError;

use super::{Context, Output, Refusal, Request};
use crate::protocol::examine::{EXAMINE_VERSION, decode_request, encode_response};
use crate::security::{Operation, Resource};

pub async fn answer(
    context: &Context,
    Request { head, frame, .. }: Request,
    output: &mut Output,
) -> Result<(), Refusal> {
    let response = if head.version == EXAMINE_VERSION {
        let group = decode_request(frame, head.version)?;
        match authorize(context, group.as_deref()) {
            Ok(()) => {
                context.room_for_reply().await;
                let chart = serde_json::to_vec(&context.shard.chart(group).await).expect("a chart has a JSON form");
                encode_response(head.correlation_id, 0, &chart)
            }
            Err(error) => encode_response(head.correlation_id, error.code(), &[]),
        }
    } else {
        encode_response(head.correlation_id, ResponseError::UnsupportedVersion.code(), &[])
    };
    output.splice(response, Vec::new());
    Ok(())
}

/// A chart names topics, groups and ACLs, as the cluster's Describe does, and has some of the node's settings.
fn authorize(context: &Context, group: Option<&str>) -> Result<(), ResponseError> {
    context.authorize(Operation::Describe, Resource::Cluster)?;
    context.authorize(Operation::DescribeConfigs, Resource::Cluster)?;
    group.map_or(Ok(()), |group| context.authorize(Operation::Describe, Resource::Group(group)))
}
