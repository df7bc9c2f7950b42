//! DescribeCluster: the cluster's id and its brokers, as seen from the client's listener.

use std::ops::RangeInclusive;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_cluster_response::DescribeClusterBroker;
use kafka_protocol::messages::{BrokerId, DescribeClusterRequest, DescribeClusterResponse};

use super::Context;
use super::admin::{operations_if, text};
use super::reach::controller_id;
use crate::metadata::Broker;
use crate::security::Resource;

pub const VERSIONS: RangeInclusive<i16> = 0..=2;

const ENDPOINT_BROKERS: i8 = 1;
const ENDPOINT_CONTROLLERS: i8 = 2;

pub async fn handle(context: &Context, request: DescribeClusterRequest) -> DescribeClusterResponse {
    if request.endpoint_type != ENDPOINT_BROKERS {
        let error = match request.endpoint_type {
            ENDPOINT_CONTROLLERS => ResponseError::MismatchedEndpointType,
            _ => ResponseError::UnsupportedEndpointType,
        };
        return DescribeClusterResponse::default()
            .with_error_code(error.code())
            .with_error_message(Some(text("This listener is a broker's: use bootstrap.servers to reach it.")));
    }

    let image = context.image();
    let brokers = image.brokers().filter(|broker| request.include_fenced_brokers || !broker.is_fenced);
    let operations = operations_if(context, request.include_cluster_authorized_operations, Resource::Cluster);
    DescribeClusterResponse::default()
        .with_cluster_id(text(image.cluster_id()))
        .with_controller_id(controller_id(context, &image))
        .with_brokers(brokers.filter_map(|broker| describe(broker, &context.listener.name)).collect())
        .with_cluster_authorized_operations(operations)
}

fn describe(broker: &Broker, listener: &str) -> Option<DescribeClusterBroker> {
    let endpoint = broker.endpoint(listener)?;
    let described = DescribeClusterBroker::default()
        .with_broker_id(BrokerId(broker.id.0))
        .with_host(text(&endpoint.host))
        .with_port(endpoint.port.into())
        .with_is_fenced(broker.is_fenced)
        .with_rack(broker.rack.as_deref().map(text));
    Some(described)
}
